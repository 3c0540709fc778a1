"""Requests to a monitor, and their replies. A run is given by its name or its id."""

import contextlib
import math
import secrets
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from numbers import Real
from typing import Any, Literal

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from streamdiag.client.locator import Locator, MonitorArgument, Socket, Stopwatch
from streamdiag.model.draws import Array
from streamdiag.model.errors import AbandonedError, InputError, MonitorError
from streamdiag.model.events import Event, VerdictReached
from streamdiag.model.record import LARGEST_FRAME, validated
from streamdiag.model.spec import INTERFACE, RunSpec
from streamdiag.model.status import (
    RUNNING,
    ParameterDetail,
    ParameterTable,
    RunOverview,
    RunStatus,
    WarmupTraces,
)
from streamdiag.model.text import printable
from streamdiag.model.verdict import Verdict
from streamdiag.wire import messages as m

TIMEOUT = 10.0
_ONCE_CONNECTED = 6  # times the timeout; a monitor that is there may be at work on the reply
_RECONNECT_SECONDS = 1.0
_POLL_MILLISECONDS = 100
_NEXT_RUN_SECONDS = 0.2  # between two looks for it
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

    def ask[R: m.Reply](
        self, request: m.Request, expected: type[R], timeout: float = math.inf
    ) -> R:
        """Send any request, and return its reply or raise its refusal."""
        return self.exchange(request, expected, timeout)[0]

    def start(
        self, spec: RunSpec, key: str | None = None, continue_from: str | None = None
    ) -> m.Opened:
        """Start a run. Requests with the same `key` start one run between them."""
        request = validated(
            m.Start, key=key or secrets.token_hex(16), spec=spec, continue_from=continue_from
        )
        if len(m.encode(request)) > LARGEST_FRAME:
            raise InputError(f"The names take over {LARGEST_FRAME >> 20} MiB in all. Shorten them.")
        opened = None
        while not opened:
            with contextlib.suppress(m.StillCopying):  # the monitor holds each reply for a while
                opened = self.ask(request, m.Opened)
        if continue_from and not opened.continued_from:
            self.stop(opened.run)  # the first release removes only a finished run
            self.remove(opened.run)
            raise MonitorError(
                "The monitor runs an older version of streamdiag, which cannot go on from a run. "
                "Upgrade it, and start it again."
            )
        if opened.notice:
            print(f"streamdiag: {printable(opened.notice)}", file=sys.stderr)
        return opened

    def open(self, run: str) -> m.Opened:
        """The run's id, settings and current orders."""
        return self.ask(validated(m.Open, run=run), m.Opened)

    def runs(self, name: str | None = None) -> list[RunOverview]:
        """All runs, or those with this name, newest first."""
        runs = _present(self.ask(validated(m.GetRuns, name=name), m.Answer).runs)
        return [run for run in runs if name in (None, run.name)]  # an older monitor gives all

    def next_run(self, name: str, timeout: float | None = None, since: float = 0.0) -> str:
        """Block until a run of this name starts, and return its id.

        An unfinished one that started in the last `since` seconds counts too.
        """
        deadline = _deadline(timeout)
        before = {
            run.id for run in self.runs(name) if run.seconds >= since or run.state not in RUNNING
        }
        while True:
            with contextlib.suppress(Unreachable):
                if new := [run.id for run in self.runs(name) if run.id not in before]:
                    return new[-1]
            if time.monotonic() >= deadline:
                raise TimeoutError(f"No new run {name!r} has started after {timeout:g} s.")
            time.sleep(_NEXT_RUN_SECONDS)

    def status(self, run: str, *, fresh: bool = False) -> RunStatus:
        """With `fresh`, it waits for figures that cover every stored draw."""
        return _present(self.ask(validated(m.GetStatus, run=run, fresh=fresh), m.Answer).status)

    def parameters(self, run: str, **query: Any) -> ParameterTable:
        """Takes the fields of `TableQuery`."""
        return _present(self.ask(validated(m.GetTable, run=run, query=query), m.Answer).parameters)

    def parameter(self, run: str, name: str, **query: Any) -> ParameterDetail:
        """Takes the fields of `DetailQuery`."""
        request = validated(m.GetDetail, run=run, query={"name": name, **query})
        return _present(self.ask(request, m.Answer).parameter)

    def warmup(self, run: str, **query: Any) -> WarmupTraces:
        """Takes the fields of `WarmupQuery`."""
        return _present(self.ask(validated(m.GetWarmup, run=run, query=query), m.Answer).warmup)

    def events(self, run: str, *, since: int = 0, follow: bool = False) -> Iterator[Event]:
        """Past events; with `follow`, then live ones up to the verdict, through any restart."""
        while True:
            try:
                request = validated(m.GetEvents, run=run, since=since, wait=follow)
                events = _present(self.ask(request, m.Answer).events)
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
        return self.ask(validated(m.GetVerdict, run=run), m.Answer).verdict

    def wait(
        self, run: str, timeout: float | None = None, *, keep_waiting: bool = False
    ) -> Verdict:
        """Block until the verdict, through any restart of the monitor.

        Raises `AbandonedError` once all the samplers have gone, unless told to `keep_waiting`.
        """
        deadline = _deadline(timeout)
        while True:
            left = max(0.0, deadline - time.monotonic())
            with contextlib.suppress(Unreachable):
                request = validated(
                    m.GetVerdict, run=run, wait=min(left, 2), unless_abandoned=not keep_waiting
                )
                answer = self.ask(request, m.Answer, max(left, 1))
                if answer.verdict:
                    return answer.verdict
                if answer.abandoned and not keep_waiting:
                    raise AbandonedError(answer.abandoned)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Run {run!r} has no verdict after {timeout:g} s.")

    def stop(self, run: str) -> Verdict:
        """Stop the samplers. A verdict that came first stands.

        While the monitor's disk refuses writes, the verdict's first blocker says that it is not
        recorded.
        """
        while True:
            self.ask(validated(m.Stop, run=run), m.Ack)  # again each time: a restart forgets it
            answer = self.ask(m.GetVerdict(run=run, wait=2), m.Answer)
            if verdict := answer.verdict or answer.unrecorded:
                return verdict

    def set_rule(
        self,
        run: str,
        settings: Mapping[str, Any],
        clear: Iterable[str] = (),
        replace: bool = False,
    ) -> m.RuleSet:
        """Edit a live run's rule as `Rule.edited` does, or with `replace` the default rule."""
        fields = {"settings": settings, "clear": clear, "replace": replace}
        request = validated(
            m.SetRule, run=run, key=secrets.token_hex(16), interface=INTERFACE.get(), **fields
        )
        return self.ask(request, m.RuleSet)

    def remove(self, run: str, *, force: bool = False) -> None:
        """Delete a run that is finished or abandoned; with `force`, any, stopping its samplers."""
        self.ask(validated(m.Remove, run=run, force=force), m.Ack)

    def save_state(self, run: str, name: str, data: bytes) -> None:
        """Returns once the state is on the monitor's disk."""
        m.check_state_size(len(data))
        self.exchange(validated(m.SaveState, run=run, name=name), m.Ack, payload=data)

    def saved_state(self, run: str, name: str) -> bytes | None:
        """None if no state has this name."""
        answer, data = self.exchange(validated(m.GetState, run=run, name=name), m.Answer)
        return bytes(data) if answer.saved_state else None

    def read(
        self,
        run: str,
        chains: range,
        draws: range,
        width: int,
        *,
        warmup: bool = False,
        columns: Sequence[int] | None = None,
    ) -> Array:
        """Stored draws of a run with `width` names, as (chains, draws, columns)."""
        # Distinct and in order, so that as many as `width` are the same as all of them.
        asked = None if columns is None else sorted(set(columns))
        values = np.empty((len(chains), len(draws), width if asked is None else len(asked)))
        rows = max(1, min(len(draws), m.MOST_READ_VALUES // width))
        step = max(1, m.MOST_READ_VALUES // (rows * width))
        for chain, row in product(range(0, len(chains), step), range(0, len(draws), rows)):
            part = values[chain : chain + step, row : row + rows]
            request = m.Read(
                run=run,
                chain=chains[chain],
                chains=part.shape[0],
                start=draws[row],
                rows=part.shape[1],
                warmup=warmup,
                columns=None if asked is None else tuple(asked),
            )
            _, payload = self.exchange(request, m.Answer)
            sent = np.frombuffer(payload, m.FLOAT).reshape(*part.shape[:2], -1)
            if sent.shape != part.shape:  # an older monitor sends every column
                sent = sent.take(asked or [], axis=2)
            part[:] = sent
        if asked is None or columns is None:
            return values
        return values[..., np.searchsorted(asked, columns)]

    def exchange[R: m.Reply](
        self, request: m.Request, expected: type[R], timeout: float = math.inf, payload: bytes = b""
    ) -> tuple[R, memoryview]:
        """As `ask`, with draws. Each request has its own socket, and is resent on a restart."""
        locator, timeout = self.locator, min(timeout, self._timeout)
        locator.check_reachable()
        frames = [m.encode(request), *([payload] if payload else [])]
        waited, hang_ups, monitor = Stopwatch(), 0, None
        if self._start:
            locator.take_over()
        while True:
            if self._start:
                monitor = locator.revive() or monitor
            with self._connected() as (dealer, events):
                outcome = self._attempt(dealer, events, frames, timeout, waited)
            if isinstance(outcome, list):
                return _checked(m.decode_reply(outcome[0].bytes), expected), outcome[-1].buffer
            if monitor:
                locator.check_started(monitor)
            hang_ups = hang_ups + 1 if outcome == "hung up" else 0
            if outcome == "refused" or (hang_ups >= _HANG_UPS and locator.file):
                raise MonitorError(
                    f"The monitor at {locator.info.address} does not accept the keys in "
                    f"{locator.file}. Copy its current monitor.json or observer.json."
                )
            if waited.seconds >= timeout:
                remedy = _START_IT if locator.file else f"See {locator.log}."
                raise Unreachable(f"No answer from the monitor at {locator.info.address}. {remedy}")
            if hang_ups:
                time.sleep(0.1)
            locator.refresh()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[tuple[Socket, Socket]]:
        """A socket to the monitor, and one for its events."""
        with self.locator.socket() as dealer, dealer.get_monitor_socket(_WATCHED) as events:
            try:
                try:
                    dealer.connect(self.locator.info.address)
                except zmq.ZMQError as error:
                    message = f"Cannot connect to {error}. Check the connection file."
                    raise MonitorError(message) from None
                yield dealer, events
            finally:
                dealer.disable_monitor()

    def _attempt(
        self, dealer: Socket, events: Socket, frames: list[bytes], timeout: float, waited: Stopwatch
    ) -> list[zmq.Frame] | Literal["refused", "lost", "hung up", "silent"]:
        """The reply's frames, or why there is none. "hung up" means during the handshake."""
        dealer.send_multipart(frames)
        poller = zmq.Poller()
        poller.register(dealer, zmq.POLLIN)
        poller.register(events, zmq.POLLIN)
        # A network may be slow to connect, but a local socket that is there answers at once.
        patience = _RECONNECT_SECONDS * (1 if self.locator.info.address.startswith("ipc://") else 4)
        until, is_connected = min(timeout, waited.seconds + patience), False
        while (ready := dict(poller.poll(_POLL_MILLISECONDS))) or waited.seconds < until:
            if dealer in ready:
                return dealer.recv_multipart(copy=False)
            if events in ready:
                event = recv_monitor_message(events)["event"]
                if event & _REFUSED:
                    return "refused"
                if event == zmq.EVENT_DISCONNECTED:
                    return "lost" if is_connected else "hung up"
                is_connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
                until = waited.seconds + _ONCE_CONNECTED * timeout if is_connected else timeout
        return "silent"


def _deadline(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise InputError(f"timeout is {timeout!r:.80}. Give a number of seconds, or None.")
    return time.monotonic() + timeout


def _checked[R: m.Reply](reply: m.Reply, expected: type[R]) -> R:
    if isinstance(reply, m.Failure):
        raise reply.error()
    if not isinstance(reply, expected):
        raise MonitorError(f"The monitor sent {reply.type!r}. {_CHECK_VERSION}")
    return reply


def _present[T](field: T | None) -> T:
    if field is None:
        raise MonitorError(f"The monitor's answer is empty. {_CHECK_VERSION}")
    return field
