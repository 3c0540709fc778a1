"""Draws in, block summaries out, in flat memory and to the same bits however they are batched.

A block's sums are in the unit that `unit_for` gives its range. That is 1 unless the squares of such
draws would overflow or vanish, and otherwise a power of two, which changes no digit.
"""

import math

import numpy as np

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.stats.blocks import Blocks
from streamdiag.stats.checkpoints import SLOTS
from streamdiag.stats.compute import LONG, column_chunks, even_chunks, kernel, parallel_map
from streamdiag.stats.degenerate import LARGEST_PLAIN, unit_for, units_for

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
        self._is_closed = False
        self._is_extreme = False  # whether any unit may be other than 1
        self._scales = np.ones((chains, columns))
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
            is_finite = self._add_to_block(values, start, end, slot, is_new=not filled)
            if not is_finite:
                self._note_non_finite(values[:, start:end])
            self.count += end - start
            start = end
            if self.count % self.width == 0:
                _finish(self._open, self._origin, self._scales, self.width, self._closed[:, slot])
                if slot == SLOTS - 1:
                    self._widen()

    def _add_to_block(self, values: Array, start: int, stop: int, slot: int, is_new: bool) -> bool:
        """Whether the block's sums are still finite."""

        def add(chains: slice) -> tuple[bool, bool]:
            span = values, chains.start, chains.stop, start, stop, is_new
            _count_moves(*span, self._parameters, self._previous, self._moves[slot])
            return _add(*span, self._origin, self._open, self._scales)

        chains, _, columns = values.shape
        if (stop - start) * chains * columns <= LONG:
            is_extreme, is_finite = add(slice(0, chains))
        else:
            extreme, finite = zip(*parallel_map(add, even_chunks(chains, LONG)), strict=True)
            is_extreme, is_finite = any(extreme), all(finite)
        self._is_extreme |= is_extreme
        return is_finite

    def close(self) -> None:
        """Take no more draws. Those left over join the last block now, which spares copies."""
        if self.count % self.width:
            self._closed[:, self.block_count - 1] = self._last_block(slice(None))
        self._is_closed = True

    @property
    def block_count(self) -> int:
        return self.count // self.width

    def blocks(self, columns: Indices, dropped: int = 0) -> Blocks:
        """The blocks of some ascending columns; the last block takes the draws left over."""
        whole, extra = divmod(self.count, self.width)
        chosen = as_slice(columns)
        parts = self._closed[:, dropped:whole, :, chosen]
        counts = np.full(whole - dropped, float(self.width))
        counts[-1:] += extra
        if extra and not self._is_closed:
            parts = parts.copy()
            parts[:, -1] = self._last_block(chosen)
        if not self._is_extreme:
            return Blocks(counts, *parts)
        means, _, low, high = parts
        unit = units_for(np.fmax.reduce(np.fmax(-low, high), axis=(0, 1), initial=0))
        squares = _squares_in(parts, unit)
        return Blocks(counts, means / unit, squares, low / unit, high / unit, unit)

    def all_nan(self, columns: Indices) -> Mask:
        """Whether each is NaN in every draw."""
        return np.asarray((self.nans[:, columns] == self.count).all(axis=0) & (self.count > 0))

    def move_rate(self, dropped: int) -> Array:
        """Each chain's share of draws that differ from the one before, after `dropped` blocks."""
        moves = self._moves[dropped : -(-self.count // self.width)].sum(axis=0)
        steps = self.count - max(dropped * self.width, 1)
        return np.asarray(moves / steps if steps else moves * np.nan)

    def _last_block(self, columns: Indices | slice) -> Array:
        """With the draws left over."""
        whole, extra = divmod(self.count, self.width)
        last = self._closed[:, whole - 1][..., columns]
        state = self._open, self._origin, self._scales
        sums, origins, scales = (np.ascontiguousarray(part[..., columns]) for part in state)
        _finish(sums, origins, scales, extra, block := np.empty(sums.shape))
        return self._merge(last, self.width, block, extra)

    def _widen(self) -> None:
        left, right = self._closed[:, ::2], self._closed[:, 1::2]
        for slots in column_chunks(SLOTS // 2, self._open.size):
            pair = left[:, slots], self.width, right[:, slots], self.width
            self._closed[:, slots] = self._merge(*pair)
        self._moves[: SLOTS // 2] = self._moves[::2] + self._moves[1::2]
        self.width *= 2

    @np.errstate(invalid="ignore", over="ignore")
    def _merge(self, left: Array, left_count: int, right: Array, right_count: int) -> Array:
        """Chan, Golub and LeVeque (1979)."""
        merged = np.empty_like(left)
        np.minimum(left[_LOW], right[_LOW], out=merged[_LOW])
        np.maximum(left[_HIGH], right[_HIGH], out=merged[_HIGH])
        gap, squares = right[_MEAN] - left[_MEAN], [left[_SQUARES], right[_SQUARES]]
        shift = gap * (right_count / (left_count + right_count))
        merged[_MEAN] = left[_MEAN] + shift
        if self._is_extreme:
            unit = units_for(merged[_HIGH] - merged[_LOW])
            gap, shift = gap / unit, shift / unit
            squares = [_squares_in(left, unit), _squares_in(right, unit)]
        merged[_SQUARES] = squares[0] + squares[1] + left_count * gap * shift
        return merged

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
def _squares_in(blocks: Array, unit: Array) -> Array:
    ratio = units_for(blocks[_HIGH] - blocks[_LOW]) / unit
    return np.where(blocks[_SQUARES] == 0, 0, blocks[_SQUARES] * ratio**2)


@kernel
def _add(
    values: Array,
    first_chain: int,
    end_chain: int,
    start: int,
    stop: int,
    is_new: bool,
    origins: Array,
    sums: Array,
    scales: Array,
) -> tuple[bool, bool]:
    """Returns whether any value is extreme, and whether all the sums are finite."""
    is_extreme, is_finite, saved = False, True, np.empty((2, values.shape[2]))
    for chain in range(first_chain, end_chain):
        origin, total, squares = origins[chain], sums[_MEAN, chain], sums[_SQUARES, chain]
        low, high, scale = sums[_LOW, chain], sums[_HIGH, chain], scales[chain]
        for column in range(len(origin) if is_new else 0):
            origin[column] = low[column] = high[column] = values[chain, start, column]
            total[column] = squares[column] = 0.0
        for column in range(len(origin)):
            saved[_MEAN, column], saved[_SQUARES, column] = total[column], squares[column]
        for draw in range(start, stop):
            row = values[chain, draw]
            for column in range(len(row)):
                value = row[column]
                gap = (value - origin[column]) * scale[column]
                total[column] += gap
                squares[column] += gap * gap
                low[column] = value if value < low[column] else low[column]
                high[column] = value if value > high[column] else high[column]
        for column in range(len(origin)):
            size, old = max(-low[column], high[column]), scale[column]
            is_odd = size > LARGEST_PLAIN * 1e-20 or 0 < size < 1e20 / LARGEST_PLAIN
            is_extreme |= is_odd and size < math.inf
            new = 1 / unit_for(high[column] - low[column]) if is_odd else 1.0
            if new != old:
                scale[column] = new  # the range has outgrown its unit, so add the draws again
                total[column] = saved[_MEAN, column] / old * new
                squares[column] = saved[_SQUARES, column] / old * new / old * new
                for draw in range(start, stop):
                    gap = (values[chain, draw, column] - origin[column]) * new
                    total[column] += gap
                    squares[column] += gap * gap
            is_finite &= squares[column] < math.inf
    return is_extreme, is_finite


@kernel
def _finish(sums: Array, origins: Array, scales: Array, count: int, block: Array) -> None:
    """Write the block of the `count` draws in these sums; all NaN if any of them is not finite."""
    for chain in range(len(origins)):
        for column in range(origins.shape[1]):
            total, squares = sums[_MEAN, chain, column], sums[_SQUARES, chain, column]
            shift = total / count
            centred = squares - shift * total
            is_finite = centred < math.inf
            mean = origins[chain, column] + shift / scales[chain, column]
            block[_MEAN, chain, column] = mean if is_finite else math.nan
            block[_SQUARES, chain, column] = max(centred, 0.0) if is_finite else math.nan
            for end in (_LOW, _HIGH):
                block[end, chain, column] = sums[end, chain, column] if is_finite else math.nan


@kernel
def _count_moves(
    values: Array,
    first_chain: int,
    end_chain: int,
    start: int,
    stop: int,
    is_new: bool,
    columns: Indices,
    previous: Array,
    moves: Array,
) -> None:
    for chain in range(first_chain, end_chain):
        if is_new:
            moves[chain] = 0
        for draw in range(start, stop):
            for column in columns:
                old = values[chain, draw - 1, column] if draw > start else previous[chain, column]
                if abs(values[chain, draw, column] - old) > 0:  # false for NaN, unlike !=
                    moves[chain] += 1
                    break
        for column in columns:
            previous[chain, column] = values[chain, stop - 1, column]
