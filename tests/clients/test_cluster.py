"""The cluster examples, run for real on loopback against an encrypted monitor."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, eventually, missing, need_module, need_program

import streamdiag as sd

EXAMPLES = ROOT / "clients/cluster"
ONE_MACHINE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


@pytest.fixture
def check_run(confirm):
    model = runpy.run_path(str(EXAMPLES / "model.py"))
    least_squares = np.polyfit(model["X"], model["Y"], 1)[::-1]

    def check(printed, chains):
        run = sd.open("line")
        assert (run.verdict.status, run.chains) == ("converged", chains)
        assert run.verdict.headline in printed
        confirm(run.draws(), least_squares)

    return check


def output_of(command, cwd=EXAMPLES, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_dask_workers_stop_at_the_verdict(home, serve_with_keys, check_run):
    need_module("distributed")
    serve_with_keys()
    command = [sys.executable, "dask_chains.py", "--chains", "2"]
    check_run(output_of(command, STREAMDIAG_MONITOR=str(home / "monitor.json")), chains=2)


def test_the_slurm_job_runs_mpi_ranks_to_the_verdict(home, tmp_path, monkeypatch, check_run):
    """`mpiexec` stands in for `srun`; the rest of the job is as written."""
    need_module("mpi4py")
    folder = shutil.copytree(EXAMPLES, tmp_path / "my job")
    (srun := tmp_path / "srun").write_text(f'#!/bin/sh\nexec {need_program("mpiexec")} -n 3 "$@"')
    srun.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    job = {"SLURM_JOB_ID": "7", "MONITOR_INTERFACE": "127.0.0.1", **ONE_MACHINE}
    printed = output_of(["bash", "job.sbatch"], folder, **job)
    assert not (folder / "streamdiag-7/monitor.json").exists()  # the monitor left with the job
    (folder / "streamdiag-7").rename(home)
    check_run(printed, chains=3)


@pytest.fixture(scope="module")
def services():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version"], capture_output=True)
            if version.returncode == 0:
                config = output_of([*command, "config", "--format", "json"], ROOT)
                return json.loads(config)["services"]
    return missing("docker compose")


def test_the_compose_commands_run_as_plain_processes(services, home, tmp_path, spawn, check_run):
    here = {"/data": home, "/spool": tmp_path / "spool", "0.0.0.0:5557": "127.0.0.1:*"}

    def start(service, command=None):
        def moved(text):
            return re.sub("|".join(here), lambda found: str(here[found[0]]), text)

        environment = {key: moved(x) for key, x in service.get("environment", {}).items()}
        command = map(moved, command or service["command"])
        return spawn(command, cwd=EXAMPLES, env=os.environ | environment, stdout=subprocess.PIPE)

    def is_healthy():
        return start(monitor, monitor["healthcheck"]["test"][1:]).wait(60) == 0

    monitor = services["monitor"]
    assert monitor["hostname"] == "monitor"  # the name by which the other containers reach it
    assert not is_healthy()
    start(monitor)
    eventually(is_healthy)
    assert start(services["start"]).wait(60) == 0
    samplers = [start(service) for name, service in services.items() if name.startswith("chain")]
    printed = [sampler.communicate(timeout=120)[0] for sampler in samplers]
    assert [sampler.returncode for sampler in samplers] == [0] * 4
    check_run(printed[-1], chains=4)


def test_the_image_is_not_root_and_copies_only_what_is_let_in():
    steps = [shlex.split(line) for line in (ROOT / "Dockerfile").read_text().splitlines()
             if line.startswith(("COPY", "USER"))]  # fmt: skip
    assert [step[1] not in ("root", "0") for step in steps if step[0] == "USER"] == [True]
    let_in = re.findall(r"^!(.*?)(?:/\*\.py)?$", (ROOT / ".dockerignore").read_text(), re.M)
    copied = [source for step in steps if step[0] == "COPY" for source in step[1:-1]]
    assert sorted(copied) == sorted(let_in)
    assert all((ROOT / source).exists() for source in copied)
