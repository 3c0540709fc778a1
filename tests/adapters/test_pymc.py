import numpy as np
import pytest
from adapters.confirming import (
    ENDLESS,
    SCHOOLS,
    assert_monitor_saw,
    assert_trees_reported,
    confirm,
    kept,
    once_sampling,
    schools_means,
)
from support import need_module

import streamdiag as sd

pm = need_module("pymc")
nutpie = need_module("nutpie")
sample = sd.adapters.pymc.sample
TRUTH = {"grid": np.arange(6).reshape(2, 3), "rate": 18 / 6, "double": 36 / 6}


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"row": ["top", "bottom"], "year": [1990, 2000, 2010]}) as model:
        pm.Normal("grid", TRUTH["grid"], dims=("row", "year"))
        rate = pm.Gamma("rate", 2, 1)
        pm.Deterministic("double", 2 * rate)
        pm.Poisson("count", rate, observed=[4, 1, 3, 6, 2])
    return model


@pytest.fixture(scope="module")
def compiled(model):
    return nutpie.compile_pymc_model(model)


def assert_same_draws(result, bare, verdict):
    expected = bare["posterior"].to_dataset().isel(draw=slice(verdict.burn_in, None))
    assert set(result.children) == set(bare.children)
    for name, values in expected.items():
        np.testing.assert_array_equal(result["posterior"][name], values)


@pytest.mark.parametrize("sampler", [None, "pymc"])
def test_it_stops_with_the_draws_that_pm_sample_makes(model, sampler):
    options = {"nuts_sampler": sampler, "random_seed": 1, "chains": 4, "cores": 2, "tune": 300}
    options["target_accept"] = 0.95
    idata, verdict = sample(model, name="pm", **options)
    confirm(idata, verdict, TRUTH)
    stored = assert_monitor_saw(idata, "pm")
    np.testing.assert_array_equal(stored["energy__"], idata["sample_stats"]["energy"])
    assert sd.open("pm").draws(warmup=True).shape[1] == 300
    assert idata["posterior"].attrs["inference_library"] == (sampler or "nutpie")
    assert_same_draws(idata, pm.sample(verdict.draws, model=model, **options), verdict)


@pytest.mark.parametrize("sampler", ["numpyro", "blackjax"])
def test_jax_samplers(model, sampler):
    need_module(sampler)
    nuts = {"chain_method": "vectorized", "target_accept": 0.95}
    idata, verdict = sample(model, name="pmjax", nuts_sampler=sampler, nuts=nuts, random_seed=1)
    confirm(idata, verdict, TRUTH)
    stored = assert_monitor_saw(idata, "pmjax")
    np.testing.assert_array_equal(stored["energy__"], idata["sample_stats"]["energy"])
    assert idata["posterior"].attrs["inference_library"] == sampler


def test_discrete_variables_and_a_callback():
    seen = set()
    with pm.Model():
        pm.Poisson("count", 4)
        pm.Normal("x", 1)
        idata, verdict = sample(
            name="mixed", random_seed=1, callback=lambda trace, draw: seen.add(draw.chain)
        )
    confirm(idata, verdict, {"count": 4, "x": 1})
    assert "divergent__" in assert_monitor_saw(idata, "mixed")
    assert seen == {0, 1, 2, 3}


def test_a_burn_in_is_cut_from_one_chain_and_the_warm_up_kept():
    with pm.Model():
        pm.Normal("x", initval=400)
        step = pm.Metropolis(tune_interval=10**9)
        idata, verdict = sample(
            chains=1, step=step, tune=20, discard_tuned_samples=False, name="far", random_seed=1
        )
    confirm(idata, verdict, {"x": 0}, chains=1, ess=600)
    assert verdict.burn_in > 0
    assert idata["warmup_posterior"].sizes["draw"] == 20
    assert_monitor_saw(idata, "far")


def test_a_population_is_one_group():
    with pm.Model():
        pm.Normal("x", 2)
        starts = [{"x": float(x)} for x in range(6)]
        step = pm.DEMetropolis()
        idata, verdict = sample(chains=6, step=step, initvals=starts, name="de", random_seed=1)
    assert (verdict.status, sd.open("de").groups) == ("converged", (0,) * 6)
    assert_monitor_saw(idata, "de")


@pytest.mark.parametrize("centred", [True, False])
def test_eight_schools(centred):
    with pm.Model():
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        if centred:
            theta = pm.Normal("theta", mu, tau, shape=8)
        else:
            theta = mu + tau * pm.Normal("raw", shape=8)
        pm.Normal("y", theta, SCHOOLS["sigma"], observed=SCHOOLS["y"])
        idata, verdict = sample(draws=20_000, target_accept=0.8 if centred else 0.99, random_seed=1)
    if centred:
        assert idata["sample_stats"]["diverging"].sum() > 0
        assert verdict.status in ("suspect", "failed")
        assert (verdict.findings[0].kind, verdict.findings[0].parameters) == (
            "divergences",
            ["tau"],
        )
        assert "divergences" in {blocker.condition for blocker in verdict.blockers}
    else:
        confirm(idata, verdict, schools_means())


