"""Autocovariance by FFT, along the last axis, with divisor n as in R's `acf`."""

import numpy as np

from streamdiag.model.draws import Array


def autocovariance(series: Array, lags: int) -> Array:
    """Lags 0 to `lags`, NaN past the series' end."""
    length = series.shape[-1]
    reach = min(lags + 1, length)
    padded = fast_length(length + reach)
    with np.errstate(invalid="ignore", over="ignore"):
        centred = series - series[..., :1]  # makes a constant series exactly zero
        centred -= centred.sum(axis=-1, keepdims=True) / max(length, 1)
        parts = np.ascontiguousarray(np.fft.rfft(centred, padded)).view(np.float64)
        parts *= parts
        power = parts[..., ::2] + parts[..., 1::2]
        result = np.full((*power.shape[:-1], lags + 1), np.nan)
        result[..., :reach] = np.fft.irfft(power, padded)[..., :reach] / max(length, 1)
    return result


def autocorrelation(series: Array, lags: int) -> Array:
    covariance = autocovariance(series, lags)
    with np.errstate(invalid="ignore", divide="ignore"):
        return covariance / covariance[..., :1]


def fast_length(least: int) -> int:
    """An even length of at least `least` whose only factors are 2, 3 and 5."""
    return min(odd << max(1, (-(-least // odd) - 1).bit_length()) for odd in (1, 3, 5, 9, 15))
