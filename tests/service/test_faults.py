"""The monitor and the samplers die, disks fill and files break; no draw is lost or doubled."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import anonymous_memory, ar, cli, eventually, monitor_pid, push_all, run_program

import streamdiag as sd
from streamdiag.client import sender
from streamdiag.model.events import identities
from streamdiag.store import outbox
from streamdiag.store.home import Home

AB = ["a", "b"]
NEVER = sd.Rule(min_draws=10**9)
KILLS = int(os.environ.get("STREAMDIAG_TEST_KILLS", "5"))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sender, "_CLOSE_SECONDS", 1.0)


def test_a_monitor_killed_at_random_loses_and_repeats_nothing(serve):
    monitor, rng = serve(), np.random.default_rng(KILLS)
    length, names = 40_000, list("abcdefgh")
    values = ar(0.99, 4, length, 8) + 30 * 0.99 ** np.arange(length)[:, None]
    run = sd.start("chaos", names, monitor=monitor.file)
    kills, seen = 0, []

    def sample(index):
        with run.chain(index) as chain:
            while chain.count < length:
                # Paced, so that the draws last for as long as the kills do.
                if chain.count < length * (kills + 1) / (KILLS + 1):
                    chain.extend(values[index, chain.count : chain.count + 1 + 200 // KILLS])
                time.sleep(0.002)

    with ThreadPoolExecutor(5) as pool:
        following = pool.submit(seen.extend, run.events(follow=True))
        samplers = [pool.submit(sample, index) for index in range(4)]
        while kills < KILLS:
            time.sleep(rng.uniform(0, 1.5))
            monitor.kill()
            kills += 1
            monitor.start()
        for job in (*samplers, following):
            job.result(120)
    np.testing.assert_array_equal(run.draws(all=True), values)
    assert run.wait(60) == sd.replay(values, names=names)
    events = list(run.events())
    assert seen == events[: len(seen)]
    assert len({frozenset(identities(event)) for event in events}) == len(events)
    assert [event.type for event in events].count("transient_ended") == 1


def test_torn_writes_are_covered_after_a_restart(serve):
    monitor, values = serve(), ar(draws=3000)
    run = sd.start("torn", AB, monitor=monitor.file)
    run.extend(values[:, :500])
    run.flush()
    monitor.kill()
    folder = monitor.home / "runs" / run.id
    for file, half in (("chain-1.f64", b"\xff" * 11), ("events.jsonl", b'{"type": "tro')):
        with (folder / file).open("ab") as torn:
            torn.write(half)
    os.truncate(folder / "chain-2.f64", 100 * 16)  # as a power cut might, after the acknowledgement
    monitor.start()
    run.extend(values[:, 500:])
    run.close()
    np.testing.assert_array_equal(run.draws(all=True), values)
    assert run.wait(30) == sd.replay(values, names=AB)
    logged = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    assert [event["seq"] for event in logged] == list(range(len(logged)))


def test_clients_restart_an_on_demand_monitor(home):
    values = ar()
    with sd.start("revived", AB) as run:
        run.extend(values[:, :100])
        run.flush()
        os.kill(first := monitor_pid(home), signal.SIGKILL)
        run.extend(values[:, 100:])
        eventually(lambda: monitor_pid(home) != first)
    assert run.wait(30) == sd.replay(values, names=AB)


def test_a_verdict_and_its_figures_outlive_the_monitor_and_its_caches(serve):
    monitor = serve()
    push_all(run := sd.start("kept", AB, monitor=monitor.file), ar())
    verdict, rows = run.wait(30), run.parameters()
    monitor.kill()
    for cached in ("figures.npz", "standing.json"):
        (monitor.home / "runs" / run.id / cached).write_bytes(b"PK")
    monitor.start()
    assert (run.verdict, run.parameters()) == (verdict, rows)


def test_without_a_monitor_a_sampler_spills_keeps_its_budget_and_can_deliver(serve, impatient):
    monitor, block = serve(), ar(0.0, 1, 1000, 1000)[0]
    rule = sd.Rule(max_draws=30_000, ess=1e9)
    run = sd.start("away", [f"x{i}" for i in range(1000)], 1, rule, monitor=monitor.file)
    monitor.kill()
    before = anonymous_memory(os.getpid())
    stops = [run.chain(0).extend(block) for _ in range(30)]
    assert anonymous_memory(os.getpid()) - before < 120e6  # of 240 MB
    assert stops == [False] * 29 + [True]
    with pytest.raises(sd.UndeliveredError, match="streamdiag deliver") as caught:
        run.close()
    copy = monitor.home / "copy"  # this process would deliver them itself, given time
    shutil.copytree(re.search(r"deliver (\S+)", str(caught.value))[1], copy)
    monitor.start()
    assert cli("deliver", copy, "--monitor", monitor.file).stdout == "Delivered 30,000 draws.\n"
    assert not copy.exists()
    assert run.wait(60).status == "out_of_budget"
    np.testing.assert_array_equal(run.draws()[0], np.tile(block, (30, 1)))
    eventually(lambda: not list((monitor.home / "unsent").iterdir()))


def test_without_a_monitor_max_time_still_stops_a_sampler(serve):
    monitor = serve()
    run = sd.start("timed", AB, 1, sd.Rule(max_time=1), monitor=monitor.file)
    monitor.kill()
    eventually(lambda: run.chain(0).push([1, 2]))
    monitor.start()
    run.close()
    verdict = run.wait(30)
    assert (verdict.status, verdict.draws) == ("out_of_budget", run.chain(0).count)


def test_when_both_disks_fail_sampling_wins_and_no_verdict_spans_the_gap(serve, monkeypatch):
    monitor, values = serve(), ar(chains=1, draws=4000)
    run = sd.start("gap", AB, 1, monitor=monitor.file)
    monitor.kill()
    monkeypatch.setattr(outbox, "MEMORY_BYTES", 1)
    (monitor.home / "unsent").write_text("not a folder")
    with pytest.warns(RuntimeWarning, match="Sampling goes on") as caught:
        for block in np.split(values[0], 40):
            run.chain(0).extend(block)
    assert len(caught) == 1
    monitor.start()
    with pytest.warns(RuntimeWarning, match="not recorded"):
        eventually(lambda: sd.open("gap").status().chains[0].draws)
        run.status()
    with pytest.raises(sd.UndeliveredError, match=r"draws from (\d+) on") as error:
        run.close()
    first_lost = int(re.search(r"from (\d+)", str(error.value))[1])
    np.testing.assert_array_equal(run.draws(all=True), values[:, :first_lost])


def test_a_killed_sampler_rejoins_from_its_checkpoint():
    values = np.random.default_rng(1).standard_normal((3000, 2))
    run = sd.start("rejoin", AB, 1, NEVER)
    run_program("""
