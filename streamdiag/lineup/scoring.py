"""A lineup's p-value and power, and its judges' abilities (Majumder, Hofmann and Cook, 2013)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special
from scipy.stats import binom

from streamdiag.model.draws import Array, as_numbers
from streamdiag.model.errors import InputError, whole_number
from streamdiag.model.text import plural, printable

PANELS = 20
ALPHA = 0.05
_LOGIT_LIMIT = 30.0


class Score(NamedTuple):
    """The result of a lineup test, in which `correct` of the `judges` picked the real panel.

    `p_value` is a lower bound when nobody did. `smallest_level` is the p-value if all had.
    `needed` is how many correct picks reach alpha, or None if not even all of them do.
    `power` is estimated with the share of correct picks as every judge's ability.
    """

    correct: int
    judges: int
    panels: int
    p_value: float
    smallest_level: float
    needed: int | None
    power: float


class Abilities(NamedTuple):
    """A fit of logit P(judge j is correct) = intercept + u_j, where u_j ~ Normal(0, sd^2).

    `by_judge` is each judge's chance of being correct, at the mode of u_j; `power` takes it.
    """

    intercept: float
    sd: float
    log_likelihood: float
    by_judge: dict[str, float]


def p_value(correct: int, judges: int, panels: int = PANELS) -> float:
    """The chance that `correct` or more of the `judges` find the real panel by guessing.

    X is Binomial(judges, 1 / panels). With none correct this is P(X >= 1), a lower bound.
    """
    correct = whole_number("correct", correct, least=0)
    judges = whole_number("judges", judges, least=1)
    if correct > judges:
        raise InputError(
            f"{correct} correct picks cannot come from {judges} judges. "
            "Give the correct picks first, then the number of judges."
        )
    return float(binom.sf(max(correct, 1) - 1, judges, 1 / whole_number("panels", panels, least=2)))


def _picks_needed(judges: int, panels: int, alpha: float) -> int | None:
    """The fewest correct picks whose p-value is at most alpha."""
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise InputError(f"alpha is {alpha!r}. Give a level between 0 and 1, such as 0.05.")
    tails = binom.sf(np.arange(judges), judges, 1 / whole_number("panels", panels, least=2))
    # One judge of 20 panels reaches 0.05 exactly, whichever way the tail is rounded.
    reached = np.flatnonzero(tails <= alpha * (1 + 1e-12))
    return int(reached[0]) + 1 if reached.size else None


def power(
    abilities: ArrayLike | Mapping[str, float], panels: int = PANELS, alpha: float = ALPHA
) -> float:
    """The chance of p <= alpha, when each judge finds the real panel with their own probability."""
    given = list(abilities.values()) if isinstance(abilities, Mapping) else abilities
    chances = np.atleast_1d(as_numbers(given, "Abilities"))
    if chances.ndim != 1 or not chances.size or not ((chances >= 0) & (chances <= 1)).all():
        raise InputError(f"Abilities are {chances}. Give each judge's probability, from 0 to 1.")
    needed = _picks_needed(len(chances), panels, alpha)
    if needed is None:
        return 0.0
    mass = np.ones(1)  # the Poisson-binomial distribution of the correct picks so far
    for chance in chances:
        mass = np.convolve(mass, [1 - chance, chance])
    return min(1.0, float(mass[needed:].sum()))


def score(picks: Sequence[int], answer: int, panels: int = PANELS, alpha: float = ALPHA) -> Score:
    """Test each judge's one pick against the real panel, `answer`. Panels count from 1."""
    for pick in (*picks, answer):
        if pick not in range(1, whole_number("panels", panels, least=2) + 1):
            raise InputError(f"There is no panel {pick!r}. Give numbers from 1 to {panels}.")
    judges, correct = len(picks), sum(int(pick == answer) for pick in picks)
    return Score(
        correct,
        judges,
        panels,
        p_value(correct, judges, panels),
        float(panels) ** -judges,
        _picks_needed(judges, panels, alpha),
        power([correct / judges] * judges, panels, alpha),
    )


