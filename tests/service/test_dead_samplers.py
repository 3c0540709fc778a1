"""A sampler raises, is killed, is slow or has yet to start: only the first two end anything."""

import pickle
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support import COMMAND, ar, cli, eventually, push_all, sample_until_stopped

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.spec import RunSpec
from streamdiag.monitor.chain_states import ChainState
from streamdiag.monitor.presence import MissingChains, Samplers, SavedSamplers

AB = ["a", "b"]
NEVER = sd.Rule(min_draws=10**9)


@pytest.fixture
def monitor(serve):
    return serve("--silent-after", 1)


def kinds(run):
    return [getattr(event, "kind", event.type) for event in run.events()]


def state(run):
    return next(each.state for each in Observer().runs() if each.id == run.id)


def raise_in(chain, values):
    with pytest.raises(ValueError, match="bad gradient"), chain:
        chain.extend(values)
        raise ValueError("bad gradient\x1b[2J\n" + "x" * 5000)


@pytest.mark.parametrize("draws", [0, 50, 3000])
def test_a_chain_that_raises_warns_the_others_and_fails_the_run(draws):
    run = sd.start("raises", AB, 2, sd.Rule(auto_stop=False), rejoin_within="1s")
    values = ar(0.0, 2, 3000)
    run.chain(0).extend(values[0]), run.flush()
    raise_in(run.chain(1), values[1, :draws])
    with pytest.warns(RuntimeWarning, match=r"Chain 1 failed .*ValueError: bad gradient") as caught:
        sample_until_stopped(run.chain(0))
    verdict = run.wait(30)
    assert len(caught) == 1
    assert (verdict.status, verdict.draws) == ("failed", draws)  # even where the draws would pass
    assert (verdict.blockers[0].condition, verdict.blockers[0].chain) == ("chain_failed", 1)
    assert str(verdict).startswith("failed: a sampler died")
    assert "bad gradient" in str(verdict)
    assert "\x1b" not in str(verdict)


def test_a_chain_that_rejoins_in_time_changes_nothing_however_slow_its_first_draw():
    values = ar(chains=2, draws=4000)
    run = sd.start("back", AB, 2, rejoin_within=2)
    for _ in range(2):
        raise_in(run.chain(1, start=0), values[1, :50])
        assert run.status().chains[1].phase == "failed"
    chain = run.chain(1, start=40)
    time.sleep(2.5)
    chain.extend(values[1, 40:]), run.chain(0).extend(values[0]), run.close()
    assert run.wait(30) == sd.replay(values, names=AB)
    assert [k for k in kinds(run) if k in ("chain_failed", "rejoined")] == [
        *("chain_failed", "rejoined") * 2
    ]


def test_an_interrupt_is_no_failure():
    run = sd.start("interrupted", AB, 1, rejoin_within=0)
    with pytest.raises(KeyboardInterrupt), run.chain(0) as chain:
        chain.push([1, 2])
        raise KeyboardInterrupt
    assert (run.status().chains[0].phase, run.verdict) == ("sampling", None)


@pytest.mark.parametrize(
    "program",
    [
        "run.chain(0).push([1, 2]); 1 / 0",
        "with run:\n    run.push([[1, 2]]); 1 / 0",
        "run.chain(0).push([1, 2]); run.chain(0).fail('ZeroDivisionError: division by zero')",
    ],
)
def test_an_error_is_reported_however_it_ends_a_sampler(python, program):
    run = sd.start("lone", AB, 1, rejoin_within=0)
    python("run = sd.open('lone')\n" + program).wait(60)
    assert "division by zero" in run.wait(30).blockers[0].message


def test_a_lone_samplers_error_outlives_the_monitor_and_is_not_called_abandoned(monitor):
    run = sd.start("lone", AB, 1, rejoin_within=4)
    raise_in(run.chain(0), [[1, 2]])
    monitor.kill(), monitor.start()
    done = cli("wait", "lone")
    assert (done.returncode, "bad gradient" in done.stdout) == (5, True)
    assert kinds(run).count("chain_failed") == 1


