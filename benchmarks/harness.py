"""What every benchmark shares: a result row, timing, test draws and a monitor of its own."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import support


class Row(NamedTuple):
    """One measurement. The texts carry their units, such as "31 ns a value" or ">= 20x"."""

    work: str
    ours: str
    peer: str
    result: str
    target: str
    met: bool


def seconds(function, repeats=3):
    """The median wall time of `function()`."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def printed(command, **environment):
    """What a program prints. It may keep its bytecode, as an installed package has."""
    env = {k: x for k, x in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"} | environment
    return subprocess.run(command, check=True, capture_output=True, text=True, env=env).stdout


def ar(phi, shape, seed=0):
    """Stationary AR(1) draws of shape (chains, draws, parameters)."""
    return np.ascontiguousarray(support.ar(phi, *shape, seed))


@contextlib.contextmanager
def temporary_home():
    """Point STREAMDIAG_HOME at an empty folder, and end the monitor that starts there."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["STREAMDIAG_HOME"] = folder
        os.environ.pop("STREAMDIAG_MONITOR", None)
        try:
            yield Path(folder)
        finally:
            support.stop_monitor(Path(folder))
            os.environ.clear()
            os.environ.update(before)
