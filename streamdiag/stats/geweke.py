"""Geweke's (1992) comparison of the mean early and late in a chain."""

import math

import numpy as np

from streamdiag.draws import Array, Indices
from streamdiag.stats.spectral import spectrum_at_zero

CRITICAL = 1.96


def geweke(series: Array, first: float = 0.1, last: float = 0.5) -> Array:
    """z along the last axis, for the `first` share of the draws against the `last`."""
    length = series.shape[-1]
    if length < 3:
        return np.full(series.shape[:-1], np.nan)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        early = series[..., : math.ceil(1 + first * (length - 1))]
        late = series[..., math.floor(length - last * (length - 1)) - 1 :]
        # Means are taken about one draw, to keep their digits at a large offset.
        origin = series[..., -1:]
        gap = (early - origin).mean(axis=-1) - (late - origin).mean(axis=-1)
        variance = sum(spectrum_at_zero(part) / part.shape[-1] for part in (early, late))
        return np.asarray(gap / np.sqrt(variance))


def geweke_by_start(
    series: Array, first: float = 0.1, last: float = 0.5, points: int = 20
) -> tuple[Indices, Array]:
    """How many draws are dropped, up to half, and z after each drop along a new last axis."""
    starts = np.unique(np.ceil(np.linspace(0, max(series.shape[-1] - 1, 0) / 2, points)))
    dropped = starts.astype(np.intp)
    return dropped, np.stack([geweke(series[..., n:], first, last) for n in dropped], axis=-1)
