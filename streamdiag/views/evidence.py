"""For each kind of finding, the one or two plots that best show it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.errors import needing
from streamdiag.model.finding import Finding
from streamdiag.model.text import chain_list
from streamdiag.stats.distribution import central_range
from streamdiag.views import sampler_plots
from streamdiag.views.plots import (
    ALARM,
    FAINT,
    HEALTHY,
    INK,
    Plot,
    Series,
    UndefinedError,
    by_chain,
    chain_colours,
    check_size,
    correlogram,
    count_axis,
    diagnosable,
    divergence_count,
    label,
    log_ticks,
    note,
    plot,
    trace,
)
from streamdiag.views.shown import Shown

with needing("plot"):
    from matplotlib.axes import Axes
    from matplotlib.colors import to_rgba_array

_MOST_POINTS = 4000
_MOST_DIVERGENT = 250  # more would hide the other points, and each other
_LINE_POINTS = 500
_TUNING_RATIO = 3  # a slow chain's tuning is plotted if it differs from another's by this factor


@np.errstate(over="ignore", invalid="ignore")
def evidence(finding: Finding, shown: Shown) -> list[Plot]:
    """A kind from a later version gets its worst parameter's trace."""
    if not (shown.end or finding.kind == "slow_chain"):
        return []
    _, plots = KINDS.get(finding.kind, _UNKNOWN)
    names = [name for name in finding.parameters if name in shown] or shown.candidates
    return plots(_Subject(shown, names, finding.chains, bool(finding.parameters)))


def heading(finding: Finding) -> str:
    return KINDS.get(finding.kind, _UNKNOWN)[0]


def mixing_plots(shown: Shown, name: str, *, is_imprecise: bool = False) -> list[Plot]:
    """For a parameter that no finding names."""
    series = shown.series(name)
    second = _running_mean_plot(series) if is_imprecise else _titled("rank", series)
    return [_trace_plot(series, "Chains should overlap in one level band."), second]


def overview_plot(ess: Array, least_ess: Array, rhat: Array, most_rhat: float) -> Plot:
    """Every judged parameter against the thresholds."""

    def draw(axes: Axes) -> None:
        if not (is_known := np.isfinite(ess) & np.isfinite(rhat)).any():
            raise UndefinedError("No parameter has these figures.")
        is_shared = np.ptp(least_ess) == 0
        across, least = (ess, least_ess[0]) if is_shared else (ess / least_ess, 1)
        axes.plot(across[is_known], rhat[is_known], ".", color=HEALTHY, ms=6, alpha=0.7)
        axes.axvline(least, color=ALARM, lw=0.9, ls="--")
        axes.axhline(most_rhat, color=ALARM, lw=0.9, ls="--")
        top = max(most_rhat, rhat[is_known].max())
        count_axis(axes, "lesser of bulk and tail ESS" + ("" if is_shared else " / target"))
        axes.set(xlim=(0, None), ylim=(None, top + 0.15 * (top - 1)), ylabel="R-hat")
        axes.yaxis.set_major_formatter("{x:.3f}")

    reading = "A dot a parameter. All should lie below and to the right of the dashed thresholds."
    return Plot("R-hat and ESS", draw, reading)


class _Subject(NamedTuple):
    """A finding's parameters and chains, and the draws to plot them from."""

    shown: Shown
    names: list[str]  # those at fault, or else the worst
    chains: list[int]
    is_located: bool  # the finding itself gives the names

    @property
    def first(self) -> Series:
        """The parameter that the finding names first."""
        return self.shown.series(self.names[0])

    @property
    def worst(self) -> Series:
        """The one that is furthest from the rule's thresholds."""
        return self.shown.series(self.shown.in_order(self.names)[0])

    def trace(self, series: Series, reading: str) -> Plot:
        return _trace_plot(series, reading, self.chains)

    def log_density(self, series: Series, reading: str) -> Plot | None:
        """Its trace, if it is known and is another column."""
        density = None if self.shown.density_column == series.name else self.shown.density_series()
        return self.trace(density, reading) if density else None

    def ridge(self) -> list[Plot]:
        """The scatter of two parameters that move together, if any do."""
        if not (pair := self.shown.most_correlated(self.names)):
            return []
        reading = "The draws lie along a narrow ridge: only a combination is pinned down."
        return [_scatter_plot(self.shown, pair, reading)]


