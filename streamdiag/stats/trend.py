"""Tests for change over time, on (blocks, chains, columns) series of block figures.

`floor` is a variance below which differences are rounding error.
"""

import numpy as np
from scipy.special import fdtrc, stdtr

from streamdiag.model.draws import Array

_MOST_CARRY_OVER = 0.8


def shared_shape(series: Array, shapes: Array, floor: Array) -> Array:
    """For each of (shapes, blocks), the two-sided p-value of its fit to all chains at once."""
    blocks, chains, _ = series.shape
    shapes = shapes - shapes.mean(axis=1, keepdims=True)
    shapes /= np.sqrt((shapes**2).sum(axis=1, keepdims=True))
    explained = np.einsum("sb,bp->sp", shapes, series.sum(axis=1)) ** 2 / chains
    total = blocks * series.var(axis=0).sum(axis=0)
    freedom = chains * (blocks - 1) - 1
    noise = np.maximum(total - explained, 0) / freedom + floor
    return np.asarray(2 * stdtr(freedom, -np.sqrt(explained / noise)))


def slow_component(series: Array, floor: Array) -> Array:
    """The p-value that chain means and each chain's slowest cosines hold no more than noise.

    Slower terms weigh more, since that is where a wandering chain puts its variance. The weighted
    sum is referred to an F distribution by Satterthwaite's approximation.
    """
    blocks, chains, _ = series.shape
    turns = np.arange(1, max(4, 8 // chains))  # few chains need more terms
    weights = 1 / (1 + (4 * turns / (len(turns) + 1)) ** 2)
    waves = np.sqrt(2 / blocks) * np.cos(np.pi * np.outer(turns, np.arange(blocks) + 0.5) / blocks)
    means = series.mean(axis=0)
    amplitudes = np.einsum("wb,bcp->wcp", waves, series)
    slow = blocks * chains * means.var(axis=0) + np.einsum("w,wcp->p", weights, amplitudes**2)
    expected = chains - 1 + chains * weights.sum()
    slow_freedom = expected**2 / (chains - 1 + chains * (weights**2).sum())

    rest = series - means - np.einsum("wb,wcp->bcp", waves, amplitudes)
    freedom = chains * (blocks - 1 - len(turns))
    noise = np.einsum("bcp,bcp->p", rest, rest) / freedom + floor
    # Neighbouring blocks share a little. With many chains that alone would be significant.
    carry = np.einsum("bcp,bcp->p", rest[1:], rest[:-1]) / freedom / noise
    carry += (len(turns) + 1) * chains / freedom  # what fitting the slow terms took away
    noise *= 1 + 2 * np.clip(carry - 2 / np.sqrt(freedom), 0, 0.5)
    return np.asarray(fdtrc(slow_freedom, freedom, slow / expected / noise))


def running_geweke(series: Array) -> Array:
    """Each chain's z. Blocks absorb short autocorrelation, and an AR(1) of them the rest."""
    windows = series[: max(1, round(len(series) / 10))], series[-(len(series) // 2) :]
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
