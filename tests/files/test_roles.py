"""Each kind of table that samplers write: which columns are what, and which rows go together."""

import bz2
import gzip
import json
import lzma
import tracemalloc
import zipfile

import numpy as np
import pytest
from scipy.signal import lfilter
from support import ar, cli, need_module, rscript

import streamdiag as sd
from streamdiag.analysis.sources import as_draws
from streamdiag.formats.interleaving import interleaved
from streamdiag.model.errors import InputError

X = ar(chains=4, draws=300).round(6)
ONE = X[0]
COUNT = np.arange(300)
RNG = np.random.default_rng(0)


def table(header, *columns, between=","):
    rows = zip(*(np.broadcast_to(column, len(columns[-1])) for column in columns), strict=True)
    lines = [header.replace(",", between)] * bool(header)
    return "\n".join([*lines, *(between.join(map(str, row)) for row in rows), ""])


def in_turn(x):
    """Columns as an ensemble writes them: every walker, step by step."""
    return x.swapaxes(0, 1).reshape(-1, x.shape[2]).T


def end_to_end(x):
    return x.reshape(-1, x.shape[2]).T


def same(draws, values, names=("a", "b")):
    assert draws.names == names
    np.testing.assert_array_equal(draws.values, values)


# Counters


@pytest.mark.parametrize("name", ["it", "nstep", "Unnamed: 0", "x"])
@pytest.mark.parametrize(
    "counts", [COUNT, 1_000_100 + 100 * COUNT, np.maximum(1, 50 * COUNT), COUNT / 4]
)
def test_a_column_that_rises_in_equal_steps_is_a_counter_in_any_place(read, name, counts):
    if name == "it" and counts[1] % 1:
        name = "time"
    draws = read(table(f"a,{name},b", ONE[:, 0], counts, ONE[:, 1]))
    same(draws, X[:1])
    assert draws.notes == (f"Not parameters: {name} (counter).",)


@pytest.mark.parametrize("name", ["x", "id", "index", "state", "Sample", "iter", "draw", "run"])
@pytest.mark.parametrize("kind", ["counts", "walk", "climb"])
def test_whole_numbers_that_do_not_are_a_parameter_whatever_their_name(read, name, kind):
    rng = np.random.default_rng(1)
    values = {
        "counts": rng.poisson(1000, 300),
        "walk": np.cumsum(rng.choice([-1, 1], 300)),
        "climb": np.r_[np.arange(5), rng.poisson(6, 295)],
    }[kind]
    draws = read(table(f"{name},b", values, ONE[:, 1]))
    same(draws, np.column_stack([values, ONE[:, 1]])[None], (name, "b"))


@pytest.mark.parametrize("name", ["k", "state"])
def test_a_counter_that_starts_to_wander_is_refused_and_the_option_settles_it(read, name):
    text = table(f"{name},b", np.r_[np.arange(100), RNG.integers(60, 99, 200)], ONE[:, 1])
    with pytest.raises(InputError, match="--counter none"):
        read(text)
    assert read(text, counter="none").names == (name, "b")


def test_an_uneven_counter_is_judged_until_the_option_names_it(read):
    text = table("iter,a,b", np.cumsum(RNG.integers(1, 9, 300)), *ONE.T)
    assert "--counter iter" in read(text).notes[0]
    for given in ("iter", 1):
        same(read(text, counter=given), X[:1])


def test_shuffled_draws_of_posterior_are_refused(read):
    with pytest.raises(InputError, match="Sort rows"):
        read(table(".draw,a,b", RNG.permutation(300), *ONE.T))


# Statistics and bookkeeping


@pytest.mark.parametrize(
    "header",
    [
        "divergent__,stepsize__,energy__",
        "diverging,step_size,energy",
        "numerical_error,step_size,hamiltonian_energy",
        "sample_stats.diverging,sample_stats.step_size,sample_stats.energy",
    ],
)
def test_each_samplers_statistics_are_known_and_its_divergences_count(read, header):
    x = ar(0, chains=1, draws=3000, parameters=2)[0]
    draws = read(table(f"{header},a", np.arange(3000) % 97 == 5, 0.5, *x.T))
    assert draws.names == ("divergent__", "stepsize__", "energy__", "a")
    assert draws.notes == (f"Not parameters: {header.replace(',', ', ')} (sampler statistic).",)
    assert sd.summary(draws).judgement.status == "suspect"


