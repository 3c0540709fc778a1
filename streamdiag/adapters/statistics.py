"""The statistics of gradient samplers: combining those of several steps, and missing ones."""

from collections.abc import Container, Mapping, Sequence
from functools import reduce
from types import ModuleType
from typing import Any

from streamdiag.model.errors import warn_caller

_COMBINED_BY = {
    "divergent__": "logical_or",
    "stepsize__": "minimum",
    "treedepth__": "maximum",
    "n_leapfrog__": "add",
}


def combined(steps: Sequence[Mapping[str, Any]], xp: ModuleType) -> dict[str, Any]:
    """Any divergence, the least step size, the deepest tree and all the leapfrog steps.

    Energy is left out: E-BFMI means nothing when other steps move the energy too.
    `xp` is numpy or jax.numpy.
    """
    return {
        column: reduce(getattr(xp, function), values)
        for column, function in _COMBINED_BY.items()
        if (values := [step[column] for step in steps if column in step])
    }


def expect_divergences(columns: Container[str]) -> None:
    """Call this for a sampler that follows gradients."""
    if "divergent__" not in columns:
        warn_caller(
            "This sampler follows gradients but reports no divergences, so the verdict cannot take "
            "them into account. If it wraps NUTS or HMC, have its step return their statistics."
        )
