import io

import arviz as az
import numpy as np
import pytest
from scipy.linalg import solve_discrete_lyapunov
from scipy.special import ndtri
from scipy.stats import rankdata
from support import ar, missing, rscript

from streamdiag.stats.autocorrelation import autocorrelation
from streamdiag.stats.ess import indicator_ess, mixing
from streamdiag.stats.exact import Exact, diagnose
from streamdiag.stats.multivariate import multivariate_ess
from streamdiag.stats.ranks import normal_scores
from streamdiag.stats.rhat import psrf

DIAGNOSTICS = ("rhat", "ess_bulk", "ess_tail", "mcse_mean")


def awkward_columns(chains, draws, seed):
    def one(phi):
        return ar(phi, chains, draws, 1, seed=seed + round(100 * abs(phi)))[..., 0]

    apart = one(0.3) + 5 * np.arange(chains)[:, None]
    clusters = np.sign(one(0.1)) + 1e-13 * one(0.2)
    repeats = np.repeat(one(0.6), 3, axis=1)[:, :draws]
    smooth = [one(0.0), one(0.5), one(0.95), one(0.995), one(-0.4), np.exp(3 * one(0.7))]
    return np.stack([*smooth, np.round(one(0.8)), apart, clusters, repeats], axis=-1)


def in_r(values, tmp_path, expression, *packages, newest=False):
    values.transpose(2, 0, 1).tofile(tmp_path / "draws")
    chains, draws, columns = values.shape
    printed = rscript(
        f"all <- array(readBin('{tmp_path}/draws', 'double', {values.size}), "
        f"c({draws}, {chains}, {columns}))\n"
        f"for (j in 1:{columns}) {{ x <- matrix(all[, , j], {draws})\n"
        f"cat(sprintf('%.17g', suppressWarnings({expression})), '\\n') }}",
        *packages,
        newest=newest,
    )
    return np.loadtxt(io.StringIO(printed.replace("NA", "nan")), ndmin=2).T


@pytest.mark.parametrize(("chains", "draws"), [(4, 1000), (1, 777), (3, 4001), (16, 60)])
def test_figures_equal_posterior(chains, draws, tmp_path):
    values = awkward_columns(chains, draws, seed=draws)
    expected = in_r(
        values,
        tmp_path,
        "c(rhat(x), ess_bulk(x), ess_tail(x), mcse_mean(x), mean(x), sd(x),"
        " quantile(x, c(.025, .5, .975)))",
        "posterior",
    )
    got = diagnose(values)
    keys = (*DIAGNOSTICS, "mean", "sd", "q2.5", "q50", "q97.5")
    for key, reference in zip(keys, expected, strict=True):
        np.testing.assert_allclose(got[key], reference, rtol=1e-8, atol=1e-15, err_msg=key)


@pytest.fixture(scope="module")
def recent_posterior():
    if rscript("cat(packageVersion('posterior') >= '1.6')", "posterior", newest=True) != "TRUE":
        missing("posterior 1.6")


@pytest.mark.usefixtures("recent_posterior")
@pytest.mark.parametrize(
    ("chains", "draws"), [(4, 1000), (1, 777), (3, 4001), (16, 60), (2, 75), (1, 23), (2, 30_000)]
)
def test_errors_intervals_and_tails_equal_posterior_and_coda(chains, draws, tmp_path):
    cauchy = np.random.default_rng(0).standard_cauchy((chains, draws, 1))
    values = np.dstack([awkward_columns(chains, draws, seed=draws), cauchy])
    values[..., 8] = values[..., 0] ** 3  # in place of the clusters, whose squares are all rounding
    *expected, shapes = in_r(
        values,
        tmp_path,
        "c(mcse_sd(x), mcse_quantile(x, c(.025, .5, .9, .975)), HPDinterval(mcmc(c(x))),"
        " pareto_khat(x))",
        "posterior",
        "coda",
        newest=True,
    )
    keys = ("mcse_sd", "mcse_q2.5", "mcse_q50", "mcse_q90", "mcse_q97.5", "hpd_low", "hpd_high")
    fitted = np.isfinite(shapes)  # posterior gives Inf for a tail that is full of ties
    assert fitted.sum() >= 9
    for scale in (1, 2.0**600, 2.0**-600, 2.0**280):
        got = diagnose(scale * values, quantiles=[0.9])
        for key, reference in zip(keys, expected, strict=True):
            np.testing.assert_allclose(got[key] / scale, reference, rtol=1e-8, err_msg=key)
        np.testing.assert_allclose(got["pareto_k"][fitted], shapes[fitted], rtol=1e-8)
        assert not np.isinf(got["pareto_k"]).any()


