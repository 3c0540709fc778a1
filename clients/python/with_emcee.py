"""A straight line in emcee. Ensembles that start apart can show what one alone cannot."""

import emcee
import numpy as np

import streamdiag as sd

rng = np.random.default_rng(1)
x = np.linspace(-1, 1, 30)
y = 1 + 2 * x + rng.normal(0, 0.5, x.size)


def log_probability(line):
    return -0.5 * np.sum(((y - line[0] - line[1] * x) / 0.5) ** 2)


samplers = [emcee.EnsembleSampler(16, 2, log_probability) for _ in range(4)]
starts = [rng.normal(rng.normal(0, 5, 2), 0.1, (16, 2)) for _ in samplers]
samplers, verdict = sd.adapters.emcee.sample(
    samplers, starts, names=["intercept", "slope"], warmup=200, seed=1
)
print(verdict.status)
print(np.concatenate([sampler.get_chain(flat=True) for sampler in samplers]).mean(axis=0))
