# Finding a monitor, and starting the user's own if need be.

STARTUP_SECONDS <- 5 # a second monitor is not started sooner than this after the first

# It carries the keys, so it works on a host that cannot see the file.
new_locator <- function(monitor) {
  if (!is.null(monitor)) check_text(monitor, "monitor")
  given <- monitor %||% Sys.getenv("STREAMDIAG_MONITOR")
  if (grepl("://", given, fixed = TRUE)) {
    fail("monitor", given, " is an address. Give the path of the connection file that ",
         "`streamdiag serve` wrote, which also holds the keys.")
  }
  locator <- new.env(parent = emptyenv())
  locator$spawned <- 0
  if (!nzchar(given)) {
    locator$command <- find_command(" Or give a connection file as monitor=.")
    given <- own_connection(locator$command)
    locator$home <- dirname(dirname(dirname(given))) # the file is HOME/hosts/HOST/monitor.json
  }
  locator$file <- normalizePath(given, mustWork = FALSE)
  locator$info <- read_connection(locator$file)
  locator
}

own_monitor <- new.env(parent = emptyenv())

# The connection file of the user's own monitor. The command takes longer than an easy model does, so
# its answer is kept for as long as that monitor lives and the environment is the same.
own_connection <- function(command) {
  asked <- list(command, getwd(), Sys.getenv(c("STREAMDIAG_HOME", "XDG_STATE_HOME", "HOME")))
  pid <- if (identical(asked, own_monitor$asked)) {
    tryCatch(read_connection(own_monitor$file)$pid, streamdiag_error = function(gone) NULL)
  }
  if (!isTRUE(pid > 0 && tools::pskill(pid, 0L))) {
    # The monitor that this starts serves other languages too.
    own_monitor$file <- run_command("connection", "monitor", command, env = character())
    own_monitor$asked <- asked
  }
  own_monitor$file
}

read_connection <- function(path) {
  if (file.access(path, 4L) != 0L) {
    fail("monitor", "Cannot read the connection file ", path, ". It appears once `streamdiag ",
         "serve` is ready; check the path, or leave it out to use your own monitor.")
  }
  info <- tryCatch(jsonlite::read_json(path), condition = function(unreadable) NULL)
  if (!is_connection(info)) {
    fail("monitor", path, " is not a connection file. Give the monitor.json or observer.json ",
         "that `streamdiag serve` wrote.")
  }
  info
}

is_connection <- function(info) {
  if (!is.list(info) || !isTRUE(grepl("^(ipc|tcp)://.", info[["address"]]))) return(FALSE)
  keys <- unlist(info[c("server_key", "keys")])
  z85 <- "^[]0-9a-zA-Z.:+=^!/*?&<>()[{}@%$#-]{40}$"
  is_local(info) || (length(keys) == 3L && is.list(info$keys) && all(grepl(z85, keys)))
}

is_local <- function(info) startsWith(info$address, "ipc://")

check_reachable <- function(locator) {
  here <- Sys.info()[["nodename"]]
  if (is_local(locator$info) && !(locator$info$host %||% "") %in% c("", here)) {
    fail("monitor", "This run's monitor serves only ", locator$info$host, ", and this is ", here,
         ". Start one with `streamdiag serve --bind tcp://0.0.0.0:5557`, and pass its ",
         "monitor.json as monitor=.")
  }
}

# Look again for a monitor that has gone quiet, without waiting for it.
seek_monitor <- function(locator) {
  if (is.null(locator$command)) {
    # A restarted monitor may have another port; its keys show that it is the same one.
    info <- tryCatch(read_connection(locator$file), streamdiag_error = function(gone) NULL)
    keys <- c("server_key", "keys")
    if (!is.null(info) && identical(info[keys], locator$info[keys])) locator$info <- info
  } else if (since(locator$spawned) > STARTUP_SECONDS) {
    locator$spawned <- now()
    settings <- c("STREAMDIAG_MONITOR=", paste0("STREAMDIAG_HOME=", shQuote(locator$home)))
    suppressWarnings(system2(locator$command, "connection", stdout = FALSE, stderr = FALSE,
                             stdin = "/dev/null", env = settings, wait = FALSE))
  }
}
