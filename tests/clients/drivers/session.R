# Evaluates R code, given as a JSON string on each line, and answers with all that it said.
local({
  orders <- file("stdin", "r", encoding = "UTF-8")
  while (length(line <- readLines(orders, 1))) {
    reply <- list(warnings = character(), messages = character())
    keep <- function(kind, restart) function(condition) {
      reply[[kind]] <<- c(reply[[kind]], conditionMessage(condition))
      tryInvokeRestart(restart)
    }
    code <- parse(text = jsonlite::parse_json(line))
    printed <- tryCatch(
      withCallingHandlers(capture.output(invisible(eval(code, globalenv()))),
                          warning = keep("warnings", "muffleWarning"),
                          message = keep("messages", "muffleMessage")),
      error = function(error) reply$error <<- jsonlite::unbox(conditionMessage(error))
    )
    writeLines(jsonlite::toJSON(c(reply, list(printed = as.character(printed)))))
    flush(stdout())
  }
})
