"""Plots of the sampler's own statistics, and of its warm-up."""

from functools import partial

import numpy as np

from streamdiag.model.errors import needing
from streamdiag.model.text import percent
from streamdiag.model.warmup import WarmupTrace
from streamdiag.stats.distribution import central_range
from streamdiag.stats.energy import LOWEST_EBFMI, ebfmi
from streamdiag.tracking.sampler_findings import USUAL_DEPTH_LIMIT
from streamdiag.views.plots import (
    ALARM,
    FAINT,
    INK,
    Plot,
    Series,
    UndefinedError,
    bars,
    by_chain,
    chain_colours,
    check_size,
    count_axis,
    diagnosable,
    draw_trace,
    log_ticks,
    note,
    trace,
)
from streamdiag.views.shown import Shown

with needing("plot"):
    from matplotlib.axes import Axes

TUNING = {"stepsize__": "Step size", "n_leapfrog__": "Steps a draw"}
_TRACED = {"lp__": "Log-target", "loglik__": "Log-likelihood"}
_ENERGY_BINS = 40
_COUNTED_POINTS = 1000
_MOST_DEPTH = 64  # 2**64 steps: a greater value cannot be a tree depth
_WARMUP_PARAMETERS = 3


def sampler_plots(shown: Shown) -> list[Plot]:
    """Those that the source has the columns for."""
    reading = "It should climb to a plateau early, and to the same one in every chain."
    found = [
        Plot(title, partial(trace, series=shown.series(name)), reading)
        for name, title in _TRACED.items()
        if name in shown
    ]
    counted = [divergence_plot(shown)] if shown.divergent.any() else []
    return [*found, *energy_plots(shown), *depth_plots(shown), *counted]


def energy_plots(shown: Shown) -> list[Plot]:
    if "energy__" not in shown:
        return []
    series = shown.series("energy__")
    if shown.step > 1:  # the changes from one draw to the next are not known
        return [Plot("Energy", partial(trace, series=series), "It should not wander slowly.")]
    reading = (
        "Its changes between draws (line) should be about as wide as the energy itself (grey). "
        "If they are much narrower, the tails are hard to reach."
    )
    return [Plot("Energy", partial(_energy, series=series), reading)]


def _energy(axes: Axes, series: Series) -> None:
    kept = diagnosable(series)
    check_size(kept)
    centred, changes = kept - kept.mean(axis=1, keepdims=True), np.diff(kept, axis=1)
    limits = central_range(np.concatenate([centred, changes], axis=None))
    for values, style in ((centred, {"fill": True, "color": FAINT}), (changes, {"color": INK})):
        counts, edges = np.histogram(values, _ENERGY_BINS, limits)
        axes.stairs(counts / values.size, edges, **style)
    lowest = np.fmin.reduce(ebfmi([kept]))
    colour = ALARM if lowest < LOWEST_EBFMI else INK
    note(axes, f"lowest E-BFMI {lowest:.2f}", 1, ha="right", color=colour)
    axes.set(xlabel="energy, about each chain's mean", yticks=[])


def depth_plots(shown: Shown) -> list[Plot]:
    if "treedepth__" not in shown:
        return []
    limit = shown.draws.max_treedepth or USUAL_DEPTH_LIMIT
    draw = partial(_depth, series=shown.series("treedepth__"), limit=limit)
    reading = "Each level doubles a draw's cost. Few draws should reach the limit; a dot a chain."
    return [Plot("Tree depth", draw, reading)]


def _depth(axes: Axes, series: Series, limit: int) -> None:
    depths = series.finite
    if not depths.size or depths.min() < 0 or depths.max() > _MOST_DEPTH:
        raise UndefinedError("No tree depths are known.")
    top = int(np.ceil(depths.max()))
    bars(axes, np.ceil(series.kept), np.arange(max(top, min(limit, _MOST_DEPTH)) + 1.0))
    axes.set_xlabel("tree depth")
    if top <= limit <= _MOST_DEPTH:  # depths past it show that it is not the limit
        share = float(np.mean(depths >= limit))
        axes.axvline(limit + 0.5, color=ALARM, lw=0.9, ls="--")
        words = f"{percent(share)} at the limit of {limit}"
        note(axes, words, 1, ha="right", color=ALARM if share else INK)


def divergence_plot(shown: Shown) -> Plot:
    def draw(axes: Axes) -> None:
        totals = shown.divergent.cumsum(axis=1)
        ends = np.unique(np.linspace(0, totals.shape[1] - 1, _COUNTED_POINTS).astype(np.intp))
        by_chain(axes, ends * shown.step, totals[:, ends], drawstyle="steps-post")
        count_axis(axes, "draw")
        axes.set(
            ylim=(0, None),
            ylabel="divergences so far" if shown.step == 1 else "those in the sample",
        )

    reading = "A steep rise is one visit to a hard region; a steady one, trouble all over."
    return Plot("Divergences by chain", draw, reading)


def warmup_plots(shown: Shown) -> list[Plot]:
    """The log density, the tuning and the worst parameters, if the warm-up was saved."""
    found, chains = [], len(shown.draws.values)

    def add(title: str, warmup: WarmupTrace | None, reading: str, log: bool = False) -> None:
        if warmup:
            draw = partial(warmup_trace, warmup=warmup, chains=chains, log=log)
            found.append(Plot(title, draw, reading))

    if density := shown.density_series(with_warmup=True):
        add("Log density", density.warmup, "Every chain should level off, at the same height.")
    for name, title in TUNING.items():
        if name in shown:
            add(title, shown.warmup(name), "It should settle, alike in all.", log=True)
    for name in shown.candidates[:_WARMUP_PARAMETERS]:
        add(f"Trace of {name}", shown.warmup(name), "")
    return found


def warmup_trace(axes: Axes, warmup: WarmupTrace, chains: int, *, log: bool) -> None:
    values = np.where(warmup.chains > 0, warmup.chains, np.nan) if log else warmup.chains
    if not (finite := values[np.isfinite(values)]).size:
        raise UndefinedError("No warm-up draw is finite.")
    check_size(finite)
    if log:
        axes.set_yscale("log")
    draw_trace(axes, values, (0, (values.shape[1] - 1) * warmup.step), chain_colours(chains))
    count_axis(axes, "warm-up draw")
    if log:
        log_ticks(axes.yaxis)
        return
    low, high = central_range(finite)
    if (low, high) != (finite.min(), finite.max()):  # a far start would flatten the rest
        axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
        note(axes, "the furthest draws are cut off", 1, ha="right")
