"""Seeded runs of the suite on the libraries that CI has."""

import inspect
import sys
from dataclasses import replace
from unittest.mock import MagicMock, Mock

import array_api_strict
import jax
import numpy as np
import pytest
from anyops_conformance import Target, load_target, run
from anyops_conformance.cases import CASES
from anyops_conformance.recipe import Recipe
from anyops_conformance.sampling import RecipeSampler
from anyops_conformance.standard import FUNCTIONS

import anyops


def collect_findings(target, pattern="", **settings):
    results = list(run(target, pattern, **settings))
    assert results
    return {result.name: result.finding for result in results if result.finding}


def test_every_exported_operator_has_a_case():
    operators = {name: case.operator for name, case in CASES.items() if name != "vectorize"}
    assert operators == dict(anyops.operators)


@pytest.mark.parametrize("operator", CASES)
def test_numpy_passes_at_the_default_settings(operator):
    assert collect_findings(load_target("numpy"), f"^{operator}:") == {}


def test_the_failure_check_rebuilds_a_unit_diagonal_input():
    recipe = Recipe(batch=(19,), n=37, variant=4)
    assert collect_findings(load_target("numpy"), "^solve_triangular:failure", recipe=recipe) == {}


@pytest.mark.parametrize(("name", "max_examples"), [("dask", 3), ("torch", 6)])
def test_a_library_passes(name, max_examples):
    assert collect_findings(load_target(name), max_examples=max_examples) == {}


@pytest.fixture
def disable_xla_optimizations():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.usefixtures("disable_xla_optimizations")
@pytest.mark.parametrize("operator", CASES)
def test_jax_passes(operator):
    target = load_target("jax")  # XLA compiles for each shape and dtype, so there is one input.
    recipe = RecipeSampler(CASES[operator], target).list_fixed_recipes(seed=0)[0]
    assert collect_findings(target, f"^{operator}:", recipe=recipe) == {}


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        (None, {}),
        ("device1", {"enabled_extensions": ()}),
        ("no_float64", {"data_dependent_shapes": False, "boolean_indexing": False}),
        ("no_x64", {}),
    ],
)
def test_array_api_strict_passes(device, flags):
    with array_api_strict.ArrayAPIStrictFlags(**flags):
        assert collect_findings(load_target("array_api_strict", device), max_examples=2) == {}


def test_a_result_on_another_device_is_detected(monkeypatch):
    cpu = array_api_strict.Device("CPU_DEVICE")
    monkeypatch.setattr(anyops.Backend, "matmul", lambda _, x, y: (x @ y).to_device(cpu))
    findings = collect_findings(load_target("array_api_strict", "device1"), "^matmul:device")
    assert "another device" in findings["matmul:device"].problem


def test_an_early_computation_is_detected():
    target = load_target("dask")
    backend = type(anyops.backend_for(target.sample))

    class Eager(backend):
        def prepare(self, *args):
            target.sample.compute()
            return super().prepare(*args)

    anyops.register_backend("dask", Eager)
    try:
        assert (
            collect_findings(target, "^cholesky:lazy")["cholesky:lazy"].problem
            == "the call ran a graph"
        )
    finally:
        anyops.register_backend("dask", None)


def test_a_library_that_hides_its_values_must_give_nan(monkeypatch):
    class Opaque(Target):
        hides_values = True

    checks = "^(cholesky:failure|lu_unpack:bad-input)"
    assert len(collect_findings(Opaque(array_api_strict), checks, max_examples=2)) == 2
    monkeypatch.setattr(anyops.Backend, "try_evaluate_any", lambda _, mask: None)
    assert collect_findings(Opaque(array_api_strict), checks, max_examples=2) == {}


def test_the_function_list_is_that_of_revision_2025_12():
    exported = {name: getattr(array_api_strict, name) for name in array_api_strict.__all__}
    expected = {name for name, value in exported.items() if inspect.isfunction(value)}
    expected = {name for name in expected if not name.endswith("_array_api_strict_flags")}
    assert array_api_strict.__array_api_version__ == "2025.12"
    assert set(FUNCTIONS) == expected | {"__array_namespace_info__"}


def test_the_cupy_target_copies_explicitly_on_its_device(monkeypatch):
    cupy, device = Mock(), MagicMock()
    cupy.asarray = lambda x: Mock(get=x.copy)  # Like CuPy's, it takes no device.
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    target = replace(load_target("cupy"), device=device)
    assert target.to_numpy(target.from_numpy(np.arange(3))).tolist() == [0, 1, 2]
    device.__enter__.assert_called_once()
