"""Pushing, ingest, stop latency and memory, against a live monitor."""

import contextlib
import resource
import shutil
import statistics
import subprocess
import sys
import threading
import time

import numpy as np
import zmq
from support import COMMAND, anonymous_memory, monitor_pid, stop_monitor

import streamdiag as sd
from benchmarks.harness import Row, ar, printed, seconds, temporary_home
from streamdiag.client.observer import Observer

# A receiver that only writes; an empty message ends a turn.
BARE_RECEIVER = """
import os, sys, zmq
socket = zmq.Context().socket(zmq.ROUTER)
socket.bind("ipc://" + sys.argv[1] + ".socket")
while True:
    with open(sys.argv[1], "wb", buffering=0) as file:
        while len((frames := socket.recv_multipart(copy=False))[1]):
            file.write(frames[1].buffer)
        socket.send_multipart([frames[0], b"written"])
        os.fsync(file.fileno())
    os.unlink(sys.argv[1])
    socket.send_multipart([frames[0], b"idle"])
"""


def names(count):
    return [f"x[{index}]" for index in range(count)]


def discard(run):
    run.close()
    run.stop()
    run.status()
    Observer().remove(run.id)


def push_cost(chains, most):
    """`Chain.push` for one chain, else `Run.push`, in assignments of the same values to a row."""
    values = ar(0.0, (1000, chains, 10))
    draws = list(values[:, 0] if chains == 1 else values) * 1000
    ratios = []
    for _ in range(5):
        buffer = np.zeros((len(draws), *draws[0].shape))
        buffer += 1  # touched beforehand, so that the peer pays for no page faults
        began = time.perf_counter()
        for index, draw in enumerate(draws):
            buffer[index] = draw
        bare = time.perf_counter() - began
        run = sd.start("push", names(10), chains, sd.Rule(ess=1e9))
        target = run.chain(0) if chains == 1 else run
        began = time.perf_counter()
        for draw in draws:
            target.push(draw)
        target.flush()
        ours = time.perf_counter() - began
        ratios.append((ours / bare, ours, bare))
        discard(run)
    ratio, ours, bare = statistics.median(ratios)
    call = "`Chain.push` of" if chains == 1 else f"`Run.push` of {chains} chains x"
    work = f"{call} 10 values, a million times, until stored"
    peer = f"row assignment {1e3 * bare:.0f} ns"
    return Row(work, f"{1e3 * ours:.0f} ns", peer, f"{ratio:.1f}x", f"<= {most}x", ratio <= most)


@contextlib.contextmanager
def bare_sender(home):
    receiver = subprocess.Popen([sys.executable, "-c", BARE_RECEIVER, home / "bare"])
    try:
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.connect(f"ipc://{home}/bare.socket")

            def send(blocks):
                began = time.perf_counter()
                for _, block in blocks:
                    socket.send(block)
                socket.send(b"")
                socket.recv()
                taken = time.perf_counter() - began
                socket.recv()
                return taken

            send([])
            yield send
    finally:
        receiver.kill()
        receiver.wait()


def ingest(home, columns, converging):
    """400 MB in blocks of 800 kB. Converging, the exact check reads every value once more."""
    draws, step = 12_500_000 // columns, 100_000 // columns
    values = ar(0.0, (4, draws, columns))
    blocks = [(c, values[c, at : at + step]) for at in range(0, draws, step) for c in range(4)]
    rule = sd.Rule(max_draws=draws, **({"min_draws": draws} if converging else {"ess": 1e9}))
    turns = []
    with bare_sender(home) as send:
        for _ in range(5):
            bare = send(blocks)
            run = sd.start("ingest", names(columns), 4, rule)
            began = time.perf_counter()
            for chain, block in blocks:
                run.chain(chain).extend(block)
            run.flush()
            status = run.wait().status
            ours = time.perf_counter() - began
            turns.append((bare / ours, ours, bare))
            discard(run)
    share, ours, bare = statistics.median(turns)
    return Row(
        f"ingest to `{status}`, {columns:,} parameters, stored, synced and checked",
        f"{values.nbytes / ours / 1e6:,.0f} MB/s",
        f"bare ZeroMQ to a file {values.nbytes / bare / 1e6:,.0f} MB/s",
        f"{share:.0%}",
        ">= 50%",
        share >= 0.5,
    )


