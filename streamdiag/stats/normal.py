"""Figures of the normal distribution that a sampler's process needs, so without scipy."""

import math
from statistics import NormalDist


def normal_quantile_error(share: float) -> float:
    """How many times the mean's error that of this quantile is, in independent normal draws."""
    normal = NormalDist()
    return math.sqrt(share * (1 - share)) / normal.pdf(normal.inv_cdf(share))
