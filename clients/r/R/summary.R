# Exact diagnostics of finished draws, by `streamdiag summary`.

SUMMARY_SETTINGS <- c("rhat", "ess", "within", "mcse", "quantiles", "only", "ignore")

sd_summary <- function(x, burn_in = "auto", rule = sd_rule(), ..., until = NULL, all = FALSE,
                       max_treedepth = NULL) {
  if (!identical(burn_in, "auto")) check_whole(burn_in, 'burn_in, if it is not "auto",', 0)
  if (!is.null(until) && !identical(until, "all")) check_whole(until, 'until, if not "all",', 1)
  if (!is.null(max_treedepth)) check_whole(max_treedepth, "max_treedepth", 1)
  check_flag(all, "all")
  check_class(rule, "streamdiag_rule", "rule", "sd_rule()")
  if (length(unused <- setdiff(names(rule), SUMMARY_SETTINGS))) {
    fail("input", "A summary has no use for the rule's ", unused[1L], ". Give only ",
         toString(SUMMARY_SETTINGS), ".")
  }
  reading <- list(...)
  if (length(reading) && (!is.character(x) || !base::all(nzchar(names(reading) %||% "")))) {
    fail("input", "Further arguments say how to read files, and need names, as in chains = 4.")
  }
  folder <- tempfile("streamdiag-")
  on.exit(unlink(folder, recursive = TRUE, expand = FALSE))
  settings <- c(unclass(rule), burn_in = burn_in, draws = until, all = if (all) TRUE,
                max_treedepth = max_treedepth %||% treedepth_limit(x), reading)
  arguments <- c("summary", "--json", as_flags(settings), summary_source(x, folder))
  as_summary(jsonlite::parse_json(run_command(arguments, "input")))
}

treedepth_limit <- function(x) {
  if (inherits(x, "CmdStanMCMC")) return(x$metadata()$max_treedepth)
  if (inherits(x, "brmsfit")) brms::control_params(x)$max_treedepth
}

# The arguments that name the draws. Those in memory are first written to `folder`.
summary_source <- function(x, folder) {
  if (inherits(x, "streamdiag_run")) {
    flush_pushed(x)
    return(c(monitor_flag(x$state$locator), x$id))
  }
  if (is.character(x)) {
    if (!length(x) || anyNA(x)) fail("input", "x is ", shown(x), ". Give the paths of files.")
    return(c("--", path.expand(x)))
  }
  chains <- as_chains(x)
  files <- file.path(folder, c("names.json", "draws.npy"))
  dir.create(folder)
  writeLines(jsonlite::toJSON(variable_names(chains)), files[1L], useBytes = TRUE)
  write_npy(chains, files[2L])
  c("--chains", length(chains), "--names", files)
}

# A list with a matrix of draws for each chain.
as_chains <- function(x) {
  if (inherits(x, "mcmc")) x <- structure(list(x), class = "mcmc.list")
  if (inherits(x, "mcmc.list")) return(lapply(x, function(chain) as.matrix(unclass(chain))))
  if (inherits(x, "CmdStanMCMC")) {
    is_nuts <- x$metadata()$algorithm == "hmc" # or else fixed_param, which has no statistics
    x <- if (is_nuts) with_statistics(x$draws(), x$sampler_diagnostics()) else x$draws()
  } else if (inherits(x, "brmsfit")) {
    x <- with_statistics(posterior::as_draws_array(x), brms_statistics(x))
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
  by_chain(x)
}

with_statistics <- function(draws, statistics) {
  posterior::bind_draws(posterior::as_draws_array(draws), posterior::as_draws_array(statistics))
}

brms_statistics <- function(fit) {
  long <- brms::nuts_params(fit)
  tapply(long$Value, long[c("Iteration", "Chain", "Parameter")], sum)
}

variable_names <- function(chains) {
  if (!length(chains) || !all(lengths(chains)) || !all(vapply(chains, mode, "") != "character")) {
    fail("input", "x has a chain with no numbers. Give draws.")
  }
  first <- chains[[1L]]
  for (chain in seq_along(chains)) {
    draws <- chains[[chain]]
    if (!identical(colnames(draws), colnames(first)) || !identical(dim(draws), dim(first))) {
      fail("input", "Chain ", chain, " has other variables than the first, or another length. ",
           "Give them the same.")
    }
  }
  enc2utf8(colnames(first) %||% paste0("var", seq_len(ncol(first)))) # as coda has it
}

# NumPy's format, which is exact and far quicker than text.
write_npy <- function(chains, path) {
  shape <- c(length(chains), dim(chains[[1L]]))
  header <- sprintf("{'descr': '<f8', 'fortran_order': False, 'shape': (%s)}", toString(shape))
  file <- file(path, "wb")
  on.exit(close(file))
  # The signature, version 1.0 and the header's length, which makes 128 bytes in all.
  writeBin(c(as.raw(0x93), charToRaw("NUMPY"), as.raw(c(1, 0, 118, 0))), file)
  writeBin(charToRaw(sprintf("%-117s\n", header)), file)
  for (draws in chains) {
    for (block in row_blocks(nrow(draws), ncol(draws))) {
      writeBin(as.double(t(draws[block, , drop = FALSE])), file, endian = "little")
    }
  }
}

as_summary <- function(record) {
  is_nested <- vapply(record$parameters[[1L]], is.list, NA)
  if (any(is_nested)) record$classical <- lapply(record$parameters, `[`, names(which(is_nested)))
  figures <- setdiff(names(which(!is_nested)), "undefined")
  columns <- sapply(figures, simplify = FALSE, function(figure) {
    vapply(record$parameters, function(row) as.double(row[[figure]] %||% NA), 0, USE.NAMES = FALSE)
  })
  record$judgement$missed <- lapply(record$judgement$missed, unlist)
  for (part in c("thresholds", "trends")) {
    record$judgement[[part]] <- as_strings(record$judgement[[part]])
  }
  record$parameters <- data.frame(variable = names(record$parameters), columns, check.names = FALSE)
  record$findings <- lapply(record$findings, as_finding)
  for (part in c("notes", "capped", "worst_first")) record[[part]] <- as_strings(record[[part]])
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
  if (left_out) table <- table[match(x$worst_first[seq_len(rows)], table$variable), ]
  cells <- formatted(table, digits)
  is_first <- seq_along(cells) <= match("ess_tail", names(cells))
  print(cells[is_first], row.names = FALSE)
  say("")
  print(cells[!is_first | names(cells) == "variable"], row.names = FALSE)
  if (left_out) say(paste(left_out, "more are nearer to passing; as.data.frame() gives all."))
  if ("mess" %in% names(x)) {
    figure <- if (is.null(x[["mess"]])) "undefined" else whole(x[["mess"]])
    say(paste0("Multivariate ESS: ", figure, sprintf(" (%s)", x$mess_remark), "."))
  }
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
