"""Which of some finished draws are kept, and how the rule judges them, in words."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from streamdiag.model.draws import Draws, Figures
from streamdiag.model.errors import InputError
from streamdiag.model.finding import Finding
from streamdiag.model.names import UNJUDGED_DENSITY, folded, log_density
from streamdiag.model.rule import Rule
from streamdiag.model.spec import INTERFACE, DrawSpec
from streamdiag.model.text import diagnostic, listing, plural, printable, rounded, target
from streamdiag.model.verdict import Blocker, unexplained
from streamdiag.tracking import faults
from streamdiag.tracking.check import CheckResult, RuleCheck
from streamdiag.tracking.diagnosis import Diagnosis
from streamdiag.tracking.measures import Measure, missed
from streamdiag.tracking.refutation import refutation
from streamdiag.tracking.running_stats import SPAN_VALUES, ArraySource, accumulated

Outcome = Literal["converged", "doubtful", "suspect", "not_converged"]

_TRENDS = {"trend": "early against late draws", "slow": "stretches of the chains"}
_DOUBTS = {
    "refuted": "later draws contradict these",
    "lost_mode": "a chain stayed in a region that the later draws never reach",
    "divergences": "there are divergences, so the draws may be biased",
    "low_energy": "E-BFMI is low, so the draws may be biased",
}
_SHORT = 1000  # draws a chain
_MOST_FORETOLD = 1e9  # times the present length


@dataclass(frozen=True)
class Judgement:
    """`doubtful` draws meet the thresholds but fail a trend test, as healthy ones may by chance."""

    status: Outcome
    sentence: str
    thresholds: list[str]  # how R-hat and ESS stand
    trends: list[str]  # how the two trend tests stand
    checks: list[tuple[str, bool]]  # the same in sentences, each with whether it is met
    faults: list[Blocker]  # those of the blockers that are no threshold, trend or finding
    findings: list[Finding]
    missed: dict[str, list[str]]  # the parameters that miss each threshold, by its condition
    more_draws: int | None  # a chain, that should meet the thresholds; None if length is no cure
    _result: CheckResult = field(repr=False, compare=False)
    _names: tuple[str, ...] = field(repr=False)

    @cached_property
    def blockers(self) -> list[Blocker]:
        """A sentence for each miss, worded only when asked for."""
        return self._result.blockers(self._names) + faults.blockers(self.findings)

    def __str__(self) -> str:
        return self.sentence


class KeptDraws:
    """The draws from `burn_in` on of `source`, which ends where the kept draws do."""

    def __init__(
        self,
        draws: Draws,
        burn_in: int | str = "auto",
        rule: Rule | None = None,
        until: int | str | None = None,
    ) -> None:
        """A given `rule` also chooses the parameters. Without one, a run is held to its own."""
        fields = {"chains": len(draws.values), "max_treedepth": draws.max_treedepth}
        own = rule or draws.rule or Rule()
        self.spec = DrawSpec.checked(draws.names, own, draws.groups, warn=bool(rule), **fields)
        if rule:
            draws, self.spec = _watched_alone(draws, self.spec)
        self.stored, verdict = draws, draws.verdict
        self.source = replace(draws, values=draws.values[:, : end_of(draws, until)])
        if burn_in != "auto":
            self.burn_in = _checked_burn_in(burn_in, self.source.values.shape[1])
            self.reason = "as asked" if self.burn_in else ""
        elif verdict and verdict.draws == self.source.values.shape[1]:
            self.burn_in, self.reason = verdict.burn_in, "the verdict's range"
        else:
            self.burn_in = self.transient
            self.reason = "a clear transient is dropped" if self.burn_in else ""

    @property
    def remarks(self) -> list[str]:
        """What a reader cut or noticed, and the draws that lie past those kept."""
        return [*self.source.notes, *left_out(self.stored, self.source.values.shape[1])]

    @cached_property
    def check(self) -> RuleCheck:
        chains, draws, columns = self.source.values.shape
        source = ArraySource(self.source.values)
        needs_no_copy = self.source.values.flags.carray
        span = self.source.values.size if needs_no_copy else SPAN_VALUES
        accumulator = accumulated(source, chains, range(draws), np.arange(columns), span)
        return RuleCheck(self.spec, accumulator, source)

    @property
    def transient(self) -> int:
        """The length of a clear transient at the start of the chains, or 0."""
        dropped, is_clear = self.check.stats.burn_in()
        return dropped * self.check.accumulator.width if is_clear else 0

    def judge(self, exact: Figures, worst_first: list[int]) -> Judgement:
        """From the exact figures of every column, and the order in which to name them."""
        spec, result = self.spec, self.check.judge(self.burn_in, exact=exact)
        # A run is also held to its rule's least length.
        if self.source.rule and not self._counts_warmup:
            result.faults += faults.unmet_limits(spec, result.draws, 0)
        diagnosis = Diagnosis(self.check, result)
        findings = diagnosis.findings
        kept, stored = range(self.burn_in, result.draws), self.stored.values
        if result.passed and (
            refuted := refutation(spec, ArraySource(stored), kept, len(stored[0]))
        ):
            findings = [refuted, *findings]
        status, sentence = _conclusion(result, spec, worst_first, findings, self._counts_warmup)
        if more := self._more_draws(result, diagnosis):
            sentence += f" Each chain needs about {more:,} more draws."
        parts = [part for each in result.thresholds for part in _by_target(each, spec)]
        thresholds = [(_threshold_line(part, spec, scope), part.is_met) for part, scope in parts]
        thresholds = thresholds or [("no parameter can be judged", False)]
        trends = [(_trend_line(measure, spec), measure.is_met) for measure in result.trends]
        tests = [(f"Trend test on {line}", is_met) for line, is_met in trends]
        return Judgement(
            status,
            sentence,
            [line for line, _ in thresholds],
            [line for line, _ in trends] or ["not run"],
            thresholds + (tests or [("The trend tests were not run", False)]),
            unexplained(result.faults, findings),
            findings,
            {m.condition: spec.named(m.columns[m.misses()]) for m in missed(result.thresholds)},
            more,
            result,
            spec.names,
        )

    @property
    def _counts_warmup(self) -> bool:
        """Whether the run passed before `min_draws`, since the end of its warm-up counted."""
        rule, verdict = self.source.rule, self.source.verdict
        if not (rule and rule.count_warmup and self.spec.rule.count_warmup and verdict):
            return False
        is_early = verdict.passed and verdict.draws < rule.min_draws
        return is_early and verdict.draws <= self.source.values.shape[1]

    def _more_draws(self, result: CheckResult, diagnosis: Diagnosis) -> int | None:
        """A forecast, unless something other than the length is at fault."""
        found = {finding.kind: finding for finding in diagnosis.findings}
        has_neck = "divergences" in found and found["divergences"].parameters
        is_broken = any(fault.condition != "min_draws" for fault in result.faults)
        if has_neck or is_broken or found.keys() & {"label_switching", "lost_mode"}:
            return None
        if not (diagnosis.is_progressing and 1 < result.length_factor < _MOST_FORETOLD):
            return None
        if (slow := found.get("slow_mixing")) and slow.value:
            return rounded(slow.value - result.draws)
        if self.transient > self.burn_in:
            return None
        return rounded((result.draws - self.burn_in) * max(result.length_factor - 1, 0.05))


def _watched_alone(draws: Draws, spec: DrawSpec) -> tuple[Draws, DrawSpec]:
    if not len(left_out := np.setdiff1d(spec.parameters, spec.watched)):
        return draws, spec
    density = log_density(draws.names)
    kept = np.setdiff1d(np.arange(len(draws.names)), left_out)
    names, values = tuple(spec.named(kept)), draws.values[:, :, kept]
    if density and density[0] in left_out:  # the findings still need it, as a statistic
        column, factor = density
        names, values = (
            (*names, UNJUDGED_DENSITY),
            np.dstack([values, factor * draws.values[..., column]]),
        )
    draws = replace(draws, values=values, names=names)
    changed = {"names": draws.names, "rule": spec.rule.changed(ignore=())}
    return draws, DrawSpec.model_validate(spec.model_dump() | changed)


def end_of(draws: Draws, until: int | str | None) -> int:
    """Where to cut each chain: at a number of draws, after "all", or by default at a verdict."""
    length = draws.values.shape[1]
    if until is None or until == "all":
        return min(draws.verdict.draws, length) if draws.verdict and not until else length
    if not 0 < (end := _whole(until)) <= length:
        raise InputError(
            f"Each chain has {plural(length, 'draw')}, so it cannot be cut at {until!r}. "
            "Give 'all', or a whole number of draws up to that."
        )
    return end


def left_out(draws: Draws, end: int) -> list[str]:
    """A sentence on the draws past a verdict, or past the `end` that was asked for."""
    length, verdict = draws.values.shape[1], draws.verdict
    if verdict and end > verdict.draws:
        return [f"That includes {plural(end - verdict.draws, 'draw')} past the verdict."]
    if end == length:
        return []
    flag = {"command": "--draws all", "r": 'until = "all"'}.get(INTERFACE.get(), "until='all'")
    place = "the verdict" if verdict and end == verdict.draws else "those"
    return [f"Each chain has {plural(length - end, 'draw')} past {place}; {flag} takes them in."]


def _whole(number: int | str) -> int:
    """Or -1, for what is no whole number."""
    try:
        return int(number) if isinstance(number, str) else operator.index(number)
    except TypeError, ValueError:
        return -1


def _checked_burn_in(burn_in: int | str, length: int) -> int:
    if not 0 <= (start := _whole(burn_in)) < max(length, 1):
        raise InputError(
            f"The burn-in is {burn_in!r}, and each chain has {length:,} draws. "
            "Give 'auto', or a smaller whole number of draws to drop."
        )
    return start


def _conclusion(
    result: CheckResult,
    spec: DrawSpec,
    worst_first: list[int],
    findings: list[Finding],
    counts_warmup: bool,
) -> tuple[Outcome, str]:
    missing = {int(column) for m in result.thresholds for column in m.columns[m.misses()]}
    if worst := [spec.names[column] for column in worst_first if column in missing]:
        judged = plural(len(result.thresholds[0].columns), "parameter")
        return "not_converged", (
            f"Not converged: {len(worst):,} of {judged} "
            f"{'misses' if len(worst) == 1 else 'miss'} a threshold, worst {listing(worst, 6)}."
        )
    if result.faults:
        return "not_converged", f"Not converged: {result.faults[0]}"
    held = "R-hat, ESS and the precision" if len(spec.precise) else "R-hat and ESS"
    met = f"{held} meet their thresholds"
    for finding in findings:
        if doubt := _DOUBTS.get(finding.kind):
            return "suspect", f"Suspect: {met}, but {doubt}."
    if missed(result.trends):
        return "doubtful", (
            f"Doubtful: {met}, but a trend test fails; a longer run would tell a drift from chance."
        )
    limits = ["one chain cannot reveal a second mode"] if spec.chains == 1 else []
    if (draws := result.draws - result.burn_in) < _SHORT and not counts_warmup:
        limits.append(f"{draws:,} draws a chain can hide a slow drift")
    though = f", though {' and '.join(limits)}" if limits else ""
    return "converged", f"Converged: {met} and no trend shows{though}."


def _by_target(measure: Measure, spec: DrawSpec) -> Iterator[tuple[Measure, str]]:
    """Where the rule goes by pattern, a measure for each target, and words for its parameters."""
    setting = measure.kind.partition("_")[0]
    if not isinstance(getattr(spec.rule, setting, None), dict):
        yield measure, ""
        return
    targets = np.broadcast_to(measure.target, measure.columns.shape)
    for limit in np.unique(targets).tolist():
        columns, values = measure.columns[targets == limit], measure.values[targets == limit]
        part = measure._replace(columns=columns, values=values, target=limit)
        yield part, f" in {folded(spec.named(np.sort(columns)))}"


def _threshold_line(measure: Measure, spec: DrawSpec, scope: str) -> str:
    worst, misses = measure.worst(spec.names), len(measure.misses())
    label = f"estimated {worst.label}" if worst.estimate else worst.label
    return (
        f"{label} {'>=' if worst.at_least else '<='} {target(worst.target)}{scope} "
        f"{f'fails for {misses:,}' if misses else 'holds'} "
        f"(worst {diagnostic(worst.condition, worst.value)}, {printable(worst.parameter or '')})"
    )


def _trend_line(measure: Measure, spec: DrawSpec) -> str:
    failed = spec.named(measure.columns[measure.misses()])
    outcome = f"fails for {listing(failed, 3)}" if failed else "passes"
    return f"{_TRENDS[measure.condition]}: {outcome}"
