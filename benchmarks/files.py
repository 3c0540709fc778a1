"""`streamdiag summary` on files, as a whole process, beside stansummary and coda."""

import gzip
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from support import COMMAND

from benchmarks.harness import Row, ar, printed, seconds

SUMMARY = [*COMMAND, "summary"]
STATISTICS = "lp__,accept_stat__,stepsize__,treedepth__,n_leapfrog__,divergent__,energy__"
OPENING = """# stan_version_major = 2
# stan_version_minor = 39
# stan_version_patch = 0
# model = benchmark_model
# method = sample (Default)
#   sample
#     num_samples = {draws}
#     num_warmup = 1000 (Default)
#     save_warmup = false (Default)
#     thin = 1 (Default)
#     algorithm = hmc (Default)
#       hmc
#         engine = nuts (Default)
# id = {chain}
{header}
# Adaptation terminated
# Step size = 0.5
# Diagonal elements of inverse mass matrix:
# {metric}"""
FOOTER = """#
#  Elapsed Time: 1 seconds (Warm-up)
#                1 seconds (Sampling)
#                2 seconds (Total)
# """
# Only the tests are timed: R's start and its reading of the files are left out of coda's time.
CODA = """
suppressMessages(library(coda))
read <- function(f) { d <- read.csv(f, comment.char = "#"); mcmc(as.matrix(d[-(2:7)])) }
m <- mcmc.list(lapply(commandArgs(TRUE), read))
cat(system.time({
  summary(m); effectiveSize(m); geweke.diag(m); heidel.diag(m); raftery.diag(m)
  gelman.diag(m, autoburnin = FALSE); autocorr.diag(m, c(1, 5, 10, 50)); rejectionRate(m)
})[["elapsed"]])
"""
# Not ru_maxrss, which starts from that of the parent process.
PEAK = r"""
import pathlib, re, sys
from streamdiag.analysis.sources import load
load(sys.argv[1:])
print(1024 * int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
"""


def stan_files(folder: Path, draws: int, parameters: int) -> list[str]:
    header = ",".join([STATISTICS, *(f"x.{n + 1}" for n in range(parameters))])
    paths = []
    for chain in range(1, 5):
        values = ar(0.5, (1, draws, 7 + parameters), seed=chain)[0]
        values[:, 1:6] = 0.9, 0.5, 3, 7, 0
        metric = ", ".join(["1"] * parameters)
        opening = OPENING.format(draws=draws, chain=chain, header=header, metric=metric)
        paths.append(str(folder / f"{draws}x{parameters}_{chain}.csv"))
        np.savetxt(paths[-1], values, "%.8g", ",", header=opening, footer=FOOTER, comments="")
    return paths


def beside(work: str, ours: float, peer: str, theirs: float, target: int) -> Row:
    ratio = theirs / ours
    return Row(
        work,
        f"{ours:.2f} s",
        f"{peer} {theirs:.1f} s",
        f"{ratio:.1f}x",
        f">= {target}x",
        ratio >= target,
    )


def _compressed(folder: Path, repeats: int = 50) -> Row:
    """At 50 repeats the text is 1 GB. Gzip members may be joined, which spares compressing it."""
    block = ar(0.5, (1, 20_000, 100))[0]
    text = io.BytesIO()
    np.savetxt(text, block, "%.7f", ",")
    member, path = gzip.compress(text.getvalue(), 1), folder / "large.csv.gz"
    with path.open("wb") as file:
        file.writelines(member for _ in range(repeats))
    peak, draws = int(printed([sys.executable, "-c", PEAK, str(path)])), repeats * block.nbytes
    work = f"reading {repeats * text.tell() / 1e9:.1f} GB of gzipped text, peak memory"
    ratio = peak / draws
    ours, peer = f"{peak / 1e6:.0f} MB", f"its draws {draws / 1e6:.0f} MB"
    return Row(work, ours, peer, f"{ratio:.2f}x", "<= 2x", ratio <= 2)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small = stan_files(folder, 1000, 10)
        printed([*SUMMARY, "--all", *small])  # compiles the kernels, if this is their first use
        ours = seconds(lambda: printed([*SUMMARY, *small]), 5)
        yield Row(
            "summary, 4 x 1,000 x 10", f"{ours:.2f} s", "", f"{ours:.2f} s", "< 1 s", ours < 1
        )

        yield _compressed(folder)

        stansummary = Path(os.environ.get("CMDSTAN", ""), "bin", "stansummary")
        if stansummary.exists():
            wide = stan_files(folder, 1000, 5000)
            ours = seconds(lambda: printed([*SUMMARY, *wide]))
            theirs = seconds(lambda: printed([str(stansummary), *wide]), 1)
            yield beside("summary, 4 x 1,000 x 5,000", ours, "stansummary", theirs, 3)
        else:
            print("Set CMDSTAN to compare with stansummary.", file=sys.stderr)

        if shutil.which("Rscript"):
            long = stan_files(folder, 4000, 200)  # long enough for Raftery-Lewis
            ours = seconds(lambda: printed([*SUMMARY, "--all", "--json", *long]))
            theirs = float(printed(["Rscript", "-e", CODA, *long]))
            yield beside("summary --all, 4 x 4,000 x 200", ours, "coda", theirs, 20)
        else:
            print("Install R and coda to compare with coda.", file=sys.stderr)
