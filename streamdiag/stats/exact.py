"""Exact diagnostics, as the R package posterior defines them."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from streamdiag.model.draws import Array, Figures
from streamdiag.stats.compute import column_chunks, joined, kernel, parallel_map, summing_kernel
from streamdiag.stats.degenerate import is_fixed, is_rare, units_for
from streamdiag.stats.ess import Mixing, mixing
from streamdiag.stats.precision import ONE_SD, quantile_key, quantile_margin, quantile_mcse
from streamdiag.stats.ranks import Ranks, score_table
from streamdiag.stats.rhat import halves_rhat, nested_rhat

_QUANTILES = {"q2.5": 0.025, "q50": 0.5, "q97.5": 0.975}
_DIAGNOSTICS = ("rhat", "ess_bulk", "ess_tail", "ess_either_tail", "ess_mean", "mcse_mean")
_FLAGS = ("fixed", "rare")
_OF_A_QUANTILE = ("", "mcse_", "margin_")
KEYS = ("mean", "sd", *_QUANTILES, *_DIAGNOSTICS, *_FLAGS)


def diagnose(
    values: Array, groups: Sequence[int] | None = None, quantiles: Sequence[float] = ()
) -> Figures:
    """Every figure in `KEYS` for each column of (chains, draws, columns).

    `fixed` and `rare` are 0 or 1. `ess_tail` is undefined if the indicator of either tail never
    changes, while `ess_either_tail` passes over that tail. With `groups`, R-hat is nested.
    Each of `quantiles` adds the like of `q90`, `mcse_q90` and `margin_q90`, the half-width of its
    95% Monte Carlo interval. With them comes `spread`, which stands in for an infinite sd.
    """
    return Exact(values.shape[0], values.shape[1], groups, quantiles).of(values)


class Exact:
    """Diagnoses chunks of columns of one length, which share a table of normal scores."""

    def __init__(
        self,
        chains: int,
        draws: int,
        groups: Sequence[int] | None = None,
        quantiles: Sequence[float] = (),
    ) -> None:
        self._quantiles = {quantile_key(share): share for share in quantiles}
        self._chains, self._draws, self._groups = chains, draws, groups
        self._halves = (2 * chains, draws // 2)

    @cached_property
    def _table(self) -> Array:
        return score_table(math.prod(self._halves))

    def of(self, values: Array, *, with_mcse: bool = True) -> Figures:
        """As `diagnose`; the mean, sd and MCSE may be left out."""

        def of_chunk(chunk: slice) -> Figures:
            return self.of_rows(halves_first(values[..., chunk]), with_mcse=with_mcse)

        chunks = column_chunks(values.shape[2], self._chains * self._draws) or [slice(0)]
        return joined(parallel_map(of_chunk, chunks))

    def of_rows(self, rows: Array, *, with_mcse: bool) -> Figures:
        """From `halves_first`. The rows are overwritten, so the whole takes 20 bytes a value."""
        keys = [*KEYS, *(f"{kind}{q}" for q in self._quantiles for kind in _OF_A_QUANTILE)]
        keys += ["spread"] if self._quantiles else []
        figures = {key: np.full(len(rows), 0.0 if key in _FLAGS else np.nan) for key in keys}
        if not rows.size:
            return figures
        low, high = rows.min(axis=1), rows.max(axis=1)
        fixed = is_fixed(low, high)
        figures["fixed"][fixed] = 1
        for key in ("mean", *_QUANTILES, *self._quantiles):
            figures[key][fixed] = rows[fixed, 0]
        figures["sd"][fixed] = 0.0 if rows.shape[1] > 1 else np.nan
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            varies = np.isfinite(high - low) & ~fixed
            if varies.any():
                unit = units_for(np.maximum(-low, high)[varies])
                chosen = rows if varies.all() else rows[varies]
                for key, figure in self._of_varying(chosen, unit, with_mcse).items():
                    figures[key][varies] = figure
        return figures

    def _of_varying(self, rows: Array, unit: Array, with_mcse: bool) -> Figures:
        (width, half), groups = self._halves, self._groups
        scratch, figures = np.empty(rows.shape), {}
        is_nested = groups is not None and len(set(groups)) > 1 and half
        plain_rhat = self._plain_nested_rhat(rows, unit, scratch) if is_nested else 0
        if with_mcse:
            np.divide(rows[:, : width * half], unit[:, None], out=self._as_scored(scratch))
            figures["ess_mean"] = self._mixing(scratch).ess

        ranks = Ranks(rows, scratch)
        figures |= {key: ranks.quantile(share) for key, share in _QUANTILES.items()}
        figures["rare"] = is_rare(ranks.ordered).astype(np.float64)
        if with_mcse:
            figures["mean"], figures["sd"] = np.empty((2, len(rows)))
            _moments(ranks.ordered, figures["q50"], unit, figures["mean"], figures["sd"])
            figures["mcse_mean"] = figures["sd"] / np.sqrt(figures["ess_mean"])
        tails = [self._indicator_ess(ranks, rows, share) for share in (0.05, 0.95)]
        figures["ess_tail"], figures["ess_either_tail"] = np.minimum(*tails), np.fmin(*tails)
        for key, share in self._quantiles.items():
            ess, figures[key] = self._indicator_ess(ranks, rows, share), ranks.quantile(share)
            figures[f"mcse_{key}"] = quantile_mcse(ranks.ordered, share, ess)
            # No draw is above a quantile that is the greatest value, as a binary one may be.
            ess = np.where(np.isnan(ess), figures.get("ess_mean", ess), ess)
            figures[f"margin_{key}"] = quantile_margin(ranks.ordered, share, ess)
        if self._quantiles:
            figures["spread"] = (ranks.quantile(1 - ONE_SD) - ranks.quantile(ONE_SD)) / 2

        middle = ranks.middle()
        ranks.keep_first(width * half)
        series = self._as_scored(rows)
        ranks.write_scores(series, self._table)
        bulk = self._mixing(rows)
        ranks.write_folded(series, self._table, middle)
        spread = self._mixing(rows, moments_only=True)
        rhats = [halves_rhat(part.means, part.variances, half, groups) for part in (bulk, spread)]
        figures["ess_bulk"], figures["rhat"] = bulk.ess, np.maximum(np.fmax(*rhats), plain_rhat)
        return figures

    def _indicator_ess(self, ranks: Ranks, buffer: Array, share: float) -> Array:
        ranks.write_at_most(self._as_scored(buffer), ranks.quantile(share))
        return self._mixing(buffer).ess

    def _as_scored(self, buffer: Array) -> Array:
        """The start of a buffer, as rows without the middle draws."""
        count, length = len(buffer), math.prod(self._halves)
        return buffer.reshape(-1)[: count * length].reshape(count, length)

    def _mixing(self, buffer: Array, *, moments_only: bool = False) -> Mixing:
        halves = self._as_scored(buffer).reshape(len(buffer), *self._halves)
        return mixing(halves, moments_only=moments_only, overwrite=True)

    def _plain_nested_rhat(self, rows: Array, unit: Array, scratch: Array) -> Array:
        """posterior's `rhat_nested` neither ranks nor splits; ArviZ's does both. Each must pass."""
        assert self._groups
        whole, paired = scratch.reshape(len(rows), self._chains, -1), math.prod(self._halves)
        even = paired // self._chains
        whole[..., :even] = rows[:, :paired].reshape(len(rows), self._chains, even)
        whole[..., even:] = rows[:, paired:].reshape(len(rows), self._chains, self._draws - even)
        whole /= unit[:, None, None]
        moments = mixing(whole, moments_only=True, overwrite=True)
        return nested_rhat(moments.means, moments.variances, self._groups)


def halves_first(values: Array) -> Array:
    """A row a column: each chain's two halves, then the middle draws that odd lengths leave."""
    chains, draws, count = values.shape
    half = draws // 2
    source = values.transpose(2, 0, 1)
    columns = np.empty((count, chains * draws))
    halves = columns[:, : 2 * chains * half].reshape(count, chains, 2, half)
    halves[:, :, 0], halves[:, :, 1] = source[:, :, :half], source[:, :, draws - half :]
    if draws % 2:
        columns[:, 2 * chains * half :] = source[:, :, half]
    return columns


@summing_kernel
def _moments(rows: Array, centres: Array, units: Array, means: Array, sds: Array) -> None:
    """Sums are taken about the centres and in the units, to keep their digits."""
    length = rows.shape[1]
    for column in range(len(rows)):
        row, centre, scale = rows[column], centres[column], 1 / units[column]
        total = squares = 0.0
        for place in range(length):
            gap = _scaled_gap(row[place], centre, scale)
            total += gap
            squares += gap * gap
        means[column] = centre + total / length * units[column]
        sds[column] = math.sqrt((squares - total * total / length) / (length - 1)) * units[column]


@kernel
def _scaled_gap(value: float, centre: float, scale: float) -> float:
    """Apart from the sums, so that regrouping them cannot multiply out this difference."""
    return (value - centre) * scale
