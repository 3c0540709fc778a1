"""Every finding of docs/findings.md, from the draws alone, for live runs and finished ones."""

import math

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.finding import NO_PROGRESS, Finding, gravest_first
from streamdiag.model.names import folded
from streamdiag.model.rule import Rule
from streamdiag.model.text import rounded
from streamdiag.stats.checkpoints import FEWEST_BLOCKS
from streamdiag.tracking import faults, sampler_findings
from streamdiag.tracking.check import CheckResult, RuleCheck, length_factor
from streamdiag.tracking.heavy_tails import heavy_tails, tails_of_precise
from streamdiag.tracking.lost_modes import lost_mode
from streamdiag.tracking.measures import missed
from streamdiag.tracking.mixing_findings import (
    SURE_FROM,
    disagreement_figures,
    mixing_causes,
    unmixed_columns,
)
from streamdiag.tracking.running_stats import RunningStats, mixing_figures

EARLIEST = 256  # draws; before this, a run of rejections or of deep trees may be chance
USUAL_LENGTH = Rule.model_fields["min_draws"].default
ENERGY_WINDOW = 4096  # draws, while a run goes on; keeps the cost flat
_SLOW_TIME = 10  # autocorrelation times that are shorter are no news while a run goes on
_MOST_SLOW = 32
_SETTLED_RHAT = 1.1


