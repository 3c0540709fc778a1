"""Ctrl-C, copies, forks, pools and threads, against a real monitor: no draw is lost or doubled."""

import copy
import ctypes
import itertools
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from interrupting import interrupted
from support import IMPORTS, ar, cli, eventually

import streamdiag as sd
from streamdiag.client import buffer
from streamdiag.store import outbox

NEVER = sd.Rule(min_draws=10**9)
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def script(tmp_path, spawn):
    """Starts a program whose `main` may use the functions that it defines in other processes."""

    def start(body, **options):
        head = IMPORTS + "import multiprocessing as mp\n"
        tail = "\nif __name__ == '__main__':\n    main()\n"
        (file := tmp_path / "program.py").write_text(head + textwrap.dedent(body) + tail)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return spawn([sys.executable, "-Wignore::DeprecationWarning", file], **pipes, **options)

    return start


def output(process):
    printed, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, "")
    return printed


def stored(run, chain=0):
    return run.draws(all=True, chain=chain).ravel().tolist()


def phases(run):
    return [chain.phase for chain in run.status().chains]


def every_step(make_call):
    """Interrupt a new call at each bytecode in turn, until three calls in a row get through."""
    whole = 0
    for step in itertools.count():
        whole = 0 if interrupted(step, make_call()) else whole + 1
        yield step
        if whole == 3:
            return


@pytest.mark.parametrize("way", ["fast", "slow", "list", "extend", "big", "flush"])
def test_ctrl_c_at_any_bytecode_loses_no_draw(way, monkeypatch):
    if way == "big":  # several batches a block, which overflow to disk
        monkeypatch.setattr(buffer, "_BATCH_BYTES", 16)
        monkeypatch.setattr(buffer, "_FULL_BYTES", 16)
        monkeypatch.setattr(outbox, "MEMORY_BYTES", 1)
    run = sd.start("ctrl-c", ["a"], 1, NEVER)
    chain, before = run.chain(0), []

    def make_call():
        chain.push([chain.count])
        before.append(chain.count)
        block = np.arange(chain.count, chain.count + 3.0)
        if way == "slow":
            chain._buffer.recheck()
        return {
            "list": lambda: chain.push([block[0]]),
            "extend": lambda: chain.extend(block),
            "big": lambda: chain.extend(block),
            "flush": chain.flush,
        }.get(way, lambda: chain.push(block[:1]))

    for _ in every_step(make_call):
        assert before[-1] <= chain.count <= before[-1] + 3
    assert len(before) > 40
    with ThreadPoolExecutor(1) as pool:  # it would hang on a lock that was left held
        pool.submit(lambda: (chain.push([chain.count]), chain.close())).result(30)
    assert stored(run) == list(range(chain.count))


def test_ctrl_c_at_any_bytecode_of_run_push_keeps_the_chains_in_step():
    run, numbers, accepted = sd.start("in step", ["a"], 2, NEVER), itertools.count(), []

    def make_call():
        run.push([[number := next(numbers)], [-number]])
        accepted.append(number)
        run.flush()
        for handle in run._handles.values():
            handle.buffer.recheck()
        draws = np.array([[1.0], [-1.0]]) * next(numbers)
        return lambda: run.push(draws)

    assert max(every_step(make_call)) > 100
    run.close()
    first, second = run.draws(all=True)[..., 0]
    assert (first == -second).all()
    assert (np.diff(first) > 0).all()
    assert set(accepted) <= set(first)


@pytest.mark.parametrize("way", ["first push", "close"])
def test_ctrl_c_at_any_bytecode_of_a_chains_first_or_last_call(way):
    run, chains = sd.start("ends", ["a"], 2000, NEVER), []

    def make_call():
        chains.append(chain := run.chain(len(chains)))
        if way == "first push":
            return lambda: chain.push([7.0])
        chain.push([7.0]), chain.push([8.0])
        return chain.close

    for step in every_step(make_call):
        if way == "close":
            chains[-1].close()
        if step == 1999:
            break
    assert len(chains) > 100
    counts = [chain.count for chain in chains]
    other = sd.open(run.id)  # which flushes nothing
    eventually(lambda: [c.draws for c in other.status().chains[: len(chains)]] == counts)
    if way == "close":
        assert set(counts) == {2}
        assert set(phases(run)[: len(chains)]) == {"closed"}
    run.stop()


def test_ctrl_c_at_exit_leaves_the_draws_on_disk_with_no_traceback(serve, script):
    monitor = serve()
    run = sd.start("exit", ["a"], 1, NEVER)
    sampler = script(
        f"""
        def main():
            import atexit
            chain = sd.open("exit", monitor="{monitor.file}").chain(0)
            print(flush=True), input()
            chain.extend(np.arange(9.0))
            atexit.register(print, flush=True)
        """,
        stdin=subprocess.PIPE,
    )
    sampler.stdout.readline()
    monitor.kill()
    print(file=sampler.stdin, flush=True)
    sampler.stdout.readline()
    eventually(lambda: psutil.Process(sampler.pid).status() == psutil.STATUS_SLEEPING)
    sampler.send_signal(signal.SIGINT)
    errors = sampler.communicate(timeout=15)[1]
    command = re.fullmatch(r"streamdiag: Some draws are not .* run: streamdiag (.*)\n", errors)
    assert command, errors
    monitor.start()
    assert cli(*shlex.split(command[1])).stdout == "Delivered 9 draws.\n"
    assert stored(run) == list(range(9))


