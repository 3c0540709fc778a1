"""Requests and replies: a JSON header frame, then for draws a frame of little-endian float64."""

import contextlib
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from streamdiag.model.errors import InputError, MonitorError
from streamdiag.model.events import Event
from streamdiag.model.record import MOST_CHAINS, MOST_COLUMNS, Record, first_problem
from streamdiag.model.rule import Rule
from streamdiag.model.spec import Name, RunSpec
from streamdiag.model.status import (
    DetailQuery,
    ParameterDetail,
    ParameterTable,
    RunOverview,
    RunStatus,
    TableQuery,
    WarmupQuery,
    WarmupTraces,
)
from streamdiag.model.verdict import Verdict

VERSION = 1
RELEASE = 2  # raised by one for each release of streamdiag, so that two can tell the older
LONGEST_ERROR = 1_000  # characters
FLOAT = "<f8"
MOST_READ_VALUES = 1 << 21
LARGEST_STATE = 32 << 20  # bytes

Count = Annotated[int, Field(ge=0, lt=1 << 53)]
Token = Annotated[str, Field(min_length=1, max_length=64)]
Code = Literal[
    "invalid", "denied", "unknown_run", "damaged", "gap", "conflict", "busy", "full", "internal",
    "copying",
]  # fmt: skip


class Refusal(Exception):
    """A request that the monitor turns down; it becomes a `Failure` reply."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code: Code = code


def run_deleted(run_id: str) -> Refusal:
    return Refusal("unknown_run", f"Run {run_id} has been deleted.")


class StillCopying(MonitorError):
    """A continued run is not ready yet, so its start is to be sent again."""


class Message(Record):
    v: int = VERSION
    id: Count = 0  # a reply repeats its request's; a notice has 0
    release: Count = Field(default=1, exclude=True)  # its sender's; `encode` writes ours


class AboutRun(Message):
    run: Name  # an id, or a name for the newest run that has it


class Start(Message):
    type: Literal["start"] = "start"
    key: Token  # a resent request finds the run that it already started
    spec: RunSpec
    continue_from: Name | None = None  # a run whose draws the new one begins with


class Open(AboutRun):
    type: Literal["open"] = "open"


class AboutRows(AboutRun):
    chain: Count
    chains: int = Field(default=1, ge=1, le=MOST_CHAINS)
    start: Count
    rows: Count
    warmup: bool = False

    def chains_among(self, count: int) -> range:
        """Raises `Refusal` if a run of `count` chains lacks one of them."""
        if self.chain + self.chains > count:
            raise Refusal("invalid", f"This run has chains 0 to {count - 1}. Use one of those.")
        return range(self.chain, self.chain + self.chains)


class Push(AboutRows):
    type: Literal["push"] = "push"
    writer: Token
    resume: bool = False
    close: bool = False
    handed_on: bool = False  # a copy may go on with the chain, so this sampler may leave
    stopped_at: Count | None = None  # the limit at which its sampler was told to stop
    error: str | None = Field(default=None, max_length=LONGEST_ERROR)  # what its sampler died of


class Ping(AboutRun):
    type: Literal["ping"] = "ping"


class Stop(AboutRun):
    type: Literal["stop"] = "stop"


class SetRule(AboutRun):
    """Its fields have the meanings that `Rule.edited` gives them."""

    type: Literal["set_rule"] = "set_rule"
    settings: dict[str, Any] = Field(default={}, max_length=100)
    clear: tuple[str, ...] = Field(default=(), max_length=100)
    replace: bool = False  # begin from the default rule, and not from the run's
    key: Token | None = None  # a resent request finds that it has been carried out
    interface: str = "python"


class GetOrders(AboutRun):
    type: Literal["orders"] = "orders"


class Remove(AboutRun):
    type: Literal["remove"] = "remove"
    force: bool = False  # even if it has no verdict


class SaveState(AboutRun):
    """Its second frame is the state."""

    type: Literal["save_state"] = "save_state"
    name: Name


class GetState(AboutRun):
    type: Literal["saved_state"] = "saved_state"
    name: Name


class Leave(Message):
    """Asks a monitor that was started on demand to make way; any other ignores it."""

    type: Literal["leave"] = "leave"


class GetRuns(Message):
    type: Literal["runs"] = "runs"
    name: Name | None = None


class GetStatus(AboutRun):
    type: Literal["status"] = "status"
    fresh: bool = False  # wait a moment for figures that include every stored draw


class GetEvents(AboutRun):
    type: Literal["events"] = "events"
    since: Count = 0
    wait: bool = False


class GetVerdict(AboutRun):
    type: Literal["verdict"] = "verdict"
    wait: float = Field(default=0, ge=0, le=5)  # seconds
    unless_abandoned: bool = False  # do not wait if the run is abandoned


class GetTable(AboutRun):
    type: Literal["parameters"] = "parameters"
    query: TableQuery = Field(default_factory=TableQuery)


class GetDetail(AboutRun):
    type: Literal["parameter"] = "parameter"
    query: DetailQuery


class GetWarmup(AboutRun):
    type: Literal["warmup"] = "warmup"
    query: WarmupQuery = Field(default_factory=WarmupQuery)


class Read(AboutRows):
    type: Literal["read"] = "read"
    columns: tuple[Count, ...] | None = Field(default=None, max_length=MOST_COLUMNS)  # or all


class Ack(Message):
    type: Literal["ack"] = "ack"
    stop: bool = False
    limit: int | None = None  # a chain stops on reaching this many draws
    seconds_left: float | None = None  # of `max_time`
    notice: str | None = None  # for the sampler's user
    revision: int = 0  # how often the rule has changed; only a change can raise the limit
    rule: dict[str, Any] | None = None  # its settings, once it has changed


class RuleSet(Message):
    type: Literal["rule_set"] = "rule_set"
    orders: Ack
    draws: int  # from which the rule holds
    message: str
    warnings: list[str] = []


class Opened(Message):
    type: Literal["opened"] = "opened"
    run: str
    orders: Ack
    spec: RunSpec | None = None  # left out for the client that sent it, unless it has changed
    held: int = 0  # draws a chain, from the run that it continues
    continued_from: str | None = None
    warnings: list[str] = []  # for that client's user: settings that have no effect
    notice: str | None = None  # also for that user: the stored runs take much space


class Failure(Message):
    type: Literal["error"] = "error"
    code: Code
    message: str

    def error(self) -> InputError | MonitorError:
        """The exception that a client's user gets."""
        if self.code == "copying":
            return StillCopying(self.message)
        if self.code == "invalid" and self.release != RELEASE:
            return InputError(f"{self.message} {_which_to_upgrade(self)}")
        if self.code in ("invalid", "unknown_run", "gap", "conflict"):
            return InputError(self.message)
        return MonitorError(self.message)


