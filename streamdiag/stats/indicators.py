"""The autocovariance of chains of 0s and 1s, averaged over the chains, from their packed bits."""

import numpy as np
from numpy.typing import NDArray

from streamdiag.model.draws import Array
from streamdiag.stats.compute import kernel

Words = NDArray[np.uint64]  # (words, chains), with a chain's first draw in the lowest bit

_MOST_PAIRS = 6  # of jumps, for each draw; more would cost more than an FFT
_ONE = np.uint64(1)


def packed(chains: Array, limits: Array) -> Words:
    """Whether (series, chains, draws) are at most each of (limits, series).

    The result is (limits x series, words, chains), and each chain ends in a word of 0s.
    """
    _, width, length = chains.shape
    words = np.zeros((*limits.shape, -(-length // 64) + 1, width), np.uint64)
    _pack(np.ascontiguousarray(chains), limits, words)
    return words.reshape(-1, *words.shape[2:])


@kernel
def _pack(chains: Array, limits: Array, words: Words) -> None:
    for series in range(len(chains)):
        for chain in range(chains.shape[1]):
            row = chains[series, chain]
            for first in range(0, len(row), 64):
                draws = row[first : first + 64]
                for which in range(len(limits)):
                    limit, word = limits[which, series], np.uint64(0)
                    for bit in range(len(draws)):
                        word |= np.uint64(draws[bit] <= limit) << np.uint64(bit)
                    words[which, series, first // 64, chain] = word


@kernel
def _ones(word: np.uint64) -> int:
    """The compiler knows these steps, and makes one instruction of them."""
    word -= (word >> _ONE) & np.uint64(0x5555555555555555)
    pairs = np.uint64(0x3333333333333333)
    word = (word & pairs) + ((word >> np.uint64(2)) & pairs)
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return int(np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56)))


@kernel
def _changes(words: Words, place: int, chain: int) -> np.uint64:
    """The bits of a word that differ from the draw before; 0s stand before and after a chain."""
    word: np.uint64 = words[place, chain]
    carried = words[place - 1, chain] >> np.uint64(63) if place else np.uint64(0)
    return word ^ ((word << _ONE) | carried)


@kernel
def count_ones(words: Words, length: int, means: Array) -> int:
    """Write each chain's share of 1s, and return how often the chains jump between 0 and 1."""
    jumps = 0
    for chain in range(len(means)):
        ones = 0
        for place in range(len(words)):
            ones += _ones(words[place, chain])
            jumps += _ones(_changes(words, place, chain))
        means[chain] = ones / length
    return jumps


@kernel
def from_bits(words: Words, length: int, means: Array, first: int, covariance: Array) -> None:
    """Write the lags from `first` on, by counting the 1s that a shift leaves in common."""
    width, flat = len(means), words.reshape(-1)
    squares = at_ends = 0.0  # at_ends: the 1s that a lag leaves with no partner, times their mean
    for chain in range(width):
        squares += means[chain] ** 2
    for lag in range(len(covariance)):
        if lag >= first:
            low, high = flat[lag // 64 * width :], flat[(lag // 64 + 1) * width :]
            shift, common = np.uint64(lag % 64), 0
            for place in range(len(high)):
                later = (low[place] >> shift) | ((high[place] << _ONE) << (np.uint64(63) - shift))
                common += _ones(flat[place] & later)
            covariance[lag] = (common + at_ends - (length + lag) * squares) / (width * length)
        last = length - 1 - lag
        early, late = words[lag // 64], words[last // 64]
        for chain in range(width):
            ones = (early[chain] >> np.uint64(lag % 64)) & _ONE
            ones += (late[chain] >> np.uint64(last % 64)) & _ONE
            at_ends += means[chain] * np.int64(ones)


@kernel
def from_jumps(words: Words, length: int, means: Array, jumps: int, covariance: Array) -> bool:
    """Write every lag from the few places where the chains jump. False if that proves too slow.

    A centred chain is a sum of steps, and the second difference of its autocovariance is minus
    that of the steps.
    """
    width, lags = len(means), len(covariance)
    places, steps = np.empty(jumps + 2, np.int64), np.empty(jumps + 2)
    covariance[:] = 0.0
    variance = slope = 0.0
    pairs_left = _MOST_PAIRS * width * length
    for chain in range(width):
        count = _list_steps(words, chain, length, means[chain], places, steps)
        variance += length * means[chain] * (1 - means[chain])
        for one in range(count):
            place, step, other = places[one], steps[one], one + 1
            slope -= step * step / 2
            while other < count and places[np.uint64(other)] - place < lags:
                gap = places[np.uint64(other)] - place
                covariance[np.uint64(gap)] += step * steps[np.uint64(other)]
                other += 1
            pairs_left -= other - one
            if pairs_left < 0:
                return False
    for lag in range(lags):
        slope -= covariance[lag]
        covariance[lag], variance = variance / (width * length), variance + slope
    return True


@kernel
def _list_steps(
    words: Words, chain: int, length: int, mean: float, places: NDArray[np.int64], steps: Array
) -> int:
    """Where the centred chain steps and by how much, from 0 before it to 0 after. Two may meet."""
    places[0], steps[0], count, step = 0, -mean, 1, 1.0
    for place in range(len(words)):
        changes = _changes(words, place, chain)
        while changes:
            places[count], steps[count] = 64 * place + _ones(~changes & (changes - _ONE)), step
            changes &= changes - _ONE
            count, step = count + 1, -step
    places[count], steps[count] = length, mean
    return count + 1
