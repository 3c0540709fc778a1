"""One name means one element, whatever holds the draws, and an export reads back the same."""

import numpy as np
import pytest
from support import ar, cli, need_module

import streamdiag as sd
from streamdiag.analysis.export import export
from streamdiag.analysis.sources import as_draws, load
from streamdiag.formats.netcdf import write_netcdf
from streamdiag.formats.tables import write_csv
from streamdiag.model.draws import Draws
from streamdiag.model.names import (
    column_named,
    column_names,
    columns_matching,
    log_density,
    matcher,
    nearest,
    stan_name,
)

RNG = np.random.default_rng(0)


def labelled():
    az, pandas = need_module("arviz"), need_module("pandas")
    coords = {
        "city": ["Washington, DC", "Boston"],
        "kind": ["a[1]", " b", "007"],
        "year": [2021, 1999, 2005],
        "day": pandas.date_range("2020-01-01", periods=2),
        "wait": pandas.to_timedelta([1, 2], "D"),
        "raw": np.array([b"a", b"bc"]),
        "dose": np.float32([0.1, 2]),
        "flag": [True, False],
        "bin": ["(0, 5]", "(5, 10]"],
    }
    dims = {"z": ["city", "kind"], "w": ["year", "city"]} | {f"by_{dim}": [dim] for dim in coords}
    shapes = {name: [len(coords[dim]) for dim in axes] for name, axes in dims.items()}
    variables = {n: RNG.normal(size=(2, 20, *shape)) for n, shape in shapes.items()}
    variables |= {"beta": RNG.normal(size=(2, 20, 1, 3)), "mu": RNG.normal(size=(2, 20))}
    return az.from_dict({"posterior": variables}, coords=coords, dims=dims), variables, dims, coords


def test_adapters_trees_and_files_name_elements_as_arviz_does(tmp_path):
    need_module("h5netcdf")
    az = need_module("arviz")
    tree, variables, dims, coords = labelled()
    tree.to_netcdf(tmp_path / "a.nc")
    expected = az.summary(az.from_netcdf(tmp_path / "a.nc"), kind="stats")
    for source in (tree, tree.posterior, dict(tree.posterior.data_vars), [tmp_path / "a.nc"]):
        draws = as_draws(source)
        assert draws.names == tuple(expected.index)
        element = tree.posterior["w"].sel(year=1999, city="Boston")
        np.testing.assert_array_equal(
            draws.values[..., draws.names.index("w[1999, Boston]")], element
        )
    as_pymc_holds_them = {dim: tuple(labels) for dim, labels in coords.items()}
    assert column_names(variables, 2, dims, as_pymc_holds_them) == list(expected.index)


def test_unlabelled_elements_count_from_zero(tmp_path):
    values = RNG.normal(size=(2, 20, 2, 2))
    names = ("b[0, 0]", "b[0, 1]", "b[1, 0]", "b[1, 1]")
    record = np.zeros((2, 20), [("b", float, (2, 2))])
    np.save(tmp_path / "a.npy", record)
    assert as_draws({"b": values}).names == as_draws(tmp_path / "a.npy").names == names
    assert as_draws({"layer": {"w": values[..., 0, :1]}}).names == ("layer.w[0]",)
    draws = as_draws({"z": values[..., 0, :1] + 2j})
    assert draws.names == ("z.real[0]", "z.imag[0]") and (draws.values[..., 1] == 2).all()


@pytest.mark.parametrize("labels", [["a", "a"], ["a" * 300, "b"]])
def test_labels_that_cannot_name_elements_give_way_in_a_tree(labels):
    array = need_module("xarray").DataArray(ar(), {"k": labels}, ("chain", "draw", "k"), name="t")
    assert as_draws(array).names == ("t[0]", "t[1]")


def test_an_export_keeps_shapes_and_labels(tmp_path):
    need_module("h5netcdf")
    az, (tree, *_) = need_module("arviz"), labelled()
    tree.to_netcdf(tmp_path / "a.nc")
    export([str(tmp_path / "a.nc")], tmp_path / "b.nc")
    again = az.from_netcdf(tmp_path / "b.nc").posterior
    for name, variable in tree.posterior.data_vars.items():
        np.testing.assert_array_equal(again[name], variable)
    for name in ("z", "w", "by_day", "by_dose", "by_bin"):
        for own, original in zip(again[name].dims, tree.posterior[name].dims, strict=True):
            np.testing.assert_array_equal(again[own], tree.posterior[original])


