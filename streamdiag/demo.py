"""`streamdiag demo`: four Metropolis chains on a logistic regression for credit card default."""

import contextlib
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from streamdiag.client.chain import Chain
from streamdiag.client.run import start
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError, StreamdiagError
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict

PREDICTORS = (
    *("LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE", "AGE"),
    *(f"PAY_{month}" for month in (0, 2, 3, 4, 5, 6)),
    *(f"BILL_AMT{month}" for month in range(1, 7)),
    *(f"PAY_AMT{month}" for month in range(1, 7)),
)
NAMES = ("lp__", "intercept", *PREDICTORS)
_PRIOR_VARIANCE = 25.0
_CHAINS = 4
_WARMUP = 1000
_SIMULATED_ROWS = 1500


@dataclass(frozen=True)
class Model:
    design: Array  # a column of ones, then the standardised predictors
    defaults: Array

    @classmethod
    def of(cls, predictors: Array, defaults: Array) -> Model:
        spread = predictors.std(axis=0)
        standard = (predictors - predictors.mean(axis=0)) / np.where(spread > 0, spread, 1)
        return cls(np.column_stack([np.ones(len(defaults)), standard]), defaults)

    def log_density(self, beta: Array) -> float:
        logits = self.design @ beta
        likelihood = self.defaults @ logits - np.logaddexp(0, logits).sum()
        return float(likelihood - beta @ beta / (2 * _PRIOR_VARIANCE))

    def laplace(self) -> tuple[Array, Array]:
        """The mode, by Newton's method, and a square root of the covariance there."""
        beta = np.zeros(self.design.shape[1])
        for _ in range(25):
            chance = (1 + np.tanh(self.design @ beta / 2)) / 2
            slope = self.design.T @ (self.defaults - chance) - beta / _PRIOR_VARIANCE
            curvature = (self.design.T * chance * (1 - chance)) @ self.design
            curvature += np.eye(len(beta)) / _PRIOR_VARIANCE
            beta += np.linalg.solve(curvature, slope)
        return beta, np.linalg.cholesky(np.linalg.inv(curvature))


def simulated(seed: int) -> Model:
    """Rows like the real ones, in which a customer's six bills are nearly the same."""
    rng = np.random.default_rng(seed)
    predictors = rng.standard_normal((_SIMULATED_ROWS, len(PREDICTORS)))
    predictors[:, 5:11] += rng.standard_normal((_SIMULATED_ROWS, 1))
    predictors[:, 11:17] += 5 * rng.standard_normal((_SIMULATED_ROWS, 1))
    logits = -1.4 - 0.3 * predictors[:, 0] + 0.5 * predictors[:, 5] - 0.2 * predictors[:, 17]
    return Model.of(predictors, (rng.logistic(size=_SIMULATED_ROWS) < logits).astype(float))


def from_file(path: Path) -> Model:
    from streamdiag.formats.files import read_files

    table = read_files([path], format="csv", walkers=1, chain_column="none")
    names = [name.upper() for name in table.names]
    outcomes = [name for name in names if name.startswith("DEFAULT")]
    missing = [name for name in PREDICTORS if name not in names]
    if missing or not outcomes:
        raise InputError(
            f"{path} has no column {(missing or ['default_payment_next_month'])[0]}. "
            "Give the UCI 'Default of Credit Card Clients' data as a CSV."
        )
    rows = table.values[0][:, [names.index(name) for name in (*PREDICTORS, outcomes[0])]]
    if not (len(rows) and np.isfinite(rows).all() and np.isin(rows[:, -1], (0, 1)).all()):
        raise InputError(f"{path} must have a number in every cell, and 0 or 1 for a default.")
    return Model.of(rows[:, :-1], rows[:, -1])


def sample(model: Model, chain: Chain, seed: int, pace: float) -> None:
    """Random-walk Metropolis from a dispersed start, until the monitor says stop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C stops the run, which stops this
    rng = np.random.default_rng([seed, chain.index])
    mode, root = model.laplace()
    step = root * 2.38 / np.sqrt(len(mode))
    beta = mode + 4 * root @ rng.standard_normal(len(mode))
    density, made, stop = model.log_density(beta), 0, False
    with chain:
        while not stop:
            proposal = beta + step @ rng.standard_normal(len(mode))
            if (proposed := model.log_density(proposal)) > density - rng.standard_exponential():
                beta, density = proposal, proposed
            made += 1
            stop = chain.push(np.append(density, beta), warmup=made <= _WARMUP)
            if pace:
                time.sleep(pace)


def run_demo(
    name: str, data: Path | None, rule: Rule, seed: int, pace: float, monitor: Path | None
) -> Verdict:
    from streamdiag.views.progress import showing_progress
    from streamdiag.views.run_text import console

    model = from_file(data) if data else simulated(seed)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the samplers, which have a core each at most
    run = start(name, NAMES, _CHAINS, rule, monitor=monitor)
    print(
        f"Logistic regression for credit default: {len(NAMES) - 1} coefficients, "
        f"{len(model.defaults):,} {'' if data else 'simulated '}rows, {_CHAINS} Metropolis chains.",
        flush=True,
    )
    spawn = multiprocessing.get_context("spawn").Process
    samplers = [
        spawn(target=sample, args=(model, run.chain(index), seed, pace), daemon=True)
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
    # The summary gives the findings.
    print(verdict.headline if verdict.findings and verdict.draws else verdict, end="\n\n")
    if verdict.draws:
        from streamdiag.analysis.summary import summary

        console().print(summary(run))
    return verdict
