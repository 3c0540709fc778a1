"""The socket loop: it answers requests, stores draws, and hands everything slow to workers."""

import contextlib
import errno
import logging
import shutil
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import zmq

from streamdiag.model.errors import InputError
from streamdiag.model.events import Trouble
from streamdiag.model.record import MOST_LIVE_RUNS
from streamdiag.model.status import RunOverview
from streamdiag.model.text import listing, size
from streamdiag.monitor.run import ServedRun
from streamdiag.monitor.settings import Settings
from streamdiag.monitor.sockets import Listener, Peer
from streamdiag.monitor.status import overview, status
from streamdiag.monitor.warmup_traces import warmup_traces
from streamdiag.monitor.workers import RunFigures, Workers
from streamdiag.store.folder import Label, RunFolder
from streamdiag.store.home import Home
from streamdiag.wire import messages as m
from streamdiag.wire.messages import Answer, Refusal, Start

log = logging.getLogger(__name__)

_TICK = 0.25
_BURST = 64  # messages taken from one socket before anything else gets a turn
_LONG_POLL = 2.0
_MOST_WAITING = 10_000
_MOST_EVENTS = 1_000  # in one reply
_BETWEEN_DISK_CHECKS = 1 << 20  # bytes
_SAVE_SECONDS = 5.0
_FORGET_SAMPLER = 600.0
_IDLE_WITH_RUNS = 20  # times as long, while a run is unfinished
_KEEP_FINISHED = 3.0  # seconds after the last request
_KEEP_FOREIGN = 1.0  # seconds after loading; another host's run changes under us
_KEEP_ABANDONED = 3600.0


class _Later(NamedTuple):
    """A reply that the loop makes once `ready`, or after `seconds`."""

    make: Callable[[], "_Response"]
    ready: Callable[[], bool]
    seconds: float = _LONG_POLL


_WithDraws = tuple[m.Reply, memoryview]
_Slow = Callable[[], m.Reply | _WithDraws]  # a worker makes the reply
_Response = m.Reply | _WithDraws | _Slow | _Later | None


