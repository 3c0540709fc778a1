"""Diagnostics of all the parameters at once. Columns that are linear in others are left out."""

import math

import numpy as np
from scipy.linalg import lapack, solve_triangular
from scipy.special import digamma, polygamma

from streamdiag.model.draws import Array, Indices

DRAWS_FOR_EACH = 10  # column, that the multivariate ESS needs
_REDUNDANT = 1e-10  # a column with this share of its variance left is a mix of the others
_FEWEST_BATCHES = 16  # besides two for each column
_ERRORS = (-4.5, 3.0)  # standard errors by which longer batches may differ from those that suffice


def _independent(covariance: Array) -> tuple[Indices, Array]:
    """The most columns that are independent, and the Cholesky factor of their covariance."""
    spread = np.sqrt(np.diag(covariance))
    correlation = covariance / spread / spread[:, None]
    factor, pivots, rank, _ = lapack.dpstrf(correlation, _REDUNDANT, lower=1)
    columns = pivots[:rank] - 1
    return columns, np.tril(factor[:rank, :rank]) * spread[columns, None]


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
    if not (np.diag(within) > 0).all():
        return math.nan, 0
    kept, factor = _independent(within)
    whitened = solve_triangular(factor, (means - means.mean(axis=0))[:, kept].T, lower=True)
    largest = np.linalg.norm(whitened, 2) ** 2 / (chains - 1)
    return math.sqrt((draws - 1) / draws + (1 + 1 / chains) * largest), len(kept)


def multivariate_ess(values: Array) -> tuple[float, int]:
    """The ESS of Vats, Flegal and Jones (2019), and the number of independent columns.

    It is N (|covariance| / |long-run covariance|)^(1/p), for finite (chains, draws, columns) that
    vary. Batch means alone would overstate it on slow chains. So they are taken of the residuals of
    a VAR(1) fit, whose own part is known in closed form (Andrews and Monahan, 1992).
    """
    total = values.shape[0] * values.shape[1]
    centred = values - values[0, 0]
    centred /= np.ptp(values, axis=(0, 1))
    centred -= centred.mean(axis=(0, 1))
    kept, factor = _independent(sum(chain.T @ chain for chain in centred) / (total - 1))
    rank = len(kept)
    whitening = solve_triangular(factor, np.eye(rank), lower=True).T
    white = centred[..., :rank]  # its covariance is the identity, whose determinant is 1
    for chain, out in zip(centred, white, strict=True):
        out[:] = chain[:, kept] @ whitening

    squares = (total - 1) * np.eye(rank) - white[:, -1].T @ white[:, -1]  # without the last draws
    slopes = np.linalg.lstsq(squares, sum(chain[:-1].T @ chain[1:] for chain in white))[0]
    for chain in white:
        chain[1:] -= chain[:-1] @ slopes
    long_run = _long_run_log_determinant(white[:, 1:])
    long_run -= 2 * np.linalg.slogdet(np.eye(rank) - slopes).logabsdet
    return total * math.exp(-long_run / rank), rank


def _long_run_log_determinant(series: Array) -> float:
    """By batch means about the mean of all chains; NaN if singular.

    Batches are doubled in length until longer ones agree with them, and then twice more. The series
    are overwritten.
    """
    chains, _, columns = series.shape
    means, size, found = series, 1, []
    while (freedom := chains * means.shape[1] - 1) >= 2 * columns + _FEWEST_BATCHES:
        means -= means.mean(axis=(0, 1))
        squares = sum(chain.T @ chain for chain in means)
        if size == 1 and np.linalg.eigvalsh(squares / freedom)[0] < _REDUNDANT:
            break
        # The log determinant of a Wishart matrix has a known bias and variance.
        halves = (freedom - np.arange(columns)) / 2
        estimate = np.linalg.slogdet(size * squares / 2).logabsdet - digamma(halves).sum()
        found.append((estimate, math.sqrt(polygamma(1, halves).sum())))
        means, size = (means[:, :-1:2] + means[:, 1::2]) / 2, 2 * size
    for level, (estimate, _) in enumerate(found):
        gaps = [(later - estimate) / error for later, error in found[level:]]
        if _ERRORS[0] <= min(gaps) and max(gaps) <= _ERRORS[1]:
            return float(found[min(level + 2, len(found) - 1)][0])
    return math.nan