class Answer(Message):
    """The reply to an observer; the field named as the request's type is set."""

    type: Literal["answer"] = "answer"
    runs: list[RunOverview] | None = None
    status: RunStatus | None = None
    events: list[Event] | None = None
    verdict: Verdict | None = None
    parameters: ParameterTable | None = None
    parameter: ParameterDetail | None = None
    warmup: WarmupTraces | None = None
    saved_state: bool | None = None  # whether there is one, in the second frame
    abandoned: str | None = None  # with no verdict: a sentence, if all the samplers have gone
    unrecorded: Verdict | None = None  # with no verdict: a stop that the disk refuses to take


Writing = Start | Push | Ping | Stop | Remove | SaveState | SetRule
Reading = (
    Open | GetRuns | GetStatus | GetEvents | GetVerdict | GetTable | GetDetail | GetWarmup | Read
    | GetState | GetOrders
)  # fmt: skip
Request = Writing | Reading | Leave
Reply = Ack | RuleSet | Opened | Failure | Answer


_DEFERRED = ConfigDict(defer_build=True)
_requests = TypeAdapter[Request](Annotated[Request, Field(discriminator="type")], config=_DEFERRED)
_replies = TypeAdapter[Reply](Annotated[Reply, Field(discriminator="type")], config=_DEFERRED)


def encode(message: Message) -> bytes:
    """A start leaves out the rule's defaults, since an older monitor may not know them all."""
    left_out = (
        {"spec": {"rule": defaults_in(message.spec.rule)}} if isinstance(message, Start) else None
    )
    return b'{"release":%d,' % RELEASE + message.model_dump_json(exclude=left_out).encode()[1:]


def defaults_in(rule: Rule) -> set[str]:
    """The settings that `Rule.stated` leaves out."""
    return Rule.model_fields.keys() - rule.stated()


def drop_later_settings(holder: dict[str, Any]) -> list[str]:
    """Take from `holder["rule"]` the settings that this version lacks, and return their names."""
    later = [name for name in holder.get("rule", ()) if name not in Rule.model_fields]
    for name in later:
        del holder["rule"][name]
    return later


def decode_reply(header: bytes) -> Reply:
    """Raises `MonitorError` for one that this version cannot read."""
    with contextlib.suppress(ValidationError):
        return _replies.validate_json(header)
    try:
        fields = json.loads(header)
        drop_later_settings(fields.get("spec") or fields.get("status") or {})
        return _replies.validate_python(fields)
    except ValueError, TypeError, AttributeError:
        remedy = _which_to_upgrade(version_and_id(header))
        raise MonitorError(f"The monitor's reply cannot be read. {remedy}") from None


def _which_to_upgrade(reply: Message) -> str:
    if reply.release < RELEASE:
        return "The monitor runs an older version of streamdiag: upgrade it, and start it again."
    return "The monitor runs a later version of streamdiag: upgrade this one."


def decode_request(frames: Sequence[bytes | memoryview]) -> tuple[Request, memoryview]:
    """Raises `Refusal`, whatever is wrong with the frames."""
    if not 1 <= len(frames) <= 2:
        raise Refusal("invalid", f"A message has {len(frames):,} frames. Send one or two.")
    header = bytes(frames[0])
    try:
        request = _requests.validate_json(header)
    except ValidationError as error:
        _check_version(version_and_id(header))
        raise Refusal("invalid", first_problem(error)) from None
    _check_version(request)
    return request, memoryview(frames[1] if len(frames) == 2 else b"")


def check_state_size(size: int) -> None:
    if size > LARGEST_STATE:
        raise InputError(
            f"The state has {size:,} bytes, and the limit is {LARGEST_STATE:,}. Save less, or save "
            "it in parts under several names."
        )


def version_and_id(header: bytes) -> Message:
    """The version and id of a header that may be wrong in other ways."""
    try:
        return Message.model_validate_json(header)
    except ValidationError:
        return Message()


def _check_version(message: Message) -> None:
    if message.v != VERSION:
        raise Refusal(
            "invalid",
            f"This monitor speaks protocol {VERSION}, and the client another. "
            "Install the same streamdiag on both sides.",
        )
