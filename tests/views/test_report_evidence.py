"""Each finding gets the plot that shows it, and the plots show the truth."""

import html
import re
from itertools import pairwise
from typing import get_args

import numpy as np
import pytest
from support import ar, need_module, shared

need_module("matplotlib")
need_module("jinja2")

import streamdiag as sd  # noqa: E402
from streamdiag.analysis.sources import as_draws  # noqa: E402
from streamdiag.model.draws import Draws  # noqa: E402
from streamdiag.model.finding import Finding, FindingKind  # noqa: E402
from streamdiag.model.warmup import ThinnedRows  # noqa: E402
from streamdiag.views import evidence, sampler_plots  # noqa: E402
from streamdiag.views.pages import image_address  # noqa: E402
from streamdiag.views.plots import KINDS, new_axes, plot  # noqa: E402
from streamdiag.views.report import figures, write_report  # noqa: E402
from streamdiag.views.report_page import Painter  # noqa: E402
from streamdiag.views.shown import Shown  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

SHAPE = (4, 2000)


def noise(seed, phi=0.3):
    return ar(phi, *SHAPE, 1, seed)[..., 0]


def changed(place, value, values=None):
    values = noise(1) if values is None else values
    values[place] = value
    return values


def funnel():
    tau = np.exp(noise(1))
    return {"other": noise(3), "theta": tau * noise(2), "tau": tau, "divergent__": tau < 0.2}


def ridge():
    walk = noise(5, 0).cumsum(axis=1)
    return {"a": walk, "other": noise(2), "b": 0.1 * noise(3) - walk}


def mixture():
    side = np.array([[3], [3], [-3], [3]])
    return {"mu[1]": noise(1) - side, "other": noise(3), "mu[2]": noise(2) + side}


def lost():
    return {"a": changed(np.s_[1, 100:400], noise(2)[0, :300] + 12), "lp__": noise(3)}


def wandering_energy():
    energy = noise(1, 0.95)
    return {"a": noise(2), "b": energy + 3 * noise(3), "energy__": energy}


# The columns, and the titles of the plots beside the finding.
CASES = {
    "divergences": (funnel, ["tau against theta", "Trace of tau"]),
    "unidentified": (ridge, ["b against a", "Trace of [ab]"]),
    "label_switching": (mixture, [r"mu\[2\] against mu\[1\]", "Trace of mu.*"]),
    "separate_modes": (
        lambda: {"b": noise(2), "a": changed(2, noise(4)[0] + 9), "lp__": noise(3)},
        ["Trace of a", "Trace of lp__"],
    ),
    "lost_mode": (lost, ["Trace of a", "Trace of lp__"]),
    "drift": (
        lambda: {"a": noise(1) + np.linspace(0, 20, SHAPE[1])},
        ["Trace of a", "Running mean of a"],
    ),
    "slow_mixing": (lambda: {"a": noise(1, 0.98)}, ["Trace of a", "Autocorrelation of a"]),
    "stuck": (lambda: {"a": changed(3, 0.5)}, ["Trace of a"]),
    "duplicate": (lambda: {"a": changed(3, noise(1)[1])}, ["a in chains 1 and 3"]),
    "non_finite": (lambda: {"b": noise(2), "a": changed((0, 1500), np.nan)}, ["Trace of a"]),
    "low_energy": (wandering_energy, ["Energy", "b against energy__"]),
    "tree_depth": (lambda: {"a": noise(1), "treedepth__": 8 + 2 * (noise(2) > 1)}, ["Tree depth"]),
    "heavy_tails": (lambda: {"a": noise(1, 0) / noise(2, 0)}, ["Tails of a", "Running mean of a"]),
    "slow_chain": (
        lambda: {"a": noise(1), "stepsize__": changed(1, 0.001, np.full(SHAPE, 0.3))},
        ["Step size"],
    ),
    "refuted": (lambda: {"a": changed(np.s_[0, 1000:], noise(2)[0, 1000:] + 9)}, ["Trace of a"]),
}


def test_every_kind_has_a_case_and_a_plot():
    assert set(CASES) == set(evidence.KINDS) == set(get_args(FindingKind))


