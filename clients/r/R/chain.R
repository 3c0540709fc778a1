# What a sampler holds: it takes draws, and says when to stop.

LISTEN_SECONDS <- 0.02 # how often a sampler looks for the stop
LONGEST_ERROR <- 1000L # characters

sd_chain <- function(run, index, start = NULL, warmup_start = 0) {
  state <- run_state(run)
  check_whole(index, "index", 1, state$chains)
  key <- whole(index)
  if (!is.null(start)) {
    status <- sd_status(run)
    stored <- status$chains[[index]]
    check_whole(start, "start, the count of draws to keep from those stored,", state$held,
                stored$draws)
    check_whole(warmup_start, "warmup_start", 0, stored$warmup)
    state$buffers[[key]] <- new_buffer(state, index, start, warmup_start)
    if (stored$phase == "failed" || status$state == "abandoned") {
      send_state(state$buffers[key], NULL) # now, since its first draw may take long
    }
  }
  state$buffers[[key]] <- state$buffers[[key]] %||% new_buffer(state, index)
  structure(list(buffer = state$buffers[[key]]), class = "streamdiag_chain")
}

# Most pushes only copy a draw into the buffer, so that path avoids all but a few calls.
sd_push <- function(chain, draws, warmup = FALSE) {
  if (!inherits(chain, "streamdiag_chain")) {
    check_class(chain, "streamdiag_chain", "chain", "sd_chain()")
  }
  buffer <- .subset2(chain, "buffer")
  column <- buffer$filled + 1L
  labels <- attributes(draws)
  plain <- column <= buffer$room && is.double(draws) && length(draws) == buffer$columns &&
    (is.null(labels) || identical(labels, list(names = buffer$names))) &&
    identical(warmup, buffer$warmup) && buffer$pid == Sys.getpid() &&
    abs(proc.time()[[3L]] - buffer$listened) < LISTEN_SECONDS
  if (!plain) return(push_and_listen(buffer, draws, warmup))
  buffer$put(column, draws)
  buffer$filled <- column
  buffer$stop
}

push_and_listen <- function(buffer, draws, warmup) {
  values <- as_columns(buffer, draws)
  check_flag(warmup, "warmup")
  if (!is.null(buffer$refusal)) stop(buffer$refusal)
  if (buffer$closed) fail("input", chain_label(buffer), " is closed, and takes no more draws.")
  if (warmup && draw_count(buffer) > buffer$run$held) {
    fail("input", chain_label(buffer), " is past its warm-up. Send warm-up draws first.")
  }
  suspendInterrupts({
    sender <- attach_buffer(buffer)
    run <- sender$run
    add_draws(sender, buffer, values, warmup)
    send_due(sender)
    left <- run$limit - draw_count(buffer)
    if (!buffer$stop && (run$stop || left <= 0 || now() > run$deadline)) {
      buffer$stop <- TRUE
      empty_buffer(sender, buffer) # this may be the last push
      # If the limit has just been raised, the monitor must not wait for more from this chain.
      if (left <= 0) enqueue(sender, buffer, new_batch(buffer, stopped_at = run$limit))
      exchange(sender)
    }
    before_limit <- if (warmup || buffer$stop) Inf else left - 1
    buffer$room <- min(buffer$capacity, buffer$filled + before_limit)
    if (!is.null(buffer$refusal)) buffer$room <- 0L # so that the next push raises it
    buffer$listened <- proc.time()[[3L]]
    news <- sender$warnings
    sender$warnings <- character()
  })
  for (text in news) warn(text)
  buffer$stop
}

# One draw, or a matrix with one in each row, as a matrix with one in each column.
as_columns <- function(buffer, draws) {
  if (is.data.frame(draws)) draws <- as.matrix(draws)
  if (!(is.numeric(draws) || is.logical(draws))) {
    fail("input", chain_label(buffer), " was given ", class(draws[0L])[1L],
         " values. Give real numbers.")
  }
  is_block <- length(dim(draws)) > 1L
  values <- if (length(dim(draws)) == 2L) t(unclass(draws)) else as.matrix(c(unclass(draws)))
  if (length(dim(draws)) > 2L || nrow(values) != buffer$columns) {
    found <- if (is_block) paste(dim(draws), collapse = " x ") else length(draws)
    fail("input", chain_label(buffer), " was given ", found, " values, but the run has ",
         buffer$columns, " names. Give a value for each name, or a matrix with a column for each.")
  }
  labels <- rownames(values)
  if (identical(labels, buffer$names) || !setequal(labels, buffer$names)) return(values)
  values[buffer$names, , drop = FALSE]
}

sd_flush <- function(x) flush_chains(x, close = FALSE)

sd_close <- function(x) flush_chains(x, close = TRUE)

sd_fail <- function(x, error) {
  if (inherits(error, "condition")) {
    error <- if (is_text(conditionMessage(error))) conditionMessage(error) else class(error)[1L]
  }
  check_text(error, "error")
  is_chain <- inherits(x, "streamdiag_chain")
  buffers <- if (is_chain) list(x$buffer) else sender_of(run_state(x))$buffers
  # An error of ours must not take the place of the sampler's.
  tryCatch(send_state(buffers, substr(one_line(error), 1L, LONGEST_ERROR)),
           streamdiag_error = function(own) warn(conditionMessage(own)))
  invisible(x)
}

# Deliver the draws, and then say that the sampler has died of `error`, or with NULL that it lives.
send_state <- function(buffers, error) {
  buffers <- Filter(function(buffer) !buffer$closed, buffers)
  for (buffer in buffers) suspendInterrupts({
    sender <- attach_buffer(buffer)
    empty_buffer(sender, buffer)
    enqueue(sender, buffer, new_batch(buffer, error = error))
  })
  if (length(buffers)) flush_sender(sender, buffers)
}

flush_chains <- function(x, close) {
  if (inherits(x, "streamdiag_chain")) {
    buffer <- x$buffer
    sender <- if (buffer$closed) sender_of(buffer$run) else attach_buffer(buffer)
    if (is.null(sender)) check_delivered(buffer) else flush_sender(sender, list(buffer), close)
  } else if (!is.null(sender <- sender_of(run_state(x)))) {
    flush_sender(sender, close = close)
  }
  invisible(x)
}

print.streamdiag_chain <- function(x, ...) {
  cat("<", chain_label(x$buffer), " of run ", x$buffer$run$id, ": ", whole(draw_count(x$buffer)),
      " draws>\n", sep = "")
  invisible(x)
}
