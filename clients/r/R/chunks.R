# The loop for samplers that can go on from where they stopped: sample a chunk, push it, repeat.
#
# A sampler is a list. `more(count)` returns a chunk, which has a matrix of that many draws for each
# chain, and `first` is a chunk of one draw. `program` names the sampler in messages, `thin` and
# `first_iteration` number its draws, and the columns in `hidden` are sent but not returned.

CHUNK_SECONDS <- 0.25
CHUNK_VALUES <- 2^20
# Each call of a sampler has a cost of its own, which grows with the number of columns.
CHUNK_SECONDS_A_SERIES <- 2e-4

# Returns an mcmc.list. Every chunk is kept here, so that the result does not depend on the monitor.
sample_in_chunks <- function(sampler, rule, name, monitor, progress) {
  sampler <- recording(sampler)
  run <- sd_start(name, sampler$names, length(sampler$first), rule, monitor = monitor,
                  rejoin_within = 0)
  verdict <- verdict_if_any(sample_to_verdict(run, sampler, progress))
  report_verdict(verdict, progress)
  burn_in <- verdict$burn_in %||% 0
  chains <- lapply(seq_len(run$chains), function(chain) {
    draws <- do.call(rbind, lapply(sampler$chunks, `[[`, chain))
    kept <- burn_in + seq_len((verdict$draws %||% nrow(draws)) - burn_in)
    coda::mcmc(draws[kept, !sampler$names %in% sampler$hidden, drop = FALSE],
               sampler$first_iteration + burn_in * sampler$thin, thin = sampler$thin)
  })
  structure(coda::mcmc.list(chains), verdict = verdict, run = run$id)
}

# The sampler as an environment that keeps its chunks, without the unused elements of its arrays.
recording <- function(sampler) {
  values <- do.call(rbind, sampler$first)
  defined <- colSums(is.na(values) & !is.nan(values)) == 0
  cut <- function(chunk) lapply(chunk, function(draws) draws[, defined, drop = FALSE])
  recorder <- list2env(sampler, parent = emptyenv())
  recorder$names <- colnames(values)[defined]
  recorder$chunks <- list(cut(sampler$first))
  recorder$more <- function(count) {
    chunk <- cut(sampler$more(count))
    recorder$chunks[[length(recorder$chunks) + 1L]] <- chunk
  }
  recorder
}

# Ctrl-C, or an error in the sampler, ends the run and keeps what there is.
sample_to_verdict <- function(run, sampler, progress) {
  cause <- tryCatch(sample_until_stopped(run, sampler, progress), interrupt = identity,
                    error = identity)
  if (inherits(cause, "streamdiag_error")) stop(cause)
  if (inherits(cause, "interrupt")) sd_stop(run)
  if (inherits(cause, "error")) {
    text <- paste(sampler$program, "failed.", conditionMessage(cause))
    warning(one_line(text), call. = FALSE)
    sd_fail(run, text)
    sd_wait(run) # closing would take the error back
  }
  sd_close(run)
  sd_wait(run)
}

sample_until_stopped <- function(run, sampler, progress) {
  chains <- lapply(seq_len(run$chains), sd_chain, run = run)
  series <- run$chains * length(run$names)
  seconds <- max(CHUNK_SECONDS, CHUNK_SECONDS_A_SERIES * series)
  chunk <- sampler$chunks[[1L]]
  made <- count <- 1
  display <- new_progress(run)
  on.exit(end_progress(display))
  while (!all(suspendInterrupts(mapply(sd_push, chains, chunk)))) {
    began <- now()
    count <- min(count, run$state$limit - made)
    chunk <- sampler$more(count)
    made <- made + count
    if (progress) show_progress(display, made)
    count <- ceiling(min(count * min(2, seconds / since(began)), max(100, CHUNK_VALUES / series)))
  }
}
