"""`continue_from`: the old draws and the new come back as one, and only for the same model."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
from adapters.confirming import as_idata, assert_monitor_saw, confirm, is_stored, kept, shortest
from stan_support import EIGHT_SCHOOLS, stan_model
from support import draws_made_in_vain, eventually, need_module

import streamdiag as sd

az, pm, nutpie, jax, numpyro, blackjax, emcee, cmdstanpy = map(
    need_module, ["arviz", "pymc", "nutpie", "jax", "numpyro", "blackjax", "emcee", "cmdstanpy"]
)
pytestmark = pytest.mark.filterwarnings("ignore:This sampler follows gradients")
jnp, infer, dist, adapters = jax.numpy, numpyro.infer, numpyro.distributions, sd.adapters
KEY = jax.random.key(1)
COUNTS, OTHER_COUNTS = np.array([4, 1, 3, 6, 2]), np.array([4, 1, 3, 6, 3])
TRUTH = {"grid": np.arange(6.0).reshape(2, 3), "rate": 3}
STRICT = sd.Rule(ess=4000)


def up_to(draws, **settings):
    return sd.Rule(ess=1e9, max_draws=draws, give_up=False, **settings)


def assert_goes_on(name, earlier, *, warmup=0):
    """The run begins with the earlier one's draws, and no later draw repeats one of those."""
    run, old = sd.open(name), sd.open(earlier).draws(all=True)
    assert (run.held, run.draws(warmup=True).shape[1]) == (old.shape[1], warmup)
    draws = run.draws(all=True)
    np.testing.assert_array_equal(draws[:, : run.held], old)
    assert draws.shape[1] > run.held
    return run, draws


def assert_fresh_random_numbers(draws, held, column):
    """With the same random numbers, two chains of an easy model soon move together."""
    old, new = draws[:, :held, column], draws[:, held:, column]
    length = min(held, new.shape[1])
    assert abs(np.corrcoef(old[:, :length].ravel(), new[:, :length].ravel())[0, 1]) < 0.3


def column(run, draws, name):
    return draws[..., run.names.index(name)]


def stan(data=None, **options):
    return adapters.cmdstan.sample(
        stan_model(), data or {"N": 3}, seed=1, progress=False, **options
    )


def test_cmdstan_goes_on_from_ess_400_to_4000_with_its_tuning(tmp_path):
    settings = {"metric": "dense_e", "thin": 2, "chains": 3, "adapt_delta": 0.9}
    first, early = stan(name="stan-400", iter_sampling=2048, **settings)
    assert early.status == "converged"
    fit, verdict = stan(
        name="stan-4000",
        rule=STRICT,
        continue_from="stan-400",
        adapt_delta=0.9,
        output_dir=tmp_path,
    )
    truth = {"mu": 1, "sigma": np.exp(1 / 8), "x": 0}
    confirm(az.from_cmdstanpy(fit), verdict, truth, chains=3, ess=4000)
    run, _ = assert_goes_on("stan-4000", "stan-400")
    np.testing.assert_array_equal(fit.draws().swapaxes(0, 1), run.draws())
    np.testing.assert_allclose(fit.step_size, first.step_size, rtol=1e-5)
    assert (fit.thin, fit.metric_type) == (2, "dense_e")
    assert fit.summary().loc["mu", "Mean"] == pytest.approx(fit.stan_variable("mu").mean(), 1e-4)

    same, _ = stan(name="stan-same", rule=STRICT, continue_from=run)
    assert draws_made_in_vain(sd.open("stan-same")) == 0
    np.testing.assert_array_equal(same.draws().swapaxes(0, 1), sd.open("stan-same").draws())


