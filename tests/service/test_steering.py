"""Changing a live run's rule or budget."""

import json
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ar, cli, eventually

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.rule import parse_setting
from streamdiag.wire import messages as m

AB = ["a", "b"]
VALUES = ar(draws=6000)
STRICT, NEVER = sd.Rule(ess=4000), sd.Rule(ess=1e6, give_up=False)


def started(rule, draws, name="steered", values=VALUES, **options):
    run = sd.start(name, AB, 4, rule, **options)
    run.extend(values[:, :draws])
    run.status()
    return run


def changes(run):
    return [(e.draws, sd.Rule(**e.settings)) for e in run.events() if e.type == "rule_changed"]


def sample(chain, values):
    """Push until told to stop, and leave the chain open."""
    while not chain.push(values[chain.index, chain.count]):
        pass
    chain.flush()
    return chain.count


@pytest.fixture
def ask(dealer):
    """Sends a request as a client with no more than the first protocol page would."""
    Observer().runs()
    socket = dealer(Observer().locator.info.address)

    def send(*frames, **fields):
        socket.send_multipart([json.dumps({"v": 1, "id": 1} | fields).encode(), *frames])
        while not (reply := socket.recv_json())["id"]:
            pass
        return reply

    return send


def test_a_changed_rule_gives_the_same_verdict_after_a_kill(serve):
    monitor = serve()
    killed, calm = (started(sd.Rule(), 700, name) for name in ("killed", "calm"))
    calm.set_rule(STRICT), calm.extend(VALUES[:, 700:])
    assert calm.wait(60) == sd.replay(VALUES, STRICT, names=AB)
    killed.set_rule(STRICT)
    monitor.kill()
    log = monitor.home / "runs" / killed.id / "events.jsonl"
    log.write_text("".join(log.read_text().splitlines(True)[:-1]))  # as if it died before this
    monitor.start(), killed.extend(VALUES[:, 700:])
    assert killed.wait(60) == calm.verdict
    assert changes(killed) == changes(calm) == [(700, STRICT)]
    assert {killed.rule, sd.open("killed").rule, killed.load().rule, killed.status().rule} == {
        STRICT
    }


def test_a_looser_rule_holds_from_the_change_and_no_cache_outlives_it(serve):
    monitor = serve()
    run = started(NEVER.changed(auto_stop=False), 3001, values=ar(draws=3001))
    monitor.kill(signal.SIGTERM), monitor.start()
    run.set_rule(sd.Rule(ess=500, auto_stop=False))
    folder = monitor.home / "runs" / run.id
    assert not (folder / "tracker-2.json").exists()
    monitor.kill(), monitor.start()
    assert {c.target for c in run.status().conditions if "ESS" in c.label} == {500}
    run.set_rule(sd.Rule())
    assert (run.wait(60).status, run.verdict.draws) == ("converged", 3001)
    assert json.loads((folder / "spec.json").read_text())["rule"]["min_draws"] == 3001
    with pytest.raises(sd.InputError, match=r"verdict is final.*continue_from"):
        run.set_rule(sd.Rule())


def test_the_command_changes_only_what_it_is_given():
    values = VALUES.copy()
    values[0, :, 1] += 5
    run = started(sd.Rule(ess=1e6, rhat=1.02, give_up=False), 1500, "flags", values)
    watcher = sd.open("flags")
    done = cli("set", "flags", "--ess", "a=2e6", "--ignore", "zz", "--max-time", "2h")
    assert "at 1,500 draws: ess is a=2000000, *=1000000 (was 1000000); ignore is zz" in done.stdout
    assert "--ignore zz matches no parameter" in done.stderr
    assert "all are ignored" in cli("set", "flags", "--ignore", "*").stderr
    cli("set", "flags", "--ess", 400, "--ignore", "b", "--clear", "max-time")
    expected = sd.Rule(rhat=1.02, give_up=False, ignore=["zz", "b"])
    assert (watcher.rule, run.wait(60).status, run.rule) == (expected, "converged", expected)
    assert [row.watched for row in run.parameters()] == [True, False]


