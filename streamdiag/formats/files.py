"""Which format a file is in, and the draws in a set of finished files."""

import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from streamdiag.formats import coda, queso
from streamdiag.formats.arrays import in_ensembles, read_emcee, read_json, read_npy
from streamdiag.formats.delimited import CHUNK, Advance, Lines, damaged, is_content, no_progress
from streamdiag.formats.netcdf import read_netcdf
from streamdiag.formats.nonmem import NONMEM_TITLE, NonmemReader
from streamdiag.formats.options import ReadOptions
from streamdiag.formats.paths import check_distinct, in_natural_order, members, opened, uncompressed
from streamdiag.formats.programs import COMPANION, PROGRAMS
from streamdiag.formats.reader import Block, FileChain, Label, Reader
from streamdiag.formats.roles import role_notes
from streamdiag.formats.stan import StanReader, is_stan
from streamdiag.formats.tables import FrameReader, TableReader
from streamdiag.model.draws import Array, Draws, cut_notes
from streamdiag.model.errors import InputError
from streamdiag.model.names import numbered
from streamdiag.model.record import LARGEST_FRAME
from streamdiag.model.text import listing, plural, size
from streamdiag.model.warmup import ThinnedRows, WarmupColumns, padded

_READERS: dict[str, type[Reader]] = {
    **dict.fromkeys(("csv", "tsv", *PROGRAMS), TableReader),
    "stan": StanReader,
    "queso": queso.QuesoReader,
    "nonmem": NonmemReader,
}
WRITTEN_WHOLE = ("coda", "npy", "netcdf", "emcee", "json")
_SIGNATURES = {b"\x93NUMPY": "npy", b"\x89HDF": "netcdf"}
# A chain's warm-up is thinned to about this many values, and to a count of rows in this range.
_WARMUP_VALUES, _WARMUP_ROWS = 1 << 18, (64, 1024)


def check_format(format: str | None) -> None:
    choices = ["stan", *sorted({*_READERS, *WRITTEN_WHOLE} - {"stan"})]
    if format is not None and format not in choices:
        raise InputError(f"There is no format {format!r}. Choose from {', '.join(choices)}.")


class Parser:
    """Bytes in, blocks out. The format is recognised from the first lines unless it is given."""

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        self.path = path
        self.options = options or ReadOptions()
        self.reader: Reader | None = None
        self._ignored_lines = 0
        self._lines = Lines(path)
        self._waiting: list[str] = []
        self._content: list[str] = []  # those of the waiting lines that are no comments

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.reader.names if self.reader else None

    @property
    def finished(self) -> bool:
        return self.reader is not None and self.reader.finished

    def notes(self) -> list[str]:
        return self.reader.notes() if self.reader else []

    def feed(self, data: bytes, *, ignore: bool = False, final: bool = False) -> Iterator[Block]:
        """With `ignore`, rows in `data` are not draws, though its header still counts."""
        lines = self._lines.feed(data, final=final)
        seen = len(lines) + (self.reader.lines_seen if self.reader else len(self._waiting))
        if ignore:
            self._ignored_lines = seen
        if self.reader is None:
            self._waiting += lines
            if kind := _READERS.get(self.options.format or "") or self._recognise(lines, final):
                self.reader, lines, self._waiting = kind(self.path, self.options), self._waiting, []
        if self.reader:
            self.reader.ignored_lines = self._ignored_lines
            yield from self.reader.feed(lines)
            if final:
                yield from self.reader.finish(self._lines.rest)
        if len(self._lines.rest) > LARGEST_FRAME:
            cause = f"it has no end within {size(LARGEST_FRAME)}. Write one draw a line."
            raise damaged(self.path, seen + 1, cause)

    def _recognise(self, lines: Sequence[str], ended: bool) -> type[Reader] | None:
        """From what comes up to the second line that is no comment; None until then."""
        for line in lines:
            if is_stan(line):
                return StanReader
            if is_content(line):
                self._content.append(line)
            if line.startswith(NONMEM_TITLE):
                return NonmemReader
            if len(self._content) == 2:
                break
        if len(self._content) < 2 and not ended:
            return None
        return queso.QuesoReader if queso.is_queso(self._content) else TableReader


