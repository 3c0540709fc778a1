"""The classical tests, against coda and closed forms."""

import json

import numpy as np
import pytest
from scipy.stats import cramervonmises
from support import ar, rscript

import streamdiag as sd
from streamdiag.stats.classical import cramer_von_mises_tail

SCALE_FREE = ("psrf", "psrf_upper", "ess_spectral", "geweke", "autocorr_5", "heidel_p")


@pytest.mark.parametrize(("length", "fractions"), [(4003, (0.1, 0.5)), (257, (0.25, 0.4))])
def test_every_figure_equals_codas(tmp_path, length, fractions):
    series = [ar(phi, 3, length, 1, seed) for seed, phi in enumerate((0.0, 0.9, -0.6, 0.5, 0.7))]
    x = np.concatenate(series, axis=2) + 3
    x[:, :, 3] += np.exp(-np.arange(length) / length * 12)
    x[:, :, 4] = x[:, :, 4].round(1)
    x.tofile(tmp_path / "x")
    script = f"""
    x <- array(readBin("{tmp_path / "x"}", "double", {x.size}), c(5, {length}, 3))
    chains <- lapply(1:3, function(k) mcmc(t(x[, , k]))); m <- mcmc.list(chains)
    each <- function(f) sapply(chains, f); pdf(NULL)
    g <- gelman.diag(m, autoburnin = FALSE); s <- summary(m)$statistics
    h <- function(k) each(function(c) unclass(heidel.diag(c))[, k])
    out <- list(se_naive = s[, 3], se_time_series = s[, 4], ess_spectral = effectiveSize(m),
      psrf = g$psrf[, 1], psrf_upper = g$psrf[, 2], rejection = rejectionRate(m),
      autocorr_1 = autocorr.diag(m, lags = 1)[1, ], autocorr_50 = autocorr.diag(m, lags = 50)[1, ],
      geweke = each(function(c) geweke.diag(c, {fractions[0]}, {fractions[1]})$z),
      heidel_stationary = h(1), heidel_start = h(2), heidel_halfwidth_ok = h(4),
      heidel_halfwidth = h(6), p = h(3), mpsrf = g$mpsrf,
      series = geweke.plot(m, {fractions[0]}, {fractions[1]}, ask = FALSE)$z[1, 2, ])
    if ({length} > 3746) for (k in 1:2) out[[c("raftery_burn_in", "raftery_total")[k]]] <-
      each(function(c) raftery.diag(c)$resmatrix[, k])
    cat(toJSON(lapply(out, unname), digits = NA, na = "null"))"""
    coda = {
        k: np.array(v, float) for k, v in json.loads(rscript(script, "coda", "jsonlite")).items()
    }
    ours = sd.summary(x, all=True, geweke_fractions=fractions)
    np.testing.assert_allclose(ours["heidel_p"], coda.pop("p"), atol=2e-4)
    np.testing.assert_allclose(ours.geweke_series("x[1]")[1][:, 0], coda.pop("series"))
    # coda multiplies by 1 + 1/parameters, where the paper has 1 + 1/chains.
    excess = (coda.pop("mpsrf") ** 2 - 1 + 1 / length) / (1 + 1 / 5) * (1 + 1 / 3)
    assert ours.mpsrf == pytest.approx(np.sqrt(1 - 1 / length + excess[0]))
    for key, expected in coda.items():
        np.testing.assert_allclose(ours[key], expected, rtol=1e-8, err_msg=key)


def test_geweke_is_standard_normal_on_healthy_series_and_counts_its_flags():
    result = sd.summary(ar(0.5, chains=1, draws=2000, parameters=1000), all=True)
    assert result["geweke"].std() == pytest.approx(1, abs=0.1)
    record = result.to_dict()
    assert record["geweke_flagged"] == (np.abs(result["geweke"]) > 1.96).sum()
    assert f"{record['geweke_flagged']} of 1,000 scores are beyond 1.96; 50.0 are" in repr(result)
    assert np.mean(result["ess_spectral"]) == pytest.approx(2000 / 3, rel=0.03)


