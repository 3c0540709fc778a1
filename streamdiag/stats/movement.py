"""How chains that have not mixed move: apart, together, or without a limit.

Draws are (columns, chains, draws). A series is their block means, as (columns, chains, blocks).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamdiag.model.draws import Array, Indices, Mask

BLOCKS = 24
_THIRD = BLOCKS // 3
_TIME = np.arange(BLOCKS) - (BLOCKS - 1) / 2

_FEWEST_STRETCHES = 5.0  # that chains must span on average, to have mixed where they are
_FEWEST_STRETCHES_EACH = 2.5  # a chain that jumps once spans about 1.6
_SMALLEST_GAP = 0.35  # in sds within a chain


def independent_stretches(steps: Array, variance: Array, blocks: int) -> Array:
    """How many independent stretches an AR(1) spans, from its mean squared step and variance."""
    carry = np.clip(1 - steps / (2 * variance), 0, 1)
    return np.asarray(blocks * (1 - carry) / (1 + carry))


@dataclass(frozen=True)
class Movement:
    """Undefined figures are NaN, and then no test finds anything."""

    draws: Array

    def __getitem__(self, columns: Indices | Mask) -> Movement:
        return Movement(self.draws[columns])

    @cached_property
    def series(self) -> Array:
        return np.asarray(self.draws.reshape(*self.draws.shape[:2], BLOCKS, -1).mean(axis=3))

    @cached_property
    def steps(self) -> Array:
        return np.diff(self.series)

    @cached_property
    def slow_share(self) -> Array:
        """The share of each column's variance that lies between blocks and chains."""
        return np.asarray(self.series.var(axis=(1, 2)) / self.draws.var(axis=(1, 2)))

    @cached_property
    def chain_stretches(self) -> Array:
        """For each column and chain, about its own mean. A constant chain spans them all."""
        found = independent_stretches((self.steps**2).mean(axis=2), self.series.var(axis=2), BLOCKS)
        return np.nan_to_num(found, nan=BLOCKS)

    @cached_property
    def late_stretches(self) -> Array:
        """For each column, in the last two thirds and about the mean of all chains."""
        late, steps = self.series[..., _THIRD:], self.steps[..., _THIRD:]
        return independent_stretches(
            (steps**2).mean(axis=(1, 2)), late.var(axis=(1, 2)), 2 * _THIRD
        )

    @cached_property
    def diffuses(self) -> Mask:
        """Whether typical moves grow with the time between, unlike those of a chain that jumps."""
        far = np.abs(self.series[..., 6:] - self.series[..., :-6])
        return np.asarray(np.median(far, (1, 2)) > 1.5 * np.median(np.abs(self.steps), (1, 2)))

    @cached_property
    def closes(self) -> Mask:
        """Whether the chains are clearly drawing together."""
        thirds = self.series.reshape(*self.series.shape[:2], 3, _THIRD).mean(axis=3)
        first, middle, last = thirds.var(axis=1).T
        return np.asarray((middle < 0.9 * first) & (last < 0.9 * middle) & (last < 0.5 * first))

    def places(self, errors: float) -> tuple[Indices, Array]:
        """Number each chain's place, from the lowest, where chains each mix but stay apart.

        Gaps of over `errors` standard errors part the places. Also gives each column's widest such
        gap in sds within a chain, which is 0 if it has none.
        """
        means, stretches = self.series.mean(axis=2), self.chain_stretches
        order, places = np.argsort(means, axis=1), np.zeros(means.shape, np.intp)
        gap = np.diff(np.sort(means))
        error = np.sqrt((self.series.var(axis=2) / stretches).mean(axis=1, keepdims=True))
        if not (is_gap := gap > errors * error).any():
            return places, np.zeros(len(means))
        gaps = np.diff(np.take_along_axis(self.series, order[..., None], axis=1), axis=1)
        sd = np.sqrt(self.draws.var(axis=2).mean(axis=1, keepdims=True))
        closed = gaps[..., :_THIRD].mean(axis=2) - gaps[..., -_THIRD:].mean(axis=2)
        noise = np.sqrt((self.steps**2).mean(axis=(1, 2)))[:, None]
        is_gap &= (gap > _SMALLEST_GAP * sd) & (closed < np.maximum(0.2 * gap, 2.5 * noise))
        least = np.sort(stretches)[:, stretches.shape[1] // 10]
        mixes = (np.median(stretches, 1) >= _FEWEST_STRETCHES) & (least >= _FEWEST_STRETCHES_EACH)
        is_gap &= mixes[:, None]
        np.put_along_axis(places, order[:, 1:], is_gap.cumsum(axis=1), axis=1)
        return places, np.where(is_gap, gap / sd, 0).max(axis=1, initial=0)

    def trend(self, members: Indices, candidates: int) -> tuple[Array, Mask]:
        """The direction (1, -1 or 0) of a slope that all chains share, and whether it goes on.

        `members` is (groups, chains a group). The threshold is one that the worst of `candidates`
        random walks seldom reaches.
        """
        series = self.series[:, members].mean(axis=2)
        slopes, count = series @ _TIME / (_TIME @ _TIME), len(members)
        slope = slopes.mean(axis=1)
        rest = series - series.mean(axis=2, keepdims=True) - slope[:, None, None] * _TIME
        variance = rest.var(axis=(1, 2))
        stretches = independent_stretches((np.diff(rest) ** 2).mean(axis=(1, 2)), variance, BLOCKS)
        score = np.abs(slope) * np.sqrt(count * (_TIME @ _TIME) * stretches / BLOCKS / variance)
        is_shared = (slopes * slope[:, None] > 0).mean(axis=1) >= 0.9
        late = series[..., -_THIRD:].mean(axis=1) @ (time := _TIME[_THIRD:-_THIRD]) / (time @ time)
        is_clear = is_shared & (score > (4 + 8 / count) * (1 + math.log(candidates) / 4))
        return np.where(is_clear, np.sign(slope), 0), is_clear & (late / slope > 1 / 3)

    def correlations(self) -> Array:
        """Between the columns' moves from block to block."""
        steps = self.steps.reshape(len(self.steps), -1)
        steps = steps / np.sqrt((steps**2).sum(axis=1, keepdims=True))
        return np.asarray(steps @ steps.T)


def walk_limit(independent: int, candidates: int) -> float:
    """Late stretches under this suggest a random walk; the worst of many columns must go lower."""
    return (0.5 + 2.5 / independent) / (1 + math.log(candidates) / 8)
