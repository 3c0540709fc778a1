"""PyMC's `nuts_sampler="numpyro"` and `"blackjax"`: their loops, run in chunks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pymc as pm

from streamdiag.adapters.internals import Internals
from streamdiag.adapters.jax_chunks import run_chunks
from streamdiag.adapters.jax_states import Tree
from streamdiag.adapters.session import Session
from streamdiag.model.errors import InputError
from streamdiag.model.names import ARVIZ_STATISTICS, renamed_statistics

INTERNALS: dict[str, Internals] = {
    "numpyro": {
        "pymc.sampling.jax": [
            "_numpyro_stats_to_dict",
            "_sample_numpyro_nuts",
            "get_jaxified_graph",
        ]
    },
    "blackjax": {
        "pymc.sampling.jax": ["_sample_blackjax_nuts", "get_jaxified_graph"],
        "blackjax.adaptation.mass_matrix": ["mass_matrix_adaptation"],
        "blackjax.adaptation.step_size": ["dual_averaging_adaptation"],
        "blackjax.adaptation.window_adaptation": ["build_schedule"],
    },
}
_NUMPYRO_FIELDS = (
    "num_steps",
    "potential_energy",
    "energy",
    "adapt_state.step_size",
    "accept_prob",
)


def _numpyro(session: Session, var_names: Sequence[str] | None, **settings: Any) -> Any:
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
    constrain, labels = _constrainer(settings["model"], var_names)
    key, points = jax.random.PRNGKey(settings["random_seed"]), settings["initial_points"]
    sample_in(session, mcmc, key, _NUMPYRO_FIELDS, points, (), {}, constrain, **labels)
    statistics = pm.sampling.jax._numpyro_stats_to_dict(mcmc)
    return *_not_empty((mcmc.get_samples(group_by_chain=True), statistics)), numpyro


def _blackjax(session: Session, var_names: Sequence[str] | None, **settings: Any) -> Any:
    import blackjax

    from streamdiag.adapters.blackjax import kernel_of, statistics_of

    density, chains, tune = settings["logp_fn"], settings["chains"], settings["tune"]
    options = dict(settings["nuts_kwargs"])
    if (name := options.pop("algorithm", "nuts")) not in ("nuts", "hmc"):
        raise InputError(f"algorithm is {name!r:.80}. Choose 'nuts' or 'hmc'.")
    algorithm = getattr(blackjax, name)
    adaptation = _WindowAdaptation(tune, settings["target_accept"], options)

    def init(point: Tree) -> _ChainState:
        return _ChainState(algorithm.init(point, density), adaptation.init(point))

    def step(key: Any, state: _ChainState, number: Any, _: object) -> Tree:
        size, mass = state.tuning.step_size, state.tuning.mass.inverse_mass_matrix
        moved, info = algorithm(density, size, mass, **options).step(key, state.sampler)
        tuning = adaptation.update(state.tuning, number, moved.position, info.acceptance_rate)
        return _ChainState(moved, tuning), statistics_of(moved, info, size)

    points = settings["initial_points"]
    points = [point[None] for point in points] if chains == 1 else points
    states, key = jax.jit(jax.vmap(init))(points), jax.random.PRNGKey(settings["random_seed"])
    constrain, labels = _constrainer(settings["model"], var_names)
    kernel, start = kernel_of(step, states, key, constrain, {}, keep_positions=True)
    session.max_treedepth = options.get("max_num_doublings")
    draws, _ = run_chunks(session, kernel, start, warmup=tune, thin=1, **labels)
    statistics = renamed_statistics(draws.statistics, {v: k for k, v in ARVIZ_STATISTICS.items()})
    return *_not_empty((draws.extra, statistics)), blackjax


def _not_empty(draws: Tree) -> Tree:
    """A continued run may have no new draws, and PyMC needs one to build its result from."""
    return jax.tree.map(
        lambda x: x if x.shape[1] else jnp.zeros((len(x), 1, *x.shape[2:]), x.dtype), draws
    )


class _Tuning(NamedTuple):
    step_size: Any
    averaging: Any
    mass: Any


class _ChainState(NamedTuple):
    sampler: Any
    tuning: _Tuning

    @property
    def position(self) -> Tree:
        return self.sampler.position


class _WindowAdaptation:
    """`blackjax.window_adaptation` a step at a time. Its own is one call that shows nothing."""

    def __init__(self, steps: int, target: float, options: dict[str, Any]) -> None:
        """Takes its own settings out of `options`, which leaves those of the kernel."""
        from blackjax.adaptation.mass_matrix import mass_matrix_adaptation
        from blackjax.adaptation.step_size import dual_averaging_adaptation
        from blackjax.adaptation.window_adaptation import build_schedule

        def given(name: str) -> list[Any]:  # older releases take no such argument
            return [options.pop(name)] if name in options else []

        self._steps, self._schedule = steps, jnp.asarray(build_schedule(max(steps, 1)))
        self._first_size = options.pop("initial_step_size", 1.0)
        self._first_mass = given("initial_inverse_mass_matrix")
        self._size_init, self._size_update, self._size_final = dual_averaging_adaptation(target)
        self._mass_init, self._mass_update, self._mass_final = mass_matrix_adaptation(
            options.pop("is_mass_matrix_diagonal", True), *given("imm_shrinkage_to_previous")
        )

    def init(self, point: Tree) -> _Tuning:
        mass = self._mass_init(sum(map(jnp.size, jax.tree.leaves(point))), *self._first_mass)
        return _Tuning(
            jnp.asarray(self._first_size, float), self._size_init(self._first_size), mass
        )

    def update(self, tuning: _Tuning, number: Any, position: Tree, acceptance: Any) -> Any:
        """After the last step of warm-up, this changes nothing."""

        def when(condition: Any, change: Callable[[Tree], Tree], value: Tree) -> Tree:
            return jax.lax.cond(condition, change, lambda same: same, value)

        def end_window(old: _Tuning) -> _Tuning:
            averaging = self._size_init(self._size_final(old.averaging))
            return _Tuning(jnp.exp(averaging.log_step_size), averaging, self._mass_final(old.mass))

        def adapt(old: _Tuning) -> Any:
            stage, is_window_end = self._schedule[number]
            averaging = self._size_update(old.averaging, acceptance)
            mass = when(stage == 1, lambda mass: self._mass_update(mass, position), old.mass)
            is_last = number == self._steps - 1
            size = jnp.where(is_last, self._size_final(averaging), jnp.exp(averaging.log_step_size))
            return when(is_window_end, end_window, _Tuning(size, averaging, mass))

        return when(number < self._steps, adapt, tuning)


def _constrainer(model: Any, var_names: Sequence[str] | None) -> tuple[Callable[[Tree], Tree], Any]:
    """The function from a point to the variables that PyMC will return, and their labels."""
    wanted = [v for v in model.unobserved_value_vars if var_names is None or v.name in var_names]
    outputs = list(pm.util.get_default_varnames(wanted, include_transformed=False))
    values_at = pm.sampling.jax.get_jaxified_graph(inputs=model.value_vars, outputs=outputs)
    coords, dims = pm.backends.arviz.coords_and_dims_for_inferencedata(model)
    names = [output.name for output in outputs]
    return (
        lambda point: dict(zip(names, values_at(*point), strict=True)),
        {"dims": dims, "coords": coords},
    )


SAMPLERS = {"numpyro": _numpyro, "blackjax": _blackjax}
