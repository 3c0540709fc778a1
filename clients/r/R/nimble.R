# Samples a NIMBLE MCMC in chunks, which gives the same draws as runMCMC.
#
# An MCMC object holds one chain's values and tuning, so each chain gets a forked copy of it.

sd_nimble <- function(mcmc, niter = NULL, nburnin = 0, thin = NULL, nchains = 4, inits = NULL,
                      setSeed = FALSE, rule = sd_rule(), name = "nimble", monitor = NULL,
                      progress = interactive()) {
  need_package("nimble", "sd_nimble")
  model <- nimble_model(mcmc)
  thin <- thin %||% mcmc$thinFromConfVec[1L]
  check_whole(thin, "thin", 1)
  check_whole(nburnin, "nburnin", 0)
  check_whole(nchains, "nchains", 1)
  if (!is.null(niter)) check_whole(niter, "niter", nburnin + thin)
  rule <- capped_rule(rule, if (!is.null(niter)) (niter - nburnin) %/% thin)
  check_text(name, "name")
  check_flag(progress, "progress")
  inits_of <- nimble_inits(inits, nchains)
  seeds <- nimble_seeds(setSeed, nchains)
  new_locator(monitor) # with no monitor to be had, the burn-in would be wasted

  workers <- start_workers(nchains, function(chain, request) {
    if (request$step == "start") {
      set.seed(seeds[chain])
      if (length(values <- inits_of(chain))) model$setInits(values)
      return(nimble::values(model, model$getNodeNames(stochOnly = TRUE, includeData = FALSE,
                                                      includePredictive = FALSE)))
    }
    if (request$step == "first") {
      # In one call, since a sampler such as HMC takes the length of its warm-up from that call.
      mcmc$run(nburnin + thin, nburnin = nburnin, thin = thin, chain = chain, progressBar = FALSE)
    } else {
      mcmc$run(request$count * thin, reset = FALSE, resetMV = TRUE, progressBar = FALSE)
    }
    as.matrix(mcmc$mvSamples)
  })
  on.exit(stop_workers(workers))
  starts <- ask_workers(workers, list(step = "start"))
  # NIMBLE draws a missing value from its prior, afresh for each chain.
  if (!anyNA(unlist(starts))) warn_if_one_start(starts, "Give inits that differ between chains.")
  if (progress && nburnin) message("Running a burn-in of ", whole(nburnin), " iterations.")
  sampler <- list(
    program = "NIMBLE", first = ask_workers(workers, list(step = "first")),
    more = function(count) ask_workers(workers, list(step = "more", count = count)),
    first_iteration = nburnin + thin, thin = thin
  )
  sample_in_chunks(sampler, rule, name, monitor, progress)
}

nimble_model <- function(mcmc) {
  is_compiled <- nimble::is.Cnf(mcmc)
  plain <- if (is_compiled) mcmc$Robject else mcmc
  if (!inherits(plain, "MCMC")) {
    fail("input", "mcmc is of class ", class(mcmc)[1L], ". Give what nimble::compileNimble() ",
         "returned for the result of buildMCMC().")
  }
  if (length(plain$monitors2)) {
    warning("The nodes in monitors2 are neither judged nor returned. Put them in monitors.",
            call. = FALSE, immediate. = TRUE)
  }
  if (is_compiled) plain$model$CobjectInterface else plain$model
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
  if (!is.numeric(setSeed) || length(setSeed) != chains || anyDuplicated(c(NA, setSeed))) {
    fail("input", "setSeed is ", shown(setSeed), ". Give TRUE, FALSE, or ", chains,
         " different numbers, one for each of nchains.")
  }
  setSeed
}
