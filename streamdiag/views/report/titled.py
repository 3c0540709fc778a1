"""The report's plots as matplotlib figures."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from streamdiag.analysis.inputs import kept_range
from streamdiag.analysis.sources import as_draws
from streamdiag.model.draws import Draws
from streamdiag.model.names import column_named
from streamdiag.model.text import printable
from streamdiag.views.canvas import INK, new_axes
from streamdiag.views.report.plots import KINDS, Series, UndefinedError, plot


def figures(
    draws: Any,
    parameter: str,
    *,
    names: Iterable[str] | None = None,
    burn_in: int | str = "auto",
) -> dict[str, Figure]:
    """One column's trace, density, rank, autocorrelation, gelman and geweke plots.

    `draws` is anything that `summary` takes. A plot that is undefined says why.
    """
    named = as_draws(draws, names)
    column = column_named(named.names, parameter)
    start, stop, _ = kept_range(named, burn_in)
    series = series_of(replace(named, values=named.values[:, :stop]), column, start)
    found = {}
    for kind, (title, _, _) in KINDS.items():
        try:
            found[kind] = plot(kind, series)
        except UndefinedError as why:
            found[kind], axes = new_axes()
            axes.set_axis_off()
            axes.text(0.5, 0.5, str(why), ha="center", size=9, color=INK)
        heading = f"{title}: {printable(parameter)}"
        found[kind].axes[0].set_title(
            heading, loc="center", size=9, pad=3, parse_math=False, usetex=False
        )
    return found


def series_of(draws: Draws, column: int, burn_in: int) -> Series:
    divergent = np.zeros(draws.values.shape[1], np.bool_)
    if "divergent__" in draws.names:
        divergent = (draws.values[:, :, draws.names.index("divergent__")] > 0).any(axis=0)
    return Series(np.ascontiguousarray(draws.values[:, :, column]), burn_in, divergent)
