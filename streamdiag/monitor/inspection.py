"""Parameters in detail, from running figures and stored draws; only for those asked about."""

import re
from fnmatch import translate

import numpy as np

from streamdiag.draws import Array, Indices
from streamdiag.monitor.judging import Figures
from streamdiag.monitor.run import ServedRun
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.autocorrelation import autocorrelation
from streamdiag.stats.checkpoints import FEWEST_BLOCKS
from streamdiag.stats.envelope import envelope
from streamdiag.tracking.survey import Survey, classical_figures, mixing_figures
from streamdiag.wire.messages import Refusal
from streamdiag.wire.parameters import (
    ChainFigures,
    DetailQuery,
    ParameterDetail,
    ParameterMilestone,
    ParameterRow,
    ParameterTable,
    TableQuery,
    Window,
)

_SPARK_POINTS = 24
_TRACED_CHAINS = 8
_HISTORY_POINTS = 24
_HISTOGRAM_BINS = 40
_WINDOW_VALUES = 1 << 22  # read at once


def table(run: ServedRun, query: TableQuery) -> ParameterTable:
    figures = run.judging.figures
    places = _ordered(run, figures, query) if figures.table else np.arange(0)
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
    column = spec.names.index(query.name) if query.name in spec.names else -1
    if not len(place := np.flatnonzero(spec.parameters == column)):
        raise Refusal("invalid", f"This run has no parameter {query.name!r}.")
    if not figures.table:
        raise Refusal("invalid", "Not every chain has a draw yet. Ask again later.")
    burn_in, draws = figures.standing.burn_in, figures.standing.judged
    values = run.files.columns(spec.chains, 0, draws, np.array([column]))
    starts, low, high = envelope(values[:_TRACED_CHAINS, :, 0], query.points)
    kept = values[:, burn_in:]
    kept = kept[np.isfinite(kept)]
    centre = kept[0] if len(kept) else 0.0  # bins narrower than the rounding of an offset fail
    counts, edges = np.histogram(kept - centre, _HISTOGRAM_BINS)
    (row,) = _rows(run, figures, place, query, by_chain=True)
    return ParameterDetail(
        name=query.name,
        row=row,
        burn_in=burn_in,
        draws=draws,
        trace_starts=starts.tolist(),
        trace_low=low.tolist(),
        trace_high=high.tolist(),
        histogram_edges=(edges + centre).tolist(),
        histogram_counts=counts.tolist(),
        window=min(query.window, draws),
        autocorrelation=row.autocorrelation,
        history=_history(values, spec.groups),
    )


def _ordered(run: ServedRun, figures: Figures, query: TableQuery) -> Indices:
    spec, table = run.spec, figures.table
    places = np.arange(len(spec.parameters))
    if query.match or query.sort == "name":
        names = [spec.names[column] for column in spec.parameters.tolist()]
    if query.match:
        part = re.compile(translate(f"*{query.match}*".replace("[", "[[]")), re.IGNORECASE)
        places = np.flatnonzero([part.match(name) is not None for name in names])
    if query.sort == "name":
        places = np.array(sorted(places.tolist(), key=names.__getitem__), np.intp)
    elif query.sort != "column":
        places = places[np.argsort(_sort_key(table, query.sort)[places], kind="stable")]
    return places[::-1] if query.reverse else places


def _sort_key(table: dict[str, Array], sort: str) -> Array:
    """Ascending order puts the least converged first, and the undefined last."""
    if sort == "worst":
        judged = (table["watched"] > 0) & (table["fixed"] + table["undefined"] == 0)
        return np.where(judged, -np.nan_to_num(table["shortfall"], nan=np.inf), np.nan)
    return -np.abs(table[sort]) if sort in ("rhat", "geweke") else table[sort]


def _rows(
    run: ServedRun, figures: Figures, places: Indices, window: Window, *, by_chain: bool
) -> list[ParameterRow]:
    spec, table, draws = run.spec, figures.table, figures.standing.judged
    start = max(0, draws - window.window)
    step = max(1, _WINDOW_VALUES // max(1, spec.chains * (draws - start)))
    rows = []
    for first in range(0, len(places), step):
        some = places[first : first + step]
        latest = run.files.columns(spec.chains, start, draws, spec.parameters[some])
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
    stretches = np.array_split(series.mean(axis=0), min(_SPARK_POINTS, series.shape[1]))
    note = "fixed" if figure["fixed"] else "non-finite" if np.isnan(figure["mean"]) else ""
    return ParameterRow.model_validate(
        {
            "name": name,
            "watched": bool(figure["watched"]),
            "note": "undefined" if figure["undefined"] else note,
            **{key: float(figure[key]) for key in (*own, "rhat", "psrf", "psrf_upper", "ess")},
            "mcse": float(figure["sd"] / np.sqrt(figure["ess"])),
            "chains": [dict(zip(own, chain, strict=True)) for chain in chains],
            "autocorrelation": autocorrelation(series, window.lags).mean(axis=0).tolist(),
            "sparkline": [float(stretch.mean()) for stretch in stretches],
        }
    )


def _history(values: Array, groups: tuple[int, ...] | None) -> list[ParameterMilestone]:
    """The running figures of one column as they stood at earlier lengths."""
    chains, draws, _ = values.shape
    only = np.arange(1)
    accumulator = Accumulator(chains, 1, only)
    survey = Survey(accumulator, only, groups)
    history = []
    for length in np.unique(np.linspace(0, draws, _HISTORY_POINTS + 1).astype(int)).tolist():
        if length >= FEWEST_BLOCKS:
            accumulator.add(values, accumulator.count, length)
            table = survey.table(survey.burn_in()[0], mixing_figures, classical_figures)
            keys = ("rhat", "psrf", "psrf_upper", "ess", "geweke")
            history.append(ParameterMilestone(draws=length, **{k: table[k][0] for k in keys}))
    return history
