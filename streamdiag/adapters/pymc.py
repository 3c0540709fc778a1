"""PyMC: `pm.sample` chooses and sets up the sampler as ever, and only its inner loop is ours.

Its public callback would change the choice of sampler, lose chains and miss population methods.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np

from streamdiag.adapters.session import BATCH_SECONDS, Session, refuse
from streamdiag.client.locator import MonitorArgument
from streamdiag.model.draws import Variables, as_rows
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.names import column_names, renamed_statistics
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict

with needing("pymc"):
    import pymc as pm
    from pymc.backends.arviz import coords_and_dims_for_inferencedata
    from pymc.sampling import mcmc, parallel
    from pymc.step_methods.arraystep import PopulationArrayStepShared
    from pymc.step_methods.compound import flatten_steps
    from pymc.util import get_default_varnames

_hooked = threading.RLock()
# These describe the whole transition only where one step method makes it.
_LONE_STEP_STATISTICS = {
    "model_logp": "lp__",
    "energy": "energy__",
    "accepted": "accept_stat__",
    "mean_tree_accept": "accept_stat__",
}
# These describe one gradient step, whatever other steps go with it.
_GRADIENT_STATISTICS = {
    "step_size": "stepsize__",
    "depth": "treedepth__",
    "tree_size": "n_leapfrog__",
    "n_steps": "n_leapfrog__",
}
_FREE_LEAD = 200  # draws


def sample(
    model: Any = None,
    *,
    chains: int = 4,
    rule: Rule | None = None,
    name: str = "pymc",
    monitor: MonitorArgument = None,
    progress: bool = True,
    **options: Any,
) -> tuple[Any, Verdict]:
    """`pm.sample` until the rule passes. Returns its result, cut to the verdict, and the verdict.

    `model` defaults to the enclosing one. `options` go to `pm.sample`; `draws` there is the cap.
    `rule`, `name` and `monitor` are as for `streamdiag.start`; `progress` shows the run as it goes.
    """
    refuse(options, "trace", "The monitor stores the draws; or save the result with to_zarr.")
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if not hasattr(model, "free_RVs"):
        raise InputError(f"model is {model!r:.80}. Give a PyMC model, or call this inside one.")
    chains = whole_number("chains", chains)
    progress = options.pop("progressbar", True) and progress and not options.get("quiet")
    # With fewer cores, some chains would not start until others end.
    options |= {"chains": chains, "cores": chains, "progressbar": False}
    with _hooked, Session(name, rule, monitor, progress, options.pop("draws", None)) as session:
        _replace_loops(session, options)
        with model:
            return pm.sample(model=model, **options), session.verdict


def _replace_loops(session: Session, options: dict[str, Any]) -> None:
    for loop in ("_mp_sample", "_sample_many", "_sample_population"):
        _replace(session, mcmc, loop, partial(_sample_steps, session))
    _replace(session, parallel.ProcessAdapter, "recv_draw", _receive_fairly)
    asked = options.get("nuts_sampler")
    if asked in (None, "nutpie") and find_spec("nutpie"):
        import nutpie

        from streamdiag.adapters.nutpie import sample_in

        _replace(session, nutpie, "sample", lambda _, model, **kw: sample_in(session, model, **kw))
    if asked in ("numpyro", "blackjax"):
        with needing(asked):
            from pymc.sampling import jax as pymc_jax

            from streamdiag.adapters.pymc_jax import SAMPLERS

        loop_in = partial(SAMPLERS[asked], session, options.get("var_names"))
        _replace(session, pymc_jax, f"_sample_{asked}_nuts", lambda _, **kw: loop_in(**kw))


def _replace(session: Session, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Until the session ends, this thread calls `replacement`, with the original first."""
    original, thread = getattr(owner, name), threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    session.enter_context(patch.object(owner, name, dispatch))


class _Enough(BaseException):
    """Leaves PyMC's loop, which ends its workers on the way out."""


def _sample_steps(session: Session, loop: Callable[..., None], **settings: Any) -> None:
    """Run a loop of PyMC's own step methods, and cut its traces to the verdict."""
    traces, tune = settings["traces"], settings["tune"]
    shapes = traces[0].var_shapes.values()
    statistics = sum(map(len, traces[0].sampler_vars or ()))
    length = tune + session.reserve(len(traces), sum(map(math.prod, shapes)) + statistics)
    for trace in traces:
        trace.samples, trace._stats = {}, None
        trace.setup(length, trace.chain, trace.sampler_vars)

    trees = [step for step in flatten_steps(settings["step"]) if isinstance(step, pm.NUTS)]
    session.max_treedepth = trees[0].max_treedepth if len(trees) == 1 else None
    reader = _TraceReader(session, traces, tune, settings["model"], settings["step"])
    with contextlib.ExitStack() as stack, session.sampling(), contextlib.suppress(_Enough):
        for trace in traces:
            stack.enter_context(patch.object(trace, "record", partial(reader.record, trace.record)))
        loop(**settings | {"draws": length})
    if any(map(len, traces)):
        reader.send()
    kept = session.finish(lambda c: as_rows(_variables(traces[c], tune, len(traces[c])), 1))
    for trace in traces:
        _keep(trace, np.r_[:tune, tune + kept.start : tune + kept.stop])


def _receive_fairly(receive: Callable[..., Any], workers: list[Any], *args: Any) -> Any:
    """PyMC serves the first worker that is ready, which starves the last chains of a fast model.

    Serve the shortest chain first, and let one that is far ahead wait: its lead would be cut.
    """
    ordered = sorted(workers, key=lambda worker: worker._num_samples)
    furthest = 1.125 * ordered[0]._num_samples + _FREE_LEAD
    return receive([worker for worker in ordered if worker._num_samples <= furthest], *args)


class _TraceReader:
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
    if len(gradient_steps := [step for step in steps if "step_size" in step]) == 1:
        variables |= renamed_statistics(gradient_steps[0], _GRADIENT_STATISTICS)
    variables = {name: values[first:stop] for name, values in variables.items()}
    if flags := [step["diverging"][first:stop] for step in steps if "diverging" in step]:
        variables["divergent__"] = np.any(flags, axis=0)
    return variables


def _keep(trace: Any, rows: Any) -> None:
    for arrays in (trace.samples, *(trace._stats or ())):
        for name, values in arrays.items():
            arrays[name] = values[rows]
    trace.draws = trace.draw_idx = len(rows)
