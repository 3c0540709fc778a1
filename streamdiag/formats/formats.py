"""Which format a file is in, and which reader takes it."""

import re
from collections.abc import Sequence
from pathlib import Path

from streamdiag.formats import queso
from streamdiag.formats.base import Reader
from streamdiag.formats.cells import is_blank, is_comment
from streamdiag.formats.delimited import CsvReader, LogReader
from streamdiag.formats.stan import ADAPTED, StanReader
from streamdiag.formats.weighted import CobayaReader, GetDistReader, paramnames_of
from streamdiag.model.errors import InputError

READERS: dict[str, type[Reader]] = {
    "stan": StanReader,
    "queso": queso.QuesoReader,
    "beast": LogReader,
    "revbayes": LogReader,
    "mrbayes": LogReader,
    "cobaya": CobayaReader,
    "getdist": GetDistReader,
    "csv": CsvReader,
    "tsv": CsvReader,
}
WRITTEN_WHOLE = ("coda", "npy", "netcdf")
SIGNATURES = {b"\x93NUMPY": "npy", b"\x89HDF": "netcdf"}
_LOG_COUNTERS = {"state": "beast", "Sample": "beast", "Gen": "mrbayes", "Iteration": "revbayes"}


def checked_format(format: str | None) -> str | None:
    choices = [*READERS, *WRITTEN_WHOLE]
    if format is not None and format.lower() not in choices:
        raise InputError(f"There is no format {format!r}. Choose from {', '.join(choices)}.")
    return format and format.lower()


def recognise(path: Path, lines: Sequence[str], *, ended: bool) -> str | None:
    """The text format of a file that starts with these lines; None until there are enough."""
    comments, others = [], []
    for line in lines[:5000]:
        if is_comment(line):
            comments.append(line)
        elif not is_blank(line):
            others.append(line)
    opening = "\n".join(line[:200] for line in comments)
    if "stan_version_major" in opening or ADAPTED in opening:
        return "stan"
    if re.search(r"^#\s*weight\s+minuslogpost", opening, re.MULTILINE):
        return "cobaya"
    if len(others) < 2 and not ended:
        return None
    if any(queso.DECLARATION.match(line) for line in others[:5]) or _is_queso_text(others):
        return "queso"
    if paramnames_of(path) and others and re.match(r"\s*[\d.]", others[0]):
        return "getdist"
    counter = others[0].partition("\t")[0].strip() if others and "\t" in others[0] else ""
    # A spreadsheet's table may begin with such a name too, and it need not end its last line.
    is_log = path.suffix not in (".csv", ".tsv")
    return _LOG_COUNTERS.get(counter, "csv") if is_log else "csv"


def _is_queso_text(lines: list[str]) -> bool:
    size = queso.SIZE.match(lines[0]) if len(lines) > 1 else None
    if size is None or len(lines[1].split()) != int(size[2]):
        return False
    return int(size[2]) != 2 or not queso.SIZE.match(lines[1])
