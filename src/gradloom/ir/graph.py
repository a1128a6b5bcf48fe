"""Values, nodes and graphs."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gradloom.ir.formulas import shown
from gradloom.ir.primitive import Primitive
from gradloom.ir.settings import Lineage as Lineage
from gradloom.ir.settings import Nested
from gradloom.ir.sizes import is_static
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
        settings, types, _ = primitive.infer(tuple([value.type for value in inputs]), settings)
        return Node(primitive, tuple(inputs), settings, tuple(map(Value, types)))

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def graphs(self) -> list[IRGraph]:
        if not isinstance(self.settings, Nested):
            return []
        return [graph for setting in self.settings.values() for graph in graphs_in(setting)]

    def with_settings(self, **changes: Any) -> Node:
        return Node(self.primitive, self.inputs, self.primitive.typed(self.settings | changes), self.outputs)

    def with_graphs(self, change: Callable[[IRGraph], IRGraph]) -> Node:
        changes: dict[str, Any] = {}
        for name, setting in self.settings.items():
            if graphs := tuple(map(change, graphs_in(setting))):
                changes[name] = graphs[0] if isinstance(setting, IRGraph) else graphs
        return self.with_settings(**changes)

    @property
    def has_effect(self) -> bool:
        if isinstance(self.settings, Nested) and any(graph.has_effect for graph in self.graphs):
            return True
        return self.primitive.effect

    @property
    def prints(self) -> bool:
        """Whether it has an effect that must not happen twice. One with a result only checks that result."""
        return (self.primitive.effect and not self.outputs) or any(
            g.without_prints is not g for g in self.graphs
        )

    def describe(self, name: Callable[[Value], str]) -> str:
        results = ", ".join(f"{name(value)}: {value.type}" for value in self.outputs)
        arguments, scopes = list(map(name, self.inputs)), []
        for key, setting in self.settings.items():
            if graphs := graphs_in(setting):
                titles = (
                    [key] if isinstance(setting, IRGraph) else [f"{key}[{n}]" for n in range(len(graphs))]
                )
                scopes += [graph.describe(title, name) for title, graph in zip(titles, graphs, strict=True)]
            elif not isinstance(setting, Lineage):
                arguments.append(f"{key}={_shown(setting)}")
        line = f"{results}{' = ' if results else ''}{self.primitive.name}({', '.join(arguments)})"
        return "\n".join([line, *(textwrap.indent(scope, "  ") for scope in scopes)])


def _shown(setting: Any) -> str:
    if type(setting) is tuple and not is_static(*setting):
        return f"({', '.join(map(shown, setting))})"
    return shown(setting)


def graphs_in(setting: Any) -> tuple[IRGraph, ...]:
    if isinstance(setting, IRGraph):
        return (setting,)
    return setting if type(setting) is tuple and setting and isinstance(setting[0], IRGraph) else ()


@dataclass(eq=False)
class IRGraph:
    """A pure function: nodes in an order that can run. A value that no node or input gives is a constant."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    @functools.cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    @functools.cached_property
    def without_prints(self) -> IRGraph:
        """The graph for computing its results a second time, which prints nothing."""
        if not any(node.prints for node in self.nodes):
            return self
        nodes = [
            n.with_graphs(lambda graph: graph.without_prints) for n in self.nodes if n.outputs or n.graphs
        ]
        return IRGraph(self.inputs, live_nodes(nodes, self.outputs), self.outputs)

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

        return self.describe("graph", name)

    def describe(self, title: str, name: Callable[[Value], str]) -> str:
        head = f"{title}({', '.join(f'{name(value)}: {value.type}' for value in self.inputs)}):"
        lines = [
            *(node.describe(name) for node in self.nodes),
            f"return {', '.join(map(name, self.outputs))}",
        ]
        return "\n".join([head, *(textwrap.indent(line, "  ") for line in lines)])


def dependents(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    """`sources`, and all values that depend on them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value], *, effects: bool = True) -> list[Node]:
    """The nodes that `outputs` depend on and, unless `effects` is off, those that print or raise."""
    needed = set(outputs)
    live = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or (effects and node.has_effect):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]
