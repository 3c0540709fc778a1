"""A sampler's variables as the monitor's columns, named as ArviZ names them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from streamdiag.model.draws import Array
from streamdiag.model.record import LONGEST_NAME

Variables = Mapping[str, Any]  # arrays whose first axes are draws, or chains and draws


def column_names(
    variables: Variables,
    axes: int,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    coords: Mapping[str, Iterable[object] | None] | None = None,
) -> list[str]:
    """Such as `beta[0, 1]`, or `theta[Choate]` where a dimension has coordinates."""
    names = []
    for name, values in variables.items():
        shape = values.shape[axes:]
        labels = [(coords or {}).get(dim or "") for dim in (dims or {}).get(name, ())]
        elements = _elements(name, shape, labels)
        if len(set(elements)) < len(elements) or any(len(e) > LONGEST_NAME for e in elements):
            elements = _elements(name, shape, [])
        for part in (".real", ".imag") if np.iscomplexobj(values) else ("",):
            names += [name + part + element.removeprefix(name) for element in elements]
    return names


def _elements(
    name: str, shape: tuple[int, ...], labels: Sequence[Iterable[object] | None]
) -> list[str]:
    if not shape:
        return [name]
    places = [list(map(str, range(size))) for size in shape]
    for axis, given in enumerate(labels[: len(shape)]):
        if given is not None and len(texts := list(map(str, given))) == shape[axis]:
            places[axis] = texts
    return [f"{name}[{', '.join(place)}]" for place in product(*places)]


def as_rows(variables: Variables, axes: int) -> Array:
    """Keep the first `axes` axes, and lay the variables side by side in one more."""
    flat = [
        np.reshape(part, (*values.shape[:axes], math.prod(values.shape[axes:])))
        for values in variables.values()
        for part in ((values.real, values.imag) if np.iscomplexobj(values) else (values,))
    ]
    return np.concatenate(flat, axis=-1, dtype=np.float64)


def renamed_statistics(found: Variables, names: Mapping[str, str]) -> dict[str, Any]:
    """Those of a sampler's statistics that `names` gives a column for."""
    return {column: found[own] for own, column in names.items() if own in found}
