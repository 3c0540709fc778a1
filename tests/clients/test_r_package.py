"""The R package with real samplers. posterior is the judge."""

import json
import re
import signal
import subprocess

import numpy as np
import pytest
from r_support import CONFIRM, PACKAGE
from support import cli, eventually, rscript, shared

import streamdiag as sd

pytestmark = pytest.mark.usefixtures("r_package")
# Conjugate, with an unused array element: mu[1] is N(20/5, 1/5) and mu[3] is beta(8, 4).
MODEL = """
new_model <- function() {
  text <- "model { for (i in 1:4) { y[i] ~ dnorm(mu[1], 1) }
                   mu[1] ~ dnorm(0, 1); k ~ dbin(mu[3], 10); mu[3] ~ dunif(0, 1) }"
  inits <- lapply(1:3, function(k) {
    list(mu = c(k, NA, NA), .RNG.name = "base::Wichmann-Hill", .RNG.seed = k)
  })
  jags.model(textConnection(text), list(y = c(4, 5, 5, 6), k = 7), inits, 3, quiet = TRUE)
}
"""


def test_the_readme_s_sampler_stops_in_forked_workers_with_the_right_posterior():
    code = re.findall(r"```r\n(.*?)```", (PACKAGE / "README.md").read_text(), re.S)[-1]
    assert "converged: " in rscript(CONFIRM + code + "confirm(draws, 3)", "posterior")


def test_jags_stops_with_the_right_posterior_and_the_draws_of_one_long_call():
    code = """
    set.seed(1); seed <- .Random.seed
    draws <- sd_jags(new_model(), "mu", thin = 2)
    verdict <- attr(draws, "verdict")
    confirm(draws, c(4, 8 / 12))
    plain <- coda.samples(new_model(), "mu", 2 * verdict$draws, thin = 2)
    plain <- window(plain, start = time(plain)[verdict$burn_in + 1])
    stopifnot(is.mcmc.list(draws), nchain(draws) == 3, identical(seed, .Random.seed),
              identical(as.matrix(draws), as.matrix(plain)), all(time(draws) == time(plain)))
    cat(verdict$status, verdict$burn_in, verdict$draws)
    """
    printed = rscript(CONFIRM + MODEL + code, "streamdiag", "posterior", "rjags")
    expected = sd.replay(sd.open("jags").draws(all=True), names=sd.open("jags").names)
    assert printed == f"converged {expected.burn_in} {expected.draws}"


def test_jags_chains_in_different_modes_warn_and_keep_to_the_budget():
    code = """
    inits <- list(list(m = -5), list(m = 5))
    text <- "model { y ~ dnorm(m^2, 4); m ~ dnorm(0, 0.01) }"
    model <- jags.model(textConnection(text), list(y = 400), inits, 2, quiet = TRUE)
    draws <- withCallingHandlers(sd_jags(model, "m", sd_rule(max_draws = 1500)),
                                 warning = function(w) cat(conditionMessage(w)))
    stopifnot(niter(draws) == 1500)
    """
    assert rscript(code, "streamdiag", "rjags").startswith("out_of_budget")


def two_modes(call):
    """What the call warns of and reports, and then what `call` itself prints."""
    code = """
    inits <- lapply(1:4, function(k) {
      list(m = if (k == 2) -20 else 20, .RNG.name = "base::Wichmann-Hill", .RNG.seed = k)
    })
    text <- "model { y ~ dnorm(m^2, 4); z ~ dnorm(m, 0.05); m ~ dnorm(0, 0.01) }"
    model <- jags.model(textConnection(text), list(y = 400, z = 20), inits, 4, quiet = TRUE)
    show <- function(condition) cat(conditionMessage(condition), "\\n")
    """
    code += f"withCallingHandlers({{ {call} }}, warning = show, message = show)"
    return rscript(code, "streamdiag", "rjags")


def test_jags_gives_up_on_two_modes_and_compares_them_by_deviance():
    printed = two_modes("""
    draws <- sd_jags(model, "m", name = "modes", deviance = TRUE)
    verdict <- attr(draws, "verdict")
    finding <- verdict$findings[[1]]
    stopifnot(niter(draws) == verdict$draws - verdict$burn_in, identical(varnames(draws), "m"),
              identical(finding$parameters, "m"), identical(finding$chains, 1L))
    """)
    verdict = sd.open("modes").verdict
    (finding,) = verdict.findings
    assert (verdict.status, finding.kind) == ("failed", "separate_modes")
    assert verdict.draws <= 4096
    assert "log density 40 lower" in finding.message  # 0.05 * 40^2 / 2
    assert printed.splitlines()[1].strip() == str(finding)


