"""The socket loop: it answers requests, stores draws, and hands everything slow to workers."""

import errno
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import zmq

from streamdiag.model.errors import InputError
from streamdiag.model.events import Trouble
from streamdiag.model.text import size
from streamdiag.monitor.registry import NotYet, Registry
from streamdiag.monitor.run import ServedRun
from streamdiag.monitor.settings import Settings
from streamdiag.monitor.sockets import Listener, Peer
from streamdiag.monitor.status import status
from streamdiag.monitor.steering import Change
from streamdiag.monitor.warmup_traces import warmup_traces
from streamdiag.monitor.workers import RunFigures, Workers
from streamdiag.store.home import Home
from streamdiag.wire import first_release
from streamdiag.wire import messages as m
from streamdiag.wire.messages import Answer, Refusal

log = logging.getLogger(__name__)

_TICK = 0.25
_BURST, _BURST_SECONDS = 64, 0.02  # of messages from one socket, before anything else gets a turn
_LONG_POLL = 2.0
_MOST_WAITING = 10_000
_MOST_EVENTS = 1_000  # in one reply
_BETWEEN_DISK_CHECKS = 1 << 20  # bytes
_IDLE_WITH_RUNS = 20  # times as long, while a run has work left


class _Later(NamedTuple):
    """A reply that the loop makes once `ready`, or `seconds` after the request came."""

    make: Callable[[], _Response]
    ready: Callable[[], bool]
    seconds: float = _LONG_POLL


_WithDraws = tuple[m.Reply, memoryview]
_Slow = Callable[[], m.Reply | bytes | _WithDraws]  # a worker makes the reply


class _NeedsKernels(NamedTuple):
    """A reply that a worker makes once numba has loaded, which at first takes seconds."""

    make: _Slow


_Response = m.Reply | bytes | _WithDraws | _Slow | _NeedsKernels | _Later | None


@dataclass
class _Call:
    """A request, and all that is needed to answer it later."""

    peer: Peer
    may_write: bool
    encode: Callable[[m.Reply], bytes]
    received: float
    request: m.Request = field(init=False)
    payload: memoryview = field(init=False)
    warnings: list[str] = field(default_factory=list)  # for a start
    run: ServedRun | None = None  # that a `_Later` waits on

    def decode(self, frames: list[memoryview]) -> None:
        self.request, self.payload = m.decode_request(frames)
        if isinstance(self.request, m.Start):
            self.warnings = self.request.spec.warnings()

    def send(self, reply: m.Reply, *payload: memoryview) -> None:
        self.peer.send(self.encode(reply), *payload)