def test_cmdstan_fills_in_nothing_that_the_store_lacks():
    lean = {"ignore": ["grid"]}
    stan(name="stan-lean", rule=sd.Rule(**lean), iter_sampling=200, store_ignored=False)
    with pytest.raises(sd.InputError, match=r"no draws of grid.*ignore them again"):
        stan(continue_from="stan-lean")
    with pytest.warns(RuntimeWarning, match="did not store grid") as caught:
        fit, _ = stan(name="stan-on", rule=up_to(400, **lean), continue_from="stan-lean")
    assert caught.pop(RuntimeWarning).filename == __file__
    run, draws = assert_goes_on("stan-on", "stan-lean")
    assert_fresh_random_numbers(draws, 200, run.names.index("mu"))
    grid, mu = fit.stan_variable("grid").reshape(4, -1, 2, 3), column(run, run.draws(), "mu")
    assert np.isnan(grid[:, :-200]).all()
    np.testing.assert_array_equal(grid[:, -200:, 0, 0], mu[:, -200:])

    stan(name="stan-no-x", rule=sd.Rule(ignore="x"), iter_sampling=50, store_ignored=False)
    with pytest.raises(sd.InputError, match="did not store all the parameters"):
        stan(rule=sd.Rule(ignore="x"), continue_from="stan-no-x")
    with pytest.raises(sd.InputError, match=r"Stan cannot start from it .*dims declared"):
        stan({"N": 4}, rule=sd.Rule(**lean), continue_from="stan-lean")


def test_cmdstan_refuses_other_data_and_tunes_again_if_it_must():
    model = stan_model(EIGHT_SCHOOLS)
    data = {"J": 2, "centred": 0, "y": [3, 8], "sigma": [4, 5]}
    fit = model.sample(data, iter_warmup=200, iter_sampling=100, show_progress=False, seed=1)
    with sd.start("pushed", fit.column_names) as run:
        run.extend(fit.draws().swapaxes(0, 1))
    options = {"continue_from": run, "iter_warmup": 150, "iter_sampling": 300, "name": "retuned"}
    with pytest.raises(sd.InputError, match="the model or its data differ: the log density"):
        adapters.cmdstan.sample(model, data | {"y": [3, 9]}, **options)
    assert not is_stored("retuned")
    both, verdict = adapters.cmdstan.sample(model, data, **options)
    run, _ = assert_goes_on("retuned", "pushed", warmup=150)
    assert verdict.draws == 300
    np.testing.assert_array_equal(both.draws().swapaxes(0, 1), run.draws())


@pytest.mark.parametrize("digits", [6, 8])
def test_stans_rounding_is_taken_out_of_its_constraints(digits):
    from streamdiag.adapters.stan_resuming import _within_constraints

    def mended(values):
        rounded = np.vectorize(lambda x: float(f"{x:.{digits}g}"))(values)
        result = _within_constraints(rounded, 5 * 10.0**-digits)
        np.testing.assert_allclose(result, values, rtol=0, atol=10.0 ** (2 - digits))
        return result

    rng = np.random.default_rng(1)
    for _ in range(50):
        simplexes, free = rng.dirichlet(np.ones(6), 3), rng.normal(size=(6, 20))
        np.testing.assert_allclose(mended(simplexes).sum(1), 1, 1e-12)
        np.testing.assert_allclose(mended(simplexes.T).sum(0), 1, 1e-12)
        np.testing.assert_allclose(mended(free[0] - free[0].mean()).sum(), 0, atol=1e-12)
        factor = mended(np.linalg.cholesky(np.corrcoef(free)))
        np.testing.assert_allclose((factor**2).sum(1), 1, 1e-12)
        assert not np.triu(factor, 1).any()


def poisson(counts):
    numpyro.sample("grid", dist.Normal(TRUTH["grid"]))
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    numpyro.deterministic("double", 2 * rate)
    numpyro.sample("counts", dist.Poisson(rate), obs=counts)


def with_numpyro(counts=COUNTS, kernel=None, chains=4, warmup=200, **options):
    method = "sequential" if kernel else "vectorized"
    mcmc = infer.MCMC(
        kernel or infer.NUTS(poisson),
        num_warmup=warmup,
        num_samples=1,
        num_chains=chains,
        chain_method=method,
    )
    return adapters.numpyro.sample(mcmc, KEY, counts, progress=False, **options)