class Registry:
    """Every run in a home: found by name or id, loaded on first use, let go when done with."""

    def __init__(self, home: Home, settings: Settings, workers: Workers) -> None:
        self.root = home.private("runs")
        self.loaded: dict[str, ServedRun] = {}
        self._host = home.host
        self._settings, self._workers = settings, workers
        self._labels: dict[str, Label | Refusal] = {}

    def start(self, request: Start) -> ServedRun:
        for run_id, label in self._scan().items():
            if isinstance(label, Label) and label.key == request.key:
                return self.get(run_id, writing=True)
        if sum(run.live for run in self.loaded.values()) >= MOST_LIVE_RUNS:
            raise Refusal(
                "invalid",
                f"This monitor has {MOST_LIVE_RUNS:,} unfinished runs, which is its limit. "
                "Stop some, or use another monitor.",
            )
        folder = RunFolder.create(self.root, request.spec, request.key, self._host)
        return self.get(folder.id, writing=True)

    def get(self, name: str, *, writing: bool) -> ServedRun:
        run = self.loaded.get(name) or self.loaded.get((folder := self.find(name)).id)
        if run is None or (writing and not (run.owned or run.verdict)):
            folder = run.folder if run else folder
            adopt = writing or bool(self._settings.bind) or folder.label().host == self._host
            run = ServedRun(folder, self._workers, self._settings.silent_after, adopt)
            self.loaded[folder.id] = run
        if writing and not (run.owned or run.verdict):
            raise Refusal(
                "busy", f"The monitor on {run.label.host} has this run. Send the request there."
            )
        return run

    def find(self, name: str) -> RunFolder:
        """What is received is only ever compared with the folders that exist."""
        labels = self._scan()
        if name in labels:
            return RunFolder(self.root / name)
        whole = [
            (x.started, run_id, x.name) for run_id, x in labels.items() if isinstance(x, Label)
        ]
        newest_first = sorted(whole, reverse=True)
        for _, run_id, known in newest_first:
            if known == name:
                return RunFolder(self.root / run_id)
        names = list(dict.fromkeys(known for *_, known in newest_first))
        choices = f"The latest are {listing(names)}." if names else "This monitor has none yet."
        raise Refusal("unknown_run", f"There is no run {name!r}. {choices}")

    def overviews(self) -> list[RunOverview]:
        found = [self._overview(run_id, label) for run_id, label in self._scan().items()]
        return sorted(found, key=lambda run: run.started, reverse=True)

    def release_idle(self, now: float) -> None:
        for run in list(self.loaded.values()):
            if run.busy or run.write_error or run.folder.unsynced:
                continue
            if run.verdict or run.live:
                expired = now - run.asked_at > (_KEEP_ABANDONED if run.live else _KEEP_FINISHED)
            else:
                expired = now - run.loaded_at > _KEEP_FOREIGN
            if expired:
                self.save(run)
                self.release(run.folder.id)

    def save(self, run: ServedRun) -> None:
        if run.owned:
            run.folder.save_cache("overview", overview(run))
        if run.live:
            run.figures.save(run.folder, finished=False)

    def release(self, run_id: str) -> None:
        if run := self.loaded.pop(run_id, None):
            run.unload()

    def _overview(self, run_id: str, label: Label | Refusal) -> RunOverview:
        if run := self.loaded.get(run_id):
            return overview(run)
        if isinstance(label, Refusal):
            return RunOverview(id=run_id, name=run_id, state="damaged", reason=str(label))
        saved = RunFolder(self.root / run_id).load_record("overview", RunOverview)
        if saved is None:
            try:
                return overview(self.get(run_id, writing=False))
            except (Refusal, OSError) as error:
                return RunOverview(id=run_id, name=label.name, state="damaged", reason=str(error))
        if saved.state not in ("waiting", "warmup", "sampling") or label.host != self._host:
            return saved
        idle = {"state": "idle", "reason": "Unfinished, and no sampler is connected."}
        return saved.model_copy(update={**idle, "draws_per_second": None, "seconds_left": None})

    def _scan(self) -> dict[str, Label | Refusal]:
        labels: dict[str, Label | Refusal] = {}
        with contextlib.suppress(FileNotFoundError):
            for path in self.root.iterdir():
                if isinstance(known := self._labels.get(path.name), Label):
                    labels[path.name] = known
                elif not path.name.startswith(".") and path.is_dir():
                    try:
                        labels[path.name] = RunFolder(path).label()
                    except Refusal as damage:
                        labels[path.name] = damage
        self._labels = labels
        return labels


