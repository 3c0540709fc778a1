"""Starting and opening runs, and what can be done with one."""

import contextlib
import operator
import secrets
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Self

from numpy.typing import ArrayLike

from streamdiag.client.chain import Chain, flush_chains
from streamdiag.client.link import Ticket
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.model.draws import Array, Draws, as_numbers
from streamdiag.model.errors import InputError, StreamdiagError
from streamdiag.model.events import Event
from streamdiag.model.record import LARGEST_FRAME
from streamdiag.model.rule import Rule
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import ParameterDetail, ParameterRow, RunStatus
from streamdiag.model.verdict import Verdict
from streamdiag.wire import messages as m

_ROWS_A_REQUEST = 1_000


def start(
    name: str,
    names: Iterable[str],
    chains: int = 4,
    rule: Rule | None = None,
    *,
    sequential: bool = False,
    groups: Iterable[Hashable] | None = None,
    monitor: MonitorArgument = None,
) -> "Run":
    """Start a run whose draws have a value for each of `names`.

    `sequential` declares chains that run one after another. `groups` labels each chain, where the
    chains of a group depend on each other. `monitor` is a connection file; without one, your own
    local monitor is used, and started if need be.
    """
    spec = RunSpec.checked(names, rule, groups, name=name, chains=chains, sequential=sequential)
    request = m.Start(key=secrets.token_hex(16), spec=spec)
    if len(m.encode(request)) > LARGEST_FRAME:
        raise InputError(f"The names take over {LARGEST_FRAME >> 20} MiB in all. Shorten them.")
    observer = Observer(monitor)
    return Run(observer, observer.ask(request, m.Opened), spec, started_here=True)


def open(name: str, *, monitor: MonitorArgument = None) -> "Run":
    """An existing run, live or finished: the newest with this name, or the one with this id."""
    observer = Observer(monitor)
    opened = observer.open(name)
    assert opened.spec
    return Run(observer, opened, opened.spec, started_here=False)


