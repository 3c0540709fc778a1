"""Thinning that keeps the extremes, for drawing long traces."""

import numpy as np

from streamdiag.draws import Array, Indices


def envelope(series: Array, bins: int) -> tuple[Indices, Array, Array]:
    """Each bin's first index, least and greatest value along the last axis; NaN is passed over."""
    length = series.shape[-1]
    bins = min(bins, length)
    starts = np.arange(bins) * length // max(bins, 1)
    low = np.fmin.reduceat(series, starts, axis=-1)
    return starts, low, np.fmax.reduceat(series, starts, axis=-1)
