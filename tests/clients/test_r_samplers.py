"""The R drivers for Stan, brms and NIMBLE, on known posteriors. posterior is the judge.

Compiling is slow, so each sampler has one R session, in which its tests take turns.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from r_support import CONFIRM, PACKAGE, installed
from support import cli, draws_made_in_vain, eventually, rscript, slow

import streamdiag as sd

SAMPLERS = {"brms", "cmdstanr", "nimble", "rjags"}
ENDLESS = "sd_rule(auto_stop = FALSE, max_draws = 1e6, max_time = 60)"
ONE_POINT = "All 4 chains start at one point"
IS_STORED = """
is_stored <- function(draws, fit, name) {
  stored <- sd_draws(sd_open(attr(fit, "run")))[, , name]
  length(draws) == length(stored) && max(abs(c(draws) - c(stored))) < 1e-12
}
"""
pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture(scope="module", autouse=True)
def samplers_r(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("r-library"), newest=True):
        yield


class Session:
    """An R process. After each call, `warnings` and `messages` have what the code signalled."""

    def __init__(self, process):
        self.process = process

    def send(self, code):
        home = json.dumps(os.environ.get("STREAMDIAG_HOME", ""))
        order = json.dumps(f"Sys.setenv(STREAMDIAG_HOME = {home})\n{code}")
        print(order, file=self.process.stdin, flush=True)

    def reply(self):
        reply = json.loads(self.process.stdout.readline())
        self.warnings, self.messages = reply["warnings"], "".join(reply["messages"])
        return reply

    def __call__(self, code):
        self.send(code)
        reply = self.reply()
        assert "error" not in reply, reply
        return "\n".join(reply["printed"])

    def fails(self, code):
        self.send(code)
        return self.reply()["error"]

    def when(self, name, ready, act):
        """In the background, act once the run's status is ready."""

        def wait():
            eventually(lambda: cli("wait", name, "--timeout", 0).returncode == 124)
            eventually(lambda: ready(sd.open(name).status()))
            act()

        threading.Thread(target=wait, daemon=True).start()

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)  # as a terminal does

    def chains(self, program):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE and child.name() == program:
                    found.append(child)
        return found

    def has_ended(self, program):
        return eventually(lambda: not self.chains(program), 5)

    def samplers_loaded(self):
        return SAMPLERS & set(self("cat(loadedNamespaces())").split())


