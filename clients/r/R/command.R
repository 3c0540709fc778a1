# Calling the streamdiag command.

R_ADVICE <- c(STREAMDIAG_INTERFACE = "r") # so that its advice names R's arguments, and not flags

find_command <- function(otherwise = "") {
  command <- unname(Sys.which(Sys.getenv("STREAMDIAG_COMMAND", "streamdiag")))
  if (!nzchar(command)) {
    fail("monitor", "Cannot find the streamdiag command. Install the Python package and put it ",
         "on the PATH or in STREAMDIAG_COMMAND.", otherwise)
  }
  normalizePath(command)
}

# The lines that the streamdiag command prints. If it fails, so does this, with an error of `kind`.
run_command <- function(arguments, kind, command = find_command(), env = R_ADVICE) {
  complaint <- tempfile()
  on.exit(unlink(complaint))
  lines <- suppressWarnings(system2(command, shQuote(arguments), stdout = TRUE, stderr = complaint,
                                    env = sprintf("%s=%s", names(env), env)))
  if (!is.null(attr(lines, "status"))) {
    fail(kind, "`streamdiag ", arguments[1L], "` failed. ", text_of(complaint))
  }
  lines
}

# The last lines of a program's output, as one.
text_of <- function(file, lines = 12L) {
  text <- trimws(readLines(file, warn = FALSE))
  paste(utils::tail(text[nzchar(text)], lines), collapse = " ")
}

# A named list of settings, as the command takes them. A vector repeats its flag, and a list gives
# it PATTERN=VALUE for each element.
as_flags <- function(settings) {
  unlist(use.names = FALSE, Map(function(setting, value) {
    flag <- chartr("_", "-", setting)
    if (isTRUE(value) || isFALSE(value)) return(paste0(if (value) "--" else "--no-", flag))
    patterns <- if (is.list(value) && !is.null(names(value))) paste0(names(value), "=") else ""
    value <- unlist(value)
    sprintf("--%s=%s%s", flag, patterns, if (is.numeric(value)) sprintf("%.15g", value) else value)
  }, names(settings), settings))
}

monitor_flag <- function(locator) if (is.null(locator$command)) paste0("--monitor=", locator$file)
