"""Plain CSV and TSV, and the logs of BEAST, RevBayes and MrBayes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from streamdiag.formats.base import Block, TableReader
from streamdiag.formats.cells import is_blank, is_comment, is_missing
from streamdiag.formats.iterations import Iterations
from streamdiag.formats.layout import Layout, Line, content, damaged, find_layout
from streamdiag.formats.table import Table
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError
from streamdiag.model.text import listing

_CHAIN = re.compile(r"\.?chain(__|[ _]?id)?|replicate_id", re.IGNORECASE)
_COUNTER = re.compile(r"\.?(iteration|iter|draw)(__)?", re.IGNORECASE)
# These could name parameters, so they count rows only in first place and while they rise.
_LEADING_COUNTER = re.compile(r"state|gen|generation|sample|step", re.IGNORECASE)
_ROW_NAME = re.compile(r"|X|index|row|id|Unnamed: 0|\.\.\.1", re.IGNORECASE)


class CsvReader(TableReader):
    _is_log = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._columns: list[int] = []
        self._chain: int | None = None
        self._counter: int | None = None
        self._counter_label = ""
        self._iterations: dict[str, Iterations] = {}

    def finish(self, rest: str = "") -> list[Block]:
        if is_blank(rest) or is_comment(rest):
            return super().finish()
        if self._table:
            layout, earlier = self._table.layout, list(self._recent)
        elif found := find_layout(self.path, [*self._held, Line(self.lines_seen + 1, rest)]):
            layout, earlier = found, [line.text for line in content(self._held)[-1:]]
        else:
            return super().finish()
        if _looks_whole(rest, earlier, layout):
            return [*self.feed([rest]), *super().finish()]
        return super().finish(rest)

    def notes(self) -> list[str]:
        counted = (note for chain in self._iterations.values() for note in chain.notes())
        return [*super().notes(), *counted]

    def _open(self, layout: Layout) -> Table:
        if layout.labels is None:
            labels = [f"x[{column + 1}]" for column in range(layout.width)]
        else:
            labels = layout.labels
        cells = [[row[column] for row in layout.sample] for column in range(layout.width)]
        whole = [_whole_numbers(layout, column) for column in cells]
        chains = [
            column
            for column, label in enumerate(labels)
            if _CHAIN.fullmatch(label) and (whole[column] or column in layout.text_columns)
        ]
        counters = [c for c, label in enumerate(labels) if whole[c] and _COUNTER.fullmatch(label)]
        rising = len(set(whole[0])) > len(whole[0]) // 2
        if _LEADING_COUNTER.fullmatch(labels[0]) and whole[0] and (rising or self._is_log):
            counters.insert(0, 0)
        unused = {*chains, *counters}
        if _ROW_NAME.fullmatch(labels[0]) and (rising or 0 in layout.text_columns):
            unused.add(0)
        unused |= {
            column
            for column, label in enumerate(labels)
            if all(map(is_missing, cells[column])) and (not label or layout.labels is None)
        }
        if text := [labels[column] for column in sorted(layout.text_columns - unused)]:
            self._notes.append(f"Columns of text are left out: {listing(text)}.")
        self._columns = sorted(set(range(layout.width)) - unused - layout.text_columns)
        if not self._columns:
            raise InputError(f"{self.path} has no column of draws, only {listing(labels)}.")
        self._name([labels[column] or f"column {column + 1}" for column in self._columns])
        self._chain = chains[0] if chains else None
        if counters:
            self._counter, self._counter_label = counters[0], labels[counters[0]]
        return Table(self.path, layout, coded=self._chain)

    def _header_again(self, line: Line) -> None:
        if self._counter is None and self._chain is None:
            raise damaged(
                self.path,
                line.number,
                "the header comes again, so what follows could be more of this chain or another "
                "one. Delete the line, or give each chain its own file.",
            )

    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        for chain, rows, lines in self._by_chain(values, numbers):
            draws = rows[:, self._columns]
            if self._counter is not None:
                if chain not in self._iterations:
                    self._iterations[chain] = Iterations(self.path, self._counter_label)
                draws = draws[self._iterations[chain].fresh(rows[:, self._counter], draws, lines)]
            yield Block(draws, chain)

    def _by_chain(
        self, values: Array, numbers: Sequence[int]
    ) -> Iterator[tuple[str, Array, Sequence[int]]]:
        if self._chain is None or self._table is None:
            yield "", values, numbers
            return
        keys, labels = values[:, self._chain], list(self._table.codes)
        if np.isnan(keys).any():
            line = numbers[int(np.argmax(np.isnan(keys)))]
            raise damaged(self.path, line, "the chain is missing. Mend or delete the line.")
        for key in np.unique(keys):
            chosen = np.flatnonzero(keys == key)
            label = labels[int(key)] if labels else f"{key:.15g}"
            yield label, values[chosen], [numbers[row] for row in chosen.tolist()]


class LogReader(CsvReader):
    """A phylogenetic sampler's log. It ends every row, so a row with no end is cut."""

    rows_to_judge = 4
    _is_log = True

    def finish(self, rest: str = "") -> list[Block]:
        return TableReader.finish(self, rest)


def _whole_numbers(layout: Layout, cells: list[str]) -> list[float]:
    """The column's values if all that can be read are integers, else nothing."""
    values = [layout.dialect.number(cell) for cell in cells if not is_missing(cell)]
    numbers = [value for value in values if value is not None]
    return numbers if all(number.is_integer() for number in numbers) else []


def _looks_whole(rest: str, earlier: Sequence[str], layout: Layout) -> bool:
    """Editors drop a file's last line end, but so does a writer that stopped in mid-row."""
    cells = layout.dialect.split(rest)
    if len(cells) < layout.width - (layout.labels is not None and not layout.labels[-1]):
        return False
    if re.search(r"[\d.][eE][+-]?$|^[+-]$|\x00", cells[-1]):
        return False
    lengths = [len(layout.dialect.split(line)[-1]) for line in earlier]
    # A number shorter than all those above it has most likely lost digits.
    return len(cells[-1]) >= (min(lengths) if len(lengths) >= 20 else min([1, *lengths]))
