"""The charts of a parameter and of a run's history, as lines of text."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array
from streamdiag.model.status import Milestone, ParameterDetail
from streamdiag.stats.distribution import envelope
from streamdiag.views.palette import CHAIN_COLOURS
from streamdiag.views.top.cells import ACCENT, GOOD, QUIET, WARN, Lines, count, line, rhat
from streamdiag.views.top.plot import Plot, as_array

NORMAL_95 = 1.96
NARROWEST_LANE = 12
_GUIDE = "bright_magenta"


def _nothing(why: str) -> Lines:
    return [line((why, QUIET))]


def _ends(low: float, high: float) -> tuple[str, str]:
    """Labels with enough digits to differ, even far from zero."""
    size = max(abs(low), abs(high))
    digits = 3 + (max(0, int(math.log10(size / (high - low)))) if high > low else 1)
    return f"{low:.{digits}g}", f"{high:.{digits}g}"


def lanes(width: int) -> int:
    """How many chains fit side by side."""
    return max(1, (width - 10) // NARROWEST_LANE)


def trace(
    detail: ParameterDetail, chains: Sequence[int], with_burn_in: bool, width: int, height: int
) -> Lines:
    """Chains side by side on one scale, so that none hides another and none needs colour."""
    starts = np.array(detail.trace_starts)
    shown = starts >= (0 if with_burn_in else detail.burn_in)
    if not shown.any():
        return _nothing("No draws after warm-up yet.")
    starts = starts[shown]
    lows = as_array([detail.trace_low[chain] for chain in chains])[:, shown]
    highs = as_array([detail.trace_high[chain] for chain in chains])[:, shown]
    if np.isnan(lows).all() or np.isnan(highs).all():
        return _nothing("No draw is finite.")
    low, high = float(np.nanmin(lows)), float(np.nanmax(highs))
    plot = Plot(width, height, dict(zip((low, high), _ends(low, high), strict=True)))
    cells = (plot.columns + 1) // len(chains) - 1
    if cells < 1:
        return []
    cell_starts = np.linspace(starts[0], detail.draws, cells, endpoint=False)
    dropped = min(int((cell_starts < detail.burn_in).sum()), cells - 1)
    for lane, chain in enumerate(chains):
        left = lane * (cells + 1)
        styles = [QUIET] * dropped + [CHAIN_COLOURS[chain % len(CHAIN_COLOURS)]] * (cells - dropped)
        plot.band(*_joined_ranges(lows[lane], highs[lane], 2 * cells), styles, left)
        if lane:
            plot.upright(left - 1, "│", QUIET)
        if dropped:
            plot.upright(left + dropped - 1, "┊", _GUIDE)
            plot.beneath("▲", left + dropped - 1)
        plot.beneath(f"chain {chain}", left + cells - 1, anchor=1)
    return plot.lines()


def _joined_ranges(low: Array, high: Array, dots: int) -> tuple[Array, Array]:
    """One range a dot column, keeping the extremes, and each reaching the one before it."""
    low, high = envelope(low, dots)[1], envelope(high, dots)[2]
    source = np.arange(dots) * len(low) // dots
    low, high = low[source], high[source]
    before = np.maximum(np.arange(dots) - 1, 0)
    return np.fmin(low, high[before]) + 0 * low, np.fmax(high, low[before]) + 0 * high


def histogram(detail: ParameterDetail, width: int, height: int) -> Lines:
    edges, counts = np.array(detail.histogram_edges), np.array(detail.histogram_counts, np.float64)
    if not counts.any():
        return _nothing("No finite draws yet.")
    cells = max(width - 1, 1)
    if detail.discrete and len(counts) <= cells:
        each = min(cells // len(counts), 8)
        heights = np.repeat(counts, each)
        if each > 2:
            heights[each - 1 :: each] = 0
    else:
        below = np.concatenate([[0], counts.cumsum()])
        marks = np.linspace(0, len(counts), cells + 1)
        heights = np.diff(np.interp(marks, np.arange(len(below)), below))
    plot = Plot(width, height, {0: "", heights.max(): ""})
    plot.bars(heights, ACCENT)
    inset = (edges[1] - edges[0]) / 2 if detail.discrete else 0
    low, high = edges[0] + inset, edges[-1] - inset
    half_bar = (len(heights) / len(counts) / 2 - 1) * detail.discrete
    left, right = _ends(low, high)
    plot.beneath(left, max(half_bar, 0))
    plot.beneath(right, len(heights) - 1 - max(half_bar, 0))
    if not detail.discrete:
        plot.beneath(_ends((low + high) / 2, high)[0], len(heights) / 2)
    return plot.lines()


def noise_band(detail: ParameterDetail, chains: int) -> float:
    """Where the mean of independent chains' autocorrelations stays 95% of the time."""
    return NORMAL_95 / math.sqrt(max(detail.window * chains, 1))