@pytest.mark.parametrize("kind", CASES)
def test_a_finding_stands_beside_its_plots(kind, tmp_path):
    make, titles = CASES[kind]
    columns, until = make(), 1000 if kind == "refuted" else None
    result = write_report(columns, tmp_path / "r.html", parameters=[*columns][:1], until=until)
    (finding,) = (each for each in result.findings if each.kind == kind)
    cards = re.findall("<article.*?</article>", (tmp_path / "r.html").read_text(), re.DOTALL)
    (card,) = (card for card in map(html.unescape, cards) if finding.message in card)
    assert finding.remedy in card
    assert re.fullmatch("\n".join(titles), "\n".join(re.findall('<img alt="(.*?)"', card)))


@pytest.mark.parametrize("make", [funnel, mixture, ridge, lambda: {"a": noise(1)}])
def test_the_cause_and_its_plot_are_on_the_first_screen(make, tmp_path, visit):
    write_report(columns := make(), tmp_path / "r.html", parameters=[*columns][:1])
    card = visit(tmp_path / "r.html").find_element("css selector", ".card")
    words, *images = (each.rect for each in card.find_elements("css selector", "h2, img"))
    assert images
    assert all(box["x"] > words["x"] and box["y"] + box["height"] < 600 for box in images)
    visit(tmp_path / "r.html", width=400)


def shown_of(columns):
    draws = as_draws(columns)
    return Shown(draws, 0, draws.values.shape[1])


def drawn(shown):
    _, (axes,) = new_axes()
    shown.draw(axes)
    return axes


def test_the_funnel_has_its_divergences_on_a_log_scale():
    columns = funnel()
    columns["divergent__"] = columns["tau"] < 0.1
    (finding,) = (each for each in sd.summary(columns).findings if each.kind == "divergences")
    axes = drawn(evidence.evidence(finding, shown_of(columns))[0])
    marked = {*map(tuple, axes.collections[1].get_offsets().tolist())}
    truth = (columns[name][columns["divergent__"]] for name in ("theta", "tau"))
    assert (axes.get_yscale(), marked) == ("log", set(zip(*truth, strict=True)))


def test_many_divergences_stay_apart_and_show_where_they_gather():
    flags = noise(2, 0) > np.where(np.arange(SHAPE[1]) < 1000, 1, -1)
    (axes,) = figures({"a": noise(1), "divergent__": flags}, "a")["trace"].axes
    boxes = [path.get_extents() for path in axes.collections[-1].get_paths()]
    assert min(b.x0 - a.x1 for a, b in pairwise(boxes)) > SHAPE[1] / 200
    assert max(box.y1 for box in boxes[:25]) < 0.6 * min(box.y1 for box in boxes[25:])
    assert axes.texts[0].get_text().startswith(f"{flags.sum():,} divergences")


def test_the_energy_and_depth_plots_give_the_true_figures():
    energy, depths = noise(1, 0.9), 8 + 2 * (noise(2) > 1)
    shown = shown_of({"a": noise(3), "energy__": energy, "treedepth__": depths})
    of_energy, of_depth = map(drawn, sampler_plots.sampler_plots(shown))
    ebfmi = (np.diff(energy) ** 2).mean(axis=1) / energy.var(axis=1)
    assert of_energy.texts[0].get_text() == f"lowest E-BFMI {ebfmi.min():.2f}"
    heights = [bar.get_height() for bar in of_depth.patches]
    assert heights == pytest.approx(np.bincount(depths.ravel()) / depths.size)


@pytest.mark.parametrize("kind", ["separate_modes", "lost_mode", "drift"])
@pytest.mark.parametrize(("name", "factor"), [("lp__", 1), ("deviance", -2), ("minuslogpost", -1)])
def test_a_trapped_chain_lies_lower_whatever_stands_for_the_log_density(kind, name, factor):
    density = noise(2) - 50 * np.eye(SHAPE[0], 1)
    finding = Finding(kind=kind, message="", remedy="", parameters=["a"], chains=[0])
    _, second = evidence.evidence(finding, shown_of({"a": noise(1), name: factor * density}))
    levels = [line.get_ydata().mean() for line in drawn(second).lines]
    assert name in second.title
    assert levels == pytest.approx(density.mean(axis=1), abs=0.01)


