"""One logistic regression in each sampler, with enough rows for about a millisecond a draw.

A case is two functions: the bare sampler given a number of draws, and the adapter given a rule.
Both set up and compile afresh on each call, wherever the sampler's own call does.
"""

import logging
import os

import numpy as np
import stan_support

import streamdiag as sd

CHAINS, WARMUP, SLOPES = 4, 300, 10
STAN = """
data { int N; int K; matrix[N, K] x; array[N] int y; }
parameters { vector[K] beta; }
model { beta ~ std_normal(); y ~ bernoulli_logit_glm(x, 0, beta); }
"""


def data(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, SLOPES))
    return x, (x @ rng.normal(0, 0.3, SLOPES) > rng.logistic(size=rows)).astype(int)


def pymc_model(rows):
    import pymc as pm

    logging.getLogger("pymc").setLevel(logging.ERROR)
    x, y = data(rows)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", shape=SLOPES), observed=y)
    return model


def pymc_case():
    """PyMC's own NUTS; by default PyMC picks nutpie, which is the next case."""
    import pymc as pm

    options = {"model": pymc_model(6000), "nuts_sampler": "pymc", "random_seed": 1}
    options |= {"chains": CHAINS, "cores": CHAINS, "tune": WARMUP}
    return (
        lambda draws: pm.sample(draws, progressbar=False, **options),
        lambda rule: sd.adapters.pymc.sample(rule=rule, **options)[1],
    )


def nutpie_case():
    import nutpie

    model = nutpie.compile_pymc_model(pymc_model(7000))
    options = {"chains": CHAINS, "cores": CHAINS, "tune": WARMUP, "seed": 1}
    return (
        lambda draws: nutpie.sample(model, draws=draws, progress_bar=False, **options),
        lambda rule: sd.adapters.nutpie.sample(model, rule=rule, **options)[1],
    )


def stan_model(source):
    import cmdstanpy

    cmdstanpy.utils.get_logger().setLevel(logging.WARNING)
    return stan_support.stan_model(source)


def cmdstan_case():
    model, (x, y) = stan_model(STAN), data(6000)
    options = {"data": {"N": len(x), "K": SLOPES, "x": x, "y": y}, "seed": 1}
    options |= {"chains": CHAINS, "parallel_chains": CHAINS, "iter_warmup": WARMUP}
    return (
        lambda draws: model.sample(iter_sampling=draws, show_progress=False, **options),
        lambda rule: sd.adapters.cmdstan.sample(model, rule=rule, **options)[1],
    )


def log_density(xp, rows):
    """Of one point, or of a row for each of many."""
    x, y = data(rows)
    signed = xp.asarray(x.T * (1 - 2 * y))
    return lambda beta: -xp.logaddexp(0, beta @ signed).sum(-1) - 0.5 * (beta**2).sum(-1)


def emcee_case():
    """A draw is one step of a whole ensemble of 24 walkers."""
    import emcee

    density = log_density(np, 2200)
    start = np.random.default_rng(0).normal(0, 0.1, (24, SLOPES))

    def sampler():
        np.random.seed(1)
        return emcee.EnsembleSampler(*start.shape, density, vectorize=True)

    return (
        lambda draws: sampler().run_mcmc(start, draws),
        lambda rule: sd.adapters.emcee.sample(sampler(), start, rule=rule)[1],
    )


def keep_xla_on_one_thread():
    """With two, about one call in four passes its loop between them, and takes 50% more CPU.

    A bare run is one call and an adapter's is many, so that chance would swamp their difference.
    """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def numpyro_case():
    keep_xla_on_one_thread()
    import jax
    import numpyro
    from numpyro import distributions as dist

    def model(x, y):
        beta = numpyro.sample("beta", dist.Normal().expand([SLOPES]).to_event())
        numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)

    def mcmc(draws, progress_bar):
        options = {"num_chains": CHAINS, "chain_method": "vectorized", "progress_bar": progress_bar}
        kernel = numpyro.infer.NUTS(model)
        return numpyro.infer.MCMC(kernel, num_warmup=WARMUP, num_samples=draws, **options)

    arguments = jax.random.key(1), *data(7000)

    def bare(draws):
        (fresh := mcmc(draws, False)).run(*arguments)
        jax.block_until_ready(fresh.get_samples(group_by_chain=True))

    return bare, lambda rule: sd.adapters.numpyro.sample(mcmc(1, True), *arguments, rule=rule)[1]


def blackjax_nuts(rows, chains):
    import blackjax
    import jax

    nuts = blackjax.nuts(log_density(jax.numpy, rows), rows**-0.5, jax.numpy.ones(SLOPES))
    key = jax.random.key(1)
    return nuts, jax.vmap(nuts.init)(0.1 * jax.random.normal(key, (chains, SLOPES))), key


def blackjax_case():
    keep_xla_on_one_thread()
    import jax

    nuts, states, key = blackjax_nuts(7000, CHAINS)

    def bare(draws):
        def step(states, number):
            keys = jax.random.split(jax.random.fold_in(key, number), CHAINS)
            states, _ = jax.vmap(nuts.step)(keys, states)
            return states, states.position

        jax.block_until_ready(jax.lax.scan(step, states, jax.numpy.arange(draws)))

    return bare, lambda rule: sd.adapters.blackjax.sample(nuts, states, key, rule=rule)[1]


def many_chains(chains):
    return sd.adapters.blackjax.sample(*blackjax_nuts(100, chains), warmup=100)[1]


CASES = {
    "pymc": pymc_case,
    "nutpie": nutpie_case,
    "cmdstan": cmdstan_case,
    "emcee": emcee_case,
    "numpyro": numpyro_case,
    "blackjax": blackjax_case,
}