def fit_abilities(judges: Iterable[object], correct: ArrayLike) -> Abilities:
    """Estimate abilities from a judge's name and an outcome, 0 or 1, for each evaluation.

    The model and the fit are lme4's `glmer(correct ~ (1 | judge), family = binomial)`.
    """
    labels = [str(judge) for judge in judges]
    outcomes = as_numbers(correct, "Outcomes")
    if outcomes.shape != (len(labels),) or not np.isin(outcomes, (0, 1)).all():
        raise InputError(f"Give one outcome, 0 or 1, for each of the {len(labels):,} evaluations.")
    names, judge_of = np.unique(labels, return_inverse=True)
    tries = np.bincount(judge_of).astype(np.float64)
    hits = np.bincount(judge_of, outcomes).astype(np.float64)
    if len(names) < 2 or tries.max() < 2:
        raise InputError(
            "Abilities need repeated evaluations by two or more judges. Add more evaluations."
        )
    if not ((hits > 0) & (hits < tries)).any():
        raise InputError(
            "Every judge is always right or always wrong, so the model has no finite estimate. "
            "Add evaluations of lineups that are neither obvious nor impossible."
        )

    def deviance(point: Array) -> float:
        return -2 * _laplace(point[0], point[1], hits, tries)[0]

    # The likelihood is even in sd, so an unbounded search reaches sd = 0 without a special case.
    start = [special.logit(outcomes.mean()), 1.0]
    best = optimize.minimize(
        deviance, start, method="Nelder-Mead", options={"xatol": 1e-7, "fatol": 1e-10}
    )
    intercept, sd = float(best.x[0]), abs(float(best.x[1]))
    log_likelihood, chances = _laplace(intercept, sd, hits, tries)
    by_judge = dict(zip(names.tolist(), chances.tolist(), strict=True))
    return Abilities(intercept, sd, log_likelihood, by_judge)


def _laplace(intercept: float, sd: float, hits: Array, tries: Array) -> tuple[float, Array]:
    """The marginal log-likelihood by Laplace's method, and each judge's chance at the mode."""
    # The slope of the log posterior falls in u, so bisection cannot miss; Newton's method can.
    low, high = np.full_like(hits, -_LOGIT_LIMIT), np.full_like(hits, _LOGIT_LIMIT)
    for _ in range(60):
        mode = (low + high) / 2
        rising = sd * (hits - tries * special.expit(intercept + sd * mode)) > mode
        low, high = np.where(rising, mode, low), np.where(rising, high, mode)
    logit = intercept + sd * mode
    chance = special.expit(logit)
    fit = hits * special.log_expit(logit) + (tries - hits) * special.log_expit(-logit)
    curvature = np.log1p(sd**2 * tries * chance * (1 - chance))
    return float(np.sum(fit - mode**2 / 2 - curvature / 2)), chance


def score_lines(score: Score, answer: int, alpha: float) -> Iterator[str]:
    judges = plural(score.judges, "judge")
    yield f"The real panel is {answer} of {score.panels}; {score.correct} of {judges} picked it."
    bound = "=" if score.correct else ">="
    yield f"p-value {bound} {score.p_value:.4g}"
    yield f"Smallest level reachable: {score.smallest_level:.4g}"
    yield f"Estimated power at level {alpha:g}: {score.power:.3f}"
    if score.needed is None:
        yield f"No result from {judges} can reach level {alpha:g}. Ask more judges."
    elif score.correct >= score.needed:
        yield "The real trace stands out: evidence that the chains have not converged."
    else:
        yield "The real trace does not stand out. That is no proof of convergence."


def ability_lines(fit: Abilities, panels: int, alpha: float) -> Iterator[str]:
    together = power(fit.by_judge, panels, alpha)
    yield f"Log-odds of a correct pick: mean {fit.intercept:.4f}, sd between judges {fit.sd:.4f}"
    yield "ability  judge"
    for judge, ability in sorted(fit.by_judge.items(), key=lambda item: -item[1]):
        yield f"{ability:7.3f}  {printable(judge)}"
    yield f"Power of these judges together, with {panels} panels at level {alpha:g}: {together:.3f}"
