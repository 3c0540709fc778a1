# What all the drivers share: their arguments, the cap, the warnings and the verdict's report.

DEFAULT_MAX_DRAWS <- 100000 # unless the rule has a budget of its own

need_package <- function(package, caller, source = "CRAN") {
  if (!requireNamespace(package, quietly = TRUE)) {
    fail("input", caller, " needs the package ", package, ". Install it from ", source, ".")
  }
}

# The arguments that every driver takes, checked. `earlier` is from earlier_run().
new_driver <- function(rule, name, monitor, progress, continue_from) {
  check_class(rule, "streamdiag_rule", "rule", "sd_rule()")
  if (!is.null(rule$max_draws)) check_whole(rule$max_draws, "max_draws", 1)
  check_text(name, "name")
  check_flag(progress, "progress")
  monitor <- monitor_of(continue_from, monitor)
  list(rule = rule, name = name, monitor = monitor, progress = progress,
       earlier = earlier_run(continue_from, monitor))
}

# The driver with a cap in its rule. `draws` is the sampler's own setting for its length, if given.
# Like `max_draws`, it counts the draws that are held from an earlier run.
with_cap <- function(driver, draws = NULL) {
  caps <- c(driver$rule$max_draws, draws)
  usual <- if (is.null(driver$rule$max_time)) sum(driver$earlier$held, DEFAULT_MAX_DRAWS)
  driver$rule$max_draws <- if (length(caps)) min(caps) else usual
  driver
}

# Called before a compilation or a burn-in, which would be wasted if there were no monitor.
check_monitor <- function(driver) invisible(new_locator(driver$monitor))

# `starts` has an element for each chain. The warning is shown at once, as the run may take days.
warn_if_one_start <- function(starts, remedy) {
  if (length(starts) > 1L && length(unique(starts)) == 1L) {
    warn("All ", length(starts), " chains start at one point, so they may agree and yet all ",
         "miss another mode. ", remedy, at_once = TRUE)
  }
}

# The verdict that `expression` waits for, or NULL with a warning, since the draws must not be lost.
verdict_if_any <- function(expression) {
  without <- function(cause) {
    warn("There is no verdict, so all the draws are returned unchecked. ", cause)
    NULL
  }
  tryCatch(
    expression,
    streamdiag_error = function(error) without(conditionMessage(error)),
    interrupt = function(interrupt) without("The wait for it was interrupted.")
  )
}

# `failure` is what the sampler said, if it failed.
check_has_draws <- function(draws, verdict, failure = NULL) {
  if (isTRUE(draws == 0)) {
    ended <- paste0("The run ended", sprintf(" (%s)", verdict$status))
    fail("sampler", failure %||% paste(ended, "before every chain had a draw after warm-up, so",
                                       "there is no result."))
  }
}

report_verdict <- function(verdict, progress) {
  if (is.null(verdict)) return()
  text <- paste(format(verdict), collapse = "\n")
  if (verdict$status != "converged") warning(text, call. = FALSE) else if (progress) message(text)
}
