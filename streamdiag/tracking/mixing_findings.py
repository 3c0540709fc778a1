"""Why chains do not mix: separate modes, swapped labels, a drift, or a direction with no limit.

Block summaries pick the worst columns, and a thinned sample of those is looked at closely. The
first quarter of the run is left out, since it may hold a transient.
"""

import math
import re
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Figures, Indices, Mask
from streamdiag.model.finding import Finding
from streamdiag.model.names import folded, is_log_density, variable_numbers, varied_first
from streamdiag.model.text import chain_list, estimate, printable
from streamdiag.stats.blocks import Blocks
from streamdiag.stats.degenerate import units_for
from streamdiag.stats.movement import BLOCKS, Movement, walk_limit
from streamdiag.stats.ranks import normal_scores
from streamdiag.stats.rhat import group_members, rhat
from streamdiag.tracking.draws_so_far import DrawsSoFar

_FEWEST_DRAWS = 256
_SAMPLE_DRAWS = (768, 3072)  # a chain; more in a long run, to see a slow part under noise
_SAMPLE_VALUES = 1 << 19
_MOST_COLUMNS = 128
_MOST_ELEMENTS = 1024  # of one variable, when its labels may have switched
_UNMIXED_RHAT = 1.02
_UNEQUAL_VARIANCES = 2.0
_GAP_ERRORS = 8.0
_TOGETHER, _LOCKSTEP = 0.9, 0.999  # correlations
SURE_FROM = 2048  # draws; before this, ordinary slow chains look much like random walks


class Cause(NamedTuple):
    finding: Finding
    final_from: float = math.inf  # the length from which more draws are known not to help


def disagreement_figures(late: Blocks, _: object) -> Figures:
    means, variances, draws = late.halves
    ratio = variances.max(axis=0) / variances.min(axis=0)
    figures = {"rhat": rhat(means, variances, draws), "variance_ratio": ratio}
    return {key: np.where(late.fixed, np.nan, figure) for key, figure in figures.items()}


