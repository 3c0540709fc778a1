"""Imports run one way, and the public names explain themselves."""

import ast
import graphlib
import inspect

import pytest
from support import ROOT

import streamdiag as sd

# A part may import from itself and from any part before it.
PARTS = [
    *("model", "stats", "tracking", "wire", "store", "formats", "monitor", "client", "analysis"),
    *("views", "adapters", "lineup", "demo", "cli", "__init__", "__main__"),
]
PACKAGE = ROOT / "streamdiag"
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imported(module):
    """Our modules that this one imports: at its top, late, or only for type checking."""
    names = []
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    ours = [name.removeprefix("streamdiag.") for name in names if name.startswith("streamdiag.")]
    return {name if name in FILES else name.rpartition(".")[0] or "__init__" for name in ours}


@pytest.mark.parametrize("module", sorted(FILES))
def test_imports_run_one_way(module):
    depth = PARTS.index(module.partition(".")[0])
    assert [m for m in imported(module) if PARTS.index(m.partition(".")[0]) > depth] == []


def test_there_is_no_import_cycle():
    graph = {module: imported(module) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def public_objects():
    from streamdiag import lineup

    for package in (sd, lineup):
        for name in package.__all__:
            yield name, (found := getattr(package, name))
            for member, value in [*vars(found).items()] if inspect.isclass(found) else ():
                is_code = (
                    inspect.isfunction(value) or hasattr(value, "fget") or hasattr(value, "func")
                )
                if is_code and not member.startswith(("_", "model_")):
                    yield f"{name}.{member}", value


def test_every_public_name_has_a_docstring():
    docs = {name: value.__doc__ or "" for name, value in public_objects()}
    assert [name for name, doc in docs.items() if not doc.strip().endswith(".")] == []
