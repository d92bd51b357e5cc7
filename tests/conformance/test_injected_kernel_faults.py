"""The suite, at its default settings, must detect each of these faulty backends.

Each fault wraps one correct kernel, and names the check that must detect it.
"""

from math import prod

import numpy as np
import pytest
from anyops_conformance import load_target, run

import anyops

FAULTS = []


def inject_fault(kernel_name, check_name):
    def register_fault(fault):
        FAULTS.append(pytest.param(kernel_name, fault, check_name, id=fault.__name__))
        return fault

    return register_fault


def round_to_single(x):
    return x.astype(np.complex64 if np.iscomplexobj(x) else np.float32).astype(x.dtype)


@inject_fault("cholesky", "cholesky:values")
def returns_the_upper_factor(kernel, x):
    return kernel(x).mT.conj()


@inject_fault("cholesky", "cholesky:values")
def reads_the_upper_triangle(kernel, x):
    return kernel(x.mT.conj())


@inject_fault("cholesky", "cholesky:values")
def averages_both_triangles(kernel, x):
    return kernel((x + x.mT.conj()) / 2)


@inject_fault("cholesky", "cholesky:values")
def conjugates_the_factor(kernel, x):
    return kernel(x).conj()


@inject_fault("cholesky", "cholesky:structure")
def leaves_nonzeros_above_the_diagonal(kernel, x):
    return kernel(x) + np.triu(np.full_like(x, np.finfo(x.dtype).tiny), 1)


@inject_fault("cholesky", "cholesky:values")
def rounds_to_single_precision(kernel, x):
    return round_to_single(kernel(x))


@inject_fault("cholesky", "cholesky:infer")
def returns_double_precision(kernel, x):
    return kernel(x.astype(np.result_type(x, np.float64)))


@inject_fault("cholesky", "cholesky:values")
def reverses_the_batch(kernel, x):
    return kernel(x)[::-1] if x.ndim > 2 else kernel(x)


@inject_fault("cholesky", "cholesky:values")
def duplicates_the_last_lane_of_a_large_batch(kernel, x):
    factors = kernel(x).reshape(-1, *x.shape[-2:])
    if x.squares > 4096 and len(factors) > 8 and len(factors) % 8:
        factors[-1] = factors[-2]
    return factors.reshape(x.shape)


@inject_fault("cholesky", "cholesky:values")
def drops_a_panel_of_a_large_matrix(kernel, x):
    factor = kernel(x)
    factor[..., 128:, :64] = 0
    return factor


@inject_fault("cholesky", "cholesky:values")
def ignores_strides(kernel, x):
    return kernel(x.ravel(order="K").reshape(x.shape))


@inject_fault("cholesky", "cholesky:unchanged")
def overwrites_its_input(kernel, x):
    factor = kernel(x)
    if x.flags.writeable:
        x[...] = factor
    return factor


@inject_fault("cholesky", "cholesky:failure")
def replaces_a_failure_by_the_identity(kernel, x):
    factor = kernel(x)
    return np.where(np.isfinite(factor) & (factor != 0), factor, np.eye(x.shape[-1], dtype=x.dtype))


@inject_fault("cholesky", "cholesky:failure")
def propagates_a_failure_to_the_batch(kernel, x):
    factor = kernel(x)
    return factor if (factor.diagonal(0, -2, -1).real > 0).all() else factor * np.nan


@inject_fault("cholesky", "cholesky:failure")
def raises_its_own_error(kernel, x):
    return np.linalg.cholesky(x)


@inject_fault("cholesky", "cholesky:values")
def adds_an_absolute_epsilon(kernel, x):
    return kernel(x + 1e-20 * np.eye(x.shape[-1], dtype=x.dtype))


@inject_fault("matmul", "matmul:values")
def conjugates_the_left_operand(kernel, x, y):
    return kernel(x.conj(), y)


@inject_fault("matmul", "fusion_squared_mat_sub:values")
def rounds_an_operand_to_half_precision(kernel, x, y):
    return kernel(x.astype(np.float16).astype(x.dtype) if x.dtype == np.float32 else x, y)


@inject_fault("matmul", "matmul:values")
def cannot_broadcast(kernel, x, y):
    matrix_count = prod(x.shape[:-2])
    return kernel(x, y.reshape(matrix_count, *y.shape[-2:]).reshape(*x.shape[:-2], *y.shape[-2:]))


