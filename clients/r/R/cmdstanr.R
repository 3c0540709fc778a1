# Samples a cmdstanr model to the verdict.
#
# `$sample()` cannot be ended early, so it is called twice with a script in place of the model's
# program. The first call checks the arguments, writes the data and the inits, and shows each
# chain's command, which is then run under `streamdiag watch`. The second call reads the cut files,
# and so returns a fit with all its methods.

FORMER_NAMES <- c("cores", "num_cores", "num_chains", "num_samples") # these would override ours

sd_cmdstanr <- function(model, data = NULL, ..., rule = sd_rule(), name = NULL, monitor = NULL,
                        progress = interactive(), continue_from = NULL) {
  check_class(model, "CmdStanModel", "model", "cmdstanr::cmdstan_model()")
  need_cmdstanr("sd_cmdstanr")
  if (!isTRUE(file.exists(model$exe_file()))) {
    fail("input", "The model is not compiled. Call its $compile() first.")
  }
  driver <- new_driver(rule, name %||% unique_name(model$model_name()), monitor, progress,
                       continue_from)
  earlier <- driver$earlier
  options <- sample_options(model, list(data = data, ...), earlier)
  thin <- options$thin %||% 1
  check_whole(thin, "thin", 1)
  if (!is.null(options$iter_sampling)) check_whole(options$iter_sampling, "iter_sampling", 1)
  cap <- if (!is.null(options$iter_sampling)) ceiling(options$iter_sampling / thin)
  driver <- with_cap(driver, cap)
  new_draws <- (cap %||% stan_length(driver$rule)) - sum(earlier$held)
  options$iter_sampling <- min(thin * max(1, new_draws), MOST_ITERATIONS)
  check_monitor(driver)

  folder <- private_folder()
  on.exit(unlink(folder, recursive = TRUE, expand = FALSE))
  given <- options
  if (!is.null(earlier)) options <- resumed_options(options, earlier)
  plan <- plan_chains(model, options, folder)
  code <- if (model$has_stan_file()) model$code()
  plan$setup <- stan_setup("CmdStan", code, stan_data(model, plan$data), given, earlier)
  plan$is_tuned <- !is.null(earlier$state)
  if (is.null(earlier)) {
    warn_if_one_start(stan_starts(model, plan$init, options$chains), STAN_INIT_REMEDY)
  } else if (!plan$is_tuned && !isTRUE(options$fixed_param)) {
    plan$new_warmup <- options$iter_warmup
  }
  began <- now()
  result <- watch_stan(plan, driver, folder)
  options[c("data", "seed", "init")] <- list(plan$data, plan$seed, plan$init)
  if (!is.null(result$verdict)) {
    options$iter_sampling <- thin * (result$verdict$draws - result$verdict$burn_in)
  }
  fit <- keeping_draws(plan$files, read_fit(model, options, folder, now() - began))
  structure(fit, verdict = result$verdict, run = result$run)
}

need_cmdstanr <- function(caller) need_package("cmdstanr", caller, "https://mc-stan.org/cmdstanr")

sample_options <- function(model, options, earlier) {
  if (!all(nzchar(names(options)))) {
    fail("input", "An argument after data has no name. Name those for $sample(), as in seed = 1.")
  }
  known <- setdiff(names(formals(model$sample)), FORMER_NAMES)
  if (length(unknown <- setdiff(names(options), known))) {
    fail("input", "sd_cmdstanr has no argument ", unknown[1L], ". Give those of ",
         "?cmdstanr::`model-method-sample`, by their full and current names.")
  }
  options$chains <- options$chains %||% earlier$run$chains %||% 4
  options$thin <- options$thin %||% earlier$setup$thin
  options$max_treedepth <- options$max_treedepth %||% earlier$run$state$max_treedepth
  options$adapt_delta <- options$adapt_delta %||% earlier$setup$adapt_delta
  options$iter_warmup <- options$iter_warmup %||% 1000
  options$parallel_chains <- options$chains # a verdict needs them all
  options$save_warmup <- options$save_warmup %||% TRUE # for the monitor to show and check
  options$output_dir <- normalizePath(
    options$output_dir %||% getOption("cmdstanr_output_dir") %||% tempdir(), mustWork = FALSE
  )
  options$output_basename <- options$output_basename %||% unique_name(model$model_name())
  options
}

# The options with which each chain goes on from its last draw, with its tuning if that was saved.
resumed_options <- function(options, earlier) {
  check_same_sampler("CmdStan", options$chains, earlier)
  as_file <- function(values) {
    file <- tempfile("streamdiag-", fileext = ".json") # the fit may read it later
    jsonlite::write_json(values, file, auto_unbox = TRUE, digits = NA)
    file
  }
  options$seed <- fresh_seeds(earlier, options$seed)[1L]
  options$init <- vapply(stan_inits(earlier), as_file, "")
  if (is.null(state <- earlier$state)) return(options)
  options[c("iter_warmup", "adapt_engaged", "save_warmup")] <- list(0, FALSE, FALSE)
  options[c("inv_metric", "metric_file")] <- NULL
  options$metric <- state$metric
  options$step_size <- vapply(last_draws(earlier), `[[`, 0, "stepsize__")
  if (state$metric != "unit_e") {
    options$metric_file <- vapply(unpack(state$inverses), function(inverse) {
      as_file(list(inv_metric = inverse))
    }, "")
  }
  options
}

# The data as Stan reads them, less any that it does not declare.
stan_data <- function(model, file) {
  if (is.null(file)) return(list())
  if (!endsWith(file, ".json")) return(list(data = readLines(file, warn = FALSE)))
  # Stan also reads a bare NaN or Inf, which is not JSON.
  text <- gsub('(?<![\\w"+-])([+-]?(NaN|Infinity|Inf))(?![\\w"])', '"\\1"',
               readLines(file, warn = FALSE), perl = TRUE)
  # If it is still not JSON, Stan will say what is wrong with it.
  data <- tryCatch(jsonlite::parse_json(text), error = function(error) list(data = text))
  if (model$has_stan_file()) data[names(data) %in% names(model$variables()$data)] else data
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
  commands <- lapply(arguments, function(words) c(normalizePath(model$exe_file()), words))
  brief <- function(words) {
    sub("^num_samples=.*", "num_samples=1", sub("^num_warmup=[1-9].*", "num_warmup=1", words))
  }
  list(
    commands = commands, brief_commands = function() lapply(commands, brief),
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

# The second call of `$sample()`, whose script only prints each chain's output again. cmdstanr counts
# a chain as finished when it sees its total time. The script prints that first, since cmdstanr may
# not read a long output to its end.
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
