"""The R client while its monitor dies, freezes or stays away."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import ar, eventually, monitor_pid, rscript

import streamdiag as sd

DRAWS = ar(chains=1, draws=900)[0]
ENDLESS = {"auto_stop": False}
WIDE = [f"x{column}" for column in range(1000)]
# Row i holds i in every column; 100 rows take 0.8 MB.
PUSH_WIDE = """
for (first in seq(0, by = 100, length.out = {blocks})) {{
  stopifnot(!sd_push(sd_chain(run, 1), matrix(first + 0:99, 100, 1000), warmup = TRUE))
}}
"""


@pytest.fixture
def r(home, launch):
    return launch("r")


def test_pushing_restarts_an_on_demand_monitor_and_resends(home, r):
    run = r.start(rule=ENDLESS)
    r.push(DRAWS[:300])
    os.kill(first := monitor_pid(home), signal.SIGKILL)
    r.push(DRAWS[300:])
    sent = [DRAWS]

    def push_and_look():
        sent.append(DRAWS[:1])
        assert not r.push(sent[-1])["stop"]
        return monitor_pid(home) != first

    eventually(push_and_look)
    r.do("flush")
    assert sd.open(run).draws(all=True).tobytes() == np.concatenate(sent).tobytes()
    assert not r.warnings


def test_an_encrypted_monitor_is_found_again_on_another_port(home, serve_with_keys, r):
    monitor = serve_with_keys()
    draws = ar(chains=1, draws=6000)
    run = r.start(monitor=str(home / "monitor.json"))
    for part in np.array_split(draws[0], 3):
        r.push(part, block=True)
        monitor.kill()
        monitor = serve_with_keys()
    r.do("close")
    assert sd.open(run).draws(all=True).tobytes() == draws.tobytes()
    assert r.do("wait")["draws"] == sd.replay(draws).draws


def test_memory_is_bounded_while_the_monitor_is_frozen(home, serve_with_keys, r):
    monitor = serve_with_keys()
    run = r.start(names=WIDE, monitor=str(home / "monitor.json"))
    monitor.send_signal(signal.SIGSTOP)
    before = psutil.Process(r.process.pid).memory_info().rss
    r.do("evaluate", code=PUSH_WIDE.format(blocks=500))
    assert psutil.Process(r.process.pid).memory_info().rss - before < 200e6  # of 400 MB pushed
    (folder,) = (home / "unsent").iterdir()
    assert not folder.stat().st_mode & 0o077
    monitor.send_signal(signal.SIGCONT)
    r.do("flush")
    assert (sd.open(run).draws(warmup=True)[0] == np.arange(50_000)[:, None]).all()
    assert not folder.exists()


def test_sampling_goes_on_when_unsent_draws_cannot_be_kept(home, serve_with_keys, r):
    monitor = serve_with_keys()
    run = r.start(names=WIDE, monitor=str(home / "monitor.json"))
    (home / "unsent").write_text("in the way of the folder")
    monitor.send_signal(signal.SIGSTOP)
    r.do("evaluate", code=PUSH_WIDE.format(blocks=60))
    monitor.send_signal(signal.SIGCONT)
    (warning,) = r.warnings
    assert "Sampling goes on" in warning
    kept = int(re.search(r"after the first (\d+)", r.fails("undelivered", "close"))[1])
    assert 0 < kept == sd.open(run).status().chains[0].warmup < 6000


def test_jags_returns_its_draws_when_the_monitor_never_comes_back(home, serve_with_keys, r_package):
    rscript("", "rjags")
    monitor = serve_with_keys()
    code = f"""
    model <- rjags::jags.model(textConnection("model {{ x ~ dnorm(0, 1) }}"), quiet = TRUE)
    assignInNamespace("CLOSE_SECONDS", 1, "streamdiag")
    trace("sd_chain", quote(tools::pskill({monitor.pid}, 9)), print = FALSE,
          where = asNamespace("streamdiag"))
    draws <- streamdiag::sd_jags(model, "x", streamdiag::sd_rule(max_draws = 5000),
                                 monitor = "{home}/monitor.json")
    cat("\\n", coda::niter(draws), is.null(attr(draws, "verdict")))
    """
    done = subprocess.run(["Rscript", "-"], input=code, capture_output=True, text=True, timeout=60)
    assert done.stdout.endswith("5000 TRUE"), done.stderr
    assert "no verdict" in done.stderr
    assert list(Path(re.search(r"deliver '(.*?)'", done.stderr)[1]).glob("*.batches"))


def test_a_worker_keeps_its_draws_while_its_parent_holds_earlier_ones(home, serve_with_keys, r):
    monitor = serve_with_keys()
    run = r.start(names=WIDE, monitor=str(home / "monitor.json"))
    monitor.send_signal(signal.SIGSTOP)
    r.do("evaluate", code=PUSH_WIDE.format(blocks=30))  # more than is sent unacknowledged
    monitor.send_signal(signal.SIGCONT)
    worker = """
    job <- parallel::mcparallel({
      sd_push(sd_chain(run, 1), matrix(3000 + 0:99, 100, 1000), warmup = TRUE)
      class(sd_close(run))
    })
    Sys.sleep(2)
    sd_flush(run)
    parallel::mccollect(job)[[1]]
    """
    assert r.do("evaluate", code=worker) == "streamdiag_run"
    assert (sd.open(run).draws(warmup=True)[0] == np.arange(3100)[:, None]).all()


def test_a_missing_command_is_explained(r):
    r.do("evaluate", code='Sys.setenv(STREAMDIAG_COMMAND = "/no/such/streamdiag")')
    assert "STREAMDIAG_COMMAND" in r.fails("monitor", "open", name="any")


def test_a_busy_sampler_is_not_abandoned_and_one_that_has_gone_is(home, launch):
    busy, gone, waiter = launch("r"), launch("r"), launch("r")
    for name, client in (("busy", busy), ("gone", gone)):
        client.start(name=name, rule=ENDLESS, rejoin_within="1h")
        client.push(DRAWS[:1])
    gone.do("flush")
    gone.process.kill()
    waiter.do("open", name="gone")
    with pytest.raises(sd.AbandonedError) as python:
        sd.open("gone").wait(60)
    assert waiter.fails("abandoned", "wait")[:20] == str(python.value)[:20]
    waiter.fails("timeout", "evaluate", code="sd_wait(run, 0.1, keep_waiting = TRUE)")

    time.sleep(3)  # the other has now been quiet for longer than the one that has gone
    assert sd.open("busy").status().state == "sampling"
    waiter.do("open", name="busy")
    waiter.fails("timeout", "wait", timeout=0.1)

    waiter.do("open", name="gone")
    waiter.do("rejoin", chain=0, start=1)
    assert sd.open("gone").status().state != "abandoned"


def test_a_reported_error_warns_the_others_and_fails_the_run_unless_the_chain_rejoins(home, launch):
    first, second = launch("r"), launch("r")
    first.start(chains=2, name="dies", rule=ENDLESS, rejoin_within=3)
    second.do("open", name="dies")
    first.push(DRAWS[:50])
    second.push(DRAWS[50:100], chain=1)
    report = """is.null(sd_fail(sd_chain(run, 1), simpleError('a "bad"\\nstep')))"""
    first.do("evaluate", code=report)
    assert sd.open("dies").status().chains[0].phase == "failed"
    first.do("rejoin", chain=0, start=50)
    first.fails("timeout", "wait", timeout=4)

    first.do("evaluate", code=report)
    eventually(lambda: second.push(DRAWS[:1], chain=1) and second.warnings)
    assert 'a "bad" step' in second.warnings[0]
    assert first.do("wait")["status"] == "failed"
