"""ArviZ's layout: trees in memory, and NetCDF files in and out."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from streamdiag.formats.arrays import without_padding
from streamdiag.model.draws import Array, Draws, as_rows
from streamdiag.model.errors import InputError, needing
from streamdiag.model.names import (
    ARVIZ_STATISTICS,
    checked_names,
    column_names,
    label_texts,
    variables_in,
)
from streamdiag.model.text import listing
from streamdiag.model.warmup import WarmupColumns

_LIBRARY = "streamdiag"
_WARMUP = "warmup_"  # before the names of ArviZ's groups
_READ_STATISTICS = ARVIZ_STATISTICS | {"loglik": "loglik__"}
_WRITTEN_STATISTICS = {ours: theirs for theirs, ours in ARVIZ_STATISTICS.items()}
# What an export adds to a variable so that it reads back as it was.
_NAME, _SEPARATOR, _COLUMNS = "streamdiag_name", "streamdiag_separator", "streamdiag_columns"
# And what it adds to the posterior, so that it is judged as it was.
_GROUPS, _TREEDEPTH = "streamdiag_groups", "streamdiag_max_treedepth"


def from_tree(tree: Any) -> Draws:
    """An ArviZ DataTree or InferenceData, or an xarray Dataset or DataArray of draws."""
    if hasattr(tree, "dtype"):
        tree = tree.to_dataset(name=tree.name or "x")
    posterior, statistics = _groups_of(tree, "")
    draws = _from_groups(tree if posterior is None else posterior, statistics, "This object")
    return _with_warmup(draws, partial(_from_groups, *_groups_of(tree, _WARMUP), "This object"))


def _groups_of(tree: Any, prefix: str) -> tuple[Any, Any]:
    # A variable may have the name of a group.
    groups = [getattr(tree, prefix + name, None) for name in ("posterior", "sample_stats")]
    posterior, statistics = (group if hasattr(group, "data_vars") else None for group in groups)
    return posterior, statistics


def _with_warmup(draws: Draws, read: Callable[[], Draws]) -> Draws:
    return replace(draws, warmup=WarmupColumns(partial(_warmup_table, read)))


def _warmup_table(read: Callable[[], Draws]) -> tuple[tuple[str, ...], Array]:
    try:
        warmup = read()
    except InputError:  # none was saved
        return (), np.empty(0)
    return warmup.names, warmup.values


def read_netcdf(path: Path) -> Draws:
    """The warm-up is read only if a plot asks for it."""
    return _with_warmup(_read_groups(path, ""), partial(_read_groups, path.absolute(), _WARMUP))


def _read_groups(path: Path, prefix: str) -> Draws:
    """Without xarray, which is slow to import, unless labels need decoding."""
    with needing("netcdf"):
        import h5netcdf
        import h5py
    try:
        with h5py.File(path, "r") as raw:
            list(raw.attrs)  # if these are damaged, h5netcdf would print a traceback
        with h5netcdf.File(path, "r", decode_vlen_strings=True) as file:
            posterior = file.groups.get(f"{prefix}posterior", None if prefix else file)
            return _from_groups(posterior, file.groups.get(f"{prefix}sample_stats"), str(path))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a whole NetCDF file ({error}). Save it again with ArviZ's to_netcdf."
        ) from None


def _from_groups(posterior: Any, statistics: Any, source: str) -> Draws:
    """The groups are xarray's or h5netcdf's."""
    found = list(_sampled(posterior))
    text = [name for name, array, _ in found if np.dtype(array.dtype).kind not in "biufc"]
    chosen = [(name, array, dims, posterior) for name, array, dims in found if name not in text]
    if not chosen:
        raise InputError(
            f"{source} has no posterior variable with the dimensions chain and draw. "
            "Give the result of sampling, as ArviZ saves it."
        )
    is_export = posterior.attrs.get("inference_library") == _LIBRARY
    for name, array, dims in _sampled(statistics):
        if is_export or (name in _READ_STATISTICS and len(dims) == 2):
            chosen.append((_READ_STATISTICS.get(name, f"{name}__"), array, dims, statistics))
    names: list[str] = []
    columns: list[int] = []
    blocks: list[Array] = []
    for name, array, dims, group in chosen:
        name, separator = array.attrs.get(_NAME, name), array.attrs.get(_SEPARATOR, ", ")
        values = np.moveaxis(np.asarray(array[...]), [*map(dims.index, ("chain", "draw"))], [0, 1])
        if not blocks or values.shape[:2] == blocks[0].shape[:2]:
            coords = {dim: _labels(group, dim) for dim in dims if dim not in ("chain", "draw")}
            names += column_names({name: values}, 2, {name: list(coords)}, coords, separator)
            columns += np.ravel(array.attrs.get(_COLUMNS, [])).tolist()
            blocks.append(as_rows({name: values}, 2))
    values = np.concatenate(blocks, axis=2)
    if len(columns) == len(names) and columns != sorted(columns):
        order = np.argsort(columns)
        values, names = values[:, :, order], [names[column] for column in order]
    notes = (f"Variables that are not numbers are left out: {listing(text)}.",) if text else ()
    groups = tuple(np.ravel(posterior.attrs.get(_GROUPS, [])).tolist())
    draws = Draws(
        values,
        checked_names(names),
        notes=notes,
        groups=groups if len(groups) == len(values) else None,  # chains may have been dropped since
        max_treedepth=int(posterior.attrs.get(_TREEDEPTH, 0)) or None,
        lp_apart=not is_export,
    )
    return without_padding(draws)


def _sampled(group: Any) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Each variable that has chains and draws, with its dimensions."""
    arrays = group.data_vars if hasattr(group, "data_vars") else getattr(group, "variables", {})
    for name, array in arrays.items():
        dims = array.dims if hasattr(array, "dims") else array.dimensions
        if "chain" in dims and "draw" in dims:
            yield str(name), array, dims