class Server:
    def __init__(self, home: Home, settings: Settings, listeners: list[Listener]) -> None:
        self.running = True
        self._settings, self._listeners = settings, listeners
        self._workers = Workers()
        self._registry = Registry(home, settings, self._workers)
        self._changed: set[ServedRun] = set()  # to advance once a burst of requests is answered
        self._waiting: list[tuple[float, Peer, int, _Later]] = []  # deadline, and a request's id
        self._unchecked_bytes = _BETWEEN_DISK_CHECKS
        self._asked_at = self._saved_at = time.monotonic()
        for removed in self._registry.root.glob(".old-*"):  # a crash kept it from being deleted
            self._workers.read(partial(shutil.rmtree, removed, ignore_errors=True), lambda _: None)

    def serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._workers.wakeup, *(listener.socket for listener in self._listeners)):
            poller.register(source, zmq.POLLIN)
        next_tick = 0.0
        while self.running:
            wake = min([next_tick, *(deadline for deadline, *_ in self._waiting)])
            ready = dict(poller.poll(max(1, int(1000 * (wake - time.monotonic())))))
            for listener in self._listeners:
                if listener.socket in ready:
                    self._receive(listener)
            if self._workers.wakeup.fileno() in ready:
                self._workers.collect()
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK
                self._tick(now)
            while self._changed:
                self._changed.pop().advance(now)
            self._answer_waiting(now)
        for run in self._registry.loaded.values():
            run.sync_at_exit()
            self._registry.save(run)

    def _receive(self, listener: Listener) -> None:
        self._asked_at = time.monotonic()
        for _ in range(_BURST):
            if not (received := listener.receive()):
                return
            peer, frames, may_write = received
            try:
                request, payload = m.decode_request(frames)
            except Refusal as refusal:
                peer.send(_failure(m.version_and_id(bytes(frames[0])).id, refusal))
                continue
            handle = partial(self._handle, request, payload, peer, may_write)
            self._answer(peer, request.id, handle)

    def _answer(self, peer: Peer, request_id: int, make: Callable[[], _Response]) -> None:
        """No request, however wrong, takes the monitor down."""
        try:
            response = make()
            if isinstance(response, _Later) and len(self._waiting) >= _MOST_WAITING:
                raise Refusal("busy", "Too many requests are waiting. Try again.")
        except Exception as error:
            response = _failure(request_id, error)
        if isinstance(response, _Later):
            self._waiting.append((self._asked_at + response.seconds, peer, request_id, response))
        elif callable(response):
            self._workers.read(response, lambda job: self._answer(peer, request_id, job.result))
        elif isinstance(response, tuple):
            peer.send(*response)
        elif response:
            peer.send(response)

    def _answer_waiting(self, now: float) -> None:
        before, self._waiting = self._waiting, []
        for waiting in before:
            deadline, peer, request_id, later = waiting
            if now >= deadline or later.ready():
                self._answer(peer, request_id, later.make)
            else:
                self._waiting.append(waiting)

    def _tick(self, now: float) -> None:
        registry, runs = self._registry, self._registry.loaded.values()
        if saving := now - self._saved_at >= _SAVE_SECONDS:
            self._saved_at = now
        for run in runs:
            run.tick(now)
            self._changed.add(run)
            if saving and run.live:
                registry.save(run)
                called = run.samplers.items()
                run.samplers = {peer: at for peer, at in called if now - at < _FORGET_SAMPLER}
        registry.release_idle(now)
        if self._settings.on_demand:
            patience = self._settings.idle_after * (_IDLE_WITH_RUNS if runs else 1)
            idle = now - self._asked_at > patience and not any(run.busy for run in runs)
            if idle or not registry.root.exists():
                self.running = False

    def _handle(
        self, request: m.Request, payload: memoryview, peer: Peer, may_write: bool
    ) -> _Response:
        writing = isinstance(request, m.Writing)
        if writing and not may_write:
            raise Refusal("denied", "These keys can only observe. Use monitor.json to do that.")
        if isinstance(request, m.Leave):
            if self._settings.on_demand:
                self.running = False
            return None
        if isinstance(request, m.GetRuns):
            return Answer(id=request.id, runs=self._registry.overviews())
        if isinstance(request, m.Remove):
            return self._remove(request)
        if isinstance(request, m.Start):
            return self._start(request, peer)
        run = self._registry.get(request.run, writing=writing)
        run.asked_at = time.monotonic()
        self._changed.add(run)
        if not isinstance(request, m.Push | m.Ping | m.Stop):
            return _observe(run, request)
        if isinstance(request, m.Stop):
            run.end("stopped")
        else:
            run.samplers[peer] = run.asked_at
        if isinstance(request, m.Push):
            self._push(run, request, payload)
        return run.orders(request.id)

    def _start(self, request: m.Start, peer: Peer) -> m.Opened | None:
        self._check_space(_BETWEEN_DISK_CHECKS)
        run = self._registry.start(request)
        opened = partial(m.Opened, id=request.id, run=run.folder.id, orders=run.orders())
        if not run.spec.rule.ignore:
            return opened()
        # Matching many patterns is slow, and the syncing threads alone never wait for numba.
        self._workers.sync(
            run.spec.warnings,
            lambda job: self._answer(peer, request.id, lambda: opened(warnings=job.result())),
        )
        return None

    def _push(self, run: ServedRun, push: m.Push, payload: memoryview) -> None:
        try:
            self._check_space(len(payload))
            run.states.record(push, payload, run.asked_at)
        except OSError as error:
            if not run.disk_full:
                message = f"Draws cannot be stored: {error.strerror}. Samplers keep them meanwhile."
                draws = min(run.states.counts())
                run.journal.add([Trouble(kind="disk_full", draws=draws, message=message)])
            run.disk_full = True
            raise
        if payload:
            run.disk_full = False
            run.bytes_since_sync += len(payload)
        if push.close and (unwritten := run.journal.error) and not run.verdict:
            # A restart would forget this close, so the sampler must send it again.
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

    def _remove(self, request: m.Remove) -> _Slow:
        folder = self._registry.find(request.run)
        run = None
        with contextlib.suppress(Refusal):  # a damaged run can always go
            run = self._registry.get(folder.id, writing=False)
        if run and request.force:
            run.end("stopped")
            run.advance(time.monotonic())
        elif run and not (run.verdict or run.tracking_problem or (run.ending and run.write_error)):
            raise Refusal(
                "invalid",
                f"Run {request.run!r} has no verdict yet. Stop it first, or use `rm --force`.",
            )
        self._registry.release(folder.id)
        discarded = folder.discard()

        def delete() -> m.Ack:
            shutil.rmtree(discarded, ignore_errors=True)
            return m.Ack(id=request.id, stop=True)

        return delete


