"""Feeds the draws that all chains have to the rule, checkpoint by checkpoint, to a verdict."""

from collections.abc import Hashable, Iterable, Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from streamdiag.model.draws import from_array
from streamdiag.model.events import (
    Converged,
    ConvergenceLost,
    Event,
    TransientEnded,
    Trouble,
    TroubleKind,
)
from streamdiag.model.rule import Rule
from streamdiag.model.spec import ONE_CHAIN_FACTOR, DrawSpec
from streamdiag.model.verdict import Blocker, Status, Verdict
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import next_checkpoint
from streamdiag.tracking import faults
from streamdiag.tracking.check import CheckResult, RuleCheck, missed
from streamdiag.tracking.running_stats import (
    SPAN_VALUES,
    ArraySource,
    Source,
    mixing_figures,
    trend_figures,
)

_EARLIEST_CHAIN_FAULT = 256  # draws; before this, a run of rejections may be chance
_PATIENCE = 8  # a chain may be stuck or a duplicate for three doublings


def replay(
    draws: ArrayLike,
    rule: Rule | None = None,
    *,
    names: Iterable[str] | None = None,
    sequential: bool = False,
    groups: Iterable[Hashable] | None = None,
    chains: int | None = None,
) -> Verdict:
    """Judge post-warm-up (chains, draws, parameters) as if they were arriving live.

    The verdict names the first length at which the rule passes, and says nothing of later draws.
    To judge a finished run as a whole, use `summary`. `sequential` and `groups` are as for
    `start`. `chains` confirms the first axis where there are more chains than draws.
    """
    if chains is None and isinstance(groups, Iterable):
        chains = len(groups := list(groups))
    named = from_array(draws, names, chains)
    chains, length, _ = named.values.shape
    spec = DrawSpec.checked(named.names, rule, groups, chains=chains, sequential=sequential)
    tracker = Tracker(spec, ArraySource(named.values))
    while tracker.verdict is None:
        tracker.step([length] * chains, closed=[length])
    return tracker.verdict


