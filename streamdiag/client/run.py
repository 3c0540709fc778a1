"""Starting and opening runs, and what can be done with one."""

import contextlib
import math
import operator
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from datetime import timedelta
from importlib import import_module
from typing import Any, NamedTuple, Self

from numpy import ndarray

from streamdiag.client.buffer import ChainBuffer, RunRef
from streamdiag.client.chain import (
    FLOAT64,
    Chain,
    close_chains,
    fail_chains,
    flush_or_warn,
    new_buffer,
)
from streamdiag.client.deleted import DeletedRun
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.client.sender import fatal_error, sender
from streamdiag.model.draws import Array, Draws
from streamdiag.model.errors import AbandonedError, InputError, StreamdiagError, whole_number
from streamdiag.model.events import Event
from streamdiag.model.labelled import in_name_order
from streamdiag.model.names import checked_names, column_named
from streamdiag.model.rule import Rule, checked_rule
from streamdiag.model.spec import REJOIN_SECONDS, RunSpec
from streamdiag.model.status import ParameterDetail, ParameterRow, RunStatus
from streamdiag.model.text import brief_html, listing, plural
from streamdiag.model.verdict import Verdict
from streamdiag.wire import messages as m

_ROWS_A_REQUEST = 1_000
_RULE_SECONDS = 1.0  # that `Run.rule` waits for a monitor that is away
_FIXED = ("id", "name", "names", "chains", "groups", "held", "continued_from")


def start(
    name: str,
    names: Iterable[str],
    chains: int = 4,
    rule: Rule | None = None,
    *,
    sequential: bool = False,
    groups: Iterable[Hashable] | None = None,
    max_treedepth: int | None = None,
    rejoin_within: float | str | timedelta = REJOIN_SECONDS,
    keep: bool = True,
    continue_from: str | Run | None = None,
    most_draws: int | None = None,
    monitor: MonitorArgument = None,
) -> Run:
    """Start a run whose draws have a value for each of `names`.

    `rule` says when the draws are good enough; the default is `Rule()`. `sequential` declares
    chains that run one after another. `groups` labels each chain, where the chains of a group
    depend on each other. `max_treedepth` is the limit of a `treedepth__` column, if it is not 10.
    If a chain's sampler dies, the run ends `failed` unless it is back within `rejoin_within`:
    seconds, or a time such as "2h". With `keep=False`, the run is deleted once you have its verdict
    and either have asked for its draws or have let go of it. `monitor` is a connection file;
    without one, your own local monitor is used, and started if need be.

    With `continue_from`, an earlier run or its name or id, the run begins with a copy of that one's
    draws after warm-up, and its chains count on from `run.held`. If those draws meet the rule, it
    has its verdict at once. `most_draws` declares a sampler that cannot make more draws a chain
    than that, held ones included, so that `max_draws` cannot later be raised past it.
    """
    fields: dict[str, Any] = {"name": name, "chains": chains, "sequential": sequential}
    fields |= {"max_treedepth": max_treedepth, "rejoin_within": rejoin_within}
    spec = RunSpec.checked(names, rule, groups, most_draws=most_draws, **fields)
    if isinstance(continue_from, Run):
        flush_or_warn(continue_from._used())
        observer = Observer(monitor) if monitor else continue_from._observer
        opened = observer.start(spec, continue_from=continue_from.id)
    elif isinstance(continue_from, str | None):
        opened = (observer := Observer(monitor)).start(spec, continue_from=continue_from)
    else:
        raise InputError(f"continue_from is {continue_from!r:.80}. Give a Run, or its name or id.")
    return Run(observer, opened, opened.spec or spec, started_here=True, keep=keep)


def open(name: str, *, monitor: MonitorArgument = None) -> Run:
    """An existing run, live or finished: the newest with this name, or the one with this id."""
    observer = Observer(monitor)
    opened = observer.open(name)
    assert opened.spec
    return Run(observer, opened, opened.spec, started_here=False)


class _Handle(NamedTuple):
    chain: Chain
    buffer: ChainBuffer


