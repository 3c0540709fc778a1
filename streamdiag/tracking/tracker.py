"""Feeds the draws that all chains have to the rule, checkpoint by checkpoint, to a verdict."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from streamdiag.model.draws import from_array
from streamdiag.model.events import Converged, ConvergenceLost, Event, TransientEnded
from streamdiag.model.rule import Rule
from streamdiag.model.spec import RunSpec
from streamdiag.model.verdict import Blocker, Status, Verdict
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import FEWEST_BLOCKS, next_checkpoint
from streamdiag.tracking import faults
from streamdiag.tracking.alarms import Alarms
from streamdiag.tracking.exact_check import ONE_CHAIN_FACTOR
from streamdiag.tracking.judge import Judge, Look
from streamdiag.tracking.source import ArraySource, Source

_SPAN_VALUES = 1 << 19  # read at once
_SHORTEST_FINAL_LOOK = 1000  # lets the usual run of 1,000 draws be judged when it ends


class Tracker:
    """The verdict depends on the draws and the rule alone, however the draws arrive."""

    def __init__(self, spec: RunSpec, source: Source, width: int = 1) -> None:
        """Blocks may start at a larger `width` if the draws are only to be absorbed."""
        self.spec = spec
        self.accumulator = Accumulator(spec.chains, len(spec.names), spec.parameters, width)
        self.judge = Judge(spec, self.accumulator, source)
        self.events: list[Event] = []  # the owner takes them away
        self.alarms = Alarms(spec, self.accumulator, self.events)
        self.verdict: Verdict | None = None
        self.last_look: Look | None = None
        self.release: int | None = None  # the length set by the first of sequential chains
        self._source = source
        self._converged = self._transient_told = False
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
        """Take a last look at all the draws fed. A person's stop stands even if they pass."""
        count, rule = self.accumulator.count, self.spec.rule
        dropped, transient = self.judge.survey.burn_in()
        look = self.judge.look(dropped, thorough=True)
        blockers = self.alarms.check()
        if self.alarms.too_many_divergences and otherwise != "stopped":
            otherwise = "failed"
        if count < (least := max(FEWEST_BLOCKS, min(rule.min_draws, _SHORTEST_FINAL_LOOK))):
            blockers.append(too_short(count, least))
        if look.passed and not blockers and otherwise != "stopped":
            self._pass(look, transient)
            self._conclude(look, transient)
            return
        blockers += look.blockers
        if not self.alarms.too_many_divergences:
            blockers += self.judge.cautions(0, transient=False)
        self._lose(look)
        self._publish(otherwise, 0, look, [*also, *blockers])

    def absorb(self, draws: int) -> None:
        """Take in this many draws for their figures alone, judging nothing."""
        while self.accumulator.count < draws:
            self._feed(draws, judging=False)

    def _feed(self, available: int, *, judging: bool) -> None:
        accumulator, first = self.accumulator, self.accumulator.count
        stop = min(available, first + max(1, _SPAN_VALUES // accumulator.first.size))
        values = self._source.rows(self.spec.chains, first, stop)
        while accumulator.count < stop and not self.verdict:
            checkpoint = next_checkpoint(accumulator.count)
            span = accumulator.count - first, min(stop, checkpoint) - first
            accumulator.add(values, *span)
            self.alarms.count_divergences(values[:, slice(*span)])
            if judging and accumulator.count == checkpoint:
                self._checkpoint()

    def _checkpoint(self) -> None:
        rule, count = self.spec.rule, self.accumulator.count
        troubled = bool(self.alarms.check())
        if self.alarms.too_many_divergences or (self.alarms.hopeless and rule.auto_stop):
            self.finish("failed")
            return
        if count < rule.min_draws:
            return
        dropped, transient = self.judge.survey.burn_in()
        look = Look(0, count) if troubled else self.judge.look(dropped)
        self.last_look = look
        if transient and not (self._transient_told or troubled) and self.judge.settled(dropped):
            self._tell_transient(dropped * self.accumulator.width)
        if not look.passed:
            self._lose(look)
        else:
            self._pass(look, transient)
            if rule.auto_stop:
                self._conclude(look, transient)

    def _tell_transient(self, burn_in: int) -> None:
        self._transient_told = True
        message = f"The chains had settled by draw {burn_in:,}."
        count = self.accumulator.count
        self.events.append(TransientEnded(burn_in=burn_in, draws=count, message=message))

    def _pass(self, look: Look, transient: bool) -> None:
        if not (self._converged or self.judge.cautions(look.burn_in, transient=transient)):
            self._converged = True
            message = f"The rule passes on draws {look.burn_in:,} to {look.draws:,}."
            self.events.append(Converged(burn_in=look.burn_in, draws=look.draws, message=message))

    def _lose(self, look: Look) -> None:
        if self._converged and not look.passed:
            self._converged = False
            message = f"The rule no longer passes at {look.draws:,} draws."
            self.events.append(ConvergenceLost(draws=look.draws, message=message))

    def _conclude(self, look: Look, transient: bool) -> None:
        cautions = self.judge.cautions(look.burn_in, transient=transient)
        self._publish("suspect" if cautions else "converged", look.burn_in, look, cautions)

    def _publish(self, status: Status, burn_in: int, look: Look, blockers: list[Blocker]) -> None:
        undefined = faults.undefined_columns(self.accumulator, self.spec.watched)
        self.last_look = look
        self.verdict = Verdict(
            status=status,
            burn_in=burn_in,
            draws=look.draws,
            blockers=blockers,
            fixed=look.fixed,
            rare=look.rare,
            undefined=[self.spec.names[column] for column in undefined],
        )


def too_short(count: int, least: int) -> Blocker:
    message = f"The shortest chain has {count:,} draws after warm-up, and needs {least:,}."
    return Blocker(condition="min_draws", value=count, target=least, message=message)


def _lead_spec(spec: RunSpec) -> RunSpec:
    """Chain 0 of a sequential run sets the length of all, so alone it must earn twice its share."""
    rule = spec.rule
    wanted = max(rule.ess, (rule.mcse or 1) ** -2)
    ess = max(2 * wanted / spec.chains, 3 / (rule.rhat - 1))
    alone = rule.changed(
        ess=ess / ONE_CHAIN_FACTOR, rhat=np.finfo(np.float32).max, psrf=None, mcse=None
    )
    return spec.model_copy(update={"chains": 1, "sequential": False, "rule": alone})


def replay(
    draws: ArrayLike,
    rule: Rule | None = None,
    *,
    names: Iterable[str] | None = None,
    sequential: bool = False,
    groups: Iterable[Hashable] | None = None,
) -> Verdict:
    """Judge post-warm-up (chains, draws, parameters) as if they were arriving live.

    The verdict names the first length at which the rule passes, and says nothing of later draws.
    To judge a finished run as a whole, use `summary`.
    """
    named = from_array(draws, names)
    chains, length, _ = named.values.shape
    spec = RunSpec.checked(
        named.names, rule, groups, name="replay", chains=chains, sequential=sequential
    )
    tracker = Tracker(spec, ArraySource(named.values))
    while tracker.verdict is None:
        tracker.step([length] * chains, closed=[length])
    return tracker.verdict
