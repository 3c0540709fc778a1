"""A rule that asks for a precision: in the parameters' units, by pattern, and on quantiles."""

import json

import arviz as az
import numpy as np
import pytest
from scipy import stats
from support import ar, cli, push_all

import streamdiag as sd

NAMES = ["mu", "beta[0]", "beta[1]"]


def kept(values, verdict):
    assert verdict.status == "converged", verdict
    return values[:, verdict.burn_in : verdict.draws]


def cauchy(seed, draws=20_000, phi=0.0):
    return stats.cauchy.ppf(stats.norm.cdf(ar(phi, 4, draws, 1, seed)))


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_within_is_in_the_parameters_own_units(scale):
    values = ar(0.5, 4, 20_000, 3) * [100, 1, 0.1]
    verdict = sd.replay(values * scale, sd.Rule(within={"beta": 0.02 * scale}), names=NAMES)
    assert 1.96 * az.mcse(kept(values, verdict)[..., 1]) <= 0.02
    assert verdict.draws == pytest.approx(3 * (1.96 / 0.02) ** 2 / 4, rel=0.3)


def test_the_first_pattern_that_matches_holds():
    values = ar(0.5, 4, 20_000, 3)
    values[..., 0] = ar(0.8, 4, 20_000, 1, 1)[..., 0]

    def stop(**settings):
        return sd.replay(values, sd.Rule(**settings), names=NAMES)

    chosen = kept(values, verdict := stop(ess={"mu": 400, "*": 4000}))
    assert az.ess(chosen[..., 0]) < 4000 <= min(az.ess(chosen[..., 1]), az.ess(chosen[..., 2]))
    assert stop(ess={"beta": 4000}) == verdict
    assert stop(ess={"mu": 4000}).draws > 2 * verdict.draws
    assert stop(mcse={"beta[1]": 0.015}).draws < stop(mcse={"mu": 0.015}).draws / 2
    with pytest.warns(UserWarning, match="ess for 'mu' has no effect"):
        assert stop(ess={"*": 400, "mu": 4000}) == stop()


def test_only_its_own_name_holds_the_log_density_to_within():
    values, names = ar(0.0, 4, 3000, 2) * [1, 50], ["mu", "lp__"]
    for within, status in [
        (0.05, "converged"),
        ({"*": 0.05}, "converged"),
        ({"lp__": 0.05}, "ended"),
    ]:
        assert sd.replay(values, sd.Rule(within=within), names=names).status == status


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"within": {"bta": 0.1}}, "within for 'bta' matches no parameter. Did you mean"),
        ({"ess": {"mu": 900}, "ignore": "mu"}, "only or ignore leaves out"),
        ({"within": {"mu": 0}}, "within=0"),
        ({"mcse": {"mu": 2}}, "mcse=2"),
        ({"within": float("nan")}, "within=nan"),
        ({"quantiles": 0.5}, "the rule has neither"),
        ({"within": 1, "quantiles": [97.5]}, "such as 0.975"),
    ],
)
def test_a_precision_that_cannot_hold_is_refused(settings, message):
    with pytest.raises(sd.InputError, match=message):
        sd.replay(ar(parameters=3), sd.Rule(**settings), names=NAMES)


def test_quantiles_are_inside_within_at_little_more_than_the_least_cost():
    truth = np.exp(score := stats.norm.ppf(0.975))
    within = 1.96 * np.sqrt(0.975 * 0.025 / 8000) * truth / stats.norm.pdf(score)
    errors, lengths = [], []
    for seed in range(60):
        values = np.exp(ar(0.0, 4, 6000, 1, seed))
        verdict = sd.replay(values, sd.Rule(within=within, quantiles=0.975))
        errors.append(abs(np.quantile(kept(values, verdict), 0.975) - truth))
        lengths.append(verdict.draws)
    assert np.mean(np.array(errors) <= within) >= 0.9
    assert 2000 <= np.mean(lengths) <= 1.3 * 2000


def test_a_miss_names_the_quantile_and_the_draws_that_it_needs():
    verdict = sd.replay(ar(0.0, 4, 2000, 1), sd.Rule(within=0.03, quantiles=0.975), names=["mu"])
    (blocker,) = verdict.blockers
    assert (blocker.condition, blocker.parameter, blocker.target) == ("within_q97.5", "mu", 0.03)
    assert blocker.message.startswith("The 97.5% quantile of mu has a 95% Monte Carlo margin of")
    (finding,) = verdict.findings
    assert "mix well" in finding.message
    assert finding.value == pytest.approx((2.06 * 2.67 / 0.03) ** 2 / 4, rel=0.4)


