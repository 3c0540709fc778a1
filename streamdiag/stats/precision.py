"""The Monte Carlo error of a quantile, from the ordered draws and the ESS of its indicator."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv, ndtr, ndtri

from streamdiag.model.draws import Array
from streamdiag.stats.normal import normal_quantile_error

# Standard errors in a 95% margin: 1.96, and a twentieth more, since a run stops at the first
# estimate that is small enough.
MARGIN = 2.06
ONE_SD = 0.1586553  # the normal's share below it, with posterior's digits
_FEWEST_BEYOND = 10  # effective draws beyond a quantile, before its margin means anything
_WINDOW = 6  # standard errors on each side of a quantile
_OUTERMOST_DRAWS = 2  # effective draws that the window leaves out, at least


def quantile_key(share: float) -> str:
    """The name of a quantile among figures: `q2.5`."""
    return f"q{100 * share:.10g}"


def quantile_mcse(ordered: Array, share: float, ess: Array) -> Array:
    """Of each ascending row, as posterior gives it (Vehtari et al., 2021)."""
    low, high = _interval(ordered, share, ess, ONE_SD)
    return np.where(np.isnan(ess), np.nan, (high - low) / 2)


def quantile_margin(ordered: Array, share: float, ess: Array) -> Array:
    """The half-width of the quantile's 95% Monte Carlo interval, steady enough to stop on.

    `quantile_mcse` rests on the few draws nearest the quantile, and a run that stopped when it
    first dipped would miss one time in nine. So the slope of the quantile function is taken over a
    wide window. Narrow ones still bound it, for a gap or a step that the wide one would smooth.
    """
    score, error = ndtri(share), normal_quantile_error(share) / np.sqrt(ess)
    furthest = np.maximum(-ndtri(np.minimum(_OUTERMOST_DRAWS / ess, 0.5)), abs(score) + error)
    ends = [np.clip(score + side * _WINDOW * error, -furthest, furthest) for side in (-1, 1)]
    low, high = (_at(ordered, ndtr(end)) for end in ends)
    steady = MARGIN * error * (high - low) / (ends[1] - ends[0])
    (low, high), middle = _interval(ordered, share, ess, 0.025), _at(ordered, share)
    bounds = (
        np.maximum(high - middle, middle - low) / 1.5,
        MARGIN * quantile_mcse(ordered, share, ess) / 1.25,
    )
    is_tied = np.equal(*_interval(ordered, share, ess, 0.001)) & ~np.isnan(ess)
    return np.where(is_tied, 0, np.maximum(steady, np.maximum(*bounds)))


def _at(ordered: Array, shares: Array | float) -> Array:
    places = np.rint(np.nan_to_num(shares) * (ordered.shape[1] - 1)).astype(np.intp)
    return np.asarray(ordered[np.arange(len(ordered)), places])


def _interval(ordered: Array, share: float, ess: Array, beyond: float) -> tuple[Array, Array]:
    """The draws between which the quantile lies, but for a chance of `beyond` on each side."""
    count, rows = ordered.shape[1], np.arange(len(ordered))
    known = np.fmax(ess, 0)  # 0 for NaN
    shapes = known * share + 1, known * (1 - share) + 1
    first = np.maximum(np.floor(count * betaincinv(*shapes, beyond)), 1)
    last = np.minimum(np.ceil(count * betaincinv(*shapes, 1 - beyond)), count)
    return ordered[rows, first.astype(np.intp) - 1], ordered[rows, last.astype(np.intp) - 1]


def least_tail_ess(shares: Sequence[float]) -> float:
    """The ESS at which enough draws lie beyond each of these quantiles."""
    return max((round(_FEWEST_BEYOND / min(share, 1 - share)) for share in shares), default=0)
