"""Draws that are already arrays: NumPy files, and dicts of variables."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from streamdiag.model.draws import Draws, as_numbers, as_rows, check_axes, from_array
from streamdiag.model.errors import InputError
from streamdiag.model.names import checked_names, column_names


def read_npy(path: Path, chains: int | None = None) -> Draws:
    """(chains, draws, parameters), or one chain as (draws, parameters) or (draws,)."""
    try:
        # Mapped, since the chains are copied out anyway: a large file is then held only once.
        values = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole array of numbers: {error}") from None
    if not isinstance(values, np.ndarray):
        raise InputError(f"{path} is an archive of arrays. Save one array with numpy.save.")
    if values.dtype.names:
        return from_variables({name: values[name] for name in values.dtype.names}, chains)
    if values.ndim == 2 and len(values) == chains:
        values = values[:, :, None]
    if values.ndim not in (1, 2, 3) or (values.ndim == 2 and len(values) <= 16 < values.shape[1]):
        raise InputError(
            f"{path} has shape {values.shape}, which does not look like (chains, draws, "
            "parameters), nor (draws, parameters) for one chain. Save it with those axes."
        )
    values = as_numbers(values, f"The values in {path}")
    if values.ndim < 3:
        return from_array(values.reshape(1, len(values), values[:1].size))
    return from_array(values, chains=chains)


def from_variables(variables: Mapping[Any, Any], chains: int | None = None) -> Draws:
    """Flatten (chains, draws, ...) variables. A labelled one goes by its dimensions and labels."""
    arrays: dict[str, Any] = {}
    dims: dict[str, list[str]] = {}
    coords: dict[str, Any] = {}
    for name, variable in _leaves(variables):
        if {"chain", "draw"} <= set(getattr(variable, "dims", ())):
            variable = variable.transpose("chain", "draw", ...)
            labels = {f"{name} {dim}": variable[dim].values for dim in variable.dims[2:]}
            dims[name], coords = list(labels), coords | labels
            chains = len(variable) if chains is None else chains
        values = np.atleast_2d(as_numbers(variable, f"The draws of {name}", allow_complex=True))
        if not arrays:
            check_axes(values.shape, chains)
        elif values.shape[:2] != (shape := next(iter(arrays.values())).shape[:2]):
            raise InputError(
                f"{name} has shape {values.shape}, but the variables before it have (chains, "
                f"draws) = {shape}. Give every variable as (chains, draws, ...)."
            )
        arrays[name] = values
    if not (names := column_names(arrays, 2, dims, coords)):
        raise InputError("There are no variables. Give at least one, as (chains, draws, ...).")
    return without_padding(Draws(as_rows(arrays, 2), checked_names(names)))


def _leaves(variables: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """A nested variable is named by its path, as in `layer.weights`."""
    for key, value in variables.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value


def without_padding(draws: Draws) -> Draws:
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
    return replace(draws, values=draws.values[:, :common], notes=(*draws.notes, note))