def _labels(group: Any, dim: str) -> Any:
    if hasattr(group, "data_vars"):
        return group[dim].values if dim in group.coords else None
    if (stored := group.variables.get(dim)) is None:
        return None if group.parent is None else _labels(group.parent, dim)
    if len(stored.dimensions) == 1 and not {"units", "dtype"} & set(stored.attrs):
        return stored[...]
    with needing("netcdf"):
        import xarray
    encoded = xarray.Variable(stored.dimensions, stored[...], dict(stored.attrs))
    return xarray.decode_cf(xarray.Dataset({"labels": encoded}))["labels"].values


def write_netcdf(draws: Draws, path: Path) -> None:
    """Each variable in its shape and with its labels, and the statistics under ArviZ's names."""
    with needing("netcdf"):
        import h5netcdf  # noqa: F401
        import xarray
    chains, length, _ = draws.values.shape
    groups: dict[str, dict[str, Any]] = {"posterior": {}, "sample_stats": {}}
    for variable in variables_in(draws.names):
        name, values = variable.name, draws.values[:, :, variable.columns]
        group = groups["sample_stats" if name.endswith("__") else "posterior"]
        name = _WRITTEN_STATISTICS.get(name, name.removesuffix("__"))
        # HDF5 takes a slash for a folder, and ArviZ owns the names chain and draw.
        name = re.sub(r"[/\x00]|^\.?$", "_", name)
        while name in group or name in ("chain", "draw") or re.search(r"_dim_\d+$", name):
            name += "_"
        coordinates = {"chain": np.arange(chains), "draw": np.arange(length)} | {
            f"{name}_dim_{axis}": _typed(labels) for axis, labels in enumerate(variable.axes)
        }
        shaped = values.reshape(chains, length, *map(len, variable.axes))
        data = shaped > 0 if variable.name == "divergent__" else shaped
        attrs = {_SEPARATOR: variable.separator, _COLUMNS: np.array(variable.columns, np.int32)}
        renamed = {_NAME: variable.name.replace("\0", "_")} if name != variable.name else {}
        group[name] = xarray.DataArray(data, coordinates, list(coordinates), attrs=attrs | renamed)
    facts = {"inference_library": _LIBRARY, _GROUPS: draws.groups, _TREEDEPTH: draws.max_treedepth}
    stated = {key: value for key, value in facts.items() if value}
    datasets = {
        name: xarray.Dataset(group, attrs=stated) for name, group in groups.items() if group
    }
    xarray.DataTree.from_dict(datasets).to_netcdf(path, engine="h5netcdf")


def _typed(labels: list[str]) -> Any:
    """As integers, reals or dates, if those print the same: `007` stays text."""
    for kind in ("int64", "float64", "datetime64[ns]"):
        with (
            contextlib.suppress(ValueError, OverflowError),
            warnings.catch_warnings(action="ignore"),
        ):
            if label_texts(typed := np.array(labels).astype(kind)) == labels:
                return typed
    return np.array(labels, object)