@contextlib.contextmanager
def session(package, setup):
    rscript("", "posterior", package)
    command = ["Rscript", Path(__file__).parent / "drivers/session.R"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            r = Session(process)
            r(f"library(streamdiag); library(posterior); library({package})")
            r(CONFIRM + IS_STORED + setup)
            yield r
            process.stdin.close()
            process.wait(30)
        finally:
            process.kill()


def replayed(run):
    return sd.replay(run.draws(all=True), run.rule, names=run.names, warmup=run.draws(warmup=True))


def has_draws(status):
    return status.draws > 100


def test_the_package_passes_r_cmd_check(tmp_path, monkeypatch):
    # The check of the code's calls needs every suggested package but rjags, which Debian's R has.
    rscript("", "brms", "cmdstanr", "nimble")
    monkeypatch.setenv("_R_CHECK_FORCE_SUGGESTS_", "false")
    subprocess.run(["R", "CMD", "build", PACKAGE], cwd=tmp_path, check=True, capture_output=True)
    (archive,) = tmp_path.glob("*.tar.gz")
    # An empty repository of our own keeps the check off the network.
    (index := tmp_path / "src/contrib/PACKAGES").parent.mkdir(parents=True)
    index.touch()
    (tmp_path / ".Rprofile").write_text(f'options(repos = c(CRAN = "file://{tmp_path}"))\n')
    check = ["R", "CMD", "check", "--no-manual", archive]
    done = subprocess.run(check, cwd=tmp_path, capture_output=True, text=True)
    remarks = re.findall(r"^\* checking (.*) \.\.\. (?:NOTE|WARNING|ERROR)", done.stdout, re.M)
    assert done.returncode == 0, done.stdout
    assert "WARNING" not in done.stdout and set(remarks) <= {"package dependencies"}, done.stdout


# With a `gap` of 0, mu is N(20/5, 1/5). Otherwise it has modes near -gap and gap. p is beta(8, 4).
STAN = """
model <- cmdstan_model(write_stan_file("
  data { vector[4] y; real gap; int chatty; }
  parameters { real mu; real<lower=0, upper=1> p; }
  model {
    if (gap == 0) { mu ~ normal(0, 1); y ~ normal(mu, 1); } else { gap^2 ~ normal(mu^2, 1); }
    7 ~ binomial(10, p);
  }
  generated quantities {
    matrix[1, 2] both = [[mu, p]];
    if (chatty) print(rep_row_vector(pi(), 20));
  }"))
data <- list(y = c(4, 5, 5, 6), gap = 0, chatty = 0)
"""


@pytest.fixture(scope="module")
def stan():
    with session("cmdstanr", STAN) as r:
        yield r


def test_cmdstanr_stops_with_the_right_posterior_and_the_draws_of_a_plain_run(stan):
    printed = stan("""
    fit <- sd_cmdstanr(model, data, seed = 1, thin = 2, iter_warmup = 300, adapt_delta = 0.9,
                       rule = sd_rule(ess = 3000), name = "stan", progress = TRUE)
    verdict <- attr(fit, "verdict")
    confirm(fit$draws(c("mu", "p", "both")), rep(c(4, 8 / 12), 2))
    plain <- model$sample(data, seed = 1, thin = 2, iter_warmup = 300, adapt_delta = 0.9,
                          iter_sampling = 2 * verdict$draws, show_messages = FALSE)
    kept <- (verdict$burn_in + 1):verdict$draws
    stopifnot(inherits(fit, "CmdStanMCMC"), identical(c(fit$draws()), c(plain$draws()[kept, , ])),
              identical(c(fit$sampler_diagnostics()), c(plain$sampler_diagnostics()[kept, , ])),
              identical(fit$inv_metric(), plain$inv_metric()), identical(fit$code(), plain$code()),
              fit$time()$total > 0, fit$return_codes() == 0, file.exists(fit$data_file()),
              sd_summary(fit)$judgement$status == "converged")
    cat(verdict$status, verdict$burn_in, verdict$draws, attr(fit, "run"))
    """)
    assert not stan.warnings and "converged: " in stan.messages
    run = sd.open("stan")
    assert run.rule == sd.Rule(ess=3000, max_draws=100_000)
    expected = replayed(run)
    assert printed == f"converged {expected.burn_in} {expected.draws} {run.id}"
    assert stan.has_ended(stan("cat(basename(model$exe_file()))"))
    assert stan.samplers_loaded() == {"cmdstanr"}


def test_cmdstanr_goes_on_to_a_higher_ess_with_its_tuning(stan):
    stan("""
    first <- sd_cmdstanr(model, data, seed = 1, metric = "dense_e", max_treedepth = 9, chains = 3,
                         iter_sampling = 1100, name = "first")
    more <- sd_cmdstanr(model, c(rev(data), unused = 1), seed = 1, rule = sd_rule(ess = 9000),
                        name = "more", continue_from = first)
    confirm(more$draws(c("mu", "p")), c(4, 8 / 12))
    again <- sd_cmdstanr(model, data, name = "again", continue_from = "more")
    stopifnot(is_stored(more$draws("both[1,2]"), more, "both[1,2]"),
              is_stored(more$sampler_diagnostics()[, , "energy__"], more, "energy__"),
              more$summary("mu")$ess_bulk >= 9000, more$metadata()$max_treedepth == 9,
              more$metadata()$iter_warmup == 1000, identical(more$inv_metric(), first$inv_metric()),
              is_stored(again$draws("mu"), again, "mu"),
              identical(as_cmdstan_fit(more$output_files())$draws(), more$draws()))
    """)
    assert not stan.warnings and not stan.messages
    first, more, again = (sd.open(name) for name in ("first", "more", "again"))
    assert more.verdict.draws > more.held >= first.verdict.draws
    draws_made_in_vain(again)  # some are, since Stan is started for its header
    assert not any(chain.warmup for chain in more.status().chains)
    draws = more.draws(all=True)
    assert not np.ptp(draws[..., more.names.index("stepsize__")], axis=1).any()
    accepted = draws[..., more.names.index("accept_stat__")]
    assert abs(accepted[:, more.held :].mean() - accepted[:, : more.held].mean()) < 0.03
    for change, cause in [("replace(data, 'gap', 1)", "differ in gap"), ("data, thin = 2", "thin")]:
        assert cause in stan.fails(f"sd_cmdstanr(model, {change}, continue_from = first)")


def test_cmdstanr_refuses_to_go_on_from_another_sampler(stan):
    stan("""
    run <- sd_start("by-jags", "mu", 4, sd_rule(max_draws = 5))
    for (k in 1:4) sd_push(sd_chain(run, k), matrix(rnorm(5)))
    streamdiag:::save_with_run(run, "setup", list(program = "JAGS", thin = 1))
    streamdiag:::save_with_run(run, "state", list(draws = 5))
    sd_wait(run)
    """)
    assert "sampled with JAGS" in stan.fails("sd_cmdstanr(model, data, continue_from = run)")


def test_a_fit_without_sampler_statistics_has_a_summary(stan):
    stan("""
    fit <- model$sample(data, chains = 2, iter_sampling = 50, fixed_param = TRUE, refresh = 0)
    stopifnot("mu" %in% sd_summary(fit)$parameters$variable)
    """)


def test_stan_gets_inits_of_any_shape_that_keep_to_their_constraints(stan):
    stan("""
    value <- function(values, ...) streamdiag:::stan_value(values, c(...))
    json <- function(...) c(jsonlite::toJSON(value(...), auto_unbox = TRUE))
    shares <- signif(prop.table(matrix(1:6, 2), 1), 6)
    places <- sprintf("[%d,%d]", row(shares), col(shares))
    turned <- sprintf("[%d,%d]", col(shares), row(shares))
    near <- c(1, 0.001, 0.001, 1)
    stopifnot(json(5, "") == "5", json(5, "[1]") == "[5]", json(3:4, "[real]", "[imag]") == "[3,4]",
              json(2:7, places) == "[[2,4,6],[3,5,7]]",
              json(2:5, "[1].1", "[1].2[1]", "[2].1", "[2].2[1]") ==
                '[{"1":2,"2":[3]},{"1":4,"2":[5]}]',
              abs(rowSums(value(c(shares), places)) - 1) < 1e-15,
              abs(colSums(value(c(shares), turned)) - 1) < 1e-15,
              abs(sum(value(c(0.333333, 0.333333, -0.666667), "[1]", "[2]", "[3]"))) < 1e-15,
              abs(sum(value(c(0.707107, 0.707107), "[1]", "[2]")^2) - 1) < 1e-15,
              value(near, places[1:4]) == near)
    """)


def test_cmdstanr_follows_a_raised_budget(stan):
    stan.when("raised", lambda status: True, lambda: cli("set", "raised", "--max-draws", 900))
    stan("""
    fit <- sd_cmdstanr(model, data, thin = 1000, chains = 1, name = "raised",
                       rule = sd_rule(max_draws = 800))
    stopifnot(attr(fit, "verdict")$draws == 900)
    """)


def test_a_budget_past_stan_s_own_length_is_refused(stan):
    refusals = []

    def ask_for_more():
        refusals.append(cli("set", "fixed", "--max-draws", 900).stderr)

    stan.when("fixed", lambda status: True, ask_for_more)
    stan('sd_cmdstanr(model, data, thin = 1000, iter_sampling = 8e5, chains = 1, name = "fixed")')
    assert "can make only 800 draws" in eventually(lambda: refusals)[0]


def test_cmdstanr_keeps_to_its_own_length_and_files_and_warns_of_one_start(stan, tmp_path):
    (folder := tmp_path / "my $(own) folder").mkdir()
    stan(f"""
    fit <- sd_cmdstanr(model, data, iter_sampling = 150, chain_ids = c(12, 3, 7, 1), seed = 2,
                       init = function() list(mu = 1, p = 0.5), save_warmup = FALSE,
                       output_dir = "{folder}", output_basename = "my fit", save_metric = TRUE)
    stopifnot(dim(fit$draws())[1:2] == c(150, 4), fit$metadata()$id == c(12, 3, 7, 1),
              fit$init()[[4]]$mu == 1, file.size(fit$metric_files()) > 0,
              identical(as_cmdstan_fit(fit$output_files())$draws(), fit$draws()))
    """)
    first, second = stan.warnings
    assert first.startswith(ONE_POINT) and second.startswith("out_of_budget: 150 draws")
    assert {path.name for path in folder.iterdir()} == {
        f"my fit-{chain}{ending}" for chain in (1, 3, 7, 12) for ending in (".csv", "_metric.json")
    }


def test_cmdstanr_returns_every_chain_of_a_model_that_prints_much(stan):
    stan("""
    fit <- sd_cmdstanr(model, replace(data, "chatty", 1), seed = 1, refresh = 1)
    stopifnot(nchains(fit$draws()) == 4, any(grepl("3.14159", capture.output(fit$output(4)))))
    """)


def test_cmdstanr_gives_up_on_two_modes_with_the_finding_first(stan):
    stan("""
    init <- lapply(c(20, 20, -20, 20), function(mu) list(mu = mu, p = 0.5))
    fit <- sd_cmdstanr(model, replace(data, "gap", 20), init = init, seed = 3)
    stopifnot(sd_summary(fit$output_files())$findings[[1]]$kind == "separate_modes")
    """)
    headline, finding, *_ = stan.warnings[0].splitlines()
    assert headline.startswith("failed: ") and "Chain 2 sits apart" in finding


def test_ctrl_c_returns_the_stan_draws_so_far(stan):
    stan.when("ctrl-c", has_draws, stan.ctrl_c)
    printed = stan(f"""
    fit <- sd_cmdstanr(model, data, thin = 50, rule = {ENDLESS}, name = "ctrl-c", progress = TRUE)
    cat(attr(fit, "verdict")$status, niterations(fit$draws()))
    """)
    verdict = sd.open("ctrl-c").verdict
    assert printed == f"stopped {verdict.draws - verdict.burn_in}"
    assert re.search(r"\r(Warm-up|[\d,]+ draws of each chain)", stan.messages)
    assert stan.has_ended(stan("cat(basename(model$exe_file()))"))


def test_a_stan_chain_that_dies_ends_the_others_and_keeps_the_draws(stan):
    program = stan("cat(basename(model$exe_file()))")
    stan.when("dies", has_draws, lambda: stan.chains(program)[0].kill())
    stan(f"""
    fit <- sd_cmdstanr(model, data, thin = 50, rule = {ENDLESS}, name = "dies")
    stopifnot(niterations(fit$draws()) > 50, nchains(fit$draws()) == 4)
    """)
    assert re.match(r"Stan's chain \d failed", stan.warnings[0])
    assert stan.has_ended(program)


def test_stan_s_chains_end_when_r_is_killed(stan, spawn):
    program = stan("cat(model$exe_file())")
    code = f"""model <- cmdstanr::cmdstan_model(exe_file = "{program}")
    streamdiag::sd_cmdstanr(model, list(y = 1:4, gap = 0, chatty = 0), thin = 999, chains = 2)"""
    other = Session(spawn(["Rscript", "-e", code.replace("\n", ";")]))
    eventually(lambda: len(other.chains(Path(program).name)) == 2)
    everything = psutil.Process(other.process.pid).children(recursive=True)
    other.process.kill()
    assert not psutil.wait_procs(everything, 30)[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data['y']", "gap"),
        ("data, init = function() list(p = 2)", "chain . failed.*p"),
        ("data, rule = sd_rule(rhat = 0.5)", "cannot take rhat"),
        ("data, iter_warmpu = 5", "no argument iter_warmpu"),
        ("data, 7", "has no name"),
    ],
)
def test_cmdstanr_names_the_cause_of_bad_input(stan, arguments, cause):
    assert re.search(cause, stan.fails(f"sd_cmdstanr(model, {arguments})"))


