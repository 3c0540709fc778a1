"""Sorting and filtering a run's parameters, fast enough to follow a person's typing."""

import re
from fnmatch import translate
from functools import cached_property

import numpy as np

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import TableQuery

Table = dict[str, Array]


class Ordering:
    """Remembers its latest sort and filter, since scrolling asks for them again and again."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._sorted: tuple[Table, tuple[str, bool], Indices] | None = None
        self._filtered: tuple[str, Mask] | None = None

    def places(self, table: Table, query: TableQuery) -> Indices:
        """Places in `spec.parameters`. Threads may share this: each memo is replaced whole."""
        order, memo = (query.sort, query.reverse), self._sorted
        if memo is None or memo[0] is not table or memo[1] != order:
            key = self._key(table, query.sort) * (-1 if query.reverse else 1)
            memo = self._sorted = table, order, np.argsort(key, kind="stable")
        if not query.match:
            return memo[2]
        filtered = self._filtered
        if filtered is None or filtered[0] != query.match:
            filtered = self._filtered = query.match, self._matching(query.match.casefold())
        return memo[2][filtered[1][memo[2]]]

    @cached_property
    def _names(self) -> list[str]:
        return [self._spec.names[column].casefold() for column in self._spec.parameters.tolist()]

    @cached_property
    def _alphabetical(self) -> Array:
        """An array's elements keep their own order, so `a[2]` comes before `a[10]`."""
        stems = [name.partition("[")[0] for name in self._names]
        ranks = np.empty(len(stems))
        ranks[sorted(range(len(stems)), key=stems.__getitem__)] = np.arange(len(stems))
        return ranks

    def _matching(self, pattern: str) -> Mask:
        """Part of a name, or with `*` or `?` a glob for all of it. Brackets are as typed."""
        if "*" not in pattern and "?" not in pattern:
            return np.array([pattern in name for name in self._names])
        glob = re.compile(translate(pattern.replace("[", "[[]")))
        return np.fromiter(map(bool, map(glob.match, self._names)), np.bool_)

    def _key(self, table: Table, sort: str) -> Array:
        """Ascending order puts the least converged first. NaN is last either way."""
        if sort == "worst":
            judged = (table["watched"] > 0) & (table["fixed"] + table["undefined"] == 0)
            return np.where(judged, -np.nan_to_num(table["shortfall"], nan=np.inf), np.nan)
        if sort == "column":
            return np.arange(len(self._spec.parameters), dtype=np.float64)
        if sort == "name":
            return self._alphabetical
        return -np.abs(table[sort]) if sort in ("rhat", "geweke") else table[sort]
