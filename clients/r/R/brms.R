# Fits a brms model to the verdict. brms does all its own work, but samples through sd_cmdstanr.

sd_brm <- function(formula, data, ..., chains = 4, iter = NULL, warmup = NULL, cores = NULL,
                   fit = NA, file = NULL, backend = "cmdstanr", rule = sd_rule(), name = NULL,
                   monitor = NULL, progress = interactive()) {
  need_package("brms", "sd_brm")
  need_cmdstanr("sd_brm")
  options <- list(...)
  check_brm_options(options, if (inherits(fit, "brmsfit")) fit$backend else backend)
  check_whole(chains, "chains", 1)
  if (!is.null(iter)) check_whole(iter, "iter", 1)
  warmup <- warmup %||% if (is.null(iter)) 1000 else iter %/% 2
  check_whole(warmup, "warmup", 0, (iter %||% Inf) - 1)
  capped_rule(rule)
  check_flag(progress, "progress")
  name <- name %||% unique_name("brms")
  refit <- options$file_refit %||% getOption("brms.file_refit", "never")
  if (!is.null(file) && refit == "never" && file.exists(sub("([.]rds)?$", ".rds", file))) {
    return(saved_fit(brms::brm(file = file, file_refit = "never"), progress))
  }
  new_locator(monitor) # with no monitor to be had, the compiling would be wasted

  if (!inherits(fit, "brmsfit")) {
    fit <- brms::brm(formula, data, ..., backend = backend, algorithm = "sampling", empty = TRUE)
    attr(fit$data, "data_name") <- strtrim(deparse(substitute(data), nlines = 1L), 50L)
  }
  model <- attr(fit$fit, "CmdStanModel") %||% compile_brm(fit)
  sampled <- NULL
  sample <- function(..., iter_sampling) {
    sampled <<- sd_cmdstanr(model, ..., iter_sampling = if (!is.null(iter)) iter_sampling,
                            rule = rule, name = name, monitor = monitor, progress = progress)
  }
  fit$fit <- structure(list(), CmdStanModel = list(sample = sample)) # where brms keeps its model
  fit <- withCallingHandlers(
    brms::brm(formula, data, ..., fit = fit, chains = chains, iter = iter %||% (warmup + 1),
              warmup = warmup, file = file, algorithm = "sampling", future = FALSE),
    error = function(error) if (!is.null(sampled)) fail_with_draws(error, sampled$output_files())
  )
  if (is.null(sampled)) return(saved_fit(fit, progress))
  attr(fit$fit, "CmdStanModel") <- model
  fit <- structure(fit, verdict = attr(sampled, "verdict"), run = attr(sampled, "run"))
  if (!is.null(file)) saveRDS(fit, fit$file, compress = options$file_compress %||% TRUE)
  fit
}

check_brm_options <- function(options, backend) {
  if (!identical(backend, "cmdstanr")) {
    fail("input", "The backend is ", shown(backend), ", but sd_brm follows CmdStan's files. Use ",
         'backend = "cmdstanr".')
  }
  if (length(refused <- intersect(names(options), c("algorithm", "future", "empty")))) {
    fail("input", "sd_brm runs all the chains at once, by MCMC. Leave out ", refused[1L], ".")
  }
}

compile_brm <- function(fit) {
  arguments <- as.list(fit$stan_args$stan_model_args)
  arguments$stan_file <- cmdstanr::write_stan_file(brms::stancode(fit))
  if (!is.null(fit$threads$threads)) arguments$cpp_options$stan_threads <- TRUE
  if (!is.null(fit$opencl$ids)) arguments$cpp_options$stan_opencl <- TRUE
  do.call(cmdstanr::cmdstan_model, arguments)
}

# A fit that was saved after Ctrl-C, say, must not pass for a good one when it is read again.
saved_fit <- function(fit, progress) {
  if (is.null(attr(fit, "verdict"))) {
    warning("The fit in ", fit$file, ' has no verdict. Give file_refit = "always" to sample again.',
            call. = FALSE)
  }
  report_verdict(attr(fit, "verdict"), progress)
  fit
}
