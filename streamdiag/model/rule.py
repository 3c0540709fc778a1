"""The stop rule's settings."""

import math
import re
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from streamdiag.model.errors import InputError
from streamdiag.model.record import LONGEST_NAME, MOST_PATTERNS, Record, past_limit

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400}
_DRAWS_IN_A_TIME = 100_000


def as_seconds(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and (match := re.fullmatch(r"([\d.]+) ?(s|m|min|h|d)", value)):
        return float(match[1]) * _SECONDS[match[2]]
    return value


def _as_patterns(value: object) -> object:
    return (value,) if isinstance(value, str) else () if value is None else value


Patterns = Annotated[
    tuple[Annotated[str, Field(max_length=LONGEST_NAME)], ...],
    Field(max_length=MOST_PATTERNS),
    BeforeValidator(_as_patterns),
]


class Rule(Record):
    """When a run is good enough to stop, such as `Rule(ess=1000, max_time="12h")`.

    The thresholds are `rhat` (1.01) and `ess` (400), and if wanted `mcse`, `psrf` and `geweke`.
    `only` and `ignore` choose the parameters by glob. No stop comes before `min_draws` (1,024), nor
    by itself without `auto_stop`. `max_draws`, `max_time` and `max_divergences` are the budget.
    With `max_draws` or `max_time`, a run that they cannot mend ends `failed` early, unless
    `give_up` is False.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    rhat: float = Field(default=1.01, gt=1, description="Largest rank-normalised R-hat.")
    ess: float = Field(default=400, gt=0, description="Least bulk and tail ESS.")
    min_draws: int = Field(default=1024, ge=0, description="Least draws a chain.")
    auto_stop: bool = Field(default=True, description="Stop the samplers on convergence.")
    give_up: bool = Field(default=True, description="Stop early if the budget cannot mend the run.")
    psrf: float | None = Field(default=None, gt=1, description="Largest Gelman-Rubin PSRF.")
    geweke: float | None = Field(default=None, gt=0, description="Largest Geweke |z| of a chain.")
    mcse: float | None = Field(
        default=None, gt=0, lt=1, description="Largest MCSE of the mean, as a share of the sd."
    )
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

        def __init__(self, **settings):
            try:
                super().__init__(**settings)
            except ValidationError as error:
                raise InputError(_explain(error)) from None

    @property
    def draw_budget(self) -> float:
        """The draws that the budget allows. For a time it is a guess, made without the clock."""
        return self.max_draws or (_DRAWS_IN_A_TIME if self.max_time else math.inf)

    def changed(self, **settings: Any) -> "Rule":
        """A rule like this one, but for these settings."""
        return Rule(**{**self.model_dump(), **settings})


def checked_rule(rule: Rule | None) -> Rule:
    if not isinstance(rule, Rule | None):
        raise InputError(f"rule is {rule!r}. Give a Rule, such as streamdiag.Rule(ess=1000).")
    return rule or Rule()


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    if name not in Rule.model_fields:
        return f"A rule has no setting {name[:50]!r}. Choose from {', '.join(Rule.model_fields)}."
    return past_limit(error) or (
        f"The rule cannot take {name}={problem['input']!r:.80}. {problem['msg']}. "
        f"({Rule.model_fields[name].description})"
    )
