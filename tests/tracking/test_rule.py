"""Verdicts of `replay`, on healthy draws and on inputs that trip diagnostics tools."""

import arviz as az
import numpy as np
import pytest
from support import ar, troubles

import streamdiag as sd
from streamdiag.model.spec import RunSpec
from streamdiag.tracking.running_stats import ArraySource
from streamdiag.tracking.tracker import Tracker


def conditions(verdict):
    return {blocker.condition for blocker in verdict.blockers}


def tracked(values, names=None, **rule):
    chains, draws, columns = values.shape
    names = names or [f"x[{i}]" for i in range(columns)]
    spec = RunSpec(name="t", names=names, chains=chains, rule=sd.Rule(**rule))
    tracker = Tracker(spec, ArraySource(values))
    while tracker.step([draws] * chains, [draws]):
        pass
    return tracker


@pytest.mark.parametrize("seed", range(12))
def test_arviz_confirms_every_stop(seed):
    rng = np.random.default_rng(seed)
    values = np.exp(ar(rng.uniform(0, 0.95), rng.integers(2, 6), 30_000, 3, seed))
    values[:, :300] += rng.choice([0, 40]) * np.linspace(1, 0, 300)[:, None]
    rule = sd.Rule(rhat=rng.choice([1.005, 1.01]), ess=rng.choice([400, 1000]), mcse=0.04)
    verdict = sd.replay(values, rule=rule)
    assert (verdict.status, verdict.blockers) == ("converged", [])
    for column in values[:, verdict.burn_in : verdict.draws].transpose(2, 0, 1):
        assert az.rhat(column) <= rule.rhat
        assert az.ess(column, method="bulk") >= rule.ess
        assert az.ess(column, method="tail", prob=(0.05, 0.95)) >= rule.ess
        assert az.mcse(column) <= 0.04 * column.std(ddof=1)


def test_a_transient_is_dropped_and_announced():
    values = ar(draws=8000) + 10 * np.clip(1 - np.arange(8000) / 600, 0, None)[:, None]
    tracker = tracked(values)
    assert tracker.verdict.status == "converged"
    assert tracker.verdict.burn_in >= 550
    assert [event.type for event in tracker.events] == ["transient_ended", "converged"]


@pytest.mark.parametrize(
    "defect",
    [
        lambda x, t: x + 5 * np.arange(4)[:, None],
        lambda x, t: x + t / 1000,
        lambda x, t: x * (1 + t / 500),
        lambda x, t: x * np.array([[0.5], [1], [1], [1]]),
        lambda x, t: x.cumsum(axis=1),
    ],
)
def test_defects_never_converge_and_are_named(defect):
    values = ar(draws=6000, parameters=3)
    values[..., 1] = defect(values[..., 1], np.arange(6000))
    verdict = sd.replay(values, names=["a", "bad", "c"])
    assert (verdict.status, verdict.burn_in, verdict.draws) == ("ended", 0, 6000)
    assert verdict.blockers[0].parameter == "bad"
    assert None not in (verdict.blockers[0].value, verdict.blockers[0].target)


@pytest.mark.parametrize("column", [0.1, 1 + np.finfo(float).eps * np.round(ar()[..., 0])])
def test_a_fixed_column_is_named_and_blocks_only_if_asked_for(column):
    values = ar()
    values[..., 1] = column
    verdict = sd.replay(values, names=["a", "c"])
    assert (verdict.status, verdict.fixed) == ("converged", ["c"])
    assert sd.replay(values, sd.Rule(only="*"), names=["a", "c"]).status == "converged"
    assert conditions(sd.replay(values, sd.Rule(only=["a", "c"]), names=["a", "c"])) == {"fixed"}


def test_a_stuck_chain_is_named_and_fails_after_three_doublings():
    values = ar(draws=10_000)
    values[2] = values[2, 0]
    tracker = tracked(values, min_draws=1024)
    assert (tracker.verdict.status, tracker.verdict.draws) == ("failed", 8192)
    assert troubles(tracker.events, "kind", "chain") == [("stuck", 2)]
    assert (tracker.verdict.blockers[0].condition, tracker.verdict.blockers[0].chain) == (
        "stuck",
        2,
    )


def test_chains_that_never_move_never_converge():
    assert sd.replay(np.ones((4, 9000, 2))).status == "failed"


