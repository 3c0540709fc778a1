"""Run a JAX sampler in chunks that compile once, and give the same draws however they are cut."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from streamdiag.adapters.earlier_run import EarlierRun, as_variables, joined
from streamdiag.adapters.jax_states import Checkpoint, Resumption, with_fresh_keys
from streamdiag.adapters.session import DEFAULT_CAP, Session
from streamdiag.adapters.statistics import expect_divergences
from streamdiag.model.draws import Array, Variables, as_rows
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
    resumption: Resumption | None = None,
    dims: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> tuple[Outputs, Tree]:
    """Sample to the verdict. Returns its draws, as (chains, draws, ...), and the last state.

    With `resumption`, the state is saved, a continued run starts from that of the earlier one, and
    all but `extra` begin with the held draws. Without it, those are left to the caller.
    """
    # Tracing a model takes long; under `jit` it is done once, though the loop's body is retraced.
    kernel = kernel._replace(step=jax.jit(kernel.step), record=jax.jit(kernel.record))
    one = jax.tree.map(lambda leaf: leaf[0], state) if kernel.across else state
    shapes = jax.eval_shape(kernel.record, one)
    chains = len(jax.tree.leaves(state if kernel.across else shapes.watched)[0])
    names = column_names(_variables(shapes), 0 if kernel.across else 1, dims, coords)
    if kernel.has_gradients:
        expect_divergences(names)
    session.check_columns(names, chains)
    room = int(np.clip(_BUFFER_VALUES // (chains * len(names)), 1, _LONGEST_CHUNK))
    advance = _compiled(kernel, shapes, room)
    steps, length = 0, 1
    if resumption and session.earlier:
        search = _LastState(session.earlier, resumption, kernel, shapes, names)
        tuned = search.from_saved(state, advance, room)
        state, steps, warmup = (*tuned, 0) if tuned else (search.from_draws(), 0, warmup)
        state = with_fresh_keys(state, session.earlier, resumption.rng_key)
    session.open(names, chains, groups, default_cap)

    def save(checkpoint: Checkpoint) -> None:
        if resumption:
            arrays = checkpoint.arrays() | resumption.tuning
            session.saver.save(resumption.sampler, arrays, session.count)

    chunks: list[Outputs] = []
    last = None
    with session.sampling():
        while not session.over:
            is_warmup, before = steps < warmup, Checkpoint(state, session.count, steps, thin)
            count = int(min(length, warmup - steps if is_warmup else session.left))
            stride, began = 1 if is_warmup else thin, time.monotonic()
            state, buffers = advance(state, steps, count, stride)
            chunk = jax.tree.map(lambda x, n=count: np.asarray(x)[:, :n].copy(), buffers)
            steps += count * stride
            fitting = count * session.batch_seconds / (time.monotonic() - began)
            length = int(np.clip(fitting, 1, min(4 * length, room)))
            if not is_warmup:
                chunks.append(chunk)
            session.send_all(as_rows(_variables(chunk), 2), warmup=is_warmup)
            if resumption and not is_warmup:
                # With no density to compare, only making some draws again can show another model.
                after = Checkpoint(state, session.count, steps, thin)
                last = after if resumption.density else before
                if session.saver.is_due:
                    save(last)
    if last:
        save(last)

    def empty(leaf: Any) -> Any:
        return np.empty((chains, 0, *leaf.shape[0 if kernel.across else 1 :]), leaf.dtype)

    chunks = chunks or [jax.tree.map(empty, shapes)]
    whole = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *chunks)
    chunks.clear()
    kept = session.finish(lambda c: as_rows(_variables(jax.tree.map(lambda x: x[c], whole)), 1))
    whole = jax.tree.map(lambda leaf: leaf[:, kept], whole)
    if resumption and session.earlier:
        held = _as_outputs(session.held_rows(), whole, 2)
        watched, statistics = jax.tree.map(joined, held[:2], whole[:2])
        whole = Outputs(watched, statistics, whole.extra)
    return jax.tree.map(jax.device_put, whole), state


class _LastState:
    """Finds the state at the last draw of an earlier run, and checks that the model is the same."""

    def __init__(
        self,
        earlier: EarlierRun,
        resumption: Resumption,
        kernel: Kernel,
        shapes: Outputs,
        names: list[str],
    ) -> None:
        self._earlier, self._resumption, self._names = earlier, resumption, names
        self._shapes, self._axes = shapes, 0 if kernel.across else 1
        self._record = jax.vmap(kernel.record) if kernel.across else kernel.record
        self._trouble = "it has no saved state of this kind of sampler"

    def from_saved(
        self, like: Tree, advance: Callable[..., tuple[Tree, Outputs]], room: int
    ) -> tuple[Tree, int] | None:
        """The tuned state and the number of its next step, unless no saved state leads there."""
        earlier, resumption = self._earlier, self._resumption
        if not (saved := Checkpoint.saved(earlier, resumption.sampler, like)):
            return None
        state, steps = resumption.past_warmup(saved.state), saved.steps
        if resumption.density:
            earlier.check_density(resumption.density(state), self._record(state).statistics["lp__"])
        for made in range(saved.draws, earlier.held, room):
            count = min(room, earlier.held - made)
            state, _ = advance(state, steps, count, saved.thin)
            steps += count * saved.thin
        if difference := self._difference(state, statistics=not resumption.density):
            self._trouble = f"its saved state no longer leads to its last draws ({difference})"
            return None
        return state, steps

    def from_draws(self) -> Tree:
        """An untuned state."""
        earlier, trouble = self._earlier, self._trouble
        if restart := self._resumption.restart:
            last = np.full((earlier.chains, len(self._names)), np.nan)
            last[:, earlier.columns_among(self._names)] = earlier.draws[:, -1]
            values = _as_outputs(last, self._shapes, self._axes).watched
            state = restart(jax.tree.map(_cast, values, self._shapes.watched))
            if state is not None:
                if not (difference := self._difference(state, statistics=False)):
                    return state
                trouble += f", and they do not fit the model ({difference})"
        remedy = "Give the model, the data and the sampler's settings that it was made with."
        raise earlier.refusal(trouble, remedy)

    def _difference(self, state: Tree, *, statistics: bool) -> str | None:
        rows = as_rows(_variables(Outputs(*self._record(state)[:2])), 1)
        return self._earlier.difference(self._names, rows, statistics=statistics)


def _cast(values: Array, like: Any) -> Any:
    with np.errstate(invalid="ignore"):  # what was not stored is NaN
        return values.astype(like.dtype)


def _as_outputs(rows: Array, like: Outputs, axes: int) -> Outputs:
    """The inverse of `as_rows` of `_variables`."""
    values = list(as_variables(rows, _variables(like), axes).values())
    structure: Any = jax.tree.structure(like.watched)
    watched, statistics = values[: structure.num_leaves], values[structure.num_leaves :]
    named = dict(zip(like.statistics, statistics, strict=True))
    return Outputs(jax.tree.unflatten(structure, watched), named)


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
