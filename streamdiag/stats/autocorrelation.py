"""Autocovariance, with divisor n as in R's `acf`, by FFTs that stay in cache and spare memory."""

import itertools
from collections.abc import Iterator

import numpy as np

from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.stats.compute import column_chunks, kernel

# An FFT is this many times the lags: a longer one is slower, and a shorter one mostly padding.
_WINDOW_LAGS = 8
_FEWEST_LAGS = 64  # that are worked out; with fewer, the windows are too short to be quick
_BATCH_VALUES = 1 << 15  # transformed at once, so that they stay in cache


@np.errstate(invalid="ignore", over="ignore")
def autocovariance(series: Array, lags: int) -> Array:
    """Lags 0 to `lags` along the last axis, NaN past the series' end."""
    result, length = np.full((*series.shape[:-1], lags + 1), np.nan), series.shape[-1]
    if series.size:
        # The shift makes a constant series exactly zero.
        rows = np.ascontiguousarray(series - series[..., :1]).reshape(-1, 1, length)
        reach, every = min(max(lags + 1, _FEWEST_LAGS), length), np.arange(len(rows))
        found = pooled_autocovariance(rows, rows.mean(axis=2), every, reach)[:, : lags + 1]
        result.reshape(len(rows), -1)[:, :reach] = found
    return result


def autocorrelation(series: Array, lags: int) -> Array:
    covariance = autocovariance(series, lags)
    with np.errstate(invalid="ignore", divide="ignore"):
        return covariance / covariance[..., :1]


def pooled_autocovariance(chains: Array | Mask, means: Array, chosen: Indices, lags: int) -> Array:
    """The first `lags` lags for the `chosen` of (series, chains, draws), averaged over the chains.

    A long chain is cut into windows that overlap by `lags`, and what two share is taken off.
    """
    _, width, length = chains.shape
    size = _fast_length(min(length + lags, _WINDOW_LAGS * lags))
    step = length if size >= length + lags else size - 2 * lags
    starts = np.arange(0, length, step)
    total = _summed_products(chains, means, chosen, starts, size - lags, size)[:, :lags]
    if len(starts) > 1:
        shared = _summed_products(chains, means, chosen, starts[1:], lags, _fast_length(2 * lags))
        total -= shared[:, :lags]
    return np.asarray(total / (width * length))


def _summed_products(
    chains: Array | Mask, means: Array, chosen: Indices, starts: Indices, span: int, size: int
) -> Array:
    """The lagged products within `span` draws from each start, by FFTs of this `size`."""
    windows = np.indices((len(chosen), chains.shape[1], len(starts))).reshape(3, -1).T.copy()
    batches = column_chunks(len(windows), size, max(_BATCH_VALUES, 2 * size))
    padded, power = np.zeros((batches[0].stop, size)), np.zeros((len(chosen), size // 2 + 1))
    spectra = np.empty((len(padded), size // 2 + 1), np.complex128)
    for batch in batches:
        count = len(windows[batch])
        _centre_windows(chains, means, chosen, starts, windows[batch], span, padded)
        np.fft.rfft(padded[:count], out=spectra[:count])
        _add_power(spectra.view(np.float64), windows[batch], power)
    return np.fft.irfft(power, size)


@kernel
def _centre_windows(
    chains: Array | Mask,
    means: Array,
    chosen: Indices,
    starts: Indices,
    windows: Indices,
    span: int,
    padded: Array,
) -> None:
    for row in range(len(windows)):
        series, chain, start = chosen[windows[row, 0]], windows[row, 1], starts[windows[row, 2]]
        draws, mean, out = (
            chains[series, chain, start : start + span],
            means[series, chain],
            padded[row],
        )
        for place in range(len(draws)):
            out[place] = draws[place] - mean
        out[len(draws) : span] = 0


@kernel
def _add_power(spectra: Array, windows: Indices, power: Array) -> None:
    for row in range(len(windows)):
        parts, total = spectra[row], power[windows[row, 0]]
        for place in range(len(total)):
            total[place] += parts[2 * place] ** 2 + parts[2 * place + 1] ** 2


def growing_autocovariance(chains: Array | Mask, means: Array) -> Iterator[Array]:
    """Ever more lags of the mean autocovariance of long (chains, draws), in about 3 bytes a draw.

    Each range of lags is summed over short stretches of the chains.
    """
    length, size = chains.shape[1], _fast_length(chains.size // 16)
    covariance, lags = np.empty(length), size // 2
    for known in range(0, length, lags):
        total = np.zeros(lags + 1, np.complex128)
        for chain, start in itertools.product(range(len(chains)), range(0, length - known, lags)):
            product = np.fft.rfft(chains[chain, start:][:lags] - means[chain], size)
            np.conjugate(product, out=product)
            product *= np.fft.rfft(chains[chain, start + known :][:size] - means[chain], size)
            total += product
        added = min(lags, length - known)
        covariance[known : known + added] = np.fft.irfft(total)[:added] / chains.size
        yield covariance[: known + added]


def _fast_length(least: int) -> int:
    """An even length of at least `least` whose only factors are 2, 3 and 5."""
    return min(odd << max(1, (-(-least // odd) - 1).bit_length()) for odd in (1, 3, 5, 9, 15))
