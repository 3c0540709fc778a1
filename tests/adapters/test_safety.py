"""An unknown release is refused before it samples, and no error or setting loses draws."""

import ast
import gc
import inspect
import re
import sys
import tomllib
from importlib import import_module
from importlib.metadata import version
from pkgutil import resolve_name

import numpy as np
import pytest
from adapters.confirming import is_stored, nutpie_model
from stan_support import stan_model
from support import ROOT, cli, need_module

import streamdiag as sd
from streamdiag.adapters.internals import TESTED
from streamdiag.adapters.session import Session

pm, nutpie, jax, numpyro, blackjax, emcee, cmdstanpy = map(
    need_module, ["pymc", "nutpie", "jax", "numpyro", "blackjax", "emcee", "cmdstanpy"]
)
need_module("pymc.sampling.jax")
pytestmark = pytest.mark.filterwarnings("ignore:This sampler follows gradients")
BRIEF = sd.Rule(max_draws=40)


def density(x):
    return -0.5 * (x**2).sum()


def with_pymc(**options):
    with pm.Model():
        pm.Normal("x", shape=2)
        if "nuts_sampler" not in options:
            options["step"] = pm.Slice()
        return sd.adapters.pymc.sample(chains=2, tune=10, **options)


def with_nutpie(**options):
    return sd.adapters.nutpie.sample(nutpie_model(), chains=2, tune=20, **options)


def with_numpyro(**options):
    return sd.adapters.numpyro.sample(MCMC, jax.random.key(1), **options)


def with_blackjax(**options):
    mala = blackjax.mala(density, 0.5)
    states = jax.vmap(mala.init)(np.eye(2))
    return sd.adapters.blackjax.sample(mala, states, jax.random.key(1), **options)


def with_emcee(log_prob=density, **options):
    start = np.random.default_rng(1).normal(size=(6, 2))
    sampler = emcee.EnsembleSampler(6, 2, log_prob)
    return sd.adapters.emcee.sample(sampler, start, names=["x[0]", "x[1]"], **options)


def with_cmdstan(**options):
    return sd.adapters.cmdstan.sample(stan_model(), {"N": 2}, iter_warmup=50, **options)


def normal():
    numpyro.sample("x", numpyro.distributions.Normal().expand([2]))


MCMC = numpyro.infer.MCMC(numpyro.infer.NUTS(normal), num_warmup=20, num_samples=1)
CALLS = {name: globals()[f"with_{name}"] for name in sd.adapters.__all__}
THROUGH_PYMC = import_module("streamdiag.adapters.pymc_jax").INTERNALS
TABLES = [
    *((name, {}, getattr(getattr(sd.adapters, name), "INTERNALS", {})) for name in CALLS),
    *(("pymc", {"nuts_sampler": name}, table) for name, table in THROUGH_PYMC.items()),
    ("cmdstan", {}, sd.adapters.cmdstan.FIT_INTERNALS),
]
NEEDED = [
    pytest.param(adapter, options, path, name, id=f"{adapter}-{path}-{name}")
    for adapter, options, table in TABLES
    for path, names in table.items()
    for name in names
]


def remove(monkeypatch, owner, name):
    """Delete an attribute, and rename it in the methods that would assign it."""
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            monkeypatch.delattr(holder, name)
    for kind in getattr(owner, "__mro__", ()):
        for method in filter(inspect.isfunction, vars(kind).values()):
            code = (method := inspect.unwrap(method)).__code__
            names = tuple(f"{each}_2" if each == name else each for each in code.co_names)
            monkeypatch.setattr(method, "__code__", code.replace(co_names=names))


@pytest.mark.parametrize(("adapter", "options", "path", "name"), NEEDED)
def test_a_release_without_a_name_is_refused_at_once(monkeypatch, adapter, options, path, name):
    package = re.split("[.:]", path)[0]
    oldest, newest = TESTED[package]
    remove(monkeypatch, resolve_name(path), name)
    # A chain's first draw, of warm-up too, would open the run.
    monkeypatch.setattr(Session, "open", lambda *_: pytest.fail("sampling began"))
    with pytest.raises(sd.StreamdiagError) as caught:
        CALLS[adapter](**options)
    assert f"{package} {version(package)}, which has no {name} in" in str(caught.value)
    assert f"works with {package} {oldest} to {newest}" in str(caught.value)


