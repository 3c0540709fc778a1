"""One look at the draws so far: the stop rule itself, as docs/stop-rule.md states it."""

from dataclasses import dataclass, field

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.spec import RunSpec
from streamdiag.model.text import listing, printable
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import FEWEST_BLOCKS
from streamdiag.tracking import faults
from streamdiag.tracking.exact_check import ExactCheck, ess_target, exact_ess_target
from streamdiag.tracking.measures import Measure, length_factor
from streamdiag.tracking.running_stats import (
    RunningStats,
    Table,
    classical_figures,
    mixing_figures,
    trend_figures,
)
from streamdiag.tracking.source import Source

_LEVELS = {"trend": 0.016, "slow": 0.011}  # each is shared between the parameters
_EXPLAINED_VALUES = 1 << 21
_SLACK = 2.0  # estimates within this factor of their targets earn an exact check


@dataclass
class Look:
    """The outcome on draws [burn_in, draws)."""

    burn_in: int
    draws: int
    passed: bool = False
    blockers: list[Blocker] = field(default_factory=list)  # complete only in a thorough look
    exact: list[Measure] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)
    rare: list[str] = field(default_factory=list)


class Judge:
    def __init__(self, spec: RunSpec, accumulator: Accumulator, source: Source) -> None:
        self.survey = RunningStats(accumulator, spec.watched, spec.groups)
        self._spec = spec
        self._accumulator = accumulator
        self._source = source
        self._exact = ExactCheck(spec, source)
        self._laggard: Indices | None = None  # the place whose estimates last fell furthest short

    def look(self, dropped: int, *, thorough: bool = False) -> Look:
        """Judge without `dropped` blocks, and keep those too if all the draws also pass."""
        look = self._look(dropped, thorough)
        if look.passed and dropped and (whole := self._look(0, thorough=False)).passed:
            return whole
        return look

    def _look(self, dropped: int, thorough: bool) -> Look:
        accumulator, spec = self._accumulator, self._spec
        look = Look(dropped * accumulator.width, accumulator.count)
        if accumulator.count < FEWEST_BLOCKS or (not thorough and self._still_lags(dropped)):
            return look
        table = self.survey.table(dropped, mixing_figures)
        places, look.blockers = self.judged(table, look.burn_in)
        hopeful = not any(len(m.misses()) for m in self.estimates(table, places, _SLACK))
        worst_first = places[np.argsort(-shortfall(table, spec)[places], kind="stable")]
        self._laggard = None if hopeful else worst_first[:1]
        if not thorough and (look.blockers or not hopeful):
            return look
        look.fixed = self._names(spec.watched[table["fixed"] > 0])
        if not len(places):
            return look

        extra = [classical_figures] if spec.rule.psrf or spec.rule.geweke else []
        table |= self.survey.table(dropped, trend_figures, *extra)
        tests = self.blockers(self.tests(table, places))
        if tests and not thorough:
            return look

        # A look that has failed owes only an explanation, which is exact as far as that is cheap.
        failed = bool(look.blockers or tests or not hopeful)
        each = spec.chains * (look.draws - look.burn_in)
        explained = thorough * min(MOST_BLOCKERS, _EXPLAINED_VALUES // each)
        measured, estimated = np.split(worst_first, [explained if failed else len(places)])
        if len(measured):
            columns = spec.watched[measured]
            look.exact, rare = self._exact.run(columns, look.burn_in, look.draws, explained)
            look.rare = self._names(rare)
        exact = self.blockers(look.exact)
        if not hopeful:
            exact += self.blockers(self.estimates(table, estimated if exact else places))
        look.blockers += exact + tests
        look.passed = not look.blockers
        return look

    def _still_lags(self, dropped: int) -> bool:
        """One parameter far from its targets settles a look, whatever the others do."""
        if self._laggard is None:
            return False
        survey = RunningStats(
            self._accumulator, self._spec.watched[self._laggard], self._spec.groups
        )
        table = survey.table(dropped, mixing_figures)
        return np.isfinite(table["rhat"][0]) and any(
            len(measure.misses()) for measure in self.estimates(table, np.arange(1), _SLACK)
        )

    def settled(self, dropped: int) -> bool:
        """Whether no trend is left once `dropped` blocks go."""
        table = self.survey.table(dropped, mixing_figures, trend_figures)
        places, _ = self.judged(table, dropped * self._accumulator.width)
        return not (table["trend"][places] < _LEVELS["trend"] / max(1, len(places))).any()

    def judged(self, table: Table, burn_in: int) -> tuple[Indices, list[Blocker]]:
        """The places in `table` that have diagnostics, and the blockers among the others."""
        spec = self._spec
        fixed = table["fixed"] > 0
        undefined = np.isin(spec.watched, faults.undefined_columns(self._accumulator, spec.watched))
        bad = self._accumulator.last_non_finite.max(axis=0)[spec.watched] >= burn_in
        places = np.flatnonzero(~(fixed | bad))
        blockers = faults.non_finite(self._accumulator, spec, burn_in)
        idle = self._names(spec.watched[fixed | undefined])
        for name in sorted(set(spec.rule.only).intersection(idle)):
            message = f"only= names {printable(name)}, which never varies. Check the model."
            blockers.append(Blocker(condition="fixed", parameter=name, message=message))
        if not (len(places) or blockers):
            message = f"No watched parameter varies ({listing(idle)}). Check the sampler."
            blockers.append(Blocker(condition="fixed", message=message))
        return places, blockers

    def estimates(self, table: Table, places: Indices, slack: float = 1.0) -> list[Measure]:
        spec, columns = self._spec, self._spec.watched[places]
        rhat = spec.rule.rhat + (slack - 1) * (spec.rule.rhat - 1)
        ess = exact_ess_target(spec) / slack
        if spec.independent < spec.chains:
            # The exact ESS takes chains as independent; only this estimate sees that they are not.
            ess = max(ess, ess_target(spec))
        measures = [
            Measure("rhat", columns, table["rhat"][places], rhat, estimate=True),
            Measure("ess", columns, table["ess"][places], ess, estimate=True),
        ]
        if spec.rule.mcse:
            share = table["ess"][places] ** -0.5
            measures.append(Measure("mcse", columns, share, spec.rule.mcse * slack, estimate=True))
        return measures

    def tests(self, table: Table, places: Indices) -> list[Measure]:
        """The conditions that block summaries settle for good."""
        rule, columns = self._spec.rule, self._spec.watched[places]
        measures = [
            Measure(key, columns, table[key][places], level / max(1, len(places)))
            for key, level in _LEVELS.items()
        ]
        if rule.psrf:
            measures.append(Measure("psrf", columns, table["psrf"][places], rule.psrf))
        if rule.geweke:
            scores = np.abs(table["geweke"][places])
            measures.append(Measure("geweke", columns, scores, rule.geweke))
        return measures

    def cautions(self, burn_in: int, *, transient: bool) -> list[Blocker]:
        """What the sampler itself reports against draws that pass.

        A burn-in that is no clear transient may be a chain's visit to the very region where the
        sampler fails, so the divergences in it still count.
        """
        found = []
        if (flags := self.statistic("divergent__", burn_in * transient)) is not None and (
            count := int((flags > 0).sum())
        ):
            found.append(faults.divergences(count))
        if (energy := self.statistic("energy__", burn_in)) is not None:
            found += faults.low_energy(energy)
        return found

    def statistic(self, name: str, start: int) -> Array | None:
        """A sampler statistic's (chains, draws) from `start` on, if the run has it."""
        if (column := self._spec.statistic(name)) is None:
            return None
        stop = self._accumulator.count
        return self._source.columns(self._spec.chains, start, stop, np.array([column]))[..., 0]

    def blockers(self, measures: list[Measure]) -> list[Blocker]:
        return [blocker for measure in measures for blocker in measure.blockers(self._spec.names)]

    def _names(self, columns: Indices) -> list[str]:
        return [self._spec.names[column] for column in columns]


def shortfall(table: Table, spec: RunSpec) -> Array:
    """How many times longer each column must run, by the running estimates."""
    wanted = max(exact_ess_target(spec), (spec.rule.mcse or 1) ** -2)
    return length_factor(table["ess"], table["rhat"], wanted, spec.rule.rhat)
