"""Delimited text: lines from bytes, cells from lines, and numbers from cells."""

import codecs
import contextlib
import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamdiag.formats.paths import opened
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError
from streamdiag.model.text import plural

CHUNK = 1 << 22  # bytes read at a time
Advance = Callable[[int], None]  # is told how many more bytes have been read
# A table's layout and roles are decided from its first rows, or from more where those leave doubt.
FEWEST_ROWS, AMPLE_ROWS = 8, 32
DELIMITERS = ("\t", ";", "|", ",", None)
_WORDS = {"true": 1.0, "false": 0.0, "∞": math.inf, "-∞": -math.inf}
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "missing", "-nan(ind)"}
_PLAIN = re.compile(r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][+-]?\d+)?|nan|inf(?:inity)?)")
# "1,234" alone could be either of two numbers; with a fraction after it, it can be only one.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:['\u2019\s]\d{3})+(?:\.\d+)?)")
_SWAP_MARKS = str.maketrans(",.", ".,")
# A number with a unit, a currency or separators, such as "12%", "$3" or "1,234".
_DECORATED = re.compile(r"[^\w{\[]{0,3}\d[\d.,'\s]*(?:[eE][+-]?\d+)?\W{0,2}")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|[A-Z/0]+[!?])")


def no_progress(count: int) -> None:
    """An `Advance` that shows nothing."""


class Lines:
    """Whole lines from bytes that are cut anywhere."""

    def __init__(self, path: Path) -> None:
        self._path = path
        decoder = codecs.getincrementaldecoder("utf-8-sig")("backslashreplace")
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._begun = False
        self.rest = ""  # what follows the last line end

    def feed(self, data: bytes, *, final: bool = False) -> list[str]:
        if not self._begun and b"\0" in data[:1024]:
            raise InputError(
                f"{self._path} is not UTF-8 text. If it is a workbook or UTF-16 text, save it as "
                "'CSV UTF-8'. If it is compressed, end its name in .gz, .bz2, .xz or .zip, or "
                "unpack it."
            )
        self._begun |= bool(data)
        *lines, self.rest = (self.rest + self._decoder.decode(data, final)).split("\n")
        return lines

    def read(self, size: int = CHUNK, advance: Advance = no_progress) -> Iterator[list[str]]:
        """The whole lines of the finished file, about `size` bytes of them at a time."""
        with opened(self._path) as file:
            while data := file.read(size):
                yield self.feed(data)
                advance(len(data))
        yield self.feed(b"", final=True)


class Dialect(NamedTuple):
    delimiter: str | None = ","  # None is any run of white space
    decimal: str = "."

    def split(self, line: str) -> list[str]:
        if '"' not in line:
            return [cell.strip() for cell in line.split(self.delimiter)]
        if self.delimiter is None:
            line = " ".join(line.split())
        try:
            cells = next(csv.reader([line], delimiter=self.delimiter or " ", skipinitialspace=True))
        except csv.Error:
            return [line]
        return [cell.strip() for cell in cells]

    def number(self, cell: str) -> float | None:
        """NaN for a missing value; None for anything that is not a number."""
        text = cell.lower().replace("\N{MINUS SIGN}", "-")
        if self.decimal == ",":
            text = text.translate(_SWAP_MARKS)
        if _PLAIN.fullmatch(text):
            return float(text.replace("d", "e"))
        if _GROUPED.fullmatch(text):
            return float(re.sub(r"[^\d.+-]", "", text))
        return math.nan if text in _MISSING else _WORDS.get(text)


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_numeric(cell: str) -> bool:
    """True also of "12%" or "1,234": such a column must raise an error, not pass for text."""
    if is_missing(cell):
        return False
    return bool(_DECORATED.fullmatch(cell)) or any(
        Dialect(decimal=mark).number(cell) is not None for mark in ".,"
    )


def is_blank(line: str) -> bool:
    """Spreadsheets save an empty row as its delimiters."""
    return not line.strip(' \t\n,;|"\x1a\xa0')


def is_comment(line: str) -> bool:
    text = line.lstrip(' \t"\ufeff')
    return text.startswith(("#", "[ID:", "sep=")) and not _SPREADSHEET_ERROR.match(text)


def is_content(line: str) -> bool:
    return not (is_blank(line) or is_comment(line))


