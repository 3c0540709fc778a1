"""`sd.summary` beside `az.summary`.

The call works out every figure that is printed by default. Printing also judges the draws and looks
for findings, which ArviZ does not do, so that is timed apart.
"""

import arviz as az
import numpy as np
from scipy.stats import gmean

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
    "slow": lambda shape: ar(0.9, shape),
    "very slow": lambda shape: ar(0.99, shape),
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
            built = seconds(lambda values=values: sd.summary(values))
            printed = seconds(lambda values=values: repr(sd.summary(values)))
            repeats = 3 if values.size < 1e6 else 1
            peer = seconds(lambda tree=tree: repr(az.summary(tree)), repeats)
            ratios.append((peer / built, peer / printed))
            yield Row(
                f"`sd.summary`, {' x '.join(f'{n:,}' for n in shape)}, {kind}",
                f"{1e9 * built / values.size:.0f} ns a value",
                f"`az.summary` {1e9 * peer / values.size:.0f} ns",
                _as_text(*ratios[-1]),
                ">= 18x",
                ratios[-1][0] >= 18,
            )
    means = gmean(ratios)
    yield Row("`sd.summary`, geometric mean", "", "", _as_text(*means), ">= 30x", means[0] >= 30)


def _as_text(built, printed):
    return f"{built:.0f}x; {printed:.0f}x with the judgement printed"
