"""Delimited text: lines from bytes, cells from lines, and numbers from cells.

The delimiter, decimal mark and header are worked out from the first lines.
"""

import codecs
import contextlib
import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError
from streamdiag.model.text import plural

CHUNK = 1 << 22  # bytes read at a time
DELIMITERS = ("\t", ";", "|", ",", None)
_WORDS = {"true": 1.0, "false": 0.0, "∞": math.inf, "-∞": -math.inf}
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "missing", "-nan(ind)"}
_PLAIN = re.compile(r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][+-]?\d+)?|nan|inf(?:inity)?)")
# "1,234" alone could be either of two numbers; with a fraction after it, it can be only one.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:['\u2019\s]\d{3})+(?:\.\d+)?)")
_SWAP_MARKS = str.maketrans(",.", ".,")
_DECORATED = re.compile(r"[^\w{\[]{0,3}\d[\d.,'\s]*(?:[eE][+-]?\d+)?\W{0,2}")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|[A-Z/0]+[!?])")
_SAMPLE_ROWS = 60
_SAMPLE_CHARACTERS = 100_000
_NAME = re.compile(r"\.?[^\W\d]\S*")
_DIGITS_AND_COMMAS = re.compile(r"[\d,eE+-]+")
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Lines:
    """Whole lines from bytes that are cut anywhere."""

    def __init__(self, path: Path) -> None:
        self._path = path
        decoder = codecs.getincrementaldecoder("utf-8-sig")("backslashreplace")
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._begun = False
        self.rest = ""

    def feed(self, data: bytes, *, final: bool = False) -> list[str]:
        if not self._begun and b"\0" in data[:1024]:
            raise InputError(
                f"{self._path} is not UTF-8 text. If it is compressed, unpack it; if it is a "
                "workbook or UTF-16 text, save it as 'CSV UTF-8'."
            )
        self._begun |= bool(data)
        *lines, self.rest = (self.rest + self._decoder.decode(data, final)).split("\n")
        return lines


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
    return not line.strip(' \t,;|"\x1a\xa0')


def is_comment(line: str) -> bool:
    text = line.lstrip(' \t"\ufeff')
    return text.startswith(("#", "[ID:", "sep=")) and not _SPREADSHEET_ERROR.match(text)


class Line(NamedTuple):
    number: int
    text: str


class Layout(NamedTuple):
    dialect: Dialect
    width: int
    labels: list[str] | None  # one a column, empty where unnamed; None without a header
    header: Line  # rows come after it; line 0 without a header
    text_columns: frozenset[int] = frozenset()
    sample: Sequence[list[str]] = ()  # the cells of the first rows

    @property
    def least_cells(self) -> int:
        """A row may lack the empty cell after a header's last delimiter."""
        return self.width - 1 if self.labels and not self.labels[-1] else self.width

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


def damaged(path: Path, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line}: {cause}")


def content(lines: Sequence[Line]) -> list[Line]:
    """The first lines that are neither blank nor comments: enough of them to judge a layout."""
    found: list[Line] = []
    characters = 0
    for line in lines:
        if not (is_blank(line.text) or is_comment(line.text)):
            found.append(line)
            characters += len(line.text)
            if len(found) >= (10 if characters > _SAMPLE_CHARACTERS else _SAMPLE_ROWS):
                break
    return found


def count_rows(lines: Sequence[Line]) -> int:
    """Roughly how many of the first lines hold numbers."""
    starts = (re.split(r'[\s,;|"]+', line.text[:300]) for line in content(lines))
    return sum(2 * sum(map(is_numeric, cells)) > len(cells) - 2 for cells in starts)


def find_layout(path: Path, lines: Sequence[Line]) -> Layout | None:
    """None if no line holds a number."""
    sample = content(lines)
    delimiter = _delimiter([line.text[:1000] for line in sample[-9:]])
    return _layout(path, lines, sample, Dialect(delimiter))


def _delimiter(texts: list[str]) -> str | None:
    """The delimiter that leaves the largest share of numbers."""
    shares: dict[str | None, float] = {}
    for delimiter in DELIMITERS:
        rows = [Dialect(delimiter).split(text) for text in texts]
        rows = [cells for cells in rows if len(cells) > 1 and any(map(is_numeric, cells))]
        if rows and 2 * len(rows) >= len(texts) - 2:
            shares[delimiter] = max(
                sum(Dialect(decimal=_own_mark(cell)).number(cell) is not None for cell in cells)
                / len(cells)
                for cells in rows
            )
    # Labels hold spaces too, so white space must give nothing but numbers to beat a delimiter.
    if len(shares) > 1 and shares.get(None, 1) < 1:
        del shares[None]
    return max(shares, key=shares.__getitem__, default="\t")


def _own_mark(cell: str) -> str:
    return "," if cell.rfind(",") > cell.rfind(".") and not cell.endswith(",") else "."


def _layout(
    path: Path, lines: Sequence[Line], sample: list[Line], dialect: Dialect
) -> Layout | None:
    cells = [dialect.split(line.text) for line in sample]
    if (start := _first_row(cells)) is None:
        return None
    first, width = start
    rows = [row for row in cells[first:] if len(row) == width]
    # Digits and commas alone may be one number as well as two.
    may_be_decimals = dialect.delimiter == "," and _DIGITS_AND_COMMAS.fullmatch(
        ",".join(line.text for line in sample[first:])
    )
    if may_be_decimals and width == 2 and first and len(cells[first - 1]) == 1:
        return _layout(path, lines, sample, Dialect(";"))

    filled = width if any(row[-1] for row in rows) else width - 1
    labels: list[str] | None
    if (found := _header(path, sample, cells[:first], filled)) is not None:
        header, labels = sample[found], cells[found]
    else:
        header, labels = _commented_header(lines, sample[first].number, dialect, width)
    if labels is None and may_be_decimals:
        cause = "these commas could part cells or mark decimals. Add a line of column names."
        raise damaged(path, sample[first].number, cause)
    if labels is not None:
        if len(labels) == filled - 1 and _names_rows(rows):
            labels = ["", *labels]  # R's write.table gives its row names no heading
        labels = _fitted(path, header, labels, rows, width)

    text = frozenset(
        index
        for index, column in enumerate(zip(*rows, strict=True))
        if 2 * sum(map(is_numeric, column)) < sum(not is_missing(cell) for cell in column)
    )
    figures = [cell for row in rows for index, cell in enumerate(row) if index not in text]
    decimal = _decimal_mark(path, sample[first].number, figures, dialect.delimiter)
    return Layout(dialect._replace(decimal=decimal), width, labels, header, text, rows)


