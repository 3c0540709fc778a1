import warnings

import numpy as np
import pytest
from adapters.confirming import (
    ENDLESS,
    as_idata,
    assert_monitor_saw,
    assert_trees_reported,
    confirm,
    is_stored,
    kept,
    once_sampling,
)
from support import need_module

import streamdiag as sd

blackjax = need_module("blackjax")
jax = need_module("jax")
az = need_module("arviz")
jnp = jax.numpy
sample = sd.adapters.blackjax.sample
pytestmark = pytest.mark.filterwarnings("ignore:This sampler follows gradients")
KEY = jax.random.key(1)


def normal(x):
    return -0.5 * ((x - 1) ** 2).sum()


def mala(chains):
    algorithm = blackjax.mala(normal, 0.7)
    return algorithm, jax.vmap(algorithm.init)(3 * jax.random.normal(KEY, (chains, 2)))


def test_a_pytree_is_judged_and_returned_on_the_constrained_scale():
    def density(position):
        return normal(position["layer"]["weights"]) - 2 * position["log_scale"] ** 2

    def constrain(position):
        return {"layer": position["layer"], "scale": jnp.exp(position["log_scale"])}

    nuts = blackjax.nuts(density, 0.4, jnp.ones(7))
    positions = {"layer": {"weights": jnp.zeros((4, 2, 3))}, "log_scale": jnp.arange(4.0) / 4}
    draws, verdict = sample(
        nuts, jax.vmap(nuts.init)(positions), KEY, transform=constrain, warmup=50, name="tree"
    )
    flat = {"layer.weights": draws["layer"]["weights"], "scale": draws["scale"]}
    idata = as_idata(flat)
    confirm(idata, verdict, {"layer.weights": 1, "scale": np.exp(1 / 8)})
    assert {"lp__", "divergent__", "energy__"} <= assert_monitor_saw(idata, "tree").keys()
    assert sd.open("tree").draws(warmup=True).shape[1] == 50


def test_chunks_compile_once_and_equal_a_plain_loop():
    algorithm, states = mala(4)
    traced = []

    def step(key, state):
        traced.append(key)
        return algorithm.step(key, state)

    draws, _ = sample(step, states, KEY, warmup=7, thin=3, rule=sd.Rule(max_draws=100))
    assert len(traced) <= 2

    def plain(states, number):
        keys = jax.random.split(jax.random.fold_in(KEY, number), 4)
        states, _ = jax.vmap(algorithm.step)(keys, states)
        return states, states.position

    _, positions = jax.lax.scan(plain, states, jnp.arange(307))
    np.testing.assert_allclose(draws, positions[9::3].swapaxes(0, 1), atol=1e-4)


def test_1024_chains():
    draws, verdict = sample(*mala(1024), KEY, warmup=100)
    assert draws.shape == (1024, kept(verdict), 2)
    first = np.asarray(draws[..., 0])
    assert verdict.status == "converged"
    assert az.rhat(first) <= 1.01
    assert abs(first.mean() - 1) < 4 * first.mean(axis=1).std() / 32


def test_divergences_make_it_suspect():
    def walled(x):
        return normal(x) - 1e6 * (x > 3).any()

    nuts = blackjax.nuts(walled, 0.5, jnp.ones(2))
    _, verdict = sample(nuts, jax.vmap(nuts.init)(jnp.zeros((4, 2))), KEY)
    assert (verdict.status, verdict.blockers[0].condition) == ("suspect", "divergences")


def test_a_kernel_that_keeps_its_momentum_is_not_judged_by_its_energy():
    ghmc = blackjax.ghmc(normal, 0.5, jnp.ones(3), alpha=0.1, delta=0.05)
    states = jax.vmap(ghmc.init)(jax.random.normal(KEY, (4, 3)), jax.random.split(KEY, 4))
    draws, verdict = sample(ghmc, states, KEY, name="ghmc")
    confirm(as_idata({"x": draws}), verdict, {"x": 1})
    assert {"energy__", "divergent__", "stepsize__"} - set(sd.open("ghmc").names) == {"energy__"}


def test_divergences_are_found_in_a_composite_step_or_missed_aloud():
    nuts = blackjax.nuts(lambda x: normal(x) - 1e6 * (x > 3).any(), 0.5, jnp.ones(2))
    states = jax.vmap(nuts.init)(jnp.zeros((4, 2)))

    def composite(key, state):
        state, info = nuts.step(key, state)
        return state, {"first": None, "second": (info,)}

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        _, verdict = sample(composite, states, KEY, name="inner")
    assert (verdict.status, verdict.findings[0].kind) == ("suspect", "divergences")
    assert "energy__" not in sd.open("inner").names
    with pytest.warns(RuntimeWarning, match="reports no divergences"):
        sample(lambda *given: (nuts.step(*given)[0], None), states, KEY, rule=sd.Rule(max_draws=40))


def test_a_release_that_hides_an_algorithms_settings_is_refused(monkeypatch):
    algorithm, states = mala(2)
    monkeypatch.setattr(blackjax, "nuts", lambda *_, **__: algorithm)
    with pytest.raises(sd.StreamdiagError, match=r"works with blackjax 1\.2 to"):
        sample(algorithm, states, KEY, name="hidden")
    assert not is_stored("hidden")


def test_ctrl_c():
    with once_sampling("bj"):
        draws, verdict = sample(*mala(4), KEY, name="bj", rule=ENDLESS, thin=100)
    assert (verdict.status, draws.shape) == ("stopped", (4, verdict.draws, 2))
    with once_sampling("bj-early", warmup=True), pytest.raises(KeyboardInterrupt):
        sample(*mala(4), KEY, name="bj-early", warmup=10**9)


def test_a_state_without_chains_is_refused():
    algorithm, _ = mala(1)
    with pytest.raises(sd.InputError, match=r"jax\.vmap\(algorithm.init\)"):
        sample(algorithm, algorithm.init(jnp.zeros(2)), KEY)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda x: {"a.b": x[0], "a": {"b": x[1]}}, "both be named 'a.b'"),
        (lambda x: {"x": x, "lp__": x[0]}, "both be named 'lp__'"),
        (lambda x: {}, "no values to judge"),
    ],
)
def test_no_value_is_returned_without_being_judged(transform, cause):
    with pytest.raises(sd.InputError, match=cause):
        sample(*mala(2), KEY, transform=transform)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_trees_and_their_limit_are_reported(is_wrapped):
    def nuts(step_size):
        return blackjax.nuts(normal, step_size, jnp.ones(2), max_num_doublings=3)

    def step(key, state, step_size):
        return nuts(step_size).step(key, state)

    states = jax.vmap(nuts(0.25).init)(jax.random.normal(KEY, (4, 2)))
    own = {"per_chain": {"step_size": jnp.full(4, 0.25)}, "max_treedepth": 3} if is_wrapped else {}
    options = {"name": "trees", "warmup": 20, "rule": sd.Rule(max_draws=300), **own}
    sample(step if is_wrapped else nuts(0.25), states, KEY, **options)
    assert_trees_reported("trees", 3)
    run = sd.open("trees")
    assert (run.draws()[..., run.names.index("stepsize__")] == 0.25).all()
