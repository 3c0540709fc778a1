"""What is known of a run beyond the draws that the rule has judged.

That is each chain's latest draws, in warm-up and after; how fast they arrive; and the draws stored
after a pass. What is found here depends on the clock, so it is shown but is in no verdict.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamdiag.model.events import Trouble
from streamdiag.model.finding import Finding
from streamdiag.model.spec import RunSpec
from streamdiag.model.verdict import Verdict
from streamdiag.monitor.chain_states import ChainState
from streamdiag.monitor.speeds import Arrivals, Mark, compared_speeds
from streamdiag.monitor.workers import Workers
from streamdiag.store.folder import ChainFiles

if TYPE_CHECKING:
    from streamdiag.tracking.latest_findings import ChainReader

log = logging.getLogger(__name__)

_MOST_READ, _MOST_TIMED = 1024, 256  # chains; so many run in step, and have one speed
_MARK_SECONDS = 0.1
_READ_SECONDS, _UNWATCHED_SECONDS = 0.25, 2.0  # the least time between two readings
_DUTY = 100  # readings take at most one part in this of the time
_LONGEST_PAUSE = 10.0  # a first reading's cost says little about the next


class Reading(NamedTuple):
    reader: ChainReader
    figures: dict[int, dict[str, Any]]
    findings: list[Finding]
    troubles: list[Trouble]
    seconds: float


class ReadingJob(NamedTuple):
    """The run as it was when the job began. The reader is the job's alone until it returns."""

    spec: RunSpec
    files: ChainFiles
    reader: ChainReader | None
    lengths: list[tuple[int, int]]  # in warm-up and after
    running: list[bool]
    arrivals: list[Arrivals]
    loaded_at: float
    verdict: Verdict | None

    def read(self) -> Reading:
        from streamdiag.tracking.diagnosis import EARLIEST
        from streamdiag.tracking.latest_findings import ChainReader, Length

        began = time.thread_time()
        reader = self.reader or ChainReader(self.spec, self.files.chain_columns)
        lengths = [Length(*length) for length in self.lengths[:_MOST_READ]]
        figures = {
            chain: reader.figures(chain, length, finished=bool(self.verdict))
            for chain, length in enumerate(lengths)
        }
        common, announced = min(draws for _, draws in self.lengths), []
        if self.verdict:
            findings = self._refuted(self.verdict, common)
        else:
            # From that length on the tracker looks for the same. What it will find in any case
            # is left for it to announce, at a length that does not depend on the clock.
            findings = reader.findings(lengths) if common < EARLIEST else []
            announced = [
                f for f in findings if any(_began_in_warmup(f, *lengths[c]) for c in f.chains)
            ]
            if all(finding.kind != "slow_chain" for finding in findings):
                late = self._late({chain for finding in findings for chain in finding.chains})
                findings, announced = findings + late, announced + late
        troubles = [Trouble.of(each, sum(self.lengths[each.chains[0]])) for each in announced]
        return Reading(reader, figures, findings, troubles, time.thread_time() - began)

    def _refuted(self, verdict: Verdict, stored: int) -> list[Finding]:
        from streamdiag.tracking.refutation import refutation

        kept = range(verdict.burn_in, verdict.draws)
        found = refutation(self.spec, self.files, kept, stored) if verdict.passed else None
        return [found] if found else []

    def _late(self, stuck: set[int]) -> list[Finding]:
        from streamdiag.tracking.sampler_findings import lagging

        def find(speeds: list[float]) -> Finding | None:
            return lagging(np.array(speeds), "a speed of {} draws a second", is_low=True)

        speeds = [
            compared_speeds(self.arrivals, chain, self.loaded_at)
            if self.running[chain] and chain not in stuck
            else None
            for chain in range(len(self.arrivals))
        ]
        late = {chain: pair for chain, pair in enumerate(speeds) if pair and find([*pair])}
        if not late:
            return []
        # One sentence for them all: the other places, at least half, hold the usual speed.
        usual = min(pair.others for pair in late.values())
        figures = [late[c].own if c in late else usual for c in range(len(speeds) + len(late))]
        return [finding] if (finding := find(figures)) else []


