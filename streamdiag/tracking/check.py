"""The rule of docs/stop-rule.md on a range of draws, for verdicts, summaries and reports alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from streamdiag.model.draws import Array, Figures, Indices
from streamdiag.model.spec import DrawSpec
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker, too_short
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import FEWEST_BLOCKS, SLOTS
from streamdiag.stats.compute import LONG, column_chunks, joined
from streamdiag.stats.exact import Exact
from streamdiag.stats.normal import normal_quantile_error
from streamdiag.stats.precision import MARGIN, least_tail_ess, quantile_key
from streamdiag.tracking import faults
from streamdiag.tracking.draws_so_far import DrawsSoFar
from streamdiag.tracking.heavy_tails import Tails, heavy_tails, largest_shares, tails_of_precise
from streamdiag.tracking.measures import TREND_LEVELS, Measure, missed, where_targeted
from streamdiag.tracking.running_stats import (
    RunningStats,
    Source,
    accumulated,
    gelman_geweke_figures,
    mixing_figures,
    trend_figures,
)

_ESTIMATED_FROM = ("rhat", "ess", "mean", "sd", "min", "max", "fixed")
_SLACK = 2.0  # estimates within this factor of their targets earn an exact check
_EXPLAINED_VALUES = 1 << 21  # the most that are ranked only to explain a failure
_SLAB_VALUES = 1 << 23  # read at once; wide enough to use the pages it touches
_PAIRED_VALUES = 3 << 21  # a longer column is ranked alone, which leaves a core idle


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

    @property
    def length_factor(self) -> float:
        """About how many times its length the range needs to meet the thresholds that it misses."""
        factors = [np.nan_to_num(each.factors()).max() for each in missed(self.thresholds)]
        return float(max(factors, default=1))

    def blockers(self, names: Sequence[str]) -> list[Blocker]:
        misses = [b for measure in self.thresholds + self.trends for b in measure.blockers(names)]
        return self.faults + misses


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def length_factor(figures: Figures, spec: DrawSpec, columns: Indices) -> Array:
    """About how many times its length each column needs, by its `ess`, `rhat` and `sd`.

    It is NaN where undefined. The error of a quantile is taken to be that of a normal one.
    """
    wanted = spec.least_ess[columns]
    if len(spec.precise):
        within, mcse = (spec.targets[setting][columns] for setting in ("within", "mcse"))
        share = np.fmin(mcse, within / (MARGIN * figures["sd"]))
        error = max(map(normal_quantile_error, spec.rule.quantiles), default=1)
        wanted = np.fmax(wanted, (error / share) ** 2)
    return np.maximum(wanted / figures["ess"], (figures["rhat"] - 1) / (spec.rule.rhat - 1))


class RuleCheck(DrawsSoFar):
    """Judges the draws so far."""

    def __init__(
        self, spec: DrawSpec, accumulator: Accumulator, source: Source, strictness: float = 1
    ) -> None:
        """The levels of the trend tests are multiplied by `strictness`."""
        super().__init__(spec, accumulator, source)
        self._levels = {key: strictness * level for key, level in TREND_LEVELS.items()}
        extra = [gelman_geweke_figures] if spec.rule.psrf or spec.rule.geweke else []
        self._parts = [mixing_figures, trend_figures, *extra]
        # The column that failed last is the likeliest to fail again, so it is tried first.
        self._slowest: Indices | None = None
        self.last_failure = -1

    def may_pass(self, dropped: int) -> bool:
        """Whether the running figures without `dropped` blocks earn an exact check."""
        spec = self.spec
        if self._slowest is not None:
            alone = RunningStats(self.accumulator, self._slowest, spec.groups)
            figures = alone.figures(dropped, mixing_figures)
            if figures["rhat"][0] > 0 and missed(self._estimates(figures, self._slowest, _SLACK)):
                return False
        figures = self.stats.figures(dropped, mixing_figures)
        places, found = self.judged(figures, dropped * self.accumulator.width)
        far_off = missed(self.estimates(figures, places, _SLACK))
        self._slowest = None
        if far_off:
            worst = max(far_off, key=lambda measure: np.nan_to_num(measure.factors()).max())
            self._slowest = worst.columns[worst.misses()[:1]]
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
            result.faults.append(too_short(kept, FEWEST_BLOCKS))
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

        tails = tails_of_precise(self, burn_in) if len(spec.precise) else None
        needs_mean = tails and len(tails.heavy) and not spec.rule.quantiles
        if needs_mean and (heavy := heavy_tails(self, burn_in)):
            result.faults.append(faults.blocker(heavy))
        columns = spec.watched[self.worst_first(figures, places)]
        explained = min(MOST_BLOCKERS, _EXPLAINED_VALUES // (spec.chains * kept)) if explain else 0
        if exact is not None:
            exact = {key: figure[columns] for key, figure in exact.items()}
        else:
            columns = columns if result.passed and not far_off else columns[:explained]
            columns, exact = self._exact_figures(columns, burn_in, explained, tails)
        measures = self._exact_measures(columns, exact, tails)
        if far_off:  # an estimate is shown only where no exact figure of its kind misses
            shown = {measure.condition.partition("_")[0] for measure in missed(measures)}
            measures += [
                m for m in missed(self.estimates(figures, places)) if m.condition not in shown
            ]
        result.thresholds = measures + result.thresholds
        result.rare = spec.named(np.sort(columns[exact["rare"] > 0]))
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
        factors = length_factor(figures, self.spec, self.spec.watched)[places]
        return places[np.argsort(-factors, kind="stable")]

    def estimates(self, figures: Figures, places: Indices, slack: float = 1.0) -> list[Measure]:
        """R-hat, ESS and precision from the block summaries, against targets eased by `slack`."""
        chosen = {key: figures[key][places] for key in _ESTIMATED_FROM}
        return self._estimates(chosen, self.spec.watched[places], slack)

    def _estimates(self, figures: Figures, columns: Indices, slack: float) -> list[Measure]:
        spec = self.spec
        rhat = spec.rule.rhat + (slack - 1) * (spec.rule.rhat - 1)
        ess = spec.least_ess[columns] / slack
        if spec.independent < spec.chains:
            # The exact ESS takes chains as independent; only this estimate sees that they are not.
            ess = np.maximum(ess, spec.independent_ess[columns])
        measures = [
            Measure("rhat", columns, figures["rhat"], rhat, estimate=True),
            Measure("ess", columns, figures["ess"], ess, estimate=True),
        ]
        if not len(spec.precise):
            return measures
        mcse, within = (slack * spec.targets[setting][columns] for setting in ("mcse", "within"))
        if spec.rule.quantiles:  # which can pass though a heavy tail leaves the mean unknown
            may_be_heavy = largest_shares(figures, figures["ess"]) > 0
            mcse[may_be_heavy] = within[may_be_heavy] = np.inf
        share = figures["ess"] ** -0.5
        return [
            *measures,
            *where_targeted("mcse", columns, share, mcse, estimate=True),
            *where_targeted(
                "within", columns, MARGIN * share * figures["sd"], within, estimate=True
            ),
        ]

    def trends(self, figures: Figures, places: Indices) -> list[Measure]:
        return [
            Measure(key, self.spec.watched[places], figures[key][places], level / len(places))
            for key, level in self._levels.items()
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
        self, worst_first: Indices, burn_in: int, at_least: int, tails: Tails | None
    ) -> tuple[Indices, Figures]:
        """Measure columns until one fails and `at_least` are done, or until none is left."""
        spec, draws = self.spec, self.accumulator.count
        exact = Exact(spec.chains, draws - burn_in, spec.groups, spec.rule.quantiles)
        read = self.source.series_reader(spec.chains, range(burn_in, draws))
        measured = partial(exact.of_columns, read, with_mcse=tails is not None)
        done, parts, failed = [worst_first[:0]], [measured(worst_first[:0])], False
        for slab in self._slabs(worst_first, spec.chains * (draws - burn_in), at_least):
            done.append(slab)
            parts.append(measured(slab))
            for measure in missed(self._exact_measures(slab, parts[-1], tails)):
                self.last_failure, failed = measure.columns[measure.misses()[0]], True
            if failed and sum(map(len, done)) >= at_least:
                break
        return np.concatenate(done), joined(parts)

    def _slabs(self, worst_first: Indices, each: int, at_least: int) -> Iterator[Indices]:
        """Ever more of the worst columns; then the rest in stored order, which reads faster."""
        order = worst_first[np.argsort(worst_first != self.last_failure, kind="stable")]
        widest = max(2 if each <= _PAIRED_VALUES else 1, _SLAB_VALUES // each)
        fewest = min(2, widest) if each > LONG else 1  # a second core would idle for long
        for part in np.split(order, [max(fewest + more, at_least) for more in (0, 4, 16, 32)]):
            part = np.sort(part)
            yield from (part[first : first + widest] for first in range(0, len(part), widest))

    def _exact_measures(
        self, columns: Indices, exact: Figures, tails: Tails | None
    ) -> list[Measure]:
        ess, tail = self.spec.least_ess[columns], exact["ess_either_tail"]
        has_tail = ~np.isnan(tail)  # a binary parameter has none, and is not held to one
        of_tail = ess
        if least := least_tail_ess(self.spec.rule.quantiles):
            of_tail = np.where(np.isin(columns, self.spec.precise), np.maximum(ess, least), ess)
        measures = [
            Measure("rhat", columns, exact["rhat"], self.spec.rule.rhat),
            Measure("ess_bulk", columns, exact["ess_bulk"], ess),
            Measure("ess_tail", columns[has_tail], tail[has_tail], of_tail[has_tail]),
            *(self._precision_measures(columns, exact, tails) if tails else ()),
        ]
        return [measure for measure in measures if len(measure.columns)]

    @np.errstate(invalid="ignore", divide="ignore")
    def _precision_measures(self, columns: Indices, exact: Figures, tails: Tails) -> list[Measure]:
        """A heavy-tailed parameter has no mean to measure, and its `spread` stands for its sd."""
        mcse, within = (self.spec.targets[setting][columns] for setting in ("mcse", "within"))
        is_heavy = np.isin(columns, tails.heavy)
        margin = MARGIN * exact["mcse_mean"]
        is_unclear = np.isin(tails.columns, columns[~is_heavy]) & (tails.shapes > tails.limit)
        measures = [
            *where_targeted(
                "mcse", columns, exact["ess_mean"] ** -0.5, np.where(is_heavy, np.inf, mcse)
            ),
            *where_targeted("within", columns, margin, np.where(is_heavy, np.inf, within)),
            Measure("pareto_k", tails.columns[is_unclear], tails.shapes[is_unclear], tails.limit),
        ]
        for key in map(quantile_key, self.spec.rule.quantiles):
            margin, sd = exact[f"margin_{key}"], np.where(is_heavy, exact["spread"], exact["sd"])
            share = np.where(margin == 0, 0, margin / MARGIN / sd)
            measures += where_targeted(f"mcse_{key}", columns, share, mcse)
            measures += where_targeted(f"within_{key}", columns, margin, within)
        return measures
