"""Save a JAX sampler's state, and take it up again at exactly the last draw that a run holds.

A stored draw cannot give the state: it is on the constrained scale, and lacks the tuning. But the
steps are deterministic, so a state from shortly before leads to that of the last draw.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from streamdiag.adapters.earlier_run import EarlierRun, State

Tree = Any


class Resumption(NamedTuple):
    """How a sampler goes on from an earlier run. Its state's keys must be named `rng_key`."""

    sampler: str
    rng_key: Any  # the caller's
    density: Callable[[Tree], Any] | None  # each chain's log density at a state, computed afresh
    restart: Callable[[Tree], Tree] | None  # an untuned state at these values of what is watched
    past_warmup: Callable[[Tree], Tree] = lambda state: state
    tuning: State = {}  # to be saved too, where it is outside the state  # noqa: RUF012


class Checkpoint(NamedTuple):
    """A sampler's state, and how far its run had got."""

    state: Tree
    draws: int  # that each chain had
    steps: int  # made so far, warm-up included
    thin: int

    def arrays(self) -> State:
        found = {name: np.asarray(getattr(self, name)) for name in self._fields[1:]}
        leaves = _leaves(self.state)
        found |= {f"leaf{place}": np.asarray(_plain(x)) for place, x in enumerate(leaves.values())}
        return found | {"paths": np.array(list(leaves))}

    @staticmethod
    def saved(earlier: EarlierRun, sampler: str, like: Tree) -> Checkpoint | None:
        """None unless the run has a state of the same form."""
        saved, leaves = earlier.state(sampler), _leaves(like)
        if not saved or saved["paths"].tolist() != list(leaves) or saved["draws"] > earlier.held:
            return None
        pairs = [(saved[f"leaf{place}"], leaf) for place, leaf in enumerate(leaves.values())]
        if any(old.shape != jnp.shape(_plain(leaf)) for old, leaf in pairs):
            return None
        state = jax.tree.unflatten(jax.tree.structure(like), [_as_leaf(*pair) for pair in pairs])
        return Checkpoint(state, *(int(saved[name]) for name in Checkpoint._fields[1:]))


def with_fresh_keys(state: Tree, earlier: EarlierRun, rng_key: Any) -> Tree:
    """So that a continued run does not repeat the earlier one's random numbers."""
    # The top bit keeps this apart from the step numbers that are folded into a key.
    number = np.uint32(earlier.seed(np.asarray(_plain(rng_key))) + (1 << 31))

    def folded(keys: Any) -> Any:
        is_one = _plain(keys).ndim == 1
        return jax.random.fold_in(keys, number) if is_one else jax.vmap(folded)(keys)

    return with_changed("rng_key", folded, state)


def with_changed(field: str, change: Callable[[Any], Any], state: Tree) -> Tree:
    """Change the field of this name, in each record of a composite state."""
    return jax.tree_util.tree_map_with_path(
        lambda path, leaf: change(leaf) if getattr(path[-1], "name", None) == field else leaf, state
    )


def has_same_shapes(one: Tree, other: Tree) -> bool:
    return bool(jax.tree.map(jnp.shape, one) == jax.tree.map(jnp.shape, other))


def _leaves(state: Tree) -> dict[str, Any]:
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _as_leaf(saved: Any, like: Any) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(like))
    return jnp.asarray(saved, jnp.result_type(like))
