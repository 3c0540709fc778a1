import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import zmq
from r_support import installed
from support import cli, need_module

import streamdiag as sd

DRIVERS = Path(__file__).parent / "drivers"


@pytest.fixture(scope="session", autouse=True)
def command_on_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def r_package(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("r-library")):
        yield


@pytest.fixture
def serve_with_keys(serve):
    """Starts an encrypted monitor on a free loopback port, and returns its process."""
    return lambda: serve("--bind", "tcp://127.0.0.1:*").process


class Client:
    """A client in a process of its own. A third one needs only a driver like those here."""

    def __init__(self, process, folder):
        self.process, self.warnings = process, []
        self._file = str(folder / f"draws-{process.pid}")

    def reply(self, do, **order):
        print(json.dumps({"do": do, **order}), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline())
        self.warnings += reply["warnings"]
        return reply

    def do(self, do, **order):
        reply = self.reply(do, **order)
        assert "error" not in reply, reply
        return reply["value"]

    def fails(self, kind, do, **order):
        reply = self.reply(do, **order)
        assert reply.get("error") == kind, reply
        return reply["message"]

    def start(self, chains=1, names=("a", "b"), name="conformance", rule=None, **options):
        return self.do("start", name=name, names=names, chains=chains, rule=rule or {}, **options)

    def staged(self, draws, chain=0, **options):
        draws.tofile(self._file)
        return {"chain": chain, "file": self._file, "columns": draws.shape[1], **options}

    def push(self, draws, chain=0, **options):
        return self.do("push", **self.staged(draws, chain, **options))

    def draws(self, **options):
        self.do("draws", file=self._file, **options)
        return np.fromfile(self._file)


@pytest.fixture
def launch(request, spawn, tmp_path):
    def start(language, **options):
        if language == "r":
            request.getfixturevalue("r_package")
            command = ["Rscript", DRIVERS / "driver.R"]
        else:
            command = [sys.executable, DRIVERS / "driver.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return Client(spawn(command, **pipes, **options), tmp_path)

    return start


class Relay:
    """Stands between clients and the real monitor, to record and to spoil what passes.

    `on_request(header)` returns None to pass it on, False to drop it, or a reply to give instead.
    `on_reply(header)` returns the header to pass on, or None to drop it.
    """

    def __init__(self, folder):
        self.requests, self.running = [], True
        self.on_request, self.on_reply = lambda header: None, lambda header: header
        self._monitor = json.loads(Path(cli("connection").stdout.strip()).read_text())["address"]
        self._address, self.file = f"ipc://{folder}/socket", f"{folder}/monitor.json"
        Path(self.file).write_text(json.dumps({"address": self._address}))

    def work(self):
        context, upstream = zmq.Context(), {}
        front = context.socket(zmq.ROUTER)
        front.bind(self._address)
        while self.running:
            ready = zmq.select([front, *upstream.values()], [], [], 0.05)[0]
            if front in ready:
                peer, *frames = front.recv_multipart()
                self.requests.append((header := json.loads(frames[0]), frames[1:]))
                if peer not in upstream:
                    upstream[peer] = context.socket(zmq.DEALER)
                    upstream[peer].connect(self._monitor)
                if (reply := self.on_request(header)) is None:
                    upstream[peer].send_multipart(frames)
                elif reply:
                    reply = {"v": 1, "id": header["id"], **reply}
                    front.send_multipart([peer, json.dumps(reply).encode()])
            for peer, socket in upstream.items():
                if socket in ready:
                    first, *rest = socket.recv_multipart()
                    if reply := self.on_reply(json.loads(first)):
                        front.send_multipart([peer, json.dumps(reply).encode(), *rest])
        context.destroy(linger=0)


@pytest.fixture
def relay():
    with contextlib.ExitStack() as stack:
        between = Relay(stack.enter_context(tempfile.TemporaryDirectory()))  # a short path
        thread = threading.Thread(target=between.work)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, between, "running", False)
        yield between


@pytest.fixture(scope="session")
def confirm():
    """Checks (chains, draws, parameters) with ArviZ: the default rule, and the true means."""
    az, rule = need_module("arviz"), sd.Rule()

    def check(draws, truth):
        for values, mean in zip(np.moveaxis(draws, 2, 0), truth, strict=True):
            assert az.rhat(values) <= rule.rhat
            assert az.ess(values, method="bulk") >= rule.ess
            assert az.ess(values, method="tail", prob=(0.05, 0.95)) >= rule.ess
            assert abs(values.mean() - mean) < 4 * az.mcse(values)

    return check
