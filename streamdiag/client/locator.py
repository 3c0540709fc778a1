"""Finding a monitor, starting the user's own if need be, and asking it."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path
from typing import TypeVar

import zmq
from zmq.utils.monitor import recv_monitor_message

from streamdiag.model.errors import MonitorError
from streamdiag.store.home import Home
from streamdiag.wire import messages as m
from streamdiag.wire.connection import ConnectionInfo, read_connection

Socket = zmq.Socket[bytes]
MonitorArgument = str | os.PathLike[str] | None
R = TypeVar("R", bound=m.Reply)

TIMEOUT = 10.0
_ONCE_CONNECTED = 6  # times the timeout; a monitor that is there may be at work on the reply
_RECONNECT_SECONDS = 1.0
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_WATCHED = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSED
_HANG_UPS = 5  # a monitor with another key hangs up in the handshake without a word
_STARTUP_SECONDS = 3.0  # a second monitor is not started sooner than this after the first


@cache
def _context(pid: int) -> zmq.Context[Socket]:
    """One for each process: what a forked child sends through its parent's is lost."""
    return zmq.Context()


class Locator:
    """Where a monitor is. It carries the keys, so a pickled one needs no connection file."""

    def __init__(self, monitor: MonitorArgument = None) -> None:
        given = monitor or os.environ.get("STREAMDIAG_MONITOR")
        if given and "://" in str(given):
            raise MonitorError(
                f"{given} is an address. Give the path of the connection file that "
                "`streamdiag serve` wrote, which also holds the keys."
            )
        self.file = Path(given).expanduser().absolute() if given else None
        self.home = Home()
        self._spawned = -_STARTUP_SECONDS
        self.info = (
            read_connection(self.file)
            if self.file
            else ConnectionInfo(address=f"ipc://{self.home.socket_path}", host=self.home.host)
        )

    def check_reachable(self) -> None:
        """Refuse a monitor that listens only on another host."""
        local = self.info.address.startswith("ipc://")
        if local and self.info.host not in ("", here := socket.gethostname()):
            raise MonitorError(
                f"This run's monitor serves only {self.info.host}, and this is {here}. Start one "
                "with `streamdiag serve --bind tcp://0.0.0.0:5557`, and pass its monitor.json as "
                "monitor=."
            )

    def refresh(self) -> None:
        """A restarted monitor may have another port; its key shows that it is the same one."""
        if self.file:
            with contextlib.suppress(MonitorError):
                if (info := read_connection(self.file)).server_key == self.info.server_key:
                    self.info = info if info.keys == self.info.keys else self.info

    def socket(self) -> Socket:
        """A socket with the monitor's keys, not yet connected."""
        dealer = _context(os.getpid()).socket(zmq.DEALER)
        dealer.linger = 0
        dealer.rcvhwm = 0
        dealer.reconnect_ivl = 20
        dealer.reconnect_ivl_max = 0 if self.info.address.startswith("ipc://") else 500
        dealer.ipv6 = "[" in self.info.address
        if self.info.keys and self.info.server_key:
            dealer.curve_serverkey = self.info.server_key.encode()
            dealer.curve_publickey = self.info.keys.public.encode()
            dealer.curve_secretkey = self.info.keys.secret.encode()
        return dealer

    def revive(self) -> None:
        """Start the user's own monitor if it is the one in use and is not up."""
        if self.file or 0 <= time.monotonic() - self._spawned < _STARTUP_SECONDS:
            return
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(0.1)
            if probe.connect_ex(str(self.home.socket_path)) == 0:
                return
        self._spawned = time.monotonic()
        environment = {"STREAMDIAG_HOME": str(self.home.root), "OPENBLAS_NUM_THREADS": "1"}
        with self.log.open("ab") as log:
            monitor = subprocess.Popen(
                [sys.executable, "-m", "streamdiag.monitor"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=os.environ | environment,
                start_new_session=True,
            )
        threading.Thread(target=monitor.wait, daemon=True).start()

    @property
    def log(self) -> Path:
        """Where a monitor that was started on demand logs."""
        return self.home.host_folder / "monitor.log"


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
    """One request, on its own socket so that any thread or fork may ask; resent on a restart."""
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
        if hang_ups:
            time.sleep(0.1)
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
        raise reply.error()
    if not isinstance(reply, expected):
        raise MonitorError(
            f"The monitor sent {reply.type!r}. Is it the same version of streamdiag?"
        )
    return reply
