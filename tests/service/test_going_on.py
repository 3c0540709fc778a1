"""A run that begins with an earlier run's draws, and the states that samplers save with a run."""

import multiprocessing
import pickle
import threading
import time

import numpy as np
import pytest
from support import ar, eventually, push_all

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.wire import messages as m

AB = ["a", "b"]
VALUES = ar(draws=6000)
STRICT = sd.Rule(ess=4000)
SLOW_COPY = """
import streamdiag.store.folder as folder
read = folder.ChainFiles.read
def slowly(self, *arguments):
    while pathlib.Path({!r}).exists():
        time.sleep(0.02)
    return read(self, *arguments)
folder.ChainFiles.read = slowly
"""


def finished(name="first", draws=1500):
    run = sd.start(name, AB)
    for chain, values in enumerate(VALUES):
        run.chain(chain).extend(values[:50] + 100, warmup=True)
        run.chain(chain).extend(values[: draws + 7 * chain])
    run.close()
    assert run.wait(60).status == "converged"
    return run


def drafts(home):
    return list(home.glob("runs/.new-*/spec.json"))


def test_a_stricter_rule_costs_only_the_extra_draws():
    first = finished()
    before = first.verdict
    run = sd.start("second", AB, 4, STRICT, continue_from="first")
    assert (run.held, run.continued_from, run.chain(2).count) == (1500, first.id, 1500)
    assert (first.held, first.continued_from, run.rule.count_warmup) == (0, None, False)
    np.testing.assert_array_equal(run.last_draws(), VALUES[:, 1499])
    assert (run.status().state, run.draws(warmup=True).size) == ("waiting", 0)
    run.extend(np.full((4, 30, 2), 9.0), warmup=True)
    assert {run.status().state, *(chain.phase for chain in run.status().chains)} == {"warmup"}
    run.extend(VALUES[:, 1500:])
    with pytest.raises(sd.InputError, match="past its warm-up"):
        run.push(VALUES[:, 0], warmup=True)
    assert run.wait(60) == sd.replay(VALUES, STRICT, names=AB)
    assert first.verdict == before
    Observer().remove(first.id)
    np.testing.assert_array_equal(sd.open("second").draws(all=True), VALUES)


def test_draws_that_suffice_give_a_verdict_at_once_on_all_of_them():
    first = finished()
    run = sd.start("first", AB, continue_from=first)
    assert (run.verdict.status, run.verdict.draws) == ("converged", 1500)
    assert run.chain(0).push([0, 0])
    run.close()
    Observer().remove(run.id)
    np.testing.assert_array_equal(first.draws(all=True), VALUES[:, :1500])
    spent = sd.start("spent", AB, 4, STRICT.changed(max_draws=1500), continue_from=first.id)
    assert (spent.verdict.status, spent.limit, first.limit) == ("out_of_budget", 1500, 1500)


def _go_on(chain):
    chain.extend(VALUES[chain.index, 1500:1600])
    chain.flush()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_chains_count_on_in_any_process():
    run = sd.start("copies", AB, 4, STRICT, continue_from=finished())
    run.chain(0).extend(VALUES[0, :20], warmup=True)
    _go_on(pickle.loads(pickle.dumps(run.chain(0))))
    _go_on(pickle.loads(pickle.dumps(run)).chain(1))
    _go_on(sd.open("copies").chain(2))
    child = multiprocessing.get_context("fork").Process(target=_go_on, args=[run.chain(3)])
    child.start(), child.join()
    np.testing.assert_array_equal(run.draws(), VALUES[:, :1600])
    assert [chain.warmup for chain in run.status().chains] == [20, 0, 0, 0]
    run.stop()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": ["a", "c"]}, "lacks c"),
        ({"names": ["a"]}, "also has b"),
        ({"names": ["b", "a"]}, "another order"),
        ({"chains": 2}, "has 4 chains, and this one 2"),
        ({"groups": "xxyy"}, "groups its chains differently"),
        ({"rule": sd.Rule(max_draws=1000)}, "counts the 1,500 draws.*max_draws=2500"),
        ({"continue_from": "nothing"}, "no run 'nothing'"),
        ({"continue_from": 3}, "Give a Run"),
    ],
)
def test_a_run_that_does_not_fit_is_refused_and_leaves_nothing(change, message):
    with pytest.raises(sd.InputError, match=message):
        sd.start("unfit", **{"names": AB, "continue_from": finished()} | change)
    assert not Observer().runs("unfit")