def _observe(run: ServedRun, request: m.Reading) -> _Response:
    answer = partial(Answer, id=request.id)

    def figures_cover(draws: int) -> bool:
        if run.verdict:
            return run.has_final_figures
        if run.tracking_problem or not run.owned or (run.write_error and run.decided):
            return True  # they will not change soon
        return run.figures.draws >= draws

    match request:
        case m.GetStatus(fresh=fresh):
            wanted = min(run.states.counts()) if fresh else 0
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
        case m.GetVerdict(wait=seconds):
            if run.tracking_problem:
                raise Refusal("internal", run.tracking_problem)
            return _Later(lambda: answer(verdict=run.verdict), lambda: bool(run.verdict), seconds)
        case m.GetTable() | m.GetDetail():
            return _Later(
                lambda: partial(_inspect, run, run.figures, request),
                partial(figures_cover, min(1, *run.states.counts())),
            )
        case m.GetWarmup(query=query):
            return lambda: answer(warmup=warmup_traces(run.spec, run.files, query))
        case m.Read():
            return _read(run, request)
    return m.Opened(id=request.id, run=run.folder.id, orders=run.orders(), spec=run.spec)


def _inspect(run: ServedRun, figures: RunFigures, request: m.GetTable | m.GetDetail) -> Answer:
    from streamdiag.monitor.inspection import INSPECTORS, Inspector  # needs numba

    inspector = INSPECTORS.setdefault(run, Inspector(run.spec, run.files))
    if isinstance(request, m.GetTable):
        return Answer(id=request.id, parameters=inspector.table(figures, request.query))
    return Answer(id=request.id, parameter=inspector.detail(figures, request.query))


def _read(run: ServedRun, request: m.Read) -> _Slow:
    chains = range(request.chain, request.chain + request.chains)
    files, stop = run.files, request.start + request.rows
    if chains.stop > run.spec.chains:
        raise Refusal("invalid", f"This run has chains 0 to {run.spec.chains - 1}.")
    if request.chains * request.rows * len(run.spec.names) > m.MOST_READ_VALUES:
        raise Refusal("invalid", f"Read at most {m.MOST_READ_VALUES:,} values at a time.")
    stored = min(run.states.chains[chain].stored(request.warmup) for chain in chains)
    if stop > stored and (request.warmup or not run.verdict or stop > run.verdict.draws):
        raise Refusal("invalid", f"Only {stored:,} such draws are stored.")

    def read() -> _WithDraws:
        values = files.read(chains, request.start, stop, request.warmup)
        return Answer(id=request.id), values.ravel().data

    return read


def _failure(request_id: int, error: Exception) -> m.Failure:
    if isinstance(error, Refusal | InputError):
        return m.Failure(id=request_id, code=getattr(error, "code", "invalid"), message=str(error))
    if isinstance(error, OSError):
        message = f"The monitor cannot use its files: {error.strerror}."
        return m.Failure(id=request_id, code="full", message=message)
    log.error("A request failed", exc_info=error)
    return m.Failure(id=request_id, code="internal", message=f"The monitor failed: {error!r}")
