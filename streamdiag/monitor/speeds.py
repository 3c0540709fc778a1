"""Chains that make draws ten times more slowly than the others, by when their draws arrive.

A chain is timed between its own deliveries, so neither a late start nor large batches count
against it. The others are timed on the same draws, since early warm-up is slow in every chain.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

_LATEST_MARKS = 64
_MARK_GROWTH = 1.1  # of the draws, between older marks
_FEWEST_GAPS = 3
_SECONDS, _SECONDS_WITH_MANY, _MANY = 5.0, 1.5, 128  # the least time over which a chain is timed
_FIRST_BATCH = 64  # a chain that has more when first seen may have a backlog, as may the others
_BACKLOG_SECONDS = 5.0
_DELIVERY_SECONDS = 0.5
_MOST_PEERS = 16


class Mark(NamedTuple):
    time: float
    total: int  # draws, with warm-up


class Arrivals(NamedTuple):
    """When a chain's draws came: the latest deliveries, and ever fewer of the older ones."""

    older: tuple[Mark, ...] = ()
    latest: tuple[Mark, ...] = ()

    def plus(self, mark: Mark) -> Self:
        older, latest = self.older, (*self.latest, mark)
        if len(latest) > _LATEST_MARKS:
            if not older or latest[0].total >= _MARK_GROWTH * older[-1].total:
                older = (*older, latest[0])
            latest = latest[1:]
        return type(self)(older, latest)

    @property
    def marks(self) -> tuple[Mark, ...]:
        return self.older + self.latest


class Speeds(NamedTuple):
    """Draws a second of one chain, and the typical figure on the same draws, if that is more."""

    own: float
    others: float


def compared_speeds(chains: Sequence[Arrivals], chain: int, loaded_at: float) -> Speeds | None:
    """None until there is enough to go by. Any doubt is in the chain's favour."""
    if len(marks := chains[chain].latest) <= _FEWEST_GAPS:
        return None
    seconds, draws = np.diff(marks, axis=0).T
    steady = np.arange(len(seconds)) != seconds.argmax()  # one pause is no slowness
    spent, made = seconds[steady].sum(), draws[steady].sum()
    if spent < (_SECONDS_WITH_MANY if made >= _MANY else _SECONDS):
        return None
    first, span = chains[chain].marks[0], (marks[0].total, marks[-1].total)
    peers = [each for other, each in enumerate(chains) if other != chain and each.latest]
    speeds = [_speed(peer.marks, span, first, loaded_at) for peer in peers[:_MOST_PEERS]]
    ordered = sorted([own := float(made / spent), *speeds])
    return Speeds(own, max(own, ordered[len(ordered) // 2]))


def _speed(marks: tuple[Mark, ...], span: tuple[int, int], first: Mark, loaded_at: float) -> float:
    """A peer's speed on a span of draws, or 0 if unknown. `first` is the timed chain's first."""
    if marks[-1].total < span[1]:
        return 0.0
    if first.total > _FIRST_BATCH:
        marks = tuple(mark for mark in marks if mark.time >= first.time + _BACKLOG_SECONDS)
        if not marks or marks[0].total > span[0]:
            return 0.0
    elif marks[0].time >= (began := first.time - _DELIVERY_SECONDS):
        marks = (Mark(max(began, loaded_at), 0), *marks)  # the two began together
    else:
        marks = (Mark(loaded_at, 0), *marks)
    times, totals = np.transpose(marks)
    start, stop = np.interp(span, totals, times)
    return float((span[1] - span[0]) / (stop - start)) if stop > start else 0.0
