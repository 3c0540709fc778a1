# Samples an rjags model in chunks, which gives the same draws as one long call.

JAGS_MAX_DRAWS <- 100000 # unless the rule has a budget of its own
CHUNK_SECONDS <- 0.25
CHUNK_VALUES <- 2^20
# Each call of coda.samples has a cost of its own, which grows with the number of columns.
CHUNK_SECONDS_A_SERIES <- 2e-4
FINDINGS_SECONDS <- 1 # between requests for them

sd_jags <- function(model, variable.names, rule = sd_rule(), thin = 1, name = "jags",
                    monitor = NULL, progress = interactive(), deviance = TRUE) {
  check_class(model, "jags", "model", "rjags::jags.model()")
  check_class(rule, "streamdiag_rule", "rule", "sd_rule()")
  check_whole(thin, "thin", 1)
  check_flag(progress, "progress")
  check_flag(deviance, "deviance")
  if (is.null(rule$max_draws) && is.null(rule$max_time)) rule$max_draws <- JAGS_MAX_DRAWS
  first_iteration <- model$iter() + thin
  sampler <- jags_sampler(model, variable.names, thin, deviance)
  run <- sd_start(name, sampler$names, model$nchain(), rule, monitor = monitor)
  verdict <- tryCatch(
    sample_to_verdict(run, sampler, progress),
    streamdiag_error = function(error) without_verdict(conditionMessage(error)),
    interrupt = function(interrupt) without_verdict("The wait for it was interrupted.")
  )
  if (!is.null(verdict) && verdict$status != "converged") {
    warning(paste(format(verdict), collapse = "\n"), call. = FALSE)
  }
  chains <- lapply(seq_len(run$chains), function(chain) {
    draws <- do.call(rbind, lapply(sampler$chunks, `[[`, chain))
    burn_in <- verdict$burn_in %||% 0
    kept <- burn_in + seq_len((verdict$draws %||% nrow(draws)) - burn_in)
    coda::mcmc(draws[kept, sampler$returned, drop = FALSE], first_iteration + burn_in * thin,
               thin = thin)
  })
  structure(coda::mcmc.list(chains), verdict = verdict, run = run$id)
}

without_verdict <- function(cause) {
  warning("There is no verdict, so all the draws are returned unchecked. ", cause, call. = FALSE)
  NULL
}

# Keeps every chunk, so that the result does not depend on the monitor. The first is one draw.
# A deviance that was not asked for is sent as the statistic loglik__: the monitor reads that as
# the log density, and does not judge it.
jags_sampler <- function(model, variables, thin, deviance) {
  if (deviance || "deviance" %in% variables) rjags::load.module("dic", quiet = TRUE)
  added <- if (deviance && !"deviance" %in% c(variables, stats::variable.names(model))) "deviance"
  sample <- function(count) {
    rjags::coda.samples(model, c(variables, added), count * thin, thin, na.rm = FALSE,
                        progress.bar = "none")
  }
  # A model with no data has no deviance.
  first <- withCallingHandlers(sample(1), warning = function(warning) {
    if (length(added) && grepl("deviance", conditionMessage(warning))) invokeRestart("muffleWarning")
  })
  added <- intersect(added, coda::varnames(first))
  values <- do.call(rbind, first)
  defined <- colSums(is.na(values) & !is.nan(values)) == 0 # an array may have unused elements
  sampler <- new.env(parent = emptyenv())
  sampler$returned <- !names(which(defined)) %in% added
  if (!any(sampler$returned)) {
    fail("input", "variable.names is ", shown(variables), ". Give nodes of the model.")
  }
  sampler$names <- replace(names(which(defined)), !sampler$returned, "loglik__")
  plain <- function(chunk) lapply(chunk, function(chain) {
    draws <- unclass(chain)[, defined, drop = FALSE]
    draws[, !sampler$returned] <- -draws[, !sampler$returned] / 2
    colnames(draws) <- sampler$names
    draws
  })
  sampler$chunks <- list(plain(first))
  sampler$more <- function(count) {
    sampler$chunks[[length(sampler$chunks) + 1L]] <- plain(sample(count))
  }
  sampler
}

# Ctrl-C, or an error in JAGS, stops the run and keeps what there is.
sample_to_verdict <- function(run, sampler, progress) {
  stop_early <- function(cause) {
    if (inherits(cause, "streamdiag_error")) stop(cause)
    if (inherits(cause, "error")) warning("JAGS failed. ", conditionMessage(cause), call. = FALSE)
    sd_stop(run)
  }
  tryCatch(sample_until_stopped(run, sampler, progress), interrupt = stop_early, error = stop_early)
  sd_close(run)
  sd_wait(run)
}

sample_until_stopped <- function(run, sampler, progress) {
  chains <- lapply(seq_len(run$chains), sd_chain, run = run)
  series <- run$chains * length(run$names)
  seconds <- max(CHUNK_SECONDS, CHUNK_SECONDS_A_SERIES * series)
  chunk <- sampler$chunks[[1L]]
  made <- count <- 1
  watcher <- list2env(list(run = run, seen = 0, asked = 0), parent = emptyenv())
  if (progress) on.exit({
    stop_asking(watcher)
    message()
  })
  while (!all(suspendInterrupts(mapply(sd_push, chains, chunk)))) {
    began <- now()
    count <- min(count, run$state$limit - made)
    chunk <- suspendInterrupts(sampler$more(count)) # or rjags would leave its monitors set
    made <- made + count
    if (progress) {
      for (finding in new_findings(watcher)) message("\r", finding_text(finding))
      message("\r", whole(made), " draws of each chain", appendLF = FALSE)
    }
    count <- ceiling(min(count * min(2, seconds / since(began)), max(100, CHUNK_VALUES / series)))
  }
}

# The findings announced since the last call. A reply is collected by a later call, so that JAGS
# never waits for the monitor.
new_findings <- function(watcher) {
  events <- list()
  if (!is.null(watcher$socket) && is_ready(watcher$socket, POLLIN)) {
    events <- decode(receive_frame(watcher$socket))$events
    watcher$seen <- watcher$seen + length(events)
    stop_asking(watcher)
  }
  if (since(watcher$asked) > if (is.null(watcher$socket)) FINDINGS_SECONDS else CONNECT_SECONDS) {
    stop_asking(watcher)
    watcher$socket <- open_socket(watcher$run$state$locator$info)
    watcher$asked <- now()
    send_frames(watcher$socket,
                encode(list(type = "events", run = watcher$run$id, since = watcher$seen)))
  }
  Filter(Negate(is.null), lapply(events, `[[`, "finding"))
}

stop_asking <- function(watcher) {
  if (!is.null(watcher$socket)) close_socket(watcher$socket)
  watcher$socket <- NULL
}
