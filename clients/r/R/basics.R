# Errors, checks and small conversions that the other files share.

# ?sd_start lists the kinds. The text may quote a user's names.
problem <- function(kind, ...) {
  errorCondition(printable(paste0(...)), class = paste0("streamdiag_", c(kind, "error")))
}

fail <- function(kind, ...) stop(problem(kind, ...))

printable <- function(text) gsub("[[:cntrl:]]", "?", text)

one_line <- function(text) printable(trimws(gsub("[[:space:]]+", " ", text)))

`%||%` <- function(value, otherwise) if (is.null(value)) otherwise else value

now <- function() unclass(Sys.time())

# A clock that is set back must not hold up what is due.
since <- function(time) abs(now() - time)

whole <- function(number) sprintf("%.0f", number)

# Not from R's generator, whose state belongs to the sampler.
new_token <- function() {
  source <- file("/dev/urandom", "rb", raw = TRUE)
  on.exit(close(source))
  paste(readBin(source, "raw", 16L), collapse = "")
}

private_folder <- function() {
  dir.create(folder <- tempfile("streamdiag-"), mode = "0700")
  folder
}

check_whole <- function(value, what, least, most = Inf) {
  fits <- is.numeric(value) && length(value) == 1L && is.finite(value) &&
    value == round(value) && value >= least && value <= most
  if (!fits) {
    fail("input", what, " is ", shown(value), ". Give a whole number from ", whole(least),
         if (is.finite(most)) paste(" to", whole(most)), ".")
  }
}

check_text <- function(value, what) {
  if (!(is.character(value) && length(value) == 1L && !is.na(value) && nzchar(value))) {
    fail("input", what, " is ", shown(value), ". Give one string.")
  }
}

check_flag <- function(value, what) {
  if (!(isTRUE(value) || isFALSE(value))) {
    fail("input", what, " is ", shown(value), ". Give TRUE or FALSE.")
  }
}

check_class <- function(value, class, what, maker) {
  if (!inherits(value, class)) {
    fail("input", what, " is of class ", class(value)[1L], ". Give what ", maker, " returned.")
  }
}

variable_of <- function(names) sub("[[].*", "", names)

shown <- function(value) strtrim(deparse(value, nlines = 1L), 60L)
