"""Real samplers' calls against a real monitor."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import anonymous_memory, ar, eventually, push_all, run_python, sample_until_stopped

import streamdiag as sd
from streamdiag.stats.rhat import psrf
from streamdiag.wire import messages as m

AB = ["a", "b"]
NEVER = sd.Rule(min_draws=10**9)


def sample(chain, values, seed=0):
    """Push in random batches at a random pace, until told to stop."""
    rng, at = np.random.default_rng(seed), 0
    with chain:
        while at < len(values):
            size = rng.choice([1, 1, 7, 300])
            stop = chain.push(values[at]) if size == 1 else chain.extend(values[at : at + size])
            at += size
            if stop:
                return
            time.sleep(rng.choice([0, 0.002]))


@pytest.mark.parametrize("seed", range(6))
def test_the_monitor_agrees_with_replay_whatever_the_batches(seed):
    values = ar(0.93, 4, 9000, 3, seed) + 20 * 0.99 ** np.arange(9000)[:, None]
    values[0] += seed % 3 == 2
    rule, names = sd.Rule(max_draws=7777 if seed % 2 else None), [*AB, "c"]
    with sd.start("same", names, 4, rule) as run, ThreadPoolExecutor(4) as pool:
        list(pool.map(sample, map(run.chain, range(4)), values, range(seed, seed + 4)))
    verdict = run.wait(30)
    assert verdict == sd.replay(values, rule, names=names)
    np.testing.assert_array_equal(run.draws(), values[:, verdict.burn_in : verdict.draws])
    everything = sd.open("same").draws(all=True)
    np.testing.assert_array_equal(everything, values[:, : everything.shape[1]])


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_samplers_in_other_processes_are_stopped(method, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import multiprocessing, numpy as np, streamdiag as sd
def endless(chain):
    rng = np.random.default_rng(chain.index)
    while not chain.push(rng.standard_normal(2)):
        pass
if __name__ == "__main__":
    with sd.start("{method}", ["a", "b"], chains=3) as run:
        run.chain(0).push([0.5, 0.5])  # a child goes on from what its parent pushed
        spawn = multiprocessing.get_context("{method}").Process
        children = [spawn(target=endless, args=(run.chain(i),)) for i in range(3)]
        [child.start() for child in children]
        [child.join() for child in children]
    assert [child.exitcode for child in children] == [0, 0, 0]
""")
    done = run_python(script)
    assert done.returncode == 0, done.stderr
    run = sd.open(method)
    assert run.wait(10).status == "converged"
    np.testing.assert_array_equal(run.draws(all=True, chain=0)[0, 0], [0.5, 0.5])


def test_a_chain_far_ahead_changes_neither_verdict_nor_memory(serve):
    monitor, values = serve(), ar(0.5, 4, 3000, 10)
    names = list("abcdefghij")
    with sd.start("warm", names) as run:
        push_all(run, values)
    expected = run.wait(30)
    before = anonymous_memory(monitor.process.pid)
    with sd.start("ahead", names) as run:
        run.chain(0).extend(values[0])
        run.chain(0).extend(np.full((1_000_000, 10), 9.0))
        run.flush()
        assert eventually(lambda: anonymous_memory(monitor.process.pid) < before + 10e6)
        for index in (1, 2, 3):
            run.chain(index).extend(values[index])
    assert run.wait(30) == expected


def test_running_figures_equal_a_direct_computation():
    values = ar(0.8, 3, 2999) + 40 * 0.9 ** np.arange(2999)[:, None]
    with sd.start("figures", AB, 3, NEVER) as run:
        run.extend(values)
        status, rows = run.status(), run.parameters(window=500, lags=30)
        detail = run.parameter("a")
    assert status.judged == 2999
    assert status.burn_in > 50
    for row, series in zip(rows, values.transpose(2, 0, 1), strict=True):
        kept = series[:, status.burn_in :]
        point, upper = psrf(kept.mean(1)[:, None], kept.var(1, ddof=1)[:, None], kept.shape[1])
        direct = kept.mean(), kept.std(ddof=1), kept.min(), kept.max(), point[0], upper[0]
        got = row.mean, row.sd, row.min, row.max, row.psrf, row.psrf_upper
        np.testing.assert_allclose(got, direct, rtol=1e-9)
        np.testing.assert_allclose([c.mean for c in row.chains], kept.mean(axis=1), rtol=1e-9)
        centred = series[:, -500:] - series[:, -500:].mean(axis=1, keepdims=True)
        products = [np.correlate(x, x, "full")[499:530] / (x @ x) for x in centred]
        np.testing.assert_allclose(row.autocorrelation, np.mean(products, axis=0), atol=1e-9)
    assert len(detail.autocorrelation) == 101
    assert detail.history[-1].psrf == pytest.approx(rows[0].psrf)
    assert status.history[-1].draws == 2999


