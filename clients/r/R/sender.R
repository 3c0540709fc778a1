# A process's sender for one run. It takes batches from the buffers of that run's chains, and gets
# each to the monitor exactly once.
#
# R has no background thread, so all the work is done inside the sampler's own calls.

SEND_SECONDS <- 0.1 # before a partial batch is sent, by the next push
CLOSE_SECONDS <- 20 # without progress
CLOSE_AGAIN_SECONDS <- 3 # once that long a wait has already failed
WINDOW_BYTES <- 16 * 2^20 # sent and not yet acknowledged
WINDOW_BATCHES <- 256
PING_SECONDS <- 2
SHORTEST_TIMEOUT <- 1 # seconds without a reply, before the socket is replaced
LONGEST_TIMEOUT <- 8
RETRY_SECONDS <- 0.5
NO_ANSWER <- "the monitor does not answer"

sender_of <- function(run) this_process()$senders[[run$id]]

open_sender <- function(run) {
  senders <- this_process()$senders
  if (is.null(senders[[run$id]])) {
    check_reachable(run$locator)
    senders[[run$id]] <- list2env(parent = emptyenv(), list(
      run = run, buffers = list(), outbox = new_outbox(), socket = NULL, identity = new_token(),
      ping = encode(list(type = "ping", run = run$id)), warnings = character(), notice = NULL,
      # Ids of messages: the last, the last with warm-up, and those of batches that await a reply.
      last_id = 0, warmup_id = 0, unanswered = numeric(), unanswered_bytes = 0,
      # The last time at which each happened. `asked` is when the wait for a reply began.
      asked = NULL, sent = 0, refused = 0, emptied = 0, progressed = 0,
      timeout = SHORTEST_TIMEOUT, trouble = NO_ANSWER, timed_out = FALSE,
      gap_at = 0, # the outbox's `end` when the monitor last reported a gap
      handed_over = FALSE # whether another process has pushed to one of the chains
    ))
  }
  senders[[run$id]]
}

# Replies may arrive out of order, so only one with a newer rule can raise the budget.
apply_orders <- function(run, orders) {
  run$stop <- run$stop || isTRUE(orders$stop)
  revision <- orders$revision %||% 0
  if (revision < run$revision) return()
  if (revision > run$revision) list2env(list(revision = revision, limit = Inf, deadline = Inf), run)
  run$limit <- min(run$limit, orders$limit)
  if (!is.null(orders$seconds_left)) run$deadline <- now() + orders$seconds_left
}

# Send what is due and take what has come, without waiting.
send_due <- function(sender, at_once = FALSE) {
  if (at_once || since(sender$emptied) >= SEND_SECONDS) {
    sender$emptied <- now()
    for (buffer in sender$buffers) empty_buffer(sender, buffer)
  }
  exchange(sender)
}

enqueue <- function(sender, buffer, batch) {
  if (is.null(buffer$refusal) && is.null(buffer$loss) && !outbox_add(sender$outbox, batch)) {
    cause <- paste("They cannot be kept in", sender$outbox$folder)
    note_loss(sender, buffer, decode(batch$header), cause)
  }
}

# Take the replies that have come, and send what may be sent.
exchange <- function(sender) {
  while (!is.null(sender$socket) && is_ready(sender$socket, POLLIN)) {
    take_reply(sender, decode(receive_frame(sender$socket)))
  }
  if (!is.null(sender$asked) && since(sender$asked) > sender$timeout) {
    sender$timeout <- min(2 * sender$timeout, LONGEST_TIMEOUT)
    sender$trouble <- NO_ANSWER
    reconnect(sender)
  }
  if (since(sender$refused) > RETRY_SECONDS) send_batches(sender)
  if (!length(sender$unanswered) && since(sender$sent) > PING_SECONDS) {
    send_numbered(sender, sender$ping)
  }
}