def read_files(paths: Sequence[Path], advance: Advance = no_progress, **given: Any) -> Draws:
    """Read one run, with the `ReadOptions` given."""
    options = ReadOptions(**given)
    check_format(options.format)
    check_distinct(paths)
    named = [member for path in paths for member in members(path)]
    files = without_companions(named, options.format)
    origin = listing([path.name for path in (files if named == paths else paths)], most=2)
    left_out = [path.name for path in named if path not in files and is_companion(path)]
    notes = [f"These files are no chains: {listing(left_out)}."] if left_out else []
    kinds = {path: whole_file_kind(path, options.format) for path in files}
    if {"index", "coda"} & set(kinds.values()):
        options.refuse_all_but("CODA files", "walkers")
        indexes = [path for path in files if kinds[path] == "index"]
        chains = coda.read_coda(indexes, [p for p in files if p not in indexes], advance, notes)
        draws = _with_roles(in_ensembles(_combined(chains, notes), options.walkers))
    else:
        draws = _read_each(kinds, options, advance, notes)
    return _confirmed(replace(draws, origin=origin), options)


def _read_each(
    kinds: dict[Path, str | None], options: ReadOptions, advance: Advance, notes: list[str]
) -> Draws:
    chains: list[FileChain] = []
    each = options.for_each_of(len(kinds))
    for path, kind in kinds.items():
        if kind is None:
            with opened(path) as file:
                chains += _text_chains(Parser(path, each), file, advance, notes)
            continue
        draws = _read_arrays(path, kind, each)
        notes += draws.notes
        if len(kinds) == 1 and draws.values.shape[1]:  # a mapped file then needs no copy
            return replace(draws, notes=tuple(notes))
        ensembles = [f"{group} of {path}" for group in draws.groups or ()]
        for values, ensemble in itertools.zip_longest(draws.values, ensembles):
            chains.append(FileChain(str(path), draws.names, values, ensemble, draws.max_treedepth))
    return _combined(chains, notes)


def _confirmed(draws: Draws, options: ReadOptions) -> Draws:
    if options.chains not in (None, len(draws.values), len(set(draws.groups or ()))):
        found = plural(len(draws.values), "chain")
        raise InputError(
            f"Found {found} in {draws.origin}, not {options.chains:,}. Give every chain's file, "
            "or --chain-column NAME if a column labels the chains."
        )
    return draws


def from_frame(frame: Any, **given: Any) -> Draws:
    """A pandas or polars DataFrame, read as the CSV that it would save."""
    headings = list(frame.columns)
    if hasattr(frame, "write_csv"):
        rows = frame.write_csv(include_header=False, null_value="nan")
    else:
        index = [name or "" for name in frame.index.names] if any(frame.index.names) else []
        headings, rows = (
            index + headings,
            frame.to_csv(header=False, index=bool(index), na_rep="nan"),
        )
    rows = re.sub(r'(?m)^("?)#', r"\1_#", rows)  # a text such as "#1" must not make a row a comment
    text = ",".join(["column"] * len(headings)) + "\n" + rows
    options = replace(ReadOptions(**given), format="csv", delimiter=",", decimal=".")
    reader = FrameReader(options, [str(heading).strip() for heading in headings])
    parser = Parser(reader.path, options)
    parser.reader = reader
    notes: list[str] = []
    return _combined(_text_chains(parser, io.BytesIO(text.encode()), no_progress, notes), notes)