# With sigma known and flat priors, the posterior means are the least-squares estimates.
BRMS = """
set.seed(1)
rows <- data.frame(x = rnorm(30), error = 1)
rows$y <- 1 + 2 * rows$x + rnorm(30)
"""


@pytest.fixture(scope="module")
def brms():
    rscript("", "cmdstanr")
    with session("brms", BRMS) as r:
        r("formula <- bf(y | se(error) ~ x, center = FALSE)")
        yield r


def test_brms_stops_with_the_right_posterior_and_its_methods_work(brms, tmp_path):
    printed = brms(f"""
    fit <- sd_brm(formula, rows, gaussian(), seed = 1, control = list(adapt_delta = 0.9),
                  file = "{tmp_path}/fit")
    verdict <- attr(fit, "verdict")
    confirm(as_draws_array(fit, variable = c("b_Intercept", "b_x")), coef(lm(y ~ x, rows)))
    stopifnot(verdict$status == "converged", niterations(fit) == verdict$draws - verdict$burn_in,
              inherits(pp_check(fit, ndraws = 5), "ggplot"),
              isTRUE(control_params(fit)$adapt_delta == 0.9),
              abs(loo(fit)$estimates["p_loo", 1] - 2) < 1.5,
              identical(sd_brm(formula, rows, file = "{tmp_path}/fit")$fit@sim, fit$fit@sim),
              "b_x" %in% sd_summary(fit)$parameters$variable)
    print(summary(fit))
    """)
    assert not brms.warnings
    assert "Data: rows (Number of observations: 30)" in printed
    brms("stopifnot(ndraws(update(fit, chains = 1, iter = 200, refresh = 0)) == 100)")
    assert brms.samplers_loaded() == {"brms", "cmdstanr"}


