"""What an observer sees of a run. R-hat, ESS and MCSE here are estimates from block summaries."""

from typing import Literal

from streamdiag.wire.model import Figure, Record
from streamdiag.wire.rule import Rule
from streamdiag.wire.verdict import Blocker, Status, Verdict

State = Literal["waiting", "warmup", "sampling", "idle", "damaged"] | Status
Phase = Literal["waiting", "warmup", "sampling", "silent", "closed"]
SortKey = Literal["worst", "column", "name", "mean", "sd", "rhat", "ess", "geweke"]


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


class RunStatus(RunOverview):
    rule: Rule
    burn_in: int = 0
    judged: int = 0  # running figures cover draws [burn_in, judged)
    event_count: int = 0
    chains: list[ChainStatus] = []
    conditions: list[Condition] = []
    blockers: list[Blocker] = []
    history: list[Milestone] = []
    verdict: Verdict | None = None


class ChainFigures(Record):
    mean: Figure
    sd: Figure
    min: Figure
    max: Figure
    geweke: Figure


class ParameterRow(ChainFigures):
    """Pooled figures; `geweke` is that of the chain furthest from zero."""

    name: str
    watched: bool
    note: str = ""  # why it has no diagnostics: fixed, undefined or non-finite
    rhat: Figure
    psrf: Figure
    psrf_upper: Figure
    ess: Figure
    mcse: Figure
    chains: list[ChainFigures] = []
    autocorrelation: list[Figure] = []  # from lag 0, over the window, averaged over chains
    sparkline: list[Figure] = []  # means of stretches of the window


class ParameterTable(Record):
    total: int  # how many parameters match
    burn_in: int
    judged: int
    window: int
    rows: list[ParameterRow]


class ParameterMilestone(Milestone):
    geweke: Figure


class ParameterDetail(Record):
    name: str
    burn_in: int
    draws: int
    trace_starts: list[int]
    trace_low: list[list[Figure]]  # a list a chain, of the first few chains
    trace_high: list[list[Figure]]
    histogram_edges: list[float]
    histogram_counts: list[int]
    window: int
    autocorrelation: list[Figure]
    history: list[ParameterMilestone]
