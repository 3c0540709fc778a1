"""What each section of the manual takes as given: files, runs and variables.

A function here runs in the page's folder before its section's examples, and may return their
variables. One that yields them instead is sent all that the section printed, to check it further.
"""

import http.server
import json
import os
import queue
import re
import shutil
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
from scipy.stats import halfnorm, norm
from stan_support import compiled
from support import CI_R, ROOT, eventually, need_module, need_program, rscript

import streamdiag as sd

GIVEN = {}


def given(*sections):
    def register(function):
        GIVEN.update(dict.fromkeys(sections, function))
        return function

    return register


def normal_draws(length=1100, parameters=2):
    return np.random.default_rng(0).normal(size=(4, length, parameters))


def live_run(name, names=("mu", "tau"), length=640):
    run = sd.start(name, names)
    run.extend(normal_draws(length, len(names)))
    run.flush()
    return run


def finished_run(name):
    run = live_run(name, length=1100)
    assert run.wait().status == "converged"
    return run


def write_chains(pattern, header="mu,tau,beta,sigma"):
    for number, draws in enumerate(normal_draws(parameters=header.count(",") + 1), 1):
        np.savetxt(
            pattern.replace("*", str(number)), draws, "%.6f", ",", header=header, comments=""
        )


def pymc_model():
    pm = need_module("pymc")
    with pm.Model() as model:
        pm.Normal("mu")
    return model


def copy_stan_program():
    """`model.stan`, with an executable that is newer, so that it is not compiled again."""
    shutil.copy(compiled().with_suffix(".stan"), ".")
    shutil.copy(compiled(), ".")


def connection_file(home):
    """Waits for a monitor that an example has started in the background."""
    path = Path(home, "monitor.json").expanduser()
    eventually(path.exists, timeout=60)
    return json.loads(path.read_text())


@given("README.md#use")
def model_and_files():
    need_module("matplotlib")
    write_chains("output_*.csv")
    printed = yield {"model": pymc_model()}
    assert printed.count("\nconverged: the rule passed") >= 2


@given("docs/tutorial.md#a-run-that-cannot-succeed")
def pymc_and_plots():
    need_module("pymc"), need_module("matplotlib")


@given("docs/tutorial.md#stopping-at-a-stated-precision")
def tau_is_as_precise_as_promised():
    printed = yield
    effects = np.array([28, 8, -3, 7, -1, 1, 18, 12])[:, None, None]
    errors = np.array([15, 10, 16, 11, 9, 11, 10, 18])[:, None, None]
    mu, tau = np.linspace(-20, 30, 100)[:, None], np.arange(0.01, 30, 0.02)
    joint = norm.pdf(effects, mu, np.hypot(errors, tau)).prod(axis=0) * norm.pdf(mu, 0, 5)
    mass = joint.sum(axis=0) * halfnorm.pdf(tau, scale=5)
    mass /= mass.sum()
    truth = [mass @ tau, *np.interp([0.05, 0.95], mass.cumsum(), tau)]
    row = np.array(re.search(r"^tau +(.*)", printed, re.M)[1].split(), float)
    assert np.allclose(row[[0, 3, 5]], truth, rtol=0, atol=0.4), truth  # twice the 95% margin


@given("docs/tables.md#how-a-table-is-read")
def table_with_roles():
    rng = np.random.default_rng(0)
    rows = [
        f"{i},{chain},{rng.normal():.2f},{rng.lognormal():.2f},{-rng.exponential():.2f},7,0\n"
        for chain in (1, 2)
        for i in range(1, 1001)
    ]
    header = "iteration,chain,mu,tau,lp,n_steps,numerical_error\n"
    Path("draws.csv").write_text(header + "".join(rows))


@given("docs/live-runs.md#changing-the-rule")
def live_radon():
    run = live_run("radon", ["mu", "y_rep"])
    yield
    assert run.rule == sd.Rule(ess=4000, ignore="y_rep")


@given("docs/disk.md#seeing-what-is-stored")
def stored_runs():
    for name in ("eight schools", "eight schools"):
        finished_run(name)
    with sd.start("radon", ["mu", "tau"], rule=sd.Rule(max_draws=500)) as run:
        run.extend(normal_draws(500))
    run.wait()


@given("docs/disk.md#deleting")
def radon_is_deleted():
    yield
    assert "radon" not in subprocess.check_output(["streamdiag", "status"], text=True)


@given("docs/notify.md#being-told")
def web_hook():
    need_module("apprise")
    messages = queue.Queue()

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            messages.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Hook)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    Path("~/urls").expanduser().write_text(f"json://127.0.0.1:{server.server_port}\n")
    yield
    for _ in range(60):  # `notify` tells only of runs that end after it has started
        finished_run("radon")
        time.sleep(1)
        if not messages.empty():
            break
    assert messages.get_nowait()["title"] == "radon on localhost: converged"


@given("docs/notify.md#commands")
def line_for_the_verdict():
    need_program("jq")
    yield
    assert Path("~/runs.tsv").expanduser().read_text().startswith("radon\tverdict\tconverged")


@given("docs/service.md#who-can-get-in")
def served_on_a_port():
    yield
    assert connection_file("~/.local/state/streamdiag")["address"] == "tcp://localhost:5557"


@given("docs/service.md#rejoining-a-chain")
def checkpoint():
    live_run("my-run")
    Path("checkpoint-2.json").write_text('{"count": 600}')
    assert "number 600" in (yield)


