"""A run as the monitor holds it. All of its state belongs to the socket loop.

A run has at most one tracking job and one sync at a time. A verdict takes these steps, and each is
tried again until it succeeds:

1. a tracking job returns it, and it is held in memory;
2. a sync that began after that has put its draws on the disk, and its event is written;
3. a sync that began after that has put its event on the disk, and it is published.
"""

import contextlib
import logging
import time
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from streamdiag.model.events import Event, RunStarted, VerdictReached
from streamdiag.model.text import duration, plural, printable
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker, Status, Verdict
from streamdiag.monitor.chain_states import ChainStates, QuietChains, chain_started
from streamdiag.monitor.latest_draws import LatestDraws
from streamdiag.monitor.sockets import Peer
from streamdiag.monitor.workers import RunFigures, TrackingJob, TrackingResult, Workers
from streamdiag.stats.checkpoints import next_checkpoint
from streamdiag.store.folder import ChainFiles, Journal, RunFolder, Unsynced
from streamdiag.wire.messages import Ack, Refusal

if TYPE_CHECKING:
    from streamdiag.tracking.tracker import Tracker

log = logging.getLogger(__name__)

_RESEND_GRACE = 5.0  # seconds in which samplers deliver what they made while the monitor was away
_SYNC_SECONDS = 5.0
_EARLY_SYNC_BYTES = 16 << 20  # leaves little for the sync that a verdict waits on
_SYNC_RETRY_SECONDS = 1.0
_TRACKING_RETRY_SECONDS = 30.0


class Ending(NamedTuple):
    """An end by the clock or by a person, and the chains as they were at that moment."""

    status: Status
    blockers: tuple[Blocker, ...]
    counts: tuple[int, ...]
    caps: tuple[int, ...]


