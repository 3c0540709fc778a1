"""The manual's programs that need no sampler, run as they are printed."""

import re
import subprocess
import sys

import pytest
from support import ROOT, need_module

# What the shorter examples take as given.
GIVEN = """
import pathlib, types
import numpy as np
import streamdiag as sd

draws = np.random.default_rng(0).normal(size=(4, 1100, 2))
chains, checkpoint = draws[:, :, 0], types.SimpleNamespace(count=1000)
pathlib.Path("evaluations.csv").write_text("judge,correct\\n" + "a,1\\na,0\\nb,1\\nb,1\\n" * 3)
run = sd.start("my-run", ["mu", "tau"], rule=sd.Rule(auto_stop=False))
run.extend(draws)
run.flush()
"""


def output(page, number, folder, before="", after=""):
    code = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[number]
    (folder / "program.py").write_text(before + code + after)
    command = [sys.executable, "program.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(("page", "number"), [("README.md", 1)])
def test_a_whole_program_converges(page, number, tmp_path):
    assert output(page, number, tmp_path).startswith("converged")


@pytest.mark.parametrize(
    ("page", "module", "expression", "expected"),
    [
        ("diagnostics", "pandas", "result.judgement.status", "converged"),
    ],
)
def test_an_example_runs(page, module, expression, expected, tmp_path):
    need_module(module)
    after = f"print({expression})\nrun.stop()\n"
    assert output(f"docs/{page}.md", 0, tmp_path, GIVEN, after) == expected + "\n"
