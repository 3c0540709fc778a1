# Samples a NIMBLE MCMC in chunks, which gives the same draws as runMCMC.
#
# An MCMC object holds one chain's values and tuning, so each chain gets a forked copy of it.

sd_nimble <- function(mcmc, niter = NULL, nburnin = 0, thin = NULL, nchains = NULL, inits = NULL,
                      setSeed = FALSE, rule = sd_rule(), name = "nimble", monitor = NULL,
                      progress = interactive(), continue_from = NULL) {
  need_package("nimble", "sd_nimble")
  model <- nimble_model(mcmc)
  driver <- new_driver(rule, name, monitor, progress, continue_from)
  earlier <- driver$earlier
  thin <- thin %||% earlier$setup$thin %||% mcmc$thinFromConfVec[1L]
  nchains <- nchains %||% earlier$run$chains %||% 4
  check_whole(thin, "thin", 1)
  check_whole(nburnin, "nburnin", 0)
  check_whole(nchains, "nchains", 1)
  if (!is.null(niter)) check_whole(niter, "niter", nburnin + thin)
  driver <- with_cap(driver, if (!is.null(niter)) (niter - nburnin) %/% thin)
  inits_of <- nimble_inits(inits, nchains)
  seeds <- nimble_seeds(setSeed, nchains)
  check_monitor(driver)
  setup <- new_setup("NIMBLE", deparse(model$getCode()), nimble_data(model), thin, nchains, earlier,
                     variables = sort(plain_mcmc(mcmc)$monitors, method = "radix"))
  setup$first_iteration <- earlier$setup$first_iteration %||% (nburnin + thin)

  workers <- start_workers(nchains, function(chain, request) {
    switch(request$step,
      start = start_nimble(model, seeds[chain], inits_of(chain)),
      resume = resume_nimble(mcmc, model, chain, thin, request),
      first = run_nimble(mcmc, request$unrecorded + thin, nburnin = request$unrecorded,
                         thin = thin, chain = chain),
      more = run_nimble(mcmc, request$count * thin, reset = FALSE, resetMV = TRUE),
      state = nimble_state(mcmc, model)
    )
  })
  on.exit(stop_workers(workers))
  more <- function(count) ask_workers(workers, list(step = "more", count = count))
  sampler <- list(
    chains = nchains, setup = setup, more = more, unfinished = function() await_workers(workers),
    begin = function() begin_nimble(workers, mcmc, thin, nburnin, earlier, progress),
    state = function() {
      list(samplers = nimble_samplers_fingerprint(mcmc),
           chains = ask_workers(workers, list(step = "state")))
    }
  )
  sample_in_chunks(sampler, driver)
}

begin_nimble <- function(workers, mcmc, thin, burn_in, earlier, progress) {
  starts <- ask_workers(workers, list(step = "start"))
  if (is.null(earlier)) {
    # NIMBLE draws a missing value from its prior, afresh for each chain.
    is_given <- length(unlist(starts)) && !anyNA(unlist(starts))
    if (is_given) warn_if_one_start(starts, "Give inits that differ between chains.")
  } else if (identical(earlier$state$samplers, nimble_samplers_fingerprint(mcmc))) {
    ask_workers(workers, list(step = "resume", states = earlier$state$chains, is_tuned = TRUE))
    return(list(first = ask_workers(workers, list(step = "more", count = 1)), warmup = 0))
  } else {
    burn_in <- restart_burn_in("NIMBLE", earlier, burn_in)
    ask_workers(workers, list(step = "resume", states = earlier$state$chains, is_tuned = FALSE,
                              draws = last_draws(earlier), seeds = fresh_seeds(earlier)))
  }
  # NIMBLE does not record a burn-in, so it is run as ordinary iterations and sent as warm-up. The
  # exception is a sampler such as HMC, which sets the length of its tuning from `nburnin`.
  needs_nburnin <- any(vapply(nimble_samplers(mcmc), function(sampler) {
    length(body(sampler$before_chain)) > 1L
  }, NA))
  unrecorded <- if (needs_nburnin) burn_in else burn_in %% thin
  if (progress && needs_nburnin && burn_in) {
    message("Running a burn-in of ", whole(burn_in), " iterations.")
  }
  list(first = ask_workers(workers, list(step = "first", unrecorded = unrecorded)),
       warmup = (burn_in - unrecorded) / thin)
}

# Returns where the chain starts.
start_nimble <- function(model, seed, inits) {
  set.seed(seed)
  if (length(inits)) model$setInits(inits)
  nimble::values(model, model$getNodeNames(stochOnly = TRUE, includeData = FALSE,
                                           includePredictive = FALSE))
}

run_nimble <- function(mcmc, ...) {
  mcmc$run(..., progressBar = FALSE)
  as.matrix(mcmc$mvSamples)
}

plain_mcmc <- function(mcmc) if (nimble::is.Cnf(mcmc)) mcmc$Robject else mcmc

nimble_model <- function(mcmc) {
  plain <- plain_mcmc(mcmc)
  if (!inherits(plain, "MCMC")) {
    fail("input", "mcmc is of class ", class(mcmc)[1L], ". Give what nimble::compileNimble() ",
         "returned for the result of buildMCMC().")
  }
  if (length(plain$monitors2)) {
    warn("The nodes in monitors2 are neither judged nor returned. Put them in monitors.",
         at_once = TRUE)
  }
  if (nimble::is.Cnf(mcmc)) plain$model$CobjectInterface else plain$model
}

