"""Tests that the rows taken for one chain are not several chains, in turn or end to end."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.model.errors import InputError

_FIRST_TEST = 256  # rows; each later test has twice those of the last
_MOST_ROWS, _MOST_COLUMNS, _MOST_VALUES = 1 << 16, 128, 1 << 19
_BATCH_VALUES = 1 << 15  # tested at once, so that they stay in cache
_LEAST_PAIRS = 80  # of rows, at the longest lag
_LEAST_SHARE = 0.1  # that a lag must explain of what the lags before it leave
_ERRORS = 8  # standard errors, so that no healthy chain is refused at any lag of any column
_SHORTEST_CHAIN = 20


def cycle(column: Array) -> int | None:
    """How many labels the column goes through in turn, if it does so at least twice."""
    again = np.flatnonzero(column[1:] == column[0])
    length = int(again[0]) + 1 if len(again) else 0
    if not 2 <= length <= len(column) // 2 or len(set(column[:length])) < length:
        return None
    return length if (column[length:] == column[:-length]).all() else None


def interleaved(rows: Array) -> int | None:
    """How many chains seem to take turns in these (rows, columns); None if they look like one.

    In one chain, no row resembles a later row more than it does those between.
    """
    # Chains in turn differ from row to row, while a column that seldom moves can mislead.
    moves = np.isfinite(rows).all(axis=0) & (4 * (rows[1:] != rows[:-1]).sum(axis=0) > len(rows))
    if len(rows) < _LEAST_PAIRS + 2 or not moves.any():
        return None
    votes: Counter[int] = Counter()
    columns = rows.T[moves]
    width = max(1, _BATCH_VALUES // len(rows))
    for first in range(0, len(columns), width):
        batch = np.array([_centred_ranks(column) for column in columns[first : first + width]])
        for ranks, lag in zip(batch, _closest_lags(batch).tolist(), strict=True):
            if lag:
                votes[lag] += -1 if _is_antithetic(ranks, lag) else 1
    return next((lag for lag, count in votes.most_common(1) if count > 0), None)


def _centred_ranks(column: Array) -> Array:
    _, places, ties = np.unique(column, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(ties) - ties / 2)[places] - len(column) / 2)


def _closest_lags(series: Array) -> Indices:
    """For each series, the lag at which rows are far closer than at all shorter lags, or 0.

    Mean squared differences stand for 1 - autocorrelation, as a common drift does not blur them.
    """
    count = series.shape[1]
    lags = np.arange(1, count - _LEAST_PAIRS + 1)
    pairs, steps = count - lags, np.diff(series)

    def of_both_ends(terms: Array | Mask) -> Array:
        """For each lag, the sum of all but the last `lag` terms, plus all but the first."""
        sums = np.cumsum(terms, axis=1, dtype=np.float64)
        return np.asarray(sums[:, -2::-1][:, : len(lags)] + sums[:, -1:] - sums[:, : len(lags)])

    products = _lagged_products(series)[:, lags]
    distance = (of_both_ends(series**2) - 2 * products) / pairs
    # A long lag pairs only the two ends, where the chain may happen to be still.
    adjacent = of_both_ends(steps**2) / (2 * (pairs - 1))
    shorter = np.minimum(np.minimum.accumulate(distance, axis=1)[:, :-1], adjacent[:, 1:])
    share = 1 - np.divide(distance[:, 1:], shorter, out=np.ones_like(shorter), where=shorter > 0)
    moves = np.maximum(of_both_ends(steps != 0) / 2, 1)
    margin = share - np.maximum(_LEAST_SHARE, _ERRORS / np.sqrt(moves[:, 1:]))
    return np.where(margin.max(axis=1) > 0, lags[1 + margin.argmax(axis=1)], 0)


def _is_antithetic(series: Array, lag: int) -> bool:
    """One chain can also resemble itself at a lag, if it is negatively correlated in between."""
    if 8 * lag > len(series):
        return False
    turns = series[: len(series) // lag * lag].reshape(-1, lag)
    products = _lagged_products((turns - turns.mean(axis=0)).ravel())
    limit = max(0.4 * products[lag], 3 * products[0] / len(series) ** 0.5)
    return bool(products[1:lag].min() < -limit)


def _lagged_products(centred: Array) -> Array:
    """Their sum at each lag. `stats.autocorrelation` would load numba, which reading need not."""
    length = centred.shape[-1]
    spectrum = np.fft.rfft(centred, 2 << (length - 1).bit_length())
    return np.fft.irfft(spectrum.real**2 + spectrum.imag**2)[..., :length]


def _are_end_to_end(rows: Array, walkers: int) -> bool:
    """Whether each step starts far closer to the row before than to its own walker's last row."""
    firsts, lasts = rows[::walkers], rows[walkers - 1 : -1 : walkers]
    with np.errstate(all="ignore"):
        across, along = (abs(firsts[1:] - before).sum(axis=0) for before in (lasts, firsts[:-1]))
    is_closer = (across < 0.4 * along)[along > 0]
    return len(lasts) >= _LEAST_PAIRS and 2 * int(is_closer.sum()) > len(is_closer)