def test_geweke_series_falls_once_the_transient_is_passed():
    x = ar(0.2, chains=2, parameters=1)
    x[:, :300] += 1
    starts, scores = sd.summary(x, burn_in=0).geweke_series("x[0]")
    assert (starts[0], starts[-1], scores.shape) == (0, 1000, (2, 20))
    assert (scores[:, starts < 150] > 4).all()
    assert (np.abs(scores[:, starts >= 300]) < 4).all()
    np.testing.assert_allclose(scores[:, 9], sd.summary(x[:, starts[9] :], burn_in=0)["geweke"][0])


def test_cramer_von_mises_tail_matches_scipy_and_never_turns_back():
    for shift in (0, 0.01, 0.02):
        test = cramervonmises(np.random.default_rng(1).normal(shift, size=50_000), "norm")
        tail = cramer_von_mises_tail(np.array([test.statistic]))
        assert tail[0] == pytest.approx(test.pvalue, abs=1e-4)
    assert (cramer_von_mises_tail(np.array([5.0, 31, 100, 1e9])) < 1e-9).all()


def test_a_huge_shift_is_not_stationary():
    x = ar(0.0, chains=1, parameters=1)
    x[:, :990] += 50
    assert sd.summary(x, burn_in=0)["heidel_stationary"][0, 0] == 0


@pytest.mark.parametrize(
    ("scale", "offset"), [(1e-170, 0), (1e-100, 0), (1e100, 0), (1e160, 0), (1, 1e9)]
)
def test_scale_and_offset_change_nothing(scale, offset):
    x = (ar(0.7, draws=4000, parameters=3) + 1e9) - 1e9
    plain, moved = sd.summary(x), sd.summary(x * scale + offset)
    for key in (*SCALE_FREE, "raftery_total"):
        np.testing.assert_allclose(moved[key], plain[key], rtol=1e-7, err_msg=key)
    assert moved.mpsrf == pytest.approx(plain.mpsrf, rel=1e-9)


def test_multivariate_psrf_with_dependent_or_too_many_parameters():
    x = ar(draws=200)
    dependent = sd.summary(np.concatenate([x, 1 - x[..., :1]], axis=2))
    assert dependent.mpsrf == pytest.approx(sd.summary(x).mpsrf)
    assert dependent.multivariate[1] == "2 of 3 parameters are independent"
    wide = sd.summary(ar(chains=2, draws=20, parameters=50))
    assert np.isnan(wide.mpsrf)
    assert np.isfinite(wide["psrf"]).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chains", [1, 3])
@pytest.mark.parametrize("length", range(13))
def test_every_short_length_gives_figures_or_nulls(chains, length):
    result = sd.summary(ar(chains=chains, draws=length), all=True)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["draws"] == length
    assert result.judgement.status == "not_converged"
    assert "Not converged" in repr(result)


@pytest.mark.filterwarnings("error")
def test_degenerate_columns_leave_the_others_alone():
    x = ar(draws=4000, parameters=8)
    x[..., 1], x[..., 2], x[2, 17, 3], x[0, :, 4] = 0.1, np.nan, np.inf, 0.5
    x[..., 5], x[..., 6] = x[..., 5] > 1.3, np.arange(4000) % 2
    x[..., 7] = np.arange(4000)
    result, alone = sd.summary(x, burn_in=0, all=True), sd.summary(x[..., :1], all=True)
    for key in result:
        np.testing.assert_allclose(result[key][:1], alone[key], rtol=1e-9, err_msg=key)
    for key in SCALE_FREE:
        assert np.isnan(result[key][1:4]).all(), key
    record = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert record["parameters"]["x[1]"]["undefined"] == "fixed"
    assert "never*" in repr(result)


def test_rejection_rate_and_dic():
    x = np.repeat(ar(draws=500), [1, 3] * 250, axis=1)
    result = sd.summary(x, ["mu", "loglik__"])
    assert result.rejection_rate == pytest.approx(500 / 999)
    deviance = -2 * x[..., 1]
    assert result.dic.dic == pytest.approx(deviance.mean() + deviance.var(ddof=1) / 2)
    assert sd.summary(x).dic is None
