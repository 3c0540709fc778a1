"""The potential scale reduction factor of Gelman and Rubin (1992), as Brooks and Gelman amended."""

import numpy as np
from scipy.special import fdtri

from streamdiag.draws import Array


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
