"""Each chain's latest draws, stuck and slow chains in warm-up, and chains' speeds."""

import time

import numpy as np
import pytest
from support import ar, eventually, shared, troubles

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.spec import DrawSpec
from streamdiag.monitor.speeds import Arrivals, Mark, compared_speeds
from streamdiag.tracking.latest_findings import ChainReader, Length

NAMES = ["lp__", "stepsize__", "n_leapfrog__", "treedepth__", "divergent__", "a", "b"]
LP, STEP, STEPS, DEPTH, DIVERGENT, A, B = range(7)


def nuts(draws=1000, seed=0):
    rng, values = np.random.default_rng(seed), ar(draws=draws, parameters=7, seed=seed)
    values[..., STEP] = rng.lognormal(-1, 0.6, (4, draws))
    values[..., DEPTH] = rng.integers(2, 5, (4, draws))
    values[..., STEPS] = 2 ** values[..., DEPTH] - 1
    values[..., DIVERGENT] = rng.random((4, draws)) < 0.02
    return values


def found(values, lengths, names=NAMES):
    def read(chain, warmup, draws, columns):
        assert draws.stop <= lengths[chain]
        return values[chain, draws.start : draws.stop : draws.step][:, columns]

    reader = ChainReader(DrawSpec(names=names, chains=len(values)), read)
    return [(f.kind, f.chains) for f in reader.findings([Length(n, 0) for n in lengths])]


