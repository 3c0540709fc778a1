import re
import signal
import subprocess
import sys
from subprocess import PIPE

import numpy as np
import pytest
from support import COMMAND, ROOT, ar, cli, eventually, need_program, stored_chain

import streamdiag as sd
from streamdiag.formats.files import Parser
from streamdiag.formats.options import ReadOptions
from streamdiag.model.names import split_names

DRAWS = ar(chains=1, draws=40)[0]


def text_of(draws, between=",", end="\n"):
    return "".join(between.join(map(repr, row)) + end for row in draws.tolist())


def read(text, names, piece):
    reader = Parser(ROOT / "piped", ReadOptions(names=names and tuple(names)))
    data = text.encode()
    pieces = [*(data[at : at + piece] for at in range(0, len(data), piece)), b""]
    values = np.concatenate(
        [b.values for part in pieces for b in reader.feed(part, final=not part)]
    )
    return reader.names, values


@pytest.mark.parametrize("between", [",", ", ", "\t", " ", "   ", ";"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n", "\n\n", "\n# a, 1\n"])
@pytest.mark.parametrize("naming", ["header", "names", "both"])
def test_rows_read_the_same_however_they_are_spelt_and_cut(between, end, naming):
    header = "" if naming == "names" else f"μ{between}tau{end}"
    text = f"\ufeff# seed 3{end}{end}{header}{text_of(DRAWS, between, end)}"
    for piece in (7, 1 << 20):
        names, values = read(text, None if naming == "header" else ("μ", "tau"), piece)
        assert names == ("μ", "tau")
        assert values.tobytes() == DRAWS.tobytes()


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ("0,1\n2,3\n", "a,b", [[0, 1], [2, 3]]),
        ("0\n0.5\n", "a", [[0], [0.5]]),
        ("1,2", "a b", [[1, 2]]),
        ("1,2\n3,4", "a,b", [[1, 2], [3, 4]]),
        ("1,2,\n3,4,\n", "a,b", [[1, 2], [3, 4]]),
        (
            "Sampler 2.1, seed 5\n1.5D0 -inf\nnan 2\n",
            "b[1,1],b[1,2]",
            [[1.5, -np.inf], [np.nan, 2]],
        ),
        ("1 0.5\n2 0.7\n", "iter,a", [[0.5, 1], [0.7, 2]]),
    ],
)
def test_names_settle_what_the_rows_alone_would_leave_open(text, names, expected):
    np.testing.assert_array_equal(read(text, split_names(names.replace(" ", ",")), 3)[1], expected)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("", [], "No row of numbers"),
        ("a,b\n", [], "No row of numbers"),
        ("1 2 3\n", ["--names", "a,b"], "3 numbers, but --names has 2"),
        ("1,x\n2,3\n", ["--names", "a,b"], "line 1"),
        ("b,a\n1,2\n", ["--names", "a,b"], "another order"),
        ("1 2\n", ["--names", "a,a"], "More than one column"),
        ("1 2\n", ["--chains", 2], "with --chain"),
        ("iter a\n1 0.5\n2 0.7\n", ["--chains", 2], "with --chain"),
        ("1 2\n", ["--chain", 1], "no chain 1"),
        ("chain a\n1 0.5\n2 0.7\n", [], "as --chains"),
    ],
)
def test_bad_input_is_explained(text, options, words):
    done = cli("pipe", *options, input=text)
    assert done.returncode == 1
    assert words in done.stderr and "Traceback" not in done.stderr


def test_a_closed_input_is_an_error_and_not_a_wait():
    command = ["sh", "-c", 'exec "$@" <&-', "sh", *COMMAND, "pipe"]
    assert "is closed" in subprocess.run(command, capture_output=True, text=True, timeout=30).stderr


def test_rows_above_a_bad_one_are_kept_and_the_chain_can_be_rejoined():
    text = "a,b\n" + text_of(DRAWS[:30]) * 3 + "1,\x1b[2Joops\n" + text_of(DRAWS)
    done = cli("pipe", "--name", "bad row", input=text)
    assert (done.returncode, done.stdout) == (1, "stop\n")
    assert "line 92" in done.stderr and "\x1b" not in done.stderr
    assert len(stored_chain("bad row")) == 90
    rest = "a,b\n" + text_of(DRAWS[20:])
    assert cli("pipe", "--name", "bad row", "--start", 80, input=rest).returncode == 7
    assert stored_chain("bad row")[60:].tobytes() == DRAWS.tobytes()


