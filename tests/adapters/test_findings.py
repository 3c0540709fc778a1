"""Real samplers on models whose fault, or health, is known."""

import numpy as np
import pytest
from adapters.confirming import SCHOOLS, kept
from stan_support import EIGHT_SCHOOLS, stan_model
from support import need_module, troubles

import streamdiag as sd

pm = need_module("pymc")
pytestmark = pytest.mark.filterwarnings("ignore:failed. more draws will not help")

# One program holds every model, since each compile takes most of a minute.
KINDS = ("flat", "ridge", "linear", "logistic", "robust", "hierarchical")
REGRESSIONS = """
data { int kind; int N; vector[N] x; vector[N] y; array[N] int group; }
parameters {
  real a;
  real b;
  array[kind == 3 || kind >= 5] real<lower=0> sigma;
  array[kind == 6] real<lower=0> tau;
  vector[kind == 6 ? max(group) : 0] raw;
}
model {
  if (kind > 1) { a ~ normal(0, 5); b ~ normal(0, 5); }
  sigma ~ normal(0, 2);
  tau ~ normal(0, 1);
  raw ~ std_normal();
  if (kind == 1) y ~ normal(a + b, 1);
  if (kind == 2) y ~ normal(a + b, 1);
  if (kind == 3) y ~ normal(a + b * x, sigma[1]);
  if (kind == 4) for (i in 1:N) (y[i] > 0) ~ bernoulli_logit(a + b * x[i]);
  if (kind == 5) y ~ student_t(4, a + b * x, sigma[1]);
  if (kind == 6) y ~ normal(a + b * x + tau[1] * raw[group], sigma[1]);
}
generated quantities {
  array[kind == 3 ? N : 0] real y_rep;
  if (kind == 3) y_rep = normal_rng(a + b * x, sigma[1]);
}
"""


def stan(source, data, **options):
    return sd.adapters.cmdstan.sample(stan_model(source), data, name="found", seed=1, **options)


def regression(kind, **options):
    x, noise = np.random.default_rng(1).normal(size=(2, 40))
    data = {"kind": KINDS.index(kind) + 1, "N": 40, "x": x, "y": x + noise}
    return stan(REGRESSIONS, data | {"group": np.arange(40) % 8 + 1}, **options)


def schools(centred, **options):
    return stan(EIGHT_SCHOOLS, {"J": 8, "centred": centred, **SCHOOLS}, **options)


def mixture(gap, count, **options):
    noise = np.random.default_rng(1).normal(size=count)
    with pm.Model():
        mu = pm.Normal("mu", 0, 5, shape=2)
        pm.NormalMixture("y", [0.5, 0.5], mu, 1, observed=noise + np.resize([0, gap], count))
        return sd.adapters.pymc.sample(name="found", random_seed=1, tune=300, **options)


def announced():
    return troubles(sd.open("found").events(), "kind")


def test_swapped_starts_are_given_up_as_label_switching(capsys):
    starts = [{"mu": np.array(mu, float)} for mu in ([0, 6], [0, 6], [6, 0], [0, 6])]
    idata, verdict = mixture(6, 60, initvals=starts, nuts_sampler="pymc")
    (finding,) = verdict.findings
    assert (verdict.status, finding.kind) == ("failed", "label_switching")
    assert (finding.parameters, finding.chains) == (["mu[0]", "mu[1]"], [2])
    assert verdict.draws <= 4096
    assert idata["posterior"]["mu"].shape == (4, kept(verdict), 2)
    assert announced() == ["label_switching"]
    assert f"{verdict.headline}\n  {finding}" in capsys.readouterr().err


def test_labels_that_switch_within_chains_are_recognised():
    idata, verdict = mixture(2.4, 24, draws=2048, nuts_sampler="pymc")
    is_ordered = np.diff(idata["posterior"]["mu"].values)[..., 0] > 0
    assert np.diff(is_ordered).any(axis=1).sum() >= 2
    finding = verdict.findings[0]
    assert (finding.kind, finding.chains) == ("label_switching", [])
    assert finding.parameters == ["mu[0]", "mu[1]"]


def test_a_flat_sum_names_both_terms_and_warns_without_progress():
    with pytest.warns(RuntimeWarning, match=r"^failed: .*\n  The chains wander in "):
        fit, verdict = regression("flat", max_treedepth=5, progress=False)
    finding = verdict.findings[0]
    assert (finding.kind, sorted(finding.parameters)) == ("unidentified", ["a", "b"])
    assert len(fit.draws()) == kept(verdict)
    assert verdict.draws <= 16_384


def test_centred_schools_name_small_tau():
    _, verdict = schools(centred=1)
    (finding,) = [each for each in verdict.findings if each.kind == "divergences"]
    assert finding.parameters == ["tau"]
    assert "tau is small" in finding.message
    assert verdict.status in ("failed", "suspect")
    assert verdict.draws <= 2048


def test_a_ridge_hits_the_depth_limit_that_stan_was_given():
    fit, verdict = regression("ridge", max_treedepth=6)
    (finding,) = [each for each in verdict.findings if each.kind == "tree_depth"]
    assert "limit of 6" in finding.message
    assert finding.value == pytest.approx((fit.method_variables()["treedepth__"] == 6).mean(), 0.05)
    assert verdict.status == "converged"


@pytest.mark.parametrize("kind", [*KINDS[2:], "schools"])
def test_a_healthy_model_gets_no_finding(kind):
    _, verdict = (
        schools(centred=0, adapt_delta=0.99)
        if kind == "schools"
        else regression(kind, adapt_delta=0.99 if kind == "hierarchical" else 0.8)
    )
    assert (verdict.status, verdict.findings, announced()) == ("converged", [], [])


def test_without_giving_up_a_doomed_run_reaches_the_cap():
    fit, verdict = schools(centred=1, iter_sampling=3000, rule=sd.Rule(give_up=False, ess=2000))
    assert (verdict.status, verdict.draws) == ("out_of_budget", 3000)
    assert sd.open("found").rule.max_draws == 3000
    assert len(fit.draws()) == kept(verdict)
    assert announced().count("divergences") == 1
