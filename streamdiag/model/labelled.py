"""Draws as a sampler hands them over, as numbers in the order of a run's names."""

from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from streamdiag.model.draws import Array, as_numbers
from streamdiag.model.errors import InputError
from streamdiag.model.text import listing

PLAIN_NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})


def in_name_order(values: Any, names: tuple[str, ...], axes: int) -> Array:
    """As float64, with the names along the last of `axes` axes. The caller checks the shape.

    Labels say which value is which; values without labels are in order already. pandas and
    xarray are known by their attributes, so that neither is imported.
    """
    if type(values) is np.ndarray and not values.dtype.names:
        return _numbers(values)
    if fields := getattr(getattr(values, "dtype", None), "names", None):
        values = {field: values[field] for field in fields}
    elif isinstance(values, tuple) and set(getattr(values, "_fields", ())).intersection(names):
        values = values._asdict()  # type: ignore[attr-defined]
    if isinstance(values, Mapping):
        columns = list(values.values())
        return np.moveaxis(_numbers([columns[at] for at in _places(values, names)]), 0, -1)
    if isinstance(values, list | tuple):
        if axes > 1 and not PLAIN_NUMBERS.issuperset(map(type, values)):
            values = [in_name_order(part, names, axes - 1) for part in values]
        return _numbers(values)
    labels = []
    if hasattr(values, "dims") and hasattr(values, "indexes") and values.dims:
        indexes = {dim: list(values.indexes.get(dim, ())) for dim in values.dims}
        named = [dim for dim in indexes if not set(names).isdisjoint(indexes[dim])]
        values = _chain_first(values).transpose(..., *named[-1:])
        labels = indexes[values.dims[-1]]
    elif hasattr(values, "columns"):
        labels = list(values.columns)
    elif hasattr(getattr(values, "index", None), "tolist"):
        labels = values.index.tolist()
    array = _numbers(values.data if hasattr(values, "dims") else values)
    # With too few axes, the last one holds draws of a lone parameter, whatever their numbers.
    numbers_draws = array.ndim < axes and not any(isinstance(label, str) for label in labels)
    if numbers_draws or labels == list(range(len(labels))):
        return array
    return array[..., _places(labels, names)]


def _places(labels: Iterable[Any], names: tuple[str, ...]) -> list[int]:
    """Where each name is among the labels."""
    given = list(map(str, labels))
    places = {label: place for place, label in enumerate(given)}
    if len(given) == len(names) and all(name in places for name in names):
        return [places[name] for name in names]
    known = set(names)
    faults = {
        "lack": [name for name in names if name not in places],
        "have the unknown": [label for label in places if label not in known],
        "repeat": [label for label, count in Counter(given).items() if count > 1],
    }
    found = ", and ".join(f"{fault} {listing(which)}" for fault, which in faults.items() if which)
    raise InputError(
        f"The draws' labels {found}. Label one value with each of the run's names "
        f"({listing(names)}), or give a plain array in their order."
    )


def _chain_first(values: Any) -> Any:
    return values.transpose(*(dim for dim in ("chain", "draw") if dim in values.dims), ...)


def _numbers(values: Any) -> Array:
    """Stricter than numpy, which drops the masks in a list and takes None and "1" as numbers."""
    if isinstance(values, list | tuple) and not PLAIN_NUMBERS.issuperset(map(type, values)):
        values = [_numbers(part) for part in values]
    if isinstance(values, list | tuple | Real | Decimal):
        try:
            return as_numbers(values, "Draws")  # type: ignore[arg-type]
        except OverflowError:
            raise InputError("A draw has an integer too large for a float. Rescale it.") from None
    if type(values).__name__ == "NAType":  # what pandas has for a masked value
        return np.array(np.nan)
    array = np.asanyarray(_chain_first(values) if hasattr(values, "indexes") else values)
    if array.dtype.kind != "O":
        return as_numbers(array, "Draws")
    if array.ndim or (array.item() is not values and isinstance(values, np.ndarray)):
        return _numbers(np.ma.filled(array, np.nan).tolist())
    raise InputError(
        f"Draws must be real numbers, not {values!r:.60}. Use NaN for a value that is missing."
    )
