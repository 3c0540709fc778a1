"""BlackJAX's NUTS, with each chain tuned by itself and a scale judged as a scale."""

import blackjax
import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

import streamdiag as sd


def log_density(position):
    return norm.logpdf(position["mean"], 1, 2).sum() + norm.logpdf(position["log_scale"], 0, 0.5)


def constrain(position):
    return {"mean": position["mean"], "scale": jnp.exp(position["log_scale"])}


def tune(key):
    start, key = jax.random.split(key)
    point = jax.random.normal(start, 4)
    position = {"mean": point[:3], "log_scale": point[3]}
    return blackjax.window_adaptation(blackjax.nuts, log_density).run(key, position, 500)[0]


def step(key, state, **tuned):
    return blackjax.nuts(log_density, **tuned).step(key, state)


tuning_key, key = jax.random.split(jax.random.key(1))
states, tuned = jax.vmap(tune)(jax.random.split(tuning_key, 4))
draws, verdict = sd.adapters.blackjax.sample(
    step, states, key, per_chain=tuned, transform=constrain
)
print(verdict.status)
print(jax.tree.map(lambda values: values.mean(axis=(0, 1)), draws))
