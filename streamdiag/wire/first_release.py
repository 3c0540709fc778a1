"""The forms in which streamdiag's first release can read what came after it.

That release takes a rule setting, an event, a kind of trouble or a state that it does not know for
damage, or fails on it. Two versions may share a home or a monitor, so it is given stand-ins. Later
releases pass over what they do not know.
"""

import json
from typing import Any

from streamdiag.model.events import Event, Trouble, event_reader
from streamdiag.model.rule import Rule
from streamdiag.model.spec import RunSpec
from streamdiag.wire import messages as m

_SETTINGS = frozenset({
    "rhat", "ess", "min_draws", "auto_stop", "psrf", "geweke", "mcse", "only", "ignore",
    "max_draws", "max_time", "max_divergences",
})  # fmt: skip
_BESIDE = {"give_up", "count_warmup"}  # stored beside `rule`: it can judge without them
_EVENTS = frozenset({
    "run_started", "chain_started", "chain_closed", "transient_ended", "converged",
    "convergence_lost", "verdict",
})  # fmt: skip
_TROUBLES = frozenset(
    {"stuck", "duplicate", "silent", "never_started", "non_finite", "divergences", "disk_full"}
)
_STATES = {"abandoned": "idle", "newer": "idle"}


def sent_it(header: bytes) -> bool:
    """Whether a request is from that release's Python client, which names no `release`."""
    return header.startswith(b'{"v":1,"id":') and b'"release":' not in header


def encode_reply(reply: m.Reply) -> bytes:
    if isinstance(reply, m.Ack | m.Failure):
        return m.encode(reply)
    if isinstance(reply, m.Answer) and reply.events:
        reply = reply.model_copy(update={"events": [_stand_in(e) or e for e in reply.events]})
    fields = json.loads(m.encode(reply))
    status = fields.get("status")
    if holder := status or fields.get("spec"):
        holder["rule"] = {name: x for name, x in holder["rule"].items() if _knows(name, x)}
    for run in [status] if status else fields.get("runs") or ():
        run["state"] = _STATES.get(run["state"], run["state"])
        for chain in run.get("chains", ()):
            chain["phase"] = "silent" if chain["phase"] == "failed" else chain["phase"]
    return json.dumps(fields).encode()


def event_line(event: Event) -> str:
    """For `events.jsonl`. A stand-in holds the true event under `event`."""
    if not (stand_in := _stand_in(event)):
        return event.model_dump_json() + "\n"
    return f'{stand_in.model_dump_json()[:-1]},"event":{event.model_dump_json()}}}\n'


def read_event_line(line: bytes) -> Event:
    """Raises `ValueError` if it is no event."""
    fields = json.loads(line)
    is_stand_in = isinstance(fields, dict) and "event" in fields
    return event_reader().validate_python(fields["event"] if is_stand_in else fields)


def unknown_settings(rule: Rule) -> set[str]:
    """Those without which that release would judge a run wrongly."""
    return {name for name, value in rule.stated().items() if not _knows(name, value)} - _BESIDE


def stored_spec(spec: RunSpec, *, finished: bool = False) -> bytes:
    """For `spec.json`. Settings that the first release may ignore stand beside the rule.

    It does not know `judged_from`, so the `min_draws` that it reads is at least that. An unknown
    setting stays in the rule until the run is `finished`, so that it refuses to judge the run.
    """
    beside = _BESIDE | unknown_settings(spec.rule) if finished else _BESIDE
    left_out = (m.defaults_in(spec.rule) - _SETTINGS) | beside
    stand_in = spec.rule.changed(min_draws=max(spec.rule.min_draws, spec.judged_from))
    text = spec.model_copy(update={"rule": stand_in}).model_dump_json(exclude={"rule": left_out})
    beside = beside | {"min_draws"} if spec.judged_from else beside
    return f"{text[:-1]},{spec.rule.model_dump_json(include=beside)[1:]}".encode()


def stored_spec_fields(content: bytes) -> dict[str, Any]:
    """Raises `ValueError` if it is no spec."""
    fields = json.loads(content)
    if not (isinstance(fields, dict) and isinstance(fields.setdefault("rule", {}), dict)):
        raise ValueError("it is not a run's description")
    fields["rule"] |= {name: fields.pop(name) for name in Rule.model_fields if name in fields}
    return fields


def _knows(setting: str, value: object) -> bool:
    return setting in _SETTINGS and not isinstance(value, dict)


def _stand_in(event: Event) -> Trouble | None:
    if event.type in _EVENTS or getattr(event, "kind", None) in _TROUBLES:
        return None
    return Trouble(
        kind="stuck" if getattr(event, "finding", None) else "silent",
        chain=getattr(event, "chain", None),
        draws=getattr(event, "draws", 0),
        seq=event.seq,
        time=event.time,
        message=event.message,
    )