def test_a_big_block_is_delivered_at_exit_in_silence(script):
    output(
        script("""
        def main():
            sd.start("big exit", ["a"], 1, sd.Rule(min_draws=10**9)).chain(0).extend(np.arange(4e6))
        """)
    )
    np.testing.assert_array_equal(sd.open("big exit").draws().ravel(), np.arange(4e6))


def test_a_worker_whose_monitor_is_away_says_once_where_its_draws_are(serve, script):
    monitor = serve()
    sampler = script(f"""
        from streamdiag.client import sender
        sender._CLOSE_SECONDS = 0.5
        def main():
            chain = sd.start("away", ["a"], 1, monitor="{monitor.file}").chain(0)
            os.kill({monitor.process.pid}, 9)
            worker = mp.get_context("spawn").Process(target=chain.extend, args=([0, 1, 2],))
            worker.start(), worker.join()
        """)
    (line,) = sampler.communicate(timeout=60)[1].splitlines()
    monitor.kill(), monitor.start()
    assert cli(*shlex.split(line.partition("run: streamdiag")[2])).returncode == 0
    assert stored(sd.open("away")) == [0, 1, 2]


def test_a_sampler_that_keeps_the_gil_is_heard_and_hears_the_stop():
    usleep = ctypes.PyDLL(None).usleep  # a call through PyDLL does not release the GIL
    chain = (run := sd.start("gil", ["a"], 1, NEVER)).chain(0)
    chain.push([0]), chain.flush(), sd.open(run.id).stop()
    stops = [usleep(300_000) or chain.push([1]) for _ in range(3)]
    assert stops[-1]


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_copy_that_is_not_pushed_to_changes_nothing(duplicate):
    with sd.start("copied", ["a"], 2) as run:
        with run.chain(0) as chain:
            chain.extend([0, 1]), duplicate(chain), chain.push([2]), duplicate(chain)
        run.chain(1).extend([0, 1, 2])
        duplicate(run.chain(1)), duplicate(run)
    assert phases(run) == ["closed", "closed"]
    assert (run.wait(30).status, stored(run)) == ("ended", [0, 1, 2])


def test_a_copy_that_is_pushed_to_is_not_closed_by_the_original():
    with sd.start("taken", ["a"], 1, NEVER) as run, run.chain(0) as chain:
        chain.push([-1], warmup=True), chain.push([0]), chain.push([1])
        other = pickle.loads(pickle.dumps(chain))
        other.push([2])
    assert phases(run) != ["closed"]
    with other:
        other.push([3])
    assert (phases(run), stored(run)) == (["closed"], [0, 1, 2, 3])


def test_a_worker_that_starts_after_the_parents_block_still_has_its_chain(script):
    output(
        script("""
        def sample(chain, go):
            go.wait()
            with chain:
                chain.extend([1, 2])
        def main():
            context = mp.get_context("spawn")
            go = context.Event()
            with sd.start("late", ["a"], 1) as run, run.chain(0) as chain:
                chain.push([0])
                worker = context.Process(target=sample, args=(chain, go))
                worker.start()
            go.set(), worker.join()
        """)
    )
    assert stored(run := sd.open("late")) == [0, 1, 2]
    assert run.wait(30).draws == 3


@pytest.mark.parametrize("leave", ["sys.exit(0)", "raise KeyError", "return", "os._exit(0)"])
def test_a_forked_childs_exit_neither_stops_the_run_nor_closes_a_chain(leave, script):
    printed = output(
        script(f"""
        def main():
            with sd.start("forked", ["a"], 2) as run, run.chain(0) as used, run.chain(1) as fresh:
                used.extend([0, 1]), used.push([2])
                if os.fork() == 0:
                    sys.excepthook = lambda *_: None
                    {leave}
                os.wait()
                print(run.verdict, "closed" in [chain.phase for chain in run.status().chains])
                used.push([3]), fresh.extend(range(4))
        """)
    )
    assert printed == "None False\n"
    assert stored(run := sd.open("forked")) == stored(run, 1) == [0, 1, 2, 3]
    assert run.wait(30).status == "ended"


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("pool", ["context.Pool(2)", "ProcessPoolExecutor(2, context)"])
def test_pool_workers_that_return_without_close_deliver(method, pool, script):
    output(
        script(f"""
        from concurrent.futures import ProcessPoolExecutor
        def sample(task):
            chain = task if isinstance(task, sd.Chain) else task[0].chain(task[1])
            while chain.count < 1000:
                chain.push([chain.count])
        def main():
            context = mp.get_context("{method}")
            with sd.start("pool", ["a"], 3, sd.Rule(min_draws=10**9)) as run, {pool} as pool:
                run.chain(0).push([0])
                list(pool.map(sample, [run.chain(0), run.chain(1), (run, 2)]))
        """)
    )
    run = sd.open("pool")
    assert [stored(run, index) for index in range(3)] == [list(range(1000))] * 3
    assert "closed" not in phases(run)


