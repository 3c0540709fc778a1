# Starting and opening runs, and what can be done with one.

sd_start <- function(name, names, chains = 4, rule = sd_rule(), sequential = FALSE, groups = NULL,
                     monitor = NULL, max_treedepth = NULL, rejoin_within = NULL,
                     continue_from = NULL, most_draws = NULL) {
  check_text(name, "name")
  monitor <- monitor_of(continue_from, monitor)
  earlier <- if (!is.null(continue_from)) open_earlier(continue_from, monitor)
  if (!is.null(earlier)) {
    if (missing(names)) names <- earlier$names
    if (missing(chains)) chains <- earlier$chains
    if (missing(groups)) groups <- earlier$state$groups
    max_treedepth <- max_treedepth %||% earlier$state$max_treedepth
  }
  if (!is.character(names) || !length(names) || anyNA(names)) {
    fail("input", "names is ", shown(names), ". Give a string for each column.")
  }
  check_whole(chains, "chains", 1)
  check_class(rule, "streamdiag_rule", "rule", "sd_rule()")
  check_flag(sequential, "sequential")
  spec <- list(name = name, names = I(as.vector(names)), chains = chains, sequential = sequential,
               interface = "r")
  if (!is.null(max_treedepth)) check_whole(max_treedepth, "max_treedepth", 1)
  spec$max_treedepth <- max_treedepth
  if (!is.null(most_draws)) check_whole(most_draws, "most_draws", 1)
  spec$most_draws <- most_draws
  spec$rejoin_within <- in_seconds(rejoin_within)
  if (length(rule)) spec$rule <- unclass(rule)
  if (!is.null(groups)) spec$groups <- I(match(groups, unique(groups)) - 1L)
  locator <- new_locator(monitor)
  opened <- ask(locator, "start", key = new_token(), spec = spec, continue_from = earlier$id)
  run <- new_run(locator, opened, spec)
  if (!is.null(earlier) && is.null(opened$continued_from)) {
    sd_stop(run)
    ask_about(run, "remove")
    fail("monitor", "The monitor is too old to go on from a run. Upgrade it, and restart it.")
  }
  for (text in opened$warnings) warn(text)
  if (!is.null(opened$notice)) message(printable(opened$notice))
  run
}

sd_open <- function(name, monitor = NULL) {
  check_text(name, "name")
  open_run(new_locator(monitor), name)
}

open_run <- function(locator, name) {
  opened <- ask(locator, "open", run = name)
  new_run(locator, opened, opened$spec)
}

new_run <- function(locator, opened, spec) {
  facts <- list(id = opened$run, name = spec$name, names = as_strings(spec$names),
                chains = spec$chains, held = opened$held %||% 0)
  state <- list2env(parent = emptyenv(), c(facts, list(
    locator = locator, groups = unlist(spec$groups), max_treedepth = spec$max_treedepth,
    buffers = list(), stop = FALSE, revision = 0, limit = Inf, deadline = Inf
  )))
  apply_orders(state, opened$orders)
  structure(c(facts, state = state), class = "streamdiag_run")
}

run_state <- function(run) {
  check_class(run, "streamdiag_run", "run", "sd_start() or sd_open()")
  run$state
}

ask_about <- function(run, type, ...) ask(run_state(run)$locator, type, run = run$id, ...)

# So that an answer covers the draws pushed here. It does not raise a chain's refusal or loss.
flush_pushed <- function(run) {
  if (!is.null(sender <- sender_of(run_state(run)))) flush_sender(sender, buffers = list())
}

sd_status <- function(run) {
  flush_pushed(run)
  ask_about(run, "status", fresh = TRUE)$status
}

sd_events <- function(run) {
  events <- list()
  while (length(more <- ask_about(run, "events", since = length(events))$events)) {
    events <- c(events, more)
  }
  events
}

sd_verdict <- function(run) fetch_verdict(run, 0)

sd_wait <- function(run, timeout = Inf, keep_waiting = FALSE) {
  if (!(is.numeric(timeout) && isTRUE(timeout >= 0))) {
    fail("input", "timeout is ", shown(timeout), ". Give a number of seconds.")
  }
  check_flag(keep_waiting, "keep_waiting")
  deadline <- now() + timeout
  flush_pushed(run)
  repeat {
    verdict <- tryCatch(fetch_verdict(run, max(0, min(2, deadline - now())), !keep_waiting),
                        streamdiag_unreachable = function(away) NULL)
    if (!is.null(verdict)) return(verdict)
    if (now() >= deadline) {
      fail("timeout", "Run ", run$name, " has no verdict after ", timeout, " s.")
    }
  }
}

sd_stop <- function(run) {
  flush_pushed(run)
  repeat {
    ask_about(run, "stop") # again each time: a restarted monitor forgets it
    if (!is.null(verdict <- fetch_verdict(run, 2))) return(verdict)
  }
}

fetch_verdict <- function(run, seconds, unless_abandoned = FALSE) {
  answer <- ask_about(run, "verdict", wait = seconds, unless_abandoned = unless_abandoned)
  verdict <- answer[["verdict"]] %||% answer[["unrecorded"]]
  if (is.null(verdict) && unless_abandoned && !is.null(answer$abandoned)) {
    fail("abandoned", answer$abandoned)
  }
  if (is.null(verdict)) return(NULL)
  tell_chains(run, list(stop = TRUE))
  as_verdict(verdict)
}

# So that the next push obeys these orders. The sender may belong to another object for this run.
tell_chains <- function(run, orders) {
  sender <- sender_of(run$state)
  for (state in c(run$state, sender$run)) apply_orders(state, orders)
  for (buffer in c(run$state$buffers, sender$buffers)) buffer$room <- 0L
}

sd_draws <- function(run, all = FALSE, warmup = FALSE) {
  check_flag(all, "all")
  check_flag(warmup, "warmup")
  flush_pushed(run)
  status <- ask_about(run, "status")$status
  span <- c(0, shortest_chain(status, warmup))
  if (!(all || warmup || is.null(status$verdict))) {
    span <- c(status$verdict$burn_in, status$verdict$draws)
  }
  read_draws(run, span[1L], diff(span), warmup)
}

shortest_chain <- function(status, warmup = FALSE) {
  min(vapply(status$chains, `[[`, 0, if (warmup) "warmup" else "draws"))
}

read_draws <- function(run, start, count, warmup = FALSE) {
  columns <- length(run$names)
  values <- array(NA_real_, c(count, run$chains, columns),
                  list(iteration = NULL, chain = NULL, variable = run$names))
  for (chain in seq_len(run$chains)) {
    for (block in row_blocks(count, columns)) {
      rows <- length(block)
      payload <- ask_about(run, "read", chain = chain - 1L, start = start + block[1L] - 1,
                           rows = rows, warmup = warmup)$payload
      read <- readBin(payload, "double", rows * columns, 8L, endian = "little")
      values[block, chain, ] <- matrix(read, rows, byrow = TRUE)
    }
  }
  values
}

print.streamdiag_run <- function(x, ...) {
  cat("<Run ", printable(x$name), " (", x$id, "): ", x$chains, " chains, ", length(x$names),
      " names>\n", sep = "")
  invisible(x)
}