@inject_fault("lu_factor", "lu_factor:structure")
def does_not_pivot(kernel, x):
    lu, k = x.copy(), min(x.shape[-2:])
    for j in range(k):
        lu[..., j + 1 :, j] /= np.where(lu[..., j, j] == 0, 1, lu[..., j, j])[..., None]
        lu[..., j + 1 :, j + 1 :] -= lu[..., j + 1 :, j, None] * lu[..., j, None, j + 1 :]
    return lu, np.broadcast_to(np.arange(1, k + 1, dtype=np.int32), (*x.shape[:-2], k))


@inject_fault("lu_factor", "lu_factor:structure")
def returns_zero_based_pivots(kernel, x):
    lu, pivots = kernel(x)
    return lu, pivots - 1


@inject_fault("lu_factor", "lu_factor:values")
def returns_int64_pivots(kernel, x):
    lu, pivots = kernel(x)
    return lu, pivots.astype(np.int64)


@inject_fault("lu_factor", "lu_factor:structure")
def divides_by_a_zero_pivot(kernel, x):
    lu, pivots = kernel(x)
    return np.where(lu == 0, np.nan, lu), pivots


@inject_fault("lu_factor", "solve:failure")
def perturbs_a_zero_pivot(kernel, x):
    lu, pivots = kernel(x)
    return np.where(lu == 0, np.finfo(x.dtype).eps, lu), pivots


@inject_fault("solve_triangular", "solve_triangular:values")
def transposes_without_conjugating(kernel, a, b, *, adjoint, **options):
    return kernel(a.conj() if adjoint else a, b, adjoint=adjoint, **options)


@inject_fault("solve_triangular", "solve_triangular:values")
def reads_a_unit_diagonal(kernel, a, b, *, unit_diagonal, **options):
    return kernel(a, b, unit_diagonal=False, **options)


@inject_fault("solve_triangular", "solve_triangular:values")
def masks_by_multiplying(kernel, a, b, *, upper, **options):
    mask = np.tri(a.shape[-1], dtype=a.dtype)
    masked = a * (mask.T if upper else mask)
    return kernel(masked + 0 * masked.mT, b, upper=upper, **options)


@inject_fault("solve_triangular", "solve_triangular:values")
def squares_the_diagonal_to_divide(kernel, a, b, **options):
    # a / z as a·conj(z) / |z|² overflows long before the quotient does.
    squares = np.abs(a[..., -1:, -1:]) ** 2
    return kernel(a, b, **options) * (squares / squares if not options["unit_diagonal"] else 1)


@inject_fault("solve_triangular", "solve_triangular:unchanged")
def solves_in_place(kernel, a, b, **options):
    x = kernel(a, b, **options)
    if b.flags.writeable:
        b[...] = x
    return x


@inject_fault("solve_triangular", "cholesky:gradient")
def ignores_adjoint(kernel, a, b, *, adjoint, **options):
    return kernel(a, b, adjoint=False, **options)


@pytest.fixture
def register_numpy_backend():
    yield lambda backend: anyops.register_backend("numpy", backend)
    anyops.register_backend("numpy", None)


def collect_findings(pattern):
    # Without this, a fault could be detected only because pytest turns a warning into an error.
    with np.errstate(all="ignore"):
        return [result.finding for result in run(load_target("numpy"), pattern)]


@pytest.mark.parametrize(("kernel_name", "fault", "check_name"), FAULTS)
def test_an_injected_fault_is_detected(register_numpy_backend, kernel_name, fault, check_name):
    def run_faulty_kernel(self, *args, **options):
        # The kernel belongs to another instance, so that its inner calls have no fault.
        return fault(getattr(anyops.Backend(self.xp), kernel_name), *args, **options)

    register_numpy_backend(type("Faulty", (anyops.Backend,), {kernel_name: run_faulty_kernel}))
    (finding,) = collect_findings(f"^{check_name}$")
    assert finding is not None


def test_the_same_checks_pass_without_the_faults(register_numpy_backend):
    checks = {fault.values[2] for fault in FAULTS}
    register_numpy_backend(anyops.Backend)
    assert collect_findings(f"^({'|'.join(checks)})$") == [None] * len(checks)
