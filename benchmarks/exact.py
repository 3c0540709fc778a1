"""`sd.summary` beside `az.summary`."""

import statistics

import arviz as az
import numpy as np

import streamdiag as sd
from benchmarks.harness import Row, ar, seconds

SHAPES = ((4, 1_000, 5_000), (4, 10_000, 100), (4, 1_000_000, 5), (256, 500, 50))
KINDS = {
    "well mixed": lambda shape: ar(0.3, shape),
    "slow": lambda shape: ar(0.99, shape),
    "discrete": lambda shape: np.round(1.5 * ar(0.5, shape)),
}


def rows():
    sd.summary(ar(0.99, (4, 1000, 2)))["rhat"]
    az.summary(az.from_dict({"posterior": {"x": ar(0.5, (4, 100, 2))}}))
    ratios = []
    for shape in SHAPES:
        for kind, make in KINDS.items():
            values = make(shape)
            tree = az.from_dict({"posterior": {"x": values}})
            ours = seconds(lambda values=values: sd.summary(values)["rhat"])
            peer = seconds(lambda tree=tree: az.summary(tree), repeats=1)
            ratios.append(peer / ours)
            yield Row(
                f"`sd.summary`, {' x '.join(f'{n:,}' for n in shape)}, {kind}",
                f"{1e9 * ours / values.size:.0f} ns a value",
                f"`az.summary` {1e9 * peer / values.size:.0f} ns",
                f"{ratios[-1]:.1f}x",
                ">= 10x",
                ratios[-1] >= 10,
            )
    mean = statistics.geometric_mean(ratios)
    yield Row("`sd.summary`, geometric mean", "", "", f"{mean:.1f}x", ">= 20x", mean >= 20)
