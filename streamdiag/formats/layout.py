"""Where a table starts among a file's lines, and its delimiter, decimal mark and header."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from pathlib import Path

from streamdiag.formats.delimited import (
    AMPLE_ROWS,
    DELIMITERS,
    FEWEST_ROWS,
    Dialect,
    Layout,
    Line,
    damaged,
    is_blank,
    is_comment,
    is_missing,
    is_numeric,
)
from streamdiag.formats.options import ReadOptions
from streamdiag.formats.programs import COUNTER
from streamdiag.model.text import plural

_WORD = re.compile(r'[^\s,;:|"]+')
_STARTS_WITH_A_WORD = re.compile(r'[\s"]*[^\W\d]')
_NAME = re.compile(r"\.?[^\W\d]\S*(?<!:)")
_PROSE = re.compile(r"by|of|the|on|with|from|in|for|and|to|.*=.*|.*:")
_DIGITS_AND_COMMAS = re.compile(r"[\d,eE+-]+")
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NEAR = 3  # lines above the rows that could be their header
_MOST_BEFORE_NAMED_ROWS = 200


class LayoutSearch:
    """Takes a line at a time, so the layout does not depend on how the file arrives.

    The table is the first run of lines that hold numbers in the same number of cells.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._options = path, options
        self.content: list[Line] = []  # neither blank nor comments
        self._comments: list[Line] = []
        self._run = 0  # how many of the last lines hold a number
        self._found: _Table | None = None

    def add(self, line: Line) -> Layout | None:
        if is_blank(line.text):
            return None
        if is_comment(line.text):
            self._comments.append(line)
            return None
        self.content.append(line)
        self._run = self._run + 1 if _holds_number(line.text) else 0
        if self._found:
            is_ample = len(self.content) - self._found.first >= AMPLE_ROWS
            return self._found.layout() if is_ample else None
        # Far into a run of lines with numbers, those that start with a word are settings.
        is_due = self._run <= FEWEST_ROWS + _NEAR or not _STARTS_WITH_A_WORD.match(line.text)
        if self._run >= FEWEST_ROWS and is_due:
            table = self._table(len(self.content))
            if table and table.is_table():
                self._found = table
                return table.layout() if table.needs_no_more_rows() else None
        if self._options.names and len(self.content) > _MOST_BEFORE_NAMED_ROWS:
            row = plural(len(self._options.names), "number")
            raise damaged(
                self._path, line.number, f"no line so far is a row of {row}. Check --names."
            )
        return None

    def finish(self) -> Layout | None:
        """No more lines will come. None if none holds a number."""
        if not self._found:
            ends = range(len(self.content), 0, -1)
            end = next((end for end in ends if _holds_number(self.content[end - 1].text)), 0)
            self._found = self._table(end)
        return self._found.layout() if self._found else None

    def _table(self, end: int) -> _Table | None:
        span = range(max(end - FEWEST_ROWS, 0), end)
        texts = [self.content[place].text for place in span]
        dialect = Dialect(_delimiter([text[:1000] for text in texts], self._options))
        rows = [cells for cells in map(dialect.split, texts) if any(map(is_numeric, cells))]
        if not rows:
            return None
        return _Table(self._path, self._options, self.content, self._comments, dialect, rows, span)


def _holds_number(text: str) -> bool:
    return any(is_numeric(word[0]) for word in _WORD.finditer(text))


def _delimiter(texts: list[str], options: ReadOptions) -> str | None:
    """The delimiter that leaves the largest share of numbers."""
    if options.delimiter:
        return None if options.delimiter == " " else options.delimiter
    shares: dict[str | None, float] = {}
    for delimiter in DELIMITERS:
        rows = [Dialect(delimiter).split(text) for text in texts]
        rows = [cells for cells in rows if len(cells) > 1 and any(map(is_numeric, cells))]
        is_mark = delimiter == options.decimal == "," and '"' not in "".join(texts[-1:])
        if rows and 2 * len(rows) >= len(texts) - 2 and not is_mark:
            shares[delimiter] = max(
                sum(Dialect(decimal=_own_mark(cell)).number(cell) is not None for cell in cells)
                / len(cells)
                for cells in rows
            )
    # Labels hold spaces too, so white space must give nothing but numbers to beat a delimiter.
    # A comma may only be a decimal mark.
    if shares.keys() - {",", None} and shares.get(None, 1) < 1:
        del shares[None]
    return max(shares, key=lambda delimiter: (shares[delimiter], delimiter != ","), default="\t")


