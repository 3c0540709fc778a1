"""PyMC: `pm.sample` chooses and sets up the sampler as ever, and only its inner loop is ours.

Its public callback would change the choice of sampler, lose chains and miss population methods.
"""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np

from streamdiag.adapters.internals import Internals, check_internals, unsupported
from streamdiag.adapters.session import BATCH_SECONDS, Duration, Session, refuse
from streamdiag.adapters.statistics import combined, expect_divergences
from streamdiag.client.locator import MonitorArgument
from streamdiag.model.draws import Variables, as_rows
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.names import column_names, renamed_statistics
from streamdiag.model.rule import Rule
from streamdiag.model.spec import REJOIN_SECONDS
from streamdiag.model.verdict import Verdict

with needing("pymc"):
    import pymc as pm

_LOOPS = ("_mp_sample", "_sample_many", "_sample_population")
INTERNALS: Internals = {
    "pymc.backends.arviz": ["coords_and_dims_for_inferencedata"],
    "pymc.backends.ndarray:NDArray": [
        *("_stats", "draw_idx", "draws", "record", "sampler_vars", "samples", "setup"),
        *("var_shapes", "varnames"),
    ],
    "pymc.sampling.mcmc": _LOOPS,
    "pymc.sampling.parallel:ProcessAdapter": ["recv_draw"],
    "pymc.step_methods.arraystep": ["GradientSharedStep", "PopulationArrayStepShared"],
    "pymc.step_methods.compound": ["flatten_steps"],
    "pymc.util": ["get_default_varnames"],
}
_LOOP_SETTINGS = {"draws", "model", "step", "traces", "tune"}

_hooked = threading.RLock()
# These describe the whole transition only where one step method makes it.
_LONE_STEP_STATISTICS = {
    "energy": "energy__",
    "accepted": "accept_stat__",
    "mean_tree_accept": "accept_stat__",
}
# These describe one gradient step, whatever other steps go with it.
_GRADIENT_STATISTICS = {
    "diverging": "divergent__",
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
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = REJOIN_SECONDS,
    **options: Any,
) -> tuple[Any, Verdict]:
    """`pm.sample` until the rule passes. Returns its result, cut to the verdict, and the verdict.

    `model` defaults to the enclosing one. `options` go to `pm.sample`; `draws` there is the cap.
    `rule`, `name`, `monitor` and `rejoin_within` are as for `streamdiag.start`. `progress` shows
    the run as it goes, `store_ignored=False` leaves what the rule does not judge out of the stored
    run, and `keep=False` deletes that run once the result is built.
    """
    check_internals(INTERNALS)
    refuse(options, "trace", "The monitor stores the draws; or save the result with to_zarr.")
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if not hasattr(model, "free_RVs"):
        raise InputError(f"model is {model!r:.80}. Give a PyMC model, or call this inside one.")
    chains = whole_number("chains", chains)
    progress = options.pop("progressbar", True) and progress and not options.get("quiet")
    # With fewer cores, some chains would not start until others end.
    options |= {"chains": chains, "cores": chains, "progressbar": False}
    draws = options.pop("draws", None)
    session = Session(
        name,
        rule,
        monitor,
        progress,
        draws,
        keep=keep,
        store_ignored=store_ignored,
        rejoin_within=rejoin_within,
    )
    with _hooked, session:
        _replace_loops(session, options)
        with model:
            result = pm.sample(model=model, **options)
        if not session.sent:
            raise unsupported("pymc", "sampled by a route that the adapter does not know")
        return session.with_attributes(result), session.verdict


def _replace_loops(session: Session, options: dict[str, Any]) -> None:
    for loop in _LOOPS:
        _replace(session, pm.sampling.mcmc, loop, partial(_sample_steps, session))
    receive = partial(_receive_fairly, Counter())
    _replace(session, pm.sampling.parallel.ProcessAdapter, "recv_draw", receive)
    asked = options.get("nuts_sampler")
    if asked in (None, "nutpie") and find_spec("nutpie"):
        import nutpie

        _replace(session, nutpie, "sample", partial(_sample_nutpie, session))
    if asked in ("numpyro", "blackjax"):
        with needing(asked):
            import_module(asked)
            from streamdiag.adapters import pymc_jax

        check_internals(pymc_jax.INTERNALS[asked])
        loop_in = partial(pymc_jax.SAMPLERS[asked], session, options.get("var_names"))
        _replace(session, pm.sampling.jax, f"_sample_{asked}_nuts", lambda _, **kw: loop_in(**kw))


