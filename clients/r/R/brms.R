# Fits a brms model to the verdict, with either of its backends.

BRMS_PROGRAMS <- c(cmdstanr = "CmdStan", rstan = "RStan")

sd_brm <- function(formula, data, ..., chains = NULL, iter = NULL, warmup = NULL, cores = NULL,
                   fit = NA, file = NULL, backend = NULL, rule = sd_rule(), name = NULL,
                   monitor = NULL, progress = interactive(), continue_from = NULL) {
  need_package("brms", "sd_brm")
  driver <- new_driver(rule, name %||% unique_name("brms"), monitor, progress, continue_from)
  earlier <- driver$earlier
  earlier_fit <- if (inherits(continue_from, "brmsfit")) continue_from
  options <- list(...)
  options$thin <- options[["thin"]] %||% earlier$setup$thin
  chains <- chains %||% earlier$run$chains %||% 4
  if (missing(formula) && !inherits(fit, "brmsfit")) {
    if (is.null(earlier_fit) || !missing(data)) {
      fail("input", "There is no model. Give formula and data, or only a brmsfit as fit or as ",
           "continue_from.")
    }
    fit <- earlier_fit
  }
  is_new <- !inherits(fit, "brmsfit")
  backend <- brm_backend(if (is_new) backend else fit$backend, earlier$setup$program)
  if (length(refused <- intersect(names(options), c("algorithm", "future", "empty")))) {
    fail("input", "sd_brm runs all the chains at once, by MCMC. Leave out ", refused[1L], ".")
  }
  check_whole(chains, "chains", 1)
  if (!is.null(iter)) check_whole(iter, "iter", 1)
  warmup <- warmup %||% if (is.null(iter)) 1000 else iter %/% 2
  check_whole(warmup, "warmup", 0, (iter %||% Inf) - 1)
  thin <- options[["thin"]] %||% 1
  check_whole(thin, "thin", 1)
  driver <- with_cap(driver, if (!is.null(iter)) ceiling((iter - warmup) / thin))
  if (!is.null(earlier)) check_same_sampler(BRMS_PROGRAMS[[backend]], chains, earlier)

  if (is_new) {
    fit <- brms::brm(formula, data, ..., backend = backend, algorithm = "sampling", empty = TRUE)
    attr(fit$data, "data_name") <- strtrim(deparse(substitute(data), nlines = 1L), 50L)
    if (identical(earlier_fit[c("model", "backend")], fit[c("model", "backend")])) {
      fit$fit <- earlier_fit$fit # which has the compiled program
    }
  }
  if (!is.null(file)) {
    file <- brm_file(file)
    saved <- saved_fit(file, fit, options$file_refit, earlier, progress)
    if (!is.null(saved)) return(saved)
  }
  check_monitor(driver)
  options <- c(options[nzchar(names(options))], chains = chains, warmup = warmup)
  sample <- if (backend == "rstan") brm_by_rstan else brm_by_cmdstanr
  fit <- sample(fit, options, driver)
  fit$file <- file
  if (!is.null(file)) saveRDS(fit, file, compress = options$file_compress %||% TRUE)
  fit
}

# `earlier_program` is that of the run to go on from, if any.
brm_backend <- function(given, earlier_program) {
  has_cmdstan <- function() {
    requireNamespace("cmdstanr", quietly = TRUE) &&
      !is.null(cmdstanr::cmdstan_version(error_on_NA = FALSE))
  }
  same <- names(BRMS_PROGRAMS)[BRMS_PROGRAMS %in% earlier_program]
  backend <- given %||% (if (length(same)) same) %||% getOption("brms.backend") %||%
    if (has_cmdstan()) "cmdstanr" else "rstan"
  if (!isTRUE(backend %in% names(BRMS_PROGRAMS))) {
    fail("input", "backend is ", shown(backend), '. Give "cmdstanr" or "rstan".')
  }
  if (backend == "cmdstanr") need_cmdstanr('sd_brm(backend = "cmdstanr")')
  backend
}

# Checked before the sampling, whose result could not otherwise be saved.
brm_file <- function(file) {
  check_text(file, "file")
  if (file.access(dirname(file), 2L) != 0L) {
    fail("input", "Cannot write to the folder of ", file, ". Make it, or give another file.")
  }
  if (endsWith(tolower(file), ".rds")) file else paste0(file, ".rds")
}

# The fit in `file` if brm() would return it, or NULL. Its verdict is reported again, since it may not
# have converged. It is NULL too if the file holds the fit that is being continued.
saved_fit <- function(file, wanted, refit, earlier, progress) {
  refit <- refit %||% getOption("brms.file_refit", "never")
  if (refit == "always" || !file.exists(file)) return(NULL)
  saved <- brms::brm(file = file, file_refit = "never")
  is_outdated <- refit == "on_change" && brms::brmsfit_needs_refit(
    saved, brms::standata(wanted), brms::stancode(wanted), wanted$data, silent = TRUE
  )
  if (is_outdated || isTRUE(attr(saved, "run") == earlier$run$id)) return(NULL)
  if (is.null(attr(saved, "verdict"))) {
    warn("The fit in ", file, ' has no verdict. Give file_refit = "always" to sample again.')
  }
  report_verdict(attr(saved, "verdict"), progress)
  saved
}

# brm() of an existing fit. `settings` take the place of the user's `options`.
brm_again <- function(fit, options, ...) {
  settings <- list(..., future = FALSE)
  options[names(settings)] <- settings
  do.call(function(...) brms::brm(fit = fit, ...), options)
}

# brms does all its own work, but is given a model whose `$sample()` is sd_cmdstanr.
brm_by_cmdstanr <- function(fit, options, driver) {
  model <- attr(fit$fit, "CmdStanModel")
  # A fit that was saved in another session may have outlived its program.
  if (is.null(model) || !all(file.exists(model$exe_file(), model$stan_file()))) {
    model <- compile_by_cmdstanr(fit)
  }
  sampled <- NULL
  sample <- function(..., iter_sampling) {
    sampled <<- sd_cmdstanr(model, ..., rule = driver$rule, name = driver$name,
                            monitor = driver$monitor, progress = driver$progress,
                            continue_from = driver$earlier$run)
  }
  fit$fit <- structure(list(), CmdStanModel = list(sample = sample))
  fit <- withCallingHandlers(
    brm_again(fit, options, iter = options$warmup + 1, algorithm = "sampling",
              threads = fit$threads, opencl = fit$opencl),
    error = function(error) if (!is.null(sampled)) fail_with_draws(error, sampled$output_files())
  )
  attr(fit$fit, "CmdStanModel") <- model
  structure(fit, verdict = attr(sampled, "verdict"), run = attr(sampled, "run"))
}

compile_by_cmdstanr <- function(fit) {
  arguments <- as.list(fit$stan_args$stan_model_args)
  arguments$stan_file <- cmdstanr::write_stan_file(brms::stancode(fit))
  if (!is.null(fit$threads$threads)) arguments$cpp_options$stan_threads <- TRUE
  if (!is.null(fit$opencl$ids)) arguments$cpp_options$stan_opencl <- TRUE
  do.call(cmdstanr::cmdstan_model, arguments)
}
