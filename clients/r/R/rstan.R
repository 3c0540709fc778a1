# brms with RStan: each chain is an R process that writes a CSV file, as CmdStan's would.

RSTAN_MAX_DRAWS <- 1e6 # unless the rule allows more, since RStan reserves memory for them all
RSTAN_CHAIN <- paste(
  "job <- readRDS(commandArgs(TRUE)); rstan::rstan_options(threads_per_chain = job$threads);",
  "quit(status = do.call(rstan::sampling, job$arguments)@mode)"
)

brm_by_rstan <- function(fit, options, driver) {
  earlier <- driver$earlier
  setup <- stan_setup("RStan", brms::stancode(fit), brms::standata(fit), options, earlier)
  if (is.null(fit$fit)) fit$fit <- compile_by_rstan(fit, driver$progress)
  driver$rule$max_draws <- driver$rule$max_draws %||% sum(earlier$held, RSTAN_MAX_DRAWS)
  if (is.na(options[["seed"]] %||% NA)) options$seed <- sample.int(.Machine$integer.max, 1L)
  if (!is.null(earlier)) {
    options[c("seed", "init")] <- list(fresh_seeds(earlier, options$seed)[1L], stan_inits(earlier))
    options$control$adapt_delta <- options$control$adapt_delta %||% setup$adapt_delta
    options$control$max_treedepth <- options$control$max_treedepth %||%
      earlier$run$state$max_treedepth
  }
  options$init <- rstan_inits(options[["init"]] %||% "random", options$chains)
  trial <- rstan_trial(fit, options)
  if (is.null(earlier)) warn_if_one_start(rstan::get_inits(trial), STAN_INIT_REMEDY)

  folder <- private_folder()
  on.exit(unlink(folder, recursive = TRUE, expand = FALSE))
  chains <- seq_len(options$chains)
  files <- file.path(normalizePath(tempdir()), paste0(unique_name("brms"), "-", chains, ".csv"))
  draws <- max(driver$rule$max_draws, RSTAN_MAX_DRAWS)
  plan <- list(
    commands = rstan_commands(fit, options, draws, files, folder),
    brief_commands = function() rstan_commands(fit, options, 1, files, folder),
    files = files, setup = setup, is_tuned = FALSE,
    new_warmup = if (!is.null(earlier)) options$warmup
  )
  result <- watch_stan(plan, driver, folder)
  keeping_draws(files, {
    fit$fit <- with_parameters_of(trial, rstan::read_stan_csv(files))
    fit$criteria <- list()
    if (!isFALSE(options$rename)) fit <- brms::rename_pars(fit)
  })
  unlink(files, expand = FALSE)
  structure(fit, verdict = result$verdict, run = result$run)
}

# A stanfit with no draws.
compile_by_rstan <- function(fit, progress) {
  if (progress) message("Compiling the Stan program.")
  before <- rstan::rstan_options(threads_per_chain = fit$threads$threads %||% 1)
  on.exit(rstan::rstan_options(threads_per_chain = before))
  arguments <- c(list(model_code = brms::stancode(fit)), fit$stan_args$stan_model_args)
  suppressMessages(rstan::sampling(do.call(rstan::stan_model, arguments), brms::standata(fit),
                                   chains = 0))
}

# A function is called here, where the objects that it uses exist.
rstan_inits <- function(init, chains) {
  if (is.character(init) && !init %in% c("random", "0")) init <- match.fun(init)
  if (!is.function(init)) return(init)
  lapply(seq_len(chains), function(chain) {
    if ("chain_id" %in% names(formals(init))) init(chain_id = chain) else init()
  })
}

# One iteration that does not move. It checks the arguments, and shows where the chains start and
# which parameters brms keeps.
rstan_trial <- function(fit, options) {
  said <- utils::capture.output(trial <- suppressMessages(suppressWarnings(brm_again(
    fit, options, iter = 1, warmup = 0, thin = 1, cores = 1, algorithm = "fixed_param",
    rename = FALSE, refresh = 0
  ))))
  if (!isTRUE(trial$fit@sim$chains == options$chains)) {
    fail("sampler", "RStan cannot start the chains. Check init and the priors. ",
         paste(utils::tail(said, 6L), collapse = " "))
  }
  trial$fit
}

rstan_commands <- function(fit, options, draws, files, folder) {
  for_rstan <- c(setdiff(names(options), names(formals(brms::brm))),
                 "seed", "control", "thin", "warmup")
  arguments <- options[intersect(names(options), for_rstan)]
  settings <- list(
    object = rstan::get_stanmodel(fit$fit), data = brms::standata(fit), chains = 1,
    iter = min(options$warmup + (options[["thin"]] %||% 1) * draws, MOST_ITERATIONS),
    pars = "lp__" # to keep in memory; the file has them all
  )
  arguments[names(settings)] <- settings
  libraries <- paste0("R_LIBS=", paste(.libPaths(), collapse = ":"))
  lapply(seq_along(files), function(chain) {
    init <- if (is.list(options$init)) options$init[chain] else options$init
    arguments[c("chain_id", "sample_file", "init")] <- list(chain, files[chain], init)
    job <- chain_file(folder, "rds", chain)
    saveRDS(list(arguments = arguments, threads = fit$threads$threads %||% 1), job)
    c("env", libraries, paste0("TMPDIR=", folder), file.path(R.home("bin"), "Rscript"),
      "--vanilla", "-e", RSTAN_CHAIN, job)
  })
}

# A stanfit that was read from files has no model, and also the parameters that brms leaves out.
with_parameters_of <- function(trial, read) {
  names <- trial@sim$fnames_oi
  columns <- match(names, read@sim$fnames_oi)
  control <- read@stan_args[[1L]][c("adapt_delta", "max_treedepth")]
  read@sim$samples <- lapply(read@sim$samples, function(chain) {
    facts <- attributes(chain)
    facts[c("names", "class", "row.names")] <- list(names, NULL, NULL)
    facts$args$control <- control
    facts$mean_pars <- facts$mean_pars[columns[names != "lp__"]]
    `attributes<-`(unclass(chain)[columns], facts)
  })
  parts <- c("pars_oi", "dims_oi", "fnames_oi", "n_flatnames")
  read@sim[parts] <- trial@sim[parts]
  read@stan_args <- lapply(read@stan_args, c,
                           list(method = "sampling", algorithm = "NUTS", control = control))
  read@stanmodel <- trial@stanmodel
  read@inits <- trial@inits
  read@.MISC <- trial@.MISC
  read
}
