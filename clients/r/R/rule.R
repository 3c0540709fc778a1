# The stop rule's settings.

PER_PATTERN <- c("ess", "mcse", "within")

# The defaults and the checks are the monitor's, so that every client has the same.
sd_rule <- function(rhat = NULL, ess = NULL, min_draws = NULL, auto_stop = NULL, psrf = NULL,
                    geweke = NULL, mcse = NULL, only = NULL, ignore = NULL, max_draws = NULL,
                    max_time = NULL, max_divergences = NULL, give_up = NULL, within = NULL,
                    quantiles = NULL, count_warmup = NULL) {
  max_time <- in_seconds(max_time)
  quantiles <- unlist(quantiles, use.names = FALSE)
  rule <- Filter(Negate(is.null), mget(names(formals())))
  for (setting in intersect(PER_PATTERN, names(rule))) {
    rule[[setting]] <- by_pattern(rule[[setting]], setting)
  }
  structure(rule, class = "streamdiag_rule")
}

sd_set_rule <- function(run, ...) {
  given <- list(...)
  is_whole <- length(given) == 1L && inherits(given[[1L]], "streamdiag_rule")
  is_named <- length(names(given)) && all(names(given) %in% names(formals(sd_rule)))
  if (!(is_whole || is_named)) {
    fail("input", "Give settings of sd_rule() by their full names, as in ess = 4000, or one whole ",
         "rule. The settings are ", toString(names(formals(sd_rule))), ".")
  }
  settings <- unclass(if (is_whole) given[[1L]] else sd_rule(...))
  flush_pushed(run)
  reply <- ask_about(run, "set_rule", settings = settings, replace = is_whole, key = new_token(),
                     clear = I(as.character(names(Filter(is.null, given)))), interface = "r")
  tell_chains(run, reply$orders)
  for (text in reply$warnings) warn(text)
  message(printable(reply$message))
  invisible(run)
}

# One number, or a list of numbers named by pattern. A number with no name is for all the rest.
by_pattern <- function(given, setting) {
  is_number <- function(value) is.numeric(value) && length(value) == 1L && is.finite(value)
  values <- if (is.numeric(given) || is.list(given)) as.list(given) else list()
  patterns <- names(values) %||% character(length(values))
  is_rest <- !nzchar(patterns)
  names(values) <- replace(patterns, is_rest, "*")
  if (!length(values) || !all(vapply(values, is_number, NA)) || anyNA(patterns) ||
      anyDuplicated(names(values))) {
    fail("input", setting, " is ", shown(given), ". Give a number, or one for each pattern and at ",
         "most one with no name for the rest, as in c(tau = 4000, 400).")
  }
  if (all(is_rest)) values[[1L]] else values[order(is_rest)]
}

in_seconds <- function(time) {
  if (inherits(time, "difftime")) as.numeric(time, units = "secs") else time
}
