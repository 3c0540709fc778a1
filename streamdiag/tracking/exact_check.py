"""The exact check: stored draws, worst parameter first, ending at the first failure."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Indices
from streamdiag.model.spec import RunSpec
from streamdiag.stats.compute import THREADS, column_chunks, parallel_map
from streamdiag.stats.exact import Exact, Figures
from streamdiag.tracking.measures import Measure
from streamdiag.tracking.source import Source

_SLAB_VALUES = 1 << 23  # read at once; wide enough to use the pages it touches
ONE_CHAIN_FACTOR = 1.5
_TIMES_PER_WALKER = 50  # autocorrelation times, for a chain that depends on others


def ess_target(spec: RunSpec) -> float:
    return spec.rule.ess * (ONE_CHAIN_FACTOR if spec.independent == 1 else 1)


def exact_ess_target(spec: RunSpec) -> float:
    dependent = spec.independent < spec.chains
    return max(ess_target(spec), dependent * _TIMES_PER_WALKER * spec.chains)


class Findings(NamedTuple):
    measures: list[Measure]
    rare: Indices


class ExactCheck:
    def __init__(self, spec: RunSpec, source: Source) -> None:
        self._spec = spec
        self._source = source
        self._culprit = -1  # the last column to fail is the likeliest to fail again

    def run(self, worst_first: Indices, burn_in: int, draws: int, at_least: int = 0) -> Findings:
        """Measure columns until one fails and `at_least` are done, or until none is left."""
        spec = self._spec
        exact = Exact(spec.chains, draws - burn_in, spec.groups)
        each = spec.chains * (draws - burn_in)
        done, parts, failed = [], [], False
        for slab in self._slabs(worst_first, each, at_least):
            figures = self._figures(exact, slab, burn_in, draws)
            done.append(slab)
            parts.append(figures)
            for measure in self._measures(slab, figures):
                if len(misses := measure.misses()):
                    self._culprit, failed = slab[misses[0]], True
            if failed and sum(map(len, done)) >= at_least:
                break
        columns, figures = np.concatenate(done), _joined(parts)
        return Findings(self._measures(columns, figures), np.sort(columns[figures["rare"] > 0]))

    def _slabs(self, worst_first: Indices, each: int, at_least: int) -> Iterator[Indices]:
        """Ever more of the worst columns; then the rest in stored order, which reads faster."""
        order = worst_first[np.argsort(worst_first != self._culprit, kind="stable")]
        widest = max(THREADS, _SLAB_VALUES // each)
        for part in np.split(order, [max(cut, at_least) for cut in (1, 5, 17, 33)]):
            part = np.sort(part)
            yield from (part[first : first + widest] for first in range(0, len(part), widest))

    def _figures(self, exact: Exact, slab: Indices, burn_in: int, draws: int) -> Figures:
        values = self._source.columns(self._spec.chains, burn_in, draws, slab)
        with_mcse = self._spec.rule.mcse is not None
        chunks = column_chunks(len(slab), values.shape[0] * values.shape[1])
        return _joined(
            parallel_map(lambda c: exact.of(values[..., c], with_mcse=with_mcse), chunks)
        )

    def _measures(self, columns: Indices, figures: Figures) -> list[Measure]:
        rule, target = self._spec.rule, exact_ess_target(self._spec)
        tail = figures["ess_either_tail"]
        has_tail = ~np.isnan(tail)
        measures = [
            Measure("rhat", columns, figures["rhat"], rule.rhat),
            Measure("ess_bulk", columns, figures["ess_bulk"], target),
            Measure("ess_tail", columns[has_tail], tail[has_tail], target),
        ]
        if rule.mcse is not None:
            measures.append(Measure("mcse", columns, figures["ess_mean"] ** -0.5, rule.mcse))
        return measures


def _joined(parts: list[Figures]) -> Figures:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
