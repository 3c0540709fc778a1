"""The sampler that the cluster examples share. Put your own in its place.

The model is a straight line with noise of known sd and a flat prior, so its posterior mean is the
least-squares fit.
"""

import numpy as np

import streamdiag as sd

NAMES = ["intercept", "slope"]
X = np.linspace(-1, 1, 9)
Y = np.array([-1.3, -0.2, 0.4, 0.1, 1.2, 1.9, 1.6, 2.8, 3.1])
NOISE = 0.5
WARMUP = 200


def log_density(line: np.ndarray) -> float:
    residuals = (Y - line[0] - line[1] * X) / NOISE
    return -float(residuals @ residuals) / 2


def sample(chain: sd.Chain, seed: int = 1) -> int:
    """Random-walk Metropolis until the monitor says stop. Returns the number of draws."""
    rng = np.random.default_rng([seed, chain.index])
    line = rng.normal(scale=3, size=2)
    density, made, stop = log_density(line), 0, False
    with chain:
        while not stop:
            proposal = line + rng.normal(scale=0.35, size=2)
            if (proposed := log_density(proposal)) > density - rng.standard_exponential():
                line, density = proposal, proposed
            made += 1
            stop = chain.push(line, warmup=made <= WARMUP)
    return chain.count
