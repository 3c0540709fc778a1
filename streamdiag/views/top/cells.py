"""Text that fits its place: styles, short numbers and aligned columns."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from streamdiag.model.text import number, printable

# The terminal's own colours, so that light and dark backgrounds both work.
GOOD, WARN, BAD, ACCENT, QUIET = "green", "yellow", "red", "cyan", "dim"

Lines = list[Text]
Cell = str | tuple[str, str]  # text, or text and style

_CONSOLE = Console()


class Column(NamedTuple):
    heading: str
    width: int
    align: Literal["<", ">"] = ">"


def line(*cells: Cell) -> Text:
    """All text reaches the screen through here, never as markup or control characters."""
    text = Text(end="")
    for cell in cells:
        words, style = (cell, "") if isinstance(cell, str) else cell
        text.append(printable(words), style)
    return text


def wrapped(text: Text, width: int, most: int | None = None) -> Lines:
    lines = list(text.wrap(_CONSOLE, max(width, 1)))
    if most and len(lines) > most:
        lines[most - 1].truncate(width - 1)
        lines[most - 1].append("…")
    return lines[:most]


def fit(text: str, width: int) -> str:
    """Shorten in the middle: long names tend to differ in their last index."""
    text = printable(text)
    if cell_len(text) <= width:
        return text
    tail = (width - 1) // 2
    return set_cell_size(text, width - 1 - tail) + "…" + set_cell_size(text[::-1], tail)[::-1]


def row(columns: Sequence[Column], cells: Sequence[Cell]) -> Text:
    """Columns of no width are left out."""
    parts: list[Cell] = []
    for column, cell in zip(columns, cells, strict=True):
        if column.width > 0:
            words, style = (cell, "") if isinstance(cell, str) else cell
            words = fit(words, column.width)
            gap = " " * (column.width - cell_len(words))
            parts += [(words + gap if column.align == "<" else gap + words, style), " "]
    return line(*parts[:-1])


def headings(columns: Sequence[Column]) -> Text:
    return row(columns, [(column.heading, "bold") for column in columns])


def count(value: float | None) -> str:
    """A count or rate in at most five characters."""
    if value is None:
        return "-"
    for unit, length, least in (("G", 1e9, 1e9), ("M", 1e6, 1e6), ("k", 1e3, 1e4)):
        if value >= 0.9995 * least:
            return f"{value / length:.3g}{unit}"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def figure(value: float | None, width: int = 9, spread: float | None = None) -> str:
    """Four digits, or as many more as show a tenth of `spread`; fewer if those do not fit."""
    ratio = abs(value / spread) if value and spread else 1
    wanted = max(4, 2 + math.ceil(math.log10(min(max(ratio, 1), 1e15))))
    forms = (number(value, f".{digits}g") for digits in range(wanted, 1, -1))
    return next((form for form in forms if len(form) <= width), number(value, ".1g"))


def rhat(value: float | None) -> str:
    return number(value, ".3f") if (value or 0) < 10 else figure(value, 5)


def meter(share: float, width: int, style: str) -> tuple[Cell, Cell]:
    full = int(min(max(share, 0), 1) * width)
    return ("━" * full, style), ("┄" * (width - full), QUIET)