def test_numpyro_goes_on_from_ess_400_to_4000_with_its_tuning():
    assert with_numpyro(name="np-400", rule=sd.Rule(max_draws=1024))[1].status == "converged"
    fields = "potential_energy", "num_steps", "mean_accept_prob"
    mcmc, verdict = with_numpyro(
        name="np-4000", rule=STRICT, continue_from="np-400", warmup=5000, extra_fields=fields
    )
    confirm(idata := as_idata(mcmc.get_samples(True)), verdict, TRUTH, ess=4000)
    stored, extra = assert_monitor_saw(idata, "np-4000"), mcmc.get_extra_fields(True)
    run, draws = assert_goes_on("np-4000", "np-400")
    assert_fresh_random_numbers(draws, run.held, run.names.index("rate"))
    assert not np.ptp(column(run, draws, "stepsize__"), axis=1).any()
    np.testing.assert_array_equal(extra["potential_energy"], -stored["lp__"])
    np.testing.assert_array_equal(extra["num_steps"], stored["n_leapfrog__"])
    assert (extra["diverging"].dtype, extra["diverging"].shape) == (bool, (4, kept(verdict)))
    is_held = np.arange(verdict.burn_in, verdict.draws) < run.held
    np.testing.assert_array_equal(np.isnan(extra["mean_accept_prob"][0]), is_held)

    same, _ = with_numpyro(name="np-same", rule=STRICT, continue_from=run)
    assert draws_made_in_vain(sd.open("np-same")) == 0
    assert_monitor_saw(as_idata(same.get_samples(True)), "np-same")
    with pytest.raises(sd.InputError, match="the model or its data differ: the log density"):
        with_numpyro(OTHER_COUNTS, continue_from="np-400")
    with pytest.raises(sd.InputError, match="it has 4 chains, and this call 2"):
        with_numpyro(chains=2, continue_from="np-400")

    with sd.start("np-stateless", run.names) as stateless:
        stateless.extend(draws[:, :100])
    with_numpyro(name="np-retuned", rule=up_to(200), continue_from=stateless)
    assert_goes_on("np-retuned", "np-stateless", warmup=200)


def test_a_composite_kernel_goes_on_and_knows_other_data():
    def mixed(counts):
        side = numpyro.sample("side", dist.Bernoulli(0.3))
        numpyro.sample("counts", dist.Normal(numpyro.sample("x", dist.Normal(side))), obs=counts)

    def call(counts, **options):
        return with_numpyro(counts, infer.DiscreteHMCGibbs(infer.NUTS(mixed)), 2, 50, **options)

    call(COUNTS, name="gibbs-1", rule=up_to(100))
    mcmc, _ = call(COUNTS, name="gibbs-2", rule=up_to(200), continue_from="gibbs-1")
    assert_goes_on("gibbs-2", "gibbs-1")
    assert_monitor_saw(as_idata(mcmc.get_samples(True)), "gibbs-2")
    assert mcmc.get_samples()["side"].dtype.kind == "i"
    with pytest.raises(sd.InputError, match="no longer leads to its last draws"):
        call(OTHER_COUNTS, continue_from="gibbs-1")


def normal(x, mean=1):
    return -0.5 * ((x - mean) ** 2).sum()


def with_blackjax(algorithm, **options):
    states = jax.vmap(algorithm.init)(jnp.zeros((4, 2)))
    return adapters.blackjax.sample(algorithm, states, KEY, transform=jnp.exp, **options)


KILLED = """
import blackjax, jax, jax.numpy as jnp, streamdiag as sd
walk = blackjax.hmc(lambda x: -0.5 * ((x - 1) ** 2).sum(), 0.01, jnp.array([1.0, 2.0]), 1)
states = jax.vmap(walk.init)(jnp.zeros((4, 2)))
rule = sd.Rule(ess=1e9, max_draws=10**8, give_up=False)
options = {"transform": jnp.exp, "name": "killed", "rule": rule, "thin": 50, "warmup": 9}
sd.adapters.blackjax.sample(walk, states, jax.random.key(1), **options)
"""


def test_a_killed_blackjax_run_goes_on_from_exactly_its_last_draws():
    env = os.environ | {"JAX_ENABLE_X64": str(jax.config.jax_enable_x64)}  # PyMC turns it on
    with subprocess.Popen([sys.executable, "-c", KILLED], env=env) as child:
        try:
            eventually(lambda: shortest("killed") > 300, timeout=120)
            eventually(lambda: sd.open("killed").saved_state("python-blackjax.npz"))
        finally:
            child.kill()
    held = sd.open("killed").stop().draws
    tuning = adapters.blackjax.saved_tuning("killed")
    assert (tuning["step_size"], tuning["inverse_mass_matrix"].tolist()) == (0.01, [1, 2])
    options = {"continue_from": "killed", "rule": up_to(held + 500), "warmup": 9}
    result, _ = with_blackjax(blackjax.hmc(normal, **tuning), name="revived", **options)
    run, draws = assert_goes_on("revived", "killed")
    np.testing.assert_array_equal(result, run.draws()[..., :2])
    assert 0 < np.abs(np.log(draws[:, run.held, :2] / draws[:, run.held - 1, :2])).max() < 0.06
    with pytest.raises(sd.InputError, match="the model or its data differ"):
        with_blackjax(blackjax.hmc(lambda x: normal(x, 1.2), **tuning), **options)