def stop_delays(count):
    candidates = (ar(0.0, (4, 1024, 10), seed) for seed in range(99))
    values = next(x for x in candidates if sd.replay(x).status == "converged")
    for _ in range(count):
        run = sd.start("latency", names(10))
        for index in range(4):
            run.chain(index).extend(values[index, : 1023 if index == 3 else None])
        run.flush()
        began = time.perf_counter()
        while not run.chain(3).push(values[3, -1]):
            time.sleep(0.001)
        yield time.perf_counter() - began
        discard(run)


def latency(work, delays, most=50):
    middle, worst = 1e3 * np.quantile(delays, [0.5, 0.99])
    return Row(
        work, f"median {middle:.0f} ms", "", f"p99 {worst:.0f} ms", f"<= {most} ms", worst <= most
    )


def latency_beside_a_big_check():
    big = sd.start("big", names(100), 4, sd.Rule(min_draws=10**9))
    big.extend(ar(0.99, (4, 300_000, 100)))
    big.flush()
    delays, closing = [], threading.Thread(target=lambda: (big.close(), big.wait()))
    closing.start()
    for delay in stop_delays(10_000):
        if not closing.is_alive():
            break
        delays.append(delay)
    discard(big)
    return latency(f"the same, during another run's exact check ({len(delays)} stops)", delays, 100)


