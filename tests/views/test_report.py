import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import norm, rankdata
from support import ar, cli, need_module, rscript, shared

need_module("matplotlib")
need_module("jinja2")

import streamdiag as sd  # noqa: E402
from streamdiag.stats.distribution import rank_shares  # noqa: E402
from streamdiag.views import report as page  # noqa: E402
from streamdiag.views.plots import gelman_history  # noqa: E402
from streamdiag.views.report import figures, parameter_figure, write_report  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

HOSTILE = ["<script>x</script>", "[red]a\x1b[2J", '$\\bad{$"><img src=x>']
KINDS = ["Trace", "Density", "Ranks", "Autocorrelation", "Gelman-Rubin", "Geweke"]


def texts(browser, selector):
    return [element.text for element in browser.find_elements("css selector", selector)]


def plotted(path):
    return re.findall("<h3>(.*?)</h3>", path.read_text())


def test_the_report_in_a_browser(tmp_path, visit):
    draws = ar(parameters=5)
    draws[0, :, 1] += 3
    write_report(draws, tmp_path / "r.html", names=[*HOSTILE, "lp__", "loglik__"])
    browser = visit(tmp_path / "r.html")
    names = texts(browser, "section h3")
    assert names[0] == r"[red]a\x1b[2J"
    assert set(names[1:]) == {HOSTILE[0], HOSTILE[2], "lp__"}
    assert texts(browser, "h1")[0].startswith("Not converged")
    assert (
        r"Chain 0 sits apart from chains 1, 2 and 3 in [red]a\x1b[2J" in texts(browser, ".card")[0]
    )
    captions = texts(browser, ".plots figcaption")
    assert [line.split(".")[0] for line in captions] == ["Log-target", "Log-likelihood", *KINDS * 4]
    assert len(browser.find_elements("css selector", ".plots img")) == len(captions)
    assert texts(browser, "h2")[-1] == "Classical tests"
    assert "Heidelberger-Welch" in texts(browser, "body")[0]
    assert "time-series SE" not in texts(browser, "body")[0]  # folded
    browser.find_element("css selector", "#errors summary").click()
    assert "Pareto k" in texts(browser, "#errors")[0]
    first_row = texts(browser, "tbody tr")[0].split()
    assert float(first_row[1]) == pytest.approx(draws[..., 1].mean(), abs=0.01)
    assert b"\x1b" not in (tmp_path / "r.html").read_bytes()


def test_a_stored_run_is_reported_with_its_verdict(tmp_path):
    with sd.start("reported", names=["a"], chains=2) as run:
        run.extend(ar(chains=2, draws=200, parameters=1))
    assert run.wait(60).status == "ended"
    done = cli("report", "reported", "--out", tmp_path / "r.html")
    assert "verdict was ended" in done.stdout, done.stderr
    assert "has 200 draws after warm-up, and needs 1,000" in (tmp_path / "r.html").read_text()


def test_real_jags_output(tmp_path):
    files = sorted(shared("corpus/coda-jags-credit-default").glob("CODA*"))
    name = next(iter(json.loads(cli("summary", *files, "--json").stdout)["parameters"]))
    done = cli("report", *files, "--out", tmp_path / "r.html", "--parameters", name)
    assert re.match("The chains mix slowly .*\nNot converged", done.stdout), done.stderr
    assert plotted(tmp_path / "r.html") == [name]


def test_selection_narrows_the_plots_but_never_the_verdict(tmp_path):
    draws, names = ar(parameters=4), ["t[1,2]", "t[2,2]", "mu", "bad"]
    draws[0, :, 3] += 3
    result = write_report(
        draws, tmp_path / "r.html", names=names, parameters="t[1,2], m*", quantiles=0.9
    )
    assert ">90%<" in (tmp_path / "r.html").read_text()
    assert sorted(plotted(tmp_path / "r.html")) == ["mu", "t[1,2]"]
    assert result.judgement.status == "not_converged"
    with pytest.raises(sd.InputError, match="'sigma' matches no parameter"):
        write_report(draws, tmp_path / "r.html", names=names, parameters=["mu", "sigma"])


def test_of_many_parameters_the_worst_are_plotted_and_the_page_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_PLOTTED", 2)
    draws = ar(parameters=30)
    draws[0, :, [17, 4]] += np.array([[4], [1]])
    write_report(draws, tmp_path / "r.html")
    assert plotted(tmp_path / "r.html") == ["x[17]", "x[4]"]
    assert "The worst 2 of 30 parameters" in (tmp_path / "r.html").read_text()


