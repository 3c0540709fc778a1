"""Draws that are already arrays: NumPy files, dicts of variables, ArviZ trees and NetCDF."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from streamdiag.model.draws import Array, Draws, as_numbers, from_array
from streamdiag.model.errors import InputError
from streamdiag.model.names import checked_names
from streamdiag.model.text import listing

# ArviZ's names for the statistics that are used here. Others gain two underscores.
ARVIZ_STATISTICS = {"diverging": "divergent__", "acceptance_rate": "accept_stat__"}
_USED_STATISTICS = (*ARVIZ_STATISTICS, "energy", "loglik")
LIBRARY = "streamdiag"


def read_npy(path: Path) -> Draws:
    """(chains, draws, parameters), or one chain as (draws, parameters) or (draws,)."""
    try:
        # Mapped, since the chains are copied out anyway: a large file is then held only once.
        values = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole array of numbers: {error}") from None
    if not isinstance(values, np.ndarray):
        raise InputError(f"{path} is an archive of arrays. Save one array with numpy.save.")
    if values.dtype.names:
        return from_variables({name: np.atleast_2d(values[name]) for name in values.dtype.names})
    if values.ndim not in (1, 2, 3) or (values.ndim > 1 and _draws_misplaced(values.shape)):
        raise InputError(
            f"{path} has shape {values.shape}, which does not look like (chains, draws, "
            "parameters), nor (draws, parameters) for one chain. Save it with its axes in that "
            "order; for emcee, use get_chain().swapaxes(0, 1)."
        )
    values = as_numbers(values, f"The values in {path}")
    if values.ndim < 3:
        values = values.reshape(1, len(values), values.shape[1] if values.ndim == 2 else 1)
    return from_array(values)


def _draws_misplaced(shape: tuple[int, ...]) -> bool:
    if len(shape) == 2:
        return shape[0] <= 16 < shape[1]  # more likely (chains, draws)
    return shape[0] > shape[1]


def from_variables(variables: Mapping[Any, Any]) -> Draws:
    """Flatten (chains, draws, ...) variables. Elements are named by position, from 1."""
    names: list[str] = []
    blocks: list[Array] = []
    for name, variable in variables.items():
        values = np.atleast_2d(as_numbers(variable, f"The draws of {name}"))
        if blocks and values.shape[:2] != blocks[0].shape[:2]:
            raise InputError(
                f"{name} has shape {values.shape}, but the variables before it have (chains, "
                f"draws) = {blocks[0].shape[:2]}. Give every variable as (chains, draws, ...)."
            )
        places = [",".join(str(i + 1) for i in index) for index in np.ndindex(values.shape[2:])]
        names += [f"{name}[{place}]" if place else str(name) for place in places]
        blocks.append(values.reshape(*values.shape[:2], len(places)))
    if not names:
        raise InputError("There are no variables. Give at least one, as (chains, draws, ...).")
    return _without_padding(Draws(np.concatenate(blocks, axis=2), checked_names(names)))


def _without_padding(draws: Draws) -> Draws:
    """An interrupted sampler may pad its shorter chains with NaN."""
    real = [place for place, name in enumerate(draws.names) if not name.endswith("__")]
    length = draws.values.shape[1]
    if not (real and length and np.isnan(draws.values[:, -1, real]).all(axis=1).any()):
        return draws
    empty = np.isnan(draws.values[:, :, real]).all(axis=2)
    common = length - int(np.cumprod(empty[:, ::-1], axis=1).sum(axis=1).max())
    if not common:
        return draws
    note = f"Some chains are padded with NaN; the first {common:,} draws of each are used."
    return replace(draws, values=draws.values[:, :common], notes=(note,))


def from_tree(tree: Any) -> Draws:
    """An ArviZ DataTree or InferenceData, or an xarray Dataset or DataArray of draws."""
    if not hasattr(tree, "posterior") and hasattr(tree, "to_dataset") and hasattr(tree, "dtype"):
        tree = tree.to_dataset(name=tree.name or "x")
    posterior = getattr(tree, "posterior", tree)
    statistics = getattr(tree, "sample_stats", None)

    def variables(group: Any) -> dict[str, tuple[Any, Any]]:
        found = getattr(group, "data_vars", {})
        return {str(name): (array.dims, array) for name, array in found.items()}

    library = getattr(posterior, "attrs", {}).get("inference_library")
    return _from_groups(variables(posterior), variables(statistics), library, "This object")


def read_netcdf(path: Path) -> Draws:
    try:
        import h5netcdf
        import h5py
    except ImportError:
        raise InputError(
            "Reading NetCDF needs an extra. In the streamdiag folder: pip install '.[netcdf]'"
        ) from None

    def variables(group: Any) -> dict[str, tuple[Any, Any]]:
        found = group.variables if group is not None else {}
        return {name: (array.dimensions, array) for name, array in found.items()}

    try:
        with h5py.File(path, "r") as raw:
            list(raw.attrs)  # h5netcdf prints a traceback if it is first to meet damage here
        with h5netcdf.File(path, "r") as file:
            posterior = file.groups.get("posterior", file)
            statistics = variables(file.groups.get("sample_stats"))
            library = posterior.attrs.get("inference_library")
            return _from_groups(variables(posterior), statistics, library, str(path))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a whole NetCDF file ({error}). Save it again with ArviZ's to_netcdf."
        ) from None


def _from_groups(
    posterior: dict[str, tuple[Any, Any]],
    statistics: dict[str, tuple[Any, Any]],
    library: object,
    source: str,
) -> Draws:
    """Each group maps a name to its dimensions and its array."""

    def draws_in(group: dict[str, tuple[Any, Any]]) -> dict[str, Any]:
        return {
            name: np.moveaxis(array[...].__array__(), [*map(dims.index, ("chain", "draw"))], [0, 1])
            for name, (dims, array) in group.items()
            if "chain" in dims and "draw" in dims
        }

    found = draws_in(posterior)
    variables = {name: values for name, values in found.items() if values.dtype.kind in "biuf"}
    if not variables:
        raise InputError(
            f"{source} has no posterior variable with the dimensions chain and draw. "
            "Give the result of sampling, as ArviZ saves it."
        )
    text = [name for name in found if name not in variables]
    if library != LIBRARY:
        statistics = {name: statistics[name] for name in _USED_STATISTICS if name in statistics}
    shape = next(iter(variables.values())).shape[:2]
    for name, values in draws_in(statistics).items():
        if values.shape == shape:
            variables[ARVIZ_STATISTICS.get(name, f"{name}__")] = values
    draws = from_variables(variables)
    notes = [f"Variables that are not numbers are left out: {listing(text)}."] if text else []
    return replace(draws, notes=(*draws.notes, *notes))