class Run:
    """A run on a monitor, from `start` or `open`. It can be pickled, or inherited by a fork.

    Leaving `with run:` closes the chains that this process pushed to; an exception there stops a
    run that this process started. `id`, `name`, `names`, `chains` and `groups` are fixed. So are
    `continued_from`, the id of the run that this one goes on from, and `held`, the draws a chain
    that it took from there.
    """

    def __init__(
        self,
        observer: Observer,
        opened: m.Opened,
        spec: RunSpec,
        started_here: bool,
        keep: bool = True,
    ) -> None:
        self.id = opened.run
        self.name, self.names, self.chains = spec.name, spec.names, spec.chains
        self.groups = spec.groups
        self.held, self.continued_from = opened.held, opened.continued_from
        self._rule, self._rule_revision, self._rule_is_final = spec.rule, 0, opened.orders.stop
        self._last_verdict: Verdict | None = None  # as heard, so that showing the run never waits
        self._observer = observer
        self._results: Observer | DeletedRun = observer
        self._deletion: weakref.finalize[..., Run] | None = None
        self._opened, self._spec = opened, spec
        self._started_in = os.getpid() if started_here else None
        self._shape = spec.chains, len(spec.names)
        self._ref = RunRef(
            observer.locator, self.id, spec.names, spec.earliest_stop, self.held, keep=keep
        )
        self._ref.obey(opened.orders)
        self._handles = {(every := range(self.chains)): self._new_handle(every)}
        self._in_step = self._handles[every].buffer  # for `push` and `extend`

    def __setattr__(self, name: str, value: object) -> None:
        if name == "rule" or (name in _FIXED and hasattr(self, name)):
            remedy = "Call run.set_rule" if name == "rule" else "Start a new run"
            raise AttributeError(
                f"run.{name} cannot be assigned: the monitor would not know of it. "
                f"{remedy} with the settings that you want."
            )
        super().__setattr__(name, value)

    @property
    def rule(self) -> Rule:
        """The rule that holds now, or while the monitor is away the last that was heard of.

        A process that is pushing draws is told of every change, so there this never waits.
        """
        if not any(buffer.registered for buffer in self._used()):
            self._ask_for_orders()
        return self._last_heard_rule()

    def set_rule(self, rule: Rule) -> None:
        """Replace a live run's whole rule, from the draws that all its chains have now.

        To keep the other settings, give `run.rule.changed(ess=4000)`. A run that has its verdict
        raises `InputError`: go on from it with `start(..., continue_from=run)`.
        """
        settings = checked_rule(rule).stated()
        flush_or_warn(self._used())
        reply = self._observer.set_rule(self.id, settings, replace=True)
        self._obey(reply.orders)
        for warning in reply.warnings:
            warnings.warn(warning, stacklevel=2)

    @property
    def observer(self) -> Observer:
        """The connection to the run's monitor, for other parts of the package."""
        return self._observer

    @property
    def limit(self) -> int | None:
        """The most draws a chain, as last heard from the monitor. This never waits."""
        return None if (limit := self._ref.limit) == math.inf else int(limit)

    def last_draws(self) -> Array:
        """The last held draw of each chain, as (chains, names): where a continued run goes on."""
        if not self.held:
            raise InputError("This run holds no earlier draws. Start it with continue_from.")
        last = range(self.held - 1, self.held)
        return self._results.read(self.id, range(self.chains), last, len(self.names))[:, 0]

    def save_state(self, name: str, data: bytes) -> None:
        """Keep up to 32 MiB with the run, such as a sampler's tuning, before or after the verdict.

        It replaces any state with this name. A run that continues this one starts with a copy.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InputError(f"The state is of type {type(data).__name__}. Give bytes.")
        self._observer.save_state(self.id, name, bytes(data))

    def saved_state(self, name: str) -> bytes | None:
        """What `save_state` kept under this name, or None."""
        return self._observer.saved_state(self.id, name)

    def chain(self, index: int, *, start: int | None = None, warmup_start: int = 0) -> Chain:
        """Chain `index`, from 0. A restarted sampler gives its next draw's index as `start`."""
        chains = self._one_chain(index)
        warmup_start = whole_number("warmup_start", warmup_start, least=0)
        if start is not None:
            return self._rejoined(chains, whole_number("start", start, least=0), warmup_start)
        if warmup_start:
            raise InputError(f"warmup_start needs start too. In warm-up, give start={self.held}.")
        if chains not in self._handles:
            self._handles.setdefault(chains, self._new_handle(chains))  # threads may race here
        return self._handles[chains].chain

    def push(self, draws: Any, warmup: bool = False) -> bool:
        """As `Chain.push`, for one draw of every chain: (chains, names). True means stop."""
        if type(draws) is not ndarray or draws.dtype is not FLOAT64 or draws.shape != self._shape:
            draws = self._checked(draws, 2).astype(FLOAT64, copy=False)
        return self._in_step.push(draws.tobytes(), warmup)

    def extend(self, block: Any, warmup: bool = False) -> bool:
        """As `push`, for many draws of every chain: (chains, draws, names)."""
        return self._in_step.extend(self._checked(block, 3), warmup)

    def flush(self) -> None:
        """Wait until the monitor has stored all that this process has pushed."""
        sender.flush(self._used())

    def close(self) -> None:
        """Deliver and close the chains that this process has pushed to, as `Chain.close` does."""
        close_chains(self._used())

    def fail(self, error: BaseException | str) -> None:
        """As `Chain.fail`, for the chains that this process has pushed to."""
        fail_chains(self._used(), error)

    def delete_unless_kept(self) -> None:
        """Delete the run now if it was started with `keep=False`. Call it once you have the draws.

        This never raises: a run that cannot be deleted gives a warning.
        """
        if self._is_temporary:
            delete = self._delete_later()
            delete()

    @property
    def verdict(self) -> Verdict | None:
        """The verdict, or None while the run goes on."""
        verdict = self._results.verdict(self.id)
        return self._note_verdict(verdict) if verdict else None

    def wait(self, timeout: float | None = None, *, keep_waiting: bool = False) -> Verdict:
        """Block until the verdict; raises `TimeoutError` after `timeout` seconds.

        Raises `AbandonedError` once all the run's samplers have gone, unless told to
        `keep_waiting` for them to rejoin.
        """
        if isinstance(self._results, DeletedRun):
            return self._results.verdict(self.id)
        unsent = [buffer for buffer in self._used() if buffer.pending]
        try:
            return self._note_verdict(
                self._observer.wait(self.id, timeout, keep_waiting=keep_waiting)
            )
        except AbandonedError:
            if not unsent:
                raise
        flush_or_warn(unsent)  # these draws rejoin the run
        return self._note_verdict(self._observer.wait(self.id, timeout))

    def stop(self) -> Verdict:
        """Stop the samplers and keep the draws. A verdict that came first stands."""
        if isinstance(self._results, DeletedRun):
            return self._results.verdict(self.id)
        flush_or_warn(self._used())
        return self._note_verdict(self._observer.stop(self.id))

    def events(self, follow: bool = False) -> Iterator[Event]:
        """Past events; with `follow`, then live ones up to the verdict."""
        return self._results.events(self.id, follow=follow)

    def status(self) -> RunStatus:
        """Each chain's progress, each condition beside its target, and what blocks the stop."""
        flush_or_warn(self._used())
        return self._results.status(self.id, fresh=True)

    def parameters(
        self, match: str = "", window: int = 1024, lags: int = 100
    ) -> list[ParameterRow]:
        """Running figures, pooled and by chain; autocorrelation is of the last `window` draws."""
        self.status()  # waits until the figures cover every draw
        query = {"match": match, "window": window, "lags": lags, "limit": _ROWS_A_REQUEST}
        rows: list[ParameterRow] = []
        while page := self._observer.parameters(
            self.id, sort="column", by_chain=True, offset=len(rows), **query
        ).rows:
            rows += page
        return rows

    def parameter(self, name: str, window: int = 1024, lags: int = 100) -> ParameterDetail:
        """One parameter's running figures, thinned trace, histogram and history."""
        self.status()  # waits until the figures cover every draw
        return self._observer.parameter(self.id, name, window=window, lags=lags)

    def draws(
        self,
        all: bool = False,
        *,
        chain: int | None = None,
        warmup: bool = False,
        names: str | Iterable[str] | None = None,
    ) -> Array:
        """(chains, draws, names) in the verdict's range.

        With `all`, or before a verdict, every draw that all the chains have. `chain` picks one,
        whatever the others' lengths; `warmup` gives the warm-up draws instead. With `names`, only
        those columns are read, and they come in that order.
        """
        columns = None if names is None else self._columns(names)
        flush_or_warn(self._used())
        status = self._results.status(self.id)
        chains = range(self.chains) if chain is None else self._one_chain(chain)
        stored = [status.chains[index] for index in chains]
        span = range(min(each.warmup if warmup else each.draws for each in stored))
        if status.verdict and not (all or warmup):
            span = range(status.verdict.burn_in, status.verdict.draws)
        if status.verdict and self._is_temporary and self._results is self._observer:
            self._ask_for_orders()
            self._results = DeletedRun(self._observer, self.id, len(self.names))
            self.delete_unless_kept()
        width = len(self.names)
        return self._results.read(self.id, chains, span, width, warmup=warmup, columns=columns)

    def load(self) -> Draws:
        """Every draw that all the chains have, with names and verdict, for summaries and views."""
        verdict, spec = self.verdict, self._spec  # the verdict first, so that the draws cover it
        return Draws(
            self.draws(all=True),
            spec.names,
            spec.name,
            verdict=verdict,
            groups=spec.groups,
            rule=self.rule,
            max_treedepth=spec.max_treedepth,
        )

    def plot(self, name: str, **options: Any) -> Any:
        """The report's plots of one parameter, as a matplotlib figure. It needs the `plot` extra.

        `burn_in` and `until` choose the draws, as for `summary`.
        """
        # By name: the views import the client, and a sampler must not load them.
        return import_module("streamdiag.views.report").parameter_figure(self, name, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None = None, *_: object) -> None:
        is_ours = self._started_in == os.getpid()
        if kind is None:
            self.close()
        elif isinstance(error, Exception) and not is_ours:
            self.fail(error)
        else:
            flush_or_warn(self._used())
        if kind is not None and is_ours:
            with contextlib.suppress(StreamdiagError):
                # The first request gives up soon if the monitor is away, to let the error out.
                self._observer.ask(m.Stop(run=self.id), m.Ack, timeout=3)
                self._observer.stop(self.id)
                self._stop_chains()

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._observer, self._opened, self._spec, False, self._ref.keep), self._ref

    def __setstate__(self, ref: RunRef) -> None:
        self._ref.adopt(ref)

    def __repr__(self) -> str:
        status = f", {self._last_verdict.status}" if self._last_verdict else ""
        return f"<{self._title()}{status}>"

    def _repr_html_(self) -> str:
        lines = [self._title(), f"Names: {listing(self.names)}."]
        if self.continued_from:
            lines.append(
                f"It goes on from {plural(self.held, 'draw')} of run {self.continued_from}."
            )
        lines.append(f"Rule: {self._last_heard_rule().description}.")
        if self._last_verdict:
            lines += self._last_verdict.lines()
        else:
            lines.append("Call status() for its progress, or wait() for its verdict.")
        return brief_html(lines)

    def _title(self) -> str:
        size = f"{plural(self.chains, 'chain')}, {plural(len(self.names), 'name')}"
        return f"Run {self.name!r} ({self.id}): {size}"

    def _one_chain(self, index: int) -> range:
        with contextlib.suppress(TypeError):
            if 0 <= (number := operator.index(index)) < self.chains:
                return range(number, number + 1)
        raise InputError(f"There is no chain {index!r}. Choose from 0 to {self.chains - 1}.")

    def _new_handle(self, chains: range, *position: int) -> _Handle:
        return _Handle(Chain(buffer := new_buffer(self._ref, chains, *position)), buffer)

    def _rejoined(self, chains: range, start: int, warmup_start: int) -> Chain:
        stored = (status := self._observer.status(self.id)).chains[chains.start]
        if start > stored.draws or warmup_start > stored.warmup:
            raise InputError(
                f"Chain {chains.start} has {stored.draws:,} draws and {stored.warmup:,} warm-up "
                f"draws stored, so it cannot go on from start={start}, warmup_start={warmup_start}"
                ". Use an earlier checkpoint, and call chain.flush() before saving each."
            )
        chain, buffer = self._handles[chains] = self._new_handle(chains, start, warmup_start)
        self._in_step = self._handles[range(self.chains)].buffer  # this one, in a run of one chain
        if stored.phase == "failed" or status.state == "abandoned":
            buffer.report()  # it is back, however slow its first draw
            chain.flush()
        return chain

    def _used(self) -> list[ChainBuffer]:
        return [buffer for _, buffer in list(self._handles.values()) if buffer.used]

    def _columns(self, names: str | Iterable[str]) -> list[int]:
        given = checked_names([names] if isinstance(names, str) else names)
        if not given:
            raise InputError("names is empty. Give some of the run's names, or None for all.")
        known = {name: column for column, name in enumerate(self.names)}
        return [known[name] if name in known else column_named(self.names, name) for name in given]

    def _checked(self, draws: Any, axes: int) -> Array:
        values, (chains, columns) = in_name_order(draws, self.names, axes), self._shape
        if values.ndim != axes or (values.shape[0], values.shape[-1]) != self._shape:
            wanted = f"({chains}, {columns})" if axes == 2 else f"({chains}, draws, {columns})"
            raise InputError(
                f"The run has {chains:,} chains and {columns:,} names, but was given shape "
                f"{values.shape}. Give {wanted}."
            )
        return values

    @property
    def _is_temporary(self) -> bool:
        return not self._ref.keep and self._started_in == os.getpid()

    def _delete_later(self) -> Callable[[], object]:
        """Delete the run when this object goes, or sooner if the result is called."""
        if not self._deletion:
            self._deletion = weakref.finalize(self, _delete, self._observer, self.id, os.getpid())
        return self._deletion

    def _last_heard_rule(self) -> Rule:
        if (revision := self._ref.revision) != self._rule_revision:
            known = {k: x for k, x in (self._ref.settings or {}).items() if k in Rule.model_fields}
            self._rule, self._rule_revision = Rule(**known), revision
        return self._rule

    def _ask_for_orders(self) -> None:
        if not self._rule_is_final:
            with contextlib.suppress(StreamdiagError):
                observer = Observer(self._observer.locator, _RULE_SECONDS, start=False)
                self._obey(orders := observer.ask(m.GetOrders(run=self.id), m.Ack))
                self._rule_is_final = orders.stop

    def _obey(self, orders: m.Ack) -> None:
        self._ref.obey(orders)
        for buffer in self._used():
            buffer.recheck()

    def _note_verdict(self, verdict: Verdict) -> Verdict:
        self._last_verdict = verdict
        self._ask_for_orders()  # while the run is still there to say which rule it ended under
        self._stop_chains()
        if self._is_temporary:
            self._delete_later()
        return verdict

    def _stop_chains(self) -> None:
        self._ref.stop = True
        for buffer in self._used():
            buffer.recheck()


def _delete(observer: Observer, run: str, owner: int) -> None:
    """A program that crashes may not have saved its result, so it leaves the run."""
    if os.getpid() != owner or (fatal_error() and not threading.main_thread().is_alive()):
        return
    try:
        observer.remove(run, force=True)
    except InputError:
        pass  # someone has deleted it already
    except (StreamdiagError, OSError) as error:
        warnings.warn(f"Run {run} is not deleted. {error}", RuntimeWarning, stacklevel=2)
