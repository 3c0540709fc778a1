"""How pipes that know nothing of each other come to share one run."""

import hashlib
import secrets
import time
from typing import NamedTuple

from streamdiag.client.observer import Observer
from streamdiag.client.run import Run
from streamdiag.errors import InputError
from streamdiag.text import listing
from streamdiag.wire import messages as m
from streamdiag.wire.rule import Rule
from streamdiag.wire.spec import RunSpec
from streamdiag.wire.status import RunStatus

SIBLING_SECONDS = 3.0  # pipes that are launched together reach the monitor within this


class Plan(NamedTuple):
    name: str
    chains: int
    chain: int | None  # None if this pipe carries them all
    rule: Rule
    sequential: bool
    start: int | None
    key: str | None


def join(observer: Observer, plan: Plan, names: tuple[str, ...]) -> Run:
    spec = RunSpec.checked(
        names, plan.rule, None, name=plan.name, chains=plan.chains, sequential=plan.sequential
    )
    if plan.key is not None:
        run = _started(observer, spec, "key", plan.key)
    elif plan.start is not None:
        run = plan.name
    elif plan.chain is None or plan.chains == 1:
        run = _started(observer, spec, "alone", secrets.token_hex(16))
    else:
        run = _shared(observer, spec, plan.chain)
    opened = observer.open(run)
    assert opened.spec
    _check_same(opened.spec, spec)
    return Run(observer, opened, spec, started_here=False)


def _started(observer: Observer, spec: RunSpec, *seed: str) -> str:
    """Requests with the same key start one run between them."""
    key = hashlib.sha256(repr((spec.name, *seed)).encode()).hexdigest()
    return observer.ask(m.Start(key=key, spec=spec), m.Opened).run


def _shared(observer: Observer, spec: RunSpec, chain: int) -> str:
    """The newest run of the name if it lacks this chain, or else the run that follows it."""
    newest = _newest(observer, spec.name)
    if newest and _lacks(newest, chain) and newest.seconds > SIBLING_SECONDS:
        # It may be left from a failed launch; if so, a sibling is about to start the next.
        time.sleep(SIBLING_SECONDS)
        newest = _newest(observer, spec.name)
    if newest and _lacks(newest, chain):
        return newest.id
    return _started(observer, spec, "after", newest.id if newest else "")


def _newest(observer: Observer, name: str) -> RunStatus | None:
    named = (run for run in observer.runs() if run.name == name and run.state != "damaged")
    return next((observer.status(run.id) for run in named), None)


def _lacks(run: RunStatus, chain: int) -> bool:
    if run.verdict or chain >= len(run.chains):
        return False
    own = run.chains[chain]
    return not (own.draws or own.warmup or own.phase == "closed")


def _check_same(found: RunSpec, wanted: RunSpec) -> None:
    if found.names != wanted.names:
        difference = f"the columns {listing(found.names)}, not {listing(wanted.names)}"
    else:
        has, wants = (
            {"chains": spec.chains, "sequential": spec.sequential, **spec.rule.model_dump()}
            for spec in (found, wanted)
        )
        difference = listing([f"{k}={has[k]}, not {wants[k]}" for k in has if has[k] != wants[k]])
    if difference:
        raise InputError(
            f"Run {found.name!r} has {difference}. Give all its pipes the same columns and "
            "options, or choose another --name."
        )
