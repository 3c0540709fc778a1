"""The draws that a check or a diagnosis looks at: block summaries, and samples read on demand."""

from functools import cached_property

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.names import log_density
from streamdiag.model.spec import DrawSpec
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.blocks import Blocks
from streamdiag.stats.compute import column_chunks
from streamdiag.stats.energy import ebfmi
from streamdiag.stats.pareto import pareto_k
from streamdiag.tracking.running_stats import SPAN_VALUES, RunningStats, Source


class DrawsSoFar:
    """The draws of a source, as far as an accumulator of all its columns has come."""

    def __init__(self, spec: DrawSpec, accumulator: Accumulator, source: Source) -> None:
        self.spec, self.accumulator, self.source = spec, accumulator, source
        self.stats = RunningStats(accumulator, spec.watched, spec.groups)
        self._divergent = [np.empty((2, 0), np.intp)]
        self._flags_seen = 0
        self._shapes: dict[range, dict[int, float]] = {}

    @property
    def count(self) -> int:
        return self.accumulator.count

    @cached_property
    def density(self) -> tuple[int, float] | None:
        """The column that stands for the log density, and the factor that turns it into one."""
        return log_density(self.spec.names)

    @property
    def chosen_burn_in(self) -> int:
        """The draws that the rule would drop."""
        return self.stats.burn_in()[0] * self.accumulator.width

    def first_block(self, start: int) -> int:
        """The first block that holds no draw before `start`, or else the last."""
        return min(-(-start // self.accumulator.width), self.accumulator.block_count - 1)

    def statistic_blocks(self, name: str, start: int) -> Blocks | None:
        """A sampler statistic's blocks from about `start` on, if the run has it."""
        if (column := self.spec.statistic(name)) is None or not self.count:
            return None
        return self.accumulator.blocks(np.array([column]), self.first_block(start))

    def statistic(self, name: str, start: int, most: int | None = None) -> Array | None:
        """A sampler statistic's (chains, draws) from `start` on, thinned to `most` if given."""
        if (column := self.spec.statistic(name)) is None:
            return None
        draws = range(start, self.count)
        return np.asarray(self.read(thinned(draws, most or len(draws)), np.array([column]))[0])

    def energy_fractions(self, start: int) -> Array | None:
        """Each chain's E-BFMI from `start` on, if the run has energies."""
        if (column := self.spec.statistic("energy__")) is None or start >= self.count:
            return None
        draws = range(start, self.count)
        spans = column_chunks(len(draws), self.spec.chains, SPAN_VALUES)
        return ebfmi(self.read(draws[span], np.array([column]))[0] for span in spans)

    def read(self, draws: range, columns: Indices) -> Array:
        """As (columns, chains, draws), with the columns in the order given."""
        return self.source.series_reader(self.spec.chains, draws)(columns)

    def read_density(self, draws: range) -> Array | None:
        """The (chains, draws) log densities, if the run has them."""
        if self.density is None:
            return None
        column, factor = self.density
        return np.asarray(factor * self.read(draws, np.array([column]))[0])

    def pareto_k(self, draws: range, column: int) -> float:
        """A check and its findings ask for the same tails, so those of the last range are kept."""
        if draws not in self._shapes:
            self._shapes = {draws: {}}
        if column not in (shapes := self._shapes[draws]):
            shapes[column] = pareto_k(self.read(draws, np.array([column])))
        return shapes[column]

    def at_fault(self, columns: Indices) -> list[str]:
        """Their names. The log density follows the parameters, so it is named only if alone."""
        others = columns[columns != self.density[0]] if self.density else columns
        return self.spec.named(others if len(others) else columns)

    def note_divergences(self, flags: Array) -> None:
        """Take the next (chains, draws) of `divergent__`, which spares reading them again."""
        if (is_divergent := flags > 0).any():
            draws, chains = np.nonzero(is_divergent.T)
            self._divergent.append(np.array([chains, draws + self._flags_seen]))
        self._flags_seen += flags.shape[1]

    def divergent(self, start: int = 0) -> Indices:
        """The chain and the draw of each divergence from `start` on, as two rows, by draw."""
        is_behind = self._flags_seen < self.count
        if is_behind and (flags := self.statistic("divergent__", self._flags_seen)) is not None:
            self.note_divergences(flags)
        if len(self._divergent) > 1:
            self._divergent = [np.concatenate(self._divergent, axis=1)]
        (found,) = self._divergent
        return found[:, np.searchsorted(found[1], start) :]


def thinned(draws: range, most: int) -> range:
    return draws[:: max(1, -(-len(draws) // max(most, 1)))]
