"""The Monte Carlo error of a quantile, from the ordered draws and the ESS of its indicator."""

import math

import numpy as np
from scipy.special import betaincinv, ndtri

from streamdiag.model.draws import Array

NORMAL_95 = 1.959964
ONE_SD = 0.1586553  # the normal's share below it, with posterior's digits


def quantile_key(share: float) -> str:
    """The name of a quantile among figures: `q2.5`."""
    return f"q{100 * share:.10g}"


def quantile_mcse(ordered: Array, share: float, ess: Array) -> Array:
    """Of each ascending row, as posterior gives it (Vehtari et al., 2021)."""
    low, high = _interval(ordered, share, ess, ONE_SD)
    return np.where(np.isnan(ess), np.nan, (high - low) / 2)


def quantile_margin(ordered: Array, share: float, ess: Array) -> Array:
    """The half-width of the quantile's 95% Monte Carlo interval, steady enough to stop on."""
    low, high = _interval(ordered, share, ess, 0.025)
    return np.maximum((high - low) / 2, NORMAL_95 * quantile_mcse(ordered, share, ess))


def _interval(ordered: Array, share: float, ess: Array, beyond: float) -> tuple[Array, Array]:
    """The draws between which the quantile lies, but for a chance of `beyond` on each side."""
    count, rows = ordered.shape[1], np.arange(len(ordered))
    shapes = np.nan_to_num(ess) * share + 1, np.nan_to_num(ess) * (1 - share) + 1
    first = np.maximum(np.floor(count * betaincinv(*shapes, beyond)), 1)
    last = np.minimum(np.ceil(count * betaincinv(*shapes, 1 - beyond)), count)
    return ordered[rows, first.astype(np.intp) - 1], ordered[rows, last.astype(np.intp) - 1]


def normal_quantile_error(share: float) -> float:
    """How many times the mean's error that of this quantile is, in independent normal draws."""
    return math.sqrt(2 * math.pi * share * (1 - share) * math.exp(ndtri(share) ** 2))
