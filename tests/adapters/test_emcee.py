import signal
import subprocess
import time

import numpy as np
import pytest
from adapters.confirming import ENDLESS, at_least, ctrl_c, kept, once_sampling
from support import COMMAND, eventually, need_module

import streamdiag as sd

emcee = need_module("emcee")
az = need_module("arviz")
sample = sd.adapters.emcee.sample
MEAN = np.array([1.0, -2.0])
WALKERS = 12


def normal(points):
    return -0.5 * ((points - MEAN) ** 2).sum(axis=-1)


def ensembles(count, density=normal, **options):
    options.setdefault("vectorize", True)
    samplers = [emcee.EnsembleSampler(WALKERS, 2, density, **options) for _ in range(count)]
    return samplers, np.random.default_rng(0).normal(0, 3, (count, WALKERS, 2))


def walkers(samplers):
    return np.concatenate([sampler.get_chain().swapaxes(0, 1) for sampler in samplers])


def test_ensembles_stop_where_arviz_confirms_the_rule(capsys):
    results, verdict = sample(*ensembles(3), name="three", seed=1)
    draws = walkers(results)
    assert verdict.status == "converged"
    assert "50 autocorrelation times. That is an ESS of 1,800." in capsys.readouterr().err
    assert draws.shape == (3 * WALKERS, kept(verdict), 2)
    np.testing.assert_array_equal(sd.open("three").draws()[..., :2], draws)
    assert [*sd.open("three").names[:2]] == list(az.summary(az.from_emcee(results[0])).index)
    for column, truth in enumerate(MEAN):
        centres = draws[..., column].reshape(3, WALKERS, -1).mean(axis=1)
        assert abs(centres.mean() - truth) < 4 * az.mcse(centres, method="mean")
        series = draws[..., column]
        if at_least("arviz", 1):
            assert az.rhat_nested(series, superchain_ids=np.repeat(range(3), WALKERS)) <= 1.01
        assert az.ess(series, method="bulk") >= 400
        assert az.ess(series, method="tail", prob=(0.05, 0.95)) >= 400


def test_ensembles_in_different_modes_never_converge():
    def two_modes(points):
        return np.logaddexp(normal(points - 30), normal(points + 30))

    samplers, starts = ensembles(2, two_modes)
    starts = starts / 3 + np.array([30, -30])[:, None, None]
    results, verdict = sample(samplers, starts, rule=sd.Rule(max_draws=6000), seed=1)
    assert (verdict.status, verdict.findings[0].kind) == ("failed", "separate_modes")
    assert "rhat" in {blocker.condition for blocker in verdict.blockers}
    # Each alone looks fine, so it is the comparison that holds them back.
    assert sd.replay(walkers(results[:1]), groups=[0] * WALKERS).status == "converged"


def test_a_lone_ensemble_gives_the_bare_samplers_steps_blobs_and_all():
    def density(named):
        point = np.array([named["a"], named["b"][0]])
        return normal(point), point.sum(), "label"

    def made():
        np.random.seed(3)
        names, kinds = {"a": 0, "b": [1]}, [("total", float), ("tag", object)]
        [sampler], [start] = ensembles(
            1, density, vectorize=False, parameter_names=names, blobs_dtype=kinds
        )
        return sampler, start

    result, verdict = sample(*made(), name="lone", warmup=30, thin_by=2)
    bare, start = made()
    bare.run_mcmc(start, 30 + verdict.draws, thin_by=2)
    assert verdict.status == "converged"
    for values in ("chain", "log_prob", "blobs"):
        expected = bare.get_value(values, discard=30 + verdict.burn_in)
        np.testing.assert_array_equal(result.get_value(values), expected)
    assert kept(verdict) > 50 * result.get_autocorr_time(tol=0).max() * 0.8
    assert result.acceptance_fraction.mean() == pytest.approx(bare.acceptance_fraction.mean(), 0.05)
    assert sd.open("lone").names == ("a", "b[0]", "lp__")
    assert sd.open("lone").draws(warmup=True).shape[1] == 30
    result.run_mcmc(None, 5)
    assert result.iteration == kept(verdict) + 5


def test_ensembles_made_from_one_global_state_get_their_own_random_numbers():
    def run():
        np.random.seed(0)
        samplers, starts = ensembles(2)
        return walkers(sample(samplers, [starts[0]] * 2, nsteps=100)[0])

    draws = run()
    assert not np.allclose(draws[:WALKERS], draws[WALKERS:])
    np.testing.assert_array_equal(run(), draws)


