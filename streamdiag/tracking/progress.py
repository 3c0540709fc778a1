"""A tracker's running figures, for people to watch. They play no part in the verdict."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Figures
from streamdiag.model.status import Condition, Milestone, RuleProgress
from streamdiag.model.text import short_count
from streamdiag.model.verdict import Blocker, too_short
from streamdiag.stats.checkpoints import FEWEST_BLOCKS
from streamdiag.tracking.check import CheckResult, length_factor
from streamdiag.tracking.diagnosis import Diagnosis, draws_needed, energy_start
from streamdiag.tracking.measures import missed
from streamdiag.tracking.running_stats import (
    RunningStats,
    chain_moment_figures,
    gelman_geweke_figures,
    mixing_figures,
    trend_figures,
)
from streamdiag.tracking.tracker import Tracker

_MILESTONE_GROWTH = 1.05


class RunningFigures(NamedTuple):
    progress: RuleProgress
    parameters: Figures  # a column for each of `spec.parameters`
    chains: Figures  # acceptance, divergences and ebfmi; NaN where the sampler does not say


def running_figures(
    tracker: Tracker, history: list[Milestone], burn_in: int | None
) -> RunningFigures:
    """The figures as they stand; without `burn_in`, the rule's choice of it is left out."""
    spec, accumulator, check = tracker.spec, tracker.accumulator, tracker.check
    dropped = check.stats.burn_in()[0] if burn_in is None else burn_in // accumulator.width
    parts = mixing_figures, trend_figures, gelman_geweke_figures, chain_moment_figures
    stats = check.stats
    if len(spec.watched) < len(spec.parameters):
        stats = RunningStats(accumulator, spec.parameters, spec.groups)
    figures = stats.figures(dropped, *parts)
    figures["shortfall"] = length_factor(figures, spec, spec.parameters)
    figures["undefined"] = accumulator.all_nan(spec.parameters).astype(float)
    figures["watched"] = (watching := np.isin(spec.parameters, spec.watched)).astype(float)
    watched = {key: figure[..., watching] for key, figure in figures.items()}
    progress = _progress(tracker, watched, dropped * accumulator.width, history)
    if burn_in is None:
        progress = _with_findings(progress, tracker)
    else:  # the run is over, and its verdict has the findings
        progress = _as_judged(progress, tracker, burn_in)
    start = energy_start(check, progress.burn_in) if burn_in is None else burn_in
    return RunningFigures(progress, figures, _chain_figures(tracker, dropped, start))


def _with_findings(progress: RuleProgress, tracker: Tracker) -> RuleProgress:
    diagnosis = Diagnosis(tracker.check)
    findings = [tracker.refuted] if tracker.refuted else []
    update: dict[str, object] = {"findings": findings + diagnosis.findings}
    if not diagnosis.is_progressing:
        update |= {"progressing": False, "draws_needed": None}
    return progress.model_copy(update=update)


def _as_judged(progress: RuleProgress, tracker: Tracker, burn_in: int) -> RuleProgress:
    """With the figures that the verdict states, in place of estimates of them."""
    result = tracker.last_check if tracker.verdict else None
    result = result or tracker.check.judge(burn_in, explain=True)
    measures = result.thresholds + result.trends
    conditions = [progress.conditions[0], *(each.worst(tracker.spec.names) for each in measures)]
    return progress.model_copy(update={"conditions": conditions, "final": True})


def _progress(
    tracker: Tracker, figures: Figures, burn_in: int, history: list[Milestone]
) -> RuleProgress:
    spec, check, count = tracker.spec, tracker.check, tracker.accumulator.count
    least = _least_draws(tracker)
    length = Condition(
        condition="min_draws",
        label="draws a chain",
        value=count,
        target=least,
        at_least=True,
        met=count >= least,
    )
    short = [] if length.met else [too_short(count, least)]
    if count < FEWEST_BLOCKS:
        return RuleProgress(judged=count, conditions=[length], blockers=short)

    places, blockers = check.judged(figures, burn_in)
    blockers, needed, measures = tracker.chain_faults + blockers, None, []
    exact: list[Condition] = []
    exact_misses: list[Blocker] = []
    if len(places):
        measures = check.estimates(figures, places)
        # Estimates can pass while the exact figures, which decide, do not.
        last = tracker.last_check
        if last and last.thresholds and (last.passed or not missed(measures)):
            measures, (exact, exact_misses) = [], _last_exact_check(last, spec.names)
        else:
            measures += check.classical(figures, places)
        measures = measures + check.trends(figures, places)
        factor = float(figures["shortfall"][places].max())
        if last and len(spec.precise) and not last.passed:  # no estimate knows a quantile's error
            factor = last.length_factor * (last.draws - last.burn_in) / (count - burn_in)
        if not blockers and np.isfinite(factor):
            needed = max(draws_needed(check, burn_in, factor), least)
        if not history or count >= _MILESTONE_GROWTH * history[-1].draws:
            worst = {key: figures[key][places].max() for key in ("rhat", "psrf", "psrf_upper")}
            history = [*history, Milestone(draws=count, ess=figures["ess"][places].min(), **worst)]
    misses = [blocker for measure in measures for blocker in measure.blockers(spec.names)]
    return RuleProgress(
        burn_in=burn_in,
        judged=count,
        draws_needed=needed,
        conditions=[length, *exact, *(measure.worst(spec.names) for measure in measures)],
        blockers=blockers + exact_misses + misses + short,
        history=history,
    )


def _least_draws(tracker: Tracker) -> int:
    """Divergences, or a warm-up that is unlike the later draws, put off the stop to `min_draws`."""
    waits = tracker.doubts_warmup or tracker.check.divergent().size
    if tracker.verdict and tracker.verdict.passed:
        waits = False
    return max(tracker.spec.rule.min_draws if waits else tracker.least_draws, FEWEST_BLOCKS)


def _last_exact_check(
    result: CheckResult, names: Sequence[str]
) -> tuple[list[Condition], list[Blocker]]:
    """Its labels say when it was, which sets them apart from the running figures."""
    conditions = [measure.worst(names) for measure in result.thresholds]
    blockers = [blocker for measure in result.thresholds for blocker in measure.blockers(names)]
    at, when = f"at {short_count(result.draws)}", f"(exact, at {result.draws:,} draws)."
    return (
        [each.model_copy(update={"label": f"{each.label} {at}"}) for each in conditions],
        [each.model_copy(update={"message": f"{each.message[:-1]} {when}"}) for each in blockers],
    )


def _chain_figures(tracker: Tracker, dropped: int, energy_from: int) -> Figures:
    spec, accumulator = tracker.spec, tracker.accumulator
    unknown: Array = np.full(spec.chains, np.nan)
    acceptance = accumulator.move_rate(dropped)
    if (column := spec.statistic("accept_stat__")) is not None:
        acceptance = accumulator.blocks(np.array([column]), dropped).chain_means[:, 0]
    energy = tracker.check.energy_fractions(energy_from)
    diverged = np.bincount(tracker.check.divergent()[0], minlength=spec.chains)
    reported = spec.statistic("divergent__") is not None
    return {
        "acceptance": acceptance,
        "divergences": diverged.astype(float) if reported else unknown,
        "ebfmi": unknown if energy is None else energy,
    }
