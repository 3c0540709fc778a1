"""What an observer sees of a run and its parameters. R-hat, ESS and MCSE here are estimates."""

from typing import Literal

from pydantic import Field

from streamdiag.model.finding import Finding
from streamdiag.model.record import LONGEST_NAME, Figure, Record
from streamdiag.model.rule import Rule
from streamdiag.model.text import brief_html, brief_text, duration, plural
from streamdiag.model.verdict import Blocker, Status, Verdict

State = Literal["waiting", "warmup", "sampling", "idle", "abandoned", "newer", "damaged"] | Status
RUNNING = ("waiting", "warmup", "sampling")  # states
Phase = Literal["waiting", "warmup", "sampling", "silent", "failed", "closed"]
# The conditions of blockers that no figure or finding shows.
OUTSIDE_THE_DRAWS = (
    "monitor",
    "disk_full",
    "silent",
    "never_started",
    "max_time",
    "chain_failed",
    "abandoned",
)


class Condition(Record):
    """One part of the rule, with the parameter that is furthest from meeting it.

    `value` must be at least `target` if `at_least`, else at most. It is exact unless `estimate`.
    """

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
    """One chain's progress and its sampler's statistics; None where the sampler does not say.

    `warmup` and `draws` count the draws stored in warm-up and after it, as `warmup_divergences` and
    `divergences` do the divergent ones. `step_size`, `steps` (a draw), `tree_depth` and
    `log_density` are typical of the chain's latest draws, in warm-up too.
    """

    chain: int
    phase: Phase
    warmup: int
    draws: int
    draws_per_second: Figure = None
    acceptance: Figure = None
    divergences: int | None = None
    warmup_divergences: int | None = None
    ebfmi: Figure = None
    step_size: Figure = None
    steps: Figure = None
    tree_depth: Figure = None
    log_density: Figure = None


class RunOverview(Record):
    """A run in brief, as the list of runs shows it.

    `progress` and `seconds_left` forecast the pass of the rule, and nothing else. There is no
    forecast at first, nor while the run is not `progressing`. `seconds_to_limit` is the time until
    the run must end, pass or not, and `over_budget` says that this will come before the pass.
    """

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
    seconds_to_limit: Figure = None
    over_budget: bool = False
    progressing: bool = True
    bytes_on_disk: int = 0
    cause: str = ""  # the message of the gravest finding
    reason: str = ""  # a sentence: what blocks the stop, or the verdict


class RuleProgress(Record):
    """How draws [burn_in, judged) stand against the rule.

    `findings` names the causes of any trouble, gravest first. `conditions` has each part of the
    rule beside its target, `blockers` a sentence for each miss, and `history` earlier figures.
    """

    burn_in: int = 0
    judged: int = 0
    draws_needed: int | None = None  # an estimate of the length at the stop
    final: bool = False  # the range is a verdict's, and the conditions are those that it rests on
    progressing: bool = True  # False while a finding says that more draws bring a pass no nearer
    findings: list[Finding] = []
    conditions: list[Condition] = []
    blockers: list[Blocker] = []
    history: list[Milestone] = []


class RunStatus(RuleProgress, RunOverview):
    """All that is known of a run now: what `Run.status` returns.

    Start with `state`, `findings` and `reason`. `chains` has each chain's progress, `conditions`
    the rule's figures, and `verdict` is None while the run goes on. `findings` may go beyond the
    verdict's: it also has those of warm-up, of the chains' speeds, and of draws past a pass.
    """

    rule: Rule
    continued_from: str | None = None  # the id of the run whose draws it began with
    held: int = 0  # how many of those each chain has
    judged_from: int = 0  # the length from which the rule holds
    event_count: int = 0
    chains: list[ChainStatus] = []
    verdict: Verdict | None = None

    def __repr__(self) -> str:
        return brief_text(self._lines())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return brief_html(self._lines())

    def _lines(self) -> list[str]:
        lead = (
            f"Run {self.name!r} is {self.state}: {plural(self.chain_count, 'chain')} x "
            f"{plural(self.draws, 'draw')} in {duration(self.seconds)}"
        )
        if self.seconds_left is not None and not self.over_budget:
            lead += f", ~{duration(self.seconds_left)} left"
        ending = [self.verdict.headline] if self.verdict else []
        causes = [str(finding) for finding in self.findings]
        reason = [line for line in reason_unless_finding(self) if line not in ("", *ending)]
        return [lead, *ending, *causes, *reason]


