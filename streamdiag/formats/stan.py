"""Stan CSV, as CmdStan and RStan write it, and mended copies of an interrupted run."""

import io
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from streamdiag.formats.delimited import (
    CHUNK,
    Dialect,
    Layout,
    Line,
    Lines,
    RowParser,
    damaged,
    is_comment,
    is_content,
)
from streamdiag.formats.options import ReadOptions
from streamdiag.formats.paths import (
    check_distinct,
    check_free,
    members,
    opened,
    staged,
    uncompressed,
)
from streamdiag.formats.reader import Block, RowReader
from streamdiag.formats.roles import distinct, refuse_approximations, role_notes
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError
from streamdiag.model.names import stan_name

_SETTING = re.compile(r'"?#\s*(\w+)\s*=\s*([^\s,;"]*)')
ADAPTED = "Adaptation terminated"
_TIMING = "Elapsed Time"
_NOT_MCMC = ("optimize", "optim", "variational", "pathfinder", "laplace", "diagnose", "log_prob")
_FOOTER = (
    "# \n#  Elapsed Time: 0 seconds (Warm-up)\n"
    "#                0 seconds (Sampling)\n#                0 seconds (Total)\n# \n"
)
_INDENTED_SETTING = re.compile(r"#( +)(\w+)(?: = ?(.*?))?(?: ?\(Default\))?\s*")
_TEXT_SETTINGS = re.compile(r"stan_\w+|model_name|init|\w*file|stancflags")


def is_stan(line: str) -> bool:
    """Whether this is a comment that only Stan writes."""
    return ("stan_version_major" in line or ADAPTED in line) and is_comment(line)


class StanReader(RowReader):
    """One chain. The opening comments say how many of its first rows are warm-up."""

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        super().__init__(path, options)
        self.options.refuse_all_but("Stan's files", "delimiter", "decimal")
        self.settings: dict[str, str] = {}
        self.is_saved_again = (
            False  # by a spreadsheet or by hand, in a form that Stan's tools refuse
        )
        self._warmup_left = 0
        self._draws = 0

    def _layout(self, line: Line) -> Layout | None:
        if not self._search.content and re.fullmatch(r"lp__(,[\w.:]+)+", line.text):
            labels = line.text.split(",")
            return Layout(Dialect(), len(labels), labels, line)
        return super()._layout(line)  # a spreadsheet may have saved the file again

    def _open(self, layout: Layout) -> RowParser:
        if layout.labels is None:
            cause = "the header of column names is missing. Restore it from another chain's file."
            raise damaged(self.path, self._search.content[0].number, cause)
        for line in self._held[: layout.header.number]:
            if is_comment(line.text) and (found := _SETTING.match(line.text)):
                self.settings.setdefault(found[1], found[2])
                if found[1] == "method" and found[2] in _NOT_MCMC:
                    cause = f"Stan's {found[2]} method makes no chains. Give the output of sample."
                    raise damaged(self.path, line.number, cause)
        above = [line.text for line in self._held[: layout.header.number - 1]]
        self.is_saved_again = layout.dialect != Dialect() or any(
            is_content(text) or (is_stan(text) and text.endswith(",")) for text in above
        )
        self.most_draws = self._planned_draws()
        self.max_treedepth = self._count("max_depth") or self._count("max_treedepth") or None
        self._columns = [column for column, label in enumerate(layout.labels) if label]
        refuse_approximations(self.path, layout.labels, ())
        names = [stan_name(layout.labels[column]) for column in self._columns]
        self._notes += role_notes(names)
        self.names = distinct(names, self._notes)
        # Without a step size the sampler is fixed_param, which has no warm-up whatever is set.
        if "stepsize__" in layout.labels:
            self._warmup_left = self._saved_warmup()
        return RowParser(self.path, layout._replace(text_columns=frozenset()))

    def _count(self, setting: str) -> int | None:
        text = self.settings.get(setting, "")
        return int(text) if text.isdecimal() else None

    def _rows_of(self, iterations: int | None) -> int | None:
        """How many rows thinning leaves; None if the settings do not say."""
        thin = self._count("thin") if "thin" in self.settings else 1
        return math.ceil(iterations / thin) if iterations is not None and thin else None

    def _planned_draws(self) -> int | None:
        total, warmup = self._count("iter"), self._count("warmup")  # RStan's
        if total is not None and warmup is not None and total > warmup:
            return self._rows_of(total - warmup)
        return self._rows_of(self._count("num_samples"))

    def _saved_warmup(self) -> int:
        from_rstan = "warmup" in self.settings
        if self.settings.get("save_warmup", "1" if from_rstan else "0") not in ("1", "true"):
            return 0
        rows = self._rows_of(self._count("warmup" if from_rstan else "num_warmup"))
        return sys.maxsize if rows is None else rows  # then only the comment ADAPTED ends it

    def _comment(self, line: Line) -> None:
        if ADAPTED in line.text:
            if self._draws:
                raise damaged(
                    self.path,
                    line.number,
                    f"warm-up ends here, but the settings at the top make {self._draws:,} of the "
                    "rows above draws. Restore Stan's opening comments, or delete those rows.",
                )
            self._warmup_left = 0
        elif _TIMING in line.text and line.number > self.ignored_lines:
            self.finished = True

    def _header_again(self, line: Line) -> None:
        cause = "a second Stan run starts here. Give each chain its own file."
        raise damaged(self.path, line.number, cause)

    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        if len(self._columns) < values.shape[1]:
            values = values[:, self._columns]
        warmup = min(self._warmup_left, len(values))
        self._warmup_left -= warmup
        self._draws += len(values) - warmup
        if warmup:
            yield Block(values[:warmup], warmup=True)
        if warmup < len(values):
            yield Block(values[warmup:])


