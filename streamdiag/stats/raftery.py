"""The run length that Raftery and Lewis (1992) give for estimating a quantile."""

import math
from typing import NamedTuple

import numpy as np

from streamdiag.draws import Array, Mask

QUANTILE = 0.025
ACCURACY = 0.005
_SETTLED = 0.001
_Z = 1.959963984540054  # the accuracy holds with probability 0.95
MINIMUM = math.ceil(QUANTILE * (1 - QUANTILE) * (_Z / ACCURACY) ** 2)


class Raftery(NamedTuple):
    burn_in: Array
    total: Array
    minimum: Array  # what independent draws would need
    dependence: Array  # total / minimum


def raftery(series: Array) -> Raftery:
    """Along the last axis. All is NaN for a chain shorter than `MINIMUM`."""
    length = series.shape[-1]
    burn_in, total = np.full((2, int(np.prod(series.shape[:-1]))), np.nan)
    if length >= MINIMUM:
        rows = series.reshape(-1, length)
        place = math.floor(1 + (length - 1) * QUANTILE) - 1
        below = rows <= np.partition(rows, place, axis=1)[:, place, None]
        undecided = np.flatnonzero(np.isfinite(rows).all(axis=1) & ~below.all(axis=1))
        for thin in range(1, length // 4):
            if not len(undecided):
                break
            thinned = below[undecided, ::thin]
            markov = _is_first_order(thinned)
            found, undecided = undecided[markov], undecided[~markov]
            burn_in[found], total[found] = thin * _lengths(thinned[markov])
    burn_in[~np.isfinite(total)] = total[~np.isfinite(total)] = np.nan
    minimum = np.where(np.isnan(total), np.nan, MINIMUM)
    figures = (burn_in, total, minimum, total / MINIMUM)
    return Raftery(*(figure.reshape(series.shape[:-1]) for figure in figures))


def _patterns(flags: Mask, span: int) -> Array:
    """How often each run of `span` flags occurs: (rows, 2, ..., 2), earliest flag first."""
    count = flags.shape[1] - span + 1
    codes = np.zeros((len(flags), count), np.uint8)
    for offset in range(span):
        codes += codes + flags[:, offset : offset + count]
    counts = [np.count_nonzero(codes == code, axis=1) for code in range(2**span)]
    return np.stack(counts, axis=1).astype(np.float64).reshape(-1, *[2] * span)


def _is_first_order(flags: Mask) -> Mask:
    """Whether BIC prefers a first-order Markov chain to a second-order one."""
    counts = _patterns(flags, 3)
    with np.errstate(invalid="ignore", divide="ignore"):
        fitted = counts.sum(axis=3, keepdims=True) * counts.sum(axis=1, keepdims=True)
        fitted /= counts.sum(axis=(1, 3), keepdims=True)
        deviance = 2 * np.nansum(counts * np.log(counts / fitted), axis=(1, 2, 3))
    return np.asarray(deviance < 2 * math.log(flags.shape[1] - 2))


def _lengths(flags: Mask) -> Array:
    """The burn-in and the whole run, in steps of this two-state chain."""
    counts = _patterns(flags, 2)
    with np.errstate(invalid="ignore", divide="ignore"):
        enter = counts[:, 0, 1] / counts[:, 0].sum(axis=1)
        leave = counts[:, 1, 0] / counts[:, 1].sum(axis=1)
        rate = enter + leave
        burn_in = np.ceil(
            np.log(_SETTLED * rate / np.maximum(enter, leave)) / np.log(np.abs(1 - rate))
        )
        kept = np.ceil((2 - rate) * enter * leave / rate**3 * (_Z / ACCURACY) ** 2)
    return np.array([burn_in, burn_in + kept])