class Run:
    def __init__(
        self, observer: Observer, opened: m.Opened, spec: RunSpec, started_here: bool
    ) -> None:
        self.id = opened.run
        self.name, self.names, self.chains = spec.name, spec.names, spec.chains
        self.rule, self.groups = spec.rule, spec.groups
        self._observer = observer
        self._made_from = observer, opened, spec
        self._started_here = started_here
        self._ticket = Ticket(observer.locator, self.id, len(spec.names), spec.rule.min_draws)
        self._ticket.obey(opened.orders)
        self._handles: dict[range, Chain] = {}

    def chain(self, index: int, *, start: int | None = None, warmup_start: int = 0) -> Chain:
        """Chain `index`, from 0. A restarted sampler gives its next draw's index as `start`."""
        if not (hasattr(index, "__index__") and 0 <= index < self.chains):
            raise InputError(f"There is no chain {index!r}. Choose from 0 to {self.chains - 1}.")
        chains = range(operator.index(index), index + 1)
        if start is None:
            return self._handle(chains)
        stored = self._observer.status(self.id).chains[index]
        if not (0 <= start <= stored.draws and 0 <= warmup_start <= stored.warmup):
            raise InputError(
                f"Chain {index} has {stored.draws:,} draws and {stored.warmup:,} warm-up draws "
                f"stored, so it cannot go on from start={start}, warmup_start={warmup_start}. "
                "Use an earlier checkpoint, and call chain.flush() before saving each."
            )
        self._handles[chains] = Chain(self._ticket, chains, int(start), int(warmup_start))
        return self._handles[chains]

    def push(self, draws: ArrayLike, warmup: bool = False) -> bool:
        """One draw of every chain, as (chains, parameters). Returns True once they should stop."""
        return self._add(as_numbers(draws, "Draws"), 2, warmup)

    def extend(self, block: ArrayLike, warmup: bool = False) -> bool:
        """Draws of every chain, as (chains, draws, parameters)."""
        return self._add(as_numbers(block, "Draws"), 3, warmup)

    def flush(self) -> None:
        """Wait until the monitor has stored all that this process has pushed."""
        flush_chains(list(self._handles.values()))

    def close(self) -> None:
        """Close the chains that this process has pushed to."""
        flush_chains(list(self._handles.values()), close=True)

    @property
    def verdict(self) -> Verdict | None:
        """None while the run goes on."""
        return self._observer.verdict(self.id)

    def wait(self, timeout: float | None = None) -> Verdict:
        """Block until the verdict; raises `TimeoutError` after `timeout` seconds."""
        return self._halted(self._observer.wait(self.id, timeout))

    def stop(self) -> Verdict:
        """Stop the samplers and keep the draws. A verdict that came first stands."""
        self._catch_up()
        return self._halted(self._observer.stop(self.id))

    def events(self, follow: bool = False) -> Iterator[Event]:
        """Past events; with `follow`, then live ones up to the verdict."""
        return self._observer.events(self.id, follow=follow)

    def status(self) -> RunStatus:
        """Each chain's progress, each condition beside its target, and what blocks the stop."""
        self._catch_up()
        return self._observer.status(self.id, fresh=True)

    def parameters(
        self, match: str = "", window: int = 1024, lags: int = 100
    ) -> list[ParameterRow]:
        """Running figures, pooled and by chain; autocorrelation is of the last `window` draws."""
        self.status()
        query = {"match": match, "window": window, "lags": lags, "limit": _ROWS_A_REQUEST}
        rows: list[ParameterRow] = []
        while page := self._observer.parameters(
            self.id, sort="column", by_chain=True, offset=len(rows), **query
        ).rows:
            rows += page
        return rows

    def parameter(self, name: str, window: int = 1024, lags: int = 100) -> ParameterDetail:
        """One parameter's running figures, thinned trace, histogram and history."""
        self.status()
        return self._observer.parameter(self.id, name, window=window, lags=lags)

    def draws(self, all: bool = False, *, chain: int | None = None, warmup: bool = False) -> Array:
        """(chains, draws, names) in the verdict's range.

        With `all`, or before a verdict, every draw that all the chains have. `chain` picks one,
        whatever the others' lengths; `warmup` gives the warm-up draws instead.
        """
        self._catch_up()
        status = self._observer.status(self.id)
        chains = range(self.chains) if chain is None else range(self.chain(chain).index, chain + 1)
        stored = [status.chains[index] for index in chains]
        span = range(min(each.warmup if warmup else each.draws for each in stored))
        if status.verdict and not (all or warmup):
            span = range(status.verdict.burn_in, status.verdict.draws)
        return self._observer.read(self.id, chains, span, len(self.names), warmup=warmup)

    def load(self) -> Draws:
        """The named draws up to the verdict, or so far, for summaries and views."""
        self._catch_up()
        if verdict := self.verdict:
            span = range(verdict.draws)
            values = self._observer.read(self.id, range(self.chains), span, len(self.names))
        else:
            values = self.draws(all=True)
        return Draws(
            values, self.names, self.name, verdict=verdict, groups=self.groups, rule=self.rule
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
            return
        self._catch_up()
        if self._started_here:
            with contextlib.suppress(StreamdiagError):
                self._observer.ask(m.Stop(run=self.id), m.Ack, timeout=3)
                self._halted(self._observer.stop(self.id))

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (*self._made_from, False), {"_ticket": self._ticket}

    def __repr__(self) -> str:
        return f"<Run {self.name!r} ({self.id}): {self.chains} chains, {len(self.names):,} names>"

    def _catch_up(self) -> None:
        """Deliver this process's draws before looking; trouble with them does not stop a look."""
        flush_chains(list(self._handles.values()), quietly=True)

    def _handle(self, chains: range) -> Chain:
        return self._handles.get(chains) or self._handles.setdefault(
            chains, Chain(self._ticket, chains)
        )

    def _add(self, values: Array, axes: int, warmup: bool) -> bool:
        chains, columns = self.chains, len(self.names)
        if values.ndim != axes or (values.shape[0], values.shape[-1]) != (chains, columns):
            raise InputError(
                f"The run has {chains:,} chains and {columns:,} names, but was given shape "
                f"{values.shape}. Give ({chains}, {'draws, ' * (axes - 2)}{columns})."
            )
        return self._handle(range(chains)).add(values if axes == 3 else values[:, None], warmup)

    def _halted(self, verdict: Verdict) -> Verdict:
        self._ticket.stop = True
        for handle in list(self._handles.values()):
            handle.halt()
        return verdict
