"""Each chain's latest draws, in warm-up or after, and the chains that are stuck or slow in them.

The rule sees only the draws after warm-up that all chains have. This looks at chains of any
lengths, reads a fixed number of draws from each, and plays no part in a verdict.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.finding import Finding
from streamdiag.model.names import log_density
from streamdiag.model.spec import DrawSpec
from streamdiag.model.verdict import Blocker
from streamdiag.stats.degenerate import is_fixed
from streamdiag.tracking import faults
from streamdiag.tracking.diagnosis import EARLIEST
from streamdiag.tracking.draws_so_far import thinned
from streamdiag.tracking.sampler_findings import TIMES_OFF, many_steps, odd_step_size

_WINDOW = 128  # draws; never more than the later half of a chain
_FEWEST_COMPARED = 32
_SCREENED_COLUMNS = 16
_CONFIRMING_VALUES = 1 << 18
_MOST_PEERS = 16
_MOST_SUSPECTS = 8
_TIMES_THROUGHOUT, _PARTS = 3, 8  # a slow chain is this many times off in each part of a window
_SCANNED_DRAWS = 1 << 18  # at once
_FREE_MOVES = 0.1  # of draws; at this rate a window without a move is a chance in a million
_TUNED_BY = 1024  # draws; until then a Metropolis proposal may be far too wide in every chain
_MEANS = {"steps": "n_leapfrog__", "tree_depth": "treedepth__", "acceptance": "accept_stat__"}

Reader = Callable[[int, bool, range, Indices], Array]  # chain, warm-up, draws, columns


class Length(NamedTuple):
    """How many draws a chain has in warm-up, and after."""

    warmup: int
    draws: int

    def of(self, warmup: bool) -> int:
        return self.warmup if warmup else self.draws

    def latest(self, fewest: int) -> Window:
        """The latest draws; those of warm-up until `fewest` have followed it."""
        warmup = self.draws < fewest and self.warmup > 0
        stop = self.of(warmup)
        return Window(warmup, range(max(stop // 2, stop - _WINDOW), stop))


class Window(NamedTuple):
    warmup: bool
    draws: range


class ChainReader:
    """Reads a run's chains again and again, and remembers what need not be read twice."""

    def __init__(self, spec: DrawSpec, read: Reader) -> None:
        self._spec, self._read = spec, read
        self._density = log_density(spec.names)
        columns = {key: spec.statistic(name) for key, name in _MEANS.items()}
        columns["step_size"] = spec.statistic("stepsize__")
        columns["log_density"] = self._density[0] if self._density else None
        self._statistics = {key: column for key, column in columns.items() if column is not None}
        screened = spec.watched[np.array(thinned(range(len(spec.watched)), _SCREENED_COLUMNS))]
        self._columns = np.array([*self._statistics.values(), *screened], np.intp)
        self._summaries: dict[int, tuple[Window, dict[str, float]]] = {}  # the last of each chain
        self._diverged: dict[tuple[int, bool], tuple[int, int]] = {}  # draws scanned, and count

    def figures(self, chain: int, length: Length, *, finished: bool = False) -> dict[str, float]:
        """By the fields of `ChainStatus`. The verdict's range has a finished run's divergences."""
        if not any(length):
            return {}
        figures = dict(self._summary(chain, length.latest(1)))
        figures.setdefault("acceptance", figures.pop("moves"))
        if (column := self._spec.statistic("divergent__")) is not None:
            figures["warmup_divergences"] = self._divergences(chain, True, length.warmup, column)
            if not finished:
                figures["divergences"] = self._divergences(chain, False, length.draws, column)
        return figures

    def findings(self, lengths: Sequence[Length]) -> list[Finding]:
        """Stuck chains, and among the others those with a small step size or many steps."""
        windows = {
            chain: window
            for chain, length in enumerate(lengths)
            if (window := length.latest(_FEWEST_COMPARED)).draws.stop >= _FEWEST_COMPARED
        }
        stuck = [c for c, window in windows.items() if self._is_stuck(c, window, lengths)]
        moving = {chain: window for chain, window in windows.items() if chain not in stuck}
        slow = self._slow("step_size", odd_step_size, moving, lengths)
        slow = slow or self._slow("steps", many_steps, moving, lengths)
        blockers = [_stuck(chain, windows[chain]) for chain in stuck]
        return faults.findings(self._spec, blockers) + ([slow] if slow else [])

    @np.errstate(invalid="ignore", over="ignore")
    def _summary(self, chain: int, window: Window) -> dict[str, float]:
        if chain in self._summaries and self._summaries[chain][0] == window:
            return self._summaries[chain][1]
        values = self._read(chain, *window, self._columns)
        columns = zip(self._statistics, values.T, strict=False)
        figures = {key: float(_typical(key, series)) for key, series in columns}
        if self._density:
            figures["log_density"] *= self._density[1]
        moves = _moves(values[:, len(self._statistics) :])
        figures["moves"] = float(moves.mean()) if len(moves) else math.nan
        self._summaries[chain] = window, figures
        return figures

    def _divergences(self, chain: int, warmup: bool, length: int, column: int) -> int:
        scanned, count = self._diverged.get((chain, warmup), (0, 0))
        for start in range(scanned, length, _SCANNED_DRAWS):
            draws = range(start, min(start + _SCANNED_DRAWS, length))
            count += int((self._read(chain, warmup, draws, np.array([column])) > 0).sum())
        self._diverged[chain, warmup] = length, count
        return count

    def _is_stuck(self, chain: int, window: Window, lengths: Sequence[Length]) -> bool:
        spec, length = self._spec, window.draws.stop
        is_adaptive = window.warmup and "step_size" in self._statistics
        if length < (EARLIEST // 2 if is_adaptive else EARLIEST):
            return False
        if self._summary(chain, window)["moves"]:
            return False
        # After warm-up, the rule's test: all of the later half.
        span = window.draws if window.warmup else range(length // 2, length)
        sample = thinned(span, max(2, _CONFIRMING_VALUES // len(spec.watched)))
        values = self._read(chain, window.warmup, sample, spec.watched)
        if _moves(values).any() or not np.isfinite(values).any():
            return False
        if is_adaptive or not window.warmup or length >= _TUNED_BY or spec.chains == 1:
            return True
        peers = _peers(range(len(lengths)), [chain], window, lengths)
        rates = [rate for peer in peers if (rate := self._summary(peer, window)["moves"])]
        return bool(rates and min(rates) >= _FREE_MOVES)

    def _slow(
        self,
        key: str,
        find: Callable[[Array], Finding | None],
        windows: dict[int, Window],
        lengths: Sequence[Length],
    ) -> Finding | None:
        """Chains that lag now, and also lag what the others did at the same stage."""
        if key not in self._statistics:
            return None
        latest = np.full(len(lengths), np.nan)
        latest[[*windows]] = [self._summary(*pair)[key] for pair in windows.items()]
        if not (found := find(latest)):
            return None
        confirmed = {
            chain
            for chain in found.chains[:_MOST_SUSPECTS]
            if self._lags(
                key, chain, _peers(windows, found.chains, windows[chain], lengths), windows[chain]
            )
        }
        # Leaving chains out moves the typical figure, which can make another seem to lag.
        while found and (cleared := set(found.chains) - confirmed):
            latest[[*cleared]] = np.nan
            found = find(latest)
        return found

    @np.errstate(invalid="ignore", divide="ignore")
    def _lags(self, key: str, chain: int, peers: list[int], window: Window) -> bool:
        """By a margin that is wider early in warm-up, and in every part of the window.

        A metric that is estimated during a transient slows a healthy chain until the next one.
        """
        if not peers:
            return False
        column = np.array([self._statistics[key]])
        series = np.array([self._read(each, *window, column)[:, 0] for each in (chain, *peers)])

        def times_slower(part: Array) -> float:
            own, *others = _typical(key, part)
            return float(np.median(others) / own if key == "step_size" else own / np.median(others))

        earliness = max(1, EARLIEST / window.draws.stop) if window.warmup else 1
        return times_slower(series) >= TIMES_OFF * earliness**2 and all(
            times_slower(part) >= _TIMES_THROUGHOUT for part in np.array_split(series, _PARTS, 1)
        )


def _typical(key: str, series: Array) -> Array:
    """Along the last axis. Adaptation swings the step size over orders of magnitude."""
    return np.asarray(np.median(series, axis=-1) if key == "step_size" else series.mean(axis=-1))


def _peers(
    chains: Iterable[int], suspects: list[int], window: Window, lengths: Sequence[Length]
) -> list[int]:
    """A few other chains that have the window's draws."""
    others = set(chains).difference(suspects)
    ready = (c for c in sorted(others) if lengths[c].of(window.warmup) >= window.draws.stop)
    return [*ready][:_MOST_PEERS]


def _moves(values: Array) -> Array:
    """Whether each draw after the first differs from the one before. NaN is no move."""
    low, high = np.minimum(values[:-1], values[1:]), np.maximum(values[:-1], values[1:])
    return np.asarray(((low < high) & ~is_fixed(low, high)).any(axis=1))


def _stuck(chain: int, window: Window) -> Blocker:
    draws = f"{len(window.draws):,} {'warm-up ' if window.warmup else ''}draws"
    message = f"Chain {chain} is stuck: no watched parameter has changed in its last {draws}."
    return Blocker(condition="stuck", chain=chain, message=message)
