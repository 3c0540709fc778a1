"""Nobody learns of a verdict until a power cut could not take it back."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from support import ar, cli, eventually

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.spec import RunSpec
from streamdiag.monitor.run import ServedRun, Service
from streamdiag.monitor.status import status
from streamdiag.monitor.workers import TrackingJob
from streamdiag.store.folder import RunFolder
from streamdiag.wire import messages as m
from streamdiag.wire.connection import published

AB = ["a", "b"]


class Disk:
    """Real files, with writes and syncs that fail on demand, and a copy of what is synced.

    As on Linux, a failed sync forgets the bytes that it could not write.
    """

    def __init__(self, monkeypatch):
        self.fails = lambda call, name: False
        self.synced, self._dirty = {}, {}
        self._pwrite = os.pwrite
        monkeypatch.setattr(os, "pwrite", self._write)
        monkeypatch.setattr(os, "fsync", self._sync)
        self._paths, real_open = {}, os.open

        def named_open(path, *arguments, **options):
            self._paths[descriptor := real_open(path, *arguments, **options)] = Path(path).name
            return descriptor

        monkeypatch.setattr(os, "open", named_open)

    def _write(self, descriptor, data, offset):
        name, data = self._paths[descriptor], bytes(data)
        if failing := self.fails("write", name):
            data = data[: len(data) // 2]
        self._dirty.setdefault(name, []).append((offset, data))
        written = self._pwrite(descriptor, data, offset)
        if failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return written

    def _sync(self, descriptor):
        name = self._paths[descriptor]
        writes = self._dirty.pop(name, [])
        if self.fails("sync", name):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        for offset, data in writes:
            kept = self.synced.get(name, b"").ljust(offset, b"\0")
            self.synced[name] = kept[:offset] + data + kept[offset + len(data) :]


class Monitor:
    """One served run with no threads or sockets: the test says when each job runs and returns."""

    identity = b"sampler"

    def __init__(self, folder, monkeypatch):
        self.folder, self.run, self.now, self.acks = folder, None, 0.0, []
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        self.restart()

    def restart(self):
        if self.run:
            self.run.unload()
        self.started, self.finished = [], []
        self.run = ServedRun(RunFolder(self.folder.path), Service(self, [], 1e9), adopt=True)
        self.run.samplers.note(self, 0.0)

    def send(self, ack):
        self.acks.append(ack)
        return True

    def save(self, work, done=None):
        self.started.append((work, done)) if done else work()

    def track(self, work, done, values=0):
        self.started.append((work, done))

    sync = track

    def read(self, work, done):
        """Readings for views play no part in a verdict, and are left undone."""

    def work(self, which=0):
        work, done = self.started.pop(which)
        outcome = Future()
        try:
            outcome.set_result(work())
        except OSError as error:
            outcome.set_exception(error)
        self.finished.append((done, outcome))

    def collect(self):
        done, outcome = self.finished.pop(0)
        done(outcome)

    def tick(self):
        self.now += 1
        self.run.tick(self.now)
        self.run.advance(self.now)

    def settle(self):
        for _ in range(3):
            self.tick()
            while self.started:
                self.work()
                self.collect()

    def push(self, chain, values, start=0):
        push = m.Push(run="r", writer="w", chain=chain, start=start, rows=len(values))
        self.run.states.record(push, memoryview(values.tobytes()), self.now)

    def told(self):
        """Whether anyone could know, by any route."""
        shown = status(self.run)
        kinds = {event.type for event in self.run.journal.events}
        stops = [ack.stop for ack in (*self.acks, self.run.orders())]
        return bool(shown.verdict or shown.state == "converged" or "verdict" in kinds or any(stops))


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


@pytest.fixture
def monitor(disk, tmp_path, monkeypatch):
    folder = RunFolder.create(tmp_path, RunSpec(name="r", names=AB, chains=4), "key", "host")
    yield (monitor := Monitor(folder, monkeypatch))
    monitor.run.unload()


def assert_on_disk(disk, values, verdict):
    for chain, draws in enumerate(values[:, : verdict.draws]):
        assert disk.synced[f"chain-{chain}.f64"].startswith(draws.tobytes())
    events = [json.loads(line) for line in disk.synced["events.jsonl"].split(b"\n")[:-1]]
    assert [event["seq"] for event in events] == list(range(len(events)))
    verdicts = [event["verdict"] for event in events if event["type"] == "verdict"]
    assert verdicts == [verdict.model_dump(mode="json")]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("failure", "why"),
    [
        (("write", "events.jsonl"), "No space left"),
        (("sync", "chain-2.f64"), "Input/output error"),
        (("sync", "events.jsonl"), "Input/output error"),
        ("the sync of the verdict's own line", "Input/output error"),
    ],
)
def test_a_verdict_waits_for_the_disk_and_status_says_why(disk, monitor, failure, why, restart):
    values, log = ar(), monitor.folder.path / "events.jsonl"
    for chain in range(4):
        monitor.push(chain, values[chain])
    if isinstance(failure, tuple):
        disk.fails = lambda *call: call == failure
    else:
        disk.fails = lambda call, _: call == "sync" and b'"verdict"' in log.read_bytes()
    monitor.settle()
    if restart:
        monitor.restart()
        monitor.settle()
    assert not monitor.told()
    assert "converged" not in [event.type for event in monitor.run.journal.events]
    assert why in status(monitor.run).reason
    assert log.read_bytes().endswith(b"}\n")

    disk.fails = lambda *_: False
    monitor.settle()
    assert monitor.run.verdict == sd.replay(values, names=AB)
    assert monitor.acks[-1].stop
    assert why not in status(monitor.run).reason
    assert_on_disk(disk, values, monitor.run.verdict)


@pytest.mark.parametrize("seed", range(40))
def test_under_any_order_of_jobs_faults_and_restarts_a_known_verdict_is_on_disk(
    disk, monitor, seed
):
    rng, values, seen = random.Random(seed), ar(draws=4000), []
    expected = sd.replay(values, names=AB)
    assert expected.status == "converged"

    def fails(call, name):
        """The repair after a failed sync is left to work: nothing else holds those bytes."""
        return rng.random() < 0.15 and (call == "sync" or not in_job)

    disk.fails = fails
    for _ in range(3000):
        action, in_job = rng.random(), True
        if action < 0.02:
            monitor.restart()
        elif action < 0.3 and monitor.started:
            monitor.work(rng.randrange(len(monitor.started)))
        else:
            in_job = False
            if action < 0.6 and monitor.finished:
                monitor.collect()
            elif action < 0.8:
                monitor.tick()
            else:
                start = monitor.run.states.counts()[chain := rng.randrange(4)]
                try:
                    monitor.push(chain, values[chain, start : start + rng.randrange(900)], start)
                except OSError:
                    assert monitor.run.states.counts()[chain] == start
        events = monitor.run.journal.events
        assert events[: len(seen)] == seen[: len(events)]
        seen = max(seen, list(events), key=len)
        assert len(monitor.started) + len(monitor.finished) <= 2
        if monitor.told():
            assert_on_disk(disk, values, expected)
            if monitor.run.has_final_figures:
                break
    assert (monitor.run.verdict, monitor.run.figures.draws) == (expected, expected.draws)


def test_a_stop_during_a_check_that_fails_gives_its_verdict_at_once(monitor, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(TrackingJob, "track", fail)
    for chain, draws in enumerate(ar()):
        monitor.push(chain, draws)
    monitor.tick()
    monitor.run.end("stopped")
    monitor.settle()
    assert (monitor.run.verdict.status, monitor.run.verdict.draws) == ("stopped", 2000)


def test_a_job_that_returns_after_its_run_was_let_go_changes_nothing(monitor):
    for chain, draws in enumerate(ar()):
        monitor.push(chain, draws)
    monitor.tick()
    before = (monitor.folder.path / "events.jsonl").read_bytes()
    monitor.run.unload()
    monitor.work()
    monitor.collect()
    assert (monitor.started, monitor.told()) == ([], False)
    assert (monitor.folder.path / "events.jsonl").read_bytes() == before


def test_on_a_full_disk_a_verdict_waits_through_a_restart(serve, home, small_disk):
    outside, enter = small_disk(home, megabytes=2)
    monitor, values = serve("--keep-free", 0, prefix=enter), ar(draws=2048)
    run = sd.start("full", AB, monitor=monitor.file)
    for chain, draws in enumerate([*values[:3], values[3, :1]]):
        run.chain(chain).extend(draws)
    run.flush()

    # With the monitor down, complete chain 3, and leave 100 bytes in the events' last page.
    monitor.kill()
    log, page = outside / run.id / "events.jsonl", os.sysconf("SC_PAGESIZE")
    log.write_bytes(log.read_bytes().rstrip().ljust(page - 101) + b"\n")
    (outside / run.id / "chain-3.f64").write_bytes(values[3].tobytes())
    with pytest.raises(OSError, match="No space"):
        (outside / ".ballast").write_bytes(bytes(4 << 20))

    observer = Observer(monitor.file)
    for _ in range(2):
        monitor.start()
        eventually(lambda: "No space left" in observer.status(run.id).reason, 60)
        assert observer.verdict(run.id) is None
        assert not observer.ask(m.Ping(run=run.id), m.Ack).stop
        assert not {"converged", "verdict"} & {event.type for event in observer.events(run.id)}
        monitor.kill()
    monitor.start()
    eventually(lambda: "No space left" in cli("status", "full").stdout, 60)
    close = m.Push(run=run.id, writer="w", chain=3, start=2048, rows=0, close=True)
    with pytest.raises(sd.MonitorError, match="No space left"):
        observer.ask(close, m.Ack)

    (outside / ".ballast").unlink()
    assert run.wait(30) == sd.replay(values, names=AB)
    np.testing.assert_array_equal(run.draws(all=True), values)
    logged = [json.loads(line) for line in log.read_text().splitlines()]
    assert [event["type"] for event in logged].count("verdict") == 1
    assert [event["seq"] for event in logged] == list(range(len(logged)))
    run.close()


def test_a_stop_that_cannot_be_recorded_still_stops_samplers_and_frees_the_run_for_rm(serve):
    monitor = serve()
    run, observer = sd.start("stuck", AB), Observer(monitor.file)
    run.extend(ar(draws=100))
    run.flush()
    (log := monitor.home / "runs" / run.id / "events.jsonl").unlink()
    log.mkdir()
    assert "Stop it first" in cli("rm", "stuck").stderr
    assert observer.ask(m.Stop(run=run.id), m.Ack).stop
    eventually(lambda: "Is a directory" in observer.status(run.id).reason)
    assert observer.verdict(run.id) is None
    assert cli("rm", "stuck").returncode == 0
    assert list((monitor.home / "runs").iterdir()) == []


def test_stop_and_forced_removal_work_on_a_full_disk(serve, home, small_disk):
    outside, enter = small_disk(home, megabytes=2)
    monitor = serve("--keep-free", 0, prefix=enter)
    runs = [sd.start(name, AB) for name in ("stopped", "removed")]
    for run in runs:
        run.extend(ar(draws=100)), run.flush()
    monitor.kill()
    for log in outside.glob("*/events.jsonl"):
        log.write_bytes(log.read_bytes().rstrip().ljust(os.sysconf("SC_PAGESIZE") - 1) + b"\n")
    with pytest.raises(OSError, match="No space"):
        (outside / ".ballast").write_bytes(bytes(4 << 20))
    monitor.start()
    done = cli("stop", "stopped")
    assert (done.returncode, done.stdout[:7], "No space left" in done.stdout) == (
        0,
        "stopped",
        True,
    )
    assert runs[0].verdict is None
    assert cli("rm", "removed", "--force").returncode == 0
    assert runs[0].wait(30).status == "stopped"  # the removal has made room


def test_a_monitor_starts_on_a_home_that_is_full_so_that_a_run_can_go(tmp_path, namespace, python):
    (home := tmp_path / "small").mkdir()
    root, enter = namespace(f"mount -t tmpfs -o size=2m none {home}")
    program = (
        f"os.environ['STREAMDIAG_HOME'] = '{home}'\n"
        "from streamdiag.client.observer import Observer\n"
        "Observer().remove('full', force=True); print(Observer().runs())"
    )
    (runs := Path(f"{root}{home}/runs")).mkdir()
    RunFolder.create(runs, RunSpec(name="full", names=AB, chains=1), "key", "host")
    with pytest.raises(OSError, match="No space"):
        (runs / ".ballast").write_bytes(bytes(4 << 20))
    assert python(program, prefix=enter).communicate(timeout=60)[0] == "[]\n"
    os.kill(eventually(lambda: published(runs.with_name("monitor.json"))).pid, signal.SIGTERM)


@pytest.mark.parametrize(
    ("module", "unloaded"),
    [("monitor.launch", ["numba", "scipy"]), ("cli", ["numba", "streamdiag.monitor.server"])],
)
def test_starting_up_loads_nothing_slow(module, unloaded):
    script = f"import sys, streamdiag.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(unloaded).isdisjoint(loaded)


@pytest.mark.parametrize("is_refused", [False, True])
@pytest.mark.parametrize("returns_first", [0, 1])
def test_a_pass_that_is_found_during_a_change_of_rule_stands_only_if_that_fails(
    monitor, returns_first, is_refused, monkeypatch
):
    for chain, values in enumerate(ar(draws=1500)):
        monitor.push(chain, values)
    monitor.tick()
    assert len(monitor.started) == 1  # the check that will pass
    if is_refused:
        monkeypatch.setattr(RunFolder, "replace_spec", lambda *_: os.close(-1))
    monitor.run.change_rule(m.SetRule(run="r", settings={"ess": 9000}), lambda _: None)
    monitor.work(returns_first), monitor.work()
    monitor.collect(), monitor.collect()
    for _ in range(2):
        monitor.settle()
        assert (bool(monitor.run.verdict), monitor.run.spec.rule.ess) == (
            (True, 400) if is_refused else (False, 9000)
        )
        monitor.restart()


def test_a_monitor_starts_by_compiling_every_kernel_that_a_default_verdict_needs(python):
    program = """
import gc, threading, numba
from streamdiag.monitor.workers import _load_kernels
def compiled():
    kernels = [k for k in gc.get_objects() if isinstance(k, numba.core.dispatcher.Dispatcher)]
    return {(k.__qualname__, signature) for k in kernels for signature in k.signatures}
(may_load := threading.Event()).set()
_load_kernels(may_load)
before = compiled()
verdict = sd.replay(np.random.default_rng(1).normal(size=(4, 3000, 5)))
print(verdict.status, compiled() - before)
"""
    assert python(program).stdout.read() == "converged set()\n"
