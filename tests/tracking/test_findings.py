"""Findings and give-ups, on draws whose fault is known by construction."""

import numpy as np
import pytest
from support import ar, troubles

import streamdiag as sd
from streamdiag.model.names import folded
from streamdiag.model.spec import INTERFACE, DrawSpec
from streamdiag.stats.pareto import pareto_k
from streamdiag.tracking.progress import running_figures
from streamdiag.tracking.running_stats import ArraySource
from streamdiag.tracking.tracker import Tracker, TrackerState

BUDGET = sd.Rule(max_draws=100_000)
SEEDS = range(4)


def normal(seed, names="ab", phi=0.5, chains=4, draws=4096):
    """Standard normal parameters, and their log density."""
    values = ar(phi, chains, draws, len(names), seed)
    run = {name: values[..., place].copy() for place, name in enumerate(names)}
    return run | {"lp__": -(values**2).sum(axis=2) / 2}


def walk(seed, chains=4, draws=16_384):
    return np.random.default_rng([seed, 1]).standard_normal((chains, draws)).cumsum(axis=1)


def visit(seed, who, when, height=0.0, gap=10, **shape):
    """Some chains spend some draws in another mode; without a `height` there is no density."""
    run = normal(seed, **shape)
    run["a"][who, when] += gap
    if height is None:
        del run["lp__"]
    else:
        run["lp__"][who, when] += height
    return run


def swapped(seed, is_swapped):
    run = normal(seed, ["mu[1]", "mu[2]", "sigma"])
    low, high = run["mu[1]"], run["mu[2]"] + 8
    return run | {
        "mu[1]": np.where(is_swapped, high, low),
        "mu[2]": np.where(is_swapped, low, high),
    }


def ridge(seed):
    run = normal(seed, "ac", draws=16_384)
    return run | {"a": run["a"] + walk(seed), "b": run["a"] - walk(seed)}


def funnel(seed, names="ab"):
    log_tau = ar(0.97, 4, 4096, 1, seed + 100)[..., 0]
    chance = 1 / (1 + np.exp(4 * (log_tau + 1.9)))
    flags = np.random.default_rng(seed).random(chance.shape) < chance
    return normal(seed, names) | {"tau": np.exp(log_tau), "divergent__": flags * 1.0}


def stacked(run):
    return np.stack([*run.values()], axis=-1), [*run]


def replay(run, rule=BUDGET, **options):
    values, names = stacked(run)
    return sd.replay(values, rule, names=names, **options)


def summary(run, draws=None, **options):
    values, names = stacked(run)
    return sd.summary(values[:, :draws], names, **options)


def tracker_of(run, rule=BUDGET, **options):
    values, names = stacked(run)
    spec = DrawSpec(names=names, chains=len(values), rule=rule)
    return Tracker(spec, ArraySource(values), **options)


def advance(tracker, draws, closed=()):
    while tracker.step([draws] * tracker.spec.chains, closed):
        pass
    return tracker


def named(result):
    return [(finding.kind, finding.parameters, finding.chains) for finding in result.findings]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_trapped_chain_is_named_and_given_up(seed):
    verdict = replay(visit(seed, 2, slice(None), -40))
    assert (verdict.status, verdict.draws) == ("failed", 2048)
    assert named(verdict) == [("separate_modes", ["a"], [2])]
    (finding,) = verdict.findings
    assert finding.message.startswith("Chain 2 sits apart from chains 0, 1 and 3 in a (")
    assert finding.message.endswith("at a log density 40 lower.")
    assert "trapped" in finding.remedy
    assert str(verdict).splitlines()[1].strip() == str(finding)


def test_equal_modes_are_no_trap_and_a_higher_one_traps_the_others():
    (equal,) = replay(visit(0, slice(2), slice(None))).findings
    assert "about the same log density" in equal.message
    assert "trapped" not in equal.remedy
    (higher,) = replay(visit(0, 1, slice(None), 30)).findings
    assert (higher.chains, higher.remedy[:22]) == ([1], "The others are trapped")


@pytest.mark.parametrize(("name", "factor"), [("deviance", -2), ("posterior", 1), ("LnL", 1)])
def test_other_programs_log_densities_are_read(name, factor):
    def renamed(run):
        return {"a": run["a"], "b": run["b"], name: factor * run["lp__"]}

    assert "40 lower" in replay(renamed(visit(0, 2, slice(None), -40))).findings[0].message
    assert replay(renamed(visit(0, 1, slice(700), -30))).status == "converged"
    assert named(replay(renamed(visit(0, 1, slice(700), 5)))) == [("lost_mode", ["a"], [1])]


