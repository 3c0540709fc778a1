"""A figure of many parameters beside its targets, and how a miss is put in words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.model.status import Condition
from streamdiag.model.text import diagnostic, printable, target
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker

TREND_LEVELS = {"trend": 0.016, "slow": 0.011}  # each is shared between the parameters
_LABELS = {
    "rhat": "R-hat",
    "ess": "ESS",
    "ess_bulk": "bulk ESS",
    "ess_tail": "tail ESS",
    "mcse": "MCSE / sd",
    "within": "margin",
    "pareto_k": "Pareto k",
    "psrf": "PSRF",
    "geweke": "running Geweke |z|",
    "trend": "trend p-value",
    "slow": "slow-mixing p-value",
}
_SENTENCES = {
    "trend": "Early and late draws of {name} differ: the {label} is {value}",
    "slow": "The chains wander or disagree in {name}: the {label} is {value}",
    "within": "The {estimate} of {name} has a 95% Monte Carlo margin of {value}",
    "pareto_k": "The tails of {name} may be too heavy for it to have a mean: {label} is {value}",
}


class Measure(NamedTuple):
    """A figure of some columns, beside one target for all or a target for each."""

    condition: str  # for a quantile's precision, as in `within_q97.5`
    columns: Indices
    values: Array
    target: Array | float
    estimate: bool = False

    @property
    def kind(self) -> str:
        """The condition, without its quantile."""
        return self.condition.partition("_q")[0]

    @property
    def label(self) -> str:
        percent = self.condition.partition("_q")[2]
        return f"{_LABELS[self.kind]} at {percent}%" if percent else _LABELS[self.kind]

    @property
    def at_least(self) -> bool:
        return self.condition.startswith("ess") or self.condition in TREND_LEVELS

    @property
    def meets(self) -> Mask:
        """NaN never does."""
        return self.values >= self.target if self.at_least else self.values <= self.target

    @property
    def is_met(self) -> bool:
        return bool(self.meets.all())

    def misses(self) -> Indices:
        """The places that miss the target, worst first."""
        places = np.flatnonzero(~self.meets)
        return places[np.argsort(-self._badness()[places], kind="stable")]

    def factors(self) -> Array:
        """About how many times its present length each column needs to meet a threshold."""
        if self.condition in ("rhat", "psrf"):
            return (self.values - 1) / (self.target - 1)
        if self.condition == "pareto_k":
            return ((1 - self.target) / (1 - self.values)) ** 4
        return self.target / self.values if self.at_least else (self.values / self.target) ** 2

    def blockers(self, names: Sequence[str]) -> Iterator[Blocker]:
        sentence = _SENTENCES.get(self.kind, "{label} of {name} is {value}")
        percent = self.condition.partition("_q")[2]
        for place in self.misses()[:MOST_BLOCKERS]:
            name, value = names[self.columns[place]], float(self.values[place])
            shown = "undefined" if np.isnan(value) else diagnostic(self.condition, value)
            said = sentence.format(
                name=printable(name),
                label=self.label,
                value=f"about {shown}" if self.estimate else shown,
                estimate=f"{percent}% quantile" if percent else "mean",
            )
            bound = f"at {'least' if self.at_least else 'most'} {target(self._target(place))}"
            yield Blocker(
                condition=self.condition,
                parameter=name,
                value=value,
                target=self._target(place),
                message=f"{said}, and {'that ' if self.kind == 'within' else ''}must be {bound}.",
            )

    def worst(self, names: Sequence[str]) -> Condition:
        place = int(self._badness().argmax())
        return Condition(
            condition=self.condition,
            label=self.label,
            parameter=names[self.columns[place]],
            value=float(self.values[place]),
            target=self._target(place),
            at_least=self.at_least,
            met=self.is_met,
            estimate=self.estimate,
        )

    def _badness(self) -> Array:
        shares = self.values / self.target if np.ndim(self.target) else self.values
        return -shares if self.at_least else shares

    def _target(self, place: int) -> float:
        return float(self.target[place] if isinstance(self.target, np.ndarray) else self.target)


def missed(measures: list[Measure]) -> list[Measure]:
    return [measure for measure in measures if not measure.is_met]


def where_targeted(
    condition: str, columns: Indices, values: Array, targets: Array, *, estimate: bool = False
) -> list[Measure]:
    """The measure of those columns whose target is finite, if there are any."""
    asked = np.isfinite(targets)
    measure = Measure(condition, columns[asked], values[asked], targets[asked], estimate)
    return [measure] if asked.any() else []
