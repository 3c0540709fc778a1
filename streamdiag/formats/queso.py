"""QUESO's chains in Matlab or text form, with their log-likelihood and log-target."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from streamdiag.formats.delimited import Dialect, Layout, Line, Lines, RowParser, damaged
from streamdiag.formats.options import ReadOptions
from streamdiag.formats.paths import is_file, read_text, uncompressed
from streamdiag.formats.reader import Block, FileChain, Reader
from streamdiag.formats.roles import role_notes
from streamdiag.model.draws import Array
from streamdiag.model.names import numbered_names
from streamdiag.model.text import listing

_COUNT = r"\d{1,18}|\d+(?:\.\d+)?e\+?\d{1,2}"
# The line that opens an array, with its planned rows and its columns: in Matlab form, and in text.
_DECLARATION = re.compile(rf"\s*(\w+)\s*=\s*zeros\(\s*({_COUNT})\s*,\s*([1-9]\d*)\s*\)")
_SIZE = re.compile(rf"\s*({_COUNT}) ([1-9]\d*)\s*$")
_OPENING = re.compile(r"\s*\w+\s*=\s*\[")
_SCALAR_FILE = re.compile(r"_(?:log)?(likelihood|target)(?=(?:_sub\d+)?$)")
_SCALAR_VARIABLE = re.compile(r"(?:log|_)(like|target)(?:lihood)?(?:_unified|_sub\d+)?$", re.I)
_REJECTED = re.compile(r"^\s*\w*rejected\s*=\s*([\d.eE+-]+)\s*;", re.MULTILINE)
_COLUMNS = {"like": "loglik__", "likelihood": "loglik__", "target": "lp__"}
_SHORTEST_PLAN = 20  # rows; a smaller number is more likely a table's first value


class QuesoReader(Reader):
    """Gives the chain as blocks, and keeps the scalar series, which QUESO writes later, apart."""

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        super().__init__(path, options)
        self.options.refuse_all_but("QUESO's files")
        self._scalars: dict[str, tuple[int, list[Array]]] = {}
        self._row_parser: RowParser | None = None
        self._scalar: str | None = None
        self._is_matlab = False
        self._planned = self._rows = self._arrays = 0

    def scalars(self) -> dict[str, Array]:
        found = {}
        for name, (planned, parts) in self._scalars.items():
            series = np.concatenate([np.empty(0), *parts])
            # Periodic output appends the whole array each time, with zeros in what is to come.
            last = max(len(series) // planned - 1, 0) * planned
            found[name] = np.trim_zeros(series[last : last + planned], "b")
        return found

    def finish(self, rest: str = "") -> Iterator[Block]:
        return self.feed([rest]) if "]" in rest else super().finish(rest)

    def _take(self, first: int, lines: list[str]) -> Iterator[Block]:
        numbers: list[int] = []
        rows: list[str] = []
        for number, line in enumerate(lines, first):
            declared = _DECLARATION.match(line) if "zeros" in line else None
            sized = None if self._is_matlab else _SIZE.match(line)
            if declared or (sized and self._is_size(sized)):
                yield from self._flush(numbers, rows)
                if declared:
                    self._is_matlab = True
                    yield from self._begin(declared[1], declared[2], int(declared[3]))
                elif sized:
                    yield from self._begin("", sized[1], int(sized[2]))
                continue
            if "=" in line and not _OPENING.match(line):
                continue
            row = line.rpartition("[")[2].partition("]")[0].strip(" \t;")
            if row and not row.startswith("%") and number > self.ignored_lines:
                numbers.append(number)
                rows.append(row)
        yield from self._flush(numbers, rows)

    def _is_size(self, sized: re.Match[str]) -> bool:
        """Rows are written with 17 digits, so only a rerun's first line is two integers."""
        return self._row_parser is None or int(sized[2]) == self._row_parser.layout.width

    def _begin(self, variable: str, planned: str, width: int) -> Iterator[Block]:
        self._row_parser = RowParser(self.path, Layout(Dialect(None), width, None, Line(0, "")))
        scalar = _SCALAR_VARIABLE.search(variable) or _SCALAR_FILE.search(
            uncompressed(self.path).stem
        )
        self._scalar = _COLUMNS[scalar[1].lower()] if scalar and width == 1 else None
        if self._scalar:
            self._scalars[self._scalar] = (max(int(float(planned)), 1), [])
            return
        self.names = tuple(numbered_names(width))
        self._planned, self._rows, self.finished = int(float(planned)), 0, False
        self._arrays += 1
        if self._arrays > 1:
            self._scalars.clear()
            self._notes = [f"{self.path.name} holds {self._arrays} runs; the last is used."]
            yield Block(np.empty((0, width)), restart=True)

    def _flush(self, numbers: list[int], rows: list[str]) -> Iterator[Block]:
        if not rows:
            return
        if self._row_parser is None:
            cause = "QUESO's opening line, 'name = zeros(N,d);' or 'N d', is missing. Restore it."
            raise damaged(self.path, numbers[0], cause)
        values = self._row_parser.parse(numbers, rows)
        numbers.clear()
        rows.clear()
        if self._scalar:
            self._scalars[self._scalar][1].append(values[:, 0])
        else:
            self._rows += len(values)
            self.finished = self._rows >= self._planned
            yield Block(values)


