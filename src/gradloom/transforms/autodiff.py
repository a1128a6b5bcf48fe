"""Differentiating recorded nodes. Reverse mode linearises them as forward mode does, then transposes."""

from collections.abc import Iterable, Sequence
from typing import Any

from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace
from gradloom.ir import Node, Value, live_nodes


def push_forward(
    nodes: Sequence[Node], outputs: Sequence[Value], seeds: Iterable[tuple[Value, Value]]
) -> dict[Value, Value]:
    """The tangents that `seeds`, pairs of an input and its tangent, lead to. A missing one is zero."""
    tangents = dict(seeds)
    for node in live_nodes(nodes, outputs, effects=False):
        _linearise(node, tangents)
    return tangents


def pull_back(
    trace: Trace, nodes: Sequence[Node], inputs: Sequence[Value], seeds: Sequence[tuple[Value, Value]]
) -> dict[Value, Value]:
    """The inputs' cotangents, from `seeds`, pairs of an output and its cotangent. A missing one is zero."""
    unknowns = {value: Value(value.type) for value in inputs}
    outer = trace.tangents, trace.linear_nodes
    trace.tangents, trace.linear_nodes = set(unknowns.values()), []
    try:
        tangents = push_forward(nodes, [output for output, _ in seeds], unknowns.items())
        linear_nodes, linear_values = trace.linear_nodes, trace.tangents
    finally:
        trace.tangents, trace.linear_nodes = outer
    pulled: dict[Value, Value] = {}
    for output, seed in seeds:
        if output in tangents:
            _accumulate(pulled, tangents[output], Tensor.of_value(seed))
    for node in reversed(linear_nodes):
        _transpose(node, linear_values, pulled)
    return {value: pulled[unknown] for value, unknown in unknowns.items() if unknown in pulled}


def _accumulate(pulled: dict[Value, Value], value: Value, part: Tensor) -> None:
    pulled[value] = (Tensor.of_value(pulled[value]) + part if value in pulled else part)._value()


def _linearise(node: Node, tangents: dict[Value, Value]) -> None:
    """Add the tangents of the node's results to `tangents`."""
    if tangents.keys().isdisjoint(node.inputs) or all(v.type.dtype.kind != "f" for v in node.outputs):
        return
    if node.primitive.derivative is None:
        raise NotImplementedError(
            f"{node.primitive.name} has no gradient rule; "
            "give it one, or pass its input through gl.stop_gradient"
        )
    results = [Tensor.of_value(value) for value in node.outputs]
    found = node.primitive.derivative(
        [Tensor.of_value(tangents[value]) if value in tangents else None for value in node.inputs],
        results if len(results) > 1 else results[0],
        *map(Tensor.of_value, node.inputs),
        **node.settings,
    )
    for value, tangent in zip(node.outputs, found if isinstance(found, list) else [found], strict=False):
        if tangent is not None:
            tangents[value] = tangent._value()


def _transpose(node: Node, linear: set[Value], pulled: dict[Value, Value]) -> None:
    """Move the cotangent of the node's result to its linear operands."""
    if node.output not in pulled:
        return
    if node.primitive.transpose is None:
        raise NotImplementedError(
            f"a gradient rule applied {node.primitive.name} to a tangent, but it has no transpose rule; "
            "multiply a tangent by a slope with the 'scale' primitive, or use gl.ops.rules.slopes"
        )
    operands: list[Any] = [value.type if value in linear else Tensor.of_value(value) for value in node.inputs]
    parts = node.primitive.transpose(Tensor.of_value(pulled.pop(node.output)), *operands, **node.settings)
    for value, part in zip(node.inputs, parts, strict=True):
        if value in linear and part is not None:
            _accumulate(pulled, value, part)
