"""A table of repeated evaluations, as a spreadsheet or R saves it."""

import csv
from pathlib import Path
from typing import NamedTuple

from streamdiag.model.errors import InputError

SEPARATORS = ",;\t| "
_OUTCOMES = dict.fromkeys(("1", "1.0", "1,0", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "0.0", "0,0", "false", "f", "no", "n"), False
)


class Evaluations(NamedTuple):
    judges: list[str]
    correct: list[bool]


def read_evaluations(path: str | Path) -> Evaluations:
    """Read the columns `judge` and `correct`, one row an evaluation; others are passed over."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    first, separator, header = _header(lines, path)
    table = Evaluations([], [])
    spellings: dict[str, str] = {}
    for number, line in enumerate(lines[first:], first + 1):
        cells = _cells(line, separator)
        if not any(cells) or [cell.casefold() for cell in cells] == header:
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells under {len(header)} headings. "
                f"Give each column a heading, and quote cells that contain {separator!r}."
            )
        judge, outcome = cells[header.index("judge")], cells[header.index("correct")]
        if not judge or outcome.casefold() not in _OUTCOMES:
            raise InputError(
                f"{path}, line {number}: judge is {judge!r} and correct is {outcome!r}. "
                "Name the judge and give 1 or 0 (or yes or no), or delete the row."
            )
        table.judges.append(spellings.setdefault(judge.casefold(), judge))
        table.correct.append(_OUTCOMES[outcome.casefold()])
    return table


def _cells(line: str, separator: str) -> list[str]:
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _header(lines: list[str], path: str | Path) -> tuple[int, str, list[str]]:
    """The first line that has both headings: its number, separator and cells."""
    for number, line in enumerate(lines, 1):
        # Spaces separate only a line of two headings: a title may have both words in a sentence.
        for separator in SEPARATORS if len(line.split()) == 2 else SEPARATORS.strip(" "):
            cells = _cells(line.casefold(), separator)
            if cells.count("judge") == cells.count("correct") == 1:
                return number, separator, cells
    raise InputError(
        f"{path} has no row of headings with one 'judge' and one 'correct'. Name the columns so, "
        "and separate them with commas, semicolons or tabs."
    )
