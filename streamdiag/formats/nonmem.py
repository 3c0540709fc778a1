"""NONMEM's .ext files, which hold a table for each method that it ran."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from streamdiag.formats.options import ReadOptions
from streamdiag.formats.reader import Block, Reader
from streamdiag.formats.tables import TableReader
from streamdiag.model.errors import InputError

NONMEM_TITLE = "TABLE NO."
_FINAL_ESTIMATE = re.compile(r"\s*-1\d{9}\b")  # a row whose iteration is -1000000000 or below


class NonmemReader(Reader):
    """Gives the rows of the last Bayesian table, through a `TableReader`."""

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        super().__init__(path, options)
        self._table: TableReader | None = None
        self._is_in_table = False
        self._titles = 0

    def finish(self, rest: str = "") -> Iterator[Block]:
        if self._table is None:
            raise InputError(
                f"{self.path} has no table of a Bayesian analysis, and NONMEM's other methods "
                "make no chains. Give the .ext file of METHOD=BAYES or METHOD=NUTS."
            )
        yield from self._named(self._table, self._table.finish())
        yield from super().finish(rest if self._is_in_table else "")

    def check(self) -> None:
        if self._table:
            self._table.check()

    def notes(self) -> list[str]:
        notes = [*(self._table.notes() if self._table else ()), *self._notes]
        if self._titles > 1:
            notes.append(
                f"{self.path.name} has {self._titles} tables; the last Bayesian one is used."
            )
        return notes

    def _take(self, first: int, lines: list[str]) -> Iterator[Block]:
        start = 0
        for place, line in enumerate(lines):
            if line.startswith(NONMEM_TITLE) or _FINAL_ESTIMATE.match(line):
                yield from self._pass_on(first + start, lines[start:place])
                start = place + 1
                yield from self._begin_or_end(first + place, line)
        yield from self._pass_on(first + start, lines[start:])

    def _begin_or_end(self, number: int, line: str) -> Iterator[Block]:
        """A title starts a table, and the rows of its final estimates end it."""
        self.finished |= self._is_in_table and number > self.ignored_lines
        self._is_in_table = "bayes" in line.lower()
        if self._is_in_table:
            if self._table:
                yield Block(np.empty((0, 0)), restart=True)
            self._table = TableReader(self.path, replace(self.options, format="nonmem"))
            self.finished = False
        if line.startswith(NONMEM_TITLE):
            self._titles += 1

    def _pass_on(self, first: int, lines: list[str]) -> Iterator[Block]:
        if self._table and self._is_in_table:
            self._table.lines_seen, self._table.ignored_lines = first - 1, self.ignored_lines
            yield from self._named(self._table, self._table.feed(lines))

    def _named(self, table: TableReader, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            self.names = table.names
            yield block
