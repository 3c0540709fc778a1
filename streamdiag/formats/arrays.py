"""Draws that are already arrays: NumPy files, emcee's backend, JSON, and dicts of variables."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from streamdiag.formats.interleaving import check_walkers
from streamdiag.formats.paths import opened
from streamdiag.model.draws import (
    Array,
    Draws,
    as_numbers,
    as_rows,
    check_axes,
    cut_notes,
    from_array,
)
from streamdiag.model.errors import InputError, needing
from streamdiag.model.names import checked_names, column_names, element_names
from streamdiag.model.text import listing


def read_npy(path: Path, chains: int | None = None, walkers: int | None = None) -> Draws:
    """(chains, draws, parameters), or one chain as (draws, parameters) or (draws,)."""
    try:
        # Mapped, so that a large file is held only once. Copy-on-write, since the compiled
        # kernels take no read-only array.
        values = np.load(path, mmap_mode="c", allow_pickle=False)
    except (ValueError, EOFError, TokenError) as error:
        raise InputError(f"{path} is not a whole array of numbers: {error}") from None
    if not isinstance(values, np.ndarray):
        raise InputError(f"{path} is an archive of arrays. Save one array with numpy.save.")
    if values.dtype.names:
        return from_variables({name: values[name] for name in values.dtype.names}, chains)
    values = as_numbers(values, f"The values in {path}")
    if walkers and walkers > 1:
        values = by_walker(values, walkers)
        return from_array(values, chains=len(values))
    if values.ndim == 2 and len(values) == chains:
        values = values[:, :, None]
    if values.ndim not in (1, 2, 3) or (values.ndim == 2 and len(values) <= 16 < values.shape[1]):
        raise InputError(
            f"{path} has shape {values.shape}, which does not look like (chains, draws, "
            "parameters), nor (draws, parameters) for one chain. Save it with those axes."
        )
    if values.ndim < 3:
        draws = from_array(values.reshape(1, len(values), values[:1].size))
        if walkers is None:
            check_walkers(path, draws.values[0])
        return draws
    return from_array(values, chains=chains)


def by_walker(values: Array, walkers: int) -> Array:
    """Walkers on the first axis, from emcee's (steps, walkers, parameters) or its flat rows."""
    if values.ndim in (2, 3) and len(values) == walkers:
        return values
    if values.ndim == 3:
        return values.swapaxes(0, 1) if values.shape[1] == walkers else values
    if values.ndim not in (1, 2) or len(values) % walkers or not values.size:
        raise InputError(
            f"Draws of shape {values.shape} are no whole number of steps of {walkers:,} walkers. "
            "Give (steps, walkers, parameters), or its rows step by step."
        )
    rows = values.reshape(len(values), values[:1].size)
    check_walkers("the array", rows, walkers)
    return rows.reshape(-1, walkers, rows.shape[1]).swapaxes(0, 1)


def in_ensembles(draws: Draws, walkers: int | None) -> Draws:
    """Make each `walkers` successive chains one group, unless the draws have groups already."""
    chains = len(draws.values)
    if walkers in (None, 1) or draws.groups:
        return draws
    if chains % walkers:
        raise InputError(
            f"{chains:,} chains are no ensembles of {walkers:,} walkers. Check that count."
        )
    return replace(draws, groups=tuple(chain // walkers for chain in range(chains)))


def read_emcee(path: Path) -> Draws | None:
    """The ensemble in emcee's HDF5 backend; None for another HDF5 file."""
    with needing("netcdf"):
        import h5py
    try:
        with h5py.File(path, "r", locking=False) as file:
            runs = [name for name in file if "nwalkers" in file[name].attrs]
            if not runs:
                return None
            if len(runs) > 1 and "mcmc" not in runs:
                raise InputError(
                    f"{path} holds several of emcee's runs ({listing(runs)}). Save the "
                    "get_chain() of one with numpy.save, and give that file with --walkers N."
                )
            name = "mcmc" if "mcmc" in runs else runs[0]
            # emcee grows its arrays before it fills them.
            steps = int(file[name].attrs["iteration"])
            values = np.dstack([file[name][key][:steps] for key in ("chain", "log_prob")])
            unread = [run for run in runs if run != name]
            if "blobs" in file[name]:
                unread.append("blobs")
    except OSError, KeyError, RuntimeError:
        return None  # reading it as NetCDF reports the damage
    notes = (f"Left out of {path.name}: {listing(unread)}.",) if unread else ()
    names = (*element_names("x", [values.shape[2] - 1]), "lp__")
    return Draws(values.swapaxes(0, 1), names, notes=notes, groups=(0,) * values.shape[1])


def read_json(path: Path) -> Draws:
    """A list of chains that each map names to values, as posteriordb writes."""
    with opened(path) as file:
        try:
            chains = json.load(file, parse_int=float)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not whole JSON ({error}). Save it again.") from None
    if isinstance(chains, dict) and all(isinstance(each, dict) for each in chains.values()):
        chains = list(chains.values())
    is_list = isinstance(chains, list) and chains and all(isinstance(c, dict) for c in chains)
    if not is_list or any(
        chain.keys() != chains[0].keys() or not all(isinstance(x, list) for x in chain.values())
        for chain in chains
    ):
        raise InputError(
            f"{path} is not a list of chains with the same names, as posteriordb writes: "
            '[{"mu": [0.1, 0.4], "tau": [2.0, 1.7]}, ...]. Save the draws so, or as CSV.'
        )
    lengths = [max(map(len, chain.values()), default=0) for chain in chains]
    variables = {name: [chain[name][: min(lengths)] for chain in chains] for name in chains[0]}
    draws = from_variables(variables, len(chains))
    return replace(draws, notes=(*draws.notes, *cut_notes(lengths)))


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
