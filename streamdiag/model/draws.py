"""Named draws: what readers and stored runs produce, and what summaries and views take."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdiag.model.errors import InputError
from streamdiag.model.names import checked_names, element_names
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict
from streamdiag.model.warmup import WarmupReader

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Variables = Mapping[str, Any]  # arrays whose first axes are draws, or chains and draws
Figures = dict[str, Array]

_FEW_CHAINS = 16  # with fewer draws than these, either order of the axes is too short to judge


@dataclass(frozen=True)
class Draws:
    """All the post-warm-up draws that every chain of a source has."""

    values: Array  # (chains, draws, columns), with any strides
    names: tuple[str, ...]  # sampler statistics included
    origin: str = ""  # the run or files, for titles
    notes: tuple[str, ...] = ()  # what a reader cut, skipped or noticed, in sentences
    verdict: Verdict | None = None  # a stored run's; its range indexes `values`
    groups: tuple[int, ...] | None = None  # each chain's group, where chains are dependent
    rule: Rule | None = None  # a stored run's
    max_treedepth: int | None = None  # the sampler's limit, if it says
    lp_apart: bool = False  # `lp__` is from a tree's `sample_stats`, and not in its posterior
    warmup: WarmupReader | None = None  # for plots, where the source saved its warm-up


def as_numbers(values: ArrayLike, what: str, *, allow_complex: bool = False) -> Array:
    """As float64, with NaN for what is masked."""
    try:
        array = np.asanyarray(values)
        if allow_complex and array.dtype.kind == "c":
            return array
        if array.dtype.kind not in "biufO":
            raise TypeError(f"they are of type {array.dtype.name}")
        array = array.astype(np.float64, copy=False)
        return np.asarray(array.filled(np.nan) if hasattr(array, "filled") else array)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{what} must be real numbers in a regular array, but: {error}. Convert them first."
        ) from None


def as_rows(variables: Variables, axes: int) -> Array:
    """Keep the first `axes` axes, and lay the variables side by side in one more."""
    flat = [
        np.reshape(part, (*values.shape[:axes], math.prod(values.shape[axes:])))
        for values in variables.values()
        for part in ((values.real, values.imag) if np.iscomplexobj(values) else (values,))
    ]
    return np.concatenate(flat, axis=-1, dtype=np.float64)


def check_axes(shape: tuple[int, ...], chains: int | None) -> None:
    """More chains than draws is nearly always a swap of axes, so `chains` must confirm it."""
    found, draws = shape[:2] if len(shape) > 1 else (1, shape[0])
    if chains not in (None, found):
        raise InputError(f"Draws of shape {shape} have {found:,} chains, but chains={chains!r}.")
    if chains is None and found > max(draws, _FEW_CHAINS):
        raise InputError(
            f"Draws of shape {shape} would be {found:,} chains of {draws:,} draws. Put chains on "
            "the first axis and draws on the second: draws[None] for one chain, or "
            f"draws.swapaxes(0, 1) for emcee's. If they are so already, pass chains={found} "
            f"(or --chains {found})."
        )


def from_array(
    draws: ArrayLike | Sequence[ArrayLike],
    names: Iterable[str] | None = None,
    chains: int | None = None,
) -> Draws:
    """Name a (chains, draws, parameters) array, or a list of chains of any lengths.

    As in ArviZ, two axes are (chains, draws) of one parameter, and one axis is one chain.
    """
    notes: tuple[str, ...] = ()
    if isinstance(draws, list | tuple) and draws and not np.isscalar(draws[0]):
        each = [np.atleast_1d(as_numbers(chain, "Draws")) for chain in draws]
        lengths = [len(chain) for chain in each]
        notes = tuple(cut_notes(lengths))
        draws = [chain[: min(lengths)] for chain in each]
    values = as_numbers(draws, "Draws")  # type: ignore[arg-type]
    shape = values.shape
    if values.ndim in (1, 2):
        values = np.atleast_2d(values)[:, :, None]
    if values.ndim != 3 or not (values.shape[0] and values.shape[2]):
        raise InputError(f"Draws have shape {shape}. Give (chains, draws, parameters).")
    check_axes(shape, chains)
    columns = values.shape[2]
    given = element_names("x", [columns]) if names is None else names
    named = checked_names(given)
    if len(named) != columns:
        raise InputError(
            f"There are {len(named):,} names for draws of shape {shape}. Give draws as "
            "(chains, draws, parameters), with one name for each parameter."
        )
    return Draws(values, named, notes=notes)


def cut_notes(lengths: Sequence[int], shortest: str = "") -> list[str]:
    """A note that chains of these lengths are cut to the shortest, if they differ."""
    least, which = min(lengths), f" ({shortest})" if shortest else ""
    if least == max(lengths):
        return []
    return [
        f"Chains have {least:,}{which} to {max(lengths):,} draws; "
        f"the first {least:,} of each are used."
    ]
