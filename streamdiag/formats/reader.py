"""What every reader of text does: lines in, blocks of draws out, with each iteration once."""

from abc import ABC, abstractmethod
from array import array
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamdiag.formats.delimited import (
    Layout,
    Line,
    RowParser,
    count_rows,
    damaged,
    find_layout,
    is_blank,
    is_comment,
)
from streamdiag.model.draws import Array, Mask
from streamdiag.model.text import listing, plural

_STARTS_A_NUMBER = frozenset("-0123456789")


class Block(NamedTuple):
    values: Array  # (draws, columns)
    chain: str = ""  # its label, in a file that holds several
    warmup: bool = False
    restart: bool = False  # a rerun begins: the file's earlier blocks no longer count


class Reader(ABC):
    """Takes whole lines in any batches, and gives the same draws."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: tuple[str, ...] | None = None  # known by the first block
        self.finished = False  # the file says that its sampler is done
        self.lines_seen = 0
        self.ignored_lines = 0  # rows up to this line are not draws
        self._notes: list[str] = []

    def feed(self, lines: list[str]) -> list[Block]:
        first = self.lines_seen + 1
        self.lines_seen += len(lines)
        return list(self._take(first, lines))

    def finish(self, rest: str = "") -> list[Block]:
        """The file has ended, with `rest` after its last line end."""
        if not (is_blank(rest) or is_comment(rest)):
            self._notes.append(f"The last line of {self.path.name} is cut short and is left out.")
        return []

    def notes(self) -> list[str]:
        """What was cut, skipped or noticed, in sentences."""
        return list(self._notes)

    @abstractmethod
    def _take(self, first: int, lines: list[str]) -> Iterator[Block]:
        """Read lines that are numbered from `first`."""


class TableReader(Reader):
    """A file of comments, perhaps a header, and rows."""

    rows_to_judge = 8  # a growing file is held until it has this many

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._row_parser: RowParser | None = None
        self._held: list[Line] = []
        self._recent: deque[str] = deque(maxlen=200)

    def finish(self, rest: str = "") -> list[Block]:
        return [*self._release(), *super().finish(rest)]

    @abstractmethod
    def _open(self, layout: Layout) -> RowParser:
        """Choose the columns and set `names`."""

    @abstractmethod
    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        """Make draws of the rows on these lines."""

    def _comment(self, line: Line) -> None:
        """Most formats have nothing to say in comments."""

    def _header_again(self, line: Line) -> None:
        """A resumed log may repeat its header."""

    def _is_ready(self) -> bool:
        return len(self._held) > 10_000 or count_rows(self._held) >= self.rows_to_judge

    def _layout(self) -> Layout | None:
        return find_layout(self.path, self._held)

    def _take(self, first: int, lines: list[str]) -> Iterator[Block]:
        if self._row_parser:
            yield from self._read(self._row_parser, first, lines)
        else:
            self._held += [Line(*numbered) for numbered in enumerate(lines, first)]
            if self._is_ready():
                yield from self._release()

    def _release(self) -> Iterator[Block]:
        if not self._row_parser and self._held and (layout := self._layout()):
            self._row_parser = self._open(layout)
            held, self._held = self._held, []
            yield from self._read(self._row_parser, held[0].number, [line.text for line in held])

    def _read(self, parser: RowParser, first: int, lines: list[str]) -> Iterator[Block]:
        header = parser.layout.header
        heading = header.text.strip()
        skipped = max(header.number, self.ignored_lines)
        numbers: list[int] = []
        rows: list[str] = []

        def flush() -> Iterator[Block]:
            if rows:
                self._recent += rows[-200:] if parser.layout.width < 1000 else rows[-20:]
                yield from self._blocks(parser.parse(numbers, rows), numbers)
                numbers.clear()
                rows.clear()

        for number, line in enumerate(lines, first):
            if line[:1] not in _STARTS_A_NUMBER:
                if is_blank(line):
                    continue
                if is_comment(line):
                    yield from flush()
                    self._comment(Line(number, line))
                    continue
                if number > skipped and line.strip().lstrip("\ufeff") == heading:
                    yield from flush()
                    self._header_again(Line(number, line))
                    continue
            if number > skipped:
                numbers.append(number)
                rows.append(line)
        yield from flush()

    def _name(self, labels: Sequence[str]) -> None:
        """Set `names`, keeping apart any columns that share one."""
        seen: Counter[str] = Counter()
        names, taken = [], set(labels)
        for label in labels:
            seen[label] += 1
            name = label
            while seen[label] > 1 and name in taken:
                name = f"{label} ({seen[label]})" if name == label else name + "'"
            taken.add(name)
            names.append(name)
        if renamed := [name for name, label in zip(names, labels, strict=True) if name != label]:
            self._notes.append(f"Columns that repeat a name are kept as {listing(renamed)}.")
        self.names = tuple(names)


class Iterations:
    def __init__(self, path: Path, label: str) -> None:
        self._path = path
        self._label = label
        self._seen = array("d")
        self._first_row: Array | None = None
        self._repeats = 0

    def fresh(self, counts: Array, rows: Array, numbers: Sequence[int]) -> Mask:
        """Which rows are new. A repeat keeps its first value, which may already be judged."""
        if not np.isfinite(counts).all():
            line = numbers[int(np.argmin(np.isfinite(counts)))]
            raise damaged(self._path, line, f"{self._label} is missing. Mend or delete the line.")
        if self._first_row is None:
            self._first_row = rows[0].copy()
        reached = np.maximum.accumulate(np.r_[self._seen[-1] if self._seen else -np.inf, counts])
        new: Mask = counts > reached[:-1]
        self._seen.frombytes(counts[new].tobytes())
        if not new.all():
            seen = np.array(self._seen)
            known = seen[np.searchsorted(seen, counts)] == counts
            # Back at the start is another chain or a rerun, unless the first row was just doubled.
            doubled = (reached[:-1] == seen[0]) & (rows == self._first_row).all(axis=1)
            wrong = ~new & (~known | ((counts == seen[0]) & ~doubled))
            if wrong.any():
                at = int(np.argmax(wrong))
                raise damaged(
                    self._path,
                    numbers[at],
                    f"{self._label} is {counts[at]:.0f} after {reached[at]:.0f}, so the rows are "
                    "not one chain in order. Give each chain or run its own file, or add a "
                    "'chain' column; sort rows that are out of order.",
                )
            self._repeats += int((~new).sum())
        return new

    def notes(self) -> list[str]:
        notes = []
        if self._repeats:
            repeats = plural(self._repeats, "iteration")
            notes.append(f"{self._path.name} repeats {repeats}; each counts once.")
        steps = np.diff(self._seen)
        # Some samplers log iteration 1 and then every hundredth, so the usual step is the measure.
        if len(steps) > 1 and len(gaps := np.flatnonzero(steps >= 1.9 * np.median(steps))):
            before, after = self._seen[gaps[0]], self._seen[gaps[0] + 1]
            notes.append(
                f"{self._path.name} has {plural(len(gaps), 'gap')} in {self._label}, the first "
                f"from {before:.0f} to {after:.0f}. No draws are filled in."
            )
        return notes


class FileChain(NamedTuple):
    label: str  # the file, and the chain if the file holds several
    names: tuple[str, ...]
    parts: list[Array]  # consecutive (draws, columns) blocks

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))
