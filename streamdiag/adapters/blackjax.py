"""BlackJAX: any algorithm's `step`, vectorised over the chains."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from streamdiag.adapters.session import Session
from streamdiag.client.locator import MonitorArgument
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.names import renamed_statistics
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict

with needing("blackjax"):
    import jax
    import jax.numpy as jnp

    from streamdiag.adapters.jax_chunks import Kernel, Outputs, Tree, run_chunks, statistics_in

_STATISTICS = {
    "logdensity": "lp__",
    "is_divergent": "divergent__",
    "energy": "energy__",
    "acceptance_rate": "accept_stat__",
    "step_size": "stepsize__",
    "num_trajectory_expansions": "treedepth__",
    "num_integration_steps": "n_leapfrog__",
}
_HAMILTONIAN_MODULES = ("blackjax.mcmc.nuts", "blackjax.mcmc.hmc")


def sample(
    algorithm: Any,
    states: Tree,
    rng_key: Any,
    *,
    rule: Rule | None = None,
    name: str = "blackjax",
    monitor: MonitorArgument = None,
    progress: bool = True,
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
    `rule`, `name` and `monitor` are as for `streamdiag.start`; `progress` shows the run as it goes.
    Returns the transformed positions, as (chains, draws, ...), and the verdict.
    """
    warmup, thin = whole_number("warmup", warmup, 0), whole_number("thin", thin)
    step = getattr(algorithm, "step", algorithm)
    if not callable(step):
        raise InputError(f"algorithm is {algorithm!r:.80}. Give one such as blackjax.nuts(...).")
    settings = _bound_settings(step) | options
    kernel, start = kernel_of(
        lambda key, state, **own: step(key, state, **own, **options),
        states,
        rng_key,
        transform,
        per_chain or {},
        settings,
    )
    with Session(name, rule, monitor, progress) as session:
        session.max_treedepth = max_treedepth or settings.get("max_num_doublings")
        draws, _ = run_chunks(session, kernel, start, warmup=warmup, thin=thin, groups=groups)
    return draws.watched, session.verdict


def _bound_settings(step: Callable[..., Any]) -> dict[str, Any]:
    """What `blackjax.nuts` or `blackjax.hmc` was given. Only its step's closure holds that."""
    bound = inspect.getclosurevars(step).nonlocals if inspect.isfunction(step) else {}
    if getattr(bound.get("kernel"), "__module__", None) not in _HAMILTONIAN_MODULES:
        return {}
    names = list(inspect.signature(bound["kernel"]).parameters)[3:]  # after key, state and density
    return dict(zip(names, bound.get("kernel_args", ()), strict=False))


def kernel_of(
    step: Callable[..., tuple[Tree, Any]],
    states: Tree,
    rng_key: Any,
    transform: Callable[[Tree], Tree],
    per_chain: Mapping[str, Tree],
    settings: Mapping[str, Any],
    keep_positions: bool = False,
) -> tuple[Kernel, Tree]:
    """The kernel and its first state, which carries the statistics of the step that made it.

    `settings` are those that all chains share, of which a step size is reported.
    """
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves((states, per_chain))}
    if len(lengths) != 1 or () in lengths or not hasattr(states, "position"):
        raise InputError(
            "The states need a position, and they and per_chain need a first axis of chains. "
            "Make them with jax.vmap(algorithm.init)(positions)."
        )
    [(chains,)] = lengths

    def step_one(key: Any, state: Tree, own: Mapping[str, Tree]) -> Tree:
        state, info = step(key, state, **own)
        found = statistics_in(info, _STATISTICS, ()) | statistics_in(state, _STATISTICS, ())
        size = own.get("step_size", settings.get("step_size"))
        if size is not None and jnp.ndim(size) == 0:
            found["step_size"] = jnp.asarray(size)
        return state, renamed_statistics(found, _STATISTICS)

    @jax.jit
    def step_all(states: Tree, number: Any) -> Tree:
        # Keys come from the step's number, so the draws do not depend on where chunks end.
        keys = jax.random.split(jax.random.fold_in(rng_key, number), chains)
        return jax.vmap(step_one)(keys, states, per_chain)

    def record(carried: Tree) -> Outputs:
        states, statistics = carried
        raw = states.position if keep_positions else None
        return Outputs(jax.vmap(transform)(states.position), statistics, raw)

    shapes = jax.eval_shape(step_all, states, 0)[1]
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return Kernel(lambda carried, number: step_all(carried[0], number), record), (states, blank)
