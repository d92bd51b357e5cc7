"""Which triangle of each matrix in a program may be nonzero, and which is needed."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from anyops.core.region import Region
from anyops.tracing.program import Node, Program, Variable

_ZERO_PRESERVING = ("conj", "negative", "real")


class Regions(NamedTuple):
    nonzero: Mapping[Variable, Region]
    needed: Mapping[Variable, Region]
    """Entries outside it may be left as junk."""


def analyze_regions(program: Program) -> Regions:
    masks = {
        node.results[0]: node.attributes["region"]
        for node in program.nodes
        if node.primitive == "region_mask"
    }
    nonzero: dict[Variable, Region] = defaultdict(lambda: Region.FULL)
    for node in program.nodes:
        nonzero[node.results[0]] = _find_nonzero(node, nonzero, masks)
    needed: dict[Variable, Region] = defaultdict(lambda: Region.NONE)
    needed.update(dict.fromkeys(program.outputs, Region.FULL))
    for node in reversed(program.nodes):
        regions = _find_needed(node, needed[node.results[0]], masks)
        for x, region in zip(node.operands, regions, strict=True):
            needed[x] |= region if len(x.shape) == 2 else Region.FULL
    return Regions(nonzero, needed)


def _find_nonzero(
    node: Node, nonzero: Mapping[Variable, Region], masks: Mapping[Variable, Region]
) -> Region:
    operands, attributes = [nonzero[x] for x in node.operands], node.attributes
    match node.primitive:
        case "constant" if attributes["value"] == 0:
            return Region.NONE
        case "broadcast" if not operands[0]:
            return Region.NONE
        case "region_mask":
            return masks[node.results[0]]
        case "astype":
            return operands[0]
        case "elementwise" if attributes["function"] in _ZERO_PRESERVING:
            return operands[0]
        case "permute" if attributes["axes"] == (1, 0):
            return operands[0].transpose()
        case "where" if (mask := masks.get(node.operands[0])) is not None:
            return (operands[1] & mask) | (operands[2] & ~mask)
        case "where":
            return operands[1] | operands[2]
        case "cholesky" | "cholesky_update":
            return Region.LOWER
        case "solve_triangular":
            triangle = Region.get_triangle(upper=attributes["upper"])
            return triangle if operands[1] in triangle else Region.FULL
    return Region.FULL


def _find_needed(node: Node, needed: Region, masks: Mapping[Variable, Region]) -> list[Region]:
    """Return the region of each operand on which `needed`, of the first result, depends."""
    attributes = node.attributes
    match node.primitive:
        case "where" if (mask := masks.get(node.operands[0])) is not None:
            return [needed, needed & mask, needed & ~mask]
        case "where" | "astype" | "elementwise":
            return [needed] * len(node.operands)
        case "permute" if attributes["axes"] == (1, 0):
            return [needed.transpose()]
        case "diagonal":
            return [Region.DIAGONAL]
        case "cholesky" | "eigh":
            return [Region.LOWER]
        case "cholesky_update":
            return [Region.LOWER, Region.FULL]
        case "solve_triangular":
            return [Region.get_triangle(upper=attributes["upper"]), Region.FULL]
    return [Region.FULL] * len(node.operands)
