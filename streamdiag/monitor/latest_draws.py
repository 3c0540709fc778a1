"""What each chain's own latest draws say, in warm-up and after, whatever the others' lengths."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from streamdiag.model.events import Trouble
from streamdiag.model.spec import RunSpec
from streamdiag.model.verdict import Verdict
from streamdiag.monitor.chain_states import ChainState
from streamdiag.monitor.workers import Workers
from streamdiag.store.folder import ChainFiles

log = logging.getLogger(__name__)

_WINDOW = 64
_STATISTICS = {"step_size": "stepsize__", "steps": "n_leapfrog__", "tree_depth": "treedepth__"}


class LatestDraws:
    """All of its state belongs to the socket loop; a worker reads the draws."""

    def __init__(
        self, spec: RunSpec, files: ChainFiles, chains: list[ChainState], workers: Workers
    ) -> None:
        self.figures: dict[int, dict[str, Any]] = {}
        self.busy = False
        self._spec, self._files, self._chains, self._workers = spec, files, chains, workers
        self._read = self._wanted = 0  # draws of all chains together

    def request(self, fresh: bool) -> Callable[[], bool]:
        """An observer is looking. Returns a test of whether the figures are ready for it."""
        wanted = self._wanted = sum(state.total for state in self._chains)
        return lambda: self._read >= wanted or not fresh

    def troubles(self) -> list[Trouble]:
        """The findings that are new."""
        return []

    def advance(self, now: float, limit: int | None, verdict: Verdict | None) -> None:
        """Start a reading if one is due."""
        if self._wanted > self._read and not self.busy:
            self.busy, lengths = True, [(state.warmup, state.draws) for state in self._chains]
            done = partial(self._on_read, sum(map(sum, lengths)))
            self._workers.read(partial(self._reading, lengths), done)

    def _reading(self, lengths: list[tuple[int, int]]) -> dict[int, dict[str, float]]:
        columns = {key: self._spec.statistic(name) for key, name in _STATISTICS.items()}
        known = {key: column for key, column in columns.items() if column is not None}
        figures = {}
        for chain, (warmup, draws) in enumerate(lengths):
            if known and (latest := range(draws or warmup)[-_WINDOW:]):
                values = self._files.chain_columns(
                    chain, not draws, latest, np.array([*known.values()])
                )
                figures[chain] = dict(zip(known, values.mean(axis=0).tolist(), strict=True))
        return figures

    def _on_read(self, total: int, outcome: Future[dict[int, dict[str, float]]]) -> None:
        self.busy, self._read = False, total
        if error := outcome.exception():
            log.warning("Cannot read the latest draws of run %s: %s", self._spec.name, error)
        else:
            self.figures = outcome.result()
