"""The energy Bayesian fraction of missing information (Betancourt, 2016)."""

import itertools
from collections.abc import Iterable

import numpy as np

from streamdiag.model.draws import Array

LOWEST_EBFMI = 0.3


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def ebfmi(spans: Iterable[Array]) -> Array:
    """One figure a chain, from one or more consecutive spans of (chains, draws)."""
    rest = iter(spans)
    first = next(rest)
    count, sums = 0, np.zeros((3, len(first)))
    origin = last = first[:, :1]
    for energy in itertools.chain([first], rest):
        centred, jumps = energy - origin, np.diff(energy, prepend=last)
        sums += [centred.sum(axis=1), (centred**2).sum(axis=1), (jumps**2).sum(axis=1)]
        count, last = count + energy.shape[1], energy[:, -1:]
    total, squares, jump_squares = sums
    return np.asarray(jump_squares / (squares - total**2 / count))
