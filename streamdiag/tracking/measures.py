"""A figure of every judged parameter beside its target, and the words for a miss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.status import Condition
from streamdiag.model.text import number, printable
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker


class _Kind(NamedTuple):
    label: str
    at_least: bool
    digits: str
    meaning: str = ""


_KINDS = {
    "rhat": _Kind("R-hat", False, ".4f"),
    "ess": _Kind("ESS", True, ",.0f"),
    "ess_bulk": _Kind("bulk ESS", True, ",.0f"),
    "ess_tail": _Kind("tail ESS", True, ",.0f"),
    "mcse": _Kind("MCSE / sd", False, ".3g"),
    "psrf": _Kind("PSRF", False, ".4f"),
    "geweke": _Kind("Geweke |z|", False, ".2f"),
    "trend": _Kind("trend p-value", True, ".2g", ": early and late draws differ"),
    "slow": _Kind("slow-mixing p-value", True, ".2g", ": stretches of the chains differ"),
}


def length_factor(ess: Array, rhat: Array, least_ess: float, most_rhat: float) -> Array:
    """About how many times its present length each column needs; NaN where undefined."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.maximum(least_ess / ess, (rhat - 1) / (most_rhat - 1))


class Measure(NamedTuple):
    condition: str
    columns: Indices
    values: Array
    target: float
    estimate: bool = False

    def misses(self) -> Indices:
        """The places that miss the target, worst first. NaN always misses."""
        sign = -1 if _KINDS[self.condition].at_least else 1
        places = np.flatnonzero(~(sign * self.values <= sign * self.target))
        return places[np.argsort(-sign * self.values[places], kind="stable")]

    def blockers(self, names: Sequence[str]) -> list[Blocker]:
        kind = _KINDS[self.condition]
        target = f"{self.target:,.{2 if self.target < 1 else 7}g}"
        found = []
        for place in self.misses()[:MOST_BLOCKERS]:
            name, value = names[self.columns[place]], float(self.values[place])
            shown = "undefined" if np.isnan(value) else number(value, kind.digits)
            message = (
                f"{kind.label} of {printable(name)} is {'about ' * self.estimate}{shown}, and must "
                f"be at {'least' if kind.at_least else 'most'} {target}{kind.meaning}."
            )
            found.append(
                Blocker(
                    condition=self.condition,
                    parameter=name,
                    value=value,
                    target=self.target,
                    message=message,
                )
            )
        return found

    def worst(self, names: Sequence[str]) -> Condition:
        kind = _KINDS[self.condition]
        place = self.values.argmin() if kind.at_least else self.values.argmax()
        return Condition(
            condition=self.condition,
            label=kind.label,
            parameter=names[self.columns[place]],
            value=float(self.values[place]),
            target=self.target,
            at_least=kind.at_least,
            met=not len(self.misses()),
            estimate=self.estimate,
        )
