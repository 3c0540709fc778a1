"""Answers requests. The server owns the sockets and calls everything here from one thread."""

import contextlib
import errno
import shutil
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

from streamdiag.model.events import Trouble
from streamdiag.model.text import size
from streamdiag.monitor import reporting
from streamdiag.monitor.registry import Registry
from streamdiag.monitor.run import ServedRun
from streamdiag.monitor.settings import Settings
from streamdiag.wire import messages as m
from streamdiag.wire.messages import Answer, Refusal

Response = m.Reply | tuple[m.Reply, memoryview]

_LONG_POLL = 2.0
_MOST_EVENTS = 1_000  # in one reply
_BETWEEN_DISK_CHECKS = 1 << 20  # bytes


@dataclass
class Later:
    """A reply that is made once `ready`, or after `seconds`; by a worker if it is `heavy`."""

    make: Callable[[], Response]
    ready: Callable[[], bool] = lambda: True
    seconds: float = _LONG_POLL
    heavy: bool = False


class Service:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.stirred: set[ServedRun] = set()  # runs that may have work for a worker
        self._registry = registry
        self._keep_free = settings.keep_free_mb * 1_000_000
        self._unchecked_bytes = _BETWEEN_DISK_CHECKS

    def handle(
        self, request: m.Writing | m.Reading, payload: memoryview, peer: Hashable
    ) -> Response | Later:
        if isinstance(request, m.GetRuns):
            return Answer(id=request.id, runs=self._registry.overviews())
        if isinstance(request, m.Remove):
            return self._remove(request)
        if isinstance(request, m.Start):
            self._check_space(_BETWEEN_DISK_CHECKS)
            run = self._registry.start(request)
            return m.Opened(id=request.id, run=run.folder.id, orders=run.orders())
        run = self._registry.get(request.run, writing=isinstance(request, m.Writing))
        run.asked = time.monotonic()
        self.stirred.add(run)
        if not isinstance(request, m.Push | m.Ping | m.Stop):
            return _observe(run, request)
        if isinstance(request, m.Stop):
            run.stop()
        else:
            run.listeners[peer] = run.asked
        if isinstance(request, m.Push):
            self._push(run, request, payload)
        return run.orders(request.id)

    def _push(self, run: ServedRun, push: m.Push, payload: memoryview) -> None:
        try:
            self._check_space(len(payload))
            run.ledger.record(push, payload, run.asked)
        except OSError as error:
            if not run.disk_full:
                message = f"Draws cannot be stored: {error.strerror}. Samplers keep them meanwhile."
                draws = min(run.ledger.counts())
                run.journal.add([Trouble(kind="disk_full", draws=draws, message=message)])
            run.disk_full = True
            raise
        run.disk_full = run.disk_full and not payload

    def _check_space(self, wanted: int) -> None:
        """Stop short of a full disk, which would harm the verdicts and everything else on it."""
        self._unchecked_bytes += wanted
        if wanted and self._unchecked_bytes >= _BETWEEN_DISK_CHECKS:
            disk = shutil.disk_usage(self._registry.root)
            if disk.free - wanted < self._keep_free:
                raise OSError(
                    errno.ENOSPC,
                    f"the monitor's disk has {size(disk.free)} left and keeps "
                    f"{size(self._keep_free)} free; free some space",
                )
            self._unchecked_bytes = 0

    def _remove(self, request: m.Remove) -> Later:
        folder = self._registry.find(request.run)
        run = None
        with contextlib.suppress(Refusal):  # a damaged run can always go
            run = self._registry.get(folder.id, writing=False)
        if run and not (run.verdict or run.judging.problem):
            raise Refusal(
                "invalid",
                f"Run {request.run!r} has no verdict yet. Stop it first, or use `rm --force`.",
            )
        self._registry.release(folder.id)
        discarded = folder.discard()

        def delete() -> Response:
            shutil.rmtree(discarded, ignore_errors=True)
            return m.Ack(id=request.id, stop=True)

        return Later(delete, heavy=True)


def _observe(run: ServedRun, request: m.Reading) -> Response | Later:
    answer, judging = partial(Answer, id=request.id), run.judging
    common = min(run.ledger.counts())

    def figured(draws: int) -> Callable[[], bool]:
        def ready() -> bool:
            if run.verdict:
                return judging.final
            return not run.owned or bool(judging.problem) or judging.shown >= draws

        return ready

    match request:
        case m.GetStatus(fresh=fresh):
            judging.hurried |= fresh
            ready = figured(common * fresh)
            return Later(lambda: answer(status=reporting.status(run)), ready, 20 if fresh else 1)
        case m.GetEvents(since=since, wait=wait):
            return Later(
                lambda: answer(events=run.journal.events[since : since + _MOST_EVENTS]),
                lambda: len(run.journal.events) > since or not wait,
            )
        case m.GetVerdict(wait=seconds):
            if judging.problem:
                raise Refusal("internal", judging.problem)
            return Later(lambda: answer(verdict=run.verdict), lambda: bool(run.verdict), seconds)
        case m.GetTable() | m.GetDetail():
            return Later(partial(_inspect, run, request), figured(min(common, 1)), heavy=True)
        case m.Read():
            return _read(run, request)
    return m.Opened(id=request.id, run=run.folder.id, orders=run.orders(), spec=run.spec)


def _inspect(run: ServedRun, request: m.GetTable | m.GetDetail) -> Answer:
    from streamdiag.monitor import inspection  # needs numba

    if isinstance(request, m.GetTable):
        return Answer(id=request.id, parameters=inspection.table(run, request.query))
    return Answer(id=request.id, parameter=inspection.detail(run, request.query))


def _read(run: ServedRun, request: m.Read) -> Later:
    chains, stop = (
        range(request.chain, request.chain + request.chains),
        request.start + request.rows,
    )
    if chains.stop > run.spec.chains:
        raise Refusal("invalid", f"This run has chains 0 to {run.spec.chains - 1}.")
    if request.chains * request.rows * len(run.spec.names) > m.MOST_READ_VALUES:
        raise Refusal("invalid", f"Read at most {m.MOST_READ_VALUES:,} values at a time.")
    accounts = run.ledger.accounts[chains.start : chains.stop]
    stored = min(account.warmup if request.warmup else account.draws for account in accounts)
    if stop > stored and (request.warmup or not run.verdict or stop > run.verdict.draws):
        raise Refusal("invalid", f"Only {stored:,} such draws are stored.")

    def read() -> Response:
        values = run.files.read(chains, request.start, stop, request.warmup)
        return Answer(id=request.id), values.ravel().data

    return Later(read, heavy=True)
