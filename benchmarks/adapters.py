"""Each adapter beside its bare sampler, making the same draws from the same seed.

A machine's speed drifts by more than 3% between one run and the next. So the two runs of a pair
take turns of a fifth of a second, each frozen while the other works, and each is charged for its
own turns. The monitor, which is already running, works and is charged with the adapter.
The adapter shows its progress and the bare sampler shows none. The ESS target is out of reach: the
monitor checks at each checkpoint, and at the last exactly.

BENCH_ADAPTERS (names with commas), BENCH_SECONDS and BENCH_PAIRS change a trial. With
BENCH_CONTROL=1 both runs are bare, which shows the noise.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
import psutil
from scipy import stats
from support import COMMAND

import streamdiag as sd
from benchmarks.harness import Row, temporary_home
from benchmarks.samplers import CASES, many_chains

TARGET = 0.03
TURN_SECONDS = 0.2
FEW_DRAWS, TRIAL_DRAWS = 40, 1100


def rows() -> Iterator[Row]:
    chosen = os.environ.get("BENCH_ADAPTERS", ",".join([*CASES, "many"])).split(",")
    if unknown := set(chosen) - {*CASES, "many"}:
        sys.exit(f"No adapter {', '.join(unknown)}. Choose from {', '.join(CASES)}, many.")
    length = float(os.environ.get("BENCH_SECONDS", 30))
    pairs = int(os.environ.get("BENCH_PAIRS", 3))
    with serving() as monitor:
        for name in CASES:
            if name in chosen:
                yield overhead(name, length, pairs, monitor)
        if "many" in chosen:
            began = time.perf_counter()
            verdict = many_chains(1024)
            spent = f"{verdict.draws:,} draws a chain in {time.perf_counter() - began:.1f} s"
            met = verdict.status == "converged"
            yield Row("1,024 BlackJAX chains", spent, "-", verdict.status, "converged", met)


@contextlib.contextmanager
def serving():
    """A monitor started on demand would leave between runs. Yields its process id."""
    with temporary_home() as home:
        command = [*COMMAND, "serve"]
        server = subprocess.Popen(command, stdout=sys.stderr, process_group=0)
        while server.poll() is None and not (home / "monitor.json").exists():
            time.sleep(0.05)
        yield server.pid


class Side:
    """A process that samples on request, with any others that work for it."""

    def __init__(self, name, is_adapted, helpers=()):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(theirs, name, is_adapted))
        self.process.start()
        theirs.close()
        self.pipe.recv()  # it now has a process group of its own
        self.groups = [self.process.pid, *helpers]

    def signal(self, number):
        for group in self.groups:
            os.killpg(group, number)

    def cpu_seconds(self):
        """With that of finished children."""
        return sum(sum(psutil.Process(pid).cpu_times()[:4]) for pid in self.groups)

    def close(self):
        self.signal(signal.SIGCONT)
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


def work(pipe, name, is_adapted):
    os.setpgrp()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    pipe.send(None)
    bare, adapted = CASES[name]()
    multiprocessing.set_start_method(None, force=True)  # or PyMC would inherit "spawn"
    while True:
        draws, began = pipe.recv(), time.perf_counter()
        if is_adapted:
            verdict = adapted(sd.Rule(ess=1e9, max_draws=draws, give_up=False))
            assert verdict.draws == draws, verdict
        else:
            bare(draws)
        pipe.send(time.perf_counter() - began)


def in_turns(sides, draws):
    """Each side's wall and CPU seconds for one run."""
    walls, before = dict.fromkeys(sides, 0.0), [side.cpu_seconds() for side in sides]
    for side in sides:
        side.signal(signal.SIGSTOP)
        side.pipe.send(draws)
    busy = list(sides)
    while busy:
        side, began = busy.pop(0), time.perf_counter()
        side.signal(signal.SIGCONT)
        is_done = side.pipe.poll(TURN_SECONDS if busy else None)
        side.signal(signal.SIGSTOP)
        walls[side] += time.perf_counter() - began
        side.pipe.recv() if is_done else busy.append(side)
    for side in sides:
        side.signal(signal.SIGCONT)
    return {
        side: (walls[side], side.cpu_seconds() - used)
        for side, used in zip(sides, before, strict=True)
    }


def overhead(name, length, pairs, monitor):
    is_adapted = not os.environ.get("BENCH_CONTROL")
    with (
        contextlib.closing(Side(name, is_adapted, [monitor])) as ours,
        contextlib.closing(Side(name, False)) as bare,
    ):
        for side in (ours, bare):  # this fills the compilers' caches, the monitor's too
            side.pipe.send(TRIAL_DRAWS if side is ours else FEW_DRAWS)
        for side in (ours, bare):
            side.pipe.recv()
        short, long = (bare.pipe.send(n) or bare.pipe.recv() for n in (FEW_DRAWS, TRIAL_DRAWS))
        each = max(long - short, long / 10) / (TRIAL_DRAWS - FEW_DRAWS)
        draws = max(TRIAL_DRAWS, int((length - short) / each))
        times = []
        for pair in range(pairs):
            taken = in_turns([ours, bare] if pair % 2 else [bare, ours], draws)
            times.append([taken[ours], taken[bare]])
            print(name, draws, *(f"{s:.2f}" for s in np.ravel(times[-1])), file=sys.stderr)

    times = np.array(times)  # (pairs, sides, wall and CPU)
    costs = times[:, 0] / times[:, 1] - 1
    (wall, cpu), margins = costs.mean(0), stats.t.ppf(0.975, pairs - 1) * stats.sem(costs)
    our_wall, bare_wall = times[..., 0].mean(0)
    return Row(
        f"{name} adapter, {draws:,} draws a chain",
        f"{our_wall:.2f} s",
        f"bare sampler {bare_wall:.2f} s",
        f"{wall:+.1%} ± {margins[0]:.1%}; CPU with the monitor {cpu:+.1%} ± {margins[1]:.1%}",
        f"<= {TARGET:.0%}",
        wall + margins[0] <= TARGET,
    )
