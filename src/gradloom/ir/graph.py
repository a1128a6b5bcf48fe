"""Values, nodes and graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gradloom.ir.primitive import Primitive
from gradloom.ir.types import Array, Type


class Value:
    """An immutable array in a graph. `array` holds its contents where they are known."""

    __slots__ = ("array", "type")

    def __init__(self, type: Type, array: Array | None = None) -> None:
        self.type = type
        self.array = array

    @staticmethod
    def constant(array: Array) -> Value:
        return Value(Type(array.shape, array.dtype), array)

    def __repr__(self) -> str:
        return f"<value {self.type}>"


@dataclass(eq=False, slots=True)
class Node:
    """One use of a primitive. A sub-graph, such as a loop's body, is a setting like any other."""

    primitive: Primitive
    inputs: tuple[Value, ...]
    settings: dict[str, Any]
    outputs: tuple[Value, ...]

    @staticmethod
    def create(primitive: Primitive, inputs: Sequence[Value], settings: dict[str, Any]) -> Node:
        types = primitive.result_types([value.type for value in inputs], settings)
        return Node(primitive, tuple(inputs), settings, tuple(map(Value, types)))

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def describe(self, name: Callable[[Value], str]) -> str:
        results = ", ".join(f"{name(value)}: {value.type}" for value in self.outputs)
        arguments = [*map(name, self.inputs), *(f"{key}={value}" for key, value in self.settings.items())]
        return f"{results}{' = ' if results else ''}{self.primitive.name}({', '.join(arguments)})"


@dataclass
class Graph:
    """A pure function: nodes in an order that can run. A value that no node or input gives is a constant."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def evaluate(self, *arrays: Array) -> list[Array]:
        """Run the graph on the primitives' references."""
        known = dict(zip(self.inputs, arrays, strict=True))

        def read(value: Value) -> Array:
            return known[value] if value.array is None else value.array

        for node in self.nodes:
            results = node.primitive.evaluate([read(value) for value in node.inputs], node.settings)
            known.update(zip(node.outputs, results, strict=True))
        return [read(value) for value in self.outputs]

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def name(value: Value) -> str:
            if value.array is not None:
                return f"constant {value.type}" if value.array.ndim else str(value.array)
            return names.setdefault(value, f"%{len(names)}")

        lines = [f"graph({', '.join(f'{name(value)}: {value.type}' for value in self.inputs)}):"]
        lines += [f"  {node.describe(name)}" for node in self.nodes]
        return "\n".join([*lines, f"  return {', '.join(map(name, self.outputs))}"])


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value], *, effects: bool = True) -> list[Node]:
    """The nodes that `outputs` depend on and, unless `effects` is off, those that print or raise."""
    needed = set(outputs)
    live = []
    for node in reversed(nodes):
        if (effects and node.primitive.effect) or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]
