import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import zmq
from support import IMPORTS, ROOT, missing, need_program


@pytest.fixture
def python(spawn):
    """Starts programs that have numpy and streamdiag at hand."""

    def start(program, prefix=(), **options):
        command = [*prefix, sys.executable, "-c", IMPORTS + program]
        return spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)

    return start


@pytest.fixture
def dealer():
    """Connects bare sockets to an address."""
    context, sockets = zmq.Context(), []

    def connect(address):
        sockets.append(socket := context.socket(zmq.DEALER))
        socket.rcvtimeo = 30_000
        socket.connect(address)
        return socket

    yield connect
    context.destroy(linger=0)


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
