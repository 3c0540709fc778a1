"""Start CmdStan from the last draws of an earlier run, with the tuning that it had."""

import re
import shutil
from collections.abc import Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from streamdiag.adapters.earlier_run import EarlierRun, State
from streamdiag.formats.delimited import is_comment
from streamdiag.formats.paths import staged
from streamdiag.formats.stan import ADAPTED, metric_in
from streamdiag.model.draws import Array
from streamdiag.model.errors import needing, warn_caller
from streamdiag.model.names import folded

with needing("cmdstan"):
    import cmdstanpy
    import stanio

_CARRIED_OVER = ("thin", "max_treedepth")
_TUNING = ("metric", "inv_metric", "step_size")
_FOR_TRIAL = (
    *("chains", "parallel_chains", "force_one_process_per_chain", "threads_per_chain"),
    *("chain_ids", "seed", "inits", "show_progress"),
)
# The largest ratio allowed for between a parameter's size and its sd given the other parameters.
# That sd cannot be estimated from the columns one by one.
_NARROWEST = 2e4
_COARSE = 0.05  # a column whose rounding error is over this share of its sd counts as constant
_CHI_SQUARED_TAIL = 20  # half a chi-squared variable is almost never this far above its degrees
_SAME_MODEL = "Give the same model and data, and a run that stored all of its parameters."


def tuning_in(paths: Sequence[Path], options: dict[str, Any]) -> State:
    """The state to save, from the comments that end warm-up. Every chain must be past those."""
    saved = {name: options[name] for name in _CARRIED_OVER if options.get(name)}
    if each := list(filter(None, map(_adaptation, paths))):
        saved |= {key: [chain[key] for chain in each] for key in ("stepsize", "inv_metric")}
        saved["metric_type"] = each[0]["metric_type"]
    return saved


def options_after(earlier: EarlierRun, given: dict[str, Any]) -> dict[str, Any]:
    """The options of `model.sample` that go on from the last draws."""
    if given.get("fixed_param") or "stepsize__" not in earlier.names:
        cause = "only Stan's own NUTS, with the columns that it writes, can go on in CmdStan"
        raise earlier.refusal(cause, "Go on with the sampler that made it, or start afresh.")
    saved = earlier.state("cmdstan") or {}
    options = {name: int(saved[name]) for name in _CARRIED_OVER if name in saved} | given
    seed = given.get("seed")
    options["seed"] = (
        list(map(earlier.seed, seed)) if isinstance(seed, list) else earlier.seed(seed)
    )
    options["inits"] = _last_values(earlier)
    if "stepsize" not in saved:
        return options
    options = {name: x for name, x in without_warmup(options).items() if name not in _TUNING}
    options["step_size"] = saved["stepsize"].tolist()
    if (kind := str(saved["metric_type"])) == "unit_e":
        return options | {"metric": kind}
    # A dense one must be symmetric, and each half was rounded by itself.
    metrics = [{"inv_metric": (each + each.T) / 2} for each in saved["inv_metric"]]
    is_recent = hasattr(cmdstanpy.CmdStanMCMC, "inv_metric")
    return options | ({"metric": kind, "inv_metric": metrics} if is_recent else {"metric": metrics})


def without_warmup(options: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in options.items() if not name.startswith("adapt_")}
    return kept | {"iter_warmup": 0, "adapt_engaged": False, "save_warmup": False}


def trial(earlier: EarlierRun, model: Any, data: Any, options: dict[str, Any]) -> Any:
    """A fit of one step too small to move, which shows the columns and the last draws' density."""
    one_step = {"iter_sampling": 1, "max_treedepth": 1, "step_size": 1e-30, "sig_figs": 17}
    try:
        given = {name: options[name] for name in _FOR_TRIAL if name in options}
        return model.sample(data, **without_warmup(given) | one_step)
    except RuntimeError as error:
        cause = " ".join(str(error).partition("Command and output")[0].split()[3:])[:300]
        raise earlier.refusal(f"Stan cannot start from it ({cause})", _SAME_MODEL) from error


def check_model(earlier: EarlierRun, trial: Any) -> None:
    """Raise unless the `trial` has the log density that the last draws had."""
    names = trial.column_names
    density, then = trial.draws()[0, :, names.index("lp__")], earlier.last(["lp__"])[:, 0]
    slack = _density_error(earlier, then)
    if np.allclose(density, then, 0, slack + 1e-3):
        return
    stored = set(earlier.names)
    if unstored := [name for name in names if name not in stored]:
        raise earlier.refusal(
            f"it did not store all the parameters ({folded(unstored)} are left out), or the model "
            "or its data differ",
            _SAME_MODEL,
        )
    # A unit vector's density has a term for its length before scaling, which no column shows.
    size = _unit_vector_size(earlier)
    earlier.check_density(density, then, slack + size + _CHI_SQUARED_TAIL if size else slack)
    if size:
        warn_caller(
            "The draws of a unit_vector do not determine the log density, so only a large change "
            f"of the model or its data since run {earlier.run.name!r} would have been noticed."
        )


