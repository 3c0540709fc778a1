"""What docs/protocol.md asks of a client, asked of each client alike."""

import itertools
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, ar, cli, stored_chain
from zmq import curve_keypair

import streamdiag as sd

DRAWS = ar(chains=1, draws=600)[0]
ENDLESS = {"auto_stop": False}


@pytest.fixture(params=["python", "r"])
def language(request):
    return request.param


@pytest.fixture
def client(launch, language):
    return launch(language)


def push_in_batches(client, draws):
    for block in np.array_split(draws, 6):
        client.push(block, block=True)
        client.do("flush")


def test_the_verdict_and_the_kept_draws_are_those_of_replay(client):
    draws = ar(chains=3, draws=4000)
    draws[:, :150] += np.linspace(30, 0, 150)[:, None]
    client.start(chains=3)
    for chain, values in enumerate(draws):
        client.push(values, chain, block=chain == 1)
    client.do("close")
    verdict, expected = client.do("wait"), sd.replay(draws)
    assert expected.status == verdict["status"] == "converged"
    assert (verdict["burn_in"], verdict["draws"]) == (expected.burn_in, expected.draws)
    assert client.draws().tobytes() == draws[:, expected.burn_in : expected.draws].tobytes()
    assert {"run_started", "chain_started", "verdict"} <= set(client.do("events"))


def test_names_and_values_arrive_unchanged(client):
    names = ["θ[1,2]", 'a "b" \\ $(c)', "1"]
    values = np.array([[-0.0, 5e-324, 1.7976931348623157e308], [np.inf, -np.inf, np.nan]])
    run = client.start(names=names, name="größe/../1")
    client.push(values[::-1].copy(), warmup=True)
    client.push(values)
    client.do("flush")
    assert sd.open("größe/../1").names == tuple(names) == tuple(client.do("open", name=run))
    assert stored_chain(run).tobytes() == client.draws(all=True).tobytes() == values.tobytes()
    assert client.draws(warmup=True).tobytes() == values[::-1].tobytes()


def test_a_list_of_one_stays_a_list_and_settings_arrive(client):
    rule = {"only": ["a"], "ess": 123.5, "max_draws": 10_000_000, "max_time": "2h"}
    run = sd.open(client.start(names=["a"], rule=rule, groups=["x"]))
    assert (run.names, run.rule, run.groups) == (("a",), sd.Rule(**rule), (0,))


def test_requests_use_only_documented_fields_and_frames(client, relay):
    client.start(monitor=relay.file, rule=ENDLESS)
    client.push(DRAWS[:7], warmup=True)
    push_in_batches(client, DRAWS)
    client.draws(), client.do("events"), client.do("close"), client.do("stop")
    page = (ROOT / "docs/protocol.md").read_text()
    sent = {False: 0, True: 0}
    for header, frames in relay.requests:
        (row,) = re.findall(rf"^\| `{header['type']}` \|.*\| `(?:ack|opened|answer)`", page, re.M)
        assert set(header) - {"v", "id", "type", "release"} <= set(re.findall(r"`(\w+)`", row))
        assert header["v"] == 1
        if header["type"] == "push":
            assert len(b"".join(frames)) == 8 * 2 * header["rows"]
            assert header["start"] <= sent[header["warmup"]]
            sent[header["warmup"]] = header["start"] + header["rows"]
    assert sent == {False: len(DRAWS), True: 7}
    assert [header for header, _ in relay.requests if header["type"] == "push"][-1]["close"]


@pytest.mark.parametrize("fault", ["request", "reply", "busy", "full", "forgotten"])
def test_each_draw_is_stored_once_whatever_goes_missing(client, relay, fault):
    run = client.start(monitor=relay.file, rule=ENDLESS)
    turns, spoiled = itertools.count(), []

    def spoil(header, outcome, otherwise):
        if header["type"] in ("push", "ack") and header.get("rows", 1) and next(turns) == 2:
            spoiled.append(header)
            return outcome
        return otherwise

    outcomes = {"request": False, "forgotten": {"type": "ack"}}  # as after a loss of power
    outcome = outcomes.get(fault, {"type": "error", "code": fault, "message": "Not now."})
    if fault == "reply":
        relay.on_reply = lambda header: spoil(header, None, header)
    else:
        relay.on_request = lambda header: spoil(header, outcome, None)
    push_in_batches(client, DRAWS)
    assert spoiled
    assert stored_chain(run).tobytes() == DRAWS.tobytes()


def test_unknown_fields_are_ignored_and_a_notice_is_shown_once(client, relay):
    relay.on_reply = lambda header: header | {"notice": "Mind the gap.", "stop_soon": True}
    client.start(monitor=relay.file, rule=ENDLESS)
    push_in_batches(client, DRAWS)
    assert not client.push(DRAWS[:50], pause=0.002)["stop"]
    assert client.warnings == ["Mind the gap."]


def test_an_ignore_that_matches_nothing_warns_once_with_the_nearest_name(client, language):
    names = ["mu", "y_rep[1]", "y_rep[2]"]
    client.start(names=names, rule={"ignore": ["y_rep"]})
    assert client.warnings == []
    client.start(names=names, rule={"ignore": ["y_rep", "yrep"]})
    (warning,) = client.warnings
    setting = {"python": "ignore='yrep'", "r": 'ignore = "yrep"'}[language]
    assert warning.startswith(f"{setting} matches no parameter. Did you mean 'y_rep[1]'?")