@given("docs/clusters.md#a-monitor-that-other-machines-can-reach")
def shared_home():
    yield
    assert "keys" in connection_file("~/shared/streamdiag")


@given("docs/report.md#the-report")
def run_and_files_to_report():
    need_module("matplotlib")
    finished_run("eight")
    write_chains("output-*.csv")
    Path("~/shared").expanduser().mkdir()
    yield
    assert all("Converged" in Path(page).read_text() for page in ("eight.html", "fit.html"))


@given("docs/report.md#from-python")
def figures_are_saved():
    yield
    assert all(Path(file).read_bytes().startswith(b"%PDF") for file in ("tau.pdf", "rank.pdf"))


@given("docs/lineup.md#lineup-tests")
def chains_and_evaluations():
    need_module("matplotlib")
    write_chains("chain-*.csv")
    Path("evaluations.csv").write_text("judge,correct\n" + "a,1\na,0\nb,1\nb,1\n" * 3)


@given("docs/diagnostics.md#diagnostics-of-finished-draws")
def files_to_diagnose():
    need_module("pandas")
    write_chains("out_*.csv")
    assert (yield).endswith("\nconverged\n")


@given("docs/files.md#watching")
def stan_program_with_its_data():
    Path("data.json").write_text('{"N": 2}')
    arguments = "data file=data.json random seed=1"
    Path("model").write_text(f'#!/bin/sh\nexec {compiled()} "$@" {arguments} > /dev/null')
    Path("model").chmod(0o700)
    Path("output").mkdir()
    Path("fit.py").write_text(
        "from subprocess import Popen\n"
        "start = './model sample num_samples=1000000 id={0} output file=output/model-{0}.csv'\n"
        "for chain in [Popen(start.format(n).split()) for n in range(4)]: chain.wait()\n"
    )
    assert (yield).count("converged: the rule passed") >= 3


@given("docs/files.md#exporting")
def netcdf_is_written():
    need_module("h5netcdf")
    yield
    assert "sigma" in sd.summary("fit.nc").names


@given(
    "docs/samplers.md#sampling-until-the-rule-passes",
    "docs/samplers.md#pymc",
    "docs/samplers.md#nutpie",
)
def model_for_pymc_and_nutpie():
    need_module("nutpie")
    assert "converged: the rule passed" in (yield {"model": pymc_model()})


@given(
    "docs/samplers.md#what-all-adapters-do",
    "docs/samplers.md#going-on-from-an-earlier-run",
    "docs/samplers.md#stan",
)
def stan_model():
    copy_stan_program()
    model = need_module("cmdstanpy").CmdStanModel(stan_file="model.stan")
    assert "converged: the rule passed" in (yield {"model": model, "data": {"N": 2}})


@given("docs/samplers.md#numpyro")
def numpyro_model():
    numpyro = need_module("numpyro")
    normal = numpyro.distributions.Normal

    def model(x, y):
        numpyro.sample("y", normal(numpyro.sample("slope", normal()) * x), obs=y)

    x = np.linspace(-1, 1, 10)
    yield {"model": model, "x": x, "y": 2 * x}
    assert sd.open("numpyro").verdict.status == "converged"  # under xdist, NumPyro prints nothing


@given("docs/samplers.md#blackjax", "docs/samplers.md#emcee")
def whole_examples():
    need_module("blackjax"), need_module("emcee")
    assert "converged: the rule passed" in (yield)


def r_with(*packages, newest=False, code=""):
    """Variables that make the R examples run in an R that has these packages, after `code`."""
    rscript("", *packages, newest=newest)
    setup = {"RSCRIPT": ["Rscript"], "R_SETUP": f"library(streamdiag)\n{code}\n"}
    if newest and CI_R.exists():
        library = Path("newest").resolve()
        inside = [need_program("micromamba"), "run", "-p", CI_R, "env", f"R_LIBS={library}"]
        if not library.exists():
            library.mkdir()
            subprocess.run([*inside, "R", "CMD", "INSTALL", "clients/r"], check=True)
        setup["RSCRIPT"] = [*inside, "Rscript"]
    return setup


@given("clients/r/README.md#streamdiag-for-r")
def r_package_to_install():
    rscript("", "pbdZMQ", "jsonlite")
    shutil.copytree(ROOT / "clients/r", "clients/r")
    (library := Path("library").resolve()).mkdir()
    os.environ["R_LIBS"] = f"{library}:{os.environ.get('R_LIBS', '')}"


@given("clients/r/README.md#stan-and-brms")
def stan_in_r():
    copy_stan_program()
    printed = yield r_with("cmdstanr", newest=True, code="data <- list(N = 2)")
    assert "ess_bulk" in printed


@given("clients/r/README.md#nimble")
def nimble_model():
    code = """library(nimble)
    model <- nimbleModel(nimbleCode({ mu ~ dnorm(0, 1); y ~ dnorm(mu, 1) }), data = list(y = 1))"""
    yield r_with("nimble", newest=True, code=code)
    assert sd.open("nimble").verdict.status == "converged"


@given("clients/r/README.md#jags")
def jags():
    yield r_with("rjags")
    assert sd.open("jags").verdict.status == "converged"


@given("clients/r/README.md#asking-for-a-precision-and-for-more")
def jags_goes_on():
    yield
    run = sd.open("jags")
    assert (run.verdict.status, run.held > 0) == ("converged", True)


@given("clients/r/README.md#finished-draws")
def files_for_r():
    write_chains("output_*.csv")
    assert (yield).count("Converged: ") == 2
