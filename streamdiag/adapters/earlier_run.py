"""The run that a sampler goes on from: its draws, its saved state, and whether the model is its."""

import io
import math
import threading
import time
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from streamdiag.client import run as runs
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.client.run import Run
from streamdiag.model.draws import Array, Indices
from streamdiag.model.errors import InputError, MonitorError, StreamdiagError
from streamdiag.model.names import folded, is_parameter
from streamdiag.model.text import plural

State = dict[str, Any]  # plain arrays, by name

_STATE_NAME = "python-{}.npz"
_SAVE_SECONDS, _RETRY_SECONDS = 10.0, 0.25
_COMPARED_DRAWS = 32


class EarlierRun:
    """A run to go on from. Its draws are read when first asked for."""

    def __init__(self, run: str | Run, monitor: MonitorArgument) -> None:
        if not isinstance(run, str | Run):
            raise InputError(f"continue_from is {run!r:.80}. Give a Run, or its name or id.")
        self.run = run if isinstance(run, Run) else runs.open(run, monitor=monitor)
        self.connection_file = self.run.observer.locator.file
        self.names, self.chains = self.run.names, self.run.chains
        self.held = min(chain.draws for chain in self.run.status().chains)
        if not self.held:
            raise self.refusal("some of its chains have no draws after warm-up", "Start afresh.")
        self._columns = {name: column for column, name in enumerate(self.names)}

    @cached_property
    def draws(self) -> Array:
        """(chains, held, names). `Run.draws` would delete a run that is not kept."""
        chains, draws = range(self.chains), range(self.held)
        return self.run.observer.read(self.run.id, chains, draws, len(self.names))

    def last(self, names: Sequence[str]) -> Array:
        """(chains, names) of the last draw, for the sampler to start from."""
        if lacking := [name for name in names if name not in self._columns]:
            raise self.refusal(
                f"it has no draws of {folded(lacking)}, which the sampler needs to start from",
                "Give the same model, and a run that stored all of its parameters.",
            )
        return self.draws[:, -1, [self._columns[name] for name in names]]

    def state(self, sampler: str) -> State | None:
        """What a `StateSaver` of this sampler kept."""
        if (saved := self.run.saved_state(_STATE_NAME.format(sampler))) is None:
            return None
        try:
            with np.load(io.BytesIO(saved), allow_pickle=False) as arrays:
                return dict(arrays)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise self.refusal(f"its saved state is damaged ({error})", "Start afresh.") from None

    def seed(self, given: Any) -> int:
        """A seed under 2^31 that follows from the given numbers, and is new for each held length.

        The given seed itself would make the same random numbers as it did in the earlier run.
        """
        entropy = None if given is None else np.ravel(given).tolist()
        return int(np.random.SeedSequence(entropy, spawn_key=[self.held]).generate_state(1)[0] // 2)

    def check_chains(self, chains: int) -> None:
        if chains != self.chains:
            cause = f"it has {plural(self.chains, 'chain')}, and this call {chains:,}"
            raise self.refusal(cause, "Give the same number.")

    def columns_among(self, names: Sequence[str], needed: Iterable[int] = ()) -> Indices:
        """Where its columns are among a sampler's `names`, of which it must have the `needed`."""
        places = {name: place for place, name in enumerate(names)}
        extra = [name for name in self.names if name not in places]
        lacking = [names[place] for place in needed if names[place] not in self._columns]
        if not (extra or lacking):
            return np.array([places[name] for name in self.names])
        if all(name.endswith("__") for name in extra + lacking):
            cause = f"its sampler differs from this one in reporting {folded(extra + lacking)}"
            raise self.refusal(cause, "Go on with the sampler that made it.")
        if extra:
            cause = f"it has draws of {folded(extra)}, which this sampler does not make"
            raise self.refusal(cause, "Give the same model, and the sampler that made it.")
        raise self.refusal(
            f"it has no draws of {folded(lacking)}",
            "Give the same model. If the run left these out of its store, ignore them again.",
        )

    def check_density(self, now: Any, then: Any = None, slack: float = 0) -> None:
        """Each chain's log density `now` must be as it was `then`, by default at the last draw.

        Draws of two posteriors could pass for one. `slack` widens the absolute tolerance.
        """
        now, then = np.asarray(now), np.asarray(self.last(["lp__"])[:, 0] if then is None else then)
        rounding, slack = (1e-9, slack + 1e-3) if now.dtype == np.float64 else (1e-5, slack + 1e-2)
        for chain in np.flatnonzero(~np.isclose(now, then, rounding, slack, equal_nan=True)):
            raise self.another_model(
                f"the log density of a draw of chain {chain} was {then[chain]:.8g}, and is now "
                f"{now[chain]:.8g}"
            )

    def difference(self, names: Sequence[str], rows: Array, *, statistics: bool) -> str | None:
        """In words, the first way in which (chains, names) are not the last draw."""
        for place, name in enumerate(names):
            if name in self._columns and (statistics or is_parameter(name)):
                now, then = rows[:, place], self.draws[:, -1, self._columns[name]]
                slack = 1e-4 * np.abs(then[np.isfinite(then)]).max(initial=0)  # float32 will do
                for chain in np.flatnonzero(~np.isclose(now, then, 0, slack, equal_nan=True)):
                    return (
                        f"{name} in the last draw of chain {chain} was {then[chain]:.6g}, and is "
                        f"now {now[chain]:.6g}"
                    )
        return None

    def another_model(self, evidence: str) -> InputError:
        remedy = "Give those that it was made with, or start afresh."
        return self.refusal(f"the model or its data differ: {evidence}", remedy)

    def refusal(self, cause: str, remedy: str) -> InputError:
        return InputError(f"Cannot go on from run {self.run.name!r}, as {cause}. {remedy}")


class RepeatCheck:
    """Refuses new draws that are the held ones again, which would be counted twice."""

    def __init__(self, run: Run, observer: Observer) -> None:
        self._run, self._observer = run, observer
        self._length = min(run.held, _COMPARED_DRAWS)
        self._first: defaultdict[int, list[Array]] = defaultdict(list)

    def check(self, chain: int, rows: Array, source: object) -> None:
        """Give it all of a chain's new draws after warm-up, before they are pushed."""
        first = self._first[chain]
        if len(first) == self._length:
            return
        first.extend(rows[: self._length - len(first)].copy())
        if len(first) == self._length and np.ptp(first, axis=0).any() and self._begins_any(first):
            raise InputError(
                f"The draws of {source} are those that run {self._run.continued_from} began with, "
                "so they would count twice. Give only new draws, from a sampler that starts at "
                "the last ones with another seed. To judge files that have both, drop "
                "--continue-from."
            )

    @cached_property
    def _held(self) -> Array:
        run = self._run
        return self._observer.read(run.id, range(run.chains), range(self._length), len(run.names))

    def _begins_any(self, rows: list[Array]) -> bool:
        return any(np.array_equal(rows, held, equal_nan=True) for held in self._held)


class StateSaver:
    """Keeps a sampler's state with its run, from a thread, so that sampling never waits."""

    def __init__(self, run: Run, monitor: MonitorArgument) -> None:
        self._run, self._observer = run, Observer(monitor, start=False)
        self._waiting: tuple[str, State, int] | None = None
        self._saved: tuple[str, State, int] | None = None
        self._due = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._retry, name="streamdiag state", daemon=True)

    @property
    def is_due(self) -> bool:
        """Whether it is time to save again a state that changes with every draw."""
        return time.monotonic() >= self._due

    def save(self, sampler: str, state: State, count: int = 0) -> None:
        """The state is kept once the monitor has the `count` draws a chain that led to it."""
        self._waiting, self._due = (sampler, state, count), time.monotonic() + _SAVE_SECONDS
        if self._thread.ident is None:
            self._thread.start()

    def close(self, *, is_delivered: bool) -> None:
        """End the thread. If the monitor has all the draws, save the last state first."""
        self._closed.set()
        if is_delivered and self._thread.ident:
            self._thread.join()
            self._try_saving()

    def _retry(self) -> None:
        self._try_saving()
        while not self._closed.wait(_RETRY_SECONDS):
            self._try_saving()

    def _try_saving(self) -> None:
        if (waiting := self._waiting) is None or waiting is self._saved:
            return
        sampler, state, count = waiting
        try:
            if count and min(c.draws for c in self._observer.status(self._run.id).chains) < count:
                return
            np.savez(packed := io.BytesIO(), **state)
            self._observer.save_state(self._run.id, _STATE_NAME.format(sampler), packed.getvalue())
        except MonitorError:
            return
        except StreamdiagError as error:
            self._due = math.inf
            self._closed.set()
            cause = str(error).partition(". ")[0]
            message = f"The sampler's tuning is not saved for continue_from. {cause}."
            warnings.warn(message, RuntimeWarning, 2)
        self._saved = waiting


def as_variables(rows: Array, like: Mapping[str, Any], axes: int) -> dict[str, Any]:
    """The inverse of `as_rows`, for variables that are `like` these after their first `axes`."""
    variables, first = {}, 0
    for name, values in like.items():
        shape, parts = tuple(values.shape[axes:]), []
        for _ in range(2 if np.iscomplexobj(values) else 1):
            stop = first + math.prod(shape)
            parts.append(rows[..., first:stop].reshape(rows.shape[:-1] + shape))
            first = stop
        variables[name] = parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1]
    return variables


def with_held(held: Any, new: Any) -> Any:
    """Two (chains, draws, ...) as one, in the type of `new` unless `held` needs floats for NaN."""
    keeps_type = np.issubdtype(new.dtype, np.inexact) or not np.isnan(held).any()
    return np.concatenate([held.astype(new.dtype, copy=False) if keeps_type else held, new], axis=1)


def nan_draws(draws: int, like: Any) -> Array:
    """In place of held draws of something that the run did not store."""
    return np.full((len(like), draws, *like.shape[2:]), np.nan)
