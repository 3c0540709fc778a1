"""How columns are named, and what a pattern means."""

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import translate

from streamdiag.model.errors import InputError
from streamdiag.model.text import listing


def is_parameter(name: str) -> bool:
    """Columns ending in `__` are sampler statistics; `lp__` is diagnosed too."""
    return name == "lp__" or not name.endswith("__")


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


def matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """Globs in which brackets stand for themselves, and `beta` also means `beta[...]`."""
    globs = [(pattern + end).replace("[", "[[]") for pattern in patterns for end in ("", "[*]")]
    return re.compile("|".join(map(translate, globs)) or "(?!)")