def test_a_recorded_deviance_serves_as_the_log_density():
    assert "log density 40 lower" in two_modes('invisible(sd_jags(model, c("m", "deviance")))')


@pytest.mark.parametrize(
    ("inits", "warns"),
    [
        ("NULL", True),
        ("list(s = 2)", True),
        ('function(chain) list(s = 2L, .RNG.name = "base::Super-Duper", .RNG.seed = chain)', True),
        ("function(chain) list(s = chain)", False),
    ],
)
def test_jags_warns_of_one_start_even_after_adaptation(inits, warns):
    code = f"""
    text <- textConnection("model {{ y ~ dnorm(0, 1 / s^2); s ~ dunif(0, 9) }}")
    model <- jags.model(text, list(y = 1), {inits}, 2, quiet = TRUE)
    withCallingHandlers(invisible(sd_jags(model, "s", sd_rule(max_draws = 10))),
                        warning = function(w) cat(conditionMessage(w)))
    """
    assert ("All 2 chains start at one point" in rscript(code, "streamdiag", "rjags")) == warns


def test_an_error_in_jags_fails_the_run_and_keeps_the_draws():
    # Sooner or later, k is past the end of v.
    code = """
    text <- textConnection("model { x ~ dnorm(0, 1); k ~ dpois(1); y ~ dnorm(v[k + 1], 1) }")
    inits <- function(chain) list(x = chain, .RNG.name = "base::Super-Duper", .RNG.seed = chain)
    model <- jags.model(text, list(v = 1:6), inits, 2, n.adapt = 0, quiet = TRUE)
    draws <- sd_jags(model, c("x", "y"), sd_rule(auto_stop = FALSE), name = "raises")
    cat(niter(draws))
    """
    printed = rscript(code, "streamdiag", "rjags")
    verdict = sd.open("raises").verdict
    assert (verdict.status, verdict.draws - verdict.burn_in) == ("failed", int(printed))
    assert re.search("JAGS failed.*Index", str(verdict))


def test_jags_shows_a_finding_once_as_it_samples_on():
    rule = "sd_rule(give_up = FALSE, max_time = 6)"
    printed = two_modes(f'invisible(sd_jags(model, "m", {rule}, thin = 20, progress = TRUE))')
    progress, warning = printed.split("out_of_budget: ")
    assert progress.count("sits apart") == warning.count("sits apart") == 1


def test_the_deviance_is_returned_only_if_asked_for():
    code = """
    rule <- sd_rule(min_draws = 200, ess = 100, rhat = 1.1)
    asked <- sd_jags(new_model(), c("mu", "deviance"), rule, name = "asked")
    plain <- sd_jags(new_model(), "mu", rule, name = "plain")
    prior <- jags.model(textConnection("model { x ~ dnorm(0, 1) }"), list(),
                        list(list(x = 0), list(x = 1)), 2, quiet = TRUE)
    sent <- sd_jags(new_model(), "mu", rule, name = "sent", deviance = TRUE)
    unknown <- tryCatch(suppressWarnings(sd_jags(new_model(), "nu")), error = conditionMessage)
    stopifnot(identical(as.matrix(sent), as.matrix(plain)), "deviance" %in% varnames(asked),
              grepl("Give nodes of the model", unknown))
    options(warn = 2)
    stopifnot(identical(varnames(sd_jags(prior, "x", deviance = TRUE)), "x"))
    """
    rscript(MODEL + code, "streamdiag", "rjags")
    assert sd.open("plain").names == ("mu[1]", "mu[3]")
    assert sd.open("asked").names == ("deviance", "mu[1]", "mu[3]")
    assert sd.open("sent").names == ("loglik__", "mu[1]", "mu[3]")
    sent, mu, chance = sd.open("sent").draws().T
    normal = -0.5 * ((mu[..., None] - [4, 5, 5, 6]) ** 2 + np.log(2 * np.pi)).sum(axis=-1)
    np.testing.assert_allclose(sent, normal + np.log(120 * chance**7 * (1 - chance) ** 3))


