"""Lets the end of warm-up count towards `min_draws`, which gives slow defects time to show."""

from bisect import bisect_left
from functools import cached_property

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.spec import DrawSpec
from streamdiag.stats.series import SeriesReader, series_of
from streamdiag.tracking.check import RuleCheck
from streamdiag.tracking.running_stats import RunSource, accumulated

# The stretch is tested at up to 32 lengths, and each is a chance for a weak defect to pass. A false
# alarm costs little, except at a last check: at worst the run goes on to `min_draws`.
_STRICTNESS = 25


class WarmupEnd:
    """The chains' warm-up. Use it only once every chain has a draw after that."""

    def __init__(self, spec: DrawSpec, source: RunSource) -> None:
        self._spec, self._source = spec, source

    @cached_property
    def _lengths(self) -> list[int]:
        return [self._source.length(chain, True) for chain in range(self._spec.chains)]

    @cached_property
    def least_draws(self) -> int:
        """The fewest draws after warm-up at which the rule can pass."""
        return max(self._spec.earliest_stop, self._spec.rule.min_draws - min(self._lengths))

    def stretch(self, count: int, *, is_last: bool) -> RuleCheck:
        """A check of the `min_draws` draws that end `count` draws after warm-up.

        A precision is a matter of the kept draws alone, so the stretch is not held to one.
        """
        spec, length = self._spec, self._spec.rule.min_draws
        columns = np.arange(len(spec.names))
        source = _Stretch(self._source, columns, self._lengths, length - count)
        accumulator = accumulated(source, spec.chains, range(length), columns)
        return RuleCheck(
            self._without_precision, accumulator, source, 1 if is_last else _STRICTNESS
        )

    @cached_property
    def _without_precision(self) -> DrawSpec:
        spec = self._spec
        if not len(spec.precise):
            return spec
        rule = spec.rule.changed(within=None, mcse=None, quantiles=())
        return DrawSpec(names=spec.names, chains=spec.chains, groups=spec.groups, rule=rule)


class _Stretch:
    """A source whose first draws are the last `early` of each chain's warm-up."""

    def __init__(self, source: RunSource, columns: Indices, lengths: list[int], early: int) -> None:
        self._source, self._all, self._lengths, self._early = source, columns, lengths, early

    def columns(self, chains: int, start: int, stop: int, columns: Indices, step: int = 1) -> Array:
        draws = range(start, stop, step)
        return np.array([self._of_chain(chain, draws, columns) for chain in range(chains)])

    def series_reader(self, chains: int, draws: range) -> SeriesReader:
        def read(columns: Indices) -> Array:
            ascending, places = np.unique(columns, return_inverse=True)
            values = self.columns(chains, draws.start, draws.stop, ascending, draws.step)
            return series_of(values, places)

        return read

    def picked(self, chains: Indices, draws: Indices) -> Array:
        pairs = zip(chains.tolist(), draws.tolist(), strict=True)
        return np.vstack([self._of_chain(c, range(at, at + 1), self._all) for c, at in pairs])

    def _of_chain(self, chain: int, draws: range, columns: Indices) -> Array:
        def read(some: range, warmup: bool) -> Array:
            shift = (self._lengths[chain] if warmup else 0) - self._early
            stored = range(some[0] + shift, some[-1] + shift + 1, some.step) if some else range(0)
            return self._source.chain_columns(chain, warmup, stored, columns)

        cut = bisect_left(draws, self._early)
        return np.concatenate([read(draws[:cut], True), read(draws[cut:], False)])