def _own_mark(cell: str) -> str:
    """The decimal mark that this cell alone suggests."""
    return "," if cell.rfind(",") > cell.rfind(".") and not cell.endswith(",") else "."


class _Table:
    """The table that the lines in `span` are part of; `rows` are those of them with numbers."""

    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        content: list[Line],
        comments: list[Line],
        dialect: Dialect,
        rows: list[list[str]],
        span: range,
    ) -> None:
        self._path, self._options, self._dialect = path, options, dialect
        self._content, self._comments, self._span = content, comments, span
        self._cells: Callable[[int], list[str]] = cache(lambda at: dialect.split(content[at].text))
        # Ties go to the later lines, since a title may hold a number too.
        self._width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
        self._rows = [row for row in rows if len(row) == self._width]
        columns = zip(*self._rows, strict=True)
        self._numeric = [2 * sum(map(is_numeric, cells)) >= len(self._rows) for cells in columns]

    @property
    def first(self) -> int:
        """The place of the first row. Damaged lines among the rows must not hide those above."""
        first = next(
            (place for place in reversed(self._span) if self._is_row(place)), self._span[-1]
        )
        for place in range(first - 1, -1, -1):
            if self._is_row(place):
                first = place
            elif not any(map(self._is_whole_row, range(max(place - _NEAR, 0), place))):
                break
        return first + 1 if self._is_header_of_numbers(first) else first

    def is_table(self) -> bool:
        """Whether this is the table, and not a list of settings above it."""
        if len(self._rows) < len(self._span):
            return False
        filled = sum(map(any, zip(*self._rows, strict=True)))
        is_mostly_numbers = 2 * sum(self._numeric) > filled
        if is_mostly_numbers and self._numeric[0]:
            return True
        starts = [row[0] for row in self._rows]
        is_list = len(set(starts)) == len(starts) and all(map(_STARTS_WITH_A_WORD.match, starts))
        if is_list and not is_mostly_numbers:
            return False
        first = self.first
        header = self._options.names or (self._cells(first - 1) if first else ())
        is_setting = any(is_numeric(cell) or cell.endswith(":") for cell in header)
        fits = sum(map(bool, header)) in (filled - 1, filled) and not is_setting
        return fits or bool(self._commented(first)[1])

    def needs_no_more_rows(self) -> bool:
        """Whether these rows show the decimal mark, and a value in each column."""
        columns = list(zip(*self._rows, strict=True))
        marked = (cell for cells in columns for cell in cells if "." in cell or "," in cell)
        has_mark = not all(map(_EITHER_MARK.fullmatch, marked))
        is_known = has_mark or self._options.decimal or self._dialect.delimiter in (",", None)
        return bool(is_known) and not any(all(map(is_missing, cells)) for cells in columns[:-1])

    def layout(self) -> Layout:
        first, width = self.first, self._width
        places = range(first, min(first + AMPLE_ROWS, len(self._content)))
        rows = [cells for cells in map(self._cells, places) if len(cells) == width] or self._rows
        start = self._content[first].number
        columns = list(zip(*rows, strict=True))
        empty = [column for column, cells in enumerate(columns) if not any(cells)]
        if self._could_be_decimals(places):
            cause = "these commas could separate cells or be decimal commas. "
            raise damaged(self._path, start, f"{cause}Give --delimiter ',' or --decimal ','.")
        header, labels = self._header(first, rows, empty)
        if names := self._options.names:
            labels = self._given_labels(names, header, labels, start, width - (width - 1 in empty))
        text = frozenset(
            column
            for column, cells in enumerate(columns)
            if 2 * sum(map(is_numeric, cells)) < sum(not is_missing(cell) for cell in cells)
        )
        figures = [cell for at, cells in enumerate(columns) if at not in text for cell in cells]
        return Layout(
            self._dialect._replace(
                decimal=self._options.decimal or self._decimal_mark(start, figures)
            ),
            width,
            labels,
            header,
            text,
            frozenset(column for column in empty if not (labels and labels[column])),
            [line.text for line in self._comments if line.number < start],
        )

    def _is_header_of_numbers(self, place: int) -> bool:
        """Whether a line that looks like the first row names its columns, as 0,1,2 or iter,2001."""
        if place + 1 == len(self._content) or self._options.names:
            return False
        cells = self._cells(place)
        has_counter = any(map(COUNTER.fullmatch, compress(cells, self._numeric)))
        return has_counter or _counts_columns(cells, self._cells(place + 1))

    def _numbers(self, place: int) -> int:
        """How many of a line's cells are numbers in the columns of numbers."""
        return sum(map(is_numeric, compress(self._cells(place), self._numeric)))

    def _is_row(self, place: int) -> bool:
        found, cells = self._numbers(place), self._cells(place)
        is_full = len(cells) == self._width and all(cells)
        return 2 * found > sum(self._numeric) or (is_full and found > 0)

    def _is_whole_row(self, place: int) -> bool:
        is_mostly_numbers = 2 * self._numbers(place) > sum(self._numeric)
        return is_mostly_numbers and len(self._cells(place)) == self._width

    def _could_be_decimals(self, places: range) -> bool:
        """Rows of digits and commas alone, under no header that has a name for each cell."""
        options, first = self._options, places[0]
        if self._dialect.delimiter != "," or options.delimiter or options.decimal or options.names:
            return False
        if (first and len(self._cells(first - 1)) >= self._width) or self._commented(first)[1]:
            return False
        return all(_DIGITS_AND_COMMAS.fullmatch(self._content[place].text) for place in places)

    def _header(
        self, first: int, rows: list[list[str]], empty: list[int]
    ) -> tuple[Line, list[str] | None]:
        """The line that names the columns, and a label for each. Other lines above are titles."""
        comment, commented = self._commented(first)
        if not first:
            return comment, commented
        place = self._best_line(first, self._width - len(empty))
        header = self._content[place]
        if labels := _fitted(self._cells(place), rows, empty):
            is_nearer = comment.number > header.number and not all(map(_NAME.fullmatch, labels))
            return (comment, commented) if is_nearer and all(labels) else (header, labels)
        if commented or self._options.names:
            return max(comment, self._content[first - 1]), commented
        raise damaged(
            self._path,
            header.number,
            f"the header has {plural(len(self._cells(place)), 'name')}, but the rows below it have "
            f"{plural(self._width, 'cell')}. Give each column one name. If the cells are split "
            "wrongly, give --delimiter ';' or the like, or --decimal ',' for decimal commas.",
        )

    def _best_line(self, first: int, filled: int) -> int:
        """Of the lines just above the rows, the one that is most like a header."""
        if self._width == 1:
            return first - 1
        fits = {
            place: (-abs(filled - sum(map(bool, cells))), len(set(filter(_NAME.fullmatch, cells))))
            for place in range(max(first - _NEAR, 0), first)
            for cells in [self._cells(place)]
        }
        *rivals, best = (place for place, fit in fits.items() if fit == max(fits.values()))
        if rivals and self._cells(rivals[0]) != self._cells(best) and not self._options.names:
            other = self._content[rivals[0]].number
            cause = f"this line or line {other} could be the header. Delete the other."
            raise damaged(self._path, self._content[best].number, cause)
        return best

    def _commented(self, first: int) -> tuple[Line, list[str] | None]:
        """NumPy and Cobaya write the names in the last comment, and CosmoSIS in the first."""
        above = [line for line in self._comments if line.number < self._content[first].number]
        ends = [*above[-1:], *above[:1]]
        width = self._width - (not any(row[-1] for row in self._rows))
        searches = [
            (self._dialect, [*ends, *above] if self._dialect.delimiter and width > 1 else ends),
            (Dialect(None), ends),
            (Dialect(","), ends),
        ]
        for dialect, lines in searches:
            for line in lines:
                text = re.sub(r"^[#\s]+(?i:(columns?|fields|names):)?", "", line.text)
                labels = dialect.split(text.strip())
                is_prose = dialect.delimiter is None or width == 1
                if len(labels) == width and not (is_prose and any(map(_PROSE.fullmatch, labels))):
                    return line, labels + [""] * (self._width - width)
        return Line(0, ""), None

    def _given_labels(
        self, names: Sequence[str], header: Line, labels: list[str] | None, start: int, cells: int
    ) -> list[str]:
        if cells != len(names):
            found = plural(cells, "number")
            cause = f"this row has {found}, but --names has {len(names):,}. Name each column."
            raise damaged(self._path, start, cause)
        if labels and labels[:cells] != list(names) and sorted(labels[:cells]) == sorted(names):
            cause = "this header has the --names in another order. Leave --names out."
            raise damaged(self._path, header.number, cause)
        return [*names, ""][: self._width]

    def _decimal_mark(self, line: int, cells: list[str]) -> str:
        marked = [cell for cell in cells if ("." in cell or "," in cell) and is_numeric(cell)]
        if clear := Counter(_own_mark(cell) for cell in marked if not _EITHER_MARK.fullmatch(cell)):
            return clear.most_common(1)[0][0]
        commas, delimiter = [cell for cell in marked if "," in cell], self._dialect.delimiter
        if commas and delimiter != ";":
            raise damaged(
                self._path,
                line,
                f"the comma in numbers such as {commas[0]!r} could mark decimals or thousands. "
                "Give --decimal ',' for decimals, or save them with no thousands separator.",
            )
        return "," if commas or (delimiter == ";" and not marked) else "."


