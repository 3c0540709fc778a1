import json
import re
import shutil

import numpy as np
import pytest
from support import ar, cli, need_module

from streamdiag import InputError, lineup
from streamdiag.lineup.page import look_up, write_page

need_module("matplotlib")
need_module("jinja2")


def test_make_then_judge_in_a_browser_then_score(tmp_path, visit):
    name, page = "<script>x</script>", tmp_path / "l.html"
    files = [tmp_path / f"chain{chain}.csv" for chain in range(2)]
    for chain, draws in enumerate(ar(chains=2, draws=300)):
        np.savetxt(files[chain], draws + 4 * chain, delimiter=",", header=f"{name},b", comments="")
    made = cli("lineup", "make", *files, "--parameter", name, "--out", page)
    assert made.returncode == 0, made.stderr
    assert (tmp_path / "l.answers.jsonl").stat().st_mode & 0o077 == 0

    browser = visit(page)
    assert name in browser.find_element("tag name", "p").text
    panels = browser.find_elements("tag name", "label")
    assert len(panels) == 20
    answer = look_up(page).panel
    panels[answer - 1].click()
    assert panels[answer - 1].text == f"{answer} is your pick"
    (line,) = filter(None, (code.text for code in browser.find_elements("tag name", "code")))
    other = cli("lineup", "score", page, "lineup-0:3")
    assert (other.returncode, "picked on another page" in other.stderr) == (1, True)

    wrong = answer % 20 + 1
    score = json.loads(cli("lineup", "score", page, f"{line},{answer}", wrong, "--json").stdout)
    assert score["p_value"] == pytest.approx(3 * 0.05**2 * 0.95 + 0.05**3)
    assert "p-value >= 0.0975\nSmallest level reachable: 0.0025" in (
        cli("lineup", "score", page, wrong, wrong).stdout
    )


def test_only_the_pictures_depend_on_the_answer_and_no_answer_is_lost(tmp_path):
    real, page = ar(draws=50)[..., 0], tmp_path / "l.html"
    made = {one.answer: one for one in (lineup.make(real, 2, seed) for seed in range(9))}
    for answer, one in made.items():
        kept_in = write_page(one, "[red]a\x1b[2J", page)
        shutil.copy(page, tmp_path / f"sent{answer}.html")
    pages = [tmp_path / f"sent{answer}.html" for answer in (1, 2)]
    first, second = (re.sub(r"base64,[^\"]+|lineup-\w+", "", sent.read_text()) for sent in pages)
    assert first == second
    assert r"[red]a\x1b[2J" in first
    assert [look_up(sent, kept_in).panel for sent in pages] == [1, 2]
    page.write_text("another page")
    with pytest.raises(InputError, match="has no answer for"):
        look_up(page)


def test_abilities(tmp_path):
    rows = ["Ada,1"] * 9 + ["Ada,0", "Bo,1", "Bo,1"] + ["Bo,0"] * 8
    (tmp_path / "t.csv").write_text("\n".join(["judge,correct", *rows]))
    ranked = re.findall(r"(0\.\d+)  (\w+)", cli("lineup", "abilities", tmp_path / "t.csv").stdout)
    (high, best), (low, _) = ranked
    assert best == "Ada"
    assert 0.2 < float(low) < 0.55 < float(high) < 0.9  # drawn towards the mean
