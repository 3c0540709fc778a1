"""Named draws: what readers and stored runs produce, and what summaries and views take."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdiag.errors import InputError
from streamdiag.text import listing

if TYPE_CHECKING:
    from streamdiag.wire.verdict import Verdict

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Draws:
    """All the post-warm-up draws that every chain of a source has."""

    values: Array  # (chains, draws, columns), with any strides
    names: tuple[str, ...]  # sampler statistics included
    origin: str = ""  # the run or files, for titles
    notes: tuple[str, ...] = ()  # what a reader cut, skipped or noticed, in sentences
    verdict: "Verdict | None" = None  # a stored run's; its range indexes `values`
    groups: tuple[int, ...] | None = None  # each chain's group, where chains are dependent


def is_parameter(name: str) -> bool:
    """Columns ending in `__` are sampler statistics; `lp__` is diagnosed too."""
    return name == "lp__" or not name.endswith("__")


def as_numbers(values: ArrayLike, what: str) -> Array:
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{what} must be real numbers in a regular array, but: {error}. Convert them first."
        ) from None


def checked_names(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError(f"names is {names!r}. Give a list of strings, one for each column.")
    given = tuple(names)
    if wrong := [repr(name) for name in given if not (isinstance(name, str) and name)]:
        raise InputError(f"Names must be non-empty strings, not {listing(wrong)}. Rename them.")
    if len(set(given)) < len(given):
        twice = [name for name, count in Counter(given).items() if count > 1]
        raise InputError(f"More than one column is named {listing(twice)}. Give each its own name.")
    return tuple(map(str, given))


def from_array(draws: ArrayLike | Sequence[ArrayLike], names: Iterable[str] | None = None) -> Draws:
    """Name a (chains, draws, parameters) array, or a list of chains of any lengths.

    As in ArviZ, two axes are (chains, draws) of one parameter, and one axis is one chain.
    """
    notes: tuple[str, ...] = ()
    if isinstance(draws, list | tuple) and draws and not np.isscalar(draws[0]):
        chains = [np.atleast_1d(as_numbers(chain, "Draws")) for chain in draws]
        lengths = [len(chain) for chain in chains]
        if min(lengths) < max(lengths):
            notes = (
                f"Chains have {min(lengths):,} to {max(lengths):,} draws; "
                f"the first {min(lengths):,} of each are used.",
            )
        draws = [chain[: min(lengths)] for chain in chains]
    values = as_numbers(draws, "Draws")  # type: ignore[arg-type]
    shape = values.shape
    if values.ndim in (1, 2):
        values = np.atleast_2d(values)[:, :, None]
    if values.ndim != 3 or not (values.shape[0] and values.shape[2]):
        raise InputError(f"Draws have shape {shape}. Give (chains, draws, parameters).")
    if len(shape) == 2 and shape[0] > shape[1] > 0:
        raise InputError(
            f"Draws of shape {shape} would be {shape[0]:,} chains of {shape[1]:,} draws. "
            "Give (chains, draws, parameters); for one chain, pass draws[None]."
        )
    columns = values.shape[2]
    given = [f"x[{index}]" for index in range(columns)] if names is None else names
    named = checked_names(given)
    if len(named) != columns:
        raise InputError(
            f"There are {len(named):,} names for draws of shape {shape}. Give draws as "
            "(chains, draws, parameters), with one name for each parameter."
        )
    return Draws(values, named, notes=notes)
