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

from streamdiag.adapters import arviz_results
from streamdiag.adapters.earlier_run import EarlierRun, as_variables
from streamdiag.adapters.internals import Internals, check_internals, unsupported
from streamdiag.adapters.session import Duration, Session, refuse, with_shared_options
from streamdiag.adapters.statistics import combined, expect_divergences
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.run import Run
from streamdiag.model.draws import Variables, as_rows
from streamdiag.model.errors import InputError, needing
from streamdiag.model.names import column_names, renamed_statistics
from streamdiag.model.rule import Rule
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
    "pymc.initial_point": ["make_initial_point_fn"],
    "pymc.sampling.mcmc": _LOOPS,
    "pymc.sampling.parallel:ProcessAdapter": ["recv_draw"],
    "pymc.step_methods.arraystep": ["GradientSharedStep", "PopulationArrayStepShared"],
    "pymc.step_methods.compound": ["flatten_steps"],
    "pymc.util": ["get_default_varnames", "get_random_generator"],
}
_LOOP_SETTINGS = {"draws", "model", "step", "traces", "tune"}

Point = dict[str, Any]  # the value variables, which are on the unconstrained scale

_replacing_loops = threading.RLock()  # calls from several threads take turns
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
# A chain waits once it has over this many times the rows of the shortest, plus this many more.
_LEAD_FACTOR, _LEAD_ROWS = 1.125, 200


@with_shared_options
def sample(
    model: Any = None,
    *,
    chains: int | None = None,
    rule: Rule | None = None,
    name: str = "pymc",
    monitor: MonitorArgument = None,
    progress: bool = True,
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = 0,
    continue_from: str | Run | None = None,
    **options: Any,
) -> tuple[Any, Verdict]:
    """`pm.sample` until the rule passes. Returns its result, cut to the verdict, and the verdict.

    `model` defaults to the enclosing one. `options` go to `pm.sample`; `draws` there is the cap.
    There are 4 `chains` by default. A continued run tunes again, from its last draws.
    """
    check_internals(INTERNALS)
    refuse(options, "trace", "The monitor stores the draws; or save the result with to_zarr.")
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if not hasattr(model, "free_RVs"):
        raise InputError(f"model is {model!r:.80}. Give a PyMC model, or call this inside one.")
    progress = options.pop("progressbar", True) and progress and not options.get("quiet")
    session = Session(
        name, rule, monitor, progress, keep, store_ignored, rejoin_within, continue_from
    )
    session.take_length(options.pop("draws", None))
    chains = session.chains_for(chains)
    # With fewer cores, some chains would not start until others end.
    options |= {"chains": chains, "cores": chains, "progressbar": False}
    points, likelihood = [], None
    if earlier := session.earlier:
        likelihood = (options.get("idata_kwargs") or {}).get("log_likelihood")
        options = _options_after(earlier, options)
        points = _last_points(earlier, model)
    with _replacing_loops, session:
        _replace_loops(session, options, points)
        if earlier:
            arviz_results.allow_one_draw(session)
        with model:
            result = pm.sample(model=model, **options)
        if not session.sent:
            raise unsupported("pymc", "sampled by a route that the adapter does not know")
        # PyMC gives NumPyro's potential energy as `lp`.
        negated = ["lp"] if options.get("nuts_sampler") == "numpyro" else []
        result = arviz_results.finished(session, result, negated)
        if likelihood:
            chosen = None if likelihood is True else likelihood
            pm.compute_log_likelihood(result, var_names=chosen, model=model, progressbar=False)
        return result, session.verdict


def _options_after(earlier: EarlierRun, given: dict[str, Any]) -> dict[str, Any]:
    """With a new seed, and without the checks and likelihood that would cover only new draws."""
    refuse(given, "return_inferencedata", "A continued run needs it.", allowed=True)
    seed = pm.util.get_random_generator(given.get("random_seed")).integers(1 << 62)
    options = given | {"random_seed": earlier.seed(seed), "compute_convergence_checks": False}
    if settings := given.get("idata_kwargs"):
        options["idata_kwargs"] = {k: x for k, x in settings.items() if k != "log_likelihood"}
    return options


