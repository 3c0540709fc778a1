"""CODA, from JAGS and BUGS: an index of names, and a file a chain with one name after another."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path

import numpy as np

from streamdiag.formats.delimited import (
    Advance,
    Dialect,
    Layout,
    Line,
    Lines,
    RowParser,
    damaged,
    is_blank,
)
from streamdiag.formats.paths import in_natural_order, is_file, read_text, uncompressed
from streamdiag.formats.reader import FileChain, Iterations
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError
from streamdiag.model.names import checked_names

_ENTRY = re.compile(r'\s*"?([^\W\d][^\t"]*?)"?\s+(\d+)\s+(\d+)\s*')
_ROW = re.compile(r"\s*\d+\s+\S+\s*")
_CHAIN_NUMBER = re.compile(r"(?:chain)?\d+$", re.IGNORECASE)


def is_index(head: str) -> bool:
    """Each name's lines follow those of the name before, from line 1."""
    lines = [line for line in head.splitlines() if line.strip()]
    entries = [_ENTRY.fullmatch(line) for line in lines[: max(1, min(3, len(lines) - 1))]]
    ends = [0] + [int(entry[3]) for entry in entries if entry]
    return bool(entries) and all(
        entry and int(entry[2]) == end + 1 for entry, end in zip(entries, ends, strict=False)
    )


def is_chain(path: Path, head: str) -> bool:
    named = (
        uncompressed(path).suffix == ".out"
        or path.name.lower().startswith("coda")
        or index_of(path)
    )
    return bool(named and _ROW.fullmatch(head.lstrip().partition("\n")[0]))


def index_of(chain: Path) -> Path | None:
    root = _CHAIN_NUMBER.sub("", chain.stem)
    names = (f"{chain.stem}.ind", f"{root}.ind", f"{root}index.txt", f"{root}Index.txt")
    return next((path for name in names if is_file(path := chain.with_name(name))), None)


def read_coda(
    indexes: list[Path], chains: list[Path], advance: Advance, notes: list[str]
) -> list[FileChain]:
    """Takes one index, or one for each chain. A kind of file that is not given is looked for."""
    if not chains:
        found = (path for index in indexes for path in _chains_of(index))
        chains = list(dict.fromkeys(found))
    if not chains:
        raise InputError(f"{indexes[0]} is a CODA index. Give its chain files too.")
    if len(indexes) not in (0, 1, len(chains)):
        raise InputError(
            f"There are {len(indexes)} CODA indexes for {len(chains)} chains. "
            "Give one index, or one for each chain."
        )
    read = []
    for place, chain in enumerate(chains):
        index = indexes[place % len(indexes)] if indexes else index_of(chain)
        if len(indexes) > 1 and index_of(chain) in indexes:
            index = index_of(chain)
        if index is None:
            raise InputError(f"{chain} is a CODA chain. Give its index file too.")
        read.append(_chain(chain, index, advance, notes))
    return read


def _chains_of(index: Path) -> list[Path]:
    names = [path.name for path in index.parent.iterdir() if path.suffix in (".txt", ".out")]
    paths = map(index.with_name, in_natural_order(names))
    return [path for path in paths if path != index and index_of(path) == index]


def _entries(index: Path) -> Iterator[tuple[str, slice]]:
    for number, line in enumerate(read_text(index).splitlines(), 1):
        if not is_blank(line):
            entry = _ENTRY.fullmatch(line)
            if not (entry and 0 < int(entry[2]) <= int(entry[3])):
                cause = f"{line[:40]!r} is not a name with its first and last line. Mend the index."
                raise damaged(index, number, cause)
            yield entry[1], slice(int(entry[2]) - 1, int(entry[3]))


def _rows(path: Path, advance: Advance) -> Array:
    """Each row's iteration, value and line number."""
    parser = RowParser(path, Layout(Dialect(None), 2, ["iteration", "value"], Line(0, "")))
    lines, seen, parts = Lines(path), 0, []

    def parsed(texts: list[str]) -> Array:
        numbers = [number for number, text in enumerate(texts, seen + 1) if text.strip()]
        values = parser.parse(numbers, [texts[number - seen - 1] for number in numbers])
        return np.column_stack([values, numbers])

    for texts in lines.read(advance=advance):
        parts.append(parsed(texts))
        seen += len(texts)
    return np.concatenate([*parts, parsed([lines.rest])])


def _chain(path: Path, index: Path, advance: Advance, notes: list[str]) -> FileChain:
    entries = list(_entries(index))
    if not entries:
        raise InputError(f"{index} is empty. Give the index that was written with {path}.")
    rows, expected = _rows(path, advance), max(span.stop for _, span in entries)
    if len(rows) != expected:
        raise damaged(
            path,
            int(rows[min(expected, len(rows) - 1), 2]) if len(rows) else 1,
            f"the file has {len(rows):,} values, but {index} lists {expected:,}. It is cut short "
            "or belongs to another index; write both again.",
        )
    series = [_without_repeats(path, rows[span], notes) for _, span in entries]
    names = checked_names(name for name, _ in entries)
    return FileChain(str(path), names, _aligned(path, series, notes))


def _without_repeats(path: Path, rows: Array, notes: list[str]) -> Array:
    steps = np.diff(rows[:, 0])
    if len(steps) and steps.min() == steps.max() > 0:
        return rows
    iterations = Iterations(path, "the iteration", "Give each chain or run its own file.")
    kept: Array = rows[iterations.fresh(rows[:, 0], rows[:, 1:2], rows[:, 2].astype(int).tolist())]
    notes += iterations.notes()
    return kept


def _aligned(path: Path, series: Sequence[Array], notes: list[str]) -> Array:
    """The iterations that all nodes share. JAGS may start or thin each node differently."""
    counts = [rows[:, 0] for rows in series]
    if all(np.array_equal(count, counts[0]) for count in counts):
        return np.column_stack([rows[:, 1] for rows in series])
    shared = reduce(np.intersect1d, counts)
    if not len(shared):
        raise InputError(f"The nodes in {path} share no iteration. Monitor them together.")
    notes.append(f"Nodes cover different iterations; the {len(shared):,} they share are used.")
    return np.column_stack([rows[np.isin(rows[:, 0], shared), 1] for rows in series])