def test_sampler_statistics_show_by_chain():
    values = ar(0.0, 2, 800, 4)
    values[..., 1], values[..., 2] = [[0.8], [0.6]], 0
    values[1, :3, 2] = 1
    with sd.start("stats", ["a", "accept_stat__", "divergent__", "energy__"], 2, NEVER) as run:
        run.extend(values[:, :50], warmup=True)
        run.extend(values)
        chains = run.status().chains
    assert [(c.warmup, c.draws, c.divergences) for c in chains] == [(50, 800, 0), (50, 800, 3)]
    assert [c.acceptance for c in chains] == pytest.approx([0.8, 0.6])
    assert [c.ebfmi for c in chains] == pytest.approx([2, 2], abs=0.3)
    np.testing.assert_array_equal(run.draws(warmup=True), values[:, :50])


def test_a_lone_draw_arrives_with_no_further_call():
    with sd.start("slow", AB, 1) as run:
        for count in (1, 2):
            run.chain(0).push([count, 2.0])
            eventually(lambda count=count: sd.open("slow").status().chains[0].draws == count)


def test_speed_and_time_left_are_estimated():
    with sd.start("pace", AB, 2, sd.Rule(ess=1e5)) as run:
        for block in np.split(ar(chains=2, draws=1200), 12, axis=1):
            run.extend(block)
            run.flush()
            time.sleep(0.05)
        status = run.status()
    assert status.draws_needed == pytest.approx(150_000, rel=0.6)
    assert status.seconds_left == pytest.approx(status.draws_needed / status.draws_per_second, 0.1)


@pytest.mark.filterwarnings("ignore:Chain")
def test_a_live_subscriber_receives_every_type_of_event(serve):
    serve("--silent-after", 0.5)
    values = ar(0.5, 4, 6000, 3) + 10 * np.clip(1 - np.arange(6000) / 200, 0, None)[:, None]
    values[..., 2] = 0
    values[0, 3500, 2], values[1, 3600, 0] = 1, np.nan
    values[3, 2800:, :2], values[2, 4000:] = 1.0, values[0, 4000:]
    run = sd.start("events", [*AB, "divergent__"], 4, sd.Rule(auto_stop=False))
    received = []
    follower = threading.Thread(target=received.extend, args=(run.events(follow=True),))
    follower.start()
    run.chain(0).extend(values[0, :10])
    eventually(lambda: {"silent", "never_started"} <= {getattr(e, "kind", "") for e in received})
    push_all(run, [values[0, 10:], *values[1:]])
    follower.join(30)
    assert {getattr(event, "kind", event.type) for event in received} == {
        *("run_started", "chain_started", "chain_closed", "transient_ended", "converged"),
        *("convergence_lost", "verdict", "stuck", "duplicate", "silent", "never_started"),
        *("non_finite", "divergences"),
    }
    assert received == list(run.events())[: len(received)]
    assert [event.seq for event in received] == list(range(len(received)))


def test_a_missing_chain_blocks_and_its_user_hears_of_sequential(serve):
    serve("--silent-after", 1)
    rng = np.random.default_rng(0)
    with sd.start("forgot", AB, 2) as run:
        with pytest.warns(RuntimeWarning, match="sequential=True") as caught:
            eventually(lambda: run.chain(0).extend(rng.standard_normal((100, 2))) or len(caught))
        blocker = run.status().blockers[0]
    assert (blocker.condition, blocker.chain) == ("never_started", 1)
    assert run.stop().blockers[0] == blocker


