"""Live MCMC diagnostics that stop your samplers when the draws are good enough."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamdiag.analysis.summary import Summary, summary
    from streamdiag.client.chain import Chain
    from streamdiag.client.run import Run, open, start
    from streamdiag.model.errors import (
        AbandonedError,
        InputError,
        MonitorError,
        StreamdiagError,
        UndeliveredError,
    )
    from streamdiag.model.finding import Finding
    from streamdiag.model.rule import Rule
    from streamdiag.model.verdict import Blocker, Verdict
    from streamdiag.tracking.tracker import replay

__all__ = [
    "AbandonedError",
    "Blocker",
    "Chain",
    "Finding",
    "InputError",
    "MonitorError",
    "Rule",
    "Run",
    "StreamdiagError",
    "Summary",
    "UndeliveredError",
    "Verdict",
    "open",
    "replay",
    "start",
    "summary",
]

# Loaded on first use, so that a process which only pushes draws never imports numba or scipy.
_EXPORTS = {
    "client.chain": ("Chain",),
    "client.run": ("Run", "open", "start"),
    "model.errors": (
        "AbandonedError",
        "InputError",
        "MonitorError",
        "StreamdiagError",
        "UndeliveredError",
    ),
    "analysis.summary": ("Summary", "summary"),
    "tracking.tracker": ("replay",),
    "model.finding": ("Finding",),
    "model.rule": ("Rule",),
    "model.verdict": ("Blocker", "Verdict"),
}
_SUBMODULES = ("adapters", "lineup")


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, "__version__"]
