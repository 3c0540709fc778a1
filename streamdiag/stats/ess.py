"""Cross-chain effective sample size by Geyer's initial monotone sequence (Vehtari et al., 2021).

The sum ends after a few lags if the chains mix, so lags are added only until it does. The first
come from lagged products, or for an indicator from its bits; many more come from an FFT.
"""

import math
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Mask
from streamdiag.stats.autocorrelation import growing_autocovariance, pooled_autocovariance
from streamdiag.stats.compute import LONG, kernel, scaled_gap, summing_kernel
from streamdiag.stats.indicators import Words, count_ones, from_bits, from_jumps, packed

_UNFINISHED = -1.0  # Geyer's sum needs more lags than it was given
_PASS_LAGS = 16  # that one pass of lagged products gives
_FFT_COST = 256  # in lags of lagged products
_DIRECT_LAGS = 384  # the most of those, for a sum that keeps looking about to end
_BIT_LAGS = 1024  # past this the FFT is cheaper than counting bits
_FEW_JUMPS = 0.05  # a draw; with fewer, an indicator is quicker to sum by its jumps
_FEWEST_FFT_LAGS = 512
_LONG_FFT_LAGS = 1 << 15  # at 400 bytes each; more, in a long column, take a slower, leaner path
_CLEAR = 0.1  # an autocorrelation whose decay can be told from noise
_TIMES = 10  # times that the autocorrelation falls by e, before Geyer's sum has nearly always ended


class Mixing(NamedTuple):
    ess: Array  # (series,)
    means: Array  # (chains, series)
    variances: Array  # (chains, series)


def ess_cap(draws: int) -> float:
    """The largest ESS of so many draws. Antithetic chains would give more, but unstably."""
    return draws * math.log10(draws)


def mixing(chains: Array, *, moments_only: bool = False, overwrite: bool = False) -> Mixing:
    """ESS and each chain's moments, for (series, chains, draws). Split the chains beforehand.

    With `overwrite`, chains in C order are centred in place, and little more memory is needed.
    """
    count, width, length = chains.shape
    ess, wanted = np.full((2, count), np.nan)
    means, variances = np.full((2, count, width), np.nan)
    if length >= 2:
        chains = chains if overwrite else np.array(chains, order="C")
        _direct(chains, not moments_only and length >= 3, ess, wanted, means, variances)
        _finish_by_fft(chains, np.zeros(means.shape), means, ess, wanted)
    return Mixing(ess, means.T, variances.T)


def indicator_ess(chains: Array, limits: Array) -> Array:
    """The ESS of the share of (series, chains, draws) that are at most each of (limits, series)."""
    _, width, length = chains.shape
    ess, wanted = np.full(limits.shape, np.nan), np.empty(limits.shape)
    if length < 3:
        return ess
    means, words = np.empty((*limits.shape, width)), packed(chains, limits)
    _of_words(words, length, ess.reshape(-1), wanted.reshape(-1), means.reshape(-1, width))
    for which in np.flatnonzero((ess == _UNFINISHED).any(axis=1)):
        flags = chains <= limits[which, :, None, None]
        _finish_by_fft(flags, means[which], means[which], ess[which], wanted[which])
    return ess