import os
chain = sd.open("rejoin").chain(0)
chain.extend(np.random.default_rng(1).standard_normal((700, 2)))
chain.flush()
os.kill(os.getpid(), 9)
""")
    with pytest.raises(sd.InputError, match="has 700 draws"):
        run.chain(0, start=701)
    wrong = run.chain(0, start=500)
    wrong.extend(np.vstack([values[500:600], -values[600:]]))
    with pytest.raises(sd.InputError, match="Draw 600 of chain 0 differs"):
        wrong.flush()
    with run.chain(0, start=500) as chain:
        chain.extend(values[500:])
    np.testing.assert_array_equal(run.draws(all=True)[0], values)


def test_a_second_writer_is_refused_and_a_displaced_one_is_told():
    run = sd.start("two", AB, 1, NEVER)
    first, second = run.chain(0), sd.open("two").chain(0)
    first.push([1, 2])
    first.flush()
    with pytest.raises(sd.InputError, match="another writer"):
        eventually(lambda: second.push([1, 2]))
    with sd.open("two").chain(0, start=1) as third:
        third.push([3, 4])
        third.flush()
        with pytest.raises(sd.InputError, match="another writer"):
            eventually(lambda: first.push([5, 6]))
    np.testing.assert_array_equal(run.draws(all=True), [[[1, 2], [3, 4]]])


def test_draws_are_delivered_at_exit_without_close():
    done = run_program("sd.start('forgetful', ['a'], 1).chain(0).extend(np.arange(9.0))")
    assert (done.returncode, done.stderr) == (0, "")
    assert sd.open("forgetful").draws().ravel().tolist() == list(range(9))


def test_the_monitor_stops_recording_short_of_a_full_disk(serve, home, impatient):
    home.mkdir()
    free = shutil.disk_usage(home).free // 10**6
    monitor, values = serve(), ar(draws=40_000)
    run = sd.start("full", AB, monitor=monitor.file)
    monitor.kill()
    strict = serve("--keep-free", 10 * free)
    run.extend(values)
    eventually(lambda: "disk_full" in [getattr(event, "kind", "") for event in run.events()])
    assert "disk" in cli("status", "full").stdout
    with pytest.raises(sd.MonitorError, match="free some space"):
        sd.start("another", AB)
    strict.kill()
    monitor.start()
    assert run.wait(30) == sd.replay(values, names=AB)
    run.close()
    np.testing.assert_array_equal(run.draws(all=True), values)


def test_one_runs_write_errors_harm_no_other(serve, impatient):
    monitor = serve()
    unlucky = sd.start("unlucky", AB, monitor=monitor.file)
    blocked = monitor.home / "runs" / unlucky.id / "chain-2.f64"
    blocked.symlink_to("/dev/full")
    unlucky.extend(ar())
    push_all(lucky := sd.start("lucky", AB), ar())
    assert lucky.wait(30).status == "converged"
    eventually(lambda: "No space left" in list(unlucky.events())[-1].message)
    blocked.unlink()
    assert unlucky.wait(30) == lucky.verdict
    unlucky.close()


@pytest.mark.parametrize("file", ["run.json", "spec.json", "events.jsonl", "chain-0.f64"])
def test_a_damaged_run_says_so_harms_no_other_and_can_go(serve, file):
    monitor = serve()
    push_all(run := sd.start("broken", AB, monitor=monitor.file), ar())
    run.wait(30)
    monitor.kill()
    (monitor.home / "runs" / run.id / file).write_bytes(b"\0garbage\n")
    monitor.start()
    with pytest.raises(sd.MonitorError, match="is damaged"):
        run.draws()
    push_all(other := sd.start("sound", AB), ar())
    assert other.wait(30).status == "converged"
    assert len(json.loads(cli("status", "--json").stdout)) == 2
    assert cli("rm", run.id).returncode == 0


def test_many_clients_starting_at_once_get_one_monitor(home):
    with ThreadPoolExecutor(6) as pool:
        starts = list(pool.map(run_program, [f"sd.start('r{i}', ['a'])" for i in range(6)]))
    assert [done.stderr for done in starts] == [""] * 6
    assert len(json.loads(cli("status", "--json").stdout)) == 6
    assert Home().host_folder.joinpath("monitor.log").read_text().count("Listening") == 1


def test_an_on_demand_monitor_leaves_when_idle(home):
    done = run_program("""
