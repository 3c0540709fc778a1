"""How often a known fault is named rightly, and a healthy run is given up or blamed.

`DIAGNOSIS_SEEDS` sets the number of runs of each kind (default 40).
"""

import os

import numpy as np

import streamdiag as sd
from benchmarks.harness import Row
from benchmarks.scenarios import SCENARIOS
from benchmarks.troubles import TROUBLES

RULE = sd.Rule(max_draws=100_000)
ALARMS = {"separate_modes", "label_switching", "unidentified", "drift", "lost_mode"}


def alarms(verdict):
    return {finding.kind for finding in verdict.findings} & ALARMS


def is_right(trouble, verdict):
    """The status fits, the fault is named with little else, and no other cause is blamed."""
    also_true = {trouble.kind, "separate_modes" if trouble.kind == "label_switching" else None}
    is_named = trouble.kind is None or any(
        finding.kind == trouble.kind
        and set(trouble.parameters) <= set(finding.parameters)
        and len(finding.parameters) <= 2 * len(trouble.parameters) + 1
        and trouble.chains in (None, tuple(finding.chains))
        for finding in verdict.findings
    )
    return verdict.status in trouble.statuses and is_named and alarms(verdict) <= also_true


def rows():
    seeds = range(int(os.environ.get("DIAGNOSIS_SEEDS", "40")))
    for name, trouble in TROUBLES.items():
        runs = (trouble.make(np.random.default_rng(seed)) for seed in seeds)
        verdicts = [sd.replay(np.stack([*run.values()], -1), RULE, names=[*run]) for run in runs]
        right = np.mean([is_right(trouble, verdict) for verdict in verdicts])
        median = np.median([verdict.draws for verdict in verdicts])
        is_met = right >= 0.9 and median <= trouble.by
        yield Row(name, f"{right:.0%} right", "", f"{median:,.0f} draws", ">= 90%", is_met)
    verdicts = [
        sd.replay(scenario.draw(seed), RULE)
        for scenario in SCENARIOS.values()
        if scenario.converges
        for seed in (seeds[::4] if scenario.parameters > 100 else seeds)
    ]
    given_up = np.mean([verdict.status == "failed" for verdict in verdicts])
    blamed = np.mean([bool(alarms(verdict)) for verdict in verdicts])
    ours = f"{given_up:.1%} given up; {blamed:.1%} blamed"
    is_met = given_up <= 0.005 and blamed <= 0.02
    yield Row(f"{len(verdicts):,} healthy runs", ours, "", "", "<= 0.5%, <= 2%", is_met)
