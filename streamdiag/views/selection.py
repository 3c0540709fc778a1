"""The columns that a user's names and patterns mean."""

import re
from collections.abc import Iterable, Sequence

from streamdiag.model.errors import InputError
from streamdiag.model.names import matcher
from streamdiag.model.text import listing


def column_named(names: Sequence[str], name: str) -> int:
    if name not in names:
        elements = list(filter(matcher([str(name)]).match, names))
        raise InputError(
            f"There is no parameter {name!r}. Choose one of {listing(elements or names, 8)}."
        )
    return names.index(name)


def columns_matching(names: Sequence[str], patterns: Iterable[str]) -> set[int]:
    """Each pattern is a name, a glob, or several of those with commas between."""
    chosen: set[int] = set()
    for given in patterns:
        for pattern in [given] if given in names else _split(given):
            matches = matcher([pattern]).match
            if not (found := {column for column, name in enumerate(names) if matches(name)}):
                raise InputError(
                    f"{pattern!r} matches no parameter. Choose from {listing(names, 8)}."
                )
            chosen |= found
    return chosen


def _split(patterns: str) -> list[str]:
    """Split at commas, but not at the one in `theta[1,2]`."""
    return [part.strip() for part in re.split(r",(?![^\[\]]*\])", patterns)]
