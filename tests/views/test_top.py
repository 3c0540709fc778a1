"""Presses the keys of the app, which is attached to a real monitor."""

import asyncio
import contextlib
import re
import time

import numpy as np
import pytest
from support import ar, cli, eventually
from textual import events

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.status import ChainStatus, Condition
from streamdiag.views.top import runs
from streamdiag.views.top.app import Top
from streamdiag.views.top.parameters import parameter_cells

HOSTILE = ["<script>x</script>", "[red]a\x1b[2J"]


class Driver:
    def __init__(self, pilot):
        self.pilot = pilot

    def text(self):
        return "\n".join(strip.text for strip in self.pilot.app.screen._compositor.render_strips())

    def type_at_once(self, keys):
        """All are in the app's queue before it handles the first, which `press` never does."""
        for key in keys.split():
            self.pilot.app.post_message(events.Key(key, "/" if key == "slash" else None))

    async def shows(self, pattern, *, after=""):
        await self.pilot.press(*after.split())
        deadline = time.monotonic() + 30
        while not re.search(pattern, text := self.text()):
            assert time.monotonic() < deadline, f"{pattern!r} is not in\n{text}"
            await asyncio.sleep(0.02)
        return text


def drive(script, run=None, size=(80, 24)):
    async def main():
        async with Top(run).run_test(size=size) as pilot:
            await script(Driver(pilot))

    asyncio.run(main())


@contextlib.contextmanager
def live(name, draws, names=None):
    names = names or [f"p[{index}]" for index in range(draws.shape[2])]
    with sd.start(name, names=names, chains=len(draws), rule=sd.Rule(auto_stop=False)) as run:
        run.extend(draws)
        eventually(lambda: Observer().status(run.id, fresh=True).judged == draws.shape[1])
        yield run


@pytest.fixture(scope="module")
def run():
    draws = ar(draws=1200, parameters=60)
    draws[1, :, 41] += 3
    draws[..., 7] += 40 * 0.95 ** np.arange(1200)
    draws[..., 59] = 0
    draws[2, [900, 901, 902], 59] = 1
    draws[..., 23] -= 50
    with live("sixty", draws, [*HOSTILE, *(f"p[{i}]" for i in range(2, 59)), "divergent__"]) as run:
        yield run


def first_row(name):
    return rf"~Geweke.*\n│ {re.escape(name)} "


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
def test_a_run_and_its_worst_parameter(run, size):
    async def script(top):
        text = await top.shows(first_row("p[41]") + r".* 1\.\d+! ")
        assert text.count("Chain 1 sits apart") == 1
        assert "no progress" in text
        assert re.search(r"│ 2 \S \w+ .*1,200 .* 1\.00 +3 ", text)
        await top.shows("enter open / filter .* e events x stop ← back q quit +\\? help")
        text = await top.shows("chain 3", after="enter")
        assert all(word in text for word in ("histogram", "noise ±0.03", "~ESS over time"))
        assert "▲ burn-in" in text
        await top.shows("burn-in hidden", after="b")
        text = await top.shows("1 of 4 chains", after="c c")
        assert re.findall(r"chain \d", text) == ["chain 1"]
        await top.shows(r"sixty / (?!p\[41\])", after="down")
        await top.shows("worst first", after="left")

    drive(script, "sixty", size)


def test_sort_filter_and_scroll_fetch_only_the_rows_on_screen(run, monkeypatch):
    limits, original = [], Observer.parameters

    def recording(self, run, **query):
        limits.append(query["limit"])
        return original(self, run, **query)

    monkeypatch.setattr(Observer, "parameters", recording)

    async def script(top):
        await top.shows(first_row("p[41]"))
        await top.shows(first_row("p[23]"), after="s s s s")
        await top.shows(r"│ p\[23\].*\n.*59 of 59", after="r end")
        text = await top.shows(first_row(HOSTILE[0]), after="s s s")
        assert r"│ [red]a\x1b[2J " in text
        await top.shows(r"(?s)│ p\[6\] .* 7 of 59", after="pagedown")
        await top.shows("1 of 10 ", after="slash left_square_bracket 5")
        await top.shows("No parameter matches", after="x y")
        await top.shows("1 of 59", after="escape")
        await top.shows(r"sixty / \[red\]a\\x1b\[2J", after="slash r e d enter enter")

    drive(script, "sixty")
    assert max(limits) <= 7
    assert Observer().verdict(run.id) is None


