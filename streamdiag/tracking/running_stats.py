"""Running figures of many columns, worked out a chunk at a time so that memory stays flat."""

from collections.abc import Callable, Sequence

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.blocks import Blocks, block_ess, block_rhat, by_group
from streamdiag.stats.burn_in import blocks_to_drop, starts_apart
from streamdiag.stats.checkpoints import FEWEST_BLOCKS, SLOTS
from streamdiag.stats.compute import column_chunks, parallel_map
from streamdiag.stats.rhat import psrf
from streamdiag.stats.trend import running_geweke, shared_shape, slow_component

Table = dict[str, Array]  # the last axis of each entry runs over columns
_DECAY = 8  # what is left of a transient fades over the first eighth of the kept draws
_ROUNDING = 1e-18  # as a share of the variance


class RunningStats:
    """The figures of some columns of an accumulator, as it now stands."""

    def __init__(
        self, accumulator: Accumulator, columns: Indices, groups: Sequence[int] | None
    ) -> None:
        self._accumulator = accumulator
        self._columns = columns
        self._groups = groups

    def burn_in(self) -> tuple[int, bool]:
        """How many blocks to drop, and whether they are clearly the chains' way in."""
        accumulator = self._accumulator
        if accumulator.block_count < FEWEST_BLOCKS:
            return 0, False

        def choose(blocks: Blocks, columns: Indices) -> Table:
            count = accumulator.non_finite[:, columns]
            # A chain may start where the density is zero: leading draws of -inf can go.
            leading = count == accumulator.last_non_finite[:, columns] + 1
            leading = (leading & ((accumulator.first[:, columns] == -np.inf) | (count == 0))).all(0)
            least = np.where(leading, -(-count.max(axis=0) // accumulator.width), 0)
            dropped = blocks_to_drop(blocks, least)
            clear = dropped > 0
            if clear.any():
                clear &= starts_apart(blocks, int(dropped.max()), accumulator.first[:, columns])
            return {"dropped": dropped.astype(float), "clear": clear.astype(float)}

        table = self._over_chunks(choose)
        return int(table["dropped"].max()), bool(table["clear"].any())

    def table(self, dropped: int, *parts: Callable[[Blocks, Sequence[int] | None], Table]) -> Table:
        """The figures that `parts` give once `dropped` blocks are left out."""

        def measure(blocks: Blocks, _: Indices) -> Table:
            kept = blocks[dropped:]
            return {key: x for part in parts for key, x in part(kept, self._groups).items()}

        return self._over_chunks(measure)

    def _over_chunks(self, work: Callable[[Blocks, Indices], Table]) -> Table:
        def one(chunk: slice) -> Table:
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                return work(self._accumulator.blocks(self._columns[chunk]), self._columns[chunk])

        chains = len(self._accumulator.first)
        tables = parallel_map(one, column_chunks(len(self._columns), SLOTS * chains))
        return {key: np.concatenate([t[key] for t in tables], axis=-1) for key in tables[0]}


def mixing_figures(kept: Blocks, groups: Sequence[int] | None) -> Table:
    figures = {"fixed": kept.fixed.astype(float), "mean": kept.mean}
    if len(kept) < FEWEST_BLOCKS // 2:
        return figures | dict.fromkeys(("rhat", "ess"), kept.mean * np.nan)
    estimates = {"rhat": block_rhat(kept, groups), "ess": block_ess(kept, groups)}
    return figures | {key: np.where(kept.fixed, np.nan, x) for key, x in estimates.items()}


def trend_figures(kept: Blocks, groups: Sequence[int] | None) -> Table:
    """p-values for one parameter. `trend` joins three tests, of which the slope counts double."""
    if len(kept) < FEWEST_BLOCKS // 2:
        return dict.fromkeys(("trend", "slow"), kept.mean * np.nan)
    floor = _ROUNDING * kept.variance
    levels, spreads = by_group(kept.levels, groups), by_group(kept.spreads, groups)
    time = np.arange(len(kept)) / len(kept)
    slope, decay = shared_shape(levels, np.array([time, np.exp(-_DECAY * time)]), floor)
    (widening,) = shared_shape(spreads, time[None], floor)
    trend = np.minimum(2 * slope, 4 * np.minimum(decay, widening))
    return {"trend": np.minimum(trend, 1), "slow": slow_component(levels, floor)}


def classical_figures(kept: Blocks, _: Sequence[int] | None) -> Table:
    point, upper = psrf(kept.chain_means, kept.chain_variances, kept.draws)
    enough = len(kept) >= FEWEST_BLOCKS // 2
    scores = running_geweke(kept.levels) if enough else kept.chain_means * np.nan
    furthest = np.nan_to_num(np.abs(scores)).argmax(axis=0)
    figures = {
        "psrf": point,
        "psrf_upper": upper,
        "chain_geweke": scores,
        "geweke": np.take_along_axis(scores, furthest[None], axis=0)[0],
    }
    return {key: np.where(kept.fixed, np.nan, figure) for key, figure in figures.items()}


def moment_figures(kept: Blocks, _: Sequence[int] | None) -> Table:
    low, high = kept.chain_range
    return {
        "sd": np.sqrt(kept.variance),
        "min": low.min(axis=0),
        "max": high.max(axis=0),
        "chain_mean": kept.chain_means,
        "chain_sd": np.sqrt(kept.chain_variances),
        "chain_min": low,
        "chain_max": high,
    }
