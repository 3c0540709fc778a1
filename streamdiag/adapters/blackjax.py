"""BlackJAX: any algorithm's `step`, vectorised over the chains."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from streamdiag.adapters.earlier_run import EarlierRun, State
from streamdiag.adapters.internals import unsupported
from streamdiag.adapters.session import Duration, Session, with_shared_options
from streamdiag.adapters.statistics import combined
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.run import Run
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.names import renamed_statistics
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict

with needing("blackjax"):
    import blackjax
    import jax
    import jax.numpy as jnp

    from streamdiag.adapters.jax_chunks import (
        Kernel,
        Outputs,
        parts_with,
        run_chunks,
        statistics_in,
    )
    from streamdiag.adapters.jax_states import Resumption, Tree, has_same_shapes

_STATISTICS = {
    "logdensity": "lp__",
    "is_divergent": "divergent__",
    "energy": "energy__",
    "acceptance_rate": "accept_stat__",
    "step_size": "stepsize__",
    "num_trajectory_expansions": "treedepth__",
    "num_integration_steps": "n_leapfrog__",
}
_SHARED, _PER_CHAIN = "tuning/", "per_chain/"  # prefixes of the names in a saved state


@with_shared_options
def sample(
    algorithm: Any,
    states: Tree,
    rng_key: Any,
    *,
    rule: Rule | None = None,
    name: str = "blackjax",
    monitor: MonitorArgument = None,
    progress: bool = True,
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = 0,
    continue_from: str | Run | None = None,
    transform: Callable[[Tree], Tree] = lambda position: position,
    warmup: int = 0,
    thin: int = 1,
    per_chain: Mapping[str, Tree] | None = None,
    groups: Iterable[Hashable] | None = None,
    max_treedepth: int | None = None,
    **options: Any,
) -> tuple[Tree, Verdict]:
    """Step `states`, whose first axis is the chains, until the rule passes.

    `algorithm` has a `step(key, state, **options)`, or is that function. `per_chain` holds more of
    its keywords, with a first axis of chains. `transform` takes one position to the constrained
    scale. The first `warmup` steps are not judged, and after them every `thin`-th is kept.
    `max_treedepth` is the `max_num_doublings` of a NUTS kernel inside a function of your own.
    Returns the transformed positions, as (chains, draws, ...), and the verdict.
    A continued run takes only the shapes of `states`, and by default has the earlier `per_chain`.
    `saved_tuning` gives the settings to build its algorithm with.
    """
    warmup, thin = whole_number("warmup", warmup, 0), whole_number("thin", thin)
    step = getattr(algorithm, "step", algorithm)
    if not callable(step):
        raise InputError(f"algorithm is {algorithm!r:.80}. Give one such as blackjax.nuts(...).")
    _check_settings_can_be_read()
    module, settings = _bound_settings(step)
    settings |= options

    def step_one(key: Any, state: Tree, _: Any, own: Mapping[str, Tree]) -> Tree:
        state, info = step(key, state, **own, **options)
        found = statistics_of(state, info, own.get("step_size", settings.get("step_size")))
        if "mclmc" in module:  # its velocity has a fixed length, so it has no kinetic energy
            found.pop("energy__", None)
        return state, found

    session = Session(
        name, rule, monitor, progress, keep, store_ignored, rejoin_within, continue_from
    )
    if per_chain is None:
        per_chain = _saved(session.earlier, _PER_CHAIN) if session.earlier else {}
    kernel, start = kernel_of(step_one, states, rng_key, transform, per_chain)
    tuning = _plain_arrays(_SHARED, settings) | _plain_arrays(_PER_CHAIN, per_chain)
    resumption = _resumption(algorithm, start, tuning)
    with session:
        session.max_treedepth = max_treedepth or settings.get("max_num_doublings")
        draws, _ = run_chunks(
            session, kernel, start, warmup=warmup, thin=thin, groups=groups, resumption=resumption
        )
    return draws.watched, session.verdict


def saved_tuning(run: str | Run, *, monitor: MonitorArgument = None) -> dict[str, Any]:
    """The settings of the algorithm that made a run, such as its step size and mass matrix.

    To go on in a new process, give `sample` a `blackjax.nuts(log_density, **saved_tuning(run))`.
    """
    earlier = EarlierRun(run, monitor)
    if not (tuning := _saved(earlier, _SHARED)):
        raise earlier.refusal("it has no settings of a BlackJAX algorithm", "Give them yourself.")
    return tuning


def _plain_arrays(prefix: str, settings: Mapping[str, Any]) -> State:
    kinds = int, float, np.generic, np.ndarray, jax.Array
    return {prefix + name: np.asarray(x) for name, x in settings.items() if isinstance(x, kinds)}


def _saved(earlier: EarlierRun, prefix: str) -> dict[str, Any]:
    return {
        name.removeprefix(prefix): jnp.asarray(values) if values.ndim else values.item()
        for name, values in (earlier.state("blackjax") or {}).items()
        if name.startswith(prefix)
    }


class _Carried(NamedTuple):
    states: Tree
    statistics: dict[str, Any]  # of the step that made them
    rng_key: Any


def _resumption(algorithm: Any, first: _Carried, tuning: State) -> Resumption:
    """Only an algorithm with an `init` can compute a state, or a density, from a position."""

    def states_at(positions: Tree) -> Tree:
        keys = jax.random.split(first.rng_key, len(first.states.logdensity))
        return jax.vmap(algorithm.init)(positions, keys)

    def density(carried: _Carried) -> Any:
        return states_at(carried.states.position).logdensity

    def restart(values: Tree) -> _Carried | None:
        """This serves only if `transform` changes nothing, as the caller checks."""
        if not has_same_shapes(values, first.states.position):
            return None
        states = states_at(values)
        return _Carried(states, first.statistics | {"lp__": states.logdensity}, first.rng_key)

    if hasattr(algorithm, "init") and hasattr(first.states, "logdensity"):
        return Resumption("blackjax", first.rng_key, density, restart, tuning=tuning)
    return Resumption("blackjax", first.rng_key, None, None, tuning=tuning)


def _bound_settings(step: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The module of one of BlackJAX's own algorithms, and what the algorithm was given.

    Only its step's closure holds that: by name, or in later releases as `kernel_args`.
    """
    bound = dict(inspect.getclosurevars(step).nonlocals) if inspect.isfunction(step) else {}
    module = getattr(bound.get("kernel"), "__module__", "")
    if not module.startswith("blackjax."):
        return "", {}
    names = list(inspect.signature(bound["kernel"]).parameters)[3:]  # after key, state and density
    bound |= dict(zip(names, bound.get("kernel_args", ()), strict=False))
    if energy := getattr(bound.get("inverse_mass_matrix"), "kinetic_energy", None):  # a `Metric`
        inner = inspect.getclosurevars(energy).nonlocals
        bound["inverse_mass_matrix"] = inner.get("inverse_mass_matrix")
    return module, bound


