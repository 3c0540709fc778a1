"""Charts in character cells. A braille character holds two columns of four dots."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from streamdiag.model.draws import Array
from streamdiag.views.top.cells import QUIET, Cell, Lines, line

EIGHTHS = " ▁▂▃▄▅▆▇█"
_DOT_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_BRAILLE = np.array([" ", *map(chr, range(0x2801, 0x2900))])


def as_array(figures: Sequence[float | None] | Sequence[Sequence[float | None]]) -> Array:
    return np.array(figures, np.float64)


def sparkline(figures: Sequence[float | None], width: int) -> str:
    values = as_array(figures)
    if len(values) > width > 0:
        starts = np.arange(width) * len(values) // width
        values = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    if np.isnan(values).all():
        return ""
    span = np.nanmax(values) - np.nanmin(values)
    # Never a full block, which would run into the row above.
    levels = 1 + 6 * (values - np.nanmin(values)) / span if span else values * 0 + 4
    return "".join(EIGHTHS[level] for level in np.nan_to_num(levels).round().astype(int))


class Plot:
    """A chart with `labels` (value: text) up its left side and a row for x labels beneath.

    The y axis spans the labelled values. Where two labels fall in one row, the later one wins.
    """

    def __init__(self, width: int, height: int, labels: Mapping[float, str]) -> None:
        self._labels = labels
        self._low, self._high = min(labels), max(labels)
        self._gutter = max(map(len, labels.values()))
        self.columns, self.rows = max(width - self._gutter - 1, 1), max(height - 1, 1)
        self._characters = np.full((self.rows, self.columns), " ")
        self._styles = np.full((self.rows, self.columns), "", object)
        self._beneath = [" "] * self.columns

    def _dot_row(self, values: ArrayLike) -> Array:
        span = self._high - self._low
        below_top = self._high - np.asarray(values)
        share = below_top / span if span else below_top * 0 + 0.5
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
        self._characters[:, : len(heights)] = np.array(list(EIGHTHS))[filled]
        self._styles[:] = style

    def level(self, value: float, style: str) -> None:
        """A dotted horizontal line. What is drawn later adds its dots, and takes the colour."""
        dots = np.tile([value, np.nan], self.columns)
        self.band(dots, dots, style)

    def upright(self, column: int, character: str, style: str) -> None:
        """A vertical line, behind what is already drawn."""
        free = self._characters[:, column] == " "
        self._characters[free, column], self._styles[free, column] = character, style

    def beneath(self, text: str, column: float, anchor: float = 0.5) -> None:
        """Label the x axis, unless that would touch another label."""
        start = max(0, min(round(column - anchor * (len(text) - 1)), self.columns - len(text)))
        around = self._beneath[max(start - 1, 0) : start + len(text) + 1]
        if len(text) <= self.columns and set(around) == {" "}:
            self._beneath[start : start + len(text)] = text.replace(" ", "\0")

    def lines(self) -> Lines:
        labels = {int(self._dot_row(y)) // 4: text for y, text in self._labels.items()}
        lines = []
        for row, cells in enumerate(zip(self._characters, self._styles, strict=True)):
            axis = labels.get(row, "").rjust(self._gutter) + ("┤" if row in labels else "│")
            runs = groupby(zip(*cells, strict=True), key=lambda cell: cell[1])
            parts: list[Cell] = [("".join(c for c, _ in run), style) for style, run in runs]
            lines.append(line((axis, QUIET), *parts))
        beneath = "".join(self._beneath).replace("\0", " ")
        return [*lines, line((" " * (self._gutter + 1) + beneath, QUIET))]