def test_a_run_from_r_has_its_interface_and_depth_limit(relay):
    code = f"""
    run <- sd_start("deep", c("x", "treedepth__"), 1, sd_rule(max_draws = 300), max_treedepth = 5,
                    monitor = "{relay.file}")
    invisible(sd_push(sd_chain(run, 1), cbind(rnorm(300), 5)))
    print(sd_wait(run))
    """
    assert "limit of 5" in rscript("set.seed(1)" + code, "streamdiag").splitlines()[1]
    (start,) = [header for header, _ in relay.requests if header["type"] == "start"]
    assert start["spec"]["interface"] == "r"


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [
        ("1.05, 100, 200", {"rhat": 1.05, "ess": 100, "min_draws": 200}),
        ("ess = c(300, tau = 4000, 'b[1,2]' = 9)", {"ess": {"tau": 4000, "b[1,2]": 9, "*": 300}}),
        ("ess = c(tau = 500), mcse = list(0.1)", {"ess": {"tau": 500}, "mcse": 0.1}),
        ("within = list('*' = 1, b = 1e-9), quantiles = 0.5", {"within": {"*": 1, "b": 1e-9}}),
        ("within = 0.1, quantiles = c(lo = 0.025, hi = 0.975)", {"quantiles": (0.025, 0.975)}),
        ("min_draws = 500, count_warmup = TRUE", {"min_draws": 500, "count_warmup": True}),
        ("only = list('tau', 'b')", {"only": ("tau", "b"), "count_warmup": True}),
    ],
)
def test_a_rule_is_the_same_over_the_wire_and_as_flags(arguments, settings):
    code = f"""
    rule <- sd_rule({arguments})
    run <- sd_start("wire", c("tau", "b[1,2]"), 1, rule)
    writeLines(streamdiag:::as_flags(rule))
    """
    flags = rscript(code, "streamdiag").splitlines()
    cli("pipe", "--name", "flags", *flags, input="tau b[1,2]\n1 2\n3 5\n")
    rule = sd.open("wire").rule
    assert rule == sd.open("flags").rule
    for name, value in settings.items():
        assert getattr(rule, name) == value
        if isinstance(value, dict):
            assert (
                list(getattr(rule, name)) == list(getattr(sd.open("flags").rule, name)) == [*value]
            )


