"""The energy Bayesian fraction of missing information (Betancourt, 2016)."""

import numpy as np

from streamdiag.model.draws import Array

LOWEST_EBFMI = 0.3


def ebfmi(energy: Array) -> Array:
    """One figure a chain, from (chains, draws)."""
    if energy.shape[1] < 2:
        return np.full(len(energy), np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        jumps = (np.diff(energy, axis=1) ** 2).mean(axis=1)
        return np.asarray(jumps / energy.var(axis=1, ddof=1))
