"""How quickly `top` answers and how little it costs; the report's time; the lineup's honesty."""

import contextlib
import os
import pty
import select
import statistics
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from support import COMMAND

import streamdiag as sd
from benchmarks.harness import Row, ar, seconds, temporary_home
from streamdiag import lineup
from streamdiag.client.observer import Observer
from streamdiag.views.follow import Follower

WIDE = 100_000


def rows() -> Iterator[Row]:
    with temporary_home() as home:
        yield from key_latency()
        yield ingest_cost()
        yield from run_plot_costs(home)
        yield report_cost(home, (4, 1_000, 20), 4)
        yield report_cost(home, (4, 100_000, 1_000), 9)
    yield from lineup_rates()


class Terminal:
    """`top` on a pseudo-terminal of 160 x 48, whose output a thread keeps reading."""

    def __init__(self, run):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (48, 160))
        environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "160", "LINES": "48"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        self._process = subprocess.Popen([*COMMAND, "top", run], env=environment, **streams)
        os.close(slave)
        self._output, self._grew = b"", threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with contextlib.suppress(OSError):
            while select.select([self._master], [], []) and (
                more := os.read(self._master, 1 << 16)
            ):
                with self._grew:
                    self._output += more
                    self._grew.notify()

    def press(self, keys, expected):
        """Seconds from the keys to `expected` reaching the terminal."""
        with self._grew:
            self._output, began = b"", time.perf_counter()
            os.write(self._master, keys.encode())
            if not self._grew.wait_for(lambda: expected.encode() in self._output, 60):
                raise TimeoutError(f"top never showed {expected!r} after {keys!r}")
        return time.perf_counter() - began

    def close(self):
        os.write(self._master, b"\x03")
        self._process.wait(10)
        os.close(self._master)


@contextlib.contextmanager
def wide_run():
    """A live run with a known worst parameter, lowest mean and lowest sd; a way to feed it."""
    block = np.random.default_rng(0).standard_normal((4, 64, WIDE))
    block[0, :, 77_777] += 5
    block[:, :, 55_555] -= 9
    block[:, :, 33_333] *= 0.01
    names = [f"p[{index}]" for index in range(WIDE)]
    with sd.start("wide", names=names, chains=4, rule=sd.Rule(auto_stop=False)) as run:
        chains = [run.chain(chain) for chain in range(4)]

        def feed(first=0, count=64):
            for chain, draws in zip(chains, block, strict=True):
                chain.extend(draws[first : first + count])

        feed()
        while Observer().status(run.id, fresh=True).judged < 64:
            time.sleep(0.1)
        yield run, feed
        Observer().stop(run.id)
    Observer().remove(run.id)


# Each key, and the fetched text that shows it has been answered in full.
_KEYS = [
    ("move", "\x1b[B", "2 of 100,000"),
    ("move", "\x1b[A", "1 of 100,000"),
    ("open", "\r", "chain 3"),
    ("back", "\x1b[D", "worst first"),
    ("sort", "S", "p[15]"),
    ("page", "\x1b[6~\x1b[6~", "p[39]"),
    ("page", "\x1b[F", "p[99999]"),
    ("sort", "SS", "p[33333]"),
    ("sort", "S", "p[55555]"),
    ("filter", "/4242]", "p[94242]"),
    ("esc", "\x1b", "1 of 100,000"),
    ("sort", "SSSS", "p[77777]"),
]


def key_latency():
    times = {}
    with wide_run() as (run, feed), contextlib.ExitStack() as stack:
        done = threading.Event()

        def sample():
            draw = 0
            while not done.wait(0.2):
                feed(draw := (draw + 1) % 64, 1)

        sampler = threading.Thread(target=sample)
        sampler.start()
        stack.callback(sampler.join)
        stack.callback(done.set)
        with contextlib.closing(Terminal(run.id)) as terminal:
            terminal.press("", "p[77777]")
            for kind, keys, expected in _KEYS * 5:
                time.sleep(0.2)
                times.setdefault(kind, []).append(1e3 * terminal.press(keys, expected))
    for kind, taken in times.items():
        middle = statistics.median(taken)
        work = f"top, 100,000 live parameters: {kind}, key to screen"
        yield Row(
            work, f"{middle:.0f} ms", "", f"worst {max(taken):.0f} ms", "< 100 ms", middle < 100
        )


