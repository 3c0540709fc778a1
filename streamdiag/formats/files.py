"""The draws in a set of finished files."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from streamdiag.formats import coda, queso
from streamdiag.formats.arrays import read_netcdf, read_npy
from streamdiag.formats.chains import FileChain, combine, in_natural_order
from streamdiag.formats.formats import SIGNATURES, checked_format
from streamdiag.formats.parser import CHUNK, Parser
from streamdiag.model.draws import Array, Draws
from streamdiag.model.errors import InputError
from streamdiag.model.text import listing

Advance = Callable[[int], None]


def read_files(
    paths: Sequence[Path], format: str | None = None, advance: Advance = lambda count: None
) -> Draws:
    """Read one run. `advance` is told how many more bytes have been read."""
    format = checked_format(format)
    check_distinct(paths)
    kinds = {path: whole_file_kind(path, format) for path in paths}
    notes: list[str] = []
    chains: list[FileChain] = []
    if indexes := [path for path in paths if kinds[path] == "index"]:
        chains = coda.read_coda(indexes, [p for p in paths if p not in indexes], advance, notes)
    elif "coda" in kinds.values():
        chains = coda.read_coda([], list(paths), advance, notes)
    else:
        for path in without_companions(paths):
            if kind := kinds[path]:
                chains += _array_chains(path, kind, notes)
                advance(path.stat().st_size)
            else:
                chains += _text_chains(path, format, advance, notes)
    return combine(chains, listing([path.name for path in paths], most=2), notes)


def check_distinct(paths: Sequence[Path]) -> None:
    seen: set[Path] = set()
    for path in paths:
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice, and would count as two chains. Give it once.")
        seen.add(path.resolve())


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


def _array_chains(path: Path, kind: str, notes: list[str]) -> list[FileChain]:
    draws = read_npy(path) if kind == "npy" else read_netcdf(path)
    notes += draws.notes
    return [FileChain(str(path), draws.names, [chain]) for chain in draws.values]


def _parse(parser: Parser, advance: Advance) -> dict[str, list[Array]]:
    parts: dict[str, list[Array]] = defaultdict(list)
    with parser.path.open("rb") as file:
        while True:
            data = file.read(CHUNK)
            for block in parser.feed(data, final=not data):
                if block.restart:
                    parts.clear()
                elif not block.warmup:
                    parts[block.chain].append(block.values)
            advance(len(data))
            if not data:
                return parts


def _text_chains(
    path: Path, format: str | None, advance: Advance, notes: list[str]
) -> list[FileChain]:
    parser = Parser(path, format)
    parts = _parse(parser, advance)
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
        return [_with_scalars(chains[0], parser.reader, notes)]
    return chains


def _with_scalars(chain: FileChain, reader: queso.QuesoReader, notes: list[str]) -> FileChain:
    """Add QUESO's log-likelihood and log-target, from the chain's file or those beside it."""
    scalars = reader.scalars()
    for path in queso.scalar_files(reader.path):
        parser = Parser(path, "queso")
        _parse(parser, lambda count: None)
        if isinstance(parser.reader, queso.QuesoReader):
            scalars |= parser.reader.scalars()
    notes += queso.rejection_notes(reader.path)
    for name, series in list(scalars.items()):
        if not (len(series) and chain.length - 1 <= len(series) <= chain.length):
            notes.append(
                f"{name} is left out: {chain.label} has {chain.length:,} draws, "
                f"but there are {len(series):,} values of it."
            )
            del scalars[name]
    if not scalars:
        return chain
    length = min(map(len, scalars.values()))
    if length < chain.length:
        notes.append(f"QUESO left the last {listing([*scalars])} unfilled; that draw is left out.")
    columns = [np.concatenate(chain.parts), *scalars.values()]
    values = np.column_stack([column[:length] for column in columns])
    return FileChain(chain.label, (*chain.names, *scalars), [values])
