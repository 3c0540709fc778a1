"""How often the rule stops on weak defects, and how healthy runs fare.

`STOP_RULE_SEEDS` sets the number of runs of each kind (default 200).
"""

import os

import numpy as np

import streamdiag as sd
from benchmarks.harness import Row, ar

SEEDS = int(os.environ.get("STOP_RULE_SEEDS", "200"))
LENGTH = 4096
TIME = np.arange(LENGTH)


def _late_modes(x, rng):
    left = np.cumsum(rng.random(x.shape) < 1 / 2000, axis=1) > 0
    return x + 6 * left * np.arange(1, 5)[:, None]


def _hidden_walk(x, rng):
    return rng.standard_normal(x.shape) + 0.005 * rng.standard_normal(x.shape).cumsum(axis=1)


# Each spoils one of two AR(0.5) parameters for good, so every stop is false.
DEFECTS = {
    "drift of 1 sd in 2,000 draws": lambda x, rng: x + TIME / 2000,
    "drift of 1 sd in 4,000 draws": lambda x, rng: x + TIME / 4000,
    "two pairs of chains 0.2 sd apart": lambda x, rng: x + np.c_[[0, 0, 0.2, 0.2]],
    "one chain 0.3 sd apart": lambda x, rng: x + np.c_[[0, 0, 0, 0.3]],
    "sd doubling in 5,000 draws": lambda x, rng: x * (1 + TIME / 5000),
    "random walk of 0.005 sd a draw, under noise": _hidden_walk,
    "each chain finds another mode after about 2,000 draws": _late_modes,
}


def _share(runs, **options):
    return np.mean([sd.replay(run, **options).status == "converged" for run in runs])


def _spoilt(defect):
    for seed in range(SEEDS):
        values = ar(0.5, (4, LENGTH, 2), seed)
        values[..., 0] = defect(values[..., 0], np.random.default_rng([seed, 1]))
        yield values


def rows():
    for name, defect in DEFECTS.items():
        default = _share(_spoilt(defect))
        sooner = _share(_spoilt(defect), rule=sd.Rule(min_draws=512))
        peer = f"{sooner:.0%} with min_draws=512"
        yield Row(f"false stops: {name}", f"{default:.0%}", peer, "", "", True)
    for phi, parameters in ((0.0, 10), (0.3, 100), (0.5, 2), (0.5, 10)):
        share = _share(ar(phi, (4, 1000, parameters), seed) for seed in range(5 * SEEDS))
        work = f"finished healthy 4 x 1,000 x {parameters}, AR {phi}"
        yield Row(work, f"{share:.1%} pass", "", "", ">= 95%", share >= 0.95)
    for phi, chains, parameters in ((0.0, 4, 1), (0.5, 4, 10), (0.9, 4, 3), (0.8, 16, 2)):
        runs = (ar(phi, (chains, 16_000, parameters), seed) for seed in range(SEEDS))
        share = _share(runs, sequential=True)
        work = f"healthy sequential, {chains} chains x {parameters}, AR {phi}"
        yield Row(work, f"{share:.1%} converge", "", "", ">= 95%", share >= 0.95)
