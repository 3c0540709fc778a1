"""PyMC's own step methods: read the traces as they fill, and cut them to the verdict."""

import contextlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pymc.step_methods.arraystep import PopulationArrayStepShared
from pymc.step_methods.compound import flatten_steps
from pymc.util import get_default_varnames

from streamdiag.adapters.session import BATCH_SECONDS, Session
from streamdiag.model.draws import Variables, as_rows
from streamdiag.model.names import column_names, renamed_statistics

# These describe the whole transition only where one step method makes it.
_LONE_STEP_STATISTICS = {
    "model_logp": "lp__",
    "energy": "energy__",
    "accepted": "accept_stat__",
    "mean_tree_accept": "accept_stat__",
    "step_size": "stepsize__",
    "depth": "treedepth__",
    "tree_size": "n_leapfrog__",
}
_FREE_LEAD = 200  # draws


class _Enough(BaseException):
    """Leaves PyMC's loop, which ends its workers on the way out."""


def sample_in(session: Session, loop: Callable[..., None], **settings: Any) -> None:
    """Run one of PyMC's sampling loops up to the verdict."""
    traces, tune = settings["traces"], settings["tune"]
    shapes = traces[0].var_shapes.values()
    statistics = sum(map(len, traces[0].sampler_vars or ()))
    length = tune + session.reserve(len(traces), sum(map(math.prod, shapes)) + statistics)
    for trace in traces:
        trace.samples, trace._stats = {}, None
        trace.setup(length, trace.chain, trace.sampler_vars)

    tap = _Tap(session, traces, tune, settings["model"], settings["step"])
    for trace in traces:
        trace.record = partial(tap.record, trace.record)
    try:
        with session.sampling(), contextlib.suppress(_Enough):
            loop(**settings | {"draws": length})
    finally:
        for trace in traces:
            del trace.record
    if any(map(len, traces)):
        tap.send()
    kept = session.finish(lambda c: as_rows(_variables(traces[c], tune, len(traces[c])), 1))
    for trace in traces:
        _keep(trace, np.r_[:tune, tune + kept.start : tune + kept.stop])


def receive_fairly(receive: Callable[..., Any], workers: list[Any], *args: Any) -> Any:
    """PyMC serves the first worker that is ready, which starves the last chains of a fast model.

    Serve the shortest chain first, and let one that is far ahead wait: its lead would be cut.
    """
    ordered = sorted(workers, key=lambda worker: worker._num_samples)
    furthest = 1.125 * ordered[0]._num_samples + _FREE_LEAD
    return receive([worker for worker in ordered if worker._num_samples <= furthest], *args)


class _Tap:
    def __init__(
        self, session: Session, traces: list[Any], tune: int, model: Any, step: Any
    ) -> None:
        self._session, self._traces, self._tune, self._model = session, traces, tune, model
        self._is_population = any(
            isinstance(method, PopulationArrayStepShared) for method in flatten_steps(step)
        )
        self._seen = [0] * len(traces)
        self._due = 0.0

    def record(self, record: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        record(*args, **kwargs)
        if time.monotonic() > self._due:
            self.send()
            self._due = time.monotonic() + BATCH_SECONDS
        if self._session.over:
            raise _Enough

    def send(self) -> None:
        session = self._session
        if not session.sent:  # opened late, so that no thread of ours runs when PyMC forks
            coords, dims = coords_and_dims_for_inferencedata(self._model)
            names = column_names(_variables(self._traces[0], 0, 0), 1, dims, coords)
            chains = len(self._traces)
            session.open(names, chains, [0] * chains if self._is_population else None)
        for chain, trace in enumerate(self._traces):
            first, stop = self._seen[chain], len(trace)
            self._seen[chain] = stop
            rows = as_rows(_variables(trace, first, stop), 1)
            session.send_split(chain, rows, max(0, self._tune - first))


def _variables(trace: Any, first: int, stop: int) -> Variables:
    names = get_default_varnames(trace.varnames, include_transformed=False)
    variables = {name: trace.samples[name] for name in names}
    steps = trace._stats or []
    if len(steps) == 1:
        variables |= renamed_statistics(steps[0], _LONE_STEP_STATISTICS)
    variables = {name: values[first:stop] for name, values in variables.items()}
    if flags := [step["diverging"][first:stop] for step in steps if "diverging" in step]:
        variables["divergent__"] = np.any(flags, axis=0)
    return variables


def _keep(trace: Any, rows: Any) -> None:
    for arrays in (trace.samples, *(trace._stats or ())):
        for name, values in arrays.items():
            arrays[name] = values[rows]
    trace.draws = trace.draw_idx = len(rows)
