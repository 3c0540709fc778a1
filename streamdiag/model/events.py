"""The events of a run, as published and as logged in its folder."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, TypeAdapter, ValidationError, WrapValidator

from streamdiag.model.finding import Finding
from streamdiag.model.record import Record
from streamdiag.model.verdict import Verdict


class _Event(Record):
    """Something that happened in a run. `message` says it in a sentence, and `type` names it."""

    type: str
    seq: int = 0  # the place in the run's log
    time: float = 0.0  # seconds since 1970
    message: str


class RunStarted(_Event):
    """The monitor has taken the run."""

    type: Literal["run_started"] = "run_started"


class ChainStarted(_Event):
    """The first draw of `chain` is stored, in warm-up or after."""

    type: Literal["chain_started"] = "chain_started"
    chain: int


class ChainClosed(_Event):
    """`chain` takes no more draws. It has `draws` after warm-up."""

    type: Literal["chain_closed"] = "chain_closed"
    chain: int
    draws: int


class ChainStopped(_Event):
    """`chain` stopped at a limit of `draws` before that could be lifted, so the run ends there."""

    type: Literal["chain_stopped"] = "chain_stopped"
    chain: int
    draws: int


class RuleChanged(_Event):
    """From `draws` a chain on, the rule is `Rule(**settings)`. `revision` counts the changes."""

    type: Literal["rule_changed"] = "rule_changed"
    revision: int
    draws: int
    settings: dict[str, Any]
    earlier_limit: int | None = None  # the most draws a chain, until then


class TransientEnded(_Event):
    """The chains began far off. At `draws` a chain, no trend is left after `burn_in`."""

    type: Literal["transient_ended"] = "transient_ended"
    burn_in: int
    draws: int


class Converged(_Event):
    """The rule passes on draws [burn_in, draws) of every chain."""

    type: Literal["converged"] = "converged"
    burn_in: int
    draws: int


class ConvergenceLost(_Event):
    """With `auto_stop=False`, a rule that had passed no longer does at `draws` a chain."""

    type: Literal["convergence_lost"] = "convergence_lost"
    draws: int


class Trouble(_Event):
    """Something is wrong, as found at `draws` a chain. Each cause is announced once.

    `finding` has the evidence and the remedy, unless the trouble is a chain that sends nothing or
    a full disk. `chain` and `parameter` are the first of those at fault. The run's status says
    whether it still holds.
    """

    type: Literal["trouble"] = "trouble"
    kind: str  # a finding's, or silent, never_started, chain_failed, cannot_judge or disk_full
    chain: int | None = None
    parameter: str | None = None
    draws: int
    finding: Finding | None = None

    @classmethod
    def of(cls, finding: Finding, draws: int) -> Self:
        """The event that announces a finding."""
        return cls(
            kind=finding.kind,
            chain=next(iter(finding.chains), None),
            parameter=next(iter(finding.parameters), None),
            draws=draws,
            finding=finding,
            message=str(finding),
        )


class Abandoned(_Event):
    """Every sampler has gone, and there is no verdict."""

    type: Literal["abandoned"] = "abandoned"
    draws: int


class Rejoined(_Event):
    """A chain that had failed is back, or with no `chain`, a sampler of an abandoned run."""

    type: Literal["rejoined"] = "rejoined"
    chain: int | None = None


class LaterEvent(_Event):
    """An event of a type that a later version has added."""


class VerdictReached(_Event):
    """The run is over, and `verdict` is final."""

    type: Literal["verdict"] = "verdict"
    verdict: Verdict

    @classmethod
    def of(cls, verdict: Verdict) -> Self:
        """The event that announces a verdict."""
        return cls(verdict=verdict, message=verdict.headline)


_KnownEvent = Annotated[
    RunStarted
    | ChainStarted
    | ChainClosed
    | ChainStopped
    | RuleChanged
    | TransientEnded
    | Converged
    | ConvergenceLost
    | Trouble
    | Abandoned
    | Rejoined
    | VerdictReached,
    Field(discriminator="type"),
]


def _known_or_later(given: Any, known: Callable[[Any], Any]) -> Any:
    try:
        return known(given)
    except ValidationError as error:
        if error.errors()[0]["type"] != "union_tag_invalid":
            raise
        return LaterEvent.model_validate(given)


if TYPE_CHECKING:
    Event = _KnownEvent | LaterEvent
else:
    Event = SerializeAsAny[Annotated[_KnownEvent, WrapValidator(_known_or_later)]]


@cache
def event_reader() -> TypeAdapter[Event]:
    return TypeAdapter(Event)


def identities(event: Event) -> set[str]:
    """Keys that an event shares with its repeat, as when a run is rebuilt from its draws.

    A slow or stuck chain may be found in warm-up and again after it, and is logged only once.
    """
    if isinstance(event, Abandoned | Rejoined) or getattr(event, "kind", "") == "chain_failed":
        return set()  # these can truly happen again, and no rebuilding repeats them
    if isinstance(event, Trouble) and event.kind == "slow_chain":
        return {event.kind}
    if isinstance(event, Trouble) and event.kind == "stuck":
        chains = event.finding.chains if event.finding else [event.chain]
        return {f"stuck {chain}" for chain in chains}
    return {event.model_dump_json(exclude={"seq", "time", "message", "finding"})}
