"""Independent checks of an adapter's result, and ways to disturb a run."""

import contextlib
import os
import signal
import threading
from importlib.metadata import version

import numpy as np
from support import eventually, need_module

import streamdiag as sd
from streamdiag.client.observer import Observer

ENDLESS = sd.Rule(ess=1e9, max_draws=1_000_000)
SCHOOLS = {"y": [28, 8, -3, 7, -1, 1, 18, 12], "sigma": [15, 10, 16, 11, 9, 11, 10, 18]}


def at_least(package, *release):
    return tuple(map(int, version(package).split(".")[: len(release)])) >= release


def as_idata(posterior):
    """The installed ArviZ's own kind of result."""
    arrays = {name: np.asarray(values) for name, values in posterior.items()}
    return need_module("arviz").from_dict({"posterior": arrays} if at_least("arviz", 1) else arrays)


def kept(verdict):
    return verdict.draws - verdict.burn_in


def confirm(idata, verdict, truth, chains=4, ess=400):
    """ArviZ finds the rule met on the result, and the means within 4 MCSE of the truth."""
    az = need_module("arviz")
    assert verdict.status == "converged", str(verdict)
    posterior = idata["posterior"]
    assert (posterior.sizes["chain"], posterior.sizes["draw"]) == (chains, kept(verdict))
    table = az.summary(idata, round_to="none")
    assert table["ess_bulk"].min() >= ess
    # From ArviZ 1.4, the summary's own tails are the ends of its 89% interval.
    tails = az.ess(idata, method="tail", prob=0.05)
    assert np.nanmin([tail.min() for tail in tails.data_vars.values()]) >= ess
    assert chains == 1 or table["r_hat"].max() <= 1.01
    errors = az.mcse(idata, method="mean")
    for name, mean in truth.items():
        gap = np.abs(posterior[name].mean(["chain", "draw"]).values - mean)
        assert (gap < 4 * errors[name].values).all(), name


def assert_monitor_saw(idata, name):
    """The run has ArviZ's names, and under each the very draws that were returned."""
    az = need_module("arviz")
    run = sd.open(name)
    stored = dict(zip(run.names, np.moveaxis(run.draws(), 2, 0), strict=True))
    shown = [name for name in idata["posterior"].data_vars if not name.endswith("__")]
    labels = list(az.summary(idata, shown, kind="stats").index)
    assert sorted(labels) == sorted(name for name in run.names if not name.endswith("__"))
    arrays = [idata["posterior"][name].values for name in shown]
    returned = np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=2)
    np.testing.assert_array_equal(np.stack([stored[label] for label in labels], 2), returned)
    return stored


def schools_means():
    """Posterior means of mu and tau: mu is conjugate given tau, which leaves one integral."""
    y, sigma = np.array(SCHOOLS["y"]), np.array(SCHOOLS["sigma"])
    tau = np.arange(0.005, 400, 0.01)
    weights = 1 / (sigma**2 + tau[:, None] ** 2)
    precision = weights.sum(1) + 1 / 25
    mu = weights @ y / precision
    log = np.log(weights).sum(1) - np.log(precision) - weights @ y**2 + precision * mu**2
    density = np.exp(log / 2) / (1 + (tau / 5) ** 2)
    return {"mu": np.average(mu, weights=density), "tau": np.average(tau, weights=density)}


def assert_funnel_found(verdict):
    """Of the centred eight schools."""
    assert verdict.status in ("suspect", "failed")
    assert (verdict.findings[0].kind, verdict.findings[0].parameters) == ("divergences", ["tau"])
    assert "divergences" in {blocker.condition for blocker in verdict.blockers}


def nutpie_model(on_draw=lambda: None):
    """Python functions for two normals with mean 1."""

    def expand(x):
        on_draw()
        return {"x": x.copy()}

    return need_module("nutpie").compiled_pyfunc.from_pyfunc(
        2,
        lambda: lambda x: (-0.5 * ((x - 1) ** 2).sum(), 1 - x),
        lambda *_: expand,
        [np.dtype("float64")],
        [(2,)],
        ["x"],
    )


def shortest(name, warmup=False):
    try:
        chains = Observer(start=False).status(name).chains
    except sd.StreamdiagError:
        return 0
    return min(chain.warmup if warmup else chain.draws for chain in chains)


def is_stored(name):
    return bool(Observer().runs(name))


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def once_sampling(name, action=ctrl_c, *, warmup=False):
    """Do `action` from another thread, once every chain of the run has some draws."""

    def act():
        eventually(lambda: shortest(name, warmup) >= 50, timeout=120)
        action()

    thread = threading.Thread(target=act, daemon=True)
    thread.start()
    yield
    thread.join()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def assert_trees_reported(name, limit, *, warmup=True):
    """The run has NUTS's statistics, which agree with each other, and it reaches this limit."""
    run = sd.open(name)
    assert run.load().max_treedepth == limit
    assert f"limit of {limit}" in str(run.verdict)
    for is_warmup in {False, warmup}:
        draws = run.draws(warmup=is_warmup)
        size, depth, steps = (
            draws[..., run.names.index(column)]
            for column in ("stepsize__", "treedepth__", "n_leapfrog__")
        )
        assert (size > 0).all()
        assert (2 ** (depth - 1) <= np.maximum(steps, 1)).all()
        assert (steps < 2 ** (depth + 1)).all()
    assert run.draws()[..., run.names.index("treedepth__")].max() == limit
