"""Each function that a vectorized function may use, compiled and replayed, against NumPy."""

import numpy as np
import pytest
import scipy.linalg
from array_api_compat import array_namespace
from programs import assert_gradients_match, compare_with_loop, vectorize_like
from support import LIBRARIES

import anyops

TABLE = np.arange(15.0).reshape(5, 3) ** 2


def make_positive(a):
    return a @ a.conj().T + 4 * np.eye(len(a))


def assign_slices(a, v, i):
    b = np.zeros_like(a)
    b[0], b[1:, ::2] = v, a[1:, 1::2]
    b[2] += v
    b[-1, -1] = 3
    return b


def assign_by_tracer(a, v, i):
    b, w = a.copy(), v * 2
    b[i] = v
    b[:, i - 4] *= 2
    b[i, 0] = 7
    w[w > 0] = 0
    b[[0, 1, 0], [1, 2, 1]] = v[:3]
    b[np.diag_indices(4)] += w
    return b


def write_through_views(a, v, i):
    b = a + 1
    first, second, *_ = b
    transposed, alias = b.T, b
    first += v
    second[1:] = 0
    alias *= 2
    return b, first, transposed


def factor_and_solve(a, v, i):
    lu, pivots = anyops.lu_factor(a)
    return anyops.lu_solve(lu, pivots, v), *anyops.lu_unpack(lu, pivots)


def run_nested_loops(a, v, i):
    def step(carry, row):
        total, _ = anyops.scan(lambda total, x: (total / 2 + x * carry[0], None), 0.0, row)
        return (total, carry[0], carry[2].T + a), total * row

    carry, ys = anyops.scan(step, (1.0, v[0], a), a, reverse=True)
    return *carry, ys


def iterate_until_small(a, v, i):
    return anyops.while_loop(
        lambda x: x @ x > 0.1, lambda x: np.tanh(a @ x) / 4 + x / 2, v, max_iterations=6
    )


@anyops.vectorize("(n),(n)->()")
def compute_distance(x, y):
    return np.sqrt(((x - y) ** 2).sum() + 1)


