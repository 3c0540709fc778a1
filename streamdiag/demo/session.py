"""Runs the demo's four samplers, and shows their progress and result."""

import contextlib
import multiprocessing
import os
import signal
import time
from pathlib import Path

from streamdiag.client.chain import Chain
from streamdiag.client.run import start
from streamdiag.demo import credit
from streamdiag.errors import StreamdiagError
from streamdiag.wire.rule import Rule
from streamdiag.wire.verdict import Verdict

_CHAINS = 4


def run_demo(
    name: str, data: Path | None, rule: Rule, seed: int, pace: float, monitor: Path | None
) -> Verdict:
    from streamdiag.views.progress import showing_progress
    from streamdiag.views.status import console

    model = credit.from_file(data) if data else credit.simulated(seed)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the samplers, which have a core each at most
    run = start(name, credit.NAMES, _CHAINS, rule, monitor=monitor)
    print(
        f"Logistic regression for credit default: {len(credit.NAMES) - 1} coefficients, "
        f"{len(model.defaults):,} {'' if data else 'simulated '}rows, {_CHAINS} Metropolis chains.",
        flush=True,
    )
    spawn = multiprocessing.get_context("spawn").Process
    samplers = [
        spawn(target=_sample, args=(model, run.chain(index), seed, pace), daemon=True)
        for index in range(_CHAINS)
    ]
    with contextlib.suppress(KeyboardInterrupt), run, showing_progress(run.id, monitor):
        for sampler in samplers:
            sampler.start()
        while any(sampler.is_alive() for sampler in samplers):
            if any(sampler.exitcode for sampler in samplers):
                raise StreamdiagError("One of the demo's samplers died. Run the demo again.")
            time.sleep(0.02)
    verdict = run.wait()
    print(verdict, end="\n\n")
    if verdict.draws:
        from streamdiag.summarising import summary

        console().print(summary(run))
    return verdict


def _sample(model: credit.Model, chain: Chain, seed: int, pace: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C stops the run, which stops this
    credit.sample(model, chain, seed, pace)
