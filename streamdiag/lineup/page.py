"""The page that judges see."""

from pathlib import Path

from matplotlib.figure import Figure

from streamdiag.lineup import answers
from streamdiag.lineup.nulls import Lineup
from streamdiag.model.draws import Array
from streamdiag.views.canvas import draw_trace
from streamdiag.views.pages import image_address, page_path, render


def write_page(lineup: Lineup, name: str, out: str | Path) -> Path:
    """Write the page, and return the file beside it that holds the answer."""
    path = page_path(out)
    count, chains, draws = lineup.panels.shape
    images = [image_address(_panel(panel)) for panel in lineup.panels]
    page = render("lineup.html", name=name, chains=chains, draws=draws, images=images)
    kept_in = answers.record(path, page, lineup.answer, count)
    path.write_bytes(page)
    return kept_in


def _panel(chains: Array) -> Figure:
    """No axes: every panel holds the same values, so all have the same scale."""
    figure = Figure(figsize=(3.6, 1.7), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    draw_trace(axes, chains)
    return figure