def test_a_picture_owes_nothing_to_the_one_before():
    shown = shown_of(funnel() | {"treedepth__": 3 + (noise(2) > 1), "energy__": noise(4)})
    plots = [plot(kind, shown.series(name)) for name in ("theta", "tau") for kind in KINDS]
    for kind in ("divergences", "heavy_tails", "low_energy", "tree_depth", "duplicate"):
        finding = Finding(kind=kind, message="", remedy="", parameters=["tau"], chains=[1])
        plots += evidence.evidence(finding, shown)
    alone = [image_address(drawn(each).figure) for each in plots]
    pictures = Painter().pictures(plots + plots[::-1])
    assert [each.address for each in pictures] == alone + alone[::-1]


@pytest.mark.parametrize("fill", [np.nan, 0.0, np.inf, -1.0, None, 1.7e308])
@pytest.mark.parametrize("shape", [(1, 1), (2, 20)])
def test_any_finding_on_any_draws_gets_a_plot_or_a_reason(shape, fill):
    names = ("a", "b", "lp__", "divergent__", "energy__", "treedepth__", "stepsize__")
    values = ar(0, *shape, len(names)) if fill is None else np.full((*shape, len(names)), fill)
    values[:, ::2] *= -1 if fill == 1.7e308 else 1
    shown, painter = Shown(Draws(values, names), 0, shape[1], lengths=[5] * shape[0]), Painter()
    for kind in (*evidence.KINDS, "from_a_later_version"):
        finding = Finding(kind=kind, message="", remedy="", parameters=["a", "b"], chains=[0])
        pictures = painter.finding(finding, shown).pictures
        assert pictures
        assert all(each.address or each.why_not for each in pictures)


@pytest.mark.parametrize("seed", range(5))
def test_thinned_rows_do_not_depend_on_the_batches(seed):
    rng = np.random.default_rng(seed)
    rows, thinned = np.arange(rng.integers(1, 3000))[:, None], ThinnedRows(50)
    for block in np.split(rows, np.sort(rng.integers(len(rows), size=9))):
        thinned.add(block)
    assert np.array_equal(thinned.rows, rows[:: thinned.step])
    assert min(len(rows), 25) <= len(thinned.rows) <= 50


def test_stans_saved_warmup_reaches_the_report(tmp_path):
    files = sorted(shared("corpus/stan-matrix-warmup").glob("*.csv"))
    draws = as_draws(files)
    warmup = draws.warmup("lp__")
    for file, chain in zip(files, warmup.chains, strict=True):
        rows = [line for line in file.read_text().splitlines() if line[:1] not in ("#", "")][1:]
        truth = [float(row.split(",")[0]) for row in rows[: -draws.values.shape[1]]]
        assert chain.tolist() == truth[:: warmup.step]
    write_report(files, tmp_path / "r.html", parameters="lp__")
    assert 'alt="Step size"' in (tmp_path / "r.html").read_text()


def test_a_trees_warmup_is_read_from_memory_and_from_its_file(tmp_path):
    need_module("h5netcdf")
    xarray = need_module("xarray")
    groups = {"posterior": noise(1), "warmup_posterior": noise(2)[:, :300]}
    sets = {key: xarray.Dataset({"a": (("chain", "draw"), x)}) for key, x in groups.items()}
    (tree := xarray.DataTree.from_dict(sets)).to_netcdf(tmp_path / "t.nc", engine="h5netcdf")
    for source in (tree, tmp_path / "t.nc"):
        assert np.array_equal(as_draws(source).warmup("a").chains, groups["warmup_posterior"])
    del tree["warmup_posterior"]
    tree.to_netcdf(tmp_path / "none.nc", engine="h5netcdf")
    assert as_draws(tree).warmup("a") is as_draws(tmp_path / "none.nc").warmup("a") is None
