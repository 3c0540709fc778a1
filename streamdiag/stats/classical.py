"""The classical diagnostics of whole chains, as coda defines them."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import gamma, kv

from streamdiag.model.draws import Array, Figures, Indices, Mask
from streamdiag.stats.autocorrelation import autocorrelation, autocovariance
from streamdiag.stats.compute import EVEN_VALUES, column_chunks, joined, kernel, parallel_map
from streamdiag.stats.degenerate import is_fixed, units_for
from streamdiag.stats.rhat import psrf
from streamdiag.stats.series import series_of


def spectrum_at_zero(series: Array) -> Array:
    """Along the last axis; divided by the length, it is the variance of the series' mean."""
    length = series.shape[-1]
    if length < 3:
        return np.full(series.shape[:-1], np.nan)
    highest = min(length - 1, int(10 * math.log10(length)))
    rows = series.reshape(-1, length)
    covariance = np.ascontiguousarray(autocovariance(rows, highest).T)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        innovation, totals = _yule_walker(covariance / covariance[0])
        criterion = length * np.log(innovation) + 2 * np.arange(highest + 1)[:, None]
        order = np.nan_to_num(criterion, nan=np.inf).argmin(axis=0)
        chosen = order, np.arange(len(rows))
        variance = covariance[0] * innovation[chosen] * length / (length - order - 1)
        density = variance / (1 - totals[chosen]) ** 2
    density[~np.isfinite(density)] = np.nan
    density[is_fixed(rows.min(axis=1), rows.max(axis=1))] = 0
    return np.reshape(density, series.shape[:-1])


def _yule_walker(correlation: Array) -> tuple[Array, Array]:
    """Levinson's recursion: each order's share of unexplained variance and sum of coefficients."""
    innovation, totals = np.ones_like(correlation), np.zeros_like(correlation)
    _levinson(correlation, innovation, totals)
    return innovation, totals


@kernel
def _levinson(correlation: Array, innovation: Array, totals: Array) -> None:
    now, before = np.zeros(len(correlation)), np.zeros(len(correlation))
    for series in range(correlation.shape[1]):
        for order in range(1, len(correlation)):
            unexplained = correlation[order, series]
            for lag in range(1, order):
                before[lag] = now[lag]
                unexplained -= now[lag] * correlation[order - lag, series]
            partial = now[order] = unexplained / innovation[order - 1, series]
            for lag in range(1, order):
                now[lag] -= partial * before[order - lag]
            innovation[order, series] = innovation[order - 1, series] * (1 - partial**2)
            totals[order, series] = totals[order - 1, series] * (1 - partial) + partial


LEVEL, CRITICAL = 0.05, 1.96  # of a test, and its two-sided z


def geweke(series: Array, first: float = 0.1, last: float = 0.5) -> Array:
    """z along the last axis, for the `first` share of the draws against the `last`."""
    length = series.shape[-1]
    if length < 3:
        return np.full(series.shape[:-1], np.nan)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        early = series[..., : math.ceil(1 + first * (length - 1))]
        late = series[..., math.floor(length - last * (length - 1)) - 1 :]
        # Means are taken about one draw, to keep their digits at a large offset.
        origin = series[..., -1:]
        gap = (early - origin).mean(axis=-1) - (late - origin).mean(axis=-1)
        variance = sum(spectrum_at_zero(part) / part.shape[-1] for part in (early, late))
        return np.asarray(gap / np.sqrt(variance))


def geweke_by_start(
    series: Array, first: float = 0.1, last: float = 0.5, points: int = 20
) -> tuple[Indices, Array]:
    """How many draws are dropped, up to half, and z after each drop along a new last axis."""
    series = series / units_for(np.abs(series).max(axis=-1, keepdims=True, initial=0))
    starts = np.unique(np.ceil(np.linspace(0, max(series.shape[-1] - 1, 0) / 2, points)))
    dropped = starts.astype(np.intp)
    return dropped, np.stack([geweke(series[..., n:], first, last) for n in dropped], axis=-1)


_WIDEST_HALFWIDTH = 0.1  # as a share of the mean
_CERTAIN = 8.0  # beyond this statistic the p-value is under 1e-16


class Heidelberger(NamedTuple):
    """Flags are 1 or 0. Anything undefined is NaN."""

    stationary: Array
    start: Array  # the first draw kept, counted from 1
    p: Array
    halfwidth: Array  # of the 95% interval for the mean of the kept draws
    halfwidth_ok: Array  # within a tenth of that mean


