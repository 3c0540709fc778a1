"""Clear errors for arguments that an adapter cannot honour."""

import operator
from collections.abc import Mapping
from typing import Any

from streamdiag.model.errors import InputError


def whole(name: str, value: Any, least: int = 1) -> int:
    if not (hasattr(value, "__index__") and value >= least):
        raise InputError(f"{name} is {value!r:.80}. Give a whole number, {least} or more.")
    return operator.index(value)


def refuse(options: Mapping[str, Any], name: str, remedy: str, *, allowed: object = None) -> None:
    if options.get(name, allowed) is not allowed:
        raise InputError(f"The adapter cannot take {name}={options[name]!r:.80}. {remedy}")