def test_a_check_has_the_summarys_figures_whatever_columns_come_with_it():
    values = awkward_columns(4, 6001, seed=2)
    whole = diagnose(values)
    for column in range(values.shape[2]):
        alone = Exact(4, 6001).of(values[..., [column]], with_mcse=False)
        assert "pareto_k" not in alone
        for key in ("rhat", "ess_bulk", "ess_tail"):
            np.testing.assert_array_equal(alone[key], whole[key][[column]])


@pytest.mark.parametrize("draws", [3, 63, 64, 65, 128, 700, 3000, 40_000])
def test_an_indicators_ess_by_bits_equals_that_of_its_numbers(draws):
    values = awkward_columns(4, draws, seed=3).transpose(2, 0, 1)
    values = np.concatenate(
        [values, values[:1] + values[3:4], ar(0.9999, 4, draws, 1)[None, ..., 0]]
    )
    limits = np.array([-2, 0, 1.5])[:, None] + np.zeros(len(values))
    expected = [mixing((values <= limit[0]) * 1.0).ess for limit in limits]
    np.testing.assert_allclose(indicator_ess(values, limits), expected, rtol=1e-9)


@pytest.mark.parametrize("count", [1, 2, 9, 500, 8192, 8193, 50_001])
def test_normal_scores_equal_their_definition_however_the_values_crowd(count):
    rng = np.random.default_rng(count)
    z = rng.normal(size=count)
    crowded = [
        rng.gamma(0.02, size=count),
        z + 1e9 * (z > 1),
        z * (z > 1),
        5e-324 * np.round(9 * z),
    ]
    values = np.array([z, np.sort(z), np.round(z), 1e300 * z, np.exp(30 * z), 0 * z, *crowded])
    assert_scores_equal_their_definition(values)


def test_so_do_those_of_a_column_that_is_sorted_by_bands():
    z = np.random.default_rng(0).normal(size=2_100_001)
    assert_scores_equal_their_definition(np.array([z, np.round(20 * z), z + 1e9 * (z > 1)]))


def assert_scores_equal_their_definition(values):
    distances = np.abs(values - np.median(values, axis=1, keepdims=True))
    for got, ranked in zip(normal_scores(values), (values, distances), strict=True):
        expected = ndtri((rankdata(ranked, axis=1) - 3 / 8) / (values.shape[1] + 1 / 4))
        np.testing.assert_allclose(got, expected, atol=1e-11)