class ServedRun:
    def __init__(self, folder: RunFolder, workers: Workers, patience: float, adopt: bool) -> None:
        """Load a run. An unfinished one is judged here if `adopt` and no other monitor has it."""
        self.folder = folder
        self.label, self.spec = folder.label(), folder.spec()
        self.loaded_at = self.asked_at = now = time.monotonic()
        self.owned = adopt and folder.lock()  # first, or the files could grow after they are read
        try:
            self.journal = Journal(folder)
            self.files = ChainFiles(folder, len(self.spec.names))
            self.states = ChainStates(self.spec.chains, self.files, self.journal, now)
        except BaseException:
            folder.unlock()
            raise
        self.quiet = QuietChains(self.spec, self.states.chains, patience)
        self.latest = LatestDraws(self.spec, self.files, self.states.chains, workers)
        self.figures = RunFigures.load(folder, finished=bool(self.verdict))
        self.has_final_figures = bool(self.verdict and self.verdict.draws == self.figures.draws)
        self.samplers: dict[Peer, float] = {}  # whom to tell of a stop, and when each last called
        self.ending: Ending | None = None
        self.decided = bool(self.verdict or self.journal.unsynced_verdict)  # published or not
        self.disk_full = False
        self.tracking_problem: str | None = None
        self.wanted = 0  # draws that an observer is waiting to see in the figures
        self.bytes_since_sync = 0
        self._workers = workers
        self._tracker: Tracker | None = None  # None while a job has it
        self._tracking = self._syncing = self._unloaded = False
        self._tracked: tuple[int, ...] | None = (0,)  # the counts judged; None if partway
        self._release: int | None = None  # the length that the first of sequential chains has set
        self._held: tuple[Event, ...] = ()  # a verdict's events, until its draws are synced
        self._sync_error: BaseException | None = None
        self._synced_at = self._refresh_at = self._retry_tracking_at = now
        self._announced = (False, self.limit)
        self._grace_until = now + _RESEND_GRACE if self.journal.events else now
        if self.verdict:
            folder.unlock()
        elif self.owned:
            self.files.recover(self.spec.chains)
            self.journal.recover()
            # A crash may have come between a chain's first draw and its event.
            begun = [chain for chain, state in enumerate(self.states.chains) if state.total]
            chains = plural(self.spec.chains, "chain")
            message = f"Run {printable(self.spec.name)} started, with {chains}."
            self.journal.add([RunStarted(message=message), *map(chain_started, begun)])

    @property
    def verdict(self) -> Verdict | None:
        """The published verdict."""
        return self.journal.verdict

    @property
    def live(self) -> bool:
        return self.owned and not self.verdict

    @property
    def busy(self) -> bool:
        return self._tracking or self._syncing or self.latest.busy

    @property
    def write_error(self) -> BaseException | None:
        return self.journal.error or self._sync_error

    @property
    def limit(self) -> int | None:
        caps = self.spec.rule.max_draws, self._release, self.states.cap
        return min((cap for cap in caps if cap is not None), default=None)

    @property
    def seconds_left(self) -> float | None:
        most = self.spec.rule.max_time
        return None if most is None else max(0.0, self.label.started + most - time.time())

    def orders(self, reply_to: int = 0) -> Ack:
        """Every acknowledgement repeats the stop, so a lost one costs only a delay."""
        stop = bool(self.verdict or self.ending)
        notice = None if stop else self.quiet.notice
        return Ack(
            id=reply_to, stop=stop, limit=self.limit, seconds_left=self.seconds_left, notice=notice
        )

    def absences(self) -> list[Blocker]:
        """Chains that hold back the common length by sending nothing."""
        found = []
        for chain, state in enumerate(self.states.chains):
            if trouble := self.quiet.troubles.get(chain):
                found.append(Blocker(condition=trouble.kind, chain=chain, message=trouble.message))
            elif not state.total:
                message = f"Chain {chain} has not started."
                found.append(Blocker(condition="never_started", chain=chain, message=message))
        return found[:MOST_BLOCKERS]

    def end(self, status: Status, *blockers: Blocker) -> None:
        """Stop the samplers. The verdict is on the draws stored by now."""
        if not self.ending:
            counts = tuple(self.states.counts())
            self.ending = Ending(status, (*blockers, *self.absences()), counts, self._caps())

    def tick(self, now: float) -> None:
        """Act on the passing of time."""
        self.journal.add([])  # writes any events that are waiting
        if self.decided or self.ending or not self.owned:
            return
        if not self.disk_full:
            self.journal.add([*self.quiet.check(now, self.limit), *self.latest.troubles()])
        if self.seconds_left == 0 and now >= self._grace_until:
            most = self.spec.rule.max_time
            message = f"The run has used its max_time of {duration(most)}."
            spent = Blocker(condition="max_time", value=most, target=most, message=message)
            self.end("out_of_budget", spent)

    def advance(self, now: float) -> None:
        """Act on whatever has changed: tell the samplers, and start the work that is due."""
        if self._unloaded:
            return
        if (news := (bool(self.verdict or self.ending), self.limit)) != self._announced:
            self._announced = news
            for sampler in self.samplers:
                sampler.send(self.orders())
        if not self._tracking and now >= self._retry_tracking_at:
            self._start_tracking(now)
        if not self._syncing and self._sync_is_due(now):
            self._start_sync(now)
        self.latest.advance(now, self.limit, self.verdict)

    def unload(self) -> None:
        """Let the run go. A job that is still running has no effect."""
        self._unloaded = True
        self.folder.unlock()

    def sync_at_exit(self) -> None:
        self.journal.add([])  # writes any events that are waiting
        with contextlib.suppress(OSError):  # the next monitor syncs everything again
            self.folder.sync(self.folder.unsynced)

    def _caps(self) -> tuple[int, ...]:
        """Chains that close once time is up do not make the run merely `ended`."""
        return () if self.states.cap is None or self.seconds_left == 0 else (self.states.cap,)

    def _start_tracking(self, now: float) -> None:
        if self.verdict and not self.has_final_figures:
            work = partial(self._take_job().final_figures, self.verdict, self.folder)
            self._workers.track(work, self._on_final_figures)
        elif self.owned and not self.decided and (self.ending or self._tracking_is_due(now)):
            job = self._take_job()
            self._workers.track(job.track, partial(self._on_tracked, job.counts))

    def _tracking_is_due(self, now: float) -> bool:
        """Whether a checkpoint, the limit or a refresh of the figures has come."""
        counts, limit = self.states.counts(), self.limit
        if self._tracked is None or (common := min(counts)) >= next_checkpoint(min(self._tracked)):
            return True
        if limit is not None and common >= limit and self.seconds_left != 0:
            return True
        if self.spec.sequential and counts[0] >= next_checkpoint(self._tracked[0]):
            return True
        shown = self.figures.draws
        return common > shown and (self.wanted > shown or now >= self._refresh_at)

    def _take_job(self) -> TrackingJob:
        tracker, self._tracker, self._tracking = self._tracker, None, True
        end = self.ending
        return TrackingJob(
            self.spec,
            self.files,
            tracker,
            self.figures,
            counts=end.counts if end else tuple(self.states.counts()),
            caps=end.caps if end else self._caps(),
            forced=(end.status, end.blockers) if end else None,
            refresh_at=self._refresh_at,
            wanted=self.wanted,
        )

    def _on_tracked(self, counts: tuple[int, ...], outcome: Future[TrackingResult]) -> None:
        if self._tracking_succeeded(outcome.exception()):
            result = outcome.result()
            self._tracker, self.figures = result.tracker, result.figures
            self._refresh_at = result.refresh_at
            self._tracked = counts if result.caught_up else None
            if result.tracker.release is not None:  # a tracker that starts afresh finds the same
                self._release = result.tracker.release
            if verdict := result.tracker.verdict:
                self._held, self.decided = (*result.events, VerdictReached.of(verdict)), True
            else:
                self.journal.add(result.events)
        self.advance(time.monotonic())

    def _on_final_figures(self, outcome: Future[RunFigures]) -> None:
        if self._tracking_succeeded(outcome.exception()):
            self.figures, self.has_final_figures = outcome.result(), True

    def _tracking_succeeded(self, error: BaseException | None) -> bool:
        """A job that fails does not give its tracker back, so the next one starts afresh."""
        self._tracking, self.tracking_problem = False, None
        if error and not self._unloaded:
            if not isinstance(error, Refusal):
                log.error("Cannot judge run %s", self.folder.id, exc_info=error)
            self.tracking_problem = f"The monitor cannot judge this run: {error}"
            self._tracked = None
            self._retry_tracking_at = time.monotonic() + _TRACKING_RETRY_SECONDS
        return not (error or self._unloaded)

    def _sync_is_due(self, now: float) -> bool:
        waited = now - self._synced_at
        if self._sync_error:
            return waited >= _SYNC_RETRY_SECONDS
        if self._held or self.journal.unsynced_verdict or self.bytes_since_sync > _EARLY_SYNC_BYTES:
            return True
        return bool(self.folder.unsynced) and waited >= _SYNC_SECONDS

    def _start_sync(self, now: float) -> None:
        self._syncing, self._synced_at, self.bytes_since_sync = True, now, 0
        unsynced, self.folder.unsynced = self.folder.unsynced, {}
        held, written = bool(self._held), bool(self.journal.unsynced_verdict)
        done = partial(self._on_synced, unsynced, held, written)
        self._workers.sync(partial(self.folder.sync, unsynced), done)

    def _on_synced(self, unsynced: Unsynced, held: bool, written: bool, job: Future[None]) -> None:
        """`held` and `written` say how far a verdict had come when the sync began."""
        if self._unloaded:
            return
        if (error := job.exception()) and not self._sync_error:
            log.warning("Cannot sync run %s: %s", self.folder.id, error)
        self._syncing, self._sync_error = False, error
        if error:
            self.folder.unsynced |= unsynced
        elif held:
            self.journal.add(self._held)
            self._held = ()
        elif written:
            self.journal.publish()
            self.folder.unlock()
        self.advance(time.monotonic())
