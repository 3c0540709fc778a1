"""Parameters in detail, from running figures and stored draws; only for those asked about."""

import math
import re
import threading
from functools import cached_property, lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from streamdiag.model.draws import Array, Figures, Indices, Mask
from streamdiag.model.names import column_named, compact, glob_regex, variable_numbers, varied_first
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import (
    ChainFigures,
    DetailQuery,
    ParameterDetail,
    ParameterMilestone,
    ParameterRow,
    ParameterTable,
    TableQuery,
    Window,
)
from streamdiag.monitor.warmup_traces import TRACED_CHAINS
from streamdiag.monitor.workers import RunFigures
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.autocorrelation import autocorrelation
from streamdiag.stats.checkpoints import FEWEST_BLOCKS
from streamdiag.stats.distribution import MOST_BARS, central_range, envelope
from streamdiag.stats.exact import Exact
from streamdiag.stats.precision import MARGIN
from streamdiag.store.folder import ChainFiles
from streamdiag.tracking.running_stats import (
    RunningStats,
    Source,
    gelman_geweke_figures,
    mixing_figures,
)
from streamdiag.wire.messages import Refusal

_SPARK_POINTS = 48
_MOST_HISTOGRAM_BINS = 120
_MOST_TRACE_BINS = 4096
_MOST_SAMPLED = 1 << 18  # values kept for the histogram
_TRACE_VALUES, _WINDOW_VALUES = 1 << 20, 1 << 22  # read at once
_MOST_EXACT_ROWS, _MOST_EXACT_VALUES = 200, 1 << 24  # for one query
_MILESTONE_GROWTH = 1.3
_KEPT_SUMMARIES = 4  # a run, so that a few people can each watch their own parameter