class _CountedFile(NamedTuple):
    path: Path
    settings: dict[str, str]
    warmup: int  # rows
    draws: int


def mend_stan(
    paths: Sequence[Path],
    folder: Path,
    *,
    burn_in: int = 0,
    draws: int | None = None,
    force: bool = False,
) -> list[Path]:
    """Write draws [burn_in, draws) of each file, by default all that they share, into `folder`.

    Each copy gets a footer, and CmdStan's config and metric JSON beside it. Returns the CSV files.
    """
    check_distinct(paths)
    chains = [_count_rows(member) for path in paths for member in members(path)]
    shortest = min(chains, key=lambda chain: chain.draws)
    stop = shortest.draws if draws is None else draws
    if not 0 <= burn_in < stop <= shortest.draws:
        raise InputError(
            f"{shortest.path} has {shortest.draws:,} draws after warm-up, so draws {burn_in:,} to "
            f"{stop:,} cannot be kept. Ask for a range that every file has."
        )
    ids = [chain.settings.get("id", "") for chain in chains]
    if len(set(ids)) < len(ids) or not all(re.fullmatch(r"[1-9]\d*", each) for each in ids):
        ids = [str(number) for number in range(1, len(ids) + 1)]
    # cmdstanpy finds a fit's chains by this pattern of names.
    base = re.sub(r"[-_.]?\d+$", "", uncompressed(chains[0].path).stem) or "chain"
    copies = [folder / f"{base}_{each}.csv" for each in ids]
    if any(folder.exists() and folder.samefile(path.parent) for path in paths):
        raise InputError(f"{folder} holds the files being read. Choose another folder for --out.")
    for copy in copies:
        for target in (copy, _beside(copy, "config"), _beside(copy, "metric")):
            check_free(target, paths, force=force)
    with staged(folder) as scratch:
        for chain, copy, chain_id in zip(chains, copies, ids, strict=True):
            try:
                _mend(chain, scratch / copy.name, chain_id, burn_in, stop)
            except ValueError as error:
                cause = f"has a damaged setting or metric in its comments ({error})"
                raise _cannot_mend(chain.path, cause) from None
    return copies


def mend_in_place(paths: Sequence[Path], burn_in: int, draws: int, *, warmup: bool) -> None:
    """Cut one fit's files to draws [burn_in, draws), with or without their saved warm-up.

    The caller has read those draws, so they are not parsed again.
    """
    with staged(paths[0].parent) as scratch:
        for path in paths:
            chain = _count_rows(path, whole=False)
            chain_id = chain.settings["id"]
            _mend(chain, scratch / chain.path.name, chain_id, burn_in, draws, warmup=warmup)


def _beside(path: Path, kind: str) -> Path:
    return path.with_name(f"{path.stem}_{kind}.json")


def _cannot_mend(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} {cause}, so it cannot be mended. Give the files as Stan wrote them, or an --out "
        "that ends in .nc or .csv."
    )


