"""Split and nested R-hat and the Gelman-Rubin factor, from (chains, columns) moments."""

from collections.abc import Sequence

import numpy as np
from scipy.special import fdtri

from streamdiag.model.draws import Array, Indices


def rhat(means: Array, variances: Array, draws: float) -> Array:
    """Split R-hat (Gelman et al., 2013), when the chains given are half-chains."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        ratio = means.var(axis=0, ddof=1) / variances.mean(axis=0)
        return np.asarray(np.sqrt(ratio + (draws - 1) / max(draws, 1)))


def group_members(groups: Sequence[int]) -> Indices:
    """The chains of each group, a row a group."""
    return np.argsort(groups, kind="stable").reshape(len(set(groups)), -1)


def nested_rhat(means: Array, variances: Array, groups: Sequence[int]) -> Array:
    """Nested R-hat (Margossian et al., 2024) over two or more groups of equal size."""
    members = group_members(groups)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        within = variances.mean(axis=0)
        if members.shape[1] > 1:
            within = within + means[members].var(axis=1, ddof=1).mean(axis=0)
        between = means[members].mean(axis=1).var(axis=0, ddof=1)
        return np.asarray(np.sqrt(1 + between / within))


def halves_rhat(
    means: Array, variances: Array, draws: float, groups: Sequence[int] | None
) -> Array:
    """R-hat of half-chains, ordered chain by chain; between groups where there are groups.

    Like a lone chain, a lone group is compared with itself: first halves against second halves.
    """
    if groups is None:
        return rhat(means, variances, draws)
    labels = np.repeat(groups, 2) if len(set(groups)) > 1 else np.tile([0, 1], len(groups))
    return nested_rhat(means, variances, labels.tolist())


def psrf(means: Array, variances: Array, draws: int) -> tuple[Array, Array]:
    """The estimate and its 97.5% upper limit, from (chains, columns) moments."""
    chains = len(means)
    if chains < 2 or draws < 2:
        return np.full(means.shape[1:], np.nan), np.full(means.shape[1:], np.nan)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        # Everything is centred and in units of the within-chain variance, to keep its digits.
        within = variances.mean(axis=0)
        gaps = (means - means.mean(axis=0)) ** 2 / within
        excess = variances / within - 1
        between = gaps.sum(axis=0) / (chains - 1) * (1 + 1 / chains)
        kept = (draws - 1) / draws
        within_variance = (excess**2).sum(axis=0) / (chains - 1) / chains
        covariance = (excess * gaps).sum(axis=0) / (chains - 1) / chains
        pooled_variance = (
            kept**2 * within_variance
            + 2 * between**2 / (chains - 1)
            + 2 * kept * (1 + 1 / chains) * covariance
        )
        freedom = 2 * (kept + between) ** 2 / pooled_variance
        correction = 1 + 2 / (freedom + 1)
        critical = fdtri(chains - 1, np.minimum(2 / within_variance, 1e12), 0.975)
        point = np.sqrt(correction * (kept + between))
        return point, np.sqrt(correction * (kept + critical * between))
