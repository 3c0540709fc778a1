"""Findings through a real monitor: its restarts, and the draws that lie past a verdict."""

import json

import numpy as np
import pytest
from support import ar, cli, eventually, troubles

import streamdiag as sd

AB = ["a", "b"]


def late_mode():
    values = ar(0.0, draws=20_000)
    values[2, 5000:, 0] += 8
    return values


def test_a_pass_that_stored_draws_refute_is_not_published():
    with sd.start("block", AB) as run:
        run.extend(late_mode())
    verdict = run.wait(60)
    assert (verdict.status, verdict.draws) == ("ended", 20_000)
    assert [(f.kind, f.chains) for f in verdict.findings] == [("separate_modes", [2])]
    assert troubles(run.events(), "kind", "draws")[0] == ("refuted", 1024)


def test_every_stored_draw_can_be_reached(tmp_path):
    values = late_mode()
    with sd.start("late", AB) as run:
        run.extend(values[:, :3000])
        run.flush()
        verdict = run.wait(60)
        run.extend(values[:, 3000:])
    assert (verdict.status, verdict.draws, run.verdict) == ("converged", 1024, verdict)

    result = sd.summary(run)
    assert (result.draws, result.judgement.status) == (1024, "suspect")
    assert [finding.kind for finding in result.findings] == ["refuted"]
    assert result.remarks == [
        "Each chain has 18,976 draws past the verdict; until='all' takes them in."
    ]
    assert "18,976 draws past the verdict; --draws all" in cli("summary", "late").stdout
    whole = json.loads(cli("summary", "late", "--draws", "all", "--burn-in", 0, "--json").stdout)
    assert (whole["draws"], whole["judgement"]["status"]) == (20_000, "not_converged")
    assert whole["parameters"]["a"]["mean"] == pytest.approx(values[..., 0].mean())

    for flags, length in (([], 1024), (["--draws", 6000], 6000), (["--draws", "all"], 20_000)):
        printed = cli("export", "late", "--out", tmp_path / "late.csv", "--force", *flags).stdout
        table = np.loadtxt(tmp_path / "late.csv", delimiter=",", skiprows=1)
        np.testing.assert_array_equal(table[:, -2:], values[:, :length].reshape(-1, 2))
        assert "past the verdict" in printed
    with pytest.raises(sd.InputError, match="has 20,000 draws, so it cannot be cut at 20001"):
        sd.summary(run, until=20_001)


def test_a_give_up_and_its_events_outlive_restarts(serve):
    monitor, values, rule = serve(), ar(draws=4000), sd.Rule(max_draws=100_000)
    values[2, :, 0] += 10
    run = sd.start("doomed", AB, rule=rule)
    for start, stop in ((0, 700), (700, 1500)):
        run.extend(values[:, start:stop])
        eventually(lambda stop=stop: run.status().judged == stop)
        monitor.kill(), monitor.start()
    assert [finding.kind for finding in run.status().findings] == ["separate_modes"]
    run.extend(values[:, 1500:])
    assert run.wait(60) == sd.replay(values, rule, names=AB)
    assert (run.verdict.status, troubles(run.events(), "kind", "draws")) == (
        "failed",
        [("separate_modes", 1024)],
    )
    assert run.push(values[:, 0])


def test_a_runs_own_rule_is_the_base_of_a_summarys_flags():
    with sd.start("loose", AB, rule=sd.Rule(ess=100, ignore="b")) as run:
        run.extend(ar(draws=1500))
    run.wait(60)
    judgement = json.loads(cli("summary", "loose", "--rhat", 1.2, "--json").stdout)["judgement"]
    assert [line.split(" holds")[0] for line in judgement["thresholds"]] == [
        "R-hat <= 1.2",
        "bulk ESS >= 100",
        "tail ESS >= 100",
    ]
