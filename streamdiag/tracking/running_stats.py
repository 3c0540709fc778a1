"""Running figures of many columns, worked out a chunk at a time so that memory stays flat."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from streamdiag.model.draws import Array, Figures, Indices
from streamdiag.stats.accumulator import Accumulator, as_slice
from streamdiag.stats.blocks import Blocks, block_ess, block_rhat, by_group
from streamdiag.stats.burn_in import blocks_to_drop, starts_apart
from streamdiag.stats.checkpoints import FEWEST_BLOCKS, SLOTS, block_width
from streamdiag.stats.compute import column_chunks, joined, parallel_map
from streamdiag.stats.rhat import psrf
from streamdiag.stats.series import SeriesReader, series_of
from streamdiag.stats.trend import running_geweke, shared_shape, slow_component

Part = Callable[[Blocks, Sequence[int] | None], Figures]  # of the kept blocks, given the groups

SPAN_VALUES = 1 << 19  # read at once
_DECAY = 8  # what is left of a transient fades over the first eighth of the kept draws
_ROUNDING = 1e-18  # as a share of the variance


class Source(Protocol):
    """Ranges come as (chains, draws, columns), for draws [start, stop) of the first `chains`."""

    def columns(self, chains: int, start: int, stop: int, columns: Indices, step: int = 1) -> Array:
        """Some columns, given in ascending order, of every `step`-th draw."""

    def series_reader(self, chains: int, draws: range) -> SeriesReader:
        """What reads these draws of any columns, again and again and from any thread."""

    def picked(self, chains: Indices, draws: Indices) -> Array:
        """Single draws, each of its own chain, as rows."""


class RunSource(Source, Protocol):
    """One that also has each chain's warm-up, which is whole once the chain has a later draw."""

    def rows(self, chains: int, start: int, stop: int) -> Array:
        """Every column, in C order."""

    def length(self, chain: int, warmup: bool) -> int: ...

    def chain_columns(self, chain: int, warmup: bool, draws: range, columns: Indices) -> Array:
        """One chain's (draws, columns)."""


class ArraySource:
    def __init__(self, values: Array, warmup: Sequence[Array] | None = None) -> None:
        self._values, self._warmup = values, warmup or values[:, :0]

    def length(self, chain: int, warmup: bool) -> int:
        return len((self._warmup if warmup else self._values)[chain])

    def chain_columns(self, chain: int, warmup: bool, draws: range, columns: Indices) -> Array:
        rows = (self._warmup if warmup else self._values)[chain]
        return rows[draws.start : draws.stop : draws.step, as_slice(columns)]

    def rows(self, chains: int, start: int, stop: int) -> Array:
        return np.require(self._values[:chains, start:stop], requirements=["C", "W"])

    def columns(self, chains: int, start: int, stop: int, columns: Indices, step: int = 1) -> Array:
        return self._values[:chains, start:stop:step, as_slice(columns)]

    def series_reader(self, chains: int, draws: range) -> SeriesReader:
        return partial(series_of, self._values[:chains, draws.start : draws.stop : draws.step])

    def picked(self, chains: Indices, draws: Indices) -> Array:
        return self._values[chains, draws]


def accumulated(
    source: Source, chains: int, draws: range, columns: Indices, at_once: int = SPAN_VALUES
) -> Accumulator:
    """The blocks that a tracker would have, given only these draws of these columns."""
    accumulator = Accumulator(chains, len(columns), columns[:0], block_width(len(draws)))
    for span in column_chunks(len(draws), chains * len(columns), at_once):
        values = source.columns(chains, draws[span].start, draws[span].stop, columns)
        accumulator.add(np.require(values, requirements=["C", "W"]), 0, values.shape[1])
    accumulator.close()
    return accumulator


class RunningStats:
    """The figures of some columns of an accumulator. They are kept until it takes more draws."""

    def __init__(
        self, accumulator: Accumulator, columns: Indices, groups: Sequence[int] | None
    ) -> None:
        self._accumulator, self._columns, self._groups = accumulator, columns, groups
        self._count = 0
        self._known: dict[Hashable, Figures] = {}

    def burn_in(self) -> tuple[int, bool]:
        """How many blocks to drop, and whether they are clearly a transient."""
        if self._accumulator.block_count < FEWEST_BLOCKS:
            return 0, False
        chosen = self._remembered("burn-in", self._choose_burn_in)
        return int(chosen["dropped"].max()), bool(chosen["clear"].any())

    @property
    def knows_burn_in(self) -> bool:
        """Whether `burn_in` would cost nothing."""
        return self._count == self._accumulator.count and "burn-in" in self._known

    def figures(self, dropped: int, *parts: Part) -> Figures:
        """The figures that `parts` give once `dropped` blocks are left out."""

        def of(part: Part) -> Figures:
            blocks = partial(self._accumulator.blocks, dropped=dropped)
            return self._remembered((part, dropped), lambda some: part(blocks(some), self._groups))

        return {key: figure for part in parts for key, figure in of(part).items()}

    def _choose_burn_in(self, columns: Indices) -> Figures:
        accumulator = self._accumulator
        blocks, count = accumulator.blocks(columns), accumulator.non_finite[:, columns]
        # A chain may start where the density is zero: leading draws of -inf can go.
        leading = count == accumulator.last_non_finite[:, columns] + 1
        leading = (leading & ((accumulator.first[:, columns] == -np.inf) | (count == 0))).all(0)
        least = np.where(leading, -(-count.max(axis=0) // accumulator.width), 0)
        dropped = blocks_to_drop(blocks, least)
        clear = dropped > 0
        if clear.any():
            first = accumulator.first[:, columns] / blocks.unit
            clear &= starts_apart(blocks, int(dropped.max()), first)
        return {"dropped": dropped.astype(float), "clear": clear.astype(float)}

    def _remembered(self, key: Hashable, work: Callable[[Indices], Figures]) -> Figures:
        def of(chunk: slice) -> Figures:
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                return work(self._columns[chunk])

        if self._count != self._accumulator.count:
            self._count, self._known = self._accumulator.count, {}
        if key not in self._known:
            chunks = column_chunks(len(self._columns), SLOTS * len(self._accumulator.first))
            self._known[key] = joined(parallel_map(of, chunks))
        return self._known[key]


def mixing_figures(kept: Blocks, groups: Sequence[int] | None) -> Figures:
    low, high = kept.chain_range
    figures = {"fixed": kept.fixed.astype(float), "mean": kept.mean * kept.unit}
    figures["sd"] = np.sqrt(kept.variance) * kept.unit
    figures["min"], figures["max"] = low.min(axis=0) * kept.unit, high.max(axis=0) * kept.unit
    if len(kept) < FEWEST_BLOCKS // 2:
        return figures | dict.fromkeys(("rhat", "ess"), kept.mean * np.nan)
    estimates = {"rhat": block_rhat(kept, groups), "ess": block_ess(kept, groups)}
    return figures | {key: np.where(kept.fixed, np.nan, x) for key, x in estimates.items()}


def trend_figures(kept: Blocks, groups: Sequence[int] | None) -> Figures:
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


def gelman_geweke_figures(kept: Blocks, _: Sequence[int] | None) -> Figures:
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


def chain_moment_figures(kept: Blocks, _: Sequence[int] | None) -> Figures:
    low, high = kept.chain_range
    figures = {
        "chain_mean": kept.chain_means,
        "chain_sd": np.sqrt(kept.chain_variances),
        "chain_min": low,
        "chain_max": high,
    }
    return {key: figure * kept.unit for key, figure in figures.items()}
