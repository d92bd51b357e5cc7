"""The kernels of `Backend` as bodies, so that each can be compiled or be a call of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from anyops.core.aliases import Array
from anyops.core.declaration import functions_by_name
from anyops.core.task import KernelResult
from anyops.portable.backend import Backend
from anyops.portable.householder import QRMode
from anyops.portable.matrices import solve_in_turn
from anyops.portable.spectra import SvdMode


def _run_cholesky(backend: Backend, x: Array) -> KernelResult:
    return KernelResult((backend.cholesky(x),))


def _run_matmul(backend: Backend, x: Array, y: Array) -> KernelResult:
    return KernelResult((backend.matmul(x, y),))


def _run_pairwise_matmul(backend: Backend, x: Array, y: Array) -> KernelResult:
    return KernelResult((backend.pairwise_matmul(x, y),))


def _run_column_order(backend: Backend, x: Array) -> KernelResult:
    return KernelResult((backend.find_column_order(x),))


def _run_lu_factor(backend: Backend, x: Array) -> KernelResult:
    return KernelResult(backend.lu_factor(x))


def _run_solve_triangular(backend: Backend, a: Array, b: Array, **options: bool) -> KernelResult:
    x = solve_in_turn(backend, a, b, lambda b: backend.solve_triangular(a, b, **options))
    return KernelResult((x,))


def _run_qr(backend: Backend, x: Array, *, mode: QRMode) -> KernelResult:
    return KernelResult(backend.qr(x, mode)[mode == "r" :])


def _run_eigh(backend: Backend, x: Array, *, vectors: bool) -> KernelResult:
    return KernelResult(backend.eigh(x, vectors=vectors))


def _run_svd(backend: Backend, x: Array, *, mode: SvdMode) -> KernelResult:
    return KernelResult(backend.svd(x, mode))


KERNEL_BODIES: dict[str, Callable[..., KernelResult]] = {
    "cholesky": _run_cholesky,
    "matmul": _run_matmul,
    "pairwise_matmul": _run_pairwise_matmul,
    "find_column_order": _run_column_order,
    "lu_factor": _run_lu_factor,
    "solve_triangular": _run_solve_triangular,
    "qr": _run_qr,
    "eigh": _run_eigh,
    "svd": _run_svd,
}


def bind_kernel_operator(name: str, **options: object) -> Callable[..., Any]:
    """Return a call of an operator whose results are valid for the kernel `name`."""
    match name, options:
        case "cholesky", _:
            options = {"rtol": 0, "on_error": "nan"}
        case "solve_triangular", _:
            options |= {"on_error": "nan"}
        case "eigh", {"vectors": vectors}:
            name, options = "eigh" if vectors else "eigvalsh", {}
        case "svd", {"mode": "values"}:
            name, options = "svdvals", {}
        case "svd", {"mode": mode}:
            options = {"full_matrices": mode == "complete"}
    return partial(functions_by_name[name], **options)
