"""Warm-up, going on and steering in R, with JAGS and a sampler of one's own."""

import numpy as np
import pytest
from r_support import CONFIRM
from support import cli, rscript

import streamdiag as sd

pytestmark = pytest.mark.usefixtures("r_package")
# mu is N(20/5, 1/5). p is beta(8, 4), and its sampler adapts unless it is CONJUGATE.
MODEL = """
new_model <- function(y = c(4, 5, 5, 6), p = SLICED, chains = 3, ...) {
  text <- paste("model { for (i in 1:4) { y[i] ~ dnorm(mu, 1) } mu ~ dnorm(0, 1) # the mean\\n",
                p, "}")
  inits <- function(chain) list(mu = chain, .RNG.name = "base::Mersenne-Twister", .RNG.seed = chain)
  jags.model(textConnection(text), list(y = y, k = 7), inits, chains, quiet = TRUE, ...)
}
SLICED <- "k ~ dbin(p, 10); p <- 1 - q; q ~ dunif(0, 1)"
CONJUGATE <- "p ~ dbeta(k + 1, 4)"
nodes <- c("mu", "p")
is_one_call <- function(draws, model, thin = 1) {
  plain <- coda.samples(model, nodes, end(draws) - model$iter(), thin)
  plain <- window(plain, start = start(draws))
  identical(as.matrix(draws), as.matrix(plain)) && all(time(draws) == time(plain))
}
saying <- function(call) {
  say <- function(condition) cat(conditionMessage(condition), "\\n")
  withCallingHandlers(call, message = say, warning = say)
}
"""


def jags(code):
    return rscript(CONFIRM + MODEL + code, "streamdiag", "posterior", "rjags")


def held(name):
    return sd.open(name).draws(all=True)


def test_jags_sends_its_burn_in_as_warm_up_and_so_stops_sooner():
    printed = jags("""
    draws <- sd_jags(new_model(p = CONJUGATE, chains = 4), nodes, thin = 2, n.burnin = 2001)
    plain <- new_model(p = CONJUGATE, chains = 4)
    update(plain, 1)
    warmup <- coda.samples(plain, nodes, 2000, 2)
    stopifnot(is_one_call(draws, plain, 2), start(draws) > 2001,
              sd_draws(sd_open("jags"), warmup = TRUE) == as_draws_array(warmup))
    cat(attr(draws, "verdict")$status, attr(draws, "verdict")$draws < 1024)
    """)
    assert printed == "converged TRUE"


def test_a_jags_model_that_still_adapts_does_so_in_its_burn_in():
    jags("""
    draws <- sd_jags(new_model(n.adapt = 0), nodes, n.burnin = 500)
    update(plain <- new_model(n.adapt = 0), 500)
    stopifnot(is_one_call(draws, plain))
    """)


def test_a_slow_jags_model_is_not_sampled_far_past_an_early_verdict():
    jags("sd_jags(new_model(p = CONJUGATE, chains = 4), nodes, thin = 400, n.burnin = 4e5) -> x")
    run = sd.open("jags")
    assert run.verdict.draws < 1024 and run.draws(all=True).shape[1] < 1024 + run.verdict.draws


def test_jags_goes_on_from_ess_400_to_4000_as_one_long_call():
    printed = jags("""
    model <- new_model()
    # A fixed length, so that the held draws, and whether they pass, do not depend on timing.
    rule <- sd_rule(min_draws = 1100, max_draws = 1100)
    first <- sd_jags(model, nodes, rule, thin = 2, name = "first")
    reached <- model$iter()
    again <- saying(sd_jags(model, nodes, name = "again", continue_from = "first"))
    stopifnot(model$iter() == reached, is_one_call(again, new_model(), 2))
    more <- saying(sd_jags(model, rule = sd_rule(ess = 4000), name = "more", continue_from = again))
    confirm(more, c(4, 8 / 12))
    stopifnot(is_one_call(more, new_model(), 2), min(summarise_draws(more)$ess_bulk) >= 4000)
    """)
    assert printed == ""
    first, more = sd.open("first"), sd.open("more")
    assert first.verdict.status == more.verdict.status == "converged"
    assert more.verdict.draws > held("first").shape[1] == more.status().held
    assert not any(chain.warmup for chain in more.status().chains)
    np.testing.assert_array_equal(held("again"), held("first"))


@pytest.mark.parametrize("model", ["new_model(p = CONJUGATE)", "readRDS(file)"])
def test_jags_goes_on_exactly_in_a_new_session_if_nothing_adapts(model, tmp_path):
    file = f'file <- "{tmp_path}/model.rds"\n'
    jags(f"""{file}model <- new_model(p = CONJUGATE)
    x <- sd_jags(model, nodes, sd_rule(max_draws = 1100))
    saveRDS(model, file)""")
    printed = jags(f"""{file}
    more <- saying(sd_jags({model}, nodes, sd_rule(ess = 9000), continue_from = "jags"))
    stopifnot(is_one_call(more, new_model(p = CONJUGATE)), niter(more) > 1100)
    """)
    assert printed == ""


def test_jags_says_when_it_must_adapt_again_or_has_moved_on_and_repeats_no_draws():
    printed = jags("""
    x <- sd_jags(new_model(), nodes, sd_rule(max_draws = 1100))
    model <- new_model() # with the seeds of the first
    x <- saying(sd_jags(model, nodes, sd_rule(ess = 4000, max_draws = 5000), continue_from = x))
    update(model, 10)
    x <- saying(sd_jags(model, nodes, sd_rule(ess = 20000), continue_from = x))
    confirm(x, c(4, 8 / 12))
    """)
    adapted, updated = filter(str.strip, printed.splitlines())
    assert "adapted again for 1000" in adapted and "has been updated" in updated
    assert len(np.unique(held("jags"))) == held("jags").size


