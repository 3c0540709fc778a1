"""Requests to a monitor, and their replies. A run is given by its name or its id."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import zmq
from pydantic import ValidationError
from zmq.utils.monitor import recv_monitor_message

from streamdiag.client.locator import Locator, MonitorArgument, Socket
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError, MonitorError
from streamdiag.model.events import Event, VerdictReached
from streamdiag.model.record import Record, first_problem
from streamdiag.model.status import (
    ParameterDetail,
    ParameterTable,
    RunOverview,
    RunStatus,
    WarmupTraces,
)
from streamdiag.model.verdict import Verdict
from streamdiag.wire import messages as m

T = TypeVar("T")
M = TypeVar("M", bound=Record)
R = TypeVar("R", bound=m.Reply)

TIMEOUT = 10.0
_ONCE_CONNECTED = 6  # times the timeout; a monitor that is there may be at work on the reply
_RECONNECT_SECONDS = 1.0
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_WATCHED = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSED
_HANG_UPS = 5  # a monitor with another key hangs up in the handshake without a word
_START_IT = "Start it with `streamdiag serve`."
_CHECK_VERSION = "Is it the same version of streamdiag?"


class Unreachable(MonitorError):
    """No reply came; asking again may work."""


class Observer:
    """Safe to share between threads. With `start=False` it never starts a monitor."""

    def __init__(
        self,
        monitor: MonitorArgument | Locator = None,
        timeout: float = TIMEOUT,
        start: bool = True,
    ) -> None:
        self.locator = monitor if isinstance(monitor, Locator) else Locator(monitor)
        self._timeout, self._start = timeout, start

    def ask(self, request: m.Request, expected: type[R], timeout: float = math.inf) -> R:
        """Send any request, and return its reply or raise its refusal."""
        return self.exchange(request, expected, timeout)[0]

    def open(self, run: str) -> m.Opened:
        """The run's id, settings and current orders."""
        return self.ask(_built(m.Open, run=run), m.Opened)

    def runs(self) -> list[RunOverview]:
        """Newest first."""
        return _given(self.ask(m.GetRuns(), m.Answer).runs)

    def status(self, run: str, *, fresh: bool = False) -> RunStatus:
        """With `fresh`, it waits for figures that cover every stored draw."""
        return _given(self.ask(_built(m.GetStatus, run=run, fresh=fresh), m.Answer).status)

    def parameters(self, run: str, **query: Any) -> ParameterTable:
        """Takes the fields of `TableQuery`."""
        return _given(self.ask(_built(m.GetTable, run=run, query=query), m.Answer).parameters)

    def parameter(self, run: str, name: str, **query: Any) -> ParameterDetail:
        """Takes the fields of `DetailQuery`."""
        request = _built(m.GetDetail, run=run, query={"name": name, **query})
        return _given(self.ask(request, m.Answer).parameter)

    def warmup(self, run: str, **query: Any) -> WarmupTraces:
        """Takes the fields of `WarmupQuery`."""
        return _given(self.ask(_built(m.GetWarmup, run=run, query=query), m.Answer).warmup)

    def events(self, run: str, *, since: int = 0, follow: bool = False) -> Iterator[Event]:
        """Past events; with `follow`, then live ones up to the verdict, through any restart."""
        while True:
            try:
                request = _built(m.GetEvents, run=run, since=since, wait=follow)
                events = _given(self.ask(request, m.Answer).events)
            except Unreachable:
                if follow:
                    continue
                raise
            for event in events:
                yield event
                if follow and isinstance(event, VerdictReached):
                    return
            if not (events or follow):
                return
            since += len(events)

    def verdict(self, run: str) -> Verdict | None:
        """None while the run goes on."""
        return self.ask(_built(m.GetVerdict, run=run), m.Answer).verdict

    def wait(self, run: str, timeout: float | None = None) -> Verdict:
        """Block until the verdict, through any restart of the monitor."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            left = max(0.0, deadline - time.monotonic())
            with contextlib.suppress(Unreachable):
                request = _built(m.GetVerdict, run=run, wait=min(left, 2))
                if verdict := self.ask(request, m.Answer, max(left, 1)).verdict:
                    return verdict
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Run {run!r} has no verdict after {timeout:g} s.")

    def stop(self, run: str) -> Verdict:
        """Stop the samplers. A verdict that came first stands."""
        while True:
            self.ask(_built(m.Stop, run=run), m.Ack)  # again each time: a restart forgets it
            if verdict := self.ask(m.GetVerdict(run=run, wait=2), m.Answer).verdict:
                return verdict

    def remove(self, run: str) -> None:
        """Delete a run that has its verdict."""
        self.ask(_built(m.Remove, run=run), m.Ack)

    def read(
        self, run: str, chains: range, draws: range, columns: int, *, warmup: bool = False
    ) -> Array:
        """Stored draws, as (chains, draws, columns)."""
        values = np.empty((len(chains), len(draws), columns))
        rows = max(1, min(len(draws), m.MOST_READ_VALUES // columns))
        width = max(1, m.MOST_READ_VALUES // (rows * columns))
        for chain in range(0, len(chains), width):
            for row in range(0, len(draws), rows):
                part = values[chain : chain + width, row : row + rows]
                request = m.Read(
                    run=run,
                    chain=chains[chain],
                    chains=part.shape[0],
                    start=draws[row],
                    rows=part.shape[1],
                    warmup=warmup,
                )
                _, payload = self.exchange(request, m.Answer)
                part[:] = np.frombuffer(payload, m.FLOAT).reshape(part.shape)
        return values

    def exchange(
        self, request: m.Request, expected: type[R], timeout: float = math.inf, payload: bytes = b""
    ) -> tuple[R, memoryview]:
        """As `ask`, with draws. Each request has its own socket, and is resent on a restart."""
        locator, timeout = self.locator, min(timeout, self._timeout)
        locator.check_reachable()
        frames = [m.encode(request), *([payload] if payload else [])]
        deadline, hang_ups = time.monotonic() + timeout, 0
        while True:
            if self._start:
                locator.revive()
            with locator.socket() as dealer, dealer.get_monitor_socket(_WATCHED) as events:
                try:
                    outcome = self._attempt(dealer, events, frames, timeout, deadline)
                finally:
                    dealer.disable_monitor()
            if isinstance(outcome, list):
                return _checked(m.decode_reply(outcome[0].bytes), expected), outcome[-1].buffer
            hang_ups = hang_ups + 1 if outcome == "hung up" else 0
            if outcome == "refused" or (hang_ups >= _HANG_UPS and locator.file):
                raise MonitorError(
                    f"The monitor at {locator.info.address} does not accept the keys in "
                    f"{locator.file}. Copy its current monitor.json or observer.json."
                )
            if time.monotonic() >= deadline:
                remedy = _START_IT if locator.file else f"See {locator.log}."
                raise Unreachable(f"No answer from the monitor at {locator.info.address}. {remedy}")
            if hang_ups:
                time.sleep(0.1)
            locator.refresh()

    def _attempt(
        self, dealer: Socket, events: Socket, frames: list[bytes], timeout: float, deadline: float
    ) -> list[zmq.Frame] | str:
        try:
            dealer.connect(address := self.locator.info.address)
        except zmq.ZMQError as error:
            raise MonitorError(f"Cannot connect to {error}. Check the connection file.") from None
        dealer.send_multipart(frames)
        poller = zmq.Poller()
        poller.register(dealer, zmq.POLLIN)
        poller.register(events, zmq.POLLIN)
        # A network may be slow to connect, but a local socket that is there answers at once.
        patience = _RECONNECT_SECONDS * (1 if address.startswith("ipc://") else 4)
        until, greeted = min(deadline, time.monotonic() + patience), False
        while ready := dict(poller.poll(max(1, int(1000 * (until - time.monotonic()))))):
            if dealer in ready:
                return dealer.recv_multipart(copy=False)
            event = recv_monitor_message(events)["event"]
            if event & _REFUSED:
                return "refused"
            if event == zmq.EVENT_DISCONNECTED:
                return "lost" if greeted else "hung up"
            greeted = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            until = time.monotonic() + _ONCE_CONNECTED * timeout if greeted else deadline
        return "silent"


def _checked(reply: m.Reply, expected: type[R]) -> R:
    if isinstance(reply, m.Failure):
        raise reply.error()
    if not isinstance(reply, expected):
        raise MonitorError(f"The monitor sent {reply.type!r}. {_CHECK_VERSION}")
    return reply


def _built(model: type[M], **fields: Any) -> M:
    try:
        return model(**fields)
    except ValidationError as error:
        raise InputError(first_problem(error).removeprefix("query.")) from None


def _given(field: T | None) -> T:
    if field is None:
        raise MonitorError(f"The monitor's answer is empty. {_CHECK_VERSION}")
    return field