def _last_points(earlier: EarlierRun, model: Any) -> list[Point]:
    """Each chain's last draw. Raises if the run was made with another model."""
    coords, dims = pm.backends.arviz.coords_and_dims_for_inferencedata(model)
    shapes = model.eval_rv_shapes()
    free = {rv.name: np.empty(tuple(shapes[rv.name]), rv.dtype) for rv in model.free_RVs}
    points = []
    for row in earlier.last(column_names(free, 0, dims, coords)):
        start = pm.initial_point.make_initial_point_fn(model=model, overrides=_typed(row, free))
        points.append(start(0))
    if "lp__" in earlier.names:
        earlier.check_density(_densities(model, points))
    elif saved := earlier.state("pymc"):
        like = {value.name: points[0][value.name] for value in model.value_vars}
        if saved["point"].size != as_rows(like, 0).size:
            raise earlier.another_model(f"it had {saved['point'].size:,} dimensions")
        point = _typed(saved["point"], like)
        earlier.check_density(_densities(model, [point]), saved["density"])
    return points


def _typed(row: Any, like: Point) -> Point:
    return {name: x.astype(like[name].dtype) for name, x in as_variables(row, like, 0).items()}


def _densities(model: Any, points: list[Point]) -> Any:
    density = model.compile_logp(mode="FAST_COMPILE")
    return np.array([density(point) for point in points])


def _replace_loops(session: Session, options: dict[str, Any], points: list[Point]) -> None:
    """The chains start from `points`, if there are any."""
    for loop in _LOOPS:
        _replace(session, pm.sampling.mcmc, loop, partial(_sample_steps, session, points))
    asked = options.get("nuts_sampler")
    if asked in (None, "nutpie") and find_spec("nutpie"):
        import nutpie

        _replace(session, nutpie, "sample", partial(_sample_nutpie, session, points))
    if asked in ("numpyro", "blackjax"):
        with needing(asked):
            import_module(asked)
            from streamdiag.adapters import pymc_jax

        def loop_in(_: object, **settings: Any) -> Any:
            if points:  # a lone chain has no axis of chains
                each = [np.stack([point[name] for point in points]) for name in points[0]]
                settings["initial_points"] = each if points[1:] else list(points[0].values())
            return pymc_jax.SAMPLERS[asked](session, options.get("var_names"), **settings)

        check_internals(pymc_jax.INTERNALS[asked])
        _replace(session, pm.sampling.jax, f"_sample_{asked}_nuts", loop_in)


def _sample_nutpie(
    session: Session, points: list[Point], _: object, model: Any, **options: Any
) -> Any:
    """Imported late, so that a nutpie that PyMC does not choose may be of any release."""
    from streamdiag.adapters.nutpie import sample_in

    positions = np.array([as_rows(point, 0) for point in points]) if points else None
    return sample_in(session, model, positions, **options)


