"""Axes, traces, and the six plots of one parameter, each with a line on how to read it."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.model.errors import needing
from streamdiag.model.text import plural, printable
from streamdiag.model.warmup import WarmupTrace
from streamdiag.stats.autocorrelation import autocorrelation
from streamdiag.stats.classical import CRITICAL, geweke_by_start
from streamdiag.stats.degenerate import is_fixed, units_for
from streamdiag.stats.distribution import (
    central_range,
    discrete_levels,
    envelope,
    quantiles,
    rank_shares,
)
from streamdiag.stats.ess import mixing
from streamdiag.stats.rhat import psrf
from streamdiag.views.palette import CHAIN_COLOURS

with needing("plot"):
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure
    from matplotlib.ticker import (
        EngFormatter,
        FuncFormatter,
        LogLocator,
        MaxNLocator,
        NullLocator,
        ScalarFormatter,
    )
    from matplotlib.typing import ColorType

INK, FAINT, ALARM, HEALTHY = "#333b47", "#9aa3af", "#b42318", "#067647"
_WIDTH, _HEIGHT = 4.0, 2.3  # inches
_LONGEST_WHOLE_TRACE = 1500
_TRACE_BINS = 400
_FEWEST_DRAWS = 12
_MARGINS = (0.62, 0.42, 0.18, 0.22)  # left, bottom, right and top, in inches
_TITLE_HEIGHT = 0.2
_DENSITY_BINS = 400
_MARK_BINS = 50  # few enough that the marks of two bins never touch
_WARMUP_SHARE = 0.3  # the most width that warm-up gets in a trace, beside that of the draws
_FLAT = 1e-6  # a chain is flat if its range is under this share of all chains'
_MANY_DRAWS = 100_000  # over all chains; with more, fewer Geweke scores are computed
_LONGEST_LABEL = 32
_LARGEST_PLOTTED = 1e305  # near the largest float, matplotlib's limits and ticks overflow
_NORMAL_QUARTER = 0.637  # the width in sd of a normal's middle quarter


class UndefinedError(Exception):
    """A plot does not exist for these draws; the message says why."""


class Plot(NamedTuple):
    title: str
    draw: Callable[[Axes], None]  # may raise `UndefinedError`
    reading: str  # a line on how to read it


@dataclass(frozen=True)
class Series:
    """One column: every `step`-th draw, burn-in included."""

    name: str
    chains: Array  # (chains, draws)
    burn_in: int  # in draws, whatever the step
    divergent: Mask  # (chains, draws)
    step: int = 1
    warmup: WarmupTrace | None = None

    @property
    def first_kept(self) -> int:
        return -(-self.burn_in // self.step)

    @property
    def kept(self) -> Array:
        return self.chains[:, self.first_kept :]

    @cached_property
    def finite(self) -> Array:
        """The kept draws that are finite, pooled."""
        return self.kept[np.isfinite(self.kept)]


class NotebookFigure(Figure):
    """A figure outside pyplot, which a notebook displays whatever its backend."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png", dpi=90)
        return png.getvalue()


def new_axes(rows: int = 1, columns: int = 1, *, titled: bool = False) -> tuple[Figure, list[Axes]]:
    """Margins and labels have fixed places: working them out would double the drawing time."""
    row_height = _HEIGHT + (_TITLE_HEIGHT if titled else 0)
    figure = NotebookFigure(figsize=(columns * _WIDTH, rows * row_height), facecolor="white")
    left, bottom, right, top = _MARGINS
    width, height = _WIDTH - left - right, _HEIGHT - bottom - top
    for row, column in np.ndindex(rows, columns):
        box = (column * _WIDTH + left, (rows - 1 - row) * row_height + bottom, width, height)
        axes = figure.add_axes(tuple(box / np.tile(figure.get_size_inches(), 2)))
        axes.set_facecolor("white")
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(FAINT)
        axes.tick_params(labelsize=8, color=FAINT, labelcolor=INK, length=2.5, pad=2)
        axes.set_title("", y=1, pad=14, size=9, parse_math=False, usetex=False)
        axes.xaxis.set_label_coords(0.5, -0.22 / height)
        axes.yaxis.set_label_coords(-0.46 / width, 0.5)
        for axis in (axes.xaxis, axes.yaxis):
            axis.get_offset_text().set(fontsize=8, color=INK)
            axis.label.set(fontsize=8, color=INK, parse_math=False, usetex=False)
        clear(axes)
    return figure, figure.axes


