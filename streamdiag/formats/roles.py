"""What each column of a table is for, decided once from its names and its first rows."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from streamdiag.formats import programs
from streamdiag.formats.delimited import AMPLE_ROWS, FEWEST_ROWS, Layout
from streamdiag.formats.interleaving import cycle
from streamdiag.formats.options import NONE, ReadOptions
from streamdiag.model.draws import Array, Mask
from streamdiag.model.errors import InputError
from streamdiag.model.names import (
    ARVIZ_STATISTICS,
    LOG_DENSITIES,
    is_parameter,
    log_density,
    numbered_names,
    suggestion,
)
from streamdiag.model.text import listing, printable

# R's headings for chains that it sets side by side. The first two cannot mean anything else.
_SIDE_BY_SIDE = (
    re.compile(r"(?i:chain)[ _.:]?(?P<chain>\d+)[ _.:](?P<name>.+)"),
    re.compile(r"(?:(?P<name>.+)[ _.])?(?i:chain)[ _.:]?(?P<chain>\d+)"),
    re.compile(r"X?(?P<chain>\d+)\.(?P<name>.+)"),
)
_NOT_A_CHAIN = "are no Markov chain of the posterior, so R-hat and ESS would mean nothing"


class TooFewRows(Exception):
    """More rows could change the decision."""


class Roles:
    """Raises `TooFewRows` unless the rows settle every role, or `is_all` says no more will come."""

    @np.errstate(all="ignore")  # the rows may hold infinities
    def __init__(
        self,
        path: Path,
        layout: Layout,
        program: programs.Program,
        options: ReadOptions,
        rows: Array,
        texts: Mapping[int, Iterable[str]],
        *,
        is_all: bool,
    ) -> None:
        """In `rows`, a text column holds the place of each cell among its `texts`."""
        self._path, self._layout, self._program, self._options = path, layout, program, options
        self._rows, self._texts, self._is_all = rows, texts, is_all
        self.labels = [
            label or f"column {column + 1}"
            for column, label in enumerate(layout.labels or numbered_names(layout.width))
        ]
        # Of each column that holds no draws.
        self._roles = dict.fromkeys(layout.empty_columns, "empty")
        self._whole: Mask = _are_whole(rows)
        refuse_approximations(path, self.labels, layout.comments)
        self._refuse_tempering()

        given_counter = self._given("counter", options.counter)
        given_weight = self._given("weight", options.weights)
        self.chain = self._given("chain", options.chain_column)
        self.walker = self._assign("walker", self._labelling(programs.WALKER))
        if options.chain_column is None:
            self.chain = self._assign("chain", self._chain_column())
        if self.walker is None and (ensemble := self._labelling(programs.ENSEMBLE)) is not None:
            self.walker, self.chain = (
                self._assign("walker", self.chain),
                self._assign("chain", ensemble),
            )
        # How many walkers take turns, where no column labels them.
        self.walkers = None if self.walker is not None else self._walker_count()
        self.long_form = long_form(layout)
        self.counters: list[int] = []
        self.draws: dict[str, list[int]] = {}  # the columns of each chain that is side by side
        self.names: tuple[str, ...] = ()
        self.notes: list[str] = []
        if self.long_form:
            self._choose_long_form(given_counter)
            return
        self._narrow_to_one_chain()
        self._choose_counters(given_counter)
        self.weight = given_weight
        if options.weights is None:
            self.weight = self._assign("weight", self._weight_column())
        self._choose_bookkeeping()
        self._choose_draws()

    @property
    def has_walkers(self) -> bool:
        return self.walker is not None or self.walkers is not None

    @cached_property
    def drawn(self) -> list[int]:
        """The columns of draws, in all the chains that are side by side."""
        columns = (column for columns in self.draws.values() for column in columns)
        return [column for column in columns if column not in self.kept_counters]

    @property
    def possible_labels(self) -> dict[int, str]:
        """The columns that could yet prove to label chains."""
        if self._options.chain_column == NONE or self.walkers:
            return {}
        whole = [column for column in self.drawn if self._whole[column]]
        text = [column for column, role in self._roles.items() if role == "bookkeeping, text"]
        return {column: self.labels[column] for column in (*text, *whole)}

    def _need(self, rows: int) -> None:
        if len(self._rows) < rows and not self._is_all:
            raise TooFewRows

    def _free(self) -> list[int]:
        return [column for column in range(self._layout.width) if column not in self._roles]

    def _named(self, pattern: re.Pattern[str]) -> list[int]:
        named = [column for column in self._free() if pattern.fullmatch(self.labels[column])]
        return [c for c in named if self.labels[c][0] == "." or not self._program.reserves_dots]

    def _assign(self, role: str, column: int | None) -> int | None:
        if column is not None:
            self._roles[column] = role
        return column

    def _given(self, role: str, given: str | int | None) -> int | None:
        if given is None or given == NONE:
            return None
        name = str(given)
        places = [str(place + 1) for place in range(len(self.labels))]
        if name not in (known := self.labels if name in self.labels else places):
            raise InputError(
                f"{self._path} has no column {name!r} to be the {role}. "
                f"{suggestion(name, self.labels)}"
            )
        column = known.index(name)
        if column in self._roles or (role != "chain" and column in self._layout.text_columns):
            found = self._roles.get(column, "text")
            raise InputError(f"The column {name} ({found}) cannot be the {role}. Choose another.")
        return self._assign(role, column)

    # Chains and walkers

    def _labelling(self, pattern: re.Pattern[str]) -> int | None:
        """The first column of such a name that holds whole numbers, as text does here too."""
        return next((column for column in self._named(pattern) if self._whole[column]), None)

    def _chain_column(self) -> int | None:
        if (column := self._labelling(programs.CHAIN)) is not None:
            return column
        texts = [
            column
            for column, cells in self._texts.items()
            if programs.TEXT_CHAIN.fullmatch(self.labels[column])
            or all(map(programs.CHAIN_LABEL.fullmatch, cells))
        ]
        for column in [*self._named(programs.RUN), *texts]:
            if not self._whole[column]:
                continue
            self._need(AMPLE_ROWS)
            values, label = self._rows[:, column], self.labels[column]
            count = len(set(values.tolist()))
            is_few = count <= 1 + len(values) // FEWEST_ROWS
            if column in self._roles or not (is_few or cycle(values)):
                continue
            if column in self._texts or cycle(values) or np.count_nonzero(np.diff(values)) < count:
                return column
            raise InputError(
                f"The column {label} of {self._path} could label chains. Give --chain-column "
                f"{shlex.quote(label)} if it does, or --chain-column none if it is a parameter."
            )
        return None

    def _walker_count(self) -> int | None:
        stated = filter(None, map(programs.WALKER_COUNT.match, self._layout.comments))
        count = self._options.walkers or next((int(found[1]) for found in stated), 1)
        return count if count > 1 else None

    def _narrow_to_one_chain(self) -> None:
        """A counter rises within a chain, so only the longest chain's rows are looked at."""
        for column in (self.chain, self.walker):
            if column is not None:
                keys = np.nan_to_num(self._rows[:, column])
                self._rows = self._rows[keys == Counter(keys.tolist()).most_common(1)[0][0]]
        if self.walkers:
            for column in self._free():
                if self._whole[column] and cycle(self._rows[:, column]) == self.walkers:
                    self._roles[column] = "walker"
            self._rows = self._rows[:: self.walkers]
        self._need(FEWEST_ROWS)

    # Counters

    def _choose_counters(self, given: int | None) -> None:
        """The first of `counters` orders the rows. If it is known by name, rows may repeat it."""
        named, unnamed = [] if given is None else [given], []
        steps = np.diff(self._rows, axis=0)
        rising = (2 * (steps > 0).sum(axis=0) >= len(steps)).tolist()
        by_name = self._named(programs.COUNTER)
        for column in self._free() if self._options.counter != NONE else ():
            label = self.labels[column]
            if column in self._layout.text_columns:
                continue
            if column in by_name:
                if self._counts(column, steps[:, column]):
                    named.append(column)
            elif rising[column] and len(steps) >= FEWEST_ROWS - 1 and not _uneven(steps[:, column]):
                self._need(AMPLE_ROWS)
                if self._options.names:
                    self.notes.append(
                        f"{label} rises in equal steps, but is judged, since --names has it. If "
                        f"it counts rows, give --counter {shlex.quote(label)}."
                    )
                else:
                    unnamed.append(column)
        self.may_repeat = bool(named)
        self.counters = [*named, *unnamed]
        self._roles |= dict.fromkeys(self.counters, "counter")
        # pandas starts its row names again at each frame that it joins.
        self.counters = [c for c in self.counters if not (named and self._is_row_names(c))]
        # Every one of `--names` is stored, so a counter among them is kept, though not judged.
        self.kept_counters = [c for c in named if c != given] if self._options.names else []

    def _counts(self, column: int, steps: Array) -> bool:
        """Whether a column with a counter's name is one, allowing for a gap or a resumed log."""
        label, misses = self.labels[column], _uneven(steps)
        if misses:
            self._need(AMPLE_ROWS)
        allowed = len(steps) // 5 + 1 if len(steps) > 2 else 0
        if self._whole[column] and misses <= allowed:
            return True
        if self._whole[column] and (label[0] == "." or not _uneven(-steps)):
            return True  # so that rows out of order are refused
        if (steps > 0).all():
            self.notes.append(
                f"{label} rises in unequal steps, so it is judged as a parameter. If it counts "
                f"rows, give --counter {shlex.quote(label)}."
            )
        return False

    def _is_row_names(self, column: int) -> bool:
        labels = self._layout.labels
        return bool(column == 0 and labels and programs.ROW_NAME.fullmatch(labels[0]))

    # Weights

    def _weight_column(self) -> int | None:
        for column in self._named(programs.IMPORTANCE_WEIGHT):
            raise InputError(
                f"{self._path} has importance weights in {self.labels[column]}. Weighted samples "
                f"{_NOT_A_CHAIN}. Give the sampler's own chains, or --weights none if that column "
                "is a parameter."
            )
        if self._options.names:
            return None
        if self._program.weight in self.labels:
            return self.labels.index(self._program.weight)
        has_density = log_density(self.labels) or self._named(programs.LIKELIHOOD)
        for column in set(self._named(programs.WEIGHT)) - self._layout.text_columns:
            self._need(AMPLE_ROWS)
            least, most = self._rows[:, column].min(), self._rows[:, column].max()
            if least < 0 or least > max(most / 3, 10 if has_density else 1):
                continue  # no sampler's weights are negative, or all far from 0
            if self._whole[column] and has_density and least <= 1:
                return column
            raise self._may_be_weights(column, "has the name of a weight")
        is_bare = self._layout.labels is None and self._layout.width > 2 and 0 not in self._roles
        if is_bare and self._whole[0] and not self._whole[1] and self._rows[:, 0].min() >= 1:
            self._need(AMPLE_ROWS)
            counts = self._rows[:, 0]
            if counts.min() == 1 and (np.diff(counts) < 0).any() and not cycle(counts):
                raise self._may_be_weights(0, "holds counts, as in the files of GetDist")
        return None

    def _may_be_weights(self, column: int, why: str) -> InputError:
        label = self.labels[column]
        return InputError(
            f"The column {label} of {self._path} {why}. Give --weights {shlex.quote(label)} if it "
            "counts how often the chain stayed at each row, or --weights none if it is a "
            f"parameter. Samples with other weights {_NOT_A_CHAIN}."
        )

    def _refuse_tempering(self) -> None:
        total, terms = self._program.posterior or ("", {})
        if not {total, *terms} <= set(self.labels):
            return
        columns = self._rows[:, [self.labels.index(label) for label in terms]]
        ratios = columns @ list(terms.values()) / self._rows[:, self.labels.index(total)]
        temperature = np.median(ratios)
        if abs(temperature - 1) > 1e-3 and np.allclose(ratios, temperature, rtol=1e-2):
            raise InputError(
                f"{self._path} was sampled at temperature {temperature:.3g}, as its {total} shows. "
                f"Tempered draws {_NOT_A_CHAIN}. Sample again at temperature 1."
            )

    # The rest

    def _choose_bookkeeping(self) -> None:
        for column in self._free():
            label, is_text = self.labels[column], column in self._layout.text_columns
            if self._options.names:
                if is_text:
                    raise InputError(
                        f"The column {label} of {self._path} holds text. Print a number for each "
                        "of the --names."
                    )
            elif self._is_row_names(column) and self._whole[column]:
                self._roles[column] = "bookkeeping, row names"
            elif is_text:
                self._roles[column] = "bookkeeping, text"
            elif label in self._program.bookkeeping:
                self._roles[column] = "bookkeeping"

    def _choose_draws(self) -> None:
        free = self._free()
        if not free:
            raise InputError(
                f"{self._path} has no column of draws. {''.join(self._role_notes(()))}"
            )
        chains = self._side_by_side(free) or {"": [(self.labels[c], c) for c in free]}
        self.draws = {chain: [column for _, column in named] for chain, named in chains.items()}
        labels, columns = zip(*next(iter(chains.values())), strict=True)
        if len(chains) > 1:
            self.notes.append(
                f"{len(chains):,} chains are side by side. If all columns are parameters of one "
                "chain, give --chain-column none."
            )
        names = _with_statistics(labels, self._rows[:, list(columns)])
        self.warmup = None
        for place, (name, column) in enumerate(zip(names, columns, strict=True)):
            is_flag = programs.WARMUP.fullmatch(name) and _is_flag(self._rows[:, column])
            if is_flag and len(chains) == 1:
                self.warmup, names[place] = column, f"{name.removesuffix('__')}__"
        self.names = distinct(names, self.notes)
        self.notes[:0] = self._role_notes(labels)
        self.names += tuple(self.labels[column] for column in self.kept_counters)
        for each in self.draws.values():
            each += self.kept_counters

    def _side_by_side(self, free: list[int]) -> dict[str, list[tuple[str, int]]] | None:
        options = self._options
        if self.chain is not None or options.chain_column or options.names or options.chains == 1:
            return None
        labels = [self.labels[column] for column in free]
        doubt = f"The columns of {self._path} ({listing(labels)}) could be chains side by side"
        remedy = "or --chain-column none if all are parameters."
        for pattern in _SIDE_BY_SIDE:
            found = {c: match for c in free if (match := pattern.fullmatch(self.labels[c]))}
            keys = [(match["chain"], match["name"] or "x") for match in found.values()]
            if len(keys) == len(free) and (chains := _grid(keys, free)):
                return chains
            if pattern in _SIDE_BY_SIDE[:2] and len({name for _, name in keys}) < len(set(keys)):
                raise InputError(
                    f"{doubt}, but not every chain has every column. Give a file a chain, {remedy}"
                )
        if names := _repeated(labels):
            keys = [(str(at // len(names) + 1), names[at % len(names)]) for at in range(len(free))]
            return _grid(keys, free)
        # An array with the chains last is headed mu.1, tau.1, mu.2, tau.2, but so may vectors be.
        keys = [(chain, name) for name, _, chain in (label.rpartition(".") for label in labels)]
        is_numbered = all(name and chain.isdecimal() for chain, name in keys)
        chains = _grid(keys, free) if is_numbered and len(keys) > 1 else None
        if not chains or keys[0][0] != keys[1][0]:
            return None
        if options.chains != len(chains):
            raise InputError(f"{doubt}. Give --chains {len(chains)} if they are, {remedy}")
        return chains

    def _choose_long_form(self, counter: int | None) -> None:
        """Set `indices`, the columns beside the name that tell its elements apart."""
        assert self.long_form
        usable = ("chain_column", "counter", "delimiter", "decimal", "names")
        self._options.refuse_all_but("a table with a row for each value", *usable)
        self._roles |= dict(zip(self.long_form, ("name", "value"), strict=True))
        named = self._named(programs.COUNTER)
        self.counters = [c for c in (counter, *named) if c is not None and self._whole[c]]
        self._roles |= dict.fromkeys(named, "counter")
        for column in self._free():
            label = self.labels[column]
            # ggmcmc keeps the old names beside the new, and tidybayes leaves unknown chains NA.
            is_unused = label == "ParameterOriginal" or programs.CHAIN.fullmatch(label)
            if is_unused or self._is_row_names(column):
                self._roles[column] = "bookkeeping"
        self.indices = self._free()
        self._roles |= dict.fromkeys(self.indices, "index")

    def name_long_form(self, labels: Sequence[str], rows: Array) -> None:
        refuse_approximations(self._path, labels, ())
        self.names = distinct(_with_statistics(labels, rows), self.notes)
        self.notes[:0] = self._role_notes(labels)

    def _role_notes(self, labels: Sequence[str]) -> list[str]:
        last = self._layout.width - 1  # a delimiter at the end of each row makes no column
        roles = [
            (self.labels[column], role)
            for column, role in sorted(self._roles.items())
            if (column, role) != (last, "empty")
        ]
        return role_notes(self.names, labels, roles)


def long_form(layout: Layout) -> tuple[int, int] | None:
    """The columns of names and of values, in a table that has a row for each value."""
    labels = layout.labels or []
    names, values = (
        [column for column, label in enumerate(labels) if pattern.fullmatch(label)]
        for pattern in programs.LONG_FORM
    )
    names = [column for column in names if column in layout.text_columns]
    values = [column for column in values if column not in layout.text_columns]
    return (names[0], values[0]) if names and values else None


def role_notes(
    names: Sequence[str], labels: Sequence[str] = (), others: Iterable[tuple[str, str]] = ()
) -> list[str]:
    """A note on the columns that are no parameters, if there are any.

    `labels` are the file's own headings for `names`. `others` are (heading, role) for the columns
    that were left out.
    """
    by_role = defaultdict(list)
    for label, role in others:
        by_role[role].append(label)
    known = [name for name in names if name in LOG_DENSITIES or name == "prior"]
    known = list(filter(is_parameter, known)) or known
    density = known[found[0]] if (found := log_density(known)) else None
    for label, name in zip(labels or names, names, strict=True):
        if name == density:
            by_role["log density"].append(label)
        elif not is_parameter(name):
            role = "warm-up" if programs.WARMUP.fullmatch(name) else "sampler statistic"
            by_role[role].append(label)
    parts = [f"{printable(', '.join(each))} ({role})" for role, each in by_role.items()]
    return [f"Not parameters: {'; '.join(parts)}."] if parts else []


def refuse_approximations(path: Path, labels: Sequence[str], comments: Sequence[str]) -> None:
    for label in filter(programs.APPROXIMATION.fullmatch, labels):
        raise InputError(
            f"{path} has the column {label}, so it is from a variational or other approximation. "
            f"Such draws {_NOT_A_CHAIN}. Give the output of an MCMC sampler."
        )
    for found in filter(None, map(programs.OTHER_SAMPLER.match, comments)):
        raise InputError(
            f"{path} is from the {found[1]} sampler. Its points, weighted or not, {_NOT_A_CHAIN}. "
            "Give the output of an MCMC sampler."
        )


def _with_statistics(labels: Sequence[str], rows: Array) -> list[str]:
    """The names, with a sampler's statistics under Stan's.

    A parameter could have one such name, so it takes two signs of one sampler: two of its names, a
    name and `lp`, or its flag of divergences, which counts twice.
    """
    grouped = {
        place: found[1] or found[2]
        for place, label in enumerate(labels)
        if (found := programs.GROUPED_STATISTIC.fullmatch(label))
    }

    def statistics(known: Mapping[str, str]) -> dict[int, str]:
        return {
            place: known[label]
            for place, label in enumerate(labels)
            if label in known and _could_be(known[label], rows[:, place])
        }

    def signs(found: dict[int, str]) -> int:
        telling = [name for at, name in found.items() if labels[at] not in programs.PLAIN_WORDS]
        return len(telling) + sum(["divergent__" in telling, "lp" in labels])

    best = max(map(statistics, programs.STATISTICS.values()), key=signs)
    renamed = best if signs(best) >= 2 and not grouped else {}
    known = programs.STATISTICS["ArviZ"] | ARVIZ_STATISTICS
    renamed |= {place: known.get(name, f"{name}__") for place, name in grouped.items()}
    names, taken = list(labels), set(labels)
    for place in sorted(renamed, key=lambda place: labels[place] in programs.PLAIN_WORDS):
        if renamed[place] not in taken:
            names[place] = renamed[place]
            taken.add(renamed[place])
    return names


def distinct(labels: Sequence[str], notes: list[str]) -> tuple[str, ...]:
    """The labels, with a number added to each that repeats an earlier one."""
    if len(taken := set(labels)) == len(labels):
        return tuple(labels)
    seen: Counter[str] = Counter()
    names = []
    for label in labels:
        seen[label] += 1
        name = label
        while seen[label] > 1 and name in taken:
            name = f"{label} ({seen[label]})" if name == label else name + "'"
        taken.add(name)
        names.append(name)
    if renamed := [name for name, label in zip(names, labels, strict=True) if name != label]:
        notes.append(f"Columns that repeat a name are kept as {listing(renamed)}.")
    return tuple(names)


def _are_whole(rows: Array) -> Mask:
    """For each column, whether it has values and all are integers."""
    missing = np.isnan(rows)
    return np.asarray(((rows == np.round(rows)) | missing).all(axis=0) & ~missing.all(axis=0))


def _is_flag(values: Array) -> bool:
    return bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def _could_be(statistic: str, values: Array) -> bool:
    if statistic in ("divergent__", "tune__", "tuning__"):
        return _is_flag(values)
    return statistic not in ("treedepth__", "n_leapfrog__") or bool(_are_whole(values))


def _uneven(steps: Array) -> int:
    """How many steps are not the usual rise. Some samplers log 1, then 100, 200 and so on."""
    if not len(steps):
        return 0
    usual = np.sort(steps)[len(steps) // 2]
    even = (steps > 0) & np.isclose(steps, usual, rtol=1e-6, atol=0)
    even[0] = steps[0] > 0
    return int(np.count_nonzero(~even))


def _repeated(labels: list[str]) -> list[str] | None:
    """The names, if the labels repeat them for each chain: `a b a b`, `a b a.1 b.1` or `a...3`."""
    labels = [re.sub(r"\.\.\.\d+$", "", label) for label in labels]
    starts = (
        at for at, label in enumerate(labels) if at and label in (labels[0], f"{labels[0]}.1")
    )
    names = labels[: next(starts, len(labels))]
    copies = range(1, len(labels) // len(names))
    numbered = [*names, *(f"{name}.{copy}" for copy in copies for name in names)]
    is_plain = len(names) > 1 and labels == names * (1 + len(copies))
    return names if copies and (is_plain or labels == numbered) else None


def _grid(
    keys: list[tuple[str, str]], columns: list[int]
) -> dict[str, list[tuple[str, int]]] | None:
    """The names and columns of each chain, if every chain has the same names."""
    chains: dict[str, dict[str, int]] = defaultdict(dict)
    for (chain, name), column in zip(keys, columns, strict=True):
        chains[chain][name] = column
    names = list(dict.fromkeys(name for _, name in keys))
    if len(chains) < 2 or not len(set(keys)) == len(keys) == len(chains) * len(names):
        return None
    return {chain: [(name, own[name]) for name in names] for chain, own in chains.items()}
