"""What a row costs through `streamdiag pipe`, what R's calls cost, and what going on costs."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from r_support import installed
from support import COMMAND, rscript

import streamdiag as sd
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

MOST_DRIVER_RATIO = 1.25
# `compare` prints a line with a call, its peer, the draws, and the best time of each side.
R_COMPARE = """
compare <- function(call, peer, ours, bare, draws, repeats = 2) {
  seconds <- function(sample, draws) system.time(capture.output(sample(draws)))[["elapsed"]]
  for (sample in c(ours, bare)) seconds(sample, 100)  # loads what each needs
  times <- replicate(repeats, c(seconds(ours, draws), seconds(bare, draws)))
  cat("\\ntimes", call, peer, as.integer(draws), apply(times, 1, min), "\\n")
}
"""
# A logistic regression, in one chain so that neither side gains by using more cores.
R_MODEL = """
set.seed(1)
x <- matrix(rnorm(10000), 1000)
data <- list(x = x, y = rbinom(1000, 1, plogis(rowSums(x) / 3)))
bugs <- quote({
  for (i in 1:1000) { y[i] ~ dbern(ilogit(inprod(x[i, 1:10], b[1:10]))) }
  for (j in 1:10) { b[j] ~ dnorm(0, 1) }
})
rule <- function(draws) sd_rule(auto_stop = FALSE, max_draws = draws)
"""
# By the package that each needs. The two Stan drivers share a program, as compiling is slow.
R_DRIVERS = {
    "rjags": """
model <- jags.model(textConnection(c("model", deparse(bugs))), data, n.adapt = 100, quiet = TRUE)
compare("sd_jags", "coda.samples", function(n) sd_jags(model, "b", rule(n)),
        function(n) coda.samples(model, "b", n), 1000)
""",
    "nimble": """
model <- nimbleModel(bugs, data["x"], data["y"])
mcmc <- compileNimble(model, plain = buildMCMC(model))$plain
compare("sd_nimble", "runMCMC", function(n) sd_nimble(mcmc, nchains = 1, rule = rule(n)),
        function(n) runMCMC(mcmc, n), 5000)
""",
    "brms": """
fit <- brm(y ~ ., data.frame(data), bernoulli(), backend = "cmdstanr", chains = 1, iter = 200)
model <- attr(fit$fit, "CmdStanModel")
data <- unclass(standata(fit))
compare("sd_cmdstanr", "$sample",
        function(n) sd_cmdstanr(model, data, chains = 1, seed = 1, rule = rule(n)),
        function(n) model$sample(data, chains = 1, seed = 1, iter_sampling = n), 20000, 1)
compare("sd_brm", "brm", function(n) sd_brm(fit = fit, chains = 1, seed = 1, rule = rule(n)),
        function(n) brm(fit = fit, chains = 1, seed = 1, warmup = 1000, iter = 1000 + n), 20000, 1)
""",
}
SUMMARY_PARAMETERS = 200
R_SUMMARY = f"""
x <- as_draws_array(array(rnorm(4000 * 4 * {SUMMARY_PARAMETERS}), c(4000, 4, {SUMMARY_PARAMETERS})))
compare("sd_summary", "summarise_draws", function(n) sd_summary(x[1:n, , ]),
        function(n) summarise_draws(x[1:n, , ]), 4000, 1)