def _first_row(cells: list[list[str]]) -> tuple[int, int] | None:
    """Which line starts the rows of numbers, and how many cells they have."""
    rows = [row for row in cells if any(map(is_numeric, row))]
    if not rows:
        return None
    # Ties go to the later lines, since a title may hold a number too.
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    rows = [row for row in rows if len(row) == width]
    numeric = [2 * sum(map(is_numeric, column)) >= len(rows) for column in zip(*rows, strict=True)]

    def is_row(row: list[str]) -> bool:
        found = sum(is_numeric(cell) for cell, wanted in zip(row, numeric, strict=False) if wanted)
        return 2 * found > sum(numeric) or (len(row) == width and all(row) and found > 0)

    first = next((index for index, row in enumerate(cells) if is_row(row)), cells.index(rows[0]))
    later = [row for row in cells[first + 1 :] if len(row) == width]
    return (first + 1 if later and _counts_columns(cells[first], later) else first), width


def _counts_columns(row: list[str], later: list[list[str]]) -> bool:
    """pandas heads unnamed columns 0, 1, 2 and so on; such a line is not a draw."""
    numbers = [cell for cell in row if cell.isdecimal()]
    counts = [[str(start + index) for index in range(len(numbers))] for start in (0, 1)]
    if numbers not in counts or not numbers or row[-len(numbers) :] != numbers:
        return False
    if len(numbers) < len(row):
        return any(not is_numeric(cell) for cell in row) and all(map(is_numeric, later[0]))
    return (len(row) > 1 or row == ["0"]) and not all(cell.isdecimal() for cell in later[0])


def _header(path: Path, lines: list[Line], above: list[list[str]], width: int) -> int | None:
    """Of the lines above the rows, the one that best names the columns. The rest are titles."""
    if not above:
        return None
    if width == 1:
        return len(above) - 1
    fits = [
        (-abs(width - sum(map(bool, cells))), len(set(filter(_NAME.fullmatch, cells))))
        for cells in above
    ]
    best, *rivals = (index for index, fit in enumerate(fits) if fit == max(fits))
    if rivals and above[rivals[-1]] != above[best]:
        cause = f"this line or line {lines[best].number} could be the header. Delete the other."
        raise damaged(path, lines[rivals[-1]].number, cause)
    return rivals[-1] if rivals else best


def _commented_header(
    lines: Sequence[Line], first_row: int, dialect: Dialect, width: int
) -> tuple[Line, list[str] | None]:
    """NumPy and Cobaya write the names in a comment just above the rows."""
    above = [line for line in lines if line.number < first_row and not is_blank(line.text)]
    if above:
        text = above[-1].text.lstrip("# ")
        for labels in (dialect.split(text), text.split(), text.split(",")):
            if len(labels) == width:
                return above[-1], [label.strip() for label in labels]
    return Line(0, ""), None


def _names_rows(rows: list[list[str]]) -> bool:
    firsts = [row[0] for row in rows]
    if all(cell.isdecimal() for cell in firsts):
        return list(map(int, firsts)) == sorted(set(map(int, firsts)))
    return not any(map(is_numeric, firsts))


def _fitted(
    path: Path, header: Line, labels: list[str], rows: list[list[str]], width: int
) -> list[str]:
    """One label a column. The header or the rows may end in a spare delimiter."""
    if any(labels[width:]) or any(any(row[len(labels) :]) for row in rows):
        raise damaged(
            path,
            header.number,
            f"the header has {plural(len(labels), 'name')}, but the rows below it have "
            f"{plural(width, 'cell')}. Give each column one name; if the numbers have decimal "
            "commas, part the cells with semicolons.",
        )
    return (labels + [""] * width)[:width]


def _decimal_mark(path: Path, line: int, cells: list[str], delimiter: str | None) -> str:
    marked = [cell for cell in cells if ("." in cell or "," in cell) and is_numeric(cell)]
    if clear := Counter(_own_mark(cell) for cell in marked if not _EITHER_MARK.fullmatch(cell)):
        return clear.most_common(1)[0][0]
    commas = [cell for cell in marked if "," in cell]
    if commas and delimiter != ";":
        raise damaged(
            path,
            line,
            f"the comma in numbers such as {commas[0]!r} could mark decimals or thousands. "
            "Save them with decimal points and no thousands separator.",
        )
    return "," if commas or (delimiter == ";" and not marked) else "."


class RowParser:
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
        row = []
        for column, cell in enumerate(self.layout.cells(self.path, Line(number, line))):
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
        mark = "point" if self.layout.dialect.decimal == "." else "comma"
        return (
            f"{found} is not a plain number. Write it with a decimal {mark}, as in the rest of "
            "the file, and with no thousands separator or unit."
        )

    def _code(self, cell: str) -> float:
        return self.codes.setdefault(cell.strip(), len(self.codes))


def _nothing(cell: str) -> float:
    return 0.0
