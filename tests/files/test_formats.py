"""Each sampler's own format, with its quirks."""

import gzip
import io
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from support import ar, need_module, rscript, shared

from streamdiag.analysis.sources import load
from streamdiag.model.errors import InputError

X = ar(chains=2, draws=30, parameters=2).round(6)


def rows(values, delimiter=",", end="\n"):
    return "".join(delimiter.join(map(str, row)) + end for row in values.tolist())


def stan(settings, body, header="lp__,stepsize__,theta.1.2"):
    return f"# stan_version_major = 2\n{settings}{header}\n{body}"


STAN = np.column_stack([X[0], X[1, :, 0]])
ADAPTED = "# Adaptation terminated\n# Step size = 0.5\n"
SAVED = "#  num_warmup = 25 (Default)\n#  save_warmup = true\n#  thin = 10\n"


@pytest.mark.parametrize(
    ("settings", "marker"),
    [(SAVED, ADAPTED), (SAVED, ""), ("# iter=60\n# warmup=3\n", ADAPTED)],
)
def test_stan_warm_up_is_dropped(read, settings, marker):
    draws = read({"a.csv": stan(settings, rows(STAN[:3]) + marker + rows(STAN[3:]))})
    assert draws.names == ("lp__", "stepsize__", "theta[1,2]")
    np.testing.assert_array_equal(draws.values[0], STAN[3:])


def test_stan_fixed_param_has_no_warm_up(read):
    draws = read({"a.csv": stan(SAVED, rows(STAN), "lp__,accept_stat__,z.2.real")})
    assert draws.names[2] == "z[2,real]"
    np.testing.assert_array_equal(draws.values[0], STAN)


def test_stan_row_with_no_end_is_left_even_if_it_looks_whole(read):
    draws = read({"a.csv": stan("", rows(STAN))[:-1]})
    np.testing.assert_array_equal(draws.values[0], STAN[:-1])