def test_brms_goes_on_and_its_methods_work(brms, tmp_path):
    file = f'file = "{tmp_path}/fit"'
    brms(f"""
    first <- sd_brm(formula, rows, seed = 1, chains = 2, control = list(adapt_delta = 0.9), {file})
    fit <- sd_brm(continue_from = first, rule = sd_rule(ess = 8000), name = "more", {file})
    confirm(as_draws_array(fit, variable = c("b_Intercept", "b_x")), coef(lm(y ~ x, rows)))
    stopifnot(is_stored(as.array(fit, variable = "b_x"), fit, "b[2]"),
              summary(fit)$fixed$Bulk_ESS >= 8000, inherits(pp_check(fit, ndraws = 5), "ggplot"),
              abs(loo(fit)$estimates["p_loo", 1] - 2) < 1.5, control_params(fit)$adapt_delta == 0.9,
              ndraws(readRDS("{tmp_path}/fit.rds")) == ndraws(fit))
    """)
    assert not brms.warnings
    run = sd.open("more")
    assert run.held and not any(chain.warmup for chain in run.status().chains)
    brms("stopifnot(update(fit, chains = 1, refresh = 0)$fit@stan_args[[1]]$warmup == 1000)")
    assert "data differ in" in brms.fails("sd_brm(formula, rows[-1, ], continue_from = fit)")


