"""A served run, described for observers."""

import math
import time
from typing import Any

from streamdiag.model.events import VerdictReached
from streamdiag.model.finding import ADVISORY, NO_PROGRESS, Finding, gravest_first
from streamdiag.model.status import (
    OUTSIDE_THE_DRAWS,
    ChainStatus,
    Phase,
    RunOverview,
    RunStatus,
    State,
)
from streamdiag.model.text import duration
from streamdiag.model.verdict import Blocker, too_short
from streamdiag.monitor.chain_states import ChainState
from streamdiag.monitor.run import ServedRun


def overview(run: ServedRun) -> RunOverview:
    spec, states, verdict = run.spec, run.states.chains, run.verdict
    common, findings = run.states.common, _findings(run)
    rates = [state.rate for state in states if state.rate and not state.closed]
    rate = min(rates) if rates and not (verdict or run.missing.troubles) else None
    is_progressing, needed = _forecast(run, findings)
    seconds_left, to_limit = _seconds_until(run, needed, rate), None
    if not verdict:
        ends = _seconds_until(run, run.limit, rate), run.seconds_left
        to_limit = min((seconds for seconds in ends if seconds is not None), default=None)
    too_long = needed is not None and run.limit is not None and needed > run.limit
    too_late = seconds_left is not None and to_limit is not None and seconds_left > to_limit
    ended = (event.time for event in run.journal.events if isinstance(event, VerdictReached))
    return RunOverview(
        id=run.folder.id,
        name=spec.name,
        state=state_of(run),
        started=run.label.started,
        seconds=max(0.0, next(ended, time.time()) - run.label.started),
        chain_count=spec.chains,
        parameter_count=len(spec.parameters),
        draws=verdict.draws if verdict else common,
        progress=_progress(run, common, needed),
        draws_per_second=rate,
        seconds_left=seconds_left,
        seconds_to_limit=to_limit,
        over_budget=not verdict and (too_long or too_late),
        progressing=is_progressing,
        bytes_on_disk=run.bytes_on_disk,
        cause=findings[0].message if findings else "",
        reason=_reason(run, findings),
    )


def status(run: ServedRun) -> RunStatus:
    brief, findings = overview(run), _findings(run)
    own: dict[str, Any] = {
        "draws_needed": _forecast(run, findings)[1],
        "findings": [_timed(finding, brief.seconds_left) for finding in findings],
        "blockers": _blockers(run),
    }
    return RunStatus(
        **dict(run.figures.progress) | dict(brief) | own,
        rule=run.spec.rule,
        continued_from=run.spec.continued_from,
        held=run.spec.held,
        judged_from=run.spec.judged_from,
        event_count=len(run.journal.events),
        chains=[_chain(run, chain, state) for chain, state in enumerate(run.states.chains)],
        verdict=run.verdict,
    )


def _chain(run: ServedRun, chain: int, state: ChainState) -> ChainStatus:
    judged = {key: x[chain].item() for key, x in run.figures.chains.items()}
    judged = {key: figure for key, figure in judged.items() if not math.isnan(figure)}
    latest, phase = run.latest.figures.get(chain, {}), _phase(run, chain, state)
    if not run.verdict:  # a chain may be far ahead of the draws that have been judged
        judged["divergences"] = max(
            (x["divergences"] for x in (judged, latest) if "divergences" in x), default=None
        )
    return ChainStatus(
        chain=chain,
        phase=phase,
        warmup=state.warmup,
        draws=state.draws,
        draws_per_second=state.rate if phase in ("warmup", "sampling") else None,
        **latest | judged,
    )


def _findings(run: ServedRun) -> list[Finding]:
    """The rule's findings, and those from the latest draws that give another cause."""
    judged = run.verdict.findings if run.verdict else run.figures.progress.findings
    latest = run.latest.findings if run.latest.verdict == run.verdict else []
    kinds = {finding.kind for finding in judged}
    stuck = {chain for finding in judged if finding.kind == "stuck" for chain in finding.chains}
    others = [f for f in latest if f.kind not in kinds and stuck.isdisjoint(f.chains)]
    return gravest_first([*judged, *others])