def test_stan_file_saved_again_by_a_spreadsheet(read):
    text = stan(SAVED, rows(STAN[:3]) + ADAPTED + rows(STAN[3:]), "lp__,stepsize__,mu")
    lines = text.replace(",", ";").replace(".", ",").splitlines()
    draws = read({"a.csv": "\ufeff" + "".join(f"{x}{';;' * (x[0] == '#')}\r\n" for x in lines)})
    np.testing.assert_array_equal(draws.values[0], STAN[3:])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (stan(SAVED, rows(STAN[:2])), "no draws after warm-up"),
        (stan("# method = variational\n", rows(STAN)), "line 2: .*makes no chains"),
        (stan("", rows(STAN)) * 2, "line 34: a second Stan run"),
        (stan("", rows(STAN) + ADAPTED + rows(STAN)), "line 33: warm-up ends here"),
        (stan("", rows(STAN) + "1,2\n" + rows(STAN)), "line 33: this row has 2 cells"),
    ],
)
def test_stan_files_that_cannot_be_used(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read({"a.csv": text})


def coda_chain(values, delimiter=" ", start=101):
    return "".join(
        f"{start + 5 * n}{delimiter}{x}\n" for column in values.T for n, x in enumerate(column)
    )


@pytest.mark.parametrize("given", [(), ("CODAindex.txt",), ("CODAchain1.txt", "CODAchain2.txt")])
def test_coda_from_the_index_the_chains_or_both(read, given):
    files = {f"CODAchain{n + 1}.txt": coda_chain(X[n]) for n in range(2)}
    draws = read({**files, "CODAindex.txt": "a 1 30\r\nb[1, 2] 31 60\r\n"}, *given)
    assert draws.names == ("a", "b[1, 2]")
    np.testing.assert_array_equal(draws.values, X)


def test_a_missing_coda_chain_is_noticed(read):
    with pytest.raises(InputError, match=r"Found 1 chain .* not 2"):
        read({"p.ind": "a 1 30\nb 31 60\n", "p.out": coda_chain(X[0])}, chains=2)


def test_coda_with_an_index_a_chain(read):
    files = {"p1.ind": "a\t1\t30\nb\t31\t60\n", "p1.out": coda_chain(X[0], "\t")}
    files |= {"p2.out": coda_chain(X[1, :, ::-1], "\t"), "p2.ind": "b\t1\t30\na\t31\t60\n"}
    np.testing.assert_array_equal(read(files).values, X)


def test_coda_nodes_are_aligned_by_iteration(read):
    chain = coda_chain(X[0, :, :1]) + coda_chain(X[0, 10:, 1:], start=151)
    draws = read({"p.ind": "a 1 30\nb 31 50\n", "p.out": chain})
    np.testing.assert_array_equal(draws.values[0], X[0, 10:])


def test_coda_chain_that_is_cut(read):
    with pytest.raises(InputError, match=r"p\.out, line 58: .*58 values"):
        read({"p.ind": "a 1 30\nb 31 60\n", "p.out": coda_chain(X[0, :29])})


def matlab(name, values, planned=None):
    shape = f"{planned or len(values)},{values.shape[1]}"
    return f"{name} = zeros({shape});\n{name} = [{rows(values, ' ', ' ' + chr(10))}];\n"


def test_queso_with_its_siblings_and_a_rerun(read):
    files = {
        "ip_raw_chain.m": matlab("ip_mh_rawChain_unified", X[1])
        + matlab("ip_mh_rawChain_unified", X[0], "3e+01"),
        "ip_raw_chain_loglikelihood.m": matlab("ip_logLike_unified", X[1, :, :1]),
        "ip_raw_chain_logtarget.m": matlab("ip_logTarget_unified", X[1, :, 1:]),
        "sipOutput_sub0.m": "ip_mh_rejected = 0.1;\nip_mh_rejected = 0.25;\n",
    }
    for draws in (read(files), read(files, "ip_raw_chain.m")):
        assert draws.names == ("x[1]", "x[2]", "loglik__", "lp__")
        np.testing.assert_array_equal(draws.values[0], np.hstack(X))
        assert "the last is used" in str(draws.notes)
        assert "rejection proportion of 0.25" in str(draws.notes)


def test_queso_periodic_scalars_repeat_and_stay_unfilled(read):
    periods = [X[1, :, :1] * (np.arange(30) < filled)[:, None] for filled in (9, 19, 29)]
    files = {
        "c_sub0.m": matlab("ip_mh_rawChain_sub0", X[0]),
        "c_logtarget_sub0.m": matlab("ip_logTarget_sub0", np.vstack(periods), 30),
    }
    np.testing.assert_array_equal(read(files).values[0], np.hstack(X)[:29, :3])


def test_queso_text(read):
    files = {
        "c.txt": "".join(f"30 2\n{rows(chain, ' ')}" for chain in X),
        "c_loglikelihood.txt": f"30 1\n{rows(X[0, :, :1])}",
    }
    np.testing.assert_array_equal(read(files).values[0], np.column_stack([X[1], X[0, :, 0]]))


@pytest.mark.parametrize("size", ["1.2.3,2", "1e999,2", "30,0"])
def test_queso_with_a_damaged_size_is_refused(read, size):
    with pytest.raises(InputError):
        read({"a.m": matlab("x", X[0]).replace("30,2", size)})


def test_two_columns_that_start_with_whole_numbers_are_not_quesos(read):
    values = np.vstack([[5, 2], X[0]])
    np.testing.assert_array_equal(read("5 2\n" + rows(X[0], " ")).values[0], values)
    counted = "".join(f"{100 * n} {x}\n" for n, x in enumerate(X[0, :, 0], 2))
    np.testing.assert_array_equal(read(f"100 2\n{counted}").values[0, :, 0], [2, *X[0, :, 0]])


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(f"./{name}", text)
    return {"a.zip": packed.getvalue()}


def test_the_files_beside_a_chain_are_found_when_packed(read):
    queso = {"c.txt": f"30 2\n{rows(X[0], ' ')}", "c_logtarget.txt": f"30 1\n{rows(X[1, :, :1])}"}
    gzipped = {f"{name}.gz": gzip.compress(text.encode()) for name, text in queso.items()}
    for files in (zipped(queso), gzipped):
        np.testing.assert_array_equal(read(files).values[0], np.hstack(X)[:, :3])
    draws = read(zipped({"g_1.txt": " 2  9.5  0.1\n 1  8.5  0.2\n", "g.paramnames": "x\n"}))
    assert (draws.names[1], draws.values[0, :, 1].tolist()) == ("x", [0.1, 0.1, 0.2])


def test_json_chains_are_cut_to_the_shortest(read):
    draws = read({"a.json": json.dumps([{"a": X[0, :, 0].tolist()}, {"a": X[1, :20, 0].tolist()}])})
    np.testing.assert_array_equal(draws.values, X[:, :20, :1])
    assert "the first 20 of each" in draws.notes[0]


def log(counts, values, end="\t\n"):
    pairs = zip(counts, values.tolist(), strict=True)
    return "".join(f"{count}\t{a}\t{{1.5, 2}}\t{b}\tHKY{end}" for count, (a, b) in pairs)


HEADER = "state\ttree height\tset\tkappa.1\tmodel"


@pytest.mark.parametrize("end", ["\t\n", "\r", "\r\n"])
def test_log_with_text_cells_and_comments(read, end):
    text = f"# BEAST{end}[ID: 12]{end}{HEADER}{end}{log(range(30), X[0], end)}"
    draws = read({"a.log": text})
    assert draws.names == ("tree height", "kappa.1")
    np.testing.assert_array_equal(draws.values[0], X[0])
    assert draws.notes == ("Not parameters: state (counter); set, model (bookkeeping, text).",)


@pytest.mark.parametrize("counts", [range(0, 3000, 100), [1, *range(100, 3000, 100)], range(7, 37)])
def test_resumed_log_counts_each_iteration_once(read, counts):
    text = f"{HEADER}\n{log(counts[:20], X[0, :20])}{HEADER}\n{log(counts[15:], X[0, 15:])}"
    draws = read({"a.log": text})
    np.testing.assert_array_equal(draws.values[0], X[0])
    assert draws.notes[1:] == ("a.log repeats 5 iterations; each counts once.",)


def test_gap_in_a_log_is_reported_and_not_filled(read):
    draws = read({"a.log": f"{HEADER}\n{log([*range(0, 200, 10), *range(300, 400, 10)], X[0])}"})
    np.testing.assert_array_equal(draws.values[0], X[0])
    assert "1 gap in state, the first from 190 to 300" in draws.notes[1]


def test_replicates_are_chains(read):
    body = "".join(f"{n}\t{n % 2}\t{X[n % 2, n // 2, 0]}\n" for n in range(60))
    draws = read({"a.p": f"Iteration\tReplicate_ID\tmu\n{body}"})
    np.testing.assert_array_equal(draws.values, X[:, :, :1])


def test_weights_repeat_rows(read):
    body = " 2  9.5  0.1\n 1  8.5  0.2\n 3  7.5  0.3\n"
    cobaya = read({"c.1.txt": f"#  weight minuslogpost x\n{body}"})
    getdist = read({"g_1.txt": body, "g.paramnames": "x*\t\\chi x\n"})
    for draws in (cobaya, getdist):
        assert draws.names[1] == "x"
        np.testing.assert_array_equal(draws.values[0, :, 1], [0.1, 0.1, 0.2, 0.3, 0.3, 0.3])
    with pytest.raises(InputError, match=r"line 4: the weight 0\.5"):
        read({"g_1.txt": body + "0.5 1.5 0.4\n"})


def test_npy(tmp_path):
    path = tmp_path / "a.npy"
    for saved, expected in ((X, X), (X[0], X[:1]), (X[0, :, 0], X[:1, :, :1])):
        np.save(path, saved)
        np.testing.assert_array_equal(load([str(path)]).values, expected)
    for saved, cause in (
        (X.swapaxes(0, 1), "30 chains of 2 draws"),
        (np.array([{}]), "not a whole array"),
    ):
        np.save(path, saved)
        with pytest.raises(InputError, match=cause):
            load([str(path)])
    path.write_bytes(path.read_bytes().replace(b"}", b"("))
    with pytest.raises(InputError, match="not a whole array"):
        load([str(path)])


def test_netcdf_from_arviz(tmp_path):
    need_module("h5netcdf")
    xarray, path = need_module("xarray"), tmp_path / "a.nc"
    theta = np.random.default_rng(0).normal(size=(2, 30, 2, 3))
    theta[1, 25:] = np.nan  # as nutpie pads an interrupted chain
    posterior = xarray.Dataset({"theta": (("draw", "chain", "i", "j"), theta.swapaxes(0, 1))})
    statistics = xarray.Dataset({"diverging": (("chain", "draw"), X[..., 0] > 1)})
    tree = xarray.DataTree.from_dict({"posterior": posterior, "sample_stats": statistics})
    tree.to_netcdf(path, engine="h5netcdf")
    draws = load([str(path)])
    for name, expected in (("theta[1, 0]", theta[:, :, 1, 0]), ("divergent__", X[..., 0] > 1)):
        np.testing.assert_array_equal(draws.values[..., draws.names.index(name)], expected[:, :25])
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match="not a whole NetCDF file"):
        load([str(path)])


def test_tables_that_r_writes(tmp_path):
    rscript(
        f"""setwd("{tmp_path}"); x <- example_draws(); m <- unclass(as_draws_matrix(x))
        write.csv(as_draws_df(x), "a.csv"); write.csv2(as_draws_df(x), "b.csv")
        write.table(m, "c.txt"); writeBin(as.vector(t(m)), "truth")""",
        "posterior",
    )
    truth = np.fromfile(tmp_path / "truth")
    for name, chains in (("a.csv", 4), ("b.csv", 4), ("c.txt", 1)):
        draws = load([str(tmp_path / name)])
        np.testing.assert_allclose(draws.values, truth.reshape(chains, -1, 10), rtol=1e-13)


def test_the_corpus_matches_its_reference_values():
    need_module("h5netcdf")
    folder = sys.executable.rpartition("/")[0]
    done = subprocess.run(
        [sys.executable, shared("tools/check-corpus")],
        env={**os.environ, "PATH": folder},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
