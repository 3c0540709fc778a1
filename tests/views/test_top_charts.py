import numpy as np
import pytest
from rich.cells import cell_len
from support import ar

from streamdiag.model.status import ParameterDetail, ParameterMilestone
from streamdiag.monitor.inspection import _histogram
from streamdiag.stats.distribution import envelope
from streamdiag.views.top import charts
from streamdiag.views.top.charts import Canvas, sparkline
from streamdiag.views.top.panels import fit


def detail_of(chains, burn_in=0):
    starts, low, high = envelope(chains, 400)
    return ParameterDetail.model_construct(
        burn_in=burn_in,
        draws=chains.shape[1],
        trace_starts=starts.tolist(),
        trace_low=low.tolist(),
        trace_high=high.tolist(),
        **_histogram(chains[np.isfinite(chains)]),
        autocorrelation=chains[0, :101].clip(-1, 1).tolist(),
    )


def test_dots_fall_where_the_values_are():
    plot = Canvas(4, 2, {0: "0", 3: "3"})
    plot.band(np.arange(4.0), np.arange(4.0), "")
    assert plot.lines()[0].plain == "3┤⡠⠊"
    assert sparkline([0, 3, None, 6], 9) == "▁▄ ▇"


def test_one_spike_in_a_long_chain_shows_in_its_own_lane():
    chains = ar(draws=100_000)[..., 0]
    chains[2, 50_001] = 100
    label, lanes = charts.trace(detail_of(chains), range(4), True, 76, 8)[0].plain.split("┤")
    assert label.strip() == "100"
    assert [len(lane.split()) for lane in lanes.split("│")] == [0, 0, 1, 0]


@pytest.mark.parametrize("seed", range(60))
def test_every_chart_fits_its_panel(seed):
    rng = np.random.default_rng(seed)
    chains = ar(chains=rng.integers(1, 9), draws=rng.choice([1, 2, 7, 900]), seed=seed)[..., 0]
    chains = [chains, chains.round(), chains * 1e-100, chains + 1e9, chains * 0][seed % 5]
    chains[rng.random(chains.shape) < rng.choice([0, 0.3, 1])] = np.nan
    detail = detail_of(chains, burn_in=chains.shape[1] // 2)
    figures = [dict.fromkeys(("rhat", "psrf", "psrf_upper", "ess", "geweke"), x) for x in chains[0]]
    past = [ParameterMilestone(draws=32 + n, **figure) for n, figure in enumerate(figures[:30])]
    width, height = int(rng.integers(26, 200)), int(rng.integers(2, 30))
    lanes = range(min(len(chains), charts.lanes(width)))
    for lines in (
        charts.trace(detail, lanes, bool(seed % 2), width, height),
        charts.histogram(detail, width, height),
        charts.autocorrelation(detail, 0.06, width, height),
        charts.history(past, [charts.RHAT, charts.ESS, charts.GEWEKE][seed % 3], 2, width, height),
    ):
        assert 0 < len(lines) <= height
        assert max(line.cell_len for line in lines) <= width


def test_names_fit_their_columns():
    for name in ("theta_with_a_long_name[12,345]", "参数" * 20, "a\x1b[2J" * 9):
        assert cell_len(fit(name, 15)) == 15
    assert fit("theta_with_a_long_name[12,345]", 17) == "theta_wi…[12,345]"
