"""Which format a file is in, and the draws in a set of finished files."""

import io
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from streamdiag.formats import coda, queso
from streamdiag.formats.arrays import read_npy
from streamdiag.formats.delimited import CHUNK, Lines, is_blank, is_comment
from streamdiag.formats.netcdf import read_netcdf
from streamdiag.formats.paths import check_distinct, in_natural_order
from streamdiag.formats.reader import Block, FileChain, Reader
from streamdiag.formats.stan import StanReader, is_stan
from streamdiag.formats.tables import (
    CobayaReader,
    CsvReader,
    GetDistReader,
    LogReader,
    paramnames_of,
)
from streamdiag.model.draws import Array, Draws
from streamdiag.model.errors import InputError
from streamdiag.model.text import listing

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
Advance = Callable[[int], None]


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
    if is_stan(comments):
        return "stan"
    if re.search(r"^#\s*weight\s+minuslogpost", opening, re.MULTILINE):
        return "cobaya"
    if len(others) < 2 and not ended:
        return None
    if queso.is_queso(others):
        return "queso"
    if paramnames_of(path) and others and re.match(r"\s*[\d.]", others[0]):
        return "getdist"
    counter = others[0].partition("\t")[0].strip() if others and "\t" in others[0] else ""
    # A spreadsheet's table may begin with such a name too, and it need not end its last line.
    is_log = path.suffix not in (".csv", ".tsv")
    return _LOG_COUNTERS.get(counter, "csv") if is_log else "csv"


class Parser:
    """Bytes in, blocks out. The format is recognised from the first lines unless it is given."""

    def __init__(self, path: Path, format: str | None = None) -> None:
        self.path = path
        self.format = format
        self.reader: Reader | None = None
        self.ignored_lines = 0
        self._lines = Lines(path)
        self._waiting: list[str] = []

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.reader.names if self.reader else None

    @property
    def finished(self) -> bool:
        return self.reader is not None and self.reader.finished

    def notes(self) -> list[str]:
        return self.reader.notes() if self.reader else []

    def feed(self, data: bytes, *, ignore: bool = False, final: bool = False) -> list[Block]:
        """With `ignore`, rows in `data` are not draws, though its header still counts."""
        lines = self._waiting + self._lines.feed(data, final=final)
        if ignore:
            self.ignored_lines = len(lines) + (self.reader.lines_seen if self.reader else 0)
        if self.reader is None:
            self.format = self.format or recognise(self.path, lines, ended=final)
            if self.format is None:
                self._waiting = lines
                return []
            self.reader, self._waiting = READERS[self.format](self.path), []
        self.reader.ignored_lines = self.ignored_lines
        blocks = self.reader.feed(lines)
        return blocks + self.reader.finish(self._lines.rest) if final else blocks


def read_files(
    paths: Sequence[Path],
    format: str | None = None,
    advance: Advance = lambda count: None,
    chain_count: int | None = None,
) -> Draws:
    """Read one run. `advance` is told how many more bytes have been read."""
    format = checked_format(format)
    check_distinct(paths)
    kinds = {path: whole_file_kind(path, format) for path in paths}
    origin = listing([path.name for path in paths], most=2)
    if list(kinds.values()) == ["netcdf"]:
        return replace(read_netcdf(paths[0]), origin=origin)
    notes: list[str] = []
    chains: list[FileChain] = []
    if indexes := [path for path in paths if kinds[path] == "index"]:
        chains = coda.read_coda(indexes, [p for p in paths if p not in indexes], advance, notes)
    elif "coda" in kinds.values():
        chains = coda.read_coda([], list(paths), advance, notes)
    else:
        for path in without_companions(paths):
            if kind := kinds[path]:
                chains += _array_chains(path, kind, chain_count, notes)
                advance(path.stat().st_size)
            else:
                with path.open("rb") as file:
                    chains += _text_chains(Parser(path, format), file, advance, notes)
    return combine(chains, origin, notes)


def from_frame(frame: Any) -> Draws:
    """A pandas or polars DataFrame, read as the CSV that it would save."""
    if hasattr(frame, "write_csv"):
        text = frame.write_csv()
    else:
        headings = [str(heading) for heading in frame.columns]
        text = frame.to_csv(header=headings, index=any(frame.index.names), na_rep="nan")
    notes: list[str] = []
    parser, file = Parser(Path("the DataFrame"), "csv"), io.BytesIO(text.encode())
    return combine(_text_chains(parser, file, lambda count: None, notes), "", notes)


