# How a run ended, and why.

PASSED_OVER <- c(fixed = "Fixed, so not judged", undefined = "NaN in every draw, so not judged",
                 rare = "Few draws differ from the rest, so poorly estimated")

as_verdict <- function(fields) {
  for (kind in names(PASSED_OVER)) fields[[kind]] <- as.character(unlist(fields[[kind]]))
  structure(fields, class = "streamdiag_verdict")
}

format.streamdiag_verdict <- function(x, ...) {
  headline <- sprintf("%s: %.0f draws of each chain, after a burn-in of %.0f", x$status,
                      x$draws - x$burn_in, x$burn_in)
  blockers <- vapply(x$blockers, function(blocker) blocker$message, "")
  passed_over <- Filter(length, unclass(x)[names(PASSED_OVER)])
  remarks <- sprintf("%s: %s.", PASSED_OVER[names(passed_over)],
                     vapply(passed_over, toString, "", width = 80))
  printable(c(headline, sprintf("  %s", c(blockers, remarks))))
}

print.streamdiag_verdict <- function(x, ...) {
  writeLines(format(x))
  invisible(x)
}
