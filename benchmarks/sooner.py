"""The gradients that easy models take up to the stop, beside a default run's.

Both runs have 4 chains, 1,000 warm-up draws and the same seed, and go through an adapter; the
default run makes 1,000 draws. `SOONER_SEEDS` sets the number of pairs (default 2).
"""

import os

import numpy as np
from scipy.stats import gmean

import streamdiag as sd
from benchmarks.harness import Row, temporary_home
from benchmarks.samplers import stan_model

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 5))
LINE = X @ RNG.normal(0, 0.4, 5)
GROUP = np.arange(200) % 8
EFFECT = RNG.normal(size=8)[GROUP]
REAL, BINARY = LINE + RNG.normal(size=200), (RNG.logistic(size=200) < LINE).astype(int)
COUNTS = RNG.poisson(np.exp(LINE))

STAN = {
    "linear regression": (
        """
        data { matrix[200, 5] x; vector[200] y; }
        parameters { real a; vector[5] b; real<lower=0> sigma; }
        model { b ~ normal(0, 2); sigma ~ exponential(1); y ~ normal_id_glm(x, a, b, sigma); }
        """,
        {"x": X, "y": REAL},
    ),
    "negative binomial regression": (
        """
        data { matrix[200, 5] x; array[200] int y; }
        parameters { real a; vector[5] b; real<lower=0> phi; }
        model { b ~ normal(0, 2); phi ~ gamma(4, 1); y ~ neg_binomial_2_log_glm(x, a, b, phi); }
        """,
        {"x": X, "y": RNG.negative_binomial(3, 3 / (3 + np.exp(LINE)))},
    ),
    "autoregression": (
        """
        data { vector[200] y; }
        parameters { real a; real<lower=-1, upper=1> phi; real<lower=0> sigma; }
        model { sigma ~ exponential(1); y[2:] ~ normal(a + phi * y[:199], sigma); }
        """,
        {"y": np.convolve(REAL, 0.6 ** np.arange(30))[:200]},
    ),
}


def numpyro_models():
    from numpyro import distributions as dist
    from numpyro import sample

    def line():
        return sample("a", dist.Normal(0, 2)) + X @ sample("b", dist.Normal(0, 2).expand([5]))

    def logistic():
        sample("y", dist.Bernoulli(logits=line()), obs=BINARY)

    def poisson():
        sample("y", dist.Poisson(dist.transforms.ExpTransform()(line())), obs=COUNTS)

    def robust():
        spread = sample("nu", dist.Gamma(2, 0.1)), line(), sample("sigma", dist.Exponential())
        sample("y", dist.StudentT(*spread), obs=REAL)

    def groups():
        centre, tau = sample("mu", dist.Normal(0, 2)), sample("tau", dist.Exponential())
        effects = sample("effect", dist.Normal(centre, tau).expand([8]))
        sample(
            "y", dist.Normal(effects[GROUP], sample("sigma", dist.Exponential())), obs=REAL + EFFECT
        )

    return {
        "logistic regression": logistic,
        "Poisson regression": poisson,
        "Student-t regression": robust,
        "varying intercepts": groups,
    }


def samplers():
    """By name, a function of a seed and a rule."""
    import jax
    from numpyro.infer import MCMC, NUTS

    quiet = {"name": "sooner", "progress": False}
    for name, (source, data) in STAN.items():
        model = stan_model(source)
        yield (
            f"{name}, CmdStan",
            lambda seed, rule, model=model, data=data: sd.adapters.cmdstan.sample(
                model, data=data, seed=seed, chains=4, iter_warmup=1000, rule=rule, **quiet
            ),
        )
    options = {"num_warmup": 1000, "num_samples": 1, "num_chains": 4, "chain_method": "vectorized"}
    for name, model in numpyro_models().items():
        yield (
            f"{name}, NumPyro",
            lambda seed, rule, model=model: sd.adapters.numpyro.sample(
                MCMC(NUTS(model), **options), jax.random.key(seed), rule=rule, **quiet
            ),
        )


def gradients(sample, seed, rule):
    """Those of warm-up and of the draws up to the verdict, and the verdict."""
    _, verdict = sample(seed, rule)
    run = sd.open("sooner")
    parts = run.draws(warmup=True), run.draws(all=True)[:, : verdict.draws]
    return sum(part[..., run.names.index("n_leapfrog__")].sum() for part in parts), verdict


def rows():
    costs = []
    with temporary_home():
        for name, sample in samplers():
            shares, stops = [], []
            for seed in range(1, 1 + int(os.environ.get("SOONER_SEEDS", "2"))):
                ours, verdict = gradients(sample, seed, sd.Rule())
                usual, _ = gradients(sample, seed, sd.Rule(min_draws=1000, max_draws=1000))
                shares.append(ours / usual)
                stops.append(f"{verdict.status} at {verdict.draws:,}")
            costs.append(gmean(shares))
            yield Row(name, ", ".join(stops), "1,000 draws", f"{costs[-1]:.2f}x", "", True)
    cost = gmean(costs)
    yield Row("gradients, geometric mean", "", "", f"{cost:.2f}x", "<= 0.8x", cost <= 0.8)
