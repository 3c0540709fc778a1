"""NetCDF as ArviZ lays it out, with each variable in its shape."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamdiag.formats.arrays import ARVIZ_STATISTICS, LIBRARY
from streamdiag.model.draws import Draws
from streamdiag.model.errors import InputError

_ELEMENT = re.compile(r"([^\[\]]+)\[([^\[\]]+)\]")
_STATISTIC_NAMES = {ours: theirs for theirs, ours in ARVIZ_STATISTICS.items()}


class Variable(NamedTuple):
    name: str
    axes: list[list[int] | list[str]]  # the labels along each of its own dimensions
    columns: list[int]  # in C order


def variables(names: Sequence[str]) -> Iterator[Variable]:
    """Gather `theta[1,2]` and its like. Elements that fill no whole array stay single."""
    families: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    for column, name in enumerate(names):
        element = _ELEMENT.fullmatch(name)
        family, index = (element[1], element[2].split(",")) if element else (name, [])
        families[family][tuple(index)] = column
    for family, members in families.items():
        axes = [_in_order(labels) for labels in zip(*members, strict=False)]
        if len(set(map(len, members))) == 1 and math.prod(map(len, axes)) == len(members):
            columns = [members[index] for index in itertools.product(*axes)]
            yield Variable(family, [_as_integers(axis) or axis for axis in axes], columns)
        else:
            yield from (Variable(names[column], [], [column]) for column in members.values())


def _in_order(labels: Sequence[str]) -> list[str]:
    distinct = list(dict.fromkeys(labels))
    return sorted(distinct, key=int) if _as_integers(distinct) else distinct


def _as_integers(labels: list[str]) -> list[int]:
    whole = all(re.fullmatch(r"\s*-?\d{1,15}", label) for label in labels)
    return list(map(int, labels)) if whole else []


def write_netcdf(draws: Draws, path: Path) -> None:
    try:
        import h5netcdf  # noqa: F401
        import xarray
    except ImportError:
        raise InputError(
            "Writing NetCDF needs an extra. In the streamdiag folder: pip install '.[netcdf]'"
        ) from None
    chains, length, _ = draws.values.shape
    groups: dict[str, dict[str, Any]] = {"posterior": {}, "sample_stats": {}}
    for variable in variables(draws.names):
        name, values = variable.name, draws.values[:, :, variable.columns]
        group = groups["sample_stats" if name.endswith("__") else "posterior"]
        name = _STATISTIC_NAMES.get(name, name.removesuffix("__"))
        # HDF5 takes a slash for a folder, and ArviZ owns the names chain and draw.
        name = re.sub(r"[/\x00]|^\.?$", "_", name)
        while name in group or name in ("chain", "draw") or re.search(r"_dim_\d+$", name):
            name += "_"
        coordinates = {"chain": np.arange(chains), "draw": np.arange(length)} | {
            f"{name}_dim_{axis}": np.array(labels) for axis, labels in enumerate(variable.axes)
        }
        shaped = values.reshape(chains, length, *map(len, variable.axes))
        data = shaped > 0 if variable.name == "divergent__" else shaped
        group[name] = xarray.DataArray(data, coordinates, list(coordinates))
    datasets = {
        name: xarray.Dataset(group, attrs={"inference_library": LIBRARY})
        for name, group in groups.items()
        if group
    }
    xarray.DataTree.from_dict(datasets).to_netcdf(path, engine="h5netcdf")
