"""Checking a trace with run-time sizes against one with integers.

A stand-in cannot pass for an `int` everywhere. Where Python has told them apart, the graphs differ.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gradloom.ir import Array, IRGraph, Kind, Node, Value, live_nodes
from gradloom.ir.formulas import SymbolValues
from gradloom.ir.settings import Cond, Loop, Nested, Slicing
from gradloom.ir.substitution import at_sizes
from gradloom.ops.gather import Bounds

_MOST_FOLDED = 64  # elements, as in a shape that was made a tensor
# With its operand's type each of these changes nothing, and a trace leaves it out where it can see that.
_SKIPPED = ("broadcast", "cast", "copy", "reshape", "sum")
_DATA = int, float, str, range, np.dtype, type(None)


def agree(symbolic: IRGraph, values: SymbolValues, static: IRGraph) -> bool:
    """Whether the two compute the same, once the symbols have these values and constants are folded."""
    numbering = _Numbering()

    def described(graph: IRGraph) -> Hashable:
        inputs = [numbering.number(("input", place, x.type)) for place, x in enumerate(graph.inputs)]
        return numbering.graph(graph, inputs, depth=0)

    return described(at_sizes(symbolic, values)) == described(static)


def _plain(setting: Any) -> Hashable:
    """Functions and tokens are made anew for each trace, so they are left out."""
    if isinstance(setting, tuple):
        return tuple(map(_plain, setting))
    return setting if isinstance(setting, _DATA) else None


def _changes_nothing(node: Node) -> bool:
    if len(node.inputs) != 1 or len(node.outputs) != 1 or node.inputs[0].type != node.output.type:
        return False
    if isinstance(node.settings, Slicing):
        return all(places.step > 0 for places in node.settings.ranges)
    return node.primitive.name in _SKIPPED


class _Numbering:
    """Values that are computed in the same way get the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._constants: dict[int, Array] = {}

    def number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def _constant(self, array: Array) -> int:
        number = self.number((array.shape, array.dtype, array.tobytes()))
        self._constants[number] = array
        return number

    def graph(self, graph: IRGraph, inputs: Sequence[int], depth: int) -> Hashable:
        """The numbers of its results, and of its effects."""
        known, effects = dict(zip(graph.inputs, inputs, strict=True)), []

        def read(value: Value) -> int:
            return known[value] if value.array is None else self._constant(value.array)

        for node in live_nodes(graph.nodes, graph.outputs):
            operands = list(map(read, node.inputs))
            if _changes_nothing(node):
                results = operands
            elif self._folds(node, operands):
                arrays = node.primitive.evaluate([self._constants[x] for x in operands], node.settings)
                results = list(map(self._constant, arrays))
            else:
                number = self._node(node, operands, depth)
                effects += [number] if node.has_effect else []
                results = [self.number((number, place)) for place in range(len(node.outputs))]
            known.update(zip(node.outputs, results, strict=True))
        return tuple(map(read, graph.outputs)), tuple(effects)

    def _folds(self, node: Node, operands: Sequence[int]) -> bool:
        if node.graphs or not all(x in self._constants for x in operands):
            return False
        if isinstance(node.settings, Bounds):  # a check that passes, which Python makes of an int at once
            checked = self._constants[operands[0]]
            return bool(np.all((checked >= node.settings.low) & (checked < node.settings.high)))
        if node.has_effect:
            return False
        is_plain = node.primitive.kind is not Kind.OPAQUE or node.primitive.name == "concat"
        return is_plain and all(value.type.size <= _MOST_FOLDED for value in node.outputs)

    def _node(self, node: Node, operands: Sequence[int], depth: int) -> int:
        """A graph may capture what its twin has as a literal, so it is described with its operands."""
        settings = tuple((name, _plain(setting)) for name, setting in sorted(node.settings.items()))
        if not isinstance(node.settings, Nested):
            return self.number((node.primitive, settings, *operands))
        changing = node.settings.carried + node.settings.sliced if isinstance(node.settings, Loop) else 0

        def described(graph: IRGraph) -> Hashable:
            inputs = [self.number(("trip", depth, place)) for place in range(len(graph.inputs))]
            inputs[changing : len(operands)] = operands[changing : len(inputs)]
            return self.graph(graph, inputs, depth + 1)

        # The others are derived from the first, as those of a loop's gradient are.
        graphs = node.graphs if node.primitive.kind is Kind.CONTROL else node.graphs[:1]
        computed = frozenset(x for x in operands if x not in self._constants)
        choice = operands[-1:] if isinstance(node.settings, Cond) else []
        return self.number(
            (node.primitive, settings, *operands[:changing], *choice, computed, *map(described, graphs))
        )
