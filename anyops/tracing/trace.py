"""The graph of recorded operations, from which programs are extracted."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import count

from anyops.tracing.program import VIEWS, Node, Program, Variable


class Trace:
    """Equal operations share one node, so a function that runs again finds the same variables.

    A vectorized function keeps its trace between calls, and threads may share it.
    """

    def __init__(self, *, keeps_operators: bool = False) -> None:
        self.keeps_operators = keeps_operators
        """Whether an operator is one node, rather than the nodes of its body."""
        self.memo: dict[Hashable, tuple[Variable, ...] | Variable] = {}
        """The results of the namespace's functions, by function and arguments."""
        self._nodes: dict[Hashable, Node] = {}
        self._definitions: dict[Variable, tuple[int, Node]] = {}
        self._inputs: dict[Hashable, Variable] = {}
        self._programs: dict[Hashable, tuple[Program, list[Variable]]] = {}
        self._serial_numbers = count()

    def __len__(self) -> int:
        return len(self._nodes) + len(self.memo)

    def get_input(
        self, position: Hashable, shape: tuple[int, ...], dtype: str, is_weak: bool = False
    ) -> Variable:
        """Return the one input variable that has this position and type."""
        key = (position, shape, dtype, is_weak)
        return self._inputs.get(key) or self._inputs.setdefault(key, Variable(*key[1:]))

    def get_definition(self, x: Variable) -> Node | None:
        return self._definitions[x][1] if x in self._definitions else None

    def record(
        self,
        primitive: str,
        operands: Sequence[Variable],
        results: Sequence[Variable],
        **attributes: Hashable,
    ) -> tuple[Variable, ...]:
        """Add a node and return its results, or return those of an identical earlier node."""
        # Numbers as text, since 0.0 and -0.0 are equal but not identical.
        options = tuple(
            repr(x) if isinstance(x, float | complex) else x for x in attributes.values()
        )
        key = (primitive, *operands, options, *((x.shape, x.dtype, x.is_weak) for x in results))
        if key not in self._nodes:
            node = Node(primitive, tuple(operands), tuple(results), attributes)
            self._definitions.update(dict.fromkeys(results, (next(self._serial_numbers), node)))
            self._nodes.setdefault(key, node)
        return self._nodes[key].results

    def extract_program(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], *, hoists: bool
    ) -> tuple[Program, list[Variable]]:
        """Return the program that computes `outputs`, and the variables that it captures.

        They follow `inputs` in the program's inputs. With `hoists`, they include the results of
        the computations that do not depend on `inputs`.
        """
        key = (tuple(inputs), tuple(outputs), hoists)
        if key not in self._programs:
            nodes = self._collect_nodes(outputs)
            if hoists:
                nodes = _select_dependent_nodes(nodes, inputs, outputs)
            defined = {*inputs, *(x for node in nodes for x in node.results)}
            uses = [*(x for node in nodes for x in node.operands), *outputs]
            captured = list(dict.fromkeys(x for x in uses if x not in defined))
            program = Program((*inputs, *captured), tuple(nodes), tuple(outputs))
            self._programs[key] = program, captured
        return self._programs[key]

    def _collect_nodes(self, outputs: Sequence[Variable]) -> list[Node]:
        found: dict[int, Node] = {}
        pending = list(outputs)
        while pending:
            definition = self._definitions.get(pending.pop())
            if definition and definition[0] not in found:
                found[definition[0]] = definition[1]
                pending += definition[1].operands
        return [found[serial_number] for serial_number in sorted(found)]


def _select_dependent_nodes(
    nodes: Sequence[Node], inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> list[Node]:
    """Keep the nodes that depend on `inputs`, and the views and constants that those use."""
    dependents, live, kept = set(inputs), set(outputs), []
    for node in nodes:
        if not dependents.isdisjoint(node.operands):
            dependents.update(node.results)
    for node in reversed(nodes):
        is_free = node.primitive in VIEWS or not node.operands
        if (is_free or node.results[0] in dependents) and not live.isdisjoint(node.results):
            live.update(node.operands)
            kept.append(node)
    return kept[::-1]
