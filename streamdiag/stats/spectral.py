"""The spectral density at frequency zero, from an autoregression whose order AIC chooses."""

import math

import numpy as np

from streamdiag.draws import Array
from streamdiag.stats.autocorrelation import autocovariance
from streamdiag.stats.degenerate import is_fixed


def spectrum_at_zero(series: Array) -> Array:
    """Along the last axis; divided by the length, it is the variance of the series' mean."""
    length = series.shape[-1]
    if length < 3:
        return np.full(series.shape[:-1], np.nan)
    highest = min(length - 1, int(10 * math.log10(length)))
    rows = series.reshape(-1, length)
    covariance = np.ascontiguousarray(autocovariance(rows, highest).T)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        innovation, totals = _yule_walker(covariance / covariance[0])
        criterion = length * np.log(innovation) + 2 * np.arange(highest + 1)[:, None]
        order = np.nan_to_num(criterion, nan=np.inf).argmin(axis=0)
        chosen = order, np.arange(len(rows))
        variance = covariance[0] * innovation[chosen] * length / (length - order - 1)
        density = variance / (1 - totals[chosen]) ** 2
    density[~np.isfinite(density)] = np.nan
    density[is_fixed(rows.min(axis=1), rows.max(axis=1))] = 0
    return np.reshape(density, series.shape[:-1])


def _yule_walker(correlation: Array) -> tuple[Array, Array]:
    """Levinson's recursion: each order's share of unexplained variance and sum of coefficients."""
    innovation, totals = np.ones_like(correlation), np.zeros_like(correlation)
    coefficients = np.zeros_like(correlation)
    for order in range(1, len(correlation)):
        earlier = coefficients[1:order]
        explained = np.einsum("ij,ij->j", earlier, correlation[order - 1 : 0 : -1])
        partial = (correlation[order] - explained) / innovation[order - 1]
        earlier -= partial * earlier[::-1]
        coefficients[order] = partial
        innovation[order] = innovation[order - 1] * (1 - partial**2)
        totals[order] = totals[order - 1] * (1 - partial) + partial
    return innovation, totals
