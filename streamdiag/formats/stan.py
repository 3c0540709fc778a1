"""Stan CSV, as CmdStan and RStan write it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from streamdiag.formats.base import Block, TableReader
from streamdiag.formats.cells import Dialect, is_comment
from streamdiag.formats.layout import Layout, Line, content, damaged
from streamdiag.formats.table import Table
from streamdiag.model.draws import Array

SETTING = re.compile(r'"?#\s*(\w+)\s*=\s*([^\s,;"]*)')
ADAPTED = "Adaptation terminated"
TIMING = "Elapsed Time"
_NOT_MCMC = ("optimize", "optim", "variational", "pathfinder", "laplace", "diagnose", "log_prob")


def bracketed(label: str) -> str:
    """`theta.1.2` is `theta[1,2]`."""
    return re.sub(r"(?:\.\d+)+", lambda found: f"[{found[0][1:].replace('.', ',')}]", label)


class StanReader(TableReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.settings: dict[str, str] = {}
        self._warmup_left = 0
        self._draws = 0

    def _is_ready(self) -> bool:
        return self._as_written() is not None or super()._is_ready()

    def _layout(self) -> Layout | None:
        # A file that a spreadsheet saved again needs the general search.
        return self._as_written() or super()._layout()

    def _as_written(self) -> Layout | None:
        for header in content(self._held)[:1]:
            if re.fullmatch(r"lp__(,[\w.:]+)+", header.text):
                labels = header.text.split(",")
                return Layout(Dialect(), len(labels), labels, header)
        return None

    def _open(self, layout: Layout) -> Table:
        if layout.labels is None:
            cause = "the header of column names is missing. Restore it from another chain's file."
            raise damaged(self.path, content(self._held)[0].number, cause)
        for line in self._held[: layout.header.number]:
            if is_comment(line.text) and (found := SETTING.match(line.text)):
                self.settings.setdefault(found[1], found[2])
                if found[1] == "method" and found[2] in _NOT_MCMC:
                    cause = f"Stan's {found[2]} method makes no chains. Give the output of sample."
                    raise damaged(self.path, line.number, cause)
        self._columns = [column for column, label in enumerate(layout.labels) if label]
        self._name([bracketed(layout.labels[column]) for column in self._columns])
        # Without a step size the sampler is fixed_param, which has no warm-up whatever is set.
        if "stepsize__" in layout.labels:
            self._warmup_left = self._saved_warmup()
        return Table(self.path, layout._replace(text_columns=frozenset()))

    def _saved_warmup(self) -> int:
        from_rstan = "warmup" in self.settings
        if self.settings.get("save_warmup", "1" if from_rstan else "0") not in ("1", "true"):
            return 0
        length = self.settings.get("warmup" if from_rstan else "num_warmup", "")
        thin = self.settings.get("thin", "1")
        if not (length.isdecimal() and thin.isdecimal() and int(thin)):
            return 1 << 62  # until the marker
        return -(-int(length) // int(thin))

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
        elif TIMING in line.text and line.number > self.ignored_lines:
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
