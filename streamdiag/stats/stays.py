"""A level stay apart from the kept draws, as against a transient or a visit to a tail.

A transient passes through the values between, and spends as long there as anywhere. A chain
that leaves a mode crosses them quickly.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.stats.blocks import Blocks
from streamdiag.stats.degenerate import units_for
from streamdiag.stats.movement import independent_stretches

WINDOW = 16  # draws, whose median stands for them
_FEWEST_WINDOWS = 3
_FEWEST_STRETCHES = 10
_ODD_BLOCK = 30  # times the variance of the kept blocks' means
_FAR_SHARE = 0.005  # of the kept draws, at either end


def draws_apart(early: Blocks, kept: Blocks) -> Array:
    """About how many draws of each early block lie together at an end of the kept draws or beyond.

    One outlier moves a block's mean and its variance alike, so it counts as one.
    """
    low, high = kept.chain_range[0].min(axis=0), kept.chain_range[1].max(axis=0)
    counts, distances = early.counts[:, None, None], (early.means - kept.mean) ** 2
    is_at_end = (early.low < low) | (early.high > high) | (distances > 4 * kept.variance)
    # The calmest chain sets the scale, since one outlier inflates the variance of any other.
    is_odd = distances > _ODD_BLOCK * (kept.levels**2).mean(axis=0).min(axis=0)
    is_by_zero = (early.low > 0) & (early.low < low / 10)
    is_apart = (is_at_end & is_odd) | is_by_zero | (early.low > high) | (early.high < low)
    return np.where(is_apart, counts * distances / (distances + early.squares / counts), 0)


class Stay(NamedTuple):
    chain: int
    windows: Indices
    stretches: float  # how many independent draws it is worth
    beyond: float  # the share of it that lies past the kept draws, and not only in their far tail


def level_stays(windows: Array, before: int, kept: Array) -> Iterator[Stay]:
    """The stays at one level, away from `kept`, in the first `before` windows of each chain.

    `windows` is (chains, windows, WINDOW).
    """
    middles = np.sort(windows)[..., WINDOW // 2 - 1 : WINDOW // 2 + 1]
    ordered = np.sort(kept, axis=None)
    for scale, must_mix in _scales(windows, ordered):
        later = scale(ordered)
        later = later if later[0] <= later[-1] else later[::-1]
        centre, distances = later[len(later) // 2], scale(middles).max(axis=2)
        distances -= centre
        is_far = distances[:, :before] > later[-1 - int(_FAR_SHARE * len(later))] - centre
        for chain in np.flatnonzero(is_far.sum(axis=1) >= _FEWEST_WINDOWS).tolist():
            candidates = np.sort(distances[chain, :before][is_far[chain]])
            for level, stay in _levels(distances[chain], before, candidates):
                values = scale(windows[chain, stay].ravel())
                beyond = float((values > later[-1]).mean())
                values = values[values - centre > level / 2]  # without the moves there and back
                steps, variance = (np.diff(values) ** 2).mean(), values.var()
                stretches = float(independent_stretches(steps, variance, len(values)))
                # A pause in a random walk is wider than the kept draws, and does not mix.
                if stretches >= _FEWEST_STRETCHES or (not must_mix and variance <= 2 * later.var()):
                    yield Stay(chain, stay, stretches, beyond)


def _scales(early: Array, ordered: Array) -> Iterator[tuple[Callable[[Array], Array], bool]]:
    """Maps that turn each end of the range upwards; for positive values, on a log scale too.

    The flag marks a scale that flattens a linear transient, so that only mixing shows a stay.
    """
    unit = units_for(np.abs(ordered).max(keepdims=True))
    yield (lambda values: values / unit), False
    yield (lambda values: -values / unit), False
    if early.min() > 0 and ordered[0] > 0:
        yield np.log, True
        yield (lambda values: -np.log(values)), False
        if max(early.max(), ordered[-1]) < 1:
            yield (lambda values: -np.log1p(-values)), False


def _levels(distances: Array, before: int, candidates: Array) -> Iterator[tuple[float, Indices]]:
    taken = np.zeros(len(distances), np.bool_)
    for level in candidates[np.linspace(0, len(candidates) - 1, 9).astype(int)[::-1]].tolist():
        shares = distances / level
        near = np.flatnonzero((shares[:before] >= 0.75) & (shares[:before] <= 1.33))
        inside = ((shares > 0.35) & (shares < 0.65) & ~taken).sum()
        outside = ((shares > 1.5) & (shares < 2.5) & ~taken).sum()
        if len(near) < _FEWEST_WINDOWS + 4 * inside + outside or taken[near].mean() > 0.5:
            continue
        first, second = (shares[part].mean() for part in np.array_split(near, 2))
        if abs(first - second) < 0.15:
            taken[near] = True
            yield level, near


def is_in_transient(distances: Array, stay: Stay) -> bool:
    """Whether a stay may be chance, as the chain was still closing in along another column.

    `distances` is (columns, chains, windows), from the kept draws' centre in their sds.
    """
    if stay.stretches >= 3 * _FEWEST_STRETCHES:
        return False
    places = stay.windows[[0, len(stay.windows) // 2, -1]]
    first, middle, last = distances[:, stay.chain, places].T
    return bool(((first > last + 4) & (middle > last + 1) & (first > middle)).any())
