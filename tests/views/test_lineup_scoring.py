import itertools
import math

import numpy as np
import pytest
from scipy.special import expit
from support import rscript

from streamdiag import InputError, lineup


def tail(least, judges, chance):
    ways = range(least, judges + 1)
    return sum(math.comb(judges, k) * chance**k * (1 - chance) ** (judges - k) for k in ways)


@pytest.mark.parametrize(("judges", "panels"), [(1, 20), (5, 20), (30, 8), (12, 2)])
def test_p_value_is_the_binomial_tail(judges, panels):
    for correct in range(judges + 1):
        expected = tail(max(correct, 1), judges, 1 / panels)
        assert lineup.p_value(correct, judges, panels) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("seed", range(20))
def test_power_is_the_sum_over_every_outcome(seed):
    rng = np.random.default_rng(seed)
    abilities = rng.random(rng.integers(1, 9))
    panels, alpha = int(rng.integers(2, 30)), rng.choice([0.011, 0.051, 0.21])
    expected = sum(
        np.where(outcome, abilities, 1 - abilities).prod()
        for outcome in itertools.product([False, True], repeat=len(abilities))
        if tail(sum(outcome), len(abilities), 1 / panels) <= alpha
    )
    assert lineup.power(abilities, panels, alpha) == pytest.approx(expected, abs=1e-12)


def test_one_judge_of_twenty_panels_reaches_five_percent_exactly():
    assert lineup.power([0.7], 20, 0.05) == pytest.approx(0.7)
    assert lineup.power([0.7], 20, 0.049) == 0


def test_score():
    score = lineup.score([7, 7, 3, 7, 12], answer=7)
    assert (score.correct, score.judges, score.needed) == (3, 5, 2)
    assert score.smallest_level == pytest.approx(20**-5)
    assert score.power == pytest.approx(tail(2, 5, 0.6))


@pytest.mark.parametrize(
    "call",
    [
        lambda: lineup.p_value(6, 5, 20),
        lambda: lineup.p_value(-1, 5, 20),
        lambda: lineup.p_value(1.5, 5, 20),
        lambda: lineup.p_value(0, 0, 20),
        lambda: lineup.p_value(1, 5, 1),
        lambda: lineup.power([0.5, 1.2]),
        lambda: lineup.power([np.nan]),
        lambda: lineup.power([]),
        lambda: lineup.power([0.5], 20, 5),
        lambda: lineup.score([0], 3),
        lambda: lineup.score([21], 3),
        lambda: lineup.score([], 3),
        lambda: lineup.fit_abilities("aabb", [1, 1, 0, 0]),
        lambda: lineup.fit_abilities("abcd", [1, 1, 0, 0]),
        lambda: lineup.fit_abilities("aabb", [1, 2, 0, 1]),
        lambda: lineup.fit_abilities([], []),
    ],
)
def test_impossible_inputs_are_refused(call):
    with pytest.raises(InputError):
        call()


def test_abilities_agree_with_glmer():
    # At its default tolerance, glmer's inner loop ends early enough to move the second decimal.
    tables, code = [], "tight <- glmerControl(tolPwrss = 1e-13)"
    for seed, (count, mean, sd) in enumerate([(30, 0, 1), (8, -1, 2), (60, 1.5, 0.6), (10, 0, 0)]):
        rng = np.random.default_rng(seed)
        judges = np.repeat(np.arange(count), rng.integers(1, 25, count))
        correct = rng.random(len(judges)) < expit(rng.normal(mean, sd, count))[judges]
        tables.append((judges, correct))
        code += f"""
            judge <- factor(c({",".join(map(str, judges))}))
            correct <- c({",".join(map(str, correct * 1))})
            fit <- glmer(correct ~ (1 | judge), family = binomial, control = tight)
            cat(fixef(fit), getME(fit, "theta"), logLik(fit), plogis(coef(fit)$judge[, 1]), "\n")
        """
    for (judges, correct), line in zip(tables, rscript(code, "lme4").splitlines(), strict=True):
        fit = lineup.fit_abilities(judges, correct)
        ours = [*fit[:3], *(fit.by_judge[str(judge)] for judge in np.unique(judges))]
        assert ours == pytest.approx(list(map(float, line.split())), abs=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "judge,correct\nAda,1\nBo,0\nAda,0\n",
        "\ufeffJudge;Lineup;CORRECT\r\nAda;1,5;Yes\r\n;;\r\nBo;2;no\r\n\r\nada ;3;NO\r\n",
        'Was the judge correct in May\n\n"","correct","judge"\n"1",TRUE,"Ada"\n"2",FALSE,"Bo"\n'
        '"3",FALSE,"Ada"\n',
        "judge\tcorrect\nAda\t1.0\t\nBo\t0.0\njudge\tcorrect\nAda\t0\n",
        "judge  correct\nAda  1\nBo   0\nAda  0\n",
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(text, tmp_path):
    (tmp_path / "table.csv").write_bytes(text.encode())
    table = lineup.read_evaluations(tmp_path / "table.csv")
    assert table == (["Ada", "Bo", "Ada"], [True, False, False])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"who,right\nAda,1\n", "no row of headings"),
        (b"judge,correct\nAda,1\nBo,\n", "line 3.*correct is ''"),
        (
            b"judge,correct\nLovelace, Ada,1\n",
            "line 2: this row has 3 cells, but the others have 2",
        ),
        (b"judge,correct\nZo\xeb,1\n", "not UTF-8"),
    ],
)
def test_a_damaged_table_names_the_cause(content, message, tmp_path):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        lineup.read_evaluations(tmp_path / "table.csv")


@pytest.mark.parametrize("judges", [5, 5.0, np.int32(5), np.array(5)])
def test_a_count_may_be_any_whole_number(judges):
    assert lineup.p_value(5, judges) == pytest.approx(20.0**-5)


@pytest.mark.parametrize("judges", [0, 5.5, "5", None, np.nan, np.inf, [5], np.array([5, 5])])
def test_a_count_that_is_no_whole_number_is_refused(judges):
    with pytest.raises(InputError, match="Give a whole number, 1 or more"):
        lineup.p_value(0, judges)
