"""What a row costs through `streamdiag pipe`, and what a push and each driver cost in R."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from support import CI_R, COMMAND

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
# A logistic regression, in one chain so that neither side gains by using more cores.
R_DRIVER_TIMES = """
set.seed(1)
x <- matrix(rnorm(10000), 1000)
data <- list(x = x, y = rbinom(1000, 1, plogis(rowSums(x) / 3)))
bugs <- quote({
  for (i in 1:1000) { y[i] ~ dbern(ilogit(inprod(x[i, 1:10], b[1:10]))) }
  for (j in 1:10) { b[j] ~ dnorm(0, 1) }
})
rule <- function(draws) streamdiag::sd_rule(auto_stop = FALSE, max_draws = draws)
compare <- function(ours, bare, draws) {
  seconds <- function(sample, draws) system.time(capture.output(sample(draws)))[["elapsed"]]
  for (sample in c(ours, bare)) seconds(sample, 100)  # loads what each needs
  times <- replicate(3, c(seconds(ours, draws), seconds(bare, draws)))
  cat("\\n", draws, apply(times, 1, min))
}
"""
R_DRIVERS = {
    ("sd_jags", "coda.samples", "rjags"): """
model <- jags.model(textConnection(c("model", deparse(bugs))), data, n.adapt = 200, quiet = TRUE)
compare(function(n) sd_jags(model, "b", rule(n)), function(n) coda.samples(model, "b", n), 1000)
""",
    ("sd_nimble", "runMCMC", "nimble"): """
model <- nimbleModel(bugs, data["x"], data["y"])
mcmc <- compileNimble(model, plain = buildMCMC(model))$plain
compare(function(n) sd_nimble(mcmc, nchains = 1, rule = rule(n)),
        function(n) runMCMC(mcmc, n), 5000)
""",
    ("sd_cmdstanr", "$sample", "cmdstanr"): """
model <- cmdstan_model(write_stan_file("
  data { matrix[1000, 10] x; array[1000] int y; } parameters { vector[10] b; }
  model { b ~ std_normal(); y ~ bernoulli_logit(x * b); }"))
compare(function(n) sd_cmdstanr(model, data, chains = 1, seed = 1, rule = rule(n)),
        function(n) model$sample(data, chains = 1, seed = 1, iter_sampling = n), 20000)
""",
    ("sd_brm", "brm", "brms"): """
fit <- brm(y ~ ., data.frame(data), bernoulli(), backend = "cmdstanr", chains = 1, iter = 200)
compare(function(n) sd_brm(fit = fit, chains = 1, seed = 1, rule = rule(n)),
        function(n) brm(fit = fit, chains = 1, seed = 1, warmup = 1000, iter = 1000 + n), 20000)
""",
}


def rows() -> Iterator[Row]:
    with temporary_home() as home:
        yield _pipe(home)
        if shutil.which("Rscript"):
            yield _r_push(home)
            yield from _r_drivers(home)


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


def _run_r(code: str, home: Path, launcher: tuple[str, ...] = ()) -> str:
    """What the code prints, with the package installed for the R that `launcher` leads to."""
    library = home / ("ci-library" if launcher else "library")
    if not library.exists():
        library.mkdir()
        package = Path(__file__).parents[1] / "clients/r"
        install = [*launcher, "R", "CMD", "INSTALL", "-l", str(library), str(package)]
        subprocess.run(install, check=True, capture_output=True)
    others = [] if launcher else [os.environ.get("R_LIBS", "")]
    environment = os.environ | {
        "R_LIBS": os.pathsep.join([str(library), *others]),
        "STREAMDIAG_COMMAND": str(Path(sys.executable).with_name("streamdiag")),
    }
    command = [*launcher, "Rscript", "-"]
    return subprocess.check_output(
        command, input=code, text=True, env=environment, stderr=subprocess.DEVNULL
    )


def _r_drivers(home: Path) -> Iterator[Row]:
    """Each in the first R that has its sampler."""
    launchers = [(), *([("micromamba", "run", "-p", str(CI_R))] if CI_R.exists() else [])]
    for (driver, peer, package), code in R_DRIVERS.items():
        attach = f"library(streamdiag); if (!require({package})) quit()"
        outputs = (_run_r(attach + R_DRIVER_TIMES + code, home, each) for each in launchers)
        if printed := next(filter(None, outputs), None):
            draws, ours, bare = map(float, printed.split()[-3:])
            yield Row(
                f"`{driver}`, {draws:,.0f} draws of a logistic regression",
                f"{ours:.2f} s",
                f"`{peer}`: {bare:.2f} s",
                f"{ours / bare:.2f}x the peer's time",
                f"<= {MOST_DRIVER_RATIO}x",
                ours / bare <= MOST_DRIVER_RATIO,
            )


def _r_push(home: Path) -> Row:
    printed = _run_r(R_LOOPS, home)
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
