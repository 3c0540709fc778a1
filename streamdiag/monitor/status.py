"""A served run, described for observers."""

import math
import time

from streamdiag.model.events import VerdictReached
from streamdiag.model.status import ChainStatus, Phase, RunOverview, RunStatus, State
from streamdiag.model.verdict import Blocker
from streamdiag.monitor.chain_states import ChainState
from streamdiag.monitor.run import ServedRun


def overview(run: ServedRun) -> RunOverview:
    spec, states, verdict = run.spec, run.states.chains, run.verdict
    common = min(run.states.counts())
    rates = [state.rate for state in states if state.rate and not state.closed]
    rate = min(rates) if rates and not (verdict or run.quiet.troubles) else None
    lengths = run.figures.progress.draws_needed, run.limit
    needed = min((length for length in lengths if length is not None), default=None)
    ends = (event.time for event in run.journal.events if isinstance(event, VerdictReached))
    return RunOverview(
        id=run.folder.id,
        name=spec.name,
        state=_state(run),
        started=run.label.started,
        seconds=next(ends, time.time()) - run.label.started,
        chain_count=spec.chains,
        parameter_count=len(spec.parameters),
        draws=verdict.draws if verdict else common,
        progress=_progress(run, common, needed),
        draws_per_second=rate,
        seconds_left=_seconds_left(run, needed, rate),
        bytes_on_disk=sum(state.total for state in states) * run.files.row_bytes,
        reason=_reason(run),
    )


def status(run: ServedRun) -> RunStatus:
    progress, _, figures = run.figures
    chains, findings = [], run.verdict.findings if run.verdict else progress.findings
    for chain, state in enumerate(run.states.chains):
        known = {key: x[chain].item() for key, x in figures.items() if not math.isnan(x[chain])}
        phase = _phase(run, chain, state)
        chains.append(
            ChainStatus(
                chain=chain,
                phase=phase,
                warmup=state.warmup,
                draws=state.draws,
                draws_per_second=state.rate if phase in ("warmup", "sampling") else None,
                **known | run.latest.figures.get(chain, {}),
            )
        )
    return RunStatus(
        **dict(overview(run)),
        **dict(progress.model_copy(update={"blockers": _blockers(run), "findings": findings})),
        rule=run.spec.rule,
        event_count=len(run.journal.events),
        chains=chains,
        verdict=run.verdict,
    )


def _state(run: ServedRun) -> State:
    if run.verdict:
        return run.verdict.status
    if any(state.draws for state in run.states.chains):
        return "sampling"
    return "warmup" if any(state.warmup for state in run.states.chains) else "waiting"


def _phase(run: ServedRun, chain: int, state: ChainState) -> Phase:
    if state.closed or run.verdict:
        return "closed"
    if not state.total:
        return "waiting"
    if chain in run.quiet.troubles:
        return "silent"
    return "sampling" if state.draws else "warmup"


def _blockers(run: ServedRun) -> list[Blocker]:
    if run.verdict:
        return run.verdict.blockers
    found = []
    if run.tracking_problem:
        found.append(Blocker(condition="monitor", message=run.tracking_problem))
    if error := run.write_error:
        message = (
            f"The monitor cannot write to its disk ({getattr(error, 'strerror', None) or error}), "
            "so it can give no verdict. It keeps trying; free some space, or repair the disk."
        )
        found.append(Blocker(condition="monitor", message=message))
    if run.disk_full:
        message = "The monitor's disk is nearly full, so it stores no draws. Free some space."
        found.append(Blocker(condition="disk_full", message=message))
    return found + run.absences() + run.figures.progress.blockers


def _reason(run: ServedRun) -> str:
    if blockers := _blockers(run):
        return blockers[0].message
    if run.verdict:
        return run.verdict.headline
    if not run.owned:
        return f"This run belongs to the monitor on {run.label.host}."
    if not min(run.states.counts()):
        return "Not every chain has finished its warm-up."
    if not run.figures.draws:
        return "The first figures are on their way."
    if not run.spec.rule.auto_stop:
        return "The running figures meet the rule; auto_stop is off."
    return "The running figures meet the rule; the next exact check decides."


def _progress(run: ServedRun, common: int, needed: int | None) -> float:
    if run.verdict and run.verdict.status in ("converged", "suspect"):
        return 1.0
    if run.verdict:
        needed = run.figures.progress.draws_needed
    return min(0.99, common / needed) if needed else 0.0


def _seconds_left(run: ServedRun, needed: int | None, rate: float | None) -> float | None:
    if run.verdict:
        return None
    if not (needed and rate):
        return run.seconds_left
    owed = [max(0, needed - draws) for draws in run.states.counts()]
    estimate = (sum(owed) if run.spec.sequential else max(owed)) / rate
    return estimate if run.seconds_left is None else min(estimate, run.seconds_left)