class Server:
    def __init__(
        self,
        home: Home,
        settings: Settings,
        listeners: list[Listener],
        is_found: Callable[[], bool],
    ) -> None:
        """`is_found` says whether clients can still find this monitor; if not, it ends."""
        self.running = True
        self._settings, self._listeners, self._is_found = settings, listeners, is_found
        self._workers = Workers()
        self._registry = Registry(home, settings, self._workers, listeners)
        self._changed: set[ServedRun] = set()  # to advance once a burst of requests is answered
        self._waiting: list[tuple[_Call, _Later]] = []
        self._unchecked_bytes = _BETWEEN_DISK_CHECKS
        self._asked_at = time.monotonic()

    def serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._workers.wakeup, *(listener.socket for listener in self._listeners)):
            poller.register(source, zmq.POLLIN)
        next_tick = 0.0
        while self.running:
            wake = min(
                [next_tick, *(call.received + later.seconds for call, later in self._waiting)]
            )
            if not (ready := dict(poller.poll(0))):
                self._workers.loop_is_idle.set()
                ready = dict(poller.poll(max(1, int(1000 * (wake - time.monotonic())))))
                self._workers.loop_is_idle.clear()
            for listener in self._listeners:
                if listener.socket in ready:
                    self._receive(listener)
            if self._workers.wakeup.fileno() in ready:
                self._workers.collect()
            if (now := time.monotonic()) >= next_tick:
                self._tick(now)
                next_tick = time.monotonic() + _TICK
            self._advance_changed(now)
            self._answer_waiting(now)
            self._advance_changed(now)  # such as a continued run, whose copy has just been made
        self._registry.close()

    def _advance_changed(self, now: float) -> None:
        while self._changed:
            self._changed.pop().advance(now)

    def _receive(self, listener: Listener) -> None:
        began = time.monotonic()
        for _ in range(_BURST):
            self._asked_at = time.monotonic()
            if self._asked_at - began > _BURST_SECONDS or not (received := listener.receive()):
                return
            peer, frames, may_write = received
            header = bytes(frames[0])
            encode = first_release.encode_reply if first_release.sent_it(header) else m.encode
            call = _Call(peer, may_write, encode, self._asked_at)
            if b'"spec"' in header:  # checking a million names, or a thousand patterns, is slow
                self._workers.open(
                    partial(call.decode, frames), partial(self._on_decoded, call, header)
                )
                continue
            try:
                call.decode(frames)
            except Exception as error:
                call.send(_failure(m.version_and_id(header).id, error))
            else:
                self._answer(call)

    def _on_decoded(self, call: _Call, header: bytes, job: Future[None]) -> None:
        if error := job.exception():
            call.send(_failure(m.version_and_id(header).id, error))
        else:
            self._answer(call)

    def _answer(self, call: _Call, make: Callable[[], _Response] | None = None) -> None:
        """No request, however wrong, takes the monitor down."""
        try:
            response = make() if make else self._handle(call)
            if isinstance(response, _Later) and len(self._waiting) >= _MOST_WAITING:
                raise Refusal("busy", "Too many requests are waiting. Try again.")
        except NotYet as wait:
            wait.waiting.append(partial(self._retry, call))
            return
        except Exception as error:
            response = _failure(call.request.id, error)
        if isinstance(response, _Later):
            self._waiting.append((call, response))
        elif isinstance(response, _NeedsKernels):
            self._workers.read(response.make, lambda job: self._answer(call, job.result))
        elif callable(response):
            self._workers.open(response, lambda job: self._answer(call, job.result))
        elif isinstance(response, tuple):
            call.send(*response)
        elif isinstance(response, bytes):
            call.peer.send(response)
        elif response:
            call.send(response)

    def _retry(self, call: _Call, error: BaseException | None) -> None:
        """A run that could not be loaded may yet be removed."""
        request = call.request
        is_damaged = isinstance(request, m.Remove) and getattr(error, "code", "") == "damaged"
        if error and not is_damaged:
            call.send(_failure(call.request.id, error))
        else:
            self._answer(call)

    def _answer_waiting(self, now: float) -> None:
        before, self._waiting = self._waiting, []
        for call, later in before:
            if call.run and call.run.unloaded:  # as when a sampler has come to a run at rest
                self._answer(call)
            elif now >= call.received + later.seconds or later.ready():
                self._answer(call, later.make)
            else:
                self._waiting.append((call, later))

    def _tick(self, now: float) -> None:
        if not self._is_found():
            self.running = False
            return
        registry, runs = self._registry, self._registry.loaded.values()
        registry.tick(now)
        self._changed.update(runs)
        if self._settings.on_demand and now - self._asked_at > self._settings.idle_after:
            live = [run for run in runs if run.live]
            patience = self._settings.idle_after * (_IDLE_WITH_RUNS if live else 1)
            is_needed = registry.busy or any(run.samplers.heard for run in live)
            if now - self._asked_at > patience and not is_needed:
                self.running = False

    def _handle(self, call: _Call) -> _Response:
        request, registry = call.request, self._registry
        writing = isinstance(request, m.Writing)
        if writing and not call.may_write:
            raise Refusal("denied", "These keys can only observe. Use monitor.json to do that.")
        if isinstance(request, m.Leave):
            if self._settings.on_demand:
                self.running = False
            return None
        if isinstance(request, m.Start | m.Open | m.GetRuns) and not self._is_found():
            self.running = False  # its home has just been deleted; the next monitor will answer
            return None
        if isinstance(request, m.GetRuns):
            runs = registry.overviews(request.name, call.received)
            return lambda: call.encode(Answer(id=request.id, runs=runs()))
        if isinstance(request, m.Start):
            return self._start(call, request)
        run_id = registry.find(request.run, call.received)
        if isinstance(request, m.Remove):
            done = m.Ack(id=request.id, stop=True)
            registry.remove(
                run_id,
                force=request.force,
                done=lambda error: call.send(_failure(request.id, error) if error else done),
            )
            return None
        if isinstance(request, m.SaveState):  # this needs no lock, so any monitor will do
            self._save_state(call, request, registry.get(run_id, writing=False))
            return None
        call.run = run = registry.get(run_id, writing=writing, ending=isinstance(request, m.Stop))
        run.asked_at = time.monotonic()
        self._changed.add(run)
        if isinstance(request, m.Stop):
            run.end("stopped")
        elif isinstance(request, m.Ping):
            run.receive(call.peer, run.asked_at)
        elif isinstance(request, m.Push):
            self._push(run, request, call)
        elif isinstance(request, m.SetRule):
            return self._set_rule(call, request, run)
        else:
            return _observe(run, request)
        return run.orders(request.id)

    def _start(self, call: _Call, request: m.Start) -> _Response:
        """A continued run is opened once its draws are judged, since they may be enough."""
        registry = self._registry
        run = registry.start(
            request, call.received, lambda more: self._check_space(_BETWEEN_DISK_CHECKS + more)
        )

        def is_ready() -> bool:
            return run.knows_its_orders if run else not registry.is_copying(request.key)

        def ask_again() -> _Response:
            if not is_ready():
                raise Refusal("copying", "The earlier run's draws are being copied and judged.")
            return self._start(call, request)

        if run:
            run.asked_at = time.monotonic()
            self._changed.add(run)
        if not run or (run.spec.held and not is_ready()):
            return _Later(ask_again, is_ready)
        spec = run.spec if run.spec.judged_from else None
        return _opened(
            run, request, spec=spec, warnings=call.warnings, notice=registry.space_notice()
        )

    def _set_rule(self, call: _Call, request: m.SetRule, run: ServedRun) -> _Response:
        """Changes take turns, so that each builds on the one before."""

        def reply(message: str, warnings: list[str]) -> m.RuleSet:
            draws, orders = run.spec.judged_from, run.orders()
            return m.RuleSet(
                id=request.id, orders=orders, draws=draws, message=message, warnings=warnings
            )

        def done(job: Future[Change]) -> None:
            self._answer(call, lambda: reply(job.result().message, job.result().warnings))

        def ask_again() -> _Response:
            if not run.knows_its_orders:
                raise Refusal("busy", "The monitor is still reading this run's draws. Try again.")
            return self._handle(call)

        if run.changing is not None:
            run.changing.append(partial(self._answer, call))
        elif request.key and request.key == run.spec.change_key:
            return reply(run.spec.changes[-1].message, [])
        elif run.spec.sequential and not run.knows_its_orders:  # a chain may have been released
            return _Later(ask_again, lambda: run.knows_its_orders, 30)
        else:
            run.change_rule(request, done)
        return None

    def _save_state(self, call: _Call, request: m.SaveState, run: ServedRun) -> None:
        m.check_state_size(len(call.payload))
        self._check_space(len(call.payload))

        def done(job: Future[None]) -> None:
            error = job.exception()
            call.send(_failure(request.id, error) if error else run.orders(request.id))

        self._workers.sync(lambda: run.folder.save_state(request.name, bytes(call.payload)), done)

    def _push(self, run: ServedRun, push: m.Push, call: _Call) -> None:
        try:
            run.samplers.note(call.peer, run.asked_at)  # it is there, even if this is refused
            self._check_space(len(call.payload))
            run.receive(call.peer, run.asked_at, push, call.payload)
        except OSError as error:
            if not run.folder.path.exists():
                self._registry.forget(run.folder.id)
                raise m.run_deleted(run.folder.id) from None
            if not run.disk_full:
                message = f"Draws cannot be stored: {error.strerror}. Samplers keep them meanwhile."
                draws = run.states.common
                run.journal.add([Trouble(kind="disk_full", draws=draws, message=message)])
            run.disk_full = True
            raise
        if call.payload:
            run.disk_full = False
            run.bytes_since_sync += len(call.payload)
        if (
            (push.close or push.error or push.stopped_at)
            and (unwritten := run.journal.error)
            and not (run.verdict or run.ending)
        ):
            # A restart would forget this, so the sampler must send it again.
            raise OSError(unwritten.errno, unwritten.strerror)

    def _check_space(self, wanted: int) -> None:
        """Stop short of a full disk, which would harm the verdicts and everything else on it."""
        self._unchecked_bytes += wanted
        if wanted and self._unchecked_bytes >= _BETWEEN_DISK_CHECKS:
            disk = shutil.disk_usage(self._registry.root)
            if disk.free - wanted < (keep_free := self._settings.keep_free_mb * 1_000_000):
                raise OSError(
                    errno.ENOSPC,
                    f"the monitor's disk has {size(disk.free)} left and keeps "
                    f"{size(keep_free)} free; free some space",
                )
            self._unchecked_bytes = 0


