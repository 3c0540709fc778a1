"""Tests for change over time, on (blocks, chains, columns) series of block figures."""

import numpy as np
from scipy.special import fdtrc, stdtr

from streamdiag.draws import Array

_MOST_CARRY_OVER = 0.8


def _windows(series: Array) -> tuple[Array, Array]:
    """Geweke's windows: the first tenth and the last half."""
    return series[: max(1, round(len(series) / 10))], series[-(len(series) // 2) :]


def pooled_geweke(series: Array, floor: Array) -> Array:
    """The two-sided p-value that early and late blocks share a mean, over all chains.

    `floor` is a variance below which differences are rounding error.
    """
    early, late = _windows(series)
    chains = series.shape[1]
    freedom = chains * (len(early) + len(late) - 2)
    squares = sum(len(window) * window.var(axis=0).sum(axis=0) for window in (early, late))
    error = (squares / freedom + floor) * (1 / len(early) + 1 / len(late)) / chains
    gap = early.mean(axis=(0, 1)) - late.mean(axis=(0, 1))
    return np.asarray(2 * stdtr(freedom, -np.abs(gap) / np.sqrt(error)))


def slow_component(series: Array, floor: Array) -> Array:
    """The p-value of a one-way analysis of variance between stretches of the chains."""
    blocks, chains, _ = series.shape
    stretches = np.array_split(series, max(4, -(-8 // chains)))
    between_freedom = chains * len(stretches) - 1
    within_freedom = chains * (blocks - len(stretches))
    mean = series.mean(axis=(0, 1))
    between = sum(len(part) * ((part.mean(axis=0) - mean) ** 2).sum(axis=0) for part in stretches)
    within = sum(len(part) * part.var(axis=0).sum(axis=0) for part in stretches)
    ratio = between / between_freedom / (within / within_freedom + floor)
    return np.asarray(fdtrc(between_freedom, within_freedom, ratio))


def running_geweke(series: Array) -> Array:
    """Each chain's z. Blocks absorb short autocorrelation, and an AR(1) of them the rest."""
    windows = _windows(series)
    residuals = [window - window.mean(axis=0) for window in windows]
    freedom = sum(map(len, windows)) - 2
    squares = sum((part**2).sum(axis=0) for part in residuals)
    products = sum((part[1:] * part[:-1]).sum(axis=0) for part in residuals)
    carry = np.clip(products / squares + 2 / freedom, 0, _MOST_CARRY_OVER)
    error = 0.0
    for count in map(len, windows):
        edge = 2 * carry * (1 - carry**count) / (count * (1 - carry) ** 2)
        error += ((1 + carry) / (1 - carry) - edge) / count
    gap = windows[0].mean(axis=0) - windows[1].mean(axis=0)
    return np.asarray(gap / np.sqrt(squares / freedom * error))
