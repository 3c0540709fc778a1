"""The p-value and power of a lineup test (Majumder, Hofmann and Cook, 2013)."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binom

from streamdiag.model.draws import as_numbers
from streamdiag.model.errors import InputError

PANELS = 20
ALPHA = 0.05


class Score(NamedTuple):
    correct: int
    judges: int
    panels: int
    p_value: float  # a lower bound when `correct` is 0
    smallest_level: float
    needed: int | None  # correct picks that reach alpha; None if not even all of them do
    power: float


def whole_number(name: str, value: object, least: int) -> int:
    if not (isinstance(value, Real) and float(value).is_integer() and float(value) >= least):
        raise InputError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return int(value)  # type: ignore[call-overload, no-any-return]


def p_value(correct: int, judges: int, panels: int = PANELS) -> float:
    """P(X >= correct) for X ~ Binomial(judges, 1 / panels).

    When nobody is correct this is P(X >= 1), to be read as a lower bound.
    """
    correct = whole_number("correct", correct, least=0)
    judges = whole_number("judges", judges, least=1)
    if correct > judges:
        raise InputError(
            f"{correct} correct picks cannot come from {judges} judges. "
            "Give the correct picks first, then the number of judges."
        )
    return float(binom.sf(max(correct, 1) - 1, judges, 1 / whole_number("panels", panels, least=2)))


def picks_needed(judges: int, panels: int, alpha: float) -> int | None:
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
    needed = picks_needed(len(chances), panels, alpha)
    if needed is None:
        return 0.0
    mass = np.ones(1)  # the Poisson-binomial distribution of the correct picks so far
    for chance in chances:
        mass = np.convolve(mass, [1 - chance, chance])
    return min(1.0, float(mass[needed:].sum()))


def score(picks: Sequence[int], answer: int, panels: int = PANELS, alpha: float = ALPHA) -> Score:
    """Score one pick a judge. Power is estimated with the share of correct picks as the ability."""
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
        picks_needed(judges, panels, alpha),
        power([correct / judges] * judges, panels, alpha),
    )
