"""The stationarity and half-width tests of Heidelberger and Welch (1983)."""

from typing import NamedTuple

import numpy as np
from scipy.special import gamma, kv

from streamdiag.draws import Array
from streamdiag.stats.spectral import spectrum_at_zero

_LEVEL = 0.05
_ACCURACY = 0.1
_CERTAIN = 8.0  # beyond this statistic the p-value is under 1e-16


class Heidelberger(NamedTuple):
    """Flags are 1 or 0. Anything undefined is NaN."""

    stationary: Array
    start: Array  # the first draw kept, counted from 1
    p: Array
    halfwidth: Array  # of the 95% interval for the mean of the kept draws
    halfwidth_ok: Array  # within a tenth of that mean


def heidelberger(series: Array) -> Heidelberger:
    """Along the last axis: drop tenths, up to half, until the rest passes Cramer-von Mises."""
    length = series.shape[-1]
    result = Heidelberger(*np.full((5, int(np.prod(series.shape[:-1]))), np.nan))
    if length >= 4:
        _test(series.reshape(-1, length), result)
    return Heidelberger(*(figure.reshape(series.shape[:-1]) for figure in result))


def _test(rows: Array, result: Heidelberger) -> None:
    length = rows.shape[1]
    density = spectrum_at_zero(rows[:, (length - 1) // 2 :])
    undecided = np.flatnonzero((density > 0) & np.isfinite(rows).all(axis=1))
    result.stationary[undecided] = 0
    for tenths in range(5):
        if 10 + tenths * length > 5 * length or not len(undecided):
            break
        dropped = -(-tenths * length // 10)
        kept, count = rows[undecided, dropped:], length - dropped
        centred = kept - kept[:, :1]
        centred -= centred.mean(axis=1, keepdims=True)
        bridge = np.cumsum(centred, axis=1, out=centred)
        statistic = np.einsum("ij,ij->i", bridge, bridge) / density[undecided] / count**2
        result.p[undecided] = cramer_von_mises_tail(statistic)
        passes = result.p[undecided] > _LEVEL
        passed, kept = undecided[passes], kept[passes]
        halfwidth = 1.96 * np.sqrt(spectrum_at_zero(kept) / count)
        result.stationary[passed] = 1
        result.start[passed] = dropped + 1
        result.halfwidth[passed] = halfwidth
        result.halfwidth_ok[passed] = halfwidth <= _ACCURACY * np.abs(kept.mean(axis=1))
        undecided = undecided[~passes]


def cramer_von_mises_tail(statistic: Array) -> Array:
    """The limiting upper tail, by the series of Anderson and Darling (1952)."""
    bounded = np.clip(statistic, 1e-3, _CERTAIN)[:, None]
    terms = np.arange(14)
    weights = gamma(terms + 0.5) / gamma(terms + 1) * np.sqrt(4 * terms + 1) / np.pi**1.5
    argument = (4 * terms + 1) ** 2 / (16 * bounded)
    bessel = np.zeros_like(argument)
    matters = argument < 20
    bessel[matters] = np.exp(-argument[matters]) * kv(0.25, argument[matters])
    tail = 1 - (weights * bessel / np.sqrt(bounded)).sum(axis=1)
    return np.where(statistic >= _CERTAIN, 0.0, np.where(np.isnan(statistic), np.nan, tail.clip(0)))
