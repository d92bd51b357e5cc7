"""The one table that decides whether a program is compiled for a GPU, and with what schedule.

It reads shapes and dtypes alone, so a call repeats its bits.
"""

import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anyops.core.dtypes import FLOATING
from anyops.engine.cuda.driver import Strategy
from anyops.engine.cuda.printer import WARP_SIZE
from anyops.engine.cuda.team_schedule import TeamSchedule, UnrolledTeamSchedule
from anyops.engine.cuda.thread_schedule import ThreadSchedule
from anyops.engine.kernels.lowering import measure_node
from anyops.engine.kernels.schedule import Tuning
from anyops.engine.planning.costs import count_bytes, count_products
from anyops.engine.planning.items import ItemView
from anyops.tracing.program import COSTLY_FUNCTIONS, VIEWS, Node, Program

IS_ENABLED = os.environ.get("ANYOPS_CUDA") == "1"
"""No launch path has passed the conformance suite on a GPU, so none is a default."""

_COMPILED_DTYPES = ("bool", "int32", "int64", *FLOATING)
_MIN_FOLDED_SIZE = 128
_MAX_UNROLLED_TOTAL = 6000
"""In the units of `measure_node`. NVRTC takes about a second for this much."""
_COSTLY_FUNCTION_SIZE = 20
_UNROLLED_ALGORITHMS = {"cholesky", "lu_factor", "matmul", "pairwise_matmul", "solve_triangular"}
"""The others take many seconds to compile when they are unrolled for more than a tiny matrix."""


class _Work(NamedTuple):
    """What the table knows about a program and its batch, without the retries."""

    item_count: int
    side: int
    """The longest axis of any operand of a matrix algorithm; 0 if there is none."""
    entry_count: int
    array_bytes: int
    """Like `entry_count`, of the largest array that is not streamed."""
    algorithms: set[str]
    is_bare: bool
    """Whether the program is one primitive, and so gains nothing from fusion."""
    shares_matrix: bool
    """Whether the largest operand is broadcast, so that a library needs one large product."""
    node_sizes: Sequence[float]


def _walk_common_nodes(program: Program) -> Iterator[Node]:
    """Yield the nodes that compute, without those that only a retry runs."""
    for node in program.nodes:
        if node.primitive == "scan":
            yield from _walk_common_nodes(node.attributes["body"])
        elif node.primitive not in (*VIEWS, "retry"):
            yield node


def _measure_code(node: Node) -> float:
    is_costly = node.attributes.get("function") in COSTLY_FUNCTIONS
    return measure_node(node) * (_COSTLY_FUNCTION_SIZE if is_costly else 1)


def _describe_work(items: ItemView) -> _Work:
    program, item_count = items.body.program, math.prod(items.batch)
    nodes = list(_walk_common_nodes(program))
    streamed = {x for node in program.nodes if node.primitive == "scan" for x in node.results}
    arrays = [x for node in nodes for x in (*node.operands, *node.results)]
    arrays += [x for x in program.outputs if x not in streamed]
    matrix_nodes = list(filter(count_products, nodes))
    operands = zip(program.inputs, map(math.prod, items.operand_batches), strict=True)
    _, matrix_count = max((math.prod(x.shape), count) for x, count in operands)
    return _Work(
        item_count=item_count,
        side=max(
            (max(x.shape) for node in matrix_nodes for x in node.operands if x.shape), default=0
        ),
        entry_count=max((math.prod(x.shape) for x in arrays), default=1),
        array_bytes=max((count_bytes([x]) for x in arrays), default=1),
        algorithms={node.primitive for node in matrix_nodes},
        is_bare=len(program.nodes) == 1,
        shares_matrix=64 * matrix_count <= item_count,
        node_sizes=list(map(_measure_code, nodes)),
    )


def _is_worth_compiling(work: _Work) -> bool:
    if not work.algorithms:
        return work.entry_count <= max(4096, min(64 * work.item_count, 1 << 16))
    if work.is_bare and work.algorithms == {"matmul"}:
        return work.side <= (8 if work.shares_matrix else 32)
    return work.entry_count <= (32 if work.shares_matrix else 64) ** 2


def _choose_thread_strategy(work: _Work) -> Strategy:
    limits = (4096 if work.algorithms <= _UNROLLED_ALGORITHMS else 128, 128, 64, 16, 4)
    totals = (sum(size for size in work.node_sizes if size <= limit) for limit in limits)
    limit = next((n for n, x in zip(limits, totals, strict=True) if x <= _MAX_UNROLLED_TOTAL), 1)
    tuning = Tuning(WARP_SIZE, unrolls=True, max_unrolled_size=limit, run_bytes=256)
    return Strategy(ThreadSchedule, tuning)


def _choose_team_strategy(work: _Work) -> Strategy:
    lane_count = 8 if work.entry_count <= 16**2 else 16 if work.entry_count <= 32**2 else 32
    is_short = work.entry_count <= 16**2 and sum(work.node_sizes) <= 4 * _MAX_UNROLLED_TOTAL
    unrolls = is_short and work.algorithms <= _UNROLLED_ALGORITHMS
    tuning = Tuning(lane_count, lanes_along_rows=True, accumulator_count=16)
    schedule_class = UnrolledTeamSchedule if unrolls else TeamSchedule
    return Strategy(schedule_class, tuning, stages_items=bool(work.algorithms))


def choose_strategy(items: ItemView) -> Strategy | None:
    """Return how to run a body as one kernel, or `None` if the library's own kernels are faster."""
    variables = list(items.body.program.walk_variables())
    if any(x.dtype not in _COMPILED_DTYPES or 0 in x.shape for x in variables):
        return None
    work = _describe_work(items)
    # Beyond n = 8, only a Cholesky factor's one triangle leaves a thread enough registers.
    if work.array_bytes <= 512 and (work.entry_count <= 64 or work.algorithms <= {"cholesky"}):
        return _choose_thread_strategy(work)
    return _choose_team_strategy(work) if _is_worth_compiling(work) else None


def list_folded_axes(items: ItemView, independent: str) -> Iterator[str]:
    """Yield each core axis that is worth treating as a batch axis, and then none."""
    for letter in independent:
        if (items.sizes[letter] or 0) >= _MIN_FOLDED_SIZE:
            yield letter
    yield ""
