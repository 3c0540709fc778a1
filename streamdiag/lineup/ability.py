"""Judges' abilities, from a logistic model with a random intercept for each judge."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from streamdiag.model.draws import Array, as_numbers
from streamdiag.model.errors import InputError

LOGIT_LIMIT = 30.0


class Abilities(NamedTuple):
    """logit P(judge j is correct) = intercept + u_j, where u_j ~ Normal(0, sd^2)."""

    intercept: float
    sd: float
    log_likelihood: float
    by_judge: dict[str, float]  # each judge's chance of being correct, at the mode of u_j


def fit_abilities(judges: Iterable[object], correct: ArrayLike) -> Abilities:
    """Fit one row an evaluation, as lme4 fits `glmer(correct ~ (1 | judge), family = binomial)`."""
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
    low, high = np.full_like(hits, -LOGIT_LIMIT), np.full_like(hits, LOGIT_LIMIT)
    for _ in range(60):
        mode = (low + high) / 2
        rising = sd * (hits - tries * special.expit(intercept + sd * mode)) > mode
        low, high = np.where(rising, mode, low), np.where(rising, high, mode)
    logit = intercept + sd * mode
    chance = special.expit(logit)
    fit = hits * special.log_expit(logit) + (tries - hits) * special.log_expit(-logit)
    curvature = np.log1p(sd**2 * tries * chance * (1 - chance))
    return float(np.sum(fit - mode**2 / 2 - curvature / 2)), chance
