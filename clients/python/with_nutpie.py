"""A Poisson rate in nutpie. A model from `nutpie.compile_stan_model` is passed the same way."""

import arviz as az
import nutpie
import pymc as pm

import streamdiag as sd

with pm.Model() as model:
    rate = pm.Gamma("rate", 2, 1)
    pm.Poisson("count", rate, observed=[4, 1, 3, 6, 2])

compiled = nutpie.compile_pymc_model(model)
rule = sd.Rule(ess=2000)
idata, verdict = sd.adapters.nutpie.sample(compiled, rule=rule, target_accept=0.9, seed=1)
print(verdict.status)
print(az.summary(idata))
