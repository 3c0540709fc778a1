"""What a rule is applied to: columns and chains, and for a run also a name and limits."""

import contextlib
import json
import math
import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from streamdiag.model.draws import Array, Indices
from streamdiag.model.errors import InputError, warn_caller
from streamdiag.model.events import RuleChanged
from streamdiag.model.names import (
    checked_names,
    is_parameter,
    log_density,
    matches,
    numbered,
    suggestion,
)
from streamdiag.model.record import (
    LONGEST_NAME,
    MOST_CHAINS,
    MOST_COLUMNS,
    MOST_SERIES,
    Record,
    validated,
)
from streamdiag.model.rule import PER_PATTERN, Rule, as_seconds, checked_rule
from streamdiag.model.text import listing, plural, printable

Name = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)]

INTERFACE = ContextVar("interface", default="python")
ONE_CHAIN_FACTOR = 1.5  # times the ESS, since no second chain can check the first
REJOIN_SECONDS = 30.0
_FEWEST_AFTER_WARMUP = 256  # draws a chain
_FEWEST_IN_ALL = 1024  # which show a divergence rate of 0.5% in 99 runs of 100
_TIMES_PER_WALKER = 50  # autocorrelation times, for a chain that depends on others


def _group_numbers(groups: Any) -> list[int]:
    """A dict's keys or a set's order would make dependent chains pass for independent ones."""
    with contextlib.suppress(TypeError):
        labels = list(groups.tolist() if hasattr(groups, "tolist") else groups)
        has_nan = any(isinstance(label, float) and math.isnan(label) for label in labels)
        if not (has_nan or isinstance(groups, Mapping | set | frozenset)):
            return numbered(labels)
    raise InputError(
        f"groups is {groups!r:.80}. Give a list with a label for each chain, as in [0, 0, 1, 1]."
    )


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
            fields["groups"] = _group_numbers(groups)
        fields |= {"names": checked_names(names), "rule": rule, "interface": INTERFACE.get()}
        spec = validated(cls, **fields)
        for warning in spec.warnings() if warn else ():
            warn_caller(warning, UserWarning)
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
            for places in self._matches(setting).values():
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
    def earliest_stop(self) -> int:
        """The fewest draws a chain at which the rule can pass, given a long enough warm-up."""
        fewest = _FEWEST_AFTER_WARMUP
        if self.statistic("divergent__") is not None:
            fewest = max(fewest, math.ceil(_FEWEST_IN_ALL / self.chains))
        return min(fewest, self.rule.min_draws) if self.rule.count_warmup else self.rule.min_draws

    @cached_property
    def targets(self) -> dict[str, Array]:
        """`ess`, `within` and `mcse` for each column. A precision that is not asked is infinite."""
        return {setting: self._targets(setting) for setting in PER_PATTERN}

    @cached_property
    def precise(self) -> Indices:
        """The judged columns that are held to a precision."""
        least = np.minimum(self.targets["within"], self.targets["mcse"])
        return self.watched[np.isfinite(least[self.watched])]

    @cached_property
    def independent_ess(self) -> Array:
        """For each column, the least ESS of the independent chains, or of the groups' means."""
        return self.targets["ess"] * (ONE_CHAIN_FACTOR if self.independent == 1 else 1)

    @cached_property
    def least_ess(self) -> Array:
        """For each column, the least bulk and tail ESS, which take every chain as independent."""
        if self.independent == self.chains:
            return self.independent_ess
        return np.maximum(self.independent_ess, _TIMES_PER_WALKER * self.chains)

    def setting(self, name: str, value: str | bool | float) -> str:
        """A setting as the user would type it: `ignore='y'`, `--ignore y`, `ignore = "y"`."""
        if self.interface == "command":
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                return f"--{flag}" if value else f"--no-{flag}"
            return f"--{flag} {shlex.quote(printable(str(value)))}"
        if self.interface == "r":
            text = str(value).upper() if isinstance(value, bool) else json.dumps(value)
            return f"{name} = {text}"
        return f"{name}={value!r}"

    def warnings(self) -> list[str]:
        """Settings that have no effect, and so are likely mistakes."""
        found = [
            self._no_match_text("ignore", pattern) for pattern in self._unmatched_patterns("ignore")
        ]
        for setting in self._set_by_pattern:
            taken: set[int] = set()
            for pattern, places in self._matches(setting).items():
                if taken.issuperset(places) and pattern != "*":
                    found.append(
                        f"The {setting} for {pattern!r} has no effect, since the first pattern "
                        "that matches holds. Put it before the wider one."
                    )
                taken.update(places)
        return found

    @property
    def _set_by_pattern(self) -> list[str]:
        return [name for name in PER_PATTERN if isinstance(getattr(self.rule, name), dict)]

    def _targets(self, setting: str) -> Array:
        values = self.rule.by_pattern(setting)
        targets = np.full(len(self.names), values.get("*", math.inf), np.float64)
        named = self._matches(setting) if setting in self._set_by_pattern else {}
        for pattern, places in reversed(named.items()):
            targets[self.parameters[places]] = values[pattern]
        if setting == "within" and values and (density := log_density(self.names)):
            # It is not in the parameters' units, so a value for all does not mean it.
            place = np.searchsorted(self.parameters, column := density[0])
            own = (x for key, x in values.items() if key != "*" and place in named[key])
            targets[column] = next(own, math.inf)
        return targets

    def _matches(self, setting: str) -> dict[str, list[int]]:
        """The places among the parameters that each of a setting's patterns matches."""
        patterns = list(getattr(self.rule, setting))
        found = matches(patterns, self.named(self.parameters)) if patterns else []
        return dict(zip(patterns, found, strict=True))

    def _unmatched_patterns(self, setting: str) -> list[str]:
        return [pattern for pattern, places in self._matches(setting).items() if not places]

    def _no_match_text(self, setting: str, pattern: str) -> str:
        remedy = suggestion(pattern, self.named(self.parameters))
        if setting in PER_PATTERN:
            return f"The {setting} for {pattern!r} matches no parameter. {remedy}"
        return f"{self.setting(setting, pattern)} matches no parameter. {remedy}"

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        checked_names(self.names)
        if not len(self.parameters):
            raise ValueError(
                f"There are only sampler statistics ({listing(self.names)}), whose names end in "
                "'__'. Add a parameter."
            )
        if unmatched := self._unmatched_patterns("only"):
            raise ValueError(self._no_match_text("only", unmatched[0]))
        if not len(self.watched):
            raise ValueError("No parameter is left to judge: all are ignored. Ignore fewer.")
        return self

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        """A target that applies to no parameter would be taken as met."""
        for setting in self._set_by_pattern:
            is_watched = np.isin(self.parameters, self.watched)
            for pattern, places in self._matches(setting).items():
                if not places:
                    raise ValueError(self._no_match_text(setting, pattern))
                if not is_watched[places].any():
                    raise ValueError(
                        f"The {setting} for {pattern!r} is for parameters that only or ignore "
                        "leaves out. Judge them, or drop it."
                    )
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
    """A monitor's run, within the limits that the protocol states. Only its rule can change."""

    name: Name
    names: tuple[Name, ...] = Field(min_length=1, max_length=MOST_COLUMNS, fail_fast=True)
    chains: int = Field(ge=1, le=MOST_CHAINS)
    groups: tuple[int, ...] | None = Field(default=None, max_length=MOST_CHAINS)
    rejoin_within: float = REJOIN_SECONDS  # after which a dead chain ends the run
    most_draws: int | None = Field(default=None, ge=1)  # that its sampler can make, with those held
    # The monitor sets the rest.
    continued_from: str | None = None  # the id of the run whose draws it began with
    held: int = 0  # how many of those each chain has
    judged_from: int = 0  # the length from which the rule holds
    changes: tuple[RuleChanged, ...] = ()
    change_key: str | None = None  # of the request that made the last of them

    def as_requested(self) -> Self:
        """Without what only the monitor may set."""
        names = "continued_from", "held", "judged_from", "changes", "change_key"
        return self.model_copy(update={name: RunSpec.model_fields[name].default for name in names})

    @property
    def judged_max_draws(self) -> int | None:
        """`max_draws`, but no lower than the draws that were there when it was set."""
        return max(self.rule.max_draws, self.judged_from) if self.rule.max_draws else None

    def as_judged(self) -> Self:
        """With `judged_max_draws` in its rule."""
        if (most := self.judged_max_draws) == self.rule.max_draws:
            return self
        return self.model_copy(update={"rule": self.rule.changed(max_draws=most)})

    def continuing(self, earlier: RunSpec, earlier_id: str, held: int) -> Self:
        """For a run that begins with `held` draws a chain of an earlier one."""
        if difference := self._difference_from(earlier):
            raise InputError(
                f"Run {earlier.name!r} {difference}. To go on from it, give the same names, chains "
                "and groups; or start without continue_from."
            )
        if not held:
            raise InputError(
                f"Run {earlier.name!r} has no draws to go on from: not every chain got past its "
                "warm-up. Start without continue_from."
            )
        for name, most in (("max_draws", self.rule.max_draws), ("most_draws", self.most_draws)):
            if most is not None and most < held:
                raise InputError(
                    f"{name} is {most:,}, but it counts the {held:,} draws a chain that run "
                    f"{earlier.name!r} already has. Add those to the new draws that you allow, as "
                    f"in {self.setting(name, held + most)}."
                )
        rule = self.rule.changed(count_warmup=False)  # a new warm-up does not precede these draws
        return self.model_copy(
            update={"rule": rule, "continued_from": earlier_id, "held": held, "judged_from": held}
        )

    def _difference_from(self, earlier: RunSpec) -> str | None:
        if self.chains != earlier.chains:
            return f"has {plural(earlier.chains, 'chain')}, and this one {self.chains:,}"
        for ours, theirs, whose in (
            (self.names, earlier.names, "lacks"),
            (earlier.names, self.names, "also has"),
        ):
            known = set(theirs)
            if others := [name for name in ours if name not in known]:
                return f"{whose} {listing(others)}"
        for ours_here, theirs_here in zip(self.names, earlier.names, strict=True):
            if ours_here != theirs_here:
                return f"has its names in another order, with {theirs_here!r} for {ours_here!r}"
        groups = [numbered(spec.groups or range(spec.chains)) for spec in (self, earlier)]
        return "groups its chains differently" if groups[0] != groups[1] else None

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