def _count_rows(path: Path, *, whole: bool = True) -> _CountedFile:
    """Parse every row, so that no damaged one is copied. Without `whole`, stop after warm-up."""
    reader, warmup, draws = StanReader(path), 0, 0
    for lines in Lines(path).read(CHUNK if whole else 1 << 16):
        if not (reader.lines_seen or any(map(is_stan, lines))):
            break
        for block in reader.feed(lines):
            warmup += len(block.values) if block.warmup else 0
            draws += 0 if block.warmup else len(block.values)
        if draws and not whole:
            break
    if not reader.settings:
        raise _cannot_mend(path, "is not a file that Stan wrote")
    if reader.is_saved_again:
        raise _cannot_mend(path, "has been saved again by another program")
    return _CountedFile(path, reader.settings, warmup, draws)


def _mend(
    chain: _CountedFile, copy: Path, chain_id: str, burn_in: int, stop: int, *, warmup: bool = True
) -> None:
    settings = chain.settings
    iterations = (stop - burn_in) * int(settings.get("thin", 1))
    changes = {"num_samples": iterations, "num_chains": 1, "id": chain_id}
    if not warmup:
        changes["save_warmup"] = "false"
    if "iter" in settings:
        changes["iter"] = int(settings.get("warmup", 0)) + iterations
    opening: list[str] = []
    adaptation: list[str] = []
    # Draws are numbered from 0, so the rows of warm-up and the header have negative numbers.
    header = -chain.warmup - 1
    row = header - 1
    with (
        opened(chain.path) as file,
        io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as source,
        copy.open("w", encoding="utf-8", errors="surrogateescape") as target,
    ):
        footer = _FOOTER
        for line in source:
            if _TIMING in line and is_comment(line):
                timing = line + source.read()
                footer = f"# \n{timing.strip()}\n" if "(Total)\n#" in timing else footer
            elif is_comment(line) and row < header:
                opening.append(_changed(line, changes))
                target.write(opening[-1])
            elif is_comment(line) and row < 0:
                adaptation.append(line)
                target.write(line)
            elif is_content(line):
                row += 1
                if burn_in <= row < stop or row == header or (warmup and row < 0):
                    target.write(line)
        target.write(footer)
    if "num_samples" in settings:  # only CmdStan writes JSON beside its draws
        config = _config(opening)
        config.setdefault("output", {})["file"] = copy.name
        _beside(copy, "config").write_text(json.dumps(config, indent=2))
        if metric := metric_in(adaptation, settings.get("metric", "diag_e")):
            _beside(copy, "metric").write_text(json.dumps(metric))


def _changed(line: str, changes: dict[str, Any]) -> str:
    found = re.match(r"#\s*(\w+)\s*=\s*", line)
    return f"{found[0]}{changes[found[1]]}\n" if found and found[1] in changes else line


def _config(opening: list[str]) -> dict[str, Any]:
    """CmdStan's config JSON is the tree that the opening comments show by indentation."""
    found = [match for line in opening if (match := _INDENTED_SETTING.fullmatch(line))]
    root: dict[str, Any] = {}
    branches = [(0, root)]
    for setting, following in zip_longest(found, found[1:]):
        depth, text = len(setting[1]), setting[3]
        key = re.sub(r"^stan_version_(\w+)", r"stan_\1_version", setting[2])
        key = "model_name" if key == "model" else key
        while branches[-1][0] >= depth:
            branches.pop()
        parent = branches[-1][1]
        if text is None or key == "metric" or (following and len(following[1]) > depth):
            parent[key] = {} if text is None else {"value": text}
            branches.append((depth, parent[key]))
        else:
            is_number = re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?", text)
            parent[key] = (
                json.loads(text) if is_number and not _TEXT_SETTINGS.fullmatch(key) else text
            )
    return root


def metric_in(adaptation: list[str], kind: str) -> dict[str, Any] | None:
    """CmdStan's metric JSON, from the comments that follow warm-up."""
    steps = re.findall(r"Step size = (\S+)", "".join(adaptation))
    if not steps:
        return None
    rows = list(_numbers(adaptation))
    inverse = rows if kind == "dense_e" else [value for row in rows for value in row]
    return {"stepsize": float(steps[0]), "metric_type": kind, "inv_metric": inverse}


def _numbers(comments: list[str]) -> Iterator[list[float]]:
    for line in comments:
        if re.match(r"#\s*-?\d", line):
            yield [float(cell) for cell in line[1:].split(",")]