@pytest.mark.parametrize("others", [256, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_a_slow_or_frozen_chain_is_named_by_256_draws(seed, others):
    lengths = [others, others, 256, others]
    assert found(nuts(seed=seed), lengths) == []
    for column, factor in ((STEP, 1 / 14), (STEPS, 14)):
        values = nuts(seed=seed)
        values[2, :, column] *= factor
        assert found(values, lengths) == [("slow_chain", [2])]
    values[2][:, [LP, A, B]] = 1.5  # one cause gives one finding
    assert found(values, lengths) == [("stuck", [2])]


def test_a_far_slower_chain_is_named_with_few_draws():
    values = nuts()
    values[1, :, STEP] /= 3000
    assert found(values, [1000, 40, 1000, 1000]) == [("slow_chain", [1])]


def test_adaptation_is_no_finding():
    early, late_metric = nuts(), nuts()
    early[:, :200, STEP] /= 500  # all begin so, and one has only begun
    late_metric[3, 150:250, STEP] /= 30  # until Stan's next estimate
    for length in range(32, 400, 7):
        assert found(early, [1000, length, 0, 1000]) == []
        assert found(late_metric, [length] * 4) == []


def test_clearing_one_chain_does_not_blame_the_next():
    values = nuts()
    values[:, :100, STEP] = [[0.005], [0.02], [0.1], [0.1]]
    values[3, 100:, STEP] = 0.5
    assert found(values, [64, 64, 64, 1000]) == []
    assert found(values[[0, 1, 3]], [64, 64, 1000]) == []


def test_real_stan_warm_up_is_no_finding():
    files = sorted(shared("corpus/stan-matrix-warmup").glob("*.csv"))
    tables = [[x for x in file.read_text().splitlines() if x[:1] not in "#"] for file in files]
    values = np.array([np.loadtxt(table[1:], delimiter=",") for table in tables])
    names, most = tables[0][0].split(","), min(values.shape[1], 500)
    for length in range(32, most, 4):
        assert found(values, [most, length, most, length // 2], names) == []


def test_an_untuned_proposal_stops_all_chains_and_is_not_blamed_on_one():
    values = ar(draws=1100)
    values[0] = 2.0
    assert found(values, [256] * 4, ["a", "b"]) == [("stuck", [0])]
    values[1:] = values[1:, :1]
    assert found(values, [256] * 4, ["a", "b"]) == []
    assert found(values, [1100] * 4, ["a", "b"]) == [("stuck", [0, 1, 2, 3])]


def test_a_chain_that_moves_in_one_of_many_parameters_is_not_stuck():
    values = ar(draws=256, parameters=100)
    values[0, :, np.arange(100) != 43] = 0
    assert found(values, [256] * 4, [f"x{n}" for n in range(100)]) == []


def arrivals(seconds_a_draw, *, start=0.0, every=0.1, until=60.0, draws=2000):
    made, seen = start + np.cumsum(np.broadcast_to(seconds_a_draw, draws)), Arrivals()
    for now in np.arange(start + every, until, every):
        if (total := int((made <= now).sum())) > (seen.latest[-1].total if seen.latest else 0):
            seen = seen.plus(Mark(now, total))
    return seen


def times_slower(*chains):
    speeds = [compared_speeds(chains, chain, 0.0) for chain in range(len(chains))]
    return [pair.others / pair.own if pair else 0 for pair in speeds]


@pytest.mark.parametrize("slow", [0.02, 0.2, 5.0])
def test_speed_is_measured_though_the_others_are_long_done(slow):
    done = arrivals(0.001, start=20)  # after compiling
    *others, last = times_slower(done, done, done, arrivals(slow, start=20, until=50))
    assert max(others) < 2
    assert 10 < last < 1.3 * slow / 0.001


@pytest.mark.parametrize("until", [8, 15, 25, 33, 45, 70])
def test_queues_batches_pauses_and_a_slow_start_are_no_slowness(until):
    adapting = np.where(np.arange(2000) < 100, 0.1, 0.001)
    paused = np.where(np.arange(2000) == 300, 30, 0.01)
    for chains in (
        [{"seconds_a_draw": adapting, "start": start} for start in (0, 0, 0, 20)],
        [{"seconds_a_draw": 0.01, "start": start} for start in (0, 20, 40, 60)],
        [{"seconds_a_draw": 0.01, "every": every} for every in (20, 10, 10, 0.1)],
        [{"seconds_a_draw": pace} for pace in (0.01, 0.01, 0.01, paused)],
        [{"seconds_a_draw": pace} for pace in (0.001, 0.05, 0.051, 0.052)],
    ):
        assert max(times_slower(*(arrivals(**each, until=until) for each in chains))) < 3


def test_a_backlog_is_no_speed():
    caught_up = Arrivals().plus(Mark(0.1, 900)).plus(Mark(0.3, 5000))
    streaming = arrivals(np.where(np.arange(2000) < 500, 0, 0.05), until=20)
    assert times_slower(caught_up, caught_up, streaming)[2] == 1


def test_status_has_each_chains_own_latest_figures():
    values, lengths = nuts(), [(1000, 300), (1000, 0), (60, 0), (0, 0)]
    with sd.start("uneven", NAMES) as run:
        for chain, (warmup, draws) in enumerate(lengths[:3]):
            run.chain(chain).extend(values[chain, :warmup], warmup=True)
            run.chain(chain).extend(values[3, :draws])
        chains = run.status().chains
        traces = Observer().warmup(run.id, points=100)
    latest = values[3, 172:300], values[1, 872:], values[2, 30:60]
    for chain, rows in zip(chains, latest, strict=False):
        assert chain.step_size == pytest.approx(np.median(rows[:, STEP]))
        means = chain.log_density, chain.steps, chain.tree_depth
        assert means == pytest.approx(rows[:, [LP, STEPS, DEPTH]].mean(axis=0))
        assert chain.warmup_divergences == values[chain.chain, : chain.warmup, DIVERGENT].sum()
        assert chain.divergences == values[3, : chain.draws, DIVERGENT].sum()
    assert chains[3].step_size is None
    assert traces.traces["lp__"][2:] == [values[2, :60:10, LP].tolist(), []]


def test_each_cause_is_one_event_through_a_restart_and_the_end_of_warm_up(serve):
    monitor, values = serve(), nuts(1400)
    values[..., DIVERGENT] = 0
    values[1, :, STEP] /= 100
    values[2, :900, [LP, A, B]] = 1.5
    with sd.start("once", NAMES, rule=sd.Rule(auto_stop=False)) as run:
        run.extend(values[:, :256], warmup=True)
        eventually(
            lambda: troubles(run.events(), "kind", "chain") == [("stuck", 2), ("slow_chain", 1)]
        )
        monitor.kill()
        monitor.start()
        run.extend(values[:, 256:400], warmup=True)
        assert [f.kind for f in run.status().findings] == ["stuck", "slow_chain"]
        run.extend(values[:, 400:900])
        assert [f.kind for f in run.status().findings] == ["stuck", "slow_chain"]
        assert troubles(run.events(), "kind", "chain") == [("stuck", 2), ("slow_chain", 1)]


def test_a_finding_is_withdrawn_and_speed_is_in_no_verdict():
    values = ar(draws=4000)
    with sd.start("late", ["a", "b"]) as run:
        for chain in range(3):
            run.chain(chain).extend(values[chain, :2000], warmup=True)
        for draw in values[3, :256]:
            run.chain(3).push(draw, warmup=True)
            time.sleep(0.04)
            if findings := Observer().status(run.id).findings:
                break
        assert [(f.kind, f.chains) for f in findings] == [("slow_chain", [3])]
        assert "draws a second" in findings[0].message
        eventually(lambda: troubles(run.events(), "kind", "chain") == [("slow_chain", 3)])
        for chain in range(4):
            run.chain(chain).extend(values[chain, 2000:])
    assert run.wait().findings == run.status().findings == []
