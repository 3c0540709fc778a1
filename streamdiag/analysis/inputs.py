"""Choose the draws to summarise."""

import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from streamdiag.analysis.result import Summary
from streamdiag.analysis.sources import as_draws
from streamdiag.model.draws import Draws
from streamdiag.model.errors import InputError
from streamdiag.model.names import is_parameter
from streamdiag.model.rule import Rule
from streamdiag.model.spec import RunSpec
from streamdiag.model.text import listing
from streamdiag.tracking.look import find_transient


def summary(
    draws: Any,
    names: Iterable[str] | None = None,
    *,
    burn_in: int | str = "auto",
    all: bool = False,
    rule: Rule | None = None,
    geweke_fractions: tuple[float, float] = (0.1, 0.5),
) -> Summary:
    """Diagnose finished draws; with `all`, by the classical tests too.

    `draws` is a (chains, draws, parameters) array, a dict of (chains, draws, ...) arrays, an ArviZ
    tree, a `Run`, or the paths of a sampler's files. `burn_in="auto"` drops only a clear transient,
    and takes a stored run's range from its verdict. `rule` sets the judgement's thresholds and, by
    `only` and `ignore`, the parameters.
    """
    first, last = geweke_fractions
    if not (first > 0 and last > 0 and first + last <= 1):
        raise InputError(
            f"Geweke's fractions are {first} and {last}. Each must be above 0, and together at "
            "most 1, as 0.1 and 0.5 are."
        )
    named = _watched(as_draws(draws, names), rule)
    start, stop, why = kept_range(named, burn_in)
    kept = replace(named, values=named.values[:, :stop])
    return Summary(kept, start, why, rule or Rule(), all, (first, last))


def _watched(draws: Draws, rule: Rule | None) -> Draws:
    if not any(map(is_parameter, draws.names)):
        raise InputError(
            f"There are only sampler statistics ({listing(draws.names)}). Add a parameter."
        )
    if rule is None:
        return draws
    spec = RunSpec.checked(draws.names, rule, draws.groups, name="_", chains=len(draws.values))
    dropped = set(spec.parameters.tolist()) - set(spec.watched.tolist())
    if not dropped:
        return draws
    kept = [column for column in range(len(draws.names)) if column not in dropped]
    names = tuple(draws.names[column] for column in kept)
    return replace(draws, values=draws.values[:, :, kept], names=names)


def kept_range(draws: Draws, burn_in: int | str) -> tuple[int, int, str]:
    """The range [start, stop) of each chain that a burn-in setting means, and why."""
    length = draws.values.shape[1]
    if burn_in == "auto":
        if draws.verdict is not None:
            return draws.verdict.burn_in, draws.verdict.draws, "the verdict's range"
        start = find_transient(draws)
        return start, length, "a clear transient is dropped" if start else ""
    try:
        start = int(burn_in) if isinstance(burn_in, str) else operator.index(burn_in)
    except (TypeError, ValueError):
        start = -1
    if not 0 <= start < max(length, 1):
        raise InputError(
            f"The burn-in is {burn_in!r}, and each chain has {length:,} draws. "
            "Give 'auto', or a smaller whole number of draws to drop."
        )
    return start, length, "as asked" if start else ""
