import json
import signal
import subprocess

import arviz as az
import pytest
from support import COMMAND, ar, cli, eventually, push_all, shared

import streamdiag as sd


@pytest.mark.parametrize("real", [False, True])
def test_the_demo_converges_and_arviz_agrees(real):
    data = ["--data", shared("corpus/credit-default-1500.csv")] if real else []
    done = cli("demo", *data)
    assert done.returncode == 0, done.stderr
    assert "converged: the rule passed" in done.stdout
    assert "BILL_AMT6" in done.stdout
    kept = sd.open("demo").draws()
    assert kept.shape[::2] == (4, 25)
    for column in kept.transpose(2, 0, 1):
        assert az.rhat(column) <= 1.01
        assert az.ess(column, method="bulk") >= 400
        assert az.ess(column, method="tail", prob=(0.05, 0.95)) >= 400


def test_status_shows_values_targets_and_blockers_as_plain_text():
    name = "[red]b\x1b[2J"
    values = ar()
    values[0, :, 1] += 2
    with sd.start("[bold]looking", ["a", name]) as run:
        run.extend(values)
        run.flush()
        text = cli("status", run.name).stdout
        status = json.loads(cli("status", run.name, "--json", "--lags", 3).stdout)
        listed = cli("status").stdout
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80
    assert all(part in text for part in ("<= 1.01", "What blocks the stop", r"[red]b\x1b[2J"))
    assert "[bold]looking" in listed
    assert status["blockers"][0]["parameter"] == status["parameters"][0]["name"] == name
    assert len(status["parameters"][0]["autocorrelation"]) == 4
    assert status["bytes_on_disk"] == values.nbytes


def test_a_run_is_followed_stopped_and_removed(home):
    run = sd.start("job", ["a", "b"])
    run.extend(ar(draws=100))
    run.flush()
    follower = subprocess.Popen([*COMMAND, "events", "job", "-f"], stdout=subprocess.PIPE)
    assert cli("wait", "job", "--timeout", 0.1).returncode == 124
    assert "Stop it first" in cli("rm", "job").stderr
    assert cli("stop", "job").stdout.startswith("stopped")
    assert eventually(lambda: run.push(ar(draws=1)[:, 0]))
    run.close()
    assert cli("wait", "job").returncode == 6
    events = [json.loads(line) for line in follower.communicate(timeout=30)[0].splitlines()]
    assert (events[0]["type"], events[-1]["verdict"]["status"]) == ("run_started", "stopped")
    assert cli("rm", "job").returncode == 0
    assert list((home / "runs").iterdir()) == []


def test_wait_exits_with_zero_on_convergence():
    push_all(sd.start("good", ["a", "b"]), ar())
    assert cli("wait", "good").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["status", "nothing"], "There is no run 'nothing'"),
        (["status", "--monitor", "absent.json"], "Cannot read the connection file"),
        (["status", "--monitor", __file__], "is not a connection file"),
        (["demo", "--rhat", "0.5"], "rhat=0.5"),
        (["demo", "--data", "absent.csv"], "absent.csv"),
        (["serve", "--bind", "5557"], "tcp://"),
        (["deliver", "."], "no unsent draws"),
    ],
)
def test_errors_have_no_traceback(arguments, words):
    done = cli(*arguments)
    assert done.returncode == 1
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_serve_takes_over_from_an_on_demand_monitor_but_from_no_other(serve):
    run = sd.start("before", ["a", "b"])
    monitor = serve()
    assert "already serves" in cli("serve").stderr
    push_all(run, ar())
    assert run.wait(30).status == "converged"
    assert monitor.kill(signal.SIGTERM) == 0
    assert not monitor.file.exists()
