# Forked copies of this R process, each of which answers requests and keeps its state between them.
#
# Values pass through files in a private folder. The clusters of package parallel would listen on a
# port that any user can reach.

POLL_SECONDS <- 0.002

# Worker k answers each request with `answer(k, request)`.
start_workers <- function(count, answer) {
  workers <- list2env(list(folder = private_folder(), jobs = list()), parent = emptyenv())
  parent <- Sys.getpid()
  # Ctrl-C reaches the workers too, and must not cost them their state.
  work <- function(k) {
    suspendInterrupts(repeat {
      while (!file.exists(message_file(workers, "request", k))) {
        # A forked process would wait forever to hand its result to a parent that was killed.
        if (!tools::pskill(parent, 0L)) tools::pskill(Sys.getpid(), tools::SIGKILL)
        tryCatch(Sys.sleep(POLL_SECONDS), interrupt = function(ignored) NULL)
      }
      request <- read_message(message_file(workers, "request", k))
      write_message(message_file(workers, "reply", k), answer(k, request))
    })
  }
  for (k in seq_len(count)) workers$jobs[[k]] <- parallel::mcparallel(work(k), mc.set.seed = FALSE)
  workers
}

# All the workers' answers. An error in one of them is raised here.
ask_workers <- function(workers, request) {
  for (k in seq_along(workers$jobs)) write_message(message_file(workers, "request", k), request)
  workers$is_asked <- TRUE
  await_workers(workers)
}

# The answers to the last request, or NULL if they have been taken.
await_workers <- function(workers) {
  if (!isTRUE(workers$is_asked)) return(NULL)
  each <- seq_along(workers$jobs)
  replies <- message_file(workers, "reply", each)
  while (!all(file.exists(replies))) {
    Sys.sleep(POLL_SECONDS)
    for (k in each) check_worker(workers, k)
  }
  workers$is_asked <- FALSE
  lapply(replies, read_message)
}

check_worker <- function(workers, k) {
  ended <- suppressWarnings(parallel::mccollect(workers$jobs[[k]], wait = FALSE))
  if (is.null(ended)) return()
  workers$jobs[[k]] <- NULL
  stop(attr(ended[[1L]], "condition") %||% simpleError("A chain's process was killed."))
}

stop_workers <- function(workers) {
  for (job in workers$jobs) tools::pskill(job$pid, tools::SIGKILL)
  suppressWarnings(parallel::mccollect(workers$jobs))
  unlink(workers$folder, recursive = TRUE, expand = FALSE)
}

write_message <- function(path, value) {
  draft <- paste0(path, ".draft")
  writeBin(serialize(value, NULL, xdr = FALSE), draft)
  file.rename(draft, path)
}

read_message <- function(path) {
  on.exit(unlink(path, expand = FALSE))
  unserialize(readBin(path, "raw", file.size(path)))
}

message_file <- function(workers, kind, k) file.path(workers$folder, paste0(kind, "-", k))
