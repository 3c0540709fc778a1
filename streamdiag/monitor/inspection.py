"""Parameters in detail, from running figures and stored draws; only for those asked about."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.errors import InputError
from streamdiag.model.names import column_named
from streamdiag.model.status import (
    ChainFigures,
    DetailQuery,
    ParameterDetail,
    ParameterRow,
    ParameterTable,
    TableQuery,
    Window,
)
from streamdiag.monitor.digest import TRACED_CHAINS, TraceSummary
from streamdiag.monitor.judging import Figures
from streamdiag.monitor.ordering import Ordering
from streamdiag.monitor.run import ServedRun
from streamdiag.stats.autocorrelation import autocorrelation
from streamdiag.stats.distribution import MOST_BARS, central_range
from streamdiag.wire.messages import Refusal

_SPARK_POINTS = 48
_MOST_BINS = 120
_WINDOW_VALUES = 1 << 22  # read at once
_KEPT_DIGESTS = 4  # a run, so that a few people can each watch their own parameter

_orderings: WeakKeyDictionary[ServedRun, Ordering] = WeakKeyDictionary()
_digests: WeakKeyDictionary[ServedRun, list[TraceSummary]] = WeakKeyDictionary()


def table(run: ServedRun, query: TableQuery) -> ParameterTable:
    figures = run.judging.figures
    ordering = _orderings.setdefault(run, Ordering(run.spec))
    places = ordering.places(figures.table, query) if figures.table else np.arange(0)
    shown = places[query.offset : query.offset + query.limit]
    standing = figures.standing
    return ParameterTable(
        total=len(places),
        burn_in=standing.burn_in,
        judged=standing.judged,
        window=min(query.window, standing.judged),
        rows=_rows(run, figures, shown, query, by_chain=query.by_chain),
    )


def detail(run: ServedRun, query: DetailQuery) -> ParameterDetail:
    spec, figures = run.spec, run.judging.figures
    try:
        column = column_named(spec.names, query.name)
    except InputError as error:
        raise Refusal("invalid", str(error)) from None
    if not len(place := np.flatnonzero(spec.parameters == column)):
        raise Refusal("invalid", f"This run has no parameter {query.name!r}.")
    if not figures.table:
        raise Refusal("invalid", "Not every chain has a draw yet. Ask again later.")
    burn_in, digest = figures.standing.burn_in, _digest(run, column)
    with digest.lock:
        digest.catch_up(run.files, figures.standing.judged)
        starts, low, high = digest.trace(query.points)
        draws, kept, history = digest.draws, digest.sample(burn_in), digest.history()
    (row,) = _rows(run, figures, place, query, by_chain=True)
    return ParameterDetail(
        name=spec.names[column],
        row=row,
        burn_in=burn_in,
        draws=draws,
        trace_starts=starts.tolist(),
        trace_low=low.tolist(),
        trace_high=high.tolist(),
        **_histogram(kept),
        window=min(query.window, figures.standing.judged),
        autocorrelation=row.autocorrelation,
        history=history,
    )


def _digest(run: ServedRun, column: int) -> TraceSummary:
    kept = _digests.get(run, [])
    digest = next((one for one in kept if one.column == column), None) or TraceSummary(
        run.spec, column
    )
    _digests[run] = [digest, *(one for one in kept if one is not digest)][:_KEPT_DIGESTS]
    return digest


def _histogram(kept: Array) -> dict[str, Any]:
    if not kept.size:
        return {"histogram_edges": [], "histogram_counts": []}
    low, high = central_range(kept)
    discrete = low == high or bool((kept == kept.round()).all())
    if discrete:
        # Every bin takes as many whole values, or the bars would form a comb.
        low, high = (low, high) if low == high else (math.floor(low), math.ceil(high))
        width = math.ceil((high - low + 1) / MOST_BARS)
        edges = np.arange(math.ceil((high - low + 1) / width) + 1) * float(width) - 0.5
    else:
        edges = np.linspace(0, high - low, min(_MOST_BINS, math.isqrt(kept.size)) + 1)
    counts, _ = np.histogram(kept - low, edges)  # bins narrower than an offset's rounding fail
    return {
        "histogram_edges": (edges + low).tolist(),
        "histogram_counts": counts.tolist(),
        "histogram_outside": 1 - counts.sum() / kept.size,
        "discrete": discrete and width == 1,
    }


def _rows(
    run: ServedRun, figures: Figures, places: Indices, window: Window, *, by_chain: bool
) -> list[ParameterRow]:
    spec, table, draws = run.spec, figures.table, figures.standing.judged
    start = max(0, draws - window.window)
    chains = spec.chains if window.lags else min(spec.chains, TRACED_CHAINS)
    step = max(1, _WINDOW_VALUES // max(1, chains * (draws - start)))
    rows = []
    for first in range(0, len(places), step):
        some = places[first : first + step]
        latest = run.files.columns(chains, start, draws, spec.parameters[some])
        for place, series in zip(some, latest.transpose(2, 0, 1), strict=True):
            figure = {key: values[..., place] for key, values in table.items()}
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                rows.append(
                    _row(spec.names[spec.parameters[place]], figure, series, window, by_chain)
                )
    return rows


def _row(
    name: str, figure: dict[str, Array], series: Array, window: Window, by_chain: bool
) -> ParameterRow:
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
            "mcse": float(figure["sd"] / np.sqrt(figure["ess"])),
            "chains": [dict(zip(own, chain, strict=True)) for chain in chains],
            "autocorrelation": correlation,
            "sparkline": (sums / np.diff(starts, append=length)).tolist(),
        }
    )
