import contextlib
import os
import signal
import subprocess

import psutil
import pytest
from support import COMMAND, eventually, monitor_pid, stop_monitor


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """One on-demand monitor serves the tests that need none of their own."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STREAMDIAG_HOME", str(home))
        patch.delenv("STREAMDIAG_MONITOR", raising=False)
        yield home
    stop_monitor(home)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home, for a test that needs its own monitor."""
    folder = tmp_path / "home"
    monkeypatch.setenv("STREAMDIAG_HOME", str(folder))
    yield folder
    stop_monitor(folder)


@pytest.fixture
def spawn():
    """Starts processes, and ends those that the test leaves running."""
    started = []

    def start(command, *, with_children=False, **options):
        process = subprocess.Popen(list(map(str, command)), text=True, **options)
        started.append((process, with_children))
        return process

    yield start
    for process, with_children in started:
        if with_children and process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        with contextlib.suppress(BrokenPipeError), process:  # which closes its pipes, and waits
            process.kill()


class Monitor:
    """A `streamdiag serve` process that a test can kill and start again."""

    def __init__(self, home, options, prefix=()):
        self.home, self.file = home, home / "monitor.json"
        self._command = [*prefix, *COMMAND, "serve", *map(str, options)]
        self._log = home.with_name(f"{home.name}.log")

    def start(self):
        with self._log.open("a") as log:
            environment = os.environ | {"STREAMDIAG_HOME": str(self.home)}
            self.process = subprocess.Popen(self._command, env=environment, stderr=log)
        eventually(self._ready)
        return self

    def _ready(self):
        assert self.process.poll() is None, self.log
        try:
            return monitor_pid(self.home) == self.process.pid
        except FileNotFoundError:
            return False

    def kill(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(30)

    @property
    def log(self):
        return self._log.read_text()


@pytest.fixture
def serve(home):
    monitors = []

    def start(*options, home=home, prefix=()):
        monitors.append(Monitor(home, options, prefix))
        return monitors[-1].start()

    yield start
    for monitor in monitors:
        monitor.kill()
        (monitor.home / "monitor.json").unlink(missing_ok=True)
        assert "Traceback" not in monitor.log


def pytest_configure():
    # A shell ignores Ctrl-C in its background jobs, and the tests that send it would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
