"""A run as the monitor holds it. All of its state belongs to the socket loop.

A run has at most one tracking job and one sync at a time. A verdict takes these steps, and each is
tried again until it succeeds:

1. a tracking job returns it, and it is held in memory;
2. a sync that began after that has put its draws on the disk, and its event is written;
3. a sync that began after that has put its event on the disk, and it is published.

A change of rule takes effect once it is on the disk. Nothing is judged meanwhile, and what an
earlier tracking job finds is dropped, so that a restart at any moment gives the same verdict.

An unfinished run with no sampler and no work left is put to rest: the monitor gives up its lock,
and loads it afresh when a sampler comes.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from streamdiag.model.events import Abandoned, Event, Rejoined, RunStarted, Trouble, VerdictReached
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import RuleProgress
from streamdiag.model.text import duration, plural, printable
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker, Status, Verdict
from streamdiag.monitor.chain_states import ChainStates, chain_started
from streamdiag.monitor.latest_draws import LatestDraws
from streamdiag.monitor.presence import MissingChains, Samplers, SavedSamplers
from streamdiag.monitor.sockets import Listener, Peer
from streamdiag.monitor.steering import Change, ChangeJob
from streamdiag.monitor.workers import (
    RunFigures,
    TrackingJob,
    TrackingResult,
    Workers,
    tracker_cache,
)
from streamdiag.stats.checkpoints import next_checkpoint
from streamdiag.store.folder import ChainFiles, Journal, RunFolder, Unsynced
from streamdiag.wire.messages import Ack, Push, Refusal, SetRule

if TYPE_CHECKING:
    from streamdiag.tracking.tracker import Tracker

log = logging.getLogger(__name__)

_RESEND_GRACE = 5.0  # seconds in which samplers deliver what they made while the monitor was away
_SYNC_SECONDS = 5.0
_EARLY_SYNC_BYTES = 16 << 20  # leaves little for the sync that a verdict waits on
_SYNC_RETRY_SECONDS = 1.0
_TRACKING_RETRY_SECONDS = 30.0
_NO_ROWS = memoryview(b"")
_SUSPENDED_SECONDS = 2.0  # between two ticks
_IMMINENT_SECONDS = 60.0  # a run that the clock ends this soon is not called abandoned first


class Service(NamedTuple):
    """What the monitor gives all its runs."""

    workers: Workers
    listeners: Sequence[Listener]
    silent_after: float  # seconds before a chain is called silent, or a run abandoned


class Ending(NamedTuple):
    """An end by the clock or by a person, and the chains as they were at that moment."""

    status: Status
    blockers: tuple[Blocker, ...]
    counts: tuple[int, ...]
    caps: tuple[int, ...]


class ServedRun:
    def __init__(
        self,
        folder: RunFolder,
        service: Service,
        *,
        adopt: bool,
        unheard_since: float | None = None,
        spec: RunSpec | None = None,
    ) -> None:
        """Load a run, on any thread. An unfinished one is judged here if `adopt` and no other
        monitor has it. `spec`, if it is known already, spares checking it again.
        """
        self.folder, self.label, workers = folder, folder.label(), service.workers
        folder.check_format(self.label)
        self.loaded_at = self.asked_at = self._ticked_at = now = time.monotonic()
        self.owned = adopt and folder.lock()  # first, or the files could grow after they are read
        self.locked_out = adopt and not self.owned
        try:
            self.journal = Journal(folder)  # before the spec, which is replaced before it grows
            self.spec = spec or folder.spec()
            if not self.journal.verdict:
                folder.check_settings()
            self.files = ChainFiles(folder, len(self.spec.names))
            self.states = ChainStates(
                self.spec.chains, self.files, self.journal, now, self.spec.held
            )
        except BaseException:
            folder.unlock()
            raise
        chains, silent_after = self.states.chains, service.silent_after
        saved = folder.load_record("samplers", SavedSamplers) or SavedSamplers()
        self._started_at = now - max(0.0, time.time() - self.label.started)
        self.samplers = Samplers(
            chains, service.listeners, saved, silent_after, unheard_since or now
        )
        self.missing = MissingChains(
            self.spec, chains, self.samplers, silent_after, self._started_at
        )
        self._abandoned = _abandonment(self.journal.events)
        if self._abandoned:
            self.missing.allow_late_return()
        self.resting = self.unloaded = False
        self.latest = LatestDraws(self.spec, self.files, self.states.chains, workers)
        self.figures = RunFigures.load(folder, finished=bool(self.verdict))
        self.has_final_figures = bool(self.verdict and self.verdict.draws == self.figures.draws)
        self.ending: Ending | None = None
        self.decided = bool(self.verdict or self.journal.unsynced_verdict)  # published or not
        self.disk_full = False
        self.changing: list[Callable[[], object]] | None = None  # what waits for a change of rule
        self._has_caught_up = False  # whether all the stored draws have been judged at some time
        self.tracking_problem: str | None = None
        self.wanted = 0  # draws that an observer is waiting to see in the figures
        self.bytes_since_sync = 0
        self._workers = workers
        self._tracker: Tracker | None = None  # None while a job has it
        self._tracking = self._syncing = self._figures_are_saved = False
        self._tracked: tuple[int, ...] | None = (0,)  # the counts judged; None if partway
        self._sequential_limit: int | None = None  # set by the first of sequential chains
        self._verdict_events: tuple[Event, ...] = ()  # unwritten until the draws are synced
        self._sync_error: BaseException | None = None
        self._synced_at = self._refresh_at = self._retry_tracking_at = now
        self._announced = self._current_orders()
        self._resends_until = now + _RESEND_GRACE if self.journal.events else now
        if self.verdict:
            folder.unlock()
        elif self.owned:
            self._recover()

    @property
    def verdict(self) -> Verdict | None:
        """The published verdict."""
        return self.journal.verdict

    @property
    def live(self) -> bool:
        return self.owned and not self.verdict

    @property
    def busy(self) -> bool:
        return self._tracking or self._syncing or self.latest.busy or self.changing is not None

    @property
    def write_error(self) -> BaseException | None:
        return self.journal.error or self._sync_error

    @property
    def limit(self) -> int | None:
        caps = self.spec.judged_max_draws, self._sequential_limit, self.states.cap
        return min((cap for cap in caps if cap is not None), default=None)

    @property
    def seconds_left(self) -> float | None:
        most = self.spec.rule.max_time
        if most is None:
            return None
        # The wall clock may step back, and the other stands still while a laptop sleeps.
        return max(
            0.0, most - max(time.time() - self.label.started, time.monotonic() - self._started_at)
        )

    @property
    def deadline(self) -> float | None:
        """When the clock will end the run, by `time.monotonic`."""
        deadlines = list(self.missing.deadlines.values())
        if (left := self.seconds_left) is not None:
            deadlines.append(time.monotonic() + left)
        return min(deadlines, default=None)

    @property
    def abandoned(self) -> Abandoned | None:
        """The event that says so, while the run is abandoned."""
        is_over = self.decided or self.ending or self._ends_within(0)
        return None if is_over else self._abandoned

    @property
    def has_unfinished_chain(self) -> bool:
        """Whether a chain has begun and has not finished."""
        limit = self.limit
        return any((s.total or s.failure) and not s.finished(limit) for s in self.states.chains)

    @property
    def bytes_on_disk(self) -> int:
        return self.states.rows * self.files.row_bytes

    @property
    def may_never_end(self) -> bool:
        """Whether waiting for its verdict may be in vain."""
        return bool(self.tracking_problem or (self.ending and self.write_error))

    @property
    def knows_its_orders(self) -> bool:
        """Whether the draws that it was loaded with have had their effect on `orders`."""
        if self.verdict or self.tracking_problem or self.write_error or not self.owned:
            return True
        return not self.decided and (self._has_caught_up or self._is_judged())

    def problems(self) -> list[Blocker]:
        """What keeps the monitor itself from giving a verdict."""
        found = []
        if self.tracking_problem:
            found.append(Blocker(condition="monitor", message=self.tracking_problem))
        if error := self.write_error:
            cause = getattr(error, "strerror", None) or error
            message = (
                f"The monitor cannot write to its disk ({cause}), so it can record no verdict. "
                "It keeps trying; free some space, or repair the disk."
            )
            found.append(Blocker(condition="monitor", message=message))
        if self.disk_full:
            message = "The monitor's disk is nearly full, so it stores no draws. Free some space."
            found.append(Blocker(condition="disk_full", message=message))
        return found

    def unrecorded(self) -> Verdict | None:
        """What to tell whoever has stopped the run, while the disk refuses its verdict."""
        if self.verdict or not (self.ending and self.write_error):
            return None
        return self._unjudged(self.ending)

    def orders(self, reply_to: int = 0) -> Ack:
        """Every acknowledgement repeats the stop, so a lost one costs only a delay."""
        stop, limit, notice, revision = self._current_orders()
        return Ack(
            id=reply_to,
            stop=stop,
            limit=limit,
            seconds_left=self.seconds_left,
            notice=notice,
            revision=revision,
            rule=self.spec.changes[-1].settings if revision else None,
        )

    def receive(
        self, peer: Peer, now: float, push: Push | None = None, rows: memoryview = _NO_ROWS
    ) -> None:
        """Take a sampler's ping or push."""
        self.samplers.note(peer, now)
        if push:
            if self.states.record(push, rows, now):
                self.missing.note_failures()
            self.samplers.note_push(peer, push, now)
            self._note_stop(push.chain, push.stopped_at)
        if self._abandoned and (push or self.samplers.present(self.limit)):
            self._rejoin()

    def absences(self) -> list[Blocker]:
        """Chains that hold back the common length by sending nothing."""
        found = []
        for chain, state in enumerate(self.states.chains):
            if trouble := self.missing.troubles.get(chain):
                found.append(Blocker(condition=trouble.kind, chain=chain, message=trouble.message))
            elif not state.total:
                message = f"Chain {chain} has not started."
                found.append(Blocker(condition="never_started", chain=chain, message=message))
        dead = self.missing.deadlines  # these come first, and chains that may only be slow last
        found.sort(key=lambda each: (each.chain not in dead, each.condition == "silent"))
        return found[:MOST_BLOCKERS]

    def end(self, status: Status, *blockers: Blocker) -> None:
        """Stop the samplers. The verdict is on the draws stored by now."""
        if not self.ending:
            counts = tuple(self.states.counts())
            self.ending = Ending(status, (*blockers, *self.absences()), counts, self._caps())
            self._retry_tracking_at = 0.0

    def change_rule(self, request: SetRule, done: Callable[[Future[Change]], object]) -> None:
        """Begin a change, when no other is `changing`. `done` is called with its outcome."""
        if self.decided or self.ending or self.seconds_left == 0:
            raise Refusal(
                "invalid",
                f"Run {self.spec.name!r} has ended, and its verdict is final. To sample on under "
                "another rule, start a run with continue_from.",
            )
        limit, self._sequential_limit = self.limit, None  # the new rule finds its own
        self._note_stops(limit)
        if error := self.journal.error:
            raise OSError(error.errno, error.strerror)
        self.changing = []
        job = ChangeJob(self.spec, self.folder, request, self.states.counts(), self.limit)
        self._workers.save(job.apply, partial(self._on_changed, done))

    def tick(self, now: float) -> None:
        """Act on the passing of time."""
        self.journal.add([])  # writes any events that are waiting
        gap, self._ticked_at = now - self._ticked_at, now
        if self.decided or self.ending or not self.owned:
            return
        if gap > _SUSPENDED_SECONDS:
            self.samplers.note_suspension(gap)
            self.missing.note_suspension(gap, now)
        self.samplers.probe(self.orders, limit := self.limit, now)
        if not self.disk_full:
            self.journal.add([*self.missing.check(now, limit), *self.latest.troubles()])
            self._note_silent_stops()
        if now < self._resends_until and (self.seconds_left == 0 or self._failed_before_loading()):
            return
        if self.seconds_left == 0:
            most = self.spec.rule.max_time
            message = f"The run has used its max_time of {duration(most)}."
            spent = Blocker(condition="max_time", value=most, target=most, message=message)
            self.end("out_of_budget", spent)
        elif self._ends_within(0) and not self.disk_full:  # which would refuse its rejoining
            self.end("failed")
        elif self.samplers.all_gone(now):
            self._abandon()
        elif self._abandoned and self.samplers.present(limit):
            self._rejoin()

    def may_rest(self, now: float) -> bool:
        has_left = self.samplers.all_gone(now) or not any(s.total for s in self.states.chains)
        has_figures = self.tracking_problem or self.figures.draws >= self.states.common
        return bool(
            has_left
            and has_figures
            and self._is_inactive()
            and not (self.busy or self.folder.unsynced)
        )

    def was_at_rest(self) -> bool:
        """For a run just loaded: whether there is nothing to do, and its saved figures serve."""
        # Suppose that every draw is judged, which is so if the figures were saved at this length.
        tracked, self._tracked = self._tracked, tuple(self.states.counts())
        if self._is_inactive() and self.figures.draws == min(self._tracked):
            self._figures_are_saved = True
            return True
        self._tracked = tracked
        return False

    def give_way(self) -> bool:
        """The monitor needs its lock for another run. Returns whether it may rest."""
        self.samplers.tell(self.orders())
        if not (self.samplers.heard or self.decided or self.ending):
            self._abandon()
        return self._is_inactive(soon=0)

    def rest(self) -> None:
        """Give the run up. This object goes on answering observers, until the folder changes."""
        self.owned, self.resting = False, True
        self.folder.unlock()
        if self.figures.draws and not self._figures_are_saved:
            self._workers.save(
                partial(self.figures.save, self.folder, finished=False, resting=True)
            )

    def announce(self) -> None:
        if (orders := self._current_orders()) != self._announced:
            self._announced = orders
            self.samplers.tell(self.orders())

    def advance(self, now: float) -> None:
        """Act on whatever has changed: tell the samplers, and start the work that is due."""
        if self.unloaded:
            return
        self.announce()
        if not self._tracking and self.changing is None and now >= self._retry_tracking_at:
            self._start_tracking(now)
        if not self._syncing and self._sync_is_due(now):
            self._start_sync(now)
        self.latest.advance(now, self.limit, self.verdict)

    def unload(self) -> None:
        """Let the run go. A job that is still running has no effect."""
        self.unloaded = True
        self.folder.unlock()

    def sync_at_exit(self) -> None:
        self.journal.add([])  # writes any events that are waiting
        with contextlib.suppress(OSError):  # the next monitor syncs everything again
            self.folder.sync(self.folder.unsynced)

    def _recover(self) -> None:
        """A crash may have come partway through a write, or between a write and its event."""
        self.files.recover(self.spec.chains)
        self.journal.recover()
        begun = [chain for chain, state in enumerate(self.states.chains) if state.total]
        self.journal.add([_run_started(self.spec), *map(chain_started, begun), *self.spec.changes])

    def _current_orders(self) -> tuple[bool, int | None, str | None, int]:
        """Whether samplers are to stop, their limit, their notice, and the rule's revision."""
        revision = len(self.spec.changes)
        if self.verdict or self.ending:
            return True, self.limit, None, revision
        problems = (problem.message for problem in self.problems())
        return False, self.limit, self.missing.notice or next(problems, None), revision

    def _on_changed(self, done: Callable[[Future[Change]], object], job: Future[Change]) -> None:
        waiting, limit, self.changing = self.changing or [], self.limit, None
        if not (job.exception() or self.unloaded) and (spec := job.result().spec) is not self.spec:
            self.spec, self._tracker, self._tracked, self.tracking_problem = spec, None, None, None
            self.figures = RunFigures(RuleProgress(history=self.figures.progress.history), {}, {})
            self._refresh_at = self._retry_tracking_at = 0.0
            self._figures_are_saved = False
            self.missing.set_spec(spec)
            self.latest.set_spec(spec)
            self.journal.add(spec.changes[-1:])
            self._note_stops(limit)  # for a chain that got there while the change was written
        self.announce()
        done(job)
        for retry in waiting:
            retry()
        self.advance(time.monotonic())

    def _note_stops(self, limit: int | None) -> None:
        for chain in range(self.spec.chains):
            self._note_stop(chain, limit)

    def _note_stop(self, chain: int, limit: int | None) -> None:
        """If the chain has reached this limit, keep the run to it even once it is lifted."""
        if limit is None or self.states.chains[chain].draws < limit or self.decided or self.ending:
            return
        if self.limit is None or limit < self.limit or self.changing is not None:
            self.states.note_stop(chain, limit)

    def _note_silent_stops(self) -> None:
        """An older client stops at the first limit that it heard, and does not say so."""
        earlier = {change.earlier_limit for change in self.spec.changes}
        for chain, trouble in self.missing.troubles.items():
            state = self.states.chains[chain]
            if trouble.kind == "silent" and state.may_keep_old_limit and state.draws in earlier:
                self._note_stop(chain, state.draws)

    def _ends_within(self, seconds: float) -> bool:
        return (deadline := self.deadline) is not None and deadline <= time.monotonic() + seconds

    def _failed_before_loading(self) -> bool:
        """If so, the chain may have been trying to rejoin while the monitor was away."""
        chains = (self.states.chains[chain] for chain in self.missing.deadlines)
        return any(state.failure and state.failed_at < state.loaded_at for state in chains)

    def _is_judged(self) -> bool:
        """Whether the stored draws are known to give no verdict, or cannot be judged."""
        return not self._tracking and bool(self.tracking_problem or not self._check_is_due())

    def _is_inactive(self, soon: float = _IMMINENT_SECONDS) -> bool:
        """Whether nothing will happen for `soon` seconds unless a sampler comes."""
        if not self.live or self.decided or self.ending or self.write_error or self.samplers.heard:
            return False
        if self.changing is not None:
            return False
        is_unattended = (
            self._abandoned or not self.has_unfinished_chain or self._ends_within(_IMMINENT_SECONDS)
        )
        return bool(is_unattended) and self._is_judged() and not self._ends_within(soon)

    def _abandon(self) -> None:
        soon = time.monotonic() + _IMMINENT_SECONDS
        if self._abandoned or any(at < soon for at in self.missing.deadlines.values()):
            return
        if self.has_unfinished_chain and self._is_judged():
            draws = self.states.common
            errors = [state.failure.message for state in self.states.chains if state.failure]
            gone = f"All the samplers have gone, after {plural(draws, 'draw')} a chain."
            message = " ".join([gone, *errors[:1], "Rejoin the run, or stop it for a verdict."])
            self._abandoned = Abandoned(draws=draws, message=message)
            self.journal.add([self._abandoned])
            self.missing.allow_late_return()

    def _rejoin(self) -> None:
        self._abandoned = None
        if not (self.decided or self.ending):
            self.journal.add([Rejoined(message="A sampler has rejoined the run.")])

    def _unjudged(self, end: Ending) -> Verdict:
        """An end without any check of the draws, and why there was none."""
        draws = min(each for each in (*end.counts, self.limit) if each is not None)
        blockers = [*self.problems(), *end.blockers]
        return Verdict(status=end.status, burn_in=0, draws=draws, blockers=blockers)

    def _caps(self) -> tuple[int, ...]:
        """Chains that close once time is up do not make the run merely `ended`."""
        return () if self.states.cap is None or self.seconds_left == 0 else (self.states.cap,)

    def _start_tracking(self, now: float) -> None:
        values = self.states.rows * len(self.spec.names)
        if self.verdict and not self.has_final_figures:
            work = partial(self._take_job().final_figures, self.verdict)
            self._workers.track(work, self._on_final_figures, values)
        elif self.owned and not self.decided and (self.ending or self._tracking_is_due(now)):
            job = self._take_job()
            done = partial(self._on_tracked, self.spec, job.counts, self.ending)
            self._workers.track(job.track, done, values)

    def _check_is_due(self) -> bool:
        """Whether a checkpoint or the limit has come."""
        counts, limit = self.states.counts(), self.limit
        if self._tracked is None or (common := min(counts)) >= next_checkpoint(min(self._tracked)):
            return True
        if min(self._tracked) < self.spec.judged_from <= common:
            return True
        if limit is not None and common >= limit and self.seconds_left != 0:
            return True
        return self.spec.sequential and counts[0] >= next_checkpoint(self._tracked[0])

    def _tracking_is_due(self, now: float) -> bool:
        shown = self.figures.draws
        is_wanted = self.wanted > shown or now >= self._refresh_at
        return self._check_is_due() or (is_wanted and self.states.common > shown)

    def _take_job(self) -> TrackingJob:
        tracker, self._tracker, self._tracking = self._tracker, None, True
        end = self.ending
        return TrackingJob(
            self.spec.as_judged(),
            self.folder,
            self.files,
            tracker,
            self.figures,
            counts=end.counts if end else tuple(self.states.counts()),
            caps=end.caps if end else self._caps(),
            forced=(end.status, end.blockers) if end else None,
            refresh_at=self._refresh_at,
            wanted=self.wanted,
        )

    def _on_tracked(
        self,
        spec: RunSpec,
        counts: tuple[int, ...],
        end: Ending | None,
        outcome: Future[TrackingResult],
    ) -> None:
        if spec is not self.spec or self.changing is not None:
            self._tracking, self._tracked = False, None
        elif self._tracking_succeeded(outcome.exception()):
            result = outcome.result()
            self._tracker, self.figures = result.tracker, result.figures
            self._refresh_at = result.refresh_at
            self._tracked = counts if result.caught_up else None
            self._has_caught_up |= result.caught_up
            if result.tracker.release is not None:  # a tracker that starts afresh finds the same
                self._sequential_limit = result.tracker.release
            if verdict := result.verdict:
                self._verdict_events, self.decided = (
                    (*result.events, VerdictReached.of(verdict)),
                    True,
                )
            else:
                self.journal.add(result.events)
                if result.state and not self.journal.error:
                    self._workers.save(
                        partial(self.folder.save_cache, tracker_cache(spec), result.state)
                    )
        elif end and not self.unloaded:  # a run must be able to end, whatever its check needs
            self._verdict_events, self.decided = (VerdictReached.of(self._unjudged(end)),), True
        self.advance(time.monotonic())

    def _on_final_figures(self, outcome: Future[RunFigures]) -> None:
        if self._tracking_succeeded(outcome.exception()):
            self.figures, self.has_final_figures = outcome.result(), True

    def _tracking_succeeded(self, error: BaseException | None) -> bool:
        """A job that fails does not give its tracker back, so the next one starts afresh."""
        self._tracking, self.tracking_problem = False, None
        if error and not self.unloaded:
            if not isinstance(error, Refusal | MemoryError | OSError):
                log.error("Cannot judge run %s", self.folder.id, exc_info=error)
            self.tracking_problem = _cannot_judge(error)
            if not self.verdict:
                draws, message = self.figures.draws, self.tracking_problem
                self.journal.add([Trouble(kind="cannot_judge", draws=draws, message=message)])
            self._tracked = None
            if self.decided or not self.ending:  # an end that came during the job must not wait
                self._retry_tracking_at = time.monotonic() + _TRACKING_RETRY_SECONDS
        return not (error or self.unloaded)

    def _sync_is_due(self, now: float) -> bool:
        waited = now - self._synced_at
        if self._sync_error:
            return waited >= _SYNC_RETRY_SECONDS
        if (
            self._verdict_events
            or self.journal.unsynced_verdict
            or self.bytes_since_sync > _EARLY_SYNC_BYTES
        ):
            return True
        return bool(self.folder.unsynced) and waited >= _SYNC_SECONDS

    def _start_sync(self, now: float) -> None:
        self._syncing, self._synced_at, self.bytes_since_sync = True, now, 0
        unsynced, self.folder.unsynced = self.folder.unsynced, {}
        has_verdict, is_written = bool(self._verdict_events), bool(self.journal.unsynced_verdict)
        done = partial(self._on_synced, unsynced, has_verdict, is_written)
        self._workers.sync(partial(self.folder.sync, unsynced), done)

    def _on_synced(
        self, unsynced: Unsynced, has_verdict: bool, is_written: bool, job: Future[None]
    ) -> None:
        """`has_verdict` and `is_written` say how far a verdict had come when the sync began."""
        if self.unloaded:
            return
        if (error := job.exception()) and not self._sync_error:
            log.warning("Cannot sync run %s: %s", self.folder.id, error)
        self._syncing, self._sync_error = False, error
        if error:
            self.folder.unsynced |= unsynced
        elif has_verdict:
            self.journal.add(self._verdict_events)
            self._verdict_events = ()
        elif is_written:
            self.journal.publish()
            self._workers.save(partial(self.folder.note_finished, self.spec))
            self.folder.unlock()
        self.advance(time.monotonic())


def _run_started(spec: RunSpec) -> RunStarted:
    text = f"Run {printable(spec.name)} started, with {plural(spec.chains, 'chain')}"
    if spec.continued_from:
        text += f" that go on from {plural(spec.held, 'draw')} of run {spec.continued_from}"
    return RunStarted(message=f"{text}.")


def _abandonment(events: list[Event]) -> Abandoned | None:
    """The event that called the run abandoned, unless a sampler has come since."""
    last = next((e for e in reversed(events) if isinstance(e, Abandoned | Rejoined)), None)
    return last if isinstance(last, Abandoned) else None


def _cannot_judge(error: BaseException) -> str:
    cause = "it has too little memory" if isinstance(error, MemoryError) else str(error)
    return (
        f"The monitor cannot judge this run: {cause.rstrip('.') or type(error).__name__}. It keeps "
        "the draws and tries again, but until that works only a stop or the budget ends the run."
    )
