"""How a run ended, and why."""

from collections.abc import Iterable
from typing import Literal

from streamdiag.model.finding import Finding
from streamdiag.model.record import Figure, Record
from streamdiag.model.text import brief_html, brief_text, listing, plural

Status = Literal["converged", "suspect", "out_of_budget", "failed", "stopped", "ended"]

PASSED = ("converged", "suspect")
MOST_BLOCKERS = 32  # for each condition
_DEATHS = ("chain_failed", "silent")
_TREND_TESTS = ("trend", "slow")

_HEADLINES: dict[Status, str] = {
    "converged": "the rule passed",
    "suspect": "the rule passed, but the draws may be biased",
    "out_of_budget": "the budget ran out before the rule passed",
    "failed": "more draws will not help",
    "stopped": "a person stopped the run",
    "ended": "the draws ran out before the rule passed",
}


class Blocker(Record):
    """One unmet condition of the rule: a sentence, and where they apply a value and its target."""

    condition: str
    message: str
    parameter: str | None = None
    chain: int | None = None
    value: Figure = None
    target: Figure = None

    @property
    def is_max_divergences(self) -> bool:
        """Whether this is the rule's limit on divergences, which no finding states."""
        return self.condition == "divergences" and bool(self.target)

    def __str__(self) -> str:
        return self.message


def too_short(count: int, least: int) -> Blocker:
    message = f"The shortest chain has {plural(count, 'draw')} after warm-up, and needs {least:,}."
    return Blocker(condition="min_draws", value=count, target=least, message=message)


def unexplained(blockers: list[Blocker], findings: list[Finding]) -> list[Blocker]:
    """The blockers to show under the findings: those that no finding has stated already."""
    stated = {"ebfmi" if finding.kind == "low_energy" else finding.kind for finding in findings}
    return [b for b in blockers if b.condition not in stated or b.is_max_divergences]


def worst_of_each_kind(blockers: Iterable[Blocker]) -> list[Blocker]:
    """The first blocker of each condition, which is its worst."""
    worst: dict[str, Blocker] = {}
    for blocker in blockers:
        worst.setdefault(blocker.condition, blocker)
    return list(worst.values())


def beside_findings(blockers: list[Blocker], findings: list[Finding]) -> list[Blocker]:
    """As `unexplained`. With any finding, the worst miss of each threshold is enough."""
    blockers = unexplained(blockers, findings)
    if not findings:
        return blockers
    return worst_of_each_kind([b for b in blockers if b.condition not in _TREND_TESTS] or blockers)


class Verdict(Record):
    """The final word on draws `[burn_in, draws)` of every chain.

    Only the `status` "converged" means that they can be trusted. `findings` names the causes of any
    trouble, gravest first, and `blockers` the conditions of the rule that are unmet. `fixed`,
    `undefined` and `rare` name the parameters that were passed over.
    """

    status: Status
    burn_in: int
    draws: int
    findings: list[Finding] = []
    blockers: list[Blocker] = []
    fixed: list[str] = []
    undefined: list[str] = []
    rare: list[str] = []

    @property
    def passed(self) -> bool:
        """Whether the rule passed, so that the status is "converged" or "suspect"."""
        return self.status in PASSED

    @property
    def headline(self) -> str:
        """The status, its meaning and the range, in a line."""
        first = self.blockers[0].condition if self.blockers else None
        has_died = self.status == "failed" and first in _DEATHS
        return (
            f"{self.status}: {'a sampler died' if has_died else _HEADLINES[self.status]} "
            f"(draws {self.burn_in:,} to {self.draws:,} of each chain)"
        )

    @property
    def remarks(self) -> list[str]:
        """What was passed over, in sentences."""
        kinds = (
            ("Fixed, so not judged", self.fixed),
            ("NaN in every draw, so not judged", self.undefined),
            ("Under 10 draws differ from the rest, so poorly estimated", self.rare),
        )
        return [f"{label}: {listing(names)}." for label, names in kinds if names]

    def __str__(self) -> str:
        return "\n  ".join(self.lines())

    def __repr__(self) -> str:
        return brief_text(self.lines())

    def _repr_html_(self) -> str:
        return brief_html(self.lines())

    def lines(self) -> list[str]:
        """The headline, and then a sentence for each finding, unmet condition and remark."""
        blockers = beside_findings(self.blockers, self.findings)
        return [self.headline, *map(str, self.findings), *map(str, blockers), *self.remarks]