def test_brms_keeps_to_iter_and_a_saved_fit_warns_again(brms, tmp_path):
    call = f'sd_brm(formula, rows, iter = 300, init = 0, seed = 2, file = "{tmp_path}/short")'
    brms(f"stopifnot(niterations({call}) == 150)")
    first, second = brms.warnings
    assert first.startswith(ONE_POINT) and second.startswith("out_of_budget: 150 draws")
    brms(f"stopifnot(niterations({call}) == 150)")
    assert brms.warnings == [second]
    changed = call.replace("rows", "rows[-1, ], file_refit = 'on_change'")
    brms(f"stopifnot(nobs({changed}) == 29, nobs({call}) == 29)")
    assert "Leave out algorithm" in brms.fails("sd_brm(formula, rows, algorithm = 'meanfield')")


@slow
def test_brms_needs_no_cmdstanr_with_rstan_and_has_the_draws_of_a_plain_run():
    with session("brms", BRMS) as r:
        r("""
        rows$group <- rep(1:5, 6)
        priors <- prior(constant(1), sd) + prior(normal(0, 1), b)
        formula <- bf(y | se(error) ~ x + (1 | group), center = FALSE)
        fit <- sd_brm(formula, rows, prior = priors, backend = "rstan", seed = 1, chains = 2,
                      control = list(max_treedepth = 11))
        verdict <- attr(fit, "verdict")
        design <- cbind(1, rows$x, outer(rows$group, 1:5, "=="))  # all have standard normal priors
        truth <- solve(crossprod(design) + diag(7), crossprod(design, rows$y))
        confirm(as_draws_array(fit, variable = "^[br]_", regex = TRUE), c(truth))
        plain <- brm(fit = fit, seed = 1, chains = 2, warmup = 1000, iter = 1000 + verdict$draws,
                     control = list(max_treedepth = 11), refresh = 0)
        kept <- (verdict$burn_in + 1):verdict$draws
        stopifnot(verdict$status == "converged", identical(variables(fit), variables(plain)),
                  abs(as.array(fit) - as.array(plain)[kept, , ]) < 1e-3,
                  identical(dim(ranef(fit)$group), dim(ranef(plain)$group)),
                  inherits(pp_check(fit, ndraws = 5), "ggplot"), is.finite(loo(fit)$estimates),
                  summary(fit)$total_ndraws == 2 * length(kept),
                  isTRUE(control_params(fit)$max_treedepth == 11),
                  sd_summary(fit)$judgement$status == "converged")
        """)
        r("""
        more <- sd_brm(continue_from = fit, rule = sd_rule(ess = 2500), warmup = 300)
        confirm(as_draws_array(more, variable = "^[br]_", regex = TRUE), c(truth))
        stopifnot(is_stored(as.array(more, variable = "b_x"), more, "b[2]"),
                  summary(more)$fixed$Bulk_ESS >= 2500, is.finite(loo(more)$estimates),
                  ndraws(sd_brm(continue_from = more, warmup = 300)) >= ndraws(more))
        """)
        assert "warm up again for 300" in r.messages
        r("stopifnot(ndraws(sd_brm(fit = fit, iter = 100, init = 0, chains = 2)) == 100)")
        assert r.warnings[0].startswith("All 2 chains start at one point")
        assert r.warnings[1].startswith("out_of_budget: 50 draws")
        assert "cannot start" in r.fails("sd_brm(fit = fit, init = function() list(b = 1:9))")
        assert r.samplers_loaded() == {"brms"}