def whole_file_kind(path: Path, format: str | None) -> str | None:
    """One of `WRITTEN_WHOLE`, or a CODA `index`; None for a format that is read row by row."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the chains' files, such as {path / '*.csv'}.")
    if format not in (None, "coda"):
        return format if format in WRITTEN_WHOLE else None
    if path.is_fifo() or path.is_char_device():  # it can be read only once
        return None
    with opened(path) as file:
        head = file.read(4096)
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            if not path.is_file() or uncompressed(path) != path:
                raise InputError(f"{path} is a packed file of arrays. Unpack it first.")
            return kind
    suffix = uncompressed(path).suffix
    text = head.decode("utf-8-sig", "replace").replace("\r", "\n")
    if suffix == ".json" or re.match(r'\s*\[\s*\{\s*"', text):
        return "json"
    if suffix == ".ind" or coda.is_index(text):
        return "index"
    return "coda" if format or coda.is_chain(path, text) else None


def is_companion(path: Path) -> bool:
    return bool(COMPANION.search(uncompressed(path).name))


def without_companions(paths: Sequence[Path], format: str | None = None) -> list[Path]:
    """A wildcard also brings in the files that a sampler writes beside its chains.

    If all have such names, a `format` says that they are chains after all.
    """
    scalars = {path for chain in paths for path in queso.scalar_files(chain)}
    chains = [path for path in paths if path not in scalars and not is_companion(path)]
    if not (chains or format):
        raise InputError(
            f"By its name, {paths[0]} describes a run but holds no draws. Give the chains' files, "
            "or --format csv if it is a table of draws."
        )
    return chains or list(paths)


def _read_arrays(path: Path, kind: str, options: ReadOptions) -> Draws:
    options.refuse_all_but(path, "walkers")
    if kind == "npy":
        draws = read_npy(path, options.chains, options.walkers)
    elif kind == "json":
        draws = read_json(path)
    else:
        draws = read_emcee(path) or read_netcdf(path)
    return _with_roles(in_ensembles(draws, options.walkers))


def _with_roles(draws: Draws) -> Draws:
    return replace(draws, notes=(*role_notes(draws.names), *draws.notes))


def _text_chains(
    parser: Parser, file: IO[bytes], advance: Advance, notes: list[str]
) -> list[FileChain]:
    path = parser.path
    # A buffer grows in place and is given back whole, where a list of blocks would linger.
    buffers: dict[Label, bytearray] = defaultdict(bytearray)
    warmups: dict[Label, ThinnedRows] = {}
    for data in itertools.chain(iter(lambda: file.read(CHUNK), b""), [b""]):
        for block in parser.feed(data, final=not data):
            if block.restart:
                buffers.clear()
                warmups.clear()
            elif block.warmup:
                most = int(np.clip(_WARMUP_VALUES // block.values.shape[1], *_WARMUP_ROWS))
                warmups.setdefault(block.label, ThinnedRows(most)).add(block.values)
            else:
                buffers[block.label] += block.values.tobytes()
        advance(len(data))
    if parser.reader is None or (names := parser.names) is None:
        raise InputError(f"{path} holds no rows of draws. Give a sampler's output.")
    notes += parser.notes()
    chains = []
    for label in in_natural_order(buffers) or [Label()]:
        chain = f"chain {label.chain} of {path}" if label.chain else str(path)
        chains.append(
            FileChain(
                f"walker {label.walker} of {chain}" if label.walker else chain,
                names,
                np.frombuffer(buffers[label]).reshape(-1, len(names)),
                chain if label.walker else None,
                parser.reader.max_treedepth,
                warmups.get(label),
            )
        )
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


def _combined(chains: list[FileChain], notes: list[str]) -> Draws:
    """Cut to the shortest chain. Empties `chains` as it goes, so the draws are never held twice."""
    lengths = [len(chain.values) for chain in chains]
    length, shortest = min(lengths), chains[int(np.argmin(lengths))].label
    if not length:
        raise InputError(
            f"{shortest} holds no draws after warm-up. Wait for its sampler, or leave it out."
        )
    names, first = chains[0].names, chains[0].label
    groups = ensemble_numbers([chain.ensemble for chain in chains])
    depth = min((chain.max_treedepth for chain in chains if chain.max_treedepth), default=None)
    warmup = _warmup_of(chains)
    if len(chains) == 1:
        values = chains[0].values[None]
    else:
        values = np.empty((len(chains), length, len(names)))
        for place in reversed(range(len(chains))):
            chain = chains.pop()
            columns = matching_columns(chain.names, chain.label, names, first)
            values[place] = chain.values[:length, columns]
    said = tuple(dict.fromkeys([*notes, *cut_notes(lengths, shortest)]))
    return Draws(values, names, notes=said, groups=groups, max_treedepth=depth, warmup=warmup)


def _warmup_of(chains: list[FileChain]) -> WarmupColumns | None:
    """At the largest step that any chain's was thinned to."""
    if not (step := max((chain.warmup.step for chain in chains if chain.warmup), default=0)):
        return None
    first, kept = chains[0], []
    for chain in chains:
        rows = chain.warmup.rows[:: step // chain.warmup.step] if chain.warmup else []
        columns = matching_columns(chain.names, chain.label, first.names, first.label)
        kept.append(np.reshape(rows, (len(rows), len(chain.names)))[:, columns])
    return WarmupColumns(partial(_warmup_table, first.names, kept), step)


def _warmup_table(names: Sequence[str], chains: list[Array]) -> tuple[Sequence[str], Array]:
    return names, padded(chains)


def ensemble_numbers(ensembles: Sequence[object | None]) -> tuple[int, ...] | None:
    """Each chain's group, from its ensemble; None if no chain is a walker."""
    if not any(ensembles):
        return None
    groups = tuple(numbered(each or object() for each in ensembles))
    if len(sizes := set(np.bincount(groups).tolist())) > 1:
        raise InputError(
            f"The ensembles have {listing(sorted(sizes))} walkers, and only those of one size can "
            "be compared. Give them one at a time."
        )
    return groups