def reason_unless_finding(status: RunStatus) -> list[str]:
    """The status's reason, unless that is a finding, which is shown as such."""
    remedies = tuple(finding.remedy for finding in status.findings)
    return [] if status.reason.endswith(remedies) else [status.reason]


SortKey = Literal["worst", "column", "name", "mean", "sd", "rhat", "ess", "geweke"]


class Window(Record):
    """The latest draws, over which autocorrelation is measured."""

    window: int = Field(default=1024, ge=2, le=1 << 20)
    lags: int = Field(default=100, ge=0, le=10_000)  # 0 leaves autocorrelation out


class TableQuery(Window):
    """Which parameters to list, and in what order; `by_chain` adds each chain's figures."""

    sort: SortKey = "worst"
    reverse: bool = False
    match: str = Field(default="", max_length=LONGEST_NAME)  # part of a name, or a glob
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=20, ge=0, le=1_000)
    by_chain: bool = False


class DetailQuery(Window):
    """Which parameter to describe, and the most `points` in each chain's trace."""

    name: str = Field(max_length=LONGEST_NAME)
    points: int = Field(default=200, ge=1, le=4_000)


class WarmupQuery(Record):
    """Three warm-up traces: the log density and the tuning, or the parameters from `offset` on."""

    offset: int | None = Field(default=None, ge=0)
    points: int = Field(default=200, ge=1, le=4_000)


class ChainFigures(Record):
    """A parameter's running figures in one chain, after the burn-in; `geweke` is a z-score."""

    mean: Figure
    sd: Figure
    min: Figure
    max: Figure
    geweke: Figure


class ParameterRow(ChainFigures):
    """A parameter's running figures over all chains, after the burn-in.

    `rhat`, `ess` and `mcse` are estimates, and `rhat` takes no ranks. `exact_rhat` is the one that
    the rule judges, given for a screenful of a finished run's rows. `geweke` is that of the chain
    furthest from zero.
    """

    name: str
    watched: bool
    note: str = ""  # why it has no diagnostics: fixed, undefined or non-finite
    rhat: Figure
    exact_rhat: Figure = None
    psrf: Figure
    psrf_upper: Figure
    ess: Figure
    mcse: Figure
    most_mcse: Figure = None  # that the rule's `within` and `mcse` allow its mean
    chains: list[ChainFigures] = []
    autocorrelation: list[Figure] = []  # from lag 0, over the window, averaged over chains
    sparkline: list[Figure] = []  # means of stretches of the window, over the first few chains


class ParameterTable(Record):
    """Some parameters' figures on draws [burn_in, judged)."""

    total: int  # how many parameters match
    burn_in: int
    judged: int
    window: int
    rows: list[ParameterRow]


class ParameterMilestone(Milestone):
    """One parameter's running figures at one length."""

    geweke: Figure


class ParameterDetail(Record):
    """One parameter's figures, trace, histogram and history: what `Run.parameter` returns.

    The trace gives the least and greatest draw of each stretch that begins at `trace_starts`.
    """

    name: str
    row: ParameterRow
    burn_in: int
    draws: int
    trace_starts: list[int]
    trace_low: list[list[Figure]]  # a list a chain, of the first few chains
    trace_high: list[list[Figure]]
    histogram_edges: list[float]
    histogram_counts: list[int]  # of the draws after the burn-in, thinned if they are very many
    histogram_outside: float = 0.0  # the share of them in far tails, beyond the edges
    discrete: bool = False  # each bin holds one value
    window: int
    autocorrelation: list[Figure]
    history: list[ParameterMilestone]


class WarmupTraces(Record):
    """Every `stride`-th warm-up draw of the first few chains, each as far as it has come."""

    stride: int
    draws: int  # of the longest
    traces: dict[str, list[list[Figure]]]  # by name, a list a chain
