# Gets a link's batches to the monitor exactly once, without ever waiting.

WINDOW_BYTES <- 16 * 2^20
WINDOW_BATCHES <- 256
PING_SECONDS <- 2
SHORTEST_PATIENCE <- 1
LONGEST_PATIENCE <- 8
RETRY_SECONDS <- 0.5
NO_ANSWER <- "the monitor does not answer"

# Take the replies that have come, and send what may be sent.
pump <- function(link) {
  while (!is.null(link$socket) && is_ready(link$socket, POLLIN)) {
    take_reply(link, decode(receive_frame(link$socket)))
  }
  if (!is.null(link$asked) && since(link$asked) > link$patience) {
    link$patience <- min(2 * link$patience, LONGEST_PATIENCE)
    link$obstacle <- NO_ANSWER
    reconnect(link)
  }
  if (since(link$refused) > RETRY_SECONDS) send_batches(link)
  if (!length(link$flying) && since(link$sent) > PING_SECONDS) send_numbered(link, link$ping)
}

# Drop the socket and whatever it has queued; the next pump sends all that again.
disconnect <- function(link) {
  if (!is.null(link$socket)) close_socket(link$socket)
  link$socket <- link$asked <- NULL
  link$sent <- 0
  rewind(link)
}

reconnect <- function(link) {
  disconnect(link)
  seek_monitor(link$run$locator)
}

rewind <- function(link) {
  link$flying <- numeric()
  link$flying_bytes <- 0
}

send_batches <- function(link) {
  box <- link$outbox
  while (length(link$flying) < min(WINDOW_BATCHES, box$end - box$first) &&
         link$flying_bytes < WINDOW_BYTES) {
    batch <- batch_at(box, box$first + length(link$flying))
    # New warm-up is refused after a chain's first draw, so that draw must not overtake a lost batch.
    first_draw <- sprintf('"start":%.0f,', link$run$held)
    is_warmup <- header_has(batch, '"warmup":true')
    if (!is_warmup && link$warmup_id %in% link$flying && header_has(batch, first_draw)) break
    if (!send_numbered(link, batch$header, batch$payload)) break
    if (is_warmup) link$warmup_id <- link$last_id
    link$flying <- c(link$flying, link$last_id)
    link$flying_bytes <- link$flying_bytes + cost(batch)
  }
}

header_has <- function(batch, text) length(grepRaw(text, batch$header, fixed = TRUE)) > 0L

# Each sending has a new id, so that a late reply to an earlier one is not mistaken for its own.
send_numbered <- function(link, header, payload = raw()) {
  link$socket <- link$socket %||% open_socket(link$run$locator$info, identity = link$identity)
  link$last_id <- link$last_id + 1
  link$sent <- now()
  link$asked <- link$asked %||% link$sent
  numbered <- c(charToRaw(sprintf('{"id":%.0f,', link$last_id)), header[-1L])
  send_frames(link$socket, numbered, payload)
}

take_reply <- function(link, reply) {
  failed <- reply$type == "error"
  if (!failed) take_orders(link, reply)
  if (failed && reply$code == "unknown_run") link$run$stop <- TRUE
  if (length(link$flying)) {
    if (reply$id < link$flying[1L]) return()
    if (reply$id > link$flying[1L]) {
      rewind(link) # an earlier batch or its reply went missing
    } else if (failed && worth_retrying(link, reply)) {
      link$obstacle <- reply$message
      link$refused <- now()
      rewind(link)
    } else {
      settle_oldest(link, if (failed) reply)
    }
  }
  link$asked <- if (length(link$flying)) now()
}

take_orders <- function(link, ack) {
  obey(link$run, ack)
  if (!is.null(ack$notice) && !identical(ack$notice, link$notice)) {
    link$notice <- ack$notice
    link$warnings <- c(link$warnings, ack$notice)
  }
}

worth_retrying <- function(link, failure) {
  if (failure$code != "gap") return(failure$code %in% c("busy", "full", "internal", "damaged"))
  # The monitor may have lost its last draws. Those still kept are offered again, once.
  # After that, only a process that handed a chain over can still fill the gap.
  box <- link$outbox
  if (box$first < link$gap_at) return(link$handed_over)
  link$gap_at <- box$end
  outbox_put_back(box)
  TRUE
}

settle_oldest <- function(link, failure) {
  batch <- batch_at(link$outbox, link$outbox$first)
  link$flying <- link$flying[-1L]
  link$flying_bytes <- link$flying_bytes - cost(batch)
  link$patience <- max(SHORTEST_PATIENCE, 0.99 * link$patience)
  link$progressed <- now()
  link$gave_up <- FALSE
  outbox_pop(link$outbox)
  if (is.null(failure)) return()
  header <- decode(batch$header)
  writer <- link$writers[[header$writer]]
  if (failure$code %in% c("gap", "unknown_run")) {
    lose(link, writer, header, failure$message)
  } else if (is.null(writer$refusal)) {
    writer$refusal <- refusal(failure, paste0(label(writer), " was refused (the monitor counts ",
                                              "chains from 0). "))
    writer$room <- 0L
  }
}
