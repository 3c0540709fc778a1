"""Big checks, slow disks, long lists and many runs; and what is deleted, and when."""

import gc
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ar, cli, eventually, push_all

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.names import matcher, matches

AB = ["a", "b"]


def stored(home):
    return [path.name for path in (home / "runs").iterdir()]


def test_samplers_hear_that_the_monitor_cannot_judge_and_stop_still_works(fake, serve, home):
    fake(
        "import sys\nif 'serve' in sys.argv:\n    from streamdiag.tracking.check import RuleCheck\n"
        "    def judge(*_, **__): raise MemoryError\n    RuleCheck.judge = judge"
    )
    serve()
    values = ar()
    for name in ("stopped", "removed"):
        run = sd.start(name, AB)
        with pytest.warns(RuntimeWarning, match="cannot judge.*too little memory") as caught:
            run.extend(values)
            eventually(lambda run=run: run.extend(values[:, :0]) or len(caught))
    assert "cannot judge" in cli("wait", "stopped").stderr
    assert cli("stop", "stopped").returncode == 0
    kept = sd.open("stopped")
    assert (kept.verdict.status, kept.verdict.blockers[0].condition) == ("stopped", "monitor")
    assert "cannot_judge" in [getattr(event, "kind", "") for event in kept.events()]
    np.testing.assert_array_equal(kept.draws(), values)
    assert cli("rm", "removed", "--force").returncode == 0
    eventually(lambda: run.extend(values[:, :0]))
    assert stored(home) == [kept.id]


def test_a_restart_repeats_no_exact_check_and_reaches_the_same_verdict(fake, serve, tmp_path):
    fake(
        "import sys\nif 'serve' in sys.argv:\n    from streamdiag.tracking.check import RuleCheck\n"
        "    real = RuleCheck.judge\n    def judge(self, *given, **named):\n"
        "        if 'a' in self.spec.names:  # and not the run that the monitor warms up on\n"
        f"            print(self.count, file=open('{tmp_path}/checks', 'a')); time.sleep(0.03)\n"
        "        return real(self, *given, **named)\n    RuleCheck.judge = judge"
    )
    monitor, values, rule = serve(), ar(0.0, draws=3000), sd.Rule(auto_stop=False)
    run = sd.start("resumed", AB, 4, rule)
    run.extend(values[:, :2048])
    assert run.status().judged == 2048
    monitor.kill(signal.SIGTERM), (tmp_path / "checks").write_text(""), monitor.start()
    run.extend(values[:, 2048:]), run.close()
    assert run.wait(60) == sd.replay(values, rule, names=AB)
    lengths = {int(line) for line in (tmp_path / "checks").read_text().split()}
    assert min(lengths) > 2048


@pytest.mark.parametrize("slow", ["os.fsync", "os.scandir", "spec.matches"])
def test_slow_work_for_one_request_holds_up_no_other(fake, serve, tmp_path, slow):
    gate, waiting = tmp_path / "gate", tmp_path / "waiting"
    fake(
        f"import os\nfrom streamdiag.model import spec\nreal = {slow}\ndef slow(*given):\n"
        f"    while os.path.exists('{gate}'): open('{waiting}', 'w').close(); time.sleep(0.02)\n"
        f"    return real(*given)\n{slow} = slow"
    )
    serve()
    other = sd.start("other", AB, 1)
    other.push([[0, 0]]), other.status(), gate.touch()
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(
            lambda: (sd.start("held", AB, rule=sd.Rule(only="a")), Observer().runs())
        )
        try:
            eventually(waiting.exists)
            other.push([[1, 1]]), other.flush()
            assert (other.verdict, held.done()) == (None, False)
        finally:
            gate.unlink()
        assert len(held.result()[1]) == 2