def unmixed_columns(draws: DrawsSoFar, missing: list[Indices]) -> Indices:
    """The watched columns on which the half-chains disagree, worst first.

    Those `missing` a threshold count too, since in a long run they may disagree very little.
    """
    if draws.count < _FEWEST_DRAWS:
        return draws.spec.watched[:0]
    figures = draws.stats.figures(draws.accumulator.block_count // 4, disagreement_figures)
    is_unmixed = figures["rhat"] > max(_UNMIXED_RHAT, draws.spec.rule.rhat)
    for columns in missing:
        is_unmixed |= np.isin(draws.spec.watched, columns) & (figures["rhat"] > 0)
    places = np.flatnonzero(is_unmixed | (figures["variance_ratio"] > _UNEQUAL_VARIANCES))
    return draws.spec.watched[places[np.argsort(-figures["rhat"][places], kind="stable")]]


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def mixing_causes(draws: DrawsSoFar, unmixed: Indices) -> list[Cause]:
    """Each column is put down to the first cause that explains it."""
    return _Sample(draws, unmixed).causes() if len(unmixed) else []


def _variable(name: str) -> str:
    """`mu` for `mu[1]`, and for `mu1`, `mu.1` or `mu_a` too."""
    return re.sub(r"(\[.*\]|\(.*\)|[._]?\d+|[._][A-Za-z])$", "", name, flags=re.DOTALL)


def _level(values: Array) -> Movement:
    """That of the normal scores, which no scale or heavy tail can distort."""
    return Movement(normal_scores(values, folded=False)[0])


def against(one: float, other: float) -> str:
    """Two values, with the digits that show their difference."""
    spread = 2 * abs(one - other)
    return f"{estimate(one, spread, 10)} against {estimate(other, spread, 10)}"


def density_clause(gap: float) -> str:
    """A clause on how far one log density is above another."""
    if abs(gap) < 1:
        return ", at about the same log density"
    side = "lower" if gap < 0 else "higher"
    return f", at a log density {abs(gap):,.{0 if abs(gap) >= 10 else 1}f} {side}"


class _Sample:
    def __init__(self, draws: DrawsSoFar, unmixed: Indices) -> None:
        self.draws, self.spec = draws, draws.spec
        chains, count = self.spec.chains, draws.count
        wanted = int(np.clip(count * 3 // 16, *_SAMPLE_DRAWS))
        length = min(wanted, count * 3 // 4, max(4 * BLOCKS, _SAMPLE_VALUES // 8 // chains))
        length -= length % BLOCKS
        step = count * 3 // 4 // length
        self.span = range(count - length * step, count, step)
        self.candidates = len(unmixed)
        self.variables: dict[str, list[int]] = defaultdict(list)
        variables = [*map(_variable, self.spec.named(unmixed))]
        for variable, column in zip(variables, unmixed.tolist(), strict=True):
            self.variables[variable].append(column)
        most = min(_MOST_COLUMNS, max(8, _SAMPLE_VALUES // (chains * length)))
        self.columns = unmixed[np.sort(varied_first(variable_numbers(variables), 0)[:most])]
        self.values = draws.read(self.span, self.columns)
        self.members = group_members(self.spec.groups or range(chains))
        self.density = draws.read_density(self.span)

    @cached_property
    def scores(self) -> tuple[Movement, Movement]:
        """As `_level`, and the same for the spread."""
        level, spread = normal_scores(self.values)
        return Movement(level), Movement(spread)

    @property
    def level(self) -> Movement:
        return self.scores[0]

    def causes(self) -> list[Cause]:
        places, gaps, is_spread = self._places()
        apart = gaps > 0
        switched = self._switched()
        is_switched = np.isin(self.columns, switched)
        found = []
        if len(switched):
            # What follows the labels without being a vector, such as a weight, is no other cause.
            is_level = not self._density_gap(_minority(places[apart], self.density))
            followers = self.columns[apart & ~is_switched] if is_level else switched[:0]
            found.append(self._label_switching(switched, places[is_switched & apart], followers))
            apart &= not is_level
        if apart.any():
            found.append(self._separate_modes(apart, places, gaps, is_spread))
        variables = {*map(_variable, self.spec.named(switched))}
        is_related = [_variable(name) in variables for name in self.spec.named(self.columns)]
        left = ~np.array(is_related) & (gaps == 0)
        return found + (self._moving(left) if left.any() else [])

    def _places(self) -> tuple[Indices, Array, Mask]:
        """Raw values show wide gaps best, and scores show them through heavy tails."""
        unit = units_for(np.abs(self.values).max(axis=(1, 2), keepdims=True))
        errors = _GAP_ERRORS + math.log(self.candidates) / 2
        places, gaps = Movement(self.values / unit).places(errors)
        is_new = np.zeros(len(gaps), np.bool_)
        for scores in () if gaps.all() else self.scores:
            other_places, other_gaps = scores.places(errors)
            is_new = (gaps == 0) & (other_gaps > 0)
            places[is_new], gaps[is_new] = other_places[is_new], other_gaps[is_new]
        return places, gaps, is_new

    def _switched(self) -> Indices:
        """The elements of each variable whose chains agree once every draw of it is sorted."""
        found: dict[bool, list[int]] = {False: [], True: []}
        for name in dict.fromkeys(map(_variable, self.spec.named(self.columns))):
            if not 2 <= len(elements := np.array(self.variables[name])) <= _MOST_ELEMENTS:
                continue
            values = self.draws.read(self.span, elements)
            own = self.level[np.isin(self.columns, elements)].slow_share.max()
            if _level(values.sum(axis=0)[None]).slow_share[0] > own / 2:
                continue  # no order changes the sum, so sorting would not mend it
            before, after = _level(values), _level(np.sort(values, axis=0))
            is_slow = before.slow_share > 4 * np.nanmax(after.slow_share, initial=0)
            halves = after.draws.reshape(len(elements), 2 * self.spec.chains, -1)
            agreement = rhat(halves.mean(axis=2).T, halves.var(axis=2).T, halves.shape[2])
            if (is_slow & (before.slow_share > 0.05)).sum() >= 2 and not (agreement > 1.1).any():
                found[bool((values == values.round()).all())] += elements[is_slow].tolist()
        # Whole numbers are likely allocations, which only follow the components.
        return np.sort(np.array(found[False] or found[True], np.intp))

    def _label_switching(self, columns: Indices, places: Indices, followers: Indices) -> Cause:
        names, chains = self.spec.named(columns), _minority(places, None)
        if chains:
            verb = "has" if len(chains) == 1 else "have"
            message = (
                f"{chain_list(chains).capitalize()} {verb} {folded(names)} in "
                f"another order than {self._others(chains)}; sorted, all chains agree."
            )
        else:
            message = (
                f"Within chains, {folded(names)} swap places now and then; sorted, they mix well."
            )
        if others := [n for n in self.spec.named(np.sort(followers)) if not is_log_density(n)]:
            message += f" The same chains differ in {folded(others)}."
        remedy = (
            "The components' labels are arbitrary, so their means are meaningless. Order the "
            "components in the model, or judge only quantities that no label affects."
        )
        finding = Finding(
            kind="label_switching", message=message, remedy=remedy, parameters=names, chains=chains
        )
        return Cause(finding, SURE_FROM if chains else math.inf)

    def _others(self, chains: list[int]) -> str:
        others = sorted(set(range(self.spec.chains)) - set(chains))
        return chain_list(others) if len(others) <= 6 else f"the other {len(others):,}"

    def _density_gap(self, chains: list[int]) -> float:
        """How far the chains' log density is above the others'; 0 if they overlap or have none."""
        if self.density is None or not chains:
            return 0.0
        own, others = self.density[chains], np.delete(self.density, chains, axis=0)
        gap = float(np.median(own) - np.median(others))
        return gap if abs(gap) > max(1.0, np.median(self.density.std(axis=1))) else 0.0

    def _separate_modes(self, apart: Mask, places: Indices, gaps: Array, is_spread: Mask) -> Cause:
        chains = _minority(places[apart], self.density)
        order = np.flatnonzero(apart)[np.lexsort((-gaps[apart], is_spread[apart]))]
        names = self.draws.at_fault(self.columns[order])
        worst = int(np.flatnonzero(self.columns == self.spec.names.index(names[0]))[0])
        # Two modes either side of the others would average to no gap, so quote the furthest.
        main = places[worst, min(set(range(self.spec.chains)) - set(chains))]
        furthest = places[worst] == places[worst, np.abs(places[worst] - main).argmax()]
        own, others = self.values[worst, furthest], self.values[worst, places[worst] == main]
        if is_spread[worst]:
            figures = f"mean deviation {against(_deviation(own), _deviation(others))}"
        else:
            figures = against(float(np.median(own)), float(np.median(others)))
        if len(names) > 1:
            figures = f"{printable(names[0])}: {figures}"
        names = self.draws.at_fault(np.sort(self.columns[apart]))
        one = len(chains) == 1
        message = (
            f"{chain_list(chains).capitalize()} {'sits' if one else 'sit'} apart from "
            f"{self._others(chains)} in {folded(names)} ({figures})"
        )
        gap = self._density_gap(np.flatnonzero(furthest).tolist())
        remedy = (
            "The chains do not cross between these modes, so more draws will not weigh them. "
            "Rule one out by a prior or a constraint, or use a sampler that tempers."
        )
        if self.density is not None:
            message += density_clause(gap)
            if abs(gap) > trap_depth(self.density[~furthest]):
                lone = one and gap < 0
                who = "It is" if lone else "They are" if gap < 0 else "The others are"
                remedy = (
                    f"{who} trapped: more draws will not help. "
                    f"Start {'it' if lone else 'them'} elsewhere."
                )
        widest = float(gaps.max())
        finding = Finding(
            kind="separate_modes",
            message=f"{message}.",
            remedy=remedy,
            parameters=names,
            chains=chains,
            value=widest,
        )
        # A small gap may be a slow component under noise, which takes longer to show itself.
        return Cause(finding, SURE_FROM if widest >= 1 else 4 * SURE_FROM)

    def _moving(self, left: Mask) -> list[Cause]:
        direction, goes_on = self.level.trend(self.members, self.candidates)
        limit = walk_limit(len(self.members), 1)
        wanders = left & (direction == 0) & self.level.diffuses
        if (closes := wanders & self.level.closes).any():
            wanders &= ~closes | self._on_a_ridge()
        stretches = np.where(wanders, self.level.late_stretches, np.inf)
        strict = walk_limit(len(self.members), self.candidates)
        is_climbing = self._is_climbing()
        found = []
        if stretches.min() < strict / (1 if self.draws.count >= SURE_FROM else 2):
            # Beside a clear case, less evidence is enough.
            is_named = left & (direction == 0) & self.level.diffuses
            is_named &= self.level.late_stretches < 1.5 * limit
            if not is_climbing:
                cause = self._unidentified(is_named, float(stretches.min()))
                found.append(Cause(cause.finding) if closes[stretches.argmin()] else cause)
            left &= ~is_named
        if (drifts := left & goes_on).any():
            found.append(self._drift(drifts, direction, is_climbing))
        elif not found:
            direction, goes_on = self.scores[1].trend(self.members, self.candidates)
            if (widens := left & goes_on & (direction > 0) & ~wanders).any():
                found.append(self._widening(widens))
        return found

    def _on_a_ridge(self) -> Mask:
        """Columns that move in lockstep with another, without being a function of it.

        Random walks draw together by chance, so along a ridge that is no sign of a limit.
        """
        related = np.abs(self.level.correlations())
        return np.asarray(((related > _LOCKSTEP) & (related < 1 - 1e-12)).any(axis=0))

    def _is_climbing(self) -> bool:
        """Whether any chain's log density is still clearly rising, as in a transient."""
        if self.density is None:
            return False
        first, middle, last = np.median(self.density.reshape(self.spec.chains, 3, -1), axis=2).T
        noise = self.density.reshape(self.spec.chains, BLOCKS, -1).std(axis=2).mean(axis=1)
        return bool(((last > middle + noise) & (last > first + 5 + 2 * noise)).any())

    def _unidentified(self, is_named: Mask, fewest: float) -> Cause:
        related = np.nan_to_num(self.level.correlations())
        np.fill_diagonal(related, 0)
        is_named = is_named | (np.abs(related[is_named]) > _TOGETHER).any(axis=0)
        names = self.draws.at_fault(np.sort(self.columns[is_named]))
        sampled = self.spec.named(self.columns)
        places = [sampled.index(name) for name in names]
        related = related[places][:, places]
        # Elements of one variable moving together say less than two variables do.
        variables = np.array([*map(_variable, names)])
        is_across = (variables[:, None] != variables) & (np.abs(related) > _TOGETHER)
        strength = np.where(is_across | ~is_across.any(), np.abs(related), 0)
        pair = np.unravel_index(strength.argmax(), related.shape)
        it = "it" if len(names) == 1 else "them"
        message = f"The chains wander in {folded(names)}, with no sign of a limit"
        remedy = (
            f"The data and priors do not pin {it} down, or the sampler is far too slow for {it}. "
            "Add a proper prior or a constraint, or reparameterise."
        )
        if abs(related[pair]) > _TOGETHER:
            one, other = (printable(names[place]) for place in sorted(pair))
            who = "they" if len(names) == 2 else f"{one} and {other}"
            message += f"; {who} move together (correlation {related[pair]:.2f})"
            remedy = (
                "Only a combination of them seems to be identified. Fix one, add a proper prior "
                "or a constraint, or sample that combination instead."
            )
        finding = Finding(
            kind="unidentified",
            message=f"{message}.",
            remedy=remedy,
            parameters=names,
            value=fewest,
        )
        spec = self.spec
        # A stationary chain that looks like this has an autocorrelation time of over a third of
        # its length, and the rule needs this many of those times.
        times = max(spec.least_ess[spec.watched].min() / spec.chains, 1 / (spec.rule.rhat - 1))
        is_sure = fewest < 0.6 * walk_limit(len(self.members), self.candidates)
        final_from = max(4 * SURE_FROM, 2 * spec.rule.draw_budget * 3 / times)
        return Cause(finding, final_from if is_sure else 2 * final_from)

    def _first_and_last(self, chosen: Mask) -> tuple[list[str], Array, Array, str]:
        """The names, and the first of them in the first and last blocks."""
        names = self.draws.at_fault(self.columns[chosen])
        values = self.values[self.columns == self.spec.names.index(names[0])][0]
        width = len(self.span) // BLOCKS
        who = "The chain still moves" if self.spec.chains == 1 else "All chains still move"
        return names, values[:, :width], values[:, -width:], who

    def _drift(self, drifts: Mask, direction: Array, is_climbing: bool) -> Cause:
        names, first, last, who = self._first_and_last(drifts)
        before, now = float(np.median(first)), float(np.median(last))
        way = "one way" if len(set(direction[drifts])) > 1 else "up" if now > before else "down"
        which = f"{printable(names[0])}: " if len(names) > 1 else ""
        message = (
            f"{who} {way} in {folded(names)} ({which}now {against(now, before)} at draw "
            f"{self.span.start:,}){', and the log density is rising' if is_climbing else ''}."
        )
        remedy = (
            "The chains have not reached the posterior yet. Lengthen the warm-up, or start nearer."
            if is_climbing
            else "Either the start was very far out, or the posterior is improper. Check the "
            "priors, and start where the chains have got to."
        )
        return self._drifting(message, remedy, names, is_climbing)

    def _widening(self, widens: Mask) -> Cause:
        names, first, last, _ = self._first_and_last(widens)
        figures = against(_deviation(last), _deviation(first))
        message = (
            f"The spread of {folded(names)} keeps growing (mean deviation now {figures} at draw "
            f"{self.span.start:,})."
        )
        remedy = "The posterior may be improper. Check the priors, above all on scales."
        return self._drifting(message, remedy, names, False)

    def _drifting(self, message: str, remedy: str, names: list[str], is_climbing: bool) -> Cause:
        finding = Finding(kind="drift", message=message, remedy=remedy, parameters=names)
        # A burn-in is at most half of a run, so a transient that ends later cannot be dropped.
        final_from = max(4 * SURE_FROM, self.spec.rule.draw_budget / 2)
        return Cause(finding, math.inf if is_climbing else final_from)


def trap_depth(density: Array) -> float:
    """How far below these (chains, draws) log densities a region must lie to hold no mass."""
    return 5 + float(np.median(density.std(axis=1)))


def _deviation(values: Array) -> float:
    return float(np.abs(values - np.median(values)).mean())


def _minority(places: Indices, density: Array | None) -> list[int]:
    """The chains outside the largest set that share every place; of equals, the higher stays."""
    if not len(places):
        return []
    _, first, cells, sizes = np.unique(
        places, axis=1, return_index=True, return_inverse=True, return_counts=True
    )
    heights = np.zeros(len(sizes))
    if density is not None:
        heights = np.bincount(cells.ravel(), np.median(density, axis=1)) / sizes
        heights = np.where(heights < heights.max() - 1, heights, heights.max())
    return np.flatnonzero(cells.ravel() != np.lexsort((first, -heights, -sizes))[0]).tolist()