def test_a_file_of_draws_is_never_overwritten(tmp_path):
    (tmp_path / "draws.csv").write_text("a\n1\n2\n")
    done = cli("report", tmp_path / "draws.csv", "--out", tmp_path / "draws.csv")
    assert "ends in .html" in done.stderr
    assert (tmp_path / "draws.csv").read_text() == "a\n1\n2\n"


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['matplotlib'] = None; from streamdiag.cli import main; main()"
    command = [sys.executable, "-c", code, "report", "x.csv", "--out", "x.html"]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert ".[plot]" in error
    assert "Traceback" not in error


def spoilt(value):
    draws = ar(draws=200, parameters=1)
    draws[1, 150] = value
    return draws


AWKWARD = {
    **{f"{n} draws": ar(draws=n, parameters=1) for n in (0, 1, 2, 5, 12, 13)},
    "one chain": ar(chains=1, draws=99, parameters=1),
    "many chains": ar(chains=40, draws=40, parameters=1),
    "constant": np.full((2, 50, 1), 0.1),
    "last bits": 0.1 + 2e-17 * ar(draws=50, parameters=1),
    "frozen apart": np.arange(3.0)[:, None, None] + np.zeros((3, 50, 1)),
    "rare": np.where(spoilt(99) == 99, 1.0, 0.0),
    "all NaN": np.full((2, 50, 1), np.nan),
    "one NaN": spoilt(np.nan),
    "one inf": spoilt(np.inf),
    "huge": ar(draws=2000, parameters=1) * 1e100,
    "squares overflow": ar(draws=200, parameters=1) * 1e200,
    "range overflows": np.sign(ar(draws=200, parameters=1)) * 1.7e308,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_draws_get_each_plot_or_a_reason(name, tmp_path):
    write_report(AWKWARD[name], tmp_path / "r.html")
    html = (tmp_path / "r.html").read_text()
    html = html[html.index("<section") :]
    assert html.count("<img ") + len(re.findall(r'class="absent">\w', html)) == 6
    parameter_figure(AWKWARD[name], "x[0]").savefig(io.BytesIO(), dpi=10)
    assert "on not run" not in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_gelman_plot_does_not_depend_on_the_scale(scale):
    chains = ar(0.9, draws=400, parameters=1)[..., 0]
    assert np.array(gelman_history(chains * scale)) == pytest.approx(
        np.array(gelman_history(chains))
    )


def test_the_classical_tests_use_the_geweke_fractions_that_are_given(tmp_path):
    path = tmp_path / "r.html"
    result = write_report(ar(draws=200, parameters=1), path, geweke_fractions=(0.3, 0.4))
    assert "the first 30% against the last 40%" in path.read_text()
    assert f">{result['geweke'][0, 0]:.2f}" in path.read_text()


def test_a_thinned_trace_keeps_its_extremes():
    draws = ar(draws=50_000, parameters=1)
    draws[2, 31_337], draws[0, 49_999] = 80, -60
    (axes,) = figures(draws, "x[0]", burn_in=0)["trace"].axes
    drawn = np.vstack([path.vertices for band in axes.collections for path in band.get_paths()])
    assert len(drawn) < 5000
    assert (drawn[:, 1].min(), drawn[:, 1].max()) == (-60, 80)
    assert drawn[drawn[:, 1].argmax(), 0] == pytest.approx(31_337, abs=125)


def test_the_figures_show_the_truth():
    draws = ar(0.6, draws=20_000, parameters=2)
    draws[..., 1] = draws[..., 1] > norm.isf(0.3)
    drawn = figures(draws, HOSTILE[2], names=[HOSTILE[2], "flag"])
    grid, density = drawn["density"].axes[0].lines[0].get_data()
    assert density == pytest.approx(norm.pdf(grid), abs=0.02)
    lags, correlation = drawn["autocorrelation"].axes[0].lines[0].get_data()
    assert correlation == pytest.approx(0.6**lags, abs=0.04)
    drawn["trace"].savefig(io.BytesIO())  # fails if the name is taken for mathematics
    bars = figures(draws, "flag", names=["a", "flag"])["density"].axes[0].patches
    assert [bar.get_height() for bar in bars] == pytest.approx([0.7, 0.3], abs=0.01)


def test_narrow_modes_far_apart_are_not_smoothed_away():
    draws = ar(0, chains=1, draws=10_000)
    modes = draws[..., 0] + 40 * (draws[..., 1] > 0)
    _, density = figures(modes, "x[0]")["density"].axes[0].lines[0].get_data()
    assert density.max() == pytest.approx(norm.pdf(0) / 2, rel=0.15)


@pytest.mark.parametrize("seed", range(10))
def test_rank_shares_are_a_histogram_of_ranks_and_flat_for_ties(seed):
    chains = ar(chains=2 + seed, draws=100, parameters=1, seed=seed)[..., 0]
    ranks = rankdata(chains).reshape(chains.shape) - 0.5
    counts = [np.histogram(row, 10, (0, chains.size))[0] for row in ranks]
    assert rank_shares(chains, 10) == pytest.approx(np.array(counts) / 10)
    assert rank_shares(np.tile(chains[0].round(), (3, 1)), 7) == pytest.approx(np.ones((3, 7)))


def test_the_gelman_plot_agrees_with_coda():
    chains = ar(0.9, chains=3, draws=400, parameters=1)[..., 0]
    ends, point, upper = gelman_history(chains)
    lists = ",".join(f"mcmc(c({','.join(map(str, chain.round(10)))}))" for chain in chains)
    code = f"""x <- mcmc.list({lists})
        for (n in c({",".join(map(str, ends))})) cat(gelman.diag(window(x, end = n))$psrf, "")"""
    expected = np.array(rscript(code, "coda").split(), float).reshape(-1, 2)
    assert np.column_stack([point, upper]) == pytest.approx(expected, rel=1e-5)


def test_a_runs_findings_come_once_and_its_later_draws_can_be_reached(tmp_path, visit):
    draws = ar(draws=3000, parameters=1)
    draws[2] += 30
    with sd.start("apart", ["a"], rule=sd.Rule(max_draws=100_000)) as run:
        run.extend(draws)
    (finding,), past = run.wait().findings, 3000 - run.verdict.draws
    write_report(run, tmp_path / "r.html")
    (body,) = texts(visit(tmp_path / "r.html"), "body")
    assert body.count(finding.message) == body.count("Failed: more draws will not help") == 1
    assert body.index(finding.message) < body.index("R-hat")
    assert f"{past:,} draws past the verdict; until='all'" in body
    done = cli("report", run.id, "--draws", "all", "--out", tmp_path / "all.html")
    assert f"includes {past:,} draws past the verdict" in done.stdout
    assert "Using all 3,000 draws" in (tmp_path / "all.html").read_text()
    assert "cannot be cut" in cli("report", run.id, "--draws", 9999, "--out", "no.html").stderr


def test_a_stop_at_256_draws_is_shown_as_converged_with_its_precision_and_warmup(tmp_path):
    draws = ar(0, draws=1400, seed=1)
    rule = sd.Rule(ess={"a": 500, "*": 300}, within=0.5, quantiles=0.9)
    with sd.start("early", ["a", "b"], rule=rule) as run:
        run.extend(draws[:, :1000], warmup=True)
        run.extend(draws[:, 1000:])
    assert (run.wait(60).status, run.verdict.draws < 400) == ("converged", True)
    assert cli("report", "early", "--out", tmp_path / "command.html").returncode == 0
    write_report(run, tmp_path / "python.html")
    for name in ("command", "python"):
        html = (tmp_path / f"{name}.html").read_text()
        assert "<h1>Converged: the rule passed" in html
        assert "These draws meet every check" in html
        assert "margin at 90%" in html
        assert "✗" not in html
        assert '<h2 id="warmup">' in html
    assert parameter_figure(run, "a").axes[0].get_xlim()[0] < 0


def test_an_unfinished_run_is_never_called_converged(tmp_path):
    with sd.start("going", ["a", "b"], rule=sd.Rule(auto_stop=False)) as run:
        for draws in (ar(draws=0), ar(0, draws=1100)):
            run.extend(draws)
            write_report(run, tmp_path / "r.html")
            assert "<h1>No verdict yet" in (tmp_path / "r.html").read_text()


def test_the_page_has_the_permissions_of_any_file_and_follows_a_link(tmp_path):
    np.save(tmp_path / "d.npy", ar(draws=5, parameters=1))
    path, link = tmp_path / "r.html", tmp_path / "link.html"
    cli("report", tmp_path / "d.npy", "--out", path, umask=0o027)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o664)
    link.symlink_to(path)
    write_report(ar(draws=7, parameters=1), link)
    assert (path.stat().st_mode & 0o777, "all 7 draws" in path.read_text()) == (0o664, True)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["d.npy", "link.html", "r.html"]


def test_a_parameters_figure_has_its_six_plots_and_its_warmup(tmp_path):
    draws, warmup = ar(draws=300), ar(draws=100, seed=1)
    figure = parameter_figure(draws, HOSTILE[2], names=["a", HOSTILE[2]], warmup=warmup, burn_in=0)
    assert [axes.get_title().split(":")[0] for axes in figure.axes] == KINDS
    lines = [line.get_data() for line in figure.axes[0].lines]
    assert np.array_equal([y for _, y in lines[:4]], draws[..., 1])
    assert np.array_equal([y for x, y in lines[4:8] if max(x) <= 0], warmup[..., 1])
    assert figure._repr_png_().startswith(b"\x89PNG")
    figure.savefig(tmp_path / "a.pdf")
    with pytest.raises(sd.InputError, match=r"Give it as \(4, draws, 2\)"):
        parameter_figure(draws, "x[0]", warmup=warmup[:2])