def test_a_sampler_that_exits_early_ends_its_run_and_a_cut_row_is_left_out():
    text = "a b\n" + text_of(DRAWS, " ") + "0.25"
    done = cli("pipe", "--name", "early", "--warmup", 10, input=text)
    assert done.returncode == 7 and "ended" in done.stderr and "cut short" in done.stderr
    assert stored_chain("early", warmup=True).tobytes() == DRAWS[:10].tobytes()
    assert stored_chain("early").tobytes() == DRAWS[10:].tobytes()


def test_a_sampler_that_never_reads_is_cut_off(spawn):
    endless = "import random\nwhile True: print(random.gauss(0, 1))"
    sampler = spawn([sys.executable, "-c", endless], stdout=PIPE, stderr=subprocess.DEVNULL)
    pipe = spawn([*COMMAND, "pipe", "--names", "x"], stdin=sampler.stdout, stdout=PIPE)
    sampler.stdout.close()
    pipe.stdout.close()
    assert pipe.wait(60) == 0
    assert sampler.wait(10) != 0


def test_the_stop_reaches_a_sampler_between_rows_and_a_signal_loses_nothing(spawn):
    def idle_pipe(name):
        pipe = spawn([*COMMAND, "pipe", "--name", name], stdin=PIPE, stdout=PIPE)
        print("a,b\n" + text_of(DRAWS), file=pipe.stdin, flush=True)
        eventually(lambda: cli("wait", name, "--timeout", 0).returncode == 124)
        return pipe

    pipe = idle_pipe("idle")
    sd.open("idle").stop()
    assert pipe.stdout.readline() == "stop\n"
    assert pipe.wait(30) == 6

    pipe = idle_pipe("preempted")
    pipe.send_signal(signal.SIGTERM)
    assert pipe.wait(30) == 128 + signal.SIGTERM
    assert stored_chain("preempted").tobytes() == DRAWS.tobytes()
    assert sd.open("preempted").verdict is None


def test_pipes_launched_together_share_a_run_and_the_next_launch_gets_another(spawn, tmp_path):
    stale = sd.start("together", ["a", "b"], chains=3)  # from a launch that failed
    stale.chain(0).extend(DRAWS + 50)
    stale.flush()
    eventually(lambda: stale.status().seconds > 3)
    runs = {stale.id}
    for seed in (1, 2):
        draws, pipes = ar(chains=3, draws=3000, seed=seed), []
        for chain, values in enumerate(draws):
            (file := tmp_path / f"{chain}.txt").write_text(text_of(values, "\t"))
            options = ["--name", "together", "--names", "a,b", "--chains", 3, "--chain", chain]
            with file.open() as rows:
                pipes.append(spawn([*COMMAND, "pipe", *options], stdin=rows))
        assert [pipe.wait(60) for pipe in pipes] == [0, 0, 0]
        run, expected = sd.open("together"), sd.replay(draws)
        assert run.draws().tobytes() == draws[:, expected.burn_in : expected.draws].tobytes()
        runs.add(run.id)
    assert len(runs) == 3


def test_pipes_one_after_another_never_wait_for_each_other():
    options = ["pipe", "--name", "turns", "--key", "job 1", "--chains", 2, "--sequential"]
    assert cli(*options, "--chain", 0, input="a,b\n" + text_of(DRAWS)).returncode == 124
    other = cli(*options, "--chain", 1, "--ess", 77, input="a,b\n" + text_of(DRAWS))
    assert "not 77" in other.stderr
    assert cli(*options, "--chain", 1, input="a,b\n" + text_of(-DRAWS)).returncode == 7
    assert sd.open("turns").draws().tobytes() == np.stack([DRAWS, -DRAWS]).tobytes()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_one_pipe_carries_all_chains_in_the_order_of_their_labels(order):
    draws = ar(chains=2, draws=3000)
    rows = [[chain + 1, *draws[chain, at]] for at in range(3000) for chain in order]
    text = "chain,a,b\n" + text_of(np.array(rows))
    assert cli("pipe", "--name", "column", "--chains", 2, input=text).returncode == 0
    expected = sd.replay(draws)
    kept = draws[:, expected.burn_in : expected.draws]
    assert sd.open("column").draws().tobytes() == kept.tobytes()