def scalar_files(chain: Path) -> list[Path]:
    """The files of log-likelihood and log-target that lie beside a chain's."""
    stem = uncompressed(chain).stem
    root = re.sub(r"_sub\d+$", "", stem)
    ending = chain.name.removeprefix(root)
    kinds = ("likelihood", "target", "loglikelihood", "logtarget")
    return list(filter(is_file, (chain.parent / f"{root}_{kind}{ending}" for kind in kinds)))


def _rejection_notes(chain: Path) -> list[str]:
    sub = re.search(r"_sub\d+$", chain.stem)
    notes = []
    for path in sorted(chain.parent.glob(f"sipOutput{sub[0] if sub else '*'}.m")):
        if found := _REJECTED.findall(read_text(path)):
            notes.append(f"{path.name} gives a rejection proportion of {found[-1]}.")
    return notes


def is_queso(lines: list[str]) -> bool:
    """From a file's first two lines that are no comments."""
    if any(map(_DECLARATION.match, lines)):
        return True
    size = _SIZE.match(lines[0]) if len(lines) > 1 else None
    if size is None or len(cells := lines[1].split()) != int(size[2]):
        return False
    if len(cells) != 2:
        return True
    # "1 2" could also be the first row of two columns. QUESO writes no value as a whole number.
    is_plan = float(size[1]) >= _SHORTEST_PLAN or "e" in lines[1]
    return is_plan and not any(cell.isdecimal() for cell in cells)


def with_scalars(chain: FileChain, reader: QuesoReader, notes: list[str]) -> FileChain:
    """Add QUESO's log-likelihood and log-target, from the chain's file or those beside it."""
    scalars = reader.scalars()
    for path in scalar_files(reader.path):
        beside, lines = QuesoReader(path), Lines(path)
        for texts in lines.read():
            list(beside.feed(texts))
        list(beside.finish(lines.rest))
        scalars |= beside.scalars()
    notes += _rejection_notes(reader.path)
    for name, series in list(scalars.items()):
        if not (len(series) and len(chain.values) - 1 <= len(series) <= len(chain.values)):
            notes.append(
                f"{name} is left out: {chain.label} has {len(chain.values):,} draws, "
                f"but there are {len(series):,} values of it."
            )
            del scalars[name]
    if not scalars:
        return chain
    length = min(map(len, scalars.values()))
    if length < len(chain.values):
        notes.append(f"QUESO left the last {listing([*scalars])} unfilled; that draw is left out.")
    notes += role_notes([*scalars])
    columns = [chain.values, *scalars.values()]
    values = np.column_stack([column[:length] for column in columns])
    return FileChain(chain.label, (*chain.names, *scalars), values)
