"""`sd.summary` beside `az.summary`, each built and printed."""

import statistics

import arviz as az
import numpy as np

import streamdiag as sd
from benchmarks.harness import Row, ar, seconds

SHAPES = (
    (4, 1_000, 20),
    (4, 1_000, 500),
    (8, 101, 2_000),
    (3, 5_001, 200),
    (4, 10_000, 100),
    (4, 500_000, 4),
    (256, 500, 40),
)
KINDS = {
    "well mixed": lambda shape: ar(0.3, shape),
    "slow": lambda shape: ar(0.99, shape),
    "discrete": lambda shape: np.round(1.5 * ar(0.5, shape)),
}


def rows():
    repr(sd.summary(ar(0.99, (4, 1000, 2))))
    az.summary(az.from_dict({"posterior": {"x": ar(0.5, (4, 100, 2))}}))
    ratios = []
    for shape in SHAPES:
        for kind, make in KINDS.items():
            values = make(shape)
            tree = az.from_dict({"posterior": {"x": values}})
            ours = seconds(lambda values=values: repr(sd.summary(values)))
            peer = seconds(lambda tree=tree: repr(az.summary(tree)), repeats=1)
            ratios.append(peer / ours)
            yield Row(
                f"`sd.summary`, {' x '.join(f'{n:,}' for n in shape)}, {kind}",
                f"{1e9 * ours / values.size:.0f} ns a value",
                f"`az.summary` {1e9 * peer / values.size:.0f} ns",
                f"{ratios[-1]:.1f}x",
                ">= 18x",
                ratios[-1] >= 18,
            )
    mean = statistics.geometric_mean(ratios)
    yield Row("`sd.summary`, geometric mean", "", "", f"{mean:.1f}x", ">= 30x", mean >= 30)
