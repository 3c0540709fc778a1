import math

import numpy as np
import pytest
from stan_support import EIGHT_SCHOOLS, compiled
from support import ROOT, need_module, run_python, slow

import streamdiag as sd
from streamdiag.adapters.session import Session
from streamdiag.model.draws import as_rows
from streamdiag.model.names import column_names

EXAMPLES = ROOT / "clients/python"


def python(*arguments):
    return run_python(*arguments, timeout=600)


@pytest.mark.parametrize("sampler", sd.adapters.__all__)
@slow  # .ci/installs runs each of them too
def test_the_example_converges(sampler):
    need_module("arviz")
    need_module({"cmdstan": "cmdstanpy"}.get(sampler, sampler))
    done = python(
        EXAMPLES / f"with_{sampler}.py", *[compiled(EIGHT_SCHOOLS)] if "stan" in sampler else []
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("converged\n"), done.stderr


def test_adapters_load_on_first_use_and_name_a_missing_sampler():
    done = python(
        "-c",
        "import sys, streamdiag; streamdiag.adapters; print({'jax', 'pymc'} & set(sys.modules));"
        "sys.modules['emcee'] = None; streamdiag.adapters.emcee",
    )
    assert done.stdout == "set()\n"
    assert 'pip install ".[emcee]"' in done.stderr.splitlines()[-1]
    with pytest.raises(AttributeError, match="Choose from blackjax, cmdstan"):
        sd.adapters.stan  # noqa: B018


def test_labels_that_cannot_name_a_column_give_way_to_positions():
    variables = {name: np.zeros((5, 2)) for name in "abcd"} | {"empty": np.zeros((5, 0))}
    dims = {"a": ["good"], "b": ["twice"], "c": ["long"], "d": [None]}
    coords = {"good": ["x", 7], "twice": ["x", "x"], "long": ["x" * 300, "y"]}
    names = column_names(variables, 1, dims, coords)
    assert names == ["a[x]", "a[7]", "b[0]", "b[1]", "c[0]", "c[1]", "d[0]", "d[1]"]
    assert as_rows(variables, 1).shape == (5, 8)


def test_a_complex_variable_is_two_real_ones():
    variables = {"z": np.array([[1 + 2j, 3 + 4j]])}
    columns = dict(zip(column_names(variables, 1), as_rows(variables, 1)[0], strict=True))
    assert columns == {"z.real[0]": 1, "z.imag[0]": 2, "z.real[1]": 3, "z.imag[1]": 4}


@pytest.mark.parametrize(
    ("rule", "draws", "columns", "cap"),
    [
        (None, None, 10, 100_000),
        (None, None, 4096, 16_384),
        (None, None, 1_000_000, 2 * sd.Rule().min_draws),
        (sd.Rule(ess=400_000), None, 10, 1_000_000),
        (sd.Rule(mcse={"a": 0.5, "b": 1 / 512}), None, 10, 10 * 512**2 // 4),
        (sd.Rule(mcse=1 / 512, quantiles=0.5), None, 10, math.ceil(10 * 512**2 / 4 * np.pi / 2)),
        (sd.Rule(within=0.01), None, 10, 1_000_000),
        (sd.Rule(within=0.01), None, 4096, 16_384),
        (sd.Rule(max_draws=10**7), None, 4096, 10**7),
        (sd.Rule(max_draws=500), 900, 10, 500),
        (sd.Rule(max_draws=900), 500, 10, 500),
    ],
)
def test_the_cap(rule, draws, columns, cap):
    (session := Session("cap", rule, None, False)).take_length(draws)
    assert session.cap_for(4, columns) == cap