def test_the_text_screens_and_the_mouse(run):
    async def script(top):
        await top.shows(first_row("p[41]"))
        await top.shows(r"✗ R-hat +~1\.\d+ +≤ 1\.01 +p\[41\]", after="w")
        await top.shows("accept", after="left c")
        await top.shows("Run sixty started", after="left e")
        await top.shows("every run carries on", after="left question_mark")
        await top.shows("worst first", after="left")
        await top.pilot.click("#parameters", offset=(5, 4))
        await top.shows("3 of 59")
        await top.pilot.click("#parameters", offset=(5, 4))
        await top.shows("autocorrelation")

    drive(script, "sixty")


def test_a_filter_is_edited_in_the_order_of_its_keys(run):
    async def script(top):
        await top.shows(first_row("p[41]"))
        top.type_at_once("slash x y backspace backspace 3 left 2 enter enter")
        await top.shows(r"(?s)sixty / p\[23\].*histogram")
        top.type_at_once("slash ctrl+u")
        top.pilot.app.post_message(events.Paste(" [b]\x1b[2J\nxy\n"))
        await top.shows(r"(?s)matching \[b\]\\x1b\[2J\\nxy .*filter: \[b\]\\x1b.*esc clear")
        top.pilot.app.post_message(events.Paste("z" * 100_000))
        await top.shows("(?s)● connected.*No parameter matches.*filter: z+")
        await top.shows("1 of 59", after="escape")

    drive(script, "sixty")


@pytest.mark.parametrize("seed", range(4))
def test_no_burst_of_keys_before_a_filter_lets_it_stop_the_run(run, seed, monkeypatch):
    stopped = []
    monkeypatch.setattr(Top, "_stop", lambda _, run: stopped.append(run))
    keys = "enter enter left escape up down end pagedown x n w c e b s r question_mark slash tab"
    rng = np.random.default_rng(seed)

    async def script(top):
        for _ in range(5):
            top.type_at_once(" ".join(rng.choice(keys.split(), 6)) + " slash ctrl+u x y x y")
            await top.shows(r"filter: xyxy")
            await top.shows("x stop|q quit", after="escape")

    drive(script)
    assert stopped == []


def test_many_chains_scroll_under_their_headings():
    async def script(top):
        await top.shows("196 more: c")
        await top.shows(r"accept.*\n│ +0 ", after="c")
        await top.shows(r"accept.*\n│ +1 ", after="j")
        await top.shows(r"accept.*\n│ +20 ", after="pagedown")
        await top.shows(r"(?s)accept.*│ 199 ", after="end")
        await top.shows(r"accept.*\n│ +0 ", after="g")

    with live("many", ar(chains=200, draws=8, parameters=1)):
        drive(script, "many")


def test_a_screen_that_was_covered_takes_the_new_size(run):
    async def script(top):
        assert "least ~ESS" not in await top.shows(first_row("p[41]"))
        await top.shows("chain 3", after="enter")
        await top.pilot.resize_terminal(160, 50)
        await top.shows(r"(?s)least ~ESS.*accept.*~MCSE", after="left")
        await top.pilot.resize_terminal(50, 15)
        await top.shows(r"(?s)│ p\[41\] .*\? help $")
        await top.shows(r"(?s)╮\n│[^\n]*┤.*chain 0", after="enter")

    drive(script, "sixty")


def test_stop_needs_a_yes_and_hits_the_run_on_screen():
    with live("twin", ar(draws=50)) as older, contextlib.ExitStack() as stack:

        async def script(top):
            await top.shows("50 draws")
            newer = stack.enter_context(live("twin", ar(draws=60)))
            for refusal in ("n", "enter", "escape"):
                await top.shows(r"Stop twin\?", after="x")
                await top.shows("q quit", after=refusal)
            for screen in ("w", "c", "e", "question_mark"):
                await top.shows(r"Stop twin\?", after=f"{screen} x")
                await top.shows("x stop", after="n left")
            assert Observer().verdict(older.id) is None
            await top.shows("■ stopped", after="x y")
            await top.shows("e events ← back")  # the stop key has left the footer
            assert Observer().verdict(newer.id) is None
            await top.shows(r"twin +\S sampling +60 .*\n│ twin +■ stopped +50 ", after="left")

        drive(script, "twin")
        assert older.wait(30).status == "stopped"


def test_a_run_is_followed_from_before_its_first_draw_to_its_removal():
    with sd.start("fresh", names=["a"], chains=2) as run:

        async def script(top):
            await top.shows(r"fresh +○ waiting")
            await top.shows("Figures appear once", after="enter")
            run.extend(ar(0, 2, 5000, 1))
            await top.shows(r"(?s)✓ converged.*100%")
            run.close()
            Observer().remove(run.id)
            await top.shows(r" ! .*no run")

        drive(script)