def whole_file_kind(path: Path, format: str | None) -> str | None:
    """`npy`, `netcdf`, `coda` or a CODA `index`; None for a format that is read row by row."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the chains' files, such as {path / '*.csv'}.")
    if format in SIGNATURES.values():
        return format
    if format not in (None, "coda") or not path.is_file():  # a pipe can be read only once
        return None
    with path.open("rb") as file:
        head = file.read(4096)
    for signature, kind in SIGNATURES.items():
        if head.startswith(signature):
            return kind
    text = head.decode("utf-8-sig", "replace").replace("\r", "\n")
    if path.suffix == ".ind" or coda.is_index(text):
        return "index"
    return "coda" if format or coda.is_chain(path, text) else None


def without_companions(paths: Sequence[Path]) -> list[Path]:
    """A wildcard also brings in the files beside the chains, which are found from the chains."""
    companions = {path for chain in paths for path in queso.scalar_files(chain)}
    chains = [
        path
        for path in paths
        if path not in companions
        and not path.name.startswith("sipOutput")
        and not path.name.endswith((".paramnames", ".ranges", "_config.json", "_metric.json"))
    ]
    if not chains:
        raise InputError(f"{paths[0]} describes a run but holds no draws. Give the chains' files.")
    return chains


def _array_chains(path: Path, kind: str, count: int | None, notes: list[str]) -> list[FileChain]:
    draws = read_npy(path, count) if kind == "npy" else read_netcdf(path)
    notes += draws.notes
    return [FileChain(str(path), draws.names, [chain]) for chain in draws.values]


def _text_chains(
    parser: Parser, file: BinaryIO, advance: Advance, notes: list[str]
) -> list[FileChain]:
    path = parser.path
    parts: dict[str, list[Array]] = defaultdict(list)
    for data in itertools.chain(iter(lambda: file.read(CHUNK), b""), [b""]):
        for block in parser.feed(data, final=not data):
            if block.restart:
                parts.clear()
            elif not block.warmup:
                parts[block.chain].append(block.values)
        advance(len(data))
    if parser.names is None:
        raise InputError(
            f"{path} holds no rows of draws. Give a sampler's output, or name its --format."
        )
    notes += parser.notes()
    chains = [
        FileChain(f"chain {label} of {path}" if label else str(path), parser.names, parts[label])
        for label in in_natural_order(parts) or [""]
    ]
    if isinstance(parser.reader, queso.QuesoReader):
        return [queso.with_scalars(chains[0], parser.reader, notes)]
    return chains


def matching_columns(
    names: Sequence[str], label: str, wanted: Sequence[str], wanted_label: str
) -> list[int] | slice:
    """Where the `wanted` columns are among `names`, which must be the same ones in any order."""
    if names == wanted:
        return slice(None)
    if odd := sorted(set(names) ^ set(wanted)):
        raise InputError(
            f"{label} and {wanted_label} have different columns: only one has {listing(odd)}. "
            "Give the chains of one run."
        )
    places = {name: place for place, name in enumerate(names)}
    return [places[name] for name in wanted]


def combine(chains: list[FileChain], origin: str, notes: list[str]) -> Draws:
    """Cut to the shortest chain. Empties `parts` as it goes, so the draws are never held twice."""
    first, shortest = chains[0], min(chains, key=lambda chain: chain.length)
    length, longest = shortest.length, max(chain.length for chain in chains)
    if not length:
        raise InputError(
            f"{shortest.label} holds no draws after warm-up. Wait for its sampler, or leave it out."
        )
    if length < longest:
        notes = [
            *notes,
            f"Chains have {length:,} ({shortest.label}) to {longest:,} draws; "
            f"the first {length:,} of each are used.",
        ]
    values = np.empty((len(chains), length, len(first.names)))
    for target, chain in zip(values, chains, strict=True):
        columns = matching_columns(chain.names, chain.label, first.names, first.label)
        filled = 0
        chain.parts.reverse()
        while chain.parts:
            part = chain.parts.pop()[: length - filled]
            target[filled : filled + len(part)] = part[:, columns]
            filled += len(part)
    return Draws(values, first.names, origin, tuple(dict.fromkeys(notes)))
