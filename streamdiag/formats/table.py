"""The rows of any text format, as numbers."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from streamdiag.formats.cells import is_numeric
from streamdiag.formats.layout import Layout, damaged
from streamdiag.model.draws import Array
from streamdiag.model.text import plural


class Table:
    """Parses rows in bulk, and cell by cell only where NumPy's parser refuses them."""

    def __init__(self, path: Path, layout: Layout, coded: int | None = None) -> None:
        """Text columns read as 0, except that each label in column `coded` gets a number."""
        self.path = path
        self.layout = layout
        self.codes: dict[str, int] = {}
        self._converters: dict[int | str, Callable[[str], float]] = {
            column: self._code if column == coded else _nothing for column in layout.text_columns
        }

    def parse(self, numbers: Sequence[int], lines: Sequence[str]) -> Array:
        """(rows, columns) for these lines; their `numbers` go into errors."""
        if not lines:
            return np.empty((0, self.layout.width))
        with contextlib.suppress(ValueError):
            values = self._in_bulk(lines)
            if values.shape == (len(lines), self.layout.width):
                return values
        return np.array([self._row(*line) for line in zip(numbers, lines, strict=True)])

    def _in_bulk(self, lines: Sequence[str]) -> Array:
        delimiter, decimal = self.layout.dialect
        if decimal == ",":
            if delimiter == "," or self._converters or any("." in line for line in lines):
                raise ValueError("not every comma is a decimal mark")
            lines = [line.replace(",", ".") for line in lines]
        if self._converters.keys() and any(line.count('"') % 2 for line in lines):
            raise ValueError("an open quote would join lines")
        if lines[0].endswith(delimiter or "\n") and not self._converters:
            # BEAST ends each row with a tab, which is an empty cell that NumPy refuses.
            lines = [line + "nan" if line.endswith(delimiter or "\n") else line for line in lines]
        return np.loadtxt(
            lines,
            delimiter=delimiter,
            comments=None,
            quotechar='"',
            converters=self._converters,
            ndmin=2,
        )

    def _row(self, number: int, line: str) -> list[float]:
        dialect, width, labels = self.layout[:3]
        cells = dialect.split(line)
        needed = width - (labels is not None and not labels[-1])
        if len(cells) < needed or any(cells[width:]):
            raise damaged(
                self.path,
                number,
                f"this row has {plural(len(cells), 'cell')}, but the others have {width:,}: "
                f"{line[:40]!r}. Mend or delete the line.",
            )
        row = []
        for column, cell in enumerate([*cells, ""][:width]):
            value = self._converters.get(column, dialect.number)(cell)
            if value is None:
                raise damaged(self.path, number, self._complaint(column, cell))
            row.append(value)
        return row

    def _complaint(self, column: int, cell: str) -> str:
        label = self.layout.labels[column] if self.layout.labels else ""
        found = f"{cell[:40]!r} in column {label or column + 1}"
        if not is_numeric(cell):
            return f"{found} is not a number. Mend or delete the line."
        mark = "point" if self.layout.dialect.decimal == "." else "comma"
        return (
            f"{found} is not a plain number. Write it with a decimal {mark}, as in the rest of "
            "the file, and with no thousands separator or unit."
        )

    def _code(self, cell: str) -> float:
        return self.codes.setdefault(cell.strip(), len(self.codes))


def _nothing(cell: str) -> float:
    return 0.0
