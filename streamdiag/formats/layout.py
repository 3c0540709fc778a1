"""Work out a table's delimiter, decimal mark, header and text columns from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from streamdiag.formats.cells import Dialect, is_blank, is_comment, is_missing, is_numeric
from streamdiag.model.errors import InputError
from streamdiag.model.text import plural

_SAMPLE_ROWS = 60
_SAMPLE_CHARACTERS = 100_000
_NAME = re.compile(r"\.?[^\W\d]\S*")
_DIGITS_AND_COMMAS = re.compile(r"[\d,eE+-]+")
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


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
    for delimiter in ("\t", ";", "|", ",", None):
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

    filled = width - (not any(row[-1] for row in rows))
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
    return first + bool(later and _counts_columns(cells[first], later)), width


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