def test_a_data_frame_of_arvizs_groups():
    columns = {("posterior", "a"): ONE[:, 0], ("sample_stats", "diverging"): ONE[:, 1] > 2}
    frame = need_module("pandas").DataFrame({"chain": 0, "draw": COUNT, **columns})
    assert as_draws(frame).names == ("('posterior', 'a')", "divergent__")


@pytest.mark.parametrize("names", [(2001, 2002), (0, 1), ("a", 5), ("#a", "inf"), ("a\nz", "b")])
def test_a_data_frames_headings_are_never_taken_for_a_draw(names):
    counts = np.random.default_rng(0).poisson(9, (300, 2))
    frame = need_module("pandas").DataFrame(counts, columns=names)
    same(as_draws(frame), counts[None], tuple(map(str, names)))


def test_no_row_of_a_data_frame_is_a_comment():
    notes = np.random.default_rng(0).choice(["#1", "#2, again", "other"], 300)
    frame = need_module("pandas").DataFrame({"note": notes, "a": ONE[:, 0], "b": ONE[:, 1]})
    same(as_draws(frame), X[:1])


@pytest.mark.parametrize("header", ["energy,depth", "time,topo", "step_size,weight", "post,tune"])
def test_plain_words_are_parameters_outside_the_layout_that_has_them(read, header):
    draws = read(table(header, *ONE.T))
    same(draws, X[:1], tuple(header.split(",")))
    assert draws.notes == ()


@pytest.mark.parametrize("start", ["iter", "#iter", "#cycle"])
def test_phylobayes_times_are_bookkeeping(read, start):
    times = RNG.gamma(9, size=(2, 300))
    draws = read(table(f"{start},time,topo,loglik,length", COUNT, *times, *ONE.T, between="\t"))
    same(draws, X[:1], ("loglik", "length"))
    assert "time, topo (bookkeeping); loglik (log density)" in draws.notes[0]


def test_rows_flagged_as_warm_up_are_no_draws(read):
    draws = read(table("warmup,iter,a,b", COUNT < 100, np.r_[:100, :200], *ONE.T))
    np.testing.assert_array_equal(draws.values[0, :, 1:], ONE[100:])
    assert "100 rows of warm-up" in draws.notes[1]


# Weights, and what is no Markov chain

REPEATS = RNG.geometric(0.4, 300)


@pytest.mark.parametrize(
    ("header", "options"),
    [("weight,like,b", {}), ("n,like,b", {"weights": "n"}), ("", {"weights": 1})],
)
def test_whole_weights_repeat_their_rows(read, header, options):
    draws = read(table(header, REPEATS, *ONE.T, between=" "), **options)
    np.testing.assert_array_equal(draws.values[0], np.repeat(ONE, REPEATS, axis=0))
    assert "(weight)" in draws.notes[0]


@pytest.mark.parametrize(
    ("header", "weights"),
    [
        ("weight,a,b", REPEATS),
        ("", REPEATS),
        ("weight,like,b", 3 + REPEATS % 4),
        ("weights,a,b", RNG.random(300)),
        ("logwt,a,b", ONE[:, 0]),
    ],
)
def test_what_may_be_weights_is_refused_until_the_option_says(read, header, weights):
    text = table(header, weights, *ONE.T)
    with pytest.raises(InputError, match="--weights none"):
        read(text)
    np.testing.assert_array_equal(read(text, weights="none").values[0, :, 0], weights)


def test_weights_that_would_fill_the_memory_are_refused(read):
    with pytest.raises(InputError, match=r"line 3: .*--weights none"):
        read(table("n,a,b", 999_000 + REPEATS, *ONE.T), weights="n")
    stuck_at_first = read(table("n,a,b", np.r_[50_000, REPEATS[1:]], *ONE.T), weights="n")
    assert stuck_at_first.values.shape[1] == 50_000 + REPEATS[1:].sum()