@pytest.mark.parametrize("seed", SEEDS)
def test_labels_swapped_between_chains_are_one_finding(seed):
    run = swapped(seed, np.array([[False], [True], [False], [False]]))
    run["weight"] = normal(seed + 50)["a"] + np.array([[0], [6], [0], [0]])
    verdict = replay(run)
    assert (verdict.status, verdict.draws) == ("failed", 2048)
    assert named(verdict) == [("label_switching", ["mu[1]", "mu[2]"], [1])]
    assert "mu[1..2]" in verdict.findings[0].message


@pytest.mark.parametrize("seed", SEEDS)
def test_labels_that_switch_within_chains_are_named_but_not_given_up(seed):
    jumps = np.random.default_rng(seed).random((4, 4096)) < 0.002
    verdict = replay(swapped(seed, np.logical_xor.accumulate(jumps, axis=1)))
    assert verdict.status == "ended"
    assert named(verdict) == [("label_switching", ["mu[1]", "mu[2]"], [])]


def test_a_vector_that_sorting_does_not_mend_has_separate_modes():
    run = normal(0, [f"loading[{index}]" for index in range(1, 9)])
    signs = np.array([[1], [1], [-1], [1]])
    run |= {name: (values + 5) * signs for name, values in run.items() if name != "lp__"}
    (finding,) = replay(run).findings
    assert (finding.kind, finding.chains) == ("separate_modes", [2])
    assert " in loading[1..8] " in finding.message


@pytest.mark.parametrize("seed", SEEDS)
def test_a_ridge_names_both_parameters(seed):
    verdict = replay(ridge(seed))
    assert verdict.status == "failed"
    assert [(kind, sorted(names)) for kind, names, _ in named(verdict)] == [
        ("unidentified", ["a", "b"])
    ]
    assert "move together (correlation -" in verdict.findings[0].message


@pytest.mark.parametrize("transform", [lambda x: x * 1e200, lambda x: np.exp(x / 10)])
def test_a_walk_is_found_on_any_scale(transform):
    verdict = replay(normal(0, draws=16_384) | {"tau": transform(walk(0))})
    assert (verdict.status, named(verdict)) == ("failed", [("unidentified", ["tau"], [])])


def test_one_bad_column_is_found_among_thousands():
    run = normal(0, [f"y[{index}]" for index in range(2000)], draws=2048)
    run["y[1234]"][3] += 3
    assert named(replay(run)) == [("separate_modes", ["y[1234]"], [3])]


def test_a_drift_is_given_up_only_once_no_burn_in_could_drop_it():
    run = normal(0, draws=16_384)
    run["b"] += np.arange(16_384) / 500
    assert (replay(run).status, named(replay(run))) == ("ended", [("drift", ["b"], [])])
    verdict = replay(run, sd.Rule(max_draws=16_000))
    assert (verdict.status, verdict.draws) == ("failed", 8192)
    run["lp__"] += np.arange(16_384) / 50
    verdict = replay(run, sd.Rule(max_draws=16_000))
    assert verdict.status == "out_of_budget"
    assert "the log density is rising" in verdict.findings[0].message


@pytest.mark.parametrize("seed", SEEDS)
def test_a_slow_run_gets_a_forecast_and_is_not_given_up(seed):
    run = normal(seed, "a", draws=40_000) | {"rho": ar(0.98, 4, 40_000, 1, seed + 9)[..., 0]}
    short = replay(run, sd.Rule(max_draws=4096))
    assert (short.status, named(short)) == ("out_of_budget", [("slow_mixing", ["rho"], [])])
    assert "over the budget of 4,096" in short.findings[0].remedy
    whole = replay(run)
    assert (whole.status, whole.findings) == ("converged", [])
    assert 1 / 3 < short.findings[0].value / whole.draws < 3


@pytest.mark.parametrize(
    "rule", [sd.Rule(), BUDGET.changed(give_up=False), BUDGET.changed(auto_stop=False)]
)
@pytest.mark.parametrize("run", [visit(0, 2, slice(None)), funnel(0) | {"b": walk(0, 4, 4096)}])
def test_without_a_budget_or_leave_findings_are_only_announced(rule, run):
    tracker = advance(tracker_of(run, rule), 4096)
    assert tracker.verdict is None
    assert 0 < len(troubles(tracker.events, "kind")) == len(set(troubles(tracker.events, "kind")))
    progress = running_figures(tracker, [], None).progress
    assert progress.findings[0].kind in ("separate_modes", "unidentified")
    assert (progress.progressing, progress.draws_needed) == (False, None)


