# Samples an rjags model in chunks, which gives the same draws as one long call.

sd_jags <- function(model, variable.names, rule = sd_rule(), thin = NULL, name = "jags",
                    monitor = NULL, progress = interactive(), deviance = FALSE, n.burnin = 0,
                    continue_from = NULL) {
  check_class(model, "jags", "model", "rjags::jags.model()")
  need_package("rjags", "sd_jags")
  check_flag(deviance, "deviance")
  check_whole(n.burnin, "n.burnin", 0)
  driver <- with_cap(new_driver(rule, name, monitor, progress, continue_from))
  earlier <- driver$earlier
  if (missing(variable.names)) variable.names <- unlist(earlier$setup$variables)
  nodes <- c("deviance", jags_nodes(model))
  if (!any(variable_of(variable.names) %in% nodes)) {
    fail("input", "variable.names is ", shown(variable.names), ". Give nodes of the model.")
  }
  thin <- thin %||% earlier$setup$thin %||% 1
  check_whole(thin, "thin", 1)
  if (is.null(earlier)) {
    warn_if_one_start(jags_starts(model), "Give jags.model() different inits for each chain.")
    check_monitor(driver)
  } else {
    deviance <- "loglik__" %in% earlier$run$names
  }
  setup <- new_setup("JAGS", model$model(), model$data(), thin, length(model$state()), earlier,
                     variables = sort(unique(variable.names), method = "radix"))
  setup$first_iteration <- earlier$setup$first_iteration %||%
    (thin + if (is.null(earlier)) model$iter() + n.burnin else 0)
  sampler <- jags_sampler(model, variable.names, setup, deviance, n.burnin, earlier)
  sample_in_chunks(sampler, driver)
}

# rjags keeps a model's code, data, inits and state in the frame of jags.model(). That is saved with
# the model, while the compiled model, which has the tuning, is not.
jags_frame <- function(model) environment(model$state)

jags_nodes <- function(model) {
  if (is_compiled_jags(model)) stats::variable.names(model) else jags_frame(model)$varnames
}

is_compiled_jags <- function(model) tryCatch(model$iter() >= 0, error = function(gone) FALSE)

# From the inits, since adaptation has moved the chains by now. JAGS gives a node with no initial
# value the same one in every chain.
jags_starts <- function(model) {
  inits <- jags_frame(model)$init.values %||% vector("list", model$nchain())
  lapply(inits, function(values) {
    nodes <- setdiff(names(values), c(".RNG.name", ".RNG.seed", ".RNG.state"))
    lapply(values[sort(nodes)], as.double)
  })
}

# A deviance that was not asked for is sent as the statistic loglik__: the monitor reads that as
# the log density, and does not judge it.
jags_sampler <- function(model, variables, setup, deviance, burn_in, earlier) {
  if (deviance || "deviance" %in% variables) rjags::load.module("dic", quiet = TRUE)
  added <- if (deviance && !"deviance" %in% c(variables, jags_nodes(model))) "deviance"
  thin <- setup$thin
  names <- NULL
  as_sent <- function(draws) {
    is_added <- names %in% added
    if (any(is_added)) draws[, is_added] <- -draws[, is_added] / 2
    `colnames<-`(draws, replace(names, is_added, "loglik__"))
  }
  begin <- function() {
    if (!is.null(earlier)) burn_in <- resume_jags(model, earlier, burn_in)
    # Recording a draw ends the adaptation. If that is incomplete, the burn-in is not recorded.
    unrecorded <- if (rjags::adapt(model, 0)) burn_in %% thin else burn_in
    if (unrecorded) stats::update(model, unrecorded, progress.bar = "none")
    first <- withCallingHandlers(
      suspendInterrupts(rjags::coda.samples(model, c(variables, added), thin, thin, na.rm = FALSE,
                                            progress.bar = "none")),
      warning = function(warning) { # a model with no data has no deviance
        is_ours <- length(added) && grepl("deviance", conditionMessage(warning))
        if (is_ours) invokeRestart("muffleWarning")
      }
    )
    names <<- colnames(first[[1L]])
    added <<- intersect(added, names)
    list(first = lapply(first, function(chain) as_sent(unclass(chain))),
         warmup = (burn_in - unrecorded) / thin)
  }
  # coda.samples() would take longer to name and arrange each chunk than a simple model to sample it.
  more <- function(count) {
    nodes <- rjags::jags.samples(model, c(variables, added), count * thin, thin,
                                 progress.bar = "none", by = count * thin)
    draws <- do.call(rbind, lapply(nodes, matrix, ncol = count * setup$chains))
    lapply(seq_len(setup$chains), function(chain) {
      as_sent(t(draws[, (chain - 1) * count + seq_len(count), drop = FALSE]))
    })
  }
  list(chains = setup$chains, setup = setup, begin = begin, more = more,
       unfinished = function() NULL, state = function() jags_state(model),
       hidden = if (length(added)) "loglik__")
}

# The model keeps the fingerprint of each state that is saved from it. By that, resume_jags() knows a
# model that still has the earlier run's tuning.
jags_state <- function(model) {
  chains <- model$state(internal = TRUE)
  state <- list(generators = vapply(chains, `[[`, "", ".RNG.name"),
                values = lapply(chains, function(values) pack(Filter(is.numeric, values))))
  frame <- jags_frame(model)
  frame$streamdiag_states <- c(frame$streamdiag_states, fingerprint(state$values))
  state
}

# Puts the model where the earlier run ended, and returns the burn-in that it then needs.
resume_jags <- function(model, earlier, burn_in) {
  frame <- jags_frame(model)
  state <- earlier$state
  if (is.null(state)) {
    burn_in <- restart_burn_in("JAGS", earlier, burn_in)
    chains <- Map(function(values, draw, seed) {
      c(with_draw(values[names(values) != ".RNG.state"], draw), .RNG.seed = seed)
    }, model$state(internal = TRUE), last_draws(earlier), fresh_seeds(earlier))
    recompile_jags(model, chains)
    return(burn_in)
  }
  chains <- Map(function(values, generator) c(unpack(values), .RNG.name = generator), state$values,
                state$generators)
  saved <- fingerprint(state$values)
  if (!(is_compiled_jags(model) && saved %in% frame$streamdiag_states)) {
    if (tuned <- recompile_jags(model, chains)) {
      message("JAGS cannot save its tuning, so the chains started from their last state and ",
              "adapted again for ", whole(tuned), " iterations.")
    }
    frame$streamdiag_states <- saved
  } else if (fingerprint(jags_state(model)$values) != saved) {
    message("The model has been updated since run ", earlier$run$id, ", so its chains go on from ",
            "where they are now.")
  }
  0
}

# Returns the count of iterations for which the samplers then adapted, if any of them do.
recompile_jags <- function(model, chains) {
  frame <- jags_frame(model)
  n.adapt <- frame$n.adapt
  on.exit(frame$n.adapt <- n.adapt)
  # recompile() does not run a data block again, so it needs what that made.
  list2env(list(model.state = chains, data = model$data(), n.adapt = 0, streamdiag_states = NULL),
           frame)
  utils::capture.output(model$recompile())
  is_tuned <- rjags::adapt(model, if (n.adapt > 0) n.adapt else RESTART_BURN_IN,
                           end.adaptation = TRUE, progress.bar = "none")
  if (!is_tuned) warn("JAGS's adaptation is incomplete. Give a larger n.adapt.")
  model$iter()
}
