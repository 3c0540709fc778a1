"""NumPyro: drive an `MCMC` object's kernel as `run` would, and fill it with the result."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from streamdiag.adapters.earlier_run import nan_draws, with_held
from streamdiag.adapters.internals import Internals, check_internals
from streamdiag.adapters.session import DEFAULT_CAP, Duration, Session, with_shared_options
from streamdiag.adapters.statistics import combined
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.run import Run
from streamdiag.model.errors import InputError, needing
from streamdiag.model.names import renamed_statistics
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict

with needing("numpyro"):
    import jax
    import jax.numpy as jnp
    import numpyro
    from numpyro.infer import HMC, MCMC, NUTS
    from numpyro.infer.mcmc import MCMCKernel

    from streamdiag.adapters.jax_chunks import (
        Kernel,
        Mapper,
        Outputs,
        parts_with,
        run_chunks,
        statistics_in,
    )
    from streamdiag.adapters.jax_states import Resumption, Tree, has_same_shapes, with_changed

# `MCMC` has no public way to take draws that were made outside its `run`.
INTERNALS: Internals = {
    "numpyro.infer:HMC": ["_max_tree_depth"],
    "numpyro.infer:MCMC": [
        *("_args", "_cache", "_kwargs", "_last_state", "_set_collection_params", "_states"),
        "_states_flat",
    ],
    "numpyro.util": ["is_prng_key", "nested_attrgetter"],
}
_STATISTICS = {
    "diverging": "divergent__",
    "energy": "energy__",
    "accept_prob": "accept_stat__",
    "step_size": "stepsize__",
    "depth": "treedepth__",
    "num_steps": "n_leapfrog__",
}
_MAPPERS: dict[str, Mapper] = {
    "sequential": lambda function: partial(jax.lax.map, function),
    "parallel": jax.pmap,
}


@with_shared_options
def sample(
    mcmc: Any,
    rng_key: Any,
    *model_args: Any,
    rule: Rule | None = None,
    name: str = "numpyro",
    monitor: MonitorArgument = None,
    progress: bool = True,
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = 0,
    continue_from: str | Run | None = None,
    extra_fields: Sequence[str] = (),
    init_params: Tree = None,
    **model_kwargs: Any,
) -> tuple[Any, Verdict]:
    """`mcmc.run` until the rule passes, whatever its `num_samples`.

    Returns `mcmc` itself, holding the verdict's draws, and the verdict.
    All other arguments are as for `mcmc.run`. A continued run has its tuning, and no warm-up.
    """
    if not isinstance(mcmc, MCMC):
        raise InputError(f"mcmc is {mcmc!r:.80}. Give a numpyro.infer.MCMC.")
    progress = progress and mcmc.progress_bar
    session = Session(
        name, rule, monitor, progress, keep, store_ignored, rejoin_within, continue_from
    )
    with session:
        sample_in(session, mcmc, rng_key, extra_fields, init_params, model_args, model_kwargs)
    return mcmc, session.verdict


def sample_in(
    session: Session,
    mcmc: Any,
    rng_key: Any,
    extra_fields: Sequence[str],
    init_params: Tree,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    constrain: Callable[[Tree], Tree] | None = None,
    **labels: Any,
) -> None:
    """`constrain` gives what the monitor is to watch, where that is not the samples themselves.

    With it, going on from an earlier run is left to the caller.
    """
    check_internals(INTERNALS)
    # A vectorised kernel cannot be initialised twice; a copy of it can.
    sampler = mcmc.sampler = copy.copy(mcmc.sampler)
    mcmc._cache.clear()
    chains, mcmc._args, mcmc._kwargs = mcmc.num_chains, args, kwargs
    method = "sequential" if chains == 1 else mcmc.chain_method
    across = method if callable(method) else _MAPPERS.get(method)
    is_warm = mcmc.post_warmup_state is not None and not session.earlier
    first_state = partial(_first_state, mcmc, rng_key, is_vectorised=across is None)
    state = first_state(sampler, init_params, mcmc.post_warmup_state)

    hamiltonian = list(_hamiltonian_kernels(sampler))
    has_trees = bool(hamiltonian) and all(isinstance(kernel, NUTS) for kernel in hamiltonian)
    session.max_treedepth = max(map(_depth_limit, hamiltonian)) if has_trees else None
    has_gradients = bool(hamiltonian or list(parts_with("z_grad", state)))
    record = _recorder(mcmc, extra_fields, constrain, has_trees, is_vectorised=across is None)
    draws, state = run_chunks(
        session,
        Kernel(lambda state, _: sampler.sample(state, args, kwargs), record, across, has_gradients),
        state,
        warmup=0 if is_warm else mcmc.num_warmup,
        thin=mcmc.thinning,
        groups=[0] * chains if sampler.is_ensemble_kernel else None,
        default_cap=max(DEFAULT_CAP, mcmc.num_samples // mcmc.thinning),
        resumption=None if constrain else _resumption(mcmc, rng_key, state, first_state),
        **labels,
    )
    samples, extra = draws.extra
    if session.earlier and not constrain:
        extra = _padded_fields(extra, draws, is_lone=hasattr(state, "diverging") or not hamiltonian)
    mcmc._states = {sampler.sample_field: samples if constrain else draws.watched, **extra}
    mcmc._states_flat = None
    mcmc._last_state = jax.tree.map(lambda leaf: leaf[0], state) if chains == 1 else state
    mcmc.num_samples = (session.verdict.draws - session.verdict.burn_in) * mcmc.thinning
    mcmc._set_collection_params()


def _recorder(
    mcmc: Any,
    extra_fields: Sequence[str],
    constrain: Callable[[Tree], Tree] | None,
    has_trees: bool,
    *,
    is_vectorised: bool,
) -> Callable[[Tree], Outputs]:
    """A function that collects from a state what `MCMC.run` would, and the statistics."""
    sampler, getter = mcmc.sampler, numpyro.util.nested_attrgetter
    own = sampler.sample_field
    asked = dict.fromkeys([*sampler.default_fields, *extra_fields])
    dropped = [field.removeprefix(f"~{own}.") for field in asked if field.startswith(f"~{own}.")]
    fields = [field for field in asked if field != own and not field.startswith("~")]
    postprocess = mcmc.postprocess_fn or sampler.postprocess_fn(mcmc._args, mcmc._kwargs)

    def sites(raw: Tree) -> tuple[Tree, Tree]:
        samples = postprocess(raw)
        if dropped:
            samples = {site: value for site, value in samples.items() if site not in dropped}
        return (constrain(samples), samples) if constrain else (samples, None)

    def record(state: Tree) -> Outputs:
        watched, samples = (jax.vmap(sites) if is_vectorised else sites)(getter(own)(state))
        extra = {field: getter(field)(state) for field in fields}
        shape = (mcmc.num_chains,) if is_vectorised else ()
        return Outputs(watched, _statistics(state, shape, has_trees), (samples, extra))

    return record


def _resumption(
    mcmc: Any, rng_key: Any, first: Tree, first_state: Callable[..., Tree]
) -> Resumption:
    def state_at(position: Tree) -> Tree:
        given = jax.tree.map(lambda leaf: leaf[0], position) if mcmc.num_chains == 1 else position
        return first_state(copy.copy(mcmc.sampler), given, None)

    def restart(values: Tree) -> Tree:
        if (model := mcmc.sampler.model) is None:
            return state_at(values) if has_same_shapes(values, first.z) else None
        if not first.z.keys() <= values.keys():
            return None
        unconstrain = partial(numpyro.infer.util.unconstrain_fn, model, mcmc._args, mcmc._kwargs)
        return state_at(jax.vmap(unconstrain)({site: values[site] for site in first.z}))

    def density(state: Tree) -> Any:
        return -state_at(state.z).potential_energy

    def past_warmup(state: Tree) -> Tree:
        """A kernel tunes until its counter reaches `num_warmup`, which may now be larger."""
        return with_changed("i", lambda steps: jnp.maximum(steps, mcmc.num_warmup), state)

    if isinstance(mcmc.sampler, HMC):
        return Resumption("numpyro", rng_key, density, restart, past_warmup)
    return Resumption("numpyro", rng_key, None, None, past_warmup)


def _padded_fields(extra: dict[str, Any], draws: Outputs, *, is_lone: bool) -> dict[str, Any]:
    """Extra fields over the whole range. Those that the run does not store begin with NaN.

    The stored statistics are a kernel's own fields only if it `is_lone`, and not a composite.
    """
    length = jax.tree.leaves(draws.watched)[0].shape[1]
    columns = _STATISTICS | {"adapt_state.step_size": "stepsize__", "potential_energy": "lp__"}

    def whole(field: str, new: Any) -> Any:
        held = length - new.shape[1]
        if not (is_lone and (column := columns.get(field, "")) in draws.statistics):
            return jnp.asarray(with_held(nan_draws(held, new), new))
        return -draws.statistics[column] if column == "lp__" else draws.statistics[column]

    return {field: jax.tree.map(partial(whole, field), new) for field, new in extra.items()}


def _first_state(
    mcmc: Any, rng_key: Any, sampler: Any, init_params: Tree, warmed: Tree, *, is_vectorised: bool
) -> Tree:
    """Every chain's state, from the same keys that `MCMC.run` would use."""
    chains = mcmc.num_chains
    init_params = jax.tree.map(jnp.asarray, init_params)
    if chains > 1 and any(leaf.shape[:1] != (chains,) for leaf in jax.tree.leaves(init_params)):
        raise InputError(f"There are {chains} chains. Give init_params a first axis of {chains}.")
    is_shared = chains > 1 and numpyro.util.is_prng_key(rng_key)
    keys = jax.random.split(rng_key, chains) if is_shared else rng_key

    def init(key: Any, params: Tree) -> Tree:
        return sampler.init(key, mcmc.num_warmup, params, mcmc._args, mcmc._kwargs)

    if is_vectorised or chains == 1:
        state = init(keys, init_params)
    else:
        each = [jax.tree.map(lambda x, c=c: x[c], (keys, init_params)) for c in range(chains)]
        state = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(init(*pair) for pair in each))
    if warmed is not None:
        state = warmed._replace(rng_key=keys[0] if sampler.is_ensemble_kernel else keys)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], state) if chains == 1 else state


