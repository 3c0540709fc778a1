"""Eight schools in Stan. An argument names the executable, if it is compiled already."""

import sys
from pathlib import Path

from cmdstanpy import CmdStanModel

import streamdiag as sd

if len(sys.argv) > 1:
    model = CmdStanModel(exe_file=sys.argv[1])
else:
    model = CmdStanModel(stan_file=Path(__file__).with_name("eight_schools.stan"))

data = {
    "J": 8,
    "y": [28, 8, -3, 7, -1, 1, 18, 12],
    "sigma": [15, 10, 16, 11, 9, 11, 10, 18],
    "centred": 0,
}
fit, verdict = sd.adapters.cmdstan.sample(model, data, adapt_delta=0.99, seed=1)
print(verdict.status)
print(fit.summary())