def _check_settings_can_be_read() -> None:
    known = {"step_size": 0.5, "max_num_doublings": 3}
    _, found = _bound_settings(blackjax.nuts(jnp.sum, inverse_mass_matrix=np.ones(1), **known).step)
    if any(found.get(name) is not value for name, value in known.items()):
        raise unsupported("blackjax", "keeps an algorithm's settings in an unknown way")


def statistics_of(state: Tree, info: Any, step_size: Any) -> dict[str, Any]:
    """The columns for one step, whose `info` may hold that of several kernels."""
    found = statistics_in(info, _STATISTICS, ()) | statistics_in(state, _STATISTICS, ())
    if step_size is not None and jnp.ndim(step_size) == 0:
        found["step_size"] = jnp.asarray(step_size)
    if list(parts_with("momentum", state)):  # E-BFMI supposes that none is carried over
        found.pop("energy", None)
    inner = [
        renamed_statistics(statistics_in(part, _STATISTICS, ()), _STATISTICS)
        for part in parts_with("is_divergent", info)
        if part is not info
    ]
    return renamed_statistics(found, _STATISTICS) | combined(inner, jnp)


def kernel_of(
    step: Callable[[Any, Tree, Any, Mapping[str, Tree]], tuple[Tree, dict[str, Any]]],
    states: Tree,
    rng_key: Any,
    transform: Callable[[Tree], Tree],
    per_chain: Mapping[str, Tree],
    keep_positions: bool = False,
) -> tuple[Kernel, _Carried]:
    """The kernel and its first state, which carries the statistics of the step that made it.

    `step` takes a key, one chain's state, the step's number and the chain's part of `per_chain`.
    It returns the next state and its statistics.
    """
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves((states, per_chain))}
    if len(lengths) != 1 or () in lengths or not hasattr(states, "position"):
        raise InputError(
            "The states need a position, and they and per_chain need a first axis of chains. "
            "Make them with jax.vmap(algorithm.init)(positions)."
        )
    [(chains,)] = lengths

    @jax.jit
    def step_all(states: Tree, key: Any, number: Any) -> Tree:
        # Keys come from the step's number, so the draws do not depend on where chunks end.
        keys = jax.random.split(jax.random.fold_in(key, number), chains)
        return jax.vmap(step, (0, 0, None, 0))(keys, states, number, per_chain)

    def advance(carried: _Carried, number: Any) -> _Carried:
        states, statistics = step_all(carried.states, carried.rng_key, number)
        return _Carried(states, statistics, carried.rng_key)

    def record(carried: _Carried) -> Outputs:
        position = carried.states.position
        raw = position if keep_positions else None
        return Outputs(jax.vmap(transform)(position), carried.statistics, raw)

    shapes = jax.eval_shape(step_all, states, rng_key, 0)[1]
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    has_gradients = bool(list(parts_with("logdensity_grad", states)))
    return Kernel(advance, record, None, has_gradients), _Carried(states, blank, rng_key)
