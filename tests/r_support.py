"""What the tests and the benchmarks of the R package share."""

import contextlib
import os
import subprocess

import pytest
from support import CI_R, ROOT, need_program, rscript

import streamdiag as sd

PACKAGE = ROOT / "clients/r"
RULE = sd.Rule()

CONFIRM = f"""
confirm <- function(draws, truth) {{
  figures <- c("mean", "mcse_mean", "rhat", "ess_bulk", "ess_tail")
  table <- do.call(summarise_draws, c(list(as_draws_array(draws)), figures))
  stopifnot(nrow(table) == length(truth), abs(table$mean - truth) < 4 * table$mcse_mean,
            table$rhat <= {RULE.rhat}, table$ess_bulk >= {RULE.ess}, table$ess_tail >= {RULE.ess})
}}
"""


@contextlib.contextmanager
def installed(library, *, newest=False):
    """The package, installed in this folder as a user would install it, for R to find meanwhile.

    With `newest`, the R on the path is the one that CI installs with Stan, brms and NIMBLE.
    """
    with pytest.MonkeyPatch.context() as patch:
        if newest and CI_R.exists():
            activated = [need_program("micromamba"), "run", "-p", CI_R, "env", "-0"]
            for setting in subprocess.check_output(activated, text=True).split("\0")[:-1]:
                patch.setenv(*setting.split("=", 1))
            patch.delenv("R_LIBS", raising=False)  # it may hold packages built for another R
        patch.setenv("R_LIBS", str(library), prepend=os.pathsep)
        rscript("", "pbdZMQ", "jsonlite")
        install = [need_program("R"), "CMD", "INSTALL", "-l", library, PACKAGE]
        subprocess.run(install, check=True, capture_output=True)
        yield