class Line(NamedTuple):
    number: int
    text: str


class Layout(NamedTuple):
    """How a table's lines are split into cells, and what its columns are called."""

    dialect: Dialect
    width: int
    labels: list[str] | None  # one a column, empty where unnamed; None without a header
    header: Line  # rows come after it; line 0 without a header
    text_columns: frozenset[int] = frozenset()
    empty_columns: frozenset[int] = frozenset()  # unnamed, and only there for a spare delimiter
    comments: Sequence[str] = ()  # those above the rows

    @property
    def least_cells(self) -> int:
        """A row may lack the empty cell after the last delimiter."""
        return self.width - 1 if self.width - 1 in self.empty_columns else self.width

    def cells(self, path: Path, line: Line) -> list[str]:
        """One cell a column."""
        cells = self.dialect.split(line.text)
        if len(cells) < self.least_cells or any(cells[self.width :]):
            raise damaged(
                path,
                line.number,
                f"this row has {plural(len(cells), 'cell')}, but the others have {self.width:,}: "
                f"{line.text[:40]!r}. Mend or delete the line.",
            )
        return [*cells, ""][: self.width]


class LineError(InputError):
    """Made by `damaged`. It takes only a message, so that it can be pickled."""

    line = 0


def damaged(path: Path, line: int, cause: str) -> LineError:
    error = LineError(f"{path}, line {line}: {cause}")
    error.line = line
    return error


class RowParser:
    """Parses rows in bulk, and cell by cell only where NumPy's parser refuses them."""

    def __init__(self, path: Path, layout: Layout) -> None:
        """A cell of text reads as its index in its column's `texts`, or 0 if those are not kept."""
        self.path = path
        self.layout = layout
        self.texts: dict[int, dict[str, int]] = {column: {} for column in layout.text_columns}
        self._converters: dict[int | str, Callable[[str], float]] = {
            **{column: partial(self._code, column) for column in layout.text_columns},
            **dict.fromkeys(layout.empty_columns, _empty_cell),
        }

    def keep_texts(self, columns: Collection[int | None]) -> None:
        """Keep `texts` only for these columns: a new text in every row would fill the memory."""
        self.texts = {column: cells for column, cells in self.texts.items() if column in columns}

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
        (delimiter, decimal), has_text = self.layout.dialect, bool(self.layout.text_columns)
        if decimal == ",":
            if delimiter == "," or has_text or any("." in line for line in lines):
                raise ValueError("not every comma is a decimal mark")
            lines = [line.replace(",", ".") for line in lines]
        if has_text and any(line.count('"') % 2 for line in lines):
            raise ValueError("an open quote would join lines")
        return np.loadtxt(
            lines,
            delimiter=delimiter,
            comments=None,
            quotechar='"',
            converters=self._converters,
            ndmin=2,
        )

    def _row(self, number: int, line: str) -> list[float]:
        row = []
        for column, cell in enumerate(self.layout.cells(self.path, Line(number, line))):
            if cell and column in self.layout.empty_columns:
                cause = "this row has a value where the others have empty cells. Mend or delete it."
                raise damaged(self.path, number, cause)
            value = self._converters.get(column, self.layout.dialect.number)(cell)
            if value is None:
                raise damaged(self.path, number, self._complaint(column, cell))
            row.append(value)
        return row

    def _complaint(self, column: int, cell: str) -> str:
        label = self.layout.labels[column] if self.layout.labels else ""
        found = f"{cell[:40]!r} in column {label or column + 1}"
        if not is_numeric(cell):
            return f"{found} is not a number. Mend or delete the line."
        mark, other = ("point", ",") if self.layout.dialect.decimal == "." else ("comma", ".")
        remedy = (
            f" If that is not the file's mark, give --decimal '{other}'." if other in cell else ""
        )
        return (
            f"{found} is not a plain number. Write it with a decimal {mark}, and with no "
            f"thousands separator or unit.{remedy}"
        )

    def _code(self, column: int, cell: str) -> float:
        codes = self.texts.get(column)
        return 0 if codes is None else codes.setdefault(cell.strip().strip('"'), len(codes))


def _empty_cell(cell: str) -> float:
    if cell.strip():
        raise ValueError("the cell is not empty")
    return 0.0
