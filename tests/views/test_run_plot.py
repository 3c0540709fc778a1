"""`Run.plot`, the report's figures for a notebook."""

import numpy as np
import pytest
from support import ar, need_module

import streamdiag as sd

need_module("matplotlib")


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
