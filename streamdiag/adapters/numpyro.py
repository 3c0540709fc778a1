"""NumPyro: drive an `MCMC` object's kernel as `run` would, and fill it with the result."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from streamdiag.adapters.session import DEFAULT_CAP, Session
from streamdiag.client.locator import MonitorArgument
from streamdiag.model.errors import InputError, needing
from streamdiag.model.names import renamed_statistics
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict

with needing("numpyro"):
    import jax
    import jax.numpy as jnp
    from numpyro.infer import MCMC, NUTS
    from numpyro.util import is_prng_key, nested_attrgetter

    from streamdiag.adapters.jax_chunks import (
        Kernel,
        Mapper,
        Outputs,
        Tree,
        run_chunks,
        statistics_in,
    )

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


def sample(
    mcmc: Any,
    rng_key: Any,
    *model_args: Any,
    rule: Rule | None = None,
    name: str = "numpyro",
    monitor: MonitorArgument = None,
    progress: bool = True,
    extra_fields: Sequence[str] = (),
    init_params: Tree = None,
    **model_kwargs: Any,
) -> tuple[Any, Verdict]:
    """`mcmc.run` until the rule passes, whatever its `num_samples`.

    Returns `mcmc` itself, holding the verdict's draws, and the verdict.
    `rule`, `name` and `monitor` are as for `streamdiag.start`; `progress` shows the run as it goes.
    All other arguments are as for `mcmc.run`.
    """
    if not isinstance(mcmc, MCMC):
        raise InputError(f"mcmc is {mcmc!r:.80}. Give a numpyro.infer.MCMC.")
    mcmc._args, mcmc._kwargs = model_args, model_kwargs
    with Session(name, rule, monitor, progress and mcmc.progress_bar) as session:
        sample_in(session, mcmc, rng_key, extra_fields, init_params)
    return mcmc, session.verdict


def sample_in(
    session: Session,
    mcmc: Any,
    rng_key: Any,
    extra_fields: Sequence[str],
    init_params: Tree,
    constrain: Callable[[Tree], Tree] | None = None,
    **labels: Any,
) -> None:
    """`constrain` gives what the monitor is to watch, where that is not the samples themselves."""
    # A vectorised kernel cannot be initialised twice; its copy forgets the first time.
    sampler = mcmc.sampler = copy.copy(mcmc.sampler)
    mcmc._cache.clear()
    chains, args, kwargs = mcmc.num_chains, mcmc._args, mcmc._kwargs
    method = "sequential" if chains == 1 else mcmc.chain_method
    across = method if callable(method) else _MAPPERS.get(method)
    state = _first_state(mcmc, rng_key, init_params, is_vectorised=across is None)

    session.max_treedepth = _depth_limit(sampler)
    has_trees = session.max_treedepth is not None
    own = sampler.sample_field
    asked = dict.fromkeys([*sampler.default_fields, *extra_fields])
    dropped = [field.removeprefix(f"~{own}.") for field in asked if field.startswith(f"~{own}.")]
    fields = [field for field in asked if field != own and not field.startswith("~")]
    postprocess = mcmc.postprocess_fn or sampler.postprocess_fn(args, kwargs)

    def sites(raw: Tree) -> tuple[Tree, Tree]:
        samples = postprocess(raw)
        if dropped:
            samples = {site: value for site, value in samples.items() if site not in dropped}
        return (constrain(samples), samples) if constrain else (samples, None)

    def record(state: Tree) -> Outputs:
        watched, samples = (sites if across else jax.vmap(sites))(nested_attrgetter(own)(state))
        extra = {field: nested_attrgetter(field)(state) for field in fields}
        shape = () if across else (chains,)
        return Outputs(watched, _statistics(state, shape, has_trees), (samples, extra))

    draws, state = run_chunks(
        session,
        Kernel(lambda state, _: sampler.sample(state, args, kwargs), record, across),
        state,
        warmup=mcmc.num_warmup if mcmc.post_warmup_state is None else 0,
        thin=mcmc.thinning,
        groups=[0] * chains if sampler.is_ensemble_kernel else None,
        default_cap=max(DEFAULT_CAP, mcmc.num_samples // mcmc.thinning),
        **labels,
    )
    samples, extra = draws.extra
    mcmc._states, mcmc._states_flat = {own: samples if constrain else draws.watched, **extra}, None
    mcmc._last_state = jax.tree.map(lambda leaf: leaf[0], state) if chains == 1 else state
    mcmc.num_samples = (session.verdict.draws - session.verdict.burn_in) * mcmc.thinning
    mcmc._set_collection_params()


def _first_state(mcmc: Any, rng_key: Any, init_params: Tree, *, is_vectorised: bool) -> Tree:
    """Every chain's state, from the same keys that `MCMC.run` would use."""
    sampler, chains, warmed = mcmc.sampler, mcmc.num_chains, mcmc.post_warmup_state
    init_params = jax.tree.map(jnp.asarray, init_params)
    if chains > 1 and any(leaf.shape[:1] != (chains,) for leaf in jax.tree.leaves(init_params)):
        raise InputError(f"There are {chains} chains. Give init_params a first axis of {chains}.")
    keys = jax.random.split(rng_key, chains) if chains > 1 and is_prng_key(rng_key) else rng_key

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


def _depth_limit(sampler: Any) -> int | None:
    """The limit after warm-up, or None for a kernel that builds no trees."""
    kernel = getattr(sampler, "inner_kernel", sampler)  # as in the Gibbs kernels
    if not isinstance(kernel, NUTS):
        return None
    limit = kernel._max_tree_depth
    return int(limit[-1] if isinstance(limit, tuple) else limit)


def _statistics(state: Tree, shape: tuple[int, ...], has_trees: bool) -> dict[str, Any]:
    inner = getattr(state, "hmc_state", state)  # as in the Gibbs kernels
    found = statistics_in(inner, [*_STATISTICS, "potential_energy"], shape)
    found |= statistics_in(getattr(inner, "adapt_state", None), ["step_size"], shape)
    if has_trees and "num_steps" in found:  # a tree of depth d has 2^(d-1) to 2^d - 1 steps
        found["depth"] = jnp.frexp(found["num_steps"])[1]
    if inner is not state:
        found.pop("energy", None)  # E-BFMI means nothing when other steps move the energy too
    density = {"lp__": -found["potential_energy"]} if "potential_energy" in found else {}
    return density | renamed_statistics(found, _STATISTICS)