def _finish_by_fft(
    chains: Array | Mask, centres: Array, means: Array, ess: Array, wanted: Array
) -> None:
    """Fill in each unfinished `ess`. `wanted` is a guess at the lags that it needs.

    A series' own guess chooses its FFT, so its last bits do not depend on the series beside it.
    """
    _, width, length = chains.shape
    most = max(width * length // 128, _LONG_FFT_LAGS) if width * length > LONG else length
    lags = _FEWEST_FFT_LAGS
    while len(slow := np.flatnonzero(ess == _UNFINISHED)):
        if (lags := length if 3 * lags > length else lags) > most:
            break
        if len(due := slow[np.minimum(wanted[slow], length) <= lags]):
            pooled = pooled_autocovariance(chains, centres, due, lags)
            for series, covariance in zip(due, pooled, strict=True):
                ess[series] = _geyer(covariance, lags, means[series], length)[0]
            wanted[due] = 4 * lags
        lags *= 2
    for series in slow:
        for covariance in growing_autocovariance(chains[series], centres[series]):
            ess[series] = _geyer(covariance, len(covariance), means[series], length)[0]
            if ess[series] != _UNFINISHED:
                break


@kernel
def _between(means: Array) -> float:
    """The variance of the chains' means."""
    chains, shift, squares = len(means), 0.0, 0.0
    for chain in range(chains):
        shift += means[chain] - means[0]
        squares += (means[chain] - means[0]) ** 2
    return (squares - shift * shift / chains) / (chains - 1) if chains > 1 else 0.0


@kernel
def _geyer(covariance: Array, known: int, means: Array, length: int) -> tuple[float, int]:
    """ESS from the first `known` lags of the chains' average autocovariance, and the last even lag.

    Apart from that one and lag 0, only the sum of each even lag and the next matters.
    """
    within = covariance[0] * length / (length - 1)
    pooled = covariance[0] + _between(means)
    if not 0 < pooled < math.inf:
        return math.nan, 0
    lag, total, ceiling = 0, 0.0, math.inf
    pair = 2 - (within - covariance[1]) / pooled
    while (lag < length - 5 or (lag, length) == (0, 5)) and pair > 0:  # at 5, as ArviZ does
        ceiling = pair if pair < ceiling else ceiling
        total += ceiling
        lag += 2
        if lag + 1 >= known:
            return _UNFINISHED, lag
        pair = 2 - (2 * within - covariance[lag] - covariance[lag + 1]) / pooled
    even = 1 - (within - covariance[lag]) / pooled if lag else 1.0
    time = 2 * total - 1 + (even if even > 0 or pair >= 0 else 0.0)
    floor = 1 / math.log10(len(means) * length)
    return len(means) * length / (time if time > floor else floor), lag


@kernel
def _lags_wanted(covariance: Array, known: int, means: Array) -> float:
    """A guess at where Geyer's sum ends, from how fast the later half of the known lags fall."""
    middle, between = known // 4 * 2, _between(means)
    early = covariance[middle] + covariance[middle + 1] + 2 * between
    late = covariance[known - 2] + covariance[known - 1] + 2 * between
    if late < 2 * _CLEAR * (covariance[0] + between):
        return known
    return _TIMES * (known - 2 - middle) / math.log(early / late) if early > late else math.inf


@kernel
def _direct(
    chains: Array, with_ess: bool, ess: Array, wanted: Array, means: Array, variances: Array
) -> None:
    """Centre the chains, then add lagged products until Geyer's sum ends or looks far off."""
    count, width, length = chains.shape
    covariance = np.empty(_DIRECT_LAGS)
    for series in range(count):
        rows, squares = chains[series], 0.0
        for chain in range(width):
            means[series, chain], own = _centre(rows[chain])
            variances[series, chain], squares = own / (length - 1), squares + own
        for known in range(_PASS_LAGS, _DIRECT_LAGS + 1 if with_ess else 0, _PASS_LAGS):
            _write_pairs(rows, known - _PASS_LAGS, covariance)
            if known == _PASS_LAGS:
                covariance[0] = squares / rows.size
                covariance[1] -= covariance[0]
            ess[series], last = _geyer(covariance, known, means[series], length)
            if ess[series] != _UNFINISHED:
                if last:
                    covariance[last] = _lagged_product(rows, last)
                    covariance[last + 1] -= covariance[last]
                    ess[series] = _geyer(covariance, known, means[series], length)[0]
                break
            wanted[series] = _lags_wanted(covariance, known, means[series])
            if min(wanted[series] / 2, length) > _FFT_COST:  # most sums end by half the guess
                break


@summing_kernel
def _centre(row: Array) -> tuple[float, float]:
    """In place, and so that a constant row is exactly 0. Returns the mean and sum of squares."""
    first, total, squares = row[0], 0.0, 0.0
    for place in range(len(row)):
        total += scaled_gap(row[place], first, 1.0)
    shift = total / len(row)
    for place in range(len(row)):
        row[place] = gap = scaled_gap(scaled_gap(row[place], first, 1.0), shift, 1.0)
        squares += gap * gap
    return first + shift, squares


@summing_kernel
def _lagged_product(rows: Array, lag: int) -> float:
    total = 0.0
    for chain in range(len(rows)):
        row, later = rows[chain], rows[chain, lag:]
        for place in range(len(later)):
            total += row[place] * later[place]
    return total / rows.size


@summing_kernel
def _write_pairs(rows: Array, first: int, covariance: Array) -> None:
    """Sixteen lags from `first`: each odd one gets the sum of itself and the even one, which is 0.

    A pair costs one product a draw, and eight share a pass, since the loop waits on memory.
    """
    pairs = covariance[first : first + _PASS_LAGS]
    pairs[:] = 0.0
    a = b = c = d = e = f = g = h = 0.0
    for chain in range(len(rows)):
        row, later = rows[chain], rows[chain, first:]
        whole = max(0, len(later) - _PASS_LAGS + 1) // 8 * 8
        for place in range(whole):
            both = row[place] + row[place + 1]
            a += both * later[place + 1]
            b += both * later[place + 3]
            c += both * later[place + 5]
            d += both * later[place + 7]
            e += both * later[place + 9]
            f += both * later[place + 11]
            g += both * later[place + 13]
            h += both * later[place + 15]
        for lag in range(0, min(_PASS_LAGS, len(later)), 2):
            total, rest, partners = row[0] * later[lag], row[whole:], later[whole + lag + 1 :]
            for place in range(len(partners)):
                total += (rest[place] + rest[place + 1]) * partners[place]
            pairs[lag + 1] += total
    for pair, total in enumerate((a, b, c, d, e, f, g, h)):
        pairs[2 * pair + 1] = (pairs[2 * pair + 1] + total) / rows.size


@kernel
def _of_words(words: Words, length: int, ess: Array, wanted: Array, means: Array) -> None:
    count, _, width = words.shape
    covariance = np.empty(min(length, max(1 << 15, width * length // 16)))
    for series in range(count):
        jumps = count_ones(words[series], length, means[series])
        by_jumps = jumps < _FEW_JUMPS * width * length
        most = len(covariance) if by_jumps else min(_BIT_LAGS, length)
        known, ess[series] = 0, _UNFINISHED
        while known < most and ess[series] == _UNFINISHED:
            if by_jumps:
                lags = min(max(4 * known, 4 * width * length // (jumps + 1)), most)
                if not from_jumps(words[series], length, means[series], jumps, covariance[:lags]):
                    wanted[series] = lags
                    break
            else:
                lags = min(known + 8 + known // 4 * 2, most)
                from_bits(words[series], length, means[series], known, covariance[:lags])
            known = lags
            ess[series] = _geyer(covariance, known, means[series], length)[0]
            wanted[series] = 4 * known