@pytest.mark.parametrize("seed", range(20))
def test_a_list_of_patterns_matches_as_each_pattern_does(seed):
    rng = random.Random(seed)
    ends = ["", "1", "[1]", "[1, 2]", "[1,2]", "[12]", "[1,real]", ".real", ".2[1]", "[a b]", "_x"]
    names = rng.sample([head + end for head in ("b", "be", "z") for end in ends], 20)
    patterns = [*names, *(head + end for head in ("b", "*", "?e", "z*") for end in ends), "b[*]"]
    expected = [[i for i, name in enumerate(names) if matcher([p]).match(name)] for p in patterns]
    assert list(map(sorted, matches(patterns, names))) == expected


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sd.start("x", AB, 20_000), "chains is 20000, and the limit is 16,384"),
        (lambda: sd.start("n" * 300, AB), "has 300 characters, and the limit is 256"),
        (lambda: sd.start("x", ["n" * 300]), "in names has 300 characters"),
        (lambda: sd.Rule(only=list(map(str, range(1001)))), "only has 1,001 entries"),
        (lambda: sd.start("x", AB).parameters(lags=10**6), "lags is 1000000, and the limit"),
    ],
)
def test_a_limit_is_refused_in_plain_words(call, words):
    with pytest.raises(sd.InputError, match=words):
        call()


def test_many_stored_runs_are_listed_right_from_the_index(serve, home):
    monitor = serve()
    push_all(first := sd.start("first", AB, 1), ar(chains=1, draws=9))
    first.wait(30), monitor.kill(signal.SIGTERM)
    for index in range(300):
        shutil.copytree(home / "runs" / first.id, home / "runs" / f"copy-{index}")
    monitor.start(), Observer().runs(), monitor.kill(signal.SIGTERM)
    assert len(next(home.glob("hosts/*/runs.jsonl")).read_text().splitlines()) == 301
    (home / "runs/copy-0").rename(home / "runs/moved")
    monitor.start()
    shutil.rmtree(home / "runs/copy-1")
    newest = sd.start("first", AB)
    runs = Observer().runs()
    assert sorted(run.id for run in runs) == sorted(stored(home))
    assert (runs[0].id, {run.state for run in runs[1:]}) == (newest.id, {"ended"})


def test_past_five_gigabytes_a_start_says_so_in_one_line(serve, home, capsys):
    monitor = serve()
    run = sd.start("big", AB, 1)
    run.stop(), monitor.kill()
    assert capsys.readouterr().err == ""
    with (home / "runs" / run.id / "warmup-0.f64").open("wb") as sparse:
        sparse.truncate(6 * 10**9)
    (home / "runs" / run.id / "overview.json").unlink()
    monitor.start()
    sd.start("next", AB)
    (line,) = capsys.readouterr().err.splitlines()
    assert ("6.0 GB" in line, "streamdiag rm" in line, len(stored(home))) == (True, True, 2)
    Observer().remove(run.id), sd.start("last", AB)
    assert capsys.readouterr().err == ""


def test_keep_false_deletes_a_run_once_its_draws_are_returned(home):
    values = ar(draws=3000)
    with sd.start("brief", AB, keep=False) as run:
        run.extend(-values[:, :9], warmup=True), run.extend(values[:, :100])
        assert run.draws().shape == (4, 100, 2)
        run.extend(values[:, 100:])
    verdict = run.wait(30)
    assert (sd.open("brief").draws().size > 0, stored(home)) == (True, [run.id])
    np.testing.assert_array_equal(run.draws(), values[:, verdict.burn_in : verdict.draws])
    assert stored(home) == []
    np.testing.assert_array_equal(run.draws(all=True), values)
    np.testing.assert_array_equal(run.draws(warmup=True, chain=2)[0], -values[2, :9])
    assert run.wait() == run.stop() == run.verdict == list(run.events())[-1].verdict
    assert list(sd.summary(run).names) == AB


def test_keep_false_deletes_a_run_that_is_let_go_only_after_its_verdict(home, python):
    kept = sd.start("kept", AB)
    kept.stop(), kept.delete_unless_kept()
    sd.start("no verdict", AB, keep=False)
    sd.start("dropped", AB, keep=False).stop()
    sd.start("asked", AB, keep=False).delete_unless_kept()
    gc.collect()
    for name, end in (("exits", ""), ("crashes", "1 / 0")):
        python(f"run = sd.start('{name}', ['a'], keep=False); run.stop(); {end}").wait(60)
    assert [run.name for run in Observer().runs()] == ["crashes", "no verdict", "kept"]