def test_an_unfinished_run_is_continued_only_once_its_samplers_have_gone(serve, python):
    serve("--silent-after", 1)
    first = sd.start("first", AB)
    with pytest.raises(sd.InputError, match="no draws to go on from"):
        sd.start("second", AB, continue_from=first)
    sampler = python(
        "run = sd.open('first'); run.extend(np.random.rand(4, 20, 2)); run.flush()\n"
        "print(flush=True); input()"
    )
    sampler.stdout.readline()
    with pytest.raises(sd.InputError, match="still being sampled"):
        sd.start("second", AB, continue_from=first)
    sampler.kill()
    eventually(lambda: first.status().state == "abandoned")
    run = sd.start("second", AB, continue_from=first)
    time.sleep(2.5)  # a model may take long to compile
    assert (run.held, run.status().state, first.verdict) == (20, "waiting", None)


def test_a_long_copy_outlasts_a_removal_and_a_kill_and_holds_up_nobody(serve, fake, tmp_path, home):
    fake(SLOW_COPY.format(str(hold := tmp_path / "hold")))
    monitor, first, runs = serve(), finished(), []
    first.status(), hold.touch()
    starting = threading.Thread(
        target=lambda: runs.append(sd.start("second", AB, continue_from=first.id))
    )
    starting.start()
    (left,) = eventually(lambda: drafts(home))
    monitor.kill(), monitor.start()
    eventually(lambda: drafts(home) and not left.exists())
    removing = threading.Thread(target=Observer().remove, args=[first.id])
    removing.start()
    time.sleep(2.5)
    assert [run.name for run in Observer().runs()] == ["first"]
    hold.unlink(), starting.join(), removing.join()
    assert [run.name for run in Observer().runs()] == ["second"]
    np.testing.assert_array_equal(runs[0].draws(all=True), VALUES[:, :1500])


def test_a_copy_that_fills_the_disk_leaves_nothing(serve, home, small_disk):
    runs, enter = small_disk(home, 3)
    serve("--keep-free", 0, prefix=enter)
    push_all(first := sd.start("first", AB), values := ar(draws=30_000))
    first.wait(60)
    with pytest.raises(sd.MonitorError, match="free some space"):
        sd.start("second", AB, continue_from=first)
    assert [folder.name for folder in runs.iterdir()] == [first.id]
    np.testing.assert_array_equal(first.draws(all=True), values)


def test_a_monitor_that_ignores_the_request_is_noticed(monkeypatch):
    first, encode = finished(), m.encode
    monkeypatch.setattr(m, "encode", lambda each: encode(each).replace(b"continue_from", b"other"))
    with pytest.raises(sd.MonitorError, match="older version"):
        sd.start("ignored", AB, continue_from=first)
    assert not Observer().runs("ignored")


def test_states_are_durable_private_and_copied(serve, home):
    monitor, first = serve(), finished()
    first.save_state("../tuning", b"old"), first.save_state("../tuning", b"\0new")
    first.save_state("empty", b"")
    monitor.kill(), monitor.start()
    run = sd.start("second", AB, 4, STRICT, continue_from=first)
    assert [run.saved_state(n) for n in ("../tuning", "empty", "none")] == [b"\0new", b"", None]
    run.save_state("empty", b"mine")
    assert first.saved_state("empty") == b""
    assert {file.stat().st_mode & 0o777 for file in home.glob("runs/*/state-*")} == {0o600}
    with pytest.raises(sd.InputError, match="limit is 33,554,432"):
        run.save_state("large", bytes(m.LARGEST_STATE + 1))
    with pytest.raises(sd.InputError, match="Give bytes"):
        run.save_state("text", "text")


def test_observers_cannot_go_on_or_save(serve, home):
    serve("--bind", "tcp://127.0.0.1:*")
    watched = sd.open(finished().id, monitor=home / "observer.json")
    with pytest.raises(sd.MonitorError, match="only observe"):
        sd.start("second", AB, continue_from=watched)
    with pytest.raises(sd.MonitorError, match="only observe"):
        watched.save_state("tuning", b"x")