def test_budgets_hold_with_no_word_from_the_monitor(client, relay):
    relay.on_request = lambda header: False if header["type"] in ("push", "ping") else None
    client.start(monitor=relay.file, rule={"max_draws": 333})
    client.push(DRAWS, warmup=True)
    assert client.push(DRAWS) == {"stop": True, "count": 333}
    client.start(monitor=relay.file, rule={"max_time": 0.5})
    assert client.push(DRAWS, pause=0.02)["stop"]


def test_a_stop_from_elsewhere_reaches_the_sampler(client):
    run = client.start(rule=ENDLESS)
    client.push(DRAWS)
    assert "no verdict" in client.fails("timeout", "wait", timeout=0.1)
    sd.open(run).stop()
    assert client.push(DRAWS, pause=0.02)["stop"]
    assert client.do("wait")["status"] == "stopped"


def test_a_closed_chain_caps_the_others(client):
    run = client.start(chains=2, rule=ENDLESS)
    with sd.open(run).chain(1) as other:
        other.extend(DRAWS[:100] + 9)
    assert client.push(DRAWS, pause=0.004)["stop"]
    client.do("close")
    assert client.do("wait").items() >= {"status": "ended", "draws": 100}.items()


def test_a_restarted_sampler_rejoins_and_a_second_writer_is_refused(client, launch, language):
    run = client.start(rule=ENDLESS)
    client.push(DRAWS[:300])
    client.do("flush")
    client.process.kill()

    second = launch(language)
    second.do("open", name=run)
    second.push(DRAWS[:1])
    assert "another writer" in second.fails("input", "flush")
    second.do("open", name=run)
    assert "300" in second.fails("input", "rejoin", chain=0, start=301)

    third = launch(language)
    third.do("open", name=run)
    third.do("rejoin", chain=0, start=200)
    third.push(DRAWS[200:])
    third.do("flush")
    assert stored_chain(run).tobytes() == DRAWS.tobytes()
    third.do("rejoin", chain=0, start=599)
    third.push(DRAWS[:1])
    assert "differs" in third.fails("input", "flush")


def test_draws_are_delivered_at_exit_and_the_chain_stays_open(client):
    run = client.start(rule=ENDLESS)
    client.push(DRAWS)
    client.process.stdin.close()
    assert client.process.wait(30) == 0
    assert stored_chain(run).tobytes() == DRAWS.tobytes()
    assert sd.open(run).status().chains[0].phase != "closed"


def test_bad_input_is_explained(client):
    order = {"name": "bad", "names": ["a", "b"], "chains": 1, "rule": {}}
    assert "rhat" in client.fails("input", "start", **order | {"rule": {"rhat": 0.5}})
    assert "named a" in client.fails("input", "start", **order | {"names": ["a", "a"]})
    assert "connection file" in client.fails("monitor", "start", **order, monitor="absent.json")
    assert "no run" in client.fails("input", "open", name="never started")
    client.start()
    assert "2 names" in client.fails("input", "push", **client.staged(np.zeros((1, 3))))
    client.push(DRAWS[:1])
    assert "warm-up" in client.fails("input", "push", **client.staged(DRAWS, warmup=True))
    client.do("close")
    assert "closed" in client.fails("input", "push", **client.staged(DRAWS))


def test_keys_decide_who_may_write(home, serve_with_keys, launch, language, tmp_path):
    serve_with_keys()
    client, file = launch(language), str(home / "monitor.json")
    run = client.start(monitor=file, rule=ENDLESS)
    push_in_batches(client, DRAWS)
    client.do("open", name=run, monitor=str(home / "observer.json"))
    assert client.draws().tobytes() == DRAWS.tobytes()
    assert "only observe" in client.fails("monitor", "stop")

    public, secret = map(bytes.decode, curve_keypair())
    for wrong in ({"server_key": public}, {"keys": {"public": public, "secret": secret}}):
        forged = tmp_path / "wrong.json"
        forged.write_text(json.dumps(json.loads((home / "monitor.json").read_text()) | wrong))
        message = client.fails("monitor", "open", name=run, monitor=str(forged))
        assert "does not accept the keys" in message
        assert secret not in message


def test_unsent_draws_are_left_for_deliver(home, serve_with_keys, launch):
    """Both clients at once, since each waits a while before it gives up."""
    monitor = serve_with_keys()
    clients = [launch("python"), launch("r")]
    runs = [client.start(monitor=str(home / "monitor.json")) for client in clients]
    monitor.kill()
    for client in clients:
        client.push(DRAWS[:9], warmup=True)
        client.push(DRAWS)
    with ThreadPoolExecutor() as pool:
        messages = list(pool.map(lambda client: client.fails("undelivered", "close"), clients))
    for client in clients:
        client.process.kill()
    serve_with_keys()
    for run, message in zip(runs, messages, strict=True):
        _, *arguments = shlex.split(message.partition("run: ")[2])
        assert cli(*arguments).stdout == "Delivered 609 draws.\n"
        assert stored_chain(run).tobytes() == DRAWS.tobytes()
        assert sd.open(run).wait(60).draws <= len(DRAWS)
    assert not list((home / "unsent").iterdir())
