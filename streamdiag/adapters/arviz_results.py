"""Results in ArviZ's format: a `DataTree`, or the `InferenceData` of ArviZ 0.x."""

import warnings
from collections.abc import Container
from importlib.metadata import version
from typing import Any

import numpy as np

from streamdiag.adapters.earlier_run import nan_draws, with_held
from streamdiag.adapters.session import Session
from streamdiag.model.draws import Array
from streamdiag.model.names import ARVIZ_STATISTICS

NUTPIE_STATISTICS = {
    "logp": "lp__",
    "diverging": "divergent__",
    "energy": "energy__",
    "mean_tree_accept": "accept_stat__",
    "step_size": "stepsize__",
    "depth": "treedepth__",
    "n_steps": "n_leapfrog__",
}
_STATISTICS = ARVIZ_STATISTICS | NUTPIE_STATISTICS | {"accepted": "accept_stat__"}


def groups_of_draws(tree: Any) -> dict[str, Any]:
    """The datasets that have a value for each draw after warm-up."""
    return {
        name: group
        for name, group in groups(tree).items()
        if "draw" in group.dims and not name.startswith("warmup_")
    }


def finished(session: Session, tree: Any, negated: Container[str] = ()) -> Any:
    """The result with any held draws before the new ones, and a record of how it was made.

    `negated` names statistics whose sign is opposite to that of their column.
    """
    if session.earlier:
        _add_held(session, tree, negated)
    if hasattr(tree, "posterior"):
        for holder in (tree, tree.posterior):
            holder.attrs |= {
                "streamdiag_status": session.verdict.status,
                "streamdiag_verdict": session.verdict.model_dump_json(),
                "streamdiag_rule": session.rule.model_dump_json(),
                "streamdiag_version": version("streamdiag"),
            }
    return tree


def allow_one_draw(session: Session) -> None:
    """With no new draws to return, the sampler's result has one, for its shapes and types."""
    session.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", ".*([Mm]ore chains|chain dimension to be longer)")


def groups(tree: Any) -> dict[str, Any]:
    if hasattr(tree, "children"):
        return {name: node.to_dataset() for name, node in tree.children.items()}
    return dict(tree.items())


def _add_held(session: Session, tree: Any, negated: Container[str]) -> None:
    """What the run did not store is NaN, or is left out if it is a statistic that cannot be."""
    rows, count = session.held_rows(), session.kept.stop - session.kept.start
    for name, group in groups_of_draws(tree).items():
        whole, is_statistics = group.drop_dims("draw"), name == "sample_stats"
        for variable, values in group.data_vars.items():
            new = values.values[:, :count]
            column = _STATISTICS.get(variable) if is_statistics else variable
            held = _held(rows, session.names, column, new) if column else None
            if is_statistics and new.dtype.kind != "f" and held is None:
                continue
            if held is None:
                held = nan_draws(rows.shape[1], new)
            elif is_statistics and variable in negated:
                held = -held
            whole[variable] = values.dims, with_held(held, new), values.attrs
        tree[name] = whole.assign_coords(draw=np.arange(rows.shape[1] + count))
    if not min(session.sent):
        for name in [name for name in groups(tree) if name.startswith("warmup_")]:
            del tree[name]


def _held(rows: Array, names: list[str], name: str, like: Any) -> Array | None:
    """One variable's held draws, shaped `like` its new ones; None if they are not in `rows`."""
    if like.ndim == 2:
        columns = [names.index(name)] if name in names else []
    else:
        columns = [place for place, each in enumerate(names) if each.startswith(f"{name}[")]
    if len(columns) != np.prod(like.shape[2:]):
        return None
    return rows[..., columns].reshape(*rows.shape[:2], *like.shape[2:])
