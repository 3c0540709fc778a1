"""Imports run one way, towards `stats` and `wire`."""

import ast

import pytest
from support import ROOT

# A part may import from itself and from any layer before its own.
LAYERS = [
    {"errors", "text"},
    {"draws"},
    {"stats", "wire"},
    {"tracking", "store", "readers"},
    {"monitor", "client"},
    {"sources"},
    {"exporting", "summarising"},
    {"views"},
    {"adapters", "demo", "lineup", "piping", "watching"},
    {"cli"},
    {"__init__", "__main__"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
PACKAGE = ROOT / "streamdiag"


def imported_parts(node):
    """What is imported only for type checking does not count."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    names = []
    if isinstance(node, ast.ImportFrom):
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    elif isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    yield from (name.split(".")[1] for name in names if name.startswith("streamdiag."))
    for child in ast.iter_child_nodes(node):
        yield from imported_parts(child)


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_imports_run_one_way(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert files
    used = {found for file in files for found in imported_parts(ast.parse(file.read_text()))}
    assert {other for other in used - {part} if DEPTH[other] >= DEPTH[part]} == set()


def test_every_part_has_a_layer():
    files = (file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py"))
    assert {file.parts[0].removesuffix(".py") for file in files} == set(DEPTH)
