"""Put chains from several files side by side."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Draws
from streamdiag.model.errors import InputError
from streamdiag.model.text import listing


class FileChain(NamedTuple):
    label: str  # the file, and the chain if the file holds several
    names: tuple[str, ...]
    parts: list[Array]  # consecutive (draws, columns) blocks

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """Chain 2 before chain 10."""
    return sorted(labels, key=lambda label: re.sub(r"\d+", lambda n: n[0].zfill(20), label))


def matching_columns(
    names: Sequence[str], label: str, wanted: Sequence[str], wanted_label: str
) -> list[int] | slice:
    """Where the `wanted` columns are among `names`, which must be the same ones in any order."""
    if names == wanted:
        return slice(None)
    if odd := sorted(set(names) ^ set(wanted)):
        raise InputError(
            f"{label} and {wanted_label} have different columns: only one has {listing(odd)}. "
            "Give the chains of one run."
        )
    places = {name: place for place, name in enumerate(names)}
    return [places[name] for name in wanted]


def combine(chains: list[FileChain], origin: str, notes: list[str]) -> Draws:
    """Cut to the shortest chain. Empties `parts` as it goes, so the draws are never held twice."""
    first, shortest = chains[0], min(chains, key=lambda chain: chain.length)
    length, longest = shortest.length, max(chain.length for chain in chains)
    if not length:
        raise InputError(
            f"{shortest.label} holds no draws after warm-up. Wait for its sampler, or leave it out."
        )
    if length < longest:
        notes = [
            *notes,
            f"Chains have {length:,} ({shortest.label}) to {longest:,} draws; "
            f"the first {length:,} of each are used.",
        ]
    values = np.empty((len(chains), length, len(first.names)))
    for target, chain in zip(values, chains, strict=True):
        columns = matching_columns(chain.names, chain.label, first.names, first.label)
        filled = 0
        chain.parts.reverse()
        while chain.parts:
            part = chain.parts.pop()[: length - filled]
            target[filled : filled + len(part)] = part[:, columns]
            filled += len(part)
    return Draws(values, first.names, origin, tuple(dict.fromkeys(notes)))