def autocorrelation(detail: ParameterDetail, band: float, width: int, height: int) -> Lines:
    values = as_array(detail.autocorrelation)
    if np.isnan(values).all():
        return _nothing("Undefined for these draws.")
    lowest = min(float(np.nanmin(values)), -band)
    plot = Plot(width, height, {lowest: f"{lowest:.1f}", 0: "0", 1: "1"})
    lags = np.arange(2 * plot.columns) * len(values) // (2 * plot.columns)
    if len(values) > len(lags):
        lags = np.arange(len(lags))  # skipping lags would hide an alternating sign
    shown = values[lags]
    beyond = (np.abs(shown) > band).reshape(-1, 2).any(axis=1)
    for edge in (band, -band):
        plot.level(edge, _GUIDE)
    plot.band(np.minimum(shown, 0), np.maximum(shown, 0), np.where(beyond, ACCENT, _GUIDE).tolist())
    plot.beneath("lag 0", 0)
    plot.beneath(str(lags[-1]), plot.columns)
    plot.beneath(str(lags[plot.columns]), plot.columns / 2)
    return plot.lines()


class Scale(NamedTuple):
    """How one figure of a milestone is drawn."""

    field: str
    position: Callable[[Array], Array]
    label: Callable[[float], str]
    best: float  # a good value that is always on the axis
    at_least: bool = False


def _score(z: float) -> str:
    return "20+" if abs(z) > 20 else f"{abs(z):.3g}"


# R-hat matters between 1.001 and 1.1, and starts far above that.
RHAT = Scale("rhat", lambda values: np.log(np.maximum(values - 1, 1e-3)), rhat, 1.001)
ESS = Scale("ess", lambda values: np.log(np.maximum(values, 1)), count, math.nan, at_least=True)
GEWEKE = Scale("geweke", lambda z: np.log1p(np.minimum(np.abs(z), 20)), _score, 0)


def history(
    milestones: Sequence[Milestone], scale: Scale, target: float, width: int, height: int
) -> Lines:
    """A figure against the logarithm of the draws, with its target as a dotted line."""
    values = as_array([getattr(milestone, scale.field) for milestone in milestones])
    if np.isnan(values).all():
        return _nothing("Undefined." if milestones else "Too few draws.")
    draws = np.array([milestone.draws for milestone in milestones])
    marks = np.append(values, [scale.best, target])
    places = scale.position(marks)
    labelled = (np.nanargmax(places), np.nanargmin(places), -1)
    plot = Plot(width, height, {places[i]: scale.label(marks[i]) for i in labelled})
    along = np.linspace(np.log(draws[0]), np.log(draws[-1]), 2 * plot.columns)
    curve = np.interp(along, np.log(draws), places[:-2])
    met = curve[1::2] >= places[-1] if scale.at_least else curve[1::2] <= places[-1]
    plot.level(places[-1], _GUIDE)
    plot.curve(curve, np.where(met, GOOD, WARN).tolist())
    plot.beneath(f"{count(draws[-1])} draws", plot.columns)
    plot.beneath(count(draws[0]), 0)
    plot.beneath(count(round(math.sqrt(draws[0] * draws[-1]))), plot.columns / 2)
    return plot.lines()
