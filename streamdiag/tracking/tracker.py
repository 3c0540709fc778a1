"""Feeds the draws that all chains have to the rule, checkpoint by checkpoint, to a verdict."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streamdiag.model.draws import Array, as_numbers, from_array
from streamdiag.model.errors import InputError
from streamdiag.model.events import (
    Converged,
    ConvergenceLost,
    Event,
    TransientEnded,
    Trouble,
)
from streamdiag.model.finding import CAUTIONS, Finding
from streamdiag.model.record import Record
from streamdiag.model.rule import Rule
from streamdiag.model.spec import ONE_CHAIN_FACTOR, DrawSpec
from streamdiag.model.verdict import Blocker, Status, Verdict
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import next_checkpoint
from streamdiag.tracking import faults, sampler_findings
from streamdiag.tracking.check import CheckResult, RuleCheck
from streamdiag.tracking.diagnosis import EARLIEST, USUAL_LENGTH, Diagnosis, cautions
from streamdiag.tracking.measures import missed
from streamdiag.tracking.refutation import refutation
from streamdiag.tracking.running_stats import (
    SPAN_VALUES,
    ArraySource,
    RunSource,
    mixing_figures,
    trend_figures,
)
from streamdiag.tracking.warmup import WarmupEnd

_PATIENCE = 8  # a chain may be stuck or a duplicate for three doublings
_MOST_DIVERGENT = 0.01  # of the draws, in a run that does not pass
_LOCATABLE = 20  # divergences


def replay(
    draws: ArrayLike,
    rule: Rule | None = None,
    *,
    names: Iterable[str] | None = None,
    warmup: ArrayLike | None = None,
    sequential: bool = False,
    groups: Iterable[Hashable] | None = None,
    chains: int | None = None,
    max_treedepth: int | None = None,
) -> Verdict:
    """Judge post-warm-up (chains, draws, parameters) as if they were arriving live.

    The verdict names the first length at which the rule passes. Later draws never change its
    status, but if they contradict it, its first finding is `refuted`. To judge a finished run as a
    whole, use `summary`. `warmup`, the draws that came before, may allow a sooner stop.
    `sequential`, `groups` and `max_treedepth` are as for `start`. `chains` confirms the first axis
    where there are more chains than draws.
    """
    if chains is None and isinstance(groups, Iterable):
        chains = len(groups := list(groups))
    named = from_array(draws, names, chains)
    chains, length, _ = named.values.shape
    fields = {"chains": chains, "sequential": sequential, "max_treedepth": max_treedepth}
    spec = DrawSpec.checked(named.names, rule, groups, **fields)
    source = ArraySource(named.values, checked_warmup(warmup, named.values))
    tracker = Tracker(spec, source)
    while (verdict := tracker.verdict) is None:
        tracker.step([length] * chains, closed=[length])
    kept = range(verdict.burn_in, verdict.draws)
    if verdict.passed and (refuted := refutation(spec, source, kept, length)):
        return verdict.model_copy(update={"findings": [refuted, *verdict.findings]})
    return verdict


def checked_warmup(warmup: ArrayLike | None, draws: Array) -> list[Array] | None:
    """Each chain's (draws, parameters). Their lengths may differ."""
    if warmup is None:
        return None
    chains, _, columns = draws.shape
    is_list = isinstance(warmup, list | tuple) and all(np.ndim(chain) for chain in warmup)
    given: Any = warmup if is_list else np.atleast_2d(as_numbers(warmup, "Warm-up draws"))
    each = [as_numbers(chain, "Warm-up draws") for chain in given]
    each = [chain[:, None] if chain.ndim == 1 else chain for chain in each]
    if len(each) != chains or any(chain.shape[1:] != (columns,) for chain in each):
        raise InputError(
            f"warmup has shape {(len(each), *(each[0].shape if each else ()))}, and the draws "
            f"{draws.shape}. Give it as ({chains}, draws, {columns}), with the same columns."
        )
    return each


