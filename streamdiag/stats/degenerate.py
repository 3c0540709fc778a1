"""Columns on which the usual sums mean little: those that hardly vary, or are vast or minute."""

import math

import numpy as np

from streamdiag.model.draws import Array, Mask
from streamdiag.stats.compute import kernel

_LAST_BITS = 32 * np.finfo(np.float64).eps
FEWEST_MINORITY = 10
LARGEST_PLAIN = 1e90  # sums of squares are safe for sizes between this and its reciprocal


@kernel
def unit_for(size: float) -> float:
    """1, or for a vast or minute size a power of two near it."""
    if not (LARGEST_PLAIN < size < math.inf or 0 < size < 1 / LARGEST_PLAIN):
        return 1.0
    return math.ldexp(1.0, max(math.frexp(size)[1] - 1, -1020))


def units_for(sizes: Array) -> Array:
    units = np.ones(sizes.shape)
    if (odd := (sizes > LARGEST_PLAIN) | ((sizes > 0) & (sizes < 1 / LARGEST_PLAIN))).any():
        _to_units(chosen := sizes[odd])
        units[odd] = chosen
    return units


@kernel
def _to_units(sizes: Array) -> None:
    for place in range(len(sizes)):
        sizes[place] = unit_for(sizes[place])


def is_fixed(low: Array, high: Array) -> Mask:
    """Whether a finite range is no wider than rounding error."""
    with np.errstate(invalid="ignore", over="ignore"):
        width = high - low
        return np.isfinite(width) & (width <= _LAST_BITS * np.maximum(np.abs(low), np.abs(high)))


def is_rare(ordered: Array) -> Mask:
    """Whether a sorted row varies, but under 10 of its values differ from the commonest."""
    length = ordered.shape[1]
    if length < 2 * FEWEST_MINORITY:
        return np.zeros(len(ordered), np.bool_)
    ends = np.hstack([ordered[:, :FEWEST_MINORITY], ordered[:, -FEWEST_MINORITY:]])
    minority = (ends != ordered[:, length // 2, None]).sum(axis=1)
    return np.asarray((minority > 0) & (minority < FEWEST_MINORITY))
