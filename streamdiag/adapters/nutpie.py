"""nutpie: sample in the background, and read the growing trace at widening intervals."""

import contextlib
import time
from collections.abc import Container
from typing import Any

import numpy as np

from streamdiag.adapters.session import Session, refuse
from streamdiag.client.locator import MonitorArgument
from streamdiag.model.draws import Array, Variables, as_rows
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.names import column_names, renamed_statistics
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict

with needing("nutpie"):
    import pyarrow
    from nutpie.sample import CompiledModel
    from nutpie.sample import sample as nutpie_sample

_STATISTICS = {
    "logp": "lp__",
    "diverging": "divergent__",
    "energy": "energy__",
    "mean_tree_accept": "accept_stat__",
    "step_size": "stepsize__",
    "depth": "treedepth__",
    "n_steps": "n_leapfrog__",
}
_OWN_STATISTICS = 32  # about how many values nutpie stores beside each draw
_LISTEN_SECONDS = 0.05
# Each read copies the whole trace. Reads take this share of the time, unless that would let the
# sampler run on unseen for a tenth of its time so far.
_READING_SHARE, _UNSEEN_SHARE = 0.003, 0.1


def sample(
    compiled_model: Any,
    *,
    rule: Rule | None = None,
    name: str = "nutpie",
    monitor: MonitorArgument = None,
    progress: bool = True,
    **options: Any,
) -> tuple[Any, Verdict]:
    """`nutpie.sample` until the rule passes. Returns the verdict's draws, and the verdict.

    `options` go to `nutpie.sample`; `draws` there is the cap.
    `rule`, `name` and `monitor` are as for `streamdiag.start`; `progress` shows the run as it goes.
    """
    if not isinstance(compiled_model, CompiledModel):
        raise InputError(
            f"compiled_model is {compiled_model!r:.80}. Give the result of "
            "nutpie.compile_pymc_model or nutpie.compile_stan_model."
        )
    progress = options.pop("progress_bar", True) and progress
    with Session(name, rule, monitor, progress, options.pop("draws", None)) as session:
        return sample_in(session, compiled_model, **options), session.verdict


def sample_in(session: Session, model: Any, *, chains: int | None = None, **options: Any) -> Any:
    refuse(options, "blocking", "It returns at the verdict.", allowed=True)
    refuse(options, "return_raw_trace", "It returns a DataTree.", allowed=False)
    refuse(options, "zarr_store", "The monitor stores the draws; or save the result with to_zarr.")
    chains = whole_number("chains", 4 if chains is None else chains)
    session.max_treedepth = options.get("maxdepth")
    options |= {
        "draws": session.reserve(chains, _width(model, options) + _OWN_STATISTICS),
        "cores": chains,  # or some chains would not start until others end
        "blocking": False,
        "progress_bar": False,
    }
    reader = _ArrowReader(session, model, chains)
    tree: Any = None
    sampler = nutpie_sample(model, chains=chains, **options)
    try:
        with session.sampling():
            tree = _follow(session, sampler, reader)
    except BaseException:
        with contextlib.suppress(Exception):  # a sampler that failed has ended already
            sampler.cancel()
        raise
    if tree is not None:
        reader.take_rest(tree)
    elif min(session.sent, default=0):
        tree = sampler.abort()
    else:
        sampler.cancel()  # there is no result, as `finish` will say
    kept = session.finish(lambda chain: as_rows(_chain_of(tree, chain), 1))
    # This also cuts the padding that brings the shorter chains up to the longest.
    for group, node in list(tree.children.items()):
        if "draw" in node.dims and not group.startswith("warmup_"):
            cut = node.to_dataset().isel(draw=kept).copy(deep=True)
            tree[group] = cut.assign_coords(draw=np.arange(cut.sizes["draw"]))
    return tree


