import os
import signal
import subprocess

import pytest
from support import COMMAND, eventually, monitor_pid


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
