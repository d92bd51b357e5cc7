"""Every algorithm under every schedule and vector width, with bounds checks."""

from random import Random

import llvmlite.binding as llvm
import numpy as np
import pytest
import stress
from calls import FLOATING, call

import anyops
from anyops.calls.declaration import Operator
from anyops.core.declaration import calls_by_name
from anyops.core.shapes import square_rule
from anyops.core.task import KernelResult
from anyops.engine.cpu import jit, launch
from anyops.engine.cpu.printer import print_llvm
from anyops.engine.kernels.schedule import Tuning


@pytest.fixture
def compiled(monkeypatch):
    """The IR of each kernel that the test compiles."""
    functions = []

    def load_function(function):
        functions.append(function)
        return jit.load_function(function)

    launch._compile_kernel.cache_clear()
    monkeypatch.setattr(launch, "load_function", load_function)
    return functions


@pytest.mark.parametrize("name", ["cholesky", "inv", "lu_factor", "lu_solve", "slogdet", "solve"])
def test_a_new_batch_size_reuses_the_kernel(name, compiled):
    arrays, options = call(name, (2003,))
    for item_count in (2003, 2002, 1501):
        anyops.operators[name](*(x[:item_count] for x in arrays), **options)
    assert len(compiled) == 1


@pytest.mark.parametrize("seed", range(50))
def test_random_problem(seed):
    stress.check_random_problem(seed, input_count=4)


@pytest.mark.parametrize("lanes_along_rows", [False, True])
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize(
    ("name", "dtype"), [("cholesky", "complex64"), ("inv", "float64"), ("lu_solve", "float32")]
)
def test_each_vector_width(name, dtype, vector_bytes, lanes_along_rows, compiled):
    random, lane_count = Random(0), vector_bytes * 8 // np.finfo(dtype).bits
    problem = stress.draw_problem(random, name, 21, dtype)
    tuning = Tuning(lane_count, lanes_along_rows=lanes_along_rows, panel_widths=(8, 4))
    with stress.force_dispatch(tuning), np.errstate(all="ignore"):
        stress.check_problem(random, problem, 37, 4)
    assert {function.lane_count for function in compiled} == {lane_count}


@pytest.mark.parametrize("name", FLOATING)
def test_an_operator_and_its_pullback_are_one_kernel_each(name, compiled):
    arrays, options = call(name, (3001,), 3)
    with stress.force_dispatch():
        result, pullback = anyops.vjp(anyops.operators[name], *arrays, **options)
        assert len(compiled) == 1
        pullback(result)
    assert len(compiled) == 2


def test_a_new_composite_operator_is_one_kernel(compiled, monkeypatch):
    def compute_whitened_trace(backend, x):
        inverse = anyops.cholesky_inverse(anyops.cholesky(x, on_error="nan"), on_error="nan")
        return KernelResult((backend.xp.sum(backend.diagonal(inverse), axis=-1),))

    monkeypatch.setitem(calls_by_name, "inverse_trace", None)
    operator = Operator("inverse_trace", ("x",), "nn->", square_rule("x"), compute_whitened_trace)
    (x,), _ = call("cholesky", (500,), 11)
    np.testing.assert_allclose(operator(x), np.linalg.trace(np.linalg.inv(x)), 1e-13)
    assert len(compiled) == 1


def test_another_count_or_option_value_compiles_nothing(compiled):
    (x,), _ = call("cholesky", (700,), 7)
    for count, rtol in (700, 1e-3), (333, 1e-5):
        anyops.cholesky(x[:count], rtol=rtol)
    assert len(set(map(print_llvm, compiled))) == 1


@pytest.mark.parametrize("shape", [(300, 3), (3, 300), (20, 3, 20)])
def test_matrices_that_are_shared_along_one_batch_axis(shape):
    (a,), _ = call("cholesky", (3,), 5)
    factors = np.linalg.cholesky(a).reshape(*(size if size == 3 else 1 for size in shape), 5, 5)
    b = np.random.default_rng(0).random((*shape, 5))
    x = anyops.solve_triangular(factors, b, upper=False, vector=True)
    np.testing.assert_allclose((factors @ x[..., None])[..., 0], b, 0, 1e-14)
    factors[(*(2 if size == 3 else 0 for size in shape), 4, 4)] = 0
    with pytest.raises(anyops.SingularMatrixError) as caught:
        anyops.solve_triangular(factors, b, upper=False, vector=True)
    assert caught.value.index == tuple(2 if size == 3 else 0 for size in shape)


@pytest.mark.parametrize(
    ("processor", "machine_code"),
    [
        (jit.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", ""), 183),
        (jit.Processor("x86_64-unknown-linux-gnu", "x86-64", ""), 62),
        (jit.Processor("x86_64-unknown-linux-gnu", "skylake-avx512", ""), 62),
    ],
    ids=["aarch64", "sse2", "avx512"],
)
def test_the_ir_compiles_for_other_processors(processor, machine_code, compiled):
    with stress.force_dispatch():
        for count, n, dtype in (999, 3, "float32"), (40, 12, "complex128"), (4, 210, "float64"):
            anyops.slogdet(*call("slogdet", (count,), n, dtype)[0])
    assert len(compiled) == 3
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for function in compiled:
        code = jit.emit_object_code(print_llvm(function), processor)
        assert (code[:4], code[18]) == (b"\x7fELF", machine_code)
