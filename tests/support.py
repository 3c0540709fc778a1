"""Helpers that tests share."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter

import streamdiag as sd

ROOT = Path(__file__).parents[1]
# Where .ci/run installs the newest R and its samplers. Without it, the R on the path serves.
CI_R = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "streamdiag-ci/r")
COMMAND = [sys.executable, "-m", "streamdiag"]
IMPORTS = "import os, sys, time, numpy as np, streamdiag as sd\n"  # for a program given as text
RUNS_SLOW = bool(os.environ.get("STREAMDIAG_TEST_SLOW"))
slow = pytest.mark.skipif(not RUNS_SLOW, reason="it is slow; set STREAMDIAG_TEST_SLOW=1")


def missing(what):
    """Skip on a user's machine; fail in CI, which installs everything."""
    if os.environ.get("STREAMDIAG_TEST_EVERYTHING"):
        pytest.fail(f"{what} is missing")
    pytest.skip(f"{what} is missing", allow_module_level=True)


def need_module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return missing(name)


def need_program(name):
    return shutil.which(name) or missing(name)


def rscript(code, *packages, newest=False):
    """Run R code with these packages attached, and return what it printed."""
    program = CI_R / "bin/Rscript" if newest and CI_R.exists() else need_program("Rscript")
    environment = {k: v for k, v in os.environ.items() if not (newest and k == "R_LIBS")}
    attach = "".join(f"if (!suppressMessages(require({p}))) quit(status = 77)\n" for p in packages)
    done = subprocess.run(
        [program, "-"], input=attach + code, capture_output=True, text=True, env=environment
    )
    if done.returncode == 77:
        missing(f"one of the R packages {packages}")
    assert done.returncode == 0, done.stderr
    return done.stdout


def shared(relative):
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        missing(f"../shared/{relative}")
    return path


def run_python(*arguments, timeout=120, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def run_program(text):
    return run_python("-c", IMPORTS + text)


def cli(*arguments, **options):
    return run_python(*COMMAND[1:], *arguments, **options)


def autoregressive(noise, phi, axis):
    """Stationary AR(1) along an axis, from standard normal noise, and with its marginals."""
    np.moveaxis(noise, axis, 0)[1:] *= np.sqrt(1 - phi**2)
    return lfilter([1.0], [1.0, -phi], noise, axis=axis) if noise.size else noise


def ar(phi=0.5, chains=4, draws=2000, parameters=2, seed=0):
    """Stationary AR(1) chains with standard normal marginals."""
    noise = np.random.default_rng(seed).standard_normal((chains, draws, parameters))
    return autoregressive(noise, phi, axis=1)


def eventually(condition, timeout=30):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def monitor_pid(home):
    return json.loads((home / "monitor.json").read_text())["pid"]


def stop_monitor(home):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        os.kill(monitor_pid(home), signal.SIGTERM)


def push_all(run, values):
    """Give each chain its draws in one block, and close it."""
    for index, block in enumerate(values):
        run.chain(index).extend(block)
    run.close()


def sample_until_stopped(chain, pause=0.002):
    rng = np.random.default_rng(chain.index)
    with chain:
        while not chain.push(rng.standard_normal(2)):
            time.sleep(pause)


def stored_chain(name, chain=0, *, warmup=False, monitor=None):
    """All that one chain of a run has, as (draws, names)."""
    return sd.open(name, monitor=monitor).draws(all=True, chain=chain, warmup=warmup)[0]


def troubles(events, *fields):
    """These fields of each `trouble` event."""
    return [attrgetter(*fields)(event) for event in events if event.type == "trouble"]


def anonymous_memory(pid):
    """In bytes. Mapped files do not count, since the system can drop them."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("RssAnon")).split()[1])


def draws_made_in_vain(run):
    """Of a continued run that must stop at once if its held draws pass.

    How many it holds is chance, and one length in thirty fails a trend test.
    """
    held = run.draws(all=True)[:, : run.held]
    passes = sd.replay(held, run.rule.changed(min_draws=run.held), names=run.names).passed
    assert run.verdict.status == "converged"
    assert (run.verdict.draws == run.held) == passes, (run.verdict, run.held, passes)
    return run.draws(all=True).shape[1] - run.held if passes else 0
