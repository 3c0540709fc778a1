"""Sentences and tables, laid out for a terminal or a notebook."""

import html
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.text import Text

from streamdiag.model.text import printable

FLAG = "*"
_LONGEST_NAME = 40


class Sentence(NamedTuple):
    text: str
    style: str = ""


class Line(NamedTuple):
    text: str = ""
    style: str = ""
    figures: str = ""  # the rest of a table's row, after its name

    @property
    def plain(self) -> str:
        return (self.text + self.figures).rstrip()

    def __rich__(self) -> Text:
        figures = Text(self.figures.rstrip())
        figures.highlight_regex(rf"\S+{re.escape(FLAG)}", "red")
        return Text.assemble(self.text, figures, style=self.style)


class Column(NamedTuple):
    heading: str
    cells: list[str]  # a cell that ends in `FLAG` misses its target


class Grid(NamedTuple):
    title: str
    names: Column
    groups: Sequence[Sequence[Column]]  # a table that is too wide breaks between groups first


def as_lines(parts: Sequence[Sentence | Grid], width: int) -> Iterator[Line]:
    """No figure is ever cut: a wide table continues underneath."""
    for part in parts:
        if isinstance(part, Grid):
            yield from _grid_lines(part, width)
        else:
            yield from _wrapped(part, width)


def _wrapped(sentence: Sentence, width: int) -> Iterator[Line]:
    text = printable(sentence.text)
    if text.isascii() and len(text) <= width:
        yield Line(text, sentence.style)
        return
    for line in textwrap.wrap(text, width, subsequent_indent="  ", break_on_hyphens=False) or [""]:
        yield from (Line(piece, sentence.style) for piece in _chopped(line, width))


def _chopped(text: str, width: int) -> list[str]:
    return chop_cells(text, width) if cell_len(text) > width else [text]


def _grid_lines(grid: Grid, width: int) -> Iterator[Line]:
    names = [printable(name) for name in (grid.names.heading, *grid.names.cells)]
    name_width = max(2, min(max(map(cell_len, names)), _LONGEST_NAME, width // 2))
    groups = [[_aligned(column) for column in group] for group in grid.groups]
    whole = [column for group in groups for column in group]
    gap = 2 if name_width + _span(whole, 2) <= width else 1
    if name_width + _span(whole, 1) > width:
        gap = 2
    if grid.title:
        yield from _wrapped(Sentence(grid.title, "bold"), width)
    for page in _pages(groups, width - name_width, gap):
        for row, (name, *cells) in enumerate(zip(names, *page, strict=True)):
            *above, last = _chopped(name, name_width)
            yield from map(Line, above)
            padded = last + " " * (name_width - cell_len(last) + gap)
            yield Line(padded, "" if row else "bold", (" " * gap).join(cells))
        yield Line()


def _aligned(column: Column) -> list[str]:
    cells = [column.heading, *column.cells]
    if FLAG in "".join(cells):
        cells = [cell if cell.endswith(FLAG) else f"{cell} " for cell in cells]
    width = max(map(len, cells))
    return [cell.rjust(width) for cell in cells]


def _span(columns: list[list[str]], gap: int) -> int:
    return sum(gap + len(column[0]) for column in columns)


def _pages(groups: list[list[list[str]]], room: int, gap: int) -> list[list[list[str]]]:
    pages: list[list[list[str]]] = [[]]
    for group in groups:
        for piece in [group] if _span(group, gap) <= room else [[column] for column in group]:
            if pages[-1] and _span(pages[-1] + piece, gap) > room:
                pages.append([])
            pages[-1] += piece
    return pages


def as_html(parts: Sequence[Sentence | Grid]) -> str:
    pieces = []
    for part in parts:
        if isinstance(part, Grid):
            pieces.append(_grid_html(part))
        elif part.text.startswith("  "):
            pieces.append(f'<div style="margin-left:2em">{_escaped(part.text.strip())}</div>')
        elif part.text:
            text = _escaped(part.text)
            pieces.append(f"<p><b>{text}</b></p>" if "bold" in part.style else f"<p>{text}</p>")
    # The classes keep a notebook from reading dollar signs in a name as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(pieces)}</div>'


def _grid_html(grid: Grid) -> str:
    columns = [grid.names, *(column for group in grid.groups for column in group)]
    head = "".join(f"<th>{_escaped(column.heading)}</th>" for column in columns)
    rows = []
    for name, *cells in zip(*(column.cells for column in columns), strict=True):
        styles = [' style="color:#d33"' if cell.endswith(FLAG) else "" for cell in cells]
        data = "".join(f"<td{s}>{_escaped(c)}</td>" for s, c in zip(styles, cells, strict=True))
        rows.append(f'<tr><th style="text-align:left">{_escaped(name)}</th>{data}</tr>')
    title = f"<p><b>{_escaped(grid.title)}</b></p>" if grid.title else ""
    return f"{title}<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _escaped(text: str) -> str:
    return html.escape(printable(text))
