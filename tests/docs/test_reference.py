"""docs/reference.md lists every public name and parameter, with its default, and no others."""

import inspect
import re
from ast import literal_eval

import pydantic
import pytest
from support import ROOT, ar, need_module

import streamdiag as sd
from streamdiag.model.status import RunStatus

PAGE = (ROOT / "docs/reference.md").read_text()
SECTIONS = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
# Attributes without an underscore that only other modules of the package are meant to use.
INTERNAL = {
    "rule": "by_pattern differences_from draw_budget target text",
    "run": "load observer",
    "verdict": "lines",
    "blocker": "is_max_divergences",
    "result": "all check ess_cap fractions judge judged multivariate reason rows series source "
    "spec stored transient varies worst_first",
}


def entries(text):
    """The signatures, and the code in the first column of the tables."""
    cells = re.findall(r"^\| (`.*?) \|", text, re.M)
    signatures = re.findall(r"```text\n(.*)\n", text)
    return signatures + [code for cell in cells for code in re.findall(r"`(.+?)`", cell)]


def listed(owner):
    """Each listed member, with the text between its brackets if it has any."""
    pattern = re.compile(rf"{re.escape(owner)}\.(\w+)(?:\((.*)\))?")
    return dict(found.groups() for found in map(pattern.fullmatch, entries(PAGE)) if found)


def check_parameters(function, signature, section=None):
    """The page gives them in the signature, or in the table of the function's own section."""
    table = [entry for entry in entries(SECTIONS.get(section, "")) if not re.match(r"\w+\.", entry)]
    stated = re.findall(r"(\w+)(?:=(\(.*?\)|[^,]+))?", ", ".join([signature, *table]))
    real = sd.Rule.model_fields if function is sd.Rule else inspect.signature(function).parameters
    assert {name for name, _ in stated} == set(real), function
    positional = re.findall(r"(?:^|, )(\w+)", signature.split("*")[0])
    assert positional == list(real)[: len(positional)], function
    for name, default in stated:
        if default not in ("", "..."):
            assert literal_eval(default) == real[name].default, (function, name)


@pytest.fixture(scope="module")
def instances():
    run = sd.start("reference", ["x"])
    yield {
        "rule": sd.Rule(),
        "run": run,
        "chain": run.chain(0),
        "verdict": sd.Verdict(status="converged", burn_in=0, draws=1),
        "finding": sd.Finding(kind="drift", message="", remedy=""),
        "blocker": sd.Blocker(condition="rhat", message=""),
        "status": RunStatus(id="1", name="reference", state="idle", rule=sd.Rule()),
        "result": sd.summary(ar(draws=100)),
    }
    run.stop()


def test_the_package_s_names_are_those_on_the_page():
    named = set(re.findall(r"\bsd\.(\w+)", PAGE))
    assert named - {"__version__"} == {*sd.__all__, "adapters"} - {"__version__"}
    assert set(re.findall(r"sd\.adapters\.(\w+)", PAGE)) == set(sd.adapters.__all__)
    for name, signature in listed("sd").items():
        if signature is not None:
            check_parameters(getattr(sd, name), signature, section=name)


@pytest.mark.parametrize(
    "owner", ["rule", "run", "chain", "verdict", "finding", "blocker", "status", "result"]
)
def test_a_class_s_members_are_those_on_the_page(owner, instances):
    instance, members = instances[owner], listed(owner)
    public = {name for name in dir(instance) if not name.startswith("_")}
    public -= {*dir(pydantic.BaseModel), *INTERNAL.get(owner, "").split()}
    assert set(members) == public - (set(sd.Rule.model_fields) if owner == "rule" else set())
    for name, signature in members.items():
        is_method = inspect.isfunction(getattr(type(instance), name, None))
        assert is_method == (signature is not None), name
        if is_method:
            check_parameters(getattr(instance, name), signature)


@pytest.mark.parametrize("sampler", sd.adapters.__all__)
def test_an_adapter_s_parameters_are_those_on_the_page(sampler):
    need_module({"cmdstan": "cmdstanpy"}.get(sampler, sampler))
    adapter, functions = getattr(sd.adapters, sampler), listed(f"sd.adapters.{sampler}")
    check_parameters(adapter.sample, functions.pop("sample"), section="Adapters")
    for name, signature in functions.items():
        check_parameters(getattr(adapter, name), signature)


def test_the_lineup_s_names_are_those_on_the_page():
    members = listed("lineup")
    assert set(members) == set(sd.lineup.__all__)
    for name, signature in members.items():
        check_parameters(getattr(sd.lineup, name), signature)
