import os
import pty
import re
import select
import subprocess

import numpy as np
import pytest
from support import COMMAND, ar, cli, eventually

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.status import ChainStatus, ParameterTable, RunStatus
from streamdiag.model.verdict import Blocker
from streamdiag.views.progress import findings_so_far, progress_line, progress_view
from streamdiag.views.run_text import console
from streamdiag.views.status import run_view, runs_view


def text(view):
    with (screen := console()).capture() as captured:
        screen.print(view)
    return " ".join(captured.get().split())


def test_a_long_list_hides_neither_a_silent_chain_nor_a_kind_of_blocker():
    chains = [ChainStatus(chain=n, phase="sampling", warmup=0, draws=9) for n in range(40)]
    chains.append(ChainStatus(chain=40, phase="silent", warmup=0, draws=9))
    blockers = [Blocker(condition="rhat", message=f"R-hat of p{n}.") for n in range(30)]
    blockers.append(Blocker(condition="ess", message="ESS of [b]q."))
    status = RunStatus(
        id="1", name="a", state="sampling", rule=sd.Rule(), chains=chains, blockers=blockers
    )
    shown = text(run_view(status, ParameterTable(total=0, burn_in=0, judged=0, window=2, rows=[])))
    for part in ("40 silent", "and 25 more chains", "R-hat of p0.", "ESS of [b]q.", "25 more;"):
        assert part in shown


def screen_of(run):
    return text(run_view(run.status(), Observer().parameters(run.id)))


def fed(name, values, rule, names=("a", "b")):
    """In several batches, so that the chains have a speed."""
    run = sd.start(name, names, rule=rule)
    for block in np.array_split(values, 3, axis=1):
        run.extend(block)
        run.flush()
    return run


def two_modes(draws=2100):
    values = ar(draws=draws)
    values[2, :, 0] += 30
    return values


def test_a_doomed_run_shows_its_cause_first_and_no_time_left():
    with fed("doomed", two_modes(), sd.Rule(give_up=False, max_draws=100_000)) as run:
        status, shown = run.status(), screen_of(run)
        assert (status.progressing, status.seconds_left, status.progress) == (False, None, 0)
        assert status.seconds_to_limit > 0
        cause = status.findings[0].message
        listed = text(runs_view([each for each in Observer().runs() if each.id == run.id]))
        for each in (shown, listed, text(progress_view(status))):
            assert each.count(cause) == 1
            assert "no progress" in each
        assert shown.index(cause) < shown.index("R-hat")
        assert "chains don't wander" in shown
        assert "p-value" not in shown
        assert cause not in text(progress_line(status, []))
        assert findings_so_far(run.id) == [str(status.findings[0])]


def test_a_finished_run_has_one_r_hat_and_it_is_exact():
    run = fed("given up", two_modes(), sd.Rule(max_draws=100_000))
    assert run.wait().status == "failed"
    exact, shown = sd.summary(run)["rhat"][0], screen_of(run)
    assert f"R-hat a {exact:.4f}" in shown
    assert re.search(rf"sd R-hat PSRF .* a \S+ \S+ {exact:.3f} ", shown)
    assert "~R-hat" not in shown


@pytest.mark.parametrize("budget", [None, 3000])
def test_a_slow_run_has_one_forecast_and_says_if_the_budget_ends_first(budget):
    with fed("slow", ar(0.985, draws=2400), sd.Rule(max_draws=budget)) as run:
        status = run.status()
    (finding,) = status.findings
    assert finding.value == status.draws_needed > 3000
    assert status.progress == pytest.approx(2400 / finding.value)
    assert status.seconds_left == pytest.approx((finding.value - 2400) / status.draws_per_second)
    assert "At this speed that takes about" in finding.message
    assert status.over_budget == bool(budget) == ("budget ends in" in text(progress_view(status)))


def test_progress_counts_divergences_in_warm_up_and_after():
    values = ar(draws=100, parameters=3)
    values[..., 2] = np.arange(100) % 50 == 7
    with sd.start("diverging", ["a", "b", "divergent__"]) as run:
        run.extend(values, warmup=True)
        assert "8 divergences in warm-up" in text(progress_line(run.status(), []))
        run.extend(values[:, :20])
        assert ", 4 divergences" in text(progress_view(run.status()))


def test_later_draws_refute_a_pass_in_the_status_but_the_verdict_stands():
    values = ar(0, draws=5000)
    values[1, 1100:, 0] += 8
    run = fed("refuted", values[:, :1100], None)
    verdict = run.wait()
    assert (verdict.status, run.status().findings) == ("converged", [])
    run.extend(values[:, 1100:])
    status = run.status()
    assert [(f.kind, f.chains) for f in status.findings] == [("refuted", [1])]
    assert status.verdict == verdict
    eventually(lambda: "contradict" in next(r for r in Observer().runs() if r.id == run.id).cause)


def test_a_live_runs_exact_figures_are_named_apart_from_its_estimates():
    values = ar(0, draws=1100)
    values[0, :, 0] *= 2  # only the folded ranks of the exact R-hat see a wider chain
    with fed("wider", values, None) as run:
        status = run.status()
    (rhat,) = [each for each in status.conditions if each.condition == "rhat"]
    length = int(rhat.label.removeprefix("R-hat at ").replace(",", ""))
    assert rhat.value == pytest.approx(sd.summary(values[:, :length], burn_in=0)["rhat"][0])
    assert status.blockers[0].message.startswith("R-hat of a is")
    assert status.blockers[0].message.endswith(f"(exact, at {length:,} draws).")


def test_wait_shows_progress_on_a_terminal_and_findings_on_a_timeout():
    with fed("awaited", two_modes(), sd.Rule(give_up=False)) as run:
        finding = run.status().findings[0]
        timed_out = cli("wait", run.id, "--timeout", 1.5)
        assert (timed_out.returncode, timed_out.stdout) == (124, "")
        assert timed_out.stderr.splitlines()[1:] == [f"  {finding}"]

        master, slave = pty.openpty()
        streams = {"stdout": subprocess.PIPE, "stderr": slave}
        environment = os.environ | {"TERM": "xterm"}
        waiter = subprocess.Popen([*COMMAND, "wait", run.id], env=environment, **streams)
        drawn = b""
        while b"no progress" not in drawn:
            assert select.select([master], [], [], 30)[0]
            drawn += os.read(master, 1 << 16)
        verdict = run.stop()
    assert (waiter.communicate(timeout=30)[0].decode(), waiter.returncode) == (f"{verdict}\n", 6)
    os.close(master)
    os.close(slave)
