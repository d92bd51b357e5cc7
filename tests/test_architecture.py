"""Imports go one way, and only the packages that serve an array library name it."""

import ast
from graphlib import TopologicalSorter

import pytest
from support import ROOT

import anyops

LAYERS = [
    ("core",),
    ("portable",),
    ("tracing", "engine.ir"),
    ("engine.kernels",),
    ("engine.planning",),
    ("engine.cpu", "engine.cuda"),
    ("registry",),
    ("chunked", "frameworks"),
    ("backends",),
    ("calls",),
    ("ops",),
]
"""A package may import itself and those in earlier rows."""

OWNERS = {
    "cuda": {"engine.cuda"},
    "cupy": {"backends"},
    "cupy_backends": {"backends"},
    "cupyx": {"backends"},
    "dask": {"backends", "chunked"},
    "jax": {"backends", "frameworks"},
    "llvmlite": {"engine.cpu"},
    "scipy": {"engine.cpu"},
    "torch": {"backends", "frameworks"},
}
"""The packages that may import each library."""

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in sorted((ROOT / "anyops").rglob("*.py"))
    if path.name != "__init__.py"
}


def list_imports(path):
    """Return the dotted names that a file imports, also in functions and for type checking."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def find_layer(name):
    (layer,) = (
        (level, package)
        for level, packages in enumerate(LAYERS)
        for package in packages
        if name.startswith(f"anyops.{package}.")
    )
    return layer


@pytest.mark.parametrize("module", MODULES)
def test_imports_go_down(module):
    level, package = find_layer(module)
    for name in list_imports(MODULES[module]):
        library = name.partition(".")[0]
        assert library not in ("anyops_conformance", "numba")
        assert package in OWNERS.get(library, {package}), name
        if library == "anyops":
            imported_level, imported_package = find_layer(name)
            assert imported_level < level or imported_package == package, name


def test_no_import_cycle():
    graph = {
        module: {
            name if name in MODULES else name.rpartition(".")[0] for name in list_imports(path)
        }
        for module, path in MODULES.items()
    }
    assert set(TopologicalSorter(graph).static_order()) >= set(MODULES)


@pytest.mark.parametrize("path", sorted((ROOT / "conformance").rglob("*.py")), ids=lambda x: x.name)
def test_the_suite_uses_only_public_names(path):
    used = {name.split(".")[1] for name in list_imports(path) if name.startswith("anyops.")}
    assert used <= set(anyops.__all__)