def test_a_time_is_a_budget_too():
    assert replay(visit(0, 2, slice(None)), sd.Rule(max_time="1h")).draws == 2048


def test_a_finding_that_no_longer_holds_is_withdrawn():
    tracker = tracker_of(visit(0, 1, slice(1500), -30, draws=8000), sd.Rule())
    assert named(running_figures(advance(tracker, 1200), [], None).progress) == [
        ("separate_modes", ["a"], [1])
    ]
    assert (advance(tracker, 8000).verdict.status, tracker.verdict.findings) == ("converged", [])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("height", [5, 0, -3, None])
@pytest.mark.parametrize("draws", [slice(700), slice(300, 600), slice(100, 200)])
def test_a_burn_in_hides_no_mode(seed, height, draws):
    run = visit(seed, 1, draws, height)
    verdict = replay(run)
    assert (verdict.status, named(verdict)) == ("suspect", [("lost_mode", ["a"], [1])])
    assert [blocker.condition for blocker in verdict.blockers] == ["lost_mode"]
    for burn_in in ("auto", 800):
        result = summary(run, 2000, burn_in=burn_in)
        assert result.judgement.status != "converged"
        assert named(result) == [("lost_mode", ["a"], [1])]


@pytest.mark.parametrize(
    "transform", [np.exp, lambda x: np.exp(-x), lambda x: 1 / (1 + np.exp(-x)), lambda x: x * 1e170]
)
def test_a_lost_mode_is_found_near_a_bound_and_on_any_scale(transform):
    run = visit(0, 1, slice(700), None, gap=8)
    result = summary(run | {"a": transform(run["a"])}, burn_in=1000)
    assert (result.judgement.status, named(result)[0]) == ("suspect", ("lost_mode", ["a"], [1]))


def test_a_short_stay_is_found_in_a_long_burn_in():
    run = visit(0, 1, slice(30_000, 30_300), None, draws=200_000)
    assert named(summary(run, burn_in=100_000)) == [("lost_mode", ["a"], [1])]


def test_a_mode_beside_a_trap_is_still_lost():
    run = visit(0, 1, slice(300, 700))
    run["a"][1, :300] += 30
    run["lp__"][1, :300] -= 50
    assert named(replay(run)) == [("lost_mode", ["a"], [1])]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "way_in",
    [
        lambda t: 30 * np.clip(1 - t / 800, 0, None),
        lambda t: 30 * np.clip(1 - t / 800, 0, None) ** 0.5,
        lambda t: 1e4 * np.exp(-t / 100),
        lambda t: 10 + 10 * np.cos(np.pi * np.clip(t / 800, 0, 1)),
    ],
)
def test_a_way_in_is_no_mode(seed, way_in):
    run = visit(seed, 1, slice(None), None, gap=way_in(np.arange(4096)))
    assert (replay(run).status, replay(run).findings) == ("converged", [])


def test_a_trap_or_a_frozen_start_may_be_dropped():
    assert (replay(visit(0, 1, slice(700), -30)).status) == "converged"
    run = visit(0, 1, slice(0), None)
    run["a"][1, :300], run["b"][1, :300] = 10, 0
    assert (replay(run).status, replay(run).findings) == ("converged", [])


def test_a_log_density_that_is_not_judged_still_tells_a_trap():
    run, rule = visit(0, 1, slice(700), -30), sd.Rule(only="a")
    assert replay(run, rule).status == "converged"
    result = summary(run, rule=rule)
    assert (result.names, result.judgement.status) == (("a",), "converged")


def test_metropolis_from_far_away_has_no_lost_mode():
    rng = np.random.default_rng(0)
    point, path = 100 * rng.standard_normal((40, 3)), []
    for _ in range(8000):
        proposal = point + rng.standard_normal(point.shape)
        is_taken = (proposal**2 - point**2).sum(axis=1) < 2 * rng.standard_exponential(40)
        path.append(point := np.where(is_taken[:, None], proposal, point))
    runs = np.array(path).swapaxes(0, 1).reshape(10, 4, -1, 3)
    assert [sd.replay(run, BUDGET).status for run in runs] == ["converged"] * 10


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("names", ["ab", [f"y[{index}]" for index in range(60)]])
def test_divergences_are_placed_and_given_up(seed, names):
    verdict = replay(funnel(seed, names))
    assert (verdict.status, verdict.draws) == ("failed", 1024)
    assert named(verdict) == [("divergences", ["tau"], [])]
    assert "where tau is small" in verdict.findings[0].message


