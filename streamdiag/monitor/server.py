"""The socket loop: it stores and acknowledges draws, and hands everything slow to workers."""

import logging
import shutil
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import zmq

from streamdiag.monitor.registry import Registry
from streamdiag.monitor.run import ServedRun
from streamdiag.monitor.service import Later, Response, Service
from streamdiag.monitor.settings import Settings
from streamdiag.monitor.sockets import Listener
from streamdiag.monitor.workers import Workers, sync_quietly
from streamdiag.store.home import Home
from streamdiag.wire import messages as m
from streamdiag.wire.messages import Refusal

log = logging.getLogger(__name__)

_TICK = 0.25
_BURST = 64  # messages taken from one socket before anything else gets a turn
_MOST_WAITING = 10_000
_SAVE_SECONDS = 5.0
_FORGET_SAMPLER = 600.0
_IDLE_WITH_RUNS = 20  # times as long, while a run is unfinished


class Peer(NamedTuple):
    listener: Listener
    identity: bytes


class _Waiting(NamedTuple):
    peer: Peer
    request_id: int
    later: Later
    deadline: float


class Server:
    def __init__(self, home: Home, settings: Settings, listeners: list[Listener]) -> None:
        self.running = True
        self._settings = settings
        self._listeners = listeners
        self._registry = Registry(home, settings)
        self._service = Service(self._registry, settings)
        self._workers = Workers()
        self._waiting: list[_Waiting] = []
        self._heard = self._saved = time.monotonic()
        for folder in self._registry.leftovers():
            self._workers.read(partial(shutil.rmtree, folder, ignore_errors=True))

    def serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._workers.bell, *(listener.socket for listener in self._listeners)):
            poller.register(source, zmq.POLLIN)
        next_tick = 0.0
        while self.running:
            wake = min([next_tick, *(waiting.deadline for waiting in self._waiting)])
            ready = dict(poller.poll(max(1, int(1000 * (wake - time.monotonic())))))
            for listener in self._listeners:
                if listener.socket in ready:
                    self._receive(listener)
            if self._workers.bell.fileno() in ready:
                self._workers.collect()
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK
                self._tick(now)
            self._attend(now)
        for run in self._registry.loaded.values():
            run.judging.cancelled = True
            sync_quietly(run)
            self._registry.save(run)

    def _receive(self, listener: Listener) -> None:
        self._heard = time.monotonic()
        for _ in range(_BURST):
            if not (received := listener.receive()):
                return
            identity, frames, may_write = received
            peer = Peer(listener, identity)
            try:
                request, payload = m.decode_request(frames)
            except Refusal as refusal:
                request_id = m.envelope(bytes(frames[0])).id if frames else 0
                self._send(peer, m.Failure(id=request_id, code=refusal.code, message=str(refusal)))
                continue
            handle = partial(self._handle, request, payload, peer, may_write)
            if response := _or_failure(request.id, handle):
                self._send(peer, response)

    def _handle(
        self, request: m.Request, payload: memoryview, peer: Peer, may_write: bool
    ) -> Response | None:
        if isinstance(request, m.Writing) and not may_write:
            raise Refusal("denied", "These keys can only observe. Use monitor.json to do that.")
        if isinstance(request, m.Leave):
            self.running &= not self._settings.on_demand
            return None
        response = self._service.handle(request, payload, peer)
        if not isinstance(response, Later):
            return response
        if len(self._waiting) >= _MOST_WAITING:
            raise Refusal("busy", "Too many requests are waiting. Try again.")
        self._waiting.append(_Waiting(peer, request.id, response, self._heard + response.seconds))
        return None

    def _attend(self, now: float) -> None:
        """Act on whatever has changed: tell samplers, start work, and send replies that are due."""
        stirred = self._service.stirred
        while stirred:
            run = stirred.pop()
            self._announce(run)
            self._workers.judge(run, now, partial(stirred.add, run))
            self._workers.sync(run, now)
        before, self._waiting = self._waiting, []
        for waiting in before:
            if not (now >= waiting.deadline or waiting.later.ready()):
                self._waiting.append(waiting)
            elif waiting.later.heavy:
                self._workers.read(partial(self._reply_from_worker, waiting))
            else:
                self._send(waiting.peer, _or_failure(waiting.request_id, waiting.later.make))

    def _announce(self, run: ServedRun) -> None:
        if run.verdict:
            run.folder.unlock()
        if (news := (bool(run.verdict or run.ending), run.limit)) != run.told:
            run.told = news
            for peer in run.listeners:
                self._send(cast(Peer, peer), run.orders())

    def _reply_from_worker(self, waiting: _Waiting) -> None:
        response = _or_failure(waiting.request_id, waiting.later.make)
        self._workers.on_loop(partial(self._send, waiting.peer, response))

    def _send(self, peer: Peer, response: Response | None) -> None:
        if isinstance(response, tuple):
            peer.listener.send(peer.identity, m.encode(response[0]), response[1])
        elif response:
            peer.listener.send(peer.identity, m.encode(response))

    def _tick(self, now: float) -> None:
        registry = self._registry
        saving = now - self._saved >= _SAVE_SECONDS
        self._saved = now if saving else self._saved
        for run in registry.loaded.values():
            run.tick(now)
            self._service.stirred.add(run)
            if saving and run.live:
                registry.save(run)
                recent = run.listeners.items()
                run.listeners = {peer: at for peer, at in recent if now - at < _FORGET_SAMPLER}
        registry.release_idle(now)
        if self._settings.on_demand:
            runs = registry.loaded.values()
            patience = self._settings.idle_after * (_IDLE_WITH_RUNS if runs else 1)
            idle = now - self._heard > patience and not any(run.judging.busy for run in runs)
            self.running &= not idle and registry.root.exists()


def _or_failure(request_id: int, work: Callable[[], Response | None]) -> Response | None:
    """No request, however wrong, takes the monitor down."""
    try:
        return work()
    except Refusal as refusal:
        return m.Failure(id=request_id, code=refusal.code, message=str(refusal))
    except OSError as error:
        message = f"The monitor cannot use its files: {error.strerror}."
        return m.Failure(id=request_id, code="full", message=message)
    except Exception as error:
        log.exception("A request failed")
        return m.Failure(id=request_id, code="internal", message=f"The monitor failed: {error!r}")
