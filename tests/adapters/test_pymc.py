import json
import time
from collections import namedtuple
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from adapters.confirming import (
    ENDLESS,
    SCHOOLS,
    assert_funnel_found,
    assert_monitor_saw,
    assert_trees_reported,
    at_least,
    confirm,
    kept,
    nutpie_model,
    once_sampling,
    schools_means,
)
from support import monitor_pid, need_module

import streamdiag as sd

pm = need_module("pymc")
nutpie = need_module("nutpie")
sample = sd.adapters.pymc.sample
IS_PYMC_6 = at_least("pymc", 6)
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


def with_nuts(sampler, **nuts):
    """How this release of PyMC takes a sampler and its settings."""
    if IS_PYMC_6 or sampler == "pymc":
        return {"nuts_sampler": sampler, "nuts": nuts}
    if sampler == "nutpie":
        return {"nuts_sampler": sampler, "nuts_sampler_kwargs": {"maxdepth": nuts["max_treedepth"]}}
    method = {"chain_method": nuts.pop("chain_method")} if "chain_method" in nuts else {}
    return {"nuts_sampler": sampler, "nuts_sampler_kwargs": {"nuts_kwargs": nuts, **method}}


def assert_recorded(idata, verdict, ess=400):
    for attributes in (idata.attrs, idata["posterior"].attrs):
        assert sd.Verdict.model_validate_json(attributes["streamdiag_verdict"]) == verdict
        assert attributes["streamdiag_status"] == verdict.status
        assert sd.Rule(**json.loads(attributes["streamdiag_rule"])).ess == ess
        assert attributes["streamdiag_version"] == version("streamdiag")


def assert_same_draws(result, bare, verdict):
    expected = bare["posterior"].isel(draw=slice(verdict.burn_in, None))
    assert (type(result), set(result)) == (type(bare), set(bare))
    for name, values in expected.data_vars.items():
        np.testing.assert_array_equal(result["posterior"][name], values)


@pytest.mark.parametrize("sampler", [None if IS_PYMC_6 else "nutpie", "pymc"])
def test_it_stops_with_the_draws_that_pm_sample_makes(model, sampler):
    options = {"nuts_sampler": sampler, "random_seed": 1, "chains": 4, "cores": 2, "tune": 300}
    options["target_accept"] = 0.95
    idata, verdict = sample(model, name="pm", **options)
    confirm(idata, verdict, TRUTH)
    stored = assert_monitor_saw(idata, "pm")
    np.testing.assert_array_equal(stored["energy__"], idata["sample_stats"]["energy"])
    assert sd.open("pm").draws(warmup=True).shape[1] == 300
    assert idata["posterior"].attrs["inference_library"] == (sampler or "nutpie")
    assert_recorded(idata, verdict)
    assert_same_draws(idata, pm.sample(verdict.draws, model=model, **options), verdict)


@pytest.mark.parametrize("sampler", ["numpyro", "blackjax"])
def test_jax_samplers(model, sampler):
    need_module(sampler)
    options = with_nuts(sampler, chain_method="vectorized") | {"target_accept": 0.95, "tune": 300}
    idata, verdict = sample(model, name="pmjax", random_seed=1, **options)
    assert_recorded(idata, verdict)
    assert sd.open("pmjax").draws(warmup=True).shape[1] == 300
    confirm(idata, verdict, TRUTH)
    stored = assert_monitor_saw(idata, "pmjax")
    np.testing.assert_array_equal(stored["energy__"], idata["sample_stats"]["energy"])
    assert idata["posterior"].attrs["inference_library"] == sampler


