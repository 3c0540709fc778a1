"""How the maths is run: hot loops compiled, and chunks of columns spread over the cores."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numba
import numpy as np

from streamdiag.model.draws import Figures


def kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile with every operation in the order written, so results repeat bit for bit."""
    return _compiled(function, fastmath=set())


def summing_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile with sums free to be regrouped into vector lanes."""
    return _compiled(function, fastmath={"reassoc", "contract"})


def _compiled[**P, R](function: Callable[P, R], fastmath: set[str]) -> Callable[P, R]:
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    # With a read-only install and no writable home, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Callable[P, R], compiled)


@kernel
def scaled_gap(value: float, centre: float, scale: float) -> float:
    """For a summing kernel, whose regrouping could otherwise multiply out this difference."""
    return (value - centre) * scale


# Each thread holds several copies of a column, and memory bandwidth runs out anyway.
THREADS = min(os.process_cpu_count() or 1, 8)
CHUNK_VALUES = 1 << 17  # a chunk and its working copies stay in cache
EVEN_VALUES = 1 << 19
_SHARED_VALUES = 1 << 16  # fewer are done before a second thread has started
LONG = 1 << 20  # values; in a longer column, memory counts for more than speed


def column_chunks(columns: int, values_each: int, target: int = CHUNK_VALUES) -> list[slice]:
    width = max(1, target // max(1, values_each))
    return [slice(first, min(first + width, columns)) for first in range(0, columns, width)]


def even_chunks(columns: int, values_each: int, target: int = EVEN_VALUES) -> list[slice]:
    """Chunks of about one width, for work that keeps to one column at a time.

    They are wide, to spread the cost of Python's calls, but so many that no thread is left idle.
    """
    count = len(chunks := column_chunks(columns, values_each, target))
    if count >= 8 * THREADS:  # an uneven end costs little, and these widths suit cache lines
        return chunks
    if columns * values_each > _SHARED_VALUES:
        count = min(columns, -(-count // THREADS) * THREADS)
    return [slice(columns * n // count, columns * (n + 1) // count) for n in range(count)]


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """A pool a call: one run's work never queues behind another's, and a fork inherits none."""
    if len(items) < 2 or THREADS < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, items))


def joined(parts: Sequence[Figures], axis: int = -1) -> Figures:
    """The figures of consecutive chunks of columns, side by side."""
    return {key: np.concatenate([part[key] for part in parts], axis=axis) for key in parts[0]}