def test_ctrl_c_returns_the_brms_draws_so_far(brms):
    brms.when("ctrl-c", has_draws, brms.ctrl_c)
    printed = brms(f"""
    fit <- sd_brm(formula, rows, thin = 50, rule = {ENDLESS}, name = "ctrl-c")
    cat(attr(fit, "verdict")$status, niterations(fit))
    """)
    verdict = sd.open("ctrl-c").verdict
    assert printed == f"stopped {verdict.draws - verdict.burn_in}"


# mu[1] is N(20/5, 1/5), mu[2] is unused and mu[3] is beta(8, 4). The samplers are adaptive.
NIMBLE = """
code <- nimbleCode({
  for (i in 1:4) y[i] ~ dnorm(mu[1], 1)
  mu[1] ~ dnorm(0, 1); k ~ dbin(mu[3], 10); mu[3] ~ dunif(0, 1)
})
model <- nimbleModel(code, data = list(y = c(4, 5, 5, 6), k = 7))
plain <- buildMCMC(configureMCMC(model, useConjugacy = FALSE))
mcmc <- compileNimble(model, plain)$plain
inits <- function() list(mu = c(rnorm(1, 0, 5), NA, runif(1)))
"""


@pytest.fixture(scope="module")
def nimble():
    with session("nimble", NIMBLE) as r:
        yield r


def test_nimble_stops_with_the_right_posterior_and_the_draws_of_run_mcmc(nimble):
    printed = nimble("""
    draws <- sd_nimble(mcmc, nburnin = 101, thin = 2, inits = inits, setSeed = TRUE,
                       progress = TRUE)
    verdict <- attr(draws, "verdict")
    confirm(draws, c(4, 8 / 12))
    whole <- runMCMC(mcmc, 101 + 2 * verdict$draws, 101, thin = 2, nchains = 4, inits = inits,
                     setSeed = TRUE, progressBar = FALSE)
    kept <- (verdict$burn_in + 1):verdict$draws
    stopifnot(coda::is.mcmc.list(draws), time(draws[[1]]) == 101 + 2 * kept,
              identical(as.matrix(draws), do.call(rbind, lapply(whole, `[`, kept, c(1, 3)))))
    cat(verdict$status, verdict$burn_in, verdict$draws)
    """)
    assert not nimble.warnings and " draws of each chain" in nimble.messages
    run = sd.open("nimble")
    assert [chain.warmup for chain in run.status().chains] == [50] * 4
    expected = replayed(run)
    assert printed == f"converged {expected.burn_in} {expected.draws}"
    assert nimble.has_ended("R") and nimble.samplers_loaded() == {"nimble"}