def _forecast(run: ServedRun, findings: list[Finding]) -> tuple[bool, int | None]:
    """Whether a pass is coming nearer, and at what length. A finding's figure is the one given."""
    progress, verdict = run.figures.progress, run.verdict
    if verdict and verdict.passed:
        return True, None
    is_progressing = verdict.status != "failed" if verdict else progress.progressing
    if not is_progressing or any(finding.kind in NO_PROGRESS for finding in findings):
        return False, None
    stated = (int(f.value) for f in findings if f.kind == "slow_mixing" and f.value)
    return True, next(stated, progress.draws_needed)


def _timed(finding: Finding, seconds_left: float | None) -> Finding:
    if finding.kind != "slow_mixing" or not seconds_left:
        return finding
    message = f"{finding.message} At this speed that takes about {duration(seconds_left)} more."
    return finding.model_copy(update={"message": message})


def state_of(run: ServedRun) -> State:
    if run.verdict:
        return run.verdict.status
    if run.abandoned:
        return "abandoned"
    if not (run.samplers.heard or run.locked_out):
        if run.resting or (not run.has_unfinished_chain and run.states.common < (run.limit or 1)):
            return "waiting"
        if run.owned and run.has_unfinished_chain and not run.samplers.seen:
            return "idle"
    if any(state.is_past_warmup for state in run.states.chains):
        return "sampling"
    return "warmup" if any(state.warmup for state in run.states.chains) else "waiting"


def _phase(run: ServedRun, chain: int, state: ChainState) -> Phase:
    if state.closed or run.verdict:
        return "closed"
    if state.failure:
        return "failed"
    if not state.total:
        return "waiting"
    if chain in run.missing.troubles or run.abandoned:
        return "silent"
    return "sampling" if state.is_past_warmup else "warmup"


def _blockers(run: ServedRun) -> list[Blocker]:
    if run.verdict:
        return run.verdict.blockers
    absences = run.absences()
    if abandoned := run.abandoned:  # which says it for every chain
        absences = [Blocker(condition="abandoned", message=abandoned.message)]
    return run.problems() + absences + _rule_blockers(run)


def _rule_blockers(run: ServedRun) -> list[Blocker]:
    """The figures may be some draws old, but the length must be the one shown beside them."""
    count, blockers = run.states.common, run.figures.progress.blockers
    least = next((int(b.target or 0) for b in blockers if b.condition == "min_draws"), 0)
    others = [blocker for blocker in blockers if blocker.condition != "min_draws"]
    return [*others, too_short(count, least)] if count < least else others


def _reason(run: ServedRun, findings: list[Finding]) -> str:
    """First what keeps draws from being stored or judged, then a cause, then a threshold."""
    blockers = _blockers(run)
    if blockers and blockers[0].condition in OUTSIDE_THE_DRAWS:
        return blockers[0].message
    if causes := [finding for finding in findings if finding.kind not in ADVISORY]:
        return str(causes[0])
    if blockers:
        return blockers[0].message
    if run.verdict:
        return run.verdict.headline
    if not (run.owned or run.resting):
        return f"This run belongs to the monitor on {run.label.host}."
    if not run.states.common:
        return "Not every chain has finished its warm-up."
    if not run.figures.draws or run.figures.progress.blockers:  # at most a length since reached
        return "The first figures are on their way."
    if not run.spec.rule.auto_stop:
        return "The running figures meet the rule; auto_stop is off."
    return "The running figures meet the rule; the next exact check decides."


def _progress(run: ServedRun, common: int, needed: int | None) -> float:
    if run.verdict and run.verdict.passed:
        return 1.0
    return min(0.99, (run.verdict.draws if run.verdict else common) / needed) if needed else 0.0


def _seconds_until(run: ServedRun, length: int | None, rate: float | None) -> float | None:
    """Until every chain has `length` draws. How much warm-up is left is not known."""
    counts, is_sequential = run.states.counts(), run.spec.sequential
    is_past_warmup = any(counts) if is_sequential else all(counts)
    if not (length and rate and is_past_warmup):
        return None
    left = [max(0, length - draws) for draws in counts]
    return (sum(left) if is_sequential else max(left)) / rate