def check_walkers(source: object, rows: Array, walkers: int | None = None) -> None:
    """Refuse rows in which chains take turns, unless they are the `walkers` already known."""
    rows = rows[:_MOST_ROWS, :: math.ceil(rows.shape[1] / _MOST_COLUMNS)]
    if walkers and _are_end_to_end(rows, walkers):
        raise InputError(
            f"The rows of {source} are not {walkers:,} walkers in turn, since each row follows on "
            "from the one before. Give --walkers 1 to read walkers that are joined end to end as "
            "one chain, or add a column named walker."
        )
    if (found := interleaved(rows)) and (walkers or 1) % found:
        if np.array_equal(rows[found:], rows[:-found]):
            raise InputError(
                f"{source} repeats the same {found:,} rows again. Delete the copies, or give "
                f"--walkers {found} if they are walkers that never move."
            )
        raise InputError(
            f"{source} seems to hold {found:,} interleaved chains"
            f"{f', not {walkers:,}' if walkers else ''}: a row resembles the one {found:,} rows "
            f"later far more than those between. Give --walkers {found} for the walkers of an "
            "ensemble, --chain-column NAME if a column labels the chains, or --walkers 1 if it is "
            "one chain."
        )


class OneChainTest:
    """Takes a chain's rows in any batches, and tests them at fixed counts."""

    def __init__(
        self, path: Path, drawn: Sequence[int], labels: Mapping[int, str], walkers: int | None
    ) -> None:
        """`drawn` are the columns of draws, and `labels` names those that could label chains."""
        self._path, self._labels, self._walkers = path, labels, walkers
        self._text = set(labels) - set(drawn)
        self._drawn = list(drawn[:: math.ceil(len(drawn) / _MOST_COLUMNS)])
        self._cycling = list(labels)[:_MOST_COLUMNS]
        self._most = min(_MOST_ROWS, _MOST_VALUES // len(self._drawn))
        self._first: list[Array] = []  # the rows that are tested
        self._count, self._due = 0, _FIRST_TEST
        # For each column that has never gone back to a value: where each of its values starts.
        self._starts: dict[int, dict[float, int]] = {column: {} for column in labels}

    def add(self, rows: Array) -> None:
        if self._count < self._most:
            self._first.append(rows[: self._most - self._count, self._drawn + self._cycling])
        if self._starts and len(rows):
            self._follow_stretches(rows)
        self._count += len(rows)
        while self._due <= min(self._count, self._most):
            self._test_turns(self._due)
            self._due *= 2

    def check(self) -> None:
        """Test all the rows so far."""
        for column, starts in self._starts.items():
            lengths = np.diff([*starts.values(), self._count])
            if _look_like_chains(lengths, is_text=column in self._text):
                raise self._labels_error(column, f"{len(lengths):,} stretches", int(lengths[0]))
        if self._count:
            self._test_turns(self._count)

    def _test_turns(self, count: int) -> None:
        rows, labels = np.hsplit(np.concatenate(self._first)[:count], [len(self._drawn)])
        for column, values in zip(self._cycling, labels.T, strict=True):
            if len(values) >= _SHORTEST_CHAIN and (length := cycle(values)):
                raise self._labels_error(column, f"{length:,} sets in turn", length)
        check_walkers(self._path, rows, self._walkers)

    def _follow_stretches(self, rows: Array) -> None:
        for column, starts in list(self._starts.items()):
            values = rows[:, column]
            for place in np.flatnonzero(
                values != np.r_[next(reversed(starts), np.nan), values[:-1]]
            ):
                value, start = values[place], self._count + int(place)
                if value in starts or start - next(reversed(starts.values()), -2) < 2:
                    del self._starts[column]
                    break
                starts[value] = start

    def _labels_error(self, column: int, parts: str, walkers: int) -> InputError:
        label = self._labels[column]
        return InputError(
            f"The column {label} splits the rows of {self._path} into {parts}, so they may be "
            f"several chains. Give --chain-column {shlex.quote(label)} if it labels the chains, "
            f"--walkers {walkers} if each step of an ensemble takes that many rows, or "
            "--walkers 1 if it is one chain."
        )


def _look_like_chains(lengths: Array, *, is_text: bool) -> bool:
    """Whether stretches are about equally long, unlike those of a parameter that seldom moves."""
    if len(lengths) < 2:
        return False
    whole = lengths if len(lengths) == 2 else lengths[:-1]  # the last chain may be unfinished
    if whole.min() < _SHORTEST_CHAIN:
        return len(whole) >= _SHORTEST_CHAIN and bool(whole.min() == whole.max())
    return bool(whole.max() <= whole.min() * (2 if is_text or len(lengths) > 2 else 1.02))
