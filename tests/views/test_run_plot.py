"""`Run.plot`, the report's figures for a notebook."""

import numpy as np
import pytest
from support import ar, need_module

import streamdiag as sd
from streamdiag.client.observer import Observer

need_module("matplotlib")

from streamdiag.views.report import parameter_figure  # noqa: E402


def test_a_run_plots_a_parameter_while_it_is_live_and_afterwards():
    values = ar(draws=1500) + np.array([0, 500])
    run = sd.start("plotted", ["mu", "beta[0, 1]"])
    run.extend(values[:, :200])
    live = run.plot("beta[0,1]")
    run.extend(values[:, 200:])
    run.close()
    run.wait(60)
    for figure, draws in ((live, 200), (run.plot("beta[0, 1]", until="all"), 1500)):
        trace = figure.axes[0]
        assert 490 < trace.get_ylim()[0] < 500 < trace.get_ylim()[1] < 510
        assert trace.get_xlim()[1] == pytest.approx(draws, rel=0.1)
    with pytest.raises(sd.InputError, match="Did you mean 'mu'"):
        run.plot("muu")


def drawn(figure):
    return [line.get_xydata().tolist() for axes in figure.axes for line in axes.lines]


def test_one_column_gives_the_plots_that_all_the_draws_give(monkeypatch):
    names, values = ["energy__", "far", "divergent__", "mu"], ar(draws=3000, parameters=4)
    values[..., 1] += 50 * 0.97 ** np.arange(3000)
    values[..., 2] = values[..., 2] > 2.5
    with sd.start("columns", names) as run:
        run.extend(values)
    assert run.wait(60).burn_in > 0  # for the sake of `far`, and so for `mu` too
    whole = run.load()
    monkeypatch.setattr(sd.Run, "load", None)
    for name, options in (("mu", {}), ("energy__", {}), ("far", {"burn_in": 7, "until": "all"})):
        ours, truth = run.plot(name, **options), parameter_figure(whole, name, **options)
        assert drawn(ours) == drawn(truth)
        assert ours.axes[0].texts[0].get_text() == truth.axes[0].texts[0].get_text()
    assert len(run.plot("far", until=20).axes[0].lines[0].get_xdata()) == 20


def test_a_run_that_is_not_kept_is_plotted_with_its_warmup_after_its_deletion():
    with sd.start("unkept", ["a", "b"], keep=False) as run:
        run.extend(ar(draws=50, seed=1), warmup=True)
        run.extend(ar(draws=200))
    run.wait(60)
    first = run.plot("b")  # this asks for the draws, and so deletes the run
    assert Observer().runs("unkept") == []
    assert drawn(run.plot("b")) == drawn(first)
    assert first.axes[0].get_xlim()[0] < 0
