"""Exact diagnostics, as the R package posterior defines them."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from streamdiag.model.draws import Array, Figures, Indices
from streamdiag.stats.compute import (
    EVEN_VALUES,
    column_chunks,
    even_chunks,
    joined,
    kernel,
    parallel_map,
    scaled_gap,
    summing_kernel,
)
from streamdiag.stats.degenerate import is_fixed, is_rare, units_for
from streamdiag.stats.ess import Mixing, indicator_ess, mixing
from streamdiag.stats.pareto import chain_pareto_k
from streamdiag.stats.precision import ONE_SD, quantile_key, quantile_margin, quantile_mcse
from streamdiag.stats.ranks import Ranks, Scores, scores_for
from streamdiag.stats.rhat import halves_rhat, nested_rhat
from streamdiag.stats.series import SeriesReader, halves_first, series_of

QUANTILES = (0.025, 0.5, 0.975)  # that a summary always gives
HPD_SHARE = 0.95
_NEIGHBOURS = 8  # columns, which fill a cache line
_MOST_READ = 1 << 22  # values that a thread holds at once, unless one column has more
_TAILS = (0.05, 0.95)
_TINY = 1e-308  # about the least number whose reciprocal is finite
_FLAGS = ("fixed", "rare")
_OF_A_CHECK = ("rhat", "ess_bulk", "ess_tail", "ess_either_tail", *_FLAGS)
_OF_THE_MEAN = ("mean", "sd", "ess_mean", "mcse_mean")
_OF_A_SUMMARY = ("mcse_sd", "hpd_low", "hpd_high", "pareto_k")


def diagnose(
    values: Array, groups: Sequence[int] | None = None, quantiles: Sequence[float] = ()
) -> Figures:
    """Every figure of a summary, for each column of (chains, draws, columns).

    `fixed` and `rare` are 0 or 1. `ess_tail` is undefined if the indicator of either tail never
    changes, while `ess_either_tail` passes over that tail. With `groups`, R-hat is nested.
    Each of `quantiles` adds the like of `q90`, `mcse_q90` and `margin_q90`, the half-width of its
    95% Monte Carlo interval. With them comes `spread`, which stands in for an infinite sd.
    """
    chains, draws, _ = values.shape
    return Exact(chains, draws, groups, quantiles, for_summary=True).of(values)


class Exact:
    """Diagnoses chunks of columns of one length, which share their normal scores.

    Unless it is `for_summary`, it leaves out the figures that no rule judges.
    """

    def __init__(
        self,
        chains: int,
        draws: int,
        groups: Sequence[int] | None = None,
        quantiles: Sequence[float] = (),
        *,
        for_summary: bool = False,
    ) -> None:
        self._chains, self._draws, self._groups = chains, draws, groups
        self._halves, self._for_summary = (2 * chains, draws // 2), for_summary
        self._quantiles = {quantile_key(share): share for share in (*QUANTILES, *quantiles)}
        self._with_margins = [quantile_key(share) for share in quantiles]
        self._with_errors = [*self._quantiles] if for_summary else self._with_margins
        self._keys = [*_OF_THE_MEAN, *self._quantiles, *_OF_A_CHECK]
        self._keys += [f"mcse_{key}" for key in self._with_errors]
        self._keys += (
            [*(f"margin_{key}" for key in self._with_margins), "spread"] if quantiles else []
        )
        self._keys += _OF_A_SUMMARY if for_summary else []

    @cached_property
    def _scores(self) -> Scores:
        return scores_for(math.prod(self._halves))

    def of(self, values: Array, *, with_mcse: bool = True) -> Figures:
        """As `diagnose`; the mean, sd and MCSE may be left out."""
        read = partial(series_of, values)
        return self.of_columns(read, np.arange(values.shape[2]), with_mcse=with_mcse)

    def of_columns(self, read: SeriesReader, columns: Indices, *, with_mcse: bool) -> Figures:
        """As `of`. Each thread reads its own columns, a few at a time."""
        each = self._chains * self._draws

        def of_part(part: slice) -> Figures:
            rows = halves_first(read(columns[part]))
            chunks = column_chunks(len(rows), each, EVEN_VALUES) or [slice(0)]
            return joined([self._of_rows(rows[chunk], with_mcse) for chunk in chunks])

        # Neighbouring columns share cache lines and pages, so they are read together.
        at_once = max(EVEN_VALUES, min(_NEIGHBOURS * each, _MOST_READ))
        return joined(parallel_map(of_part, even_chunks(len(columns), each, at_once) or [slice(0)]))

    def _of_rows(self, rows: Array, with_mcse: bool) -> Figures:
        """From `halves_first`. The rows are overwritten, so the whole takes 20 bytes a value."""
        figures = dict(zip(self._keys, np.full((len(self._keys), len(rows)), np.nan), strict=True))
        figures |= {key: np.zeros(len(rows)) for key in _FLAGS}
        if not rows.size:
            return figures
        low, high = rows.min(axis=1), rows.max(axis=1)
        if (fixed := is_fixed(low, high)).any():
            figures["fixed"][fixed] = 1
            for key in figures.keys() & {"mean", "hpd_low", "hpd_high", *self._quantiles}:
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
        (width, half), groups, scratch = self._halves, self._groups, np.empty(rows.shape)
        is_nested = groups is not None and len(set(groups)) > 1 and half
        plain_rhat = self._plain_nested_rhat(rows, unit, scratch) if is_nested else 0
        figures = self._of_moments(rows, unit, scratch) if with_mcse else {}
        ranks = Ranks(rows, scratch)
        figures |= self._of_quantiles(rows, ranks, figures.get("ess_mean"))
        if not half:
            return figures

        middle = ranks.middle()
        ranks.keep_first(width * half)
        series = self._as_scored(rows)
        ranks.write_scores(series, self._scores)
        bulk = self._mixing(rows)
        ranks.write_folded(series, self._scores, middle)
        spread = self._mixing(rows, moments_only=True)
        rhats = [halves_rhat(part.means, part.variances, half, groups) for part in (bulk, spread)]
        figures["ess_bulk"], figures["rhat"] = bulk.ess, np.maximum(np.fmax(*rhats), plain_rhat)
        return figures

    def _of_moments(self, rows: Array, unit: Array, scratch: Array) -> Figures:
        count, (mean, spread, kurtosis) = rows.shape[1], np.empty((3, len(rows)))
        _moments(rows, unit, mean, spread, kurtosis)
        _standardise(rows, mean, spread, self._as_scored(scratch), False)
        ess, sd = self._mixing(scratch).ess, spread * math.sqrt(count / (count - 1))
        figures = {"mean": mean, "sd": sd, "ess_mean": ess, "mcse_mean": sd / np.sqrt(ess)}
        if self._for_summary:
            _standardise(rows, mean, spread, self._as_scored(scratch), True)
            figures["mcse_sd"] = spread * np.sqrt((kurtosis - 1) / self._mixing(scratch).ess / 4)
        return figures

    def _of_quantiles(self, rows: Array, ranks: Ranks, ess_mean: Array | None) -> Figures:
        shares = sorted({*_TAILS, *(self._quantiles[key] for key in self._with_errors)})
        limits = {share: ranks.quantile(share) for share in {*shares, *QUANTILES}}
        halves = rows[:, : math.prod(self._halves)].reshape(len(rows), *self._halves)
        found = indicator_ess(halves, np.array([limits[share] for share in shares]))
        ess = dict(zip(shares, found, strict=True))

        figures = {key: limits[share] for key, share in self._quantiles.items()}
        figures["rare"] = is_rare(ranks.ordered).astype(np.float64)
        tails = [ess[share] for share in _TAILS]
        figures["ess_tail"], figures["ess_either_tail"] = np.minimum(*tails), np.fmin(*tails)
        for key in self._with_errors:
            share = self._quantiles[key]
            figures[f"mcse_{key}"] = quantile_mcse(ranks.ordered, share, ess[share])
            if key in self._with_margins:
                # No draw is above a quantile that is the greatest value, as a binary one may be.
                own = ess[share]
                own = own if ess_mean is None else np.where(np.isnan(own), ess_mean, own)
                figures[f"margin_{key}"] = quantile_margin(ranks.ordered, share, own)
        if self._with_margins:
            figures["spread"] = (ranks.quantile(1 - ONE_SD) - ranks.quantile(ONE_SD)) / 2
        if self._for_summary:
            figures["hpd_low"], figures["hpd_high"] = ranks.shortest_interval(HPD_SHARE)
            figures["pareto_k"] = chain_pareto_k(ranks.ordered, figures["ess_tail"])
        return figures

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


@kernel
def _moments(rows: Array, units: Array, means: Array, spreads: Array, kurtoses: Array) -> None:
    """A spread is the sd with divisor n. Sums are centred and in units, to keep their digits."""
    for column in range(len(rows)):
        row, unit = rows[column], units[column]
        centre = row[0] + _mean_powers(row, row[0], 1 / unit)[0] * unit
        shift, square, _ = _mean_powers(row, centre, 1 / unit)
        means[column], spreads[column] = centre + shift * unit, math.sqrt(square - shift**2) * unit
        _, square, fourth = _mean_powers(row, means[column], 1 / max(spreads[column], _TINY))
        kurtoses[column] = fourth / square**2


@summing_kernel
def _mean_powers(row: Array, centre: float, scale: float) -> tuple[float, float, float]:
    """The first, second and fourth, of the scaled distances from a centre."""
    first = second = fourth = 0.0
    for place in range(len(row)):
        gap = scaled_gap(row[place], centre, scale)
        first, second, fourth = first + gap, second + gap * gap, fourth + (gap * gap) * (gap * gap)
    return first / len(row), second / len(row), fourth / len(row)


@kernel
def _standardise(rows: Array, means: Array, spreads: Array, out: Array, squared: bool) -> None:
    for column in range(len(rows)):
        row, scores = rows[column], out[column]
        mean, scale = means[column], 1 / max(spreads[column], _TINY)
        for place in range(len(scores)):
            score = (row[place] - mean) * scale
            scores[place] = score * score if squared else score
