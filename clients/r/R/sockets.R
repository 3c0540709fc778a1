# All use of pbdZMQ, and the state that belongs to one process.

PROTOCOL_VERSION <- 1L
RELEASE <- 2L
LARGEST_FRAME <- 64 * 2^20
POLLIN <- 1L
POLLOUT <- 2L
DONTWAIT <- 1L
SNDMORE <- 2L

process <- new.env(parent = emptyenv())

# What a forked child sends through its parent's context is lost, so it starts afresh.
this_process <- function() {
  if (!identical(process$pid, Sys.getpid())) {
    process$inherited <- as.list(process) # collecting these would close the parent's sockets
    process$pid <- Sys.getpid()
    process$context <- pbdZMQ::zmq.ctx.new()
    process$senders <- new.env(parent = emptyenv())
  }
  process
}

# An `immediate` socket is writable only once the monitor has accepted its keys. By its `identity`,
# the monitor knows a sampler again on a new connection.
open_socket <- function(info, immediate = FALSE, identity = NULL) {
  socket <- pbdZMQ::zmq.socket(this_process()$context, pbdZMQ::ZMQ.ST()$DEALER)
  settings <- list(LINGER = 0L, RCVHWM = 0L, RECONNECT_IVL = 50L, IMMEDIATE = as.integer(immediate),
                   IPV6 = as.integer(grepl("[", info$address, fixed = TRUE)))
  settings$IDENTITY <- identity
  if (!is_local(info)) {
    settings <- c(settings, CURVE_SERVERKEY = info$server_key, CURVE_PUBLICKEY = info$keys$public,
                  CURVE_SECRETKEY = info$keys$secret, RECONNECT_IVL_MAX = 500L)
  }
  codes <- pbdZMQ::ZMQ.SO()
  quiet <- pbdZMQ::ZMQ.MC(warning.at.error = FALSE) # its warning would quote the secret key
  for (name in names(settings)) {
    pbdZMQ::zmq.setsockopt(socket, codes[[name]], settings[[name]], quiet)
  }
  pbdZMQ::zmq.connect(socket, info$address, quiet)
  socket
}

close_socket <- function(socket) pbdZMQ::zmq.close(socket)

is_ready <- function(socket, event, seconds = 0) {
  pbdZMQ::zmq.poll(list(socket), event, 1000 * seconds, list(check.eintr = FALSE))[[1L]] > 0L
}

# Never waits. pbdZMQ does not tell of a refused send, so the socket is asked first.
send_frames <- function(socket, header, payload = raw()) {
  if (!is_ready(socket, POLLOUT)) return(FALSE)
  more <- length(payload) > 0L
  flags <- if (more) DONTWAIT + SNDMORE else DONTWAIT
  pbdZMQ::zmq.msg.send(header, socket, flags, serialize = FALSE)
  if (more) pbdZMQ::zmq.msg.send(payload, socket, DONTWAIT, serialize = FALSE)
  TRUE
}

receive_frame <- function(socket) pbdZMQ::zmq.msg.recv(socket, DONTWAIT, unserialize = FALSE)

encode <- function(message) {
  text <- jsonlite::toJSON(c(v = PROTOCOL_VERSION, release = RELEASE, message), auto_unbox = TRUE,
                           digits = NA, null = "null", na = "string")
  charToRaw(enc2utf8(text))
}

decode <- function(header) {
  text <- rawToChar(header)
  Encoding(text) <- "UTF-8"
  jsonlite::parse_json(text)
}

# Whether a ZeroMQ socket listens at a TCP address. It sends the byte 0xff to whoever connects.
is_listening <- function(address) {
  parts <- regmatches(address, regexec("^tcp://(.+):([0-9]+)$", address))[[1L]]
  tryCatch({
    probe <- suppressWarnings(
      socketConnection(parts[2L], as.integer(parts[3L]), blocking = TRUE, open = "rb", timeout = 1)
    )
    on.exit(close(probe))
    identical(readBin(probe, "raw", 1L), as.raw(0xff))
  }, error = function(refused) FALSE)
}
