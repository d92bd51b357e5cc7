"""The benchmark suites. Sizes are drawn from the seed, which prevents tuning to fixed sizes."""

from collections.abc import Callable, Iterator
from itertools import cycle, product

import numpy as np

from benchmarks.spectra import OPERATORS as SPECTRAL_OPERATORS
from benchmarks.workloads import Case, make_stack_case

REAL, COMPLEX = ("float32", "float64"), ("complex64", "complex128")
SOLVES = ("solve", "lu_solve", "cholesky_solve", "solve_triangular")
MAIN_OPERATORS = (
    "cholesky",
    "lu_factor",
    "lu_unpack",
    *SOLVES,
    "inv",
    "cholesky_inverse",
    "slogdet",
)
MINOR_OPERATORS = ("cholesky_jitter", "cholesky_logdet", "lu_unpack_grad")
MATRIX_OPERATORS = (
    *MAIN_OPERATORS,
    *MINOR_OPERATORS,
    *SPECTRAL_OPERATORS,
    "matmul",
    "qr",
    "lstsq",
    "det",
    "cholesky_update",
)

Cases = Iterator[Case]
SizeSampler = Callable[[int, int], int]


def generate_cholesky_cases(draw_size: SizeSampler) -> Cases:
    """`cholesky` on 30 MB stacks from n = 2 to 512, and on one matrix of 2,000."""
    sizes = [
        2,
        draw_size(3, 3),
        4,
        draw_size(5, 7),
        8,
        draw_size(9, 15),
        16,
        draw_size(17, 31),
        32,
        draw_size(33, 63),
        64,
    ]
    sizes += [draw_size(65, 127), 128, draw_size(129, 255), 256, draw_size(257, 511), 512]
    for dtype in REAL:
        yield from (make_stack_case("cholesky", n, dtype) for n in sizes)
        yield Case("cholesky", 2000, dtype=dtype)


def generate_stack_cases(draw_size: SizeSampler) -> Cases:
    """Real 30 MB stacks with n ≤ 64."""
    for op, dtype, bounds in product(MAIN_OPERATORS, REAL, [(3, 8), (9, 24), (25, 64)]):
        yield make_stack_case(op, draw_size(*bounds), dtype)


def generate_complex_stack_cases(draw_size: SizeSampler) -> Cases:
    """Complex 30 MB stacks with n ≤ 32."""
    for op, (dtype, bounds) in product(
        MAIN_OPERATORS, zip(COMPLEX * 2, [(3, 8), (9, 32), (9, 32), (3, 8)], strict=True)
    ):
        yield make_stack_case(op, draw_size(*bounds), dtype)


def generate_medium_cases(draw_size: SizeSampler) -> Cases:
    """30 MB stacks with 64 < n ≤ 512."""
    dtypes = cycle(REAL)
    for op, bounds in product(MAIN_OPERATORS, [(65, 128), (129, 256), (257, 512)]):
        yield make_stack_case(op, draw_size(*bounds), next(dtypes))


def generate_layout_cases(draw_size: SizeSampler) -> Cases:
    """Transposed stacks, one matrix against a stack, several right-hand sides, minor operators."""
    dtypes = cycle(REAL)
    for op in MAIN_OPERATORS:
        yield make_stack_case(op, draw_size(3, 40), next(dtypes), layout="transposed")
    for op in SOLVES:
        yield make_stack_case(op, draw_size(3, 40), next(dtypes), layout="broadcast")
        yield make_stack_case(op, (n := draw_size(3, 40)), next(dtypes), columns=n)
        next(dtypes)
    for op, bounds in product(MINOR_OPERATORS, [(3, 8), (9, 64)]):
        yield make_stack_case(op, draw_size(*bounds), next(dtypes))


def generate_product_cases(draw_size: SizeSampler) -> Cases:
    """`matmul` with n ≤ 8, and the squared product with many rows."""
    for dtype, layout, bounds in product(REAL, ("contiguous", "broadcast"), [(2, 4), (5, 8)]):
        yield make_stack_case("matmul", draw_size(*bounds), dtype, layout=layout)
    yield from (make_stack_case("matmul", draw_size(2, 8), dtype) for dtype in COMPLEX)
    for dtype, inner, columns in product(REAL, [(8, 64), (65, 256)], [(1, 8), (9, 32)]):
        n = draw_size(*inner)
        rows = int(60e6 / (n * np.dtype(dtype).itemsize))
        yield Case("fusion_squared_mat_sub", n, rows, dtype, columns=draw_size(*columns))


def generate_index_cases(draw_size: SizeSampler) -> Cases:
    """Triangle indices from 2,000 rows."""
    for op, bounds in product(("triu_indices", "tril_indices"), [(2000, 2010), (3000, 5000)]):
        yield Case(op, draw_size(*bounds), dtype="int64")


def generate_bounded_cases(draw_size: SizeSampler) -> Cases:
    """BLAS-bound or memory-bound: one large matrix, large products and logical operators."""
    for op in (*MAIN_OPERATORS, "matmul"):
        yield Case(op, draw_size(1500, 2100), columns=draw_size(100, 300) if op in SOLVES else 1)
    yield make_stack_case("matmul", draw_size(30, 200), "float32")
    for name, dtype in ("and", "bool"), ("or", "float32"), ("xor", "int64"), ("not", "bool"):
        yield Case(f"logical_{name}", draw_size(3000, 5000), dtype=dtype)


def generate_gradient_cases(draw_size: SizeSampler) -> Cases:
    """Forward and backward together, on 8 MB stacks."""
    dtypes = cycle(REAL)
    for op, bounds in product((*MAIN_OPERATORS, *MINOR_OPERATORS, "matmul"), [(3, 8), (9, 48)]):
        yield make_stack_case(op, draw_size(*bounds), next(dtypes), 8, gradient=True)
    yield Case(
        "fusion_squared_mat_sub",
        draw_size(30, 100),
        50_000,
        columns=draw_size(4, 16),
        gradient=True,
    )


