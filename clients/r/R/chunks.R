# The loop for samplers that can go on from where they stopped: sample a chunk, push it, repeat.
#
# A chunk has a matrix of draws for each chain. A sampler is a list of:
#   chains, setup     its count of chains, and its description from new_setup()
#   begin()           readies the chains, and returns `first`, a chunk of one draw, and `warmup`,
#                     how many draws from that one on are warm-up
#   more(count)       the next chunk
#   unfinished()      the chunk that an interrupt cut short, or NULL
#   state()           what `begin` would need in order to go on from here
#   hidden            the columns that are sent but not returned

# A verdict is heard a chunk or two late, so a chunk is this share of the draws so far.
CHUNK_SHARE <- 1 / 16
# But it is long enough for the fixed cost of a call, taken to be the time of the quickest chunk, to
# be only this share of its time.
CALL_SHARE <- 1 / 20
# The longest time of a chunk. A wide model gets more, since that fixed cost grows with its columns.
CHUNK_SECONDS <- 0.25
CHUNK_SECONDS_A_SERIES <- 1e-4
CHUNK_VALUES <- 2^20 # at most
RESTART_BURN_IN <- 1000 # iterations, for chains that go on without their whole state

# Returns an mcmc.list. Every chunk is kept here, so that the result does not depend on the monitor.
sample_in_chunks <- function(sampler, driver) {
  earlier <- driver$earlier
  record <- list2env(parent = emptyenv(), list(
    names = earlier$run$names, draws = earlier$held %||% 0,
    chunks = if (!is.null(earlier)) list(held_draws(earlier))
  ))
  if (is.null(earlier)) begin_sampler(sampler, record)
  run <- sd_start(driver$name, record$names, sampler$chains, driver$rule, monitor = driver$monitor,
                  rejoin_within = 0, continue_from = earlier$run)
  check_held(run, earlier)
  save_with_run(run, "setup", sampler$setup)
  verdict <- if (run$state$stop) sd_wait(run) # the held draws are enough
  if (is.null(verdict)) {
    if (!is.null(earlier)) {
      end <- function(cause) sd_stop(run)
      withCallingHandlers(begin_sampler(sampler, record), error = end, interrupt = end)
    }
    verdict <- verdict_if_any(sample_to_verdict(run, sampler, record, driver$progress))
  }
  check_has_draws(verdict$draws %||% record$draws, verdict)
  report_verdict(verdict, driver$progress)
  structure(as_mcmc_list(record, sampler, verdict), verdict = verdict, run = run$id)
}

# The burn-in of chains that go on from their last draws with no saved state.
restart_burn_in <- function(program, earlier, given) {
  burn_in <- if (given) given else RESTART_BURN_IN
  report_new_warmup(program, earlier, burn_in)
  burn_in
}

as_mcmc_list <- function(record, sampler, verdict) {
  burn_in <- verdict$burn_in %||% 0
  kept <- burn_in + seq_len((verdict$draws %||% record$draws) - burn_in)
  setup <- sampler$setup
  coda::mcmc.list(lapply(seq_len(sampler$chains), function(chain) {
    draws <- do.call(rbind, lapply(record$chunks, `[[`, chain))
    coda::mcmc(draws[kept, !record$names %in% sampler$hidden, drop = FALSE],
               setup$first_iteration + burn_in * setup$thin, thin = setup$thin)
  }))
}

# The first draw shows the columns, less the unused elements of arrays.
begin_sampler <- function(sampler, record) {
  start <- sampler$begin()
  values <- do.call(rbind, start$first)
  defined <- colnames(values)[colSums(is.na(values) & !is.nan(values)) == 0]
  record$names <- record$names %||% defined
  odd <- c(setdiff(variable_of(defined), variable_of(record$names)), setdiff(record$names, defined))
  if (length(odd)) {
    fail("input", "Only one of this sampler and the earlier run has ", toString(odd, width = 80),
         ". Record the same nodes, or leave out continue_from.")
  }
  record$columns <- match(record$names, colnames(values))
  record$first <- start$first
  record$warmup_left <- start$warmup
}

# Ctrl-C, or an error in the sampler, ends the run and keeps what there is.
sample_to_verdict <- function(run, sampler, record, progress) {
  chains <- lapply(seq_len(run$chains), sd_chain, run = run)
  cause <- tryCatch(sample_until_stopped(run, chains, sampler, record, progress),
                    interrupt = identity, error = identity)
  if (inherits(cause, "streamdiag_error")) stop(cause)
  if (inherits(cause, "interrupt")) {
    if (!is.null(chunk <- sampler$unfinished())) push_chunk(chains, record, chunk)
    sd_stop(run)
  }
  if (inherits(cause, "error")) {
    text <- paste(sampler$setup$program, "failed.", conditionMessage(cause))
    warn(one_line(text))
    sd_fail(run, text)
    sd_wait(run) # before closing, which would clear the error
  }
  sd_close(run)
  if (!inherits(cause, "error") && !record$warmup_left) {
    save_with_run(run, "state", c(draws = record$draws, sampler$state()))
  }
  sd_wait(run)
}

sample_until_stopped <- function(run, chains, sampler, record, progress) {
  series <- run$chains * length(run$names)
  longest <- max(CHUNK_SECONDS, CHUNK_SECONDS_A_SERIES * series)
  quickest <- Inf
  made <- count <- 1
  display <- new_progress(run)
  on.exit(end_progress(display))
  is_stopped <- push_chunk(chains, record, record$first)
  while (!is_stopped) {
    began <- now()
    left <- if (record$warmup_left) record$warmup_left else run$state$limit - record$draws
    count <- max(1, min(count, left))
    # A draw that was made but not kept would leave a gap if the run is continued.
    is_stopped <- suspendInterrupts(push_chunk(chains, record, sampler$more(count)))
    Sys.sleep(0) # R checks for Ctrl-C here; it might otherwise not do so for many chunks
    made <- made + count
    if (progress) show_progress(display, if (record$warmup_left) 0 else record$draws)
    seconds <- max(since(began), 1e-4)
    quickest <- min(quickest, seconds)
    rate <- count / seconds
    wanted <- max(record$warmup_left, CHUNK_SHARE * made, rate * quickest / CALL_SHARE)
    count <- ceiling(min(wanted, 4 * count, rate * longest, max(100, CHUNK_VALUES / series)))
  }
}

# Whether to stop. A chunk is all warm-up, or has none.
push_chunk <- function(chains, record, chunk) {
  chunk <- lapply(chunk, function(draws) draws[, record$columns, drop = FALSE])
  is_warmup <- record$warmup_left > 0
  suspendInterrupts({
    if (is_warmup) {
      record$warmup_left <- record$warmup_left - nrow(chunk[[1L]])
    } else {
      record$chunks[[length(record$chunks) + 1L]] <- chunk
      record$draws <- record$draws + nrow(chunk[[1L]])
    }
    stops <- mapply(sd_push, chains, chunk, MoreArgs = list(warmup = is_warmup))
    sender <- sender_of(chains[[1L]]$buffer$run)
    send_due(sender, at_once = TRUE) # or the draws would wait here for the next chunk
    all(stops) || sender$run$stop
  })
}
