"""Eight schools in PyMC, sampled until every ESS is 1,000."""

import arviz as az
import pymc as pm

import streamdiag as sd

effects, errors = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]

with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    raw = pm.Normal("raw", dims="school")
    theta = pm.Deterministic("theta", mu + tau * raw, dims="school")
    pm.Normal("effect", theta, errors, observed=effects, dims="school")

if __name__ == "__main__":
    rule = sd.Rule(ess=1000)
    idata, verdict = sd.adapters.pymc.sample(model, rule=rule, target_accept=0.99, random_seed=1)
    print(verdict.status)
    print(az.summary(idata, var_names=["mu", "tau", "theta"]))
