"""Clear errors for arguments that an adapter cannot honour."""

from collections.abc import Mapping
from typing import Any

from streamdiag.model.errors import InputError


def refuse(options: Mapping[str, Any], name: str, remedy: str, *, allowed: object = None) -> None:
    if options.get(name, allowed) is not allowed:
        raise InputError(f"The adapter cannot take {name}={options[name]!r:.80}. {remedy}")
