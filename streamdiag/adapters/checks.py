"""Clear errors for a missing sampler and for arguments that an adapter cannot honour."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from streamdiag.errors import InputError


class MissingSamplerError(InputError, ImportError):
    """An adapter's sampler is not installed."""


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingSamplerError(
            f"The {extra} adapter needs {error.name}, which is not installed. "
            f'In the streamdiag folder, run: pip install ".[{extra}]"'
        ) from error


def whole(name: str, value: Any, least: int = 1) -> int:
    if not (hasattr(value, "__index__") and value >= least):
        raise InputError(f"{name} is {value!r:.80}. Give a whole number, {least} or more.")
    return operator.index(value)


def refuse(options: Mapping[str, Any], name: str, remedy: str, *, allowed: object = None) -> None:
    if options.get(name, allowed) is not allowed:
        raise InputError(f"The adapter cannot take {name}={options[name]!r:.80}. {remedy}")