def test_a_far_quantile_waits_for_draws_beyond_it():
    verdict = sd.replay(ar(0.0, 4, 8000, 1), sd.Rule(within=10, quantiles=0.9995))
    assert verdict.status == "converged"
    assert 4 * verdict.draws * 0.0005 >= 9


def test_a_discrete_quantile_passes_only_away_from_a_step():
    values, rule = (ar(0.0, 4, 4000, 1) > 0).astype(float), sd.Rule(within=0.1)
    assert sd.replay(values, rule.changed(quantiles=(0.025, 0.975))).draws == 1024
    values[:] = (
        np.random.default_rng(0).permuted(np.tile([0.0, 1], (4, 500, 4)), axis=2).reshape(4, -1, 1)
    )
    assert sd.replay(values, rule.changed(quantiles=0.5)).status == "ended"


@pytest.mark.parametrize("seed", range(8))
def test_a_mean_that_does_not_exist_never_passes(seed):
    values = cauchy(seed, phi=seed % 2 * 0.7)
    values = np.abs(values) if seed % 4 > 1 else values
    for rule in (sd.Rule(mcse=0.05), sd.Rule(within=1e6)):
        verdict = sd.replay(values[:, 1000:], rule, warmup=values[:, :1000])
        assert verdict.status == "ended"
        assert [finding.kind for finding in verdict.findings] == ["heavy_tails"]


def test_many_heavy_tails_hide_none():
    values = np.random.default_rng(0).standard_cauchy((4, 1100, 60))
    assert not sd.replay(values, sd.Rule(within={"x[59]": 1e6})).passed


def test_a_heavy_tail_blocks_only_a_precision_on_its_own_mean():
    values = np.dstack([ar(0.0, 4, 20_000, 1, 1), cauchy(0)])
    assert sd.replay(values, sd.Rule(mcse={"x[0]": 0.02})).status == "converged"
    assert sd.replay(values, sd.Rule(mcse=0.02, max_draws=20_000)).status == "failed"


@pytest.mark.parametrize("precision", [{"within": 0.04}, {"mcse": 0.011}])
def test_the_quantiles_of_a_heavy_tail_can_pass(precision):
    values = cauchy(0)
    verdict = sd.replay(values, sd.Rule(quantiles=(0.25, 0.75), **precision))
    assert np.quantile(kept(values, verdict), (0.25, 0.75)) == pytest.approx([-1, 1], abs=0.06)
    assert 0.9 < verdict.draws / ((2.06 * np.pi * 0.75**0.5 / 0.04) ** 2 / 4) < 1.5
    assert [finding.kind for finding in verdict.findings] == ["heavy_tails"]


def test_the_first_of_sequential_chains_earns_its_share_of_a_precision():
    rule = sd.Rule(within={"beta": 0.03}, quantiles=0.9)
    verdict = sd.replay(ar(0.3, 4, 30_000, 3), rule, names=NAMES, sequential=True)
    assert verdict == sd.replay(ar(0.3, 4, 30_000, 3), rule, names=NAMES)
    assert verdict.status == "converged"


def test_a_live_run_and_the_flags_give_the_verdict_of_replay():
    values = ar(0.3, 4, 9000, 3)
    rule = sd.Rule(ess={"mu": 2000, "*": 500}, within={"beta[1]": 0.05}, quantiles=(0.1, 0.9))
    run = sd.start("precise", NAMES, rule=rule)
    push_all(run, values)
    assert run.wait(60) == sd.replay(values, rule, names=NAMES)
    assert sd.open("precise").rule == rule
    assert {"within", "within_q10"} < {each.condition for each in run.status().conditions}

    flags = [
        "--ess",
        "500",
        "--ess",
        "mu=2000",
        "--within",
        "beta[1]=0.05",
        "--quantiles",
        "0.1,0.9",
    ]
    text = "\n".join([",".join(NAMES), *(",".join(map(str, row)) for row in values[0, :50])])
    cli("pipe", "--name", "flags", "--chains", 1, *flags, input=text)
    assert sd.open("flags").rule.model_dump_json() == rule.model_dump_json()
    assert json.loads(rule.model_dump_json())["ess"] == {"mu": 2000, "*": 500}


@pytest.mark.parametrize("flag", ["tau=1,500", "mu=0,5", "1,500", "mu,tau=900"])
def test_a_comma_in_a_value_is_never_taken_for_a_list(flag):
    done = cli("pipe", "--ess", flag, input="mu,tau\n1,2\n")
    assert (done.returncode, "Traceback" in done.stderr, "ess" in done.stderr) == (1, False, True)
