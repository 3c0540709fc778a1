"""Twenty runs under a seeded mix of faults. `STREAMDIAG_TEST_FAULTS=1000` is the long form."""

import collections
import contextlib
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
from support import ar, eventually

import streamdiag as sd
from streamdiag.client.observer import Observer

FAULTS = int(os.environ.get("STREAMDIAG_TEST_FAULTS", "40"))
SEED = int(os.environ.get("STREAMDIAG_TEST_SEED", "0"))
RUNS, CHAINS, LENGTH = 20, 2, 12_000
LEFT = 4  # runs whose samplers are killed for good halfway
RULE, AB = sd.Rule(min_draws=6000, max_draws=LENGTH), ["a", "b"]
MIX = {
    "kill": 30,
    "ctrl-c": 25,
    "suspend": 15,
    "suspend all": 8,
    "full disk": 12,
    "kill monitor": 10,
}

SAMPLER = """
import contextlib, signal, time, warnings, numpy as np, streamdiag as sd

def sample(run, index, values, allowed, accepted, flushed):
    '''Go on from a little before the stored draws, as from a checkpoint.'''
    warnings.simplefilter("ignore")
    with contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        accepted.value = 0
        chain = run.chain(index, start=max(0, flushed.value - 7))
        with chain:
            stop = False
            while not stop:
                block = values[chain.count : allowed.value]
                stop = chain.extend(block[:-1]) | any([chain.push(draw) for draw in block[-1:]])
                accepted.value = chain.count
                if chain.count % 3 == 0:
                    chain.flush()
                    flushed.value = max(flushed.value, chain.count)
                time.sleep(0.2)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise SystemExit(7)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
"""


class Sampler:
    """One chain's process, started again whenever it has died."""

    def __init__(self, context, target, run, index, values, allowed):
        self.accepted, self.flushed = (context.RawValue("q", 0) for _ in range(2))
        arguments = run, index, values, allowed, self.accepted, self.flushed
        self._new = lambda: context.Process(target=target, args=arguments, daemon=True)
        self.process, self.is_done, self.is_left = None, False, False

    def tend(self):
        if self.process and (code := self.process.exitcode) is not None:
            assert code in (0, 7, -signal.SIGKILL)
            if code >= 0:  # it was not killed, so it has delivered all that it accepted
                self.flushed.value = max(self.flushed.value, self.accepted.value)
            self.process, self.is_done = None, code == 7
        if not (self.process or self.is_done or self.is_left):
            self.accepted.value = -1
            self.process = self._new()
            self.process.start()

    def send(self, number):
        if self.process and self.process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


def test_every_accepted_draw_is_stored_once_and_every_run_ends_right(
    serve, home, small_disk, tmp_path, monkeypatch
):
    (tmp_path / "soak_sampler.py").write_text(SAMPLER)
    monkeypatch.syspath_prepend(tmp_path)
    from soak_sampler import sample

    disk, enter = small_disk(home, megabytes=32)
    monitor, rng = serve("--keep-free", 0, "--silent-after", 2, prefix=enter), random.Random(SEED)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["streamdiag.client.run", "pytest"])
    allowed = context.RawValue("q", 1)
    draws = [ar(0.9 + seed / 250, CHAINS, LENGTH, seed=SEED + seed) for seed in range(RUNS)]
    runs = [
        sd.start(f"soak {at}", AB, CHAINS, RULE, rejoin_within="1h", monitor=monitor.file)
        for at in range(RUNS)
    ]
    samplers = [
        Sampler(context, sample, run, index, values[index], allowed)
        for run, values in zip(runs, draws, strict=True)
        for index in range(CHAINS)
    ]
    ballast, undo, done = disk / ".ballast", collections.defaultdict(list), collections.Counter()

    def fill_disk():
        with pytest.raises(OSError, match="No space"), ballast.open("ab") as file:
            file.write(bytes(33 << 20))

    def freeze(targets, until):
        for send in targets:
            send(signal.SIGSTOP)
            undo[until].append(lambda send=send: send(signal.SIGCONT))

    def tend():
        for sampler in samplers:
            sampler.tend()
        return [sampler for sampler in samplers if sampler.process]

    try:
        tend()
        eventually(lambda: all(run.draws for run in Observer().runs()), 120)
        for step in range(FAULTS):
            allowed.value = 1 + LENGTH * step // FAULTS * 2 // 3
            for sampler in samplers[: LEFT * CHAINS] if step == FAULTS // 2 else ():
                sampler.is_left = True
                sampler.send(signal.SIGKILL)
            victim = rng.choice(eventually(lambda: [s for s in tend() if s.accepted.value >= 0]))
            (fault,), until = rng.choices(list(MIX), MIX.values()), step + rng.randint(1, 4)
            done[fault] += 1
            if fault in ("kill", "ctrl-c"):
                victim.send(signal.SIGKILL if fault == "kill" else signal.SIGINT)
                victim.accepted.value = -1 if fault == "kill" else victim.accepted.value
            elif fault == "suspend":
                freeze([rng.choice([victim.send, monitor.process.send_signal])], until)
            elif fault == "suspend all":
                freeze([monitor.process.send_signal, *(each.send for each in samplers)], step + 1)
            elif fault == "full disk":
                fill_disk()
                undo[until].append(lambda: ballast.unlink(missing_ok=True))
            else:
                monitor.kill(), monitor.start()
            time.sleep(rng.uniform(0, 0.4))
            for action in undo.pop(step + 1, []):
                action()
        for actions in undo.values():
            for action in actions:
                action()
        allowed.value = LENGTH
        eventually(lambda: not tend(), 180)
    finally:
        for sampler in samplers:
            sampler.send(signal.SIGKILL)

    ends = collections.Counter()
    for place, (run, values) in enumerate(zip(runs, draws, strict=True)):
        if place < LEFT:
            with pytest.raises(sd.AbandonedError):
                run.wait(60)
        else:
            assert run.wait(60) == sd.replay(values, RULE, names=AB)
        ends[run.status().state] += 1
        for index in range(CHAINS):
            (stored,) = run.draws(all=True, chain=index)
            assert len(stored) >= samplers[place * CHAINS + index].flushed.value
            np.testing.assert_array_equal(stored, values[index, : len(stored)])
        assert [event.seq for event in run.events()] == list(range(run.status().event_count))
    print(dict(done), dict(ends))
