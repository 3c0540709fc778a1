"""How a run ended, and why."""

from typing import Literal

from streamdiag.model.record import Figure, Record
from streamdiag.model.text import listing

Status = Literal["converged", "suspect", "out_of_budget", "failed", "stopped", "ended"]

MOST_BLOCKERS = 32  # for each condition

_HEADLINES: dict[Status, str] = {
    "converged": "the rule passed",
    "suspect": "the rule passed, but the sampler reports trouble",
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

    def __str__(self) -> str:
        return self.message


class Verdict(Record):
    """The final word on draws `[burn_in, draws)` of every chain.

    Only the `status` "converged" means that they can be trusted; `blockers` says what is wrong
    otherwise. `fixed`, `undefined` and `rare` name the parameters that were passed over.
    """

    status: Status
    burn_in: int
    draws: int
    blockers: list[Blocker] = []
    fixed: list[str] = []
    undefined: list[str] = []
    rare: list[str] = []

    @property
    def headline(self) -> str:
        """The status, its meaning and the range, in a line."""
        return (
            f"{self.status}: {_HEADLINES[self.status]} "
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
        return "\n  ".join([self.headline, *map(str, self.blockers), *self.remarks])
