"""The slow work, done off the socket loop so that no run's checks or disk delay another run.

A worker is given all that it needs and returns all that it found. It sets no state of the monitor:
the socket loop does that, when it collects the result. The tracking package is imported late, so
that a monitor answers before numba has loaded.
"""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from streamdiag.model.draws import Figures
from streamdiag.model.events import Event
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import RuleProgress
from streamdiag.model.verdict import Blocker, Status, Verdict
from streamdiag.store.folder import ChainFiles, RunFolder
from streamdiag.wire.messages import RELEASE

if TYPE_CHECKING:
    from streamdiag.tracking.tracker import Tracker, TrackerState

type Callback[T] = Callable[[Future[T]], object]

_THREADS = 16  # far more than cores, so that a small run's work never queues behind big ones
# Work on a small run is mostly Python. More threads of it would only keep the socket loop from
# the interpreter's lock, so it gets few, and when much of it is queued the loop goes first.
_SMALL_VALUES, _SMALL_THREADS = 1 << 20, 2
_LONG_QUEUE, _LONGEST_YIELD = 8, 0.25  # jobs, and seconds
_REFRESH_SECONDS = 0.5  # the least time between two refreshes of the running figures
_REFRESH_DUTY = 20  # running figures take at most one part in this of the time
_NARROW_DUTY, _NARROW_SECONDS = 200, 8.0  # the same, and the longest pause, for few parameters
_MOST_SECONDS_A_SERIES = 1e-5
_TABLES = ("figures", "chain-figures")
_WORTH_RESUMING = 0.02  # seconds that a job took


def tracker_cache(spec: RunSpec) -> str:
    """Its name. Another release may check in another way, and another rule certainly does."""
    return f"tracker-{RELEASE}" + (f"-{len(spec.changes)}" if spec.changes else "")


class Workers:
    """Runs `work` on a thread; `collect` then calls `done` with the outcome, on the socket loop."""

    def __init__(self) -> None:
        self.wakeup, self._wakeup_sender = socket.socketpair()  # readable when work has finished
        self._wakeup_sender.setblocking(False)
        self._finished: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._syncers = ThreadPoolExecutor(_THREADS, "sync")
        self._openers = ThreadPoolExecutor(4, "open")
        self._saver = ThreadPoolExecutor(1, "save")
        self._may_load = threading.Event()
        # The other threads first wait for this: two that import numba and scipy together can fail.
        kernels = self._syncers.submit(_load_kernels, self._may_load)
        self._trackers = ThreadPoolExecutor(_THREADS, "track", kernels.exception)
        self._small_trackers = ThreadPoolExecutor(_SMALL_THREADS, "small", kernels.exception)
        self._small_jobs = 0
        self.loop_is_idle = threading.Event()
        self._readers = ThreadPoolExecutor(4, "read", kernels.exception)

    def load_kernels(self) -> None:
        """No work for `track` or `read` begins before this."""
        self._may_load.set()

    def open[T](self, work: Callable[[], T], done: Callback[T]) -> None:
        """For work that needs no kernels, and that a client is waiting for."""
        self._submit(self._openers, work, done)

    def save[T](self, work: Callable[[], T], done: Callback[T] | None = None) -> None:
        """For caches, and for work that must see them: one piece at a time, in order."""
        if done:
            self._submit(self._saver, work, done)
        else:
            self._saver.submit(work)

    def finish_saving(self) -> None:
        self._saver.shutdown()

    def track[T](self, work: Callable[[], T], done: Callback[T], values: int) -> None:
        """`values` is how many the run has stored."""
        if values > _SMALL_VALUES:
            self._submit(self._trackers, work, done)
            return

        def after_the_loop() -> T:
            if self._small_jobs > _LONG_QUEUE:
                self.loop_is_idle.wait(_LONGEST_YIELD)
            return work()

        def count_done(outcome: Future[T]) -> None:
            self._small_jobs -= 1
            done(outcome)

        self._small_jobs += 1
        self._submit(self._small_trackers, after_the_loop, count_done)

    def read[T](self, work: Callable[[], T], done: Callback[T]) -> None:
        self._submit(self._readers, work, done)

    def sync[T](self, work: Callable[[], T], done: Callback[T]) -> None:
        self._submit(self._syncers, work, done)

    def collect(self) -> None:
        self.wakeup.recv(65536)
        for _ in range(self._finished.qsize()):
            self._finished.get()()

    def _submit[T](
        self, pool: ThreadPoolExecutor, work: Callable[[], T], done: Callback[T]
    ) -> None:
        def put(outcome: Future[T]) -> None:
            self._finished.put(partial(done, outcome))
            with contextlib.suppress(BlockingIOError):
                self._wakeup_sender.send(b".")

        pool.submit(work).add_done_callback(put)


def _load_kernels(may_load: threading.Event) -> None:
    """Judge a toy run that passes and has later draws, so that no verdict waits for numba."""
    may_load.wait()
    from streamdiag.tracking.tracker import replay

    replay(np.random.default_rng(0).standard_normal((4, 2048, 2)))


