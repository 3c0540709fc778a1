import os

import numpy as np
import pytest
from adapters.confirming import (
    ENDLESS,
    as_idata,
    assert_monitor_saw,
    assert_trees_reported,
    confirm,
    kept,
    once_sampling,
)
from support import need_module, run_python

import streamdiag as sd

numpyro = need_module("numpyro")
jax = need_module("jax")
az = need_module("arviz")
infer, dist = numpyro.infer, numpyro.distributions
sample = sd.adapters.numpyro.sample
KEY = jax.random.key(1)
COUNTS = np.array([4, 1, 3, 6, 2])
TRUTH = {"grid": np.arange(6).reshape(2, 3), "rate": 18 / 6, "double": 36 / 6}


def model(counts, *, shape):
    numpyro.sample("grid", dist.Normal(TRUTH["grid"].astype(float)))
    rate = numpyro.sample("rate", dist.Gamma(shape, 1.0))
    numpyro.deterministic("double", 2 * rate)
    numpyro.sample("counts", dist.Poisson(rate), obs=counts)


def normal():
    numpyro.sample("x", dist.Normal(1.0))


def mcmc_of(kernel, chains=4, **options):
    options = {"num_warmup": 200, "num_samples": 10, "chain_method": "vectorized"} | options
    return infer.MCMC(kernel, num_chains=chains, progress_bar=False, **options)


def as_tree(mcmc):
    return as_idata(mcmc.get_samples(group_by_chain=True))


def test_it_stops_with_the_draws_that_run_makes():
    options = {"shape": 2.0, "extra_fields": ("energy", "adapt_state.step_size")}
    mcmc, verdict = sample(
        mcmc_of(infer.NUTS(model), thinning=2), KEY, COUNTS, name="np", **options
    )
    idata = az.from_numpyro(mcmc)
    confirm(idata, verdict, TRUTH)
    stored = assert_monitor_saw(idata, "np")
    np.testing.assert_array_equal(stored["energy__"], mcmc.get_extra_fields(True)["energy"])
    assert sd.open("np").draws(warmup=True).shape[1] == 200

    bare = mcmc_of(infer.NUTS(model), thinning=2, num_samples=2 * verdict.draws)
    bare.run(KEY, COUNTS, **options)
    assert bare.get_extra_fields().keys() == mcmc.get_extra_fields().keys()
    for name, values in bare.get_samples(True).items():
        np.testing.assert_array_equal(mcmc.get_samples(True)[name], values[:, verdict.burn_in :])


def test_sequential_chains_take_turns():
    mcmc = mcmc_of(infer.NUTS(model), chains=3, chain_method="sequential")
    mcmc, verdict = sample(mcmc, KEY, COUNTS, shape=2.0, extra_fields=("~z.grid",))
    confirm(as_tree(mcmc), verdict, {"rate": 3}, chains=3)
    assert set(mcmc.get_samples()) == {"rate", "double"}


def test_one_chain_of_a_potential_goes_on_from_its_warm_up():
    mcmc = mcmc_of(infer.NUTS(potential_fn=lambda x: 0.5 * ((x - 1) ** 2).sum()), chains=1)
    mcmc.warmup(KEY, init_params=np.zeros(2))
    mcmc, verdict = sample(mcmc, KEY, init_params=np.zeros(2), name="potential")
    confirm(as_idata({"x": mcmc.get_samples(True)}), verdict, {"x": 1}, 1, 600)
    assert sd.open("potential").draws(warmup=True).size == 0
    assert mcmc.last_state.z.shape == (2,)


def test_a_gibbs_kernel_reports_its_divergences():
    def mixed():
        numpyro.sample("side", dist.Categorical(np.array([0.2, 0.3, 0.5])))
        normal()

    kernel = infer.DiscreteHMCGibbs(infer.NUTS(mixed))
    mcmc, verdict = sample(mcmc_of(kernel, 2, chain_method="sequential"), KEY, name="gibbs")
    confirm(as_tree(mcmc), verdict, {"side": 1.3, "x": 1}, chains=2)
    assert "divergent__" in sd.open("gibbs").names