@pytest.mark.parametrize("write", [write_netcdf, write_csv])
@pytest.mark.parametrize(
    "names",
    [
        ["lp__", "treedepth__", "b[1,1]", "b[2,1]", "b[1,2]", "b[2,2]", "other__", "mu"],
        ["z[Washington, DC, a]", "z[Washington, DC, b]", "z[Boston, a]", "z[Boston, b]"],
        ["v[007]", "v[7]", "v[ 7]", "n[10]", "n[2]", 'q[a"b]', "q[c]]", "q[]"],
        ["L[1,1]", "L[2,1]", "L[2,2]", "s", "s[1]", "a/b", "a_b", "s_dim_0", "lp", "=a", "'=a"],
        ["z[real]", "z[imag]", "t.1", "u[1].2[1]", "u[1].2[2]", "u[2].1", "m[a,b]", "m[a, b]"],
    ],
)
def test_an_export_reads_back_with_the_same_names(tmp_path, write, names):
    need_module("h5netcdf")
    values = ar(chains=2, draws=30, parameters=len(names))
    write(Draws(values, tuple(names)), tmp_path / "out")
    again = load([str(tmp_path / "out")])
    assert again.names == tuple(names)
    np.testing.assert_array_equal(again.values, values)


def test_statistics_go_out_by_arviz_names_and_come_back_by_stans(tmp_path):
    need_module("h5netcdf")
    az = need_module("arviz")
    ours = ["lp__", "divergent__", "energy__", "accept_stat__", "stepsize__", "treedepth__"]
    ours.append("n_leapfrog__")
    theirs = ["lp", "diverging", "energy", "acceptance_rate", "step_size", "tree_depth", "n_steps"]
    values = (ar(parameters=8) > 0).astype(float)
    write_netcdf(Draws(values, ("mu", *ours)), tmp_path / "a.nc")
    statistics = az.from_netcdf(tmp_path / "a.nc").sample_stats
    assert list(statistics.data_vars) == theirs
    plain = {name: statistics[name].values for name in theirs}
    draws = as_draws(az.from_dict({"posterior": {"mu": values[..., 0]}, "sample_stats": plain}))
    assert draws.names == ("mu", *ours)
    np.testing.assert_array_equal(draws.values, values)


def test_stans_complex_and_tuple_elements_have_cmdstanpys_names():
    munge = need_module("cmdstanpy.utils.stancsv").munge_varname
    headings = ["z.real", "z.2.imag", "z:1", "z.1:2.3.4", "z:2:1.real", "z.3:1"]
    names = [stan_name(heading) for heading in headings]
    assert names == list(map(munge, headings))
    assert all(map(matcher(["z"]).match, [*names, "z.real[0]"]))
    assert not any(map(matcher(["z"]).match, ["z2", "z.scale", "zz[1]"]))
    assert columns_matching(names, ["z[2]", "z[3]"]) == {1, 5}


def test_spaces_after_commas_never_matter():
    names = ("b[1,2]", "c[0, 1]", "c[0, 10]")
    assert (column_named(names, "b[1, 2]"), column_named(names, "c[0,1]")) == (0, 1)
    assert columns_matching(names, ["b[1,  *], c[*,1]"]) == {0, 1}
    result = sd.summary(ar(parameters=3), names, rule=sd.Rule(ignore="c[0,1]"))
    assert tuple(result.names) == ("b[1,2]", "c[0, 10]")


def test_the_nearest_name_is_suggested():
    names = ["alpha", *(f"y_rep[{n}]" for n in range(50_000)), "Sigma"]
    found = [nearest(name, names) for name in ("yrep", "sigma", "alpah", "y_rep(3)", "tau")]
    assert found == ["y_rep[0]", "Sigma", "alpha", "y_rep[0]", None]
    with pytest.raises(sd.InputError, match="Did you mean 'alpha'"):
        column_named(names, "alpah")


def test_the_log_density_is_found_by_name():
    assert log_density(["likelihood", "posterior"]) == (1, 1)
    assert log_density(["a", "deviance"]) == (1, -0.5)
    assert log_density(["minuslogpost"]) == (0, -1)
    assert (log_density(["post", "treated"]), log_density(["prior", "post"])) == (None, (1, 1))


def test_more_chains_than_draws_needs_confirming(tmp_path):
    values = ar(chains=40, draws=20)
    np.save(tmp_path / "a.npy", values)
    for source in (values, {"beta": values}, tmp_path / "a.npy"):
        with pytest.raises(sd.InputError, match="chains=40"):
            as_draws(source)
        with pytest.raises(sd.InputError, match="have 40 chains"):
            as_draws(source, chains=4)
        np.testing.assert_array_equal(as_draws(source, chains=40).values, values)
    assert cli("summary", tmp_path / "a.npy", "--chains", 40).returncode == 0


@pytest.mark.parametrize("index", [[], ["chain", "draw"]])
def test_a_data_frame_reads_as_its_csv(tmp_path, index):
    values = ar(chains=2, draws=50)
    chain, draw = np.indices((2, 50)).reshape(2, -1)
    columns = {"chain": chain, "draw": draw, "model": "HKY"}
    columns |= dict(zip(["posterior", "b[0, 1]"], values.reshape(-1, 2).T, strict=True))
    frame = need_module("pandas").DataFrame(columns)
    frame.to_csv(tmp_path / "a.csv", index=False)
    draws, saved = (
        as_draws(frame.set_index(index) if index else frame),
        as_draws(tmp_path / "a.csv"),
    )
    assert (draws.names, draws.notes) == (saved.names, saved.notes)
    np.testing.assert_array_equal(draws.values, values)
