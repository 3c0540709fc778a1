"""Where a tracker finds its draws."""

from typing import Protocol

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.stats.accumulator import as_slice


class Source(Protocol):
    """Both methods give (chains, draws, columns) for draws [start, stop) of the first `chains`."""

    def rows(self, chains: int, start: int, stop: int) -> Array:
        """Every column, in C order."""

    def columns(self, chains: int, start: int, stop: int, columns: Indices) -> Array:
        """Some columns, given in ascending order."""


class ArraySource:
    def __init__(self, values: Array) -> None:
        self._values = values

    def rows(self, chains: int, start: int, stop: int) -> Array:
        return np.require(self._values[:chains, start:stop], requirements=["C", "W"])

    def columns(self, chains: int, start: int, stop: int, columns: Indices) -> Array:
        return self._values[:chains, start:stop, as_slice(columns)]
