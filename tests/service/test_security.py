"""Only those with the keys get in, and nothing they send can hurt another run."""

import json
import random
import stat

import numpy as np
import pytest
import zmq
from support import ar, cli, push_all

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.spec import RunSpec
from streamdiag.wire import messages as m

AB = ["a", "b"]


@pytest.fixture
def bound(serve):
    return serve("--bind", "tcp://127.0.0.1:*")


def address(monitor):
    return json.loads(monitor.file.read_text())["address"]


def test_a_run_works_over_curve_and_through_a_change_of_port(bound):
    values = ar()
    with sd.start("remote", AB, monitor=bound.file) as run:
        run.extend(values[:, :500])
        bound.kill()
        bound.start()
        run.extend(values[:, 500:])
    assert run.wait(30) == sd.replay(values, names=AB)


def test_everything_is_private_to_its_owner(bound):
    push_all(run := sd.start("../../escape", AB, monitor=bound.file), ar())
    run.wait(30)
    paths = [bound.home, *bound.home.rglob("*")]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    assert not [path for path in bound.home.parent.rglob("*") if "escape" in path.name]


@pytest.mark.parametrize("wrong", ["client", "server", "none"])
def test_a_stranger_can_read_write_and_stop_nothing(bound, wrong, tmp_path):
    run = sd.start("private", AB, monitor=bound.file)
    info = json.loads(bound.file.read_text())
    public, secret = (key.decode() for key in zmq.curve_keypair())
    changes = {
        "client": {"keys": {"public": public, "secret": secret}},
        "server": {"server_key": public},
        "none": {"keys": None, "server_key": None},
    }
    (file := tmp_path / "stranger.json").write_text(json.dumps(info | changes[wrong]))
    stranger = Observer(file)
    for attempt in (
        stranger.runs,
        lambda: stranger.stop(run.id),
        lambda: sd.start("x", AB, monitor=file),
    ):
        with pytest.raises(sd.MonitorError, match="does not accept the keys"):
            attempt()
    assert [(each.name, each.state) for each in Observer(bound.file).runs()] == [
        ("private", "waiting")
    ]


def test_an_observer_reads_but_cannot_write_or_stop(bound):
    run = sd.start("watched", AB, monitor=bound.file)
    run.extend(ar(draws=50))
    run.flush()
    file = bound.home / "observer.json"
    seen = sd.open("watched", monitor=file)
    np.testing.assert_array_equal(seen.draws(), ar(draws=50))
    seen.chain(0, start=50).push([1, 2])
    for attempt in (
        seen.flush,
        lambda: Observer(file).stop("watched"),
        lambda: sd.start("x", AB, monitor=file),
    ):
        with pytest.raises(sd.MonitorError, match="can only observe"):
            attempt()
    assert "can only observe" in cli("rm", "watched", "--monitor", file).stderr
    assert json.loads(bound.file.read_text())["keys"]["secret"] not in file.read_text()
    assert (run.verdict, run.status().chains[0].draws) == (None, 50)
    run.close()


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**53,
    2**70,
    1e308,
    "",
    "x" * 300,
    "../..",
    "\0",
    [],
    {},
    [[]],
    {"a": 1},
]


def malformed(run_id, count, seed):
    """Sound requests about one run, with their bytes, fields or frames spoilt."""
    rng = random.Random(seed)
    spec = RunSpec(name="fuzz", names=AB, chains=2, rule=sd.Rule(ess=9, only="a", max_time=99))
    sound = [
        m.Push(run=run_id, writer="w", chain=0, start=0, rows=2),
        m.Read(run=run_id, chain=0, start=0, rows=1),
        m.GetTable(run=run_id),
        m.GetDetail(run=run_id, query={"name": "a"}),
        m.GetEvents(run=run_id),
        m.Start(key="k", spec=spec),
    ]
    headers = [m.encode(request) for request in sound]
    for _ in range(count):
        header = bytearray(rng.choice(headers))
        kind = rng.randrange(4)
        if kind == 0:
            header = rng.randbytes(rng.randrange(40))
        elif kind == 1:
            header[rng.randrange(len(header))] = rng.randrange(256)
        elif kind == 2:
            del header[rng.randrange(len(header)) :]
        else:
            fields = inner = json.loads(header)
            while isinstance(inner[key := rng.choice(list(inner))], dict) and rng.random() < 0.8:
                inner = inner[key]
            inner[key] = rng.choice(ODD_VALUES)
            header = json.dumps(fields).encode()
        yield [
            bytes(header),
            *(rng.randbytes(rng.choice([0, 7, 32])) for _ in range(rng.choice([0, 1, 1, 5]))),
        ]


