import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import COMMAND, ROOT, eventually, missing, monitor_pid, need_program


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


@pytest.fixture
def python():
    """Starts programs that have numpy and streamdiag at hand, and ends those left running."""
    with contextlib.ExitStack() as stack:

        def start(program, prefix=(), **options):
            head = "import os, numpy as np, streamdiag as sd\n"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [*prefix, sys.executable, "-c", head + program]
            process = stack.enter_context(subprocess.Popen(command, **pipes, **options))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Makes every Python that starts from now on run this code first."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text("import errno, pathlib, socket, time\n" + code)
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")

    return install


@pytest.fixture
def namespace():
    """Makes a mount namespace that a script sets up: its root from outside, and how to get in."""
    with contextlib.ExitStack() as stack:

        def make(script, *more):
            shell = ["sh", "-c", f"{script} && echo ready && read _"]
            command = [need_program("unshare"), "-Urm", *more, *shell]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen(command, **pipes))
            if not holder.stdout.readline():
                missing("a mount namespace")
            enter = [need_program("nsenter"), f"-t{holder.pid}", "-U", "-m", *more]
            return f"/proc/{holder.pid}/root", [
                *enter,
                "--preserve-credentials",
                f"--wd={Path.cwd()}",
            ]

        yield make


@pytest.fixture
def small_disk(tmp_path, namespace):
    """Puts a home's runs on a small tmpfs: its path from outside, and how to get in."""

    def mount(home, megabytes):
        (inside := tmp_path / "small").mkdir(), home.mkdir()
        (home / "runs").symlink_to(inside)
        root, enter = namespace(f"mount -t tmpfs -o size={megabytes}m none {inside}")
        return Path(f"{root}{inside}"), enter

    return mount
