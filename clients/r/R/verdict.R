# How a run ended, and why.

REMARKS <- c(fixed = "Fixed, so not judged", undefined = "NaN in every draw, so not judged",
             rare = "Few draws differ from the rest, so poorly estimated")
TREND_TESTS <- c("trend", "slow")

as_verdict <- function(fields) {
  for (kind in names(REMARKS)) fields[[kind]] <- as_strings(fields[[kind]])
  fields$findings <- lapply(fields$findings, as_finding)
  structure(fields, class = "streamdiag_verdict")
}

as_finding <- function(fields) {
  fields$parameters <- as_strings(fields$parameters)
  fields$chains <- as.integer(unlist(fields$chains))
  fields
}

finding_text <- function(finding) printable(paste(finding$message, finding$remedy))

# Under findings, the worst miss of each threshold that they have not stated is enough.
blockers_to_show <- function(verdict) {
  blockers <- verdict$blockers
  if (!length(verdict$findings)) return(blockers)
  stated <- sub("^low_energy$", "ebfmi", vapply(verdict$findings, `[[`, "", "kind"))
  conditions <- vapply(blockers, `[[`, "", "condition")
  over_budget <- conditions == "divergences" & vapply(blockers, function(b) isTRUE(b$target > 0), NA)
  shown <- (over_budget | !conditions %in% stated) & !duplicated(conditions)
  thresholds <- shown & !conditions %in% TREND_TESTS
  blockers[if (any(thresholds)) thresholds else shown]
}

format.streamdiag_verdict <- function(x, ...) {
  headline <- sprintf("%s: %.0f draws of each chain, after a burn-in of %.0f", x$status,
                      x$draws - x$burn_in, x$burn_in)
  findings <- vapply(x$findings, finding_text, "")
  blockers <- vapply(blockers_to_show(x), function(blocker) blocker$message, "")
  passed_over <- Filter(length, unclass(x)[names(REMARKS)])
  remarks <- sprintf("%s: %s.", REMARKS[names(passed_over)],
                     vapply(passed_over, toString, "", width = 80))
  printable(c(headline, sprintf("  %s", c(findings, blockers, remarks))))
}

print.streamdiag_verdict <- function(x, ...) {
  writeLines(format(x))
  invisible(x)
}
