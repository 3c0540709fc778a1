"""What a prompt or a notebook shows of a run, and what the command says of itself."""

import os
import tomllib

import numpy as np
import pytest
from support import ROOT, ar, cli

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.names import variable_numbers, varied_first
from streamdiag.stats.precision import MARGIN

NAMES = ["<img src=x>", "b\x1b[2J", *(f"y[{index}]" for index in range(60))]


def test_a_run_its_status_and_its_verdict_are_short_and_never_ask_the_monitor(monkeypatch):
    values = ar(draws=300, parameters=len(NAMES))
    values[0, :, :2] += 9
    run = sd.start("<script>\x1b", NAMES, 4, sd.Rule(ignore="<img*", max_draws=400))
    run.set_rule(sd.Rule(only="*", within={"<img src=x>": 1}))
    run.extend(values)
    live, verdict, status = run.status(), run.stop(), run.status()
    monkeypatch.setattr(Observer, "exchange", lambda *_, **__: pytest.fail("it asked"))
    for shown, word in (
        (run, "stopped"),
        (live, "sampling"),
        (status, "stopped"),
        (verdict, "sits"),
    ):
        text, page = repr(shown), shown._repr_html_()
        assert word in text
        assert word in page
        assert len(text.splitlines()) <= 9
        assert "&lt;" in page
        assert not [bad for bad in ("<img", "<script", "\x1b") if bad in page]
        assert "\x1b" not in text


def test_the_worst_parameters_are_of_different_variables_and_misses_come_first():
    names = [*(f"y_hat[{i}]" for i in range(40)), "tau", "mu", "z[0]", "z[1]", "left out"]
    values = ar(0, draws=500, parameters=len(names))
    values[0, :, :40] += np.linspace(2, 4, 40)
    values[0, :, 40] += 1
    run = sd.start("varied", names, 4, sd.Rule(auto_stop=False, ignore="left*", within={"mu": 1}))
    run.extend(values), run.status()

    def listed(**query):
        return [row.name for row in Observer().parameters(run.id, limit=99, **query).rows]

    by_shortfall = listed(reverse=True)[:-1][::-1]
    order = varied_first(variable_numbers(by_shortfall), 41)
    assert listed() == [*(by_shortfall[i] for i in order), "left out"]
    assert (listed()[0][:5], listed()[1]) == ("y_hat", "tau")
    assert [row.most_mcse for row in run.parameters("mu")] == [1 / MARGIN]
    shown = cli("status", run.id, "--match", "mu").stdout
    assert "Rule: within mu=1; auto_stop no; ignore left*." in shown
    assert "~MCSE" in shown
    run.stop()


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (sd.__version__, cli("--version").stdout) == (version, f"streamdiag {version}\n")


def test_advice_can_be_in_rs_terms():
    environment = os.environ | {"STREAMDIAG_INTERFACE": "r"}
    done = cli("pipe", "--ignore", "zz", input="a\n1\n", env=environment)
    assert 'ignore = "zz" matches no parameter' in done.stderr
