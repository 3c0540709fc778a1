"""Tables of draws: CSV, the logs of BEAST, RevBayes and MrBayes, weighted chains, and pipes."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from streamdiag.formats.delimited import (
    Dialect,
    Layout,
    Line,
    Lines,
    RowParser,
    content,
    damaged,
    find_layout,
    is_blank,
    is_comment,
    is_missing,
    is_numeric,
)
from streamdiag.formats.reader import Block, Iterations, TableReader
from streamdiag.model.draws import Array, Draws
from streamdiag.model.errors import InputError
from streamdiag.model.names import numbered_names
from streamdiag.model.record import LARGEST_FRAME
from streamdiag.model.text import listing, plural

_CHAIN = re.compile(r"\.?chain(__|[ _]?id)?|replicate_id", re.IGNORECASE)
_COUNTER = re.compile(r"\.?(iteration|iter|draw)(__)?", re.IGNORECASE)
# These could name parameters, so they count rows only in first place and while they rise.
_LEADING_COUNTER = re.compile(r"state|gen|generation|sample|step", re.IGNORECASE)
_ROW_NAME = re.compile(r"|X|index|row|id|Unnamed: 0|\.\.\.1", re.IGNORECASE)
_HEAVIEST = 1_000_000
_DIALECTS = (*map(Dialect, (None, ",", "\t", ";", "|")), Dialect(";", ","), Dialect("\t", ","))
_FORMULA = r"'*\s*[-=+@]"
_R_SPELLING = {"nan": "NaN", "inf": "Inf"}


class CsvReader(TableReader):
    _is_log = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._columns: list[int] = []
        self._chain: int | None = None
        self._counter: int | None = None
        self._counter_label = ""
        self._iterations: dict[str, Iterations] = {}

    def finish(self, rest: str = "") -> list[Block]:
        if is_blank(rest) or is_comment(rest):
            return super().finish()
        if self._row_parser:
            layout, earlier = self._row_parser.layout, list(self._recent)
        elif found := find_layout(self.path, [*self._held, Line(self.lines_seen + 1, rest)]):
            layout, earlier = found, [line.text for line in content(self._held)[-1:]]
        else:
            return super().finish()
        if _looks_whole(rest, earlier, layout):
            return [*self.feed([rest]), *super().finish()]
        return super().finish(rest)

    def notes(self) -> list[str]:
        counted = (note for chain in self._iterations.values() for note in chain.notes())
        return [*super().notes(), *counted]

    def _open(self, layout: Layout) -> RowParser:
        if layout.labels is None:
            labels = numbered_names(layout.width)
        else:
            labels = [re.sub(f"^'(?={_FORMULA})", "", label) for label in layout.labels]
        cells = [[row[column] for row in layout.sample] for column in range(layout.width)]
        whole = [_whole_numbers(layout, column) for column in cells]
        chains = [
            column
            for column, label in enumerate(labels)
            if _CHAIN.fullmatch(label) and (whole[column] or column in layout.text_columns)
        ]
        counters = [c for c, label in enumerate(labels) if whole[c] and _COUNTER.fullmatch(label)]
        rising = len(set(whole[0])) > len(whole[0]) // 2
        if _LEADING_COUNTER.fullmatch(labels[0]) and whole[0] and (rising or self._is_log):
            counters.insert(0, 0)
        unused = {*chains, *counters}
        if _ROW_NAME.fullmatch(labels[0]) and (rising or 0 in layout.text_columns):
            unused.add(0)
        unused |= {
            column
            for column, label in enumerate(labels)
            if all(map(is_missing, cells[column])) and (not label or layout.labels is None)
        }
        if text := [labels[column] for column in sorted(layout.text_columns - unused)]:
            self._notes.append(f"Columns of text are left out: {listing(text)}.")
        self._columns = sorted(set(range(layout.width)) - unused - layout.text_columns)
        if not self._columns:
            raise InputError(f"{self.path} has no column of draws, only {listing(labels)}.")
        self._name([labels[column] or f"column {column + 1}" for column in self._columns])
        self._chain = chains[0] if chains else None
        if counters:
            self._counter, self._counter_label = counters[0], labels[counters[0]]
        return RowParser(self.path, layout, coded=self._chain)

    def _header_again(self, line: Line) -> None:
        if self._counter is None and self._chain is None:
            raise damaged(
                self.path,
                line.number,
                "the header comes again, so what follows could be more of this chain or another "
                "one. Delete the line, or give each chain its own file.",
            )

    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        for chain, rows, lines in self._by_chain(values, numbers):
            draws = rows[:, self._columns]
            if self._counter is not None:
                if chain not in self._iterations:
                    self._iterations[chain] = Iterations(self.path, self._counter_label)
                draws = draws[self._iterations[chain].fresh(rows[:, self._counter], draws, lines)]
            yield Block(draws, chain)

    def _by_chain(
        self, values: Array, numbers: Sequence[int]
    ) -> Iterator[tuple[str, Array, Sequence[int]]]:
        if self._chain is None or self._row_parser is None:
            yield "", values, numbers
            return
        keys, labels = values[:, self._chain], list(self._row_parser.codes)
        if np.isnan(keys).any():
            line = numbers[int(np.argmax(np.isnan(keys)))]
            raise damaged(self.path, line, "the chain is missing. Mend or delete the line.")
        for key in np.unique(keys):
            chosen = np.flatnonzero(keys == key)
            label = labels[int(key)] if labels else f"{key:.15g}"
            yield label, values[chosen], [numbers[row] for row in chosen.tolist()]


class LogReader(CsvReader):
    """A phylogenetic sampler's log. It ends every row, so a row with no end is cut."""

    rows_to_judge = 4
    _is_log = True

    def finish(self, rest: str = "") -> list[Block]:
        return TableReader.finish(self, rest)


