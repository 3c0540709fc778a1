"""Which parameters have tails so heavy that their means, or the means' errors, mean nothing."""

import math
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Figures, Indices
from streamdiag.model.finding import Finding
from streamdiag.model.names import folded
from streamdiag.model.verdict import MOST_BLOCKERS
from streamdiag.stats.pareto import HEAVIEST_TAIL, tail_length
from streamdiag.tracking.draws_so_far import DrawsSoFar, thinned
from streamdiag.tracking.running_stats import mixing_figures

_LARGEST_SHARE = 0.05  # of the sum of squares, that one draw may hold before a tail is fitted
_FEWEST_DRAWS = 1000  # over all chains, for a finding
_MOST_DRAWS = 65_536
_ERRORS = 3.5  # standard errors by which k must lie under 1, where the mean ceases to exist


class Tails(NamedTuple):
    """Pareto k of some columns, and the largest k that shows their means to exist."""

    columns: Indices
    shapes: Array
    limit: float

    @property
    def heavy(self) -> Indices:
        return self.columns[self.shapes > HEAVIEST_TAIL]


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def largest_shares(figures: Figures, draws: Array | int) -> Array:
    """The share of the variance in the furthest of so many independent draws; 0 if small."""
    reach = np.fmax(figures["max"] - figures["mean"], figures["mean"] - figures["min"])
    shares = (reach / figures["sd"]) ** 2 / draws
    return np.where((shares > _LARGEST_SHARE) & (figures["fixed"] == 0), shares, 0)


def tails_of_precise(draws: DrawsSoFar, start: int) -> Tails:
    """Of the columns that are held to a precision, those whose tails could be heavy."""
    figures = draws.stats.figures(draws.first_block(start), mixing_figures)
    total = draws.spec.chains * (draws.count - start)
    suspects = draws.spec.watched[largest_shares(figures, np.fmin(figures["ess"], total)) > 0]
    return _fitted(draws, start, np.intersect1d(suspects, draws.spec.precise))


def heavy_tails(draws: DrawsSoFar, start: int) -> Finding | None:
    spec, total = draws.spec, draws.spec.chains * (draws.count - start)
    found: dict[int, float] = {}
    if len(spec.precise):
        held = tails_of_precise(draws, start)
        found = dict(
            zip(held.heavy.tolist(), held.shapes[held.shapes > HEAVIEST_TAIL], strict=True)
        )
    is_held = bool(found)
    if total >= _FEWEST_DRAWS:
        shares = largest_shares(
            draws.stats.figures(draws.first_block(start), mixing_figures), total
        )
        count = np.count_nonzero(shares)
        worst = spec.watched[np.argsort(-shares, kind="stable")[: min(count, MOST_BLOCKERS)]]
        others = _fitted(draws, start, worst[~np.isin(worst, spec.precise)])
        # The heaviest of many estimates is too high by chance.
        limit = HEAVIEST_TAIL + (0.03 * math.log(len(spec.watched) / 8) if count > 8 else 0)
        pairs = zip(others.columns.tolist(), others.shapes, strict=True)
        found |= {column: shape for column, shape in pairs if shape > limit}
    if not found:
        return None
    order = sorted(found, key=lambda column: (column not in spec.precise, -found[column]))
    names, heaviest = draws.at_fault(np.array(order[:MOST_BLOCKERS])), float(max(found.values()))
    its = "Its" if len(names) == 1 else "Their"
    remedy = f"{its} mean, sd and MCSE mean little; report quantiles instead."
    if is_held and spec.rule.quantiles:
        remedy += " Only the quantiles are held to the precision."
    elif is_held:
        remedy += (
            " No length gives such a mean a precision: ask for one on quantiles, as with "
            f"{spec.setting('quantiles', 0.5)}, or add {spec.setting('ignore', names[0])}."
        )
    return Finding(
        kind="heavy_tails",
        message=f"The tails of {folded(names)} are very heavy (Pareto k {heaviest:.2f}).",
        remedy=remedy,
        parameters=names,
        value=heaviest,
    )


def _fitted(draws: DrawsSoFar, start: int, columns: Indices) -> Tails:
    chains = draws.spec.chains
    span = thinned(range(start, draws.count), max(16, _MOST_DRAWS // chains))
    shapes = [draws.pareto_k(span, column) for column in columns.tolist()]
    error = 2 / math.sqrt(max(1, tail_length(chains * len(span))))  # of an estimate of k = 1
    return Tails(columns, np.nan_to_num(shapes), min(HEAVIEST_TAIL, 1 - _ERRORS * error))
