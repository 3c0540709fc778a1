"""One judgement of all the kept draws."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.text import listing, number, plural, printable
from streamdiag.model.verdict import Blocker
from streamdiag.stats.checkpoints import FEWEST_BLOCKS
from streamdiag.tracking.measures import Measure, length_factor

_TRENDS = {"trend": "early against late draws", "slow": "stretches of the chains"}
_SAMPLER = ("divergences", "ebfmi")
_SHORT = 1000


@dataclass(frozen=True)
class Judgement:
    """`doubtful` draws meet the thresholds but fail a trend test, as healthy ones may by chance."""

    status: Literal["converged", "doubtful", "suspect", "not_converged"]
    sentence: str
    thresholds: list[str]  # how R-hat and ESS stand
    trends: list[str]  # how the two trend tests stand
    blockers: list[Blocker]

    @property
    def faults(self) -> list[Blocker]:
        """What is wrong apart from thresholds and trends."""
        kinds = ("stuck", "duplicate", "non_finite", "fixed", *_SAMPLER)
        return [blocker for blocker in self.blockers if blocker.condition in kinds]

    def __str__(self) -> str:
        return self.sentence


def shortfall(figures: Mapping[str, Array], rhat: float, ess: float) -> Array:
    """About how many times longer the run must be for each parameter; NaN where undefined."""
    least = np.fmin(figures["ess_bulk"], figures["ess_either_tail"])
    return length_factor(least, figures["rhat"], ess, rhat)


def judge(
    names: tuple[str, ...],
    measures: list[Measure],
    worst_first: Indices,
    others: list[Blocker],
    chains: int,
    draws: int,
) -> Judgement:
    """`measures` are the thresholds, and `others` what one look found besides."""
    missing = {int(column) for m in measures for column in m.columns[m.misses()]}
    worst = [names[column] for column in worst_first.tolist() if column in missing]
    trends = [blocker for blocker in others if blocker.condition in _TRENDS]
    sampler = [blocker for blocker in others if blocker.condition in _SAMPLER]
    faults = [blocker for blocker in others if blocker not in trends + sampler]
    judged = len(measures[0].columns)
    blockers = [b for measure in measures for b in measure.blockers(names)] + others
    lines = _thresholds(measures, names), _trends(trends, draws if judged else 0)

    if worst:
        sentence = (
            f"Not converged: {len(worst):,} of {plural(judged, 'parameter')} "
            f"{'misses' if len(worst) == 1 else 'miss'} a threshold, worst {listing(worst, 6)}."
        )
        return Judgement("not_converged", sentence, *lines, blockers)
    if faults or not judged or draws < FEWEST_BLOCKS:
        cause = faults[0].message if faults else "there are too few draws to judge."
        return Judgement("not_converged", f"Not converged: {cause}", *lines, blockers)
    if sampler:
        sentence = (
            "Suspect: R-hat and ESS meet their thresholds, but the sampler reports trouble, "
            "so the draws may be biased."
        )
        return Judgement("suspect", sentence, *lines, blockers)
    if trends:
        sentence = (
            "Doubtful: R-hat and ESS meet their thresholds, but a trend test fails; a longer run "
            "would tell a drift from chance."
        )
        return Judgement("doubtful", sentence, *lines, blockers)
    limits = ["one chain cannot reveal a second mode"] * (chains == 1)
    limits += [f"{draws:,} draws a chain can hide a slow drift"] * (draws < _SHORT)
    though = f", though {' and '.join(limits)}" if limits else ""
    sentence = f"Converged: R-hat and ESS meet their thresholds and no trend shows{though}."
    return Judgement("converged", sentence, *lines, blockers)


def _thresholds(measures: list[Measure], names: tuple[str, ...]) -> list[str]:
    parts = []
    for measure in measures:
        if len(measure.columns):
            worst, misses = measure.worst(names), len(measure.misses())
            value = number(worst.value, ",.0f" if worst.at_least else ".4f")
            parts.append(
                f"{worst.label} {'>=' if worst.at_least else '<='} {measure.target:,.6g} "
                f"{f'fails for {misses:,}' if misses else 'holds'} "
                f"(worst {value}, {printable(worst.parameter or '')})"
            )
    return parts or ["no parameter can be judged"]


def _trends(failures: list[Blocker], draws: int) -> list[str]:
    if draws < FEWEST_BLOCKS:
        return ["not run"]
    parts = []
    for condition, label in _TRENDS.items():
        failed = [blocker.parameter for blocker in failures if blocker.condition == condition]
        shown = f"{listing(failed[:3])}{' and others' * (len(failed) > 3)}"
        parts.append(f"{label}: {f'fails for {shown}' if failed else 'passes'}")
    return parts
