"""Columns that hardly vary, on which the usual diagnostics mean little."""

import numpy as np

from streamdiag.model.draws import Array, Mask

_LAST_BITS = 32 * np.finfo(np.float64).eps
FEWEST_MINORITY = 10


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
