"""Threads for slow work, so that no run's checks or disk delay another run."""

import contextlib
import logging
import queue
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from streamdiag.monitor.run import ServedRun
from streamdiag.monitor.settings import SYNC_SECONDS
from streamdiag.wire.messages import Refusal

log = logging.getLogger(__name__)

_JUDGES = 16  # far more than cores, so that a small run's check never queues behind big ones
_RETRY_SECONDS = 30.0
_EARLY_SYNC_BYTES = 16 << 20  # leaves little for the sync that a verdict waits on


class Workers:
    def __init__(self) -> None:
        self.bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._finished: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._judges = ThreadPoolExecutor(_JUDGES, "judge")
        self._syncers = ThreadPoolExecutor(2, "sync")
        self._syncing: set[ServedRun] = set()
        self._readers = ThreadPoolExecutor(4, "reader")
        # Other work waits for this, since threads that import numba and scipy together can fail.
        self._kernels = self._judges.submit(_load_kernels)

    def on_loop(self, action: Callable[[], object]) -> None:
        """Have the socket loop run `action`; any thread may call this."""
        self._finished.put(action)
        with contextlib.suppress(BlockingIOError):
            self._ringer.send(b".")

    def collect(self) -> None:
        self.bell.recv(65536)
        while not self._finished.empty():
            self._finished.get()()

    def judge(self, run: ServedRun, now: float, stir: Callable[[], object]) -> None:
        """Start a turn of judging if one is due. `stir` runs on the loop when there is news."""
        judging = run.judging
        if judging.busy or judging.cancelled or now < judging.retry_at or judging.final:
            return
        caps, counts = run.caps(), run.ledger.counts()
        limit = run.limit if run.seconds_left != 0 else None
        if not (run.verdict or (run.owned and (run.ending or judging.due(counts, limit, now)))):
            return
        if ending := run.ending:
            counts, caps = ending.counts, ending.caps
        judging.busy = True

        def work() -> None:
            try:
                self._kernels.result()
                judging.advance(counts, caps, ending, lambda: self.on_loop(stir))
                judging.problem = None
            except Exception as error:
                if not (judging.cancelled or isinstance(error, Refusal)):
                    log.exception("Cannot judge run %s", run.folder.id)
                judging.fail(f"The monitor cannot judge this run: {error}", now + _RETRY_SECONDS)
            judging.busy = False
            self.on_loop(stir)

        self._judges.submit(work)

    def read(self, work: Callable[[], object]) -> None:
        def once_loaded() -> None:
            self._kernels.exception()
            work()

        self._readers.submit(once_loaded)

    def sync(self, run: ServedRun, now: float) -> None:
        unsynced = run.files.unsynced_bytes
        due = unsynced > _EARLY_SYNC_BYTES or (unsynced and now - run.synced >= SYNC_SECONDS)
        if due and run not in self._syncing:
            run.synced = time.monotonic()
            self._syncing.add(run)
            job = self._syncers.submit(sync_quietly, run)
            job.add_done_callback(lambda _: self._syncing.discard(run))


def sync_quietly(run: ServedRun) -> None:
    try:
        run.files.sync()
        run.journal.add([], durable=True)
    except OSError as error:
        if not run.judging.cancelled:
            log.warning("Cannot sync run %s: %s", run.folder.id, error)


def _load_kernels() -> None:
    """Judge a toy run, so that the first real check does not wait for numba."""
    import numpy as np

    from streamdiag.tracking.tracker import replay

    replay(np.random.default_rng(0).standard_normal((2, 64, 2)))
