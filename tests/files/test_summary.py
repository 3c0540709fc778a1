"""What a summary takes, says and prints."""

import json
import shlex

import numpy as np
import pytest
from rich.cells import cell_len
from support import ar, cli, need_module, shared

import streamdiag as sd
from streamdiag.model.draws import Draws


def test_credit_default_is_not_converged_and_names_the_bill_amounts():
    done = cli("summary", *sorted(shared("corpus/coda-jags-credit-default").glob("CODA*")))
    sentence = done.stdout[done.stdout.index("Not converged") :]
    assert all(f"beta[{index}]" in sentence for index in (13, 14, 16, 17, 18))
    assert "DIC: 975.7" in done.stdout


def shifted_late(x):
    x[1, 5000:] += 3


def duplicated(x):
    x[3] = x[0]


def stuck(x):
    x[2] = 0.1


def one_nan(x):
    x[2, 77, 1] = np.nan


def all_fixed(x):
    x[:] = 1


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (shifted_late, "miss a threshold"),
        (duplicated, "Chain 3 is a duplicate of chain 0"),
        (stuck, "Chain 2 is stuck"),
        (one_nan, "chain 2 at draw 77"),
        (all_fixed, "No watched parameter varies"),
    ],
)
def test_all_the_draws_are_judged(spoil, words):
    x = ar(draws=6000)
    assert sd.summary(x).judgement.status == "converged"
    spoil(x)
    result = sd.summary(x, burn_in="auto")
    assert result.judgement.status == "not_converged"
    assert words in " ".join(repr(result).split())


def test_a_trend_is_reported_apart_from_the_thresholds():
    x = ar(0.0, draws=4000) + np.linspace(0, 0.25, 4000)[:, None]
    judgement = sd.summary(x).judgement
    assert judgement.status == "doubtful"
    assert all("holds" in line for line in judgement.thresholds)
    assert "fails" in judgement.trends[0]


def test_divergences_make_it_suspect_and_idle_columns_do_not_block():
    x = ar(parameters=5)
    x[..., 1], x[..., 2], x[..., 3], x[..., 4] = 0.1, np.nan, x[..., 3] > 1.3, 0
    names = ["mu", "fixed", "void", "binary", "divergent__"]
    assert sd.summary(x, names).judgement.status == "converged"
    x[1, 5, 4] = 1
    result = sd.summary(x, names)
    assert (result.judgement.status, result.names) == ("suspect", tuple(names[:4]))
    assert result.undefined == {"fixed": "fixed", "void": "NaN in every draw"}


def test_only_a_clear_transient_is_dropped(tmp_path):
    x = ar()
    np.save(tmp_path / "healthy.npy", x)
    assert sd.summary(tmp_path / "healthy.npy").burn_in == 0
    x += 40 * np.exp(-np.arange(2000) / 20)[:, None]
    np.save(tmp_path / "transient.npy", x)
    result = sd.summary(tmp_path / "transient.npy")
    assert 100 < result.burn_in <= 1000
    assert f"Using draws {result.burn_in:,} to 2,000" in repr(result)
    np.testing.assert_allclose(result["mean"], x[:, result.burn_in :].mean(axis=(0, 1)))
    assert sd.summary(x).burn_in == result.burn_in
    assert "clear transient" in repr(sd.summary(x, burn_in=0))


def test_a_stricter_rule_judges_afresh():
    x = ar()
    x[0, 5, 1] = np.inf
    assert sd.summary(x, rule=sd.Rule(ignore="x[1]")).judgement.status == "converged"
    for strict in ({"ess": 1e5}, {"mcse": 0.001}, {"geweke": 0.01}):
        rule = sd.Rule(ignore="x[1]", **strict)
        assert sd.summary(x, rule=rule).judgement.status == "not_converged"


def test_dicts_trees_and_pandas_agree_with_arviz():
    az = need_module("arviz")
    variables = {"mu": ar(draws=300)[..., 0], "theta": ar(0.8, 4, 300, 6, 1).reshape(4, 300, 2, 3)}
    is_old = az.__version__.startswith("0.")
    tree = az.from_dict(posterior=variables) if is_old else az.from_dict({"posterior": variables})
    expected = az.rhat(tree)
    for source in (variables, tree, tree.posterior):
        frame = sd.summary(source, all=True).to_pandas()
        assert frame.loc["theta[1, 0]", "rhat"] == pytest.approx(float(expected["theta"][1, 0]))
        assert frame.loc["mu", "rhat"] == pytest.approx(float(expected["mu"]))
        assert "geweke[3]" in frame
    assert sd.summary(tree.posterior["theta"]).names[3] == "theta[1, 0]"


