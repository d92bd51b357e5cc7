"""A straight-line record of array operations on one item, with static shapes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

PRIMITIVES = {
    "constant": "() value: a number",
    "arange": "(): 0, 1, 2, ...",
    "region_mask": "() region: true in that part of a matrix",
    "elementwise": "(*xs) function: the standard's function of that name, on equal shapes",
    "astype": "(x)",
    "where": "(condition, x, y), of equal shapes",
    "broadcast": "(x)",
    "index": "(x) key: a tuple with an integer, a range or None (a new axis) in each position",
    "permute": "(x) axes",
    "diagonal": "(x)",
    "reshape": "(x), in row-major order",
    "update": "(x, values) key: x with values at x[key], for a key as in index",
    "take": "(x, *indices): x[*indices], for indices of one shape, each clipped to its axis",
    "argsort": "(x): the stable ascending order along the last axis, with NaN last",
    "concat": "(*xs) axis",
    "reduce": "(x) function, axes: sum, prod, max, min, any or all",
    "take_rows": "(x, order): x[order]",
    "swap_rows": "(x, pivots) reverse: x after LAPACK's row swaps, in order or in reverse",
    "matmul": "(x, y)",
    "pairwise_matmul": "(x, y): as Backend.pairwise_matmul",
    "cholesky": "(x): as Backend.cholesky",
    "cholesky_update": "(factor, v) downdate: as Backend.update_cholesky",
    "lu_factor": "(x) -> (lu, pivots): as Backend.lu_factor",
    "qr_factor": "(x) -> (packed, taus): as LAPACK's geqrf",
    "qr_form": "(packed, taus): the leading columns of Q",
    "qr_apply": "(packed, taus, b): Qᴴ b, for the complete Q",
    "orthogonalize": (
        "(x) -> (v, factor, weights, units): x = v factor diag(units), where the squared norms of "
        "the orthogonal columns of v are 1 / weights, and factor is an upper triangle"
    ),
    "project": (
        "(v, weights, b) -> (coefficients, squares, units): b = (v coefficients + e) diag(units), "
        "where the columns of e have these squared norms and are orthogonal to v"
    ),
    "column_order": "(x): as Backend.find_column_order, as one column",
    "eigh": "(x) vectors: as Backend.eigh, from the lower triangle",
    "svd": "(x) mode: as Backend.svd",
    "solve_triangular": "(a, b) upper, unit_diagonal",
    "retry": (
        "(*outputs, failed, *captured) attempt, parameters: while failed, replace "
        "(*outputs, failed) by attempt(parameter, *captured), for each parameter in turn"
    ),
    "scan": (
        "(*carry, *xs, *captured) body, loop -> (*carry, *ys): for each index of the first axis "
        "of xs, (*carry, *y) = body(*carry, *x, *captured)"
    ),
    "operator": (
        "(*operands) call -> (*outputs, *failed): an operator's task, with one bool for each mask "
        "of its body. It is replaced by that body before a program is lowered"
    ),
}
"""Each primitive's operands, attributes and meaning."""

VIEWS = ("broadcast", "diagonal", "index", "permute")
"""The primitives that only map indices."""

COSTLY_FUNCTIONS = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "exp", "expm1"),
    *("log10", "log1p", "log2", "logaddexp", "pow", "sin", "sinh", "tan", "tanh"),
    *("floor_divide", "hypot", "log", "remainder"),
)
"""The elementwise functions that take tens of instructions."""


@dataclass(frozen=True, eq=False)
class Variable:
    shape: tuple[int, ...]
    dtype: str
    is_weak: bool = False
    """Whether it stands for a Python number, which takes the precision of the other operands."""


class Loop(NamedTuple):
    """The static parameters of a `scan` node."""

    carry_count: int
    xs_count: int
    length: int
    reverse: bool = False
    guard: int | None = None
    """The index of a bool input of the body. Where that is false, a step keeps the carry and
    gives zeros for `y`."""

    def split[T](self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Return the carry, the `xs` and the captured operands."""
        first, second = self.carry_count, self.carry_count + self.xs_count
        return list(operands[:first]), list(operands[first:second]), list(operands[second:])


@dataclass(frozen=True, eq=False)
class Node:
    primitive: str
    operands: tuple[Variable, ...]
    results: tuple[Variable, ...]
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Variable, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Variable, ...]

    def walk_nodes(self) -> Iterator[Node]:
        """Yield every node, including those of nested programs."""
        for node in self.nodes:
            yield node
            for attribute in node.attributes.values():
                if isinstance(attribute, Program):
                    yield from attribute.walk_nodes()

    def walk_variables(self) -> Iterator[Variable]:
        yield from self.inputs
        for node in self.walk_nodes():
            yield from node.results

    def __str__(self) -> str:
        names: dict[Variable, str] = {}

        def declare(variables: Sequence[Variable]) -> str:
            for x in variables:
                names[x] = f"x{len(names)}"
            return ", ".join(f"{names[x]}: {x.dtype}{list(x.shape)}" for x in variables)

        lines = [f"program({declare(self.inputs)}):"]
        for node in self.nodes:
            arguments = [names[x] for x in node.operands]
            arguments += [f"{name}={value}" for name, value in node.attributes.items()]
            lines.append(f"{declare(node.results)} = {node.primitive}({', '.join(arguments)})")
        lines.append(f"return {', '.join(names[x] for x in self.outputs)}")
        return "\n".join(lines).replace("\n", "\n  ")


class TracedBody(NamedTuple):
    program: Program
    mask_names: tuple[str, ...]
    """The fields of `KernelResult` that the program returns after the body's outputs."""


def find_dependents(program: Program, inputs: Sequence[Variable]) -> set[Variable]:
    """Return `inputs`, and the variables that are computed from any of them."""
    dependents = set(inputs)
    for node in program.nodes:
        if not dependents.isdisjoint(node.operands):
            dependents.update(node.results)
    return dependents


def find_live_variables(program: Program) -> set[Variable]:
    """Return the outputs, and the variables that they are computed from."""
    live = set(program.outputs)
    for node in reversed(program.nodes):
        if not live.isdisjoint(node.results):
            live.update(node.operands)
    return live


def select_outputs(program: Program, indices: Sequence[int]) -> Program:
    """Return the program that computes only these outputs, from the same inputs."""
    selected = replace(program, outputs=tuple(program.outputs[index] for index in indices))
    live = find_live_variables(selected)
    return replace(
        selected, nodes=tuple(x for x in program.nodes if not live.isdisjoint(x.results))
    )