# A function from a chain's number to its initial values, from any form that runMCMC takes.
nimble_inits <- function(inits, chains) {
  if (is.function(inits)) return(function(chain) inits())
  is_by_chain <- is.list(inits) && length(inits) && is.list(inits[[1L]])
  if (!(is.null(inits) || is.list(inits)) || (is_by_chain && length(inits) != chains)) {
    fail("input", "inits is ", shown(inits), ". Give a function, a list of values, or ", chains,
         " such lists, one for each of nchains.")
  }
  function(chain) if (is_by_chain) inits[[chain]] else inits
}

nimble_seeds <- function(setSeed, chains) {
  if (isTRUE(setSeed)) return(seq_len(chains))
  if (isFALSE(setSeed)) return(sample.int(.Machine$integer.max, chains))
  fits <- is.numeric(setSeed) && length(setSeed) == chains && !anyNA(setSeed)
  if (!fits || anyDuplicated(setSeed)) {
    fail("input", "setSeed is ", shown(setSeed), ". Give TRUE, FALSE, or ", chains,
         " different numbers, one for each of nchains.")
  }
  setSeed
}

# The state of a chain, which outlives its process.

NUMERIC_MEMBERS <- c("doubleScalar", "integerScalar", "logicalScalar", "numericVector")

# The constants, the observations, and the variables that the model uses but does not declare.
nimble_data <- function(model) {
  declared <- model$getVarNames(nodes = model$getNodeNames())
  data <- sapply(model$getVarNames(), simplify = FALSE, function(name) {
    if (name %in% declared) replace(model[[name]], !is_observed(model, name), NA) else model[[name]]
  })
  c(Filter(function(values) !all(is.na(values)), data), as.list(model$getConstants()))
}

is_observed <- function(model, name) model$isDataEnv[[name]]

# The variables that have something to sample, with NA for what is observed.
nimble_values <- function(model) {
  names <- model$getVarNames(nodes = model$getNodeNames(stochOnly = TRUE))
  names <- Filter(function(name) !all(is_observed(model, name)), names)
  sapply(names, simplify = FALSE, function(name) {
    replace(model[[name]], is_observed(model, name), NA)
  })
}

nimble_samplers <- function(mcmc) plain_mcmc(mcmc)$samplerFunctions$contentsList

nimble_samplers_fingerprint <- function(mcmc) {
  kinds <- vapply(nimble_samplers(mcmc), function(sampler) {
    toString(c(class(sampler)[1L], if (is.character(sampler[["target"]])) sampler[["target"]]))
  }, "")
  fingerprint(c(nimble::is.Cnf(mcmc), format(utils::packageVersion("nimble")), kinds))
}

# An accessor for each numeric field of these nimbleFunctions and of those nested in them. It gets the
# field, or sets it if given a value. A sampler's tuning is in such fields, under no fixed names.
nimble_members <- function(functions, is_compiled) {
  unlist(lapply(functions, function(own) {
    compiled <- if (is_compiled) own$.CobjectInterface
    fields <- sort(names(own$getRefClass()$fields()), method = "radix")
    fields <- fields[!startsWith(fields, ".")]
    names <- if (is.list(compiled)) {
      intersect(fields, names(Filter(function(type) type %in% NUMERIC_MEMBERS,
                                     compiled[[1L]]$cppCopyTypes)))
    } else {
      Filter(function(name) is.numeric(own[[name]]) || is.logical(own[[name]]), fields)
    }
    members <- lapply(names, function(name) function(value) {
      if (is.list(compiled)) return(nimble::valueInCompiledNimbleFunction(compiled, name, value))
      holder <- compiled %||% own
      if (missing(value)) holder[[name]] else holder[[name]] <- value
    })
    nested <- unlist(lapply(fields, function(name) {
      field <- own[[name]]
      if (inherits(field, "nimbleFunctionList")) return(field$contentsList)
      if (inherits(field, "nimbleFunctionBase")) list(field)
    }))
    c(members, nimble_members(nested, is_compiled))
  }))
}

nimble_state <- function(mcmc, model) {
  members <- nimble_members(nimble_samplers(mcmc), nimble::is.Cnf(mcmc))
  list(values = pack(nimble_values(model)), tuning = pack(lapply(members, function(get) get())),
       generator = pack(list(globalenv()$.Random.seed)))
}

# With no state, the values are those of the last draw. A call of no iterations resets the MCMC, and
# gives a value to each node that has none.
resume_nimble <- function(mcmc, model, chain, thin, request) {
  state <- request$states[[chain]]
  mcmc$run(0, thin = thin, chain = chain, progressBar = FALSE)
  values <- if (is.null(state)) {
    with_draw(nimble_values(model), request$draws[[chain]])
  } else {
    unpack(state$values)
  }
  for (name in names(values)) {
    is_given <- !is.na(values[[name]])
    model[[name]][is_given] <- values[[name]][is_given]
  }
  model$calculate()
  if (!request$is_tuned) return(set.seed(request$seeds[chain]))
  members <- nimble_members(nimble_samplers(mcmc), nimble::is.Cnf(mcmc))
  Map(function(set, value) if (length(value)) set(value), members, unpack(state$tuning))
  list2env(list(.Random.seed = unpack(state$generator)[[1L]]), globalenv())
  NULL
}