def test_the_table_fits_80_columns_and_keeps_its_digits():
    x = ar(chains=10, draws=300, parameters=60)
    x[..., 0] += 1e9
    x[..., 1] *= 1e-100
    x[0, :, :2] += [1, 1e-100]
    x[0, :, 59] += 9
    names = ["far", "宽" * 60, *map(str, range(57)), "worst"]
    lines = repr(sd.summary(x, names, all=True)).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert lines[3].startswith("Chain 0 sits apart from")
    assert lines[lines.index("The worst 40 of 60") + 2].startswith("worst")
    assert any(f"{x[..., 0].mean():.2f}" in line for line in lines)


def test_worst_first_shows_each_variable_that_misses_before_an_arrays_second_element():
    draws = {"fine": ar()[..., 0], "y_hat": ar(0.999, parameters=60), "tau": ar(0.97)[..., 1]}
    result = sd.summary(draws | {"fixed": np.ones((4, 2000))})
    order = [result.names[place].partition("[")[0] for place in result.worst_first]
    assert order == ["y_hat", "tau", *["y_hat"] * 59, "fine", "fixed"]


def test_names_stay_text():
    result = sd.summary(ar(), ["<script>alert(1)</script>", "[red]\x1b[2J\n"], all=True)
    assert "<script>" not in result._repr_html_()
    assert "&lt;script&gt;" in result._repr_html_()
    assert "\x1b" not in repr(result)
    assert "[red]" in repr(result)


def test_command_options(tmp_path):
    np.save(tmp_path / "a.npy", ar())
    options = shlex.split("--json --burn-in 100 --only x[1] --ess 1e5 --geweke-series x[1]")
    record = json.loads(cli("summary", tmp_path / "a.npy", *options).stdout)
    assert (record["draws"], record["burn_in"], list(record["parameters"])) == (1900, 100, ["x[1]"])
    assert record["parameters"]["x[1]"]["geweke_series"]["start"][0] == 100
    assert record["judgement"]["status"] == "not_converged"
    done = cli("summary", tmp_path / "a.npy", "--burn-in", "2000")
    assert (done.returncode, done.stderr[:30]) == (1, "Error: The burn-in is '2000', ")


@pytest.mark.parametrize(
    "options", [{"burn_in": -1}, {"burn_in": 0.5}, {"geweke_fractions": (0.6, 0.5)}, {"rule": 3}]
)
def test_bad_settings(options):
    with pytest.raises(sd.InputError):
        sd.summary(ar(), **options)


NEW = ("mcse_sd", "mcse_q2.5", "mcse_q50", "mcse_q97.5", "hpd_low", "hpd_high", "pareto_k")


def test_errors_intervals_and_tails_are_in_every_form():
    result = sd.summary(ar(), quantiles=0.9, all=True)
    record, frame = result.to_dict(), result.to_pandas()
    for key in (*NEW, "q90", "mcse_q90"):
        assert record["parameters"]["x[1]"][key] == frame.loc["x[1]", key] == result[key][1]
    assert record["mess"] == result.mess == pytest.approx(8000 / 3, rel=0.15)
    for text in (repr(result), result._repr_html_()):
        assert f"Multivariate ESS: {result.mess:,.0f}." in text
    for text in (repr(plain := sd.summary(ar())), plain._repr_html_()):
        assert f"{result['mcse_q97.5'][1]:.2g}" in text and "Pareto k" in text
        assert f"{result['hpd_low'][1]:.2f}"[:-1] in text


def test_multivariate_ess_remarks_on_what_it_cannot_do():
    def joint(values):
        return sd.summary(values, burn_in=0, all=True).multivariate_ess

    x = ar()
    ess, remark = joint(np.dstack([x, x.sum(axis=2), np.ones((4, 2000))]))
    assert (ess, remark) == (pytest.approx(joint(x)[0]), "2 of 3 parameters are independent")
    assert "likely too high" in joint(ar(0.995, parameters=10))[1]
    for values, words in [
        (ar(draws=50, parameters=30), "10 draws for each"),
        (ar(draws=20), "32 draws a chain"),
        (ar(draws=40, parameters=1001), "over 1,000"),
        (np.ones((4, 100, 2)), "no parameter varies"),
        (np.dstack([x, np.arange(4.0).repeat(2000).reshape(4, -1)]), "does not move"),
    ]:
        ess, remark = joint(values)
        assert np.isnan(ess) and words in remark


def test_a_capped_ess_is_noted():
    result = sd.summary(np.dstack([ar(-0.9, draws=2001), ar(draws=2001)]))
    assert result.capped == result.to_dict()["capped"] == ["x[0]", "x[1]"]
    assert "ESS is capped at 31,225" in repr(result)
    assert "capped" not in repr(sd.summary(ar()))


