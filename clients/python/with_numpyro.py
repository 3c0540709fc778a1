"""The mean and spread of a few measurements in NumPyro."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import streamdiag as sd


def model(measured):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    spread = numpyro.sample("spread", dist.LogNormal())
    numpyro.sample("measured", dist.Normal(mean, spread), obs=measured)


measured = np.random.default_rng(1).normal(3, 2, 50)
mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1, num_chains=4, chain_method="vectorized")
mcmc, verdict = sd.adapters.numpyro.sample(mcmc, jax.random.key(1), measured)
print(verdict.status)
mcmc.print_summary()
