"""The one table that decides whether a program is compiled for the CPU, and with what schedule.

It reads shapes and dtypes alone, so a call repeats its bits.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from anyops.core.axes import Axes
from anyops.core.dtypes import FLOATING, real_part
from anyops.core.region import Region
from anyops.engine.cpu.fusion import FusedBody
from anyops.engine.cpu.jit import get_host_processor
from anyops.engine.kernels.lowering import measure_node
from anyops.engine.kernels.schedule import Tuning
from anyops.engine.kernels.structure import analyze_regions
from anyops.engine.kernels.tiles import count_parts
from anyops.engine.planning.costs import count_bytes, count_products
from anyops.engine.planning.items import ItemView, Tracing
from anyops.engine.planning.problem import ProblemSpec
from anyops.tracing.program import COSTLY_FUNCTIONS, VIEWS, Node, Program, find_dependents

MIN_INDEX_COUNT = 8192
"""Fewer triangle indices are made by NumPy."""

MIN_LOGICAL_COUNT = 1 << 18
"""For fewer entries, a logical operator calls NumPy's ufunc."""

MIN_LOOPED_COUNT = 8
"""For fewer small matrices, a factorization or a solve calls LAPACK on each."""

MIN_STACK_SIZE = 25_000
"""From this many entries, even two matrices are not small."""

MIN_SUMMED_COUNT = 4096
"""For fewer items, a kernel does not sum the gradient of an operator's broadcast operand."""

_NARROW_VECTOR_BYTES = 32
_COMPILED_DTYPES = ("bool", "int32", "int64", "float32", "float64", "complex64", "complex128")
_MAX_SUMMED_SIDE = 8
_MAX_GROUP_BYTES = 8 << 20
_MAX_UNROLLED_TOTAL = 1500
_LOOPED_PRIMITIVES = {
    "cholesky_update",
    "cholesky",
    "lu_factor",
    "solve_triangular",
    "swap_rows",
    "qr_factor",
    "orthogonalize",
    "column_order",
    "eigh",
    "svd",
}
"""Without a compiled kernel these take a Python loop over the batch."""
_FACTORIZATIONS = ("cholesky", "lu_factor", "orthogonalize", "qr_factor")
_ITERATIVE_PRIMITIVES = {"eigh", "svd", "scan"}
_MAX_PAIRED_GROUP_BYTES = 320 << 10
_MAX_ITERATED_GROUP_BYTES = 1 << 20
_MAX_MULTIPLIED_GROUP_BYTES = 64 << 10


class _Work(NamedTuple):
    """What the table knows about a program and its batch."""

    item_count: int
    scalar_bytes: int
    part_count: int
    side: int
    """The longest axis of any array."""
    entry_count: int
    """Of the largest array that differs between items."""
    primitives: set[str]
    is_bare: bool
    """Whether the program is one primitive, and so gains nothing from fusion."""
    products: dict[str, float]
    """The multiply-adds that each matrix primitive takes for one item."""
    sharing_count: int
    """How many consecutive items share a broadcast matrix; 1 if none is broadcast."""
    factors_shared: bool
    returns_matrix: bool
    reads_only_diagonals: bool

    @property
    def total_products(self) -> float:
        return sum(self.products.values())


def get_vector_bytes() -> int:
    return 64 if "+avx512f" in get_host_processor().features else _NARROW_VECTOR_BYTES


def calls_lapack(program: Program) -> bool:
    """Return whether a library would run part of `program` with a factorization or a solve."""
    primitives = _LOOPED_PRIMITIVES | _ITERATIVE_PRIMITIVES
    return any(node.primitive in primitives for node in program.nodes)


def _describe_work(items: ItemView) -> _Work:
    program, count, dtype = items.body.program, math.prod(items.batch), items.problem.dtype
    inputs = list(zip(program.inputs, items.operand_batches, strict=True))
    largest_batch = max(math.prod(batch) for _, batch in inputs)
    varying = find_dependents(program, [x for x, own in inputs if math.prod(own) == largest_batch])
    matrix_nodes = [node for node in program.nodes if count_products(node)]
    products: dict[str, float] = defaultdict(float)
    for node in matrix_nodes:
        if node.results[0] in varying:
            products[node.primitive] += count_products(node)
    # The broadcast matrix that matters is the largest one.
    _, batch = max(inputs, key=lambda pair: (math.prod(pair[0].shape), -math.prod(pair[1])))
    padded = (1,) * (len(items.batch) - len(batch)) + batch
    runs = groupby(zip(items.batch, padded, strict=True), lambda sizes: sizes[1] == 1)
    shared_runs = [math.prod(size for size, _ in run) for is_shared, run in runs if is_shared]
    arrays = [*program.inputs, *(x for node in program.nodes for x in node.results)]
    needed = analyze_regions(program).needed
    return _Work(
        item_count=count,
        scalar_bytes=np.dtype(real_part(dtype)).itemsize,
        part_count=count_parts(dtype),
        side=max(size for x in arrays for size in (*x.shape, 1)),
        entry_count=max(math.prod(x.shape) for x in varying),
        primitives={node.primitive for node in program.nodes},
        is_bare=len(program.nodes) == 1,
        products=products,
        returns_matrix=any(len(x.shape) > 1 for x in program.outputs),
        reads_only_diagonals=all(
            needed[x] in Region.DIAGONAL for x in program.inputs if len(x.shape) > 1
        ),
        sharing_count=max(shared_runs, default=1),
        factors_shared=any(
            node.primitive in _FACTORIZATIONS and math.prod(batch) < count for node in matrix_nodes
        ),
    )