# Drop the socket and whatever it has queued. The next exchange() sends all of that again.
disconnect <- function(sender) {
  if (!is.null(sender$socket)) close_socket(sender$socket)
  sender$socket <- sender$asked <- NULL
  sender$sent <- 0
  forget_unanswered(sender)
}

reconnect <- function(sender) {
  disconnect(sender)
  seek_monitor(sender$run$locator)
}

# The next exchange() then sends these batches again.
forget_unanswered <- function(sender) {
  sender$unanswered <- numeric()
  sender$unanswered_bytes <- 0
}

send_batches <- function(sender) {
  box <- sender$outbox
  while (length(sender$unanswered) < min(WINDOW_BATCHES, box$end - box$first) &&
         sender$unanswered_bytes < WINDOW_BYTES) {
    batch <- batch_at(box, box$first + length(sender$unanswered))
    # New warm-up is refused after a chain's first draw, so that draw must not overtake a lost batch.
    first_draw <- sprintf('"start":%.0f,', sender$run$held)
    is_warmup <- header_has(batch, '"warmup":true')
    awaits_warmup <- sender$warmup_id %in% sender$unanswered
    if (awaits_warmup && !is_warmup && header_has(batch, first_draw)) break
    if (!send_numbered(sender, batch$header, batch$payload)) break
    if (is_warmup) sender$warmup_id <- sender$last_id
    sender$unanswered <- c(sender$unanswered, sender$last_id)
    sender$unanswered_bytes <- sender$unanswered_bytes + batch_bytes(batch)
  }
}

header_has <- function(batch, text) length(grepRaw(text, batch$header, fixed = TRUE)) > 0L

# Each sending has a new id, so that a late reply to an earlier one is not mistaken for its own.
send_numbered <- function(sender, header, payload = raw()) {
  sender$socket <- sender$socket %||%
    open_socket(sender$run$locator$info, identity = sender$identity)
  sender$last_id <- sender$last_id + 1
  sender$sent <- now()
  sender$asked <- sender$asked %||% sender$sent
  numbered <- c(charToRaw(sprintf('{"id":%.0f,', sender$last_id)), header[-1L])
  send_frames(sender$socket, numbered, payload)
}

take_reply <- function(sender, reply) {
  failed <- reply$type == "error"
  if (!failed) take_orders(sender, reply)
  if (failed && reply$code == "unknown_run") sender$run$stop <- TRUE
  if (length(sender$unanswered)) {
    if (reply$id < sender$unanswered[1L]) return()
    if (reply$id > sender$unanswered[1L]) {
      forget_unanswered(sender) # an earlier batch or its reply went missing
    } else if (failed && worth_retrying(sender, reply)) {
      sender$trouble <- reply$message
      sender$refused <- now()
      forget_unanswered(sender)
    } else {
      remove_oldest(sender, if (failed) reply)
    }
  }
  sender$asked <- if (length(sender$unanswered)) now()
}

take_orders <- function(sender, ack) {
  apply_orders(sender$run, ack)
  if (!is.null(ack$notice) && !identical(ack$notice, sender$notice)) {
    sender$notice <- ack$notice
    sender$warnings <- c(sender$warnings, ack$notice)
  }
}

worth_retrying <- function(sender, failure) {
  if (failure$code != "gap") return(failure$code %in% c("busy", "full", "internal", "damaged"))
  # The monitor may have lost its last draws. Those still kept are offered again, once.
  # After that, only a process that handed a chain over can still fill the gap.
  box <- sender$outbox
  if (box$first < sender$gap_at) return(sender$handed_over)
  sender$gap_at <- box$end
  outbox_restore(box)
  TRUE
}

