"""Charts in character cells. A braille character holds two columns of four dots."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from streamdiag.model.draws import Array
from streamdiag.model.status import Milestone, ParameterDetail
from streamdiag.model.text import diagnostic, estimate, short_count
from streamdiag.model.warmup import padded
from streamdiag.stats.distribution import envelope
from streamdiag.views.palette import ACCENT, CHAIN_COLOURS, GOOD, QUIET, WARN
from streamdiag.views.run_text import Cell, line
from streamdiag.views.top.panels import Lines, quiet

NORMAL_95 = 1.96
UNRANKED = "unranked ~R-hat"
_NARROWEST_LANE = 12
_LARGEST_Z = 20
_GUIDE = "bright_magenta"
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_DOT_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_BRAILLE = np.array([" ", *map(chr, range(0x2801, 0x2900))])


def sparkline(figures: Sequence[float | None], width: int) -> str:
    """A bar a value, or a stretch of values if there are more than `width`."""
    values = np.array(figures, np.float64)
    if len(values) > width > 0:
        starts = np.arange(width) * len(values) // width
        values = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    if np.isnan(values).all():
        return ""
    span = np.nanmax(values) - np.nanmin(values)
    # Never a full block, which would run into the row above.
    levels = 1 + 6 * _shares(values - np.nanmin(values), span)
    return "".join(_EIGHTHS[level] for level in np.nan_to_num(levels).round().astype(int))


def _shares(offsets: Array, span: float) -> Array:
    """As shares of a span. If that is 0, they lie in the middle. NaN stays NaN."""
    return offsets / span if span else np.where(np.isnan(offsets), np.nan, 0.5)


class Canvas:
    """A chart with `labels` (value: text) up its left side and a row for x labels beneath.

    The y axis spans the labelled values. Where two labels fall in one row, the later one wins.
    """

    def __init__(self, width: int, height: int, labels: Mapping[float, str]) -> None:
        self._labels = labels
        self._low, self._high = min(labels), max(labels)
        self._label_width = max(map(len, labels.values()))
        self.columns, self.rows = max(width - self._label_width - 1, 1), max(height - 1, 1)
        self._characters = np.full((self.rows, self.columns), " ")
        self._styles = np.full((self.rows, self.columns), "", object)
        self._x_labels = [" "] * self.columns

    def _dot_row(self, values: ArrayLike) -> Array:
        share = _shares(self._high - np.asarray(values), self._high - self._low)
        return np.asarray(np.round(np.clip(share, 0, 1) * (4 * self.rows - 1)))

    def band(self, low: Array, high: Array, styles: str | Sequence[str], column: int = 0) -> None:
        """Fill from low to high in each dot column. `styles` is one for all, or one a cell."""
        heights = np.arange(4 * self.rows)[:, None]
        dots = (heights >= self._dot_row(high)) & (heights <= self._dot_row(low))
        codes = np.einsum("aibj,ij->ab", dots.reshape(self.rows, 4, -1, 2), _DOT_BITS)
        place = np.s_[:, column : column + codes.shape[1]]
        drawn = np.maximum(self._characters[place].view(np.int32) - 0x2800, 0)
        np.copyto(self._characters[place], _BRAILLE[drawn | codes], where=codes > 0)
        np.copyto(self._styles[place], np.array(styles, object), where=codes > 0)

    def curve(self, values: Array, styles: str | Sequence[str]) -> None:
        """Join a value for each dot column to the one before it."""
        before = np.concatenate([values[:1], values[:-1]])
        before = np.where(np.isnan(before), values, before)
        self.band(np.minimum(before, values), np.maximum(before, values), styles)

    def bars(self, heights: Array, style: str) -> None:
        """A bar a cell. One that is not empty shows, however small."""
        eighths = np.ceil(heights / (self._high or 1) * 8 * self.rows).astype(np.intp)
        filled = np.clip(eighths - 8 * np.arange(self.rows)[::-1, None], 0, 8)
        self._characters[:, : len(heights)] = np.array(list(_EIGHTHS))[filled]
        self._styles[:] = style

    def horizontal_line(self, value: float, style: str) -> None:
        """A dotted horizontal line. What is drawn later adds its dots, and takes the colour."""
        dots = np.tile([value, np.nan], self.columns)
        self.band(dots, dots, style)

    def vertical_line(self, column: int, character: str, style: str) -> None:
        """A vertical line, behind what is already drawn."""
        free = self._characters[:, column] == " "
        self._characters[free, column], self._styles[free, column] = character, style

    def x_label(self, text: str, column: float, anchor: float = 0.5) -> None:
        """Label the x axis, unless that would touch another label."""
        start = max(0, min(round(column - anchor * (len(text) - 1)), self.columns - len(text)))
        around = self._x_labels[max(start - 1, 0) : start + len(text) + 1]
        if len(text) <= self.columns and set(around) == {" "}:
            # A label's own spaces are held as NUL, so that they do not count as free room.
            self._x_labels[start : start + len(text)] = text.replace(" ", "\0")

    def lines(self) -> Lines:
        """The chart with its axes."""
        labels = {int(self._dot_row(y)) // 4: text for y, text in self._labels.items()}
        lines = []
        for row, cells in enumerate(zip(self._characters, self._styles, strict=True)):
            axis = labels.get(row, "").rjust(self._label_width) + ("┤" if row in labels else "│")
            runs = groupby(zip(*cells, strict=True), key=lambda cell: cell[1])
            parts: list[Cell] = [("".join(c for c, _ in run), style) for style, run in runs]
            lines.append(line((axis, QUIET), *parts))
        x_labels = "".join(self._x_labels).replace("\0", " ")
        return [*lines, line((" " * (self._label_width + 1) + x_labels, QUIET))]


def lanes(width: int) -> int:
    """How many chains fit side by side."""
    return max(1, (width - 10) // _NARROWEST_LANE)


def trace(
    detail: ParameterDetail, chains: Sequence[int], with_burn_in: bool, width: int, height: int
) -> Lines:
    """Chains side by side on one scale, so that none hides another and none needs colour."""
    starts = np.array(detail.trace_starts)
    shown = starts >= (0 if with_burn_in else detail.burn_in)
    if not shown.any():
        return quiet("No draws after warm-up yet.")
    starts = starts[shown]
    lows = np.array([detail.trace_low[chain] for chain in chains], np.float64)[:, shown]
    highs = np.array([detail.trace_high[chain] for chain in chains], np.float64)[:, shown]
    if np.isnan(lows).all() or np.isnan(highs).all():
        return quiet("No draw is finite.")
    low, high = float(np.nanmin(lows)), float(np.nanmax(highs))
    canvas = Canvas(width, height, {end: estimate(end, high - low) for end in (low, high)})
    if (cells := _lane_width(canvas, len(chains))) < 1:
        return []
    cell_starts = np.linspace(starts[0], detail.draws, cells, endpoint=False)
    dropped = min(int((cell_starts < detail.burn_in).sum()), cells - 1)
    for lane, chain in enumerate(chains):
        left = lane * (cells + 1)
        styles = [QUIET] * dropped + [CHAIN_COLOURS[chain % len(CHAIN_COLOURS)]] * (cells - dropped)
        if dropped:
            canvas.x_label("▲", left + dropped - 1)
        _lane(canvas, lane, chain, _joined_ranges(lows[lane], highs[lane], 2 * cells), styles)
        if dropped:
            canvas.vertical_line(left + dropped - 1, "┊", _GUIDE)
    return canvas.lines()


def warmup_trace(
    chains: Sequence[Sequence[float | None]], logarithmic: bool, width: int, height: int
) -> Lines:
    """Chains side by side, each as far as it has come. The first draws may lie off the scale."""
    chains = chains[: lanes(width)]
    values = padded([np.array(draws, np.float64) for draws in chains])
    if logarithmic:
        values = np.log(np.where(values > 0, values, np.nan))
    if np.isnan(values).all():
        return quiet("No warm-up draw is finite." if values.size else "No warm-up draws.")
    later = np.concatenate([row[len(c) // 5 :] for row, c in zip(values, chains, strict=True)])
    later = values if np.isnan(later).all() else later
    low, high = float(np.nanmin(later)), float(np.nanmax(later))
    labels = {
        end: estimate(math.exp(end), math.exp(end), 7)
        if logarithmic
        else estimate(end, high - low, 7)
        for end in (low, high)
    }
    canvas = Canvas(width, height, {end: label.rjust(7) for end, label in labels.items()})
    if (cells := _lane_width(canvas, len(chains))) < 1:
        return []
    for chain, row in enumerate(values):
        colour = CHAIN_COLOURS[chain % len(CHAIN_COLOURS)]
        _lane(canvas, chain, chain, _joined_ranges(row, row, 2 * cells), [colour] * cells)
    return canvas.lines()


def _lane_width(canvas: Canvas, chains: int) -> int:
    """The cells that each chain gets, with one between two chains."""
    return (canvas.columns + 1) // chains - 1


def _lane(
    canvas: Canvas, lane: int, chain: int, ranges: tuple[Array, Array], styles: Sequence[str]
) -> None:
    """Draw one chain's trace in the `lane`-th strip from the left."""
    left = lane * (len(styles) + 1)
    canvas.band(*ranges, styles, left)
    if lane:
        canvas.vertical_line(left - 1, "│", QUIET)
    canvas.x_label(f"chain {chain}", left + len(styles) - 1, anchor=1)


