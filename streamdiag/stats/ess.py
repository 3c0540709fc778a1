"""Cross-chain effective sample size by Geyer's initial monotone sequence (Vehtari et al., 2021)."""

import math
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array
from streamdiag.stats.autocorrelation import autocovariance, growing_autocovariance
from streamdiag.stats.compute import LONG, kernel, summing_kernel

_UNFINISHED = -1.0  # Geyer's sum needs more lags than it was given
_DIRECT_LAGS = 96  # past this the FFT is cheaper than lagged products
_FADED = 0.01  # autocorrelation that is not on course for this by then needs the FFT
_PADDED_FROM = 4096  # draws; a longer chain first tries an FFT with little padding


class Mixing(NamedTuple):
    ess: Array  # (series,)
    means: Array  # (chains, series)
    variances: Array  # (chains, series)


def mixing(chains: Array, *, moments_only: bool = False, overwrite: bool = False) -> Mixing:
    """ESS and each chain's moments, for (series, chains, draws). Split the chains beforehand.

    With `overwrite`, chains in C order are centred in place, and little more memory is needed.
    """
    count, width, length = chains.shape
    ess = np.full(count, np.nan)
    means, variances = np.full((2, count, width), np.nan)
    if length >= 2:
        chains = chains if overwrite else np.array(chains, order="C")
        lags = 0 if moments_only or length < 3 else min(length, _DIRECT_LAGS)
        _direct(chains, lags, np.empty(lags + 8), ess, means, variances)
    if width * length > LONG:
        for series in np.flatnonzero(ess == _UNFINISHED):
            known = growing_autocovariance(chains[series])
            while ess[series] == _UNFINISHED:
                covariance = next(known)
                ess[series] = _geyer(covariance, len(covariance), means[series], length)
    for lags in (length // 8, length) if length > _PADDED_FROM else (length,):
        if not len(slow := np.flatnonzero(ess == _UNFINISHED)):
            break
        chosen = chains if len(slow) == count else chains[slow]
        pooled = autocovariance(chosen, min(lags, length - 1), pool_axis=1)
        for series, covariance in zip(slow, pooled, strict=True):
            ess[series] = _geyer(covariance, len(covariance), means[series], length)
    return Mixing(ess, means.T, variances.T)


@kernel
def _geyer(covariance: Array, known: int, means: Array, length: int) -> float:
    """ESS from the first `known` lags of the chains' average autocovariance."""
    chains = len(means)
    shift = squares = 0.0
    for chain in range(chains):
        shift += means[chain] - means[0]
        squares += (means[chain] - means[0]) ** 2
    between = (squares - shift * shift / chains) / (chains - 1) if chains > 1 else 0.0
    within = covariance[0] * length / (length - 1)
    pooled = covariance[0] + between
    if not 0 < pooled < math.inf:
        return math.nan
    lag, total, ceiling = 0, 0.0, math.inf
    even = 1.0
    pair = even + 1 - (within - covariance[1]) / pooled
    while (lag < length - 5 or (lag, length) == (0, 5)) and pair > 0:  # at 5, as ArviZ does
        ceiling = pair if pair < ceiling else ceiling
        total += ceiling
        lag += 2
        if lag + 1 >= known:
            return _UNFINISHED
        even = 1 - (within - covariance[lag]) / pooled
        pair = even + 1 - (within - covariance[lag + 1]) / pooled
    time = 2 * total - 1 + (even if even > 0 or pair >= 0 else 0.0)
    floor = 1 / math.log10(chains * length)
    return chains * length / (time if time > floor else floor)


@summing_kernel
def _add_four_lags(row: Array, length: int, lag: int, covariance: Array) -> None:
    """Four at a time, since the loop waits on memory."""
    first = second = third = fourth = 0.0
    later = row[lag:]
    whole = max(0, length - lag - 3)
    for index in range(whole):
        first += row[index] * later[index]
        second += row[index] * later[index + 1]
        third += row[index] * later[index + 2]
        fourth += row[index] * later[index + 3]
    for index in range(whole, length - lag):
        for extra in range(length - lag - index):
            covariance[lag + extra] += row[index] * later[index + extra]
    covariance[lag] += first
    covariance[lag + 1] += second
    covariance[lag + 2] += third
    covariance[lag + 3] += fourth


@summing_kernel
def _sums(row: Array, length: int) -> tuple[float, float]:
    total = squares = 0.0
    for index in range(length):
        total += row[index]
        squares += row[index] * row[index]
    return total, squares


@kernel
def _direct(
    chains: Array,
    lags: int,
    covariance: Array,
    ess: Array,
    means: Array,
    variances: Array,
) -> None:
    """Centre the chains, then add lags until Geyer's sum ends, which is soon if they mix."""
    count, width, length = chains.shape
    for series in range(count):
        for chain in range(width):
            row = chains[series, chain]
            first = row[0]
            for index in range(length):
                row[index] -= first
            shift = _sums(row, length)[0] / length
            for index in range(length):
                row[index] -= shift
            means[series, chain] = first + shift
            variances[series, chain] = _sums(row, length)[1] / (length - 1)
        for known in range(4, lags + 4, 4):
            for lag in range(known - 4, known):
                covariance[lag] = 0.0
            for chain in range(width):
                _add_four_lags(chains[series, chain], length, known - 4, covariance)
            for lag in range(known - 4, known):
                covariance[lag] /= width * length
            ess[series] = _geyer(covariance, known, means[series], length)
            slow = covariance[known - 1] > _FADED ** (known / _DIRECT_LAGS) * covariance[0]
            if ess[series] != _UNFINISHED or (slow and length > lags):
                break
