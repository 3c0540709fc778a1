"""What an observer asks and sees of parameters. R-hat, ESS and MCSE are estimates."""

from typing import Literal

from pydantic import Field

from streamdiag.wire.model import LONGEST_NAME, Figure, Record
from streamdiag.wire.status import Milestone

SortKey = Literal["worst", "column", "name", "mean", "sd", "rhat", "ess", "geweke"]


class Window(Record):
    """The latest draws, over which autocorrelation is measured."""

    window: int = Field(default=1024, ge=2, le=1 << 20)
    lags: int = Field(default=100, ge=0, le=10_000)  # 0 leaves autocorrelation out


class TableQuery(Window):
    sort: SortKey = "worst"
    reverse: bool = False
    match: str = Field(default="", max_length=LONGEST_NAME)  # part of a name, or a glob
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=20, ge=0, le=1_000)
    by_chain: bool = False


class DetailQuery(Window):
    name: str = Field(max_length=LONGEST_NAME)
    points: int = Field(default=200, ge=1, le=4_000)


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
    sparkline: list[Figure] = []  # means of stretches of the window, over the first few chains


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
