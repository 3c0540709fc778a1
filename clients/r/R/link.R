# A process's connection to one run, shared by its chains there.
#
# R has no background thread, so all the work is done inside the sampler's own calls.

SEND_SECONDS <- 0.1 # a draw waits this long for company, or until the next push after that
CLOSE_SECONDS <- 20 # without progress
CLOSE_AGAIN_SECONDS <- 3 # once that long a wait has already failed

link_of <- function(run) this_process()$links[[run$id]]

open_link <- function(run) {
  links <- this_process()$links
  if (is.null(links[[run$id]])) {
    check_reachable(run$locator)
    links[[run$id]] <- list2env(parent = emptyenv(), list(
      run = run, writers = list(), outbox = new_outbox(), warnings = character(), notice = NULL,
      ping = encode(list(type = "ping", run = run$id)), socket = NULL, last_id = 0,
      flying = numeric(), flying_bytes = 0, warmup_id = 0, gap_at = 0,
      patience = SHORTEST_PATIENCE, asked = NULL, sent = 0, refused = 0, drained = 0, progressed = 0,
      obstacle = NO_ANSWER, gave_up = FALSE, handed_over = FALSE, identity = new_token()
    ))
  }
  links[[run$id]]
}

# Orders may come late, so only those for a newer rule can raise the budget.
obey <- function(run, orders) {
  run$stop <- run$stop || isTRUE(orders$stop)
  revision <- orders$revision %||% 0
  if (revision < run$revision) return()
  if (revision > run$revision) list2env(list(revision = revision, limit = Inf, deadline = Inf), run)
  run$limit <- min(run$limit, orders$limit)
  if (!is.null(orders$seconds_left)) run$deadline <- now() + orders$seconds_left
}

# Send what is due and take what has come, without waiting.
tend <- function(link, at_once = FALSE) {
  if (at_once || since(link$drained) >= SEND_SECONDS) {
    link$drained <- now()
    for (writer in link$writers) drain(link, writer)
  }
  pump(link)
}

enqueue <- function(link, writer, batch) {
  if (is.null(writer$refusal) && is.null(writer$loss) && !outbox_add(link$outbox, batch)) {
    lose(link, writer, decode(batch$header), paste("They cannot be kept in", link$outbox$folder))
  }
}

# Not the sampler's fault, so it is told once now, and fails only when it flushes or closes.
lose <- function(link, writer, header, cause) {
  if (is.null(writer$refusal) && is.null(writer$loss)) {
    writer$loss <- paste0(label(writer), ": ", first_unsent(header), " are not recorded. ",
                          sub("[.]?$", ".", cause))
    link$warnings <- c(link$warnings, paste(writer$loss, "Sampling goes on."))
  }
}

first_unsent <- function(header) {
  paste0(if (header$warmup) "warm-up ", "draws after the first ", whole(header$start))
}

# Return once the monitor has stored all that this process was given for the run.
flush_link <- function(link, writers = link$writers, close = FALSE) {
  suspendInterrupts({
    for (writer in link$writers) drain(link, writer)
    if (close) for (writer in writers) end_writer(link, writer)
  })
  if (link$gave_up) reconnect(link) # the monitor may be back by now
  began <- now()
  while (!is_empty(link$outbox)) {
    patience <- if (link$gave_up) CLOSE_AGAIN_SECONDS else CLOSE_SECONDS
    if (since(max(began, link$progressed)) > patience) stop(undelivered(link))
    suspendInterrupts(pump(link))
    if (!is_empty(link$outbox) && !is.null(link$socket)) is_ready(link$socket, POLLIN, 0.02)
  }
  if (all(vapply(link$writers, function(writer) writer$closed, NA))) {
    disconnect(link)
    rm(list = link$run$id, envir = process$links)
  }
  for (writer in writers) check_delivered(writer)
}

check_delivered <- function(writer) {
  if (!is.null(writer$refusal)) stop(writer$refusal)
  if (!is.null(writer$loss)) fail("undelivered", writer$loss)
}

undelivered <- function(link) {
  link$gave_up <- TRUE
  box <- link$outbox
  cause <- sub("[.]$", "", link$obstacle)
  folder <- outbox_save(box)
  if (is.null(folder)) {
    header <- decode(batch_at(box, box$first)$header)
    return(problem("undelivered", label(link$writers[[header$writer]]), ": ", first_unsent(header),
                   " are lost: ", cause, ", and they cannot be kept in ", box$folder, "."))
  }
  locator <- link$run$locator
  command <- c("streamdiag deliver", shQuote(folder),
               if (is.null(locator$command)) c("--monitor", shQuote(locator$file)))
  losses <- unlist(lapply(link$writers, function(writer) writer$loss))
  error <- problem("undelivered", "Some draws are not delivered: ", cause, ". ",
                   paste0(sprintf("%s ", losses), collapse = ""), "The unsent draws are kept in ",
                   folder, ". Once the monitor is back, run: ", paste(command, collapse = " "))
  error$folder <- folder
  error
}

# Chains left open stay open, so that a sampler can rejoin from its checkpoint.
flush_at_exit <- function(process) {
  if (!identical(process$pid, Sys.getpid())) return()
  for (link in as.list(process$links)) {
    tryCatch(flush_link(link), streamdiag_error = function(error) {
      message("streamdiag: ", conditionMessage(error))
    })
    disconnect(link)
  }
}

.onLoad <- function(libname, pkgname) reg.finalizer(process, flush_at_exit, onexit = TRUE)
