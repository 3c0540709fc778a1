# Works the R client for the conformance test: a JSON order in, a JSON line out.
library(streamdiag)

driver <- list(
  start = function(name, names, chains, rule, ...) {
    run <<- sd_start(name, names, chains, do.call(sd_rule, rule), ...)
    run$id
  },
  open = function(name, ...) {
    run <<- sd_open(name, ...)
    I(run$names)
  },
  rejoin = function(chain, start) is.null(sd_chain(run, chain + 1, start)),
  push = function(chain, file, columns, warmup = FALSE, block = FALSE, pause = 0) {
    handle <- sd_chain(run, chain + 1)
    draws <- matrix(readBin(file, "double", file.size(file) / 8), ncol = columns, byrow = TRUE)
    if (block) return(list(stop = sd_push(handle, draws, warmup), count = nrow(draws)))
    for (count in seq_len(nrow(draws))) {
      if (sd_push(handle, draws[count, ], warmup)) return(list(stop = TRUE, count = count))
      if (pause) Sys.sleep(pause)
    }
    list(stop = FALSE, count = nrow(draws))
  },
  flush = function() is.null(sd_flush(run)),
  close = function() is.null(sd_close(run)),
  wait = function(timeout = 60) unclass(sd_wait(run, timeout)),
  stop = function() unclass(sd_stop(run)),
  events = function() I(vapply(sd_events(run), function(event) event$type, "")),
  draws = function(file, ...) writeBin(c(aperm(sd_draws(run, ...), c(3, 1, 2))), file),
  evaluate = function(code) eval(parse(text = code), globalenv())
)

orders <- file("stdin", "r", encoding = "UTF-8")
while (length(line <- readLines(orders, 1))) {
  order <- jsonlite::fromJSON(line)
  caught <- character()
  reply <- tryCatch(
    withCallingHandlers(
      list(value = do.call(driver[[order$do]], order[names(order) != "do"])),
      warning = function(warning) {
        caught <<- c(caught, conditionMessage(warning))
        invokeRestart("muffleWarning")
      }
    ),
    streamdiag_error = function(error) {
      list(error = sub("streamdiag_", "", class(error)[1]), message = conditionMessage(error))
    }
  )
  reply$warnings <- I(caught)
  writeLines(jsonlite::toJSON(reply, auto_unbox = TRUE, digits = NA, null = "null"))
  flush(stdout())
}
