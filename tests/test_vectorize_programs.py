"""Generated programs, against a plain loop over their items and against finite differences."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import assert_gradients_match, compare_with_loop, vectorize_like
from support import LIBRARIES

import anyops


def assign_row(a, b):
    c = a * 1
    c[-1] = b[:, 0]
    c[::2] += b[0]
    return c


def factor(a, b):
    return anyops.cholesky(a @ a.T + np.eye(len(a)))


def scan_rows(a, b):
    def step(carry, row):
        return (carry[1], np.sin(carry[0].T + row) * b), carry[0] @ row

    (first, second), ys = anyops.scan(step, (a, b), a, reverse=True)
    return first + ys * second


def iterate(a, b):
    return anyops.while_loop(
        lambda c: (c * c).mean() > 0.2, lambda c: c.T * np.cos(b) / 2, a, max_iterations=3
    )


# Each maps two square matrices to another.
STEPS = [
    *(np.add, np.subtract, np.multiply, np.matmul, assign_row, factor, scan_rows, iterate),
    lambda a, b: a.T,
    lambda a, b: np.tril(a),
    lambda a, b: np.triu(a, 1) + np.diag(np.diag(b)),
    lambda a, b: np.tanh(a) / (1.5 + b * b),
    lambda a, b: np.where(a > 0.1234, a, b[::-1]),
    lambda a, b: np.where(a.sum() > 0.1234, 0.25, b),
    lambda a, b: a - b.mean(0) + b.sum(1, keepdims=True) / 7,
    lambda a, b: np.outer(a[0], b[:, -1]),
    lambda a, b: np.concatenate([a[1:], b[:1]]),
    lambda a, b: a.T.reshape(-1)[::-1].reshape(a.shape),
    lambda a, b: a[np.argsort(np.sin(np.arange(len(a)) + 9 * (b.sum() > 0.1234)))],
    lambda a, b: np.cumsum(a, axis=1) / 3,
    lambda a, b: anyops.cholesky_solve(factor(a, b), b),
    lambda a, b: np.linalg.solve(np.tanh(a) + 2 * len(a) * np.eye(len(a)), b),
    lambda a, b: anyops.jacobian(lambda x: np.sin(b @ x) * x)(a[0]),
]


@settings(max_examples=25)
@given(
    steps=st.lists(
        st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 9), st.integers(0, 9)),
        min_size=2,
        max_size=6,
    ),
    size=st.sampled_from([3, 1, 2, 5, 9, 17]),
    count=st.sampled_from([11, 1, 2, 16]),
    library=st.sampled_from(["strict", "torch", "dask"]),
)
def test_generated_program(steps, size, count, library):
    rng = np.random.default_rng(size)
    captured, *arrays = (
        rng.normal(size=(*batch, size, size)) / size**0.5 for batch in [(), (count,), (count,)]
    )

    def run_steps(a, b):
        values = [a.__array_namespace__().asarray(captured), a, b]
        for step, first, second in steps:
            values.append(
                STEPS[step](values[-1 - first % len(values)], values[second % len(values)])
            )
        return values[-1], values[-2], sum(x.trace() for x in values)

    compare_with_loop(run_steps, arrays, LIBRARIES["numpy"], LIBRARIES[library], tolerance=1e-7)
    assert_gradients_match(vectorize_like(run_steps, arrays), [arrays[0], arrays[1][0]])
