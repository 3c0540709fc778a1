"""R-hat from each chain's moments, which are (chains, columns)."""

from collections.abc import Sequence

import numpy as np

from streamdiag.draws import Array


def rhat(means: Array, variances: Array, draws: float) -> Array:
    """Split R-hat (Gelman et al., 2013), when the chains given are half-chains."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        ratio = means.var(axis=0, ddof=1) / variances.mean(axis=0)
        return np.asarray(np.sqrt(ratio + (draws - 1) / max(draws, 1)))


def nested_rhat(means: Array, variances: Array, groups: Sequence[int]) -> Array:
    """Nested R-hat (Margossian et al., 2024) over two or more groups of equal size."""
    members = np.argsort(groups, kind="stable").reshape(len(set(groups)), -1)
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