def _hamiltonian_kernels(holder: Any) -> Iterator[Any]:
    """The kernel if it is NUTS or HMC, or else those that it holds at any depth."""
    if isinstance(holder, HMC):
        yield holder
    elif isinstance(holder, MCMCKernel | tuple | list):
        for part in vars(holder).values() if isinstance(holder, MCMCKernel) else holder:
            yield from _hamiltonian_kernels(part)


def _depth_limit(nuts: Any) -> int:
    """The limit after warm-up."""
    limit = nuts._max_tree_depth
    return int(limit[-1] if isinstance(limit, tuple) else limit)


def _statistics(state: Tree, shape: tuple[int, ...], has_trees: bool) -> dict[str, Any]:
    """The kernel's own, or those of the NUTS and HMC steps inside a composite kernel."""
    inner = list(parts_with("diverging", state))
    steps = [_step_statistics(part, shape, has_trees) for part in inner or [state]]
    if not inner or inner[0] is state:
        return steps[0]
    # A block's density is that of the draw only if no other block moves after it.
    last = state
    while hasattr(last, "block_states"):
        last = last.block_states[-1]
    is_current = getattr(last, "hmc_state", last) is inner[-1]
    own = {"lp__": is_current, "accept_stat__": len(steps) == 1}
    return {name: x for name, x in steps[-1].items() if own.get(name)} | combined(steps, jnp)


def _step_statistics(state: Tree, shape: tuple[int, ...], has_trees: bool) -> dict[str, Any]:
    found = statistics_in(state, [*_STATISTICS, "potential_energy"], shape)
    found |= statistics_in(getattr(state, "adapt_state", None), ["step_size"], shape)
    if has_trees and "num_steps" in found:  # a tree of depth d has 2^(d-1) to 2^d - 1 steps
        found["depth"] = jnp.frexp(found["num_steps"])[1]
    density = {"lp__": -found["potential_energy"]} if "potential_energy" in found else {}
    return density | renamed_statistics(found, _STATISTICS)