@pytest.mark.parametrize("columns", [2, 40])
def test_a_duplicate_chain_is_named_even_if_it_began_elsewhere(columns):
    values = ar(draws=10_000, parameters=columns)
    values[3, 50:] = values[1, 50:]
    tracker = tracked(values)
    assert tracker.verdict.status == "failed"
    assert troubles(tracker.events, "kind", "chain") == [("duplicate", 3)]


def test_chains_that_share_only_some_columns_are_no_duplicates():
    values = ar(draws=4000, parameters=20)
    values[..., :18] = 3.0
    assert troubles(tracked(values).events, "kind", "chain") == []


def test_a_rare_event_is_not_stuck_and_is_named():
    values = ar(draws=4000)
    values[..., 1] = 0
    values[[0, 1, 2, 0], [100, 300, 450, 600], 1] = 1
    tracker = tracked(values, ["a", "event"])
    assert (tracker.verdict.status, tracker.verdict.rare) == ("converged", ["event"])
    assert troubles(tracker.events, "kind", "chain") == []


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_non_finite_value_blocks_its_parameter_alone(bad):
    values = ar(draws=3000)
    values[2, 77, 1] = bad
    tracker = tracked(values, ["a", "b"])
    (blocker,) = [b for b in tracker.verdict.blockers if b.parameter == "b"]
    assert tracker.verdict.status == "ended"
    assert all(words in blocker.message for words in ("chain 2", "draw 77", "ignore='b'"))
    assert troubles(tracker.events, "kind", "chain") == [("non_finite", 2)]
    assert sd.replay(values, sd.Rule(ignore="b"), names=["a", "b"]).status == "converged"


def test_a_start_at_zero_density_is_dropped():
    values = ar(draws=3000)
    values[1, :5, 0] = -np.inf
    verdict = sd.replay(values, names=["lp__", "b"])
    assert verdict.status == "converged"
    assert verdict.burn_in >= 5


def test_a_column_of_nan_is_listed_and_does_not_block():
    values = ar()
    values[..., 0] = np.nan
    verdict = sd.replay(values, names=["gap", "b"])
    assert (verdict.status, verdict.undefined) == ("converged", ["gap"])
    assert sd.replay(values[..., :1]).status == "ended"


def test_binary_and_antithetic_draws_converge():
    values = np.concatenate([ar(0.0, 8, 3000, 1) < -1.28, ar(-0.9, 8, 3000, 1, seed=1)], axis=2)
    assert sd.replay(values).status == "converged"


@pytest.mark.parametrize(("scale", "offset"), [(1e-170, 0), (1e-100, 0), (1e160, 0), (1, 1e9)])
def test_units_do_not_change_the_verdict(scale, offset):
    values = ar(0.9, draws=8000) + 30 * 0.9 ** np.arange(8000)[:, None]
    assert sd.replay(values * scale + offset) == sd.replay(values)


def test_chains_of_unequal_length_are_judged_on_the_common_draws():
    values = ar(draws=10_000)
    verdict = sd.replay([values[0, :100], values[1, :1000], values[2]])
    assert (verdict.status, verdict.draws) == ("ended", 100)
    assert "draws 0 to 100" in str(verdict)


@pytest.mark.parametrize("draws", [*range(13), 31, 32, 33, 496])
def test_short_runs_end_without_passing(draws):
    verdict = sd.replay(ar(0.0, draws=draws))
    assert (verdict.status, verdict.draws) == ("ended", draws)
    assert "min_draws" in conditions(verdict)


def test_a_stricter_rule_judges_afresh():
    values = ar(draws=3000)
    assert sd.replay(values).status == "converged"
    assert "ess_bulk" in conditions(sd.replay(values, sd.Rule(ess=50_000)))


@pytest.mark.parametrize("setting", [{"psrf": 1.000001}, {"geweke": 0.01}, {"mcse": 0.001}])
def test_extra_thresholds_block(setting):
    assert set(setting) <= conditions(sd.replay(ar(), sd.Rule(**setting)))


def test_the_budget_ends_a_run_on_exactly_its_draws():
    verdict = sd.replay(ar(0.995, draws=5000), sd.Rule(max_draws=1501))
    assert (verdict.status, verdict.burn_in, verdict.draws) == ("out_of_budget", 0, 1501)


def with_divergences(at):
    values = ar(draws=4000, parameters=3)
    values[..., 2] = 0
    values[1, at, 2] = 1
    return values


def test_divergences_make_a_run_suspect_or_fail_it():
    values, names = with_divergences([10, 20, 200]), ["a", "b", "divergent__"]
    verdict = sd.replay(values, names=names)
    assert (verdict.status, verdict.blockers[0].value) == ("suspect", 3)
    failed = sd.replay(values, sd.Rule(max_divergences=2), names=names)
    assert (failed.status, failed.draws) == ("failed", 208)


