"""`result, verdict = streamdiag.adapters.NAME.sample(...)` samples until the rule passes."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamdiag.adapters import blackjax, cmdstan, emcee, numpyro, nutpie, pymc

__all__ = ["blackjax", "cmdstan", "emcee", "numpyro", "nutpie", "pymc"]


def __getattr__(name: str) -> ModuleType:
    """An adapter imports its sampler, so each is loaded on first use."""
    if name not in __all__:
        raise AttributeError(f"There is no adapter {name!r}. Choose from {', '.join(__all__)}.")
    return import_module(f"{__name__}.{name}")
