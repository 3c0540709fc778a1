"""Columns of over a million values take a leaner path, to the same figures."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import arviz as az
import numpy as np
import pytest
from support import ar

import streamdiag as sd
from streamdiag.stats.energy import ebfmi
from streamdiag.stats.exact import diagnose


@pytest.mark.parametrize(
    ("phi", "chains", "draws", "digits"),
    [(0.5, 4, 270_001, 9), (0.9999, 4, 270_000, 9), (0.99999, 1, 1_100_000, 1)],
)
def test_a_long_column_equals_arviz(phi, chains, draws, digits):
    values = np.round(ar(phi, chains, draws, 1), digits)
    figures, column = diagnose(values), values[..., 0]
    assert figures["ess_bulk"][0] == pytest.approx(az.ess(column, method="bulk"), rel=1e-6)
    tail = az.ess(column, method="tail", prob=(0.05, 0.95))
    assert figures["ess_tail"][0] == pytest.approx(tail, rel=1e-6)
    assert figures["mcse_mean"][0] == pytest.approx(az.mcse(column), rel=1e-6)
    if chains > 1:
        assert figures["rhat"][0] == pytest.approx(az.rhat(column), rel=1e-8)


@pytest.mark.parametrize(("phi", "draws"), [(0.0, 1 << 19), (0.995, (1 << 19) + 1)])
def test_an_exact_check_takes_at_most_24_bytes_a_draw(phi, draws):
    values, names = ar(phi, 4, draws, 2), ["a", "energy__"]
    sd.replay(values[:, :3000], names=names)  # loads the kernels
    tracemalloc.start()
    verdict = sd.replay(values, sd.Rule(min_draws=draws, mcse=0.1), names=names)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (verdict.passed, verdict.draws) == (True, draws)
    assert peak <= 24 * 4 * draws


def test_ebfmi_in_spans_equals_its_definition():
    energy = 1e9 + ar(0.8, 3, 1000, 1)[..., 0]
    expected = (np.diff(energy) ** 2).mean(axis=1) / energy.var(axis=1, ddof=1)
    np.testing.assert_allclose(ebfmi(np.split(energy, [1, 400], axis=1)), expected, rtol=1e-9)


def test_kernels_compile_with_nowhere_to_cache(tmp_path):
    package = shutil.copytree(
        Path(sd.__file__).parent,
        tmp_path / "streamdiag",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    # A file in the way stops even root from making a folder.
    for blocked in (
        package / "stats/__pycache__",
        package / "tracking/__pycache__",
        tmp_path / "h",
    ):
        blocked.touch()
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "h"))
    environment = os.environ | homes | {"PYTHONPATH": str(tmp_path)}
    environment.pop("NUMBA_CACHE_DIR", None)
    code = (
        "import numpy as np, streamdiag as sd; print(sd.__file__);"
        "print(sd.replay(np.random.default_rng(0).normal(size=(4, 2000, 2))).status)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=tmp_path)
    assert printed.decode().split() == [str(package / "__init__.py"), "converged"]
