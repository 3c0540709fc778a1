"""emcee: step the ensembles in turn, and judge between them."""

import copy
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streamdiag.adapters.internals import Internals, check_internals
from streamdiag.adapters.session import BATCH_SECONDS, Duration, Session, refuse
from streamdiag.client.locator import MonitorArgument
from streamdiag.model.draws import Array, as_rows
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.names import checked_names, element_names
from streamdiag.model.rule import Rule
from streamdiag.model.spec import REJOIN_SECONDS
from streamdiag.model.verdict import Verdict

with needing("emcee"):
    import emcee

# emcee has no public way to cut a sampler's steps, or to copy one.
INTERNALS: Internals = {
    "emcee:EnsembleSampler": ["_previous_state", "_random"],
    "emcee.backends:Backend": [
        "accepted",
        "blobs",
        "chain",
        "dtype",
        "iteration",
        "log_prob",
        "random_state",
    ],
}
_FIRST_STORAGE = 1024  # steps


def sample(
    samplers: Any,
    initial_states: Any,
    *,
    rule: Rule | None = None,
    name: str = "emcee",
    monitor: MonitorArgument = None,
    progress: bool = True,
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = REJOIN_SECONDS,
    names: Sequence[str] | None = None,
    warmup: int = 0,
    seed: int | None = None,
    **options: Any,
) -> tuple[Any, Verdict]:
    """Run one `EnsembleSampler`, or a list of independent ones, until the rule passes.

    Returns samplers of the same form that hold just the verdict's steps. Those given keep every
    step, so a backend's earlier contents are safe. `options` go to `EnsembleSampler.sample`.
    `names` labels the dimensions, the first `warmup` steps are not judged, and `seed` gives each
    ensemble its own repeatable random stream.
    `rule`, `name`, `monitor` and `rejoin_within` are as for `streamdiag.start`. `progress` shows
    the run as it goes, `store_ignored=False` leaves what the rule does not judge out of the stored
    run, and `keep=False` deletes that run once the result is built.
    """
    check_internals(INTERNALS)
    refuse(options, "store", "The result needs the stored steps.", allowed=True)
    refuse(options, "thin", "Use thin_by.")
    is_lone = isinstance(samplers, emcee.EnsembleSampler)
    given, starts = ([samplers], [initial_states]) if is_lone else (samplers, initial_states)
    _check_alike(given, starts)
    warmup = whole_number("warmup", warmup, 0)
    steps = options.pop("iterations", options.pop("nsteps", None))
    ensembles = [_Ensemble(*pair, options) for pair in zip(given, starts, strict=True)]
    _separate_random_streams(ensembles, seed)
    walkers = given[0].nwalkers
    columns = [*_parameter_names(given[0], names), *ensembles[0].statistics]

    with Session(
        name,
        rule,
        monitor,
        progress,
        steps,
        keep=keep,
        store_ignored=store_ignored,
        rejoin_within=rejoin_within,
    ) as session:
        groups = np.repeat(range(len(given)), walkers).tolist()
        session.open(columns, len(groups), groups)
        with session.sampling():
            _feed(session, ensembles, 0, warmup, warmup=True)
            _feed(session, ensembles, warmup, warmup + session.cap, warmup=False)
        end = warmup + min(session.sent)
        kept = session.finish(
            lambda chain: ensembles[chain // walkers].rows(warmup, end)[chain % walkers]
        )
        results = [each.holding(warmup + kept.start, warmup + kept.stop) for each in ensembles]
    return results[0] if is_lone else results, session.verdict


class _Ensemble:
    """Steps are counted from the start of this call, whatever the backend held before."""

    def __init__(self, sampler: Any, start: Any, options: dict[str, Any]) -> None:
        if start is None and not sampler.iteration:
            raise InputError("An ensemble has no initial state. Give a (walkers, ndim) array.")
        self.sampler = sampler
        self.state = emcee.State(sampler.get_last_sample() if start is None else start, copy=True)
        if self.state.random_state is None:
            self.state.random_state = sampler.random_state
        self._start = np.array(self.state.coords)
        self._earlier = int(sampler.iteration)
        # A walker that moved between two stored steps was accepted only if none was thinned out.
        self.statistics = ["lp__", "accept_stat__"] if options.get("thin_by", 1) == 1 else ["lp__"]
        self.steps = self._stepping(dict(options))

    def rows(self, first: int, stop: int) -> Array:
        """(walkers, steps, columns)."""
        coords = self._stored("chain", max(0, first - 1), stop)
        coords = coords if first else np.concatenate([self._start[None], coords])
        variables = {"coords": coords[1:], "lp__": self._stored("log_prob", first, stop)}
        if "accept_stat__" in self.statistics:
            variables["accept_stat__"] = (coords[1:] != coords[:-1]).any(axis=2)
        return as_rows(variables, 2).swapaxes(0, 1)

    def holding(self, first: int, stop: int) -> Any:
        """A sampler like this one, whose backend has these steps alone."""
        sampler = self.sampler
        backend = emcee.backends.Backend(sampler.backend.dtype)
        backend.reset(sampler.nwalkers, sampler.ndim)
        for name in ("chain", "log_prob", "blobs"):
            setattr(backend, name, self._stored(name, first, stop))
        backend.iteration = stop - first
        backend.accepted = sampler.acceptance_fraction * backend.iteration
        backend.random_state = sampler.random_state
        twin = object.__new__(type(sampler))  # `copy` would take the pool from the original
        vars(twin).update(vars(sampler), backend=backend, _random=copy.deepcopy(sampler._random))
        twin._previous_state = backend.get_last_sample()
        sampler._previous_state = sampler.get_last_sample()
        _drop_spare_storage(sampler.backend)
        return twin

    def _stored(self, name: str, first: int, stop: int) -> Any:
        values = self.sampler.get_value(name, discard=self._earlier + first)
        return None if values is None else values[: stop - first]

    def _stepping(self, options: dict[str, Any]) -> Iterator[None]:
        """emcee allocates and copies its storage on each call, so the calls grow geometrically."""
        _drop_spare_storage(self.sampler.backend)
        while True:
            length = max(_FIRST_STORAGE, self.sampler.iteration // 2)
            for state in self.sampler.sample(self.state, iterations=length, **options):
                self.state = state
                yield
            options["skip_initial_state_check"] = True


def _feed(
    session: Session, ensembles: list[_Ensemble], done: int, stop: int, *, warmup: bool
) -> None:
    def send(first: int) -> None:
        rows = np.concatenate([each.rows(first, done) for each in ensembles])
        session.send_all(rows, warmup=warmup)

    sent, due = done, 0.0
    try:
        while done < stop and not session.over:
            for ensemble in ensembles:
                next(ensemble.steps)
            done += 1
            if time.monotonic() > due:
                first, sent = sent, done
                send(first)
                due = time.monotonic() + BATCH_SECONDS
    finally:
        if sent < done:
            send(sent)


def _drop_spare_storage(backend: Any) -> None:
    """emcee cannot go on for fewer steps than an unfinished call left room for."""
    for name in ("chain", "log_prob", "blobs"):
        if (values := vars(backend).get(name)) is not None:
            setattr(backend, name, values[: backend.iteration])


def _separate_random_streams(ensembles: list[_Ensemble], seed: int | None) -> None:
    """Samplers made one after another all copy NumPy's global state, and would move in step."""
    keys = [ensemble.state.random_state[1] for ensemble in ensembles]
    if seed is None and len({key.tobytes() for key in keys}) == len(keys):
        return
    entropy = [*keys[0], ensembles[0].state.random_state[2]] if seed is None else seed
    streams = np.random.SeedSequence(entropy).spawn(len(ensembles))
    for ensemble, stream in zip(ensembles, streams, strict=True):
        ensemble.state.random_state = np.random.RandomState(np.random.MT19937(stream)).get_state()


def _check_alike(samplers: Any, starts: Any) -> None:
    if not (
        isinstance(samplers, Sequence)
        and samplers
        and all(isinstance(each, emcee.EnsembleSampler) for each in samplers)
    ):
        raise InputError(f"samplers is {samplers!r:.80}. Give an EnsembleSampler, or a list.")
    if not hasattr(starts, "__len__") or len(starts) != len(samplers):
        raise InputError(f"There are {len(samplers)} ensembles. Give an initial state for each.")
    if len(shapes := {(each.nwalkers, each.ndim) for each in samplers}) > 1:
        raise InputError(f"The ensembles have (walkers, ndim) of {sorted(shapes)}. Use one size.")
    backends = [each.backend for each in samplers]
    places = {(b.filename, b.name) if hasattr(b, "filename") else id(b) for b in backends}
    if len(places) < len(samplers):
        raise InputError("Two ensembles share a backend. Give each its own sampler and backend.")


def _parameter_names(sampler: Any, given: Sequence[str] | None) -> Sequence[str]:
    if given is not None:
        if len(names := checked_names(given)) != sampler.ndim:
            raise InputError(f"There are {len(names)} names. Give {sampler.ndim}, one a dimension.")
        return names
    by_place = {place: f"var_{place}" for place in range(sampler.ndim)}
    for name, places in getattr(sampler, "parameter_names", {}).items():
        if isinstance(places, list):
            by_place |= dict(zip(places, element_names(name, [len(places)]), strict=True))
        else:
            by_place[places] = name
    return list(by_place.values())
