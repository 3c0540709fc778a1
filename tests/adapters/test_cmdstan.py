import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from adapters.confirming import (
    ENDLESS,
    SCHOOLS,
    confirm,
    kept,
    once_sampling,
    schools_means,
    shortest,
)
from stan_support import cmdstan, compiled
from support import ROOT, eventually, need_module

import streamdiag as sd

cmdstanpy = need_module("cmdstanpy")
az = need_module("arviz")
sample = sd.adapters.cmdstan.sample
DATA = {"N": 3}


@pytest.fixture
def model():
    return cmdstanpy.CmdStanModel(exe_file=compiled())


def running(model):
    children = psutil.Process().children()
    return [child for child in children if child.name() == model.name]


def test_an_early_stop_leaves_files_that_stans_tools_load(model, tmp_path):
    options = {"seed": 1, "thin": 2, "parallel_chains": 1, "iter_warmup": 301}
    fit, verdict = sample(model, DATA, output_dir=tmp_path, name="stan", **options)
    assert not running(model)
    idata = az.from_cmdstanpy(fit)
    confirm(idata, verdict, {"mu": 1, "sigma": np.exp(1 / 8), "x": 0})
    np.testing.assert_array_equal(sd.open("stan").draws(), fit.draws().swapaxes(0, 1))
    assert sd.open("stan").names == fit.column_names
    assert sd.open("stan").draws(warmup=True).shape[1] == 151

    bare = model.sample(DATA, iter_sampling=2 * verdict.draws, show_progress=False, **options)
    np.testing.assert_array_equal(fit.draws(inc_warmup=True), bare.draws()[verdict.burn_in :])
    np.testing.assert_allclose(fit.inv_metric, bare.inv_metric, rtol=1e-5)
    np.testing.assert_array_equal(cmdstanpy.from_output_files(tmp_path).draws(), fit.draws())
    command = [cmdstan() / "bin/stansummary", *tmp_path.glob("*.csv")]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"iter={2 * kept(verdict)}" in printed
    assert fit.summary().loc["mu", "Mean"] == pytest.approx(fit.stan_variable("mu").mean(), 1e-4)


def test_one_chain_keeps_the_warm_up_that_was_asked_for(model, tmp_path):
    fit, verdict = sample(model, DATA, chains=1, save_warmup=True, output_dir=tmp_path, seed=1)
    confirm(az.from_cmdstanpy(fit), verdict, {"mu": 1}, chains=1, ess=600)
    assert len(cmdstanpy.from_output_files(tmp_path).draws(inc_warmup=True)) == 1000 + kept(verdict)


def test_iter_sampling_is_the_cap(model):
    fit, verdict = sample(model, DATA, iter_sampling=101, thin=2, chain_ids=5, metric="dense_e")
    assert (verdict.status, verdict.draws, len(fit.draws())) == ("out_of_budget", 51, 51)
    assert list(fit.chain_ids) == [5, 6, 7, 8]
    assert fit.inv_metric.shape == (4, 5, 5)


@pytest.mark.parametrize("centred", [1, 0])
def test_eight_schools(centred):
    program = compiled((ROOT / "clients/python/eight_schools.stan").read_text())
    fit, verdict = sample(
        cmdstanpy.CmdStanModel(exe_file=program),
        {"J": 8, "centred": centred, **SCHOOLS},
        iter_sampling=10_000,
        adapt_delta=0.8 if centred else 0.99,
        seed=1,
    )
    if centred:
        assert fit.divergences.sum() > 0
        assert verdict.status in ("suspect", "failed")
        assert (verdict.findings[0].kind, verdict.findings[0].parameters) == (
            "divergences",
            ["tau"],
        )
        assert "divergences" in {blocker.condition for blocker in verdict.blockers}
    else:
        confirm(az.from_cmdstanpy(fit), verdict, schools_means())


def test_a_terminals_ctrl_c_reaches_the_chains_too():
    code = f"""
import cmdstanpy, signal, streamdiag as sd
signal.signal(signal.SIGINT, signal.default_int_handler)
model = cmdstanpy.CmdStanModel(exe_file={str(compiled())!r})
fit, verdict = sd.adapters.cmdstan.sample(model, {DATA}, name="group", rule=sd.Rule(ess=1e7))
print(verdict.status, fit.draws().shape[:2] == (verdict.draws, 4))
"""
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as child:
        try:
            eventually(lambda: shortest("group") > 50, timeout=60)
            os.killpg(child.pid, signal.SIGINT)
            assert child.communicate(timeout=60)[0].split() == [b"stopped", b"True"]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def test_ctrl_c_in_warm_up_ends_the_chains(model):
    with once_sampling("stan-early", warmup=True), pytest.raises(KeyboardInterrupt):
        sample(model, DATA, name="stan-early", iter_warmup=10**8)
    assert not running(model)


def test_a_chain_that_dies_ends_the_others(model):
    with (
        once_sampling("dying", lambda: running(model)[0].kill()),
        pytest.raises(RuntimeError, match="Error during sampling"),
    ):
        sample(model, DATA, name="dying", rule=ENDLESS)
    assert not running(model)
    assert sd.open("dying").verdict.draws >= 50


def test_errors_name_their_cause(model):
    with pytest.raises(RuntimeError, match="N is 0"):
        sample(model, {"N": 0})
    with pytest.raises(TypeError, match="adapt_detla"):
        sample(model, DATA, adapt_detla=0.9)
    with pytest.raises(sd.InputError, match="max_time"):
        sample(model, DATA, timeout=5)