def test_no_name_that_is_given_is_dropped():
    counts = np.random.default_rng(0).poisson(9, 3000)
    rows = np.column_stack([np.arange(3000), counts, ar(0, chains=1, draws=3000)[0] ** 2])
    done = cli("pipe", "--name", "given", "--names", "iter,x,weight,time", input=text_of(rows))
    assert done.returncode == 0 and "iter (counter)" in done.stderr
    run, names = sd.open("given"), ("x", "weight", "time", "iter")
    assert (run.names, run.rule.ignore) == (names, ("iter",))
    np.testing.assert_array_equal(run.draws()[0], np.roll(rows, -1, 1)[: run.verdict.draws])


@pytest.mark.parametrize("told", ["option", "column", "untold"])
def test_piped_walkers_are_one_group_or_are_refused(told):
    x = ar(0.6, chains=6, draws=6000)
    rows = np.column_stack([np.arange(36_000) % 6, x.swapaxes(0, 1).reshape(-1, 2)])
    text = "walker,a,b\n" + text_of(rows) if told == "column" else "a,b\n" + text_of(rows[:, 1:])
    done = cli("pipe", "--name", told, *["--walkers", 6] * (told == "option"), input=text)
    if told == "untold":
        assert done.returncode == 1 and "--walkers 6" in done.stderr
        return
    expected, run = sd.replay(x, groups=[0] * 6), sd.open(told)
    assert (run.groups, run.verdict.status) == ((0,) * 6, expected.status)
    np.testing.assert_array_equal(run.draws(), x[:, expected.burn_in : expected.draws])


def test_the_c_example_stops_with_the_right_posterior(tmp_path, confirm):
    """Runs the commands of its README."""
    need_program("cc")
    source = (ROOT / "clients/c/sampler.c").read_text()
    (tmp_path / "sampler.c").write_text(source)
    script = re.findall(r"```sh\n(.*?)```", (ROOT / "clients/c/README.md").read_text(), re.S)[0]
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    data = np.array(re.search(r"DATA\[\] = \{(.*)\}", source)[1].split(","), float)
    draws = sd.open("normal").draws()
    assert len(draws) == 4
    # The variance is scaled inverse chi-squared, so the precision has mean 1 / s^2.
    precision = draws[:, :, 2:] ** -2
    confirm(np.dstack([draws[:, :, 1:2], precision]), [data.mean(), 1 / data.var(ddof=1)])


def test_pipes_go_on_from_an_earlier_run_of_the_same_name(tmp_path):
    x = ar(chains=2, draws=300)
    with sd.start("further", ["a", "b"], 2) as earlier:
        earlier.extend(x[:, :100])
    earlier.wait(60)
    words = [*COMMAND, "pipe", "--name", "further", "--names", "a,b", "--chains", "2"]
    words += ["--continue-from", "further", "--warmup", "10", "--chain"]
    pipes = []
    for chain, values in enumerate(x):
        (tmp_path / "rows").write_text(text_of(values[90:]))
        with (tmp_path / "rows").open() as rows:
            pipes.append(subprocess.Popen([*words, str(chain)], stdin=rows, stdout=PIPE))
        (tmp_path / "rows").unlink()
        eventually(lambda c=chain: sd.open("further").status().chains[c].draws == 300, timeout=60)
    for pipe in pipes:
        pipe.communicate(timeout=60)
    run = sd.open("further")
    assert (run.continued_from, run.wait(60).draws) == (earlier.id, 300)
    np.testing.assert_array_equal(run.draws(all=True), x)
    np.testing.assert_array_equal(run.draws(warmup=True), x[:, 90:100])

    again = [*words[:-5], "--name", "again", "--continue-from", earlier.id, "--chain", "0"]
    done = subprocess.run(again, input=text_of(x[0]), capture_output=True, text=True)
    assert (done.returncode, "would count twice" in done.stderr) == (1, True)