# Each takes a 4×4 matrix, a vector of 4, and an integer from 0 to 3.
DIFFERENTIABLE = {
    "arithmetic": lambda a, v, i: (a + v, 1 - a * v[:, None], -a / 3, 2 / (v**2 + 1), abs(+v)),
    "powers": lambda a, v, i: (v**3, v**4, abs(v) ** 0.5, v**-2, 2**v, abs(v) ** v[0], v**0),
    "exponentials": lambda a, v, i: (np.exp(v), np.expm1(v), np.logaddexp(v, a), np.exp2(v)),
    "logarithms": lambda a, v, i: [f(abs(v)) for f in (np.log, np.log1p, np.log2, np.log10)],
    "trigonometry": lambda a, v, i: [f(v) for f in (np.sin, np.cos, np.tan, np.arctan, np.deg2rad)],
    "inverses": lambda a, v, i: [f(v / 5) for f in (np.arcsin, np.arccos, np.arctanh, np.arcsinh)],
    "hyperbolic": lambda a, v, i: (np.sinh(v), np.cosh(v), np.tanh(v), np.arccosh(v * v + 2)),
    "two operands": lambda a, v, i: [f(a, v) for f in (np.arctan2, np.hypot, np.copysign, np.mod)],
    "steps": lambda a, v, i: (a // v, np.floor(v), np.round(v, 1), np.sign(v), np.reciprocal(v)),
    "selection": lambda a, v, i: (np.where(a > v, a, 0), np.maximum(a, v), np.clip(v, -0.5, a[0])),
    "products": lambda a, v, i: (a @ a.T, v @ a, a @ v, v @ v, np.dot(a, v), np.outer(v, a[0])),
    "tensors": lambda a, v, i: (np.kron(a[:2], v), np.tensordot(a, a), np.cross(v[:3], a[:, 1:])),
    "einsum": lambda a, v, i: (np.einsum("i,ij,j", v, a, v), np.einsum("ii,j->ji", a, v)),
    "stacked": lambda a, v, i: (a.reshape(2, 2, 4) @ a, np.vecdot(a, v), a.reshape(4, 1, 4) @ v),
    "reductions": lambda a, v, i: (a.sum(), a.prod(0), a.max(1), np.min(a), a.mean(-1), v.var()),
    "statistics": lambda a, v, i: (a.std(0, ddof=1), np.average(a, 1, v * v), np.trace(a, 1)),
    "cumulative": lambda a, v, i: (a.cumsum(1), np.cumprod(v), np.diff(a, axis=0, prepend=0)),
    "order": lambda a, v, i: (np.sort(a, 0), np.median(a), np.median(a[:3], 0), v[v.argmax()]),
    "norms": lambda a, v, i: [np.linalg.norm(x, p) for x in (a, v) for p in (None, 1, np.inf)],
    "indices": lambda a, v, i: (a[1], a[::-1, 1:], a[None, ..., -1], v[3:0:-2], a[2, 3], v[:0]),
    "traced indices": lambda a, v, i: (a[i], a[:, -i], a[i, 3 - i], a[None, 1:, i]),
    "index arrays": lambda a, v, i: (a[np.triu_indices(4)], a[:, [2, 2]], v[np.argsort(a[0])]),
    "take": lambda a, v, i: (
        array_namespace(v).take(TABLE, i, axis=0) * v[0],
        np.take(a, i),
        v[TABLE[1:, 0] > 9],
    ),
    "joins": lambda a, v, i: (np.vstack([a, v]), np.stack([v, v * 2], 1), np.hstack([v, 1, v[0]])),
    "blocks": lambda a, v, i: (np.block([[a, a.T], [np.eye(4), -a]]), *np.split(v, [1])),
    "shapes": lambda a, v, i: (a.T.ravel(), a.reshape(2, -1), np.tile(v, (2, 2)), v.repeat(2)),
    "moves": lambda a, v, i: (np.roll(a, 1, 1), np.roll(a, -3), np.flip(a), *np.meshgrid(v, v[1:])),
    "triangles": lambda a, v, i: (np.tril(a), np.triu(a[:3], 1), np.diag(v), np.diag(a, -1)),
    "diagonals": lambda a, v, i: (np.diag(v, 1), np.diag(v, -2), a.reshape(2, 2, 4).diagonal()),
    "constants": lambda a, v, i: (TABLE, 2.5, np.ones_like(a), np.full_like(v, v[0]), a, a),
    "linalg": lambda a, v, i: (np.linalg.solve(a, v), np.linalg.inv(a), *np.linalg.slogdet(a)),
    "matrix powers": lambda a, v, i: [np.linalg.matrix_power(a, n) for n in (0, 3, -2)],
    "cholesky": lambda a, v, i: (
        factor := anyops.cholesky(make_positive(a)),
        anyops.cholesky_solve(factor, v),
        anyops.cholesky_inverse(factor),
        anyops.cholesky_logdet(factor),
        anyops.solve_triangular(factor, a, upper=False),
        anyops.cholesky_jitter(make_positive(a), upper=True).factor,
    ),
    "spectra": lambda a, v, i: (
        np.linalg.eigh(a + a.T).eigenvalues,
        np.linalg.norm(a, 2),
        np.linalg.pinv(a[:3]),
    ),
    "matrix functions": lambda a, v, i: (
        anyops.hermitian_power(make_positive(a), exponent=0.5),
        anyops.matrix_exp(a[:2, :2]),
        anyops.polar(a[:3, :3]).U,
    ),
    "leading axes": lambda a, v, i: (
        anyops.solve(a.reshape(4, 2, 2), v[:2]),
        anyops.matmul(a.reshape(2, 1, 2, 4), TABLE[:4]),
        anyops.fusion_squared_mat_sub(a, a.T),
    ),
    "nested": lambda a, v, i: (compute_distance(a[:, None], a), compute_distance(v, a[0])),
    "jacobian": lambda a, v, i: (
        anyops.jacobian(lambda x: np.sin(a @ x) * x[0])(v),
        anyops.jacobian(lambda b: anyops.solve(b, v))(a),
    ),
    "complex": lambda a, v, i: (
        abs(z := anyops.solve(a + 1j * a.T, np.exp(1j * v))),
        (z * z.conj()[::-1]).imag,
        np.sign(z).real,
        np.linalg.norm(z),
    ),
    **{
        function.__name__: function
        for function in (
            *(assign_slices, assign_by_tracer, write_through_views, factor_and_solve),
            *(run_nested_loops, iterate_until_small),
        )
    },
}

DISCRETE = {
    "comparisons": lambda a, v, i: (a < v, (a >= 0) & (v != 0) | ~(a == v), (v > 0) ^ True),
    "logic": lambda a, v, i: (
        np.logical_xor(a > 0, i),
        anyops.logical_and(a > 0, i),
        (a > 1).any(0),
    ),
    "integers": lambda a, v, i: (i // -2, i % 3, i << 2, ~i >> 1, i / 2, i**2, 7 & i, -i * v),
    "casts": lambda a, v, i: (
        (9 * v).astype("int32"),
        (a > 0).sum(),
        (a > 0) @ (v > 0),
        (v > 0) + 1,
    ),
    "predicates": lambda a, v, i: (
        np.isnan(np.log(v)),
        np.isfinite(i),
        np.isinf(v / 0),
        np.signbit(v),
    ),
    "searches": lambda a, v, i: (
        a.argmin(0),
        np.argmax(np.log(a)),
        np.searchsorted(TABLE[0], 4 * v),
    ),
    "ties": lambda a, v, i: np.argsort(np.sqrt(np.round(a)).ravel()[:13], stable=True),
    "missing": lambda a, v, i: (np.nansum(s := np.sqrt(a)), np.fmax(s, v), np.nan_to_num(s)),
    "numpy.linalg": lambda a, v, i: (
        np.linalg.svd(a[:2], compute_uv=False),
        np.linalg.eigvalsh(a[:2, :2], "U"),
        np.linalg.matrix_rank(np.outer(v[:2], v[:2])),
    ),
    "creation": lambda a, v, i: (
        (xp := array_namespace(a)).eye(3, 4, k=1),
        xp.arange(4) + xp.arange(1, 9, 2),
        xp.linspace(0, v[0], 5),
        xp.asarray([[v[0], 1], [0, i]]),
        xp.zeros((2,), dtype=xp.int32),
    ),
}


def make_operands(count, dtype="float64"):
    rng = np.random.default_rng(count)
    a, v = rng.normal(size=(count, 4, 4)) + 2 * np.eye(4), rng.normal(size=(count, 4))
    return a.astype(dtype), v.astype(dtype), rng.integers(4, size=count)


@pytest.mark.parametrize("name", DIFFERENTIABLE | DISCRETE)
def test_results(name):
    function = (DIFFERENTIABLE | DISCRETE)[name]
    compare_with_loop(function, make_operands(11), LIBRARIES["numpy"], LIBRARIES["strict"])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name):
    operands = make_operands(9)
    assert_gradients_match(vectorize_like(DIFFERENTIABLE[name], operands), operands)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_jacobians(name):
    a, v, i = (x[0] for x in make_operands(1))
    direction = np.random.default_rng(0).normal(size=(5, 4))

    def move(t):
        return tuple(
            DIFFERENTIABLE[name](a + t * direction[:4], v + t * direction[4], i + 0 * (t > 9))
        )

    expected = [(np.asarray(x) - y) / 2e-6 for x, y in zip(move(1e-6), move(-1e-6), strict=True)]
    for actual, own in zip(anyops.jacobian(move)(0.0), expected, strict=True):
        np.testing.assert_allclose(actual, own, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "int32", "uint64", "float16", "float32"]
)
def test_dtypes_follow_numpy(dtype):
    def compute(x):
        return x + x, x * 3, x > 300, x / 2, x.sum(), x.max(), x.mean(), np.sqrt(x), np.sort(x)

    x = np.random.default_rng(0).integers(120, size=(9, 5)).astype(dtype)
    compare_with_loop(compute, [x], LIBRARIES["numpy"], tolerance=1e-3)


@pytest.mark.parametrize(("count", "size"), [(1, 20), (3, 70), (2, 200)])
def test_larger_items(count, size):
    def compute(a, v):
        factor = anyops.cholesky(make_positive(a))
        x = anyops.scan(lambda x, row: (np.sin(x + row), x @ row), v, a / size)
        return anyops.cholesky_solve(factor, v), *x, np.sort(v)[::2], a[np.argmin(v)], a.T.ravel()

    rng = np.random.default_rng(0)
    operands = rng.normal(size=(count, size, size)), rng.normal(size=(count, size))
    compare_with_loop(compute, operands, LIBRARIES["numpy"], tolerance=1e-9)
    assert_gradients_match(vectorize_like(compute, operands), [operands[0], operands[1][0]])


def test_jacobian_of_jacobian():
    def compute_logdet(x):
        return anyops.cholesky_logdet(anyops.cholesky(scipy.linalg.hilbert(3) + np.diag(x)))

    x = np.array([1.0, 2.0, 3.0])
    expected = -(np.linalg.inv(scipy.linalg.hilbert(3) + np.diag(x)) ** 2)
    np.testing.assert_allclose(anyops.jacobian(anyops.jacobian(compute_logdet))(x), expected)
