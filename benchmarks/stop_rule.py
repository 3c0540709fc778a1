"""How often the rule stops falsely, on scenarios and on weak defects, and how healthy runs fare.

`STOP_RULE_SEEDS` sets the number of runs of each kind (default 100).
"""

import os

import numpy as np
from scipy.stats import gmean

import streamdiag as sd
from benchmarks.harness import Row, ar
from benchmarks.scenarios import SCENARIOS
from streamdiag.stats.exact import diagnose

SEEDS = int(os.environ.get("STOP_RULE_SEEDS", "100"))
LENGTH, WARMUP = 4096, 1000
TIME = np.arange(LENGTH)


def _late_modes(x, rng):
    left = np.cumsum(rng.random(x.shape) < 1 / 2000, axis=1) > 0
    return x + 6 * left * np.arange(1, 5)[:, None]


def _hidden_walk(x, rng):
    return rng.standard_normal(x.shape) + 0.005 * rng.standard_normal(x.shape).cumsum(axis=1)


# Each spoils one of two AR(0.5) parameters for good, so every stop is false.
DEFECTS = {
    "drift of 1 sd in 2,000 draws": lambda x, rng: x + TIME / 2000,
    "drift of 1 sd in 4,000 draws": lambda x, rng: x + TIME / 4000,
    "two pairs of chains 0.2 sd apart": lambda x, rng: x + np.c_[[0, 0, 0.2, 0.2]],
    "one chain 0.3 sd apart": lambda x, rng: x + np.c_[[0, 0, 0, 0.3]],
    "sd doubling in 5,000 draws": lambda x, rng: x * (1 + TIME / 5000),
    "random walk of 0.005 sd a draw, under noise": _hidden_walk,
    "each chain finds another mode after about 2,000 draws": _late_modes,
}


def _share(runs, **options):
    return np.mean([sd.replay(run, **options).status == "converged" for run in runs])


def _share_after_warmup(runs):
    """With the first draws given as warm-up."""
    verdicts = (sd.replay(run[:, WARMUP:], warmup=run[:, :WARMUP]) for run in runs)
    return np.mean([verdict.status == "converged" for verdict in verdicts])


def _polled(run):
    """The peer: the first of some lengths at which R-hat and ESS pass on the second half."""
    for length in np.geomspace(100, len(run[0]), 25).astype(int):
        found = diagnose(run[:, length // 2 : length])
        meets = (found["rhat"] <= 1.01) & (np.fmin(found["ess_bulk"], found["ess_tail"]) >= 400)
        if meets.any() and (meets | (found["fixed"] > 0)).all():
            return length
    return np.inf


def _runs(scenario):
    seeds = range(SEEDS // 4 if scenario.parameters > 100 else SEEDS)
    return map(scenario.draw, seeds)


def _healthy_trial(scenario, run):
    """Whether it stops, its draws over the peer's, and the share of 95% intervals that cover."""
    verdict, covered = sd.replay(run), np.nan
    if scenario.true_mean is not None:
        found = diagnose(run[:, verdict.burn_in : verdict.draws])
        inside = np.abs(found["mean"] - scenario.true_mean) <= 1.96 * found["mcse_mean"]
        covered = inside[found["fixed"] == 0].mean()
    return verdict.status == "converged", verdict.draws / min(_polled(run), scenario.cap), covered


def _scenario_rows():
    broken = [scenario for scenario in SCENARIOS.values() if not scenario.converges]
    polled = np.mean([np.mean([_polled(run) < np.inf for run in _runs(s)]) for s in broken])
    for work, share in (("", _share), (", after 1,000 draws of warm-up", _share_after_warmup)):
        shares = [share(_runs(scenario)) for scenario in broken]
        ours = f"{np.mean(shares):.1%}; {max(shares):.0%} in the worst"
        peer = "" if work else f"{polled:.0%} by polling R-hat and ESS"
        work = f"false stops in {len(broken)} scenarios{work}"
        yield Row(work, ours, peer, "", "<= 1%", np.mean(shares) <= 0.01)
    healthy = [scenario for scenario in SCENARIOS.values() if scenario.converges]
    trials = [np.array([_healthy_trial(s, run) for run in _runs(s)]) for s in healthy]
    stopped, _, covered = np.nanmean([each.mean(axis=0) for each in trials], axis=0)
    cost = gmean([np.median(each[:, 1]) for each in trials])
    ours = f"{stopped:.1%} stop; {covered:.1%} of 95% intervals cover"
    work, is_met = f"{len(healthy)} healthy scenarios", stopped >= 0.99 and covered >= 0.93
    yield Row(work, ours, "polling", f"{cost:.2f}x the draws", ">= 99%, >= 93%", is_met)


def _diverging(seed):
    """Independent draws, which stop soonest, of which 0.5% diverge."""
    values = ar(0, (4, WARMUP + 1024, 3), seed)
    values[..., 2] = np.random.default_rng([seed, 1]).random(values.shape[:2]) < 0.005
    names = ["a", "b", "divergent__"]
    return sd.replay(values[:, WARMUP:], names=names, warmup=values[:, :WARMUP])


def _spoilt(defect):
    for seed in range(SEEDS):
        values = ar(0.5, (4, LENGTH, 2), seed)
        values[..., 0] = defect(values[..., 0], np.random.default_rng([seed, 1]))
        yield values


def rows():
    yield from _scenario_rows()
    caught = np.mean([_diverging(seed).status != "converged" for seed in range(10 * SEEDS)])
    yield Row("0.5% of draws diverge", f"{caught:.1%} caught", "", "", ">= 99%", caught >= 0.99)
    for name, defect in DEFECTS.items():
        alone, warmed = (share(_spoilt(defect)) for share in (_share, _share_after_warmup))
        ours = f"{alone:.0%}; {warmed:.0%} with warm-up"
        sooner = _share(_spoilt(defect), rule=sd.Rule(min_draws=512))
        peer = f"{sooner:.0%} with min_draws=512"
        yield Row(f"false stops: {name}", ours, peer, "", "", True)
    for phi, parameters in ((0.0, 10), (0.3, 100), (0.5, 2), (0.5, 10)):
        share = _share(ar(phi, (4, 1000, parameters), seed) for seed in range(10 * SEEDS))
        work = f"finished healthy 4 x 1,000 x {parameters}, AR {phi}"
        yield Row(work, f"{share:.1%} pass", "", "", ">= 95%", share >= 0.95)
    for phi, chains, parameters in ((0.0, 4, 1), (0.5, 4, 10), (0.9, 4, 3), (0.8, 16, 2)):
        runs = (ar(phi, (chains, 16_000, parameters), seed) for seed in range(SEEDS))
        share = _share(runs, sequential=True)
        work = f"healthy sequential, {chains} chains x {parameters}, AR {phi}"
        yield Row(work, f"{share:.1%} converge", "", "", ">= 95%", share >= 0.95)
