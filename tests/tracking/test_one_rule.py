"""A summary and a verdict judge a range of draws alike."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ar, cli

import streamdiag as sd
from streamdiag.model.draws import Draws

NAMES = ("a", "b", "divergent__")


@st.composite
def runs(draw):
    """Runs near the edge of passing, where two copies of the rule would disagree."""
    seed, length = draw(st.integers(0, 10**6)), draw(st.integers(1000, 3000))
    groups, walkers = draw(st.sampled_from([(1, 1), (2, 1), (4, 1), (4, 1), (1, 8), (2, 8)]))
    values = np.repeat(ar(draw(st.floats(0, 0.9)), groups, length, 3, seed), walkers, axis=0)
    values += draw(st.sampled_from([0.01, 1])) * ar(0.0, groups * walkers, length, 3, seed + 1)
    time = np.arange(length)
    values[..., 0] += draw(st.sampled_from([0, 0, 3, 30])) * np.exp(-time / 40)
    values[..., 1] += draw(st.sampled_from([0, 0, 1e-4, 3e-4])) * time
    values[0, 100:160, 1] += draw(st.sampled_from([0, 0, 3]))
    if draw(st.booleans()):
        values[..., 0] = np.exp(values[..., 0])
    values[..., 2] = 0
    values[0, draw(st.lists(st.integers(0, 999), max_size=1)), 2] = 1
    extra = draw(st.sampled_from([{}, {}, {"mcse": 0.03}, {"geweke": 2.5}, {"ess": 1500}]))
    labels = tuple(np.repeat(range(groups), walkers).tolist()) if walkers > 1 else None
    return values, labels, sd.Rule(**extra)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(runs())
def test_a_summary_of_a_verdicts_range_never_contradicts_it(run):
    values, groups, rule = run
    verdict = sd.replay(values, rule, names=NAMES, groups=groups)
    stored = sd.summary(Draws(values, NAMES, verdict=verdict, groups=groups, rule=rule))
    kept = Draws(values[:, verdict.burn_in : verdict.draws], NAMES, groups=groups)
    alone = sd.summary(kept, burn_in=0, rule=rule)
    if verdict.status == "converged":
        assert stored.judgement.status == alone.judgement.status == "converged"
    elif verdict.status == "suspect":
        assert stored.judgement.status == "suspect"
        assert alone.judgement.status in ("suspect", "converged")  # the cause may be in the burn-in
    else:
        assert stored.judgement.status == alone.judgement.status != "converged"


def test_walkers_that_move_as_one_fail_the_summary_too():
    values = np.repeat(ar(0.9, 2, 1500, 1), 16, axis=0) + 0.01 * ar(0.0, 32, 1500, 1)
    with sd.start("walkers", ["a"], 32, groups=[0] * 16 + [1] * 16) as run:
        run.extend(values)
    assert run.wait(60).status == "ended"
    judgement = sd.summary(run).judgement
    assert judgement.status == "not_converged"
    assert any(line.startswith("estimated ESS") for line in judgement.thresholds)


@pytest.mark.parametrize(
    ("rule", "draws", "status"),
    [
        (sd.Rule(ignore="walk"), 2000, "converged"),
        (sd.Rule(ignore="walk", ess=1e5), 2000, "not_converged"),
        (sd.Rule(ignore="walk"), 600, "not_converged"),
    ],
)
def test_a_run_is_summarised_under_its_own_rule(rule, draws, status):
    values = ar(draws=draws)
    values[..., 1] = values[..., 1].cumsum(axis=1)
    with sd.start("own-rule", ["a", "walk"], rule=rule) as run:
        run.extend(values)
    assert (run.wait(60).status == "converged") == (status == "converged")
    result = sd.summary(run)
    assert (result.judgement.status, result.names) == (status, ("a", "walk"))
    assert "Not judged, by the run's rule: walk." in repr(result)
    assert sd.summary(run, rule=sd.Rule()).judgement.status == "not_converged"


def test_an_ignore_that_matches_nothing_names_the_nearest(tmp_path):
    names, rule = ["a", "y_rep[1]"], sd.Rule(ignore="yrep")
    for call in (
        lambda: sd.replay(ar(), rule, names=names),
        lambda: sd.summary(ar(), names, rule=rule),
        lambda: sd.start("typo", names, rule=rule).stop(),
    ):
        with pytest.warns(UserWarning, match="ignore='yrep' matches no parameter.*y_rep"):
            call()
    np.save(tmp_path / "a.npy", ar())
    done = cli("summary", tmp_path / "a.npy", "--ignore", "xx")
    assert done.stderr.startswith("Warning: --ignore xx matches no parameter.")


def test_more_chains_than_draws_must_be_confirmed():
    values = ar(0.0, chains=100, draws=40)
    for call in (sd.summary, sd.replay):
        with pytest.raises(sd.InputError, match="chains=100"):
            call(values)
    assert sd.summary(values, chains=100).chains == 100
    assert sd.replay(values, chains=100).draws == 40