def heidelberger(series: Array) -> Heidelberger:
    """Along the last axis: drop tenths, up to half, until the rest passes Cramer-von Mises."""
    length = series.shape[-1]
    result = Heidelberger(*np.full((5, int(np.prod(series.shape[:-1]))), np.nan))
    if length >= 4:
        _drop_until_stationary(series.reshape(-1, length), result)
    return Heidelberger(*(figure.reshape(series.shape[:-1]) for figure in result))


def _drop_until_stationary(rows: Array, result: Heidelberger) -> None:
    length = rows.shape[1]
    density = spectrum_at_zero(rows[:, (length - 1) // 2 :])
    undecided = np.flatnonzero((density > 0) & np.isfinite(rows).all(axis=1))
    result.stationary[undecided] = 0
    for tenths in range(5):
        if 10 + tenths * length > 5 * length or not len(undecided):
            break
        dropped = -(-tenths * length // 10)
        kept, count = rows[undecided, dropped:], length - dropped
        centred = kept - kept[:, :1]
        centred -= centred.mean(axis=1, keepdims=True)
        bridge = np.cumsum(centred, axis=1, out=centred)
        statistic = np.einsum("ij,ij->i", bridge, bridge) / density[undecided] / count**2
        result.p[undecided] = cramer_von_mises_tail(statistic)
        passes = result.p[undecided] > LEVEL
        passed, kept = undecided[passes], kept[passes]
        halfwidth = CRITICAL * np.sqrt(spectrum_at_zero(kept) / count)
        result.stationary[passed] = 1
        result.start[passed] = dropped + 1
        result.halfwidth[passed] = halfwidth
        result.halfwidth_ok[passed] = halfwidth <= _WIDEST_HALFWIDTH * np.abs(kept.mean(axis=1))
        undecided = undecided[~passes]


def cramer_von_mises_tail(statistic: Array) -> Array:
    """The limiting upper tail, by the series of Anderson and Darling (1952)."""
    bounded = np.clip(statistic, 1e-3, _CERTAIN)[:, None]
    terms = np.arange(14)
    weights = gamma(terms + 0.5) / gamma(terms + 1) * np.sqrt(4 * terms + 1) / np.pi**1.5
    argument = (4 * terms + 1) ** 2 / (16 * bounded)
    bessel = np.zeros_like(argument)
    matters = argument < 20
    bessel[matters] = np.exp(-argument[matters]) * kv(0.25, argument[matters])
    tail = 1 - (weights * bessel / np.sqrt(bounded)).sum(axis=1)
    return np.where(statistic >= _CERTAIN, 0.0, np.where(np.isnan(statistic), np.nan, tail.clip(0)))


QUANTILE = 0.025
ACCURACY = 0.005
_SETTLED = 0.001
_Z = 1.959963984540054  # the accuracy holds with probability 0.95
MINIMUM = math.ceil(QUANTILE * (1 - QUANTILE) * (_Z / ACCURACY) ** 2)


class Raftery(NamedTuple):
    burn_in: Array
    total: Array
    minimum: Array  # what independent draws would need
    dependence: Array  # total / minimum


def raftery(series: Array) -> Raftery:
    """Along the last axis. All is NaN for a chain shorter than `MINIMUM`."""
    length = series.shape[-1]
    burn_in, total = np.full((2, int(np.prod(series.shape[:-1]))), np.nan)
    if length >= MINIMUM:
        rows = series.reshape(-1, length)
        place = math.floor(1 + (length - 1) * QUANTILE) - 1
        below = rows <= np.partition(rows, place, axis=1)[:, place, None]
        undecided = np.flatnonzero(np.isfinite(rows).all(axis=1) & ~below.all(axis=1))
        for thin in range(1, length // 4):
            if not len(undecided):
                break
            thinned = below[undecided, ::thin]
            markov = _is_first_order(thinned)
            found, undecided = undecided[markov], undecided[~markov]
            burn_in[found], total[found] = thin * _lengths(thinned[markov])
    burn_in[~np.isfinite(total)] = total[~np.isfinite(total)] = np.nan
    minimum = np.where(np.isnan(total), np.nan, MINIMUM)
    figures = (burn_in, total, minimum, total / MINIMUM)
    return Raftery(*(figure.reshape(series.shape[:-1]) for figure in figures))


def _patterns(flags: Mask, span: int) -> Array:
    """How often each run of `span` flags occurs: (rows, 2, ..., 2), earliest flag first."""
    count = flags.shape[1] - span + 1
    codes = np.zeros((len(flags), count), np.uint8)
    for offset in range(span):
        codes += codes + flags[:, offset : offset + count]
    counts = [np.count_nonzero(codes == code, axis=1) for code in range(2**span)]
    return np.stack(counts, axis=1).astype(np.float64).reshape(-1, *[2] * span)


def _is_first_order(flags: Mask) -> Mask:
    """Whether BIC prefers a first-order Markov chain to a second-order one."""
    counts = _patterns(flags, 3)
    with np.errstate(invalid="ignore", divide="ignore"):
        fitted = counts.sum(axis=3, keepdims=True) * counts.sum(axis=1, keepdims=True)
        fitted /= counts.sum(axis=(1, 3), keepdims=True)
        deviance = 2 * np.nansum(counts * np.log(counts / fitted), axis=(1, 2, 3))
    return np.asarray(deviance < 2 * math.log(flags.shape[1] - 2))


def _lengths(flags: Mask) -> Array:
    """The burn-in and the whole run, in steps of this two-state chain."""
    counts = _patterns(flags, 2)
    with np.errstate(invalid="ignore", divide="ignore"):
        enter = counts[:, 0, 1] / counts[:, 0].sum(axis=1)
        leave = counts[:, 1, 0] / counts[:, 1].sum(axis=1)
        rate = enter + leave
        burn_in = np.ceil(
            np.log(_SETTLED * rate / np.maximum(enter, leave)) / np.log(np.abs(1 - rate))
        )
        kept = np.ceil((2 - rate) * enter * leave / rate**3 * (_Z / ACCURACY) ** 2)
    return np.array([burn_in, burn_in + kept])


class Dic(NamedTuple):
    mean_deviance: float
    pV: float  # half the variance of the deviance
    dic: float


@np.errstate(over="ignore", invalid="ignore")
def dic(deviance: Array) -> Dic:
    """From the deviance at each draw, pooled over chains."""
    if deviance.size < 2 or not np.isfinite(deviance).all():
        return Dic(np.nan, np.nan, np.nan)
    mean, penalty = float(deviance.mean()), float(deviance.var(ddof=1) / 2)
    return Dic(mean, penalty, mean + penalty)


LAGS = (1, 5, 10, 50)


def classical_figures(values: Array, columns: Indices, fractions: tuple[float, float]) -> Figures:
    """Figures with an axis of `columns`, which vary and are finite, and for some one of chains."""
    chains, draws, _ = values.shape

    def of(chunk: slice) -> Figures:
        series = series_of(values, columns[chunk])
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            return _figures(series if len(series) else np.empty((0, chains, 4)), fractions)

    chunks = column_chunks(len(columns), chains * draws, EVEN_VALUES) or [slice(0)]
    return joined(parallel_map(of, chunks), axis=0)


def _figures(series: Array, fractions: tuple[float, float]) -> Figures:
    _, chains, draws = series.shape
    unit = units_for(np.abs(series).max(axis=(1, 2), initial=0))
    series = series / unit[:, None, None]
    centred = series - series[:, :1, :1]
    means = centred.mean(axis=2)
    squares = ((centred - means[..., None]) ** 2).sum(axis=2)
    variances = squares / (draws - 1)
    pooled = squares.sum(axis=1) + draws * chains * means.var(axis=1)
    density = spectrum_at_zero(series)
    point, upper = psrf(means.T, variances.T, draws)
    correlation = autocorrelation(series, max(LAGS)).mean(axis=1)
    stationarity = heidelberger(series)
    stationarity = stationarity._replace(halfwidth=stationarity.halfwidth * unit[:, None])
    return {
        "se_naive": unit * np.sqrt(pooled / (chains * draws - 1) / (chains * draws)),
        "se_time_series": unit * np.sqrt(density.mean(axis=1) / (chains * draws)),
        "ess_spectral": np.where(density == 0, 0, draws * variances / density).sum(axis=1),
        "psrf": point,
        "psrf_upper": upper,
        "rejection": (series[..., 1:] == series[..., :-1]).sum(axis=(1, 2)) / chains / (draws - 1),
        **{f"autocorr_{lag}": correlation[:, lag] for lag in LAGS},
        "geweke": geweke(series, *fractions),
        **{f"heidel_{key}": figure for key, figure in stationarity._asdict().items()},
        **{f"raftery_{key}": figure for key, figure in raftery(series)._asdict().items()},
    }