def _is_orthogonal(work: _Work) -> bool:
    return "qr_factor" in work.products or "orthogonalize" in work.products


def _is_worth_compiling(work: _Work) -> bool:
    is_looped = not work.primitives.isdisjoint(_LOOPED_PRIMITIVES | _ITERATIVE_PRIMITIVES)
    entry_bytes = work.scalar_bytes * work.part_count
    if "cholesky_update" in work.primitives:  # LAPACK has no downdate.
        return work.item_count * work.side > 64 or work.item_count >= MIN_LOOPED_COUNT
    if work.item_count < 2 or work.entry_count * entry_bytes > 6 << 20:
        return False  # LAPACK works in place, and has threads for one matrix.
    if not is_looped:
        # NumPy calls BLAS for each product, which takes as long as about 100 entries.
        call_cost = 100 * ("matmul" in work.products and work.sharing_count == 1)
        if work.item_count * max(work.entry_count, work.total_products / 8, call_cost) < 8192:
            return False
    elif work.item_count < MIN_LOOPED_COUNT and work.item_count * work.entry_count < MIN_STACK_SIZE:
        return False
    if work.is_bare and "pairwise_matmul" in work.primitives:
        return work.side <= 16_384  # BLAS has no such routine.
    if set(work.products) == {"pairwise_matmul"} and work.sharing_count >= 16:
        # A larger shared matrix runs in slices of its columns, which stay in the cache.
        return work.total_products * entry_bytes <= 3 << 21
    if work.is_bare and "matmul" in work.primitives:
        return _is_product_worth_compiling(work)
    if _is_orthogonal(work):
        return True  # Each item factors its own copy of any shared matrix.
    if work.sharing_count > 1 and work.products:
        # Otherwise the body turns the items that share a matrix into columns.
        min_sharing_count = 8 * work.side if work.factors_shared else 16
        max_products = 16_384 / work.part_count if is_looped else 65_536
        return work.sharing_count >= min_sharing_count and work.total_products <= max_products
    return "matmul" not in work.products or "svd" in work.products or work.side <= 320


def _is_product_worth_compiling(work: _Work) -> bool:
    if work.sharing_count > 1:
        return work.side <= 40  # BLAS has one tall product, which suits it.
    if work.item_count < 32:
        return work.side <= 56
    # BLAS's register blocks are mostly empty for the covariance of a few long columns.
    is_narrow = work.entry_count <= 6 * work.side and work.entry_count < work.total_products
    return work.side <= (512 if is_narrow else 112)  # A longer sum loses digits against BLAS.


def _fit_accumulators(lane_count: int, scalar_bytes: int) -> Tuning:
    """Halve the sums of a product where each takes two of AVX2's 16 registers."""
    is_crowded = lane_count * scalar_bytes > get_vector_bytes() == _NARROW_VECTOR_BYTES
    return Tuning(lane_count, accumulator_count=4 if is_crowded else 8)


