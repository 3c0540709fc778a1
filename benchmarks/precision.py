"""Whether a stop at `within` keeps its word, and its draws beside the fewest that could.

Each target is a stationary AR(1) chain, or its exponential, so the true Monte Carlo variances have
closed forms. `PRECISION_SEEDS` sets the number of runs of each kind (default 500).
"""

import os

import numpy as np
from scipy import stats

import streamdiag as sd
from benchmarks.harness import Row, ar

CHAINS = 4
# The autocorrelation, whether the draws are exponentiated, and the draws a chain that it takes.
TARGETS = {"normal": (0.3, False, 2000), "skewed": (0.3, True, 2000), "slow": (0.95, False, 12_000)}
ESTIMATES = {"mean": (), "97.5% quantile": (0.975,), "2.5% and 97.5% quantiles": (0.025, 0.975)}


def mean_variance(phi, is_skewed):
    """The number of draws times the variance of their mean."""
    correlations = phi ** np.abs(np.arange(-400, 401))
    return (np.e * np.expm1(correlations) if is_skewed else correlations).sum()


def quantile_variance(phi, is_skewed, share):
    score = stats.norm.ppf(share)
    both = [
        stats.multivariate_normal.cdf([score, score], cov=[[1, phi**lag], [phi**lag, 1]])
        for lag in range(1, int(np.log(1e-3) / np.log(phi)) + 1)
    ]
    density = stats.norm.pdf(score) / (np.exp(score) if is_skewed else 1)
    return (share * (1 - share) + 2 * (np.array(both) - share**2).sum()) / density**2


def trials(phi, is_skewed, needed, shares, seeds):
    """The share of stops inside `within` for the worst estimate, and their draws over `needed`."""
    shape = np.exp if is_skewed else np.positive
    variances = [quantile_variance(phi, is_skewed, share) for share in shares]
    variance = max([mean_variance(phi, is_skewed), *variances])
    rule = sd.Rule(within=1.96 * np.sqrt(variance / (CHAINS * needed)), quantiles=shares)
    truth = [np.exp(0.5) if is_skewed else 0, *shape(stats.norm.ppf(shares))]
    inside, lengths = [], []
    for seed in seeds:
        draws = shape(ar(phi, (CHAINS, 4 * needed, 1), seed))
        verdict = sd.replay(draws, rule)
        kept = draws[:, verdict.burn_in : verdict.draws]
        errors = np.abs(np.r_[kept.mean(), np.quantile(kept, shares)] - truth)
        inside.append((errors <= rule.within) & (verdict.status == "converged"))
        lengths.append(verdict.draws)
    return np.mean(inside, axis=0).min(), np.mean(lengths) / needed


def rows():
    seeds = range(int(os.environ.get("PRECISION_SEEDS", "500")))
    for name, target in TARGETS.items():
        for estimate, shares in ESTIMATES.items():
            inside, cost = trials(*target, shares, seeds)
            yield Row(
                f"`within` on the {estimate}, {name}",
                f"{inside:.1%} inside",
                f"{target[2]:,} draws a chain, by the true variance",
                f"{cost:.2f}x the draws",
                ">= 93%, <= 1.3x",
                inside >= 0.93 and cost <= 1.3,
            )
