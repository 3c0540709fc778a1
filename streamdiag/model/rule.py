"""The stop rule's settings."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from streamdiag.model.errors import InputError
from streamdiag.model.names import matcher, split_names
from streamdiag.model.record import LONGEST_NAME, MOST_PATTERNS, Record, past_limit
from streamdiag.model.text import listing

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400}
_TIME = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?(s|m|min|h|d)")
_PATTERN_LISTS = ("only", "ignore")
_DRAWS_ASSUMED_IN_MAX_TIME = 100_000
_MOST_QUANTILES = 20
USUAL_ESS = 400.0
PER_PATTERN = ("ess", "mcse", "within")  # the settings that take a value for each pattern


def as_seconds(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and (match := _TIME.fullmatch(value)):
        return float(match[1]) * _SECONDS[match[2]]
    return value


def _as_patterns(value: object) -> object:
    return (value,) if isinstance(value, str) else () if value is None else value


def _as_shares(value: object) -> object:
    return (value,) if isinstance(value, Real) else () if value is None else value


_Pattern = Annotated[str, Field(max_length=LONGEST_NAME)]
_Positive = Annotated[float, Field(gt=0)]
_Share = Annotated[float, Field(gt=0, lt=1)]
_ONE_OR_EACH = Discriminator(lambda given: "each" if isinstance(given, Mapping) else "one")
_SOME = Field(min_length=1, max_length=MOST_PATTERNS)

Patterns = Annotated[
    tuple[_Pattern, ...], Field(max_length=MOST_PATTERNS), BeforeValidator(_as_patterns)
]
Positives = Annotated[
    Annotated[_Positive, Tag("one")] | Annotated[dict[_Pattern, _Positive], _SOME, Tag("each")],
    _ONE_OR_EACH,
]
Shares = Annotated[
    Annotated[_Share, Tag("one")] | Annotated[dict[_Pattern, _Share], _SOME, Tag("each")],
    _ONE_OR_EACH,
]
Quantiles = Annotated[
    tuple[_Share, ...],
    Field(max_length=_MOST_QUANTILES),
    BeforeValidator(_as_shares),
    AfterValidator(lambda shares: tuple(sorted(set(shares)))),
]


class Rule(Record):
    """When a run is good enough to stop, such as `Rule(ess=1000, max_time="12h")`.

    The thresholds are `rhat` (1.01) and `ess` (400), and if wanted `psrf` and `geweke`. A precision
    is `within`, the half-width of the mean's 95% Monte Carlo interval, or `mcse`, as a share of the
    sd; `quantiles` are held to it too. `ess`, `within` and `mcse` take one value, or one for each
    pattern, as in `{"tau": 4000, "*": 400}`, where the first that matches holds. `only` and
    `ignore` choose the parameters by glob.

    No stop comes before `min_draws`, nor by itself without `auto_stop`. Unless you give
    `min_draws`, the end of warm-up counts towards its 1,024 (`count_warmup`). `max_draws`,
    `max_time` and `max_divergences` are the budget. With `max_draws` or `max_time`, a run that they
    cannot mend ends `failed` early, unless `give_up` is False.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    rhat: float = Field(default=1.01, gt=1, description="Largest rank-normalised R-hat.")
    ess: Positives = Field(default=USUAL_ESS, description="Least bulk and tail ESS.")
    within: Positives | None = Field(
        default=None, description="Largest half-width of the mean's 95% Monte Carlo interval."
    )
    mcse: Shares | None = Field(
        default=None, description="Largest MCSE of the mean, as a share of the sd."
    )
    quantiles: Quantiles = Field(
        default=(), description="Hold these quantiles, such as 0.975, to within and mcse too."
    )
    min_draws: int = Field(default=1024, ge=0, description="Least draws a chain.")
    count_warmup: bool = Field(
        default=True, description="Count warm-up towards min_draws. Off if you give min_draws."
    )
    auto_stop: bool = Field(default=True, description="Stop the samplers on convergence.")
    give_up: bool = Field(default=True, description="Stop early if the budget cannot mend the run.")
    psrf: float | None = Field(default=None, gt=1, description="Largest Gelman-Rubin PSRF.")
    geweke: float | None = Field(default=None, gt=0, description="Largest Geweke |z| of a chain.")
    only: Patterns = Field(default=(), description="Judge only parameters matching this pattern.")
    ignore: Patterns = Field(default=(), description="Leave out parameters matching this pattern.")
    max_draws: int | None = Field(default=None, ge=1, description="Most draws a chain.")
    max_time: Annotated[float | None, BeforeValidator(as_seconds)] = Field(
        default=None, gt=0, description="Longest run: seconds, or a time such as 90m, 12h or 7d."
    )
    max_divergences: int | None = Field(
        default=None, ge=0, description="Most divergences after warm-up, over all chains."
    )

    if not TYPE_CHECKING:

        def __init__(self, /, **settings):
            try:
                super().__init__(**settings)
            except ValidationError as error:
                raise InputError(_explain(error)) from None

    @field_validator("min_draws", "max_draws", "max_divergences")
    @classmethod
    def _check_size(cls, count: int | None) -> int | None:
        if count and count > 1e300:  # the checks and the forecasts work in floats
            raise ValueError("It is too large")
        return count

    @model_validator(mode="before")
    @classmethod
    def _add_implied(cls, given: Any) -> Any:
        return _with_implied(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check_quantiles(self) -> Self:
        if self.quantiles and not (self.within or self.mcse):
            raise ValueError(
                "quantiles are held to within or mcse, and the rule has neither. Add one, such as "
                "within=0.01, or drop quantiles."
            )
        return self

    def __eq__(self, other: object) -> bool:
        """The order of patterns counts, since the first that matches holds."""
        return (
            isinstance(other, Rule)
            and super().__eq__(other)
            and all([*self.by_pattern(name)] == [*other.by_pattern(name)] for name in PER_PATTERN)
        )

    def __hash__(self) -> int:
        return hash(frozenset(self.stated()))

    def __repr_args__(self) -> Any:
        return self.stated().items()

    def stated(self) -> dict[str, Any]:
        """The fewest settings that give this rule."""
        stated = {name: x for name, x in self if x != Rule.model_fields[name].default}
        if self.count_warmup:
            return stated | ({"count_warmup": True} if "min_draws" in stated else {})
        del stated["count_warmup"]
        return stated | {"min_draws": self.min_draws}

    def by_pattern(self, setting: str) -> dict[str, float]:
        """The values of `ess`, `within` or `mcse`. The first pattern that matches a name holds."""
        given = getattr(self, setting)
        values = dict(given) if isinstance(given, dict) else {"*": given} if given else {}
        if setting == "ess":
            values.setdefault("*", USUAL_ESS)
        return values

    def target(self, setting: str, name: str) -> float | None:
        """A setting's value for one parameter."""
        if not isinstance(value := getattr(self, setting), dict):
            return value  # type: ignore[no-any-return]
        values = self.by_pattern(setting)
        return next((x for pattern, x in values.items() if matcher([pattern]).match(name)), None)

    @property
    def draw_budget(self) -> float:
        """The draws that the budget allows. For a time it is a guess, made without the clock."""
        return self.max_draws or (_DRAWS_ASSUMED_IN_MAX_TIME if self.max_time else math.inf)

    def changed(self, /, **settings: Any) -> Rule:
        """A rule like this one, but for these settings."""
        return Rule(**self.model_dump() | _with_implied(settings))

    def edited(self, settings: Mapping[str, Any], clear: Iterable[str] = ()) -> Rule:
        """As `changed`, but patterns, and values for patterns, are added to those that it has.

        The settings in `clear` first go back to their defaults.
        """
        clear = [clear] if isinstance(clear, str) else list(clear)
        for name in (*settings, *clear):
            if name not in Rule.model_fields:
                raise InputError(_no_such_setting(name))
        if "min_draws" in clear and "min_draws" not in settings:
            clear.append("count_warmup")
        edits = {name: Rule.model_fields[name].default for name in clear}
        for name, given in settings.items():
            is_new = name in clear or getattr(self, name) == Rule.model_fields[name].default
            edits[name] = given if is_new else self._added(name, given)
        return self.changed(**edits)

    def text(self, setting: str) -> str:
        """A setting's value as a person would type it, which `parse_setting` reads back."""
        match value := getattr(self, setting):
            case None:
                return ""
            case bool():
                return "yes" if value else "no"
            case dict():
                return ", ".join(f"{pattern}={x:.15g}" for pattern, x in value.items())
            case tuple():
                return ", ".join(map(str, value))
        if setting == "max_time":
            unit = next((u for u in "dhm" if not value % _SECONDS[u]), "s")
            return f"{value / _SECONDS[unit]:.15g}{unit}"
        return f"{value:.15g}"

    def differences_from(self, other: Rule) -> list[str]:
        """A phrase for each setting that differs. The order of its patterns counts."""
        return [
            f"{name} is {self._brief(name)} (was {other._brief(name)})"
            for name in Rule.model_fields
            if self.text(name) != other.text(name)
        ]

    @property
    def description(self) -> str:
        """The settings that are not the defaults, in a line."""
        return "; ".join(f"{name} {self._brief(name)}" for name in self.stated()) or "the defaults"

    def _brief(self, setting: str) -> str:
        return listing(split_names(self.text(setting)), 10) or "not set"

    def _added(self, setting: str, given: Any) -> Any:
        if setting in _PATTERN_LISTS and isinstance(new := _as_patterns(given), list | tuple):
            old = getattr(self, setting)
            return (*old, *(pattern for pattern in new if pattern not in old))
        if setting in PER_PATTERN and isinstance(given, Mapping) and given:
            # A new pattern goes first, since the first that matches holds.
            old = self.by_pattern(setting)
            first = {pattern: None for pattern in given if pattern not in (*old, "*")}
            return first | old | dict(given)
        return given


def parse_setting(setting: str, text: str) -> Any:
    """As `Rule` takes it, from `y_rep, z` or `tau=4000, 400`. A bare value is for the rest."""
    if setting in (*_PATTERN_LISTS, "quantiles"):
        return split_names(text)
    if setting not in PER_PATTERN or "=" not in text:
        return text.strip()
    if digits := re.search(r"=[ \d]*\d,\d[^=,]*(,|$)", text):
        raise InputError(
            f"{setting} has {digits[0].strip('=, ')!r:.80}. Write numbers without commas, and put "
            "a space after a comma that parts two values."
        )
    parts = [part.rpartition("=") for part in split_names(text)]
    parts.sort(key=lambda part: not part[0])
    return {pattern.strip() or "*": value.strip() for pattern, _, value in parts}


def _with_implied(settings: dict[str, Any]) -> dict[str, Any]:
    """A `min_draws` that is given counts draws after warm-up, unless it is said otherwise."""
    return {"count_warmup": False} | settings if "min_draws" in settings else settings


def checked_rule(rule: Rule | None) -> Rule:
    if not isinstance(rule, Rule | None):
        raise InputError(f"rule is {rule!r}. Give a Rule, such as streamdiag.Rule(ess=1000).")
    return rule or Rule()


def _no_such_setting(name: str) -> str:
    return f"A rule has no setting {name!r:.52}. Choose from {', '.join(Rule.model_fields)}."


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    cause = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return cause
    name = str(problem["loc"][0])
    if name not in Rule.model_fields:
        return _no_such_setting(name)
    return past_limit(error, name) or (
        f"The rule cannot take {name}={problem['input']!r:.80}. {cause}. "
        f"({Rule.model_fields[name].description})"
    )
