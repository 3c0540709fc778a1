"""A tracker's running figures, for people to watch. They play no part in the verdict."""

from dataclasses import dataclass

import numpy as np

from streamdiag.model.draws import Array
from streamdiag.model.status import Condition, Milestone, RuleProgress
from streamdiag.stats.checkpoints import FEWEST_BLOCKS
from streamdiag.stats.energy import ebfmi
from streamdiag.tracking import faults
from streamdiag.tracking.judge import shortfall
from streamdiag.tracking.running_stats import (
    RunningStats,
    Table,
    classical_figures,
    mixing_figures,
    moment_figures,
    trend_figures,
)
from streamdiag.tracking.tracker import Tracker, too_short

_ENERGY_WINDOW = 4096  # draws; keeps the cost of a look flat
_MILESTONE_GROWTH = 1.05


@dataclass(frozen=True)
class Running:
    standing: RuleProgress
    table: Table  # a column for each of `spec.parameters`
    chains: Table  # acceptance, divergences and ebfmi; NaN where the sampler does not say


def running_figures(tracker: Tracker, history: list[Milestone], burn_in: int | None) -> Running:
    """The figures as they stand; without `burn_in`, the rule's choice of it is left out."""
    spec, accumulator, judge = tracker.spec, tracker.accumulator, tracker.judge
    dropped = judge.survey.burn_in()[0] if burn_in is None else burn_in // accumulator.width
    burn_in, count = dropped * accumulator.width, accumulator.count
    parts = mixing_figures, trend_figures, classical_figures, moment_figures
    table = RunningStats(accumulator, spec.parameters, spec.groups).table(dropped, *parts)
    table["shortfall"] = shortfall(table, spec)
    table["undefined"] = np.isin(
        spec.parameters, faults.undefined_columns(accumulator, spec.parameters)
    ).astype(float)
    table["watched"] = (watching := np.isin(spec.parameters, spec.watched)).astype(float)
    watched = {key: figure[..., watching] for key, figure in table.items()}

    places, blockers = judge.judged(watched, burn_in)
    least = max(spec.rule.min_draws, FEWEST_BLOCKS)
    conditions = [
        Condition(
            condition="min_draws",
            label="draws a chain",
            value=count,
            target=least,
            at_least=True,
            met=count >= least,
        )
    ]
    if count < FEWEST_BLOCKS:
        standing = RuleProgress(
            judged=count, conditions=conditions, blockers=[too_short(count, least)]
        )
        return Running(standing, table, _chain_figures(tracker, dropped))

    blockers = [*tracker.alarms.standing, *blockers]
    needed = None
    if len(places):
        measures = judge.estimates(watched, places)
        look = tracker.last_look
        # Estimates can pass while the exact figures, which decide, do not.
        if look and look.exact and not (judge.blockers(measures) and not look.passed):
            measures = [measure for measure in look.exact if len(measure.values)]
        measures += judge.tests(watched, places)
        conditions += [measure.worst(spec.names) for measure in measures]
        factor = watched["shortfall"][places].max()
        if not blockers and np.isfinite(factor):
            needed = max(least, round(burn_in + (count - burn_in) * max(factor, 1.05)))
        blockers += judge.blockers(measures)
        if not history or count >= _MILESTONE_GROWTH * history[-1].draws:
            worst = {key: watched[key][places].max() for key in ("rhat", "psrf", "psrf_upper")}
            history = [*history, Milestone(draws=count, ess=watched["ess"][places].min(), **worst)]
    standing = RuleProgress(
        burn_in=burn_in,
        judged=count,
        draws_needed=needed,
        conditions=conditions,
        blockers=blockers + [too_short(count, least)] * (count < least),
        history=history,
    )
    return Running(standing, table, _chain_figures(tracker, dropped))


def _chain_figures(tracker: Tracker, dropped: int) -> Table:
    spec, accumulator = tracker.spec, tracker.accumulator
    unknown: Array = np.full(spec.chains, np.nan)
    acceptance = accumulator.move_rate(dropped)
    if (column := spec.statistic("accept_stat__")) is not None:
        acceptance = accumulator.blocks(np.array([column]))[dropped:].chain_means[:, 0]
    start = max(dropped * accumulator.width, accumulator.count - _ENERGY_WINDOW)
    energy = tracker.judge.statistic("energy__", start)
    reported = spec.statistic("divergent__") is not None
    return {
        "acceptance": acceptance,
        "divergences": tracker.alarms.divergences.astype(float) if reported else unknown,
        "ebfmi": unknown if energy is None else ebfmi(energy),
    }
