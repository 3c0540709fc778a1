"""Watches for faults at each checkpoint, tells of each once, and knows when a run is doomed."""

from typing import cast

import numpy as np

from streamdiag.model.draws import Array
from streamdiag.model.events import Event, Trouble, TroubleKind
from streamdiag.model.spec import RunSpec
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import FEWEST_BLOCKS
from streamdiag.tracking import faults

_EARLIEST_CHAIN_FAULT = 256  # draws; before this, a run of rejections may be chance
_PATIENCE = 8  # three doublings

_Key = tuple[str, int | str | None]


class Alarms:
    def __init__(self, spec: RunSpec, accumulator: Accumulator, events: list[Event]) -> None:
        self.divergences = np.zeros(spec.chains, np.int64)
        self.standing: list[Blocker] = []
        self._spec = spec
        self._accumulator = accumulator
        self._events = events
        self._since: dict[_Key, int] = {}
        self._told: set[_Key] = set()

    def count_divergences(self, values: Array) -> None:
        if (column := self._spec.statistic("divergent__")) is not None:
            self.divergences += (values[:, :, column] > 0).sum(axis=1)

    @property
    def too_many_divergences(self) -> bool:
        most = self._spec.rule.max_divergences
        return most is not None and bool(self.divergences.sum() > most)

    @property
    def hopeless(self) -> bool:
        return any(self._accumulator.count >= _PATIENCE * since for since in self._since.values())

    def check(self) -> list[Blocker]:
        """The faults that forbid a stop, whatever the burn-in."""
        spec, count = self._spec, self._accumulator.count
        found = []
        if count >= max(FEWEST_BLOCKS, min(_EARLIEST_CHAIN_FAULT, spec.rule.min_draws)):
            found = faults.chain_faults(self._accumulator, spec)
        onset = max(count, spec.rule.min_draws, _EARLIEST_CHAIN_FAULT)
        keys = [(fault.condition, fault.chain) for fault in found]
        self._since = {key: self._since.get(key, onset) for key in keys}
        found = found[:MOST_BLOCKERS]
        for key, fault in zip(keys, found, strict=False):
            self._tell(key, fault)
        for fault in faults.non_finite(self._accumulator, spec, 0):
            self._tell((fault.condition, fault.parameter), fault)
        if total := int(self.divergences.sum()):
            self._tell(("divergences", len(str(total))), faults.divergences(total))  # at 1, 10, ...
        if self.too_many_divergences:
            found.append(faults.divergences(total, spec.rule.max_divergences or 0))
        self.standing = found
        return list(found)

    def _tell(self, key: _Key, fault: Blocker) -> None:
        if key not in self._told:
            self._told.add(key)
            self._events.append(
                Trouble(
                    kind=cast(TroubleKind, fault.condition),
                    chain=fault.chain,
                    parameter=fault.parameter,
                    draws=self._accumulator.count,
                    message=fault.message,
                )
            )
