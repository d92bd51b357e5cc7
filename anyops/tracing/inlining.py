"""Recording a program again in the current trace, as it is or with its operators expanded."""

from collections.abc import Sequence
from functools import partial

from anyops.portable.backend import Backend
from anyops.tracing.loops import record_scan
from anyops.tracing.program import (
    Loop,
    Node,
    Program,
    Variable,
    find_live_variables,
    select_outputs,
)
from anyops.tracing.tracer import Tracer, record_many


def record_node(node: Node, operands: Sequence[Tracer]) -> list[Tracer]:
    results = [Variable(x.shape, x.dtype) for x in node.results]
    return record_many(node.primitive, operands, results, **node.attributes)


def inline_program(program: Program, inputs: Sequence[Tracer]) -> dict[Variable, Tracer]:
    """Return the value of each variable of `program`."""
    values = dict(zip(program.inputs, inputs, strict=True))
    for node in program.nodes:
        results = record_node(node, [values[x] for x in node.operands])
        values.update(zip(node.results, results, strict=True))
    return values


def expand_program(backend: Backend, program: Program, *inputs: Tracer) -> list[Tracer]:
    """Return the outputs, with each operator replaced by its body and without unused `ys`."""
    values, live = (
        dict(zip(program.inputs, inputs, strict=True)),
        find_live_variables(program),
    )
    for node in program.nodes:
        if live.isdisjoint(node.results):
            continue
        operands, targets = [values[x] for x in node.operands], list(node.results)
        if node.primitive == "operator":
            call = node.attributes["call"]
            result = call.task.evaluate(backend, *operands)
            results = [*result.outputs, *(getattr(result, x).any() for x in call.body.mask_names)]
        elif node.primitive == "scan":
            body: Program = node.attributes["body"]
            loop: Loop = node.attributes["loop"]
            kept = [i for i, x in enumerate(targets) if i < loop.carry_count or x in live]
            body = select_outputs(body, kept)
            carry, xs, captured = loop.split(operands)
            step = partial(_expand_step, backend, body, captured)
            results, targets = record_scan(step, carry + xs, loop), [targets[i] for i in kept]
        else:
            results = record_node(node, operands)
        values.update(zip(targets, results, strict=True))
    return [values[x] for x in program.outputs]


def _expand_step(
    backend: Backend, body: Program, captured: Sequence[Tracer], *inputs: Tracer
) -> list[Tracer]:
    return expand_program(backend, body, *inputs, *captured)
