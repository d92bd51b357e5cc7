"""Batched matrix operators for any Array API library."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from anyops.calls import lifting as _lifting  # noqa: F401 (registers itself for torch.compile)
from anyops.calls.declaration import declarations as _declarations
from anyops.calls.gradients import vjp
from anyops.calls.inference import infer
from anyops.calls.vectorize import jacobian, vectorize
from anyops.core.errors import NotPositiveDefiniteError, SingularMatrixError
from anyops.core.shapes import Spec
from anyops.ops.cholesky import cholesky
from anyops.ops.cholesky_solve import cholesky_inverse, cholesky_logdet, cholesky_solve
from anyops.ops.cholesky_update import cholesky_update
from anyops.ops.det import det
from anyops.ops.eigh import eigh, eigvalsh
from anyops.ops.hermitian_functions import hermitian_log, hermitian_power
from anyops.ops.indices import tril_indices, triu_indices
from anyops.ops.jitter import cholesky_jitter
from anyops.ops.logical import logical_and, logical_not, logical_or, logical_xor
from anyops.ops.lstsq import lstsq
from anyops.ops.lu import lu_factor, lu_solve
from anyops.ops.lu_unpack import lu_unpack, lu_unpack_grad
from anyops.ops.matrix_exp import matrix_exp
from anyops.ops.products import fusion_squared_mat_sub, matmul
from anyops.ops.qr import qr
from anyops.ops.singular_functions import matrix_rank, pinv, polar
from anyops.ops.solve import inv, slogdet, solve
from anyops.ops.svd import svd, svdvals
from anyops.ops.triangular import solve_triangular
from anyops.portable.backend import Backend
from anyops.registry.lookup import register_backend
from anyops.registry.operands import backend_for
from anyops.tracing.control_flow import scan, while_loop

operators: Mapping[str, Callable[..., Any]] = MappingProxyType(
    dict(sorted((function.__name__, function) for function in _declarations))
)
"""Each operator's function, by name."""

__all__ = [
    "Backend",
    "NotPositiveDefiniteError",
    "SingularMatrixError",
    "Spec",
    "backend_for",
    "cholesky",
    "cholesky_inverse",
    "cholesky_jitter",
    "cholesky_logdet",
    "cholesky_solve",
    "cholesky_update",
    "det",
    "eigh",
    "eigvalsh",
    "fusion_squared_mat_sub",
    "hermitian_log",
    "hermitian_power",
    "infer",
    "inv",
    "jacobian",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "lu_unpack",
    "lu_unpack_grad",
    "matmul",
    "matrix_exp",
    "matrix_rank",
    "operators",
    "pinv",
    "polar",
    "qr",
    "register_backend",
    "scan",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tril_indices",
    "triu_indices",
    "vectorize",
    "vjp",
    "while_loop",
]
