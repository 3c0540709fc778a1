# One request and its reply, on a socket of their own. Every request is safe to repeat.

CONNECT_SECONDS <- 10
REPLY_SECONDS <- 60 # a monitor that is there may be at work on the reply
HANDSHAKE_SECONDS <- 2

# The reply's header. A second frame of the request or of the reply is its `payload`.
ask <- function(locator, type, ..., payload = raw()) {
  check_reachable(locator)
  header <- encode(list(type = type, ...))
  if (length(header) > LARGEST_FRAME) fail("input", "The names take over 64 MiB. Shorten them.")
  began <- now()
  listening <- FALSE
  while (since(began) < CONNECT_SECONDS) {
    outcome <- try_request(locator$info, header, payload, is_read = type == "read")
    if (is.list(outcome)) {
      if (outcome$type != "error") return(outcome)
      if (outcome$code != "copying") stop(refusal(outcome))
      began <- now()
      next
    }
    # pbdZMQ cannot see why a handshake fails, but a monitor that was up throughout refused it.
    was_listening <- listening
    listening <- outcome == "no handshake" && !is_local(locator$info) &&
      is_listening(locator$info$address)
    if (was_listening && listening) {
      fail("monitor", "The monitor at ", locator$info$address, " does not accept the keys in ",
           locator$file, ". Copy its current monitor.json or observer.json.")
    }
    seek_monitor(locator)
  }
  fail(c("unreachable", "monitor"), "No answer from the monitor at ", locator$info$address,
       ". Start it with `streamdiag serve`, and check that ", locator$file, " is its current file.")
}

# The reply, or else "no handshake" or "lost".
try_request <- function(info, header, payload, is_read) {
  socket <- open_socket(info, immediate = TRUE)
  on.exit(close_socket(socket))
  is_ready(socket, POLLOUT, if (is_local(info)) 0.5 else HANDSHAKE_SECONDS)
  if (!send_frames(socket, header, payload)) return("no handshake")
  began <- now()
  repeat {
    if (is_ready(socket, POLLIN, 0.05)) break
    if (!is_ready(socket, POLLOUT) || since(began) > REPLY_SECONDS) return("lost")
  }
  reply <- decode(receive_frame(socket))
  if (reply$type == "answer" && (is_read || isTRUE(reply$saved_state))) {
    reply$payload <- receive_frame(socket)
  }
  reply
}

refusal <- function(failure, preface = "") {
  is_input <- failure$code %in% c("invalid", "unknown_run", "gap", "conflict")
  problem(if (is_input) "input" else "monitor", preface, failure$message)
}
