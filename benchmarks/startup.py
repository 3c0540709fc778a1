"""Waits that a user meets before any sampling, each in a fresh process."""

import statistics
import sys
import tempfile

from benchmarks.harness import Row, printed, temporary_home

PUSHES = """
import time, numpy as np, streamdiag as sd
rng, slowest, stop = np.random.default_rng(0), 0, False
with sd.start("cold", ["a", "b"], 1) as run:
    while not stop:
        began = time.perf_counter()
        stop = run.chain(0).push(rng.standard_normal(2))
        slowest = max(slowest, time.perf_counter() - began)
        time.sleep(0.001)
print(slowest)
"""


def timed(statement, setup="", **environment):
    script = f"import time\n{setup}\nt = time.perf_counter()\n{statement}\n"
    script += "print(time.perf_counter() - t)"
    return float(printed([sys.executable, "-c", script], **environment))


def row(work, taken, most):
    return Row(work, f"{taken:.3f} s", "", "", f"<= {most} s", taken <= most)


def rows():
    imports = [timed("import streamdiag as sd; sd.start") for _ in range(5)]
    yield row("`import streamdiag`, with all that a sampler needs", statistics.median(imports), 0.3)
    starts = []
    for _ in range(5):
        with temporary_home():
            starts.append(timed("sd.start('x', ['a'])", "import streamdiag as sd"))
    yield row("`sd.start` with no monitor up", statistics.median(starts), 1.5)
    setup = "import numpy as np, streamdiag as sd; x = np.random.rand(4, 5000, 2)"
    with tempfile.TemporaryDirectory() as empty:
        everything = "sd.replay(x); str(sd.summary(x, all=True))"
        yield row("first-ever compile", timed(everything, setup, NUMBA_CACHE_DIR=empty), 10)
    with tempfile.TemporaryDirectory() as empty, temporary_home():
        slowest = float(printed([sys.executable, "-c", PUSHES], NUMBA_CACHE_DIR=empty))
        yield row("slowest `push` while the monitor compiles", slowest, 0.05)
