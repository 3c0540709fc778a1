"""The six diagnostic plots of one parameter, each with a line on how to read it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.model.errors import needing
from streamdiag.model.text import plural
from streamdiag.stats.autocorrelation import autocorrelation
from streamdiag.stats.classical import CRITICAL, geweke_by_start
from streamdiag.stats.degenerate import is_fixed
from streamdiag.stats.distribution import central_range, discrete_levels, envelope, rank_shares
from streamdiag.stats.rhat import psrf
from streamdiag.views.palette import CHAIN_COLOURS

with needing("plot"):
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator
    from matplotlib.typing import ColorType

INK, FAINT, ALARM = "#333b47", "#9aa3af", "#b42318"
LONGEST_WHOLE_TRACE = 1500
TRACE_BINS = 400


def new_axes(width: float = 4.0, height: float = 2.3) -> tuple[Figure, Axes]:
    """A figure outside pyplot. Margins are fixed: a layout engine would double the drawing time."""
    figure = Figure(figsize=(width, height), facecolor="white")
    axes = figure.add_axes((0.62 / width, 0.42 / height, 1 - 0.8 / width, 1 - 0.64 / height))
    axes.set_facecolor("white")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(FAINT)
    axes.tick_params(labelsize=8, color=FAINT, labelcolor=INK, length=2.5, pad=2)
    axes.ticklabel_format(scilimits=(-3, 5))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axis.get_offset_text().set(fontsize=8, color=INK)
        axis.label.set(fontsize=8, color=INK)
        axis.labelpad = 2
    return figure, axes


def count_axis(axes: Axes, label: str) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def chain_colours(chains: int) -> list[ColorType]:
    if chains <= len(CHAIN_COLOURS):
        return list(CHAIN_COLOURS[:chains])
    return [colormaps["turbo"](share) for share in np.linspace(0.05, 0.95, chains)]


def draw_trace(axes: Axes, chains: Array) -> None:
    """A line a chain. A long chain is each bin's whole range, with a line through the bin means."""
    length = chains.shape[1]
    shown = np.where(np.isfinite(chains), chains, np.nan)
    colours = chain_colours(len(chains))
    axes.set_xlim(0, max(length - 1, 1))
    if length <= LONGEST_WHOLE_TRACE:
        short = length < 50
        axes.set_prop_cycle(color=colours)
        axes.plot(shown.T, lw=0.9 if short else 0.5, alpha=0.7, marker="." if short else "")
        return
    starts, lows, highs = envelope(shown, TRACE_BINS)
    widths = np.diff(starts, append=length)
    means = np.add.reduceat(shown, starts, axis=1) / widths
    middles = starts + widths / 2
    for low, high, mean, colour in zip(lows, highs, means, colours, strict=True):
        axes.fill_between(middles, low, high, fc=(colour, 0.12), ec=(colour, 0.55), lw=0.5)
        axes.plot(middles, mean, color=colour, lw=0.6, alpha=0.85)


FEWEST_DRAWS = 12
_DENSITY_BINS = 400
_MOST_MARKS = 500
_NORMAL_QUARTER = 0.637  # the width in sd of a normal's middle quarter


class Series(NamedTuple):
    """One column of draws."""

    chains: Array  # (chains, draws), burn-in included
    burn_in: int
    divergent: Mask  # for each draw, whether any chain diverged there

    @property
    def kept(self) -> Array:
        return self.chains[:, self.burn_in :]


class UndefinedError(Exception):
    """A plot does not exist for these draws; the message says why."""


def _is_constant(values: Array) -> bool:
    return bool(is_fixed(values.min(keepdims=True), values.max(keepdims=True)).all())


def _trace(axes: Axes, series: Series) -> None:
    if not np.isfinite(series.chains).any():
        raise UndefinedError("No draw is finite.")
    draw_trace(axes, series.chains)
    count_axis(axes, "draw")
    if series.burn_in:
        axes.axvspan(0, series.burn_in, color=FAINT, alpha=0.25, lw=0)
        axes.axvline(series.burn_in, color=INK, lw=0.8, ls="--")
    _rug(axes, np.flatnonzero(series.divergent), 0.02, "|")
    _rug(axes, np.flatnonzero(~np.isfinite(series.chains).all(axis=0)), 0.97, "x")


