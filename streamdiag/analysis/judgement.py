"""Which of some finished draws are kept, and how the rule judges them, in words."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from streamdiag.model.draws import Draws, Figures
from streamdiag.model.errors import InputError
from streamdiag.model.rule import Rule
from streamdiag.model.spec import DrawSpec
from streamdiag.model.text import diagnostic, listing, plural, printable, target
from streamdiag.model.verdict import Blocker
from streamdiag.tracking.check import CheckResult, Measure, RuleCheck, missed
from streamdiag.tracking.faults import unmet_limits
from streamdiag.tracking.running_stats import ArraySource, accumulated

Outcome = Literal["converged", "doubtful", "suspect", "not_converged"]

_TRENDS = {"trend": "early against late draws", "slow": "stretches of the chains"}
_SHORT = 1000  # draws a chain


@dataclass(frozen=True)
class Judgement:
    """`doubtful` draws meet the thresholds but fail a trend test, as healthy ones may by chance."""

    status: Outcome
    sentence: str
    thresholds: list[str]  # how R-hat and ESS stand
    trends: list[str]  # how the two trend tests stand
    blockers: list[Blocker]
    faults: list[Blocker]  # those of the blockers that are no threshold or trend

    def __str__(self) -> str:
        return self.sentence


class KeptDraws:
    """The draws from `burn_in` on of `source`, which ends where the kept draws do."""

    def __init__(self, draws: Draws, burn_in: int | str = "auto", rule: Rule | None = None) -> None:
        """A given `rule` also chooses the parameters. Without one, a run is held to its own."""
        chains = len(draws.values)
        if rule is None:
            own = draws.rule or Rule()
            self.spec = DrawSpec.checked(draws.names, own, draws.groups, chains=chains, warn=False)
        else:
            self.spec = DrawSpec.checked(draws.names, rule, draws.groups, chains=chains)
            draws, self.spec = _watched_alone(draws, self.spec)
        self.source = draws
        if burn_in != "auto":
            self.burn_in = _checked_burn_in(burn_in, draws.values.shape[1])
            self.reason = "as asked" if self.burn_in else ""
        elif verdict := draws.verdict:
            self.source = replace(draws, values=draws.values[:, : verdict.draws])
            self.burn_in, self.reason = verdict.burn_in, "the verdict's range"
        else:
            self.burn_in = self.transient
            self.reason = "a clear transient is dropped" if self.burn_in else ""

    @cached_property
    def check(self) -> RuleCheck:
        chains, draws, columns = self.source.values.shape
        source = ArraySource(self.source.values)
        accumulator = accumulated(source, chains, range(draws), np.arange(columns))
        return RuleCheck(self.spec, accumulator, source)

    @property
    def transient(self) -> int:
        """The length of a clear transient at the start of the chains, or 0."""
        dropped, is_clear = self.check.stats.burn_in()
        return dropped * self.check.accumulator.width if is_clear else 0

    def judge(self, exact: Figures, worst_first: list[int]) -> Judgement:
        """From the exact figures of every column, and the order in which to name them."""
        spec, result = self.spec, self.check.judge(self.burn_in, exact=exact)
        if self.source.rule:  # a run is also held to its rule's least length
            result.faults += unmet_limits(spec, result.draws, 0)
        status, sentence = _conclusion(result, spec, worst_first)
        return Judgement(
            status,
            sentence,
            [_threshold_line(m, spec) for m in result.thresholds] or ["no parameter can be judged"],
            [_trend_line(measure, spec) for measure in result.trends] or ["not run"],
            result.blockers(spec.names),
            result.faults + result.cautions,
        )


def _watched_alone(draws: Draws, spec: DrawSpec) -> tuple[Draws, DrawSpec]:
    if not len(left_out := np.setdiff1d(spec.parameters, spec.watched)):
        return draws, spec
    kept = np.setdiff1d(np.arange(len(draws.names)), left_out)
    draws = replace(draws, values=draws.values[:, :, kept], names=tuple(spec.named(kept)))
    rule = spec.rule.changed(ignore=())
    return draws, DrawSpec.checked(draws.names, rule, draws.groups, chains=spec.chains)


def _checked_burn_in(burn_in: int | str, length: int) -> int:
    try:
        start = int(burn_in) if isinstance(burn_in, str) else operator.index(burn_in)
    except (TypeError, ValueError):
        start = -1
    if not 0 <= start < max(length, 1):
        raise InputError(
            f"The burn-in is {burn_in!r}, and each chain has {length:,} draws. "
            "Give 'auto', or a smaller whole number of draws to drop."
        )
    return start


def _conclusion(result: CheckResult, spec: DrawSpec, worst_first: list[int]) -> tuple[Outcome, str]:
    missing = {int(column) for m in result.thresholds for column in m.columns[m.misses()]}
    if worst := [spec.names[column] for column in worst_first if column in missing]:
        judged = plural(len(result.thresholds[0].columns), "parameter")
        return "not_converged", (
            f"Not converged: {len(worst):,} of {judged} "
            f"{'misses' if len(worst) == 1 else 'miss'} a threshold, worst {listing(worst, 6)}."
        )
    if result.faults:
        return "not_converged", f"Not converged: {result.faults[0]}"
    met = "R-hat and ESS meet their thresholds"
    if result.cautions:
        return (
            "suspect",
            f"Suspect: {met}, but the sampler reports trouble, so the draws may be biased.",
        )
    if missed(result.trends):
        return "doubtful", (
            f"Doubtful: {met}, but a trend test fails; a longer run would tell a drift from chance."
        )
    limits = ["one chain cannot reveal a second mode"] if spec.chains == 1 else []
    if (draws := result.draws - result.burn_in) < _SHORT:
        limits.append(f"{draws:,} draws a chain can hide a slow drift")
    though = f", though {' and '.join(limits)}" if limits else ""
    return "converged", f"Converged: {met} and no trend shows{though}."


def _threshold_line(measure: Measure, spec: DrawSpec) -> str:
    worst, misses = measure.worst(spec.names), len(measure.misses())
    label = f"estimated {worst.label}" if worst.estimate else worst.label
    return (
        f"{label} {'>=' if worst.at_least else '<='} {target(worst.target)} "
        f"{f'fails for {misses:,}' if misses else 'holds'} "
        f"(worst {diagnostic(worst.condition, worst.value)}, {printable(worst.parameter or '')})"
    )


def _trend_line(measure: Measure, spec: DrawSpec) -> str:
    failed = spec.named(measure.columns[measure.misses()])
    outcome = f"fails for {listing(failed, 3)}" if failed else "passes"
    return f"{_TRENDS[measure.condition]}: {outcome}"
