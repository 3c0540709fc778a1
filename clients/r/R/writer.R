# One sampler's side of a chain: a buffer of draws, one in each column, and where they belong.

BUFFER_VALUES <- 2^16 # of one chain
ALL_BUFFERS_VALUES <- 2^22
BATCH_VALUES <- 2^17

new_writer <- function(run, index, start = NULL, warmup_start = 0) {
  columns <- length(run$names)
  writer <- list2env(parent = baseenv(), list(
    run = run, index = index, names = run$names, columns = columns, resume = !is.null(start),
    batched = c(draws = start %||% run$held, warmup = warmup_start), warmup = FALSE,
    capacity = max(1, min(BUFFER_VALUES, ALL_BUFFERS_VALUES / run$chains) %/% columns),
    buffer = NULL, filled = 0L, room = 0L, pid = 0L, tended = 0, stop = FALSE, closed = FALSE,
    token = NULL, refusal = NULL, loss = NULL
  ))
  # Assigning to part of writer$buffer from outside would copy all of it each time.
  writer$put <- eval(quote(function(places, values) buffer[, places] <<- values), writer)
  writer
}

label <- function(writer) paste("Chain", writer$index)

draw_count <- function(writer) writer$batched[["draws"]] + writer$filled * !writer$warmup

# A copy in another process takes over as the same writer, with the draws still in the buffer: the
# parent cannot send them while it waits for its workers. A chain gets its token only at its first
# push, so the monitor notices if two workers were given the same new one.
attach_writer <- function(writer) {
  link <- open_link(writer$run)
  if (is.null(writer$token)) writer$token <- new_token()
  if (!identical(link$writers[[writer$token]], writer)) {
    link$writers[[writer$token]] <- writer
    writer$buffer <- writer$buffer %||% matrix(0, writer$columns, writer$capacity)
    writer$address <- sprintf('"run":%s,"writer":"%s","chain":%.0f',
                              jsonlite::toJSON(writer$run$id, auto_unbox = TRUE), writer$token,
                              writer$index - 1)
  }
  if (!writer$pid %in% c(0L, Sys.getpid())) link$handed_over <- TRUE
  writer$pid <- Sys.getpid()
  link
}

# `values` has a draw in each column.
add_draws <- function(link, writer, values, warmup) {
  count <- ncol(values)
  if (warmup != writer$warmup || writer$filled + count > writer$capacity) drain(link, writer)
  writer$warmup <- warmup
  if (count <= writer$capacity) {
    writer$put(writer$filled + seq_len(count), values)
    writer$filled <- writer$filled + count
  } else {
    enqueue_draws(link, writer, values, count)
  }
}

drain <- function(link, writer) {
  count <- writer$filled
  if (count) {
    writer$filled <- writer$room <- 0L
    enqueue_draws(link, writer, writer$buffer, count)
  }
}

enqueue_draws <- function(link, writer, values, count) {
  kind <- if (writer$warmup) "warmup" else "draws"
  step <- max(1, BATCH_VALUES %/% writer$columns)
  for (first in seq.int(1, count, by = step)) {
    rows <- min(step, count - first + 1)
    part <- as.double(values[, seq.int(first, length.out = rows)])
    enqueue(link, writer, new_batch(writer, kind, rows, writeBin(part, raw(), 8L, "little")))
    writer$batched[[kind]] <- writer$batched[[kind]] + rows
  }
}

end_writer <- function(link, writer) {
  if (!writer$closed) enqueue(link, writer, new_batch(writer, "draws", 0, raw(), close = TRUE))
  writer$closed <- TRUE
  writer$room <- 0L
  writer$buffer <- NULL
}

# Written by hand, since jsonlite would take ten times as long as the rest of a batch.
new_batch <- function(writer, kind, rows, payload, close = FALSE, error = NULL, stopped_at = NULL) {
  flags <- tolower(c(kind == "warmup", writer$resume, close))
  header <- sprintf(
    '{"v":%d,"type":"push",%s,"start":%.0f,"rows":%.0f,"warmup":%s,"resume":%s,"close":%s%s}',
    PROTOCOL_VERSION, writer$address, writer$batched[[kind]], rows, flags[1L], flags[2L], flags[3L],
    paste0("", if (!is.null(error)) paste0(',"error":', jsonlite::toJSON(error, auto_unbox = TRUE)),
           if (!is.null(stopped_at)) paste0(',"stopped_at":', whole(stopped_at)))
  )
  list(header = charToRaw(enc2utf8(header)), payload = payload)
}
