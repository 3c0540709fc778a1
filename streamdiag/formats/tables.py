"""Tables of draws, from any program: each column and row is used as its role says."""

import csv
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from streamdiag.formats import programs
from streamdiag.formats.delimited import (
    FEWEST_ROWS,
    Layout,
    Line,
    RowParser,
    damaged,
    is_content,
    is_missing,
)
from streamdiag.formats.interleaving import OneChainTest
from streamdiag.formats.options import ReadOptions
from streamdiag.formats.paths import is_file, read_text, uncompressed
from streamdiag.formats.reader import Block, Iterations, Label, RowReader
from streamdiag.formats.roles import Roles, TooFewRows, long_form
from streamdiag.formats.stan import ADAPTED
from streamdiag.model.draws import Array, Draws, Indices
from streamdiag.model.errors import InputError
from streamdiag.model.names import numbered_names
from streamdiag.model.text import listing, plural

# Weights may add up to this many draws, and this many more for each row, so that the wrong column
# cannot fill the memory.
_MOST_REPEATS, _MOST_REPEATS_A_ROW = 1_000_000, 1_000
_FORMULA = r"'*\s*[-=+@]"
_R_SPELLING = {"nan": "NaN", "inf": "Inf"}


class TableReader(RowReader):
    """Roles are decided at 8, 16, 32... rows, so they do not depend on how the rows arrive."""

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        super().__init__(path, options)
        self._program = programs.PLAIN
        self._roles: Roles | None = None
        self._waiting: list[tuple[Array, Indices]] = []  # rows and their lines, until the roles
        self._waiting_rows, self._due = 0, FEWEST_ROWS
        self._repeated_header: Line | None = None
        self._rows: Counter[str] = Counter()  # of each chain whose walkers take turns
        self._first_count: float | None = None
        self._starts = self._warmup_rows = 0
        self._repeats_left: float = _MOST_REPEATS
        self._iterations: dict[tuple[Label, int], Iterations] = {}
        self._tested: tuple[Label, OneChainTest] | None = None

    def finish(self, rest: str = "") -> Iterator[Block]:
        if not self._row_parser:
            # The only row may be the one with no line end.
            last = Line(self.lines_seen + 1, rest)
            if layout := self._search.finish() or self._search.add(last) or self._search.finish():
                yield from self._release(layout)
        if is_content(rest) and self._row_parser and self._is_whole(rest, self._row_parser.layout):
            yield from self.feed([rest])
            rest = ""
        if self._waiting:
            yield from self._decide(is_all=True)
        self.check()
        yield from super().finish(rest)

    def check(self) -> None:
        if self._tested:
            self._tested[1].check()

    def notes(self) -> list[str]:
        notes = [*super().notes()]
        if self._warmup_rows:
            notes.append(f"{self.path.name} has {plural(self._warmup_rows, 'row')} of warm-up.")
        first = self._roles.counters[:1] if self._roles else ()
        counted = (chain for (_, column), chain in self._iterations.items() if column in first)
        return [*notes, *dict.fromkeys(note for chain in counted for note in chain.notes())]

    def _is_whole(self, rest: str, layout: Layout) -> bool:
        # A spreadsheet may have saved a sampler's log again, with no end to its last line.
        is_saved = uncompressed(self.path).suffix in (".csv", ".tsv")
        return (is_saved or not self._program.is_log) and _looks_whole(rest, self._recent, layout)

    def _open(self, layout: Layout) -> RowParser:
        if layout.labels:
            labels = [re.sub(f"^'(?={_FORMULA})", "", label) for label in layout.labels]
            layout = layout._replace(labels=labels)
        format = self.options.format or ""
        self._program = programs.PROGRAMS.get(format) or programs.recognised(
            layout.labels or (), layout.comments
        )
        is_bare = self._program is programs.PLAIN and not is_content(layout.header.text)
        if format == "getdist" or (is_bare and not format and _paramnames_of(self.path)):
            self._program = programs.PROGRAMS["getdist"]
            layout = layout._replace(labels=_getdist_labels(self.path, layout.width))
        if format == "cobaya" and "weight" not in (layout.labels or ()):
            raise InputError(
                f"{self.path} does not start with Cobaya's header, '# weight minuslogpost ...', "
                f"naming its {layout.width} columns. Restore it, or give another format."
            )
        if (above := sum(line.number < layout.header.number for line in self._search.content)) > 1:
            self._notes.append(f"{self.path.name} has {above:,} lines of text above its table.")
        if columns := long_form(layout):
            # Indices are read as text, since one may be missing in the first rows and a word later.
            keys = (programs.COUNTER, programs.CHAIN, programs.WALKER, programs.ROW_NAME)
            indices = {
                column
                for column, label in enumerate(layout.labels or ())
                if column != columns[1]
                and self.options.counter not in (label, column + 1, str(column + 1))
                and not any(key.fullmatch(label) for key in keys)
            }
            self.is_long_form = True
            layout = layout._replace(text_columns=layout.text_columns | indices)
        return RowParser(self.path, layout)

    def _comment(self, line: Line) -> None:
        if ADAPTED in line.text and (self._waiting or self._roles):
            cause = "Stan's warm-up ends here. Restore its opening comments, or cut the rows above."
            raise damaged(self.path, line.number, cause)

    def _header_again(self, line: Line) -> None:
        self._repeated_header = self._repeated_header or line
        roles = self._roles
        if roles and not roles.counters and roles.chain is None:
            raise damaged(
                self.path,
                self._repeated_header.number,
                "the header comes again, so what follows could be more of this chain or another "
                "one. Delete the line, or give each chain its own file.",
            )

    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        if self._roles:
            yield from self._draws(self._roles, values, np.array(numbers))
            return
        self._waiting.append((values, np.array(numbers)))
        self._waiting_rows += len(values)
        if self._waiting_rows >= self._due and not self.is_long_form:
            yield from self._decide(is_all=False)

    def _decide(self, *, is_all: bool) -> Iterator[Block]:
        assert self._row_parser
        parser, layout = self._row_parser, self._row_parser.layout
        values, lines = (np.concatenate(parts) for parts in zip(*self._waiting, strict=True))
        while not self._roles:
            if len(values) < self._due and not is_all:
                return
            rows = values if is_all else values[: self._due]
            texts = {
                c: list(cells)[: int(rows[:, c].max()) + 1] for c, cells in parser.texts.items()
            }
            try:
                self._roles = Roles(
                    self.path, layout, self._program, self.options, rows, texts, is_all=is_all
                )
            except TooFewRows:
                self._due *= 2
        roles, self._waiting = self._roles, []
        if self._repeated_header:
            self._header_again(self._repeated_header)
        blocks = list(self._widened(roles, values, lines)) if roles.long_form else []
        self.names = roles.names
        self.labels_chains = roles.chain is not None or len(roles.draws) > 1
        self._notes[:0] = roles.notes
        if not roles.long_form:
            self.unjudged = tuple(roles.labels[column] for column in roles.kept_counters)
            repeating = [c for c in roles.possible_labels if len(texts.get(c, ())) < len(rows)]
            parser.keep_texts({roles.chain, roles.walker, *repeating})
        yield from blocks or self._draws(roles, values, lines)

    def _draws(self, roles: Roles, values: Array, lines: Indices) -> Iterator[Block]:
        walkers: Iterator[tuple[str, Indices | slice]]
        for chain, rows, numbers in self._by_chain(roles, values, lines):
            if roles.walkers:
                self._test_one_chain(roles, Label(chain), rows)
                turns = (self._rows[chain] + np.arange(len(rows))) % roles.walkers
                self._rows[chain] += len(rows)
                walkers = ((str(turn), chosen) for turn, chosen in _grouped(turns))
            else:
                walkers = self._by_label(roles.walker, rows, numbers)
            for walker, chosen in walkers:
                label = Label(chain, walker)
                yield from self._of_one_chain(roles, label, rows[chosen], numbers[chosen])

    def _by_chain(
        self, roles: Roles, rows: Array, lines: Indices
    ) -> Iterator[tuple[str, Array, Indices]]:
        chains: Iterator[tuple[str, Indices | slice]]
        is_stacked = (self.options.chains or 1) > 1 and len(roles.draws) == 1
        if roles.chain is None and is_stacked and roles.counters and not roles.has_walkers:
            counts = rows[:, roles.counters[0]]
            self._first_count = counts[0] if self._first_count is None else self._first_count
            starts = self._starts + np.cumsum(counts == self._first_count)
            self._starts = int(starts[-1])
            chains = ((str(start), chosen) for start, chosen in _grouped(starts))
        else:
            chains = self._by_label(roles.chain, rows, lines)
        return ((chain, rows[chosen], lines[chosen]) for chain, chosen in chains)

    def _by_label(
        self, column: int | None, rows: Array, lines: Indices
    ) -> Iterator[tuple[str, Indices | slice]]:
        if column is None:
            yield "", slice(None)
            return
        assert self._row_parser
        keys, texts = rows[:, column], list(self._row_parser.texts.get(column, ()))
        for key, chosen in _grouped(keys):
            label = texts[int(key)] if texts else f"{key:.15g}"
            if is_missing(label) or label == "nan":
                cause = "the chain is missing. Mend or delete the line."
                raise damaged(self.path, lines[chosen[0]], cause)
            yield label, chosen

    def _of_one_chain(
        self, roles: Roles, label: Label, rows: Array, lines: Indices
    ) -> Iterator[Block]:
        is_warmup = np.zeros(len(rows), np.bool_)
        if roles.warmup is not None:
            is_warmup = rows[:, roles.warmup] == 1
        elif self._program.last_warmup is not None and roles.counters:
            is_warmup = rows[:, roles.counters[0]] <= self._program.last_warmup
        if is_warmup.any():
            self._warmup_rows += int(is_warmup.sum())
            yield from _side_by_side(roles, label, rows[is_warmup], warmup=True)
            rows, lines = rows[~is_warmup], lines[~is_warmup]
        for column in roles.counters if len(rows) else ():
            iterations = self._iterations_of(roles, label, column)
            fresh = iterations.fresh(rows[:, column], rows[:, roles.drawn], lines)
            if not fresh.all():
                rows, lines = rows[fresh], lines[fresh]
            if not len(rows):
                return
        if not roles.walkers:
            self._test_one_chain(roles, label, rows)
        if roles.weight is not None:
            rows = np.repeat(rows, self._repeats(rows[:, roles.weight], lines), axis=0)
        yield from _side_by_side(roles, label, rows, warmup=False)

    def _iterations_of(self, roles: Roles, label: Label, column: int) -> Iterations:
        if (label, column) not in self._iterations:
            name = roles.labels[column]
            may_repeat = roles.may_repeat and column == roles.counters[0]
            remedy = (
                "If chains are joined end to end, give --chain-column NAME for a column that "
                "labels them, or else --chains N. If walkers take turns, give --walkers N. If "
                "this is a parameter, give --counter none. Sort rows that are only out of order."
            )
            if not roles.may_repeat:
                remedy += f" For a resumed log, give --counter {shlex.quote(name)}."
            self._iterations[label, column] = Iterations(
                self.path, name, remedy, may_repeat=may_repeat
            )
        return self._iterations[label, column]

    def _test_one_chain(self, roles: Roles, label: Label, rows: Array) -> None:
        """The chains of a file are laid out alike, so the first stands for all."""
        if self.options.walkers == 1:
            return
        self._tested = self._tested or (
            label,
            OneChainTest(self.path, roles.drawn, roles.possible_labels, roles.walkers),
        )
        if label == self._tested[0]:
            self._tested[1].add(rows)

    def _repeats(self, weights: Array, lines: Indices) -> Indices:
        is_count = (weights == np.round(weights)) & (weights >= 0)
        if not is_count.all():
            at = int(np.argmin(is_count))
            raise damaged(
                self.path,
                lines[at],
                f"the weight {weights[at]:g} is not a count of repeats. Reweighted or nested "
                "samples are not a Markov chain; give the sampler's original chains.",
            )
        left = self._repeats_left + np.cumsum(_MOST_REPEATS_A_ROW - weights)
        if (left < 0).any():
            raise damaged(
                self.path,
                lines[np.argmax(left < 0)],
                f"the weights up to here average over {_MOST_REPEATS_A_ROW:,}, too much for counts "
                "of repeats. Give --weights none if that column is a parameter.",
            )
        self._repeats_left = left[-1] if len(left) else self._repeats_left
        return weights.astype(np.intp)

    def _widened(self, roles: Roles, rows: Array, lines: Indices) -> Iterator[Block]:
        """A column for each name in a table of the long form."""
        assert roles.long_form and self._row_parser
        columns = [roles.long_form[0], *roles.indices]
        texts = [list(self._row_parser.texts[column]) for column in columns]
        keys, firsts, elements = np.unique(
            rows[:, columns].astype(np.intp), axis=0, return_index=True, return_inverse=True
        )
        names = [
            _element_name([*map(list.__getitem__, texts, key, strict=True)])
            for key in keys.tolist()
        ]
        order = np.argsort(firsts).tolist()
        for chain, of_chain in self._by_label(roles.chain, rows, lines):
            for walker, of_walker in self._by_label(roles.walker, rows[of_chain], lines[of_chain]):
                places = np.arange(len(rows))[of_chain][of_walker]
                counts = rows[places, roles.counters[0]] if roles.counters else places
                places = places[np.lexsort((counts, elements[places]))]
                self._check_complete(roles, names, rows[places], elements[places], lines[places])
                values = rows[places, roles.long_form[1]].reshape(len(names), -1)[order].T
                if not roles.names:
                    roles.name_long_form([names[element] for element in order], values)
                yield Block(values, Label(chain, walker))

    def _check_complete(
        self, roles: Roles, names: list[str], rows: Array, elements: Indices, lines: Indices
    ) -> None:
        """One chain's rows, by name and then by count, must have each name once at each count."""
        lengths = np.bincount(elements, minlength=len(names))
        uneven = lengths != lengths.max()
        if roles.counters and not uneven.any():
            counts = rows[:, roles.counters[0]].reshape(len(names), -1)
            uneven = (counts != counts[0]).any(axis=1)
            if (again := np.flatnonzero(np.diff(counts[0]) == 0)).size:
                cause = (
                    f"{names[0]} has a second value at {roles.labels[roles.counters[0]]} "
                    f"{counts[0, again[0]]:.15g}. If a column labels the chains, give "
                    "--chain-column NAME."
                )
                raise damaged(self.path, lines[again[0] + 1], cause)
        if uneven.any():
            raise InputError(
                f"{self.path} has a row for each value, but {listing([*np.array(names)[uneven]])} "
                "and the other names do not have the same draws. Save the whole table again."
            )


