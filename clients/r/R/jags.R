# Samples an rjags model in chunks, which gives the same draws as one long call.

JAGS_MAX_DRAWS <- 100000 # unless the rule has a budget of its own
CHUNK_SECONDS <- 0.25
CHUNK_VALUES <- 2^20
# Each call of coda.samples has a cost of its own, which grows with the number of columns.
CHUNK_SECONDS_A_SERIES <- 2e-4

sd_jags <- function(model, variable.names, rule = sd_rule(), thin = 1, name = "jags",
                    monitor = NULL, progress = interactive()) {
  check_class(model, "jags", "model", "rjags::jags.model()")
  check_class(rule, "streamdiag_rule", "rule", "sd_rule()")
  check_whole(thin, "thin", 1)
  check_flag(progress, "progress")
  if (is.null(rule$max_draws) && is.null(rule$max_time)) rule$max_draws <- JAGS_MAX_DRAWS
  first_iteration <- model$iter() + thin
  sampler <- jags_sampler(model, variable.names, thin)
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
    coda::mcmc(draws[kept, , drop = FALSE], start = first_iteration + burn_in * thin, thin = thin)
  })
  structure(coda::mcmc.list(chains), verdict = verdict, run = run$id)
}

without_verdict <- function(cause) {
  warning("There is no verdict, so all the draws are returned unchecked. ", cause, call. = FALSE)
  NULL
}

# Keeps every chunk, so that the result does not depend on the monitor. The first is one draw.
jags_sampler <- function(model, variables, thin) {
  sample <- function(count) {
    rjags::coda.samples(model, variables, count * thin, thin, na.rm = FALSE, progress.bar = "none")
  }
  first <- sample(1)
  values <- do.call(rbind, first)
  defined <- colSums(is.na(values) & !is.nan(values)) == 0 # an array may have unused elements
  plain <- function(chunk) lapply(chunk, function(chain) unclass(chain)[, defined, drop = FALSE])
  sampler <- new.env(parent = emptyenv())
  sampler$names <- names(which(defined))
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
  if (progress) on.exit(message())
  while (!all(suspendInterrupts(mapply(sd_push, chains, chunk)))) {
    began <- now()
    count <- min(count, run$state$limit - made)
    chunk <- suspendInterrupts(sampler$more(count)) # or rjags would leave its monitors set
    made <- made + count
    if (progress) message("\r", whole(made), " draws of each chain", appendLF = FALSE)
    count <- ceiling(min(count * min(2, seconds / since(began)), max(100, CHUNK_VALUES / series)))
  }
}
