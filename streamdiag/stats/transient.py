"""How many leading blocks to drop, by the marginal standard error rule (White, 1997)."""

import numpy as np

from streamdiag.draws import Array, Indices, Mask
from streamdiag.stats.blocks import Blocks

_GOOD_ENOUGH = 2.0  # a shorter burn-in wins if it scores within this factor of the best
_FAR_SQUARED = 9.0


def blocks_to_drop(blocks: Blocks, least: Indices) -> Indices:
    """For each column 0, 1/8, 1/4 or 1/2 of the blocks, and `least` or more if one allows it."""
    candidates = np.array([0, len(blocks) // 8, len(blocks) // 4, len(blocks) // 2])
    scores = np.array([_scores(blocks[dropped:]) for dropped in candidates])
    usable = (candidates[:, None] >= least)[:, None, :] & np.isfinite(scores)
    scores[~usable] = np.inf
    close = usable & (scores <= _GOOD_ENOUGH * scores.min(axis=0))
    chosen = candidates[close.argmax(axis=0).max(axis=0)]
    # Rounding error is no transient, and a stray NaN is a fault to report, not to drop.
    stray = (least == 0) & ~usable[0, 0]
    return np.where(blocks.fixed | stray, 0, chosen)


def _scores(kept: Blocks) -> Array:
    return np.array([kept.levels.var(axis=(0, 1)), kept.spreads.var(axis=(0, 1))]) / len(kept)


def starts_apart(blocks: Blocks, dropped: int, first: Array) -> Mask:
    """Whether chains began away from the kept draws, as against straying there later.

    `first` holds each chain's first draw. One outlier moves a block's mean and its standard error
    alike, so heavy tails do not count.
    """
    kept = blocks[dropped:]
    low, high = kept.chain_range
    outside = ~((first >= low.min(axis=0)) & (first <= high.max(axis=0)))
    error = kept.levels.var(axis=(0, 1)) + blocks.squares[0] / blocks.counts[0] ** 2
    far = ((blocks.means[0] - kept.mean) ** 2 / error).mean(axis=0) > _FAR_SQUARED
    return np.asarray(outside.any(axis=0) | far)