def test_a_step_function_of_ones_own_gets_its_tuning_back():
    def call(mean=1, **options):
        def step(key, state, step_size):
            return blackjax.mala(lambda x: normal(x, mean), step_size).step(key, state)

        states = jax.vmap(blackjax.mala(normal, 1).init)(jnp.zeros((4, 2)))
        return adapters.blackjax.sample(step, states, KEY, progress=False, **options)

    sizes = jnp.array([0.5, 0.6, 0.7, 0.8])
    call(name="own-1", rule=up_to(500), per_chain={"step_size": sizes})
    call(name="own-2", rule=up_to(1000), continue_from="own-1")
    run, draws = assert_goes_on("own-2", "own-1")
    np.testing.assert_array_equal(column(run, draws, "stepsize__")[:, -1], sizes)
    assert_fresh_random_numbers(draws, 500, 0)
    with pytest.raises(sd.InputError, match="no longer leads to its last draws"):
        call(1.2, continue_from="own-2")


def with_emcee(mean=1, start=None, **options):
    def density(x):
        return -0.5 * ((x - mean) ** 2).sum(), x[0]

    np.random.seed(1)
    samplers = [emcee.EnsembleSampler(6, 2, density, blobs_dtype=float) for _ in range(2)]
    return adapters.emcee.sample(samplers, start, progress=False, **options)


def test_emcee_goes_on_from_its_last_walkers():
    start = np.random.default_rng(1).normal(size=(2, 6, 2))
    with_emcee(start=start, name="walk-1", names=["a", "b"], rule=up_to(300), warmup=20)
    samplers, verdict = with_emcee(
        name="walk-2", rule=up_to(600), continue_from="walk-1", warmup=20
    )
    run, draws = assert_goes_on("walk-2", "walk-1")
    chain = np.concatenate([each.get_chain() for each in samplers], axis=1).swapaxes(0, 1)
    np.testing.assert_array_equal(chain, run.draws()[..., :2])
    np.testing.assert_array_equal(samplers[1].get_log_prob().T, run.draws()[6:, :, 2])
    moved = (np.diff(draws[..., :2], axis=1) != 0).any(axis=2)
    np.testing.assert_array_equal(moved, draws[:, 1:, 3])
    assert not moved[:, 299].all()
    assert_fresh_random_numbers(draws, 300, 3)
    blobs = samplers[0].get_blobs()
    assert np.isnan(blobs[:-300]).all()
    np.testing.assert_array_equal(blobs[-300:].T, chain[:6, -300:, 0])

    same, again = with_emcee(rule=up_to(600), continue_from="walk-2")
    assert (again.burn_in, again.draws) == (verdict.burn_in, 600)
    np.testing.assert_array_equal(same[1].get_chain(), samplers[1].get_chain())
    with pytest.raises(sd.InputError, match="the model or its data differ"):
        with_emcee(1.1, continue_from="walk-1")
    with pytest.raises(sd.InputError, match="Give an initial state"):
        with_emcee()


def pymc_model(counts=COUNTS):
    with pm.Model(coords={"row": ["top", "low"], "place": [7, 8, 9]}) as model:
        pm.Normal("grid", TRUTH["grid"], dims=["row", "place"])
        rate = pm.Gamma("rate", 2, 1)
        pm.Deterministic("double", 2 * rate)
        pm.Poisson("counts", rate, observed=counts)
    return model


def with_pymc(sampler, counts=COUNTS, **options):
    with pymc_model(counts):
        options |= {"step": pm.Slice()} if sampler == "slice" else {"nuts_sampler": sampler}
        return adapters.pymc.sample(tune=60, random_seed=1, progress=False, **options)


