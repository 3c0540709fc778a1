"""Finding a monitor, and starting the user's own if need be."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path

import zmq

from streamdiag.model.errors import MonitorError
from streamdiag.store.home import Home
from streamdiag.wire.connection import ConnectionInfo, read_connection

Socket = zmq.Socket[bytes]
MonitorArgument = str | os.PathLike[str] | None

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
