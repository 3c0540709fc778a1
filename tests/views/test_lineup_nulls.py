import numpy as np
import pytest
from scipy.stats import binom, chisquare
from support import ar

from streamdiag import InputError, lineup


def split_rhat(panels):
    half = panels.shape[-1] // 2
    halves = panels[..., : 2 * half].reshape(len(panels), -1, half)
    within = halves.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt((half - 1) / half + halves.mean(axis=2).var(axis=1, ddof=1) / within)


def found(scenario, trials):
    """How often the panel with the largest split R-hat is the real one."""
    made = (lineup.make(scenario(seed), seed=10**6 + seed) for seed in range(trials))
    return sum(split_rhat(one.panels).argmax() + 1 == one.answer for one in made)


def chains(phi, seed, count=4, draws=600):
    return ar(phi, count, draws, 1, seed)[..., 0]


def with_rejections(seed):
    moves = np.random.default_rng([seed, 1]).random((4, 600)) < 0.3
    return np.take_along_axis(chains(0.4, seed), moves.cumsum(axis=1), axis=1)


HEALTHY = {
    "independent": lambda seed: chains(0, seed),
    "slow and skewed": lambda seed: np.exp(chains(0.85, seed)),
    "one chain": lambda seed: chains(0.7, seed, count=1),
    "rejections": with_rejections,
    "binary": lambda seed: chains(0.7, seed) > 0.5,
}
BROKEN = {
    "drift": lambda seed: chains(0.5, seed) + np.linspace(0, 1.5, 600),
    "steep drift": lambda seed: chains(0.5, seed, count=1) + np.linspace(0, 100, 600),
    "one chain apart": lambda seed: chains(0.5, seed) + np.array([[1], [0], [0], [0]]),
    "far modes": lambda seed: chains(0.9, seed) + np.array([[0], [0], [50], [50]]),
    "random walk": lambda seed: chains(0, seed).cumsum(axis=1),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_trace_is_found_by_chance_alone(name):
    low, high = binom.interval(0.995, 150, 1 / 20)
    assert low <= found(HEALTHY[name], 150) <= high


@pytest.mark.parametrize("name", BROKEN)
def test_an_unconverged_trace_stands_out(name):
    assert found(BROKEN[name], 30) >= 28


def test_nulls_keep_the_autocorrelation_and_the_rejections():
    def lag_one(panel):
        return np.corrcoef(panel[:, 1:].ravel(), panel[:, :-1].ravel())[0, 1]

    apart = chains(0.8, 0, draws=4000) + np.arange(4)[:, None] * 2
    made = lineup.make(apart, seed=0)
    nulls = np.delete(made.panels, made.answer - 1, axis=0)
    assert [lag_one(null) for null in nulls] == pytest.approx([0.8] * 19, abs=0.04)
    assert split_rhat(nulls).max() < 1.02
    repeats = (np.diff(lineup.make(with_rejections(0), seed=0).panels) == 0).mean(axis=(1, 2))
    assert repeats == pytest.approx([0.7] * 20, abs=0.04)


@pytest.mark.parametrize("seed", range(40))
def test_every_panel_holds_exactly_the_real_values(seed):
    rng = np.random.default_rng(seed)
    real = chains(rng.uniform(-0.9, 0.999), seed, rng.integers(1, 9), rng.integers(32, 200))
    real = [real, real.round(), real.cumsum(axis=1) * 1e100, real * 1e-100][seed % 4]
    real[1:2] = real[0, 0] if seed % 5 == 0 else real[1:2]
    made = lineup.make(real, panels=5, seed=seed)
    assert np.array_equal(made.panels[made.answer - 1], real)
    assert (np.sort(made.panels.reshape(5, -1)) == np.sort(real, axis=None)).all()


def test_the_real_panel_is_equally_likely_to_be_anywhere():
    real = chains(0, 0, count=1, draws=32)
    places = [lineup.make(real, panels=3, seed=seed).answer for seed in range(150)]
    assert chisquare(np.bincount(places)[1:]).pvalue > 0.001


@pytest.mark.parametrize(
    ("draws", "options", "message"),
    [
        (np.ones((2, 99)), {}, "Every draw is 1"),
        (np.arange(10.0), {}, "needs 32 draws"),
        (np.r_[np.arange(50), np.nan], {}, "Draw 50 of chain 0 is nan"),
        (np.ones((2, 99, 3)), {}, "one parameter"),
        (np.arange(99.0), {"panels": 1}, "panels is 1"),
        (np.arange(99.0), {"seed": -1}, "seed is -1"),
    ],
)
def test_unusable_draws_are_refused(draws, options, message):
    with pytest.raises(InputError, match=message):
        lineup.make(draws, **options)