@pytest.mark.parametrize(
    ("roots", "chains", "draws"),
    [
        ([0, 0], 4, 1000),
        ([0.5, -0.7, 0.9], 4, 2000),
        ([0.99, 0.98, 0.95, 0.3], 4, 10_000),
        ([0.995], 1, 200_000),
        (np.linspace(0, 0.9, 40), 4, 1000),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_multivariate_ess_is_near_the_closed_form_of_a_var_1(roots, chains, draws, seed):
    rng, count = np.random.default_rng(seed), len(roots)
    slopes = np.diag(roots) + np.diag(np.full(count - 1, 0.05), 1)
    values = rng.normal(size=(chains, draws + 1000, count))
    for draw in range(1, draws + 1000):
        values[:, draw] += values[:, draw - 1] @ slopes.T
    covariance = solve_discrete_lyapunov(slopes, np.eye(count))
    ratio = np.linalg.det(covariance) * np.linalg.det(np.eye(count) - slopes) ** 2
    mixed = 1e6 + values[:, 1000:] @ rng.normal(size=(count, count)) * 10.0 ** rng.normal(
        size=count
    )
    ess, rank = multivariate_ess(mixed)
    assert rank == count
    assert ess == pytest.approx(chains * draws * ratio ** (1 / count), rel=0.15)


def test_multivariate_ess_sees_a_slow_part_under_noise_and_chains_apart():
    values = ar(0.95, 4, 40_000, 3) + ar(0, 4, 40_000, 3, seed=1)
    assert multivariate_ess(values)[0] == pytest.approx(160_000 * 2 / 40, rel=0.2)
    assert multivariate_ess(ar(parameters=1) + 5 * np.arange(4)[:, None, None])[0] < 40


def test_psrf_equals_coda(tmp_path):
    values = awkward_columns(3, 500, seed=1)
    chains = "mcmc.list(lapply(1:3, function(i) mcmc(x[, i])))"
    expected = in_r(values, tmp_path, f"gelman.diag({chains}, autoburnin = FALSE)$psrf", "coda")
    got = psrf(values.mean(axis=1), values.var(axis=1, ddof=1), 500)
    np.testing.assert_allclose(got, expected, rtol=1e-8)


@pytest.mark.parametrize("seed", range(25))
def test_random_shapes_equal_arviz(seed):
    rng = np.random.default_rng(seed)
    chains, draws = rng.integers(2, 7), 2 * rng.integers(100, 400)
    values = ar(rng.uniform(-0.95, 0.8), chains, draws, 1, seed)
    got, column = diagnose(values), values[..., 0]
    assert got["rhat"][0] == pytest.approx(az.rhat(column), rel=1e-8)
    assert got["ess_bulk"][0] == pytest.approx(az.ess(column, method="bulk"), rel=1e-8)
    assert got["ess_mean"][0] == pytest.approx(az.ess(column, method="mean"), rel=1e-8)


def test_nested_rhat_is_at_least_posteriors():
    values = ar(0.5, 8, 400, 1) + np.repeat([0, 0.5], 4)[:, None, None]
    means, variances = values.mean(axis=1).reshape(2, 4), values.var(axis=1, ddof=1)
    within = variances.mean() + means.var(axis=1, ddof=1).mean()
    plain = np.sqrt(1 + means.mean(axis=1).var(ddof=1) / within)
    assert plain - 1e-12 <= diagnose(values, [0] * 4 + [1] * 4)["rhat"][0] < plain + 0.01


@pytest.mark.parametrize("draws", range(13))
@pytest.mark.parametrize("chains", [1, 4])
def test_short_chains_give_a_figure_or_nan(chains, draws):
    got = diagnose(ar(0.5, chains, draws))
    assert np.isfinite(got["mean"]).all() == (draws > 0)
    assert np.isfinite(got["ess_bulk"]).all() == (draws >= 6)
    if chains == 4 and 8 <= draws < 12:
        assert got["ess_bulk"][0] == pytest.approx(az.ess(ar(0.5, chains, draws)[..., 0]))


def test_degenerate_columns_have_no_diagnostics_and_harm_no_other():
    values = ar(parameters=6)
    values[..., 1] = 0.1
    values[..., 2] = 1 + np.finfo(float).eps * np.round(values[..., 2])
    values[2, 7, 3], values[0, 0, 4] = np.nan, np.inf
    values[..., 5] = 0
    values[1, 5:8, 5] = 1
    got = diagnose(values)
    assert got["fixed"].tolist() == [0, 1, 1, 0, 0, 0]
    assert got["rare"].tolist() == [0, 0, 0, 0, 0, 1]
    assert (got["mean"][1], got["sd"][1]) == (0.1, 0)
    for key in DIAGNOSTICS:
        assert np.isnan(got[key][1:5]).all()
        assert got[key][0] == diagnose(values[..., :1])[key][0]


def test_tied_ranks_are_averaged():
    got = diagnose((np.random.default_rng(0).random((8, 96, 50)) < 0.1).astype(float))
    assert np.median(got["rhat"]) == pytest.approx(1, abs=0.005)
    assert np.median(got["ess_bulk"]) == pytest.approx(768, rel=0.1)
    assert np.isnan(got["ess_tail"]).all()
    assert np.isfinite(got["ess_either_tail"]).all()


def test_antithetic_ess_is_capped():
    assert diagnose(ar(-0.9))["ess_bulk"] == pytest.approx(8000 * np.log10(8000))


def test_separated_chains_have_a_single_figure_ess():
    assert (diagnose(ar() + 5 * np.arange(4)[:, None, None])["ess_bulk"] < 10).all()


@pytest.mark.parametrize(
    ("scale", "offset"), [(1e-100, 0), (1e100, 0), (1e307, 0), (1e-310, 0), (1, 1e9)]
)
def test_units_do_not_matter(scale, offset):
    plain, moved = diagnose(ar()), diagnose(ar() * scale + offset)
    for key in ("rhat", "ess_bulk", "ess_tail", "ess_mean"):
        np.testing.assert_allclose(moved[key], plain[key], rtol=1e-5)
    for key in ("sd", "mcse_mean", "mcse_sd"):
        np.testing.assert_allclose(moved[key] / scale, plain[key], rtol=1e-5)


def test_autocorrelation_equals_lagged_products():
    series = ar(0.8, 1, 300, 1)[0, :, 0]
    centred = series - series.mean()
    direct = np.correlate(centred, centred, "full")[299:] / (centred @ centred)
    got = autocorrelation(series, 310)
    np.testing.assert_allclose(got[:300], direct, atol=1e-12)
    assert np.isnan(got[300:]).all()
    assert np.isnan(autocorrelation(np.full(9, 0.1), 3)).all()
