"""The slow work, done off the socket loop so that no run's checks or disk delay another run.

A worker is given all that it needs and returns all that it found. It sets no state of the monitor:
the socket loop does that, when it collects the result. The tracking package is imported late, so
that a monitor answers before numba has loaded.
"""

import contextlib
import queue
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

import numpy as np

from streamdiag.model.draws import Figures
from streamdiag.model.events import Event
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import RuleProgress
from streamdiag.model.verdict import Blocker, Status, Verdict
from streamdiag.store.folder import ChainFiles, RunFolder

if TYPE_CHECKING:
    from streamdiag.tracking.tracker import Tracker

T = TypeVar("T")
Callback = Callable[[Future[T]], object]

_THREADS = 16  # far more than cores, so that a small run's work never queues behind big ones
_REFRESH_SECONDS = 0.5  # the least time between two refreshes of the running figures
_REFRESH_DUTY = 20  # running figures take at most one part in this of the time
_MOST_SECONDS_A_SERIES = 1e-5


class Workers:
    """Runs `work` on a thread; `collect` then calls `done` with the outcome, on the socket loop."""

    def __init__(self) -> None:
        self.wakeup, self._wakeup_sender = socket.socketpair()  # readable when work has finished
        self._wakeup_sender.setblocking(False)
        self._finished: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._syncers = ThreadPoolExecutor(_THREADS, "sync")
        # The other threads first wait for this: two that import numba and scipy together can fail.
        kernels = self._syncers.submit(_load_kernels)
        self._trackers = ThreadPoolExecutor(_THREADS, "track", kernels.exception)
        self._readers = ThreadPoolExecutor(4, "read", kernels.exception)

    def track(self, work: Callable[[], T], done: Callback[T]) -> None:
        self._submit(self._trackers, work, done)

    def read(self, work: Callable[[], T], done: Callback[T]) -> None:
        self._submit(self._readers, work, done)

    def sync(self, work: Callable[[], T], done: Callback[T]) -> None:
        self._submit(self._syncers, work, done)

    def collect(self) -> None:
        self.wakeup.recv(65536)
        for _ in range(self._finished.qsize()):
            self._finished.get()()

    def _submit(self, pool: ThreadPoolExecutor, work: Callable[[], T], done: Callback[T]) -> None:
        def put(outcome: Future[T]) -> None:
            self._finished.put(partial(done, outcome))
            with contextlib.suppress(BlockingIOError):
                self._wakeup_sender.send(b".")

        pool.submit(work).add_done_callback(put)


def _load_kernels() -> None:
    """Judge a toy run, so that the first real check does not wait for numba."""
    from streamdiag.tracking.tracker import replay

    replay(np.random.default_rng(0).standard_normal((2, 64, 2)))


class RunFigures(NamedTuple):
    """A run's running figures at one length. They are replaced whole, never changed."""

    progress: RuleProgress
    parameters: Figures
    chains: Figures

    @classmethod
    def load(cls, folder: RunFolder, *, finished: bool) -> Self:
        progress = folder.load_record("standing", RuleProgress) or RuleProgress()
        if not finished:
            return cls(progress, {}, {})
        return cls(progress, folder.load_figures("figures"), folder.load_figures("chain-figures"))

    def save(self, folder: RunFolder, *, finished: bool) -> None:
        folder.save_cache("standing", self.progress)
        if finished:
            folder.save_cache("figures", self.parameters)
            folder.save_cache("chain-figures", self.chains)

    @property
    def draws(self) -> int:
        return self.progress.judged if self.parameters and self.chains else 0


class TrackingResult(NamedTuple):
    tracker: "Tracker"
    figures: RunFigures
    refresh_at: float
    events: tuple[Event, ...]
    caught_up: bool


class TrackingJob(NamedTuple):
    """The run as it was when the job began. The tracker is the job's alone until it returns."""

    spec: RunSpec
    files: ChainFiles
    tracker: "Tracker | None"
    figures: RunFigures
    counts: tuple[int, ...]
    caps: tuple[int, ...]
    forced: tuple[Status, tuple[Blocker, ...]] | None  # the end, if the draws give no earlier one
    refresh_at: float  # when the figures are next due
    wanted: int  # or sooner, once they can cover this many draws

    def track(self) -> TrackingResult:
        """Judge the draws. Returns early with any news, or when the figures are due."""
        tracker = self._tracker()
        release, deadline = tracker.release, time.monotonic() + _REFRESH_SECONDS
        while more := tracker.step(self.counts, self.caps):
            if tracker.events or tracker.release != release or time.monotonic() >= deadline:
                break
        if self.forced and not (more or tracker.verdict):
            tracker.finish(*self.forced)
        events = tuple(tracker.events)
        tracker.events.clear()
        figures, refresh_at, count = self.figures, self.refresh_at, tracker.accumulator.count
        due = (began := time.monotonic()) >= refresh_at or figures.draws < self.wanted <= count
        if due and count > figures.draws and not (tracker.verdict or events):  # news goes first
            figures = self._figures(tracker, burn_in=None)
            # Loading or compiling kernels can take seconds, and says nothing of later costs.
            most = _MOST_SECONDS_A_SERIES * self.spec.chains * len(self.spec.names)
            cost = min(time.monotonic() - began, most)
            refresh_at = time.monotonic() + max(_REFRESH_SECONDS, _REFRESH_DUTY * cost)
        return TrackingResult(tracker, figures, refresh_at, events, not more)

    def final_figures(self, verdict: Verdict, folder: RunFolder) -> RunFigures:
        """Work out the figures of the verdict's range, and cache them."""
        tracker = self._tracker()
        tracker.absorb(verdict.draws)
        figures = self._figures(tracker, verdict.burn_in) if verdict.draws else self.figures
        figures.save(folder, finished=True)
        return figures

    def _tracker(self) -> "Tracker":
        from streamdiag.tracking.tracker import Tracker

        stored = partial(self.files.common_length, self.spec.chains)
        return self.tracker or Tracker(self.spec, self.files, stored)

    def _figures(self, tracker: "Tracker", burn_in: int | None) -> RunFigures:
        from streamdiag.tracking.progress import running_figures

        return RunFigures(*running_figures(tracker, self.figures.progress.history, burn_in))
