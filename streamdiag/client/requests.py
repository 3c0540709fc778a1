"""One request and its reply, on a socket of their own, so that any thread or fork may ask."""

import time
from typing import TypeVar

import zmq
from zmq.utils.monitor import recv_monitor_message

from streamdiag.client.locator import Locator, Socket
from streamdiag.model.errors import InputError, MonitorError
from streamdiag.wire import messages as m

R = TypeVar("R", bound=m.Reply)

TIMEOUT = 10.0
_ONCE_CONNECTED = 6  # times the timeout; a monitor that is there may be at work on the reply
_RECONNECT_SECONDS = 1.0
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_WATCHED = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSED
_HANG_UPS = 5  # a monitor with another key hangs up in the handshake without a word


class Unreachable(MonitorError):
    """No reply came; asking again may work."""


def ask(
    locator: Locator,
    request: m.Request,
    expected: type[R],
    payload: bytes = b"",
    *,
    timeout: float = TIMEOUT,
    start: bool = True,
) -> tuple[R, memoryview]:
    """Every request is safe to repeat, and is sent again if the monitor restarts."""
    locator.check_reachable()
    frames = [m.encode(request), *([payload] if payload else [])]
    deadline, hang_ups = time.monotonic() + timeout, 0
    while True:
        if start:
            locator.revive()
        with locator.socket() as dealer, dealer.get_monitor_socket(_WATCHED) as events:
            try:
                outcome = _attempt(dealer, events, locator.info.address, frames, timeout, deadline)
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
            remedy = "Start it with `streamdiag serve`." if locator.file else f"See {locator.log}."
            raise Unreachable(f"No answer from the monitor at {locator.info.address}. {remedy}")
        time.sleep(0.1 * bool(hang_ups))
        locator.refresh()


def _attempt(
    dealer: Socket,
    events: Socket,
    address: str,
    frames: list[bytes],
    timeout: float,
    deadline: float,
) -> list[zmq.Frame] | str:
    try:
        dealer.connect(address)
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
        raise error_for(reply)
    if not isinstance(reply, expected):
        raise MonitorError(
            f"The monitor sent {reply.type!r}. Is it the same version of streamdiag?"
        )
    return reply


def error_for(failure: m.Failure) -> InputError | MonitorError:
    users = failure.code in ("invalid", "unknown_run", "gap", "conflict")
    return (InputError if users else MonitorError)(failure.message)
