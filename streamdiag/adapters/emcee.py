"""emcee: step the ensembles in turn, and judge between them."""

import copy
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streamdiag.adapters.earlier_run import EarlierRun
from streamdiag.adapters.internals import Internals, check_internals
from streamdiag.adapters.session import Duration, Session, refuse, with_shared_options
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.run import Run
from streamdiag.model.draws import Array, as_rows
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.names import checked_names, element_names
from streamdiag.model.rule import Rule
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


@with_shared_options
def sample(
    samplers: Any,
    initial_states: Any = None,
    *,
    rule: Rule | None = None,
    name: str = "emcee",
    monitor: MonitorArgument = None,
    progress: bool = True,
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = 0,
    continue_from: str | Run | None = None,
    names: Sequence[str] | None = None,
    warmup: int = 0,
    seed: int | None = None,
    **options: Any,
) -> tuple[Any, Verdict]:
    """Run one `EnsembleSampler`, or a list of independent ones, until the rule passes.

    Returns samplers of the same form that hold just the verdict's steps. Those given keep every
    step, so a backend's earlier contents are safe. `options` go to `EnsembleSampler.sample`.
    `names` labels the dimensions, the first `warmup` steps are not judged, and `seed` gives each
    ensemble its own repeatable random stream. A continued run takes no `initial_states`, and has
    no warm-up.
    """
    check_internals(INTERNALS)
    refuse(options, "store", "The result needs the stored steps.", allowed=True)
    refuse(options, "thin", "Use thin_by.")
    is_lone = isinstance(samplers, emcee.EnsembleSampler)
    given, starts = ([samplers], [initial_states]) if is_lone else (samplers, initial_states)
    _check_alike(given)
    warmup = whole_number("warmup", warmup, 0)
    seed = None if seed is None else whole_number("seed", seed, 0)
    steps = options.pop("iterations", options.pop("nsteps", None))
    walkers = given[0].nwalkers
    session = Session(
        name, rule, monitor, progress, keep, store_ignored, rejoin_within, continue_from
    )
    session.take_length(steps)
    parameters = _parameter_names(given[0], names, earlier := session.earlier)
    if earlier:
        starts, warmup = _last_states(earlier, given, parameters), 0
        options["skip_initial_state_check"] = True
        seed = earlier.seed(given[0].random_state[1] if seed is None else seed)
    elif not hasattr(starts, "__len__") or len(starts) != len(given):
        raise InputError(f"There are {len(given)} ensembles. Give an initial state for each.")
    ensembles = [_Ensemble(*pair, options) for pair in zip(given, starts, strict=True)]
    _separate_random_streams(ensembles, seed)

    with session:
        groups = np.repeat(range(len(given)), walkers).tolist()
        session.open([*parameters, *ensembles[0].statistics], len(groups), groups)
        with session.sampling():
            _step(session, ensembles, warmup, is_warmup=True)
            _step(session, ensembles, warmup, is_warmup=False)
        end = warmup + min(session.sent)
        kept = session.finish(
            lambda chain: ensembles[chain // walkers].rows(warmup, end)[chain % walkers]
        )
        held = np.split(session.held_rows(), len(given)) if earlier else [None] * len(given)
        results = [
            each.result(warmup + kept.start, warmup + kept.stop, rows)
            for each, rows in zip(ensembles, held, strict=True)
        ]
    return results[0] if is_lone else results, session.verdict


def _last_states(earlier: EarlierRun, samplers: Sequence[Any], names: Sequence[str]) -> list[Any]:
    earlier.check_chains(len(samplers) * samplers[0].nwalkers)
    states = []
    for sampler, coords in zip(samplers, np.split(earlier.last(names), len(samplers)), strict=True):
        states.append(emcee.State(coords, *sampler.compute_log_prob(coords)))
    earlier.check_density(np.concatenate([state.log_prob for state in states]))
    return states


class _Ensemble:
    """One sampler. Steps count from the start of this call, whatever its backend had before."""

    def __init__(self, sampler: Any, start: Any, options: dict[str, Any]) -> None:
        if start is None and not sampler.iteration:
            raise InputError("An ensemble has no initial state. Give a (walkers, ndim) array.")
        self.sampler = sampler
        self.state = emcee.State(sampler.get_last_sample() if start is None else start, copy=True)
        if self.state.random_state is None:
            self.state.random_state = sampler.random_state
        self._start = np.array(self.state.coords)
        self._steps_before = int(sampler.iteration)
        # Whether a walker moved shows whether a step was accepted, unless steps are thinned out.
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

    def result(self, first: int, stop: int, held: Array | None) -> Any:
        """A sampler like this one, whose backend has these steps alone, after the `held` rows."""
        sampler = self.sampler
        backend = emcee.backends.Backend(sampler.backend.dtype)
        backend.reset(sampler.nwalkers, sampler.ndim)
        for name in ("chain", "log_prob", "blobs"):
            setattr(backend, name, self._stored(name, first, stop))
        if held is not None:
            _add_held(backend, held.swapaxes(0, 1))
        backend.iteration = len(backend.chain)
        if sampler.iteration:
            backend.accepted = sampler.acceptance_fraction * backend.iteration
        elif held is not None:  # its last column is the acceptance, unless the steps were thinned
            is_known = "accept_stat__" in self.statistics
            backend.accepted = held[..., -1].sum(1) if is_known else np.full(len(held), np.nan)
        backend.random_state = sampler.random_state
        result = object.__new__(type(sampler))  # `copy` would take the pool from the original
        vars(result).update(vars(sampler), backend=backend, _random=copy.deepcopy(sampler._random))
        result._previous_state = backend.get_last_sample()
        if sampler.iteration:
            sampler._previous_state = sampler.get_last_sample()
        _drop_spare_storage(sampler.backend)
        return result

    def _stored(self, name: str, first: int, stop: int) -> Any:
        if not self.sampler.iteration:  # emcee raises, where an empty array will do
            start = getattr(self.state, "coords" if name == "chain" else name)
            return None if start is None else start[None][:0]
        values = self.sampler.get_value(name, discard=self._steps_before + first)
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


def _add_held(backend: Any, rows: Array) -> None:
    """`rows` are (steps, walkers, columns). A run stores no blobs, so theirs are masked."""
    for name, held in (("chain", rows[..., : backend.ndim]), ("log_prob", rows[..., backend.ndim])):
        new = getattr(backend, name)
        setattr(backend, name, np.concatenate([held, new], dtype=new.dtype))
    if (new := backend.blobs) is not None:
        blobs = np.ma.concatenate([np.ma.masked_all((len(rows), *new.shape[1:]), new.dtype), new])
        backend.blobs = blobs.filled(np.nan) if new.dtype.kind == "f" else blobs


def _step(session: Session, ensembles: list[_Ensemble], warmup: int, *, is_warmup: bool) -> None:
    """Make and send the `warmup` steps, or else the steps after them, up to the cap."""

    def send(first: int, stop: int) -> None:
        rows = np.concatenate([each.rows(first, stop) for each in ensembles])
        session.send_all(rows, warmup=is_warmup)

    def end() -> float:
        return warmup if is_warmup else warmup + session.cap - session.held

    done = sent = 0 if is_warmup else warmup
    due = 0.0
    try:
        while done < end() and not session.over:
            for ensemble in ensembles:
                next(ensemble.steps)
            done += 1
            if done == end() or time.monotonic() > due:
                first, sent = sent, done
                send(first, done)
                due = time.monotonic() + session.batch_seconds
    finally:
        if sent < done:
            send(sent, done)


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


def _check_alike(samplers: Any) -> None:
    if not (
        isinstance(samplers, Sequence)
        and samplers
        and all(isinstance(each, emcee.EnsembleSampler) for each in samplers)
    ):
        raise InputError(f"samplers is {samplers!r:.80}. Give an EnsembleSampler, or a list.")
    if len(shapes := {(each.nwalkers, each.ndim) for each in samplers}) > 1:
        raise InputError(f"The ensembles have (walkers, ndim) of {sorted(shapes)}. Use one size.")
    backends = [each.backend for each in samplers]
    places = {(b.filename, b.name) if hasattr(b, "filename") else id(b) for b in backends}
    if len(places) < len(samplers):
        raise InputError("Two ensembles share a backend. Give each its own sampler and backend.")


def _parameter_names(
    sampler: Any, given: Sequence[str] | None, earlier: EarlierRun | None
) -> Sequence[str]:
    if given is None and earlier and not getattr(sampler, "parameter_names", None):
        stored = [name for name in earlier.names if not name.endswith("__")]
        given = stored if len(stored) == sampler.ndim else None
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
