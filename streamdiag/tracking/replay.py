"""The verdict that a monitor would reach on draws already made."""

from collections.abc import Hashable, Iterable

from numpy.typing import ArrayLike

from streamdiag.draws import from_array
from streamdiag.tracking.source import ArraySource
from streamdiag.tracking.tracker import Tracker
from streamdiag.wire.rule import Rule
from streamdiag.wire.spec import RunSpec
from streamdiag.wire.verdict import Verdict


def replay(
    draws: ArrayLike,
    rule: Rule | None = None,
    *,
    names: Iterable[str] | None = None,
    sequential: bool = False,
    groups: Iterable[Hashable] | None = None,
) -> Verdict:
    """Judge post-warm-up (chains, draws, parameters) as if they were arriving live.

    The verdict names the first length at which the rule passes, and says nothing of later draws.
    To judge a finished run as a whole, use `summary`.
    """
    named = from_array(draws, names)
    chains, length, _ = named.values.shape
    spec = RunSpec.checked(
        named.names, rule, groups, name="replay", chains=chains, sequential=sequential
    )
    tracker = Tracker(spec, ArraySource(named.values))
    while tracker.verdict is None:
        tracker.step([length] * chains, closed=[length])
    return tracker.verdict
