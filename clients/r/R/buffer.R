# A chain's buffer: the draws that are not yet in a batch, one in each column of `values`.
#
# `filled` columns are in use, and sd_push() may fill up to `room` without any other work. `batched`
# counts the draws that have left the buffer. `token` is the protocol's `writer`.

BUFFER_VALUES <- 2^16 # of one chain
ALL_BUFFERS_VALUES <- 2^22
BATCH_VALUES <- 2^17

new_buffer <- function(run, index, start = NULL, warmup_start = 0) {
  columns <- length(run$names)
  buffer <- list2env(parent = baseenv(), list(
    run = run, index = index, names = run$names, columns = columns, resume = !is.null(start),
    batched = c(draws = start %||% run$held, warmup = warmup_start), warmup = FALSE,
    capacity = max(1, min(BUFFER_VALUES, ALL_BUFFERS_VALUES / run$chains) %/% columns),
    values = NULL, filled = 0L, room = 0L, pid = 0L, listened = 0, stop = FALSE, closed = FALSE,
    token = NULL, refusal = NULL, loss = NULL
  ))
  # Assigning to part of buffer$values from outside would copy all of it each time.
  buffer$put <- eval(quote(function(places, draws) values[, places] <<- draws), buffer)
  buffer
}

chain_label <- function(buffer) paste("Chain", buffer$index)

draw_count <- function(buffer) buffer$batched[["draws"]] + if (buffer$warmup) 0 else buffer$filled

# Returns this process's sender, which then knows the buffer. A copy in another process keeps the
# token and the buffered draws, since the parent cannot send them while it waits for its workers. The
# token is made at the first push, so the monitor notices if two workers got the same new chain.
attach_buffer <- function(buffer) {
  sender <- open_sender(buffer$run)
  if (is.null(buffer$token)) buffer$token <- new_token()
  if (!identical(sender$buffers[[buffer$token]], buffer)) {
    sender$buffers[[buffer$token]] <- buffer
    buffer$values <- buffer$values %||% matrix(0, buffer$columns, buffer$capacity)
    buffer$address <- sprintf('"run":%s,"writer":"%s","chain":%.0f',
                              jsonlite::toJSON(buffer$run$id, auto_unbox = TRUE), buffer$token,
                              buffer$index - 1)
  }
  if (!buffer$pid %in% c(0L, Sys.getpid())) sender$handed_over <- TRUE
  buffer$pid <- Sys.getpid()
  sender
}

# `values` has a draw in each column.
add_draws <- function(sender, buffer, values, warmup) {
  count <- ncol(values)
  if (warmup != buffer$warmup || buffer$filled + count > buffer$capacity) empty_buffer(sender, buffer)
  buffer$warmup <- warmup
  if (count <= buffer$capacity) {
    buffer$put(buffer$filled + seq_len(count), values)
    buffer$filled <- buffer$filled + count
  } else {
    enqueue_draws(sender, buffer, values, count)
  }
}

empty_buffer <- function(sender, buffer) {
  count <- buffer$filled
  if (count) {
    buffer$filled <- buffer$room <- 0L
    enqueue_draws(sender, buffer, buffer$values, count)
  }
}

enqueue_draws <- function(sender, buffer, values, count) {
  kind <- if (buffer$warmup) "warmup" else "draws"
  for (block in row_blocks(count, buffer$columns, BATCH_VALUES)) {
    payload <- writeBin(as.double(values[, block]), raw(), 8L, "little")
    enqueue(sender, buffer, new_batch(buffer, kind, length(block), payload))
    buffer$batched[[kind]] <- buffer$batched[[kind]] + length(block)
  }
}

close_buffer <- function(sender, buffer) {
  if (!buffer$closed) enqueue(sender, buffer, new_batch(buffer, close = TRUE))
  buffer$closed <- TRUE
  buffer$room <- 0L
  buffer$values <- NULL
}

# Written by hand, since jsonlite would take ten times as long as the rest of a batch.
new_batch <- function(buffer, kind = "draws", rows = 0, payload = raw(), close = FALSE,
                      error = NULL, stopped_at = NULL) {
  flags <- tolower(c(kind == "warmup", buffer$resume, close))
  header <- sprintf(
    '{%s,"type":"push",%s,"start":%.0f,"rows":%.0f,"warmup":%s,"resume":%s,"close":%s%s}',
    sprintf('"v":%d,"release":%d', PROTOCOL_VERSION, RELEASE),
    buffer$address, buffer$batched[[kind]], rows, flags[1L], flags[2L], flags[3L],
    paste0("", if (!is.null(error)) paste0(',"error":', jsonlite::toJSON(error, auto_unbox = TRUE)),
           if (!is.null(stopped_at)) paste0(',"stopped_at":', whole(stopped_at)))
  )
  list(header = charToRaw(enc2utf8(header)), payload = payload)
}