class FrameReader(TableReader):
    """A DataFrame's rows, under a stand-in header, since its `headings` may look like numbers."""

    def __init__(self, options: ReadOptions, headings: list[str]) -> None:
        super().__init__(Path("the DataFrame"), options)
        self._headings = headings

    def _open(self, layout: Layout) -> RowParser:
        return super()._open(layout._replace(labels=self._headings))


def _grouped(keys: Array | Indices) -> Iterator[tuple[float, Indices]]:
    """Each key with its places, in order of first appearance."""
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return ((keys[places[0]], places) for places in sorted(groups, key=lambda places: places[0]))


def _side_by_side(roles: Roles, label: Label, rows: Array, *, warmup: bool) -> Iterator[Block]:
    for chain, columns in roles.draws.items():
        yield Block(rows[:, columns], label._replace(chain=chain or label.chain), warmup)


def _element_name(cells: list[str]) -> str:
    name, indices = cells[0], [cell for cell in cells[1:] if not is_missing(cell)]
    return f"{name}[{','.join(indices)}]" if indices else name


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


def _paramnames_of(chain: Path) -> Path | None:
    stem = uncompressed(chain).stem
    roots = (re.sub(r"[._]\d+$", "", stem), stem)
    candidates = (chain.with_name(f"{root}.paramnames") for root in roots)
    return next((path for path in candidates if is_file(path)), None)