@pytest.mark.skipif(not hasattr(infer, "Gibbs"), reason="this NumPyro has no Gibbs")
def test_divergences_are_found_in_every_block_of_a_nested_kernel():
    def walled():
        numpyro.sample("side", dist.Bernoulli(0.3))
        numpyro.sample("free", dist.Normal())
        numpyro.factor("wall", -1e5 * jax.nn.relu(numpyro.sample("x", dist.Normal()) - 2) ** 2)

    nuts = infer.NUTS(walled, max_tree_depth=5)
    both = infer.Gibbs([(nuts, ["x"]), (nuts, ["free"])])
    kernel = infer.Gibbs([(both, ["x", "free"]), (infer.DiscreteGibbs(walled), ["side"])])
    fields = [f"block_states.0.block_states.{block}.diverging" for block in (0, 1)]
    mcmc = mcmc_of(kernel, 2, chain_method="sequential")
    _, verdict = sample(mcmc, KEY, name="blocks", extra_fields=fields)
    run = sd.open("blocks")
    diverged = np.any([mcmc.get_extra_fields(True)[field] for field in fields], axis=0)
    np.testing.assert_array_equal(run.draws()[..., run.names.index("divergent__")], diverged)
    assert (verdict.findings[0].kind, run.load().max_treedepth) == ("divergences", 5)
    assert verdict.status != "converged"
    statistics = {name for name in run.names if name.endswith("__")}
    assert statistics == {"divergent__", "stepsize__", "treedepth__", "n_leapfrog__"}


def test_a_gradient_kernel_without_divergences_is_warned_of():
    with pytest.warns(RuntimeWarning, match="reports no divergences"):
        sample(mcmc_of(infer.BarkerMH(normal), 1), KEY, rule=sd.Rule(max_draws=40))


def test_an_ensemble_kernel_is_one_group():
    mcmc, verdict = sample(mcmc_of(infer.AIES(normal), 8), KEY, name="aies")
    assert (verdict.status, sd.open("aies").groups) == ("converged", (0,) * 8)
    assert mcmc.get_samples(True)["x"].shape == (8, kept(verdict))


def test_ctrl_c_returns_the_draws_and_the_object_serves_again():
    mcmc = mcmc_of(infer.NUTS(normal))
    with once_sampling("cut"):
        _, verdict = sample(mcmc, KEY, name="cut", rule=ENDLESS)
    draws = mcmc.get_samples(True)["x"]
    assert (verdict.status, draws.shape) == ("stopped", (4, verdict.draws))
    sample(mcmc, KEY, rule=sd.Rule(max_draws=40))
    np.testing.assert_array_equal(mcmc.get_samples(True)["x"], draws[:, :40])


def test_parallel_devices():
    code = """
import jax, numpyro, streamdiag as sd
from numpyro.infer import MCMC, NUTS
def model(): numpyro.sample("x", numpyro.distributions.Normal(1.0))
mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=1, num_chains=2)
mcmc, verdict = sd.adapters.numpyro.sample(mcmc, jax.random.key(1))
print(mcmc.chain_method, verdict.status, round(float(mcmc.get_samples()["x"].mean())))
"""
    env = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}
    done = run_python("-c", code, env=env, timeout=600)
    assert done.stdout.split() == ["parallel", "converged", "1"], done.stderr
    assert "Warning" not in done.stderr


def test_bad_arguments_name_a_remedy():
    with pytest.raises(sd.InputError, match="Give a numpyro"):
        sample(infer.NUTS(normal), KEY)
    with pytest.raises(sd.InputError, match="first axis of 4"):
        sample(mcmc_of(infer.NUTS(normal)), KEY, init_params={"x": 0.0})


def test_depth_is_derived_from_the_steps_of_nuts_alone():
    rule = sd.Rule(max_draws=300)
    sample(mcmc_of(infer.NUTS(normal, max_tree_depth=(4, 2))), KEY, name="depth", rule=rule)
    assert_trees_reported("depth", 2)
    run = sd.open("depth")
    columns = [run.names.index("n_leapfrog__"), run.names.index("treedepth__")]
    pairs = run.draws(warmup=True)[..., columns].reshape(-1, 2).astype(int).tolist()
    assert all(steps.bit_length() == depth for steps, depth in pairs)
    sample(mcmc_of(infer.HMC(normal)), KEY, name="hmc", rule=rule)
    assert {"stepsize__", "treedepth__"} & set(sd.open("hmc").names) == {"stepsize__"}
