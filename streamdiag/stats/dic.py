"""The deviance information criterion, with the penalty pV of Gelman et al. (2004)."""

from typing import NamedTuple

import numpy as np

from streamdiag.draws import Array


class Dic(NamedTuple):
    mean_deviance: float
    pV: float  # half the variance of the deviance
    dic: float


def dic(deviance: Array) -> Dic:
    """From the deviance at each draw, pooled over chains."""
    if deviance.size < 2 or not np.isfinite(deviance).all():
        return Dic(np.nan, np.nan, np.nan)
    mean, penalty = float(deviance.mean()), float(deviance.var(ddof=1) / 2)
    return Dic(mean, penalty, mean + penalty)
