"""One column's whole past in flat memory, so that watching it reads each stored draw once."""

import math
import threading

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import ParameterMilestone
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import FEWEST_BLOCKS
from streamdiag.stats.distribution import envelope
from streamdiag.tracking.running_stats import (
    RunningStats,
    Source,
    gelman_geweke_figures,
    mixing_figures,
)

TRACED_CHAINS = 8
_MOST_BINS = 4096
_MOST_SAMPLED = 1 << 18  # values kept for the histogram
_SPAN_VALUES = 1 << 20  # read at once
_MILESTONE_GROWTH = 1.3


class TraceSummary:
    def __init__(self, spec: RunSpec, column: int) -> None:
        self.column = column
        self.lock = threading.Lock()
        self._chains = spec.chains
        self._accumulator = Accumulator(spec.chains, 1, np.arange(1))
        self._survey = RunningStats(self._accumulator, np.arange(1), spec.groups)
        self._milestones: list[ParameterMilestone] = []
        self._next_milestone = FEWEST_BLOCKS
        # The least and greatest of every `_width` draws, and every `_stride`-th draw.
        self._low = self._high = np.empty((min(spec.chains, TRACED_CHAINS), 0))
        self._sample = np.empty((spec.chains, 0))
        self._width = self._stride = 1

    @property
    def draws(self) -> int:
        return self._accumulator.count

    def catch_up(self, source: Source, draws: int) -> None:
        while (start := self.draws) < draws:
            stop = min(draws, self._next_milestone, start + max(1, _SPAN_VALUES // self._chains))
            values = source.columns(self._chains, start, stop, np.array([self.column]))
            self._accumulator.add(values, 0, stop - start)
            finite = np.where(np.isfinite(values), values, np.nan)[..., 0]
            self._extend_envelope(finite[:TRACED_CHAINS], start)
            self._extend_sample(finite, start)
            if stop == self._next_milestone:
                self._milestones.append(self._milestone())
                self._next_milestone = math.ceil(stop * _MILESTONE_GROWTH)

    def trace(self, points: int) -> tuple[Indices, Array, Array]:
        starts, low, _ = envelope(self._low, points)
        return starts * self._width, low, envelope(self._high, points)[2]

    def sample(self, burn_in: int) -> Array:
        """The finite draws after the burn-in; evenly thinned if they are very many."""
        kept = self._sample[:, -(-burn_in // self._stride) :]
        return kept[np.isfinite(kept)]

    def history(self) -> list[ParameterMilestone]:
        """The running figures as they stood at earlier lengths, and now."""
        past = self._milestones
        return [*past, self._milestone()] if past and past[-1].draws < self.draws else past

    def _milestone(self) -> ParameterMilestone:
        table = self._survey.figures(
            self._survey.burn_in()[0], mixing_figures, gelman_geweke_figures
        )
        keys = ("rhat", "psrf", "psrf_upper", "ess", "geweke")
        return ParameterMilestone(draws=self.draws, **{key: table[key][0] for key in keys})

    def _extend_envelope(self, values: Array, start: int) -> None:
        firsts = np.concatenate([np.arange(0, start, self._width), np.arange(start, self.draws)])
        while self.draws > _MOST_BINS * self._width:
            self._width *= 2
        bins = np.flatnonzero(np.diff(firsts // self._width, prepend=-1))
        self._low = np.fmin.reduceat(np.hstack([self._low, values]), bins, axis=1)
        self._high = np.fmax.reduceat(np.hstack([self._high, values]), bins, axis=1)

    def _extend_sample(self, values: Array, start: int) -> None:
        self._sample = np.hstack([self._sample, values[:, -start % self._stride :: self._stride]])
        while self._sample.size > _MOST_SAMPLED:
            self._sample, self._stride = self._sample[:, ::2], 2 * self._stride
