"""Running a graph on a whole batch of examples. A batched tensor has one more axis, its first."""

from collections.abc import Sequence
from typing import Any

from gradloom.core.dispatch import bind_all
from gradloom.core.scope import closure_of
from gradloom.core.tensor import Tensor
from gradloom.ir import IRGraph, Kind, Node, Primitive, Type, Value
from gradloom.ir.primitive import registry
from gradloom.ir.settings import Lineage, Reduction, Scan
from gradloom.ops.rules import all_batched, batch_size, next_axes, repeated, zeros_of


def is_batched(x: Tensor | Type, like: Value) -> bool:
    return len(x.shape) > len(like.type.shape)


def as_batched(x: Tensor, like: Value, size: int) -> Tensor:
    return x if is_batched(x, like) else repeated(x, size)


def run_batched(graph: IRGraph, operands: Sequence[Tensor]) -> list[Tensor]:
    """The graph's results. Those that no batched operand reaches are computed once, and lack the axis."""
    known = dict(zip(graph.inputs, operands, strict=True))

    def read(value: Value) -> Tensor:
        return known[value] if value in known else Tensor.of_value(value)

    for node in graph.nodes:
        known.update(zip(node.outputs, _batch(node, [read(value) for value in node.inputs]), strict=True))
    return [read(value) for value in graph.outputs]


def _batch(node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    primitive, settings = node.primitive, node.settings
    batched = [is_batched(x, value) for x, value in zip(operands, node.inputs, strict=True)]
    if not any(batched):
        return bind_all(primitive, *operands, **settings)
    if primitive.batch is not None and (found := primitive.batch(batched, *operands, **settings)) is not None:
        return found if isinstance(found, list) else [found]
    if primitive.kind is Kind.POINTWISE:
        return bind_all(primitive, *all_batched(batched, operands), **settings)
    if primitive.kind is Kind.REDUCE:
        return bind_all(primitive, *operands, axes=next_axes(Reduction.of(node).axes, operands[0].shape[0]))
    if not batch_size(batched, operands):
        return [repeated(zeros_of(value.type), 0) for value in node.outputs]
    return _one_by_one(primitive, batched, operands, settings)


def _one_by_one(
    primitive: Primitive, batched: Sequence[bool], operands: Sequence[Tensor], settings: dict[str, Any]
) -> list[Tensor]:
    """As a loop over the examples."""
    places = sorted(range(len(operands)), key=lambda place: not batched[place])

    def one(*inputs: Tensor) -> list[Tensor]:
        return bind_all(primitive, *(inputs[places.index(p)] for p in range(len(inputs))), **settings)

    ordered, sliced = [operands[place] for place in places], sum(batched)
    types = [*(Type(x.shape[1:], x.dtype) for x in ordered[:sliced]), *(x.type for x in ordered[sliced:])]
    body, size = closure_of(one, types).graph, batch_size(batched, operands)
    loop = Scan(body=body, carried=0, sliced=sliced, length=size, reverse=False, lineage=Lineage())
    return bind_all(registry["scan"], *ordered, **loop)
