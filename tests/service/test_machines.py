"""Suspends, deleted files, clocks, host names, IPv6, and file systems that lack something."""

import json
import os
import shutil
import signal
import socket
import time

import numpy as np
import pytest
from support import ar, cli, eventually, missing, monitor_pid, push_all

import streamdiag as sd
from streamdiag.client.observer import Observer

AB = ["a", "b"]


def test_a_suspend_of_both_sides_counts_against_no_wait(serve, python):
    monitor = serve("--silent-after", 2)
    run = sd.start("frozen", AB, 2, rejoin_within=4)
    sampler = python(
        "from streamdiag.client import sender; sender._CLOSE_SECONDS = 3\n"
        "run = sd.open('frozen'); run.chain(0).extend(np.ones((99, 2)))\n"
        "run.chain(1).fail('oops')\n"
        "print(flush=True); input(); run.chain(0).push([1, 2]); print(flush=True); run.flush()\n"
        "run.chain(1, start=0).push([1, 2]); run.flush()"
    )
    sampler.stdout.readline()
    monitor.process.send_signal(signal.SIGSTOP)
    print(file=sampler.stdin, flush=True), sampler.stdout.readline()
    sampler.send_signal(signal.SIGSTOP)
    time.sleep(5)
    sampler.send_signal(signal.SIGCONT), monitor.process.send_signal(signal.SIGCONT)
    assert sampler.wait(30) == 0
    assert [chain.draws for chain in run.status().chains] == [100, 1]
    assert not {"silent", "verdict"} & {getattr(e, "kind", e.type) for e in run.events()}


def test_a_deleted_socket_and_connection_file_come_back(home):
    run = sd.start("socket", AB, 1)
    run.push([[1, 2]]), run.flush()
    first = monitor_pid(home)
    next(home.glob("hosts/*/socket")).unlink(), (home / "monitor.json").unlink()
    assert cli("stop", "socket").returncode == 0
    assert monitor_pid(home) == first


def test_a_new_run_works_at_once_after_a_long_home_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMDIAG_HOME", str(home := tmp_path / ("d" * 120)))
    for _ in range(2):
        run = sd.start("again", AB)
        assert [each.id for each in Observer().runs()] == [run.id]
        shutil.rmtree(home, ignore_errors=True)


@pytest.mark.parametrize("deleted", ["home", "run"])
def test_samplers_stop_when_their_run_is_deleted_under_a_served_monitor(serve, home, deleted):
    monitor = serve("--bind", "tcp://127.0.0.1:*")
    run = sd.start("doomed", AB, 1, monitor=monitor.file)
    run.push([[1, 2]]), run.flush()
    shutil.rmtree(home if deleted == "home" else home / "runs" / run.id, ignore_errors=True)
    with pytest.warns(RuntimeWarning, match="not recorded"):
        eventually(lambda: run.push([[1, 2]]) and run._in_step.loss)
        run.push([[1, 2]])
    with pytest.raises(sd.UndeliveredError):
        run.close()
    eventually(monitor.file.exists)
    push_all(after := sd.start("after", AB, monitor=monitor.file), ar())
    assert after.wait(30).status == "converged"
    assert monitor_pid(home) == monitor.process.pid


def test_a_clock_that_steps_back_reorders_no_runs_and_lengthens_none(fake, serve, tmp_path):
    step = tmp_path / "step"
    fake(f"now = time.time\ntime.time = lambda: now() - 3600 * pathlib.Path('{step}').exists()")
    monitor = serve()
    old = sd.start("clock", AB, 1, sd.Rule(max_time=2))
    old.push([[1, 2]]), old.flush()
    step.touch()
    assert old.wait(30).status == "out_of_budget"
    monitor.kill(), monitor.start()
    new = sd.start("clock", AB)
    assert sd.open("clock").id == new.id
    assert [(run.id, run.seconds >= 0) for run in Observer().runs()] == [
        (new.id, True),
        (old.id, True),
    ]


def test_a_run_goes_on_when_the_host_is_renamed(home, fake, monkeypatch):
    values, run = ar(), sd.start("renamed", AB)
    run.chain(0).extend(values[0]), run.flush()
    fake("socket.gethostname = lambda: 'renamed.example'")
    monkeypatch.setattr(socket, "gethostname", lambda: "renamed.example")
    os.kill(monitor_pid(home), signal.SIGKILL)
    run.chain(1).extend(values[1]), run.flush()  # this starts the monitor again
    assert cli("stop", "renamed").returncode == 0
    np.testing.assert_array_equal(run.draws(all=True, chain=1)[0], values[1])
    assert len(list(home.glob("hosts/*/monitor.json"))) == 1


@pytest.mark.parametrize(
    ("options", "address"),
    [
        (["--bind", "tcp://[::1]:*"], "tcp://[::1]:"),
        (["--bind", "tcp://[::1]:*", "--advertise", "::1"], "tcp://[::1]:"),
        (["--bind", "tcp://localhost:*", "--advertise", "localhost"], "tcp://localhost:"),
        (["--bind", "tcp://six:*", "--advertise", "six"], "tcp://six:"),
        (["--bind", "tcp://0.0.0.0:*", "--advertise", "six"], "tcp://six:"),
    ],
)
def test_ipv6_addresses_and_names(serve, namespace, python, tmp_path, options, address):
    (hosts := tmp_path / "hosts").write_text("::1 six localhost\n127.0.0.1 localhost\n")
    _, enter = namespace(f"ip link set lo up && mount --bind {hosts} /etc/hosts", "-n")
    if not socket.has_ipv6:
        missing("IPv6")
    monitor = serve(*options, prefix=enter)
    assert json.loads(monitor.file.read_text())["address"].startswith(address)
    program = f"with sd.start('six', ['a'], 1, monitor='{monitor.file}') as r: r.push([[1]])"
    assert python(program, prefix=enter).wait(60) == 0
    assert sd.open("six").wait(30).draws == 1


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "import fcntl\ndef no(*_): raise OSError(errno.ENOSYS, 'Function not implemented')\n"
            "fcntl.flock = no",
            "cannot lock files",
        ),
        (
            "import zmq\ndef no(*_): raise zmq.ZMQError(errno.EOPNOTSUPP)\n"
            "bind = zmq.Socket.bind\n"
            "zmq.Socket.bind = lambda s, at: (no if at.startswith('ipc') else bind)(s, at)",
            "may lack Unix sockets",
        ),
    ],
    ids=["flock", "sockets"],
)
def test_a_file_system_that_lacks_something_is_named(home, fake, code, words):
    fake(code)
    with pytest.raises(sd.MonitorError, match=f"{words}.*STREAMDIAG_HOME"):
        sd.start("nowhere", AB)
    refused = cli("serve").stderr
    assert (words in refused, "Traceback" in refused) == (True, False)