@pytest.mark.parametrize("seed", SEEDS)
def test_divergences_with_no_place_name_no_parameter(seed):
    run = normal(seed) | {
        "divergent__": 1.0 * (np.random.default_rng(seed).random((4, 4096)) < 0.1)
    }
    tracker = advance(tracker_of(run), 4096)
    assert (tracker.verdict.status, named(tracker.verdict)) == (
        "suspect",
        [("divergences", [], [])],
    )
    assert troubles(tracker.events, "kind") == ["divergences"]


def test_divergences_may_gather_at_both_ends():
    run = normal(0)
    (finding,) = replay(run | {"divergent__": 1.0 * (np.abs(run["b"]) > 2)}).findings
    assert finding.message.endswith("They gather at both ends of b.")


def test_a_few_divergences_are_not_given_up():
    run = normal(0, phi=0.95, draws=16_000) | {"divergent__": np.zeros((4, 16_000))}
    run["divergent__"][:, ::200] = 1
    assert replay(run).status == "suspect"


def test_low_energy_names_its_chains():
    energy = normal(1)["a"]
    energy[2] = normal(2, phi=0.95)["a"][0]
    verdict = replay(normal(0) | {"energy__": energy})
    assert (verdict.status, named(verdict)) == ("suspect", [("low_energy", [], [2])])


@pytest.mark.parametrize(
    ("deepest", "limit", "is_hit"),
    [(10, None, True), (9, None, False), (12, None, False), (10, 12, False), (6, 6, True)],
)
def test_tree_depth_goes_by_the_samplers_limit(deepest, limit, is_hit):
    depths = deepest - np.random.default_rng(0).integers(0, 4, (4, 4096))
    verdict = replay(normal(0) | {"treedepth__": depths}, max_treedepth=limit)
    assert verdict.status == "converged"
    assert named(verdict) == ([("tree_depth", [], [])] if is_hit else [])


def test_a_tiny_step_size_names_its_chain():
    sizes = np.array([[0.4], [0.5], [0.01], [0.3]]) * np.ones(4096)
    verdict = replay(normal(0) | {"stepsize__": sizes})
    assert (verdict.status, named(verdict)) == ("converged", [("slow_chain", [], [2])])


@pytest.mark.parametrize("seed", SEEDS)
def test_heavy_tails_block_only_a_precision(seed):
    run = normal(seed, "abc", draws=16_384)
    run = {"a": run["a"], "ratio": run["b"] / run["c"]}
    assert (replay(run).status, named(replay(run))) == (
        "converged",
        [("heavy_tails", ["ratio"], [])],
    )
    verdict = replay(run, BUDGET.changed(mcse=0.05))
    assert (verdict.status, named(verdict)) == ("failed", [("heavy_tails", ["ratio"], [])])


@pytest.mark.parametrize("freedom", [0.7, 1, 2])
def test_pareto_k_of_students_t_is_one_over_its_freedom(freedom):
    samples = np.abs(np.random.default_rng(0).standard_t(freedom, (20, 50_000)))
    assert np.mean([pareto_k(-row) for row in samples]) == pytest.approx(1 / freedom, abs=0.05)


def test_stuck_chains_are_one_finding_and_hide_what_follows_from_them():
    run = normal(0)
    for values in run.values():
        values[[0, 3]] = values[[0, 3], :1]
    verdict = replay(run)
    assert (verdict.status, verdict.draws) == ("failed", 2048)
    assert named(verdict) == [("stuck", [], [0, 3])]


def test_advice_fits_the_interface():
    run = normal(0)
    run["a b"] = run.pop("b")
    run["a b"][1, 5] = np.nan
    for interface, advice in (("python", "ignore='a b'"), ("command", "--ignore 'a b'")):
        token = INTERFACE.set(interface)
        (finding,) = replay(run).findings
        INTERFACE.reset(token)
        assert (finding.kind, finding.remedy) == (
            "non_finite",
            f"Mend the model, or leave it out with {advice}.",
        )


