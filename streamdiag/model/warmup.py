"""A source's warm-up draws. They are only ever plotted, so they are thinned, or read on demand."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Array = NDArray[np.float64]


class WarmupTrace(NamedTuple):
    """Every `step`-th warm-up draw of one column."""

    chains: _Array  # (chains, draws), with NaN after the end of a shorter chain
    step: int


WarmupReader = Callable[[str], WarmupTrace | None]  # None for a name that has no warm-up


class WarmupColumns:
    """A `WarmupReader` that calls `read` once, for names and (chains, draws, columns)."""

    def __init__(self, read: Callable[[], tuple[Sequence[str], _Array]], step: int = 1) -> None:
        self._read, self._step = read, step

    @cached_property
    def _table(self) -> tuple[Sequence[str], _Array]:
        return self._read()

    def __call__(self, name: str) -> WarmupTrace | None:
        names, values = self._table
        if name not in names or not values.size:
            return None
        return WarmupTrace(values[:, :, names.index(name)], self._step)


def padded(chains: Sequence[ArrayLike]) -> _Array:
    """Chains of any lengths as one array, with NaN after the end of the shorter ones."""
    arrays = [np.asarray(chain, np.float64) for chain in chains]
    values = np.full((len(arrays), *max(array.shape for array in arrays)), np.nan)
    for row, array in zip(values, arrays, strict=True):
        row[: len(array)] = array
    return values


class ThinnedRows:
    """Every `step`-th row of a growing series. The step doubles, to keep at most `most` rows."""

    def __init__(self, most: int) -> None:
        self.rows: list[_Array] = []
        self.step = 1
        self._most, self._seen = most, 0

    def missing(self, length: int) -> range:
        """The rows to append, once the series has this length."""
        while length > self._most * self.step:
            self.rows, self.step = self.rows[::2], 2 * self.step
        return range(len(self.rows) * self.step, length, self.step)

    def add(self, block: _Array) -> None:
        """Take the series' next rows."""
        first, self._seen = self._seen, self._seen + len(block)
        wanted = self.missing(self._seen)
        self.rows += [block[row - first].copy() for row in wanted]
