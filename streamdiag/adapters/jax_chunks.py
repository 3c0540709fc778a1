"""Run a JAX sampler in chunks that compile once, and give the same draws however they are cut."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from streamdiag.adapters.earlier_run import EarlierRun, as_variables, with_held
from streamdiag.adapters.jax_states import Checkpoint, Resumption, Tree, with_fresh_keys
from streamdiag.adapters.session import DEFAULT_CAP, Session
from streamdiag.adapters.statistics import expect_divergences
from streamdiag.model.draws import Array, Variables, as_rows
from streamdiag.model.errors import InputError
from streamdiag.model.names import column_names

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
    chunked = _ChunkedKernel(kernel, state, dims, coords)
    if kernel.has_gradients:
        expect_divergences(chunked.names)
    session.check_columns(chunked.names, chunked.chains)
    steps = 0
    if resumption and session.earlier:
        search = _LastState(session.earlier, resumption, chunked)
        if tuned := search.from_saved(state):
            (state, steps), warmup = tuned, 0
        else:
            state = search.from_draws()
        state = with_fresh_keys(state, session.earlier, resumption.rng_key)
    session.open(chunked.names, chunked.chains, groups, default_cap)
    start = Checkpoint(state, session.count, steps, thin)
    new, state = _sample(session, chunked, start, warmup, resumption)
    kept = session.finish(lambda c: as_rows(_variables(jax.tree.map(lambda x: x[c], new)), 1))
    draws = jax.tree.map(lambda leaf: leaf[:, kept], new)
    if resumption and session.earlier:
        held = _as_outputs(session.held_rows(), draws, 2)
        watched, statistics = jax.tree.map(with_held, held[:2], draws[:2])
        draws = Outputs(watched, statistics, draws.extra)
    return jax.tree.map(jax.device_put, draws), state


class _ChunkedKernel:
    """A kernel compiled to make up to `longest` draws of every chain in one call of `advance`."""

    def __init__(
        self,
        kernel: Kernel,
        state: Tree,
        dims: Mapping[str, Any] | None,
        coords: Mapping[str, Any] | None,
    ) -> None:
        # Tracing a model is slow. Under `jit` it is done once, though the loop's body is retraced.
        kernel = kernel._replace(step=jax.jit(kernel.step), record=jax.jit(kernel.record))
        self.record = jax.vmap(kernel.record) if kernel.across else kernel.record
        one = jax.tree.map(lambda leaf: leaf[0], state) if kernel.across else state
        shapes = jax.eval_shape(kernel.record, one)
        if not jax.tree.leaves(shapes.watched):
            raise InputError("A draw has no values to judge. Record at least one parameter.")
        self.chains = len(jax.tree.leaves(state if kernel.across else shapes.watched)[0])
        axis = (self.chains,) if kernel.across else ()
        # Arrays with the shapes and types of one draw of every chain.
        self.shapes = jax.tree.map(lambda x: np.empty(axis + x.shape, x.dtype), shapes)
        self.names = column_names(_variables(self.shapes), 1, dims, coords)
        fitting = _BUFFER_VALUES // (self.chains * len(self.names))
        self.longest = int(np.clip(fitting, 1, _LONGEST_CHUNK))
        self.advance = _compiled(kernel, shapes, self.longest)

    def no_draws(self) -> Tree:
        return jax.tree.map(
            lambda x: np.empty((self.chains, 0, *x.shape[1:]), x.dtype), self.shapes
        )


def _sample(
    session: Session,
    kernel: _ChunkedKernel,
    start: Checkpoint,
    warmup: int,
    resumption: Resumption | None,
) -> tuple[Outputs, Tree]:
    """All the new draws after warm-up, and the last state."""

    def save(checkpoint: Checkpoint | None) -> None:
        if resumption and checkpoint:
            arrays = checkpoint.arrays() | resumption.tuning
            session.saver.save(resumption.sampler, arrays, session.count)

    state, _, steps, thin = start
    chunks, length, to_save = [kernel.no_draws()], 1, None
    with session.sampling():
        while not session.over:
            is_warmup, before = steps < warmup, Checkpoint(state, session.count, steps, thin)
            count = int(min(length, warmup - steps if is_warmup else session.left))
            stride, began = 1 if is_warmup else thin, time.monotonic()
            state, buffers = kernel.advance(state, steps, count, stride)
            chunk = jax.tree.map(lambda x, n=count: np.asarray(x)[:, :n].copy(), buffers)
            steps += count * stride
            fitting = count * session.batch_seconds / (time.monotonic() - began)
            length = int(np.clip(fitting, 1, min(4 * length, kernel.longest)))
            if not is_warmup:
                chunks.append(chunk)
            session.send_all(as_rows(_variables(chunk), 2), warmup=is_warmup)
            if resumption and not is_warmup:
                # With no density to compare, a changed model shows only if some draws are made
                # again, so the state from before this chunk is saved.
                after = Checkpoint(state, session.count, steps, thin)
                to_save = after if resumption.density else before
                if session.saver.is_due:
                    save(to_save)
    save(to_save)
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *chunks), state


class _LastState:
    """Finds the state at the last draw of an earlier run, and checks that the model is the same."""

    def __init__(self, earlier: EarlierRun, resumption: Resumption, kernel: _ChunkedKernel) -> None:
        self._earlier, self._resumption, self._kernel = earlier, resumption, kernel
        self._trouble = "it has no saved state of this kind of sampler"

    def from_saved(self, like: Tree) -> tuple[Tree, int] | None:
        """The tuned state and the number of its next step, unless no saved state leads there."""
        earlier, resumption, kernel = self._earlier, self._resumption, self._kernel
        if not (saved := Checkpoint.saved(earlier, resumption.sampler, like)):
            return None
        state, steps = resumption.past_warmup(saved.state), saved.steps
        if resumption.density:
            earlier.check_density(
                resumption.density(state), kernel.record(state).statistics["lp__"]
            )
        for made in range(saved.draws, earlier.held, kernel.longest):
            count = min(kernel.longest, earlier.held - made)
            state, _ = kernel.advance(state, steps, count, saved.thin)
            steps += count * saved.thin
        if difference := self._difference(state, statistics=not resumption.density):
            self._trouble = f"its saved state no longer leads to its last draws ({difference})"
            return None
        return state, steps

    def from_draws(self) -> Tree:
        """An untuned state."""
        earlier, trouble = self._earlier, self._trouble
        names, shapes = self._kernel.names, self._kernel.shapes
        if restart := self._resumption.restart:
            last = np.full((earlier.chains, len(names)), np.nan)
            last[:, earlier.columns_among(names)] = earlier.draws[:, -1]
            values = _as_outputs(last, shapes, 1).watched
            state = restart(jax.tree.map(_cast, values, shapes.watched))
            if state is not None:
                if not (difference := self._difference(state, statistics=False)):
                    return state
                trouble += f", and they do not fit the model ({difference})"
        remedy = "Give the model, the data and the sampler's settings that it was made with."
        raise earlier.refusal(trouble, remedy)

    def _difference(self, state: Tree, *, statistics: bool) -> str | None:
        rows = as_rows(_variables(self._kernel.record(state)), 1)
        return self._earlier.difference(self._kernel.names, rows, statistics=statistics)


def _cast(values: Array, like: Any) -> Any:
    with np.errstate(invalid="ignore"):  # what was not stored is NaN
        return values.astype(like.dtype)


def _as_outputs(rows: Array, like: Outputs, axes: int) -> Outputs:
    """Take rows apart into outputs, shaped `like` these after their first `axes`."""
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


def _compiled(kernel: Kernel, shapes: Outputs, longest: int) -> Callable[..., tuple[Tree, Outputs]]:
    """A chunk's length is an argument and its buffer is fixed, so no length compiles again."""

    def chunk(state: Tree, first: Any, count: Any, stride: Any) -> tuple[Tree, Outputs]:
        def draw(index: Any, carried: tuple[Tree, Outputs]) -> tuple[Tree, Outputs]:
            state, buffers = carried
            step = first + index * stride
            state = jax.lax.fori_loop(step, step + stride, lambda i, s: kernel.step(s, i), state)
            values = kernel.record(state)
            return state, jax.tree.map(lambda rows, row: rows.at[index].set(row), buffers, values)

        buffers = jax.tree.map(lambda leaf: jnp.zeros((longest, *leaf.shape), leaf.dtype), shapes)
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
    variables = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(record.watched):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "x"
        if name in variables or name in record.statistics:  # one of the two would not be judged
            raise InputError(f"Two of a draw's values would both be named {name!r}. Rename one.")
        variables[name] = leaf
    return variables | record.statistics
