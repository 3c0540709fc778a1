# A line that shows how far a run is, and above it each finding as it is made.

STATUS_SECONDS <- 0.5 # between requests

new_progress <- function(run) {
  list2env(list(run = run, asked = 0, width = 0L, shown = character()), parent = emptyenv())
}

# `draws` is the count for each chain, if the caller knows it sooner than the monitor.
show_progress <- function(progress, draws = NULL) {
  status <- latest_status(progress)
  for (finding in status$findings) {
    if (!finding$kind %in% progress$shown) {
      progress$shown <- c(progress$shown, finding$kind)
      replace_line(progress, finding_text(finding))
      end_line(progress)
    }
  }
  line <- progress_line(status, draws %||% status$draws %||% 0)
  replace_line(progress, strtrim(line, getOption("width") - 1L)) # \r cannot undo a wrapped line
}

progress_line <- function(status, draws) {
  count <- function(number) formatC(number, format = "f", digits = 0, big.mark = ",")
  if (!draws) {
    warmup <- vapply(status$chains, `[[`, 0, "warmup")
    return(paste0("Warm-up", if (any(warmup > 0)) paste0(": ", toString(count(warmup)), " draws")))
  }
  known <- Filter(function(condition) {
    grepl("^(rhat|ess)", condition$condition) && !is.null(condition$value)
  }, status$conditions)
  figures <- vapply(known, function(each) {
    paste(each$label, if (each$at_least) count(each$value) else sprintf("%.3f", each$value))
  }, "")
  toString(c(paste(count(draws), "draws of each chain"), figures))
}

replace_line <- function(progress, text) {
  if (identical(text, progress$line)) return()
  message("\r", formatC(text, width = -max(1L, progress$width)), appendLF = FALSE)
  progress$line <- text
  progress$width <- nchar(text, "width")
}

end_line <- function(progress) {
  if (progress$width) message()
  progress$width <- 0L
}

end_progress <- function(progress) {
  stop_asking(progress)
  end_line(progress)
}

# A reply is collected by a later call, so that a sampler never waits for the monitor.
latest_status <- function(progress) {
  if (!is.null(progress$socket) && is_ready(progress$socket, POLLIN)) {
    progress$status <- decode(receive_frame(progress$socket))$status
    stop_asking(progress)
  }
  if (since(progress$asked) > if (is.null(progress$socket)) STATUS_SECONDS else CONNECT_SECONDS) {
    stop_asking(progress)
    progress$socket <- open_socket(progress$run$state$locator$info)
    progress$asked <- now()
    send_frames(progress$socket, encode(list(type = "status", run = progress$run$id)))
  }
  progress$status
}

stop_asking <- function(progress) {
  if (!is.null(progress$socket)) close_socket(progress$socket)
  progress$socket <- NULL
}
