"""Autocovariance by FFT, along the last axis, with divisor n as in R's `acf`."""

import itertools
from collections.abc import Iterator

import numpy as np

from streamdiag.model.draws import Array

_FIRST_SIZE = 1 << 15


def autocovariance(series: Array, lags: int, pool_axis: int | None = None) -> Array:
    """Lags 0 to `lags`, NaN past the series' end; averaged over `pool_axis` if that is given."""
    length = series.shape[-1]
    reach = min(lags + 1, length)
    padded = _fast_length(length + reach)
    with np.errstate(invalid="ignore", over="ignore"):
        centred = series - series[..., :1]  # makes a constant series exactly zero
        centred -= centred.sum(axis=-1, keepdims=True) / max(length, 1)
        parts = np.ascontiguousarray(np.fft.rfft(centred, padded)).view(np.float64)
        parts *= parts
        if pool_axis is not None:
            parts = parts.mean(axis=pool_axis)
        power = parts[..., ::2] + parts[..., 1::2]
        result = np.full((*power.shape[:-1], lags + 1), np.nan)
        result[..., :reach] = np.fft.irfft(power, padded)[..., :reach] / max(length, 1)
    return result


def growing_autocovariance(centred: Array) -> Iterator[Array]:
    """Ever more lags of the mean autocovariance of (chains, draws), in about 3 bytes a draw.

    Each range of lags is summed over short stretches of the chains.
    """
    length = centred.shape[1]
    covariance, known = np.empty(length), 0
    size, lags = _FIRST_SIZE, _FIRST_SIZE // 8  # of each FFT; the rest of it holds the stretch
    while known < length:
        total, width = np.zeros(size // 2 + 1, np.complex128), size - lags
        for chain, start in itertools.product(centred, range(0, length - known, width)):
            product = np.fft.rfft(chain[start : start + width], size)
            np.conjugate(product, out=product)
            product *= np.fft.rfft(chain[start + known : start + known + size], size)
            total += product
        added = min(lags, length - known)
        covariance[known : known + added] = np.fft.irfft(total)[:added] / centred.size
        size = _fast_length(max(_FIRST_SIZE, centred.size // 16))
        known, lags = known + added, size // 2
        yield covariance[:known]


def autocorrelation(series: Array, lags: int) -> Array:
    covariance = autocovariance(series, lags)
    with np.errstate(invalid="ignore", divide="ignore"):
        return covariance / covariance[..., :1]


def _fast_length(least: int) -> int:
    """An even length of at least `least` whose only factors are 2, 3 and 5."""
    return min(odd << max(1, (-(-least // odd) - 1).bit_length()) for odd in (1, 3, 5, 9, 15))
