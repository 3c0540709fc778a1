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

from streamdiag.model.errors import InputError, MonitorError
from streamdiag.monitor.server import Server
from streamdiag.monitor.settings import Settings
from streamdiag.monitor.sockets import Context, Listener, MonitorKeys, ask_to_leave
from streamdiag.store.home import Home
from streamdiag.wire.connection import ConnectionInfo, read_connection, write_private
from streamdiag.wire.messages import RELEASE

log = logging.getLogger("streamdiag")

_HANDOVER_SECONDS = 15.0


def serve(home: Home, settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C, then end the process. Returns if another monitor will do."""
    if settings.bind and not settings.bind.startswith("tcp://"):
        raise InputError(f"Cannot bind {settings.bind!r}. Give one such as tcp://0.0.0.0:5557.")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    os.umask(0o077)
    with (home.host_folder / "lock").open("w") as lock:
        if not _take_over(lock.fileno(), home, settings):
            return
        sys.setswitchinterval(0.001)  # a worker's Python must not hold up acknowledgements
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each sampler process is a socket
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
        _listen(home, settings)
        log.info("Stopped")
        # A check in progress can run for minutes, and the next monitor redoes it anyway.
        os._exit(0)


def _listen(home: Home, settings: Settings) -> None:
    context = Context()
    listeners = [Listener(context, f"ipc://{home.socket_path}")]
    local = ConnectionInfo(
        address=listeners[0].address(),
        host=home.host,
        pid=os.getpid(),
        on_demand=settings.on_demand,
        release=RELEASE,
    )
    files = {home.host_folder / "monitor.json": local}
    shared = home.root / "monitor.json"
    if settings.bind:
        keys = MonitorKeys.kept_in(home.private("keys"))
        listeners.append(Listener(context, settings.bind, keys))
        bound = {
            "address": listeners[1].address(settings.advertise),
            "server_key": keys.server.public,
        }
        files[home.root / "observer.json"] = local.model_copy(
            update={**bound, "keys": keys.observer}
        )
        files[shared] = local.model_copy(update={**bound, "keys": keys.writer})
    elif not (other := _published(shared)) or other.host == home.host or not settings.on_demand:
        files[shared] = local

    server = Server(home, settings, listeners)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "running", False))
    for path, info in files.items():
        write_private(path, info.model_dump_json(indent=2, exclude_none=True).encode())
    try:
        log.info("Listening on %s; runs are in %s", files.get(shared, local).address, home.root)
        if settings.bind:
            log.info("Give samplers %s, and observers %s", shared, home.root / "observer.json")
        server.serve()
    finally:
        for path, info in files.items():
            if _published(path) == info:
                path.unlink(missing_ok=True)
    home.socket_path.unlink(missing_ok=True)


def _take_over(lock: int, home: Home, settings: Settings) -> bool:
    """Take this host's lock. A monitor started on demand gives way to one started by hand."""
    began = time.monotonic()
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (home.host_folder / "monitor.json").unlink(missing_ok=True)
            return True
        if settings.on_demand:
            return False
        time.sleep(0.05)  # a monitor that has just taken the lock first clears a stale file
        other = _published(home.host_folder / "monitor.json")
        waited = time.monotonic() - began
        if waited > _HANDOVER_SECONDS or (other and not other.on_demand and waited > 1):
            raise MonitorError(
                f"A monitor{f' (process {other.pid})' if other else ''} already serves "
                f"{home.root}. Use it, end it, or set another STREAMDIAG_HOME."
            )
        if other and other.on_demand:
            ask_to_leave(f"ipc://{home.socket_path}")


def _published(path: Path) -> ConnectionInfo | None:
    try:
        return read_connection(path)
    except MonitorError:
        return None
