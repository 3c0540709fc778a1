"""Draws in, block summaries out, in flat memory and to the same bits however they are batched."""

import numpy as np

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.stats.blocks import Blocks
from streamdiag.stats.checkpoints import SLOTS
from streamdiag.stats.compute import column_chunks, kernel

_MEAN, _SQUARES, _LOW, _HIGH = range(4)


class Accumulator:
    def __init__(self, chains: int, columns: int, parameters: Indices, width: int = 1) -> None:
        """A draw counts as a move when any of the `parameters` columns changes."""
        self.count = 0
        self.width = width
        self._parameters = parameters
        self._closed = np.empty((4, SLOTS, chains, columns))
        self._open = np.empty((4, chains, columns))  # sums about `_origin`, and the range
        self._origin, self.first, self._previous = np.zeros((3, chains, columns))
        self._moves = np.zeros((SLOTS, chains))
        self.nans, self.non_finite = np.zeros((2, chains, columns), np.int64)
        self.last_non_finite = np.full((chains, columns), -1)

    def add(self, values: Array, start: int, stop: int) -> None:
        """Take draws [start, stop) of a C-ordered (chains, draws, columns) array."""
        while start < stop:
            slot, filled = divmod(self.count, self.width)
            end = min(stop, start + self.width - filled)
            if not self.count:
                self.first[:] = self._previous[:] = values[:, start]
            if not filled:
                self._origin[:] = self._open[_LOW:] = values[:, start]
                self._open[:_LOW] = self._moves[slot] = 0
            _add(values, start, end, self._origin, self._open)
            _count_moves(values, start, end, self._parameters, self._previous, self._moves[slot])
            self._previous[:] = values[:, end - 1]
            if not np.isfinite(self._open[_SQUARES]).all():
                self._note_non_finite(values[:, start:end])
            self.count += end - start
            start = end
            if self.count % self.width == 0:
                self._closed[:, slot] = _finish(self._open, self._origin, self.width)
                if slot == SLOTS - 1:
                    self._widen()

    @property
    def block_count(self) -> int:
        return self.count // self.width

    def blocks(self, columns: Indices, dropped: int = 0) -> Blocks:
        """The blocks of some ascending columns; the last block takes the draws left over."""
        whole, extra = divmod(self.count, self.width)
        chosen = as_slice(columns)
        parts = self._closed[:, dropped:whole, :, chosen]
        counts = np.full(whole - dropped, float(self.width))
        if extra:
            parts = parts.copy()
            rest = _finish(self._open[:, :, chosen], self._origin[:, chosen], extra)
            parts[:, -1] = _merge(parts[:, -1], self.width, rest, extra)
            counts[-1] += extra
        return Blocks(counts, *parts)

    def all_nan(self, columns: Indices) -> Mask:
        """Whether each is NaN in every draw."""
        return np.asarray((self.nans[:, columns] == self.count).all(axis=0) & (self.count > 0))

    def move_rate(self, dropped: int) -> Array:
        """Each chain's share of draws that differ from the one before, after `dropped` blocks."""
        moves = self._moves[dropped : -(-self.count // self.width)].sum(axis=0)
        steps = self.count - max(dropped * self.width, 1)
        return np.asarray(moves / steps if steps else moves * np.nan)

    def _widen(self) -> None:
        left, right = self._closed[:, ::2], self._closed[:, 1::2]
        for slots in column_chunks(SLOTS // 2, self._open.size):
            self._closed[:, slots] = _merge(left[:, slots], self.width, right[:, slots], self.width)
        self._moves[: SLOTS // 2] = self._moves[::2] + self._moves[1::2]
        self.width *= 2

    def _note_non_finite(self, values: Array) -> None:
        chains, columns = np.nonzero(~np.isfinite(self._open[_SQUARES]))
        series = values[chains, :, columns]
        bad = ~np.isfinite(series)
        self.nans[chains, columns] += np.isnan(series).sum(axis=1)
        self.non_finite[chains, columns] += bad.sum(axis=1)
        last = self.count + bad.shape[1] - 1 - bad[:, ::-1].argmax(axis=1)
        found = bad.any(axis=1)
        self.last_non_finite[chains[found], columns[found]] = last[found]


def as_slice(columns: Indices) -> Indices | slice:
    """Ascending neighbours as a slice, which indexes without a copy."""
    if len(columns) and columns[-1] - columns[0] == len(columns) - 1:
        return slice(columns[0], columns[-1] + 1)
    return columns


@np.errstate(invalid="ignore", over="ignore")
def _finish(sums: Array, origin: Array, count: int) -> Array:
    block = sums.copy()
    shift = sums[_MEAN] / count
    block[_MEAN] = origin + shift
    block[_SQUARES] = np.maximum(sums[_SQUARES] - shift * sums[_MEAN], 0)
    if not (finite := np.isfinite(block[_SQUARES])).all():
        block[:, ~finite] = np.nan
    return block


@np.errstate(invalid="ignore", over="ignore")
def _merge(left: Array, left_count: int, right: Array, right_count: int) -> Array:
    """Chan, Golub and LeVeque (1979)."""
    merged = np.empty_like(left)
    gap = right[_MEAN] - left[_MEAN]
    shift = gap * (right_count / (left_count + right_count))
    merged[_MEAN] = left[_MEAN] + shift
    merged[_SQUARES] = left[_SQUARES] + right[_SQUARES] + left_count * gap * shift
    np.minimum(left[_LOW], right[_LOW], out=merged[_LOW])
    np.maximum(left[_HIGH], right[_HIGH], out=merged[_HIGH])
    return merged


@kernel
def _add(values: Array, start: int, stop: int, origins: Array, sums: Array) -> None:
    for chain in range(len(values)):
        origin, total, squares = origins[chain], sums[_MEAN, chain], sums[_SQUARES, chain]
        low, high = sums[_LOW, chain], sums[_HIGH, chain]
        for draw in range(start, stop):
            row = values[chain, draw]
            for column in range(len(row)):
                value = row[column]
                gap = value - origin[column]
                total[column] += gap
                squares[column] += gap * gap
                low[column] = value if value < low[column] else low[column]
                high[column] = value if value > high[column] else high[column]


@kernel
def _count_moves(
    values: Array, start: int, stop: int, columns: Indices, previous: Array, moves: Array
) -> None:
    for chain in range(len(values)):
        for draw in range(start, stop):
            for column in columns:
                old = values[chain, draw - 1, column] if draw > start else previous[chain, column]
                if abs(values[chain, draw, column] - old) > 0:  # false for NaN, unlike !=
                    moves[chain] += 1
                    break