# The oldest batch is done with: stored, or else refused with this `failure`.
remove_oldest <- function(sender, failure) {
  batch <- batch_at(sender$outbox, sender$outbox$first)
  sender$unanswered <- sender$unanswered[-1L]
  sender$unanswered_bytes <- sender$unanswered_bytes - batch_bytes(batch)
  sender$timeout <- max(SHORTEST_TIMEOUT, 0.99 * sender$timeout)
  sender$progressed <- now()
  sender$timed_out <- FALSE
  outbox_pop(sender$outbox)
  if (is.null(failure)) return()
  header <- decode(batch$header)
  buffer <- sender$buffers[[header$writer]]
  if (failure$code %in% c("gap", "unknown_run")) {
    note_loss(sender, buffer, header, failure$message)
  } else if (is.null(buffer$refusal)) {
    preface <- paste(chain_label(buffer), "was refused (the monitor counts chains from 0). ")
    buffer$refusal <- refusal(failure, preface)
    buffer$room <- 0L
  }
}

# Sampling goes on after a loss, with one warning. The error is raised by a flush or a close.
note_loss <- function(sender, buffer, header, cause) {
  if (is.null(buffer$refusal) && is.null(buffer$loss)) {
    buffer$loss <- paste0(unsent_draws(buffer, header), " are not recorded. ",
                          sub("[.]?$", ".", cause))
    sender$warnings <- c(sender$warnings, paste(buffer$loss, "Sampling goes on."))
  }
}

# In words, a chain's draws from the batch with this header on.
unsent_draws <- function(buffer, header) {
  paste0(chain_label(buffer), ": ", if (header$warmup) "warm-up ", "draws after the first ",
         whole(header$start))
}

# Return once the monitor has stored all that this process was given for the run.
flush_sender <- function(sender, buffers = sender$buffers, close = FALSE) {
  suspendInterrupts({
    for (buffer in sender$buffers) empty_buffer(sender, buffer)
    if (close) for (buffer in buffers) close_buffer(sender, buffer)
  })
  if (sender$timed_out) reconnect(sender) # the monitor may be back by now
  began <- now()
  while (!is_empty(sender$outbox)) {
    timeout <- if (sender$timed_out) CLOSE_AGAIN_SECONDS else CLOSE_SECONDS
    if (since(max(began, sender$progressed)) > timeout) stop(undelivered(sender))
    suspendInterrupts(exchange(sender))
    if (!is_empty(sender$outbox) && !is.null(sender$socket)) is_ready(sender$socket, POLLIN, 0.02)
  }
  if (all(vapply(sender$buffers, function(buffer) buffer$closed, NA))) {
    disconnect(sender)
    rm(list = sender$run$id, envir = process$senders)
  }
  for (buffer in buffers) check_delivered(buffer)
}

check_delivered <- function(buffer) {
  if (!is.null(buffer$refusal)) stop(buffer$refusal)
  if (!is.null(buffer$loss)) fail("undelivered", buffer$loss)
}

undelivered <- function(sender) {
  sender$timed_out <- TRUE
  box <- sender$outbox
  cause <- sub("[.]$", "", sender$trouble)
  folder <- outbox_save(box)
  if (is.null(folder)) {
    header <- decode(batch_at(box, box$first)$header)
    return(problem("undelivered", unsent_draws(sender$buffers[[header$writer]], header),
                   " are lost: ", cause, ", and they cannot be kept in ", box$folder, "."))
  }
  command <- c("streamdiag deliver", shQuote(c(folder, monitor_flag(sender$run$locator))))
  losses <- unlist(lapply(sender$buffers, function(buffer) buffer$loss))
  error <- problem("undelivered", "Some draws are not delivered: ", cause, ". ",
                   paste0(sprintf("%s ", losses), collapse = ""), "The unsent draws are kept in ",
                   folder, ". Once the monitor is back, run: ", paste(command, collapse = " "))
  error$folder <- folder
  error
}

# Chains left open stay open, so that a sampler can rejoin from its checkpoint.
flush_at_exit <- function(process) {
  if (!identical(process$pid, Sys.getpid())) return()
  for (sender in as.list(process$senders)) {
    tryCatch(flush_sender(sender), streamdiag_error = function(error) {
      message("streamdiag: ", conditionMessage(error))
    })
    disconnect(sender)
  }
}

.onLoad <- function(libname, pkgname) reg.finalizer(process, flush_at_exit, onexit = TRUE)
