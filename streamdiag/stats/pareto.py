"""How heavy a tail is: the shape k of a generalised Pareto fit (Zhang and Stephens, 2009)."""

import math

import numpy as np

from streamdiag.model.draws import Array
from streamdiag.stats.compute import kernel, summing_kernel

HEAVIEST_TAIL = 0.7  # above this, a mean's Monte Carlo error is unreliable (Vehtari et al., 2024)
_SHORTEST = 5  # draws in a tail
_PRIOR_WEIGHT = 10  # draws' worth of belief in k = 0.5
_STRIDE = 6  # points of the grid that are passed over where the fit is poor at both ends
_POOR = 36.0  # a fit this far under the best has a weight below rounding error
_LARGEST_LOG = 700.0  # of a float


def tail_length(count: int) -> int:
    """How many of `count` independent draws a tail is fitted to."""
    return int(3 * math.sqrt(count)) if count > 225 else count // 5


def pareto_k(values: Array) -> float:
    """Of the heavier tail of independent draws; NaN if both are too short or full of ties."""
    ordered = np.sort(values, axis=None)
    if (length := tail_length(len(ordered))) < _SHORTEST:
        return math.nan
    upper, lower = ordered[-length:] - ordered[-length - 1], ordered[length] - ordered[:length]
    tails = [tail for tail in (upper, lower[::-1].copy()) if _quartile(tail) > tail[0]]
    return float(np.fmax.reduce([math.nan, *map(_shape, tails)]))


def chain_pareto_k(ordered: Array, tail_ess: Array) -> Array:
    """For each ascending row, as posterior's `pareto_khat`: a lower ESS asks for a longer tail."""
    count, shapes = ordered.shape[1], np.full(len(ordered), np.nan)
    wanted = 3 * np.sqrt(count / (tail_ess / count)) if count > 225 else count / 5
    lengths = np.maximum(np.minimum(np.ceil(wanted), count / 2), _SHORTEST)
    if count > _SHORTEST:
        _heavier_tails(ordered, np.full(len(ordered), lengths), shapes)
    return shapes


@kernel
def _heavier_tails(ordered: Array, lengths: Array, shapes: Array) -> None:
    count = ordered.shape[1]
    for column in range(len(ordered)):
        if math.isnan(lengths[column]):
            continue
        # Half of an odd count is no whole number, and posterior then drops the furthest draw.
        row, first = ordered[column], int(count - lengths[column])
        upper, lower = np.empty(int(lengths[column])), np.empty(int(lengths[column]))
        for place in range(len(upper)):
            upper[place] = row[first + place] - row[first - 1]
            lower[place] = row[count - first] - row[count - first - 1 - place]
        shapes[column] = np.fmax(_shape(upper), _shape(lower))


@kernel
def _quartile(excesses: Array) -> float:
    quartile: float = excesses[int(len(excesses) / 4 + 0.5) - 1]
    return quartile


@kernel
def _shape(excesses: Array) -> float:
    """From ascending distances beyond a threshold, which are overwritten."""
    count, quartile = len(excesses), _quartile(excesses)
    if not (quartile > 0 and excesses[0] < excesses[-1]):
        return math.nan
    for place in range(count):
        excesses[place] /= quartile
    points = 30 + int(math.sqrt(count))
    grid, fits, best = np.empty(points), np.empty(points), -math.inf
    for point in range(points):
        grid[point] = 1 / excesses[-1] + (1 - math.sqrt(points / (point + 0.5))) / 3
        if point % _STRIDE == 0 or point == points - 1:
            fits[point] = _fit(excesses, grid[point])
            best = max(best, fits[point])
    for point in range(points - 1):
        before = point - point % _STRIDE
        if point > before:
            is_poor = max(fits[before], fits[min(before + _STRIDE, points - 1)]) < best - _POOR
            fits[point] = -math.inf if is_poor else _fit(excesses, grid[point])
    total = weights = 0.0
    best = max(fits)
    for point in range(points):
        weight = math.exp(fits[point] - best)
        total, weights = total + weight * grid[point], weights + weight
    shape = _mean_log(excesses, total / weights)
    return (shape * count + 0.5 * _PRIOR_WEIGHT) / (count + _PRIOR_WEIGHT)


@kernel
def _fit(excesses: Array, theta: float) -> float:
    """The profile log-likelihood."""
    shape = _mean_log(excesses, theta)
    return len(excesses) * (math.log(-theta / shape) - shape - 1)


@summing_kernel
def _mean_log(excesses: Array, theta: float) -> float:
    """The mean of log(1 - theta x), as the logs of the longest products that cannot overflow."""
    most = max(1, int(_LARGEST_LOG / max(abs(math.log(1 - theta * excesses[-1])), 0.1)))
    total = 0.0
    for first in range(0, len(excesses), most):
        some, product = excesses[first : first + most], 1.0
        for place in range(len(some)):
            product *= 1 - theta * some[place]
        total += math.log(product)
    return total / len(excesses)