@pytest.mark.parametrize(
    ("prepare", "then", "code"),
    [
        ("", "time.sleep(99)", -signal.SIGTERM),
        ("", "hashlib.pbkdf2_hmac('sha1', b'', b'', 10**9)", 128 + signal.SIGTERM),
        ("signal.signal(signal.SIGTERM, lambda *_: os._exit(7))", "time.sleep(99)", 7),
    ],
    ids=["waiting", "in compiled code", "with its own handler"],
)
def test_a_terminated_worker_delivers_and_ends(prepare, then, code, script):
    printed = output(
        script(f"""
        import hashlib, signal
        def sample(chain, pushed):
            {prepare}
            for value in range(20):
                chain.push([value])
            pushed.send(None)
            {then}
        def main():
            ours, theirs = mp.Pipe()
            chain = sd.start("terminated", ["a"], 1).chain(0)
            worker = mp.get_context("fork").Process(target=sample, args=(chain, theirs))
            worker.start(), ours.recv(), time.sleep(0.1)
            worker.terminate(), worker.join(20), worker.kill()
            print(worker.exitcode)
        """)
    )
    assert int(printed) == code
    assert stored(sd.open("terminated")) == list(range(20))


def test_finished_and_dropped_runs_let_go_of_memory_sockets_and_the_thread(script):
    output(
        script("""
        import psutil, traceback, tracemalloc
        def sending():
            stacks = map(traceback.extract_stack, sys._current_frames().values())
            return any(stack[0].filename.endswith("sender.py") for stack in stacks)
        def usage():
            return psutil.Process().num_fds(), psutil.Process().num_threads()
        def main():
            values = np.random.default_rng(0).normal(size=(4, 2000, 50))
            names = [f"p{index}" for index in range(50)]
            with sd.start("first", names) as run:
                run.extend(values)
            while sending():
                time.sleep(0.05)
            before = usage()
            tracemalloc.start()
            held = [sd.start("held", names) for _ in range(3)]
            for run in held:
                run.extend(values), run.push(values[:, 0]), run.wait(30)
            sd.start("dropped", names, 4, sd.Rule(ess=1e9)).extend(values)
            while sending() or (np.array(usage()) > before).any():
                time.sleep(0.05)
            assert tracemalloc.get_traced_memory()[0] < values.nbytes / 2
            run.push(values[:, 1])  # a chain that was let go still delivers
        """)
    )
    assert [chain.draws for chain in sd.open("held").status().chains] == [2002] * 4
    assert sd.open("dropped").draws().shape == (4, 2000, 50)


@pytest.mark.parametrize("whole_run", [False, True])
def test_threads_that_share_a_chain_store_all_their_draws(whole_run):
    run = sd.start("shared", ["thread", "draw"], 2 if whole_run else 1, NEVER)
    target = run if whole_run else run.chain(0)

    def sample(thread):
        values = np.stack([np.full(6000, thread), np.arange(6000.0)], axis=1)
        values = np.stack([values, values]) if whole_run else values
        for first in range(0, 6000, 100):
            target.extend(values[..., first : first + 10, :])
            for at in range(first + 10, first + 100):
                target.push(values[..., at, :])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with run, ThreadPoolExecutor(4) as pool:
            list(pool.map(sample, range(4)))
    finally:
        sys.setswitchinterval(interval)
    for draws, thread in itertools.product(run.draws(all=True), range(4)):
        assert draws[draws[:, 0] == thread, 1].tolist() == list(range(6000))


def test_a_block_of_any_size_takes_little_memory_while_the_monitor_is_away(serve, monkeypatch):
    monkeypatch.setattr(outbox, "MEMORY_BYTES", 1 << 20)
    monitor, values = (
        serve(),
        np.broadcast_to(ar(chains=1, draws=1, parameters=100), (1, 60_000, 100)),
    )
    run = sd.start("huge", [f"x{i}" for i in range(100)], 1, NEVER, monitor=monitor.file)
    os.kill(monitor.process.pid, signal.SIGSTOP)
    tracemalloc.start()
    try:
        run.extend(values)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        os.kill(monitor.process.pid, signal.SIGCONT)
    assert peak < values.nbytes / 2
    run.close()
    np.testing.assert_array_equal(run.draws(all=True), values)


@pytest.mark.parametrize("fact", ["rule", "id", "name", "names", "chains", "groups"])
def test_the_facts_of_a_run_cannot_be_assigned(fact):
    run = pickle.loads(pickle.dumps(sd.start("fixed", ["a"], 1)))
    before = getattr(run, fact)
    with pytest.raises(AttributeError, match=f"run.{fact} cannot be assigned"):
        setattr(run, fact, "other")
    assert getattr(run, fact) == before
