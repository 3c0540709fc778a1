import math

import numpy as np
import pytest

from streamdiag.model.text import diagnostic, estimate, short_count, target


@pytest.mark.parametrize(
    ("key", "value", "full", "short"),
    [
        ("rhat", 1.01234, "1.0123", "1.012"),
        ("rhat", 23.456, "23.5", "23.5"),
        ("psrf_upper", 3.2e15, "3.20e+15", "3e+15"),
        ("ess_bulk", 12_345.6, "12,346", "12.3k"),
        ("trend", 0.000123, "0.00012", "0.00012"),
        ("geweke", -1.234, "-1.23", "-1.23"),
        ("mcse", 0.04567, "0.0457", "0.0457"),
        ("rhat", math.inf, "inf", "inf"),
        ("ess", math.nan, "-", "-"),
        ("rhat", None, "-", "-"),
    ],
)
def test_a_diagnostic_has_its_own_digits(key, value, full, short):
    assert (diagnostic(key, value), diagnostic(key, value, short=True)) == (full, short)


def test_a_target_reads_as_it_was_set():
    shown = [target(value) for value in (1.01, 1.0005, 400.0, 1e7, 0.125, 0.05 / 3)]
    assert shown == ["1.01", "1.0005", "400", "10,000,000", "0.125", "0.0167"]


def test_an_estimate_shows_its_spread():
    assert estimate(12345.678, 0.1, width=9) == "12345.678"
    assert estimate(-1e-9, 1) == "0.00"
    assert estimate(0.1, 0) == estimate(0.1, None) == "0.1"
    rng = np.random.default_rng(0)
    for spread in 10 ** rng.uniform(-120, 120, 2000):
        value = spread * rng.normal() * 10 ** rng.uniform(-3, 12)
        assert abs(float(estimate(value, spread)) - value) <= 0.006 * spread


def test_numbers_fit_their_columns():
    values = 10 ** np.random.default_rng(0).uniform(-3, 11, 2000)
    for value in [*values, 9.96, 999.7, 9999.6, 99_960, 999_600]:
        assert len(short_count(value)) <= (6 if value < 0.01 else 5)
        assert len(shown := estimate(-value, min(value, 1), width=9)) <= 9
        assert float(shown) == pytest.approx(-value, rel=0.01)
