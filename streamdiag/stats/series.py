"""Draws are kept a row a draw, and diagnosed a row a column. This turns the one into the other."""

from collections.abc import Callable

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.stats.compute import kernel

SeriesReader = Callable[[Indices], Array]  # gives those columns as a new (columns, chains, draws)

_TILE = 64  # draws, whose cache lines are all used before the next are fetched


def series_of(values: Array, columns: Indices) -> Array:
    """Some columns of (chains, draws, columns), in the order given, as (columns, chains, draws)."""
    series = np.empty((len(columns), *values.shape[:2]))
    copy_series(values, columns, series, 0)
    return series


@kernel
def copy_series(values: Array, columns: Indices, series: Array, first_chain: int) -> None:
    """As `series_of`, for the chains of `series` from `first_chain` on."""
    for chain in range(len(values)):
        for first in range(0, values.shape[1], _TILE):
            tile = values[chain, first : first + _TILE]
            for place in range(len(columns)):
                column = np.uint64(columns[place])
                out = series[place, first_chain + chain, first : first + _TILE]
                for draw in range(len(tile)):
                    out[draw] = tile[draw, column]


def halves_first(series: Array) -> Array:
    """A row a column: each chain's two halves, then the middle draws that odd lengths leave.

    Chains of even length are already in that order, and are not copied.
    """
    count, chains, draws = series.shape
    if draws % 2 == 0:
        return series.reshape(count, chains * draws)
    half, rows = draws // 2, np.empty((count, chains * draws))
    halves = rows[:, : 2 * chains * half].reshape(count, chains, 2, half)
    halves[:, :, 0], halves[:, :, 1] = series[:, :, :half], series[:, :, half + 1 :]
    rows[:, 2 * chains * half :] = series[:, :, half]
    return rows
