"""The one way that hot loops are compiled."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile with every operation in the order written, so results repeat bit for bit."""
    return cast(Callable[P, R], numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def summing_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile with sums free to be regrouped into vector lanes."""
    compiler = numba.njit(
        cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"}
    )
    return cast(Callable[P, R], compiler(function))