def test_changes_made_at_once_are_all_kept():
    run, names = started(NEVER, 100), [f"x{n}" for n in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: Observer().set_rule(run.id, {"ignore": name}), names))
    assert sorted(sd.open(run.id).rule.ignore) == sorted(names)
    assert len(changes(run)) == 12
    run.stop()


@pytest.mark.parametrize("budget", [{"max_draws": 500}, {"max_time": 1e-3}])
def test_a_budget_that_is_already_spent_ends_the_run_on_all_its_draws(budget):
    run = started(NEVER, 1501)
    run.set_rule(NEVER.changed(**budget))
    assert (run.wait(60).status, run.verdict.draws) == ("out_of_budget", 1501)
    assert run.push(VALUES[:, 1501])


def test_a_raised_budget_reaches_the_samplers():
    run = sd.start("raised", AB, 4, NEVER.changed(max_draws=200, max_time="1h"))
    chains = [pickle.loads(pickle.dumps(run.chain(index))) for index in range(4)]
    for chain in chains:
        chain.extend(VALUES[chain.index, :100]), chain.flush()
    run.set_rule(NEVER.changed(max_draws=300))
    eventually(lambda: all(chain._buffer.run.deadline == np.inf for chain in chains))
    assert (run.limit, [sample(chain, VALUES) for chain in chains]) == (300, [300] * 4)
    assert (run.wait(60).status, run.verdict.draws) == ("out_of_budget", 300)


def test_a_chain_that_was_copied_before_max_time_rose_goes_on(python):
    run = sd.start("queued", AB, 1, NEVER.changed(max_time="1h"))
    (queued := pickle.loads(pickle.dumps(run.chain(0))))._buffer.run.deadline = 0  # an hour later
    run.set_rule(NEVER)
    worker = python(
        f"import pickle, time; chain = pickle.loads({pickle.dumps(queued)!r})\n"
        "print(chain.push([0, 0])); time.sleep(2.5); print(chain.push([1, 1]))"
    )
    assert worker.communicate(timeout=60)[0].split() == ["False", "False"]
    run.stop()


def test_a_budget_cannot_pass_a_stopped_chain_or_the_samplers_own_cap():
    run = sd.start("capped", AB, 4, NEVER.changed(max_draws=100), most_draws=200)
    with pytest.raises(sd.InputError, match=r"only 200 draws.*continue_from"):
        run.set_rule(NEVER.changed(max_draws=201))
    with pytest.warns(UserWarning, match="only 200 draws"):
        run.set_rule(NEVER)
    assert run.rule.max_draws == 200
    run.set_rule(NEVER.changed(max_draws=150))
    sample(run.chain(2), VALUES)
    with pytest.raises(sd.InputError, match=r"Chain 2 has already stopped at 150.*continue_from"):
        run.set_rule(NEVER.changed(max_draws=200))
    run.stop()


def test_a_chain_that_stopped_before_it_heard_of_the_rise_ends_the_run_there(serve):
    monitor = serve()
    run = sd.start("late", AB, 4, NEVER.changed(max_draws=100))
    unaware = pickle.loads(pickle.dumps(run.chain(0)))
    run.set_rule(NEVER)
    monitor.kill()
    assert unaware.extend(VALUES[0, :120])
    monitor.start(), unaware.flush(), monitor.kill(), monitor.start()
    for index in (1, 2, 3):
        run.chain(index).extend(VALUES[index, :100])
    assert (run.wait(60).status, run.verdict.draws) == ("ended", 100)


def test_an_older_client_that_keeps_its_first_limit_is_not_waited_for(serve, ask):
    serve("--silent-after", 1)
    run = sd.start("older", AB, 1, NEVER.changed(max_draws=100))
    run.set_rule(NEVER)
    ask(VALUES[0, :100].tobytes(), type="push", run=run.id, writer="w", chain=0, start=0, rows=100)
    assert (run.wait(60).status, run.verdict.draws) == ("ended", 100)


