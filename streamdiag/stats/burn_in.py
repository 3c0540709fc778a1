"""How many leading blocks to drop, by the marginal standard error rule (White, 1997)."""

import math

import numpy as np

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.stats.blocks import Blocks
from streamdiag.stats.compute import kernel

_GOOD_ENOUGH = 2.0  # a shorter burn-in wins if it scores within this factor of the best
_FAR_SQUARED = 9.0


def blocks_to_drop(blocks: Blocks, least: Indices) -> Indices:
    """For each column 0, 1/8, 1/4 or 1/2 of the blocks, and `least` or more if one allows it."""
    candidates = np.array([0, len(blocks) // 8, len(blocks) // 4, len(blocks) // 2])
    means, squares = np.ascontiguousarray(blocks.means), np.ascontiguousarray(blocks.squares)
    scores = np.array([_scores(blocks.counts[at:], means[at:], squares[at:]) for at in candidates])
    usable = (candidates[:, None] >= least)[:, None, :] & np.isfinite(scores)
    scores[~usable] = np.inf
    close = usable & (scores <= _GOOD_ENOUGH * scores.min(axis=0))
    chosen = candidates[close.argmax(axis=0).max(axis=0)]
    # Rounding error is no transient, and a stray NaN is a fault to report, not to drop.
    stray = (least == 0) & ~usable[0, 0]
    return np.where(blocks.fixed | stray, 0, chosen) if chosen.any() else chosen


def _scores(counts: Array, means: Array, squares: Array) -> Array:
    """The variance of the blocks' means, and of their spreads, over the number of blocks."""
    blocks, chains, columns = means.shape
    sums = np.zeros((4, columns))
    _sum_levels_and_spreads(counts, means, squares, sums)
    _, level_squares, spreads, spread_squares = sums / (blocks * chains)
    # The margin keeps spreads that differ by rounding alone from choosing a burn-in.
    return np.asarray(np.array([level_squares, spread_squares * (1 + 1e-12) - spreads**2]) / blocks)


@kernel
def _sum_levels_and_spreads(counts: Array, means: Array, squares: Array, sums: Array) -> None:
    blocks, chains, columns = means.shape
    origin, shift = means[-1, 0], sums[0]
    for block in range(blocks):
        for chain in range(chains):
            for column in range(columns):
                shift[column] += (means[block, chain, column] - origin[column]) / (blocks * chains)
    level_squares, spreads, spread_squares = sums[1], sums[2], sums[3]
    for block in range(blocks):
        share = 1 / counts[block]
        for chain in range(chains):
            mean, square = means[block, chain], squares[block, chain]
            for column in range(columns):
                level = (mean[column] - origin[column] - shift[column]) ** 2
                spread = square[column] * share + level
                level_squares[column] += level
                spreads[column] += math.sqrt(spread)
                spread_squares[column] += spread


def starts_apart(blocks: Blocks, dropped: int, first: Array) -> Mask:
    """Whether chains began away from the kept draws, as against straying there later.

    `first` holds each chain's first draw. One outlier moves a block's mean and its standard error
    alike, so heavy tails do not count.
    """
    kept = blocks[dropped:]
    low, high = kept.chain_range
    outside = ~((first >= low.min(axis=0)) & (first <= high.max(axis=0)))
    error = kept.levels.var(axis=(0, 1)) + blocks.squares[0] / blocks.counts[0] ** 2
    distance = (blocks.means[0] - kept.mean) ** 2 / error
    far = (distance.mean(axis=0) > _FAR_SQUARED) | (outside & (distance > _FAR_SQUARED)).any(axis=0)
    return np.asarray(far | (outside.sum(axis=0) >= min(2, len(first))))