def test_the_decoder_returns_a_request_or_refuses():
    deep = [[b"[" * 100_000], [b'{"type":"start","spec":' + b'{"a":' * 5000], [b"\xff\xfe"], []]
    outcomes = set()
    for frames in (*malformed("run", 20_000, seed=1), *deep):
        try:
            outcomes.add(type(m.decode_request(frames)[0]))
        except m.Refusal as refusal:
            outcomes.add(refusal.code)
    assert {"invalid", m.Push, m.Start} <= outcomes


def test_a_healthy_run_ends_right_beside_100_000_malformed_messages(serve, dealer):
    monitor, values = serve(), ar(0.9, draws=5000)
    target, healthy = sd.start("target", AB, 2), sd.start("healthy", AB)
    noisy, deaf = dealer(address(monitor)), dealer(address(monitor))
    codes = set()
    for index, frames in enumerate(malformed(target.id, 100_000, seed=2)):
        noisy.send_multipart(frames)
        while noisy.poll(0):
            codes.add(json.loads(noisy.recv_multipart()[0]).get("code"))
        if index % 1000 == 0:
            healthy.extend(values[:, index // 20 : index // 20 + 50])
        if index % 40 == 0:  # an observer that asks and never listens
            deaf.send(m.encode(m.GetStatus(run=healthy.id)))
    healthy.close()
    assert healthy.wait(60) == sd.replay(values, names=AB)
    assert "invalid" in codes
    assert "internal" not in codes


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"chains": 20_000}, "chains"),
        ({"name": "n" * 257}, "256"),
        ({"names": ["n" * 257]}, "256"),
        ({"names": [f"x{i}" for i in range(300)], "chains": 16_000}, "chains times columns"),
    ],
)
def test_limits_are_refused_by_client_and_monitor(change, words, serve, dealer):
    spec = {"name": "big", "names": AB, "chains": 2} | change
    with pytest.raises(sd.InputError, match=words):
        sd.start(**spec)
    socket = dealer(address(serve()))
    socket.send_json({"type": "start", "id": 7, "key": "k", "spec": spec})
    assert socket.poll(20_000)
    reply = socket.recv_json()
    assert (reply["id"], reply["code"]) == (7, "invalid")
    assert words in reply["message"]


@pytest.mark.parametrize(("chains", "columns"), [(4096, 2), (2, 100_000)])
def test_real_use_is_within_the_limits(chains, columns):
    values = np.random.default_rng(0).standard_normal((chains, 40, columns))
    with sd.start("large", [f"x[{i}]" for i in range(columns)], chains) as run:
        run.extend(values)
    assert run.wait(120).draws == 40
    np.testing.assert_array_equal(run.draws(), values)


@pytest.mark.parametrize("field", ["spec", r"\u0073pec"])  # the second is decoded on the loop
@pytest.mark.parametrize(
    "rule", ['{"self": 1}', f'{{"max_draws": {10**400}}}'], ids=["self", "huge"]
)
def test_a_rule_that_python_cannot_take_is_refused(serve, dealer, field, rule):
    socket = dealer(json.loads(serve().file.read_text())["address"])
    spec = f'{{"name": "r", "names": ["a"], "chains": 1, "rule": {rule}}}'
    socket.send_string(f'{{"type": "start", "key": "k", "{field}": {spec}}}')
    assert socket.poll(30_000)
    assert socket.recv_json()["code"] == "invalid"
