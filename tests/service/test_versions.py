"""Two versions on one home cooperate or say which to upgrade, and neither finds damage."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import ROOT, ar, cli, eventually, monitor_pid, push_all

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.wire.messages import RELEASE

AB = ["a", "b"]
FIRST_RULE = json.loads(next(Path(__file__).parent.glob("format-1/*/spec.json")).read_text())[
    "rule"
]
FIRST_EVENTS = {"run_started", "chain_started", "chain_closed", "converged", "verdict"}
FIRST_EVENTS |= {"stuck", "duplicate", "silent", "never_started", "non_finite", "divergences"}


@pytest.fixture
def other(tmp_path):
    """The environment of a copy of the package, of an earlier or a later release."""

    def copy(release):
        shutil.copytree(ROOT / "streamdiag", package := tmp_path / "other/streamdiag")
        changes = {"wire/messages.py": (f"RELEASE = {RELEASE}", f"RELEASE = {release}")}
        if release > RELEASE:
            changes["model/rule.py"] = "    rhat: f", "    later: int = 0\n    rhat: f"
        for file, change in changes.items():
            (package / file).write_text((package / file).read_text().replace(*change))
        return {"env": os.environ | {"PYTHONPATH": str(package.parent)}, "cwd": tmp_path}

    return copy


def test_a_client_takes_over_from_an_older_on_demand_monitor_and_not_the_reverse(
    home, other, python
):
    older = other(RELEASE - 1)
    sampler = python(
        "with sd.start('across', ['a'], 1) as run:\n"
        "    run.push([[1]]); run.flush(); print(flush=True); input(); run.push([[2]])",
        **older,
    )
    sampler.stdout.readline()
    first = monitor_pid(home)
    run = sd.open("across")
    assert (second := monitor_pid(home)) != first
    assert sampler.communicate("\n", timeout=60) == ("", None)
    assert cli("wait", "across", **older).returncode == 7
    assert (run.draws().ravel().tolist(), monitor_pid(home)) == ([1, 2], second)


def test_a_later_clients_new_setting_says_to_upgrade_the_monitor(serve, other):
    serve()
    later = other(RELEASE + 1)
    assert cli("pipe", input="a\n1\n", **later).returncode == 7
    refused = cli("pipe", "--later", 1, input="a\n1\n", **later).stderr
    assert "older version of streamdiag: upgrade it" in refused


def test_a_later_monitors_runs_are_shown_or_ask_for_an_upgrade(home, other, python):
    program = (
        "rule = sd.Rule(later=1)\n"
        "sd.start('done', ['a'], 1, rule).stop(); sd.start('open', ['a'], 1, rule)"
    )
    assert python(program, **other(RELEASE + 1)).wait(60) == 0
    assert sd.open("open").status().state == "waiting"
    os.kill(monitor_pid(home), 15)
    eventually(lambda: not (home / "monitor.json").exists())
    assert sd.open("done").verdict.status == "stopped"
    with pytest.raises(sd.MonitorError, match=r"later version .*sets later.*Upgrade"):
        sd.open("open")
    assert "damaged" not in cli("status").stdout
    assert cli("rm", "open", "--force").returncode == 0


@pytest.mark.parametrize("change", ["event", "format", "verdict"])
def test_what_a_later_version_stores_is_never_called_damage(serve, change):
    monitor = serve()
    push_all(run := sd.start("later", AB), ar())
    run.wait(30), monitor.kill()
    folder = monitor.home / "runs" / run.id
    label = json.loads((folder / "run.json").read_text()) | {"release": RELEASE + 1}
    (folder / "run.json").write_text(json.dumps(label | {"format": 1 + (change == "format")}))
    (folder / "overview.json").unlink(missing_ok=True)
    log = (folder / "events.jsonl").read_text()
    if change == "verdict":
        log = log.replace('"status":"converged"', '"status":"superb"')
    (folder / "events.jsonl").write_text(log + '{"type":"later_kind","message":"New."}\n')
    monitor.start()
    if change == "event":
        assert [(e.type, e.message) for e in run.events()][-1] == ("later_kind", "New.")
    else:
        assert [(each.name, each.state) for each in Observer().runs()] == [("later", "newer")]
        shown = cli("status", "later").stderr
        assert ("Upgrade" in shown, "damaged" in shown) == (True, False)


def test_the_first_release_meets_nothing_that_it_cannot_read(serve, python, dealer):
    monitor = serve("--silent-after", 1)
    run = sd.start("new", AB, 4, sd.Rule(give_up=False), max_treedepth=12, rejoin_within="2h")
    python(
        "run = sd.open('new'); x = np.random.default_rng(0).normal(size=(4, 2048, 2)); x[0] += 9\n"
        "run.extend(x); run.fail('oops')"
    )
    with pytest.raises(sd.AbandonedError, match="oops"):
        run.wait(60)
    monitor.kill(), monitor.start()
    assert sd.open("new").rule.give_up is False
    true = {getattr(event, "kind", event.type) for event in run.events()}
    assert true >= {"separate_modes", "chain_failed", "abandoned"}

    socket = dealer(json.loads(monitor.file.read_text())["address"])

    def ask(kind):
        socket.send(b'{"v":1,"id":0,"run":"new","type":"%s"}' % kind.encode())
        return socket.recv_json()

    status, runs, events = (ask(kind)[kind] for kind in ("status", "runs", "events"))
    opened = ask("open")
    socket.send(b'{"v":1,"id":0,"run":"new","type":"status","release":2}')
    assert socket.recv_json()["status"]["state"] == "abandoned"
    folder = monitor.home / "runs" / run.id
    stored = list(map(json.loads, (folder / "events.jsonl").read_text().splitlines()))
    assert {event.get("kind", event["type"]) for event in events + stored} <= FIRST_EVENTS
    assert [event["message"] for event in events] == [event.message for event in run.events()]
    for holder in (status, opened["spec"], json.loads((folder / "spec.json").read_text())):
        assert holder["rule"].keys() == FIRST_RULE.keys()
    assert (status["state"], runs[0]["state"]) == ("idle", "idle")
    assert {chain["phase"] for chain in status["chains"]} == {"silent"}


def test_the_first_release_can_read_a_precise_run_only_once_it_cannot_misjudge_it(serve):
    monitor, rule = serve(), sd.Rule(ess={"a": 500}, within=0.1, quantiles=0.9)
    run = sd.start("precise", AB)
    run.extend(ar(draws=100)), run.set_rule(rule)
    file = monitor.home / "runs" / run.id / "spec.json"
    assert "within" in json.loads(file.read_text())["rule"]
    run.stop()
    eventually(lambda: json.loads(file.read_text())["rule"].keys() < FIRST_RULE.keys())
    monitor.kill(), monitor.start()
    assert sd.open("precise").rule == run.status().rule == rule


def test_the_r_package_names_the_same_release():
    assert f"RELEASE <- {RELEASE}L" in (ROOT / "clients/r/R/sockets.R").read_text()
