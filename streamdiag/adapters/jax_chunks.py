"""Run a JAX sampler in chunks that compile once, and give the same draws however they are cut."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from streamdiag.adapters.session import BATCH_SECONDS, DEFAULT_CAP, Session
from streamdiag.adapters.statistics import expect_divergences
from streamdiag.model.draws import Variables, as_rows
from streamdiag.model.names import column_names

Tree = Any
Mapper = Callable[[Callable[[Tree], Tree]], Callable[[Tree], Tree]]

_BUFFER_VALUES, _LONGEST_CHUNK = 1 << 20, 1024


class Outputs(NamedTuple):
    """What is collected of a draw."""

    watched: Tree  # the parameters, on the constrained scale
    statistics: dict[str, Any]  # by column name
    extra: Tree = None  # for the result alone


class Kernel(NamedTuple):
    step: Callable[[Tree, Any], Tree]  # a state and the step's number -> the next state
    record: Callable[[Tree], Outputs]
    across: Mapper | None = None  # runs a one-chain kernel on each; None if it is vectorised
    has_gradients: bool = False


def run_chunks(
    session: Session,
    kernel: Kernel,
    state: Tree,
    *,
    warmup: int,
    thin: int,
    groups: Iterable[Hashable] | None = None,
    default_cap: int = DEFAULT_CAP,
    dims: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> tuple[Outputs, Tree]:
    """Sample to the verdict. Returns its draws, as (chains, draws, ...), and the last state."""
    # Tracing a model takes long; under `jit` it is done once, though the loop's body is retraced.
    kernel = kernel._replace(step=jax.jit(kernel.step), record=jax.jit(kernel.record))
    one = jax.tree.map(lambda leaf: leaf[0], state) if kernel.across else state
    shapes = jax.eval_shape(kernel.record, one)
    chains = len(jax.tree.leaves(state if kernel.across else shapes.watched)[0])
    names = column_names(_variables(shapes), 0 if kernel.across else 1, dims, coords)
    if kernel.has_gradients:
        expect_divergences(names)
    session.open(names, chains, groups, default_cap)
    room = int(np.clip(_BUFFER_VALUES // (chains * len(names)), 1, _LONGEST_CHUNK))
    advance = _compiled(kernel, shapes, room)

    chunks: list[Outputs] = []
    steps, length = 0, 1
    with session.sampling():
        while not session.over:
            is_warmup = steps < warmup
            count = min(length, warmup - steps if is_warmup else session.left or 0)
            stride, began = 1 if is_warmup else thin, time.monotonic()
            state, buffers = advance(state, steps, count, stride)
            chunk = jax.tree.map(lambda x, n=count: np.asarray(x)[:, :n].copy(), buffers)
            steps += count * stride
            fitting = count * BATCH_SECONDS / (time.monotonic() - began)
            length = int(np.clip(fitting, 1, min(4 * length, room)))
            if not is_warmup:
                chunks.append(chunk)
            session.send_all(as_rows(_variables(chunk), 2), warmup=is_warmup)

    whole = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *chunks) if chunks else None
    chunks.clear()
    kept = session.finish(lambda c: as_rows(_variables(jax.tree.map(lambda x: x[c], whole)), 1))
    return jax.tree.map(lambda leaf: jax.device_put(leaf[:, kept]), whole), state


def statistics_in(source: object, names: Iterable[str], shape: tuple[int, ...]) -> dict[str, Any]:
    """Those of these attributes that `source` has, with one value a chain."""
    found = {name: getattr(source, name, None) for name in names}
    return {name: x for name, x in found.items() if x is not None and jnp.shape(x) == shape}


def parts_with(field: str, tree: Tree) -> Iterator[Any]:
    """The outermost records that have this field, in a composite kernel's state or statistics."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: hasattr(part, field))
    return (part for part in parts if hasattr(part, field))


def _compiled(kernel: Kernel, shapes: Outputs, room: int) -> Callable[..., tuple[Tree, Outputs]]:
    """A chunk's length is an argument and its buffer is fixed, so no length compiles again."""

    def chunk(state: Tree, first: Any, count: Any, stride: Any) -> tuple[Tree, Outputs]:
        def draw(index: Any, carried: tuple[Tree, Outputs]) -> tuple[Tree, Outputs]:
            state, buffers = carried
            step = first + index * stride
            state = jax.lax.fori_loop(step, step + stride, lambda i, s: kernel.step(s, i), state)
            values = kernel.record(state)
            return state, jax.tree.map(lambda rows, row: rows.at[index].set(row), buffers, values)

        buffers = jax.tree.map(lambda leaf: jnp.zeros((room, *leaf.shape), leaf.dtype), shapes)
        state, buffers = jax.lax.fori_loop(0, count, draw, (state, buffers))
        if not kernel.across:
            buffers = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), buffers)
        return state, buffers

    def on_each(state: Tree, *span: Any) -> Any:
        if kernel.across:
            return kernel.across(lambda one: chunk(one, *span))(state)
        return chunk(state, *span)

    # Older releases of JAX cannot run a `pmap` of random keys under `jit`.
    is_parallel = kernel.across is jax.pmap
    advance = jax.pmap(chunk, in_axes=(0, None, None, None)) if is_parallel else jax.jit(on_each)
    # A weakly typed state would come back strongly typed, and so compile a second time.
    return lambda state, *span: advance(jax.tree.map(_strongly_typed, state), *span)


def _strongly_typed(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type:
        return leaf
    return jnp.asarray(leaf, dtype=jnp.result_type(leaf))


def _variables(record: Outputs) -> Variables:
    """Leaves are named by their path, such as `layer.weights`; a bare array is `x`."""
    leaves = jax.tree_util.tree_leaves_with_path(record.watched)
    named = {
        jax.tree_util.keystr(path, simple=True, separator=".") or "x": leaf for path, leaf in leaves
    }
    return named | record.statistics