@pytest.mark.parametrize("is_diagonal", [True, False])
def test_blackjax_is_tuned_as_by_its_own_window_adaptation(is_diagonal):
    """Both are given the same positions and acceptance rates, by a kernel that plays them back."""
    blackjax, jax = need_module("blackjax"), need_module("jax")
    from streamdiag.adapters.pymc_jax import _WindowAdaptation

    rng, steps = np.random.default_rng(1), 300
    points = jax.numpy.asarray(rng.normal(0, [1, 10], (steps + 5, 2)), float)
    rates = jax.numpy.asarray(rng.uniform(0.6, 1, steps + 5), float)
    State, Info = (
        namedtuple("State", "position number logdensity_grad"),
        namedtuple("Info", "acceptance_rate"),
    )

    def play(key, state, *_, **__):
        return State(points[state.number], state.number + 1, points[0]), Info(rates[state.number])

    player = SimpleNamespace(init=lambda x, _: State(x, 0, x), build_kernel=lambda *_: play)
    options = {"is_mass_matrix_diagonal": is_diagonal, "initial_step_size": 0.5}
    theirs = blackjax.window_adaptation(player, None, target_acceptance_rate=0.8, **options)
    (_, expected), _ = theirs.run(jax.random.key(1), points[0], steps)
    ours = _WindowAdaptation(steps, 0.8, options)
    tuning = jax.lax.fori_loop(
        0, steps + 5, lambda i, t: ours.update(t, i, points[i], rates[i]), ours.init(points[0])
    )
    np.testing.assert_allclose(tuning.step_size, expected["step_size"], rtol=1e-3)
    mass = tuning.mass.inverse_mass_matrix
    np.testing.assert_allclose(mass, expected["inverse_mass_matrix"], rtol=1e-3)


def test_only_nuts_gives_the_log_density_of_its_draws():
    with pm.Model():
        pm.Normal("x")
        options = {"chains": 2, "draws": 100, "tune": 50, "random_seed": 1}
        sample(name="hmc", step=pm.HamiltonianMC(), **options)
        sample(name="nuts", step=pm.NUTS(), **options)
    wanted = {"lp__", "divergent__", "stepsize__", "n_leapfrog__"}
    assert wanted - set(sd.open("hmc").names) == {"lp__"}
    run = sd.open("nuts")
    x, density = (run.draws()[..., run.names.index(name)] for name in ("x", "lp__"))
    np.testing.assert_allclose(density, -(x**2 + np.log(2 * np.pi)) / 2)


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
        options = {"nuts_sampler": "nutpie", "target_accept": 0.8 if centred else 0.99}
        idata, verdict = sample(draws=20_000, random_seed=1, **options)
    if centred:
        assert idata["sample_stats"]["diverging"].sum() > 0
        assert_funnel_found(verdict)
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
    assert_recorded(idata, verdict)
    if at_least("nutpie", 0, 16, 11):
        assert idata["unconstrained_posterior"].sizes["draw"] == kept(verdict)
    assert_same_draws(idata, nutpie.sample(compiled, draws=verdict.draws, **options), verdict)


@pytest.mark.parametrize("save_warmup", [True, False])
def test_nutpie_that_reaches_the_cap_unseen(compiled, save_warmup):
    idata, verdict = sd.adapters.nutpie.sample(
        compiled, name="brief", draws=40, tune=40, save_warmup=save_warmup
    )
    assert (verdict.status, verdict.draws) == ("out_of_budget", 40)
    assert_monitor_saw(idata, "brief")


@pytest.mark.parametrize("options", [{}, {"sampler": "mclmc"}][: 1 + at_least("nutpie", 0, 16, 11)])
def test_nutpie_with_python_functions(options):
    idata, verdict = sd.adapters.nutpie.sample(nutpie_model(), name="plain", seed=1, **options)
    confirm(idata, verdict, {"x": 1})
    assert ("energy__" in assert_monitor_saw(idata, "plain")) == (not options)


def test_nutpie_waits_for_a_monitor_that_lags(home):
    """The monitor is frozen for as long as nutpie would need to make over twice the draws."""
    made = []

    def on_draw():
        time.sleep(0.002)
        made.append(None)

    def freeze():
        monitor = psutil.Process(monitor_pid(home))
        monitor.suspend()
        time.sleep(6)
        monitor.resume()

    with once_sampling("lag", freeze):
        options = {"name": "lag", "chains": 1, "tune": 100, "seed": 1, "rule": sd.Rule(ess=200)}
        _, verdict = sd.adapters.nutpie.sample(nutpie_model(on_draw), **options)
    assert verdict.status == "converged"
    assert len(made) - 102 <= 1.1 * verdict.draws  # less the warm-up and the trial step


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
    sample(model, name="trees", draws=300, tune=100, random_seed=1, **with_nuts(sampler, **nuts))
    assert_trees_reported("trees", 2)


def test_trees_are_reported_beside_another_step_method():
    with pm.Model():
        pm.Poisson("count", 4)
        step = pm.NUTS([pm.Normal("x", shape=5)], max_treedepth=2)
        sample(name="beside", step=step, chains=2, draws=300, tune=100, random_seed=1)
    assert_trees_reported("beside", 2)