def _sample_nutpie(session: Session, _: object, model: Any, **options: Any) -> Any:
    """Imported late, so that a nutpie that PyMC does not choose may be of any release."""
    from streamdiag.adapters.nutpie import sample_in

    return sample_in(session, model, **options)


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
    if missing := _LOOP_SETTINGS - settings.keys():
        raise unsupported("pymc", f"gives its sampling loop no {min(missing)}")
    traces, tune = settings["traces"], settings["tune"]
    shapes = traces[0].var_shapes.values()
    statistics = sum(map(len, traces[0].sampler_vars or ()))
    length = tune + session.reserve(len(traces), sum(map(math.prod, shapes)) + statistics)
    for trace in traces:
        trace.samples, trace._stats = {}, None
        trace.setup(length, trace.chain, trace.sampler_vars)

    methods = pm.step_methods.compound.flatten_steps(settings["step"])
    limits = [method.max_treedepth for method in methods if isinstance(method, pm.NUTS)]
    session.max_treedepth = max(limits, default=None)
    reader = _TraceReader(session, traces, tune, settings["model"], methods)
    with contextlib.ExitStack() as stack, session.sampling(), contextlib.suppress(_Enough):
        for trace in traces:
            stack.enter_context(patch.object(trace, "record", partial(reader.record, trace.record)))
        loop(**settings | {"draws": length})
    if any(map(len, traces)):
        reader.send()
    kept = session.finish(lambda c: as_rows(_variables(traces[c], tune, len(traces[c])), 1))
    for trace in traces:
        _keep(trace, np.r_[:tune, tune + kept.start : tune + kept.stop])


def _receive_fairly(
    counts: Counter[Any], receive: Callable[..., Any], workers: list[Any], *args: Any
) -> Any:
    """PyMC serves the first worker that is ready, which starves the last chains of a fast model.

    Serve the shortest chain first, and let one that is far ahead wait: its lead would be cut.
    """
    ordered = sorted(workers, key=counts.__getitem__)
    furthest = 1.125 * counts[ordered[0]] + _FREE_LEAD
    draw = receive([worker for worker in ordered if counts[worker] <= furthest], *args)
    counts[draw[0]] += 1
    return draw


class _TraceReader:
    def __init__(
        self, session: Session, traces: list[Any], tune: int, model: Any, methods: list[Any]
    ) -> None:
        self._session, self._traces, self._tune, self._model = session, traces, tune, model
        kinds = pm.step_methods.arraystep
        self._is_population = any(isinstance(m, kinds.PopulationArrayStepShared) for m in methods)
        self._has_gradients = any(isinstance(m, kinds.GradientSharedStep) for m in methods)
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
            coords, dims = pm.backends.arviz.coords_and_dims_for_inferencedata(self._model)
            names = column_names(_variables(self._traces[0], 0, 0), 1, dims, coords)
            if self._has_gradients:
                expect_divergences(names)
            chains = len(self._traces)
            session.open(names, chains, [0] * chains if self._is_population else None)
        for chain, trace in enumerate(self._traces):
            first, stop = self._seen[chain], len(trace)
            self._seen[chain] = stop
            rows = as_rows(_variables(trace, first, stop), 1)
            session.send_split(chain, rows, max(0, self._tune - first))


def _variables(trace: Any, first: int, stop: int) -> Variables:
    names = pm.util.get_default_varnames(trace.varnames, include_transformed=False)
    variables = {name: trace.samples[name][first:stop] for name in names}
    steps = [{name: x[first:stop] for name, x in step.items()} for step in trace._stats or []]
    if len(steps) == 1:
        # HamiltonianMC's `model_logp` is that of its proposal, even a rejected one.
        density = {"model_logp": "lp__"} if "depth" in steps[0] else {}
        variables |= renamed_statistics(steps[0], density | _LONE_STEP_STATISTICS)
    each = [renamed_statistics(step, _GRADIENT_STATISTICS) for step in steps]
    return variables | combined(each, np)


def _keep(trace: Any, rows: Any) -> None:
    for arrays in (trace.samples, *(trace._stats or ())):
        for name, values in arrays.items():
            arrays[name] = values[rows]
    trace.draws = trace.draw_idx = len(rows)
