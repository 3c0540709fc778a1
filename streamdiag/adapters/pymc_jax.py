"""PyMC's `nuts_sampler="numpyro"` and `"blackjax"`: their loops, run in chunks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pymc.sampling.jax import _numpyro_stats_to_dict, get_jaxified_graph
from pymc.util import get_default_varnames

from streamdiag.adapters.jax_chunks import Tree, run_chunks
from streamdiag.adapters.session import Session
from streamdiag.model.errors import needing
from streamdiag.model.names import ARVIZ_STATISTICS, renamed_statistics

_NUMPYRO_FIELDS = (
    "num_steps",
    "potential_energy",
    "energy",
    "adapt_state.step_size",
    "accept_prob",
)


def _numpyro(session: Session, var_names: Sequence[str] | None, **settings: Any) -> Any:
    with needing("numpyro"):
        import numpyro

    from streamdiag.adapters.numpyro import sample_in

    kernel = numpyro.infer.NUTS(
        potential_fn=settings["logp_fn"],
        target_accept_prob=settings["target_accept"],
        **settings["nuts_kwargs"],
    )
    mcmc = numpyro.infer.MCMC(
        kernel,
        num_warmup=settings["tune"],
        num_samples=1,
        num_chains=settings["chains"],
        chain_method=settings["chain_method"],
    )
    mcmc._args, mcmc._kwargs = (), {}
    constrain, labels = _view(settings["model"], var_names)
    key, points = jax.random.PRNGKey(settings["random_seed"]), settings["initial_points"]
    sample_in(session, mcmc, key, _NUMPYRO_FIELDS, points, constrain, **labels)
    return mcmc.get_samples(group_by_chain=True), _numpyro_stats_to_dict(mcmc), numpyro


def _blackjax(session: Session, var_names: Sequence[str] | None, **settings: Any) -> Any:
    with needing("blackjax"):
        import blackjax

    from streamdiag.adapters.blackjax import kernel_of

    density, chains, options = settings["logp_fn"], settings["chains"], settings["nuts_kwargs"]
    algorithm = getattr(blackjax, options.pop("algorithm", "nuts"))
    adaptation = blackjax.window_adaptation(
        algorithm,
        density,
        target_acceptance_rate=settings["target_accept"],
        adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
        **options,
    )

    fixed = {}  # settings that adaptation hands on untouched, and that cannot be traced

    def adapt(key: Any, point: Tree) -> Tree:
        (state, tuned), _ = adaptation.run(key, point, settings["tune"])
        fixed.update({name: tuned.pop(name) for name in options.keys() & tuned.keys()})
        return state, tuned

    def step(key: Any, state: Tree, **tuned: Any) -> Any:
        return algorithm(density, **tuned, **fixed).step(key, state)

    points = settings["initial_points"]
    points = [point[None] for point in points] if chains == 1 else points
    adapting, sampling = jax.random.split(jax.random.PRNGKey(settings["random_seed"]))
    states, tuned = jax.vmap(adapt)(jax.random.split(adapting, chains), points)
    constrain, labels = _view(settings["model"], var_names)
    kernel, start = kernel_of(step, states, sampling, constrain, tuned, fixed, keep_positions=True)
    session.max_treedepth = options.get("max_num_doublings")
    draws, _ = run_chunks(session, kernel, start, warmup=0, thin=1, **labels)
    statistics = renamed_statistics(draws.statistics, {v: k for k, v in ARVIZ_STATISTICS.items()})
    return draws.extra, statistics, blackjax


def _view(model: Any, var_names: Sequence[str] | None) -> tuple[Callable[[Tree], Tree], Any]:
    """The function from a point to the variables that PyMC will return, and their labels."""
    wanted = [v for v in model.unobserved_value_vars if var_names is None or v.name in var_names]
    outputs = list(get_default_varnames(wanted, include_transformed=False))
    values_at = get_jaxified_graph(inputs=model.value_vars, outputs=outputs)
    coords, dims = coords_and_dims_for_inferencedata(model)
    names = [output.name for output in outputs]
    return (
        lambda point: dict(zip(names, values_at(*point), strict=True)),
        {"dims": dims, "coords": coords},
    )


SAMPLERS = {"numpyro": _numpyro, "blackjax": _blackjax}