@pytest.mark.parametrize("sampler", ["pymc", "nutpie", "numpyro", "blackjax", "slice"])
def test_pymc_tunes_again_and_returns_one_result(sampler):
    names = [f"pm-{sampler}-{turn}" for turn in range(3)]
    first, early = with_pymc(sampler, name=names[0], chains=2, rule=up_to(150), draws=150)
    with pytest.raises(sd.InputError, match="the model or its data differ: the log density"):
        with_pymc(sampler, OTHER_COUNTS, continue_from=names[0])
    idata, verdict = with_pymc(sampler, name=names[1], draws=300, continue_from=names[0])
    warmup = sd.open(names[0]).draws(warmup=True).shape[1]
    run, draws = assert_goes_on(names[1], names[0], warmup=warmup)
    assert_fresh_random_numbers(draws, 150, run.names.index("rate"))
    assert_monitor_saw(idata, names[1])
    assert idata["posterior"]["draw"].values.tolist() == list(range(kept(verdict)))
    assert idata["observed_data"]["counts"].values.tolist() == COUNTS.tolist()
    expected = set() if sampler == "slice" else {"diverging", "energy", "step_size"}
    assert expected <= set(idata["sample_stats"].data_vars)
    both = max(early.burn_in, verdict.burn_in)
    for name, values in idata["sample_stats"].data_vars.items():
        old = first["sample_stats"][name].values[:, both - early.burn_in :]
        held = values.values[:, both - verdict.burn_in : 150 - verdict.burn_in]
        assert held.dtype == old.dtype
        assert np.array_equal(held, old) or (name not in expected and np.isnan(held).all()), name

    same, _ = with_pymc(sampler, name=names[2], draws=300, continue_from=run)
    assert_monitor_saw(same, names[2])
    assert sd.open(names[2]).draws(warmup=True).size == 0


def test_one_of_pymcs_samplers_goes_on_from_another():
    with_pymc("pymc", name="by-pymc", chains=2, draws=100)
    with_pymc("nutpie", name="by-nutpie", draws=200, continue_from="by-pymc")
    assert sd.open("by-nutpie").draws(all=True).shape[1] == 200
    with pytest.raises(sd.InputError, match="Go on with the sampler that made it"):
        with_pymc("slice", continue_from="by-pymc")
    with pytest.raises(sd.InputError, match="max_draws is 5, but it counts the 100 draws"):
        with_pymc("pymc", continue_from="by-pymc", draws=5)


def far_modes(spacing=40):
    """Python functions, with a mode at each multiple of `spacing`, and a chain in each of four."""
    starts = iter(range(100))

    def density(x):
        gap = x - spacing * np.round(x / spacing)
        return -0.5 * gap @ gap, -gap

    return nutpie.compiled_pyfunc.from_pyfunc(
        1,
        lambda: density,
        lambda *_: lambda x: {"tenth": x / 10},
        [np.dtype("float64")],
        [(1,)],
        ["tenth"],
        make_initial_point_fn=lambda _: np.array([spacing * (next(starts) % 4) + 0.5]),
    )


def test_each_of_nutpies_chains_goes_on_from_its_own_last_draw():
    options = {"seed": 1, "tune": 50, "maxdepth": 2, "progress": False}
    adapters.nutpie.sample(far_modes(), name="modes-1", draws=100, **options)
    options |= {"continue_from": "modes-1", "draws": 200}
    idata, _ = adapters.nutpie.sample(far_modes(), name="modes-2", **options)
    warmup = sd.open("modes-1").draws(warmup=True).shape[1]
    _, draws = assert_goes_on("modes-2", "modes-1", warmup=warmup)
    modes = np.round(draws[..., 0] / 4)
    assert (len(set(modes[:, 0])), np.ptp(modes, axis=1).max()) == (4, 0)
    assert_monitor_saw(idata, "modes-2")
    assert "unconstrained_draw" not in idata["sample_stats"]
    with pytest.raises(sd.InputError, match="the model or its data differ"):
        adapters.nutpie.sample(far_modes(41), **options)


def test_nutpie_goes_on_with_a_compiled_pymc_model():
    model = nutpie.compile_pymc_model(pymc_model())
    adapters.nutpie.sample(model, name="nut-1", seed=1, draws=500)
    with warnings.catch_warnings(action="error", category=UserWarning):
        idata, verdict = adapters.nutpie.sample(
            model, name="nut-2", seed=1, rule=sd.Rule(ess=8000), continue_from="nut-1"
        )
    confirm(idata, verdict, TRUTH, ess=8000)
    assert_monitor_saw(idata, "nut-2")
