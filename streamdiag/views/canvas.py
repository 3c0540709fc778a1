"""The look that every matplotlib figure shares, and the trace that the report and lineup draw."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.typing import ColorType

from streamdiag.model.draws import Array
from streamdiag.stats.distribution import envelope
from streamdiag.views.palette import CHAIN_COLOURS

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
        for chain, colour in zip(shown, colours, strict=True):
            short = length < 50
            axes.plot(chain, color=colour, lw=0.9 if short else 0.5, alpha=0.7, marker="." * short)
        return
    starts, lows, highs = envelope(shown, TRACE_BINS)
    widths = np.diff(starts, append=length)
    means = np.add.reduceat(shown, starts, axis=1) / widths
    middles = starts + widths / 2
    for low, high, mean, colour in zip(lows, highs, means, colours, strict=True):
        axes.fill_between(middles, low, high, fc=(colour, 0.12), ec=(colour, 0.55), lw=0.5)
        axes.plot(middles, mean, color=colour, lw=0.6, alpha=0.85)