def _began_in_warmup(finding: Finding, warmup: int, draws: int) -> bool:
    """Warm-up sets the step size, but a chain may stick at any time."""
    return warmup > 0 and not (draws and finding.kind == "stuck")


class LatestDraws:
    """All of its state belongs to the socket loop; a worker reads the draws."""

    def __init__(
        self, spec: RunSpec, files: ChainFiles, chains: list[ChainState], workers: Workers
    ) -> None:
        self.figures: dict[int, dict[str, Any]] = {}  # for each chain, by `ChainStatus`'s fields
        self.findings: list[Finding] = []
        self.verdict: Verdict | None = None  # the one that the findings knew of
        self.busy = False
        self._spec, self._files, self._chains, self._workers = spec, files, chains, workers
        self._reader: ChainReader | None = None
        self._troubles: list[Trouble] = []
        self._arrivals = [Arrivals()] * (len(chains) if 1 < len(chains) <= _MOST_TIMED else 0)
        self._loaded_at = self._mark_at = self._read_at = time.monotonic()
        self._pause = 0.0
        self._seen: tuple[object, ...] = ()  # the state of the run at the last reading
        # Requests are numbered. A reading answers those made before it began.
        self._asked = self._urgent = self._answered = 0

    def request(self, fresh: bool) -> Callable[[], bool]:
        """An observer is looking. Returns a test of whether the figures are ready for it."""
        self._asked = number = self._asked + 1
        if not fresh and self._seen:
            return lambda: True
        self._urgent = number
        return lambda: self._answered >= number

    def set_spec(self, spec: RunSpec) -> None:
        """The rule has changed, and with it perhaps the parameters that are judged."""
        self._spec, self._reader, self._seen = spec, None, ()
        self.findings, self._troubles = [], []

    def troubles(self) -> list[Trouble]:
        """The events for the findings that hold. The journal takes each only once."""
        return self._troubles

    def advance(self, now: float, limit: int | None, verdict: Verdict | None) -> None:
        """Note what has arrived, and start a reading if one is due."""
        if now >= self._mark_at and not verdict:
            self._mark_at = now + _MARK_SECONDS
            self._note_arrivals()
        if self.busy or not self._is_due(now, verdict):
            return
        lengths = [(state.warmup, state.draws) for state in self._chains]
        running = [not state.finished(limit) for state in self._chains]
        state, self._read_at = (lengths, running, verdict), now
        if state == self._seen or not any(map(any, lengths)):
            self._answered = self._asked
            return
        arrivals = list(self._arrivals)
        reader, self._reader, self.busy = self._reader, None, True
        job = ReadingJob(
            self._spec, self._files, reader, lengths, running, arrivals, self._loaded_at, verdict
        )
        self._workers.read(job.read, partial(self._on_read, job.spec, state, self._asked, verdict))

    def _note_arrivals(self) -> None:
        for chain, (arrivals, state) in enumerate(zip(self._arrivals, self._chains, strict=False)):
            if state.total > (arrivals.latest[-1].total if arrivals.latest else 0):
                self._arrivals[chain] = arrivals.plus(Mark(state.last_grew, state.total))

    def _is_due(self, now: float, verdict: Verdict | None) -> bool:
        is_watched = self._asked > self._answered
        is_early = not (verdict or self._chains[0].draws)
        least = _READ_SECONDS if is_watched or is_early else _UNWATCHED_SECONDS
        return self._urgent > self._answered or now - self._read_at >= max(least, self._pause)

    def _on_read(
        self,
        spec: RunSpec,
        state: tuple[object, ...],
        asked: int,
        verdict: Verdict | None,
        outcome: Future[Reading],
    ) -> None:
        self.busy = False
        if spec is not self._spec:
            return
        self._seen, self._answered = state, asked
        if error := outcome.exception():
            log.error("Cannot read the latest draws of run %r", self._spec.name, exc_info=error)
            self._pause = _LONGEST_PAUSE
            return
        self._reader, self.figures, self.findings, self._troubles, seconds = outcome.result()
        self.verdict, self._pause = verdict, min(_DUTY * seconds, _LONGEST_PAUSE)
