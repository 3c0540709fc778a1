"""`watch` with real processes and a real monitor."""

import os
import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from stan_support import compiled
from support import COMMAND, ar, cli, eventually, need_module, need_program, shared

import streamdiag as sd
from streamdiag.analysis.sources import load

SLEEP = [sys.executable, "-c", "import time; time.sleep(120)"]
# Copies a file in pieces that are cut anywhere, and then goes on running.
TRICKLE = """
import sys, time
with open(sys.argv[1], "rb") as source, open(sys.argv[2], "wb", 0) as copy:
    while copy.write(source.read(9973)):
        time.sleep(0.005)
time.sleep(120)
"""


@pytest.fixture
def spawn(spawn, tmp_path):
    """In the test's folder, with all that the process prints in one pipe."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return lambda *words: spawn(words, with_children=True, cwd=tmp_path, **pipes)


def write(folder, x, stem="chain", start=0):
    paths = [folder / f"{stem}{chain}.log" for chain in range(len(x))]
    for path, values in zip(paths, x, strict=True):
        rows = (f"{start + n}\t{a!r}\t{b!r}\n" for n, (a, b) in enumerate(values.tolist()))
        with path.open("a" if start else "w") as file:
            file.write("state\ta\tb\n" * (not start) + "".join(rows))
    return paths


def until(process, words):
    while words not in (line := process.stdout.readline()):
        assert line, f"watch ended before it said {words!r}"
    return line


def outcome(verdict):
    return verdict.status, verdict.burn_in, verdict.draws


def stan_job(tmp_path):
    (tmp_path / "data.json").write_text('{"N": 20}')
    words = "sample num_samples=50000000 random seed=1 data file=data.json output refresh=0"
    jobs = [[str(compiled()), f"id={n}", *words.split(), f"file=out_{n}.csv"] for n in range(1, 5)]
    return jobs, [tmp_path / f"out_{n}.csv" for n in range(1, 5)]


def test_a_launched_cmdstan_job_stops_at_replays_verdict(tmp_path):
    jobs, paths = stan_job(tmp_path)
    script = " & ".join(map(shlex.join, jobs)) + " & wait"
    options = ["--name", "launched", "--ess", 3000, "--", "sh", "-c", script]
    done = cli("watch", *paths, *options, cwd=tmp_path)
    draws = load(list(map(str, paths)))
    expected = sd.replay(draws.values, sd.Rule(ess=3000), names=draws.names)
    assert outcome(sd.open("launched").wait(1)) == outcome(expected)
    assert (done.returncode, expected.status) == (0, "converged")

    cmdstanpy = need_module("cmdstanpy")
    mend = shlex.split(re.search("streamdiag (export .*)", done.stdout + done.stderr)[1])
    assert cli(*mend, cwd=tmp_path).returncode == 0
    fit = cmdstanpy.from_output_files(tmp_path / mend[-1])
    kept = draws.values[:, expected.burn_in : expected.draws]
    np.testing.assert_array_equal(fit.draws().swapaxes(0, 1), kept)


def test_a_running_cmdstan_job_is_stopped_and_no_other_process(tmp_path, spawn):
    jobs, paths = stan_job(tmp_path)
    samplers, bystander = [spawn(*job) for job in jobs], spawn(*SLEEP)
    pids = [word for sampler in samplers for word in ("--pid", sampler.pid)]
    done = cli("watch", *paths, *pids, "--name", "running")
    assert [sampler.wait(10) for sampler in samplers] == [-signal.SIGTERM] * 4
    assert bystander.poll() is None
    raised = re.search(r"min_draws is raised to ([\d,]+)", done.stderr)
    rule = sd.Rule(min_draws=int(raised[1].replace(",", ""))) if raised else sd.Rule()
    draws = load(list(map(str, paths)))
    expected = sd.replay(draws.values, rule, names=draws.names)
    assert outcome(sd.open("running").wait(1)) == outcome(expected)


@pytest.mark.parametrize("lengths", [(6000,) * 4, (3000, 6000, 3000, 3000)])
def test_attached_late_it_sees_a_chain_that_changed_mode(tmp_path, spawn, lengths):
    x = ar(draws=8000)
    x[1, 5000:] += 4
    assert sd.replay(x).status == "converged"
    paths = write(tmp_path, [chain[:n] for chain, n in zip(x, lengths, strict=True)])
    sampler = spawn(*SLEEP)
    watch = spawn(*COMMAND, "watch", *paths, "--pid", sampler.pid, "--name", "late")
    until(watch, "Watching")
    write(tmp_path, x[:, lengths[0] :], start=lengths[0])
    with pytest.raises(TimeoutError):
        sd.open("late").wait(1)
    assert sampler.poll() is None
    sampler.kill()
    assert watch.wait(60) != 0
    assert outcome(sd.open("late").wait(1)) == ("ended", 0, 8000)


def test_an_earlier_runs_files_do_not_stop_a_new_command(tmp_path):
    paths = write(tmp_path, ar(draws=5000))
    apart = ar(draws=1500, seed=1) + np.arange(4)[:, None, None]
    write(tmp_path, apart, "new")
    script = "sleep 2; for n in 0 1 2 3; do cat new$n.log > chain$n.log; done; touch done"
    done = cli("watch", *paths, "--name", "rerun", "--", "sh", "-c", script, cwd=tmp_path)
    assert (tmp_path / "done").exists()
    assert done.returncode != 0
    np.testing.assert_array_equal(sd.open("rerun").draws(all=True), apart)


def test_a_command_that_rewrites_its_old_draws_is_judged_on_them_all(tmp_path):
    x = ar(draws=6000)
    x[1, 5000:] += 4
    paths = write(tmp_path, x)
    script = "for n in 0 1 2 3; do cp chain$n.log old$n; head -4000 old$n > chain$n.log; done"
    script += "; sleep 1; for n in 0 1 2 3; do tail -n +4001 old$n >> chain$n.log; done"
    cli("watch", *paths, "--name", "resumed", "--", "sh", "-c", script, cwd=tmp_path)
    assert outcome(sd.open("resumed").wait(1)) == ("ended", 0, 6000)


def test_the_budget_holds_though_a_file_never_comes(tmp_path, spawn):
    paths, sampler = write(tmp_path, ar(chains=3)), spawn(*SLEEP)
    done = cli("watch", *paths, tmp_path / "never.log", "--pid", sampler.pid, "--max-time", 1)
    assert sampler.wait(10) == -signal.SIGTERM
    assert done.stdout.startswith("out_of_budget")
    assert re.search(r"no draws yet in \S*never\.log", done.stderr)


def test_finished_files_and_replicates_need_no_process(tmp_path):
    x = ar(chains=2, draws=1500, parameters=1)
    rows = "".join(f"{n % 2},{float(x[n % 2, n // 2, 0])!r}\n" for n in range(3000))
    (tmp_path / "source").write_text(f"chain,mu\n{rows}")
    cli("watch", "both.csv", "--", "cp", "source", "both.csv", cwd=tmp_path)
    assert outcome(sd.open("both").wait(1)) == outcome(sd.replay(x))
    done = cli("watch", *shared("corpus/stan-mixture-unmixed").glob("*.csv"))
    assert done.stdout.startswith("ended")


def test_late_and_replaced_files_and_another_signal(tmp_path, spawn):
    paths, sampler = [tmp_path / f"chain{chain}.log" for chain in range(4)], spawn(*SLEEP)
    options = ["--pid", sampler.pid, "--name", "replaced", "--signal", "usr1"]
    watch = spawn(*COMMAND, "watch", *paths, *options)
    until(watch, "Waiting for")
    write(tmp_path, ar(draws=500, seed=1) + 9)
    until(watch, "Watching")
    x = ar(draws=3000)
    write(tmp_path, x[:, :100])
    until(watch, "judged afresh")
    write(tmp_path, x[:, 100:1000], start=100)
    eventually(lambda: np.array_equal(sd.open("replaced").draws(all=True), x[:, :1000]))
    write(tmp_path, x[:, 1000:], start=1000)
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths]
    assert (watch.wait(60), sampler.wait(10)) == (0, -signal.SIGUSR1)
    assert outcome(sd.open("replaced").wait(1)) == outcome(sd.replay(x))
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths] == before


@pytest.mark.parametrize(
    ("header", "options"),
    [("#a\tb\n#walkers=24\n", []), ("a\tb\n", ["--walkers", 24]), ("a\tb\n", [])],
)
def test_growing_walkers_get_replays_verdict_or_no_signal(tmp_path, spawn, header, options):
    x = ar(0.8, chains=24, draws=8000).round(4)
    rows = x.swapaxes(0, 1).reshape(-1, 2)
    expected = sd.replay(x, groups=[0] * 24)
    assert sd.replay(rows[None]).draws < 24 * expected.draws  # one chain would stop too soon
    (tmp_path / "all").write_text(header + "".join(f"{a}\t{b}\n" for a, b in rows.tolist()))
    writer = [sys.executable, "-c", TRICKLE, "all", "walkers.txt"]
    watch = spawn(
        *COMMAND, "watch", "walkers.txt", *options, "--name", tmp_path.name, "--", *writer
    )
    if "walkers" in f"{header}{options}":
        until(watch, "Sent SIGTERM")
        assert outcome(sd.open(tmp_path.name).wait(1)) == outcome(expected)
        assert sd.open(tmp_path.name).groups == (0,) * 24
    else:
        pid = int(until(watch, "left running").rpartition("-")[2])
        until(watch, "--walkers 24")
        assert watch.wait(30) == 1 and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        os.kill(pid, signal.SIGKILL)


def test_rows_past_the_verdict_are_tested_before_the_signal(tmp_path, spawn):
    rows = ar(0.9, chains=150, draws=2).swapaxes(0, 1).reshape(-1, 2)[:250]
    (path,), sampler = write(tmp_path, rows[None]), spawn(*SLEEP)
    done = cli("watch", path, "--pid", sampler.pid, "--max-draws", 100, "--min-draws", 0)
    assert "--walkers 150" in done.stderr and sampler.poll() is None


@pytest.mark.parametrize("sought", ["out/*.log", "out"])
def test_a_glob_or_folder_finds_the_files_of_this_run_alone(tmp_path, sought):
    (out := tmp_path / "out").mkdir()
    write(out, ar(draws=3000, seed=1) + 9, "earlier")
    write(tmp_path, x := ar(draws=3000))
    script = "echo 1 > out/0-stdout.txt; for n in 0 1 2 3; do cp chain$n.log out/$$-$n.log; done"
    options = ["--chains", 4, "--name", tmp_path.name, "--", "sh", "-c", script]
    assert cli("watch", sought, *options, cwd=tmp_path).returncode == 0
    expected = sd.replay(x)
    kept = x[:, expected.burn_in : expected.draws]
    np.testing.assert_array_equal(sd.open(tmp_path.name).draws(), kept)
    assert "8 files match" in cli("watch", sought, "--chains", 4, cwd=tmp_path).stderr


def test_files_older_than_the_sampler_do_not_stop_it(tmp_path, spawn):
    for path in write(tmp_path, ar(draws=3000), "earlier"):
        os.utime(path, (1, 1))
    sampler = spawn(*SLEEP)
    watch = spawn(*COMMAND, "watch", "*.log", "--chains", 4, "--pid", sampler.pid)
    until(watch, "Waiting for 4 new files")
    write(tmp_path, (x := ar(draws=3000))[:, :100])
    until(watch, "as the run 'chain'")
    write(tmp_path, x[:, 100:], start=100)
    assert (watch.wait(60), sampler.wait(10)) == (0, -signal.SIGTERM)


def test_cmdstans_chains_one_after_another(tmp_path):
    (tmp_path / "data.json").write_text('{"N": 2}')
    words = "sample num_samples=6000 num_chains=3 algorithm=hmc engine=nuts max_depth=9"
    words += " random seed=1 data file=data.json output refresh=0 file=out.csv"
    options = ["--chains", 3, "--sequential", "--name", "in turn", "--", compiled(), *words.split()]
    done = cli("watch", "out_*.csv", *options, cwd=tmp_path)
    draws = load([str(tmp_path / "out_*.csv")])
    expected = sd.replay(draws.values, names=draws.names, sequential=True)
    assert outcome(sd.open("in turn").wait(1)) == outcome(expected)
    assert done.returncode == 0 and "no draws yet" not in done.stderr
    assert sd.open("in turn").load().max_treedepth == 9


def stopped_at_the_verdict(tmp_path, sought, options, command):
    """Watch a program that would run for ever. Returns its draws, from all the files it leaves."""
    home = os.environ | {"HOME": str(tmp_path), "JAVA_TOOL_OPTIONS": f"-Duser.home={tmp_path}"}
    words = ["watch", sought, *options, "--name", tmp_path.name, "--max-time", 100, "--", *command]
    done = cli(*words, cwd=tmp_path, env=home, stdin=subprocess.DEVNULL)
    assert re.search(r"Sent SIG\w+ to the sampler\.", done.stderr), done.stdout + done.stderr
    draws = load([str(tmp_path / "run*")])
    expected = sd.replay(draws.values, names=draws.names)
    assert outcome(sd.open(tmp_path.name).wait(1)) == outcome(expected)
    assert (done.returncode, expected.status) == (0, "converged")
    return sd.summary(draws)


def mean_of(summary, name):
    return summary["mean"][summary.names.index(name)]


def test_mrbayes_is_stopped_at_the_verdict(tmp_path):
    """With no data it samples the prior, in which each of the four base frequencies is 1/4."""
    (tmp_path / "run.nex").write_text(
        """#NEXUS
        begin data; dimensions ntax=4 nchar=4; format datatype=dna;
        matrix
          a ACGT
          b ACGA
          c ACCA
          d AGCA;
        end;
        begin mrbayes; set autoclose=yes nowarn=yes seed=1 swapseed=1;
        prset brlenspr=unconstrained:exp(10);
        mcmc data=no ngen=2000000000 samplefreq=400 nruns=2 nchains=1 printfreq=10000000; end;
        """
    )
    options, command = ["--chains", 2, "--signal", "KILL"], [need_program("mb"), "run.nex"]
    summary = stopped_at_the_verdict(tmp_path, "run.nex.run*.p", options, command)
    assert summary.chains == 2
    assert mean_of(summary, "pi(A)") == pytest.approx(0.25, abs=0.04)
    assert mean_of(summary, "TL") == pytest.approx(0.5, abs=0.04)  # five branches of mean 0.1


def test_beast_is_stopped_at_the_verdict(tmp_path):
    (tmp_path / "run.xml").write_text(
        """<beast version="2.7" namespace="beast.base.inference:beast.base.inference.parameter:\
beast.base.inference.distribution:beast.base.inference.operator">
        <run spec="MCMC" chainLength="2000000000">
          <state><stateNode id="mu" spec="RealParameter" dimension="2" value="0"/></state>
          <distribution id="posterior" spec="Prior" x="@mu">
            <distr spec="Normal" mean="3" sigma="1"/>
          </distribution>
          <operator spec="RealRandomWalkOperator" parameter="@mu" windowSize="3" weight="1"/>
          <logger fileName="run.log" logEvery="200" model="@posterior">
            <log idref="posterior"/><log idref="mu"/>
          </logger>
        </run></beast>"""
    )
    command = [need_program("beast2-mcmc"), "-seed", 1, "run.xml"]
    summary = stopped_at_the_verdict(tmp_path, "run.log", [], command)
    assert summary.names == ("posterior", "mu.1", "mu.2")
    assert mean_of(summary, "mu.2") == pytest.approx(3, abs=0.2)


def test_cobaya_is_stopped_at_the_verdict(tmp_path):
    need_module("cobaya")
    (tmp_path / "model.yaml").write_text(
        """
        likelihood: {normal: "lambda a: -(a - 3) ** 2 / 2"}
        params: {a: {prior: {min: -10, max: 10}, ref: 3, proposal: 1}}
        sampler: {mcmc: {Rminus1_stop: 0, output_every: 200, seed: 1}}
        output: run
        """
    )
    command = [sys.executable, "-m", "cobaya", "run", "model.yaml"]
    summary = stopped_at_the_verdict(tmp_path, ".", ["--chains", 1], command)
    assert mean_of(summary, "a") == pytest.approx(3, abs=0.2)


def test_a_damaged_row_or_an_interrupt_leaves_the_sampler_running(tmp_path, spawn):
    paths, sampler = write(tmp_path, ar(draws=100)), spawn(*SLEEP)
    watches = [spawn(*COMMAND, "watch", *paths, "--pid", sampler.pid) for _ in range(2)]
    for watch in watches:
        until(watch, "Watching")
    watches[0].send_signal(signal.SIGINT)
    assert "Traceback" not in watches[0].communicate(timeout=60)[0]
    with paths[2].open("a") as file:
        file.write("100\t0.5\n")
    assert "chain2.log, line 102: this row has 2 cells" in watches[1].communicate(timeout=60)[0]
    assert sampler.poll() is None


def test_an_interrupt_reaches_the_launched_command(spawn):
    watch = spawn(*COMMAND, "watch", "absent.csv", "--", *SLEEP)
    until(watch, "Waiting for")
    (child,) = (p for p in psutil.Process(watch.pid).children() if p.cmdline() == SLEEP)
    watch.terminate()
    eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a.csv --pid 0", "cannot be a sampler"),
        ("a.csv --pid 99999999", "no process"),
        ("a.csv --signal BOOM", "no signal"),
        ("a.csv --format coda", "cannot be followed"),
        ("a.csv.gz", "cannot be followed"),
        ("backend.h5", "cannot be followed"),
        ("*.csv", "--chains N"),
        ("a.csv b.csv --chains 1", "--chains is 1"),
        ("a.csv -- ./absent", "Cannot run"),
        ("a.csv -- false", "ended with exit code 1 without writing draws to a.csv"),
        ("-- true", "Name the files"),
    ],
)
def test_mistakes_are_explained(tmp_path, words, cause):
    done = cli("watch", *words.split(), cwd=tmp_path)
    assert done.returncode == 1
    assert cause in done.stderr


def finished(name, x):
    with sd.start(name, ["a", "b"], len(x), sd.Rule(ess=1e9)) as run:
        run.extend(x)
    run.wait(60)
    return run


def test_it_goes_on_from_an_earlier_run_of_the_same_name(tmp_path):
    x = ar(draws=9000)
    earlier = finished("onward", x[:, :1500])
    write(tmp_path, x[:, 1500:], "new")
    script = "for n in 0 1 2 3; do cut -f 2- new$n.log > chain$n.log; done"
    paths = [f"chain{n}.log" for n in range(4)]
    options = ["--name", "onward", "--continue-from", "onward", "--ess", 5000]
    done = cli("watch", *paths, *options, "--", "sh", "-c", script, cwd=tmp_path)
    run = sd.open(re.search(r"^Watching .* id is (\S+)\.$", done.stderr, re.MULTILINE)[1])
    assert (done.returncode, run.continued_from, run.held) == (0, earlier.id, 1500)
    assert outcome(run.verdict) == outcome(sd.replay(x, sd.Rule(ess=5000)))
    np.testing.assert_array_equal(run.draws(), x[:, run.verdict.burn_in : run.verdict.draws])


def test_held_draws_that_pass_do_not_hide_new_ones_already_written(tmp_path, spawn):
    x = ar(draws=4000)
    x[1, 2000:] += 4
    finished("hiding", x[:, :2000])
    for chain, values in enumerate(x[:, 2000:]):
        np.savetxt(tmp_path / f"{chain}.csv", values, delimiter=",", header="a,b", comments="")
    options = ["--name", "unhidden", "--continue-from", "hiding", "--max-draws", 4000]
    done = cli("watch", *sorted(tmp_path.glob("*.csv")), *options)
    assert done.returncode in (4, 5), done.stderr
    assert sd.open("unhidden").verdict.draws == 4000


def test_files_that_repeat_the_held_draws_are_refused(tmp_path):
    x = ar(draws=300)
    finished("twice", x)
    for chain, values in enumerate(x[::-1]):
        np.savetxt(tmp_path / f"{chain}.csv", values, delimiter=",", header="a,b", comments="")
    done = cli("watch", *sorted(tmp_path.glob("*.csv")), "--continue-from", "twice")
    assert (done.returncode, "would count twice" in done.stderr) == (1, True)
    done = cli("watch", "none.csv", "--continue-from", "absent", "--", "touch", "ran", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "ran").exists()) == (1, False)


@pytest.mark.parametrize("present", [200, 700])
def test_warm_up_counts_unless_a_verdict_could_hide_draws_that_are_there(tmp_path, spawn, present):
    x = np.random.default_rng(1).normal(size=(4, 2200, 3))
    opening = "# stan_version_major = 2\n# num_warmup = 1000\n# save_warmup = true\n"
    paths = [tmp_path / f"out_{chain}.csv" for chain in range(4)]

    def add(first, stop, text=""):
        for path, values in zip(paths, x, strict=True):
            with path.open("a") as file:
                file.write(text)
                np.savetxt(file, values[first:stop], delimiter=",")

    add(0, 1000, opening + "lp__,stepsize__,a\n")
    add(1000, 1000 + present, "# Adaptation terminated\n")
    watch = spawn(*COMMAND, "watch", *paths, "--name", f"sooner-{present}")
    until(watch, "Watching")
    add(1000 + present, 2200)
    assert watch.wait(60) == 0
    run = sd.open(f"sooner-{present}")
    np.testing.assert_array_equal(run.draws(warmup=True), x[:, :1000])
    assert run.verdict.draws < 700 if present == 200 else run.verdict.draws >= 1024


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ("# num_samples = 1000\n# thin = 3\n", 334),
        ("# iter=900\n# warmup=400\n# save_warmup=0\n", 500),
        ("# num_samples = 50\n", None),  # the file has more
    ],
)
def test_the_budget_cannot_be_raised_past_stans_own_length(tmp_path, spawn, settings, most):
    header = f"# stan_version_major = 2\n{settings}lp__,a"
    np.savetxt(tmp_path / "a.csv", ar(draws=100)[0], delimiter=",", header=header, comments="")
    until(spawn(*COMMAND, "watch", "a.csv", "--name", tmp_path.name), "Watching")
    run = sd.open(tmp_path.name)
    run.set_rule(sd.Rule(max_draws=most or 5000))
    assert run.rule.max_draws == (most or 5000)
    if most:
        with pytest.raises(sd.InputError, match=f"can make only {most} draws"):
            run.set_rule(sd.Rule(max_draws=most + 1))
