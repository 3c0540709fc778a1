"""What a rule is applied to: columns and chains, and for a run also a name and limits."""

import contextlib
import json
import math
import shlex
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, ValidationError, field_validator, model_validator

from streamdiag.model.draws import Indices
from streamdiag.model.errors import InputError
from streamdiag.model.names import checked_names, is_parameter, matches, suggestion
from streamdiag.model.record import (
    LONGEST_NAME,
    MOST_CHAINS,
    MOST_COLUMNS,
    MOST_SERIES,
    Record,
    first_problem,
)
from streamdiag.model.rule import Rule, as_seconds, checked_rule
from streamdiag.model.text import listing, printable

Name = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)]

INTERFACE = ContextVar("interface", default="python")
ONE_CHAIN_FACTOR = 1.5  # times the ESS, since no second chain can check the first
REJOIN_SECONDS = 30.0
_TIMES_PER_WALKER = 50  # autocorrelation times, for a chain that depends on others


class DrawSpec(Record):
    """The columns and chains of some draws, and the rule that judges them."""

    names: tuple[str, ...]
    chains: int
    rule: Rule = Field(default_factory=Rule)
    sequential: bool = False
    groups: tuple[int, ...] | None = None
    max_treedepth: int | None = Field(default=None, ge=1)  # the sampler's limit, if it says
    interface: str = "python"  # or "command" or "r": how the rule was given, for advice on it

    @classmethod
    def checked(
        cls,
        names: Iterable[str],
        rule: Rule | None,
        groups: Iterable[Hashable] | None,
        *,
        warn: bool = True,
        **fields: Any,
    ) -> Self:
        """Build a spec from a user's arguments, or say what to change."""
        rule = checked_rule(rule)
        if groups is not None:
            if not isinstance(groups, Iterable):
                raise InputError(f"groups is {groups!r}. Give a label a chain, as in [0, 0, 1, 1].")
            numbers: dict[Hashable, int] = {}
            fields["groups"] = [numbers.setdefault(label, len(numbers)) for label in groups]
        try:
            spec = cls(names=checked_names(names), rule=rule, interface=INTERFACE.get(), **fields)
        except ValidationError as error:
            raise InputError(first_problem(error)) from None
        for warning in spec.warnings() if warn else ():
            warnings.warn(warning, stacklevel=3)
        return spec

    @cached_property
    def parameters(self) -> Indices:
        return np.flatnonzero([is_parameter(name) for name in self.names])

    @cached_property
    def watched(self) -> Indices:
        """The columns that the rule judges."""
        if not (self.rule.only or self.rule.ignore):
            return self.parameters
        chosen = np.full(len(self.parameters), not self.rule.only)
        for setting in ("only", "ignore"):
            for places in self._matches(setting):
                chosen[places] = setting == "only"
        return np.extract(chosen, self.parameters)

    @cached_property
    def _statistics(self) -> dict[str, int]:
        return {name: column for column, name in enumerate(self.names) if name.endswith("__")}

    def statistic(self, name: str) -> int | None:
        """The column of a sampler statistic, if the run has it."""
        return self._statistics.get(name)

    def named(self, columns: Indices) -> list[str]:
        return [self.names[column] for column in columns.tolist()]

    @property
    def independent(self) -> int:
        """How many independent chains, or groups of chains, there are."""
        return self.chains if self.groups is None else len(set(self.groups))

    @property
    def independent_ess(self) -> float:
        """The least ESS of the independent chains, or of the groups' means."""
        return self.rule.ess * (ONE_CHAIN_FACTOR if self.independent == 1 else 1)

    @property
    def least_ess(self) -> float:
        """The least bulk and tail ESS, which take every chain as independent."""
        if self.independent == self.chains:
            return self.independent_ess
        return max(self.independent_ess, _TIMES_PER_WALKER * self.chains)

    def setting(self, name: str, value: str | bool | int) -> str:
        """A setting as the user would type it: `ignore='y'`, `--ignore y`, `ignore = "y"`."""
        if self.interface == "command":
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                return f"--{flag}" if value else f"--no-{flag}"
            return f"--{flag} {shlex.quote(printable(str(value)))}"
        if self.interface == "r":
            return (
                f"{name} = {str(value).upper() if isinstance(value, bool) else json.dumps(value)}"
            )
        return f"{name}={value!r}"

    def warnings(self) -> list[str]:
        """Settings that have no effect, and so are likely mistakes."""
        return [self._unmatched("ignore", pattern) for pattern in self._idle("ignore")]

    def _matches(self, setting: str) -> list[list[int]]:
        patterns = getattr(self.rule, setting)
        return matches(patterns, self.named(self.parameters)) if patterns else []

    def _idle(self, setting: str) -> list[str]:
        found = zip(getattr(self.rule, setting), self._matches(setting), strict=True)
        return [pattern for pattern, places in found if not places]

    def _unmatched(self, setting: str, pattern: str) -> str:
        remedy = suggestion(pattern, self.named(self.parameters))
        return f"{self.setting(setting, pattern)} matches no parameter. {remedy}"

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        checked_names(self.names)
        if not len(self.parameters):
            raise ValueError(
                f"There are only sampler statistics ({listing(self.names)}), whose names end in "
                "'__'. Add a parameter."
            )
        for pattern in self._idle("only"):
            raise ValueError(self._unmatched("only", pattern))
        if not len(self.watched):
            raise ValueError("No parameter is left to judge: all are ignored. Ignore fewer.")
        return self

    @model_validator(mode="after")
    def _check_chains(self) -> Self:
        if self.rule.psrf and self.chains < 2:
            raise ValueError("psrf compares chains, and there is one. Add chains or drop psrf.")
        if self.rule.max_divergences is not None and self.statistic("divergent__") is None:
            raise ValueError(
                "max_divergences needs a column named 'divergent__'. Send it, or drop the setting."
            )
        if self.groups is None:
            return self
        if len(self.groups) != self.chains:
            raise ValueError(
                f"groups has {len(self.groups)} labels for {self.chains} chains. Give one a chain."
            )
        if len(sizes := set(Counter(self.groups).values())) > 1:
            raise ValueError(f"Groups have sizes {listing(sorted(sizes))}. Make them all one size.")
        if self.sequential:
            raise ValueError("Grouped chains move together. Drop either groups or sequential.")
        return self


class RunSpec(DrawSpec):
    """A monitor's run, fixed at its start, and within the limits that the protocol states."""

    name: Name
    names: tuple[Name, ...] = Field(min_length=1, max_length=MOST_COLUMNS, fail_fast=True)
    chains: int = Field(ge=1, le=MOST_CHAINS)
    groups: tuple[int, ...] | None = Field(default=None, max_length=MOST_CHAINS)
    rejoin_within: float = REJOIN_SECONDS  # after which a dead chain ends the run

    @field_validator("rejoin_within", mode="before")
    @classmethod
    def _check_time(cls, given: Any) -> float:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if 0 <= (seconds := float(as_seconds(given))) < math.inf:  # type: ignore[arg-type]
                return seconds
        raise ValueError(
            f"{given!r:.80} is not a time. Give seconds, or one such as 90m, 2h or 7d."
        )

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.chains * len(self.names) > MOST_SERIES:
            raise ValueError(
                f"{self.chains:,} chains of {len(self.names):,} columns pass the limit of "
                f"{MOST_SERIES:,} chains times columns. Send fewer columns or chains."
            )
        return self