def _observe(run: ServedRun, request: m.Reading) -> _Response:
    answer = partial(Answer, id=request.id)

    def figures_cover(draws: int) -> bool:
        if run.verdict:
            return run.has_final_figures or bool(run.tracking_problem)
        if run.tracking_problem or not run.owned or (run.write_error and run.decided):
            return True  # they will not change soon
        return run.figures.draws >= draws

    match request:
        case m.GetStatus(fresh=fresh):
            wanted = run.states.common if fresh else 0
            run.wanted = max(run.wanted, wanted)
            latest_are_read = run.latest.request(fresh)
            return _Later(
                lambda: answer(status=status(run)),
                lambda: figures_cover(wanted) and latest_are_read(),
                20 if fresh else 1,
            )
        case m.GetEvents(since=since, wait=wait):
            return _Later(
                lambda: answer(events=run.journal.events[since : since + _MOST_EVENTS]),
                lambda: len(run.journal.events) > since or not wait,
            )
        case m.GetVerdict(wait=seconds, unless_abandoned=unless_abandoned):
            if run.tracking_problem and not (run.decided or run.ending):
                raise Refusal("internal", run.tracking_problem)

            def outcome() -> Answer:
                abandoned = event.message if (event := run.abandoned) else None
                return answer(verdict=run.verdict, abandoned=abandoned, unrecorded=run.unrecorded())

            return _Later(
                outcome, lambda: bool(run.verdict or (unless_abandoned and run.abandoned)), seconds
            )
        case m.GetTable() | m.GetDetail():
            return _Later(
                lambda: _NeedsKernels(partial(_inspect, run, run.figures, request)),
                partial(figures_cover, min(1, run.states.common)),
            )
        case m.GetWarmup(query=query):
            return lambda: answer(warmup=warmup_traces(run.spec, run.files, query))
        case m.Read():
            return _read(run, request)
        case m.GetOrders():
            return run.orders(request.id)
        case m.GetState():
            return partial(_saved_state, run, request)
    return _opened(run, request, spec=run.spec)


