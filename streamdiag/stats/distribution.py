"""What a picture of draws needs, in a terminal or on a page."""

import numpy as np
from numpy.typing import ArrayLike

from streamdiag.model.draws import Array, Indices

MOST_BARS = 60
FENCE = 5.0  # interquartile ranges beyond a quartile


def discrete_levels(values: Array) -> Array | None:
    """The distinct values, if they are few enough for a bar each and are not merely few draws."""
    if len(np.unique(values.flat[:1000])) > MOST_BARS:  # which spares sorting them all
        return None
    levels = np.unique(values)
    whole = bool((levels == levels.round()).all())
    if len(levels) == 1 or (whole and len(levels) <= MOST_BARS):
        return levels
    return levels if len(levels) <= min(12, values.size // 10) else None


def quantiles(values: Array, shares: ArrayLike) -> Array:
    """As `np.quantile`, which for more than a few shares takes several times as long as a sort."""
    ordered, places = np.sort(values, axis=None), np.multiply(shares, values.size - 1)
    low, high = ordered[np.floor(places).astype(np.intp)], ordered[np.ceil(places).astype(np.intp)]
    return np.asarray(low + (high - low) * (places % 1))


def central_range(values: Array) -> tuple[float, float]:
    """The range, less at most 1% at each end where far tails would squeeze the rest into a bin."""
    least, low, first, third, high, most = quantiles(values, [0, 0.01, 0.25, 0.75, 0.99, 1])
    reach = FENCE * (third - first)
    low, high = max(least, min(low, first - reach)), min(most, max(high, third + reach))
    return (float(low), float(high)) if low < high else (float(least), float(most))


def rank_shares(chains: Array, bins: int) -> Array:
    """Each chain's share of each bin of pooled ranks, relative to an even split.

    A tied value is spread over all the ranks it could take, so that discrete chains look flat too.
    """
    ordered = np.sort(chains, axis=1)
    edges = np.linspace(0, chains.size, bins + 1)
    at_edge = np.sort(ordered, axis=None)[np.minimum(edges.astype(np.intp), chains.size - 1)]
    below = np.array([np.searchsorted(chain, at_edge, "left") for chain in ordered])
    tied = np.array([np.searchsorted(chain, at_edge, "right") for chain in ordered]) - below
    counts = below + tied * (edges - below.sum(axis=0)) / tied.sum(axis=0)
    return np.asarray(np.diff(counts, axis=1) * bins / chains.shape[1])


def envelope(series: Array, bins: int) -> tuple[Indices, Array, Array]:
    """Each bin's first index, least and greatest value along the last axis; NaN is passed over."""
    length = series.shape[-1]
    bins = min(bins, length)
    starts = np.arange(bins) * length // max(bins, 1)
    low = np.fmin.reduceat(series, starts, axis=-1)
    return starts, low, np.fmax.reduceat(series, starts, axis=-1)