def test_a_killed_chain_ends_a_run_that_it_holds_back(monitor, python):
    run = sd.start("killed", AB, 2, NEVER, rejoin_within=3)
    with ThreadPoolExecutor(1) as pool, pytest.warns(RuntimeWarning) as caught:
        other = pool.submit(sample_until_stopped, run.chain(0))
        python("c = sd.open('killed').chain(1); c.push([1, 2]); c.flush(); os._exit(1)")
        other.result(60)
    assert "Chain 1's sampler has gone" in str(caught[-1].message)
    assert (run.wait(30).status, run.verdict.blockers[0].chain) == ("failed", 1)


def test_a_chain_that_was_handed_on_may_wait_for_its_next_process(monitor, python):
    run = sd.start("relay", AB, 2, NEVER, rejoin_within=0)
    run.chain(0).extend(ar()[0]), run.flush()
    first = python(
        "import pickle; c = sd.open('relay').chain(1); c.push([1, 2]); print(pickle.dumps(c).hex())"
    )
    chain = pickle.loads(bytes.fromhex(first.communicate(timeout=60)[0]))
    with pytest.raises(TimeoutError):
        run.wait(3.5)
    assert not chain.push([3, 4])


def test_an_abandoned_run_says_so_costs_nothing_and_can_be_rejoined(monitor, python, tmp_path):
    values = ar(draws=3000)
    np.save(tmp_path / "first.npy", values[:, :300])
    run, process = sd.start("left", AB, rejoin_within=0), psutil.Process(monitor.process.pid)
    python(
        f"r = sd.open('left'); r.extend(np.load('{tmp_path}/first.npy')); r.flush(); os._exit(1)"
    )
    with pytest.raises(sd.AbandonedError, match="after 300 draws"):
        run.wait(60)
    eventually(lambda: not [file for file in process.open_files() if run.id in file.path])
    assert cli("wait", "left", "--keep-waiting", "--timeout", 0.1).returncode == 124
    monitor.kill(), monitor.start()
    assert (state(run), run.status().state, state(run)) == ("abandoned",) * 3
    assert run.parameters()[0].max == values[:, run.status().burn_in : 300, 0].max()
    done = cli("wait", "left")
    assert (done.returncode, done.stdout[:10]) == (8, "abandoned:")

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(sd.open("left").wait, 60, keep_waiting=True)
        for index in range(4):  # one by one, as requeued jobs come
            run.chain(index, start=300).extend(values[index, 300:])
            time.sleep(2.6 if index == 0 else 0)
        assert waiting.result() == sd.replay(values, names=AB)
    assert [k for k in kinds(run) if k in ("abandoned", "rejoined")] == ["abandoned", "rejoined"]


def test_a_run_whose_sampler_died_with_the_monitor_is_found_abandoned(monitor, python):
    run = sd.start("both", AB, 1)
    sampler = python("r = sd.open('both'); r.push([[1, 2]]); r.flush(); print(flush=True); input()")
    sampler.stdout.readline()
    monitor.kill(signal.SIGTERM), sampler.kill(), monitor.start()
    assert eventually(lambda: (seen := state(run)) != "idle" and seen) == "abandoned"
    assert cli("rm", "both").returncode == 0


def test_the_clock_still_ends_a_run_at_rest(monitor):
    run = sd.start("timed", AB, 1, sd.Rule(max_time=1))
    assert run.wait(30).status == "out_of_budget"


def test_a_queued_run_is_not_abandoned_and_holds_no_file(monitor):
    untouched, begun = sd.start("queued", AB), sd.start("begun", AB, 2, sequential=True)
    push_all(begun, ar(chains=1))
    process = psutil.Process(monitor.process.pid)
    eventually(lambda: not [file for file in process.open_files() if "/runs/" in file.path])
    for run in (untouched, begun):
        with pytest.raises(TimeoutError):
            run.wait(0.3)
        assert (state(run), "abandoned" in kinds(run)) == ("waiting", False)


