"""Looking at a monitor's runs. A run is given by its name or its id."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from streamdiag.client.locator import TIMEOUT, Locator, MonitorArgument, R, Unreachable, ask
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError, MonitorError
from streamdiag.model.events import Event, VerdictReached
from streamdiag.model.record import Record, first_problem
from streamdiag.model.status import ParameterDetail, ParameterTable, RunOverview, RunStatus
from streamdiag.model.verdict import Verdict
from streamdiag.wire import messages as m

T = TypeVar("T")
M = TypeVar("M", bound=Record)


class Observer:
    """Safe to share between threads. With `start=False` it never starts a monitor."""

    def __init__(
        self,
        monitor: MonitorArgument | Locator = None,
        timeout: float = TIMEOUT,
        start: bool = True,
    ) -> None:
        self.locator = monitor if isinstance(monitor, Locator) else Locator(monitor)
        self._timeout, self._start = timeout, start

    def ask(self, request: m.Request, expected: type[R], timeout: float = math.inf) -> R:
        """Send any request, and return its reply or raise its refusal."""
        timeout = min(timeout, self._timeout)
        return ask(self.locator, request, expected, timeout=timeout, start=self._start)[0]

    def open(self, run: str) -> m.Opened:
        """The run's id, settings and current orders."""
        return self.ask(_built(m.Open, run=run), m.Opened)

    def runs(self) -> list[RunOverview]:
        """Newest first."""
        return _given(self.ask(m.GetRuns(), m.Answer).runs)

    def status(self, run: str, *, fresh: bool = False) -> RunStatus:
        """With `fresh`, it waits for figures that cover every stored draw."""
        return _given(self.ask(_built(m.GetStatus, run=run, fresh=fresh), m.Answer).status)

    def parameters(self, run: str, **query: Any) -> ParameterTable:
        """Takes the fields of `TableQuery`."""
        return _given(self.ask(_built(m.GetTable, run=run, query=query), m.Answer).parameters)

    def parameter(self, run: str, name: str, **query: Any) -> ParameterDetail:
        """Takes the fields of `DetailQuery`."""
        request = _built(m.GetDetail, run=run, query={"name": name, **query})
        return _given(self.ask(request, m.Answer).parameter)

    def events(self, run: str, *, since: int = 0, follow: bool = False) -> Iterator[Event]:
        """Past events; with `follow`, then live ones up to the verdict, through any restart."""
        while True:
            try:
                request = _built(m.GetEvents, run=run, since=since, wait=follow)
                events = _given(self.ask(request, m.Answer).events)
            except Unreachable:
                if follow:
                    continue
                raise
            for event in events:
                yield event
                if follow and isinstance(event, VerdictReached):
                    return
            if not (events or follow):
                return
            since += len(events)

    def verdict(self, run: str) -> Verdict | None:
        """None while the run goes on."""
        return self.ask(_built(m.GetVerdict, run=run), m.Answer).verdict

    def wait(self, run: str, timeout: float | None = None) -> Verdict:
        """Block until the verdict, through any restart of the monitor."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            left = max(0.0, deadline - time.monotonic())
            with contextlib.suppress(Unreachable):
                request = _built(m.GetVerdict, run=run, wait=min(left, 2))
                if verdict := self.ask(request, m.Answer, max(left, 1)).verdict:
                    return verdict
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Run {run!r} has no verdict after {timeout:g} s.")

    def stop(self, run: str) -> Verdict:
        """Stop the samplers. A verdict that came first stands."""
        while True:
            self.ask(_built(m.Stop, run=run), m.Ack)  # again each time: a restart forgets it
            if verdict := self.ask(m.GetVerdict(run=run, wait=2), m.Answer).verdict:
                return verdict

    def remove(self, run: str) -> None:
        """Delete a run that has its verdict."""
        self.ask(_built(m.Remove, run=run), m.Ack)

    def read(
        self, run: str, chains: range, draws: range, columns: int, *, warmup: bool = False
    ) -> Array:
        """Stored draws, as (chains, draws, columns)."""
        values = np.empty((len(chains), len(draws), columns))
        rows = max(1, min(len(draws), m.MOST_READ_VALUES // columns))
        width = max(1, m.MOST_READ_VALUES // (rows * columns))
        for chain in range(0, len(chains), width):
            for row in range(0, len(draws), rows):
                part = values[chain : chain + width, row : row + rows]
                request = m.Read(
                    run=run,
                    chain=chains[chain],
                    chains=part.shape[0],
                    start=draws[row],
                    rows=part.shape[1],
                    warmup=warmup,
                )
                _, payload = ask(self.locator, request, m.Answer, start=self._start)
                part[:] = np.frombuffer(payload, m.FLOAT).reshape(part.shape)
        return values


def _built(model: type[M], **fields: Any) -> M:
    try:
        return model(**fields)
    except ValidationError as error:
        raise InputError(first_problem(error).removeprefix("query.")) from None


def _given(field: T | None) -> T:
    if field is None:
        raise MonitorError("The monitor's answer is empty. Is it the same version of streamdiag?")
    return field