def _replace(session: Session, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Until the session ends, this thread calls `replacement`, with the original first."""
    original, thread = getattr(owner, name), threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    session.enter_context(patch.object(owner, name, dispatch))


class _StopSampling(BaseException):
    """Leaves PyMC's loop, which ends its workers on the way out."""


def _sample_steps(
    session: Session, points: list[Point], loop: Callable[..., None], **settings: Any
) -> None:
    """Run a loop of PyMC's own step methods, and cut its traces to the verdict."""
    if missing := _LOOP_SETTINGS - settings.keys():
        raise unsupported("pymc", f"gives its sampling loop no {min(missing)}")
    traces, tune = settings["traces"], settings["tune"]
    shapes = traces[0].var_shapes.values()
    statistics = sum(map(len, traces[0].sampler_vars or ()))
    columns = sum(map(math.prod, shapes)) + statistics
    length = tune + session.reserve(len(traces), columns, to_spare=True)
    for trace in traces:
        _allocate(trace, length)
    if points:
        settings |= {name: points for name in ("start", "initial_points") if name in settings}

    methods = pm.step_methods.compound.flatten_steps(settings["step"])
    limits = [method.max_treedepth for method in methods if isinstance(method, pm.NUTS)]
    session.max_treedepth = max(limits, default=None)
    reader = _TraceReader(session, traces, tune, settings["model"], methods)
    if session.earlier:
        reader.open()
    receive = partial(_receive_fairly, reader, Counter())
    _replace(session, pm.sampling.parallel.ProcessAdapter, "recv_draw", receive)
    with contextlib.ExitStack() as stack, session.sampling(), contextlib.suppress(_StopSampling):
        for trace in traces:
            stack.enter_context(patch.object(trace, "record", partial(reader.record, trace.record)))
        if not session.over:
            loop(**settings | {"draws": length})
    if any(map(len, traces)):
        reader.send()
    kept = session.finish(lambda c: as_rows(_variables(traces[c], tune, len(traces[c])), 1))
    if kept.start == kept.stop:  # only held draws are kept, and one draw gives the shapes
        kept = slice(0, 1)
        if not min(session.sent):
            for trace in traces:
                _allocate(trace, tune + 1)
    for trace in traces:
        _keep(trace, np.r_[:tune, tune + kept.start : tune + kept.stop])


def _allocate(trace: Any, length: int) -> None:
    trace.samples, trace._stats = {}, None
    trace.setup(length, trace.chain, trace.sampler_vars)


def _receive_fairly(
    reader: _TraceReader,
    counts: Counter[Any],
    receive: Callable[..., Any],
    workers: list[Any],
    *args: Any,
) -> Any:
    """PyMC serves the first worker that is ready, which starves the last chains of a fast model.

    This serves the shortest chain first. A chain that is far ahead, or at the cap, is made to wait,
    since its extra draws would be cut.
    """
    ordered = sorted(workers, key=counts.__getitem__)
    shortest = counts[ordered[0]]
    furthest = max(shortest, min(_LEAD_FACTOR * shortest + _LEAD_ROWS, reader.last_row))
    draw = receive([worker for worker in ordered if counts[worker] <= furthest], *args)
    counts[draw[0]] += 1
    return draw


class _TraceReader:
    """Sends the rows that PyMC records in its traces, and ends its loop when the run is over."""

    def __init__(
        self, session: Session, traces: list[Any], tune: int, model: Any, methods: list[Any]
    ) -> None:
        self._session, self._traces, self._tune, self._model = session, traces, tune, model
        kinds = pm.step_methods.arraystep
        self._is_population = any(isinstance(m, kinds.PopulationArrayStepShared) for m in methods)
        self._has_gradients = any(isinstance(m, kinds.GradientSharedStep) for m in methods)
        self._seen = [0] * len(traces)
        self._due = 0.0
        self._point: Point = {}  # the latest
        self._has_density = False  # in a column or saved, for continue_from to check the model
        self.last_row = math.inf  # the index of a chain's row at the cap, warm-up included

    def record(self, record: Callable[..., None], point: Point, *args: Any, **kwargs: Any) -> None:
        record(point, *args, **kwargs)
        self._point = point
        if time.monotonic() > self._due or self._are_at_cap():
            self.send()
            self._due = time.monotonic() + self._session.batch_seconds
        if self._session.over:
            raise _StopSampling

    def _are_at_cap(self) -> bool:
        return all(trace.draw_idx > self.last_row for trace in self._traces)

    def open(self) -> None:
        coords, dims = pm.backends.arviz.coords_and_dims_for_inferencedata(self._model)
        names = column_names(_variables(self._traces[0], 0, 0), 1, dims, coords)
        if self._has_gradients:
            expect_divergences(names)
        chains, self._has_density = len(self._traces), "lp__" in names
        self._session.open(names, chains, [0] * chains if self._is_population else None)

    def send(self) -> None:
        session = self._session
        if not session.sent:  # opened late, so that no thread of ours runs when PyMC forks
            self.open()
        for chain, trace in enumerate(self._traces):
            first, stop = self._seen[chain], len(trace)
            self._seen[chain] = stop
            rows = as_rows(_variables(trace, first, stop), 1)
            session.send_split(chain, rows, max(0, self._tune - first))
        self.last_row = self._tune + session.cap - session.held - 1
        if any(session.sent) and not self._has_density:
            self._has_density = True
            point = {value.name: self._point[value.name] for value in self._model.value_vars}
            with contextlib.suppress(NotImplementedError):  # an operation with no Python version
                density = _densities(self._model, [point])
                session.saver.save("pymc", {"point": as_rows(point, 0), "density": density})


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
