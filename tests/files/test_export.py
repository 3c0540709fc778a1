"""Exports, opened by the tools that they are for."""

import csv
import gzip
import json
import subprocess
import zipfile

import numpy as np
import pytest
from stan_support import cmdstan, compiled
from support import ar, cli, need_module, rscript

import streamdiag as sd
from streamdiag.analysis.export import export
from streamdiag.analysis.sources import load
from streamdiag.formats.netcdf import write_netcdf
from streamdiag.formats.tables import write_csv
from streamdiag.model.draws import Draws
from streamdiag.model.errors import InputError

NAMES = ["lp__", "divergent__", "mu", "Z[1,1]", "Z[2,1]", "Z[1,2]", "Z[2,2]", "b[0]", "b[1]"]


def write_chains(folder, names=NAMES):
    x = ar(chains=2, draws=50, parameters=len(names))
    x[..., 1] = x[..., 1] > 1
    paths = [folder / f"chain{chain}.csv" for chain in range(2)]
    for path, values in zip(paths, x, strict=True):
        with path.open("w") as file:
            csv.writer(file).writerows([names, *values.tolist()])
    return x, list(map(str, paths))


def test_arviz_opens_netcdf_with_variables_in_their_shapes(tmp_path):
    need_module("h5netcdf")
    az = need_module("arviz")
    x, paths = write_chains(tmp_path)
    assert cli("export", *paths, "--out", tmp_path / "a.nc", "--burn-in", 10).returncode == 0
    tree = az.from_netcdf(tmp_path / "a.nc")
    np.testing.assert_array_equal(tree.posterior["Z"][:, :, 1, 0], x[:, 10:, 4])
    np.testing.assert_array_equal(tree.posterior["b"].sel(b_dim_0=0), x[:, 10:, 7])
    np.testing.assert_array_equal(tree.sample_stats["diverging"], x[:, 10:, 1] > 0)
    assert len(az.summary(tree)) == 7
    again = load([str(tmp_path / "a.nc")])
    np.testing.assert_array_equal(again.values[..., again.names.index("lp__")], x[:, 10:, 0])


def test_netcdf_loses_no_column_whatever_its_name(tmp_path):
    need_module("h5netcdf")
    names = ["a/b", "a_b", "L[1,1]", "L[2,1]", "L[2,2]", "t[x]", "t[y]", "t_dim_0", "s", "s[1]"]
    x, paths = write_chains(tmp_path, [*names, "draw", "v[1]", "v[01]"])
    export(paths, tmp_path / "a.nc")
    again = load([str(tmp_path / "a.nc")])
    np.testing.assert_array_equal(np.sort(again.values), np.sort(x))


def test_netcdf_keeps_walkers_in_their_ensemble_and_the_limit_on_depth(tmp_path):
    need_module("h5netcdf")
    write_netcdf(Draws(ar(), ("a", "b"), groups=(0, 0, 1, 1), max_treedepth=7), tmp_path / "a.nc")
    again = load([str(tmp_path / "a.nc")])
    assert (again.groups, again.max_treedepth) == ((0, 0, 1, 1), 7)
    with pytest.raises(InputError, match="not 3"):
        load([str(tmp_path / "a.nc")], chains=3)


@pytest.mark.parametrize("groups", [(0,) * 12, (0,) * 6 + (1,) * 6, tuple(range(12))])
def test_a_csv_keeps_walkers_in_their_ensemble(tmp_path, groups):
    values = np.random.default_rng(0).normal(size=(12, 150, 2))
    write_csv(Draws(values, ("a", "b"), groups=groups), tmp_path / "a.csv")
    again = load([str(tmp_path / "a.csv")])
    assert (again.names, again.groups) == (("a", "b"), groups)
    np.testing.assert_array_equal(again.values, values)


def test_posterior_reads_the_csv(tmp_path):
    x, paths = write_chains(tmp_path)
    export(paths, tmp_path / "a.csv")
    np.testing.assert_array_equal(load([str(tmp_path / "a.csv")]).values, x)
    printed = rscript(
        f"""d <- as_draws_df(read.csv("{tmp_path / "a.csv"}", check.names = FALSE))
        cat(nchains(d), sprintf("%.15g", rhat(extract_variable_matrix(d, "Z[2,1]"))))""",
        "posterior",
    )
    assert list(map(float, printed.split())) == pytest.approx([2, sd.summary(x)["rhat"][4]])


