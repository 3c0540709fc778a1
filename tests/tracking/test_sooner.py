"""A stop before 1,024 draws, where the end of warm-up passes with them."""

import arviz as az
import numpy as np
import pytest
from support import ar

import streamdiag as sd

WARMUP = 1000


def chains(phi=0.0, seed=0, count=4):
    return ar(phi, count, WARMUP + 1500, 2, seed)


def replay(values, rule=None, warmup=WARMUP, **options):
    early = values[:, WARMUP - warmup : WARMUP]
    return sd.replay(values[:, WARMUP:], rule, warmup=early, **options)


@pytest.mark.parametrize("seed", range(8))
def test_arviz_confirms_the_kept_draws_and_the_stretch(seed):
    values = chains(0.07 * seed, seed)
    verdict = replay(values)
    assert (verdict.status, verdict.burn_in) == ("converged", 0)
    assert 256 <= verdict.draws < 1024
    end = WARMUP + verdict.draws
    for first in (WARMUP, end - 1024):
        for column in values[:, first:end].transpose(2, 0, 1):
            assert az.rhat(column) <= 1.01
            assert min(az.ess(column), az.ess(column, method="tail", prob=(0.05, 0.95))) >= 400


def test_a_short_warm_up_counts_for_its_length():
    assert 1024 - 300 <= replay(chains(), warmup=300).draws < 1024
    assert replay(chains(), warmup=0).draws == sd.replay(chains()[:, WARMUP:]).draws == 1024
    uneven = [*chains()[:3, :WARMUP], chains()[3, 700:WARMUP]]
    assert sd.replay(chains()[:, WARMUP:], warmup=uneven) == replay(chains(), warmup=300)


def test_a_given_min_draws_counts_only_draws_after_warm_up():
    for least in (512, 1024):
        assert replay(chains(), sd.Rule(min_draws=least)).draws == least
    assert replay(chains(), sd.Rule().changed(min_draws=1024)).draws == 1024
    assert replay(chains(), sd.Rule().changed(ess=300)).draws < 512
    assert 500 <= replay(chains(), sd.Rule(min_draws=1500, count_warmup=True)).draws < 1024


@pytest.mark.parametrize("fault", [5.0, np.nan, np.inf])
def test_the_stop_waits_until_a_fault_in_warm_up_has_left_the_stretch(fault):
    values = chains()
    values[1, :600, 0] += fault
    verdict = replay(values)
    assert verdict.status == "converged"
    assert 1024 - 410 <= verdict.draws < 1024


def test_a_drift_that_the_kept_draws_hide_is_seen_with_warm_up():
    hidden = seen = 0
    for seed in range(10):
        values = chains(0.5, seed) + np.arange(2500)[:, None] / 2000
        hidden += sd.replay(values[:, WARMUP:], sd.Rule(min_draws=256)).passed
        seen += not replay(values).passed
    assert (hidden >= 8, seen) == (True, 10)


def test_divergences_count_only_after_warm_up():
    values, names = np.dstack([chains(), np.zeros((4, 2500))]), ["a", "b", "divergent__"]
    values[:, :WARMUP:10, 2] = 1
    assert replay(values, sd.Rule(max_divergences=0), names=names) == replay(chains())
    values[2, WARMUP + 100, 2] = 1
    verdict = replay(values, names=names)
    assert (verdict.status, verdict.draws, verdict.findings[0].value) == ("suspect", 1024, 1)


@pytest.mark.parametrize("count", [1, 2, 4, 16])
def test_enough_draws_are_seen_to_catch_rare_divergences(count):
    values = np.dstack([chains(count=count), np.zeros((count, 2500))])
    verdict = replay(values, names=["a", "b", "divergent__"])
    assert 0.995 ** (count * verdict.draws) < 0.01


def test_a_budget_under_the_minimum_can_pass_at_its_last_draw():
    assert replay(chains(), sd.Rule(max_draws=300), warmup=724).status == "converged"
    verdict = replay(chains(), sd.Rule(max_draws=300), warmup=723)
    assert (verdict.status, verdict.blockers[0].condition) == ("out_of_budget", "min_draws")


@pytest.mark.parametrize("shape", [(3, 100, 2), (4, 100, 3), (100, 2), (4, 100, 2, 1)])
def test_warm_up_of_another_shape_is_refused(shape):
    with pytest.raises(sd.InputError, match=r"Give it as \(4, draws, 2\)"):
        sd.replay(chains(), warmup=np.zeros(shape))


def test_a_live_run_stops_where_replay_does_and_returns_no_warm_up():
    values = chains(0.3)
    run = sd.start("easy", ["x[0]", "x[1]"])
    run.extend(values[:, :WARMUP], warmup=True)
    run.extend(values[:, WARMUP:])
    assert (verdict := run.wait(60)) == replay(values)
    assert np.array_equal(run.draws(), values[:, WARMUP : WARMUP + verdict.draws])
    assert all(condition.met for condition in run.status().conditions)
    assert sd.summary(run).judgement.status == "converged"


def test_the_status_counts_warm_up_in_what_is_still_needed():
    run = sd.start("waiting", ["a", "b"])
    run.extend(chains()[:, :500], warmup=True)
    run.extend(chains()[:, 500:600])
    assert run.status().conditions[0].target == 524
    run.stop()
