"""Runs a monitor: the one for this home on this host, with its connection files."""

import contextlib
import fcntl
import logging
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import IO

from streamdiag.model.errors import InputError, MonitorError, StreamdiagError
from streamdiag.monitor.server import Server
from streamdiag.monitor.settings import Settings
from streamdiag.monitor.sockets import Context, Listener, MonitorKeys, ask_to_leave
from streamdiag.store.home import Home
from streamdiag.wire.connection import ConnectionInfo, published, write_private
from streamdiag.wire.messages import RELEASE

log = logging.getLogger("streamdiag")

_HANDOVER_SECONDS = 15.0
_REPAIR_SECONDS = 1.0  # a file put back at once could make an `rm -r` of the whole home fail


def serve(home: Home, settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C, then end the process. Returns if another monitor will do."""
    if settings.bind and not settings.bind.startswith("tcp://"):
        raise InputError(f"Cannot bind {settings.bind!r}. Give one such as tcp://0.0.0.0:5557.")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    os.umask(0o077)
    if not (lock := _take_over(home, settings)):
        return
    sys.setswitchinterval(0.001)  # a worker's Python must not hold up acknowledgements
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each sampler process is a socket
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    with contextlib.closing(_Endpoints(home, settings, lock)) as endpoints:
        server = Server(home, settings, endpoints.listeners, endpoints.maintain)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "running", False))
        endpoints.publish()
        server.serve()
    log.info("Stopped")
    # A check in progress can run for minutes, and the next monitor redoes it anyway.
    os._exit(0)


class _Endpoints:
    """The lock, the sockets and the connection files by which clients find this monitor."""

    def __init__(self, home: Home, settings: Settings, lock: IO[str]) -> None:
        self._home, self._settings, self._lock = home, settings, lock
        self._socket, self._runs = home.socket_path, home.private("runs")
        context = Context()
        self.listeners = [Listener(context, f"ipc://{self._socket}")]
        self._socket_inode, self._intact_at = _inode(self._socket), time.monotonic()
        local = ConnectionInfo(
            address=self.listeners[0].address(),
            host=home.host,
            pid=os.getpid(),
            on_demand=settings.on_demand,
            release=RELEASE,
        )
        self._files = {home.host_file: local}
        self._shared, self._keys = home.root / "monitor.json", None
        if settings.bind:
            self._keys = keys = MonitorKeys.kept_in(home.private("keys"))
            self.listeners.append(Listener(context, settings.bind, keys, settings.advertise))
            bound = {"address": self.listeners[1].address(), "server_key": keys.server.public}
            for file, pair in (("observer.json", keys.observer), ("monitor.json", keys.writer)):
                self._files[home.root / file] = local.model_copy(update={**bound, "keys": pair})
        elif not (
            (other := published(self._shared)) and other.host != home.host and settings.on_demand
        ):
            self._files[self._shared] = local

    def publish(self) -> None:
        for path in self._files:
            self._write(path)
        log.info(
            "Listening on %s; runs are in %s", [*self._files.values()][-1].address, self._home.root
        )
        if self._settings.bind:
            observers = self._home.root / "observer.json"
            log.info("Give samplers %s, and observers %s", self._shared, observers)

    def maintain(self) -> bool:
        """Put back whatever has been deleted, and return whether to go on serving.

        An on-demand monitor leaves a deleted home alone; a client that needs one starts another.
        """
        has_lock = _inode(Path(self._lock.name)) == os.fstat(self._lock.fileno()).st_ino
        if not (has_lock and self._runs.exists()) and not self._restore_home(has_lock):
            return False
        has_socket = _inode(self._socket) == self._socket_inode
        missing = [path for path in self._files if not path.exists()]
        if has_socket and not missing:
            self._intact_at = time.monotonic()
        elif time.monotonic() - self._intact_at > _REPAIR_SECONDS:
            with contextlib.suppress(OSError, StreamdiagError):  # the next call tries again
                if not has_socket:
                    self.listeners[0].bind(f"ipc://{self._home.socket_path}")
                    self._socket_inode = _inode(self._socket)
            for path in missing:
                self._write(path)
        return True

    def close(self) -> None:
        """Take away what is still ours: the next monitor may have made its own already."""
        for path, info in self._files.items():
            if published(path) == info:
                path.unlink(missing_ok=True)
        if _inode(self._socket) == self._socket_inode:
            self._socket.unlink(missing_ok=True)

    def _restore_home(self, has_lock: bool) -> bool:
        if self._settings.on_demand:
            return False
        log.warning("%s was deleted, and is made again", self._home.root)
        with contextlib.suppress(OSError):  # it may still be being deleted
            self._home.private("runs")
            if not has_lock:
                self._lock = _take_over(self._home, self._settings) or self._lock
            if self._keys:
                self._keys.save(self._home.private("keys"))
        return True

    def _write(self, path: Path) -> None:
        """A monitor must run on a full disk too, or no run could be stopped or removed."""
        with contextlib.suppress(OSError):
            content = self._files[path].model_dump_json(indent=2, exclude_none=True)
            write_private(path, content.encode())


def _take_over(home: Home, settings: Settings) -> IO[str] | None:
    """Take this host's lock, or return None if the monitor that has it will do.

    One started on demand gives way to one started by hand, and to a later release.
    """
    began, file = time.monotonic(), home.host_file
    lock = file.with_name("lock").open("w")
    while not _try_lock(lock, home):
        time.sleep(0.05)  # a monitor that has just taken the lock first clears a stale file
        other, waited = published(file), time.monotonic() - began
        gives_way = (
            other and other.on_demand and (other.release < RELEASE or not settings.on_demand)
        )
        if settings.on_demand and ((other and not gives_way) or waited > _HANDOVER_SECONDS):
            lock.close()
            return None
        if waited > _HANDOVER_SECONDS or (other and not gives_way and waited > 1):
            raise MonitorError(
                f"A monitor{f' (process {other.pid})' if other else ''} already serves "
                f"{home.root}. Use it, end it, or set another STREAMDIAG_HOME."
            )
        if gives_way:
            ask_to_leave(f"ipc://{home.socket_path}")
    file.unlink(missing_ok=True)
    return lock


def _try_lock(lock: IO[str], home: Home) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise MonitorError(
            f"The file system of {home.root} cannot lock files (flock: {error.strerror}). Set "
            "STREAMDIAG_HOME to a local folder, or on Lustre have it mounted with -o flock."
        ) from None
    return True


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None