def test_every_private_name_in_an_adapter_is_among_those_checked():
    checked = {case.values[-1] for case in NEEDED} | {"_replace"}  # that is NamedTuple's
    for name in [*CALLS, "pymc_jax", "jax_chunks"]:
        source = inspect.getsource(sys.modules[f"streamdiag.adapters.{name}"])
        used = {
            node.attr
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.Attribute)
            and re.match("_[a-z]", node.attr)
            and ast.unparse(node.value) != "self"
        }
        assert used <= checked, name


def test_every_lower_bound_and_named_release_is_one_that_ci_runs():
    def pinned(file):
        return dict(re.findall(r"^(\S+)==(\S+)", (ROOT / file).read_text(), re.MULTILINE))

    def bare(release):
        return re.sub(r"(\.0)+$", "", release)

    oldest = pinned(".ci/oldest.txt")
    newest = pinned("constraints.txt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [project["dependencies"], *project["optional-dependencies"].values()]
    bounds = re.findall(r"'([\w-]+)[^' ]*>=([\d.]+)", str(lines))
    assert [(name, bare(oldest[name.lower()])) for name, _ in bounds] == [
        (name, bare(release)) for name, release in bounds
    ]
    manual = (ROOT / "docs/samplers.md").read_text()
    for name, (first, last) in TESTED.items():
        assert (name, first) in bounds
        assert f"{newest[name]}.".startswith(f"{last}.")
        assert f"| {first} to {last} |" in manual or first == last


@pytest.mark.parametrize("adapter", CALLS)
def test_a_run_is_deleted_only_once_its_result_is_built(adapter, monkeypatch, tmp_path):
    rule = BRIEF.changed(ignore="x[1]")
    options = {"rule": rule, "keep": False, "store_ignored": False, "rejoin_within": "2h"}
    _, verdict = CALLS[adapter](name=f"gone-{adapter}", **options)
    assert verdict.draws == 40
    assert not is_stored(f"gone-{adapter}")

    def finish_and_fail(session, rows_of):
        finish(session, rows_of)
        raise MemoryError("no room for the result")

    finish = Session.finish
    monkeypatch.setattr(Session, "finish", finish_and_fail)
    with pytest.raises(sd.StreamdiagError, match="no room for the result") as caught:
        CALLS[adapter](name=f"kept-{adapter}", **options)
    call = re.search(r"streamdiag\.open\S+", str(caught.value))[0]
    command = re.search("`streamdiag (.*)`", str(caught.value))[1]
    del caught
    gc.collect()
    run = sd.open(f"kept-{adapter}")
    assert eval(call, {"streamdiag": sd}).shape == (
        run.chains,
        40 - run.verdict.burn_in,
        len(run.names),
    )
    assert "x[1]" not in run.names
    assert {"x[0]", "x[2]"} & set(run.names)
    assert run._spec.rejoin_within == 7200
    if adapter == "emcee":
        need_module("h5netcdf")
        assert cli(*command.split(), cwd=tmp_path).returncode == 0
        assert (tmp_path / "draws.nc").exists()


@pytest.mark.parametrize("adapter", CALLS)
@pytest.mark.parametrize("store_ignored", [False, True])
def test_a_warning_names_the_line_that_called_the_adapter(adapter, store_ignored):
    with pytest.warns(UserWarning, match="matches no parameter") as caught:
        CALLS[adapter](rule=BRIEF.changed(ignore="absent"), store_ignored=store_ignored)
    assert {each.filename for each in caught if "absent" in str(each.message)} == {__file__}


def test_a_length_that_cannot_be_allocated_is_refused_whatever_the_rule():
    with pytest.raises(sd.InputError, match="Give a lower number of draws"):
        with_pymc(draws=10**12, rule=BRIEF)


def test_a_model_that_raises_tells_the_monitor_and_keeps_its_draws():
    calls = iter(range(1000))

    def failing(x):
        if next(calls, None) is None:
            raise OverflowError("the solver blew up")
        return density(x)

    with pytest.raises(OverflowError) as caught:
        with_emcee(failing, name="raises", keep=False, rejoin_within=1)
    run = sd.open("raises")
    assert f"streamdiag.open({run.id!r})" in caught.value.__notes__[0]
    assert run.draws(all=True).shape[:2] == (6, 1000 // 6 - 1)
    assert any("the solver blew up" in str(event) for event in run.events())
    assert run.wait(30).status == "failed"
