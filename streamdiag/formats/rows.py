"""The text that a sampler prints, as blocks of draws. It is read as a growing CSV file is."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from streamdiag.formats.base import Block
from streamdiag.formats.cells import Dialect, is_numeric
from streamdiag.formats.delimited import CsvReader
from streamdiag.formats.layout import Layout, Line, content, damaged
from streamdiag.formats.table import Table
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError
from streamdiag.model.names import checked_names
from streamdiag.model.record import LARGEST_FRAME
from streamdiag.model.text import plural

_DIALECTS = (*map(Dialect, (None, ",", "\t", ";", "|")), Dialect(";", ","), Dialect("\t", ","))
_NAME = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|[^,])+")  # the comma of beta[1,2] parts nothing


def split_names(text: str) -> tuple[str, ...]:
    names = _NAME.findall(text)
    return checked_names(map(str.strip, names) if len(names) > 1 else text.split() or [""])


class _PatientTable(Table):
    """Gives the rows above a bad one before it complains, so that they are not lost."""

    fault: InputError | None = None

    def parse(self, numbers: Sequence[int], lines: Sequence[str]) -> Array:
        try:
            return super().parse(numbers, lines)
        except InputError as error:
            self.fault = error
        good = 0
        try:
            for good in range(len(lines)):
                super().parse(numbers[good : good + 1], lines[good : good + 1])
        except InputError:
            pass
        return super().parse(numbers[:good], lines[:good])


class RowReader(CsvReader):
    def __init__(self, names: Sequence[str] | None) -> None:
        """`names` stand for the header, whether or not one comes."""
        super().__init__(Path("standard input"))
        self._given = names
        utf8 = codecs.getincrementaldecoder("utf-8-sig")("replace")
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        self._rest = ""

    @property
    def labels_chains(self) -> bool:
        """Whether a column says which chain each row belongs to."""
        return self._chain is not None

    def read(self, data: bytes) -> Iterator[Block]:
        """The draws that these bytes complete. No bytes mean the end."""
        *lines, self._rest = (self._rest + self._decoder.decode(data, not data)).split("\n")
        first, self.lines_seen = self.lines_seen + 1, self.lines_seen + len(lines)
        yield from self._take(first, lines)
        if len(self._rest) > LARGEST_FRAME:
            raise damaged(self.path, self.lines_seen + 1, "it never ends. Print one draw a line.")
        if not data:
            if self._given:
                yield from self._release()
                if not self._table:  # the only row has no line end
                    yield from self.feed([self._rest])
                    self._rest = ""
            yield from self.finish(self._rest)

    def _layout(self) -> Layout | None:
        return self._named_layout(list(self._given)) if self._given else super()._layout()

    def _named_layout(self, names: list[str]) -> Layout | None:
        """With the width known, the rows begin at the first line of that many numbers."""
        lines, header = content(self._held), Line(0, "")
        for place, line in enumerate(lines):
            splits = [(dialect, _cells(dialect, line.text)) for dialect in _DIALECTS]
            rows = [(d, cells) for d, cells in splits if _are_numbers(d, cells)]
            if fit := next((d for d, cells in rows if len(cells) == len(names)), None):
                sample = [fit.split(later.text)[: len(names)] for later in lines[place:]]
                whole = [cells for cells in sample if len(cells) == len(names)]
                return Layout(fit, len(names), names, header, sample=whole)
            if rows:
                found = plural(len(rows[0][1]), "number")
                cause = f"this row has {found}, but --names has {len(names):,}. Name each column."
                raise damaged(self.path, line.number, cause)
            if any(len(c) == len(names) and is_numeric(c[0]) for _, c in splits):
                cause = f"{line.text[:40]!r} is not all numbers. Print a number for each name."
                raise damaged(self.path, line.number, cause)
            if any(cells != names and sorted(cells) == sorted(names) for _, cells in splits):
                cause = "this header has the --names in another order. Leave --names out."
                raise damaged(self.path, line.number, cause)
            header = line
            if place >= self.rows_to_judge and self._is_ready():
                cause = f"no line so far is a row of {plural(len(names), 'number')}. Check --names."
                raise damaged(self.path, line.number, cause)
        return None

    def _open(self, layout: Layout) -> Table:
        super()._open(layout)
        return _PatientTable(self.path, layout, coded=self._chain)

    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        if len(values):
            yield from super()._blocks(values, numbers[: len(values)])
        if isinstance(self._table, _PatientTable) and self._table.fault:
            raise self._table.fault


def _cells(dialect: Dialect, text: str) -> list[str]:
    """Without the empty cell after a last delimiter."""
    cells = dialect.split(text)
    return cells if cells[-1] else cells[:-1]


def _are_numbers(dialect: Dialect, cells: list[str]) -> bool:
    return any(map(is_numeric, cells)) and None not in map(dialect.number, cells)