def _opened(run: ServedRun, request: m.Request, **more: Any) -> m.Opened:
    return m.Opened(
        id=request.id,
        run=run.folder.id,
        orders=run.orders(),
        held=run.spec.held,
        continued_from=run.spec.continued_from,
        **more,
    )


def _saved_state(run: ServedRun, request: m.GetState) -> m.Reply | _WithDraws:
    data = run.folder.saved_state(request.name)
    answer = Answer(id=request.id, saved_state=data is not None)
    return answer if data is None else (answer, memoryview(data))


def _inspect(run: ServedRun, figures: RunFigures, request: m.GetTable | m.GetDetail) -> Answer:
    from streamdiag.monitor.inspection import INSPECTORS, Inspector  # needs numba

    if not (inspector := INSPECTORS.get(run)) or inspector.spec is not run.spec:
        inspector = INSPECTORS[run] = Inspector(run.spec, run.files)
    if isinstance(request, m.GetTable):
        return Answer(id=request.id, parameters=inspector.table(figures, request.query))
    return Answer(id=request.id, parameter=inspector.detail(figures, request.query))


def _read(run: ServedRun, request: m.Read) -> _Slow:
    chains, width = request.chains_among(run.spec.chains), len(run.spec.names)
    files, stop, columns = run.files, request.start + request.rows, request.columns
    if columns and (max(columns) >= width or len(columns) > width):
        raise Refusal("invalid", f"This run has columns 0 to {width - 1}. Name each at most once.")
    if request.chains * request.rows * width > m.MOST_READ_VALUES:
        raise Refusal("invalid", f"Read at most {m.MOST_READ_VALUES:,} values at a time.")
    stored = min(run.states.chains[chain].stored(request.warmup) for chain in chains)
    if stop > stored and (request.warmup or not run.verdict or stop > run.verdict.draws):
        raise Refusal("invalid", f"Only {stored:,} such draws are stored.")

    def read() -> _WithDraws:
        if columns is None:
            values = files.read(chains, request.start, stop, request.warmup)
        else:
            wanted = request.warmup, range(request.start, stop), np.array(columns, np.intp)
            values = np.stack([files.chain_columns(chain, *wanted) for chain in chains])
        return Answer(id=request.id), values.ravel().data

    return read


def _failure(request_id: int, error: BaseException) -> m.Failure:
    if isinstance(error, Refusal | InputError):
        return m.Failure(id=request_id, code=getattr(error, "code", "invalid"), message=str(error))
    if isinstance(error, OSError):
        message = f"The monitor cannot use its files: {error.strerror}."
        return m.Failure(id=request_id, code="full", message=message)
    log.error("A request failed", exc_info=error)
    return m.Failure(id=request_id, code="internal", message=f"The monitor failed: {error!r}")
