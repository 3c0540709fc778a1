"""What every reader of text does: lines in, blocks of draws out, with each iteration once."""

from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamdiag.formats.delimited import (
    Layout,
    Line,
    LineError,
    RowParser,
    damaged,
    is_blank,
    is_comment,
    is_content,
)
from streamdiag.formats.layout import LayoutSearch
from streamdiag.formats.options import ReadOptions
from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.model.text import plural
from streamdiag.model.warmup import ThinnedRows

_STARTS_A_NUMBER = frozenset("-0123456789")
_RECENT_ROWS = 200


class Label(NamedTuple):
    """Which of a file's chains. The walkers of one `chain` are an ensemble."""

    chain: str = ""
    walker: str = ""


class Block(NamedTuple):
    """Successive rows of one chain."""

    values: Array  # (draws, columns)
    label: Label = Label()
    warmup: bool = False
    restart: bool = False  # a rerun begins: the file's earlier blocks no longer count


class Reader(ABC):
    """Takes whole lines in any batches, and gives the same draws."""

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        self.path = path
        self.options = options or ReadOptions()
        self.names: tuple[str, ...] | None = None  # known by the first block
        self.unjudged: tuple[str, ...] = ()  # those of the names that are counters
        self.max_treedepth: int | None = None  # the sampler's limit, if the file gives it
        self.most_draws: int | None = None  # that the sampler is set to make, if the file says
        self.labels_chains = False  # a column, or each column's name, tells chains apart
        self.is_long_form = False  # then every row is held until the file ends
        self.finished = False  # the file says that its sampler is done
        self.lines_seen = 0
        self.ignored_lines = 0  # rows up to this line are not draws
        self._notes: list[str] = []

    def feed(self, lines: list[str]) -> Iterator[Block]:
        first = self.lines_seen + 1
        self.lines_seen += len(lines)
        return self._take(first, lines)

    def finish(self, rest: str = "") -> Iterator[Block]:
        """The file has ended, with `rest` after its last line end."""
        if is_content(rest):
            self._notes.append(f"The last line of {self.path.name} is cut short and is left out.")
        return iter(())

    def check(self) -> None:  # noqa: B027
        """Raise if the rows so far put the reading in doubt. Most formats leave none."""

    def notes(self) -> list[str]:
        """What was cut, skipped or noticed, in sentences."""
        return list(self._notes)

    @abstractmethod
    def _take(self, first: int, lines: list[str]) -> Iterator[Block]:
        """Read lines that are numbered from `first`."""


class RowReader(Reader):
    """A file of comments, perhaps a header, and rows."""

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        super().__init__(path, options)
        self._row_parser: RowParser | None = None
        self._search = LayoutSearch(path, self.options)
        self._held: list[Line] = []  # until the layout is known
        self._recent: deque[str] = deque(maxlen=_RECENT_ROWS)  # to compare with an unended last row

    def finish(self, rest: str = "") -> Iterator[Block]:
        if not self._row_parser and (layout := self._search.finish()):
            yield from self._release(layout)
        yield from super().finish(rest)

    @abstractmethod
    def _open(self, layout: Layout) -> RowParser:
        """Prepare for the rows."""

    @abstractmethod
    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        """Make draws of the rows on these lines."""

    @abstractmethod
    def _comment(self, line: Line) -> None:
        """Act on a comment, after the rows above it."""

    @abstractmethod
    def _header_again(self, line: Line) -> None:
        """A resumed log may repeat its header."""

    def _layout(self, line: Line) -> Layout | None:
        """The layout, once this further line settles it."""
        return self._search.add(line)

    def _take(self, first: int, lines: list[str]) -> Iterator[Block]:
        taken = 0
        while not self._row_parser and taken < len(lines):
            self._held.append(Line(first + taken, lines[taken]))
            taken += 1
            if layout := self._layout(self._held[-1]):
                yield from self._release(layout)
        if self._row_parser:
            yield from self._read(self._row_parser, first + taken, lines[taken:])

    def _release(self, layout: Layout) -> Iterator[Block]:
        self._row_parser = self._open(layout)
        held, self._held = self._held, []
        first = held[0].number if held else 0
        yield from self._read(self._row_parser, first, [line.text for line in held])

    def _read(self, parser: RowParser, first: int, lines: list[str]) -> Iterator[Block]:
        header = parser.layout.header
        heading = header.text.strip()
        skipped = max(header.number, self.ignored_lines)
        numbers: list[int] = []
        rows: list[str] = []

        def flush() -> Iterator[Block]:
            if rows:
                kept = _RECENT_ROWS if parser.layout.width < 1000 else _RECENT_ROWS // 10
                self._recent += rows[-kept:]
                yield from self._parse(parser, numbers, rows)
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

    def _parse(self, parser: RowParser, numbers: list[int], rows: list[str]) -> Iterator[Block]:
        """The rows above a bad one come before the error, so that a pipe does not lose them."""
        try:
            values = parser.parse(numbers, rows)
        except LineError as error:
            if good := numbers.index(error.line):
                yield from self._parse(parser, numbers[:good], rows[:good])
            raise
        yield from self._blocks(values, numbers)