def test_jags_goes_on_from_the_last_draws_of_a_run_with_no_record():
    printed = jags("""
    run <- sd_start("own", nodes, 3, sd_rule(max_draws = 500))
    plain <- coda.samples(new_model(), nodes, 500)
    for (k in 1:3) sd_push(sd_chain(run, k), unclass(plain[[k]]))
    x <- sd_wait(run)
    x <- saying(sd_jags(new_model(), nodes, n.burnin = 70, continue_from = run))
    confirm(x, c(4, 8 / 12))
    cat(tryCatch(suppressWarnings(sd_jags(new_model(), "mu", name = "odd", continue_from = run)),
                 streamdiag_input = conditionMessage))
    """)
    assert "cannot be checked" in printed and "warm up again for 70" in printed
    assert "the earlier run has p" in printed and sd.open("odd").verdict.status == "stopped"
    assert [chain.warmup for chain in sd.open("jags").status().chains] == [70] * 3
    assert len(np.unique(held("jags"))) == held("jags").size


def test_jags_refuses_to_go_on_with_anything_changed():
    printed = jags("""
    first <- sd_jags(new_model(), nodes)
    said <- function(model = new_model(), nodes = c("p", "mu"), from = first, ...) {
      tryCatch(sd_jags(model, nodes, continue_from = from, ...),
               streamdiag_input = function(error) writeLines(conditionMessage(error)))
    }
    said(new_model(y = c(4, 5, 5, 7))); said(new_model(p = CONJUGATE)); said(new_model(chains = 2))
    said(thin = 3); said(nodes = "mu"); said(from = first[, 1]); said(from = "absent")
    said(rule = sd_rule(max_draws = 10))
    """)
    causes = ["data differ in y", "code has changed", "has 3 chains", "thin = 1", "records mu, p"]
    causes += ["names no run", "absent", "max_draws is 10"]
    for line, cause in zip(printed.splitlines(), causes, strict=True):
        assert cause in line
    assert sd.open("jags").status().continued_from is None


def test_a_sampler_of_one_s_own_goes_on_with_new_warm_up():
    code = """
    first <- sd_start("first", c("a", "b"), 2, sd_rule(max_draws = 50), groups = c("x", "y"))
    for (k in 1:2) sd_push(sd_chain(first, k), cbind(1:50, k))
    x <- sd_wait(first)
    run <- sd_start("more", rule = sd_rule(max_draws = 80), continue_from = first)
    for (k in 1:2) {
      chain <- sd_chain(run, k)
      sd_push(chain, c(0, 0), warmup = TRUE)
      draw <- run$held
      repeat if (sd_push(chain, c(draw <- draw + 1, k))) break
    }
    cat(sd_wait(run)$draws, sd_open("more")$held, dim(sd_draws(run, warmup = TRUE)))
    """
    assert rscript(code, "streamdiag") == "80 50 1 2 2"
    cli("rm", "first")
    np.testing.assert_array_equal(held("more")[..., 0], [np.arange(1, 81)] * 2)


def test_a_lost_batch_of_warm_up_is_not_overtaken_by_the_first_draw(relay):
    lost = []

    def lose_one(header):
        if header.get("warmup") and not lost:
            lost.append(header)
            return False
        return None

    relay.on_request = lose_one
    code = f"""
    run <- sd_start("lossy", "a", 1, monitor = "{relay.file}")
    chain <- sd_chain(run, 1)
    x <- c(sd_push(chain, matrix(1:30), warmup = TRUE), sd_push(chain, matrix(1:5)))
    sd_close(chain)
    """
    rscript(code, "streamdiag")
    (chain,) = sd.open("lossy").status().chains
    assert lost and (chain.warmup, chain.draws) == (30, 5)


def test_a_rule_is_changed_by_its_settings_or_as_a_whole():
    code = """
    run <- sd_start("steered", c("a", "tau"), 1, sd_rule(max_draws = 20, rhat = 1.05))
    chain <- sd_chain(run, 1)
    until_stop <- function(most) sum(!replicate(most, sd_push(chain, rnorm(2))))
    stopifnot(until_stop(10) == 10)
    sd_set_rule(run, max_draws = NULL, ess = c(tau = 4000))
    rule <- sd_status(run)$rule
    stopifnot(until_stop(30) == 30, rule$rhat == 1.05, rule$ess$tau == 4000)
    said <- function(...) tryCatch(sd_set_rule(run, ...), streamdiag_input = conditionMessage)
    stopifnot(grepl("full names", c(said(4000), said(es = 1), said())),
              grepl("rhat", said(rhat = 0)))
    sd_set_rule(run, sd_rule())
    sd_set_rule(run, max_draws = 45)
    stopifnot(until_stop(5) == 4, sd_wait(run)$draws == 45, grepl("ended", said(ess = 9)))
    """
    rscript(code, "streamdiag")
    assert sd.open("steered").rule == sd.Rule(max_draws=45)


def test_jags_follows_a_budget_that_is_raised_and_then_lowered():
    jags("""
    pushes <- 0
    trace("push_chunk", where = asNamespace("streamdiag"), print = FALSE, quote({
      if ((pushes <<- pushes + 1) == 2) system("streamdiag set jags --max-draws 9000")
      if (record$draws > 200 && pushes < 1000) {
        system("streamdiag set jags --max-draws 7000")
        pushes <<- 1000
      }
    }))
    rule <- sd_rule(max_draws = 100, auto_stop = FALSE, give_up = FALSE)
    stopifnot(attr(sd_jags(new_model(), nodes, rule), "verdict")$draws == 7000)
    """)
    assert held("jags").shape[1] == 7000