def ingest_cost(blocks=8, pairs=5):
    """The best of each kind: the disk makes single runs vary by far more than top does."""

    def ingest_seconds(watched):
        with wide_run() as (run, feed), contextlib.ExitStack() as stack:
            if watched:
                stack.enter_context(contextlib.closing(Terminal(run.id))).press("", "p[77777]")
            began = time.perf_counter()
            for block in range(blocks):
                feed()
                while Observer().status(run.id).draws < 64 * (block + 1):
                    time.sleep(0.02)
            return time.perf_counter() - began

    ours, alone = np.min(
        [(ingest_seconds(True), ingest_seconds(False)) for _ in range(pairs)], axis=0
    ).tolist()
    slower = ours / alone - 1
    work = "ingest of 100,000 parameters, with top attached"
    return Row(
        work, f"{ours:.2f} s", f"{alone:.2f} s without", f"{slower:+.1%}", "< 5%", slower < 0.05
    )


def run_plot_costs(folder):
    """ArviZ starts with the draws in memory, and gets only the parameters that it shows."""
    import arviz as az
    from matplotlib import pyplot

    def arviz_plots(values, *functions):
        tree = az.from_dict({"posterior": {f"x{i}": x for i, x in enumerate(values)}})
        for function in functions:
            function(tree, backend="matplotlib").savefig(folder / "arviz.png", dpi=90)
        pyplot.close("all")

    def arviz_page(values):
        az.summary(az.from_dict({"posterior": {"x": values[..., :40]}})).to_html()
        arviz_plots(np.moveaxis(values[..., :4], 2, 0), az.plot_trace_dist)

    def row(work, ours, theirs, peer):
        ratio = theirs / ours
        return Row(
            work,
            f"{1e3 * ours:.0f} ms",
            f"{1e3 * theirs:.0f} ms: {peer}",
            f"{ratio:.1f}x",
            ">= 1x",
            ratio >= 1,
        )

    single = az.plot_trace_dist, az.plot_autocorr  # three plots, against our six
    arviz_plots(ar(0.5, (1, 4, 100)), *single)  # the first call pays for imports
    for shape in ((4, 1_000, 20), (4, 10_000, 1_000), (4, 400, 20_000)):
        values, size = ar(0.5, shape), " x ".join(f"{n:,}" for n in shape)
        plot, refresh = _plot_and_refresh_seconds(values, folder / "followed.html")
        theirs = seconds(partial(arviz_plots, [values[..., 7]], *single), 1)
        peer = "az.plot_trace_dist and az.plot_autocorr"
        yield row(f"run.plot to PNG, each plot, live run of {size}", plot / 6, theirs / 3, peer)
        theirs = seconds(partial(arviz_page, values), 1)
        peer = "az.summary of 40, az.plot_trace_dist of 4"
        yield row(f"one refresh of report --follow, {size}", refresh, theirs, peer)


