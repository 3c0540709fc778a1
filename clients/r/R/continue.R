# Going on from an earlier run: what the drivers save with a run, and what they check.
#
# A driver saves its `setup` when the run starts, and its sampler's `state` when it has one. Both are
# JSON, since unserialize() would run any code that another user of the monitor had put there.

LARGEST_STATE <- 32 * 2^20 # bytes
PACKED_TYPES <- c("double", "integer", "logical")

# The connection file to use: the given one, or else that of a run object's own monitor.
monitor_of <- function(continue_from, monitor) {
  locator <- if (inherits(continue_from, "streamdiag_run")) continue_from$state$locator
  monitor %||% if (is.null(locator$command)) locator$file
}

open_earlier <- function(continue_from, monitor) {
  is_run <- inherits(continue_from, "streamdiag_run")
  if (is_run) flush_pushed(continue_from)
  name <- attr(continue_from, "run", exact = TRUE) %||% continue_from
  if (is_run) name <- continue_from$id
  if (!is_text(name)) {
    fail("input", "continue_from is of class ", class(continue_from)[1L], " and names no run. Give ",
         "a run, its name or id, or a driver's result as it was returned.")
  }
  sd_open(name, monitor)
}

# What a driver needs of an earlier run, or NULL if there is none. `held` is the count of draws that
# all its chains have. A state from before the last of them would repeat their random numbers.
earlier_run <- function(continue_from, monitor) {
  if (is.null(continue_from)) return(NULL)
  run <- open_earlier(continue_from, monitor)
  held <- shortest_chain(ask_about(run, "status")$status)
  if (!held) {
    fail("input", "Run ", run$id, " has no draws to go on from: not every chain got past its ",
         "warm-up. Leave out continue_from.")
  }
  state <- saved_with_run(run, "state")
  list(run = run, held = held, setup = saved_with_run(run, "setup"),
       state = if ((state$draws %||% Inf) >= held) state)
}

check_held <- function(run, earlier) {
  if (!is.null(earlier) && run$held != earlier$held) {
    sd_stop(run)
    fail("input", "Run ", earlier$run$id, " took more draws just now. Try again once it has ended.")
  }
}

# A matrix for each chain, of its held draws from number `start` on, counted from 0.
held_draws <- function(earlier, start = 0) {
  by_chain(read_draws(earlier$run, start, earlier$held - start))
}

last_draws <- function(earlier) lapply(held_draws(earlier, earlier$held - 1), function(row) row[1L, ])

# `values` is a named list of arrays. Those of their elements that are not NA take the values that
# they have in `draw`.
with_draw <- function(values, draw) {
  given <- split(draw, variable_of(names(draw)))
  for (name in intersect(names(values), names(given))) {
    places <- places_of(names(given[[name]]))
    if (ncol(places) == 1L) places <- c(places)
    is_free <- !is.na(values[[name]][places])
    values[[name]][places][is_free] <- given[[name]][is_free]
  }
  values
}

# The indices in the names of one variable's elements, as a matrix with a row for each.
places_of <- function(names) {
  indices <- ifelse(endsWith(names, "]"), gsub(".*[[]|[]]", "", names), "1")
  matrix(as.integer(unlist(strsplit(indices, ","))), length(names), byrow = TRUE)
}

# A seed for each chain. A call with the earlier run's seed must not get its random numbers again,
# and yet the same draws and `seed` should go on in the same way.
fresh_seeds <- function(earlier, seed = NULL) {
  vapply(last_draws(earlier), function(draw) {
    1L + strtoi(substr(fingerprint(c(draw, earlier$held, seed)), 1L, 7L), 16L)
  }, 0L)
}

report_new_warmup <- function(program, earlier, iterations) {
  message("Run ", earlier$run$id, " has no tuning that ", program, " can take up, so the chains ",
          "start from their last draws and warm up again for ", whole(iterations), " iterations.")
}

# What must not change when a run is continued. It is checked against the `earlier` run's.
new_setup <- function(program, code, data, thin, chains, earlier, ...) {
  comments <- "(?s)/[*].*?[*]/|(//|#(?!include))[^\n]*|\\s"
  bare <- gsub(comments, "", paste(code, collapse = "\n"), perl = TRUE)
  setup <- list(program = program, thin = thin, chains = chains, data = lapply(data, fingerprint),
                code = if (length(code)) fingerprint(bare), ...)
  if (!is.null(earlier)) check_setup(setup, earlier)
  setup
}