def _choose_tuning(work: _Work) -> Tuning | None:
    if not _is_worth_compiling(work):
        return None
    if not work.primitives.isdisjoint(_ITERATIVE_PRIMITIVES):
        return _choose_iterative_tuning(work)
    narrow_lanes = _NARROW_VECTOR_BYTES // work.scalar_bytes
    wide_lanes = get_vector_bytes() // work.scalar_bytes
    # More than 8 streams evict each other from the cache where an item's size is a power of two.
    lanes = min(wide_lanes, 8) if work.side <= 128 else narrow_lanes
    is_complex, is_product = work.part_count == 2, set(work.products) == {"matmul"}
    # A product's unrolled operands would not fit in registers.
    unrolled_size = work.total_products + 3 * work.products.get("matmul", 0)

    if 4 <= work.side <= 8 and _only_moves_square_matrices(work):
        # Overlapping vectors cover each row, which is faster than two transpositions.
        row_lanes = min(wide_lanes, 1 << work.side.bit_length() - 1)
        return Tuning(row_lanes, lanes_along_rows=True, unrolls=True)
    if work.side <= (6 if is_complex else 8) and unrolled_size * work.part_count**2 <= 480:
        # Tiny matrices have too little work to hide its latency, unless more run side by side.
        is_tiny = work.side <= 3 and not is_complex
        return Tuning(2 * narrow_lanes if is_tiny else lanes, unrolls=True)
    if "pairwise_matmul" in work.products and work.sharing_count > 1:
        return Tuning(2 * wide_lanes // work.part_count, accumulator_count=6 * work.part_count)
    if work.sharing_count > 1 and work.entry_count <= work.side:
        # Each entry of the shared matrix is loaded once for several registers of vectors.
        register_count = 4 // work.part_count
        return Tuning(register_count * wide_lanes, accumulator_count=8 // register_count)
    if _prefers_rows(work, lanes):
        return _choose_row_tuning(work, wide_lanes)
    if work.reads_only_diagonals and not (work.products or is_complex):
        return Tuning(2 * narrow_lanes)  # Each entry is a cache miss, so more must be in flight.
    if _is_orthogonal(work) and not is_complex and work.entry_count <= 400:
        # The loops over such columns are so short that their overhead needs more lanes to share it.
        return _fit_accumulators(2 * narrow_lanes, work.scalar_bytes)
    if is_complex:
        return Tuning(lanes, panel_widths=(2,) if work.side <= 64 else (8, 2))
    return Tuning(lanes, panel_widths=(4,) if work.side <= 96 or is_product else (16, 4))


def _only_moves_square_matrices(work: _Work) -> bool:
    is_real_square = work.part_count == 1 and work.entry_count == work.side**2
    return (
        is_real_square and work.returns_matrix and not (work.products or work.reads_only_diagonals)
    )


def _choose_row_tuning(work: _Work, lanes: int) -> Tuning:
    if set(work.products) == {"cholesky"} and work.side > 256 and work.part_count == 1:
        # The finished rows exceed the second cache, so taller blocks must read them less often.
        return Tuning(lanes, lanes_along_rows=True, accumulator_count=12, panel_widths=(24, 6))
    is_lu = "lu_factor" in work.primitives
    return Tuning(lanes, lanes_along_rows=True, panel_widths=(16,) if is_lu else (16, 4))


def _choose_iterative_tuning(work: _Work) -> Tuning | None:
    """Rotations wait for roots and divisions, so two registers of matrices run side by side."""
    is_spectral = "scan" not in work.primitives
    register_lanes = get_vector_bytes() // work.scalar_bytes
    if work.side * work.part_count <= 4:
        return Tuning(2 * register_lanes if is_spectral else register_lanes, unrolls=True)
    matrix_bytes = work.entry_count * work.part_count * work.scalar_bytes
    suits_lanes = work.side <= 15 or (
        register_lanes * matrix_bytes <= _MAX_MULTIPLIED_GROUP_BYTES
        and work.item_count >= 4 * register_lanes
    )
    if not (is_spectral or suits_lanes):
        return Tuning(register_lanes, lanes_along_rows=True) if work.side <= 128 else None
    group_bytes = register_lanes * matrix_bytes
    is_paired = work.item_count >= 4 * register_lanes and 2 * group_bytes <= _MAX_PAIRED_GROUP_BYTES
    if is_spectral and is_paired:
        return _fit_accumulators(2 * register_lanes, work.scalar_bytes)
    min_count = 4 if work.entry_count * work.part_count <= 100**2 else MIN_LOOPED_COUNT
    if work.item_count >= min_count and group_bytes <= _MAX_ITERATED_GROUP_BYTES:
        return Tuning(register_lanes)
    return None  # LAPACK's blocked and divide-and-conquer routines are faster.


def _prefers_rows(work: _Work, lanes: int) -> bool:
    """Return whether to take one matrix at a time, with no transposition into lanes."""
    row_bytes = work.side * work.scalar_bytes
    if work.entry_count * work.part_count > 200**2 or (
        work.side >= 48 and work.item_count < 2 * lanes
    ):
        return True  # A group would not fit the cache, or few groups would leave threads idle.
    if not work.products:
        min_side = 64 if work.reads_only_diagonals else 8  # Lanes along a diagonal must gather.
        return work.part_count == 1 and work.side > min_side and work.returns_matrix
    if set(work.products) == {"matmul"}:
        return work.part_count == 1 and work.side > 8 and work.products["matmul"] >= work.side**3
    # With one column, moving a large triangle into lanes takes longer than solving with it.
    return work.total_products <= work.entry_count and row_bytes > 1000


def choose_program_tuning(program: Program, item_count: int) -> Tuning | None:
    """Return the schedule of a vectorized function, or `None` to replay it on NumPy.

    Even one item is compiled, since a replay costs more than the function itself does on NumPy.
    """
    nodes, variables = list(program.walk_nodes()), list(program.walk_variables())
    if any(x.dtype not in _COMPILED_DTYPES or 0 in x.shape for x in variables):
        return None
    scans = [node for node in nodes if node.primitive == "scan"]
    long_loops = [node.attributes["body"] for node in scans if node.attributes["loop"].length > 64]
    streamed = {x for node in scans for x in node.results}.intersection(program.outputs)
    computed = [x for node in nodes if node.primitive not in VIEWS for x in node.results]
    largest_bytes = max((count_bytes([x]) for x in computed if x not in streamed), default=0)
    products = max(map(count_products, nodes), default=0)
    if (
        products > 128**3
        or largest_bytes > (1 << 28 if long_loops else 1 << 21)
        or any(x.primitive == "argsort" and x.results[0].shape[-1] > 2048 for x in nodes)
    ):
        return None  # BLAS and NumPy's own loops suit such items.
    is_single = not any(x.dtype in ("float64", "complex128") and len(x.shape) for x in computed)
    scalar_bytes = 4 if is_single and "float32" in {x.dtype for x in computed} else 8
    lanes = get_vector_bytes() // scalar_bytes
    # With a long loop, the arrays of one step decide, and not the stacks of all steps.
    busy = [node for body in long_loops for node in body.walk_nodes()] or nodes
    entry_count = max(
        (math.prod(x.results[0].shape) for x in busy if x.primitive not in (*VIEWS, "scan")),
        default=1,
    )
    if (
        entry_count > 1 << 14
        or products > 56**3
        or (entry_count >= 256 and 4 * item_count <= lanes)
    ):
        if not long_loops and any(node.primitive in ("eigh", "svd") for node in nodes):
            return None  # Rotations gain nothing from vectors along the rows.
        return Tuning(lanes, lanes_along_rows=True, panel_widths=(16, 4))
    costly = (x.results[0] for x in nodes if x.attributes.get("function") in COSTLY_FUNCTIONS)
    # A polynomial waits for each of its steps, so two registers of items run side by side.
    is_paired = item_count >= 256 and sum(math.prod(x.shape) for x in costly) >= 16
    lanes = 2 * _NARROW_VECTOR_BYTES // scalar_bytes if is_paired else min(lanes, 8)
    while lanes > 1 and lanes * largest_bytes > _MAX_GROUP_BYTES:
        lanes //= 2
    tuning = _fit_accumulators(lanes, scalar_bytes)
    return replace(tuning, unrolls=True, max_unrolled_size=_choose_unrolled_size(nodes))


def gains_from_summed_pullback(shapes: Sequence[Sequence[int]], item_count: int) -> bool:
    """Return whether to sum a broadcast operand's gradient in the kernel, given the core shapes."""
    sizes = [size for shape in shapes for size in shape]
    return item_count >= MIN_SUMMED_COUNT and all(0 < size <= _MAX_SUMMED_SIDE for size in sizes)


def _choose_unrolled_size(nodes: Sequence[Node]) -> int:
    """Return the largest limit that keeps the code short enough to compile quickly."""
    sizes = [measure_node(x) for x in nodes if x.primitive not in (*VIEWS, "scan")]
    limits = (64, 32, 16, 8, 4)
    return next((n for n in limits if sum(x for x in sizes if x <= n) <= _MAX_UNROLLED_TOTAL), 1)


def _list_folded_axes(axes: Axes, independent: str, problem: ProblemSpec) -> Iterator[str]:
    sizes = {letter: size or 0 for letter, size in axes.sizes(problem.shapes).items()}
    is_one_product = len(independent) == 2 and problem.count == 1
    for letter in independent:
        others = [size for other, size in sizes.items() if other not in (letter, "k")]
        is_long = sizes[letter] >= max(128, 4 * max(others))
        if is_long or (is_one_product and sizes[letter] >= 32):
            yield letter
    yield ""


def select_fused_body(
    axes: Axes, independent: str, problem: ProblemSpec, trace: Tracing
) -> FusedBody | None:
    """Return a body as one kernel, or `None` if NumPy and LAPACK should run it step by step."""
    if problem.dtype not in FLOATING or not axes.shares_batch:
        return None
    for folded in _list_folded_axes(axes, independent, problem):
        items = ItemView(axes, problem, folded, trace)
        if tuning := _choose_tuning(_describe_work(items)):
            return FusedBody(items, tuning)
    return None


def gains_from_slices(items: ItemView) -> bool:
    """Return whether a body that runs step by step makes temporaries worth keeping in cache."""
    program = items.body.program
    computed = [
        node.results[0]
        for node in program.nodes
        if count_products(node) or node.primitive == "elementwise"
    ]
    temporary_bytes = count_bytes(computed) - count_bytes(program.outputs)
    is_broadcast = not items.problem.spans_batch
    return is_broadcast or 32 * temporary_bytes > count_bytes(program.inputs)