def _density_error(earlier: EarlierRun, density: Array) -> float:
    """How far Stan's rounding of the last draws can move their log density.

    Each value moves it by about its rounding error divided by its sd.
    """
    last, recent = earlier.draws[:, -1], earlier.draws[:, -100:]
    rounding = _rounding(last)
    with np.errstate(all="ignore"):
        errors = rounding * np.abs(last).max(axis=0) / recent.std(axis=(0, 1))
    from_values = 5 * np.linalg.norm(errors[errors < _COARSE])
    return float(rounding * (_NARROWEST + np.abs(density).max()) + from_values)


def insert_draws(paths: Sequence[Path], draws: Array) -> None:
    """Put (chains, draws, columns) before each file's first draw after warm-up."""
    with staged(paths[0].parent) as scratch:
        for path, rows in zip(paths, draws, strict=True):
            with path.open("rb") as source, (scratch / path.name).open("wb") as target:
                is_adapted = False
                while line := source.readline():
                    if is_adapted and not re.match(rb"# \S", line):
                        break
                    is_adapted |= ADAPTED.encode() in line
                    target.write(line)
                for row in rows:
                    target.write(f"{','.join(map(_as_text, row.tolist()))}\n".encode())
                target.write(line)
                shutil.copyfileobj(source, target)


def _as_text(value: float) -> str:
    return repr(value).removesuffix(".0")


def _adaptation(path: Path) -> dict[str, Any] | None:
    kind = "diag_e"
    with path.open(errors="replace") as lines:
        for line in filter(is_comment, lines):
            if found := re.match(r"#\s+metric = (\w+)", line):
                kind = found[1]
            if ADAPTED in line:
                return metric_in(list(takewhile(is_comment, lines)), kind)
    return None


def _rounding(values: Array) -> float:
    """The largest relative error of Stan's numbers, which have 8 digits, or 6 in older releases."""
    has_six = all(float(f"{x:.6g}") == x for x in values[np.isfinite(values)].tolist())
    return 5e-6 if has_six else 5e-8


def _last_values(earlier: EarlierRun) -> list[dict[str, Any]]:
    """Each chain's variables. Stan passes over those that are not parameters."""
    last = earlier.draws[:, -1]
    rounding, values = _rounding(last), [dict[str, Any]() for _ in last]
    headings = enumerate(map(_heading, earlier.names))
    for name, group in groupby(headings, lambda each: re.split("[.:]", each[1])[0]):
        columns, own = zip(*group, strict=True)
        if name.endswith("__") or not np.isfinite(last[:, columns]).all():
            continue
        try:
            variable = stanio.parse_header(",".join(own))[name]
            for chain, row in zip(values, last[:, columns], strict=True):
                chain[name] = _within_constraints(variable.extract_reshape(row), rounding)
        except ValueError:  # only some of its elements are stored
            continue
    return values


def _unit_vector_size(earlier: EarlierRun) -> int:
    """How many values are in unit vectors. A Cholesky factor has such rows too, but with zeros."""
    return sum(
        values.size
        for values in _last_values(earlier)[0].values()
        if isinstance(values, np.ndarray) and values.ndim and values.shape[-1] > 1
        if values.all() and np.allclose(np.linalg.norm(values, axis=-1), 1, 1e-9, 0)
    )


def _heading(name: str) -> str:
    """The inverse of `stan_name`."""
    return name.replace(".", ":").replace("[", ".").replace(",", ".").replace("]", "")


def _within_constraints(values: Any, rounding: float) -> Any:
    """Stan allows a simplex and its like less error than its own files have.

    Whatever has sums of 0 or 1, or a length of 1, to within rounding is given them exactly.
    """
    if isinstance(values, tuple):
        return tuple(_within_constraints(each, rounding) for each in values)
    if values.dtype == object:
        mended = np.frompyfunc(lambda each: _within_constraints(each, rounding), 1, 1)(values)
        return mended.tolist() if isinstance(mended, np.ndarray) else mended
    for axis in (-1, -2)[: values.ndim] if values.dtype.kind == "f" and values.any() else ():
        total, size = (x.sum(axis, keepdims=True) for x in (values, np.abs(values)))
        length = np.linalg.norm(values, axis=axis, keepdims=True)
        if (np.abs(total - 1) <= rounding).all():
            return values / total
        if (np.abs(length - 1) <= rounding).all():
            return values / length
        if (np.abs(total) <= rounding * size).all():
            values = values - total / values.shape[axis]
    return values
