"""Draws that are read before the run can start. They wait on disk, as they may be many."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from streamdiag.readers.base import Block


class Backlog:
    """One file's blocks."""

    def __init__(self) -> None:
        self.draws: Counter[str] = Counter()  # after warm-up, by chain
        self._kinds: list[tuple[str, bool]] = []
        self._spool = tempfile.SpooledTemporaryFile(1 << 22)  # noqa: SIM115

    def add(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.restart:
                self.draws.clear()
                self._kinds.clear()
                self._spool.seek(0)
            else:
                self.draws[block.chain] += 0 if block.warmup else len(block.values)
                self._kinds.append((block.chain, block.warmup))
                np.save(self._spool, block.values)

    def drain(self) -> Iterator[Block]:
        with self._spool:
            self._spool.seek(0)
            for chain, warmup in self._kinds:
                yield Block(np.load(self._spool), chain, warmup)
