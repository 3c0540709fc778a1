"""A copy in memory of a finished run, which answers for it once `keep=False` has deleted it."""

from collections.abc import Iterator, Sequence

import numpy as np

from streamdiag.client.observer import Observer
from streamdiag.model.draws import Array
from streamdiag.model.events import Event
from streamdiag.model.status import RunStatus
from streamdiag.model.verdict import Verdict


class DeletedRun:
    """Its methods are those of `Observer`, for this one run."""

    def __init__(self, observer: Observer, run: str, width: int) -> None:
        self._status = observer.status(run, fresh=True)
        self._events = list(observer.events(run))
        self._draws: dict[tuple[int, bool], Array] = {}
        for chain in self._status.chains:
            for warmup, count in ((True, chain.warmup), (False, chain.draws)):
                one = range(chain.chain, chain.chain + 1)
                values = observer.read(run, one, range(count), width, warmup=warmup)
                self._draws[chain.chain, warmup] = values[0]

    def status(self, run: str, *, fresh: bool = False) -> RunStatus:
        return self._status

    def verdict(self, run: str) -> Verdict:
        assert self._status.verdict
        return self._status.verdict

    def events(self, run: str, *, follow: bool = False) -> Iterator[Event]:
        return iter(self._events)

    def read(
        self,
        run: str,
        chains: range,
        draws: range,
        width: int,
        *,
        warmup: bool = False,
        columns: Sequence[int] | None = None,
    ) -> Array:
        wanted = slice(draws.start, draws.stop), slice(None) if columns is None else list(columns)
        return np.stack([self._draws[chain, warmup][wanted] for chain in chains])
