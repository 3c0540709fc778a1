"""What `push` and `extend` make of each kind of value, once they are on their fast path."""

from collections import namedtuple
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from support import need_module

import streamdiag as sd

pd, xr = need_module("pandas"), need_module("xarray")
NAN = np.nan
BLOCK = np.arange(12.0).reshape(2, 3, 2)  # chains, draws, names


def pushed(call, chains=1):
    """What a call stores, after pushes that open the fast path."""
    with sd.start("values", ["a", "b"], chains, sd.Rule(min_draws=10**9)) as run:
        target = run.chain(0) if chains == 1 else run
        for _ in range(3):
            target.push(np.zeros((chains, 2)).squeeze())
        call(target)
    return run.draws(all=True)[:, 3:]


def structured(values):
    return np.rec.fromarrays([values[..., 1], values[..., 0]], names="b,a")


def labelled(values, *dims):
    return xr.DataArray(values[..., ::-1], {"name": ["b", "a"]}, [*dims, "name"])


@pytest.mark.parametrize(
    ("draw", "right"),
    [
        (np.array([1, 9, 2.0])[::2], [1, 2]),
        (np.array([1, 2], ">f8"), [1, 2]),
        (np.array([1, 2], np.float32), [1, 2]),
        (np.array([1, 2], np.uint8), [1, 2]),
        (np.array([1, 2.0], object), [1, 2]),
        ((True, np.float32(2)), [1, 2]),
        ([Fraction(1), Decimal(2)], [1, 2]),
        ([np.array(1.0), 2], [1, 2]),
        (range(1, 3), [1, 2]),
        (np.ma.array([1.0, -999], mask=[0, 1]), [1, NAN]),
        (np.ma.array([1, -999], mask=[0, 1]), [1, NAN]),
        (np.ma.array([1, None], mask=[0, 1]), [1, NAN]),
        ([1.0, np.ma.masked], [1, NAN]),
        ({"b": np.ma.masked, "a": 1}, [1, NAN]),
        ({"b": 2, "a": 1}, [1, 2]),
        (namedtuple("Draw", "b a")(2, 1), [1, 2]),
        (pd.Series({"b": 2.0, "a": 1.0}), [1, 2]),
        (pd.Series([1.0, 2.0]), [1, 2]),
        (pd.Series({"b": pd.NA, "a": 1}), [1, NAN]),
        (structured(np.array([[1.0, 2]]))[0], [1, 2]),
        (labelled(np.array([1.0, 2])), [1, 2]),
        (xr.DataArray([1.0, 2]), [1, 2]),
        (xr.Dataset({"b": 2, "a": 1}), [1, 2]),
    ],
)
def test_a_draw_is_stored_as_it_is_meant(draw, right):
    both = pushed(lambda chain: (chain.push(draw), chain.extend([draw, draw])))
    np.testing.assert_array_equal(both, [[right] * 3])


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (np.array([1 + 5j, 2]), "real numbers"),
        ([np.complex128(1 + 5j), 2], "real numbers"),
        (np.array([np.complex128(1j), 2], object), "real numbers"),
        ("12", "real numbers"),
        (b"12", "real numbers"),
        (["1", "2"], "real numbers"),
        (np.array(["1", 2], object), "real numbers"),
        (np.array([1, 2], "datetime64[s]"), "real numbers"),
        ([np.timedelta64(1, "s"), 2], "real numbers"),
        (None, "not None"),
        ([1, None], "not None"),
        ({"a": 1, "b": None}, "not None"),
        ({1, 2}, "real numbers"),
        ([1, 10**400], "too large|shape"),
        (np.ones(1), "shape"),
        (np.ones((2, 1)), "shape"),
        ([[1], [2]], "shape"),
        ({"a": 1}, "lack b"),
        ({"a": 1, "b": 2, "c": 3}, "unknown c"),
        (pd.Series([1, 2], ["a", "a"]), "lack b, and repeat a"),
        (pd.Series([1, 2], [1, 0]), "unknown 1"),
        (xr.DataArray([1, 2], {"name": ["x", "y"]}), "unknown x"),
    ],
)
@pytest.mark.parametrize("chains", [1, 2])
def test_a_bad_draw_is_refused_and_stores_nothing(draw, words, chains):
    def call(target):
        with pytest.raises(sd.InputError, match=words):
            target.push(draw if chains == 1 else [draw, draw])
        with pytest.raises(sd.InputError, match=words):
            target.extend([draw] if chains == 1 else [[draw], [draw]])

    assert pushed(call, chains).size == 0


@pytest.mark.parametrize(
    "table",
    [
        lambda values: pd.DataFrame(values[:, ::-1], columns=["b", "a"]),
        pd.DataFrame,
        lambda values: {"b": values[:, 1], "a": pd.Series(values[:, 0])},
        structured,
        lambda values: labelled(values, "row"),
        lambda values: labelled(values, "row").T,
    ],
)
def test_a_table_goes_by_its_labels(table):
    np.testing.assert_array_equal(pushed(lambda c: c.extend(table(BLOCK[0]))), BLOCK[:1])
    np.testing.assert_array_equal(pushed(lambda r: r.push(table(BLOCK[:, 0])), 2), BLOCK[:, :1])


@pytest.mark.parametrize(
    "block",
    [
        {"b": BLOCK[..., 1], "a": BLOCK[..., 0]},
        structured(BLOCK),
        [pd.DataFrame(values[:, ::-1], columns=["b", "a"]) for values in BLOCK],
        labelled(BLOCK, "chain", "draw").transpose("name", "draw", "chain"),
        labelled(BLOCK, "chain", "draw").T.to_dataset("name"),
    ],
)
def test_a_block_of_all_chains_goes_by_its_labels(block):
    np.testing.assert_array_equal(pushed(lambda run: run.extend(block), 2), BLOCK)


def test_a_series_of_a_lone_parameter_is_its_draws():
    with sd.start("lone", ["a"], 1) as run:
        run.chain(0).extend(pd.Series([1.0, 2.0], [100, 101]))
        run.chain(0).push(3)
    assert run.draws(all=True).ravel().tolist() == [1, 2, 3]