def _whole_numbers(layout: Layout, cells: list[str]) -> list[float]:
    """The column's values if all that can be read are integers, else nothing."""
    values = [layout.dialect.number(cell) for cell in cells if not is_missing(cell)]
    numbers = [value for value in values if value is not None]
    return numbers if all(number.is_integer() for number in numbers) else []


def _looks_whole(rest: str, earlier: Sequence[str], layout: Layout) -> bool:
    """Editors drop a file's last line end, but so does a writer that stopped in mid-row."""
    cells = layout.dialect.split(rest)
    if len(cells) < layout.least_cells:
        return False
    if re.search(r"[\d.][eE][+-]?$|^[+-]$|\x00", cells[-1]):
        return False
    lengths = [len(layout.dialect.split(line)[-1]) for line in earlier]
    # A number shorter than all those above it has most likely lost digits.
    return len(cells[-1]) >= (min(lengths) if len(lengths) >= 20 else min([1, *lengths]))


class CobayaReader(TableReader):
    rows_to_judge = 2

    def _open(self, layout: Layout) -> RowParser:
        labels = self._labels(layout)
        self._name(labels[1:])
        return RowParser(self.path, layout._replace(labels=labels, text_columns=frozenset()))

    def _labels(self, layout: Layout) -> list[str]:
        if not layout.labels or layout.labels[0] != "weight":
            raise InputError(
                f"{self.path} does not start with Cobaya's header, '# weight minuslogpost ...', "
                f"naming its {layout.width} columns. Restore it, or give another --format."
            )
        return layout.labels

    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        weights = values[:, 0]
        usable = (weights == np.round(weights)) & (weights >= 0) & (weights <= _HEAVIEST)
        if not usable.all():
            at = int(np.argmin(usable))
            raise damaged(
                self.path,
                numbers[at],
                f"the weight {weights[at]:g} is not a count of repeats. Reweighted or nested "
                "samples are not a Markov chain; give the sampler's original chains.",
            )
        yield Block(np.repeat(values[:, 1:], weights.astype(np.intp), axis=0))


class GetDistReader(CobayaReader):
    def _labels(self, layout: Layout) -> list[str]:
        source = paramnames_of(self.path)
        if source is None:
            names = numbered_names(layout.width - 2)
        else:
            lines = source.read_text("utf-8-sig", "backslashreplace").splitlines()
            # A star marks a derived parameter.
            names = [line.split()[0].removesuffix("*") for line in lines if line.strip()]
        if len(names) != layout.width - 2:
            raise InputError(
                f"{self.path} has {layout.width} columns, but a weight, a log-likelihood and the "
                f"names in {source} make {len(names) + 2}. Use the names written with this chain."
            )
        return ["weight", "minusloglike__", *names]


def paramnames_of(chain: Path) -> Path | None:
    roots = (re.sub(r"[._]\d+$", "", chain.stem), chain.stem)
    candidates = (chain.with_name(f"{root}.paramnames") for root in roots)
    return next((path for path in candidates if path.is_file()), None)


class _PartialRowParser(RowParser):
    """Gives the rows above a bad one before it complains, so that they are not lost."""

    fault: InputError | None = None

    def parse(self, numbers: Sequence[int], lines: Sequence[str]) -> Array:
        try:
            return super().parse(numbers, lines)
        except InputError as error:
            self.fault = error
        good = 0
        try:
            for good in range(len(lines)):
                super().parse(numbers[good : good + 1], lines[good : good + 1])
        except InputError:
            pass
        return super().parse(numbers[:good], lines[:good])