def test_ctrl_c_returns_every_chain_and_restores_pymc():
    before = dict(vars(pm.sampling.mcmc)), nutpie.sample
    with pm.Model():
        pm.Normal("x")
        options = {"step": pm.Slice(), "rule": ENDLESS}
        with once_sampling("slice"):
            idata, verdict = sample(name="slice", tune=10, **options)
        with once_sampling("tuning", warmup=True), pytest.raises(KeyboardInterrupt):
            sample(name="tuning", tune=10**6, **options)
    assert verdict.status == "stopped"
    assert idata["posterior"]["x"].shape == (4, verdict.draws)
    assert (before[0]["_mp_sample"], before[1]) == (pm.sampling.mcmc._mp_sample, nutpie.sample)


def test_nutpie_stops_with_the_draws_that_it_makes_alone(compiled):
    options = {
        "seed": 1,
        "chains": 5,
        "cores": 1,
        "store_unconstrained": True,
        "target_accept": 0.95,
    }
    idata, verdict = sd.adapters.nutpie.sample(compiled, name="nut", **options)
    confirm(idata, verdict, TRUTH, chains=5)
    assert_monitor_saw(idata, "nut")
    assert idata["unconstrained_posterior"].sizes["draw"] == kept(verdict)
    assert_same_draws(idata, nutpie.sample(compiled, draws=verdict.draws, **options), verdict)


@pytest.mark.parametrize("save_warmup", [True, False])
def test_nutpie_that_reaches_the_cap_unseen(compiled, save_warmup):
    idata, verdict = sd.adapters.nutpie.sample(
        compiled, name="brief", draws=40, tune=40, save_warmup=save_warmup
    )
    assert (verdict.status, verdict.draws) == ("out_of_budget", 40)
    assert_monitor_saw(idata, "brief")


@pytest.mark.parametrize("sampler", ["nuts", "mclmc"])
def test_nutpie_with_python_functions(sampler):
    model = nutpie.compiled_pyfunc.from_pyfunc(
        2,
        lambda: lambda x: (-0.5 * ((x - 1) ** 2).sum(), 1 - x),
        lambda *_: lambda x: {"x": x.copy()},
        [np.dtype("float64")],
        [(2,)],
        ["x"],
    )
    idata, verdict = sd.adapters.nutpie.sample(model, name="plain", sampler=sampler, seed=1)
    confirm(idata, verdict, {"x": 1})
    assert_monitor_saw(idata, "plain")


def test_ctrl_c_in_nutpie_leaves_no_padding(compiled):
    with once_sampling("padded"):
        idata, verdict = sd.adapters.nutpie.sample(compiled, name="padded", rule=ENDLESS)
    assert verdict.status == "stopped"
    assert idata["posterior"]["rate"].shape == (4, verdict.draws)
    assert np.isfinite(idata["posterior"]["rate"]).all()
    with once_sampling("untuned", warmup=True), pytest.raises(KeyboardInterrupt):
        sd.adapters.nutpie.sample(compiled, name="untuned", tune=10**6)


def test_bad_arguments_name_a_remedy(model, compiled):
    with pytest.raises(sd.InputError, match="lower max_draws"):
        sd.adapters.nutpie.sample(compiled, rule=sd.Rule(max_draws=10**12))
    with pytest.raises(sd.InputError, match="matches no parameter"):
        sd.adapters.nutpie.sample(compiled, rule=sd.Rule(only="absent"))
    with pytest.raises(sd.InputError, match="compile_pymc_model"):
        sd.adapters.nutpie.sample(model)
    with pytest.raises(sd.InputError, match="Give a PyMC model"):
        sample()


@pytest.mark.parametrize(
    ("sampler", "limit"),
    [
        ("pymc", "max_treedepth"),
        ("nutpie", "max_treedepth"),
        ("numpyro", "max_tree_depth"),
        ("blackjax", "max_num_doublings"),
    ],
)
def test_trees_and_their_limit_are_reported(model, sampler, limit):
    need_module(sampler)
    nuts = {limit: 2} | ({"chain_method": "vectorized"} if sampler == "numpyro" else {})
    sample(model, name="trees", nuts_sampler=sampler, nuts=nuts, draws=300, tune=100, random_seed=1)
    assert_trees_reported("trees", 2, warmup=sampler != "blackjax")


def test_trees_are_reported_beside_another_step_method():
    with pm.Model():
        pm.Poisson("count", 4)
        step = pm.NUTS([pm.Normal("x", shape=5)], max_treedepth=2)
        sample(name="beside", step=step, chains=2, draws=300, tune=100, random_seed=1)
    assert_trees_reported("beside", 2)