def test_nimble_goes_on_with_its_tuning_as_one_long_call(nimble):
    nimble("""
    first <- sd_nimble(mcmc, rule = sd_rule(max_draws = 3000), nburnin = 150, nchains = 2,
                       inits = inits, setSeed = TRUE)
    draws <- sd_nimble(mcmc, rule = sd_rule(ess = 9000), continue_from = first)
    verdict <- attr(draws, "verdict")
    confirm(draws, c(4, 8 / 12))
    whole <- runMCMC(mcmc, 150 + verdict$draws, 150, nchains = 2, inits = inits, setSeed = TRUE,
                     progressBar = FALSE)
    kept <- (verdict$burn_in + 1):verdict$draws
    stopifnot(time(draws[[1]]) == 150 + kept,
              identical(as.matrix(draws), do.call(rbind, lapply(whole, `[`, kept, c(1, 3)))))
    """)
    run = sd.open("nimble")
    assert not nimble.warnings and run.verdict.draws > run.held > 0
    assert not any(chain.warmup for chain in run.status().chains)
    nimble("""
    held <- nrow(sd_draws(sd_open("nimble"), all = TRUE))
    rule <- sd_rule(max_draws = held + 5, ess = 1e6, give_up = FALSE)
    other <- sd_nimble(plain, nburnin = 7, rule = rule, continue_from = draws)
    """)
    assert "warm up again for 7" in nimble.messages
    assert [chain.warmup for chain in sd.open("nimble").status().chains] == [7] * 2
    nimble("model$CobjectInterface$k <- 6")
    refusal = nimble.fails("sd_nimble(mcmc, continue_from = first)")
    nimble("model$CobjectInterface$k <- 7")
    assert "data differ in k" in refusal


def test_nimble_follows_set_seed_and_niter_and_warns_of_one_start(nimble):
    nimble("""
    short <- function() {
      set.seed(1)
      sd_nimble(mcmc, 250, 50, inits = list(mu = c(0, NA, 0.5)))
    }
    stopifnot(identical(c(draws <- short()), c(short())), coda::niter(draws) == 200)
    """)
    assert nimble.warnings[0].startswith(ONE_POINT)
    assert len(np.unique(sd.open("nimble").draws()[..., 0].mean(axis=1))) == 4
    nimble("invisible(sd_nimble(mcmc, 50, inits = list(mu = rep(NA_real_, 3))))")
    assert ONE_POINT not in "".join(nimble.warnings)


def test_ctrl_c_returns_the_nimble_draws_so_far(nimble):
    nimble.when("nimble", has_draws, nimble.ctrl_c)
    printed = nimble(f"""
    draws <- sd_nimble(mcmc, thin = 100, inits = inits, setSeed = TRUE, rule = {ENDLESS})
    cat(attr(draws, "verdict")$status, coda::niter(draws))
    """)
    verdict = sd.open("nimble").verdict
    assert printed == f"stopped {verdict.draws - verdict.burn_in}"
    assert nimble.has_ended("R")
    nimble("""
    rule <- sd_rule(max_draws = attr(draws, "verdict")$draws + 3000, auto_stop = FALSE)
    draws <- sd_nimble(mcmc, rule = rule, continue_from = draws)
    whole <- runMCMC(mcmc, 100 * rule$max_draws, thin = 100, inits = inits, setSeed = 1)
    stopifnot(tail(whole, 1)[, 1] == draws[[1]][coda::niter(draws), 1])
    """)


def test_a_nimble_chain_that_dies_fails_the_run_and_keeps_the_draws(nimble):
    nimble.when("nimble", has_draws, lambda: nimble.chains("R")[1].kill())
    nimble(f"""
    draws <- sd_nimble(mcmc, thin = 100, inits = inits, rule = {ENDLESS})
    stopifnot(coda::niter(draws) > 50)
    """)
    verdict = sd.open("nimble").verdict
    assert verdict.status == "failed" and "NIMBLE failed" in str(verdict)
    assert nimble.has_ended("R")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model", "Give what nimble::compileNimble"),
        ("mcmc, inits = list(list(), list())", "one for each of nchains"),
        ("mcmc, inits = function() stop('no such start')", "no such start"),
        ("mcmc, setSeed = c(1, 1, 2, 3)", "4 different numbers"),
        ("mcmc, 100, 100", "niter is 100"),
    ],
)
def test_nimble_names_the_cause_of_bad_input(nimble, arguments, cause):
    assert cause in nimble.fails(f"sd_nimble({arguments})")
    assert nimble.has_ended("R")