def cobaya(temperature):
    chi2 = (ONE**2).sum(axis=1)
    header = "#,weight,minuslogpost,a,b,minuslogprior,chi2"
    return table(header, 2, (4 + chi2 / 2) / temperature, *ONE.T, 4, chi2, between=" ")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (cobaya(2), "temperature 2,"),
        (cobaya(1.05), "temperature 1.05"),
        (cobaya(1).replace("\n2 ", "\n0.5 "), "line 2: the weight 0.5"),
        (table("a,.log_weight", *ONE.T), "importance weights"),
        (table("lp__,log_g__,a", 0, *ONE.T), "variational"),
        ("# stan_version_major=2\n" + table("lp__,log_g__,a", 0, *ONE.T), "variational"),
        (table("lp_approx__,a", *ONE.T), "approximation"),
        (table("#a,b\n#sampler=multinest", *ONE.T, between="\t"), "multinest"),
    ],
    ids=range(8),
)
def test_what_is_no_markov_chain_of_the_posterior_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_cobayas_companions_in_a_glob(tmp_path):
    for name in ("1.txt", "2.txt", "covmat", "progress", "checkpoint", "input.yaml", "minimum.txt"):
        (tmp_path / f"run.{name}").write_text(cobaya(1) if name[0].isdigit() else "1.5 2.5\n")
    draws = as_draws(tmp_path / "run.*")
    assert draws.values.shape == (2, 600, 5)
    assert "run.covmat" in draws.notes[0]


# Walkers and chains

WALKER, STEP = np.tile(np.arange(4), 300), np.repeat(COUNT, 4)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (table("#a,b\n#sampler=emcee\n#walkers=4\n## END_OF_INI", *in_turn(X), between="\t"), {}),
        (table("# nwalkers: 4\na,b", *in_turn(X)), {}),
        (table("step,walker,a,b", STEP, WALKER, *in_turn(X)), {}),
        (table("walker_id,a,b", np.sort(WALKER), *end_to_end(X)), {}),
        (table("a,b", *in_turn(X)), {"walkers": 4}),
        (table("t,k,a,b", STEP, WALKER, *in_turn(X)), {"walkers": 4}),
    ],
    ids=range(6),
)
def test_walkers_are_one_group(read, text, options):
    draws = read(text, **options)
    same(draws, X)
    assert draws.groups == (0,) * 4