class TraceSummary:
    """One column's whole past in flat memory, so that watching it reads each stored draw once."""

    def __init__(self, spec: RunSpec, column: int) -> None:
        self.lock = threading.Lock()
        self._chains, self._column = spec.chains, column
        self._accumulator = Accumulator(spec.chains, 1, np.arange(1))
        self._stats = RunningStats(self._accumulator, np.arange(1), spec.groups)
        self._milestones: list[ParameterMilestone] = []
        self._next_milestone = FEWEST_BLOCKS
        # The least and greatest of every `_width` draws, and every `_stride`-th draw.
        self._low = self._high = np.empty((min(spec.chains, TRACED_CHAINS), 0))
        self._sample = np.empty((spec.chains, 0))
        self._width = self._stride = 1

    @property
    def draws(self) -> int:
        return self._accumulator.count

    def catch_up(self, source: Source, draws: int) -> None:
        while (start := self.draws) < draws:
            stop = min(draws, self._next_milestone, start + max(1, _TRACE_VALUES // self._chains))
            values = source.columns(self._chains, start, stop, np.array([self._column]))
            self._accumulator.add(values, 0, stop - start)
            finite = np.where(np.isfinite(values), values, np.nan)[..., 0]
            self._extend_envelope(finite[:TRACED_CHAINS], start)
            self._extend_sample(finite, start)
            if stop == self._next_milestone:
                self._milestones.append(self._milestone())
                self._next_milestone = math.ceil(stop * _MILESTONE_GROWTH)

    def trace(self, points: int) -> tuple[Indices, Array, Array]:
        starts, low, _ = envelope(self._low, points)
        return starts * self._width, low, envelope(self._high, points)[2]

    def sample(self, burn_in: int) -> Array:
        """The finite draws after the burn-in; evenly thinned if they are very many."""
        kept = self._sample[:, -(-burn_in // self._stride) :]
        return kept[np.isfinite(kept)]

    def history(self) -> list[ParameterMilestone]:
        """The running figures as they stood at earlier lengths, and now."""
        past = self._milestones
        return [*past, self._milestone()] if past and past[-1].draws < self.draws else past

    def _milestone(self) -> ParameterMilestone:
        dropped = self._stats.burn_in()[0]
        table = self._stats.figures(dropped, mixing_figures, gelman_geweke_figures)
        keys = ("rhat", "psrf", "psrf_upper", "ess", "geweke")
        return ParameterMilestone(draws=self.draws, **{key: table[key][0] for key in keys})

    def _extend_envelope(self, values: Array, start: int) -> None:
        firsts = np.concatenate([np.arange(0, start, self._width), np.arange(start, self.draws)])
        while self.draws > _MOST_TRACE_BINS * self._width:
            self._width *= 2
        bins = np.flatnonzero(np.diff(firsts // self._width, prepend=-1))
        self._low = np.fmin.reduceat(np.hstack([self._low, values]), bins, axis=1)
        self._high = np.fmax.reduceat(np.hstack([self._high, values]), bins, axis=1)

    def _extend_sample(self, values: Array, start: int) -> None:
        self._sample = np.hstack([self._sample, values[:, -start % self._stride :: self._stride]])
        while self._sample.size > _MOST_SAMPLED:
            self._sample, self._stride = self._sample[:, ::2], 2 * self._stride


class Inspector:
    """Answers one run's queries. Threads share it, so what it remembers is replaced whole."""

    def __init__(self, spec: RunSpec, files: ChainFiles) -> None:
        self.spec, self._files = spec, files
        self._trace_summary = lru_cache(_KEPT_SUMMARIES)(partial(TraceSummary, spec))
        self._sorted: tuple[Figures, tuple[str, bool], Indices] | None = None
        self._filtered: tuple[str, Mask] | None = None
        self._exact_rhat = lru_cache(10 * _MOST_EXACT_ROWS)(partial(_exact_rhat, spec, files))

    def table(self, figures: RunFigures, query: TableQuery) -> ParameterTable:
        places = self._ordered(figures.parameters, query) if figures.parameters else np.arange(0)
        shown = places[query.offset : query.offset + query.limit]
        return ParameterTable(
            total=len(places),
            burn_in=figures.progress.burn_in,
            judged=figures.progress.judged,
            window=min(query.window, figures.progress.judged),
            rows=self._rows(figures, shown, query, by_chain=query.by_chain),
        )

    def detail(self, figures: RunFigures, query: DetailQuery) -> ParameterDetail:
        spec, burn_in = self.spec, figures.progress.burn_in
        column = column_named(spec.names, query.name)
        if not len(place := np.flatnonzero(spec.parameters == column)):
            raise Refusal("invalid", f"This run has no parameter {query.name!r}.")
        if not figures.parameters:
            raise Refusal("invalid", "Not every chain has a draw yet. Ask again later.")
        with (summary := self._trace_summary(column)).lock:
            summary.catch_up(self._files, figures.progress.judged)
            starts, low, high = summary.trace(query.points)
            draws, kept, history = summary.draws, summary.sample(burn_in), summary.history()
        (row,) = self._rows(figures, place, query, by_chain=True)
        return ParameterDetail(
            name=spec.names[column],
            row=row,
            burn_in=burn_in,
            draws=draws,
            trace_starts=starts.tolist(),
            trace_low=low.tolist(),
            trace_high=high.tolist(),
            **_histogram(kept),
            window=min(query.window, figures.progress.judged),
            autocorrelation=row.autocorrelation,
            history=history,
        )

    def _rows(
        self, figures: RunFigures, places: Indices, window: Window, *, by_chain: bool
    ) -> list[ParameterRow]:
        spec, table, draws = self.spec, figures.parameters, figures.progress.judged
        start = max(0, draws - window.window)
        chains = spec.chains if window.lags else min(spec.chains, TRACED_CHAINS)
        step = max(1, _WINDOW_VALUES // max(1, chains * (draws - start)))
        kept = range(figures.progress.burn_in, draws)
        most = min(_MOST_EXACT_ROWS, _MOST_EXACT_VALUES // max(1, spec.chains * len(kept)))
        exact_rows = most if figures.progress.final and len(places) <= _MOST_EXACT_ROWS else 0
        rows: list[ParameterRow] = []
        for first in range(0, len(places), step):
            some = places[first : first + step]
            latest = self._files.columns(chains, start, draws, spec.parameters[some])
            for place, series in zip(some, latest.transpose(2, 0, 1), strict=True):
                figure = {key: values[..., place] for key, values in table.items()}
                column = int(spec.parameters[place])
                figure["exact_rhat"] = np.array(
                    self._exact_rhat(column, kept) if len(rows) < exact_rows else np.nan
                )
                within, share = (float(spec.targets[name][column]) for name in ("within", "mcse"))
                figure["most_mcse"] = np.fmin(within / MARGIN, share * figure["sd"].item())
                rows.append(_row(spec.names[column], figure, series, window, by_chain))
        return rows

    def _ordered(self, table: Figures, query: TableQuery) -> Indices:
        """Places in `spec.parameters`. Scrolling repeats the same sort and filter."""
        order, memo = (query.sort, query.reverse), self._sorted
        if memo is None or memo[0] is not table or memo[1] != order:
            key = self._key(table, query.sort)
            places = np.argsort(-key if query.reverse else key, kind="stable")
            if order == ("worst", False):
                places = self._varied_first(places, key[places])
            memo = self._sorted = table, order, places
        if not query.match:
            return memo[2]
        filtered = self._filtered
        if filtered is None or filtered[0] != query.match:
            filtered = self._filtered = query.match, self._matching(compact(query.match).casefold())
        return memo[2][filtered[1][memo[2]]]

    def _varied_first(self, places: Indices, key: Array) -> Indices:
        """`key` is each place's shortfall, negated, and NaN for those last that are not judged."""
        judged, others = np.split(places, [np.count_nonzero(~np.isnan(key))])
        order = varied_first(self._variables[judged], int(np.count_nonzero(key < -1)))
        return np.concatenate([judged[order], others])

    @cached_property
    def _variables(self) -> Indices:
        return variable_numbers(self.spec.named(self.spec.parameters))

    @cached_property
    def _names(self) -> list[str]:
        return [compact(name).casefold() for name in self.spec.named(self.spec.parameters)]

    @cached_property
    def _alphabetical(self) -> Array:
        """An array's elements keep their own order, so `a[2]` comes before `a[10]`."""
        stems = [name.partition("[")[0] for name in self._names]
        ranks = np.empty(len(stems))
        ranks[sorted(range(len(stems)), key=stems.__getitem__)] = np.arange(len(stems))
        return ranks

    def _matching(self, pattern: str) -> Mask:
        """Part of a name, or with `*` or `?` a glob for all of it. Brackets are as typed."""
        if "*" not in pattern and "?" not in pattern:
            return np.array([pattern in name for name in self._names])
        glob = re.compile(glob_regex(pattern))
        return np.fromiter(map(bool, map(glob.match, self._names)), np.bool_)

    def _key(self, table: Figures, sort: str) -> Array:
        """Ascending order puts the least converged first. NaN is last either way."""
        if sort == "worst":
            judged = (table["watched"] > 0) & (table["fixed"] + table["undefined"] == 0)
            return np.where(judged, -np.nan_to_num(table["shortfall"], nan=np.inf), np.nan)
        if sort == "column":
            return np.arange(len(self.spec.parameters), dtype=np.float64)
        if sort == "name":
            return self._alphabetical
        return -np.abs(table[sort]) if sort in ("rhat", "geweke") else table[sort]


INSPECTORS: WeakKeyDictionary[object, Inspector] = WeakKeyDictionary()  # for each loaded run


def _exact_rhat(spec: RunSpec, files: ChainFiles, column: int, kept: range) -> float:
    values = files.columns(spec.chains, kept.start, kept.stop, np.array([column]))
    return float(Exact(spec.chains, len(kept), spec.groups).of(values, with_mcse=False)["rhat"][0])


def _histogram(kept: Array) -> dict[str, Any]:
    if not kept.size:
        return {"histogram_edges": [], "histogram_counts": []}
    low, high = central_range(kept)
    discrete = low == high or bool((kept == kept.round()).all())
    if discrete:
        # Every bin takes as many whole values, or the bars would alternate in height.
        low, high = (low, high) if low == high else (math.floor(low), math.ceil(high))
        width = math.ceil((high - low + 1) / MOST_BARS)
        edges = np.arange(math.ceil((high - low + 1) / width) + 1) * float(width) - 0.5
    else:
        edges = np.linspace(0, high - low, min(_MOST_HISTOGRAM_BINS, math.isqrt(kept.size)) + 1)
    counts, _ = np.histogram(kept - low, edges)  # bins narrower than an offset's rounding fail
    return {
        "histogram_edges": (edges + low).tolist(),
        "histogram_counts": counts.tolist(),
        "histogram_outside": 1 - counts.sum() / kept.size,
        "discrete": discrete and width == 1,
    }


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def _row(name: str, figure: Figures, series: Array, window: Window, by_chain: bool) -> ParameterRow:
    own = tuple(ChainFigures.model_fields)
    chains = zip(*(figure[f"chain_{key}"].tolist() for key in own), strict=True) if by_chain else ()
    length, points = series.shape[1], min(_SPARK_POINTS, series.shape[1])
    starts = np.arange(points) * length // points
    sums = np.add.reduceat(series[:TRACED_CHAINS].mean(axis=0), starts)
    correlation = autocorrelation(series, window.lags).mean(axis=0).tolist() if window.lags else []
    note = "fixed" if figure["fixed"] else "non-finite" if np.isnan(figure["mean"]) else ""
    return ParameterRow.model_validate(
        {
            "name": name,
            "watched": bool(figure["watched"]),
            "note": "undefined" if figure["undefined"] else note,
            **{key: float(figure[key]) for key in (*own, "rhat", "psrf", "psrf_upper", "ess")},
            **{key: float(figure[key]) for key in ("exact_rhat", "most_mcse")},
            "mcse": float(figure["sd"] / np.sqrt(figure["ess"])),
            "chains": [dict(zip(own, chain, strict=True)) for chain in chains],
            "autocorrelation": correlation,
            "sparkline": (sums / np.diff(starts, append=length)).tolist(),
        }
    )
