"""`report --follow`, with a real monitor, command and browser."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import COMMAND, ar, cli, eventually, monitor_pid, need_module

need_module("matplotlib")
need_module("jinja2")

import streamdiag as sd  # noqa: E402
from streamdiag.analysis.printing import Column, Grid  # noqa: E402
from streamdiag.client.observer import Observer  # noqa: E402
from streamdiag.views import follow, run_draws  # noqa: E402
from streamdiag.views.report_page import Page, Reload  # noqa: E402

PATIENCE = 120


@pytest.fixture
def following(tmp_path, spawn):
    """Start the command on a run, and give its process and its page."""
    page = tmp_path / "live.html"

    def start(run):
        command = [*COMMAND, "report", run.id, "--follow", "--out", page]
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        process = spawn(command, umask=0o022, **pipes)
        eventually(page.exists, PATIENCE)
        return process, page

    return start


def reloads(page):
    return bool(re.search("<script|http-equiv=.refresh", page.read_text()))


def test_a_followed_page_changes_through_a_restart_and_then_stops_reloading(home, following, visit):
    def headline():
        return browser.execute_script("return document.querySelector('h1')?.textContent ?? ''")

    name, draws = "<b>$\\a{</b>", ar(draws=600)
    draws[2, :, 0] += 9
    with sd.start("</title><script>", [name, "lp__"]) as run:
        process, page = following(run)
        browser = visit(page, scripts=1)
        assert headline() == "Waiting for draws: no verdict yet."
        assert page.stat().st_mode & 0o777 == 0o644
        run.chain(1).extend(draws[1, :80], warmup=True)
        eventually(lambda: "up to 80 warm-up draws" in headline(), PATIENCE)
        assert 'alt="Log density"' in page.read_text()
        os.kill(monitor_pid(home), signal.SIGKILL)
        for chain, values in enumerate(draws):
            run.chain(chain).extend(values)
        eventually(lambda: "after 600 draws" in headline(), PATIENCE)
        run.set_rule(run.rule.changed(ess=4321))
        eventually(lambda: "4,321" in page.read_text(), PATIENCE)
        assert reloads(page)
    assert process.wait(PATIENCE) == 7
    eventually(lambda: headline().startswith("Ended") and "being" not in browser.page_source)
    assert browser.get_log("browser") == []
    assert not reloads(page)
    assert "ESS &gt;= 4,321" in page.read_text()
    assert f"Trace of {name}" in visit(page).find_element("css selector", ".card").text
    assert sorted(each.name for each in page.parent.iterdir()) == ["home", "live.html"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_a_page_at_rest_and_the_run_going(number, following):
    with sd.start("interrupted", ["a", "b"]) as run:
        run.extend(ar(draws=100))
        process, page = following(run)
        process.send_signal(number)
        _, errors = process.communicate(timeout=PATIENCE)
        assert (process.returncode, "Traceback" in errors) == (128 + number, False)
        assert "no longer updated" in page.read_text()
        assert not reloads(page)
        assert run.verdict is None


def test_many_chains_with_few_draws_are_reported_at_the_verdict(following):
    with sd.start("many", ["a"], chains=40) as run:
        run.extend(ar(chains=40, draws=3, parameters=1))
        process, page = following(run)
    assert process.wait(PATIENCE) == 7, process.stderr.read()
    assert "Classical tests" in page.read_text()


def test_it_outlasts_a_lost_folder_and_ends_when_the_run_is_abandoned(following, tmp_path):
    code = """import numpy, streamdiag as sd
run = sd.start("left", ["a"], rejoin_within="2h")
run.extend(numpy.random.rand(4, 50, 1)); run.flush(); print(flush=True); input()"""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as sampler:
        sampler.stdout.readline()
        process, page = following(sd.open("left"))
        away = tmp_path.rename(tmp_path.with_name("away"))
        assert "Cannot write" in process.stderr.readline()
        away.rename(tmp_path)
        sampler.kill()
    assert process.wait(PATIENCE) == 8
    assert "<h1>Abandoned" in page.read_text()
    assert not reloads(page)


def test_a_deleted_run_leaves_a_page_at_rest(following):
    run = sd.start("deleted", ["a"])
    process, page = following(run)
    Observer().remove(run.id, force=True)
    _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode in (1, 6), errors  # 6 if it saw the stop that comes first
    assert "Traceback" not in errors
    assert not reloads(page)


def test_a_reload_keeps_the_readers_place_and_an_old_page_says_so(tmp_path, visit):
    table = Grid("", Column("", [*map(str, range(99))]), [])
    page = Page("run", "sampling", "First", 1, table=table, notes=["A line."] * 99)
    page.write(path := tmp_path / "r.html", Reload(1, 3600))
    browser = visit(path, scripts=1)
    browser.execute_script("estimates.open = false; scrollTo(0, 700)")
    state = "return [document.title, window.estimates?.open, top, window.stale?.hidden]"
    state = f"const top = window.estimates?.getBoundingClientRect().top; {state}"
    _, _, top, is_fresh = browser.execute_script(state)
    assert is_fresh
    page.headline = "Second"
    page.write(path, Reload(1, -1))
    eventually(lambda: browser.execute_script(state)[0] == "Second · run")
    loaded = "return document.readyState == 'complete' && performance.timeOrigin"
    first = eventually(lambda: browser.execute_script(loaded))
    eventually(lambda: browser.execute_script(loaded) > first)
    assert browser.execute_script(state)[1:] == [False, pytest.approx(top, abs=1), False]


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("values", [1 << 20, 1])
def test_the_sample_is_every_few_draws_and_is_read_once(values, is_local, home, monkeypatch):
    monkeypatch.setattr(run_draws, "_SAMPLE_ROWS", (16, 16))
    monkeypatch.setattr(run_draws, "_SAMPLE_VALUES", values)  # with 1, the run counts as wide
    monkeypatch.setattr(run_draws, "_VALUES_A_REQUEST", 100)
    draws, read = ar(draws=300, parameters=4), []
    with sd.start("sampled", ["a", "b", "c", "energy__"]) as run:
        run.extend(draws)
    observer = Observer(None if is_local else home / "monitor.json")
    sample = run_draws.DrawSample(observer, run.id, observer.open(run.id).spec)
    original = observer.read
    monkeypatch.setattr(observer, "read", lambda *a, **k: read.extend(a[2]) or original(*a, **k))
    for length in (0, 9, 16, 17, 250, 250, 300):
        sample.update(length, {"c"})
        columns = [0, 2, 3] if values == 1 else [0, 1, 2, 3]
        assert np.array_equal(sample.values, draws[:, : length : sample.step, columns])
        assert sample.values.shape[1] <= 16
    assert len(read) == len(set(read))
    assert bool(read) != is_local


def test_rewrites_take_a_small_share_of_the_time():
    assert follow.pause(cost=30, age=60) == 300
    assert follow.pause(cost=1, age=7 * 86_400) == 600
    assert follow.pause(cost=1, age=7 * 86_400, has_news=True) == 5


def test_files_cannot_be_followed(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n2\n")
    done = cli("report", tmp_path / "a.csv", "--follow", "--out", tmp_path / "r.html")
    assert (done.returncode, "streamdiag watch" in done.stderr) == (1, True)