def clear(axes: Axes) -> None:
    """Make axes ready for another plot. `Axes.clear` costs as much as new ones."""
    for artist in (*axes.lines, *axes.collections, *axes.patches, *axes.texts):
        artist.remove()
    axes.containers.clear()
    if "log" in (axes.get_xscale(), axes.get_yscale()):
        axes.set(xscale="linear", yscale="linear")
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.relim()
    axes.set_autoscale_on(True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_text("")
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(formatter := ScalarFormatter())
        formatter.set_powerlimits((-3, 4))


def count_axis(axes: Axes, label: str) -> None:
    """Label the x axis, and give it whole ticks such as 500 or 20k."""
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def log_ticks(axis: Axis) -> None:
    """Plain numbers for an axis on a log scale, once its data are drawn."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 200 * low else (1, 3), numticks=7))
    if high < 10 * low:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def label(name: str) -> str:
    """A user's name, cut to fit an axis."""
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else f"{text[:14]}\u2026{text[-14:]}"


def note(axes: Axes, text: str, x: float, y: float = 1.02, **style: Any) -> None:
    """A few words, placed in shares of the axes."""
    axes.text(x, y, text, size=7.5, color=INK, transform=axes.transAxes).set(**style)


def chain_colours(chains: int) -> list[ColorType]:
    if chains <= len(CHAIN_COLOURS):
        return list(CHAIN_COLOURS[:chains])
    return [colormaps["turbo"](share) for share in np.linspace(0.05, 0.95, chains)]


def check_size(values: Array) -> None:
    """Refuse finite values that no axis can hold."""
    largest = np.max(np.abs(values), where=np.isfinite(values), initial=0)
    if largest > _LARGEST_PLOTTED:
        raise UndefinedError(f"A draw of size {largest:.3g} is too large to plot.")


def draw_trace(
    axes: Axes,
    chains: Array,
    span: tuple[float, float] | None = None,
    colours: Sequence[ColorType] = (),
    named: Sequence[int] = (),
) -> None:
    """A line a chain. A long chain is each bin's whole range, with a line through the bin means.

    `span` places the first and last draws. The `named` chains are drawn over the others.
    """
    length = chains.shape[1]
    first, last = span or (0, length - 1)
    shown, along = np.where(np.isfinite(chains), chains, np.nan), np.linspace(first, last, length)
    is_whole = length <= _LONGEST_WHOLE_TRACE
    if not is_whole:
        starts, lows, highs = envelope(shown, _TRACE_BINS)
        widths = np.diff(starts, append=length)
        shown, along = np.add.reduceat(shown, starts, axis=1) / widths, along[starts + widths // 2]
    extent = np.fmax.reduce(shown, axis=None) - np.fmin.reduce(shown, axis=None) if named else 0
    for chain, colour in enumerate((colours or chain_colours(len(chains)))[: len(chains)]):
        strength, layer = (0.5, 2) if named and chain not in named else (1, 2.5)
        if not is_whole:
            fill, edge = (colour, 0.12 * strength), (colour, 0.55 * strength)
            axes.fill_between(along, lows[chain], highs[chain], fc=fill, ec=edge, lw=0.5)
        style: dict[str, Any] = {"lw": 0.9, "marker": "."} if length < 50 else {"lw": 0.5}
        if chain in named:
            is_flat = np.ptp(shown[chain, 3 * len(along) // 4 :]) < _FLAT * extent
            style["lw"] = 2 if is_flat else 0.8  # a thin flat line is lost among the others
        axes.plot(along, shown[chain], color=colour, alpha=0.8 * strength, zorder=layer, **style)
    axes.set_xlim(first, max(last, first + 1))


def _is_constant(values: Array) -> bool:
    return bool(is_fixed(values.min(keepdims=True), values.max(keepdims=True)).all())


def trace(axes: Axes, series: Series, *, named: Sequence[int] = (), log: bool = False) -> None:
    """With its warm-up, its burn-in, and marks for divergences and draws that are not finite."""
    chains, last = series.chains, (series.chains.shape[1] - 1) * series.step
    if not (is_finite := np.isfinite(chains)).any():
        raise UndefinedError("No draw is finite." if chains.size else "There are no draws.")
    check_size(chains)
    if log:
        axes.set_yscale("log")
    draw_trace(axes, chains, (0, last), named=named)
    count_axis(axes, "draw")
    if series.burn_in:
        axes.axvspan(0, series.burn_in, color=FAINT, alpha=0.25, lw=0)
        axes.axvline(series.burn_in, color=INK, lw=0.8, ls="--")
    if series.warmup:
        _prepend_warmup(axes, series.warmup, len(chains), max(last, 1))
    if log:
        log_ticks(axes.yaxis)
    if series.divergent.any():
        _divergence_bars(axes, series.divergent.sum(axis=0), series.step)
    if len(bad := np.flatnonzero(~is_finite.all(axis=0))):
        marked = bad[np.unique(bad * _MARK_BINS // chains.shape[1], return_index=True)[1]]
        heights, along = np.full(len(marked), 0.97), axes.get_xaxis_transform()
        axes.plot(marked * series.step, heights, "x", color=ALARM, ms=4, transform=along)


def _prepend_warmup(axes: Axes, warmup: WarmupTrace, chains: int, last: int) -> None:
    """Squeezed in to the left of draw 0. Its first, far draws would flatten the rest."""
    limits = axes.get_ylim()
    width = min(warmup.chains.shape[1] * warmup.step, _WARMUP_SHARE * last)
    draw_trace(axes, warmup.chains, (-width, 0), chain_colours(chains))
    axes.axvspan(-width, 0, color="white", alpha=0.5, lw=0, zorder=2.6)
    axes.axvline(0, color=INK, lw=0.8, zorder=2.7)
    ticks = np.array(axes.xaxis.get_major_locator().tick_values(0, last))
    axes.set(xticks=ticks[(ticks >= 0) & (ticks <= last)], xlim=(-width, last), ylim=limits)
    if width > 0.2 * last:
        note(axes, "warm-up", 0.01, -0.085, size=8)


def divergence_count(count: int, step: int) -> str:
    return plural(count, "divergence") + (" in the sample" if step > 1 else "")


def _divergence_bars(axes: Axes, counts: Indices, step: int) -> None:
    """A histogram under the trace, which shows when they came however many they are."""
    bins = min(_MARK_BINS, len(counts))
    starts = np.arange(bins) * len(counts) // bins
    totals, width = np.add.reduceat(counts, starts), len(counts) / bins * step
    outlines = [
        [(left, 0), (left, top), (left + 0.55 * width, top), (left + 0.55 * width, 0)]
        for left, top in zip(starts * step, 0.02 + 0.1 * totals / totals.max(), strict=True)
    ]
    shown = [np.array(bar) for bar, total in zip(outlines, totals, strict=True) if total]
    along = axes.get_xaxis_transform()
    axes.add_collection(PolyCollection(shown, fc=ALARM, lw=0, transform=along), autolim=False)
    scale = axes.yaxis.get_transform()
    low, high = scale.transform(np.array(axes.get_ylim()))
    axes.set_ylim(*scale.inverted().transform(np.array([low - 0.12 * (high - low), high])))
    words = f"{divergence_count(int(totals.sum()), step)}, up to {totals.max():,} a bar"
    note(axes, words, 1, ha="right", color=ALARM)


def _density(axes: Axes, series: Series) -> None:
    if not (finite := series.finite).size:
        raise UndefinedError("No kept draw is finite.")
    if _is_constant(finite):
        raise UndefinedError(f"Every kept draw is {finite[0]:.6g}.")
    check_size(finite)
    if (levels := discrete_levels(finite)) is not None:
        bars(axes, series.kept, levels)
        return
    low, high = central_range(finite)
    shares = (series.kept - low) / (high - low)
    grid = low + (np.arange(_DENSITY_BINS) + 0.5) / _DENSITY_BINS * (high - low)
    for chain, colour in zip(shares, chain_colours(len(shares)), strict=True):
        inside = chain[(chain >= 0) & (chain <= 1)]
        if inside.size:
            counts = np.histogram(inside, _DENSITY_BINS, (0, 1))[0] / len(chain)
            bandwidth = max(_bandwidth(inside) * _DENSITY_BINS, 1)
            # The filter reflects at the ends, as a bounded density needs.
            heights = gaussian_filter1d(counts, bandwidth) * _DENSITY_BINS / (high - low)
            axes.plot(grid, heights, color=colour, lw=1)
    outside = np.mean((finite < low) | (finite > high))
    axes.set_xlabel(
        f"value ({100 * outside:.2g}% of draws lie further out)" if outside else "value"
    )
    axes.set(ylim=(0, None), yticks=[])


def _bandwidth(values: Array) -> float:
    """Silverman's rule, with the spread of the densest quarter so that narrow modes stay narrow."""
    marks = quantiles(values, np.linspace(0, 1, 41))
    spread = min(values.std(), (marks[10:] - marks[:-10]).min() / _NORMAL_QUARTER)
    return float(1.06 * spread * values.size**-0.2)


def bars(axes: Axes, kept: Array, levels: Array) -> None:
    """A bar for all chains together, and a dot for each."""
    places = [np.searchsorted(levels, chain[np.isfinite(chain)]) for chain in kept]
    shares = np.array([np.bincount(at, minlength=len(levels)) for at in places]) / kept.shape[1]
    width = 0.8 * max(np.diff(levels).min(), np.ptp(levels) / 150)
    axes.bar(levels, shares.mean(axis=0), width, color=FAINT, alpha=0.5)
    shifts = ((np.arange(len(kept)) + 0.5) / len(kept) - 0.5) * width * 0.8
    for share, shift, colour in zip(shares, shifts, chain_colours(len(kept)), strict=True):
        axes.plot(levels + shift, share, ".", color=colour, ms=5 if len(levels) < 15 else 2.5)
    whole = bool((levels == levels.round()).all())
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=whole))
    axes.set(xlabel="value", ylabel="share of draws")


def diagnosable(series: Series) -> Array:
    """The kept draws, if they are enough, finite and not all the same."""
    kept = series.kept
    if kept.shape[1] < _FEWEST_DRAWS:
        raise UndefinedError(f"Needs {_FEWEST_DRAWS} draws a chain.")
    if bad := int((~np.isfinite(kept)).sum()):
        raise UndefinedError(f"Undefined, with {plural(bad, 'NaN or infinite draw')}.")
    if _is_constant(kept):
        raise UndefinedError("Undefined for a fixed parameter.")
    return kept


def by_chain(axes: Axes, along: Array | Indices, chains: Array | Indices, **style: object) -> None:
    """A line for each chain, in its colour."""
    axes.set_prop_cycle(color=chain_colours(len(chains)))
    axes.plot(along, chains.T, lw=1 if len(chains) <= 8 else 0.4, **style)  # type: ignore[arg-type]


def _rank(axes: Axes, series: Series) -> None:
    kept = diagnosable(series)
    alone = len(kept) == 1
    if alone:
        kept = kept[:, : kept.shape[1] // 2 * 2].reshape(2, -1)
    bins = min(20, max(kept.shape[1] // 5, 2))
    shares = rank_shares(kept, bins)
    steps = np.hstack([shares, shares[:, -1:]])
    by_chain(axes, np.linspace(0, 1, bins + 1), steps, drawstyle="steps-post")
    axes.axhline(1, color=INK, lw=0.8, ls="--")
    axes.set_xlabel("rank: the chain's two halves" if alone else "rank among all draws")
    axes.set(xlim=(0, 1), ylim=(0, max(2, 1.05 * shares.max())), ylabel="relative count")


def correlogram(axes: Axes, series: Series, lags: int = 100) -> None:
    kept = diagnosable(series)
    lags = min(lags, kept.shape[1] // 2)
    band = CRITICAL / np.sqrt(kept.shape[1])
    correlations = autocorrelation(kept, lags)
    axes.axhspan(-band, band, color=FAINT, alpha=0.35, lw=0)
    by_chain(axes, np.arange(lags + 1) * series.step, correlations)
    count_axis(axes, "lag")
    lowest = np.nanmin(correlations, initial=-band)
    axes.set(xlim=(0, lags * series.step), ylim=(lowest - 0.05, 1.03))


def gelman_history(chains: Array) -> tuple[Indices, Array, Array]:
    """As coda's gelman.plot: the PSRF and its upper limit on the second half of the first draws."""
    length = chains.shape[1]
    chains = chains / units_for(np.abs(chains[:, -1]).max(keepdims=True))  # so that squares fit
    ends = np.unique(np.linspace(min(50, length // 2), length, 40).astype(np.intp))
    moments = (mixing(chains[None, :, (end + 1) // 2 : end], moments_only=True) for end in ends)
    factors = [
        psrf(each.means, each.variances, end // 2)
        for each, end in zip(moments, ends.tolist(), strict=True)
    ]
    point, upper = np.array(factors)[:, :, 0].T
    return ends, point, upper


def _gelman(axes: Axes, series: Series) -> None:
    diagnosable(series)
    if len(series.chains) < 2:
        raise UndefinedError("Needs two chains.")
    ends, point, upper = gelman_history(series.chains)
    if not np.isfinite(point).any():
        raise UndefinedError("Undefined: no chain moves.")
    axes.plot(ends, point, color=INK, lw=1.2)
    axes.plot(ends, upper, color=ALARM, lw=0.9, ls="--")
    axes.axhline(1, color=FAINT, lw=0.8)
    # The first few values can be huge, and would flatten the part that matters.
    top = max(1.12, 1 + 1.5 * (np.quantile(upper[np.isfinite(upper)], 0.9) - 1))
    axes.set(xlim=(0, ends[-1]), ylim=(1 - 0.06 * (top - 1), top), ylabel="PSRF")
    count_axis(axes, "last draw")


def _geweke(axes: Axes, series: Series) -> None:
    kept = diagnosable(series)
    dropped, scores = geweke_by_start(kept, points=11 if kept.size <= _MANY_DRAWS else 6)
    if not np.isfinite(scores).any():
        raise UndefinedError("Undefined: no chain moves.")
    axes.axhspan(-CRITICAL, CRITICAL, color=FAINT, alpha=0.25, lw=0)
    by_chain(axes, series.burn_in + dropped, scores, marker=".", ms=3)
    reach = max(3.2, 1.08 * np.abs(scores[np.isfinite(scores)]).max())
    axes.set(ylim=(-reach, reach), ylabel="z")
    count_axis(axes, "first draw")


KINDS: dict[str, tuple[str, Callable[[Axes, Series], None], str]] = {
    "trace": (
        "Trace",
        trace,
        "Chains should overlap in one level band. Grey is burn-in, red bars count divergences, "
        "and red crosses are non-finite draws.",
    ),
    "density": (
        "Density",
        _density,
        "Each chain should give the same shape. Discrete values get bars, with a dot a chain.",
    ),
    "rank": (
        "Ranks",
        _rank,
        "Lines should stay near 1. A slope means a shifted chain; a U or a hump, "
        "a wider or narrower one.",
    ),
    "autocorrelation": (
        "Autocorrelation",
        correlogram,
        "The sooner it falls into the grey band of white noise, the more each draw is worth.",
    ),
    "gelman": (
        "Gelman-Rubin",
        _gelman,
        "The PSRF (solid) and its upper limit (dashed) should settle at 1 as the run grows.",
    ),
    "geweke": (
        "Geweke",
        _geweke,
        "Early against late draws, as the start moves on. About 1 point in 20 "
        "leaves the grey band by chance.",
    ),
}


def plot(kind: str, series: Series) -> Plot:
    """One of `KINDS`."""
    title, draw, reading = KINDS[kind]
    return Plot(title, lambda axes: draw(axes, series), reading)
