"""Parallel Numba loops, which allocate nothing for an item and call no LAPACK routine."""

import numba
import numpy as np

_BLOCK_LENGTH = 256

compile_inline = numba.njit(fastmath=True, error_model="numpy", inline="always")
compile_parallel = numba.njit(fastmath=True, error_model="numpy", parallel=True)


@compile_inline
def multiply_transposed(out, a, b):
    """Compute `out = a @ b.T`, with both operands read along their rows."""
    for i in range(a.shape[0]):
        for j in range(b.shape[0]):
            total = a[i, 0] * b[j, 0]
            for p in range(1, a.shape[1]):
                total += a[i, p] * b[j, p]
            out[i, j] = total


@compile_inline
def factor_in_place(a):
    """Cholesky's factorization, with the reciprocals on the diagonal."""
    for i in range(len(a)):
        for j in range(i + 1):
            total = a[i, j]
            for p in range(j):
                total -= a[i, p] * a[j, p]
            a[i, j] = total * a[j, j] if j < i else np.float32(1) / np.sqrt(total)


@compile_inline
def substitute_rows(factor, rows):
    """Replace each row `x` by the solution `y` of `factor @ y = x`."""
    for row in range(len(rows)):
        for i in range(len(factor)):
            total = rows[row, i]
            for p in range(i):
                total -= factor[i, p] * rows[row, p]
            rows[row, i] = total * factor[i, i]


@compile_parallel
def update_tracks(xs, ps, zs, rs, f, h, q):
    (count, n), m, dtype = xs.shape, len(h), xs.dtype
    new_xs, new_ps = np.empty_like(xs), np.empty_like(ps)
    for block in numba.prange(-(-count // _BLOCK_LENGTH)):
        product, p = np.empty((n, n), dtype), np.empty((n, n), dtype)
        projected, s = np.empty((m, n), dtype), np.empty((m, m), dtype)
        rows = np.empty((n + 1, m), dtype)
        for item in range(block * _BLOCK_LENGTH, min((block + 1) * _BLOCK_LENGTH, count)):
            multiply_transposed(product, f, ps[item])
            multiply_transposed(p, product, f)
            for i in range(n):
                total = f[i, 0] * xs[item, 0]
                for j in range(1, n):
                    total += f[i, j] * xs[item, j]
                new_xs[item, i] = total
                for j in range(n):
                    p[i, j] += q[i, j]
            multiply_transposed(projected, h, p)
            multiply_transposed(s, projected, h)
            for i in range(m):
                error = zs[item, i]
                for j in range(n):
                    error -= h[i, j] * new_xs[item, j]
                    rows[j, i] = projected[i, j]
                rows[n, i] = error
                for j in range(i + 1):
                    s[i, j] += rs[item, i, j]
            factor_in_place(s)
            substitute_rows(s, rows)
            for i in range(n):
                for k in range(m):
                    new_xs[item, i] += rows[i, k] * rows[n, k]
                for j in range(i + 1):
                    total = p[i, j]
                    for k in range(m):
                        total -= rows[i, k] * rows[j, k]
                    new_ps[item, i, j] = new_ps[item, j, i] = total
    return new_xs, new_ps


@compile_parallel
def krige_targets(points, values, targets, parameters):
    (count, k), dtype = values.shape, values.dtype
    rate, nugget = parameters[0], parameters[1]
    means, variances = np.zeros(count, dtype), np.ones(count, dtype)
    for block in numba.prange(-(-count // _BLOCK_LENGTH)):
        covariance, rows = np.empty((k, k), dtype), np.empty((2, k), dtype)
        for item in range(block * _BLOCK_LENGTH, min((block + 1) * _BLOCK_LENGTH, count)):
            for i in range(k):
                x, y = points[item, i, 0], points[item, i, 1]
                for j in range(i):
                    dx, dy = x - points[item, j, 0], y - points[item, j, 1]
                    covariance[i, j] = np.exp(np.sqrt(dx * dx + dy * dy) * rate)
                covariance[i, i] = 1 + nugget
                dx, dy = x - targets[item, 0], y - targets[item, 1]
                rows[0, i], rows[1, i] = np.exp(np.sqrt(dx * dx + dy * dy) * rate), values[item, i]
            factor_in_place(covariance)
            substitute_rows(covariance, rows)
            for i in range(k):
                means[item] += rows[0, i] * rows[1, i]
                variances[item] -= rows[0, i] * rows[0, i]
    return means, variances