def test_sequential_chains_are_released_in_turn():
    values = ar(0.8, 3, 40_000)
    with sd.start("turns", AB, 3, sequential=True) as run:
        for index in range(3):
            sample(run.chain(index), values[index])
    verdict = run.wait(30)
    assert verdict == sd.replay(values, names=AB, sequential=True)
    assert verdict.status == "converged"
    assert run.chain(1).count < 10_000


def test_a_closed_chain_caps_the_others():
    values = ar(chains=2, draws=900)
    with sd.start("capped", AB, 2) as run:
        with run.chain(0) as chain:
            chain.extend(values[0, :300])
        stops = [run.chain(1).push(draw) for draw in values[1]]
    assert stops.index(True) == 299
    assert (run.wait(30).status, run.verdict.draws) == ("ended", 300)


def test_max_time_ends_a_run():
    with sd.start("timed", AB, 1, sd.Rule(max_time="0.5s", ess=1e9)) as run:
        sample_until_stopped(run.chain(0), 0.0001)
    verdict = run.wait(30)
    assert (verdict.status, verdict.blockers[0].condition) == ("out_of_budget", "max_time")


def test_an_exception_stops_the_run_and_keeps_the_draws():
    values = ar(chains=1, draws=70)
    with pytest.raises(KeyError), sd.start("oops", AB, 1) as run, run.chain(0) as chain:
        chain.extend(values[0])
        raise KeyError
    assert run.verdict.status == "stopped"
    np.testing.assert_array_equal(run.draws(), values)


def test_a_reused_name_means_the_newest_run():
    first, second = sd.start("again", AB), sd.start("again", ["c"])
    assert sd.open("again").id == second.id
    assert sd.open(first.id).names == ("a", "b")
    assert pickle.loads(pickle.dumps(first)).id == first.id
    with pytest.raises(TimeoutError):
        first.wait(0.05)


def test_count_is_right_while_another_thread_sends():
    with sd.start("counted", ["a"], 1, NEVER) as run, ThreadPoolExecutor(1) as pool:
        chain = run.chain(0)
        pushing = pool.submit(lambda: [chain.push([chain.count]) for _ in range(200_000)])
        while not pushing.done():
            run.flush()
    np.testing.assert_array_equal(run.draws().ravel(), np.arange(200_000))


def test_a_draw_is_copied():
    draw = np.zeros(2)
    with sd.start("copied", AB, 1) as run:
        for value in range(50):
            draw[:] = value
            run.chain(0).push(draw)
    np.testing.assert_array_equal(run.draws()[0, :, 0], np.arange(50))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: run.chain(0).push([1, 2, 3]), r"shape \(3,\), but the run has 2 names"),
        (lambda run: run.chain(0).push(1.0), "one value for each name"),
        (lambda run: run.chain(0).push([1.0]), "one value for each name"),
        (lambda run: run.chain(0).push(np.ones((2, 2))), "extend"),
        (lambda run: run.chain(0).push({"a": 1, "c": 2}), "lack b, and have the unknown c"),
        (lambda run: run.chain(0).push(["x", "y"]), "real numbers"),
        (lambda run: run.chain(0).extend([1, 2]), "push"),
        (lambda run: run.chain(0).push([1, 2], warmup=True), "past its warm-up"),
        (lambda run: run.chain(2), "0 to 1"),
        (lambda run: run.chain(-1), "0 to 1"),
        (lambda run: run.extend(np.ones((3, 5, 2))), r"Give \(2, draws, 2\)"),
        (lambda run: sd.open("no such run"), "There is no run"),
        (lambda run: sd.start("x", "ab"), "list of strings"),
        (lambda run: sd.start("", AB), "name"),
        (lambda run: sd.start("x", AB, chains=0), "chains"),
        (lambda run: sd.start("x", AB, rule=sd.Rule(only="c")), "matches no parameter"),
        (lambda run: run.parameters(window=1), "window"),
    ],
)
def test_mistakes_raise_at_once_and_spoil_nothing(call, words):
    with sd.start("mistakes", AB, 2) as run:
        run.chain(0).push([1, 2])
        with pytest.raises(sd.InputError, match=words):
            call(run)
        run.chain(0).push([3, 4])
    np.testing.assert_array_equal(run.draws(all=True, chain=0), [[[1, 2], [3, 4]]])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: run.chain(0, start=0.5), "start is 0.5"),
        (lambda run: run.chain(0, start="0"), "start is '0'"),
        (lambda run: run.chain(0, warmup_start=5), "needs start too"),
        (lambda run: run.draws(chain=np.arange(2)), "There is no chain"),
        (lambda run: run.draws(names="aa"), "Did you mean 'a'"),
        (lambda run: run.draws(names=[]), "names is empty"),
        (lambda run: run.wait("1s"), "Give a number of seconds"),
        (lambda run: run.wait(np.nan), "Give a number of seconds"),
        (lambda run: sd.start("x", set(AB)), "has no order"),
        (lambda run: sd.start("x", AB, monitor=5557), "path of a connection file"),
        (lambda run: sd.start("x", AB, 2, groups={0: "a", 1: "a"}), "a label for each chain"),
        (lambda run: sd.start("x", AB, 2, groups=np.zeros((2, 1))), "a label for each chain"),
        (lambda run: sd.start("x", AB, 2, groups=np.full(2, np.nan)), "a label for each chain"),
        (lambda run: sd.Rule(max_draws=10**400), "too large"),
        (lambda run: sd.Rule(self=1), "no setting 'self'"),
    ],
)
def test_an_argument_that_cannot_be_meant_is_refused(call, words):
    with pytest.raises(sd.InputError, match=words):
        call(sd.start("arguments", AB))