class RunFigures(NamedTuple):
    """A run's running figures at one length. They are replaced whole, never changed."""

    progress: RuleProgress
    parameters: Figures
    chains: Figures

    @classmethod
    def load(cls, folder: RunFolder, *, finished: bool) -> Self:
        """An unfinished run has only its progress, unless it was put to rest at this length."""
        prefix = "" if finished else "resting-"
        progress = folder.load_record("standing", RuleProgress) or RuleProgress()
        if not finished and folder.load_record("resting-standing", RuleProgress) != progress:
            return cls(progress, {}, {})
        return cls(progress, *(folder.load_figures(prefix + name) for name in _TABLES))

    def save(self, folder: RunFolder, *, finished: bool, resting: bool = False) -> None:
        prefix = "resting-" if resting else ""
        if finished or resting:
            for name, table in zip(_TABLES, (self.parameters, self.chains), strict=True):
                folder.save_cache(prefix + name, table)
        if resting:
            folder.save_cache("resting-standing", self.progress)
        folder.save_cache("standing", self.progress)

    @property
    def draws(self) -> int:
        return self.progress.judged if self.parameters and self.chains else 0


class TrackingResult(NamedTuple):
    tracker: Tracker
    figures: RunFigures
    refresh_at: float
    events: tuple[Event, ...]
    caught_up: bool
    verdict: Verdict | None
    state: TrackerState | None  # to save once the events are written


class TrackingJob(NamedTuple):
    """The run as it was when the job began. The tracker is the job's alone until it returns."""

    spec: RunSpec
    folder: RunFolder
    files: ChainFiles
    tracker: Tracker | None
    figures: RunFigures
    counts: tuple[int, ...]
    caps: tuple[int, ...]
    forced: tuple[Status, tuple[Blocker, ...]] | None  # the end, if the draws give no earlier one
    refresh_at: float  # when the figures are next due
    wanted: int  # or sooner, once they can cover this many draws

    def track(self) -> TrackingResult:
        """Judge the draws. Returns early with an event, a limit or figures that are due."""
        tracker = self._tracker()
        release, checked, started = tracker.release, tracker.checked, time.monotonic()
        deadline = started + _REFRESH_SECONDS
        while more := tracker.step(self.counts, self.caps):
            if tracker.events or tracker.release != release or time.monotonic() >= deadline:
                break
        verdict = tracker.verdict
        if self.forced and not (more or verdict):
            verdict = _finish(tracker, *self.forced)
        was_slow = tracker.checked > checked and time.monotonic() - started >= _WORTH_RESUMING
        state = tracker.state() if was_slow and not verdict else None
        events = tuple(tracker.events)
        tracker.events.clear()
        figures, count = self.figures, tracker.accumulator.count
        refresh_at = 0.0 if events else self.refresh_at  # what is announced should soon be shown
        due = (began := time.monotonic()) >= refresh_at or figures.draws < self.wanted <= count
        # A verdict or an event does not wait for the figures.
        if due and count > figures.draws and not (tracker.verdict or events):
            figures = self._figures(tracker, burn_in=None)
            refresh_at = time.monotonic() + self._pause_after(time.monotonic() - began)
        return TrackingResult(tracker, figures, refresh_at, events, not more, verdict, state)

    def final_figures(self, verdict: Verdict) -> RunFigures:
        """Work out the figures of the verdict's range, and cache them."""
        if not verdict.draws:
            return self.figures
        tracker = self._tracker()
        tracker.absorb(verdict.draws)
        figures = self._figures(tracker, verdict.burn_in)
        figures.save(self.folder, finished=True)
        return figures

    def _pause_after(self, cost: float) -> float:
        """Seconds until the next running figures, if the last took `cost` seconds."""
        # Loading or compiling kernels can take seconds, and says nothing of later costs.
        most = _MOST_SECONDS_A_SERIES * self.spec.chains * len(self.spec.names)
        # Explaining a run that has not mixed takes tens of milliseconds, however narrow it is.
        narrow = min(_NARROW_DUTY * cost, _NARROW_SECONDS)
        return max(_REFRESH_SECONDS, _REFRESH_DUTY * min(cost, most), narrow)

    def _tracker(self) -> Tracker:
        from streamdiag.tracking.tracker import Tracker, TrackerState

        if self.tracker:
            return self.tracker
        stored = partial(self.files.common_length, self.spec.chains)
        resume = self.folder.load_record(tracker_cache(self.spec), TrackerState)
        return Tracker(self.spec, self.files, stored, resume, self.spec.judged_from)

    def _figures(self, tracker: Tracker, burn_in: int | None) -> RunFigures:
        from streamdiag.tracking.progress import running_figures

        return RunFigures(*running_figures(tracker, self.figures.progress.history, burn_in))


def _finish(tracker: Tracker, status: Status, blockers: tuple[Blocker, ...]) -> Verdict:
    """Like a person's stop, a sampler's death stands even if the draws pass."""
    tracker.finish("stopped" if status == "failed" else status, blockers)
    assert tracker.verdict
    return tracker.verdict.model_copy(update={"status": status} if status == "failed" else {})
