"""The classical tests of every column, as coda defines them."""

import numpy as np

from streamdiag.draws import Array, Indices
from streamdiag.stats.autocorrelation import autocorrelation
from streamdiag.stats.geweke import geweke
from streamdiag.stats.heidelberger import heidelberger
from streamdiag.stats.parallel import column_chunks, parallel_map
from streamdiag.stats.psrf import psrf
from streamdiag.stats.raftery import raftery
from streamdiag.stats.spectral import spectrum_at_zero

LAGS = (1, 5, 10, 50)


def classical_figures(
    values: Array, columns: Indices, fractions: tuple[float, float]
) -> dict[str, Array]:
    """Figures with an axis of `columns`, which vary and are finite, and for some one of chains."""
    chains, draws, _ = values.shape

    def of(chunk: slice) -> dict[str, Array]:
        series = np.ascontiguousarray(values[:, :, columns[chunk]].transpose(2, 0, 1))
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            return _figures(series if len(series) else np.empty((0, chains, 4)), fractions)

    chunks = column_chunks(len(columns), chains * draws, target=1 << 19) or [slice(0)]
    parts = parallel_map(of, chunks)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _figures(series: Array, fractions: tuple[float, float]) -> dict[str, Array]:
    count, chains, draws = series.shape
    centred = series - series[:, :1, :1]
    means = centred.mean(axis=2)
    squares = ((centred - means[..., None]) ** 2).sum(axis=2)
    variances = squares / (draws - 1)
    pooled = squares.sum(axis=1) + draws * chains * means.var(axis=1)
    density = spectrum_at_zero(series)
    point, upper = psrf(means.T, variances.T, draws)
    correlation = autocorrelation(series, max(LAGS)).mean(axis=1) if count else np.empty((0, 51))
    return {
        "se_naive": np.sqrt(pooled / (chains * draws - 1) / (chains * draws)),
        "se_time_series": np.sqrt(density.mean(axis=1) / (chains * draws)),
        "ess_spectral": np.where(density == 0, 0, draws * variances / density).sum(axis=1),
        "psrf": point,
        "psrf_upper": upper,
        "rejection": (series[..., 1:] == series[..., :-1]).sum(axis=(1, 2)) / chains / (draws - 1),
        **{f"autocorr_{lag}": correlation[:, lag] for lag in LAGS},
        "geweke": geweke(series, *fractions),
        **{f"heidel_{key}": figure for key, figure in heidelberger(series)._asdict().items()},
        **{f"raftery_{key}": figure for key, figure in raftery(series)._asdict().items()},
    }