def test_ctrl_c_returns_the_jags_draws_so_far(spawn):
    rscript("", "rjags")
    code = """
    draws <- sd_jags(new_model(), "mu", sd_rule(auto_stop = FALSE, max_time = 100), name = "ctrl-c")
    cat(attr(draws, "verdict")$status, niter(draws))
    """
    script = "library(streamdiag); library(rjags)" + MODEL + code
    r = spawn(["Rscript", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    r.stdin.write(script)
    r.stdin.close()
    eventually(lambda: cli("wait", "ctrl-c", "--timeout", 0).returncode == 124)
    eventually(lambda: sd.open("ctrl-c").status().draws > 100)
    r.send_signal(signal.SIGINT)
    assert r.stdout.read() == f"stopped {sd.open('ctrl-c').wait(30).draws}"


def test_a_chain_goes_on_in_a_forked_or_a_separate_worker():
    code = """
    run <- sd_start("workers", c("a", "b"), 2, sd_rule(auto_stop = FALSE))
    chains <- lapply(1:2, sd_chain, run = run)
    for (i in 1:50) for (chain in chains) sd_push(chain, c(i, -i))
    go_on <- function(chain) {
      for (i in 51:90) streamdiag::sd_push(chain, c(b = -i, a = i))
      streamdiag::sd_close(chain)
      NULL
    }
    parallel::mccollect(parallel::mcparallel(go_on(chains[[1]])))
    saveRDS(list(go_on, chains[[2]]), file <- tempfile())
    system2("Rscript", c("-e", shQuote(sprintf("x <- readRDS('%s'); x[[1]](x[[2]])", file))))
    sd_close(run)
    """
    rscript(code, "streamdiag")
    expected = np.arange(1, 91)[:, None] * [1, -1]
    np.testing.assert_array_equal(sd.open("workers").draws(all=True), [expected, expected])


def test_a_condition_without_a_message_fails_the_run():
    code = """
    run <- sd_start("wordless", "a", 1, rejoin_within = 0)
    sd_fail(sd_chain(run, 1), structure(list(), class = c("interrupt", "condition")))
    print(sd_wait(run))
    """
    printed = rscript(code, "streamdiag")
    assert printed.startswith("failed") and "interrupt" in printed


def test_the_credit_example_agrees_with_a_plain_jags_run():
    rscript("", "rjags")
    data = shared("corpus/credit-default-1500.csv")
    reference = json.loads(shared("corpus/coda-jags-credit-default/dic.json").read_text())
    command = ["Rscript", PACKAGE / "inst/examples/credit-default.R", data]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count("converged: ") == 2
    full, reduced = map(float, re.findall(r"DIC ([\d.]+),", printed))
    assert full == pytest.approx(reference["dic_samples"]["penalized_deviance"], abs=4)
    assert f"prefers the {'full' if full < reduced else 'reduced'}" in printed
    assert [len(sd.open(f"credit-{model}").names) for model in ("full", "reduced")] == [24, 15]
    defaults = np.loadtxt(data, delimiter=",", skiprows=1001)[:, -1].sum()
    counts = np.array(re.findall(r"^  (?:paid|default) +(\d+) +(\d+)", printed, re.M), int)
    assert counts.sum(axis=1).tolist() == [500 - defaults, defaults] * 2


# Chain 3 of b[1,2] sits apart. The other names are those that a table's reader might act on.
DRAWS = """
set.seed(1)
names <- c("b[1,2]", "iter", "weight", "chain", 'a."1"', "\u03c3")
x <- array(rnorm(600 * 4 * 6), c(600, 4, 6), list(NULL, NULL, names))
x[, 3, 1] <- x[, 3, 1] + 20
"""


@pytest.mark.parametrize(
    "form",
    ["as_draws_df(x)", "coda::mcmc.list(lapply(1:4, function(k) coda::mcmc(x[, k, ])))", "x"],
)
def test_a_summary_has_posterior_s_figures_and_prints_the_finding_first(form):
    code = f"""
    result <- sd_summary({form}, burn_in = 100)
    figures <- c("mean", "sd", "rhat", "ess_bulk", "ess_tail")
    expected <- do.call(summarise_draws, c(list(as_draws_array(x[-(1:100), , ])), figures))
    table <- as.data.frame(result)
    stopifnot(identical(table$variable, names), result$judgement$status == "not_converged",
              abs(as.matrix(table[figures]) / as.matrix(expected[figures]) - 1) < 1e-9,
              identical(result$findings[[1]]$chains, 2L), length(result$notes) == 0)
    print(result)
    """
    printed = rscript(DRAWS + code, "streamdiag", "posterior", "coda")
    assert printed.startswith("Chain 2 sits apart") and "4 chains of 500 draws" in printed


def test_a_summary_takes_a_precision_and_gives_intervals_and_the_multivariate_ess():
    code = """
    y <- x[, , -1]
    rule <- sd_rule(within = c(iter = 0.01), ess = c(chain = 9000, 100), quantiles = 0.9)
    result <- sd_summary(y, rule = rule, all = TRUE, until = 500)
    table <- as.data.frame(result)
    first <- y[1:500, , 1]
    deep <- bind_draws(as_draws(y), draws_array(treedepth__ = rep(8, 2400), .nchains = 4))
    stopifnot(
      table[1, c("hpd_low", "hpd_high")] == HPDinterval(mcmc(c(first))),
      abs(table$mcse_q90[1] - mcse_quantile(first, 0.9)) < 1e-12, abs(result$mess - 2000) < 300,
      identical(result$judgement$missed$within_q90, "iter"), result$judgement$more_draws > 1000,
      identical(result$judgement$missed$ess_bulk, "chain"),
      length(result$classical$iter$geweke) == 4,
      grepl('until = "all"', result$notes),
      sd_summary(deep, max_treedepth = 8)$findings[[1]]$kind == "tree_depth"
    )
    print(result, rows = 2)
    """
    printed = rscript(DRAWS + code, "streamdiag", "posterior", "coda")
    assert "pareto_k" in printed and "Multivariate ESS: " in printed and "3 more are" in printed


def test_a_summary_reads_files_runs_and_statistics_and_names_bad_input(tmp_path):
    code = f"""
    said <- function(...) tryCatch(sd_summary(...), streamdiag_input = conditionMessage)
    setwd("{tmp_path}")
    files <- sprintf("-it's $(chain) %d.csv", 1:4)
    for (k in 1:4) write.csv(data.frame(a = x[, k, 1], b = x[, k, 2]), files[k], row.names = FALSE)
    run <- sd_start("summed", "a", 1, sd_rule(max_draws = 600))
    sd_push(sd_chain(run, 1), matrix(x[, 1, 1]))
    flags <- draws_array(divergent__ = rep(0:1, 1200), .nchains = 4)
    divergent <- bind_draws(as_draws(x[, , 2:3]), flags)
    stopifnot(
      sd_summary(files)$findings[[1]]$kind == "separate_modes",
      sd_summary(files, rule = sd_rule(ignore = "a"))$judgement$status == "converged",
      abs(sd_summary(run, 0)$parameters$mean - mean(x[, 1, 1])) < 1e-12,
      sd_summary(divergent)$findings[[1]]$kind == "divergences",
      sd_summary(coda::mcmc(x[, 1, 1]))$parameters$variable == "var1",
      grepl("absent.csv", said("absent.csv")), grepl("of class list", said(list(1))),
      grepl("weighted", said(weight_draws(as_draws(x), runif(2400)))),
      grepl("no use for the rule's max_draws", said(x, rule = sd_rule(max_draws = 5)))
    )
    """
    rscript(DRAWS + code, "streamdiag", "posterior", "coda")
