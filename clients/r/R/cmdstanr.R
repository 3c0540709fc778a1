# Samples a cmdstanr model to the verdict.
#
# `$sample()` cannot be ended early, so it is called twice with a script in place of the model's
# program. The first call checks the arguments, writes the data and the inits, and shows each
# chain's command, which is then run under `streamdiag watch`. The second call reads the cut files,
# and so returns a fit with all its methods.

FORMER_NAMES <- c("cores", "num_cores", "num_chains", "num_samples") # these would override ours

sd_cmdstanr <- function(model, data = NULL, ..., rule = sd_rule(), name = NULL, monitor = NULL,
                        progress = interactive()) {
  check_class(model, "CmdStanModel", "model", "cmdstanr::cmdstan_model()")
  need_cmdstanr("sd_cmdstanr")
  if (!isTRUE(file.exists(model$exe_file()))) {
    fail("input", "The model is not compiled. Call its $compile() first.")
  }
  check_flag(progress, "progress")
  name <- name %||% unique_name(model$model_name())
  check_text(name, "name")
  options <- sample_options(model, list(data = data, ...))
  thin <- options$thin %||% 1
  check_whole(thin, "thin", 1)
  cap <- options$iter_sampling
  if (!is.null(cap)) check_whole(cap, "iter_sampling", 1)
  rule <- capped_rule(rule, if (!is.null(cap)) ceiling(cap / thin))
  options$iter_sampling <- min(thin * (rule$max_draws %||% Inf), MOST_ITERATIONS)
  locator <- new_locator(monitor)

  folder <- private_folder()
  on.exit(unlink(folder, recursive = TRUE, expand = FALSE))
  plan <- plan_chains(model, options, folder)
  warn_if_one_start(stan_starts(model, plan$init, options$chains), STAN_INIT_REMEDY)
  began <- now()
  result <- watch_stan(plan$commands, plan$files, folder, rule, name, locator, progress)
  options[c("data", "seed", "init")] <- list(plan$data, plan$seed, plan$init)
  if (!is.null(result$verdict)) {
    options$iter_sampling <- thin * (result$verdict$draws - result$verdict$burn_in)
  }
  fit <- keeping_draws(plan$files, read_fit(model, options, folder, now() - began))
  structure(fit, verdict = result$verdict, run = result$run)
}

need_cmdstanr <- function(driver) need_package("cmdstanr", driver, "https://mc-stan.org/cmdstanr")

sample_options <- function(model, options) {
  if (!all(nzchar(names(options)))) {
    fail("input", "An argument after data has no name. Name those for $sample(), as in seed = 1.")
  }
  known <- setdiff(names(formals(model$sample)), FORMER_NAMES)
  if (length(unknown <- setdiff(names(options), known))) {
    fail("input", "sd_cmdstanr has no argument ", unknown[1L], ". Give those of ",
         "?cmdstanr::`model-method-sample`, by their full and current names.")
  }
  options$chains <- options$chains %||% 4
  options$parallel_chains <- options$chains # a verdict needs them all
  options$save_warmup <- options$save_warmup %||% TRUE # for the monitor to show and check
  options$output_dir <- normalizePath(
    options$output_dir %||% getOption("cmdstanr_output_dir") %||% tempdir(), mustWork = FALSE
  )
  options$output_basename <- options$output_basename %||% unique_name(model$model_name())
  options
}

# `$sample()` of a copy of the model whose program is the shell script `lines`.
sample_with_script <- function(model, options, folder, lines) {
  script <- file.path(folder, "model")
  real <- shQuote(normalizePath(model$exe_file()))
  writeLines(c("#!/bin/sh", sprintf('[ "$1" = info ] && exec %s "$@"', real),
               paste("cd", shQuote(folder)), lines), script)
  Sys.chmod(script, "0700")
  copy <- model$clone()
  copy$exe_file(script)
  options$show_messages <- FALSE
  do.call(function(...) copy$sample(...), options) # so that an error does not quote all the data
}

plan_chains <- function(model, options, folder) {
  fit <- withCallingHandlers(
    sample_with_script(model, options, folder, "printf '%s\\0' \"$@\" > \"$1\""),
    warning = function(warning) {
      if (grepl("No chains finished", conditionMessage(warning))) invokeRestart("muffleWarning")
    }
  )
  records <- file.path(folder, paste0("id=", whole(options$chain_ids %||% seq_len(options$chains))))
  arguments <- lapply(records, function(record) readBin(record, "character", file.size(record)))
  setting <- function(name) {
    found <- lapply(arguments, function(words) words[startsWith(words, paste0(name, "="))])
    if (all(lengths(found))) sub("^[a-z]+=", "", unlist(found))
  }
  init <- if (is.numeric(options[["init"]])) options[["init"]] else setting("init")
  list(
    commands = lapply(arguments, function(words) c(normalizePath(model$exe_file()), words)),
    files = fit$output_files(include_failed = TRUE), data = fit$data_file(),
    seed = as.integer(setting("seed")), init = init
  )
}

# Stan draws at random the start of any parameter that an init leaves out.
stan_starts <- function(model, init, chains) {
  if (is.numeric(init)) return(if (all(init == 0)) as.list(numeric(chains)))
  if (is.null(init) || !all(endsWith(init, ".json")) || !model$has_stan_file()) return(NULL)
  parameters <- names(model$variables()$parameters)
  starts <- lapply(init, jsonlite::read_json)
  if (all(parameters %in% names(starts[[1L]]))) lapply(starts, `[`, parameters)
}

# cmdstanr takes a chain for finished once it has printed its time. That comes first, since cmdstanr
# may not read a long output to its end. The time of each phase is not known.
read_fit <- function(model, options, folder, seconds) {
  chain <- seq_len(options$chains)
  ids <- whole(options$chain_ids %||% chain)
  fit <- sample_with_script(model, options, folder, c(
    'case "$1" in', sprintf("id=%s) chain=%d;;", ids, chain), "esac",
    sprintf("echo '%.1f seconds (Total)'", seconds),
    'grep -v -e "seconds (" -e "Iteration:" "$chain.out"; cat "$chain.err" >&2'
  ))
  if (length(fit$output_files()) != options$chains) stop("cmdstanr did not read every chain.")
  fit$runset$procs$set_total_time(seconds)
  fit
}