class Iterations:
    """One chain's counter. With `may_repeat`, a resumed log may go back and count up again."""

    def __init__(self, path: Path, label: str, remedy: str, *, may_repeat: bool = True) -> None:
        self._path, self._label, self._remedy = path, label, remedy
        self._may_repeat = may_repeat
        self._seen = array("d")
        # The last three counts. These stand-ins rise, and are below any real count.
        self._last = np.array([-np.inf, -2e300, -1e300])
        self._first_row: Array | None = None
        self._repeats = 0

    def fresh(self, counts: Array, rows: Array, numbers: Sequence[int] | Indices) -> Mask:
        """Which rows are new. A repeat keeps its first value, which may already be judged."""
        if not np.isfinite(counts).all():
            line = numbers[int(np.argmin(np.isfinite(counts)))]
            raise damaged(self._path, line, f"{self._label} is missing. Mend or delete the line.")
        if self._first_row is None:
            self._first_row = rows[0].copy()
        reached = np.maximum.accumulate(np.r_[self._seen[-1] if self._seen else -np.inf, counts])
        new: Mask = counts > reached[:-1]
        self._seen.frombytes(counts[new].tobytes())
        recent = np.r_[self._last, counts]
        self._last = recent[-3:]
        if not new.all():
            seen = np.array(self._seen)
            known = seen[np.searchsorted(seen, counts)] == counts
            # Back at the start is another chain or a rerun, unless the first row was just doubled.
            doubled = (reached[:-1] == seen[0]) & (rows == self._first_row).all(axis=1)
            # A resumed log goes back once and then rises, so it never fails to rise three times.
            no_rise = np.diff(recent) <= 0
            is_stalled = no_rise[:-2] & no_rise[1:-1] & no_rise[2:]
            is_resumed = known & ~is_stalled & ((counts != seen[0]) | doubled)
            wrong = ~(new | is_resumed) if self._may_repeat else ~new
            if wrong.any():
                at = int(np.argmax(wrong))
                raise damaged(
                    self._path,
                    numbers[at],
                    f"{self._label} is {counts[at]:.15g} after {reached[at]:.15g}, so the rows "
                    f"are not one chain in order. {self._remedy}",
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
                f"from {before:.15g} to {after:.15g}. No draws are filled in."
            )
        return notes


class FileChain(NamedTuple):
    """One whole chain, before it is cut to the length of the others."""

    label: str  # the file, and the chain if the file holds several
    names: tuple[str, ...]
    values: Array  # (draws, columns)
    ensemble: str | None = None  # the same for the walkers that move together
    max_treedepth: int | None = None
    warmup: ThinnedRows | None = None