def test_a_sampler_that_keeps_the_gil_is_not_abandoned(monitor, python):
    run = sd.start("busy", AB, 1)
    python(
        "import ctypes\nr = sd.open('busy'); r.push([[1, 2]]); r.flush(); print(flush=True)\n"
        "ctypes.PyDLL(None).sleep(99)"
    ).stdout.readline()
    with pytest.raises(TimeoutError):
        run.wait(3.5)
    assert state(run) == "sampling"


def test_runs_without_samplers_count_towards_no_limit_of_files(serve):
    serve(prefix=["prlimit", "--nofile=96:96"])
    for index in range(100):
        run = sd.start(f"run {index}", AB, 1)
        if index % 2:
            run.push([[1, 2]]), run.fail("gone") if index % 4 == 1 else None
            run.flush()
    assert cli("stop", "run 1").returncode == 0
    assert "damaged" not in {each.state for each in Observer().runs()}


def test_wait_next_passes_over_the_runs_that_exist():
    push_all(old := sd.start("nightly", AB), ar())
    old.wait(30)
    assert cli("wait", "nightly", "--next", "--timeout", 0.3).returncode == 124
    waiter = subprocess.Popen([*COMMAND, "wait", "nightly", "--next"], stdout=subprocess.PIPE)
    try:
        eventually(lambda: sd.start("nightly", AB).stop() and waiter.poll() is not None, 60)
    finally:
        waiter.kill()
    assert waiter.wait() == 6


@pytest.mark.parametrize("given", ["soon", -1, float("inf"), float("nan"), None])
def test_rejoin_within_must_be_a_time(given):
    with pytest.raises(sd.InputError, match=r"rejoin_within.*Give seconds"):
        sd.start("x", AB, rejoin_within=given)


def alarms(arrivals, until, chains=4):
    """The first time of each kind of alarm, given (time, chain, rows) for connected samplers."""
    states = [ChainState(0, 0, 0.0) for _ in range(chains)]
    samplers = Samplers(states, [], SavedSamplers(), 15.0, 0.0)
    samplers.heard = {SimpleNamespace: 0.0}
    samplers.connected = lambda: {b"\0"}
    missing = MissingChains(RunSpec(name="r", names=AB, chains=chains), states, samplers, 15.0, 0.0)
    arrivals, first = sorted(arrivals, reverse=True), {}
    for now in np.arange(0, until, 0.25):
        while arrivals and arrivals[-1][0] <= now:
            at, chain, rows = arrivals.pop()
            states[chain].grow(rows, False, at)
        for trouble in missing.check(now, None):
            first.setdefault(trouble.kind, now)
    return first


def steady(chain, first, every, rows, until=900):
    return [(at, chain, rows) for at in np.arange(first, until, every)]


@pytest.mark.parametrize(
    "arrivals",
    [
        [each for c in range(4) for each in steady(c, 0.1, 60, 1)],
        [each for c in range(4) for each in steady(c, 55, 55, 100)],
        [each for c, at in enumerate([0.5, 0.6, 0.9, 12]) for each in steady(c, at, 1, 2000)],
        [each for c, at in enumerate([6, 30, 31, 90]) for each in steady(c, at, 1, 2000)],
    ],
    ids=["a draw a minute", "a block a minute", "one starts late", "all start slowly"],
)
def test_slow_chains_raise_no_alarm(arrivals):
    assert alarms(arrivals, 900) == {}


def test_chains_that_hang_or_run_in_turn_still_do():
    assert alarms(steady(0, 0.1, 1, 2000), 60) == {"never_started": 3.25}
    assert alarms(steady(0, 0.5, 1, 50, until=10), 60, chains=1) == {"silent": 24.75}
    assert alarms(steady(0, 0.5, 60, 1, until=600), 900, chains=1) == {"silent": 840.75}