class PipeReader(CsvReader):
    """The text that a sampler prints, read as a growing CSV file is."""

    def __init__(self, names: Sequence[str] | None) -> None:
        """`names` stand for the header, whether or not one comes."""
        super().__init__(Path("standard input"))
        self._given = names
        self._lines = Lines(self.path)

    @property
    def labels_chains(self) -> bool:
        """Whether a column says which chain each row belongs to."""
        return self._chain is not None

    def read(self, data: bytes) -> Iterator[Block]:
        """The draws that these bytes complete. No bytes mean the end."""
        lines = self._lines.feed(data, final=not data)
        first, self.lines_seen = self.lines_seen + 1, self.lines_seen + len(lines)
        yield from self._take(first, lines)
        if len(self._lines.rest) > LARGEST_FRAME:
            raise damaged(self.path, self.lines_seen + 1, "it never ends. Print one draw a line.")
        if not data:
            if self._given:
                yield from self._release()
                if not self._row_parser:  # the only row has no line end
                    yield from self.feed([self._lines.rest])
                    self._lines.rest = ""
            yield from self.finish(self._lines.rest)

    def _layout(self) -> Layout | None:
        return self._named_layout(list(self._given)) if self._given else super()._layout()

    def _named_layout(self, names: list[str]) -> Layout | None:
        """With the width known, the rows begin at the first line of that many numbers."""
        lines, header = content(self._held), Line(0, "")
        for place, line in enumerate(lines):
            splits = [(dialect, _cells(dialect, line.text)) for dialect in _DIALECTS]
            rows = [(d, cells) for d, cells in splits if _are_numbers(d, cells)]
            if fit := next((d for d, cells in rows if len(cells) == len(names)), None):
                sample = [fit.split(later.text)[: len(names)] for later in lines[place:]]
                whole = [cells for cells in sample if len(cells) == len(names)]
                return Layout(fit, len(names), names, header, sample=whole)
            if rows:
                found = plural(len(rows[0][1]), "number")
                cause = f"this row has {found}, but --names has {len(names):,}. Name each column."
                raise damaged(self.path, line.number, cause)
            if any(len(c) == len(names) and is_numeric(c[0]) for _, c in splits):
                cause = f"{line.text[:40]!r} is not all numbers. Print a number for each name."
                raise damaged(self.path, line.number, cause)
            if any(cells != names and sorted(cells) == sorted(names) for _, cells in splits):
                cause = "this header has the --names in another order. Leave --names out."
                raise damaged(self.path, line.number, cause)
            header = line
            if place >= self.rows_to_judge and self._is_ready():
                cause = f"no line so far is a row of {plural(len(names), 'number')}. Check --names."
                raise damaged(self.path, line.number, cause)
        return None

    def _open(self, layout: Layout) -> RowParser:
        super()._open(layout)
        return _PartialRowParser(self.path, layout, coded=self._chain)

    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        if len(values):
            yield from super()._blocks(values, numbers[: len(values)])
        if isinstance(self._row_parser, _PartialRowParser) and self._row_parser.fault:
            raise self._row_parser.fault


def _cells(dialect: Dialect, text: str) -> list[str]:
    """Without the empty cell after a last delimiter."""
    cells = dialect.split(text)
    return cells if cells[-1] else cells[:-1]


def _are_numbers(dialect: Dialect, cells: list[str]) -> bool:
    return any(map(is_numeric, cells)) and None not in map(dialect.number, cells)


def write_csv(draws: Draws, path: Path) -> None:
    """As posterior lays out a `draws_df`, with the digits that read back to the same numbers."""
    length = draws.values.shape[1]
    with path.open("w", encoding="utf-8", newline="") as file:
        heading = [".chain", ".iteration", ".draw", *map(_inert, draws.names)]
        csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(heading)
        for chain, values in enumerate(draws.values):
            is_finite = np.isfinite(values).all()
            for draw, row in enumerate(values, 1):
                cells = ",".join(map(repr, row.tolist()))
                if not is_finite:
                    cells = re.sub("nan|inf", lambda word: _R_SPELLING[word[0]], cells)
                file.write(f"{chain + 1},{draw},{chain * length + draw},{cells}\n")


def _inert(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    name = re.sub(r"[\r\n]", " ", name)
    return f"'{name}" if re.match(_FORMULA, name) else name