def _rug(axes: Axes, draws: Indices, height: float, marker: str) -> None:
    if len(draws):
        _, firsts = np.unique(draws * _MOST_MARKS // (draws[-1] + 1), return_index=True)
        heights, along = np.full(len(firsts), height), axes.get_xaxis_transform()
        axes.plot(draws[firsts], heights, marker, color=ALARM, ms=5, transform=along)


def _density(axes: Axes, series: Series) -> None:
    finite = series.kept[np.isfinite(series.kept)]
    if not finite.size:
        raise UndefinedError("No kept draw is finite.")
    if _is_constant(finite):
        raise UndefinedError(f"Every kept draw is {finite[0]:.6g}.")
    if (levels := discrete_levels(finite)) is not None:
        _bars(axes, series.kept, levels)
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
    marks = np.quantile(values, np.linspace(0, 1, 41))
    spread = min(values.std(), (marks[10:] - marks[:-10]).min() / _NORMAL_QUARTER)
    return float(1.06 * spread * values.size**-0.2)


def _bars(axes: Axes, kept: Array, levels: Array) -> None:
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


def _diagnosable(series: Series) -> Array:
    kept = series.kept
    if kept.shape[1] < FEWEST_DRAWS:
        raise UndefinedError(f"Needs {FEWEST_DRAWS} draws a chain.")
    if bad := int((~np.isfinite(kept)).sum()):
        raise UndefinedError(f"Undefined, with {plural(bad, 'NaN or infinite draw')}.")
    if _is_constant(kept):
        raise UndefinedError("Undefined for a fixed parameter.")
    return kept


def _by_chain(axes: Axes, along: Array | Indices, chains: Array, **style: object) -> None:
    axes.set_prop_cycle(color=chain_colours(len(chains)))
    axes.plot(along, chains.T, lw=1 if len(chains) <= 8 else 0.4, **style)  # type: ignore[arg-type]


def _rank(axes: Axes, series: Series) -> None:
    kept = _diagnosable(series)
    alone = len(kept) == 1
    if alone:
        kept = kept[:, : kept.shape[1] // 2 * 2].reshape(2, -1)
    bins = min(20, max(kept.shape[1] // 5, 2))
    shares = rank_shares(kept, bins)
    steps = np.hstack([shares, shares[:, -1:]])
    _by_chain(axes, np.linspace(0, 1, bins + 1), steps, drawstyle="steps-post")
    axes.axhline(1, color=INK, lw=0.8, ls="--")
    axes.set_xlabel("rank: the chain's two halves" if alone else "rank among all draws")
    axes.set(xlim=(0, 1), ylim=(0, max(2, 1.05 * shares.max())), ylabel="relative count")


def _autocorrelation(axes: Axes, series: Series) -> None:
    kept = _diagnosable(series)
    lags = min(100, kept.shape[1] // 2)
    band = CRITICAL / np.sqrt(kept.shape[1])
    correlations = autocorrelation(kept, lags)
    axes.axhspan(-band, band, color=FAINT, alpha=0.35, lw=0)
    _by_chain(axes, np.arange(lags + 1), correlations)
    count_axis(axes, "lag")
    axes.set(xlim=(0, lags), ylim=(np.nanmin(correlations, initial=-band) - 0.05, 1.03))


def gelman_history(chains: Array) -> tuple[Indices, Array, Array]:
    """As coda's gelman.plot: the PSRF and its upper limit on the second half of the first draws."""
    length = chains.shape[1]
    ends = np.unique(np.linspace(min(50, length // 2), length, 40).astype(np.intp))
    halves = [chains[:, (end + 1) // 2 : end] for end in ends]
    with np.errstate(invalid="ignore"):
        factors = [
            psrf(half.mean(axis=1)[:, None], half.var(axis=1, ddof=1)[:, None], half.shape[1])
            for half in halves
        ]
    point, upper = np.array(factors)[:, :, 0].T
    return ends, point, upper


def _gelman(axes: Axes, series: Series) -> None:
    _diagnosable(series)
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
    dropped, scores = geweke_by_start(_diagnosable(series))
    if not np.isfinite(scores).any():
        raise UndefinedError("Undefined: no chain moves.")
    axes.axhspan(-CRITICAL, CRITICAL, color=FAINT, alpha=0.25, lw=0)
    _by_chain(axes, series.burn_in + dropped, scores, marker=".", ms=3)
    reach = max(3.2, 1.08 * np.abs(scores[np.isfinite(scores)]).max())
    axes.set(ylim=(-reach, reach), ylabel="z")
    count_axis(axes, "first draw")


class Kind(NamedTuple):
    title: str
    draw: Callable[[Axes, Series], None]
    reading: str


KINDS = {
    "trace": Kind(
        "Trace",
        _trace,
        "Chains should overlap in one level band. Grey is burn-in; "
        "red ticks are divergences and red crosses non-finite draws.",
    ),
    "density": Kind(
        "Density",
        _density,
        "Each chain should give the same shape. Discrete values get bars, with a dot a chain.",
    ),
    "rank": Kind(
        "Ranks",
        _rank,
        "Lines should stay near 1. A slope means a shifted chain; a U or a hump, "
        "a wider or narrower one.",
    ),
    "autocorrelation": Kind(
        "Autocorrelation",
        _autocorrelation,
        "The sooner it falls into the grey band of white noise, the more each draw is worth.",
    ),
    "gelman": Kind(
        "Gelman-Rubin",
        _gelman,
        "The PSRF (solid) and its upper limit (dashed) should settle at 1 as the run grows.",
    ),
    "geweke": Kind(
        "Geweke",
        _geweke,
        "Early against late draws, as the start moves on. About 1 point in 20 "
        "leaves the grey band by chance.",
    ),
}


def plot(kind: str, series: Series) -> Figure:
    figure, axes = new_axes()
    KINDS[kind].draw(axes, series)
    return figure
