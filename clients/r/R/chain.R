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
    state$writers[[key]] <- new_writer(state, index, start, warmup_start)
    if (stored$phase == "failed" || status$state == "abandoned") {
      report(state$writers[key], NULL) # it is back, however slow its first draw
    }
  }
  state$writers[[key]] <- state$writers[[key]] %||% new_writer(state, index)
  structure(list(writer = state$writers[[key]]), class = "streamdiag_chain")
}

sd_push <- function(chain, draws, warmup = FALSE) {
  if (!inherits(chain, "streamdiag_chain")) {
    check_class(chain, "streamdiag_chain", "chain", "sd_chain()")
  }
  writer <- .subset2(chain, "writer")
  column <- writer$filled + 1L
  labels <- attributes(draws)
  plain <- column <= writer$room && is.double(draws) && length(draws) == writer$columns &&
    (is.null(labels) || identical(labels, list(names = writer$names))) &&
    identical(warmup, writer$warmup) && writer$pid == Sys.getpid() &&
    abs(proc.time()[[3L]] - writer$tended) < LISTEN_SECONDS
  if (!plain) return(push_and_listen(writer, draws, warmup))
  writer$put(column, draws)
  writer$filled <- column
  writer$stop
}

push_and_listen <- function(writer, draws, warmup) {
  values <- as_columns(writer, draws)
  check_flag(warmup, "warmup")
  if (!is.null(writer$refusal)) stop(writer$refusal)
  if (writer$closed) fail("input", label(writer), " is closed, and takes no more draws.")
  if (warmup && draw_count(writer) > writer$run$held) {
    fail("input", label(writer), " is past its warm-up. Send warm-up draws first.")
  }
  suspendInterrupts({
    link <- attach_writer(writer)
    run <- link$run
    add_draws(link, writer, values, warmup)
    tend(link)
    left <- run$limit - draw_count(writer)
    if (!writer$stop && (run$stop || left <= 0 || now() > run$deadline)) {
      writer$stop <- TRUE
      drain(link, writer) # there may be no further call, and the verdict may need these draws
      if (left <= 0) { # or a limit that has just been raised would have the run wait for this chain
        enqueue(link, writer, new_batch(writer, "draws", 0, raw(), stopped_at = run$limit))
      }
      pump(link)
    }
    before_limit <- if (warmup || writer$stop) Inf else left - 1
    writer$room <- min(writer$capacity, writer$filled + before_limit) * is.null(writer$refusal)
    writer$tended <- proc.time()[[3L]]
    news <- link$warnings
    link$warnings <- character()
  })
  for (text in news) warning(printable(text), call. = FALSE)
  writer$stop
}

# One draw, or a matrix with one in each row, as a matrix with one in each column.
as_columns <- function(writer, draws) {
  if (is.data.frame(draws)) draws <- as.matrix(draws)
  if (!(is.numeric(draws) || is.logical(draws))) {
    fail("input", label(writer), " was given ", class(draws[0L])[1L], " values. Give real numbers.")
  }
  is_block <- length(dim(draws)) > 1L
  values <- if (length(dim(draws)) == 2L) t(unclass(draws)) else as.matrix(c(unclass(draws)))
  if (length(dim(draws)) > 2L || nrow(values) != writer$columns) {
    found <- if (is_block) paste(dim(draws), collapse = " x ") else length(draws)
    fail("input", label(writer), " was given ", found, " values, but the run has ", writer$columns,
         " names. Give a value for each name, or a matrix with a column for each.")
  }
  labels <- rownames(values)
  if (identical(labels, writer$names) || !setequal(labels, writer$names)) return(values)
  values[writer$names, , drop = FALSE]
}

sd_flush <- function(x) finish(x, close = FALSE)

sd_close <- function(x) finish(x, close = TRUE)

sd_fail <- function(x, error) {
  if (inherits(error, "condition")) error <- conditionMessage(error)
  check_text(error, "error")
  writers <- if (inherits(x, "streamdiag_chain")) list(x$writer) else link_of(run_state(x))$writers
  # An error of ours must not take the place of the sampler's.
  tryCatch(report(writers, substr(one_line(error), 1L, LONGEST_ERROR)),
           streamdiag_error = function(own) warning(conditionMessage(own), call. = FALSE))
  invisible(x)
}

# Deliver the draws, and then a push with no rows: with an `error` or NULL.
report <- function(writers, error) {
  writers <- Filter(function(writer) !writer$closed, writers)
  for (writer in writers) suspendInterrupts({
    link <- attach_writer(writer)
    drain(link, writer)
    enqueue(link, writer, new_batch(writer, "draws", 0, raw(), error = error))
  })
  if (length(writers)) flush_link(link, writers)
}

finish <- function(x, close) {
  if (inherits(x, "streamdiag_chain")) {
    writer <- x$writer
    link <- if (writer$closed) link_of(writer$run) else attach_writer(writer)
    if (is.null(link)) check_delivered(writer) else flush_link(link, list(writer), close)
  } else if (!is.null(link <- link_of(run_state(x)))) {
    flush_link(link, close = close)
  }
  invisible(x)
}

print.streamdiag_chain <- function(x, ...) {
  cat("<", label(x$writer), " of run ", x$writer$run$id, ": ", whole(draw_count(x$writer)),
      " draws>\n", sep = "")
  invisible(x)
}
