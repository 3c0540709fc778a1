"""The list of runs, and `rm`."""

import json
import os
import random
import re
import time

import pytest
from support import ar, cli

import streamdiag as sd
from streamdiag.cli.rm import filtered, meant
from streamdiag.client.observer import Observer
from streamdiag.model.status import RunOverview
from streamdiag.views.run_text import console
from streamdiag.views.status import runs_view

DAY = 86_400


def made(name, *, live=False):
    """A run of 64 kB."""
    run = sd.start(name, ["a", "b"])
    run.extend(ar(draws=1000))
    run.flush()
    if not live:
        run.stop()
        run.close()
    return run


def left():
    return [run.id for run in reversed(Observer().runs())]


def listed(number, name="fit", state="converged", **fields):
    fields = {"started": 1e9, "chain_count": 4, "draws": 1000} | fields
    return RunOverview(id=f"20270104-140548-{number:06x}", name=name, state=state, **fields)


def test_status_gives_each_run_its_id_date_and_name_and_a_total(home):
    runs = [made("fit"), made("fit"), made("a long name " * 9), made("fit", live=True)]
    shown = cli("status", env=os.environ | {"TZ": "UTC0"}).stdout
    for run in runs:
        day = "{}-{}-{} {}:{}".format(*re.match(r"(....)(..)(..)-(..)(..)", run.id).groups())
        assert re.search(rf"^{run.id}  {day}  \w+ +64 kB  {run.name}$", shown, re.M)
    assert shown.endswith("4 runs, 256 kB in total.\n")
    assert runs[0].id in cli("status", runs[0].id).stdout
    runs[-1].close()


@pytest.mark.parametrize("width", [40, 80, 120])
def test_a_long_list_keeps_live_runs_and_whole_ids(width):
    runs = [listed(n, "eight schools", "out_of_budget", bytes_on_disk=10**8) for n in range(99)]
    runs.append(listed(99, "eight schools", "sampling"))
    for everything, expected in ((False, [*runs[:50], runs[-1]]), (True, runs)):
        (screen := console()).width = width
        with screen.capture() as captured:
            screen.print(runs_view(runs, everything=everything), crop=False)
        assert re.findall(r"^2027\S+", captured.get(), re.M) == [run.id for run in expected]
        assert max(map(len, captured.get().splitlines())) <= max(width, 80)
        assert "100 runs, 9.9 GB in total." in captured.get()
        assert ("--all" in captured.get()) != everything


def test_rm_deletes_what_is_asked_and_no_live_run(home):
    ids = [made(name).id for name in ("fit", "fit", "fit", "try-1", "try-2", "other")]
    live = made("try-3", live=True)
    for arguments, words in [
        (["other", "typo"], "There is no run 'typo', so nothing was deleted"),
        (["other", "x*"], "There is no run 'x*'"),
        (["other", "try-3"], "Stop it first"),
        (["try-3"], "Stop it first"),
        (["--older-than", "7"], "with its unit"),
        (["--keep", "-1"], "--keep"),
        ([], "Name the runs"),
    ]:
        done = cli("rm", *arguments)
        assert done.returncode
        assert words in done.stderr
    assert "would free 384 kB from 6 runs" in cli("rm", "*", "--dry-run").stdout
    assert "Nothing to delete" in cli("rm", "--older-than", "1h", "--force").stdout
    assert left() == [*ids, live.id]

    assert cli("rm", "fit", "fit").stdout.endswith("Freed 64 kB from 1 run.\n")
    assert "Left 1 live run" in cli("rm", "try-*").stdout
    assert left() == [ids[0], ids[1], ids[5], live.id]
    cli("rm", "fit", "--keep", 1)
    assert left() == [ids[1], ids[5], live.id]
    cli("rm", "--older-than", "0s", "--keep", 1)
    assert left() == [ids[5], live.id]
    assert "Freed 128 kB from 2 runs" in cli("rm", ids[5], "try-?", "--force").stdout
    assert json.loads(cli("status", "--json").stdout) == list((home / "runs").iterdir()) == []


def test_a_name_comes_before_a_glob_and_a_glob_takes_no_id():
    runs = [listed(n, name) for n, name in enumerate(["a*", "ab", "b[1]x", "b1x", "2027"])]
    for given, expected in [("a*", [0]), ("a?", [0, 1]), ("b[1]*", [2]), ("2027*", [4])]:
        named, matched = meant([given], runs, every_of_a_name=False)
        assert named | matched == {runs[n].id for n in expected}


def test_age_counts_from_the_end_and_must_be_known():
    now = time.time()
    runs = [
        listed(0, started=now - 8 * DAY, seconds=7.9 * DAY),
        listed(1, started=now - 8 * DAY, seconds=60),
        listed(2, state="damaged", started=0),
    ]
    assert filtered(runs, None, now - 7 * DAY, force=False) == [runs[1]]


@pytest.mark.parametrize("force", [False, True])
def test_keep_always_spares_that_many_results(force):
    chance = random.Random(0)
    for _ in range(300):
        states = chance.choices(["converged", "damaged", "sampling"], k=chance.randrange(8))
        runs, keep = [listed(n, state=x) for n, x in enumerate(states)], chance.randrange(5)
        chosen = filtered(runs, keep, None, force=force)
        results = [run for run in runs if run.state == "converged"]
        assert [run for run in results if run not in chosen] == results[:keep]
        assert not (force and any(run in chosen for run in runs[:keep]))
