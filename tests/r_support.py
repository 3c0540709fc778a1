"""What the tests of the R package share."""

from support import ROOT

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
