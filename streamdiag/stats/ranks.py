"""Rank normalisation: one sort a column gives quantiles, normal scores and folded scores."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from streamdiag.model.draws import Array, Mask
from streamdiag.stats.compute import kernel

Keys = NDArray[np.int64]


class Ranked(NamedTuple):
    ordered: Array  # every value, ascending
    scores: Array  # in the order given
    folded: Array  # the scores of distances from the median


def normal_scores(count: int) -> Array:
    """Blom's scores of ranks 1, 1.5, 2, ... `count`; tied ranks average to halves."""
    lower = ndtri((np.arange(count) / 2 + 0.625) / (count + 0.25))
    lower[-1:] = 0.0
    return np.concatenate([lower, -lower[-2::-1]])


def rank(columns: Array, table: Array) -> Ranked:
    """Sort finite (columns, values), and score as many leading values as `table` was made for.

    Sorting integers that carry their position in the low bits is several times faster than argsort.
    """
    count, length = columns.shape
    position_mask = (1 << length.bit_length()) - 1
    keys = np.empty((count, length), np.int64)
    np.subtract(columns, columns[:, -1:], out=keys.view(np.float64))
    _pack(keys, position_mask)
    keys.sort(axis=1)
    ordered, settled = np.empty((count, length)), np.empty(count, np.bool_)
    _unpack(columns, keys, position_mask, ordered, settled)
    for column in np.flatnonzero(~settled):
        keys[column] = np.argsort(columns[column])
        ordered[column] = columns[column, keys[column]]
    scored = (len(table) + 1) // 2
    scores, folded = np.empty((2, count, scored))
    scratch = np.empty(length + 2), np.empty(length), np.empty(length, np.int64)
    _score_columns(ordered, keys, table, *scratch, scores, folded)
    return Ranked(ordered, scores, folded)


def quantile(ordered: Array, share: float) -> Array:
    """R's default quantile of sorted rows, rounded as R rounds it."""
    place = 1 + (ordered.shape[1] - 1) * share
    low, high = ordered[:, int(place) - 1], ordered[:, int(np.ceil(place)) - 1]
    weight = place - int(place)
    return np.where(low == high, low, (1 - weight) * low + weight * high)


@kernel
def _pack(keys: Keys, position_mask: int) -> None:
    for column in range(keys.shape[0]):
        row = keys[column]
        for position in range(len(row)):
            bits = row[position]
            ascending = bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)
            row[position] = (ascending & ~position_mask) | position


@kernel
def _unpack(columns: Array, keys: Keys, position_mask: int, ordered: Array, settled: Mask) -> None:
    """Turn keys into positions, and mend by insertion the order that their lost bits hid."""
    length = columns.shape[1]
    for column in range(columns.shape[0]):
        source, positions, values = columns[column], keys[column], ordered[column]
        for place in range(length):
            positions[place] &= position_mask
            values[place] = source[positions[place]]
        moves_left = 8 * length
        for place in range(1, length):
            value, position = values[place], positions[place]
            if value < values[place - 1] and moves_left > 0:
                slot = place
                while slot and values[slot - 1] > value:
                    values[slot], positions[slot] = values[slot - 1], positions[slot - 1]
                    slot -= 1
                values[slot], positions[slot] = value, position
                moves_left -= place - slot
        settled[column] = moves_left > 0


@kernel
def _score(values: Array, positions: Keys, table: Array, scores: Array) -> None:
    count = len(scores)
    first = 0
    while first < count:
        last = first
        while last + 1 < count and values[last + 1] == values[first]:
            last += 1
        score = table[first + last]
        for place in range(first, last + 1):
            scores[np.uint64(positions[place])] = score
        first = last + 1


@kernel
def _score_columns(
    ordered: Array,
    keys: Keys,
    table: Array,
    kept: Array,
    distances: Array,
    by_distance: Keys,
    scores: Array,
    folded: Array,
) -> None:
    length, scored = ordered.shape[1], scores.shape[1]
    for column in range(len(ordered)):
        values, positions = ordered[column], keys[column]
        median = (values[(length - 1) // 2] + values[length // 2]) / 2
        count = below = 0
        for place in range(length):
            kept[count + 1], positions[count] = values[place], positions[place]
            is_scored = positions[count] < scored
            count += is_scored
            below += is_scored & (values[place] < median)
        _score(kept[1:], positions, table, scores[column])
        # Distances from the median come out sorted when merged outward between two sentinels.
        kept[0], kept[scored + 1] = -np.inf, np.inf
        left, right = below, below + 1
        for place in range(scored):
            down, up = median - kept[np.uint64(left)], kept[np.uint64(right)] - median
            goes_down = down < up
            distances[place] = down if goes_down else up
            by_distance[place] = positions[np.uint64((left if goes_down else right) - 1)]
            left -= goes_down
            right += 1 - goes_down
        _score(distances, by_distance, table, folded[column])