def generate_tiny_cases(draw_size: SizeSampler) -> Cases:
    """One 4×4 matrix."""
    for op in (
        *MAIN_OPERATORS,
        *MINOR_OPERATORS,
        "matmul",
        "fusion_squared_mat_sub",
        "logical_and",
        "triu_indices",
    ):
        yield Case(op, 4)


def generate_intermediate_cases(draw_size: SizeSampler) -> Cases:
    """Intermediate sizes, on both sides of each dispatch threshold."""
    for op in "cholesky", "solve", "lu_factor", "cholesky_solve":
        for bounds in (3, 15), (16, 60), (100, 250), (260, 1000), (3000, 20_000):
            yield Case(op, 4, draw_size(*bounds))
        for bounds in (3, 7), (8, 15), (16, 100):
            yield Case(op, draw_size(25, 60), draw_size(*bounds))
        yield Case(op, draw_size(61, 200), draw_size(2, 7))
        for bounds in (9, 40), (41, 64), (65, 130), (131, 300), (301, 900):
            yield Case(op, draw_size(*bounds))
    for bounds in (9, 16), (17, 32), (33, 56), (57, 112), (113, 200):
        yield make_stack_case("matmul", draw_size(*bounds), "float64", 8)


def generate_huge_cases(draw_size: SizeSampler) -> Cases:
    """1 GB stacks."""
    yield from (
        make_stack_case(op, draw_size(5, 33), "float64", 1000) for op in ("cholesky", "solve")
    )


def generate_spectral_cases(draw_size: SizeSampler) -> Cases:
    """Eigenvalues, singular values and matrix functions, on 2 MB stacks and on one matrix."""
    dtypes = cycle(REAL)
    for op in SPECTRAL_OPERATORS:
        for bounds in (3, 8), (9, 16), (17, 32), (33, 64):
            yield make_stack_case(op, draw_size(*bounds), next(dtypes), 2)
        yield from (Case(op, draw_size(*bounds)) for bounds in [(3, 8), (100, 200)])
        next(dtypes)


def generate_large_spectral_cases(draw_size: SizeSampler) -> Cases:
    """The same operators on short stacks of larger matrices, and on tall ones."""
    dtypes = cycle(REAL)
    for op in SPECTRAL_OPERATORS:
        for counts, sizes in ((16, 32), (65, 180)), ((2, 7), (65, 250)):
            yield Case(op, draw_size(*sizes), draw_size(*counts), next(dtypes))
        next(dtypes)
    for op, count in product(("svd", "svdvals", "pinv"), (None, 40)):
        yield Case(op, draw_size(3, 20), count, next(dtypes), rows=draw_size(200, 5000))


def generate_least_squares_cases(draw_size: SizeSampler) -> Cases:
    """`qr`, `lstsq`, `det` and `cholesky_update` on 10 MB stacks, and on one matrix."""
    dtypes = cycle(REAL)
    for op, bounds in product(("qr", "det"), [(3, 8), (9, 16), (17, 32), (33, 64), (65, 200)]):
        yield make_stack_case(op, draw_size(*bounds), next(dtypes), 10)
    yield from (
        make_stack_case("cholesky_update", draw_size(*x), next(dtypes), 10)
        for x in [(16, 32), (33, 128)]
    )
    for layout in "contiguous", "weighted", "broadcast weighted", "broadcast":
        for m, n in (draw_size(8, 40), draw_size(2, 6)), (draw_size(41, 200), draw_size(7, 16)):
            count = 2_000_000 // (m * (1 if layout == "broadcast" else n))
            yield Case("lstsq", n, count, next(dtypes), layout, rows=m)
        next(dtypes)
    for op in "qr", "det", "cholesky_update", "lstsq":
        for n in 4, draw_size(500, 900):
            yield _make_case(op, n, None, "float64")


def _make_case(op: str, n: int, count: int | None, dtype: str) -> Case:
    return Case(op, n, count, dtype, rows=3 * n if op == "lstsq" else None)


def generate_small_batch_cases(draw_size: SizeSampler) -> Cases:
    """From 2 to 130 matrices with n ≤ 32."""
    dtypes = cycle((*REAL, "float64"))
    for op in MATRIX_OPERATORS:
        for sizes, counts in product([(3, 8), (9, 32)], [(2, 15), (16, 130)]):
            yield _make_case(op, draw_size(*sizes), draw_size(*counts), next(dtypes))


def generate_single_matrix_cases(draw_size: SizeSampler) -> Cases:
    """One matrix with 9 ≤ n ≤ 600."""
    dtypes = cycle((*REAL, "float64"))
    for op, bounds in product(MATRIX_OPERATORS, [(9, 32), (33, 100), (101, 250), (251, 600)]):
        yield _make_case(op, draw_size(*bounds), None, next(dtypes))


SUITES = {
    "cholesky": generate_cholesky_cases,
    "stacks": generate_stack_cases,
    "complex_stacks": generate_complex_stack_cases,
    "medium": generate_medium_cases,
    "layouts": generate_layout_cases,
    "products": generate_product_cases,
    "indices": generate_index_cases,
    "bounded": generate_bounded_cases,
    "gradients": generate_gradient_cases,
    "tiny": generate_tiny_cases,
    "between": generate_intermediate_cases,
    "huge": generate_huge_cases,
    "spectra": generate_spectral_cases,
    "large_spectra": generate_large_spectral_cases,
    "least_squares": generate_least_squares_cases,
    "small_batches": generate_small_batch_cases,
    "single": generate_single_matrix_cases,
}
