"""Summaries of consecutive blocks of draws, from which every running figure comes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamdiag.model.draws import Array, Mask
from streamdiag.stats.compute import kernel
from streamdiag.stats.degenerate import is_fixed
from streamdiag.stats.ess import ess_cap, mixing
from streamdiag.stats.rhat import group_members, halves_rhat


@dataclass(frozen=True)
class Blocks:
    """Arrays are (blocks, chains, columns). A block with a non-finite draw holds NaN."""

    counts: Array  # (blocks,)
    means: Array
    squares: Array  # centred: raw sums cancel when the mean is large
    low: Array
    high: Array
    unit: Array | float = 1.0  # of each column; the figures here are multiples of it

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, kept: slice) -> Blocks:
        parts = (self.means[kept], self.squares[kept], self.low[kept], self.high[kept])
        return Blocks(self.counts[kept], *parts, self.unit)

    @cached_property
    def draws(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def _origin(self) -> Array:
        return np.asarray(self.means[-1, 0])

    @cached_property
    def _chain_moments(self) -> Array:
        """Each chain's mean about the origin, and its sum of squares about that mean."""
        moments = np.zeros((2, *self.means.shape[1:]))
        _pool(self.counts, self.means, self.squares, moments)
        return moments

    @property
    def _chain_shifts(self) -> Array:
        return np.asarray(self._chain_moments[0])

    @cached_property
    def chain_means(self) -> Array:
        return self._origin + self._chain_shifts

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self._origin + self._chain_shifts.mean(axis=0))

    @cached_property
    def chain_variances(self) -> Array:
        return np.asarray(self._chain_moments[1] / (self.draws - 1))

    @cached_property
    def variance(self) -> Array:
        chains = self.means.shape[1]
        within = self.chain_variances.sum(axis=0) * (self.draws - 1)
        between = self._chain_shifts.var(axis=0) * chains * self.draws
        return np.asarray((within + between) / (chains * self.draws - 1))

    @cached_property
    def chain_range(self) -> tuple[Array, Array]:
        return self.low.min(axis=0), self.high.max(axis=0)

    @cached_property
    def fixed(self) -> Mask:
        low, high = self.chain_range
        return is_fixed(low.min(axis=0), high.max(axis=0))

    @cached_property
    def halves(self) -> tuple[Array, Array, int]:
        """The means and variances of each chain's two halves, and their length."""
        half, shape = len(self) // 2, (-1, self.means.shape[2])
        parts = self[:half], self[len(self) - half :]
        means = np.stack([part.chain_means for part in parts], axis=1).reshape(shape)
        variances = np.stack([part.chain_variances for part in parts], axis=1).reshape(shape)
        return means, variances, parts[0].draws

    @cached_property
    def levels(self) -> Array:
        """Each block's mean, about the pooled mean."""
        return self.means - self.mean

    @cached_property
    def spreads(self) -> Array:
        """Each block's root mean square distance from the pooled mean."""
        spreads = self.squares / self.counts[:, None, None]
        spreads += self.levels**2
        return np.sqrt(spreads, out=spreads)


@kernel
def _pool(counts: Array, means: Array, squares: Array, moments: Array) -> None:
    blocks, chains, columns = means.shape
    origin, draws = means[-1, 0], 0.0
    for block in range(blocks):
        draws += counts[block]
    for chain in range(chains):
        shifts, pooled = moments[0, chain], moments[1, chain]
        for block in range(blocks):
            for column in range(columns):
                shifts[column] += counts[block] * (means[block, chain, column] - origin[column])
        for column in range(columns):
            shifts[column] /= draws
        for block in range(blocks):
            for column in range(columns):
                gap = means[block, chain, column] - origin[column] - shifts[column]
                pooled[column] += squares[block, chain, column] + counts[block] * gap * gap


def by_group(series: Array, groups: Sequence[int] | None) -> Array:
    """Average (blocks, chains, columns) within groups, which leaves independent series."""
    if groups is None:
        return series
    return np.asarray(series[:, group_members(groups)].mean(axis=2))


def block_rhat(blocks: Blocks, groups: Sequence[int] | None) -> Array:
    return halves_rhat(*blocks.halves, groups)


def block_ess(blocks: Blocks, groups: Sequence[int] | None) -> Array:
    """Geyer's sum on block means gives the error of the mean, and so the ESS."""
    half = len(blocks) // 2
    series = by_group(blocks.levels[len(blocks) - 2 * half :], groups).T
    mixed = mixing(series.reshape(len(series), -1, half))
    spread = mixed.variances.mean(axis=0) * (half - 1) / half + mixed.means.var(axis=0, ddof=1)
    total = blocks.draws * blocks.means.shape[1]
    return np.asarray(np.minimum(mixed.ess * blocks.variance / spread, ess_cap(total)))
