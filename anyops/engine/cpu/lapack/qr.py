"""LAPACK's QR factorizations, for stacks that no compiled kernel takes."""

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.region import Region
from anyops.engine.cpu import threads
from anyops.engine.cpu.lapack.bindings import INFO, call_routine
from anyops.engine.cpu.lapack.large import allocate_stack, copy_matrix, map_matrices
from anyops.engine.cpu.masks import get_region_mask
from anyops.engine.cpu.memory import allocate, is_transposed

_MAX_GUFUNC_ENTRY_COUNT = 2500
"""Up to this size, the loop inside NumPy is faster than a Python loop over the matrices."""
_MAX_NARROW_WIDTH, _MAX_NARROW_BYTES = 32, 8 << 20
"""For few columns that stay in the cache, vector operations are faster than matrix products."""
BLOCK_SIZE = 32
_BLOCK_BYTES = 256 << 10


def _geqrf(x: HostArray) -> HostArray:
    taus, workspace = np.empty((2, x.shape[1]), x.dtype)
    call_routine("geqrf", x.dtype, *x.shape, x, taus, workspace, workspace.size, INFO)
    return taus


def _orgqr(q: HostArray, taus: HostArray) -> None:
    name, workspace = "ungqr" if q.dtype.kind == "c" else "orgqr", np.empty_like(taus)
    call_routine(name, q.dtype, *q.shape, len(taus), q, taus, workspace, workspace.size, INFO)


def geqrt(x: HostArray) -> HostArray:
    """Factor a column-major matrix in place, and return the `T` of each block of reflectors.

    The recursive panels of `geqrt` use matrix products where `geqrf` has vector operations.
    """
    (m, n), k = x.shape, min(x.shape)
    block_size = min(BLOCK_SIZE * (1 + (k >= 512)), k)
    t, workspace = np.empty((block_size, k), x.dtype, "F"), np.empty(block_size * n, x.dtype)
    call_routine("geqrt", x.dtype, m, n, block_size, x, t, workspace, INFO)
    return t


def _form_q(q: HostArray, t: HostArray) -> None:
    """Overwrite the reflectors in the leading columns of `q` with the columns of their product.

    A block of reflectors is `I - V T Vᴴ`. `orgqr` would apply those of a block one at a time.
    """
    (m, width), (block_size, k), dtype = q.shape, t.shape, q.dtype
    workspace = np.empty((width, block_size), dtype, "F")
    q[:, k:] = np.eye(width - k, m, k, dtype).T
    for start in reversed(range(0, k, block_size)):
        stop = min(start + block_size, k)
        size, v, right = stop - start, q[start:, start:stop], q[start:, stop:]
        factor, identity = t[:size, start:stop], np.eye(size, dtype=dtype)
        if right.size:
            flags = b"L", b"N", b"F", b"C"
            call_routine("larfb", dtype, *flags, *right.shape, size, v, factor, right, workspace)
        np.copyto(v[:size], identity, where=get_region_mask((size, size), Region.UPPER))
        weights = v[:size].conj().copy().T
        call_routine("trmm", dtype, b"L", b"U", b"N", b"N", size, size, 1.0, factor, weights)
        call_routine("trmm", dtype, b"R", b"U", b"N", b"N", *v.shape, -1.0, weights, v)
        v[:size] += identity
        q[:start, start:stop] = 0


def factor_qr(x: HostArray, mode: str) -> tuple[HostArray | None, HostArray]:
    *batch, m, n = x.shape
    if m * n <= _MAX_GUFUNC_ENTRY_COUNT:
        if mode == "r":
            return None, np.linalg.qr(x, "r")
        return np.linalg.qr(x, "complete" if mode == "complete" else "reduced")
    k, dtype = min(m, n), x.dtype
    height = m if mode == "complete" else k
    is_narrow = max(height, n) <= _MAX_NARROW_WIDTH and m * n * x.itemsize <= _MAX_NARROW_BYTES

    def factor_matrix(matrix: HostArray, r: HostArray, q: HostArray) -> None:
        packed = q[:, :n] if q.shape[1] >= n else np.empty((m, n), dtype, "F")
        copy_matrix(packed, matrix)
        coefficients = (_geqrf if is_narrow else geqrt)(packed)
        r.T[...] = np.tril(packed[:height].T)
        if mode != "r":
            if height < n:
                q[...] = packed[:, :k]
            (_orgqr if is_narrow else _form_q)(q, coefficients)

    r = allocate_stack((*batch, height, n), dtype, transposed=True)
    q = allocate_stack((*batch, m, 0 if mode == "r" else height), dtype, transposed=True)
    map_matrices(tuple(batch), m * n * (2 * k + 40), factor_matrix, x, r, q)
    return None if mode == "r" else q, r


def find_column_order(x: HostArray) -> HostArray:
    """Return the 0-based order in which `geqp3` takes the columns of each matrix."""
    (*batch, m, n), dtype = x.shape, x.dtype

    def factor_matrix(matrix: HostArray, order: HostArray) -> None:
        taus, workspace = np.empty(min(m, n), dtype), np.empty((n + 1) * (BLOCK_SIZE + 2), dtype)
        real_workspace = [np.empty(2 * n, matrix.real.dtype)] if dtype.kind == "c" else []
        arguments = m, n, matrix.copy("F"), order, taus, workspace, workspace.size
        call_routine("geqp3", dtype, *arguments, *real_workspace, INFO)

    orders = np.zeros((*batch, n), np.int32)
    map_matrices(tuple(batch), m * n * (min(m, n) + 40), factor_matrix, x, orders)
    return orders - 1


def project_onto_basis(basis: HostArray, b: HostArray) -> tuple[HostArray, HostArray]:
    """`Backend.project_onto_basis` for one basis, in blocks of columns that stay in the cache."""
    (m, k), batch = basis.shape[-2:], np.broadcast_shapes(basis.shape[:-2], b.shape[:-2])
    basis, columns = basis.reshape(m, k), np.moveaxis(b, -2, 0).reshape(m, -1)
    count, conjugate = columns.shape[1], basis.conj() if b.dtype.kind == "c" else basis
    coordinates, squares = allocate((k, count), b.dtype), np.empty(count, b.real.dtype)

    @np.errstate(all="ignore")
    def project_columns(column_slice: slice) -> None:
        block = columns[:, column_slice]
        product = np.matmul(conjugate.T, block, out=coordinates[:, column_slice])
        errors = np.matmul(basis, product, order="F" if is_transposed(block) else "C")
        errors -= block
        parts = (errors.real, errors.imag) if b.dtype.kind == "c" else (errors,)
        squares[column_slice] = sum(np.einsum("ij,ij->j", part, part) for part in parts)

    max_length = max(_BLOCK_BYTES // (m * b.itemsize), min(k, 256), 16)
    slices = threads.split_batch(count, m * (k + 10) / 10, max_length=max_length)
    threads.map_slices(project_columns, slices, uses_blas=len(slices) > 1)
    return (
        np.moveaxis(coordinates.reshape(k, *batch, b.shape[-1]), 0, -2),
        squares.reshape(*batch, 1, b.shape[-1]),
    )