def test_a_name_never_becomes_a_formula(tmp_path):
    _, paths = write_chains(tmp_path, ["=cmd|x", "@b", "+c"])
    export(paths, tmp_path / "a.csv")
    heading = next(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert heading[3:] == ["'=cmd|x", "'@b", "'+c"]


def test_nothing_is_overwritten_unasked(tmp_path):
    _, paths = write_chains(tmp_path)
    (tmp_path / "mine.csv").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for out, options, cause in (
        ("mine.csv", {}, "--force"),
        ("chain0.csv", {"force": True}, "being read"),
        ("mine.csv", {"force": True, "burn_in": 50}, "cannot be kept"),
        ("a.xlsx", {}, "End its name"),
        ("folder", {}, "not a file that Stan wrote"),
    ):
        with pytest.raises(InputError, match=cause):
            export(paths, tmp_path / out, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_run_is_summarised_and_exported_over_its_verdicts_range(tmp_path):
    x = ar(draws=4000) + 40 * np.exp(-np.arange(4000) / 20)[:, None]
    with sd.start("exported", names=["a", "b"], chains=4) as run:
        for number, values in enumerate(x):
            run.chain(number).extend(values)
        verdict = run.wait(60)
    kept = x[:, verdict.burn_in : verdict.draws]
    assert 0 < verdict.burn_in < verdict.draws < 4000
    export(["exported"], tmp_path / "a.csv")
    np.testing.assert_array_equal(load([str(tmp_path / "a.csv")]).values, kept)
    np.testing.assert_array_equal(sd.summary(run)["rhat"], sd.summary(kept)["rhat"])
    assert "the verdict's range" in cli("summary", "exported").stdout


@pytest.mark.parametrize(
    "settings",
    ["", "save_warmup=true thin=3 algorithm=hmc metric=dense_e", "algorithm=hmc metric=unit_e"],
)
def test_stans_tools_load_mended_copies(tmp_path, settings):
    cmdstanpy = need_module("cmdstanpy")
    (tmp_path / "data.json").write_text('{"N": 2}')
    paths = [tmp_path / f"out_{chain}.csv" for chain in (1, 2)]
    for chain, path in enumerate(paths, 1):
        words = f"sample num_samples=600 {settings} id={chain} data file=data.json output"
        words += f" file={path.name} save_cmdstan_config=true"
        subprocess.run([compiled(), *words.split()], cwd=tmp_path, check=True, capture_output=True)
    whole = cmdstanpy.from_output_files(tmp_path).draws()
    config = json.loads((tmp_path / "out_1_config.json").read_text())
    for chain, path in enumerate(paths, 1):
        path.write_bytes(path.read_bytes()[: -3000 * chain])
    length = load(list(map(str, paths))).values.shape[1]
    before = [path.read_bytes() for path in paths]

    export(list(map(str, sorted(tmp_path.glob("out*")))), tmp_path / "mended", burn_in=7)
    fit = cmdstanpy.from_output_files(tmp_path / "mended")
    np.testing.assert_array_equal(fit.draws(), whole[7:length])
    assert fit.step_size == pytest.approx(whole[0, :, 2], rel=1e-5)
    assert "unit_e" in settings or fit.inv_metric.shape[:2] == (2, 4)
    rebuilt = json.loads((tmp_path / "mended/out_1_config.json").read_text())
    assert rebuilt["method"]["sample"]["algorithm"] == config["method"]["sample"]["algorithm"]
    command = [cmdstan() / "bin/stansummary", *(tmp_path / "mended").glob("*.csv")]
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert [path.read_bytes() for path in paths] == before

    (tmp_path / "out_1.csv.gz").write_bytes(gzip.compress(before[0]))
    export([str(tmp_path / "out_1.csv.gz")], tmp_path / "unpacked", burn_in=7, draws=length)
    assert (tmp_path / "unpacked/out_1.csv").read_text() == (
        tmp_path / "mended/out_1.csv"
    ).read_text()


STAN = """# stan_version_major = 2
#     num_samples = 9
#     thin = 1
lp__,a
# Adaptation terminated
# Step size = 0.5
# 0.5, 1.5
1.5,2.5
3.5,4.5
"""


def test_a_zipped_stan_file_with_old_line_ends_is_mended_whole(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("fit.csv", STAN.replace("\n", "\r"))
    export([str(tmp_path / "a.zip")], tmp_path / "out")
    assert load([str(tmp_path / "out/fit_1.csv")]).values.tolist() == [[[1.5, 2.5], [3.5, 4.5]]]


def test_a_blank_line_such_as_rstan_writes_is_no_draw_of_a_mended_file(tmp_path):
    (tmp_path / "fit.csv").write_text(STAN.replace("1.5,2.5", "\n1.5,2.5\n"))
    export([str(tmp_path / "fit.csv")], tmp_path / "out", burn_in=1)
    assert load([str(tmp_path / "out/fit_1.csv")]).values.tolist() == [[[3.5, 4.5]]]


@pytest.mark.parametrize(
    "text",
    [
        STAN.replace(",", ";"),
        STAN.replace("major = 2", "major = 2,"),
        f"My run\n{STAN}",
        STAN.replace("thin = 1", "thin = x"),
        STAN.replace("0.5, 1.5", "0.5, x"),
    ],
    ids=range(5),
)
def test_a_stan_file_that_was_changed_is_not_mended(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match="cannot be mended"):
        export([str(tmp_path / "a.csv")], tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))
