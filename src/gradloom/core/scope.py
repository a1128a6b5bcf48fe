"""Recording a function as a graph of its own, inside another trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Borrowed, Storage, Trace, active_trace
from gradloom.ir import Array, IRGraph, Node, Type, Value, live_nodes


class Change(NamedTuple):
    """An outer storage that a scope changes, by a write or by one to memory that it shares."""

    storage: Storage
    input: Value
    written: bool


@dataclass
class Closure:
    """A graph. Its last inputs are what its function `captured`, and its last outputs are its `changes`."""

    graph: IRGraph
    captured: list[Value]
    changes: list[Change]

    @property
    def operands(self) -> list[Tensor]:
        return [Tensor.of_value(value) for value in self.captured]

    def commit(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Make the writes, given all of the graph's outputs, and return the function's own."""
        count = len(outputs) - len(self.changes)
        for change, contents in zip(self.changes, outputs[count:], strict=True):
            if change.written:
                active_trace().write(change.storage, contents._value())
        return list(outputs[:count])


class Scope(Trace):
    """All that it reads of outer traces becomes an input, and its writes to them wait until it is closed.

    `unknown` ends the sentence that says why Python cannot see an input's contents. Without it, the scope
    computes as it goes wherever its parent does.
    """

    def __init__(self, parent: Trace, unknown: str | None = None) -> None:
        super().__init__()
        self.parent, self.immediate = parent, parent.immediate and unknown is None
        self._unknown = unknown or parent._unknown
        self._inputs: list[Value] = []
        self._own: set[Value] = set()
        self._captured: dict[Value, Value] = {}  # each stand-in, and the parent's value that it stands for
        self._lifted: dict[Value, Value] = {}  # the reverse, for values that reached it without a storage

    @property
    def root(self) -> Trace:
        return self.parent.root

    def input(self, type: Type) -> Tensor:
        self._inputs.append(Value(type))
        self._own.add(self._inputs[-1])
        return Tensor.of_value(self._inputs[-1])

    def _capture(self, outer: Value) -> Value:
        fresh = Value(outer.type, outer.array if self.immediate else None)
        self._own.add(fresh)
        self._captured[fresh] = outer
        if self.parent.is_differentiated(outer):
            self._differentiated.add(fresh)
        return fresh

    def _local(self, value: Value) -> Value:
        if value in self._own or self.parent.is_constant(value):
            return value
        if value not in self._lifted:
            self._lifted[value] = self._capture(value)
        return self._lifted[value]

    def is_constant(self, value: Value) -> bool:
        return value not in self._own and self.parent.is_constant(value)

    def is_differentiated(self, value: Value) -> bool:
        return value in self._differentiated or self.parent.is_differentiated(value)

    def lies_within(self, trace: Trace) -> bool:
        return trace is self or self.parent.lies_within(trace)

    def record(self, node: Node, results: Sequence[Array] | None = None) -> None:
        node.inputs = tuple(map(self._local, node.inputs))
        self._own.update(node.outputs)
        super().record(node, results)

    def stand_in(self, storage: Storage) -> Value:
        return self._capture(self.parent.read(storage))

    def adopt(self, array: Array) -> Storage:
        return self.parent.adopt(array)

    def notice(self, holder: Any, name: str, assigned: bool) -> None:
        self.parent.notice(holder, name, assigned)

    def notice_scalar(self, scalar: np.generic) -> None:
        self.parent.notice_scalar(scalar)

    def specialise(self, storage: Storage) -> None:
        self.parent.specialise(storage)

    def input_contents(self, value: Value, purpose: str) -> Array | None:
        if value in self._inputs:
            return None
        self.inspected.add(value)
        return self.parent.contents(self._captured.get(value, value), purpose)

    def close(self, outputs: Iterable[Value]) -> Closure:
        changed: dict[Storage, Borrowed] = {
            s: b for s, b in self.borrowed.items() if b.current is not b.input
        }
        results = [*map(self._local, outputs), *(self._local(b.current) for b in changed.values())]
        nodes = live_nodes(self.nodes, results)
        used = {*results, *(b.input for b in changed.values()), *(v for node in nodes for v in node.inputs)}
        captured = {inner: outer for inner, outer in self._captured.items() if inner in used}
        changes = [Change(storage, b.input, b.written) for storage, b in changed.items()]
        return Closure(IRGraph([*self._inputs, *captured], nodes, results), list(captured.values()), changes)

    def forget_contents(self) -> None:
        for value in self._own:
            value.array = None


def closure_of(function: Callable[..., Sequence[Tensor]], types: Iterable[Type]) -> Closure:
    """Record `function`, which takes a tensor of each type and returns a list of tensors."""
    scope = Scope(active_trace(), unknown="")
    with scope.active():
        outputs = [result._value() for result in function(*map(scope.input, types))]
    return scope.close(outputs)


def inline(graph: IRGraph, operands: Sequence[Tensor]) -> list[Tensor]:
    """Apply the graph's nodes anew, in the active trace."""
    trace, renamed = active_trace(), dict(zip(graph.inputs, map(Tensor._value, operands), strict=True))
    for node in graph.nodes:
        results = trace.apply(node.primitive, [renamed.get(v, v) for v in node.inputs], node.settings)
        renamed.update(zip(node.outputs, results, strict=True))
    return [Tensor.of_value(renamed.get(value, value)) for value in graph.outputs]
