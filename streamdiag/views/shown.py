"""The draws that a page plots, and the columns that best show a relation among them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streamdiag.analysis.judgement import KeptDraws
from streamdiag.model.draws import Array, Draws, Mask
from streamdiag.model.names import LOG_DENSITIES, is_log_density, is_parameter, log_density
from streamdiag.model.warmup import WarmupTrace
from streamdiag.stats.ranks import normal_scores
from streamdiag.tracking.draws_so_far import thinned
from streamdiag.views.plots import Series

_COMPARED_COLUMNS = 256
_COMPARED_DRAWS = 4000  # over all chains
_LEAST_CORRELATION = 0.9  # of two parameters that move together


@dataclass(frozen=True)
class Shown:
    """Every `step`-th draw of a source. Those in [burn_in, end) are the ones that were judged."""

    draws: Draws
    burn_in: int
    end: int
    worst_first: Sequence[str] = ()
    step: int = 1
    lengths: Sequence[int] = ()  # all that each chain of a run has stored, warm-up included

    @classmethod
    def of(cls, kept: KeptDraws, worst_first: Sequence[str] = ()) -> Shown:
        return cls(kept.stored, kept.burn_in, kept.source.values.shape[1], worst_first)

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {name: column for column, name in enumerate(self.draws.names)}

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    @property
    def _values(self) -> Array:
        return self.draws.values[:, : -(-self.end // self.step)]

    @cached_property
    def divergent(self) -> Mask:
        """(chains, draws), burn-in included."""
        if "divergent__" not in self:
            return np.zeros(self._values.shape[:2], np.bool_)
        return self._values[:, :, self._columns["divergent__"]] > 0

    @cached_property
    def density_column(self) -> str | None:
        """The name of the column that stands for the log density."""
        found = log_density(self.draws.names)
        return self.draws.names[found[0]] if found else None

    def density_series(self, *, with_warmup: bool = False) -> Series | None:
        """The log density. A column such as a deviance, which falls as it rises, is converted."""
        if not (name := self.density_column):
            return None
        series, factor = self.series(name, with_warmup=with_warmup), LOG_DENSITIES[name]
        if factor == 1:
            return series
        warmup = series.warmup and series.warmup._replace(chains=factor * series.warmup.chains)
        name = f"{factor:g} * {name}"
        return replace(series, name=name, chains=factor * series.chains, warmup=warmup)

    def warmup(self, name: str) -> WarmupTrace | None:
        return self.draws.warmup(name) if self.draws.warmup else None

    def series(self, name: str, *, with_warmup: bool = False) -> Series:
        chains = np.ascontiguousarray(self._values[:, :, self._columns[name]])
        warmup = self.warmup(name) if with_warmup else None
        return Series(name, chains, self.burn_in, self.divergent, self.step, warmup)

    def in_order(self, names: Sequence[str]) -> list[str]:
        """Those of the names that are here, worst first."""
        places = {name: place for place, name in enumerate(self.worst_first)}
        known = [name for name in names if name in self]
        return sorted(known, key=lambda name: places.get(name, len(places)))

    @cached_property
    def candidates(self) -> list[str]:
        """The worst parameters, without the log density, which is a function of them."""
        names = dict.fromkeys([*self.worst_first, *filter(is_parameter, self.draws.names)])
        others = (name for name in names if not is_log_density(name))
        return [*itertools.islice(others, _COMPARED_COLUMNS)] or [*names]

    def most_correlated(self, names: Sequence[str]) -> tuple[str, str] | None:
        """The two of these that move together most closely, if any do."""
        names = names[:_COMPARED_COLUMNS]
        if len(names) < 2:
            return None
        scores, _ = self._normal_scores(names)
        strength = np.triu(np.abs(scores @ scores.T), 1)
        one, other = divmod(int(strength.argmax()), len(names))
        pair = sorted((names[one], names[other]), key=self._columns.__getitem__)
        return (pair[0], pair[1]) if strength.max() > _LEAST_CORRELATION else None

    def partner(self, name: str, *, by_spread: bool = False) -> str | None:
        """The parameter whose level, or whose spread, changes most with this column."""
        if not (others := [other for other in self.candidates if other != name]):
            return None
        levels, spreads = self._normal_scores([name, *others])
        return others[int(np.abs((spreads if by_spread else levels)[1:] @ levels[0]).argmax())]

    def _normal_scores(self, names: Sequence[str]) -> tuple[Array, Array]:
        """A row a name, of normal scores and of their spread; their products are correlations."""
        kept = self._values[:, -(-self.burn_in // self.step) :]
        span = thinned(range(kept.shape[1]), max(2, _COMPARED_DRAWS // len(kept)))
        values = kept[:, :: span.step][:, :, [self._columns[name] for name in names]]
        values = np.nan_to_num(values, posinf=0, neginf=0).reshape(-1, len(names)).T
        if not values.size:
            return values, values
        found = []
        for scores in normal_scores(np.ascontiguousarray(values[:, None])):
            centred = np.nan_to_num(scores[:, 0] - scores.mean(axis=2))
            lengths = np.linalg.norm(centred, axis=1, keepdims=True)
            found.append(centred / np.maximum(lengths, 1))
        return found[0], found[1]