def _joined_ranges(low: Array, high: Array, dots: int) -> tuple[Array, Array]:
    """One range a dot column, keeping the extremes, and each reaching the one before it."""
    low, high = envelope(low, dots)[1], envelope(high, dots)[2]
    source = np.arange(dots) * len(low) // dots
    low, high = low[source], high[source]
    before = np.maximum(np.arange(dots) - 1, 0)
    lower, upper = np.fmin(low, high[before]), np.fmax(high, low[before])
    return np.where(np.isnan(low), np.nan, lower), np.where(np.isnan(high), np.nan, upper)


def histogram(detail: ParameterDetail, width: int, height: int) -> Lines:
    """The draws after the burn-in; a discrete parameter gets a bar a value."""
    edges, counts = np.array(detail.histogram_edges), np.array(detail.histogram_counts, np.float64)
    if not counts.any():
        return quiet("No finite draws yet.")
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
    canvas = Canvas(width, height, {0: "", heights.max(): ""})
    canvas.bars(heights, ACCENT)
    if detail.discrete:
        inset, half_bar = (edges[1] - edges[0]) / 2, max(len(heights) / len(counts) / 2 - 1, 0)
        canvas.x_label(f"{edges[0] + inset:.12g}", half_bar)
        canvas.x_label(f"{edges[-1] - inset:.12g}", len(heights) - 1 - half_bar)
    else:
        span = edges[-1] - edges[0]
        for share in (0, 1, 0.5):
            canvas.x_label(estimate(edges[0] + share * span, span), share * (len(heights) - 1))
    return canvas.lines()


