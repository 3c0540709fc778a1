"""Exact diagnostics, as the R package posterior defines them."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from streamdiag.model.draws import Array, Figures
from streamdiag.stats.compute import column_chunks, joined, parallel_map
from streamdiag.stats.degenerate import is_fixed, is_rare, units_for
from streamdiag.stats.ess import mixing
from streamdiag.stats.ranks import normal_scores, quantile, rank
from streamdiag.stats.rhat import halves_rhat, nested_rhat

_QUANTILES = {"q2.5": 0.025, "q50": 0.5, "q97.5": 0.975}
_DIAGNOSTICS = ("rhat", "ess_bulk", "ess_tail", "ess_either_tail", "ess_mean", "mcse_mean")
_FLAGS = ("fixed", "rare")
KEYS = ("mean", "sd", *_QUANTILES, *_DIAGNOSTICS, *_FLAGS)


def diagnose(values: Array, groups: Sequence[int] | None = None) -> Figures:
    """Every figure in `KEYS` for each column of (chains, draws, columns).

    `fixed` and `rare` are 0 or 1. `ess_tail` is undefined if the indicator of either tail never
    changes, while `ess_either_tail` passes over that tail. With `groups`, R-hat is nested.
    """
    return Exact(values.shape[0], values.shape[1], groups).of(values)


class Exact:
    """Diagnoses chunks of columns of one length, which share a table of normal scores."""

    def __init__(self, chains: int, draws: int, groups: Sequence[int] | None = None) -> None:
        self._halves = (2 * chains, draws // 2)
        self._groups = groups

    @cached_property
    def _table(self) -> Array:
        return normal_scores(math.prod(self._halves))

    def of(self, values: Array, *, with_mcse: bool = True) -> Figures:
        """As `diagnose`; the mean, sd and MCSE may be left out."""
        chains, draws, count = values.shape
        chunks = column_chunks(count, chains * draws) or [slice(0)]
        return joined(parallel_map(lambda c: self._of_chunk(values[..., c], with_mcse), chunks))

    def _of_chunk(self, values: Array, with_mcse: bool) -> Figures:
        chains, draws, count = values.shape
        figures = {key: np.full(count, 0.0 if key in _FLAGS else np.nan) for key in KEYS}
        if not (draws and count):
            return figures
        columns = _halves_first(values)
        low, high = columns.min(axis=1), columns.max(axis=1)
        fixed = is_fixed(low, high)
        figures["fixed"][fixed] = 1
        for key in ("mean", *_QUANTILES):
            figures[key][fixed] = columns[fixed, 0]
        figures["sd"][fixed] = 0.0 if chains * draws > 1 else np.nan
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            varies = np.isfinite(high - low) & ~fixed
            if varies.any():
                chosen = columns if varies.all() else columns[varies]
                for key, figure in self._of_varying(chosen, with_mcse).items():
                    figures[key][varies] = figure
        return figures

    def _of_varying(self, columns: Array, with_mcse: bool) -> Figures:
        width, half = self._halves
        shape = (len(columns), width, half)
        ordered, scores, folded = rank(columns, self._table)
        figures = {key: quantile(ordered, share) for key, share in _QUANTILES.items()}
        figures["rare"] = is_rare(ordered).astype(np.float64)
        halves = columns[:, : width * half].reshape(shape)
        unit = units_for(np.maximum(-ordered[:, :1], ordered[:, -1:]))
        scaled = columns if (unit == 1).all() else columns / unit
        scaled_halves = scaled[:, : width * half].reshape(shape)

        bulk = mixing(scores.reshape(shape))
        spread = mixing(folded.reshape(shape), moments_only=True)
        figures["ess_bulk"] = bulk.ess
        figures["rhat"] = np.fmax(
            halves_rhat(bulk.means, bulk.variances, half, self._groups),
            halves_rhat(spread.means, spread.variances, half, self._groups),
        )
        if self._groups is not None and len(set(self._groups)) > 1 and half:
            plain = _plain_nested_rhat(scaled_halves, scaled[:, width * half :], self._groups)
            figures["rhat"] = np.maximum(figures["rhat"], plain)

        indicator, tails = scores.reshape(shape), []
        for share in (0.05, 0.95):
            np.less_equal(halves, quantile(ordered, share)[:, None, None], out=indicator)
            tails.append(mixing(indicator).ess)
        figures["ess_tail"], figures["ess_either_tail"] = np.minimum(*tails), np.fmin(*tails)

        if with_mcse:
            median = figures["q50"]
            ordered -= median[:, None]
            if scaled is not columns:
                ordered /= unit
            shift = ordered.mean(axis=1)
            squares = np.einsum("ij,ij->i", ordered, ordered) - ordered.shape[1] * shift**2
            figures["mean"] = median + shift * unit[:, 0]
            figures["sd"] = np.sqrt(squares / (ordered.shape[1] - 1)) * unit[:, 0]
            figures["ess_mean"] = mixing(scaled_halves).ess
            figures["mcse_mean"] = figures["sd"] / np.sqrt(figures["ess_mean"])
        return figures


def _halves_first(values: Array) -> Array:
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


def _plain_nested_rhat(halves: Array, middles: Array, groups: Sequence[int]) -> Array:
    """posterior's `rhat_nested` neither ranks nor splits; ArviZ's does both. A stop meets each."""
    whole = halves.reshape(len(halves), len(groups), -1)
    if middles.size:
        whole = np.concatenate([whole, middles[:, :, None]], axis=2)
    moments = mixing(whole, moments_only=True)
    return nested_rhat(moments.means, moments.variances, groups)
