"""What an observer sees of a run. R-hat, ESS and MCSE here are estimates from block summaries."""

from typing import Literal

from streamdiag.wire.model import Figure, Record
from streamdiag.wire.rule import Rule
from streamdiag.wire.verdict import Blocker, Status, Verdict

State = Literal["waiting", "warmup", "sampling", "idle", "damaged"] | Status
Phase = Literal["waiting", "warmup", "sampling", "silent", "closed"]


class Condition(Record):
    """One part of the rule, with the parameter that is furthest from meeting it."""

    condition: str
    label: str
    parameter: str | None = None
    value: Figure = None
    target: float
    at_least: bool
    met: bool
    estimate: bool = False


class Milestone(Record):
    """The worst figures over the watched parameters at one length."""

    draws: int
    rhat: Figure
    psrf: Figure
    psrf_upper: Figure
    ess: Figure


class ChainStatus(Record):
    chain: int
    phase: Phase
    warmup: int
    draws: int
    draws_per_second: Figure = None
    acceptance: Figure = None
    divergences: int | None = None
    ebfmi: Figure = None


class RunOverview(Record):
    id: str
    name: str
    state: State  # `idle`: unfinished, and no sampler has called since the monitor started
    started: float = 0.0
    seconds: float = 0.0
    chain_count: int = 0
    parameter_count: int = 0
    draws: int = 0  # after warm-up, that every chain has
    progress: float = 0.0  # 0 to 1, an estimate
    draws_per_second: Figure = None  # of the slowest running chain
    seconds_left: Figure = None
    bytes_on_disk: int = 0
    reason: str = ""  # a sentence: what blocks the stop, or the verdict


class Standing(Record):
    """How draws [burn_in, judged) stand against the rule."""

    burn_in: int = 0
    judged: int = 0
    draws_needed: int | None = None  # an estimate of the length at the stop
    conditions: list[Condition] = []
    blockers: list[Blocker] = []
    history: list[Milestone] = []


class RunStatus(Standing, RunOverview):
    rule: Rule
    event_count: int = 0
    chains: list[ChainStatus] = []
    verdict: Verdict | None = None