@pytest.mark.parametrize(("chains", "length"), [(1, 1), (2, 40), (30, 100)])
def test_awkward_parameters_draw_at_any_size(chains, length):
    base = ar(chains=chains, draws=length, parameters=1)
    spoilt = np.where(np.arange(length)[:, None] == length // 2, np.inf, base)
    columns = [base * 1e-100, base + 1e9, base * 0 + 0.1, base * np.nan, base > 0, spoilt]
    names = ["tiny", "far" * 80, "fixed", "参数", "flag", "spoilt"]

    async def script(top):
        await top.shows("1 of 6")
        await top.shows("trace · draws", after="enter")
        for size in [(20, 6), (200, 60), (45, 15), (9, 3), (80, 24), (100, 30)]:
            await top.pilot.resize_terminal(*size)
            await top.pilot.press("down")
            await top.pilot.pause(0.05)
        assert "histogram" in await top.shows(f"draws 0 to {length}")

    with live(f"awkward{chains}", np.concatenate(columns, axis=2), names) as run:
        drive(script, run.id)


def test_an_estimate_is_not_flagged_once_the_exact_figures_have_passed(run):
    status, (row,) = Observer().status(run.id), Observer().parameters(run.id, limit=1).rows
    assert "!" in str(parameter_cells(row, status))
    passed = status.model_copy(update={"state": "converged"})
    assert "!" not in str(parameter_cells(row, passed))


def test_no_figure_is_shortened_in_the_middle():
    fields = {"value": 0.000123, "target": 12_345_678, "at_least": True, "met": False}
    condition = Condition(condition="within", label="margin", estimate=True, **fields)
    assert "~0.000123 ≥ 12,345,678" in runs._conditions([condition], 68)[1].plain
    for rate, shown in ((0.0083, "0.008"), (0.00021, "2e-04"), (0.025, "0.025")):
        fields = {"warmup": 2_500_000, "draws": 9, "draws_per_second": rate, "step_size": 1.23e-105}
        row = runs._ChainLines([ChainStatus(chain=0, phase="sampling", **fields)], 120)[1]
        assert row.plain.split()[3:] == ["2.5M", "9", shown, "1.23e-105"]


def test_a_wrong_name_or_a_pipe_is_an_ordinary_error():
    with pytest.raises(sd.InputError, match="nonesuch"):
        Top("nonesuch")
    assert "needs a terminal" in cli("top", input="").stderr


def test_warm_up_shows_each_chain_and_its_traces_until_it_is_over():
    names = ["lp__", "stepsize__", "a", "b", "c", "d"]
    draws = ar(draws=300, parameters=6)
    draws[..., 1] = [[0.5], [0.5], [0.002], [0.5]]
    with sd.start("warming", names, rule=sd.Rule(auto_stop=False)) as run:
        for chain, length in enumerate((300, 280, 256, 300)):
            run.chain(chain).extend(draws[chain, :length], warmup=True)
        run.status()

        async def script(top):
            text = await top.shows(r"(?s)log density · warm-up · draws 0 to 300.*chain 3")
            assert "Chain 2 has a step size of 0.002, against 0.5" in text
            assert re.search(r"│ 2 \S \w+ +256 .* 0\.002 ", text)
            await top.shows(r"(?s)step size · .*log scale.*0\.500┤.*0\.00200┤", after="u")
            await top.shows(r"(?s)─ c · warm-up.*─ d · warm-up", after="down down down")
            for chain in range(4):
                run.chain(chain).extend(draws[chain, :40])
            run.flush()
            assert "warm-up · draws" not in await top.shows(first_row("")[:-1], after="left")

        drive(script, "warming")


def test_the_rule_is_changed_in_a_dialog_that_keeps_a_refused_edit():
    async def script(top):
        await top.shows("change the rule: t")
        await top.shows(r"> ess +_\(400\)", after="t")
        top.pilot.app.post_message(events.Paste("p[1]=5,000"))
        await top.shows("Write numbers without commas", after="enter")
        await top.shows(r"> ess +_\(400\)", after="delete")
        top.pilot.app.post_message(events.Paste("p[1]=5000, 90"))
        await top.shows("greater than 1", after="down 1 enter")
        await top.shows(r"ess\* +p\[1\]=5000, 90", after="backspace down down down down x y q")
        await top.shows("The rule has changed.*matches no", after="enter")
        await top.shows("» The rule changed", after="escape")

    with live("steered", ar(draws=200)) as run:
        drive(script, "steered")
        assert run.verdict is None
        assert run.rule == sd.Rule(ess={"p[1]": 5000, "*": 90}, ignore="xyq", auto_stop=False)
