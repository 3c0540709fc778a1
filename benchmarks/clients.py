"""What a row costs through `streamdiag pipe`, and what a push costs in R."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, ar, seconds, temporary_home

COLUMNS = 10
PIPED_ROWS = 200_000
PUSHES = 100_000
# As for the adapters: 3% of a draw of a model that takes a millisecond.
MOST_MICROSECONDS = 30

R_LOOPS = f"""
library(streamdiag)
draws <- matrix(rnorm({COLUMNS * PUSHES}), {COLUMNS})
run <- sd_start("pushes", paste0("x", 1:{COLUMNS}), 1, sd_rule(auto_stop = FALSE))
chain <- sd_chain(run, 1)
pushing <- system.time({{ for (i in 1:{PUSHES}) sd_push(chain, draws[, i]); sd_flush(chain) }})
log <- file(tempfile(), "w")
logging <- system.time(for (i in 1:{PUSHES}) cat(draws[, i], "\\n", file = log))
cat(pushing[["elapsed"]], logging[["elapsed"]])
"""


def rows() -> Iterator[Row]:
    with temporary_home() as home:
        yield _pipe(home)
        if shutil.which("Rscript"):
            yield _r_push(home)


def _pipe(home: Path) -> Row:
    """The time of a short input is taken off, which leaves the cost of the rows."""
    draws = ar(0.5, (1, PIPED_ROWS, COLUMNS))[0]
    long, short = home / "long.txt", home / "short.txt"
    np.savetxt(long, draws, "%.17g")
    np.savetxt(short, draws[:2000], "%.17g")

    def pipe(file: Path) -> None:
        with file.open() as text:
            command = [sys.executable, "-m", "streamdiag", "pipe", "--no-auto-stop"]
            subprocess.run(command, stdin=text, capture_output=True)

    pipe(short)  # starts the monitor
    ours = (seconds(lambda: pipe(long)) - seconds(lambda: pipe(short))) / (PIPED_ROWS - 2000)
    bare = seconds(lambda: np.loadtxt(long)) / PIPED_ROWS
    return _row("a row through `pipe`, stored and judged", ours, "np.loadtxt", bare)


def _r_push(home: Path) -> Row:
    (library := home / "library").mkdir()
    package = Path(__file__).parents[1] / "clients/r"
    subprocess.run(["R", "CMD", "INSTALL", "-l", library, package], check=True, capture_output=True)
    environment = os.environ | {
        "R_LIBS": os.pathsep.join([str(library), os.environ.get("R_LIBS", "")]),
        "STREAMDIAG_COMMAND": str(Path(sys.executable).with_name("streamdiag")),
    }
    printed = subprocess.check_output(["Rscript", "-"], input=R_LOOPS, text=True, env=environment)
    ours, bare = (float(total) / PUSHES for total in printed.split())
    return _row("a push from R, stored", ours, "`cat` to a file", bare)


def _row(work: str, ours: float, peer: str, bare: float) -> Row:
    return Row(
        f"{work} ({COLUMNS} columns)",
        f"{ours * 1e6:.1f} us a draw",
        f"{peer}: {bare * 1e6:.1f} us",
        f"{ours / bare:.1f}x the peer's time",
        f"<= {MOST_MICROSECONDS} us",
        ours * 1e6 <= MOST_MICROSECONDS,
    )