@pytest.mark.parametrize("rule", [sd.Rule(ess=8000), sd.Rule(within=0.02, quantiles=0.9)])
def test_the_draws_said_to_be_needed_are_about_those_that_pass(rule):
    x = ar(draws=60_000)
    judgement = sd.summary(x[:, :2000], rule=rule).judgement
    assert f"about {judgement.more_draws:,} more draws" in judgement.sentence
    needed = 2000 + judgement.more_draws
    assert sd.summary(x[:, : needed * 2 // 3], rule=rule).judgement.missed
    assert not sd.summary(x[:, : needed * 3 // 2], rule=rule).judgement.missed


def apart(x):
    x[1] += 9


@pytest.mark.parametrize("spoil", [apart, stuck, duplicated, one_nan])
def test_no_length_is_promised_where_more_draws_will_not_help(spoil):
    spoil(x := ar())
    judgement = sd.summary(x, rule=sd.Rule(ess=1e5)).judgement
    assert judgement.more_draws is None and "more draws" not in judgement.sentence


def test_targets_by_pattern_are_judged_flagged_and_named(tmp_path):
    np.save(path := tmp_path / "a.npy", ar(parameters=3))
    flags = "--ess x[0]=9000 --ess 100 --within x[1]=0.06 --mcse x[2]=0.001 --quantiles 0.975"
    judgement = json.loads(cli("summary", path, "--json", *flags.split()).stdout)["judgement"]
    assert judgement["missed"] == {
        **dict.fromkeys(("ess_bulk", "ess_tail"), ["x[0]"]),  # noqa: RUF024
        **dict.fromkeys(("mcse", "mcse_q97.5"), ["x[2]"]),  # noqa: RUF024
        "within_q97.5": ["x[1]"],
    }
    lines = [line.partition(" (")[0] for line in judgement["thresholds"]]
    assert "bulk ESS >= 9,000 in x[0] fails for 1" in lines
    assert "bulk ESS >= 100 in x[1..2] holds" in lines
    assert "margin <= 0.06 in x[1] holds" in lines
    printed = cli("summary", path, *flags.split()).stdout.splitlines()
    rows = [line.split() for line in printed if line.startswith("x[")]
    flagged = [[n for n, cell in enumerate(row) if cell.endswith("*")] for row in rows]
    assert flagged == [[8, 9], [], [6], [], [4], [4]]


def test_quantiles_without_a_precision_are_only_given(tmp_path):
    np.save(path := tmp_path / "a.npy", x := ar())
    record = json.loads(cli("summary", path, "--json", "--quantiles", "0.1,0.9").stdout)
    assert record["parameters"]["x[0]"]["q10"] == pytest.approx(np.quantile(x[..., 0], 0.1))
    assert record["judgement"]["status"] == "converged"
    with pytest.raises(sd.InputError, match="quantiles"):
        sd.summary(x, quantiles=[90])


def test_the_tree_depth_limit_can_be_given():
    draws = {"mu": ar()[..., 0], "treedepth__": np.full((4, 2000), 8.0)}
    assert not sd.summary(draws).findings
    assert [f.kind for f in sd.summary(draws, max_treedepth=8).findings] == ["tree_depth"]
    with pytest.raises(sd.InputError, match="max_treedepth"):
        sd.summary(draws, max_treedepth=0)


def test_a_run_that_passed_early_on_its_warm_up_is_not_called_short():
    x = ar(0.0, draws=2000)
    verdict = sd.replay(x[:, 1000:], warmup=x[:, :1000])
    assert verdict.passed and verdict.draws < 1000
    run = Draws(x[:, 1000:1900], ("a", "b"), rule=sd.Rule(), verdict=verdict)
    for until in (None, "all"):
        sentence = sd.summary(run, until=until).judgement.sentence
        assert sentence == "Converged: R-hat and ESS meet their thresholds and no trend shows."
    assert sd.summary(run, until=verdict.draws - 1).judgement.status == "not_converged"
    assert sd.summary(run, rule=sd.Rule(min_draws=1024)).judgement.status == "not_converged"


@pytest.fixture(scope="module")
def stored_run():
    """With 800 draws, only a and b miss their targets, and c is not judged."""
    x = ar(0, draws=200, parameters=4)
    x[0, :, 2] += 9
    rule = sd.Rule(ess={"a": 5000, "b": 6000, "*": 100}, rhat=1.1, ignore="c")
    with sd.start("own rule", list("abcd"), rule=rule) as run:
        run.extend(x)
    run.wait(60)
    return run.id


@pytest.mark.parametrize(
    ("flags", "missed"),
    [
        ("--ess d=4000", "abd"),
        ("--ess a=100 --ignore d", "b"),
        ("--clear ess --ess d=4000", "d"),
        ("--clear ignore --only c", "c"),
        ("--ignore a", "b"),
    ],
)
def test_flags_add_to_a_runs_own_rule(stored_run, flags, missed):
    done = cli("summary", stored_run, "--json", "--burn-in", 0, *flags.split())
    assert sorted(json.loads(done.stdout)["judgement"]["missed"]["ess_bulk"]) == list(missed)
