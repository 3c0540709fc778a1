# Errors, checks and small conversions that the other files share.

BLOCK_VALUES <- 2^20 # that are converted at a time, to bound the memory used

# An error condition. ?sd_start lists the kinds.
problem <- function(kind, ...) {
  errorCondition(printable(paste0(...)), class = paste0("streamdiag_", c(kind, "error")))
}

fail <- function(kind, ...) stop(problem(kind, ...))

warn <- function(..., at_once = FALSE) {
  warning(printable(paste0(...)), call. = FALSE, immediate. = at_once)
}

# A message may quote a user's names, which must not drive the terminal.
printable <- function(text) gsub("[[:cntrl:]]", "?", text)

one_line <- function(text) printable(trimws(gsub("[[:space:]]+", " ", text)))

`%||%` <- function(value, otherwise) if (is.null(value)) otherwise else value

now <- function() unclass(Sys.time())

# The absolute value, so that setting the clock back does not delay a timeout.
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

is_text <- function(value) {
  is.character(value) && length(value) == 1L && !is.na(value) && nzchar(value)
}

check_text <- function(value, what) {
  if (!is_text(value)) fail("input", what, " is ", shown(value), ". Give one string.")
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

# A JSON array, which jsonlite gives as a list.
as_strings <- function(values) as.character(unlist(values))

# The numbers 1 to `rows`, in consecutive blocks that each cover at most `most` values or one row.
row_blocks <- function(rows, columns, most = BLOCK_VALUES) {
  step <- max(1, most %/% columns)
  firsts <- seq.int(1, by = step, length.out = ceiling(rows / step))
  lapply(firsts, function(first) first:min(rows, first + step - 1))
}

# An array of iterations by chains by variables, as a list with a matrix for each chain.
by_chain <- function(draws) {
  lapply(seq_len(ncol(draws)), function(chain) {
    matrix(draws[, chain, ], nrow(draws), dimnames = list(NULL, dimnames(draws)[[3L]]))
  })
}

shown <- function(value) strtrim(deparse(value, nlines = 1L), 60L)
