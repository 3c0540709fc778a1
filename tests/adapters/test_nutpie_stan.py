"""nutpie on a Stan program, whose arrays are laid out by column."""

import ctypes
from pathlib import Path

import numpy as np
from adapters.confirming import assert_monitor_saw, confirm
from stan_support import compiled
from support import missing, need_module

import streamdiag as sd

nutpie = need_module("nutpie")


def test_a_stan_model_is_named_judged_and_cut():
    library = compiled(interface=Path(__file__).with_name("stan_library.cpp"))
    try:
        ctypes.CDLL(library)
    except OSError as error:  # conda's CmdStan needs a newer one than a system's Python may load
        missing(f"a C++ library that suits CmdStan ({error})")
    model = nutpie.compile_stan.CompiledStanModel(
        code="",
        library=nutpie._lib.StanLibrary(str(library)),
        dims={"x": ["side"]},
        _coords={"side": ["left", "right"]},
        model=None,
        data=None,
    ).with_data(N=2)
    idata, verdict = sd.adapters.nutpie.sample(model, name="nutstan", seed=1, target_accept=0.9)
    confirm(idata, verdict, {"mu": 1, "sigma": np.exp(1 / 8), "x": 0})
    stored = assert_monitor_saw(idata, "nutstan")
    assert {"x[left]", "lp__", "divergent__", "energy__", "treedepth__"} <= stored.keys()
    np.testing.assert_allclose(stored["grid[0, 2]"], stored["mu"] + 2)
    np.testing.assert_allclose(stored["grid[1, 0]"], stored["sigma"])
