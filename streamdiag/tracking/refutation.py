"""Whether the draws after a pass plainly contradict it. No healthy run meets this test."""

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.finding import Finding
from streamdiag.model.names import folded, is_log_density
from streamdiag.model.spec import DrawSpec
from streamdiag.model.text import chain_list, diagnostic, plural
from streamdiag.stats.compute import column_chunks, kernel
from streamdiag.stats.exact import Exact
from streamdiag.tracking.draws_so_far import thinned
from streamdiag.tracking.running_stats import SPAN_VALUES, Source

_LEAST_EXCESS = 0.05  # of R-hat over 1
_SCREEN_DRAWS = 128
_EXACT_DRAWS = 2048
_MOST_COLUMNS = 16
_LARGEST = 1e300


def refutation(spec: DrawSpec, source: Source, kept: range, stored: int) -> Finding | None:
    """Test the kept draws with the later ones, and the latest stretch as long as the kept draws."""
    later = stored - kept.stop
    if 8 * later < len(kept):  # too few to move R-hat that far
        return None
    rule, ess = spec.rule, float(spec.least_ess[spec.watched].min())
    excess = max(_LEAST_EXCESS, 5 * (rule.rhat - 1), 5 * min(spec.chains, 4) / ess)
    tests = [(range(kept.start, stored), excess)]
    if 2 * later >= len(kept):
        tests.append((range(stored - len(kept), stored), 2 * excess))
    for span, limit in tests:
        if not len(columns := _screened(spec, source, span, limit)):
            continue
        values = source.series_reader(spec.chains, thinned(span, _EXACT_DRAWS))(columns)
        values = np.nan_to_num(values, nan=_LARGEST, posinf=_LARGEST, neginf=-_LARGEST)
        exact = Exact(spec.chains, values.shape[2], spec.groups)
        figures = np.nan_to_num(exact.of(values.transpose(1, 2, 0), with_mcse=False)["rhat"])
        order = np.argsort(-figures, kind="stable")[: (figures > 1 + limit).sum()]
        if len(order):
            names = spec.named(columns[order])
            names = [name for name in names if not is_log_density(name)] or names
            return _refuted(names, values[order[0]], float(figures[order[0]]), span, later)
    return None


def _refuted(names: list[str], worst: Array, figure: float, span: range, later: int) -> Finding:
    gaps = np.abs((worst > np.median(worst)).mean(axis=1) - 0.5)
    chains = [int(gaps.argmax())] if len(gaps) > 2 and gaps.max() > 2 * np.sort(gaps)[-2] else []
    return Finding(
        kind="refuted",
        message=f"The {plural(later, 'later draw')} of each chain contradict the pass: on draws "
        f"{span.start:,} to {span.stop:,}, R-hat of {folded(names)} reaches "
        f"{diagnostic('rhat', figure, short=True)}"
        f"{f', with {chain_list(chains)} apart' if chains else ''}.",
        remedy="Do not rely on the earlier draws alone. Summarise all of them to see why.",
        parameters=names,
        chains=chains,
        value=figure,
    )


def _screened(spec: DrawSpec, source: Source, span: range, excess: float) -> Indices:
    """The columns whose half-chains differ most in a small sample, if they differ at all."""
    span = thinned(span, _SCREEN_DRAWS)
    shares = np.empty(len(spec.watched))
    for chunk in column_chunks(len(shares), spec.chains * len(span), SPAN_VALUES):
        values = source.columns(spec.chains, span.start, span.stop, spec.watched[chunk], span.step)
        values = np.ascontiguousarray(values)
        sample = np.sort(values.reshape(-1, values.shape[2])[:: values[..., 0].size // 32 | 1], 0)
        cuts = sample[np.array([1, 2, 4, 6, 7]) * (len(sample) - 1) // 8]
        _between_halves(values, cuts, shares[chunk])
    places = np.flatnonzero(shares > excess)
    return spec.watched[places[np.argsort(-shares[places], kind="stable")[:_MOST_COLUMNS]]]


@kernel
def _between_halves(values: Array, cuts: Array, shares: Array) -> None:
    """The share of variance between half-chains, in a rough rank or its fold, whichever is more.

    That share is about twice R-hat's excess. The rough rank counts the `cuts` below a value.
    """
    chains, draws, columns = values.shape
    half = draws // 2
    totals, squares, between = np.zeros((3, 2, columns))
    for part in range(2 * chains):
        sums = np.zeros((2, columns))
        for draw in range(part % 2 * half, (part % 2 + 1) * half):
            row = values[part // 2, draw]
            for column in range(columns):
                place = 0.0
                for cut in range(5):
                    place += (row[column] < cuts[cut, column]) - (row[column] > cuts[cut, column])
                place = place if row[column] == row[column] else -7.0
                sums[0, column] += place
                sums[1, column] += abs(place)
                squares[0, column] += place * place
        for kind in range(2):
            for column in range(columns):
                totals[kind, column] += sums[kind, column]
                between[kind, column] += sums[kind, column] ** 2 / half
    for column in range(columns):
        shares[column] = 0.0
        for kind in range(2):
            pooled = totals[kind, column] ** 2 / (2 * chains * half)
            share = (between[kind, column] - pooled) / (squares[0, column] - pooled)
            shares[column] = share if share > shares[column] else shares[column]
