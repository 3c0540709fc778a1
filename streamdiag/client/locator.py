"""Finding a monitor, and starting the user's own if need be."""

import os
import socket
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path

import zmq

from streamdiag.model.errors import InputError, MonitorError
from streamdiag.store.home import Home
from streamdiag.wire.connection import (
    ConnectionInfo,
    is_listening,
    only_ipv6,
    published,
    read_connection,
    tcp_host,
)
from streamdiag.wire.messages import RELEASE

Socket = zmq.Socket[bytes]
MonitorArgument = str | os.PathLike[str] | None

_STARTUP_SECONDS = 3.0  # a second monitor is not started sooner than this after the first
_TAKEOVER_SECONDS = 15.0
_CONNECT_MILLISECONDS = 5_000  # before a new try; the system's own come ever further apart
_MOST_SOCKETS = 16_384
_LONGEST_STEP = 1.0  # seconds

_asked_to_leave: set[int] = set()  # the processes of older monitors


class Stopwatch:
    """Counts the time in which this process runs. Read it often: a long gap is a suspend."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(_LONGEST_STEP, self._read_at - before)
        return self._seconds


@cache
def _context(pid: int) -> zmq.Context[Socket]:
    """One for each process: what a forked child sends through its parent's is lost."""
    context: zmq.Context[Socket] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MOST_SOCKETS)
    return context


class Locator:
    """Where a monitor is. It carries the keys, so a pickled one needs no connection file."""

    def __init__(self, monitor: MonitorArgument = None) -> None:
        if not isinstance(monitor, str | os.PathLike | None):
            raise InputError(f"monitor is {monitor!r:.80}. Give the path of a connection file.")
        given = monitor or os.environ.get("STREAMDIAG_MONITOR")
        if given and "://" in str(given):
            raise MonitorError(
                f"{given} is an address. Give the path of the connection file that "
                "`streamdiag serve` wrote, which also holds the keys."
            )
        self.file = Path(given).expanduser().absolute() if given else None
        self.home = Home() if self.file else Home.in_use()
        self._spawned = -_STARTUP_SECONDS
        self._reached_from: int | None = None  # a process that is known to be on its machine
        if self.file:
            self._use(read_connection(self.file))
        else:
            self._use(ConnectionInfo(address=f"ipc://{self.home.socket_path}", host=self.home.host))
            self._reached_from = os.getpid()

    def check_reachable(self) -> None:
        """Refuse a monitor that listens only on another host. A host's name may have changed."""
        scheme, _, path = self.info.address.partition("://")
        if scheme != "ipc" or self._reached_from in (os.getpid(), os.getppid()):
            return
        if self.info.host not in ("", here := socket.gethostname()) and not is_listening(path):
            raise MonitorError(
                f"This run's monitor serves only {self.info.host}, and this is {here}. Start one "
                "with `streamdiag serve --bind tcp://0.0.0.0:5557`, and pass its monitor.json as "
                "monitor=."
            )
        self._reached_from = os.getpid()

    def refresh(self) -> None:
        """A restarted monitor may have another port; its key shows that it is the same one."""
        info = published(self.file) if self.file else None
        keys = self.info.server_key, self.info.keys
        if info and info != self.info and (info.server_key, info.keys) == keys:
            self._use(info)

    def socket(self) -> Socket:
        """A socket with the monitor's keys, not yet connected."""
        dealer = _context(os.getpid()).socket(zmq.DEALER)
        dealer.linger = 0
        dealer.rcvhwm = 0
        dealer.reconnect_ivl = 20
        dealer.reconnect_ivl_max = 0 if self.info.address.startswith("ipc://") else 500
        dealer.connect_timeout = _CONNECT_MILLISECONDS
        dealer.ipv6 = self._ipv6
        if self.info.keys and self.info.server_key:
            dealer.curve_serverkey = self.info.server_key.encode()
            dealer.curve_publickey = self.info.keys.public.encode()
            dealer.curve_secretkey = self.info.keys.secret.encode()
        return dealer

    def revive(self) -> subprocess.Popen[bytes] | None:
        """Start the user's own monitor if it is the one in use and is not up, and return it."""
        if self.file or 0 <= time.monotonic() - self._spawned < _STARTUP_SECONDS:
            return None
        return None if is_listening(self.home.socket_path) else self._spawn()

    def take_over(self) -> None:
        """If the user's own monitor is an on-demand one of an older version, replace it."""
        if self.file or not (older := self._older_monitor()) or older.pid in _asked_to_leave:
            return
        _asked_to_leave.add(older.pid)
        monitor, waited = self._spawn(), Stopwatch()
        while (
            self._older_monitor() and monitor.poll() is None and waited.seconds < _TAKEOVER_SECONDS
        ):
            time.sleep(0.02)

    def check_started(self, monitor: subprocess.Popen[bytes]) -> None:
        """If this monitor could not start, raise an error with the last line of its log."""
        if (monitor.returncode or 0) > 0:
            cause = "".join(self.log.read_text(errors="replace").splitlines()[-1:])
            raise MonitorError(f"The monitor cannot start. {cause or f'See {self.log}.'}")

    @property
    def log(self) -> Path:
        """Where a monitor that was started on demand logs."""
        return self.home.host_folder / "monitor.log"

    def _use(self, info: ConnectionInfo) -> None:
        self._ipv6 = info.address.startswith("tcp://") and only_ipv6(tcp_host(info.address))
        self.info = info

    def _older_monitor(self) -> ConnectionInfo | None:
        info = published(self.home.host_file)
        return info if info and info.on_demand and info.release < RELEASE else None

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._spawned = time.monotonic()
        environment = {"STREAMDIAG_HOME": str(self.home.root), "OPENBLAS_NUM_THREADS": "1"}
        with self.log.open("ab") as log:
            monitor = subprocess.Popen(
                [sys.executable, "-m", "streamdiag.monitor", self.home.host],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=os.environ | environment,
                start_new_session=True,
            )
        threading.Thread(target=monitor.wait, daemon=True).start()
        return monitor
