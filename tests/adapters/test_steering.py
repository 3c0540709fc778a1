"""An adapter follows a changed rule, and sends all its warm-up, which allows a sooner stop."""

import time

import numpy as np
import pytest
from adapters.confirming import once_sampling
from adapters.test_safety import CALLS, density, with_emcee

import streamdiag as sd
from streamdiag.adapters.session import Session

pytestmark = pytest.mark.filterwarnings("ignore:This sampler follows gradients")
NEVER = sd.Rule(ess=1e9, give_up=False)


def changing(monkeypatch, **settings):
    """Change the rule as soon as the run is open, however fast its sampler is."""
    original, refusals = Session.open, []

    def open_and_change(session, *arguments):
        original(session, *arguments)
        run = sd.open(session.run.id)
        try:
            run.set_rule(run.rule.changed(**settings))
        except sd.InputError as error:
            refusals.append(str(error))
        session.run.rule  # noqa: B018 (it asks the monitor, so the first push knows)

    monkeypatch.setattr(Session, "open", open_and_change)
    return refusals


@pytest.mark.parametrize("adapter", CALLS)
def test_a_raised_cap_is_followed_or_refused(adapter, monkeypatch):
    refusals = changing(monkeypatch, max_draws=90, rhat=1.02)
    result, verdict = CALLS[adapter](rule=NEVER.changed(max_draws=40), name=f"up-{adapter}")
    is_fixed = adapter in ("nutpie", "cmdstan")
    assert (verdict.draws, bool(refusals)) == ((40, True) if is_fixed else (90, False))
    assert verdict.status == "out_of_budget"
    if adapter == "pymc":
        recorded = sd.Rule.model_validate_json(result.attrs["streamdiag_rule"])
        assert recorded == NEVER.changed(max_draws=90, rhat=1.02)
    warmup = {"pymc": 10, "nutpie": 20, "numpyro": 20, "cmdstan": 50}.get(adapter, 0)
    stored = [chain.warmup for chain in sd.open(f"up-{adapter}").status().chains]
    assert set(stored) <= {warmup, warmup - (adapter == "nutpie")}  # older ones count one fewer


@pytest.mark.parametrize("adapter", ["nutpie", "cmdstan"])
def test_a_lowered_cap_ends_a_sampler_in_the_background(adapter, monkeypatch):
    changing(monkeypatch, max_draws=70)
    _, verdict = CALLS[adapter](rule=NEVER.changed(max_draws=10**6))
    assert (verdict.status, verdict.draws) == ("out_of_budget", 70)


def test_cmdstan_follows_a_long_runs_raised_cap(monkeypatch):
    changing(monkeypatch, max_draws=12_000)
    fit, verdict = CALLS["cmdstan"](rule=NEVER.changed(max_draws=10_000))
    assert len(fit.draws()) + verdict.burn_in == verdict.draws == 12_000


def test_a_samplers_own_length_cannot_be_passed(monkeypatch):
    refusals = changing(monkeypatch, max_draws=90)
    _, verdict = CALLS["cmdstan"](iter_sampling=40)
    assert (verdict.draws, len(refusals)) == (40, 1)


def test_a_raised_max_time_is_followed():
    def slow(x):
        time.sleep(0.001)
        return density(x)

    def lift():
        sd.open("timed").set_rule(NEVER.changed(max_draws=1100))

    with once_sampling("timed", lift):
        _, verdict = with_emcee(slow, name="timed", rule=NEVER.changed(max_time=6))
    assert verdict.draws == 1100


def test_without_the_monitor_warm_up_still_allows_the_sooner_stop(monkeypatch):
    x = np.random.default_rng(1).normal(size=(4, 3500, 2))
    expected = sd.replay(x[:, 3000:], warmup=x[:, :3000])
    assert (expected.status, expected.draws < 500) == ("converged", True)

    def away(_):
        raise sd.MonitorError("It is away.")

    monkeypatch.setattr(Session, "_wait_for_verdict", away)
    with Session("alone", sd.Rule(max_draws=500), None, False) as session:
        session.open(["x[0]", "x[1]"], 4)
        for first in range(0, 3500, 70):
            for chain in range(4):
                session.send_split(chain, x[chain, first : first + 70], max(0, 3000 - first))
        with pytest.warns(RuntimeWarning, match="judged in this process"):
            session.finish(lambda chain: x[chain, 3000:])
    assert session.verdict == expected