from streamdiag.monitor.launch import Home, Settings, serve
serve(Home(), Settings(on_demand=True, idle_after=0.3))
""")
    assert (done.returncode, "Listening" in done.stderr) == (0, True)
    assert not (home / "monitor.json").exists()


def test_many_runs_end_right_and_then_hold_no_files(serve):
    monitor = serve()
    process = psutil.Process(monitor.process.pid)
    handles = process.num_fds()
    draws = [
        ar(0.7, 4, 2500, 2, seed) + (seed % 5 == 0) * np.arange(4)[:, None, None]
        for seed in range(100)
    ]
    runs = [sd.start(f"run {seed}", AB) for seed in range(100)]
    for first in range(0, 2500, 500):
        for run, values in zip(runs, draws, strict=True):
            for index in range(4):
                run.chain(index).extend(values[index, first : first + 500])
    for run in runs:
        run.close()
    assert [run.wait(60) for run in runs] == [sd.replay(values, names=AB) for values in draws]
    eventually(lambda: process.num_fds() <= handles)


def test_hosts_that_share_a_home_keep_their_own_monitors(home):
    here = sd.start("here", AB)
    here.extend(ar(draws=100))
    here.flush()
    mine = monitor_pid(home)
    other = subprocess.Popen(
        [sys.executable, "-c", "from streamdiag.monitor.launch import *\n"
        "serve(Home(host='other'), Settings(on_demand=True))"]
    )  # fmt: skip
    try:
        file = eventually(lambda: next(home.glob("hosts/other/monitor.json"), None))
        file.write_text(file.read_text().replace('"other"', '""'))  # lets this host connect
        assert monitor_pid(home) == mine
        there = sd.open("here", monitor=file)
        assert there.draws().shape == (4, 100, 2)
        with pytest.raises(sd.MonitorError, match="has this run"):
            there.stop()
        push_all(elsewhere := sd.start("there", AB, monitor=file), ar())
        assert elsewhere.wait(30) == sd.open("there").wait(30)
    finally:
        other.terminate()
        other.wait()
    assert here.stop().draws == 100


def test_a_home_too_long_for_a_socket_works(tmp_path, monkeypatch):
    home = tmp_path / ("long " * 30)
    monkeypatch.setenv("STREAMDIAG_HOME", str(home))
    push_all(run := sd.start("long", AB), ar())
    assert run.wait(30).status == "converged"
    os.kill(monitor_pid(home), signal.SIGTERM)


def test_a_run_stored_in_format_1_opens_whole(home):
    shutil.copytree(Path(__file__).with_name("format-1"), home / "runs")
    run = sd.open("fixture")
    values = np.sin(np.arange(2 * 96 * 2.0) ** 2).reshape(2, 96, 2)
    assert (run.names, run.rule.ess, run.verdict.status) == (("a", "b[1]"), 20, "converged")
    np.testing.assert_allclose(run.draws(all=True), values, atol=1e-9)
    np.testing.assert_allclose(run.draws(warmup=True), -values[:, :3], atol=1e-9)
    assert {event.type for event in run.events()} >= {"run_started", "chain_closed", "verdict"}
    assert run.parameters()[0].mean == pytest.approx(run.draws()[..., 0].mean())