def _getdist_labels(path: Path, width: int) -> list[str]:
    if width < 3:
        raise InputError(
            f"{path} has {plural(width, 'column')}, but GetDist writes a weight, a log-likelihood "
            "and then the parameters. Give another format."
        )
    names = numbered_names(width - 2)
    if source := _paramnames_of(path):
        lines = read_text(source).splitlines()
        # A star marks a derived parameter.
        names = [line.split()[0].removesuffix("*") for line in lines if line.strip()]
    if len(names) != width - 2:
        raise InputError(
            f"{path} has {width} columns, but a weight, a log-likelihood and the names in "
            f"{source} make {len(names) + 2}. Use the names written with this chain."
        )
    return ["weight", "minusloglike__", *names]


def write_csv(draws: Draws, path: Path) -> None:
    """As posterior lays out a `draws_df`, with the digits that read back to the same numbers."""
    length, groups = draws.values.shape[1], draws.groups
    with path.open("w", encoding="utf-8", newline="") as file:
        heading = [".chain", ".iteration", ".draw", *map(_as_plain_text, draws.names)]
        heading += [".ensemble"] if groups else []  # or walkers would pass for independent chains
        csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(heading)
        for chain, values in enumerate(draws.values):
            is_finite, end = np.isfinite(values).all(), f",{groups[chain] + 1}" if groups else ""
            for draw, row in enumerate(values, 1):
                cells = ",".join(map(repr, row.tolist()))
                if not is_finite:
                    cells = re.sub("nan|inf", lambda word: _R_SPELLING[word[0]], cells)
                file.write(f"{chain + 1},{draw},{chain * length + draw},{cells}{end}\n")


def _as_plain_text(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    name = re.sub(r"[\r\n]", " ", name)
    return f"'{name}" if re.match(_FORMULA, name) else name
