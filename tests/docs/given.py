"""What each section of the manual takes as given: files, runs and variables.

A function here runs in the page's folder before its section's examples, and may return variables for
them. One that yields them instead is sent all that the section printed, so that it can check more.
"""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.stats import halfnorm, norm

import streamdiag as sd

GIVEN = {}


def given(*sections):
    def register(function):
        GIVEN.update(dict.fromkeys(sections, function))
        return function

    return register


def need(*names):
    """Each is a module or a program. The test skips the page if one is missing."""
    for name in names:
        if not (importlib.util.find_spec(name) or shutil.which(name)):
            print(name)
            sys.exit(77)


@given("docs/tutorial.md#a-run-that-cannot-succeed")
def pymc_and_plots():
    need("pymc", "matplotlib")


@given("docs/tutorial.md#stopping-at-a-stated-precision")
def tau_is_as_precise_as_promised():
    printed = yield
    effects = np.array([28, 8, -3, 7, -1, 1, 18, 12])[:, None, None]
    errors = np.array([15, 10, 16, 11, 9, 11, 10, 18])[:, None, None]
    mu, tau = np.linspace(-20, 30, 100)[:, None], np.arange(0.01, 30, 0.02)
    joint = norm.pdf(effects, mu, np.hypot(errors, tau)).prod(axis=0) * norm.pdf(mu, 0, 5)
    mass = joint.sum(axis=0) * halfnorm.pdf(tau, scale=5)
    mass /= mass.sum()
    truth = [mass @ tau, *np.interp([0.05, 0.95], mass.cumsum(), tau)]
    row = np.array(re.search(r"^tau +(.*)", printed, re.M)[1].split(), float)
    assert np.allclose(row[[0, 3, 5]], truth, rtol=0, atol=0.4), truth  # twice the 95% margin


@given("docs/tables.md#how-a-table-is-read")
def table_with_roles():
    rng = np.random.default_rng(0)
    rows = [
        f"{i},{chain},{rng.normal():.2f},{rng.lognormal():.2f},{-rng.exponential():.2f},7,0\n"
        for chain in (1, 2)
        for i in range(1, 1001)
    ]
    header = "iteration,chain,mu,tau,lp,n_steps,numerical_error\n"
    Path("draws.csv").write_text(header + "".join(rows))
