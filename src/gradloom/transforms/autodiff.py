"""Differentiating recorded nodes. Reverse mode linearises them as forward mode does, then transposes."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradloom.core.convert import as_tensor
from gradloom.core.narrow import needs_widening, widened
from gradloom.core.scope import closure_of, inline
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace, active_trace, differentiating
from gradloom.ir import IRGraph, Node, Value
from gradloom.ir.settings import Settings
from gradloom.ir.types import is_inexact
from gradloom.ops.gather import take_p
from gradloom.ops.row_gradients import RowGradient, sparse_table_p
from gradloom.ops.rules import Tangents, no_slope
from gradloom.transforms.adjoints import Adjoints


def active_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> tuple[list[Node], list[Value]]:
    """Activity analysis: the nodes through which a tangent can reach `outputs`, and its possible sources."""
    needed, found = {value: None for value in outputs if is_inexact(value.type.dtype)}, []
    for node in reversed(nodes):
        reached = [needed.pop(value) for value in node.outputs if value in needed]
        if reached and node.primitive.derivative is not no_slope:
            needed.update((value, None) for value in node.inputs if is_inexact(value.type.dtype))
            found.append(node)
    return found[::-1], list(needed)


def push_forward(
    nodes: Sequence[Node], outputs: Sequence[Value], seeds: Iterable[tuple[Value, Value]]
) -> dict[Value, Value]:
    """The tangents that `seeds`, pairs of an input and its tangent, lead to. A missing one is zero."""
    tangents = dict(seeds)
    for node in active_nodes(nodes, outputs)[0]:
        _linearise(node, tangents)
    return tangents


def pull_back(
    trace: Trace,
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    seeds: Sequence[tuple[Value, Value]],
    is_last: bool = False,
    sparse: bool = False,
) -> dict[Value, Value | RowGradient]:
    """The inputs' cotangents, from `seeds`, pairs of an output and its cotangent. A missing one is zero.

    If it `is_last`, no derivative will be taken of it, so a tape need not keep the partial cotangents.
    With `sparse`, an input that only `sparse_take` reads gets a `RowGradient`.
    """
    unknowns = {value: Value(value.type) for value in inputs}
    outer = trace.tangents, trace.linear_nodes
    trace.tangents, trace.linear_nodes = set(unknowns.values()), []
    try:
        tangents, causes = dict(unknowns), list[Node]()
        for node in active_nodes(nodes, [output for output, _ in seeds])[0]:
            trace.deriving = node
            (_set_aside if node.primitive.pullback else _linearise)(node, tangents)
            causes += [node] * (len(trace.linear_nodes) - len(causes))
        linear_nodes, linear_values = trace.linear_nodes, trace.tangents
    finally:
        trace.tangents, trace.linear_nodes = outer
    adjoints = Adjoints(unknowns.values() if sparse else ())
    for output, seed in seeds:
        if output in tangents:
            adjoints.add(tangents[output], Tensor.of_value(seed))
    tables = {node.output: node.inputs[0] for node in linear_nodes if node.primitive is sparse_table_p}
    start = len(trace.nodes)
    while linear_nodes:
        node, trace.deriving = linear_nodes.pop(), causes.pop()
        if node.primitive is take_p and node.inputs[0] in tables:
            if (rows := adjoints.take(node.output)) is not None:
                adjoints.add_rows(tables[node.inputs[0]], Tensor.of_value(node.inputs[1]), rows)
        else:
            (_pull_through if node.primitive.pullback else _transpose)(node, linear_values, adjoints)
        if is_last:
            trace.forget(start)
    trace.deriving = None
    found = {value: adjoints.take_sparse(unknown) for value, unknown in unknowns.items()}
    return {value: x._value() if isinstance(x, Tensor) else x for value, x in found.items() if x is not None}


def _replayed(
    graph: IRGraph, operands: Sequence[Tensor], active: Sequence[bool]
) -> tuple[list[Value], list[Node], list[Tensor]]:
    """The graph's inputs, nodes and results once it is applied in the active trace."""
    trace = active_trace()
    values = map(Tensor._value, operands)
    inputs = [trace.differentiate(v) if is_active else v for v, is_active in zip(values, active, strict=True)]
    start, results = len(trace.nodes), inline(graph, [Tensor.of_value(value) for value in inputs])
    return inputs, trace.nodes[start:], results


def _pairs(values: Sequence[Value], partners: Tangents) -> list[tuple[Value, Value]]:
    return [(value, x._value()) for value, x in zip(values, partners, strict=True) if x is not None]


def _looked_up(values: Sequence[Value], found: Mapping[Value, Value | RowGradient]) -> list[Any]:
    return [Tensor.of_value(x) if isinstance(x, Value) else x for x in map(found.get, values)]


def graph_jvp(
    graph: IRGraph, operands: Sequence[Tensor], tangents: Tangents
) -> tuple[list[Tensor], Tangents]:
    """The graph's results and their tangents."""
    inputs, nodes, results = _replayed(graph, operands, [tangent is not None for tangent in tangents])
    outputs = [result._value() for result in results]
    return results, _looked_up(outputs, push_forward(nodes, outputs, _pairs(inputs, tangents)))