"""

HELD, NEW_DRAWS, WALKERS = 5000, 10, 24
MOST_CONTINUING_SECONDS = 1.0


def rows() -> Iterator[Row]:
    with temporary_home() as home:
        yield _pipe(home)
        yield _continuing()
        if shutil.which("Rscript"):
            os.environ["STREAMDIAG_COMMAND"] = str(Path(sys.executable).with_name("streamdiag"))
            yield from _r_rows()


def _pipe(home: Path) -> Row:
    """The time of a short input is taken off, which leaves the cost of the rows."""
    draws = ar(0.5, (1, PIPED_ROWS, COLUMNS))[0]
    long, short = home / "long.txt", home / "short.txt"
    np.savetxt(long, draws, "%.17g")
    np.savetxt(short, draws[:2000], "%.17g")

    def pipe(file: Path) -> None:
        with file.open() as text:
            command = [*COMMAND, "pipe", "--no-auto-stop"]
            subprocess.run(command, stdin=text, capture_output=True)

    pipe(short)  # starts the monitor
    ours = (seconds(lambda: pipe(long)) - seconds(lambda: pipe(short))) / (PIPED_ROWS - 2000)
    bare = seconds(lambda: np.loadtxt(long)) / PIPED_ROWS
    return _row("a row through `pipe`, stored and judged", ours, "np.loadtxt", bare)


def _continuing() -> Row:
    """Each call makes only a few steps, so its time is that of starting and ending."""
    import emcee

    start = np.random.default_rng(0).normal(size=(WALKERS, COLUMNS))

    def sample(steps: int, **options) -> None:
        sampler = emcee.EnsembleSampler(*start.shape, lambda x: -(x**2).sum(1) / 2, vectorize=True)
        rule = sd.Rule(ess=1e9, max_draws=steps, give_up=False)
        sd.adapters.emcee.sample(sampler, rule=rule, progress=False, seed=1, **options)

    sample(HELD, initial_states=start, name="earlier")
    ours = seconds(lambda: sample(HELD + NEW_DRAWS, continue_from="earlier"))
    fresh = seconds(lambda: sample(NEW_DRAWS, initial_states=start))
    return Row(
        f"emcee, {NEW_DRAWS} steps with `continue_from` {WALKERS} x {HELD:,} x {COLUMNS}",
        f"{ours:.2f} s",
        f"a fresh start: {fresh:.2f} s",
        f"{ours - fresh:+.2f} s",
        f"<= +{MOST_CONTINUING_SECONDS} s",
        ours - fresh <= MOST_CONTINUING_SECONDS,
    )


def _r_rows() -> Iterator[Row]:
    """Each driver runs in the first R that has its sampler."""
    waiting = dict(R_DRIVERS)
    for newest in (False, True):
        with tempfile.TemporaryDirectory() as library, installed(library, newest=newest):
            if not newest:
                ours, bare = (float(total) / PUSHES for total in rscript(R_LOOPS).split())
                yield _row("a push from R, stored", ours, "`cat` to a file", bare)
                work = f"of 4 chains x {SUMMARY_PARAMETERS} parameters"
                if _has_package("posterior"):
                    yield from _compared(R_SUMMARY, "posterior", work, most=1)
            for package in list(filter(_has_package, waiting)):
                code = R_MODEL + waiting.pop(package)
                yield from _compared(code, package, "of a logistic regression", MOST_DRIVER_RATIO)


def _has_package(name: str) -> bool:
    return bool(rscript(f'cat(system.file(package = "{name}"))'))


def _compared(code: str, package: str, work: str, most: float) -> Iterator[Row]:
    printed = rscript(R_COMPARE + code, "streamdiag", package)
    for call, peer, *figures in (line.split() for line in re.findall("^times (.*)", printed, re.M)):
        draws, ours, bare = map(float, figures)
        yield Row(
            f"`{call}`, {draws:,.0f} draws {work}",
            f"{ours:.2f} s",
            f"`{peer}`: {bare:.2f} s",
            f"{ours / bare:.2f}x the peer's time",
            f"<= {most}x",
            ours / bare <= most,
        )


def _row(work: str, ours: float, peer: str, bare: float) -> Row:
    return Row(
        f"{work} ({COLUMNS} columns)",
        f"{ours * 1e6:.1f} us a draw",
        f"{peer}: {bare * 1e6:.1f} us",
        f"{ours / bare:.1f}x the peer's time",
        f"<= {MOST_MICROSECONDS} us",
        ours * 1e6 <= MOST_MICROSECONDS,
    )