refuse_earlier <- function(earlier, ...) {
  fail("input", "Cannot go on from run ", earlier$run$id, ": ", ..., ". Sample as it did, or leave ",
       "out continue_from.")
}

check_same_sampler <- function(program, chains, earlier) {
  if (isTRUE(earlier$setup$program != program)) {
    refuse_earlier(earlier, "it was sampled with ", earlier$setup$program)
  }
  if (chains != earlier$run$chains) {
    refuse_earlier(earlier, "it has ", earlier$run$chains, " chains, and not ", chains)
  }
}

check_setup <- function(setup, earlier) {
  refuse <- function(...) refuse_earlier(earlier, ...)
  check_same_sampler(setup$program, setup$chains, earlier)
  before <- earlier$setup
  unchecked <- function(what) {
    warn("The ", what, " cannot be checked against run ", earlier$run$id, ". If anything has ",
         "changed, the result mixes two posteriors.", at_once = TRUE)
  }
  if (is.null(before)) return(unchecked("model, data and thinning"))
  if (is.null(before$code) || is.null(setup$code)) unchecked("model's code")
  if (isTRUE(before$code != setup$code)) refuse("the model's code has changed")
  changed <- Filter(function(name) !identical(before$data[[name]], setup$data[[name]]),
                    union(names(before$data), names(setup$data)))
  if (length(changed)) refuse("the data differ in ", toString(changed, width = 80))
  if (before$thin != setup$thin) refuse("it has thin = ", before$thin, ", and not ", setup$thin)
  if (!setequal(unlist(before$variables), setup$variables)) {
    refuse("it records ", toString(unlist(before$variables), width = 80))
  }
}

# A hash of text or numbers. Numbers are rounded, since data that are computed again on another
# machine may differ in their last bits.
fingerprint <- function(values) {
  file <- tempfile("streamdiag-")
  on.exit(unlink(file, expand = FALSE))
  shape <- if (length(dim(values)) > 1L) dim(values)
  values <- unlist(values, use.names = FALSE)
  if (!is.character(values)) {
    values <- signif(as.double(c(shape, values)), 12L) + 0 # which makes -0 into 0
    values[is.na(values)] <- NaN
  }
  writeBin(values, file, endian = "little")
  unname(tools::md5sum(file))
}

# The draws matter more than the means to go on from them, so a failure is only a warning.
save_with_run <- function(run, name, value) {
  tryCatch({
    payload <- charToRaw(jsonlite::toJSON(value, auto_unbox = TRUE, digits = NA, null = "null"))
    if (length(payload) > LARGEST_STATE) fail("input", "It takes over 32 MiB.")
    ask_about(run, "save_state", name = paste0("r-", name), payload = payload)
  }, streamdiag_error = function(error) {
    warn("The sampler's ", name, " is not saved for continue_from. ", conditionMessage(error))
  })
}

saved_with_run <- function(run, name) {
  payload <- ask_about(run, "saved_state", name = paste0("r-", name))$payload
  if (!is.null(payload)) decode(payload)
}

# A list of numeric or logical arrays, in a form that JSON keeps exactly.
pack <- function(arrays) {
  text <- function(values) {
    jsonlite::base64_enc(memCompress(writeBin(as.double(values), raw(), endian = "little"), "gzip"))
  }
  shapes <- lapply(arrays, dim)
  list(names = names(arrays), types = text(match(vapply(arrays, typeof, ""), PACKED_TYPES)),
       ranks = text(lengths(shapes)), shapes = text(unlist(shapes, use.names = FALSE)),
       sizes = text(lengths(arrays)), values = text(unlist(arrays, use.names = FALSE)))
}

unpack <- function(packed) {
  parts <- lapply(packed[c("types", "ranks", "shapes", "sizes", "values")], function(text) {
    bytes <- memDecompress(jsonlite::base64_dec(text), "gzip")
    readBin(bytes, "double", length(bytes) / 8, endian = "little")
  })
  pieces <- function(values, sizes) split(values, rep(factor(seq_along(sizes)), sizes))
  arrays <- Map(function(values, type, shape) {
    `dim<-`(as.vector(values, type), if (length(shape)) shape)
  }, pieces(parts$values, parts$sizes), PACKED_TYPES[parts$types], pieces(parts$shapes, parts$ranks))
  stats::setNames(arrays, unlist(packed$names))
}