def wide_memory(home):
    rng, peak, done = np.random.default_rng(0), 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, anonymous_memory(monitor_pid(home)))

    with sd.start("wide", names(100_000), 4, sd.Rule(max_draws=1536)) as run:
        threading.Thread(target=watch, daemon=True).start()
        for _ in range(1536 // 16):
            stop = run.extend(rng.random((4, 16, 100_000)))
            run.flush()
            if stop:
                break
    status, stored = run.wait().status, run.status().bytes_on_disk
    done.set()
    discard(run)
    work = f"monitor's peak memory, 4 chains x 100,000 parameters, to `{status}`"
    peer = f"the draws {stored / 1e9:.1f} GB"
    return Row(work, f"{peak / 1e9:.2f} GB", peer, "", "< 1.5 GB", peak < 1.5e9)


def many_runs_memory(home):
    rng, sizes = np.random.default_rng(0), []
    runs = [sd.start(f"run {index}", names(10), 4, sd.Rule(ess=1e9)) for index in range(100)]
    for blocks in (1, 9):
        for _ in range(blocks):
            for run in runs:
                run.extend(rng.standard_normal((4, 2000, 10)))
                run.flush()
        for run in runs:
            run.status()
        sizes.append(anonymous_memory(monitor_pid(home)) / 1e6)
    for run in runs:
        discard(run)
    growth = sizes[1] / sizes[0] - 1
    return Row(
        "monitor's memory, 100 runs x 4 chains x 20,000 draws",
        f"{sizes[1]:.0f} MB",
        f"at 2,000 draws {sizes[0]:.0f} MB",
        f"{growth:+.1%}",
        "within 10%",
        growth <= 0.1,
    )


def live_runs(home, count=1000):
    """All are live at once: each has a sampler's socket, and half of its draws."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8 * count), hard))
    rule = sd.Rule(max_draws=2048)
    draws = [ar(0.5 + 0.45 * seed / count, (4, 2048, 3), seed) for seed in range(count)]
    began = time.perf_counter()
    runs = [sd.start(f"live {index}", names(3), 4, rule) for index in range(count)]
    for part in (slice(0, 1000), slice(1000, None)):
        for run, values in zip(runs, draws, strict=True):
            run.extend(values[:, part])
        for run in runs:
            run.flush()
        if not part.start:
            live = sum(run.state == "sampling" for run in Observer().runs())
    verdicts = [run.wait() for run in runs]
    taken = time.perf_counter() - began
    replayed = [sd.replay(values, rule, names=names(3)) for values in draws]
    right = sum(ours == theirs for ours, theirs in zip(verdicts, replayed, strict=True))
    work = f"{live:,} runs live at once, from the first start to the last verdict"
    result = f"{right:,} at replay's verdict"
    return Row(work, f"{taken:.0f} s", "", result, f"all {count:,}", live == right == count)


def end_monitor(home):
    stop_monitor(home)
    while (home / "monitor.json").exists():
        time.sleep(0.01)


def start_costs(home):
    """Of `sd.start`: when it has to start the monitor too, and when the monitor is up."""
    cold = []
    for _ in range(5):
        end_monitor(home)
        cold.append(seconds(lambda: sd.start("cold", ["x"]), 1))
    list(stop_delays(1))  # the monitor has then loaded its kernels
    return statistics.median(cold), seconds(lambda: sd.start("warm", ["x"]), 101)


def stored_runs(home, count=10_000):
    with sd.start("stored", ["x"], 1) as run:
        run.extend(ar(0.0, (1, 64, 1)))
    run.wait()
    run.status()
    with_none = start_costs(home)
    end_monitor(home)
    for index in range(count):
        shutil.copytree(home / "runs" / run.id, home / "runs" / f"{run.id[:-6]}{index:06x}")
    Observer().runs()
    with_many = start_costs(home)
    for when, many, none in zip(
        ("starting the monitor", "monitor up"), with_many, with_none, strict=True
    ):
        work, peer = (
            f"`sd.start` with {count:,} stored runs, {when}",
            f"with none {1e3 * none:.1f} ms",
        )
        yield Row(
            work, f"{1e3 * many:.1f} ms", peer, f"{many / none:.1f}x", "<= 2x", many <= 2 * none
        )
    whole = seconds(lambda: printed([*COMMAND, "status"]), 5)
    peer = f"its request alone {seconds(Observer().runs, 5):.2f} s"
    work = f"`streamdiag status` with {count:,} stored runs"
    yield Row(work, f"{whole:.2f} s", peer, "", "< 1 s", whole < 1)


def steering(draws, columns, turns):
    """Each until its verdict, beside `replay` judging the same draws once, at their full length."""
    candidates = (ar(0.5, (4, draws, columns), seed) for seed in range(99))
    once, never = sd.Rule(min_draws=draws), sd.Rule(min_draws=10**9)
    values = next(x for x in candidates if sd.replay(x, once).passed)
    changing, continuing, peer = [], [], []
    for _ in range(turns):
        run = sd.start("steered", names(columns), 4, never)
        run.extend(values)
        run.status()
        began = time.perf_counter()
        run.set_rule(once)
        verdict = run.wait()
        changing.append(time.perf_counter() - began)
        run.status()  # the monitor is idle once it has the final figures
        began = time.perf_counter()
        later = sd.start("continued", names(columns), 4, once, continue_from=run)
        assert later.wait() == verdict
        continuing.append(time.perf_counter() - began)
        discard(later), discard(run)
        peer.append(seconds(lambda: sd.replay(values, once), 1))
    bare = statistics.median(peer)
    for call, times in (("run.set_rule", changing), ("sd.start(continue_from=...)", continuing)):
        ours = statistics.median(times)
        yield Row(
            f"`{call}` until the verdict, on 4 x {draws:,} x {columns:,} stored draws",
            f"{1e3 * ours:,.0f} ms",
            f"`sd.replay` {1e3 * bare:,.0f} ms",
            f"{ours / bare:.1f}x",
            "<= 2x + 50 ms",
            ours <= 2 * bare + 0.05,
        )


def steering_rows():
    with temporary_home():
        list(stop_delays(1))  # the monitor has then loaded its kernels
        yield from steering(2000, 10, turns=9)
        yield from steering(25_000, 400, turns=3)


def rows():
    yield from steering_rows()
    with temporary_home() as home:
        list(stop_delays(3))
        yield latency("deciding draw until `push` returns True", list(stop_delays(300)))
        yield latency_beside_a_big_check()
        yield push_cost(chains=1, most=4)
        yield push_cost(chains=4, most=8)
        for converging in (False, True):
            for columns in (10, 1000):
                yield ingest(home, columns, converging)
    with temporary_home() as home:
        yield from stored_runs(home)
    for measure in (live_runs, many_runs_memory, wide_memory):
        with temporary_home() as home:
            yield measure(home)