def noise_band(detail: ParameterDetail, chains: int) -> float:
    """Where the mean of independent chains' autocorrelations stays 95% of the time."""
    return NORMAL_95 / math.sqrt(max(detail.window * chains, 1))


def autocorrelation(detail: ParameterDetail, band: float, width: int, height: int) -> Lines:
    """A bar a lag, coloured where it leaves the band of white noise."""
    values = np.array(detail.autocorrelation, np.float64)
    if np.isnan(values).all():
        return quiet("Undefined for these draws.")
    lowest = min(float(np.nanmin(values)), -band)
    canvas = Canvas(width, height, {lowest: f"{lowest:.1f}", 0: "0", 1: "1"})
    lags = np.arange(2 * canvas.columns) * len(values) // (2 * canvas.columns)
    if len(values) > len(lags):
        lags = np.arange(len(lags))  # skipping lags would hide an alternating sign
    shown = values[lags]
    beyond = (np.abs(shown) > band).reshape(-1, 2).any(axis=1)
    for edge in (band, -band):
        canvas.horizontal_line(edge, _GUIDE)
    canvas.band(
        np.minimum(shown, 0), np.maximum(shown, 0), np.where(beyond, ACCENT, _GUIDE).tolist()
    )
    canvas.x_label("lag 0", 0)
    canvas.x_label(str(lags[-1]), canvas.columns)
    canvas.x_label(str(lags[canvas.columns]), canvas.columns / 2)
    return canvas.lines()


class Scale(NamedTuple):
    """How one figure of a milestone is drawn."""

    field: str
    position: Callable[[Array], Array]
    best: float  # a good value that is always on the axis
    at_least: bool = False

    def label(self, value: float) -> str:
        """The text for a value on the axis."""
        if self.field == "geweke" and abs(value) > _LARGEST_Z:
            return f"{_LARGEST_Z}+"
        return diagnostic(self.field, abs(value), short=True)


# R-hat matters between 1.001 and 1.1, and starts far above that.
RHAT = Scale("rhat", lambda values: np.log(np.maximum(values - 1, 1e-3)), 1.001)
ESS = Scale("ess", lambda values: np.log(np.maximum(values, 1)), math.nan, at_least=True)
GEWEKE = Scale("geweke", lambda z: np.log1p(np.minimum(np.abs(z), _LARGEST_Z)), 0)


def history(
    milestones: Sequence[Milestone], scale: Scale, target: float, width: int, height: int
) -> Lines:
    """A figure against the logarithm of the draws, with its target as a dotted line."""
    values = np.array([getattr(milestone, scale.field) for milestone in milestones], np.float64)
    if np.isnan(values).all():
        return quiet("Undefined." if milestones else "Too few draws.")
    draws = np.array([milestone.draws for milestone in milestones])
    marks = np.append(values, [scale.best, target])
    places = scale.position(marks)
    labelled = (np.nanargmax(places), np.nanargmin(places), -1)
    canvas = Canvas(width, height, {places[i]: scale.label(marks[i]) for i in labelled})
    along = np.linspace(np.log(draws[0]), np.log(draws[-1]), 2 * canvas.columns)
    curve = np.interp(along, np.log(draws), places[:-2])
    met = curve[1::2] >= places[-1] if scale.at_least else curve[1::2] <= places[-1]
    canvas.horizontal_line(places[-1], _GUIDE)
    canvas.curve(curve, np.where(met, GOOD, WARN).tolist())
    canvas.x_label(f"{short_count(draws[-1])} draws", canvas.columns)
    canvas.x_label(short_count(draws[0]), 0)
    canvas.x_label(short_count(round(math.sqrt(draws[0] * draws[-1]))), canvas.columns / 2)
    return canvas.lines()
