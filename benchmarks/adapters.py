"""Each adapter beside its bare sampler, making the same draws from the same seed.

BENCH_ADAPTERS (names with commas), BENCH_SECONDS (30) and BENCH_PAIRS (5) narrow a trial.
The adapter shows its progress and the bare sampler shows none. The monitor is already running.
The ESS target is out of reach: the monitor checks at each checkpoint, and at the last exactly.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

import streamdiag as sd
from benchmarks.harness import Row, monitor_pid, temporary_home
from benchmarks.samplers import CASES, many_chains

TARGET = 0.03
TRIAL_DRAWS = (200, 2200)
MARGIN = 1.08  # for the calibration's error


def rows() -> Iterator[Row]:
    chosen = os.environ.get("BENCH_ADAPTERS", ",".join([*CASES, "many"])).split(",")
    if unknown := set(chosen) - {*CASES, "many"}:
        sys.exit(f"No adapter {', '.join(unknown)}. Choose from {', '.join(CASES)}, many.")
    length = float(os.environ.get("BENCH_SECONDS", 30))
    pairs = int(os.environ.get("BENCH_PAIRS", 5))
    with serving() as home:
        for name, case in CASES.items():
            if name in chosen:
                yield overhead(name, *case(), length, pairs, home)
        if "many" in chosen:
            began = time.perf_counter()
            verdict = many_chains(1024)
            spent = f"{verdict.draws:,} draws a chain in {time.perf_counter() - began:.1f} s"
            met = verdict.status == "converged"
            yield Row("1,024 BlackJAX chains", spent, "-", verdict.status, "converged", met)


@contextlib.contextmanager
def serving():
    """A monitor started on demand would leave during the bare sampler's turn."""
    with temporary_home() as home:
        server = subprocess.Popen([sys.executable, "-m", "streamdiag", "serve"], stdout=sys.stderr)
        while server.poll() is None and not (home / "monitor.json").exists():
            time.sleep(0.05)
        yield home


def overhead(name, bare, adapted, length, pairs, home):
    def ours(draws):
        verdict = adapted(sd.Rule(ess=1e9, max_draws=draws))
        assert verdict.draws == draws, verdict

    def timed(function, draws):
        began, used = time.perf_counter(), cpu_seconds(home)
        function(draws)
        return time.perf_counter() - began, cpu_seconds(home) - used

    few, more = TRIAL_DRAWS
    ours(few)  # fills the compilers' caches
    bare(few)
    short, long = (timed(bare, draws)[0] for draws in TRIAL_DRAWS)
    each = max(long - short, long / 10) / (more - few)
    draws = max(more, few + int((MARGIN * length - short) / each))
    results = []
    while len(results) < pairs:
        order = (bare, ours) if len(results) % 2 == 0 else (ours, bare)
        times = {order[0]: timed(order[0], draws)}
        if not results and (taken := times[bare][0]) < (1 + MARGIN) / 2 * length:
            draws = int(draws * (MARGIN * length - short) / max(taken - short, taken / 2)) + 1
            continue
        times[order[1]] = timed(order[1], draws)
        results.append((*times[ours], *times[bare]))
        print(name, draws, *(f"{seconds:.2f}" for seconds in results[-1]), file=sys.stderr)

    our_wall, _, bare_wall, _ = map(statistics.median, zip(*results, strict=True))
    costs = [result[0] / result[2] - 1 for result in results]
    cost = statistics.median(costs)
    cpu = statistics.median(result[1] / result[3] - 1 for result in results)
    each = (bare_wall - short) / (draws - few)
    return Row(
        f"{name} adapter, {draws:,} draws a chain ({1000 * each:.1f} ms for one of each chain)",
        f"{our_wall:.1f} s",
        f"bare sampler {bare_wall:.1f} s",
        f"{cost:+.1%} ({pairs} pairs: {min(costs):+.1%} to {max(costs):+.1%}); "
        f"CPU with the monitor {cpu:+.1%}",
        f"<= {TARGET:.0%}",
        cost <= TARGET,
    )


def cpu_seconds(home):
    """Of this process, its finished children and the monitor."""
    return sum(os.times()[:4]) + sum(psutil.Process(monitor_pid(home)).cpu_times()[:2])
