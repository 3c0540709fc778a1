"""Rank normalisation: one sort a column gives quantiles, normal scores and folded scores."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.stats.compute import LONG, even_chunks, kernel, parallel_map

Positions = NDArray[np.uint32]

_EXACT = 8192  # half-ranks at each end, where the normal quantile bends too fast for a series
_KNOT_STEP = 32  # half-ranks; this keeps the series' error near rounding error
_OCTAVES = 32  # of distance from the centre, that the sort's keys tell apart; 26 bits each
_BANDED = 1 << 21  # values; a longer row outgrows the cache, and is sorted a band at a time
_BAND_BITS = 10  # of a key; this makes 16 bands an octave
_PROBES = 9  # values whose median is that centre
_MOST_MOVES = 4  # for each value, before an insertion sort is given up


class Scores(NamedTuple):
    """Blom's scores of some number of values, by half-rank: 0 is rank 1, and 1 a tie at 1.5.

    The normal quantile is costly, so it is taken at knots and expanded as a Taylor series between.
    """

    table: Array  # for a long column only the first few, since all would outweigh the column
    knots: Array  # a row has a score and its slope


def scores_for(count: int) -> Scores:
    def exact(half_ranks: range) -> Array:
        ranks = np.arange(half_ranks.start, half_ranks.stop, half_ranks.step) / 2 + 1
        return np.asarray(ndtri((ranks - 0.375) / (count + 0.25)))

    ends = exact(range(min(count, _EXACT)))
    levels = exact(range(0, count + _KNOT_STEP if count > _EXACT else 0, _KNOT_STEP))
    slopes = math.sqrt(math.pi / 2) * np.exp(levels**2 / 2) / (count + 0.25)
    knots = np.column_stack([levels, slopes])
    if count > LONG:
        return Scores(ends, knots)
    _fill_table(table := np.empty(2 * count - 1), ends, knots)
    return Scores(table, knots)


@kernel
def _fill_table(table: Array, ends: Array, knots: Array) -> None:
    count = (len(table) + 1) // 2
    for half_rank in range(count):
        table[half_rank] = _score_of(half_rank, count, ends, knots)
        table[len(table) - 1 - half_rank] = -table[half_rank]


@kernel
def _score_of(half_rank: int, count: int, table: Array, knots: Array) -> float:
    lower = half_rank if half_rank < len(table) else min(half_rank, 2 * count - 2 - half_rank)
    if lower < len(table):
        score: float = table[np.uint64(lower)]
    else:
        knot = (lower + _KNOT_STEP // 2) // _KNOT_STEP
        z, step = knots[np.uint64(knot), 0], knots[np.uint64(knot), 1] * (lower - knot * _KNOT_STEP)
        third, fourth = (1 + 2 * z * z) * (1 / 6), z * (7 + 6 * z * z) * (1 / 24)
        score = z + step + step * step * (z * 0.5 + step * (third + step * fourth))
    return score if lower == half_rank else -score


def normal_scores(values: Array, *, folded: bool = True) -> Array:
    """The scores of (columns, ...) values, on a new first axis of one or two.

    With `folded`, the second is the scores of their distances from the median.
    """
    rows = np.ascontiguousarray(values.reshape(len(values), -1))
    scores, out = scores_for(rows.shape[1]), np.empty((2 if folded else 1, *rows.shape))

    def write(chunk: slice) -> None:
        ranks = Ranks(rows[chunk], np.empty(rows[chunk].shape))
        ranks.write_scores(out[0, chunk], scores)
        if folded:
            ranks.write_folded(out[1, chunk], scores, ranks.middle())

    parallel_map(write, even_chunks(*rows.shape))
    return out.reshape(len(out), *values.shape)


class Ranks:
    """Finite (columns, values) in ascending order, at 12 bytes a value. The rows are not kept."""

    def __init__(self, rows: Array, scratch: Array) -> None:
        """`scratch`, of the same shape, becomes `ordered`."""
        self.ordered, self._positions = scratch, np.empty(rows.shape, np.uint32)
        sort = _sort_by_bands if rows.shape[1] > _BANDED else _sort
        sort(rows, self._positions, self.ordered)

    def quantile(self, share: float) -> Array:
        """R's default quantile, rounded as R rounds it."""
        place = 1 + (self.ordered.shape[1] - 1) * share
        low, high = self.ordered[:, int(place) - 1], self.ordered[:, math.ceil(place) - 1]
        weight = place - int(place)
        return np.where(low == high, low, (1 - weight) * low + weight * high)

    def middle(self) -> Array:
        """R's median, which may differ from the quantile in its last bit."""
        length = self.ordered.shape[1]
        return (self.ordered[:, (length - 1) // 2] + self.ordered[:, length // 2]) / 2

    def shortest_interval(self, share: float) -> tuple[Array, Array]:
        """The ends of the HPD interval, as coda finds them: the first of the shortest."""
        rows, length = np.arange(len(self.ordered)), self.ordered.shape[1]
        span = max(1, min(length - 1, round(length * share)))
        first = (self.ordered[:, span:] - self.ordered[:, :-span]).argmin(axis=1)
        return self.ordered[rows, first], self.ordered[rows, first + span]

    def keep_first(self, count: int) -> None:
        """Rank only each row's first `count` values from now on; `ordered` is spoilt."""
        if count < self.ordered.shape[1]:
            _keep_first(self.ordered, self._positions, count)

    def write_scores(self, out: Array, scores: Scores) -> None:
        _score(self.ordered, self._positions, *scores, out)

    def write_folded(self, out: Array, scores: Scores, centres: Array) -> None:
        """The scores of the distances from `centres`; `ordered` is spoilt."""
        _score_folded(self.ordered, self._positions, centres, *scores, out)


def _sort(rows: Array, positions: Positions, ordered: Array) -> None:
    is_sorted = np.empty(len(rows), np.bool_)
    _sort_by_buckets(rows, positions, ordered, is_sorted)
    for row in np.flatnonzero(~is_sorted):
        positions[row] = np.argsort(rows[row])
        _fetch(rows[row], positions[row], ordered[row])


def _sort_by_bands(rows: Array, all_positions: Positions, ordered: Array) -> None:
    """Split each row into bands of values, and sort each band by itself."""
    for row, positions, values in zip(rows, all_positions, ordered, strict=True):
        edges = _split_into_bands(row, positions, values)
        if (widest := np.diff(edges).max()) > len(row) // 8:  # whose copies would cost memory
            _sort(row[None], positions[None], values[None])
            continue
        order, copy = np.empty(widest, np.uint32), np.empty(widest)
        for first, end in itertools.pairwise(np.unique(edges).tolist()):
            band, count = slice(first, end), end - first
            copy[:count] = values[band]
            _sort(copy[None, :count], order[None, :count], values[None, band])
            positions[band] = positions[band].take(order[:count])


@kernel
def _split_into_bands(row: Array, positions: Positions, values: Array) -> Indices:
    """Order the values by the first bits of their keys, and return where each band starts."""
    (centre, nearest), edges = _key_scale(row), np.zeros((1 << _BAND_BITS) + 1, np.intp)
    for value in row:
        edges[(_key(value, centre, nearest) >> (32 - _BAND_BITS)) + 1] += 1
    edges = edges.cumsum()
    ends = edges.copy()
    for place in range(len(row)):
        band = np.uint64(_key(row[place], centre, nearest) >> (32 - _BAND_BITS))
        slot = np.uint64(ends[band])
        values[slot], positions[slot] = row[place], place
        ends[band] += 1
    return edges


@kernel
def _sort_by_buckets(rows: Array, positions: Positions, ordered: Array, is_sorted: Mask) -> None:
    """A bucket sort, with about one value a bucket. It is several times faster than argsort.

    It gives up on a row whose values crowd into few buckets without being equal.
    """
    length = rows.shape[1]
    for column in range(len(rows)):
        row, order, values = rows[column], positions[column], ordered[column]
        borrowed = values.view(np.uint32)
        buckets, starts = borrowed[:length], borrowed[length:]
        centre, nearest = _key_scale(row)
        for place in range(length):
            buckets[place] = _key(row[place], centre, nearest)
        _spread_evenly(buckets)
        for place in range(length):
            starts[place] = 0
        for bucket in buckets:
            starts[bucket] += 1
        total = 0
        for place in range(length):
            starts[place], total = total, total + starts[place]
        for place in range(length):
            bucket = buckets[place]
            start = starts[bucket]
            order[start], starts[bucket] = place, start + 1
        _fetch(row, order, values)
        _bubble_once(values, order)
        is_sorted[column] = _sort_by_insertion(values, order)


@kernel
def _key(value: float, centre: float, nearest: int) -> int:
    """32 bits that rise with the value: about the log of its distance from a centre.

    So no heavy tail, scale or offset crowds the keys.
    """
    size = max(_size_bits(value - centre) - nearest, 0) >> 26
    return (1 << 31) + size if value >= centre else (1 << 31) - 1 - size


@kernel
def _key_scale(row: Array) -> tuple[float, int]:
    """The centre for a row's keys, and the bits of the least distance that they tell from 0."""
    centre, furthest = _rough_median(row), 0
    for place in range(len(row)):
        furthest = max(furthest, _size_bits(row[place] - centre))
    return centre, furthest - ((_OCTAVES << 52) - 1)


@kernel
def _size_bits(value: float) -> int:
    """The bits of a float's size, which as an integer are about its log."""
    return int(np.float64(abs(value)).view(np.int64))


@kernel
def _rough_median(row: Array) -> float:
    probes = np.empty(_PROBES)
    for probe in range(_PROBES):
        probes[probe] = row[(2 * probe + 1) * len(row) // (2 * _PROBES)]
    _sort_by_insertion(probes, np.empty(_PROBES, np.uint32))
    return float(probes[_PROBES // 2])


@kernel
def _spread_evenly(keys: Positions) -> None:
    """Turn keys into rough ranks: count those in each band of keys, and interpolate within it."""
    shift = 24 if len(keys) < 1 << 11 else 22
    below = np.zeros((1 << (32 - shift)) + 1, np.uint32)
    for key in keys:
        below[np.uint64((key >> shift) + 1)] += 1
    for band in range(1, len(below)):
        below[band] += below[band - 1]
    for place in range(len(keys)):
        band, within = keys[place] >> shift, keys[place] & ((1 << shift) - 1)
        first, last = np.int64(below[np.uint64(band)]), np.int64(below[np.uint64(band + 1)])
        keys[place] = first + (((last - first) * within) >> shift)


@kernel
def _fetch(row: Array, positions: Positions, values: Array) -> None:
    for place in range(len(row)):
        values[place] = row[positions[place]]


@kernel
def _bubble_once(values: Array, positions: Positions) -> None:
    """Without branches, this mends most of what an insertion sort would mispredict."""
    top, top_position = values[0], np.int64(positions[0])
    for place in range(len(values) - 1):
        value, position = values[place + 1], np.int64(positions[place + 1])
        swap = (position ^ top_position) & -np.int64(value < top)
        values[place], positions[place] = min(value, top), top_position ^ swap
        top, top_position = max(value, top), position ^ swap
    values[-1], positions[-1] = top, top_position


@kernel
def _sort_by_insertion(values: Array, positions: Positions) -> bool:
    moves_left, one = _MOST_MOVES * len(values), np.uint64(1)
    for place in range(1, len(values)):
        slot = np.uint64(place)
        if values[slot] < values[slot - one]:
            value, position = values[np.uint64(place)], positions[np.uint64(place)]
            while slot and values[slot - one] > value:
                values[slot], positions[slot] = values[slot - one], positions[slot - one]
                slot = np.uint64(slot - one)
            values[slot], positions[slot] = value, position
            moves_left -= place - int(np.int64(slot))
            if moves_left < 0:
                return False
    return True


@kernel
def _keep_first(ordered: Array, all_positions: Positions, count: int) -> None:
    for column in range(len(ordered)):
        values, positions, kept = ordered[column], all_positions[column], np.uint64(0)
        for place in range(len(values)):
            if positions[place] < count:
                values[kept], positions[kept] = values[place], positions[place]
                kept += np.uint64(1)


@kernel
def _score(
    ordered: Array, all_positions: Positions, table: Array, knots: Array, out: Array
) -> None:
    count = out.shape[1]
    for column in range(len(ordered)):
        values, positions, scores, first = ordered[column], all_positions[column], out[column], 0
        while first < count:
            while first + 1 < count and values[np.uint64(first + 1)] != values[np.uint64(first)]:
                scores[positions[np.uint64(first)]] = _score_of(2 * first, count, table, knots)
                first += 1
            last = first
            while last + 1 < count and values[np.uint64(last + 1)] == values[np.uint64(first)]:
                last += 1
            score = _score_of(first + last, count, table, knots)
            scores[positions[np.uint64(first)]] = score
            while first < last:
                first += 1
                scores[positions[np.uint64(first)]] = score
            first += 1


@kernel
def _score_folded(
    ordered: Array, all_positions: Positions, centres: Array, table: Array, knots: Array, out: Array
) -> None:
    """Distances from a centre come out sorted when the two ends are merged inward."""
    count = out.shape[1]
    for column in range(len(ordered)):
        values, positions, scores = ordered[column], all_positions[column], out[column]
        centre = centres[column]
        for place in range(count):
            values[place] = abs(values[place] - centre)
        distances = values.view(np.int64)  # which are in the same order, and compare sooner
        left, right = 0, count - 1
        while left <= right:
            low, high = distances[np.uint64(left)], distances[np.uint64(right)]
            while left < right:  # until a tie
                next_low = distances[np.uint64(left + 1)]
                next_high = distances[np.uint64(right - 1)]
                furthest, rank = max(low, high), right - left
                if (low == high) | (next_low == furthest) | (next_high == furthest):
                    break
                # The side is a coin's toss, so it is chosen by arithmetic and not by a branch.
                from_left = (high - low) >> 63  # all ones, or 0
                score = _score_of(2 * rank, count, table, knots)
                scores[positions[np.uint64(right - (rank & from_left))]] = score
                left, right = left - from_left, right - 1 - from_left
                low = (next_low & from_left) | (low & ~from_left)
                high = (high & from_left) | (next_high & ~from_left)
            furthest, rank = max(low, high), right - left
            first, last = left, right
            while left <= right and distances[np.uint64(left)] == furthest:
                left += 1
            while left <= right and distances[np.uint64(right)] == furthest:
                right -= 1
            score = _score_of(rank + right - left + 1, count, table, knots)
            for place in range(first, left):
                scores[positions[np.uint64(place)]] = score
            for place in range(right + 1, last + 1):
                scores[positions[np.uint64(place)]] = score
