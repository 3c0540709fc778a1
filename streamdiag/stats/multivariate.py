"""The multivariate potential scale reduction factor of Brooks and Gelman (1998)."""

import math

import numpy as np
from scipy.linalg import lapack, solve_triangular

from streamdiag.draws import Array

_REDUNDANT = 1e-10  # a column with this share of its variance left is a mix of the others


def multivariate_psrf(values: Array) -> tuple[float, int]:
    """The factor for finite (chains, draws, columns), and the number of independent columns."""
    chains, draws, columns = values.shape
    if chains < 2 or not 2 <= columns < chains * (draws - 1):
        return math.nan, 0
    scale = np.ptp(values, axis=(0, 1))
    means, within = np.empty((chains, columns)), np.zeros((columns, columns))
    for mean, chain in zip(means, values, strict=True):
        centred = (chain - values[0, 0]) / scale
        mean[:] = centred.mean(axis=0)
        centred -= mean
        within += centred.T @ centred
    within /= chains * (draws - 1)
    spread = np.sqrt(np.diag(within))
    if not (spread > 0).all():
        return math.nan, 0
    factor, pivots, rank, _ = lapack.dpstrf(within / spread / spread[:, None], _REDUNDANT, lower=1)
    gaps = ((means - means.mean(axis=0)) / spread)[:, pivots[:rank] - 1]
    whitened = solve_triangular(factor[:rank, :rank], gaps.T, lower=True)
    largest = np.linalg.norm(whitened, 2) ** 2 / (chains - 1)
    return math.sqrt((draws - 1) / draws + (1 + 1 / chains) * largest), int(rank)
