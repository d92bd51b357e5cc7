"""The `linalg` extension, which also serves `numpy.linalg`."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from anyops.core.declaration import functions_by_name
from anyops.tracing.capture import memoize
from anyops.tracing.functions import manipulation, products
from anyops.tracing.functions.conversion import astype, broadcast_to, to_tracer
from anyops.tracing.functions.creation import eye
from anyops.tracing.functions.elementwise import FUNCTIONS
from anyops.tracing.functions.manipulation import Axis
from anyops.tracing.functions.reductions import compute_squared_modulus
from anyops.tracing.tracer import Tracer, UnsupportedNameError

_OPERATORS = (
    *("cholesky", "det", "eigh", "eigvalsh", "inv", "matrix_rank", "pinv", "qr", "slogdet"),
    *("solve", "svd", "svdvals"),
)
"""The functions that are the anyops operator of the same name, if there is one."""

cross, matmul, outer = products.cross, products.matmul, products.outer
tensordot, vecdot = products.tensordot, products.vecdot
matrix_transpose, multi_dot = manipulation.matrix_transpose, partial(reduce, products.matmul)


def _find_operator(name: str) -> Callable[..., Any]:
    if name not in _OPERATORS or name not in functions_by_name:
        available = ", ".join(x for x in _OPERATORS if x in functions_by_name)
        advice = f"Use one of {available}, or call it outside the function"
        raise UnsupportedNameError(f"linalg.{name}", advice)
    return functions_by_name[name]


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    return _find_operator(name)


def _decompose_singular(
    x: Tracer, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if compute_uv:
        return _find_operator("svd")(x, full_matrices=full_matrices)
    return _find_operator("svdvals")(x)


def _decompose_hermitian(name: str, x: Tracer, UPLO: str = "L") -> Any:
    return _find_operator(name)(x, upper=UPLO.upper() == "U")


def _decompose_orthogonal(x: Tracer, mode: str = "reduced") -> Any:
    result = _find_operator("qr")(x, mode=mode)
    return result.R if mode == "r" else result


def _compute_pseudoinverse(x: Tracer, rcond: float | None = None, *, rtol: object = None) -> Any:
    return _find_operator("pinv")(x, rtol=rtol if rcond is None else rcond)


NUMPY_FORMS: dict[str, Callable[..., Any]] = {
    "eigh": partial(_decompose_hermitian, "eigh"),
    "eigvalsh": partial(_decompose_hermitian, "eigvalsh"),
    "matrix_rank": lambda x, **options: _find_operator("matrix_rank")(x, **options).astype(int),
    "pinv": _compute_pseudoinverse,
    "qr": _decompose_orthogonal,
    "svd": _decompose_singular,
}
"""The functions of `numpy.linalg` whose arguments or results differ from the operator's."""


def diagonal(x: Tracer, /, *, offset: int = 0) -> Any:
    return manipulation.diagonal(x, offset, -2, -1)


def trace(x: Tracer, /, *, offset: int = 0, dtype: object = None) -> Any:
    return products.trace(x, offset, -2, -1, dtype)


def matrix_power(x: Tracer, n: int, /) -> Any:
    x = to_tracer(x)
    if n < 0:
        return matrix_power(_find_operator("inv")(x), -n)
    if n < 2:
        return (x if n else broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape)).copy()
    half = matrix_power(x @ x, n // 2)
    return half @ x if n % 2 else half


@memoize(1)
def vector_norm(x: Tracer, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2) -> Any:
    x = astype(x, np.result_type(x.dtype, 1.0))
    if ord == 2:
        return FUNCTIONS["sqrt"](compute_squared_modulus(x).sum(axis, keepdims=keepdims))
    if math.isinf(ord):
        return (abs(x).max if ord > 0 else abs(x).min)(axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).sum(axis, x.real.dtype, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def matrix_norm(x: Tracer, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        values = _find_operator("svdvals")(x)
    elif ord in (1, -1, math.inf, -math.inf):
        values = vector_norm(x, axis=-1 if math.isinf(ord) else -2, ord=1)
    else:
        raise ValueError(f'ord must be "fro", "nuc", ±1, ±2 or ±inf, got {ord!r}')
    result = (values.sum if ord == "nuc" else values.max if ord > 0 else values.min)(-1)
    return result[..., None, None] if keepdims else result


def norm(x: Tracer, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    x = to_tracer(x)
    axes = manipulation.normalize_axes(axis, x.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    result = matrix_norm(manipulation.moveaxis(x, axes, (-2, -1)), ord=ord)
    return manipulation.expand_dims(result, axes) if keepdims else result
