"""Rank normalisation: one sort a column gives quantiles, normal scores and folded scores."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from streamdiag.model.draws import Array, Mask
from streamdiag.stats.compute import LONG, kernel

Keys = NDArray[np.int64]
Positions = NDArray[np.uint32]


def score_table(count: int) -> Array:
    """Blom's scores of ranks 1, 1.5, 2, ... `count`; tied ranks average to halves.

    It is empty for a long column, since it would take more memory than the column does.
    """
    if count > LONG:
        return np.empty(0)
    lower = _to_scores(np.arange(count, dtype=np.float64), count)
    lower[-1:] = 0.0
    return np.concatenate([lower, -lower[-2::-1]])


def _to_scores(half_ranks: Array, count: int) -> Array:
    """In place, from 0 for rank 1, 1 for rank 1.5, and so on."""
    half_ranks /= 2
    half_ranks += 0.625
    half_ranks /= count + 0.25
    return np.asarray(ndtri(half_ranks, out=half_ranks))


def normal_scores(values: Array) -> tuple[Array, Array]:
    """The scores of (columns, ...) values, and those of their distances from the median."""
    rows = values.reshape(len(values), -1)
    ranks, table = Ranks(rows, np.empty(rows.shape)), score_table(rows.shape[1])
    median, (scores, folded) = ranks.middle(), np.empty((2, *rows.shape))
    ranks.write_scores(scores, table)
    ranks.write_folded(folded, table, median)
    return scores.reshape(values.shape), folded.reshape(values.shape)


class Ranks:
    """Finite (columns, values) in ascending order, at 12 bytes a value. The rows are not kept."""

    def __init__(self, rows: Array, scratch: Array) -> None:
        """`scratch`, of the same shape, becomes `ordered`.

        Sorting integers that carry their position in the low bits is several times faster than
        argsort.
        """
        position_mask = (1 << rows.shape[1].bit_length()) - 1
        keys = np.subtract(rows, rows[:, -1:], out=scratch).view(np.int64)
        _pack(keys, position_mask)
        keys.sort(axis=1)
        self.ordered, self._positions = scratch, np.empty(rows.shape, np.uint32)
        np.bitwise_and(keys, position_mask, out=self._positions, casting="unsafe")
        settled = np.empty(len(rows), np.bool_)
        _unpack(rows, self._positions, self.ordered, settled)
        for row in np.flatnonzero(~settled):
            self._positions[row] = np.argsort(rows[row])
            self.ordered[row] = rows[row, self._positions[row]]

    def quantile(self, share: float) -> Array:
        """R's default quantile, rounded as R rounds it."""
        place = 1 + (self.ordered.shape[1] - 1) * share
        low, high = self.ordered[:, int(place) - 1], self.ordered[:, int(np.ceil(place)) - 1]
        weight = place - int(place)
        return np.where(low == high, low, (1 - weight) * low + weight * high)

    def middle(self) -> Array:
        """R's median, which may differ from the quantile in its last bit."""
        length = self.ordered.shape[1]
        return (self.ordered[:, (length - 1) // 2] + self.ordered[:, length // 2]) / 2

    def keep_first(self, count: int) -> None:
        """Rank only each row's first `count` values from now on; `ordered` is spoilt."""
        if count < self.ordered.shape[1]:
            _keep_first(self.ordered, self._positions, count)

    def write_scores(self, out: Array, table: Array) -> None:
        _score(self.ordered, self._positions, table, out)
        if not len(table):
            _to_scores(out, out.shape[1])

    def write_folded(self, out: Array, table: Array, centres: Array) -> None:
        """The scores of the distances from `centres`."""
        _score_folded(self.ordered, self._positions, centres, table, out)
        if not len(table):
            _to_scores(out, out.shape[1])

    def write_at_most(self, out: Array, limits: Array) -> None:
        """For each row's first values, 1 if at most its limit and else 0. Before `keep_first`."""
        _mark_at_most(self.ordered, self._positions, limits, out)


@kernel
def _pack(keys: Keys, position_mask: int) -> None:
    for column in range(keys.shape[0]):
        row = keys[column]
        for position in range(len(row)):
            bits = row[position]
            ascending = bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)
            row[position] = (ascending & ~position_mask) | position


@kernel
def _unpack(rows: Array, all_positions: Positions, ordered: Array, settled: Mask) -> None:
    """Fetch the values, and mend by insertion the order that the keys' lost bits hid."""
    length = rows.shape[1]
    for column in range(rows.shape[0]):
        source, positions, values = rows[column], all_positions[column], ordered[column]
        for place in range(length):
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
def _keep_first(ordered: Array, all_positions: Positions, count: int) -> None:
    for column in range(len(ordered)):
        values, positions, kept = ordered[column], all_positions[column], 0
        for place in range(len(values)):
            if positions[place] < count:
                values[np.uint64(kept)], positions[np.uint64(kept)] = (
                    values[place],
                    positions[place],
                )
                kept += 1


@kernel
def _score(ordered: Array, all_positions: Positions, table: Array, out: Array) -> None:
    count = out.shape[1]
    for column in range(len(ordered)):
        values, positions, scores, first = ordered[column], all_positions[column], out[column], 0
        while first < count:
            last = first
            while last + 1 < count and values[np.uint64(last + 1)] == values[np.uint64(first)]:
                last += 1
            score = table[np.uint64(first + last)] if len(table) else first + last
            for place in range(first, last + 1):
                scores[positions[np.uint64(place)]] = score
            first = last + 1


@kernel
def _score_folded(
    ordered: Array, all_positions: Positions, centres: Array, table: Array, out: Array
) -> None:
    """Distances from a centre come out sorted when its two sides are merged outward."""
    count = out.shape[1]
    for column in range(len(ordered)):
        values, positions, scores = ordered[column], all_positions[column], out[column]
        centre = centres[column]
        right = _count_at_most(values[:count], centre)
        left, first, distance = right - 1, 0, -1.0
        run_left, run_right = left, right  # where the present run of equal distances began
        for place in range(count + 1):
            down = centre - values[np.uint64(left)] if left >= 0 else np.inf
            up = values[np.uint64(right)] - centre if right < count else np.inf
            goes_down = left >= 0 and (down < up or right == count)
            nearest = down if goes_down else up
            if nearest != distance or place == count:
                if place - first > 1:  # a tie, which was scored as if it were none
                    tied = table[np.uint64(first + place - 1)] if len(table) else first + place - 1
                    for member in range(left + 1, run_left + 1):
                        scores[positions[member]] = tied
                    for member in range(run_right, right):
                        scores[positions[member]] = tied
                first, distance, run_left, run_right = place, nearest, left, right
            if place < count:
                score = table[np.uint64(2 * place)] if len(table) else 2 * place
                scores[positions[np.uint64(left if goes_down else right)]] = score
                left, right = (left - 1, right) if goes_down else (left, right + 1)


@kernel
def _mark_at_most(ordered: Array, all_positions: Positions, limits: Array, out: Array) -> None:
    """Fill with the commoner mark, and then visit only the tail."""
    length, count = ordered.shape[1], out.shape[1]
    for column in range(len(ordered)):
        positions, marks = all_positions[column], out[column]
        cut = _count_at_most(ordered[column], limits[column])
        is_low = 2 * cut < length
        for place in range(count):
            marks[place] = 0.0 if is_low else 1.0
        for place in range(0 if is_low else cut, cut if is_low else length):
            if positions[place] < count:
                marks[positions[place]] = 1.0 if is_low else 0.0


@kernel
def _count_at_most(ascending: Array, limit: float) -> int:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] <= limit else (low, middle)
    return low
