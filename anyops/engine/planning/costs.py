"""Estimates of a program's work, from its shapes."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from anyops.core.region import Region
from anyops.engine.kernels.structure import analyze_regions
from anyops.tracing.program import COSTLY_FUNCTIONS, Node, Program, Variable, find_dependents

_NANOSECONDS_PER_BYTE = 0.1
_NANOSECONDS_PER_PRODUCT_BYTE = 0.01
"""For a multiply-add in vectors, per byte of a real operand."""
_SCALAR_SLOWDOWN = 6
_TYPICAL_ITERATION_COUNT = 20
_CACHE_LINE_BYTES = 64


def count_products(node: Node) -> float:
    """Return about how many multiply-adds a node takes; 0 unless it is a matrix algorithm."""
    match node.primitive, [x.shape for x in node.operands]:
        case "matmul", [(rows, inner), (_, cols)]:
            return float(rows * inner * cols)
        case "pairwise_matmul", [(rows, inner), (_, cols)]:
            return 3.0 * rows * inner * cols
        case "solve_triangular", [_, (rows, cols)]:
            return rows * rows * cols / 2
        case "cholesky", [(size, _)]:
            return size**3 / 6
        case "lu_factor", [(rows, cols)]:
            return rows * cols * min(rows, cols) / 3
        case "qr_factor" | "qr_form" | "column_order", [(rows, cols), *_]:
            k = min(rows, cols)
            return k * k * (max(rows, cols) - k / 3)
        case "eigh" | "svd", [(rows, cols)]:
            # There are about cols² rotations, and each waits for a root and a division.
            side_count = 2 if node.primitive == "svd" else 1
            vector_products = sum(math.prod(x.shape) for x in node.results if len(x.shape) == 2)
            return cols * (side_count * cols * (rows + 60.0) + 5 * vector_products)
        case "cholesky_update", [_, (rows, cols)]:
            return 2.0 * rows * rows * cols
        case "orthogonalize", [(rows, cols)]:
            return rows * cols * (cols + 1.0)
        case "qr_apply" | "project", [(rows, cols), _, (_, rhs_count)]:
            return 2.0 * rows * min(rows, cols) * rhs_count
    return 0


def count_bytes(variables: Iterable[Variable]) -> int:
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in variables)


def _estimate_node_cost(node: Node) -> float:
    (result, *_), attributes = node.results, node.attributes
    if node.primitive == "scan":
        body, loop = attributes["body"], attributes["loop"]
        length = loop.length if loop.guard is None else min(loop.length, _TYPICAL_ITERATION_COUNT)
        moved = count_bytes(body.outputs) * _NANOSECONDS_PER_BYTE
        return float(length * (moved + sum(map(_estimate_node_cost, body.nodes))))
    dtype, products = np.dtype(result.dtype), count_products(node)
    if attributes.get("function") in COSTLY_FUNCTIONS or node.primitive in ("argsort", "take"):
        products = math.prod(result.shape) * (20 if node.primitive != "argsort" else 100)
    elif node.primitive in ("elementwise", "reduce"):
        products = math.prod(node.operands[0].shape) / 2
    product_bytes = products * dtype.itemsize * (2 if dtype.kind == "c" else 1)
    return product_bytes * _NANOSECONDS_PER_PRODUCT_BYTE


def estimate_costs(program: Program, item_inputs: Sequence[Variable]) -> tuple[float, float]:
    """Return the nanoseconds for one item, and for what does not depend on `item_inputs`."""
    varying, costs = find_dependents(program, item_inputs), [0.0, 0.0]
    for node in program.nodes:
        costs[node.results[0] not in varying] += _estimate_node_cost(node)
    needed, moved_bytes = analyze_regions(program).needed, count_bytes(program.outputs)
    for x in item_inputs:
        limit = min(x.shape) * _CACHE_LINE_BYTES if needed[x] == Region.DIAGONAL else math.inf
        moved_bytes += int(min(count_bytes([x]), limit)) if needed[x] else 0
    transfer_cost = moved_bytes * _NANOSECONDS_PER_BYTE
    return 1 + costs[0] + transfer_cost, costs[1] * _SCALAR_SLOWDOWN