def _plot_and_refresh_seconds(values, page):
    """Each refresh comes after new draws, so that the worst parameters may have changed."""
    chains, length, columns = values.shape
    first, *later = np.split(values, [length * tenths // 10 for tenths in (7, 8, 9)], axis=1)
    names = [f"p[{index}]" for index in range(columns)]
    observer, rule = Observer(), sd.Rule(auto_stop=False, give_up=False)
    with sd.start("plotted", names, chains, rule) as run:
        follower = Follower(observer, run.id, page)

        def refresh_seconds(block):
            run.extend(block)
            while (status := run.status()).judged < status.draws:
                time.sleep(0.1)
            return seconds(lambda: follower.live_page(observer.status(run.id)).write(page), 1)

        refresh_seconds(first)
        refresh = statistics.median(map(refresh_seconds, later))
        plot = seconds(lambda: run.plot("p[7]").savefig(page.with_suffix(".png"), dpi=90))
    observer.remove(run.id, force=True)
    return plot, refresh


# ArviZ's nearest page: its table, and a trace and density of each parameter that we plot.
_ARVIZ_REPORT = """
import sys, time
import arviz as az, numpy as np
values, plotted = np.load(sys.argv[1], mmap_mode="r"), int(sys.argv[2])
tree = az.from_dict({"posterior": {f"x{i}": np.array(values[..., i]) for i in range(plotted)}})
began = time.process_time()
az.summary(tree).to_html()
print(time.process_time() - began)
az.rcParams["plot.max_subplots"] = None
az.plot_trace_dist(tree, backend="matplotlib").savefig(sys.argv[3])
"""


def _whole_process(*command):
    """Seconds on the clock, seconds of CPU time, and what it printed."""
    began, before = time.perf_counter(), os.times()
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    after = os.times()
    used = after.children_user + after.children_system
    used -= before.children_user + before.children_system
    return time.perf_counter() - began, used, printed


def report_cost(folder, shape, most_seconds):
    """ArviZ summarises only the plotted parameters, and that time is scaled to them all."""
    draws, page = folder / "draws.npy", folder / "report.html"
    stored = np.lib.format.open_memmap(draws, "w+", np.float64, shape)
    for chain in range(shape[0]):
        stored[chain] = ar(0.5, (1, *shape[1:]), seed=chain)[0]
    stored.flush()
    del stored
    runs = [_whole_process(*COMMAND, "report", draws, "--out", page) for _ in range(2)]
    taken, used, _ = min(runs)  # the first may have compiled
    plotted = page.read_text().count("<section")
    peer = [sys.executable, "-c", _ARVIZ_REPORT, draws, str(plotted), folder / "arviz.png"]
    _, theirs, printed = _whole_process(*peer)
    theirs += float(printed) * (shape[2] / plotted - 1)
    return Row(
        f"report on {' x '.join(f'{n:,}' for n in shape)}, whole process",
        f"{taken:.1f} s ({used:.1f} s of CPU), {page.stat().st_size / 1e6:.1f} MB",
        f"{theirs:.1f} s of CPU: az.summary and az.plot_trace_dist",
        f"{theirs / used:.1f}x",
        f"< {most_seconds} s",
        taken < most_seconds,
    )


def _found(chains, seed):
    """Whether the panel with the largest split R-hat is the real one."""
    made = lineup.make(chains, seed=seed)
    halves = made.panels.reshape(20, 8, -1)
    ratio = halves.mean(axis=2).var(axis=1) / halves.var(axis=2).mean(axis=1)
    return ratio.argmax() + 1 == made.answer


def lineup_rates():
    cases = {
        "independent": (0.0, 0, 1000),
        "AR(0.5)": (0.5, 0, 1000),
        "AR(0.9)": (0.9, 0, 1000),
        "AR(0.5), drifting by 1 sd": (0.5, np.linspace(0, 1, 1000), 200),
        "AR(0.9), drifting by 2 sd": (0.9, np.linspace(0, 2, 1000), 200),
        "AR(0.5), one chain 0.5 sd apart": (0.5, np.eye(4, 1) / 2, 200),
        "AR(0.9), one chain 2 sd apart": (0.9, np.eye(4, 1) * 2, 200),
    }
    for name, (phi, defect, trials) in cases.items():
        chains = (ar(phi, (4, 1000, 1), seed)[..., 0] + defect for seed in range(trials))
        share = np.mean([_found(one, 10**6 + seed) for seed, one in enumerate(chains)])
        target, met = ("> 90%", share > 0.9) if np.any(defect) else ("3-7%", 0.03 <= share <= 0.07)
        work = f"lineup of 20, real panel found: {name}"
        yield Row(work, f"{share:.1%} of {trials}", "5% by chance", "", target, bool(met))