class TrackerState(Record):
    """What a tracker remembers besides the draws, as of the checkpoint `checked`."""

    checked: int  # no checkpoint up to this length gave a verdict
    last_draws: str  # a digest, which shows whether the stored draws are still the same
    announced: list[tuple[str, int | None]]
    diagnosed: dict[int, list[str]]
    faulty_since: list[tuple[str, int | None, int]]
    converged: bool
    last_failure: int


class Tracker:
    """The verdict depends on the draws and the rule alone, however the draws arrive."""

    def __init__(
        self,
        spec: DrawSpec,
        source: RunSource,
        stored: Callable[[], int] | None = None,
        resume: TrackerState | None = None,
        judged_from: int = 0,
    ) -> None:
        """With `stored`, the length that all chains have now, later draws can hold back a pass.

        `resume`, an earlier tracker's `state()`, spares its checks and its events. A rule that
        holds only once the chains have `judged_from` draws is first applied at that very length.
        """
        self.spec, self._source, self._stored = spec, source, stored
        self._warmup = WarmupEnd(spec, source)
        self.accumulator = Accumulator(spec.chains, len(spec.names), spec.parameters)
        self.check = RuleCheck(spec, self.accumulator, source)
        self.events: list[Event] = []  # the owner takes them away
        self.verdict: Verdict | None = None
        self.last_check: CheckResult | None = None  # if the last checkpoint came to exact figures
        self.refuted: Finding | None = None  # why the last pass was held back
        self.doubts_warmup = False  # whether warm-up and the draws after it last failed as one
        self.chain_faults: list[Blocker] = []
        self.release: int | None = None  # the length set by the first of sequential chains
        self._faulty_since: dict[tuple[str, int | None], int] = {}
        self._announced: set[tuple[str, int | None]] = set()
        self._diagnosed: dict[int, set[str]] = {}  # the kinds found at each doubling
        self._converged = False
        leads = spec.sequential and spec.chains > 1 and spec.rule.auto_stop
        self._lead = Tracker(_lead_spec(spec), source, judged_from=judged_from) if leads else None
        self.checked, self._judged_from = 0, judged_from
        is_stored = resume and 0 < resume.checked <= (stored() if stored else resume.checked)
        if resume and is_stored and resume.last_draws == self._digest(resume.checked):
            self.checked, self._converged = resume.checked, resume.converged
            self._announced = set(resume.announced)
            self._diagnosed = {at: set(kinds) for at, kinds in resume.diagnosed.items()}
            self._faulty_since = {(kind, chain): at for kind, chain, at in resume.faulty_since}
            self.check.last_failure = resume.last_failure

    @property
    def least_draws(self) -> int:
        """The fewest draws at which the rule can pass, given the warm-up that the chains had."""
        return self._warmup.least_draws if self.check.count else self.spec.rule.min_draws

    def state(self) -> TrackerState:
        """For `resume`. Keep it only once the events so far are kept, and never after a verdict."""
        return TrackerState(
            checked=self.checked,
            last_draws=self._digest(self.checked) if self.checked else "",
            announced=list(self._announced),
            diagnosed={at: sorted(kinds) for at, kinds in self._diagnosed.items()},
            faulty_since=[(*subject, at) for subject, at in self._faulty_since.items()],
            converged=self._converged,
            last_failure=self.check.last_failure,
        )

    def _digest(self, count: int) -> str:
        last = self._source.rows(self.spec.chains, count - 1, count)
        return hashlib.blake2b(last.tobytes(), digest_size=16).hexdigest()

    def step(self, counts: Sequence[int], closed: Iterable[int] = ()) -> bool:
        """Do a bounded piece of work, given each chain's length and the lengths of closed chains.

        Returns False when there is nothing to do until more draws come.
        """
        if self.verdict:
            return False
        if self._lead and self._lead.step(counts[:1]):
            if self._lead.verdict:
                self.release, self._lead = self._lead.verdict.draws, None
            return True
        caps = [cap for cap in (self.spec.rule.max_draws, self.release, *closed) if cap is not None]
        count, common = self.accumulator.count, min([*counts, *caps])
        if count < common:
            self._feed(common, judging=True)
        elif count in caps:
            self.finish("out_of_budget" if count == self.spec.rule.max_draws else "ended")
        else:
            return False
        return True

    def finish(self, otherwise: Status, also: Sequence[Blocker] = ()) -> None:
        """Check all the draws fed, a last time. A person's stop stands even if they pass."""
        self._watch_faults()
        limits = faults.unmet_limits(self.spec, self.check.count, self.check.divergent().shape[1])
        may_pass = not limits and otherwise != "stopped"
        result = self._check_exactly() if may_pass else None
        if otherwise != "stopped" and [blocker.condition for blocker in limits] == ["min_draws"]:
            may_pass = (result := self._passes_early(is_last=True)) is not None
        if not (result and result.passed):
            result = self.check.judge(0, explain=True)
        diagnosis = Diagnosis(self.check, result)
        if may_pass and result.passed and not self._is_refuted(result):
            self._pass(result, diagnosis)
            return
        if not result.passed:
            self._note_outcome(None)
        is_broken = any(blocker.condition == "divergences" for blocker in limits)
        if otherwise != "stopped" and (is_broken or self._is_hopeless(diagnosis)):
            otherwise = "failed"
        self._publish(otherwise, result, diagnosis, [*also, *limits])

    def absorb(self, draws: int) -> None:
        """Take in this many draws for their figures alone, judging nothing."""
        while self.accumulator.count < draws:
            self._feed(draws, judging=False)

    def _feed(self, available: int, *, judging: bool) -> None:
        accumulator, first = self.accumulator, self.accumulator.count
        stop = min(available, first + max(1, SPAN_VALUES // accumulator.first.size))
        values = self._source.rows(self.spec.chains, first, stop)
        while accumulator.count < stop and not self.verdict:
            checkpoint = next_checkpoint(accumulator.count)
            if accumulator.count < self._judged_from:
                checkpoint = min(checkpoint, self._judged_from)
            span = accumulator.count - first, min(stop, checkpoint) - first
            accumulator.add(values, *span)
            if (column := self.spec.statistic("divergent__")) is not None:
                self.check.note_divergences(values[:, slice(*span), column])
            if not judging or accumulator.count < self._judged_from:
                continue
            if accumulator.count == checkpoint > self.checked:
                self._checkpoint()
                self.checked = self.checked if self.verdict else checkpoint
            elif accumulator.count == self.checked:
                self._watch_faults()

    def _checkpoint(self) -> None:
        rule, count = self.spec.rule, self.accumulator.count
        self._watch_faults()
        most = rule.max_divergences
        if most is not None and self.check.divergent().shape[1] > most:
            self.finish("failed")
            return
        is_doomed = False
        if count < rule.min_draws:
            self._act_on(self._passes_early())
        elif not self._judge():
            is_doomed = self._has_lasting_fault() or self._diverges_too_often()
        if self.verdict:
            return
        if count >= EARLIEST and count.bit_count() == 1:
            is_doomed |= self._is_hopeless(self._diagnose())
        elif count > USUAL_LENGTH and _subject("divergences") not in self._announced:
            self._announce(sampler_findings.divergences(self.check, 0))
        if is_doomed:
            self.finish("failed")

    def _judge(self) -> bool:
        """Whether the rule passes. If it does, the run may end here."""
        result = self.last_check = None if self.chain_faults else self._check_exactly()
        if not self.chain_faults:
            self._watch_transient()
        return self._act_on(result)

    def _passes_early(self, *, is_last: bool = False) -> CheckResult | None:
        """Before `min_draws`, all the draws must pass, cleanly, and so must they with warm-up.

        The cheaper tests come first.
        """
        check, self.last_check = self.check, None
        if not self.least_draws <= check.count < self.spec.rule.min_draws:
            return None
        if self.chain_faults or check.divergent().size or not check.may_pass(0):
            return None
        stretch = self._warmup.stretch(check.count, is_last=is_last)
        self.doubts_warmup = not stretch.may_pass(0)
        if self.doubts_warmup:
            return None
        result = self.last_check = check.judge(0)
        if not result.passed or cautions(check, 0):
            return None
        self.doubts_warmup = not stretch.judge(0).passed
        return None if self.doubts_warmup else result

    def _act_on(self, result: CheckResult | None) -> bool:
        if not (result and result.passed):
            self.refuted = None
            self._note_outcome(None)
            return False
        if not self.spec.rule.auto_stop:
            is_news = not (self._converged or cautions(self.check, result.burn_in))
            self._note_outcome(result, is_news)
        elif not self._is_refuted(result):
            self._pass(result, Diagnosis(self.check, result))
        return True

    def _diagnose(self) -> Diagnosis:
        """Announce what is new. Divergences wait a little, so that they can be given a place."""
        diagnosis, count = Diagnosis(self.check), self.check.count
        self._diagnosed[count] = {finding.kind for finding in diagnosis.findings}
        for finding in diagnosis.findings:
            is_early = finding.kind == "divergences" and count < USUAL_LENGTH
            if not is_early or finding.parameters or (finding.value or 0) >= _LOCATABLE:
                self._announce(finding)
        return diagnosis

    @property
    def _may_give_up(self) -> bool:
        rule = self.spec.rule
        has_budget = math.isfinite(rule.draw_budget)
        return rule.auto_stop and rule.give_up and has_budget and self.check.count >= rule.min_draws

    def _is_hopeless(self, diagnosis: Diagnosis) -> bool:
        """Whether a cause that the budget cannot mend was also there when the run was shorter."""
        count = self.check.count
        earlier = [kinds for at, kinds in self._diagnosed.items() if count / 4 <= at <= count / 1.5]
        final = {kind for kind, length in diagnosis.final_from.items() if count >= length}
        return self._may_give_up and any(final & kinds for kinds in earlier)

    def _has_lasting_fault(self) -> bool:
        rule, count = self.spec.rule, self.check.count
        is_lasting = any(count >= _PATIENCE * since for since in self._faulty_since.values())
        return is_lasting and rule.auto_stop and rule.give_up

    def _diverges_too_often(self) -> bool:
        check = self.check
        if not (self._may_give_up and check.count >= USUAL_LENGTH and check.divergent().size):
            return False
        start = sampler_findings.counted_from(check, check.chosen_burn_in)
        draws = self.spec.chains * (check.count - start)
        return bool(check.divergent(start).shape[1] > _MOST_DIVERGENT * draws)

    def _is_refuted(self, result: CheckResult) -> bool:
        if self._stored:
            kept = range(result.burn_in, result.draws)
            self.refuted = refutation(self.spec, self.check.source, kept, self._stored())
            self._announce(self.refuted)
        return self.refuted is not None

    def _check_exactly(self) -> CheckResult | None:
        """Judge without the burn-in, and keep that too if all the draws also pass.

        None if the running figures rule out a pass.
        """
        dropped, _ = self.check.stats.burn_in()
        if not self.check.may_pass(dropped):
            return None
        result = self.check.judge(dropped * self.accumulator.width)
        if result.passed and dropped and self.check.may_pass(0):
            whole = self.check.judge(0)
            return whole if whole.passed else result
        return result

    def _watch_faults(self) -> None:
        spec, count = self.spec, self.accumulator.count
        if count >= min(EARLIEST, spec.rule.min_draws):
            self.chain_faults = faults.chain_faults(self.accumulator, spec)
        onset = max(count, spec.rule.min_draws, EARLIEST)
        keys = [(fault.condition, fault.chain) for fault in self.chain_faults]
        self._faulty_since = {key: self._faulty_since.get(key, onset) for key in keys}
        blockers = self.chain_faults + faults.non_finite(self.accumulator, spec, 0)
        new = [b for b in blockers if _subject(b.condition, b.chain) not in self._announced]
        for finding in faults.findings(spec, new):
            self._announce(finding)

    def _announce(self, finding: Finding | None) -> None:
        if finding:
            subjects = {_subject(finding.kind, chain) for chain in finding.chains or [0]}
            if not subjects <= self._announced:
                self._announced |= subjects
                self.events.append(Trouble.of(finding, self.check.count))

    def _watch_transient(self) -> None:
        """Announce, once, a clear transient that has left no trend."""
        check = self.check
        dropped, is_clear = check.stats.burn_in()
        if not is_clear or _subject("transient") in self._announced:
            return
        burn_in = dropped * self.accumulator.width
        figures = check.stats.figures(dropped, mixing_figures, trend_figures)
        if not missed(check.trends(figures, check.judged(figures, burn_in)[0])[:1]):
            self._announced.add(_subject("transient"))
            message = f"The chains had settled by draw {burn_in:,}."
            count = self.accumulator.count
            self.events.append(TransientEnded(burn_in=burn_in, draws=count, message=message))

    def _note_outcome(self, passed: CheckResult | None, is_clean: bool = False) -> None:
        """`is_clean` says that no finding makes the pass `suspect`."""
        count = self.accumulator.count
        if passed and is_clean and not self._converged:
            self._converged = True
            message = f"The rule passes on draws {passed.burn_in:,} to {count:,}."
            self.events.append(Converged(burn_in=passed.burn_in, draws=count, message=message))
        elif self._converged and not passed:
            self._converged = False
            message = f"The rule no longer passes at {count:,} draws."
            self.events.append(ConvergenceLost(draws=count, message=message))

    def _pass(self, result: CheckResult, diagnosis: Diagnosis) -> None:
        is_clean = not any(finding.kind in CAUTIONS for finding in diagnosis.findings)
        self._note_outcome(result, is_clean)
        self._publish("converged" if is_clean else "suspect", result, diagnosis)

    def _publish(
        self,
        status: Status,
        result: CheckResult,
        diagnosis: Diagnosis,
        first: Sequence[Blocker] = (),
    ) -> None:
        findings = diagnosis.findings
        if self.refuted and result.passed:
            findings = [self.refuted, *findings]
        for finding in findings:
            self._announce(finding)
        spec, stated = self.spec, {blocker.condition for blocker in first}
        blockers = result.blockers(spec.names) + faults.blockers(findings)
        self.last_check = result
        self.verdict = Verdict(
            status=status,
            burn_in=result.burn_in,
            draws=result.draws,
            findings=findings,
            blockers=[*first, *(b for b in blockers if b.condition not in stated)],
            fixed=result.fixed,
            rare=result.rare,
            undefined=spec.named(spec.watched[self.accumulator.all_nan(spec.watched)]),
        )


def _subject(kind: str, chain: int | None = None) -> tuple[str, int | None]:
    """A kind is announced once, but each chain that sticks or copies another is news."""
    return kind, chain if kind in ("stuck", "duplicate") else None


def _lead_spec(spec: DrawSpec) -> DrawSpec:
    """Chain 0 of a sequential run sets the length of all, so alone it must earn twice its share."""
    rule, share = spec.rule, 2 / spec.chains

    def each(setting: str, alone: Callable[[float], float]) -> dict[str, float] | None:
        return {pattern: alone(x) for pattern, x in rule.by_pattern(setting).items()} or None

    alone = rule.changed(
        ess=each("ess", lambda ess: max(share * ess, 3 / (rule.rhat - 1)) / ONE_CHAIN_FACTOR),
        within=each("within", lambda within: within / math.sqrt(share)),
        mcse=each("mcse", lambda mcse: min(mcse / math.sqrt(share), 0.5)),
        rhat=np.finfo(np.float32).max,
        psrf=None,
        count_warmup=False,  # the other chains could not go on if their own warm-up failed
    )
    return DrawSpec(names=spec.names, chains=1, rule=alone, max_treedepth=spec.max_treedepth)
