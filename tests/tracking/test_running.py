"""Running figures against direct computation on the same draws."""

import numpy as np
import pytest
from support import ar

from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import next_checkpoint
from streamdiag.stats.exact import diagnose
from streamdiag.stats.rhat import psrf
from streamdiag.tracking.running_stats import (
    RunningStats,
    chain_moment_figures,
    gelman_geweke_figures,
    mixing_figures,
)


def fed(values, cuts=()):
    values = np.ascontiguousarray(values)
    chains, draws, columns = values.shape
    accumulator = Accumulator(chains, columns, np.arange(columns))
    edges = [0, *sorted(cuts), draws]
    for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        accumulator.add(values, start, stop)
    return accumulator


def figures(values, dropped=0):
    stats = RunningStats(fed(values), np.arange(values.shape[2]), None)
    return stats.figures(dropped, mixing_figures, gelman_geweke_figures, chain_moment_figures)


@pytest.mark.parametrize("seed", range(20))
def test_moments_and_psrf_equal_a_direct_computation(seed):
    rng = np.random.default_rng(seed)
    draws, dropped = rng.integers(32, 5000), rng.integers(16)
    values = ar(0.7, rng.integers(2, 6), draws, 3, seed) * [1, 1e-6, 50] + [0, 1e-3, 1e5]
    got, kept = figures(values, dropped), values[:, dropped * fed(values).width :]
    point, upper = psrf(kept.mean(axis=1), kept.var(axis=1, ddof=1), kept.shape[1])
    expected = {
        "mean": kept.mean(axis=(0, 1)),
        "sd": kept.std(axis=(0, 1), ddof=1),
        "min": kept.min(axis=(0, 1)),
        "max": kept.max(axis=(0, 1)),
        "chain_mean": kept.mean(axis=1),
        "chain_sd": kept.std(axis=1, ddof=1),
        "chain_min": kept.min(axis=1),
        "chain_max": kept.max(axis=1),
        "psrf": point,
        "psrf_upper": upper,
    }
    for key, direct in expected.items():
        np.testing.assert_allclose(got[key], direct, rtol=1e-9, err_msg=key)


@pytest.mark.parametrize("seed", range(10))
def test_batching_changes_no_bit(seed):
    rng = np.random.default_rng(seed)
    values = ar(0.9, 3, 3001, 5, seed)
    whole, cut = fed(values), fed(values, rng.integers(0, 3001, 200))
    for part in ("counts", "means", "squares", "low", "high"):
        columns = np.arange(5)
        np.testing.assert_array_equal(
            getattr(whole.blocks(columns), part), getattr(cut.blocks(columns), part)
        )
    np.testing.assert_array_equal(whole.move_rate(3), cut.move_rate(3))


def test_spans_that_are_shared_between_cores_give_the_bits_of_short_ones():
    values = ar(0.5, 5, 300, 3000)
    values[1, 7, 2], values[4, :, 9] = np.nan, 1e200 * values[4, :, 9]
    columns = np.arange(3000)
    long, short = (Accumulator(5, 3000, columns, width=128) for _ in range(2))
    long.add(values, 0, 300)
    for start in range(0, 300, 10):
        short.add(values, start, start + 10)
    for part in ("means", "squares", "low", "high", "unit"):
        np.testing.assert_array_equal(*(getattr(a.blocks(columns), part) for a in (long, short)))
    np.testing.assert_array_equal(long.move_rate(0), short.move_rate(0))
    assert long.last_non_finite[1, 2] == 7


def test_split_rhat_equals_its_definition_at_a_checkpoint():
    values = ar(0.95, 4, 2048, 3)
    halves = values.reshape(8, 1024, 3)
    within, between = halves.var(axis=1, ddof=1).mean(axis=0), halves.mean(axis=1).var(0, ddof=1)
    expected = np.sqrt((within * 1023 / 1024 + between) / within)
    np.testing.assert_allclose(figures(values)["rhat"], expected, rtol=1e-9)


@pytest.mark.parametrize("phi", [0.0, 0.9, 0.99])
def test_block_ess_is_near_the_exact_one(phi):
    values = ar(phi, 4, 8192, 40)
    ratio = figures(values)["ess"] / diagnose(values)["ess_mean"]
    assert 0.85 < np.median(ratio) < 1.15


@pytest.mark.parametrize(("phi", "draws"), [(0.0, 1024), (0.5, 1500), (0.9, 1024), (0.99, 20_000)])
def test_running_geweke_is_standard_normal_on_healthy_series(phi, draws):
    scores = figures(ar(phi, 1, draws, 1000, seed=1))["geweke"]
    assert 0.85 < scores.std() < 1.2


def test_running_geweke_flags_a_drift():
    values = ar(0.5, 1, 2048, 200) + np.linspace(0, 1.5, 2048)[:, None]
    assert (figures(values)["geweke"] < -1.96).mean() > 0.99


def test_acceptance_comes_from_repeated_rows():
    moves = np.random.default_rng(0).random((2, 1500)) < [[0.2], [0.7]]
    values = np.stack([moves.cumsum(axis=1), np.full((2, 1500), np.nan)], axis=-1).astype(float)
    np.testing.assert_allclose(fed(values).move_rate(0), moves[:, 1:].mean(axis=1))


def test_checkpoints_are_16_to_31_times_a_power_of_two():
    lengths = [0]
    while lengths[-1] < 4096:
        lengths.append(next_checkpoint(lengths[-1]))
    assert lengths[1:] == [*(k << j for j in range(1, 8) for k in range(16, 32)), 4096]


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e-90, 1e-75, 1e75, 1e90, 1e160, 1e300])
def test_figures_hold_at_any_scale(scale):
    values = ar(0.7, 3, 1001, 2)
    values[:, :40] = 1  # constant blocks have no range to take a unit from
    plain, scaled = figures(values), figures(values * [scale, 1])
    for key, figure in plain.items():
        has_unit = key.removeprefix("chain_") in ("mean", "sd", "min", "max")
        expected = figure * [scale, 1] if has_unit else figure
        np.testing.assert_allclose(scaled[key], expected, rtol=1e-9, err_msg=key)


@pytest.mark.parametrize("seed", range(10))
def test_batching_changes_no_bit_of_extreme_draws(seed):
    rng = np.random.default_rng(seed)
    values = ar(0.0, 2, 700, 4, seed) * 10.0 ** rng.integers(-250, 250, (2, 700, 4)) ** [0, 1, 1, 1]
    values[..., 2] = 1e-170 * rng.standard_normal((2, 700))
    values[0, rng.integers(700), 0] = 1e200
    whole, cut = (fed(values, cuts).blocks(np.arange(4)) for cuts in ((), rng.integers(0, 700, 99)))
    assert np.isfinite(whole.squares).all()
    np.testing.assert_array_equal(whole.squares, cut.squares)
    np.testing.assert_array_equal(whole.means, cut.means)


def test_an_extreme_draw_in_the_burn_in_leaves_no_trace():
    values = ar(draws=2048)
    spoilt = values.copy()
    spoilt[1, 5] = 1e200
    for key, figure in figures(values, 8).items():
        np.testing.assert_array_equal(figures(spoilt, 8)[key], figure, err_msg=key)