def _titled(kind: str, series: Series) -> Plot:
    found = plot(kind, series)
    return found._replace(title=f"{found.title} of {series.name}")


def _trace_plot(series: Series, reading: str, named: Sequence[int] = (), log: bool = False) -> Plot:
    draw = partial(trace, series=series, named=named, log=log)
    return Plot(f"Trace of {series.name}", draw, reading)


def _refuted(subject: _Subject) -> list[Plot]:
    shown = subject.shown
    whole = replace(shown, end=shown.draws.values.shape[1] * shown.step).series(subject.names[0])

    def draw(axes: Axes) -> None:
        trace(axes, whole, named=subject.chains)
        axes.axvline(shown.end, color=ALARM, lw=1.2, zorder=3)

    reading = "The draws after the red line disagree with those that passed."
    return [Plot(f"Trace of {whole.name}", draw, reading)]


def _non_finite(subject: _Subject) -> list[Plot]:
    return [subject.trace(subject.first, "Red crosses mark the draws that are NaN or infinite.")]


def _stuck(subject: _Subject) -> list[Plot]:
    return [subject.trace(subject.worst, "A flat line is a chain that has stopped moving.")]


def _duplicate(subject: _Subject) -> list[Plot]:
    series = subject.worst
    if not subject.chains:
        return [subject.trace(series, "One chain hides another.")]
    copy, late = subject.chains[0], series.chains[:, 3 * series.chains.shape[1] // 4 :]
    shared = (late == late[copy]).sum(axis=1)
    shared[copy] = -1
    original = int(shared.argmax())

    def draw(axes: Axes) -> None:
        check_size(series.chains)
        places = _evenly(np.arange(series.chains.shape[1]), _MOST_POINTS)
        axes.plot(*series.chains[[original, copy]][:, places], ".", color=INK, ms=2)
        axes.set(xlabel=f"chain {original}", ylabel=f"chain {copy}")

    reading = "Independent chains would give a cloud. Equal draws lie on the diagonal."
    return [Plot(f"{series.name} in {chain_list([original, copy])}", draw, reading)]


def _label_switching(subject: _Subject) -> list[Plot]:
    found = [subject.trace(subject.worst, "One label stands for different components.")]
    if len(subject.names) > 1:
        pair = subject.shown.most_correlated(subject.names) or subject.names[:2]
        reading = "The clusters are one solution, with its labels exchanged."
        found.insert(0, _scatter_plot(subject.shown, pair, reading))
    return found


def _separate_modes(subject: _Subject) -> list[Plot]:
    series = subject.worst
    return [
        subject.trace(series, "Each chain is level, but they do not meet."),
        subject.log_density(series, "A chain that lies far lower is trapped.")
        or _titled("density", series),
    ]


def _lost_mode(subject: _Subject) -> list[Plot]:
    series = subject.first
    return [
        subject.trace(series, "A chain stays at a level that the later draws never reach."),
        subject.log_density(series, "If it is no lower during the stay, that region matters.")
        or _titled("density", replace(series, burn_in=0)),
    ]


def _unidentified(subject: _Subject) -> list[Plot]:
    return [
        *subject.ridge(),
        subject.trace(subject.worst, "The chains wander, and settle in no band."),
    ]


def _drift(subject: _Subject) -> list[Plot]:
    series = subject.first
    return [
        subject.trace(series, "The chains have not levelled off."),
        subject.log_density(series, "While it rises, the chains are on their way in.")
        or _running_mean_plot(series),
    ]


def _divergences(subject: _Subject) -> list[Plot]:
    shown, series = subject.shown, subject.first
    log = subject.is_located and _is_scale(series)
    reading = "Red bars count the divergences in each stretch."
    along = _trace_plot(series, reading, subject.chains, log)
    if not (partner := shown.partner(series.name, by_spread=True)):
        return [along, sampler_plots.divergence_plot(shown)]
    draw = partial(_pairs, across=shown.series(partner), up=series, log=log)
    reading = "Divergences are red. If they gather in a neck, the sampler cannot enter it."
    pairs = Plot(f"{series.name} against {partner}", draw, reading)
    return [pairs, along if subject.is_located else sampler_plots.divergence_plot(shown)]


def _low_energy(subject: _Subject) -> list[Plot]:
    shown = subject.shown
    found = sampler_plots.energy_plots(shown)
    if found and (partner := shown.partner("energy__")):
        reading = "The parameter that follows the energy most closely is the one to reparameterise."
        log = _is_scale(shown.series(partner))
        found.append(_scatter_plot(shown, ("energy__", partner), reading, log))
    return found


def _slow_mixing(subject: _Subject) -> list[Plot]:
    series = subject.worst
    slowly = subject.trace(series, "The chains take long to cross their range.")
    if ridge := subject.ridge():
        return [*ridge, slowly]
    draw = partial(correlogram, series=series, lags=min(series.kept.shape[1] // 4, 5000))
    reading = "Draws this far apart are still alike, until it falls into the grey band."
    return [slowly, Plot(f"Autocorrelation of {series.name}", draw, reading)]


def _tree_depth(subject: _Subject) -> list[Plot]:
    return sampler_plots.depth_plots(subject.shown)


def _heavy_tails(subject: _Subject) -> list[Plot]:
    series = subject.first
    reading = "A tail that falls no faster than the dashed line has no mean."
    tail = Plot(f"Tails of {series.name}", partial(_tail, series=series), reading)
    return [tail, _running_mean_plot(series)]


def _slow_chain(subject: _Subject) -> list[Plot]:
    """The tuning in which the chain stands out; failing that, how far it has come."""
    shown, reading = subject.shown, f"{chain_list(subject.chains).capitalize()} against the others."
    for name, title in sampler_plots.TUNING.items():
        if name not in shown or not subject.chains:
            continue
        series = shown.series(name, with_warmup=True)
        if _stands_out(series.kept, subject.chains):
            return [
                Plot(title, partial(trace, series=series, named=subject.chains, log=True), reading)
            ]
        if series.warmup and _stands_out(series.warmup.chains, subject.chains):
            draw = partial(
                sampler_plots.warmup_trace,
                warmup=series.warmup,
                chains=len(series.chains),
                log=True,
            )
            return [Plot(title, draw, reading)]
    if not shown.lengths:
        return []
    return [Plot("Draws stored", partial(_lengths, lengths=shown.lengths), reading)]


def _stands_out(chains: Array, named: list[int]) -> bool:
    """Whether the first named chain's later values differ severalfold from another's."""
    typical = [chain[np.isfinite(chain) & (chain > 0)] for chain in chains]
    if named[0] >= len(typical) or not all(map(len, typical)):
        return False
    logs = np.log([chain[len(chain) // 2 :].mean() for chain in typical])
    return bool(np.abs(logs - logs[named[0]]).max() > np.log(_TUNING_RATIO))


def _lengths(axes: Axes, lengths: Sequence[int]) -> None:
    axes.barh(range(len(lengths)), lengths, color=chain_colours(len(lengths)))
    count_axis(axes, "draws, with warm-up")
    axes.set(ylabel="chain", yticks=range(0, len(lengths), -(-len(lengths) // 8)))


def _is_scale(series: Series) -> bool:
    """Whether it is positive, and spans enough for a log scale to help."""
    values = series.chains[np.isfinite(series.chains)]
    return bool(values.size and values.min() > 0 and values.max() / 5 > values.min())


def _evenly(places: Indices, most: int) -> Indices:
    return places[np.linspace(0, len(places) - 1, min(len(places), most)).astype(np.intp)]


def _points(axes: Axes, across: Series, up: Series, log: bool) -> tuple[Array, Indices]:
    """Label the axes. Return the kept draws as rows of x and y, and where both are finite."""
    points = np.array([across.kept.T.ravel(), up.kept.T.ravel()])
    if not len(places := np.flatnonzero(np.isfinite(points).all(axis=0))):
        raise UndefinedError("No kept draw is finite.")
    check_size(points)
    axes.set(xlabel=label(across.name), ylabel=label(up.name) + (" (log scale)" if log else ""))
    if log:
        axes.set_yscale("log")
    return points, places


def _scatter_plot(shown: Shown, pair: Sequence[str], reading: str, log: bool = False) -> Plot:
    across, up = map(shown.series, pair)

    def draw(axes: Axes) -> None:
        points, places = _points(axes, across, up, log)
        # At random, since an even step could take all its points from one chain.
        places = np.random.default_rng(0).permutation(places)[:_MOST_POINTS]
        chains = len(up.chains)
        colours = to_rgba_array(chain_colours(chains), 0.6)[places % chains]
        axes.scatter(points[0, places], points[1, places], s=5, c=colours, lw=0)
        if log:
            log_ticks(axes.yaxis)

    return Plot(f"{up.name} against {across.name}", draw, reading)


def _pairs(axes: Axes, across: Series, up: Series, log: bool) -> None:
    # The finding may count divergences in the burn-in. If no others exist, those are shown.
    if not up.divergent[:, up.first_kept :].any():
        across, up = replace(across, burn_in=0), replace(up, burn_in=0)
    points, places = _points(axes, across, up, log)
    is_divergent = up.divergent[:, up.first_kept :].T.ravel()[places]
    usual, divergent = _evenly(places[~is_divergent], _MOST_POINTS), places[is_divergent]
    marked = _evenly(divergent, _MOST_DIVERGENT)
    axes.scatter(points[0, usual], points[1, usual], s=5, color="#5b7794", alpha=0.35, lw=0)
    axes.scatter(points[0, marked], points[1, marked], s=11, color=ALARM, ec="white", lw=0.3)
    low, high = central_range(points[0, places])
    low, high = points[0, marked].min(initial=low), points[0, marked].max(initial=high)
    if low < high:
        axes.set_xlim(low - 0.04 * (high - low), high + 0.04 * (high - low))
    some = f"{len(marked):,} of " if len(marked) < len(divergent) else ""
    note(axes, some + divergence_count(len(divergent), up.step), 1, ha="right", color=ALARM)
    if log:
        log_ticks(axes.yaxis)


def _tail(axes: Axes, series: Series) -> None:
    """The share of draws beyond each distance, on which a power law is a straight line."""
    kept = diagnosable(series)
    check_size(kept)
    distances = np.sort(np.abs(kept - np.median(kept)), axis=None)[::-1]
    if (count := min(int(np.count_nonzero(distances)), len(distances) // 2)) < 2:
        raise UndefinedError("Too few draws differ from the median.")
    ranks = np.unique(np.geomspace(1, count, _LINE_POINTS).astype(np.intp))
    far, shares = distances[ranks - 1], ranks / len(distances)
    axes.set(xscale="log", yscale="log", xlabel="distance from the median", ylabel="share beyond")
    axes.plot(far, shares, ".", color=INK, ms=3)
    axes.plot(far[-1] * shares[-1] / shares, shares, color=ALARM, lw=0.9, ls="--")
    log_ticks(axes.xaxis)
    log_ticks(axes.yaxis)


def _running_mean_plot(series: Series) -> Plot:
    def draw(axes: Axes) -> None:
        kept = diagnosable(series)
        check_size(kept)
        ends = _evenly(np.arange(kept.shape[1] // 20, kept.shape[1]), _LINE_POINTS)
        means = kept.cumsum(axis=1)[:, ends] / (ends + 1)
        by_chain(axes, (series.first_kept + ends) * series.step, means)
        axes.axhline(kept.mean(), color=FAINT, lw=0.8, ls="--")
        count_axis(axes, "draw")

    reading = "Each chain's mean so far. They should close in on one value, without jumps."
    return Plot(f"Running mean of {series.name}", draw, reading)


_Kind = tuple[str, Callable[[_Subject], list[Plot]]]
KINDS: dict[str, _Kind] = {
    "refuted": ("Refuted by later draws", _refuted),
    "non_finite": ("Non-finite draws", _non_finite),
    "stuck": ("A stuck chain", _stuck),
    "duplicate": ("Duplicate chains", _duplicate),
    "label_switching": ("Label switching", _label_switching),
    "separate_modes": ("Separate modes", _separate_modes),
    "lost_mode": ("A lost mode", _lost_mode),
    "unidentified": ("Unidentified parameters", _unidentified),
    "drift": ("Drift", _drift),
    "divergences": ("Divergences", _divergences),
    "low_energy": ("Low E-BFMI", _low_energy),
    "slow_mixing": ("Slow mixing", _slow_mixing),
    "tree_depth": ("Tree depth", _tree_depth),
    "heavy_tails": ("Heavy tails", _heavy_tails),
    "slow_chain": ("A slow chain", _slow_chain),
}
_UNKNOWN: _Kind = ("Finding", lambda subject: [subject.trace(subject.worst, "")])