class Diagnosis:
    """The findings on all the draws that a check has, gravest first.

    `result` is the exact check of a range that is final. Without one the run is still going, and
    more evidence is asked, since it is looked at again and again.
    """

    def __init__(self, check: RuleCheck, result: CheckResult | None = None) -> None:
        self._check, self._result = check, result
        self.final_from: dict[str, float] = {}  # the length from which a kind is beyond hope
        found = self._find() if check.count else []
        self.findings = gravest_first(finding for finding in found if finding)

    def _find(self) -> list[Finding | None]:
        check, result = self._check, self._result
        if result and result.passed:
            start = result.burn_in
            return [*cautions(check, start), *self._of_sampler(start), heavy_tails(check, start)]
        spec, accumulator = check.spec, check.accumulator
        if not result and check.count < min(EARLIEST, spec.rule.min_draws):
            return [*faults.findings(spec, faults.non_finite(accumulator, spec, 0))]
        start = result.burn_in if result else self._live_burn_in()
        blockers = faults.chain_faults(accumulator, spec) + faults.non_finite(
            accumulator, spec, start
        )
        broken = faults.findings(spec, blockers)
        self.final_from |= {f.kind: SURE_FROM for f in broken if f.kind != "duplicate"}
        is_ready = bool(result) or check.count >= USUAL_LENGTH
        window = start if result else energy_start(check, start)
        energy = sampler_findings.low_energy(check, window) if is_ready else None
        # A chain that stands still, or a copy, would explain any disagreement.
        can_compare = is_ready and all(finding.kind == "non_finite" for finding in broken)
        mixing = [*filter(None, self._of_mixing(start))] if can_compare else []
        depth, lagging = self._of_sampler(start)

        # One cause gives one finding.
        wanders = any(finding.kind == "unidentified" for finding in mixing)
        diverging = sampler_findings.divergences(check, start, locate=not wanders)
        if wanders:
            remedy = "That follows from the wandering, so mend that first."
            depth, lagging = depth and depth.model_copy(update={"remedy": remedy}), None
        neck = set(diverging.parameters if diverging else ())
        if broken or neck:
            mixing = [finding for finding in mixing if finding.kind != "slow_mixing"]
        mixing = [f for f in mixing if f.kind != "lost_mode" or neck.isdisjoint(f.parameters)]
        return [*broken, *mixing, diverging, energy, depth, lagging]

    def _live_burn_in(self) -> int:
        """Choosing takes a pass over all blocks, which the rule makes from `min_draws` on."""
        check = self._check
        if check.count < check.spec.rule.min_draws and not check.stats.knows_burn_in:
            return 0
        return check.chosen_burn_in

    def _of_sampler(self, start: int) -> list[Finding | None]:
        check = self._check
        return [
            sampler_findings.tree_depth(check, start),
            sampler_findings.slow_chain(check, start),
        ]

    def _of_mixing(self, start: int) -> list[Finding | None]:
        check = self._check
        measures = missed(self._result.thresholds) if self._result else []
        unmixed = unmixed_columns(check, [each.columns[each.misses()] for each in measures])
        if not (len(unmixed) or self._result):
            return [lost_mode(check, start)]
        start, is_clear = max(start, check.chosen_burn_in), check.stats.burn_in()[1]
        # No burn-in may be able to drop a stay yet, or the choice of one may have missed it.
        lost = None
        for quarters, among in ((2, check.spec.watched if self._result else unmixed), (3, unmixed)):
            first = max(start, quarters * check.count // 4)
            if not lost and len(settled := _settled(check, among, first)):
                lost = lost_mode(check, first, settled)
        if lost:
            unmixed = unmixed[~np.isin(check.spec.named(unmixed), lost.parameters)]
            unmixed = unmixed[:0] if check.density and [*unmixed] == [check.density[0]] else unmixed
        causes = mixing_causes(check, unmixed)
        self.final_from |= {cause.finding.kind: cause.final_from for cause in causes}
        if causes or lost:
            return [lost, *(cause.finding for cause in causes)]
        # A transient that may not be over would inflate a forecast.
        is_settling = not self._result and is_clear and 2 * start >= check.count
        slow = None if is_settling else self._slow_mixing(start)
        # Chains that have not mixed give no fair sample of a tail.
        is_fair = not (is_settling or (slow and (slow.value or 0) > 3 * check.count))
        heavy = heavy_tails(check, start) if is_fair else None
        if heavy and not check.spec.rule.quantiles and len(tails_of_precise(check, start).heavy):
            self.final_from["heavy_tails"] = 4 * SURE_FROM
            return [heavy]
        return [slow, heavy]

    def _slow_mixing(self, start: int) -> Finding | None:
        check, result, spec = self._check, self._result, self._check.spec
        if check.count < EARLIEST:
            return None
        figures = check.stats.figures(check.first_block(start), mixing_figures)
        factors, columns = length_factor(figures, spec, spec.watched), spec.watched
        usual = max(spec.rule.min_draws, USUAL_LENGTH)
        if result:
            columns, factors = _shortfalls(result, check, columns, np.nan_to_num(factors))
        if not (factors > 1).any():
            return None
        needed = max(draws_needed(check, start, float(np.nanmax(factors))), spec.rule.min_draws)
        time = spec.chains * (check.count - start) / np.fmin.reduce(figures["ess"])
        if not result:
            if needed < 3 * usual or time < _SLOW_TIME:
                return None
        elif needed <= usual:  # the run is merely short
            return None
        order = np.argsort(-np.nan_to_num(factors), kind="stable")[:_MOST_SLOW]
        worst = order[factors[order] > max(1, np.nanmax(factors) / 4)]
        names = check.at_fault(np.sort(columns[worst]))
        most = spec.rule.max_draws
        remedy = "Sample for longer, or reparameterise so that the sampler moves more freely."
        cause, other = f"The chains mix slowly in {folded(names)}:", "reparameterise the model"
        if time < _SLOW_TIME and np.fmax.reduce(figures["rhat"]) <= spec.rule.rhat:
            cause, other = f"The chains mix well, but for {folded(names)}", "ask for less"
            remedy = f"Sample for longer, or {other}."
        if most is not None and needed > most:
            remedy = f"That is over the budget of {most:,}: raise it, or {other}."
        elif not result:
            remedy = "Let it run, or reparameterise so that the sampler moves more freely."
        return Finding(
            kind="slow_mixing",
            message=f"{cause} the rule needs about {needed:,} draws a chain.",
            remedy=remedy,
            parameters=names,
            value=needed,
        )

    @property
    def is_progressing(self) -> bool:
        """Whether more draws bring the run nearer to a pass."""
        kinds = {finding.kind for finding in self.findings}
        return not (kinds & NO_PROGRESS or any(map(math.isfinite, self.final_from.values())))


def cautions(check: RuleCheck, burn_in: int) -> list[Finding]:
    """The findings that make a pass on the draws from `burn_in` on only `suspect`."""
    finders = lost_mode, sampler_findings.divergences, sampler_findings.low_energy
    return [finding for find in finders if (finding := find(check, burn_in))]


def energy_start(check: RuleCheck, burn_in: int) -> int:
    """The draw from which E-BFMI is measured while a run goes on."""
    return max(burn_in, check.count - ENERGY_WINDOW)


def draws_needed(check: RuleCheck, burn_in: int, factor: float) -> int:
    """The forecast, when the draws from `burn_in` on must grow by about this factor."""
    needed = burn_in + (check.count - burn_in) * min(max(factor, 1.05), 1e9)
    return max(rounded(needed), check.count + 1, FEWEST_BLOCKS)


def _settled(check: RuleCheck, columns: Indices, start: int) -> Indices:
    """Those of the columns on which the chains roughly agree from `start` on."""
    first = check.first_block(start)
    if not len(columns) or check.accumulator.block_count - first < 2:
        return columns
    stats = RunningStats(check.accumulator, columns := np.sort(columns), None)
    return columns[~(stats.figures(first, disagreement_figures)["rhat"] > _SETTLED_RHAT)]


def _shortfalls(
    result: CheckResult, check: RuleCheck, columns: Indices, estimates: Array
) -> tuple[Indices, Array]:
    """The columns that miss a threshold, and how many times its length each needs.

    A transient inflates the figures of the whole range, so after one the estimates are used.
    """
    factors = np.full(len(columns), -np.inf)
    has_transient = not result.burn_in and check.stats.burn_in()[1]
    for measure in missed(result.thresholds):
        places = np.searchsorted(columns, measure.columns[misses := ~measure.meets])
        own = estimates[places] if has_transient else np.nan_to_num(measure.factors()[misses])
        factors[places] = np.maximum(factors[places], own)
    return columns[factors > -np.inf], factors[factors > -np.inf]
