"""A table of judges' past evaluations, from which their abilities are estimated."""

from pathlib import Path
from typing import NamedTuple

from streamdiag.formats.delimited import DELIMITERS, Dialect, Layout, Line, damaged, is_blank
from streamdiag.model.errors import InputError

_OUTCOMES = dict.fromkeys(("1", "1.0", "1,0", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "0.0", "0,0", "false", "f", "no", "n"), False
)


class Evaluations(NamedTuple):
    """Each evaluation's judge and outcome, as `fit_abilities` takes them."""

    judges: list[str]
    correct: list[bool]


def read_evaluations(path: str | Path) -> Evaluations:
    """Read the columns `judge` and `correct`, one row an evaluation; others are passed over."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    layout, table = _layout(lines, path), Evaluations([], [])
    header = layout.labels or []
    spellings: dict[str, str] = {}
    for line in map(Line._make, enumerate(lines, 1)):
        if line.number <= layout.header.number or is_blank(line.text):
            continue
        cells = layout.cells(Path(path), line)
        if [cell.casefold() for cell in cells] == header:
            continue
        judge, outcome = cells[header.index("judge")], cells[header.index("correct")]
        if not judge or outcome.casefold() not in _OUTCOMES:
            raise damaged(
                Path(path),
                line.number,
                f"judge is {judge!r} and correct is {outcome!r}. "
                "Name the judge and give 1 or 0 (or yes or no), or delete the row.",
            )
        table.judges.append(spellings.setdefault(judge.casefold(), judge))
        table.correct.append(_OUTCOMES[outcome.casefold()])
    return table


def _layout(lines: list[str], path: str | Path) -> Layout:
    """The header is the first line that has both headings."""
    for number, line in enumerate(lines, 1):
        # Spaces separate only a line of two headings: a title may have both words in a sentence.
        for dialect in map(Dialect, DELIMITERS if len(line.split()) == 2 else DELIMITERS[:-1]):
            cells = dialect.split(line.casefold())
            if cells.count("judge") == cells.count("correct") == 1:
                return Layout(dialect, len(cells), cells, Line(number, line))
    raise InputError(
        f"{path} has no row of headings with one 'judge' and one 'correct'. Name the columns so, "
        "and separate them with commas, semicolons or tabs."
    )
