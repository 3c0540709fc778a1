"""The work on a run that is done off the socket loop: tracking, checks and running figures.

The tracker is imported late, so that a monitor answers before numba has loaded.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from streamdiag.model.draws import Array
from streamdiag.model.events import VerdictReached
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import RuleProgress
from streamdiag.model.verdict import Blocker, Status
from streamdiag.stats.checkpoints import next_checkpoint
from streamdiag.store import cache
from streamdiag.store.chains import ChainFiles
from streamdiag.store.folder import RunFolder
from streamdiag.store.journal import Journal

if TYPE_CHECKING:
    from streamdiag.tracking.tracker import Tracker

_TABLES = ("figures", "chain-figures")
_REFRESH_SECONDS = 0.5
_MOST_SECONDS_A_SERIES = 1e-5
_REFRESH_DUTY = 20  # running figures take at most one part in this of the time


class Ending(NamedTuple):
    """An end by the clock or by a person, and the chains as they were at that moment."""

    status: Status
    counts: list[int]
    caps: list[int]
    blockers: list[Blocker]


class Figures(NamedTuple):
    standing: RuleProgress
    table: dict[str, Array]
    chains: dict[str, Array]


class Judging:
    def __init__(
        self, folder: RunFolder, spec: RunSpec, files: ChainFiles, journal: Journal
    ) -> None:
        self.verdict = journal.verdict
        self.release: int | None = None
        self.busy = self.cancelled = self.hurried = False
        self.problem: str | None = None
        self.retry_at = 0.0
        self._folder, self._spec, self._files, self._journal = folder, spec, files, journal
        self._tracker: Tracker | None = None
        self._seen = self._lead_seen = 0
        self._refresh_at = 0.0
        standing = cache.load(folder, "standing", RuleProgress) or RuleProgress()
        tables = [cache.load_table(folder, name) if self.verdict else None for name in _TABLES]
        self.figures = Figures(standing, tables[0] or {}, tables[1] or {})

    @property
    def final(self) -> bool:
        """Whether the figures are those of the verdict."""
        if not self.verdict or self._tracker:
            return False
        standing, table, chains = self.figures
        whole = bool(table and chains) and standing.judged == self.verdict.draws
        return whole or not self.verdict.draws

    def due(self, counts: list[int], limit: int | None, now: float) -> bool:
        """Whether a checkpoint, the limit or a refresh of the figures has come."""
        common = min(counts)
        if common >= next_checkpoint(self._seen) or (limit is not None and common >= limit):
            return True
        if self._spec.sequential and counts[0] >= next_checkpoint(self._lead_seen):
            return True
        return common > self.shown and (self.hurried or now >= self._refresh_at)

    @property
    def shown(self) -> int:
        return self.figures.standing.judged if self.figures.table else 0

    def advance(
        self,
        counts: list[int],
        caps: list[int],
        ending: Ending | None,
        announce: Callable[[], None],
    ) -> None:
        """Judge the draws up to `counts`. `announce` tells the socket loop that there is news."""
        from streamdiag.tracking.tracker import Tracker

        tracker = self._tracker = self._tracker or Tracker(self._spec, self._files)
        if self.verdict:
            tracker.absorb(self.verdict.draws)
        else:
            while not self.cancelled and tracker.step(counts, caps) and not tracker.verdict:
                self._relay(tracker, announce)
                if time.monotonic() >= self._refresh_at and tracker.accumulator.count < min(counts):
                    self._refresh(tracker)
            if self.cancelled:
                return
            if ending and not tracker.verdict:
                tracker.finish(ending.status, ending.blockers)
            self._relay(tracker, announce)
        self._seen, self._lead_seen = min(counts), counts[0]
        if self.verdict or self.hurried or time.monotonic() >= self._refresh_at:
            self._refresh(tracker)
        if self.verdict:
            cache.save(self._folder, "standing", self.figures.standing)
            for name, table in zip(_TABLES, self.figures[1:], strict=True):
                cache.save_table(self._folder, name, table)
            self._tracker = None

    def fail(self, problem: str, retry_at: float) -> None:
        """A tracker that was interrupted may be in any state, so the next turn starts afresh."""
        self.problem, self.retry_at = problem, retry_at
        self._tracker, self._seen, self._lead_seen = None, 0, 0

    def _relay(self, tracker: "Tracker", announce: Callable[[], None]) -> None:
        if not (tracker.events or tracker.verdict or tracker.release != self.release):
            return
        self.release = tracker.release
        if verdict := tracker.verdict:
            self._files.sync()
            tracker.events.append(VerdictReached(verdict=verdict, message=verdict.headline))
        self._journal.add(tracker.events, durable=bool(verdict))
        tracker.events.clear()
        self.verdict = verdict
        announce()

    def _refresh(self, tracker: "Tracker") -> None:
        from streamdiag.tracking.progress import running_figures

        self.hurried = False
        if tracker.accumulator.count > self.shown or (self.verdict and self.verdict.draws):
            began = time.monotonic()
            burn_in = self.verdict.burn_in if self.verdict else None
            running = running_figures(tracker, self.figures.standing.history, burn_in)
            self.figures = Figures(*running)
            # Loading or compiling kernels can take seconds, and says nothing of later costs.
            cost = min(
                time.monotonic() - began, _MOST_SECONDS_A_SERIES * tracker.accumulator.first.size
            )
            self._refresh_at = time.monotonic() + max(_REFRESH_SECONDS, _REFRESH_DUTY * cost)
