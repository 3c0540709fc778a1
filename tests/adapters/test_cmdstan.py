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
    assert_funnel_found,
    at_least,
    confirm,
    kept,
    once_sampling,
    schools_means,
    shortest,
)
from stan_support import EIGHT_SCHOOLS, cmdstan, compiled, stan_model
from support import eventually, need_module

import streamdiag as sd

cmdstanpy = need_module("cmdstanpy")
az = need_module("arviz")
sample = sd.adapters.cmdstan.sample
METRIC = "inv_metric" if at_least("cmdstanpy", 1, 3) else "metric"
# Before this, cmdstanpy cannot read `save_warmup = true` or `false`, even in its own runs.
READS_WARMUP_SETTING = at_least("cmdstanpy", 1, 2, 4)
DATA = {"N": 3}


def load(folder):
    if at_least("cmdstanpy", 2):
        return cmdstanpy.from_output_files(folder)
    return cmdstanpy.from_csv(sorted(map(str, folder.glob("*.csv"))))  # it does not sort them


@pytest.fixture
def model():
    return stan_model()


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
    np.testing.assert_allclose(getattr(fit, METRIC), getattr(bare, METRIC), rtol=1e-5)
    if READS_WARMUP_SETTING:
        np.testing.assert_array_equal(load(tmp_path).draws(), fit.draws())
    command = [cmdstan() / "bin/stansummary", *tmp_path.glob("*.csv")]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"iter={2 * kept(verdict)}" in printed
    assert fit.summary().loc["mu", "Mean"] == pytest.approx(fit.stan_variable("mu").mean(), 1e-4)


@pytest.mark.skipif(not READS_WARMUP_SETTING, reason="this cmdstanpy cannot save warm-up")
def test_one_chain_keeps_the_warm_up_that_was_asked_for(model, tmp_path):
    fit, verdict = sample(model, DATA, chains=1, save_warmup=True, output_dir=tmp_path, seed=1)
    confirm(az.from_cmdstanpy(fit), verdict, {"mu": 1}, chains=1, ess=600)
    assert len(load(tmp_path).draws(inc_warmup=True)) == 1000 + kept(verdict)


def test_iter_sampling_is_the_cap(model):
    fit, verdict = sample(model, DATA, iter_sampling=101, thin=2, chain_ids=5, metric="dense_e")
    assert (verdict.status, verdict.draws, len(fit.draws())) == ("out_of_budget", 51, 51)
    assert list(fit.chain_ids) == [5, 6, 7, 8]
    assert getattr(fit, METRIC).shape == (4, 5, 5)


@pytest.mark.parametrize("centred", [1, 0])
def test_eight_schools(centred):
    fit, verdict = sample(
        stan_model(EIGHT_SCHOOLS),
        {"J": 8, "centred": centred, **SCHOOLS},
        iter_sampling=10_000,
        adapt_delta=0.8 if centred else 0.99,
        seed=1,
    )
    if centred:
        assert fit.divergences.sum() > 0
        assert_funnel_found(verdict)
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
    verdict = sd.open("dying").wait(30)
    assert (verdict.status, verdict.draws >= 50) == ("failed", True)


def test_ignored_columns_can_stay_out_of_the_store(model):
    options = {"rule": sd.Rule(ignore=["grid", "x[2]", "lp__"]), "seed": 1}
    fit, verdict = sample(model, DATA, name="lean", store_ignored=False, **options)
    whole, same = sample(model, DATA, name="whole", keep=False, **options)
    assert verdict == same
    np.testing.assert_array_equal(fit.draws(), whole.draws())
    run = sd.open("lean")
    stored = [name for name in fit.column_names if name[:4] not in ("grid", "x[2]")]
    assert list(run.names) == stored
    np.testing.assert_array_equal(run.draws().reshape(-1, len(stored)), fit.draws_pd()[stored])
    with pytest.raises(sd.InputError, match="whole"):
        sd.open("whole")


def test_errors_name_their_cause(model):
    with pytest.raises(RuntimeError, match="N is 0"):
        sample(model, {"N": 0})
    with pytest.raises(TypeError, match="adapt_detla"):
        sample(model, DATA, adapt_detla=0.9)
    with pytest.raises(sd.InputError, match="max_time"):
        sample(model, DATA, timeout=5)