def test_a_file_backend_keeps_what_it_held(tmp_path):
    need_module("h5py")
    [sampler], [start] = ensembles(1, backend=emcee.backends.HDFBackend(tmp_path / "steps.h5"))
    sampler.run_mcmc(start, 20)
    earlier = sampler.get_chain()
    result, verdict = sample(sampler, None, nsteps=50)
    assert (verdict.status, verdict.draws) == ("out_of_budget", 50)
    np.testing.assert_array_equal(sampler.get_chain(), [*earlier, *result.get_chain()])


@pytest.mark.parametrize("how", [ctrl_c, lambda: sd.open("halted").stop()])
def test_a_person_stops_it_and_gets_the_draws(how, home):
    with once_sampling("halted", how):
        results, verdict = sample(*ensembles(2), rule=ENDLESS, name="halted")
    assert verdict.status == "stopped"
    assert walkers(results).shape[1] == verdict.draws >= 50


def test_ctrl_c_in_warm_up_is_an_ordinary_interrupt():
    with once_sampling("early", warmup=True), pytest.raises(KeyboardInterrupt):
        sample(*ensembles(1), name="early", warmup=10**9)
    assert sd.open("early").verdict.status == "stopped"


def test_a_second_ctrl_c_leaves_a_draw_that_hangs():
    calls = iter(range(10**9))

    def hanging(points):
        if next(calls) == 500:
            ctrl_c()
            time.sleep(0.01)
            ctrl_c()
            time.sleep(600)
        return normal(points)

    results, verdict = sample(*ensembles(2, hanging), rule=ENDLESS)
    assert verdict.status == "stopped"
    assert walkers(results).shape[1] == verdict.draws > 100


def test_max_time_ends_it():
    results, verdict = sample(*ensembles(2), rule=ENDLESS.changed(max_time=1))
    assert verdict.status == "out_of_budget"
    assert walkers(results).shape[1] == verdict.draws
    with pytest.raises(sd.StreamdiagError, match="shorten the warm-up"):
        sample(*ensembles(1), rule=sd.Rule(max_time=0.3), warmup=10**9)


def test_a_monitor_that_dies_costs_neither_result_nor_verdict(home, monkeypatch):
    monkeypatch.setattr("streamdiag.client.sender._CLOSE_SECONDS", 1.0)
    rule = sd.Rule(min_draws=4000, max_draws=6000)
    with subprocess.Popen([*COMMAND, "serve"]) as server:
        try:
            file = home / "monitor.json"
            eventually(file.exists)
            expected, verdict = sample(*ensembles(2), rule=rule, seed=5, monitor=file)
            with (
                once_sampling("orphan", lambda: server.send_signal(signal.SIGKILL)),
                pytest.warns(RuntimeWarning, match="judged in this process"),
            ):
                results, own = sample(*ensembles(2), rule=rule, seed=5, name="orphan", monitor=file)
        finally:
            server.kill()
    assert own == verdict
    assert own.status == "converged"
    np.testing.assert_array_equal(walkers(results), walkers(expected))


# The run is stopped first, so the adapter may or may not hear the verdict before it goes.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_removed_run_still_returns_the_draws():
    remove = [*COMMAND, "rm", "--force", "removed"]
    with once_sampling("removed", lambda: subprocess.run(remove, check=True)):
        results, verdict = sample(*ensembles(2), rule=ENDLESS, name="removed")
    assert verdict.status == "stopped"
    assert walkers(results).shape[1] == verdict.draws


def test_the_models_own_error_is_raised_and_the_run_keeps_its_draws():
    calls = iter(range(10**9))
    with pytest.raises(ValueError, match="NaN"):
        sample(*ensembles(1, lambda x: normal(x) * [1, np.nan][next(calls) > 200]), name="broken")
    assert sd.open("broken").wait(60).status == "failed"
    assert sd.open("broken").verdict.draws >= 99


def test_bad_arguments_name_a_remedy():
    samplers, starts = ensembles(2)
    wider = emcee.EnsembleSampler(WALKERS + 2, 2, normal)
    for arguments, options, remedy in [
        ((samplers, starts[:1]), {}, "initial state for each"),
        (([samplers[0]] * 2, starts), {}, "its own sampler"),
        (([samplers[0], wider], starts), {}, "one size"),
        ((normal, starts), {}, "EnsembleSampler"),
        ((samplers, starts), {"names": ["a"]}, "Give 2"),
        ((samplers, starts), {"store": False}, "stored steps"),
        ((samplers, starts), {"warmup": 0.5}, "whole number"),
        ((samplers, starts), {"seed": -1}, "seed is -1"),
        ((samplers, starts), {"rule": {"ess": 1}}, "Give a Rule"),
    ]:
        with pytest.raises(sd.InputError, match=remedy):
            sample(*arguments, **options)