def graph_vjp(
    graph: IRGraph,
    operands: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Tangents,
    sparse: bool = False,
) -> tuple[list[Tensor], Tangents]:
    """The graph's results and, from their cotangents, those of the `wanted` operands, as in `pull_back`."""
    inputs, nodes, results = _replayed(graph, operands, wanted)
    seeds = _pairs([result._value() for result in results], cotangents)
    found = pull_back(active_trace(), nodes, list(itertools.compress(inputs, wanted)), seeds, sparse=sparse)
    return results, _looked_up(inputs, found)


def forward_from_pullback(node: Node, tangents: Tangents, at: Sequence[Tensor]) -> tuple[Tangents, Tangents]:
    """A pullback is linear in the cotangents, so its own gradient, `at` any, is the forward rule.

    It gives the results' tangents, and what the pullback itself gave.
    """
    assert node.primitive.pullback is not None
    trace, points = active_trace(), [x._value() for x in at]
    seeds = [trace.differentiate(point) if is_inexact(point.type.dtype) else point for point in points]
    active, start = {seed: seed for seed in seeds if is_inexact(seed.type.dtype)}, len(trace.nodes)
    with differentiating():
        parts = node.primitive.pullback(node, _looked_up(seeds, active), [x is not None for x in tangents])
    both = zip(parts, tangents, strict=True)
    pairs = [(part._value(), x._value()) for part, x in both if part is not None and x is not None]
    return _looked_up(seeds, pull_back(trace, trace.nodes[start:], list(active), pairs)), parts


class _SetAside(Settings):
    node: Node


def _set_aside(node: Node, tangents: dict[Value, Value]) -> None:
    """Stand in for the linear nodes of an op that has a `pullback`, with one that holds the op's own node."""
    if not tangents.keys().isdisjoint(node.inputs):
        trace, results = active_trace(), {value: Value(value.type) for value in node.outputs}
        operands = tuple(tangents.get(value, value) for value in node.inputs)
        trace.linear_nodes.append(
            Node(node.primitive, operands, _SetAside(node=node), tuple(results.values()))
        )
        trace.tangents.update(results.values())
        tangents.update((value, new) for value, new in results.items() if is_inexact(value.type.dtype))


def _pull_through(node: Node, linear: set[Value], adjoints: Adjoints) -> None:
    assert node.primitive.pullback is not None
    if any(value in adjoints for value in node.outputs):
        wanted = [value in linear for value in node.inputs]
        cotangents = [adjoints.take(value) for value in node.outputs]
        parts = node.primitive.pullback(_SetAside.of(node).node, cotangents, wanted)
        _distribute(node, parts, linear, adjoints)


def _distribute(node: Node, parts: Tangents, linear: set[Value], adjoints: Adjoints) -> None:
    for value, part in zip(node.inputs, parts, strict=True):
        if value in linear and part is not None:
            adjoints.add(value, part)


def _linearise(node: Node, tangents: dict[Value, Value]) -> None:
    """Add the tangents of the node's results to `tangents`."""
    if tangents.keys().isdisjoint(node.inputs):
        return
    if node.primitive.derivative is None and node.primitive.definition is not None:
        definition = functools.partial(node.primitive.definition, **node.settings)
        graph = closure_of(definition, [value.type for value in node.inputs]).graph
        _, found = graph_jvp(graph, [*map(Tensor.of_value, node.inputs)], _looked_up(node.inputs, tangents))
        tangents.update(_pairs(node.outputs, found))
        return
    if node.primitive.derivative is None:
        raise NotImplementedError(
            f"{node.primitive.name} has no gradient rule; "
            "give it one, or pass its input through gl.stop_gradient"
        )
    results = [Tensor.of_value(value) for value in node.outputs]
    given, operands = _looked_up(node.inputs, tangents), map(Tensor.of_value, node.inputs)
    if is_narrow := needs_widening(node):  # a slope may overflow where its product with the tangent does not
        given = [None if tangent is None else widened(tangent) for tangent in given]
        results, operands = list(map(widened, results)), map(widened, operands)
    found = node.primitive.derivative(
        given, results if len(results) > 1 else results[0], *operands, **node.settings
    )
    for value, tangent in zip(node.outputs, found if isinstance(found, list) else [found], strict=False):
        if tangent is not None:
            tangents[value] = (as_tensor(tangent, value.type.dtype) if is_narrow else tangent)._value()


def _transpose(node: Node, linear: set[Value], adjoints: Adjoints) -> None:
    """Move the cotangent of the node's result to its linear operands."""
    if node.output not in adjoints:
        return
    if node.primitive.transpose is None:
        raise NotImplementedError(
            f"a gradient rule applied {node.primitive.name} to a tangent, but it has no transpose rule; "
            "multiply a tangent by a slope with the 'scale' primitive, or use gl.ops.rules.slopes"
        )
    operands: list[Any] = [value.type if value in linear else Tensor.of_value(value) for value in node.inputs]
    parts = node.primitive.transpose(adjoints.take(node.output), *operands, **node.settings)
    _distribute(node, parts, linear, adjoints)
