"""How heavy a tail is: the shape k of a generalised Pareto fit (Zhang and Stephens, 2009)."""

import math

import numpy as np

from streamdiag.model.draws import Array

HEAVIEST_TAIL = 0.7  # above this, a mean's Monte Carlo error is unreliable (Vehtari et al., 2024)
_PRIOR_WEIGHT = 10  # draws' worth of belief in k = 0.5


def tail_length(count: int) -> int:
    """How many of `count` independent draws a tail is fitted to."""
    return int(3 * math.sqrt(count)) if count > 225 else count // 5


def pareto_k(values: Array) -> float:
    """Of the heavier tail of independent draws; NaN if both are too short or full of ties."""
    ordered = np.sort(values, axis=None)
    if (length := tail_length(len(ordered))) < 5:
        return math.nan
    upper, lower = ordered[-length:] - ordered[-length - 1], ordered[length] - ordered[:length]
    return float(np.fmax(_shape(upper), _shape(lower[::-1])))


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def _shape(excesses: Array) -> float:
    """From ascending distances beyond a threshold."""
    count = len(excesses)
    if (quartile := excesses[int(count / 4 + 0.5) - 1]) <= excesses[0]:
        return math.nan
    scaled, points = excesses / quartile, 30 + math.isqrt(count)
    grid = 1 / scaled[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / 3
    shapes = np.log1p(-grid[:, None] * scaled).mean(axis=1)
    fits = count * (np.log(-grid / shapes) - shapes - 1)
    weights = np.exp(fits - fits.max())
    shape = np.log1p(-(grid @ weights / weights.sum()) * scaled).mean()
    return float((shape * count + 0.5 * _PRIOR_WEIGHT) / (count + _PRIOR_WEIGHT))