def _counts_columns(row: list[str], following: list[str]) -> bool:
    """pandas heads unnamed columns 0, 1, 2 and so on; such a line is not a draw."""
    numbers = [cell for cell in row if cell.isdecimal()]
    counts = [[str(start + index) for index in range(len(numbers))] for start in (0, 1)]
    if numbers not in counts or not numbers or row[-len(numbers) :] != numbers:
        return False
    if len(numbers) < len(row):
        return any(not is_numeric(cell) for cell in row) and all(map(is_numeric, following))
    return (len(row) > 1 or row == ["0"]) and not all(cell.isdecimal() for cell in following)


def _fitted(cells: list[str], rows: list[list[str]], empty: list[int]) -> list[str] | None:
    """One label a column; None if these cells cannot name the columns without doubt."""
    width = len(rows[0])
    named = max((place + 1 for place, cell in enumerate(cells) if cell), default=0)
    filled = max((column + 1 for column in range(width) if column not in empty), default=0)
    spare = [column for column in empty if column < filled]
    labels = cells[:named]
    # R's write.table gives its row names no heading, and G-PhoCS has a spare cell in every row.
    has_row_names = _has_row_names(rows) and not (labels and COUNTER.fullmatch(labels[0]))
    if named < filled and spare:
        if has_row_names or len(spare) != filled - named:
            return None
        for column in spare:
            labels.insert(column, "")
    elif named == len(cells) == filled - 1 and has_row_names:
        labels = ["", *labels]
    elif named > width or len(cells) < filled:
        return None
    return (labels + [""] * width)[:width]


def _has_row_names(rows: list[list[str]]) -> bool:
    firsts = [row[0] for row in rows]
    if all(cell.isdecimal() for cell in firsts):
        return list(map(int, firsts)) == sorted(set(map(int, firsts)))
    return not any(map(is_numeric, firsts))