@pytest.mark.parametrize("change", [lambda x: x + 8, lambda x: x * 20, lambda x: x * np.nan])
@pytest.mark.parametrize("since", [5000, 18_000])
def test_later_draws_refute_a_pass(change, since):
    run = normal(0, [*"ab", *map(str, range(40))], draws=20_000)
    run["a"][2, since:] = change(run["a"][2, since:])
    verdict = replay(run)
    assert (verdict.status, verdict.draws) == ("converged", 1024)
    assert [(kind, names) for kind, names, _ in named(verdict)] == [("refuted", ["a"])]
    live = advance(tracker_of(run, stored=lambda: 20_000), 4000)
    assert (live.verdict, troubles(live.events, "kind")) == (None, ["refuted"])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("phi", "chains"), [(-0.5, 4), (0.5, 1), (0.8, 2), (0.8, 16), (0.9, 4)])
def test_a_healthy_run_gets_no_finding(seed, phi, chains):
    run = normal(seed, "abc", phi, chains, 12_000)
    run |= {"a": np.exp(run["a"] / 2), "b": 1.0 * (run["b"] > 1), "fixed": np.ones_like(run["a"])}
    tracker = advance(tracker_of(run), 12_000, [12_000])
    assert set(troubles(tracker.events, "kind")) <= {"slow_mixing"}
    assert (replay(run).status, replay(run).findings) == ("converged", [])
    assert summary(run).findings == []


@pytest.mark.parametrize(
    "run",
    [
        visit(0, 2, slice(None), -40),
        visit(0, 1, slice(700)),
        ridge(0),
        funnel(0),
        normal(0, phi=0.9),
    ],
)
@pytest.mark.parametrize("rule", [BUDGET, sd.Rule(auto_stop=False)])
def test_batches_status_calls_and_restarts_change_nothing(run, rule):
    length = run["a"].shape[1]
    whole = advance(tracker_of(run, rule), length, [length])
    rng, tracker, events = np.random.default_rng(0), tracker_of(run, rule), []
    for draws in [*np.sort(rng.integers(1, length, 12)).tolist(), length]:
        advance(tracker, draws, [length])
        running_figures(tracker, [], None)
        if not tracker.verdict and rng.random() < 0.5:
            state = TrackerState.model_validate_json(tracker.state().model_dump_json())
            events, tracker = events + tracker.events, tracker_of(run, rule, resume=state)
    assert (tracker.verdict, events + tracker.events) == (whole.verdict, whole.events)


def test_a_restart_repeats_no_exact_check_unless_the_draws_differ():
    def checks(run, state):
        tracker, calls = tracker_of(run, sd.Rule(auto_stop=False), resume=state), []
        judge = tracker.check.judge
        tracker.check.judge = lambda *given: calls.append(given) or judge(*given)
        return advance(tracker, 4096).state(), len(calls)

    state, count = checks(normal(0), None)
    assert (state.checked, count > 20) == (4096, True)
    assert checks(normal(0), state) == (state, 0)
    assert checks(normal(1), state)[1] > 20


def test_summary_names_the_same_cause_and_prints_it_first():
    for run in (visit(0, 2, slice(None), -40), ridge(0), funnel(0)):
        verdict = replay(run)
        result = summary(run, verdict.draws, burn_in=0, rule=BUDGET)
        assert result.findings == verdict.findings
        assert result.to_dict()["findings"][0]["kind"] == verdict.findings[0].kind
        assert verdict.findings[0].message.startswith(repr(result).splitlines()[3])


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["mu", *(f"theta[{index}]" for index in (3, 1, 2))], "mu and theta[1..3]"),
        (
            ["m[0, 1]", "m[1, 1]", "L[1,1]", "L[1,2]", "L[2,1]", "L[2,2]"],
            "m[0..1, 1] and L[1..2,1..2]",
        ),
        (["b[1]", "b[7]", "c"], "b[1], b[7] and c"),
        (["z[a, 1]", "z[a, 2]", "z[b, 1]"], "3 elements of z"),
        (["\x1b[2J"], "\\x1b[2J"),
    ],
)
def test_indexed_names_are_folded(names, text):
    assert folded(names) == text


def test_a_ridge_is_named_though_its_chains_happen_to_draw_together():
    path = walk(0, draws=1000) + np.c_[[-1, -0.4, 0.4, 1]] * np.linspace(400, 150, 1000)
    run = {"a": path, "b": 0.1 * ar(0.0, 4, 1000, 1)[..., 0] - path}
    (finding,) = sd.summary(run).findings
    assert (finding.kind, finding.parameters) == ("unidentified", ["a", "b"])
    assert "unidentified" not in {f.kind for f in sd.summary({"a": path, "b": -path}).findings}
