"""How the lines of a table split into cells, and how a cell spells a number."""

import csv
import math
import re
from typing import NamedTuple

_WORDS = {"true": 1.0, "false": 0.0, "∞": math.inf, "-∞": -math.inf}
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "missing", "-nan(ind)"}
_PLAIN = re.compile(r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][+-]?\d+)?|nan|inf(?:inity)?)")
# "1,234" alone could be either of two numbers; with a fraction after it, it can be only one.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:['\u2019\s]\d{3})+(?:\.\d+)?)")
_SWAP_MARKS = str.maketrans(",.", ".,")
_DECORATED = re.compile(r"[^\w{\[]{0,3}\d[\d.,'\s]*(?:[eE][+-]?\d+)?\W{0,2}")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|[A-Z/0]+[!?])")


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
