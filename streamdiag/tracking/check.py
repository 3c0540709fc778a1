"""The rule of docs/stop-rule.md on a range of draws, for verdicts, summaries and reports alike."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Figures, Indices
from streamdiag.model.finding import Finding
from streamdiag.model.names import folded
from streamdiag.model.spec import DrawSpec
from streamdiag.model.status import Condition
from streamdiag.model.text import diagnostic, printable, target
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import FEWEST_BLOCKS, SLOTS
from streamdiag.stats.compute import column_chunks, joined
from streamdiag.stats.exact import Exact, halves_first
from streamdiag.stats.pareto import HEAVIEST_TAIL, pareto_k
from streamdiag.tracking import faults
from streamdiag.tracking.draws_so_far import DrawsSoFar, thinned
from streamdiag.tracking.running_stats import (
    RunningStats,
    Source,
    accumulated,
    gelman_geweke_figures,
    mixing_figures,
    trend_figures,
)

TREND_LEVELS = {"trend": 0.016, "slow": 0.011}  # each is shared between the parameters
_SLACK = 2.0  # estimates within this factor of their targets earn an exact check
_EXPLAINED_VALUES = 1 << 21  # the most that are ranked only to explain a failure
_SLAB_VALUES = 1 << 23  # read at once; wide enough to use the pages it touches
_PAIRED_VALUES = 3 << 21  # a longer column is ranked alone, which leaves a core idle
_LARGEST_DRAW_SHARE = 0.05  # of the sum of squares
_FEWEST_TAIL_DRAWS, _TAIL_DRAWS = 1000, 16_384  # over all chains
_LABELS = {
    "rhat": "R-hat",
    "ess": "ESS",
    "ess_bulk": "bulk ESS",
    "ess_tail": "tail ESS",
    "mcse": "MCSE / sd",
    "psrf": "PSRF",
    "geweke": "running Geweke |z|",
    "trend": "trend p-value",
    "slow": "slow-mixing p-value",
}
_MEANINGS = {
    "trend": "Early and late draws of {} differ",
    "slow": "The chains wander or disagree in {}",
}


class Measure(NamedTuple):
    """A figure of every judged parameter beside its target."""

    condition: str
    columns: Indices
    values: Array
    target: float
    estimate: bool = False

    @property
    def at_least(self) -> bool:
        return self.condition.startswith("ess") or self.condition in TREND_LEVELS

    def misses(self) -> Indices:
        """The places that miss the target, worst first. NaN always misses."""
        sign = -1 if self.at_least else 1
        places = np.flatnonzero(~(sign * self.values <= sign * self.target))
        return places[np.argsort(-sign * self.values[places], kind="stable")]

    def factors(self) -> Array:
        """About how many times its present length each column needs to meet a threshold."""
        if self.condition in ("rhat", "psrf"):
            return (self.values - 1) / (self.target - 1)
        return self.target / self.values if self.at_least else (self.values / self.target) ** 2

    def blockers(self, names: Sequence[str]) -> Iterator[Blocker]:
        label = _LABELS[self.condition]
        bound = f"and must be at {'least' if self.at_least else 'most'} {target(self.target)}"
        for place in self.misses()[:MOST_BLOCKERS]:
            name, value = names[self.columns[place]], float(self.values[place])
            shown = "undefined" if np.isnan(value) else diagnostic(self.condition, value)
            shown = f"about {shown}" if self.estimate else shown
            message = f"{label} of {printable(name)} is {shown}, {bound}."
            if meaning := _MEANINGS.get(self.condition):
                message = f"{meaning.format(printable(name))}: the {label} is {shown}, {bound}."
            yield Blocker(
                condition=self.condition,
                parameter=name,
                value=value,
                target=self.target,
                message=message,
            )

    def worst(self, names: Sequence[str]) -> Condition:
        place = self.values.argmin() if self.at_least else self.values.argmax()
        return Condition(
            condition=self.condition,
            label=_LABELS[self.condition],
            parameter=names[self.columns[place]],
            value=float(self.values[place]),
            target=self.target,
            at_least=self.at_least,
            met=not len(self.misses()),
            estimate=self.estimate,
        )


def missed(measures: list[Measure]) -> list[Measure]:
    return [measure for measure in measures if len(measure.misses())]


@dataclass
class CheckResult:
    """How draws [burn_in, draws) stand against the rule."""

    burn_in: int
    draws: int
    faults: list[Blocker] = field(default_factory=list)  # what no threshold measures
    thresholds: list[Measure] = field(default_factory=list)
    trends: list[Measure] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)
    rare: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (self.faults or missed(self.thresholds + self.trends))

    def blockers(self, names: Sequence[str]) -> list[Blocker]:
        misses = [b for measure in self.thresholds + self.trends for b in measure.blockers(names)]
        return self.faults + misses


def length_factor(ess: Array, rhat: Array, spec: DrawSpec) -> Array:
    """About how many times its present length each column needs; NaN where undefined."""
    wanted = max(spec.least_ess, (spec.rule.mcse or 1) ** -2)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.maximum(wanted / ess, (rhat - 1) / (spec.rule.rhat - 1))


class RuleCheck(DrawsSoFar):
    """Judges the draws so far."""

    def __init__(self, spec: DrawSpec, accumulator: Accumulator, source: Source) -> None:
        super().__init__(spec, accumulator, source)
        extra = [gelman_geweke_figures] if spec.rule.psrf or spec.rule.geweke else []
        self._parts = [mixing_figures, trend_figures, *extra]
        # The column that failed last is the likeliest to fail again, so it is tried first.
        self._slowest: Indices | None = None
        self.last_failure = -1

    def may_pass(self, dropped: int) -> bool:
        """Whether the running figures without `dropped` blocks earn an exact check."""
        spec = self.spec
        if self._slowest is not None:
            alone = RunningStats(self.accumulator, spec.watched[self._slowest], spec.groups)
            figures = alone.figures(dropped, mixing_figures)
            if figures["rhat"][0] > 0 and missed(self.estimates(figures, np.arange(1), _SLACK)):
                return False
        figures = self.stats.figures(dropped, mixing_figures)
        places, found = self.judged(figures, dropped * self.accumulator.width)
        far_off = missed(self.estimates(figures, places, _SLACK))
        self._slowest = self.worst_first(figures, places)[:1] if far_off else None
        if found or far_off:
            return False
        figures = self.stats.figures(dropped, *self._parts)
        return not missed(self.classical(figures, places) + self.trends(figures, places))

    def judge(
        self, burn_in: int, *, explain: bool = False, exact: Figures | None = None
    ) -> CheckResult:
        """The rule on every draw from `burn_in` on.

        This ends at the first miss, unless asked to `explain` it by the worst parameters' figures,
        or given the `exact` figures of every column.
        """
        spec, result = self.spec, CheckResult(burn_in, self.accumulator.count)
        if (kept := result.draws - burn_in) < FEWEST_BLOCKS:
            result.faults.append(faults.too_short(kept, FEWEST_BLOCKS))
        if not kept:
            return result
        figures = self._kept_figures(burn_in)
        places, found = self.judged(figures, burn_in)
        result.faults += faults.chain_faults(self.accumulator, spec) + found
        result.fixed = spec.named(spec.watched[figures["fixed"] > 0])
        if kept >= FEWEST_BLOCKS and len(places):
            result.trends = self.trends(figures, places)
            result.thresholds = self.classical(figures, places)
            far_off = missed(self.estimates(figures, places, _SLACK))
        else:
            far_off = []

        columns = spec.watched[self.worst_first(figures, places)]
        explained = min(MOST_BLOCKERS, _EXPLAINED_VALUES // (spec.chains * kept)) if explain else 0
        if exact is not None:
            exact = {key: figure[columns] for key, figure in exact.items()}
        else:
            columns = columns if result.passed and not far_off else columns[:explained]
            columns, exact = self._exact_figures(columns, burn_in, explained)
        measures = self._exact_measures(columns, exact)
        if far_off:  # an estimate is shown only where no exact figure of its kind misses
            shown = {measure.condition.partition("_")[0] for measure in missed(measures)}
            measures += [
                m for m in missed(self.estimates(figures, places)) if m.condition not in shown
            ]
        result.thresholds = measures + result.thresholds
        result.rare = spec.named(np.sort(columns[exact["rare"] > 0]))
        if spec.rule.mcse and result.passed and (heavy := self.heavy_tails(burn_in)):
            result.faults.append(faults.blocker(heavy))
        return result

    def judged(self, figures: Figures, burn_in: int) -> tuple[Indices, list[Blocker]]:
        """The places in `figures` that have diagnostics, and the blockers among the others."""
        spec, fixed = self.spec, figures["fixed"] > 0
        bad = self.accumulator.last_non_finite.max(axis=0)[spec.watched] >= burn_in
        places = np.flatnonzero(~(fixed | bad))
        found = faults.non_finite(self.accumulator, spec, burn_in)
        idle = spec.watched[fixed | self.accumulator.all_nan(spec.watched)]
        return places, found + faults.idle(spec, idle, only_idle=not (len(places) or found))

    def worst_first(self, figures: Figures, places: Indices) -> Indices:
        factors = length_factor(figures["ess"][places], figures["rhat"][places], self.spec)
        return places[np.argsort(-factors, kind="stable")]

    def estimates(self, figures: Figures, places: Indices, slack: float = 1.0) -> list[Measure]:
        """R-hat, ESS and MCSE from the block summaries, against targets eased by `slack`."""
        spec, columns = self.spec, self.spec.watched[places]
        rhat = spec.rule.rhat + (slack - 1) * (spec.rule.rhat - 1)
        ess = spec.least_ess / slack
        if spec.independent < spec.chains:
            # The exact ESS takes chains as independent; only this estimate sees that they are not.
            ess = max(ess, spec.independent_ess)
        measures = [
            Measure("rhat", columns, figures["rhat"][places], rhat, estimate=True),
            Measure("ess", columns, figures["ess"][places], ess, estimate=True),
        ]
        if spec.rule.mcse:
            share = figures["ess"][places] ** -0.5
            measures.append(Measure("mcse", columns, share, spec.rule.mcse * slack, estimate=True))
        return measures

    def trends(self, figures: Figures, places: Indices) -> list[Measure]:
        return [
            Measure(key, self.spec.watched[places], figures[key][places], level / len(places))
            for key, level in TREND_LEVELS.items()
            if len(places)
        ]

    def classical(self, figures: Figures, places: Indices) -> list[Measure]:
        """The PSRF and Geweke's z, where the rule asks for them."""
        limits = {"psrf": self.spec.rule.psrf, "geweke": self.spec.rule.geweke}
        return [
            Measure(key, self.spec.watched[places], np.abs(figures[key][places]), limit)
            for key, limit in limits.items()
            if limit
        ]

    @np.errstate(invalid="ignore", divide="ignore", over="ignore")
    def heavy_tails(self, start: int) -> Finding | None:
        """Tails are fitted only where a single draw holds a real share of the variance."""
        spec, kept = self.spec, range(start, self.count)
        figures = self.stats.figures(self.first_block(start), mixing_figures)
        reach = np.fmax(figures["max"] - figures["mean"], figures["mean"] - figures["min"])
        shares = (reach / figures["sd"]) ** 2 / (spec.chains * len(kept))
        places = np.flatnonzero((shares > _LARGEST_DRAW_SHARE) & (figures["fixed"] == 0))
        if len(kept) * spec.chains < _FEWEST_TAIL_DRAWS or not len(places):
            return None
        columns = spec.watched[places[np.argsort(-shares[places], kind="stable")[:MOST_BLOCKERS]]]
        sample = self.read(thinned(kept, max(16, _TAIL_DRAWS // spec.chains)), columns)
        shapes = np.nan_to_num([pareto_k(values) for values in sample])
        # The heaviest of many estimates is too high by chance.
        limit = (
            HEAVIEST_TAIL + 0.03 * math.log(len(spec.watched) / 8)
            if len(places) > 8
            else HEAVIEST_TAIL
        )
        if not len(order := np.argsort(-shapes, kind="stable")[: (shapes > limit).sum()]):
            return None
        names, its = self.at_fault(columns[order]), "Its" if len(order) == 1 else "Their"
        remedy = f"{its} mean, sd and MCSE mean little; report quantiles instead."
        if spec.rule.mcse:
            remedy += (
                f" No length can meet the mcse: drop it, or add {spec.setting('ignore', names[0])}."
            )
        return Finding(
            kind="heavy_tails",
            message=f"The tails of {folded(names)} are very heavy (Pareto k {shapes.max():.2f}).",
            remedy=remedy,
            parameters=names,
            value=float(shapes.max()),
        )

    def _kept_figures(self, burn_in: int) -> Figures:
        """The kept draws are cut into blocks afresh, so that they are judged the same alone."""
        if not burn_in:
            return self.stats.figures(0, *self._parts)
        spec, kept = self.spec, range(burn_in, self.accumulator.count)

        def of(slab: slice) -> Figures:
            columns = spec.watched[slab]
            accumulator = accumulated(self.source, spec.chains, kept, columns)
            stats = RunningStats(accumulator, np.arange(len(columns)), spec.groups)
            return stats.figures(0, *self._parts)

        slabs = column_chunks(len(spec.watched), 4 * SLOTS * spec.chains, _SLAB_VALUES)
        return joined([of(slab) for slab in slabs])

    def _exact_figures(
        self, worst_first: Indices, burn_in: int, at_least: int
    ) -> tuple[Indices, Figures]:
        """Measure columns until one fails and `at_least` are done, or until none is left."""
        spec, draws = self.spec, self.accumulator.count
        exact = Exact(spec.chains, draws - burn_in, spec.groups)
        with_mcse = spec.rule.mcse is not None
        done, parts, failed = [worst_first[:0]], [exact.of(np.empty((spec.chains, 0, 0)))], False
        for slab in self._slabs(worst_first, spec.chains * (draws - burn_in), at_least):
            read = partial(self.source.columns, spec.chains, burn_in, draws, slab)
            done.append(slab)
            if len(slab) == 1:  # a long column's first copy is let go before it is ranked
                parts.append(exact.of_rows(halves_first(read()), with_mcse=with_mcse))
            else:
                parts.append(exact.of(read(), with_mcse=with_mcse))
            for measure in missed(self._exact_measures(slab, parts[-1])):
                self.last_failure, failed = measure.columns[measure.misses()[0]], True
            if failed and sum(map(len, done)) >= at_least:
                break
        return np.concatenate(done), joined(parts)

    def _slabs(self, worst_first: Indices, each: int, at_least: int) -> Iterator[Indices]:
        """Ever more of the worst columns; then the rest in stored order, which reads faster."""
        order = worst_first[np.argsort(worst_first != self.last_failure, kind="stable")]
        widest = max(2 if each <= _PAIRED_VALUES else 1, _SLAB_VALUES // each)
        for part in np.split(order, [max(cut, at_least) for cut in (1, 5, 17, 33)]):
            part = np.sort(part)
            yield from (part[first : first + widest] for first in range(0, len(part), widest))

    def _exact_measures(self, columns: Indices, exact: Figures) -> list[Measure]:
        rule, ess, tail = self.spec.rule, self.spec.least_ess, exact["ess_either_tail"]
        has_tail = ~np.isnan(tail)  # a binary parameter has none, and is not held to one
        measures = [
            Measure("rhat", columns, exact["rhat"], rule.rhat),
            Measure("ess_bulk", columns, exact["ess_bulk"], ess),
            Measure("ess_tail", columns[has_tail], tail[has_tail], ess),
        ]
        if rule.mcse is not None:
            measures.append(Measure("mcse", columns, exact["ess_mean"] ** -0.5, rule.mcse))
        return [measure for measure in measures if len(measure.columns)]