def test_the_first_of_sequential_chains_follows_the_new_rule_until_it_has_stopped():
    plain, run = (sd.start("in turn", AB, 4, r, sequential=True) for r in (STRICT, sd.Rule()))
    values = ar(draws=12_000)
    run.chain(0).extend(values[0, :500])
    run.set_rule(STRICT)
    run.chain(0).extend(values[0, 500:]), plain.chain(0).extend(values[0])
    assert eventually(lambda: run.limit) == eventually(lambda: plain.limit) > 4000
    with pytest.warns(UserWarning, match=r"Chain 0 has already stopped.*ends there"):
        run.set_rule(NEVER)
    assert [sample(run.chain(index), values) for index in (1, 2, 3)] == [plain.limit] * 3
    assert (run.wait(60).status, run.verdict.draws) == ("ended", plain.limit)
    plain.stop()


def test_a_request_that_is_sent_again_is_done_once_even_after_the_verdict():
    run = started(NEVER, 100)
    request = m.SetRule(run=run.id, settings={"max_draws": 50}, key="once")
    first = Observer().ask(request, m.RuleSet)
    run.wait(60)
    assert Observer().ask(request, m.RuleSet).message == first.message
    assert len(changes(run)) == 1


@pytest.mark.parametrize(
    "settings", [{"self": 1}, {"ess": "many"}, {"ignore": 3}, {"ess": {}}, {"within": {"c": 1}}]
)
def test_a_wrong_setting_changes_nothing(settings):
    run = started(NEVER, 100)
    with pytest.raises(sd.InputError):
        Observer().set_rule(run.id, settings)
    assert (run.status().rule, changes(run), run.stop().draws) == (NEVER, [], 100)


def test_observers_cannot_change_a_rule(serve, home):
    serve("--bind", "tcp://127.0.0.1:*")
    run = started(NEVER, 100)
    watched = sd.open(run.id, monitor=home / "observer.json")
    with pytest.raises(sd.MonitorError, match="only observe"):
        watched.set_rule(STRICT)
    run.set_rule(STRICT)
    assert watched.rule == STRICT


def test_edits_add_patterns_and_clear_settings():
    rule = sd.Rule(ess={"b[1]": 9, "b*": 8}, within=0.1, min_draws=50, ignore="x")
    edited = rule.edited({"ess": {"b*": 7, "c": 6}, "within": {"a": 1}, "ignore": ["x", "y"]})
    assert [edited.text(name) for name in ("ess", "within", "ignore")] == [
        *("c=6, b[1]=9, b*=7, *=400", "a=1, *=0.1", "x, y")
    ]
    assert rule.edited({"ignore": "y"}, ["ignore", "ess", "within", "min_draws"]) == sd.Rule(
        ignore="y"
    )
    assert not sd.Rule().edited({"min_draws": 2000}, ["min_draws"]).count_warmup


def test_a_setting_reads_back_from_its_text():
    rule = sd.Rule(
        ess={"b[1, 2]": 4e6, "*": 50}, within=1e-7, quantiles=(0.025, 0.5), max_time=5400,
        ignore=["y[0, 1]", "z*"], give_up=False, max_draws=10**7, rhat=1.005,
    )  # fmt: skip
    assert sd.Rule(**{name: parse_setting(name, rule.text(name)) for name in rule.stated()}) == rule


def test_warm_up_is_complete_once_a_later_draw_is_stored(ask):
    run = sd.start("warm", AB, 1, NEVER)
    push = {"type": "push", "run": run.id, "writer": "w", "chain": 0, "rows": 1, "release": 2}
    row = VALUES[0, 0].tobytes()
    ask(row, **push, start=0, warmup=True), ask(row, **push, start=0)
    assert ask(row, **push, start=0, warmup=True)["type"] == "ack"
    assert "no more warm-up" in ask(row, **push, start=1, warmup=True)["message"]
    assert ask(row, **push | {"release": 1}, start=1, warmup=True)["type"] == "ack"
    rejoined = run.chain(0, start=0, warmup_start=2)
    rejoined.push([0, 0], warmup=True)
    with pytest.raises(sd.InputError, match="no more warm-up"):
        rejoined.flush()
    assert run.status().chains[0].warmup == 2
    run.stop()


def test_rules_with_their_patterns_in_another_order_differ():
    rule = sd.Rule(ess={"a": 4000, "*": 400})
    assert rule == sd.Rule(ess={"a": 4000, "*": 400}) != sd.Rule(ess={"*": 400, "a": 4000})
    assert rule.edited({}, clear="ess") == sd.Rule()