class Tracker:
    """The verdict depends on the draws and the rule alone, however the draws arrive."""

    def __init__(self, spec: DrawSpec, source: Source) -> None:
        self.spec = spec
        self.accumulator = Accumulator(spec.chains, len(spec.names), spec.parameters)
        self.check = RuleCheck(spec, self.accumulator, source)
        self.events: list[Event] = []  # the owner takes them away
        self.verdict: Verdict | None = None
        self.last_check: CheckResult | None = None  # if the last checkpoint came to exact figures
        self.divergences = np.zeros(spec.chains, np.int64)
        self.chain_faults: list[Blocker] = []
        self.release: int | None = None  # the length set by the first of sequential chains
        self._faulty_since: dict[tuple[str, int | None], int] = {}
        self._announced: set[Hashable] = set()
        self._converged = False
        leads = spec.sequential and spec.chains > 1 and spec.rule.auto_stop
        self._lead = Tracker(_lead_spec(spec), source) if leads else None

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
        limits = faults.unmet_limits(self.spec, self.accumulator.count, int(self.divergences.sum()))
        may_pass = not limits and otherwise != "stopped"
        result = self._check_exactly() if may_pass else None
        if not (result and result.passed):
            result = self.check.judge(0, explain=True)
        if may_pass and result.passed:
            self._note_outcome(result)
            self._publish("suspect" if result.cautions else "converged", result)
            return
        if not result.passed:
            self._note_outcome(None)
        if otherwise != "stopped" and any(b.condition == "divergences" for b in limits):
            otherwise = "failed"
        self._publish(otherwise, result, [*also, *limits])

    def absorb(self, draws: int) -> None:
        """Take in this many draws for their figures alone, judging nothing."""
        while self.accumulator.count < draws:
            self._feed(draws, judging=False)

    def _feed(self, available: int, *, judging: bool) -> None:
        accumulator, first = self.accumulator, self.accumulator.count
        stop = min(available, first + max(1, SPAN_VALUES // accumulator.first.size))
        values = self.check.source.rows(self.spec.chains, first, stop)
        while accumulator.count < stop and not self.verdict:
            checkpoint = next_checkpoint(accumulator.count)
            span = accumulator.count - first, min(stop, checkpoint) - first
            accumulator.add(values, *span)
            if (column := self.spec.statistic("divergent__")) is not None:
                self.divergences += (values[:, slice(*span), column] > 0).sum(axis=1)
            if judging and accumulator.count == checkpoint:
                self._checkpoint()

    def _checkpoint(self) -> None:
        rule, count = self.spec.rule, self.accumulator.count
        self._watch_faults()
        hopeless = any(count >= _PATIENCE * since for since in self._faulty_since.values())
        most = rule.max_divergences
        if (hopeless and rule.auto_stop) or (most is not None and self.divergences.sum() > most):
            self.finish("failed")
        elif count >= rule.min_draws:
            result = self.last_check = None if self.chain_faults else self._check_exactly()
            if not self.chain_faults:
                self._watch_transient()
            self._note_outcome(result)
            if result and result.passed and rule.auto_stop:
                self._publish("suspect" if result.cautions else "converged", result)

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
        if count >= min(_EARLIEST_CHAIN_FAULT, spec.rule.min_draws):
            self.chain_faults = faults.chain_faults(self.accumulator, spec)
        onset = max(count, spec.rule.min_draws, _EARLIEST_CHAIN_FAULT)
        keys = [(fault.condition, fault.chain) for fault in self.chain_faults]
        self._faulty_since = {key: self._faulty_since.get(key, onset) for key in keys}
        for fault in self.chain_faults:
            self._announce(fault, fault.chain)
        for fault in faults.non_finite(self.accumulator, spec, 0):
            self._announce(fault, fault.parameter)
        if total := int(self.divergences.sum()):
            self._announce(faults.divergences(total), len(str(total)))  # at 1, 10, 100, ...

    def _announce(self, fault: Blocker, subject: Hashable) -> None:
        if (fault.condition, subject) not in self._announced:
            self._announced.add((fault.condition, subject))
            where = fault.model_dump(include={"chain", "parameter", "message"})
            kind = cast(TroubleKind, fault.condition)
            self.events.append(Trouble(kind=kind, draws=self.accumulator.count, **where))

    def _watch_transient(self) -> None:
        """Announce, once, a clear transient that has left no trend."""
        check = self.check
        dropped, is_clear = check.stats.burn_in()
        if not is_clear or "transient" in self._announced:
            return
        burn_in = dropped * self.accumulator.width
        figures = check.stats.figures(dropped, mixing_figures, trend_figures)
        if not missed(check.trends(figures, check.judged(figures, burn_in)[0])[:1]):
            self._announced.add("transient")
            message = f"The chains had settled by draw {burn_in:,}."
            count = self.accumulator.count
            self.events.append(TransientEnded(burn_in=burn_in, draws=count, message=message))

    def _note_outcome(self, result: CheckResult | None) -> None:
        count = self.accumulator.count
        if result and result.passed and not (self._converged or result.cautions):
            self._converged = True
            message = f"The rule passes on draws {result.burn_in:,} to {count:,}."
            self.events.append(Converged(burn_in=result.burn_in, draws=count, message=message))
        elif self._converged and not (result and result.passed):
            self._converged = False
            message = f"The rule no longer passes at {count:,} draws."
            self.events.append(ConvergenceLost(draws=count, message=message))

    def _publish(self, status: Status, result: CheckResult, first: Sequence[Blocker] = ()) -> None:
        spec, stated = self.spec, {blocker.condition for blocker in first}
        rest = [b for b in result.blockers(spec.names) if b.condition not in stated]
        self.last_check = result
        self.verdict = Verdict(
            status=status,
            burn_in=result.burn_in,
            draws=result.draws,
            blockers=[*first, *rest],
            fixed=result.fixed,
            rare=result.rare,
            undefined=spec.named(spec.watched[self.accumulator.all_nan(spec.watched)]),
        )


def _lead_spec(spec: DrawSpec) -> DrawSpec:
    """Chain 0 of a sequential run sets the length of all, so alone it must earn twice its share."""
    rule = spec.rule
    wanted = max(rule.ess, (rule.mcse or 1) ** -2)
    ess = max(2 * wanted / spec.chains, 3 / (rule.rhat - 1))
    alone = rule.changed(
        ess=ess / ONE_CHAIN_FACTOR, rhat=np.finfo(np.float32).max, psrf=None, mcse=None
    )
    return spec.model_copy(update={"chains": 1, "sequential": False, "rule": alone})