def _width(model: Any, options: dict[str, Any]) -> int:
    """The values in a draw, from a trial of one step: not every kind of model states its shapes."""
    start = {name: options[name] for name in ("seed", "init_mean") if name in options}
    trial = nutpie_sample(
        model,
        chains=1,
        tune=1,
        draws=1,
        maxdepth=1,
        progress_bar=False,
        return_raw_trace=True,
        **start,
    )
    draws = pyarrow.record_batch(trial.get_arrow_trace()[0][0])
    return sum(values[0].size for values in _arrays(draws, set(draws.schema.names)).values())


def _follow(session: Session, sampler: Any, reader: "_ArrowReader") -> Any:
    """Returns the result if the sampler reaches the cap, and None if it is to be stopped."""
    began = due = time.monotonic()
    while True:
        with contextlib.suppress(TimeoutError):
            return sampler.wait(timeout=_LISTEN_SECONDS)
        session.listen()
        if session.over or time.monotonic() >= due:
            spent = time.thread_time()
            # The public `inspect` would rebuild a DataTree of every draw, at ten times the cost.
            reader.take(*sampler._sampler.inspect().get_arrow_trace())
            now, spent = time.monotonic(), time.thread_time() - spent
            due = now + min(spent / _READING_SHARE, _UNSEEN_SHARE * (now - began))
        if session.over:
            return None


class _ArrowReader:
    def __init__(self, session: Session, model: Any, chains: int) -> None:
        self._session, self._model = session, model
        self._seen = [0] * chains  # rows of the raw trace, which starts with warm-up

    def take(self, draw_batches: list[Any], statistic_batches: list[Any]) -> None:
        for draws, statistics in zip(draw_batches, statistic_batches, strict=True):
            draws, statistics = pyarrow.record_batch(draws), pyarrow.record_batch(statistics)
            if not len(statistics):
                continue
            chain = statistics["chain"][0].as_py()
            first, self._seen[chain] = self._seen[chain], len(statistics)
            shown = set(draws.schema.names).difference(self._model.reparameterized_names or ())
            variables = _arrays(draws[first:], shown)
            found = _arrays(statistics[first:], {*_STATISTICS, "tuning"})
            dims = {field.name: _listed(field, b"dims") for field in draws.schema}
            variables |= renamed_statistics(found, _STATISTICS)
            self._send(chain, variables, dims, int(found["tuning"].sum()))

    def take_rest(self, tree: Any) -> None:
        """Send what came between the last read and the sampler's own end."""
        dims = {name: values.dims[2:] for name, values in tree["posterior"].data_vars.items()}
        for chain in range(len(self._seen)):
            first = self._session.sent[chain] if self._session.sent else 0
            if not first and "warmup_posterior" in tree.children:
                warmup = _chain_of(tree, chain, self._seen[chain], "warmup_")
                self._send(chain, warmup, dims, tree["warmup_posterior"].sizes["draw"])
            self._send(chain, _chain_of(tree, chain, first), dims, 0)

    def _send(self, chain: int, variables: Variables, dims: Any, warmup: int) -> None:
        session = self._session
        if not session.sent:
            session.open(column_names(variables, 1, dims, self._model.coords), len(self._seen))
        session.send_split(chain, as_rows(variables, 1), warmup)


def _arrays(batch: Any, names: Container[str]) -> dict[str, Array]:
    arrays = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if field.name in names:
            flat = column.flatten() if hasattr(column, "flatten") else column
            shape = len(batch), *map(int, _listed(field, b"shape"))
            arrays[field.name] = flat.to_numpy(zero_copy_only=False).reshape(shape)
    return arrays


def _listed(field: Any, key: bytes) -> list[str]:
    text: str = (field.metadata or {}).get(key, b"").decode()
    return text.split(",") if text else []


def _chain_of(tree: Any, chain: int, first: int = 0, prefix: str = "") -> Variables:
    posterior, statistics = (
        {
            name: array.values[chain, first:]
            for name, array in tree[prefix + group].data_vars.items()
        }
        for group in ("posterior", "sample_stats")
    )
    return posterior | renamed_statistics(statistics, _STATISTICS)
