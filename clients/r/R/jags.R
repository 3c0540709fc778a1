# Samples an rjags model in chunks, which gives the same draws as one long call.

sd_jags <- function(model, variable.names, rule = sd_rule(), thin = 1, name = "jags",
                    monitor = NULL, progress = interactive(), deviance = FALSE) {
  check_class(model, "jags", "model", "rjags::jags.model()")
  if (!any(sub("[[].*", "", variable.names) %in% c(stats::variable.names(model), "deviance"))) {
    fail("input", "variable.names is ", shown(variable.names), ". Give nodes of the model.")
  }
  rule <- capped_rule(rule)
  check_whole(thin, "thin", 1)
  check_flag(progress, "progress")
  check_flag(deviance, "deviance")
  warn_if_one_start(jags_starts(model), "Give jags.model() different inits for each chain.")
  sampler <- jags_sampler(model, variable.names, thin, deviance)
  sample_in_chunks(sampler, rule, name, monitor, progress)
}

# Adaptation has moved the chains by now, but the frame of jags.model() still has their inits.
# JAGS gives a node with no initial value the same one in every chain.
jags_starts <- function(model) {
  inits <- environment(model$state)$init.values %||% vector("list", model$nchain())
  lapply(inits, function(values) {
    nodes <- setdiff(names(values), c(".RNG.name", ".RNG.seed", ".RNG.state"))
    lapply(values[sort(nodes)], as.double)
  })
}

# A deviance that was not asked for is sent as the statistic loglik__: the monitor reads that as
# the log density, and does not judge it.
jags_sampler <- function(model, variables, thin, deviance) {
  if (deviance || "deviance" %in% variables) rjags::load.module("dic", quiet = TRUE)
  added <- if (deviance && !"deviance" %in% c(variables, stats::variable.names(model))) "deviance"
  more <- function(count) {
    chunk <- suspendInterrupts( # or rjags would leave its monitors set
      rjags::coda.samples(model, c(variables, added), count * thin, thin, na.rm = FALSE,
                          progress.bar = "none")
    )
    lapply(chunk, function(chain) {
      draws <- unclass(chain)
      is_added <- colnames(draws) %in% added
      draws[, is_added] <- -draws[, is_added] / 2
      colnames(draws)[is_added] <- "loglik__"
      draws
    })
  }
  first_iteration <- model$iter() + thin
  # A model with no data has no deviance.
  first <- withCallingHandlers(more(1), warning = function(warning) {
    if (length(added) && grepl("deviance", conditionMessage(warning))) invokeRestart("muffleWarning")
  })
  if (!"loglik__" %in% colnames(first[[1L]])) added <- NULL
  list(program = "JAGS", more = more, first = first, first_iteration = first_iteration, thin = thin,
       hidden = if (length(added)) "loglik__")
}
