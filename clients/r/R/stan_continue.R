# Going on from an earlier run in Stan: the inits, the tuning, and the held draws in the new files.

ROUNDING <- 1e-5 # of a value in Stan's files, which have at least six digits

# `warmup` and `adapt_delta` are those that tuned the chains, however often they have gone on since.
stan_setup <- function(program, code, data, options, earlier) {
  new_setup(program, code, data, options$thin %||% 1, options$chains, earlier,
            warmup = earlier$setup$warmup %||% options$iter_warmup %||% options$warmup,
            adapt_delta = earlier$setup$adapt_delta %||% options$adapt_delta %||%
              options$control$adapt_delta)
}

# A list of initial values for each chain: its last draw. Stan ignores all but the parameters.
stan_inits <- function(earlier) {
  lapply(last_draws(earlier), function(draw) {
    draw <- draw[!endsWith(names(draw), "__")]
    variables <- split(draw, sub("[.[].*", "", names(draw)))
    lapply(Filter(function(values) all(is.finite(values)), variables), function(values) {
      stan_value(unname(values), sub("^[^.[]+", "", names(values)))
    })
  })
}

# `paths` say where the values are in one variable: "[1,2]", "[1,real]", or ".2[1]" in a tuple.
stan_value <- function(values, paths) {
  if (identical(paths, "")) return(values)
  if (!any(grepl(".", paths, fixed = TRUE))) {
    places <- places_of(sub("imag]", "2]", sub("real]", "1]", paths, fixed = TRUE), fixed = TRUE))
    return(within_constraints(replace(array(0, apply(places, 2L, max)), places, values)))
  }
  first <- as.integer(sub("^.([0-9]+).*", "\\1", paths))
  rest <- sub("^,", "[", sub("^.[0-9]+]?", "", paths))
  parts <- Map(stan_value, split(values, first), split(rest, first))
  if (startsWith(paths[1L], ".")) parts else unname(parts)
}

# Stan refuses a simplex, a unit vector or a vector that sums to zero if it is off by 1e-8. What is
# within rounding of one is made exact, which does no harm where that is by chance.
within_constraints <- function(values) {
  shape <- dim(values)
  rank <- length(shape)
  exact_rows <- function(values, may_be_unit) {
    rows <- matrix(values, ncol = dim(values)[rank])
    sums <- rowSums(rows)
    norms <- sqrt(rowSums(rows^2))
    is_simplex <- abs(sums - 1) < ROUNDING
    is_unit <- may_be_unit & abs(norms - 1) < ROUNDING
    shifts <- ifelse(abs(sums) < ROUNDING * rowSums(abs(rows)), sums / ncol(rows), 0)
    array((rows - shifts) / ifelse(is_simplex, sums, ifelse(is_unit, norms, 1)), dim(values))
  }
  if (rank == 1L) return(exact_rows(values, TRUE))
  transposed <- function(values) aperm(values, c(seq_len(rank - 2L), rank, rank - 1L))
  if (identical(values, transposed(values))) return(values) # it must stay symmetric
  transposed(exact_rows(transposed(exact_rows(values, TRUE)), FALSE))
}

# The comments in which Stan gives its tuning, with the `line` number of the first draw after them.
# NULL if the file has not got so far.
read_tuning <- function(file) {
  program <- paste("/^# Adaptation terminated/ { seen = 1 }",
                   "seen && /^#/ { print; next } seen { print NR; exit }")
  lines <- if (file.exists(file)) system2("awk", shQuote(program), stdin = file, stdout = TRUE)
  last <- length(lines)
  if (last && !startsWith(lines[last], "#")) list(comments = lines[-last], line = lines[last])
}

# The state of a run whose chains write these files, or NULL if some are still in warm-up.
stan_state <- function(files) {
  comments <- lapply(files, function(file) read_tuning(file)$comments)
  if (!all(lengths(comments))) return(NULL)
  is_dense <- any(startsWith(comments[[1L]], "# Elements of inverse mass matrix"))
  inverses <- lapply(comments, function(lines) {
    rows <- substring(grep("^# *-?[0-9]", lines, value = TRUE), 2L)
    values <- as.double(unlist(strsplit(rows, ",")))
    if (is_dense) matrix(values, length(rows)) else as.array(values)
  })
  metric <- if (is_dense) "dense_e" else if (length(inverses[[1L]])) "diag_e" else "unit_e"
  list(metric = metric, inverses = pack(inverses))
}

# Puts the held draws before the new ones in each file. If Stan had no warm-up, since it was given the
# earlier tuning, the file's settings get the earlier `warmup`. update() of a brmsfit reads that.
insert_held <- function(files, held, warmup) {
  for (chain in seq_along(files)) {
    file <- files[chain]
    drafts <- paste0(file, c(".held", ".joined"))
    on.exit(unlink(drafts, expand = FALSE))
    write_rows(held[[chain]], drafts[1L])
    line <- read_tuning(file)$line %||% first_row(file)
    edits <- c(sprintf("%.0fr %s", as.double(line) - 1, drafts[1L]), if (!is.null(warmup)) {
      c(sprintf("/^#/s/ num_warmup = 0$/ num_warmup = %.0f/", warmup),
        if (warmup) "/^#/s/ engaged = false$/ engaged = true/")
    })
    failed <- system2("sed", rbind("-e", shQuote(edits)), stdin = file, stdout = drafts[2L])
    if (failed) stop("Cannot write ", drafts[2L], ".")
    file.rename(drafts[2L], file)
    unlink(drafts, expand = FALSE)
  }
}

first_row <- function(file) {
  system2("awk", shQuote("!/^#/ && rows++ { print NR; exit }"), stdin = file, stdout = TRUE)
}

write_rows <- function(draws, path) {
  file <- file(path, "w")
  on.exit(close(file))
  for (block in row_blocks(nrow(draws), ncol(draws))) {
    values <- draws[block, , drop = FALSE]
    cells <- sprintf("%.15g", values)
    inexact <- which(suppressWarnings(as.double(cells)) != values)
    cells[inexact] <- sprintf("%.17g", values[inexact])
    columns <- asplit(matrix(tolower(cells), length(block)), 2L)
    writeLines(do.call(paste, c(columns, sep = ",")), file)
  }
}
