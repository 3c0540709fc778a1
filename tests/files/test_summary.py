"""What a summary takes, says and prints."""

import json
import shlex

import numpy as np
import pytest
from rich.cells import cell_len
from support import ar, cli, need_module, shared

import streamdiag as sd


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