def test_divergences_go_with_a_transient_but_not_with_an_excursion():
    names = ["a", "b", "divergent__"]
    transient, excursion = with_divergences([10, 20]), with_divergences([110, 120])
    transient[:, :60, 0] += np.linspace(30, 0, 60)
    excursion[1, 100:200, 0] -= 4
    assert sd.replay(transient, names=names).status == "converged"
    verdict = sd.replay(excursion, names=names)
    assert verdict.burn_in >= 200
    assert verdict.status == "suspect"


def test_low_ebfmi_makes_a_run_suspect():
    values = np.concatenate([ar(draws=4000), ar(0.95, draws=4000, parameters=1)], axis=2)
    verdict = sd.replay(values, names=["a", "b", "energy__"])
    assert (verdict.status, conditions(verdict)) == ("suspect", {"ebfmi"})


def test_without_auto_stop_convergence_comes_and_goes():
    values = ar(draws=4000)
    values[0, 2500:] += 4
    tracker = tracked(values, auto_stop=False)
    assert (tracker.verdict.status, tracker.verdict.draws) == ("ended", 4000)
    types = [event.type for event in tracker.events if event.type != "trouble"]
    assert types == ["converged", "convergence_lost"]


@pytest.mark.parametrize(("phi", "parameters"), [(0.0, 1), (0.5, 10), (0.9, 3)])
def test_healthy_sequential_runs_converge(phi, parameters):
    runs = (ar(phi, 4, 16_000, parameters, seed) for seed in range(40))
    assert sum(sd.replay(run, sequential=True).status == "converged" for run in runs) >= 38


def test_groups_are_judged_against_each_other():
    values, groups = ar(0.8, 16, 4000), [0] * 8 + [1] * 8
    assert sd.replay(values, groups=groups).status == "converged"
    values[8:] += 1
    assert "rhat" in conditions(sd.replay(values, groups=groups))


def test_walkers_that_move_as_one_do_not_multiply_the_ess():
    values = np.repeat(ar(0.9, 2, 20_000, 1), 16, axis=0) + 0.01 * ar(0.0, 32, 20_000, 1)
    verdict = sd.replay(values, groups=np.repeat([0, 1], 16))
    assert az.ess(values[::16, verdict.burn_in : verdict.draws, 0]) > 300


def test_a_lone_group_needs_its_walkers_to_mix():
    values = ar(0.5, 512, 1200, 1)
    values[::2] += 6
    assert sd.replay(values, groups=[0] * 512).status == "ended"


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("beta", [0, 1]),
        ("beta[1]", [0]),
        ("beta*", [0, 1, 2]),
        ("beta[*]", [0, 1]),
        ("*", [0, 1, 2, 3]),
    ],
)
def test_patterns_match_as_typed(only, expected):
    names = ["beta[1]", "beta[2]", "beta1", "lp__", "energy__"]
    spec = RunSpec(name="t", names=names, chains=2, rule=sd.Rule(only=only))
    assert spec.watched.tolist() == expected


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sd.Rule(rhat=0.99), "rhat=0.99"),
        (lambda: sd.Rule(ess=float("nan")), "ess=nan"),
        (lambda: sd.Rule(r_hat=1.1), "Choose from rhat"),
        (lambda: sd.Rule(max_time="soon"), "90m"),
        (lambda: sd.replay(ar(), sd.Rule(only="nu")), "matches no parameter"),
        (lambda: sd.replay(ar(), sd.Rule(ignore="*")), "No parameter is left"),
        (lambda: sd.replay(ar(), sd.Rule(max_divergences=1)), "divergent__"),
        (lambda: sd.replay(ar(chains=1), sd.Rule(psrf=1.1)), "psrf compares chains"),
        (lambda: sd.replay(ar(), {"ess": 10}), "Give a Rule"),
        (lambda: sd.replay(ar(), names=["a", "a"]), "More than one column is named a"),
        (lambda: sd.replay(ar(), names=["a"]), "one name for each"),
        (lambda: sd.replay(ar()[0]), r"draws\[None\]"),
        (lambda: sd.replay([[["a"]]]), "real numbers"),
        (lambda: sd.replay(ar(), groups=[0, 0, 0, 1]), "one size"),
    ],
)
def test_mistakes_say_what_to_change(call, words):
    with pytest.raises(sd.InputError, match=words):
        call()