@pytest.mark.parametrize("case", ["stored", "deleted", "older monitor"])
def test_some_columns_can_be_read_alone(case, monkeypatch):
    names, values = ["a", "b[0, 1]", "c"], ar(draws=300, parameters=3)
    monkeypatch.setattr(m, "MOST_READ_VALUES", 200)
    if case == "older monitor":
        monkeypatch.setattr(m, "Read", partial(without_columns, m.Read))
    with sd.start("columns", names, keep=case != "deleted") as run:
        run.extend(values[:, :20], warmup=True)
        run.extend(values[:, 20:])
    run.wait(60)
    for asked, columns in (("c", [2]), (["c", "b[0,1]"], [2, 1]), (names[::-1], [2, 1, 0])):
        np.testing.assert_array_equal(run.draws(all=True, names=asked), values[:, 20:, columns])
        warmup = run.draws(chain=1, warmup=True, names=asked)
        np.testing.assert_array_equal(warmup, values[1:2, :20, columns])


def without_columns(read, columns, **fields):
    return read(**fields)


def test_spaces_after_commas_do_not_matter_in_a_filter():
    run = sd.start("filtered", ["b[0, 1]", "c[1,2]"])
    run.extend(ar(draws=100))
    for match, name in (("b[0,1]", "b[0, 1]"), ("b[*,1]", "b[0, 1]"), ("1, 2", "c[1,2]")):
        assert [row.name for row in run.parameters(match)] == [name]


def test_a_pushing_process_loads_nothing_heavy():
    script = """
import sys, streamdiag as sd
with sd.start("light", ["a"], 1) as run:
    run.chain(0).push([1.0])
print(sorted({"numba", "scipy", "rich", "typer", "textual", "pandas"} & set(sys.modules)))
"""
    done = run_python("-c", script)
    assert done.stdout == "[]\n", done.stderr


def test_the_length_that_blocks_a_run_is_the_one_that_is_shown():
    run, seen = sd.start("counted", ["a"], 1), 0
    for block in ar(chains=1, draws=60, parameters=1)[0].reshape(30, 2, 1):
        run.chain(0).extend(block)
        run.flush()
        status = run.observer.status(run.id)
        lengths = [each.value for each in status.blockers if each.condition == "min_draws"]
        assert lengths in ([], [status.draws])
        seen += len(lengths)
        if not seen:
            run.status()  # waits for the first figures
    assert seen
    run.stop()