def test_each_file_or_chain_of_walkers_is_a_group(tmp_path, read):
    paths = [tmp_path / "1.csv", tmp_path / "2.csv"]
    for path, pair in zip(paths, (X[:2], X[2:]), strict=True):
        path.write_text(table("a,b", *in_turn(pair)))
    labelled = read(table("chain,walker,a,b", WALKER // 2, WALKER % 2, *in_turn(X)))
    for draws in (as_draws(paths, walkers=2), labelled):
        same(draws, X)
        assert draws.groups == (0, 0, 1, 1)


def test_the_settings_of_a_sampler_that_was_not_used_do_not_count(read):
    text = table("#a,b\n#sampler=metropolis\n## walkers = 4", *ONE.T, between="\t")
    same(read(text), X[:1])


def test_emcees_own_backend_and_arrays(tmp_path):
    emcee, _ = need_module("emcee"), need_module("h5py")
    backend = emcee.backends.HDFBackend(tmp_path / "a.h5")
    sampler = emcee.EnsembleSampler(12, 2, lambda x: -x @ x / 2, backend=backend)
    start = emcee.State(RNG.normal(size=(12, 2)), random_state=np.random.RandomState(0).get_state())
    for step, _ in enumerate(sampler.sample(start, iterations=500), 1):
        if step == 80:
            break
    steps, flat = sampler.get_chain(), sampler.get_chain(flat=True)
    saved = as_draws(tmp_path / "a.h5")
    expected = np.dstack([steps, sampler.get_log_prob()]).swapaxes(0, 1)
    same(saved, expected, ("x[0]", "x[1]", "lp__"))
    np.save(tmp_path / "flat.npy", flat)
    with pytest.raises(InputError, match="walkers=12"):
        as_draws(tmp_path / "flat.npy")
    for source in (steps, flat, tmp_path / "flat.npy"):
        draws = as_draws(source, walkers=12)
        np.testing.assert_array_equal(draws.values, expected[..., :2])
        assert draws.groups == saved.groups == (0,) * 12


@pytest.mark.parametrize(
    ("walkers", "phi", "apart"), [(2, 0.9, 0), (2, 0, 9), (3, -0.5, 9), (126, 0.9, 0)]
)
def test_unannounced_interleaving_is_refused_with_its_count(read, walkers, phi, apart):
    x = ar(phi, walkers, 4000 // walkers)
    x[-1, :, 0] += apart
    text = table("a,b", *in_turn(x))
    with pytest.raises(InputError, match=f"--walkers {walkers} "):
        read(text)
    assert len(read(text, walkers=1).values) == 1


def test_rows_that_were_copied_twice_are_refused(read):
    with pytest.raises(InputError, match="repeats the same 300 rows"):
        read(table("a,b", *np.tile(ONE.T, 2)))


def test_walkers_end_to_end_are_not_read_in_turn(read):
    x = ar(0.9, 32, 200)
    with pytest.raises(InputError, match="not 32 walkers in turn"):
        read(table("a,b", *end_to_end(x)), walkers=32)
    as_one = x[:1] + 0.01 * x
    same(read(table("a,b", *in_turn(as_one)), walkers=32), as_one)


def test_a_wrong_count_of_walkers_is_refused(read):
    with pytest.raises(InputError, match="32 interleaved chains, not 30"):
        read(table("a,b", *in_turn(ar(0.9, 32, 90))), walkers=30)


def test_no_single_chain_is_taken_for_several():
    for seed in range(15):
        rng = np.random.default_rng(seed)
        noise, slow = rng.normal(size=(1024, 4)), ar(0.995, 1, 1024, 4, seed)[0]
        accepted = np.maximum.accumulate(np.arange(1024) * (rng.random(1024) < 0.3))
        chains = [
            *(ar(phi, 1, 1024, 4, seed)[0] for phi in (-0.999, -0.9, -0.4, 0, 0.9)),
            lfilter([1], [1, 0.95, 0.9], noise, axis=0),  # swings with a period of three
            noise / rng.normal(size=(1024, 4)),
            noise[accepted],
            1.0 * (noise > 1),
            noise * (slow > 0),
            noise + 50 * np.exp(-np.arange(1024) / 30)[:, None],
        ]
        assert [interleaved(rows) for rows in chains] == [None] * len(chains), seed


@pytest.mark.parametrize(("name", "stem"), [("run", "r"), ("from", "chain "), ("file", "out")])
@pytest.mark.parametrize("order", [in_turn, end_to_end])
def test_a_chain_column_of_text(read, name, stem, order):
    labels = [f"{stem}{n}" for n in (WALKER if order is in_turn else np.sort(WALKER))]
    draws = read(table(f"{name},a,b", labels, *order(X)))
    same(draws, X)
    assert draws.groups is None


@pytest.mark.parametrize("labels", [np.array([3, 11, 12, 40]), np.array(list("wxyz"))])
@pytest.mark.parametrize("order", [in_turn, end_to_end])
def test_a_column_that_parts_the_rows_is_refused_by_name(read, labels, order):
    text = table("core,a,b", labels[WALKER if order is in_turn else np.sort(WALKER)], *order(X))
    with pytest.raises(InputError, match="--chain-column core"):
        read(text)
    same(read(text, chain_column="core"), X)


def test_an_indicator_that_switches_once_is_a_parameter(read):
    assert read(table("z,a,b", 1 * (COUNT > 110), *ONE.T)).names == ("z", "a", "b")


def test_chains_that_each_start_the_count_again(read):
    text = table("iter,a,b", np.tile(COUNT, 4), *end_to_end(X))
    with pytest.raises(InputError, match="--chains N"):
        read(text)
    same(read(text, chains=4), X)
    with pytest.raises(InputError, match="Found 4 chains"):
        read(text, chains=3)


def test_chains_side_by_side_as_r_writes_them(tmp_path):
    rscript(
        f"""setwd("{tmp_path}"); x <- subset_draws(example_draws(), c("mu", "tau"))
        a <- unclass(x); each <- lapply(1:4, function(k) a[, k, ])
        write.csv(a, "array.csv"); write.csv(data.frame(a), "frame.csv")
        write.csv(each, "list.csv"); write.csv(do.call(cbind, each), "bound.csv")
        write.csv(setNames(each, paste0("chain", 1:4)), "named.csv")
        write.csv(aperm(a, c(1, 3, 2)), "last.csv")
        dimnames(a)[[2]] <- paste0("chain:", 1:4); write.csv2(a, "rstan.csv")
        writeBin(as.vector(aperm(a, c(3, 1, 2))), "truth")""",
        "posterior",
    )
    truth = np.fromfile(tmp_path / "truth").reshape(4, -1, 2)
    with pytest.raises(InputError, match=r"side by side\. Give chains=4"):
        as_draws(tmp_path / "last.csv")
    for name in ("array", "frame", "list", "bound", "named", "rstan", "last"):
        draws = as_draws(tmp_path / f"{name}.csv", chains=4 if name == "last" else None)
        assert draws.names == ("mu", "tau"), name
        np.testing.assert_allclose(draws.values, truth, rtol=1e-13)
    assert len(as_draws(tmp_path / "array.csv", chain_column="none").names) == 8


@pytest.mark.parametrize(
    "header",
    ["b.1,b.2,b.1.1,b.2.1", "a...1,b...2,a...3,b...4", "a_chain1,b_chain1,a_chain2,b_chain2"],
)
def test_other_headings_of_chains_side_by_side(read, header):
    np.testing.assert_array_equal(read(table(header, *X[0].T, *X[1].T)).values, X[:2])


def test_chains_side_by_side_with_a_column_of_none_are_refused(read):
    with pytest.raises(InputError, match="side by side"):
        read(table("chain1.a,chain2.a,b", *X[:3, :, 0]))


def test_chains_that_write_in_no_fixed_order(read):
    chain = np.random.default_rng(0).permutation(WALKER)
    rows = np.empty((1200, 2))
    rows[np.argsort(chain, kind="stable")] = X.reshape(-1, 2)
    same(read(table("run,a,b", [f"r{n}" for n in chain], *rows.T)), X)
    with pytest.raises(InputError, match="--chain-column worker"):
        read(table("worker,a,b", chain, *rows.T))


def test_an_option_that_cannot_apply_is_refused(read):
    with pytest.raises(InputError, match="--counter a does not apply to Stan's"):
        read("# stan_version_major = 2\n" + table("lp__,a", *ONE.T), counter="a")
    with pytest.raises(InputError, match="weights='a' does not apply"):
        sd.summary(X, weights="a")


def test_vectors_are_not_chains_side_by_side(read):
    for header in ("b.1,b.2,c.1,c.2", "X1.a,X2.a,X1.b,sigma", "b.1,b.2,b.3,b.4"):
        assert read(table(header, *X[:, :, 0])).values.shape == (1, 300, 4)


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_long_forms_of_ggmcmc_and_tidybayes(read, shuffled):
    name, chain, draw = np.indices((2, 4, 300)).reshape(3, -1)
    if shuffled:
        order = np.r_[0, 1 + RNG.permutation(len(name) - 1)]
        name, chain, draw = name[order], chain[order], draw[order]
    values, names = X[chain, draw, name], np.array(["a", "b"])[name]
    same(read(table("Iteration,Chain,Parameter,value", draw + 1, chain + 1, names, values)), X)
    index, header = np.array(["NA", "Choate"])[name], "i,.chain,.iteration,.draw,.variable,.value"
    draws = read(table(header, index, chain + 1, draw + 1, 300 * chain + draw, names, values))
    same(draws, X, ("a", "b[Choate]"))
    with pytest.raises(InputError, match="--chain-column"):
        read(table("Iteration,Parameter,value", draw, names, values))


def test_a_column_of_text_named_value_gives_no_draws(read):
    with pytest.raises(InputError, match="no column of draws"):
        read(table("iter,name,value", COUNT, "a", np.array(list("uvw"))[COUNT**2 % 3]))


# Which rows are draws, and what holds them


def nonmem(method, counts, values):
    rows = table("ITERATION,THETA1,MCMCOBJ", counts, *values.T, between="   ")
    results = "  -1000000000  1.5  2.5\n  -1000000001  0.5  0.5\n"
    return f"TABLE NO.     1: {method}: Problem=1\n {rows}{results}"


def test_nonmems_bayesian_table_without_its_burn_in_and_results(read):
    search = nonmem("Iterative Two Stage", COUNT, X[1])
    draws = read({"a.ext": search + nonmem("MCMC Bayesian Analysis", COUNT - 49, ONE) + search})
    same(draws, X[:1, 50:], ("THETA1", "MCMCOBJ"))
    with pytest.raises(InputError, match="no table of a Bayesian analysis"):
        read({"a.ext": search})


@pytest.mark.parametrize(
    "line", ["# <input id='{}'>", "    q{} - exp 10.00", "alpha{}\t0.5", "p{} 0.0 1.0", "{} taxon"]
)
def test_a_preamble_of_any_length(read, line):
    preamble = "".join(f"{line.format(n)}\n" for n in range(12_000 if "#" in line else 300))
    rows = table("Iteration,Lh,Root P(0),", 1000 * COUNT, *ONE.T, [""] * 300, between="\t")
    same(read(f"Options:\nSeed: 12\n{preamble}{rows}"), X[:1], ("Lh", "Root P(0)"))


def test_names_in_the_first_of_several_comments(read):
    same(read(table("# a b\n# made by\n# seed=3 n=300", *ONE.T, between=" ")), X[:1])


@pytest.mark.parametrize("ends", [("", ""), (",", ""), ("", ","), (",", ",")])
def test_a_spare_empty_cell_shifts_no_value(read, ends):
    rows = table("", COUNT, ONE[:, 0], "", ONE[:, 1]).replace("\n", f"{ends[1]}\n")
    text = f"Sample,a,b{ends[0]}\n{rows}".replace(",", "\t")
    same(read(text), X[:1])
    with pytest.raises(InputError, match=r"line 302: .*empty cells"):
        read(f"{text}300\t0.5\t0.5\t{ends[1].replace(',', chr(9))}\n")
    with pytest.raises(InputError, match="cells"):
        read(text.replace("Sample", "c"))  # R's row names and a column of NA look the same


def test_the_options_for_a_dialect(read):
    same(read(table("a:b", *ONE.T, between=":"), delimiter=":"), X[:1])
    assert read("a\n0,5\n1,25\n", decimal=",").values.tolist() == [[[0.5], [1.25]]]
    assert read("0,5\n1,25\n", delimiter=",").values.tolist() == [[[0, 5], [1, 25]]]
    assert read("a\tb\n1,234\t2\n", decimal=",").values.tolist() == [[[1.234, 2]]]
    for options in ({"delimiter": "ab"}, {"decimal": ";"}, {"counter": "c"}, {"walkers": 0}):
        with pytest.raises(InputError):
            read(table("a,b", *ONE.T), **options)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(tmp_path, suffix, module):
    path, packed = tmp_path / f"a.csv.{suffix}", module.compress(table("a,b", *ONE.T).encode())
    path.write_bytes(packed)
    same(as_draws(path), X[:1])
    for damaged in (packed[:-20], b"a,b\n1.5,2.5\n"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="cannot be unpacked"):
            as_draws(path)


def test_zip_archives_of_chains_and_of_posteriordbs_json(tmp_path):
    chains = [dict(zip("ab", chain.T.tolist(), strict=True)) for chain in X]
    archives = {
        "a.json.zip": {"a.json": json.dumps(chains), "__MACOSX/._a.json": "\0"},
        "b.zip": {f"run/{n}.csv": table("a,b", *chain.T) for n, chain in enumerate(X)},
    }
    for name, files in archives.items():
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, text in files.items():
                archive.writestr(member, text)
        same(as_draws(tmp_path / name), X)
    for text in ("[1, 2]", '[{"a": [1]}, {"b": [1]}]', '[{"a": ["x"]}]', '[{"a": [1'):
        (tmp_path / "c.json").write_text(text)
        with pytest.raises(InputError):
            as_draws(tmp_path / "c.json")


def test_a_compressed_file_is_never_held_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr("streamdiag.formats.files.CHUNK", 1 << 16)
    x = ar(chains=1, draws=10_000, parameters=50)[0]
    np.savetxt(tmp_path / "a.txt.gz", x, "%.4f")
    tracemalloc.start()
    as_draws(tmp_path / "a.txt.gz", walkers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


def test_stans_limit_of_tree_depth_is_passed_on(read):
    rows = table("lp__,treedepth__", ONE[:, 0], [7] * 300)
    assert read(f"# stan_version_major = 2\n#     max_depth = 7\n{rows}").max_treedepth == 7


# The commands


def test_the_options_at_the_command_line_and_in_python(tmp_path):
    (path := tmp_path / "a.csv").write_text(table("a,b", *in_turn(ar(0.9, 8, 300))))
    assert "--walkers 8" in cli("summary", path).stderr
    with pytest.raises(InputError, match=r"walkers=8 .*chain_column=NAME"):
        sd.summary(path)
    assert sd.summary(path, walkers=8).chains == 8
    assert cli("export", path, "--walkers", 8, "--out", tmp_path / "b.csv").returncode == 0
    assert as_draws(tmp_path / "b.csv").values.shape == (8, 300, 2)


def test_check_exits_with_the_judgements_code(tmp_path):
    x = ar(0, chains=1, draws=3000)[0]
    for code, text in {
        0: table("a,b", *x.T),
        3: table("diverging,a,b", 1 * (RNG.random(3000) < 0.01), *x.T),
        7: table("a,b", *np.cumsum(x, axis=0).T),
    }.items():
        (tmp_path / "a.csv").write_text(text)
        assert cli("summary", tmp_path / "a.csv", "--check").returncode == code
