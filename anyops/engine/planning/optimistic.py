"""A program without its retries, which compiles and runs faster while no item needs one."""

from dataclasses import replace
from functools import lru_cache

from anyops.tracing.program import VIEWS, Node, Program, Variable, select_outputs


@lru_cache(256)  # Kernels are cached by the identity of their program.
def remove_retries(program: Program) -> Program:
    """Return `program` with one more output for each retry: the mask of the items that need it.

    Where all of those masks are false, the other outputs have the same bits as before. So a later
    `where` on such a mask is its second choice, and the first is not computed.
    """
    nodes: list[Node] = []
    aliases: dict[Variable, Variable] = {}
    masks: list[Variable] = []
    assumed_false: set[Variable] = set()
    for node in program.nodes:
        operands = tuple(aliases.get(x, x) for x in node.operands)
        if node.primitive == "retry":
            *outputs, failed = node.results
            aliases.update(zip(outputs, operands, strict=False))
            masks.append(operands[len(outputs)])
            assumed_false.add(masks[-1])
            nodes.append(Node("constant", (), (failed,), {"value": False}))
        elif node.primitive == "where" and operands[0] in assumed_false:
            aliases[node.results[0]] = operands[2]
        else:
            if node.primitive in VIEWS and operands[0] in assumed_false:
                assumed_false.add(node.results[0])
            nodes.append(replace(node, operands=operands))
    if not masks:
        return program
    results = (*(aliases.get(x, x) for x in program.outputs), *masks)
    return select_outputs(Program(program.inputs, tuple(nodes), results), range(len(results)))
