"""Split R-hat and cross-chain ESS from block summaries alone."""

from collections.abc import Sequence

import numpy as np

from streamdiag.draws import Array
from streamdiag.stats.blocks import Blocks, by_group
from streamdiag.stats.ess import mixing
from streamdiag.stats.rhat import halves_rhat


def block_rhat(blocks: Blocks, groups: Sequence[int] | None) -> Array:
    half = len(blocks) // 2
    halves = blocks[:half], blocks[len(blocks) - half :]
    shape = (-1, blocks.means.shape[2])
    means = np.stack([part.chain_means for part in halves], axis=1).reshape(shape)
    variances = np.stack([part.chain_variances for part in halves], axis=1).reshape(shape)
    return halves_rhat(means, variances, halves[0].draws, groups)


def block_ess(blocks: Blocks, groups: Sequence[int] | None) -> Array:
    """Geyer's sum on block means gives the error of the mean, and so the ESS."""
    half = len(blocks) // 2
    series = by_group(blocks.levels[len(blocks) - 2 * half :], groups).T
    mixed = mixing(series.reshape(len(series), -1, half))
    spread = mixed.variances.mean(axis=0) * (half - 1) / half + mixed.means.var(axis=0, ddof=1)
    total = blocks.draws * blocks.means.shape[1]
    estimate = np.minimum(mixed.ess * blocks.variance / spread, total * np.log10(total))
    return np.asarray(estimate)
