"""Plots as images for a page, made quickly by reusing what one plot has in common with another."""

import warnings
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from streamdiag.model.errors import needing
from streamdiag.views.pages import DPI, canvas_address
from streamdiag.views.plots import Plot, clear, new_axes

with needing("plot"):
    from matplotlib.axis import Axis
    from matplotlib.backends.backend_agg import FigureCanvasAgg

_MOST_BACKGROUNDS = 32  # of about 0.5 MB each


class PlotImages:
    """Draws every plot on the same axes, which are slow to make.

    Ticks and labels take half of the time to render, and most are the same for every parameter. So
    their pixels are kept as backgrounds, and the data are drawn on top.
    """

    def __init__(self) -> None:
        self._figure, (self._axes,) = new_axes()
        self._figure.set_dpi(DPI)
        self._canvas: Any = FigureCanvasAgg(self._figure)  # its methods have no annotations
        self._background = lru_cache(_MOST_BACKGROUNDS)(self._new_background)
        for part in (self._axes.patch, self._axes.xaxis, self._axes.yaxis):
            part.set_visible(False)  # they are in the background

    def address(self, plot: Plot) -> str:
        """A `data:` address. Raises `UndefinedError` if the plot does."""
        axes = self._axes
        clear(axes)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            # The font may lack a name's letters, but the caption has the name too.
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")
            plot.draw(axes)
            background = self._background(_appearance(axes.xaxis), _appearance(axes.yaxis))
            self._canvas.restore_region(background)
            axes.draw(self._canvas.get_renderer())
        return canvas_address(self._canvas)

    def _new_background(self, x_appearance: Hashable, y_appearance: Hashable = None) -> Any:
        """The pixels of the x axis as it is now; with `y_appearance`, of the y axis too."""
        renderer = self._canvas.get_renderer()
        if y_appearance:
            self._canvas.restore_region(self._background(x_appearance))
        else:
            self._figure.patch.draw(renderer)
        axis = self._axes.yaxis if y_appearance else self._axes.xaxis
        axis.set_visible(True)
        axis.draw(renderer)
        axis.set_visible(False)
        return self._canvas.copy_from_bbox(self._figure.bbox)


def _appearance(axis: Axis) -> Hashable:
    """Everything in which two plots' axes can differ."""
    places, formatter = axis.get_majorticklocs(), axis.get_major_formatter()
    labels = *formatter.format_ticks(list(places)), formatter.get_offset(), axis.get_label_text()
    return axis.get_scale(), *axis.get_view_interval(), *places, *labels
