# Exact diagnostics of finished draws, by `streamdiag summary`.

SUMMARY_SETTINGS <- c("rhat", "ess", "only", "ignore")
CHAIN_COLUMN <- ".chain"
WRITE_VALUES <- 2^20 # at a time

sd_summary <- function(x, burn_in = "auto", rule = sd_rule(), ...) {
  if (!identical(burn_in, "auto")) check_whole(burn_in, 'burn_in, if it is not "auto",', 0)
  check_class(rule, "streamdiag_rule", "rule", "sd_rule()")
  if (length(unused <- setdiff(names(rule), SUMMARY_SETTINGS))) {
    fail("input", "A summary has no use for the rule's ", unused[1L], ". Give only ",
         toString(SUMMARY_SETTINGS), ".")
  }
  reading <- list(...)
  if (length(reading) && (!is.character(x) || !all(nzchar(names(reading) %||% "")))) {
    fail("input", "Further arguments say how to read files, and need names, as in chains = 4.")
  }
  file <- tempfile("streamdiag-", fileext = ".csv")
  on.exit(unlink(file, expand = FALSE))
  flags <- as_flags(c(unclass(rule), burn_in = burn_in, reading))
  lines <- run_command(c("summary", "--json", flags, summary_source(x, file)), "input")
  record <- jsonlite::parse_json(lines)
  if (!is.character(x)) record$notes <- Filter(Negate(is_about_file), record$notes)
  as_summary(record)
}

is_about_file <- function(note) grepl(CHAIN_COLUMN, note, fixed = TRUE)

# The arguments that name the draws. Those in memory are first written to `file`.
summary_source <- function(x, file) {
  if (inherits(x, "streamdiag_run")) {
    catch_up(x)
    return(c(monitor_flag(x$state$locator), x$id))
  }
  if (is.character(x)) {
    if (!length(x) || anyNA(x)) fail("input", "x is ", shown(x), ". Give the paths of files.")
    return(c("--", path.expand(x)))
  }
  write_chains(as_chains(x), file)
  c("--chain-column", CHAIN_COLUMN, "--counter=none", "--weights=none", "--walkers=1", file)
}

# A list with a matrix of draws for each chain.
as_chains <- function(x) {
  if (inherits(x, "mcmc")) x <- structure(list(x), class = "mcmc.list")
  if (inherits(x, "mcmc.list")) return(lapply(x, function(chain) as.matrix(unclass(chain))))
  if (inherits(x, "CmdStanMCMC")) {
    x <- with_statistics(x$draws(), x$sampler_diagnostics(), x$metadata()$max_treedepth)
  } else if (inherits(x, "brmsfit")) {
    x <- with_statistics(posterior::as_draws_array(x), brms_statistics(x),
                         brms::control_params(x)$max_treedepth)
  }
  if (inherits(x, "draws")) {
    if (!is.null(stats::weights(x))) {
      fail("input", "These draws are weighted, so they are no Markov chain of the posterior. Give ",
           "the draws without their weights.")
    }
    x <- unclass(posterior::as_draws_array(x))
  }
  if (!is.numeric(x) || length(dim(x)) != 3L) {
    fail("input", "x is of class ", class(x)[1L], ". Give an mcmc.list, a draws object of package ",
         "posterior, an array of iterations by chains by variables, a fit, a run, or files.")
  }
  lapply(seq_len(ncol(x)), function(chain) {
    matrix(x[, chain, ], nrow(x), dimnames = list(NULL, dimnames(x)[[3L]]))
  })
}

# A table cannot state its limit on the tree depth, and would be read as having the usual one.
with_statistics <- function(draws, statistics, max_treedepth) {
  statistics <- posterior::as_draws_array(statistics)
  if (!isTRUE((max_treedepth %||% 10) == 10)) {
    statistics <- statistics[, , posterior::variables(statistics) != "treedepth__"]
  }
  posterior::bind_draws(posterior::as_draws_array(draws), statistics)
}

brms_statistics <- function(fit) {
  long <- brms::nuts_params(fit)
  tapply(long$Value, long[c("Iteration", "Chain", "Parameter")], sum)
}

write_chains <- function(chains, path) {
  if (!length(chains) || !all(lengths(chains)) || !all(vapply(chains, mode, "") != "character")) {
    fail("input", "x has a chain with no numbers. Give draws.")
  }
  names <- colnames(chains[[1L]]) %||% paste0("var", seq_len(ncol(chains[[1L]]))) # as coda has it
  file <- file(path, "w")
  on.exit(close(file))
  header <- paste0('"', gsub('"', '""', c(CHAIN_COLUMN, names)), '"', collapse = ",")
  writeLines(enc2utf8(header), file, useBytes = TRUE)
  step <- max(1, WRITE_VALUES %/% length(names))
  for (chain in seq_along(chains)) {
    draws <- chains[[chain]]
    if (!identical(colnames(draws), colnames(chains[[1L]]))) {
      fail("input", "Chain ", chain, " has other variables than the first. Give them the same.")
    }
    for (first in seq(1, nrow(draws), by = step)) {
      block <- draws[first:min(nrow(draws), first + step - 1), , drop = FALSE]
      cells <- matrix(sprintf("%.17g", as.double(block)), nrow(block)) # enough digits to be exact
      writeLines(do.call(paste, c(chain - 1L, asplit(cells, 2L), sep = ",")), file)
    }
  }
}

as_summary <- function(record) {
  figures <- setdiff(names(record$parameters[[1L]]), "undefined")
  columns <- sapply(figures, simplify = FALSE, function(figure) {
    vapply(record$parameters, function(row) as.double(row[[figure]] %||% NA), 0, USE.NAMES = FALSE)
  })
  for (part in c("thresholds", "trends")) {
    record$judgement[[part]] <- as.character(unlist(record$judgement[[part]]))
  }
  record$parameters <- data.frame(variable = names(record$parameters), columns, check.names = FALSE)
  record$findings <- lapply(record$findings, as_finding)
  record$notes <- as.character(unlist(record$notes))
  if (!is.null(record$verdict)) record$verdict <- as_verdict(record$verdict)
  structure(record, class = "streamdiag_summary")
}

as.data.frame.streamdiag_summary <- function(x, ...) x$parameters

print.streamdiag_summary <- function(x, rows = 40, digits = 3, ...) {
  say <- function(text, indent = 0) {
    writeLines(strwrap(printable(text), getOption("width"), indent, indent + 2))
  }
  say(vapply(x$findings, finding_text, ""))
  say(x$judgement$sentence)
  if (x$judgement$status != "converged") say(c(x$judgement$thresholds, x$judgement$trends), 2)
  say(c("", sprintf("%s of %s draws, after a burn-in of %s.",
                    sprintf(ngettext(x$chains, "%d chain", "%d chains"), x$chains), whole(x$draws),
                    whole(x$burn_in))))
  table <- x$parameters
  left_out <- max(0, nrow(table) - rows)
  if (left_out) table <- table[order(-table$rhat)[seq_len(rows)], ]
  print(formatted(table, digits), row.names = FALSE)
  if (left_out) say(paste(left_out, "more have a lower R-hat; as.data.frame() gives all."))
  say(x$notes)
  invisible(x)
}

# Each cell has digits of its own, since one column may hold numbers of any size.
formatted <- function(table, digits) {
  cells <- lapply(table[-1L], function(column) vapply(column, format, "", digits = digits))
  cells$rhat <- sprintf("%.3f", table$rhat)
  for (ess in c("ess_bulk", "ess_tail")) cells[[ess]] <- whole(table[[ess]])
  data.frame(variable = printable(table$variable), cells, check.names = FALSE)
}
