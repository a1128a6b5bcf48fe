"""Seeing attention in code that spells it out: a product, a scale, a mask, a bias, softmax and a product.

This happens while tracing, so that the gradient is attention's too. What it stands in for stays in the graph,
and is computed only if something else needs it.
"""

import math
from collections.abc import Callable
from typing import Any

from gradloom.core.tensor import Tensor
from gradloom.core.tracing import active_trace
from gradloom.ir import Node, Value
from gradloom.ir.settings import AlongAxis, Permutation
from gradloom.ir.types import NARROW, kind_of
from gradloom.ops.attention import Extras, attend
from gradloom.ops.composite import keeps_whole
from gradloom.ops.contract import Contraction, Labels, contract
from gradloom.ops.manipulation import permute_dims, reshape

_MOST_NODES_SEARCHED = 64  # from the last, so that tracing stays linear


def product(a: Tensor, b: Tensor, labels: Labels) -> Tensor:
    """`contract`, or attention if that is what it completes."""
    if kind_of(a.dtype) == "f" and a.dtype not in NARROW and keeps_whole([a, b]):
        found = _as_attention(a._value(), b, labels)
        if found is not None:
            return found
    return contract(a, b, labels)


def _changes_nothing(node: Node) -> bool:
    if isinstance(node.settings, Permutation):
        return list(node.settings.axes) == sorted(node.settings.axes)
    return node.primitive.name in ("cast", "copy", "reshape") and node.inputs[0].type == node.output.type


def _made_by(value: Value, *names: str) -> Node | None:
    for node in reversed(active_trace().nodes[-_MOST_NODES_SEARCHED:]):
        if value in node.outputs:
            if _changes_nothing(node) and not active_trace().starts_derivative(node):
                return _made_by(node.inputs[0], *names)
            return node if node.primitive.name in names else None
    return None


def _unbroadcast(value: Value) -> Value:
    while broadcast := _made_by(value, "broadcast"):
        (value,) = broadcast.inputs
    return value


def _number(value: Value) -> float | None:
    """The constant that fills it."""
    source = _unbroadcast(value)
    if source.array is None or source.array.size != 1 or active_trace().is_differentiated(source):
        return None
    return float(source.array.item())


class _ScoreMatcher:
    """Works back from softmax's operand. Each step gives the product at the end, or None."""

    def __init__(self) -> None:
        self.extras: dict[str, Callable[[], Tensor]] = {}
        self.fill = -math.inf
        self.factors: list[tuple[Value, bool]] = []  # and whether each divides

    def biased(self, value: Value) -> Node | None:
        if (total := _made_by(value, "add")) is None:
            return self._masked(value)
        for scores, bias in (total.inputs, total.inputs[::-1]):
            if found := self._masked(scores):
                self.extras["bias"] = lambda: Tensor.of_value(_unbroadcast(bias))  # noqa: B023
                return found
        return None

    def _masked(self, value: Value) -> Node | None:
        if (choice := _made_by(value, "where")) is None:
            return self._scaled(value)
        condition, *sides = choice.inputs
        for place, scores in enumerate(sides):
            if (fill := _number(sides[1 - place])) is not None and (found := self._scaled(scores)):
                flags, self.fill = Tensor.of_value(_unbroadcast(condition)), fill
                self.extras["mask"] = flags.__invert__ if place else lambda: flags  # noqa: B023
                return found
        return None

    def _scaled(self, value: Value) -> Node | None:
        if (step := _made_by(value, "multiply", "divide")) is None:
            return _made_by(value, "contract")
        divides = step.primitive.name == "divide"
        for scores, factor in (step.inputs,) if divides else (step.inputs, step.inputs[::-1]):
            if _unbroadcast(factor).type.size == 1 and (found := self._scaled(scores)):
                self.factors.append((_unbroadcast(factor), divides))
                return found
        return None


def _aligned(x: Tensor, own: str, order: str) -> Tensor:
    """With an axis for each label in `order`, of size 1 where it has none."""
    x = permute_dims(x, [own.index(label) for label in order if label in own])
    extents = iter(x.shape)
    return reshape(x, [next(extents) if label in own else 1 for label in order])


def _as_attention(weights: Value, value: Tensor, labels: Labels) -> Tensor | None:
    softmax, scores = _made_by(weights, "softmax"), _ScoreMatcher()
    if softmax is None or len(labels.a) < 2 or AlongAxis.of(softmax).axis != len(labels.a) - 1:
        return None
    if labels.summed != labels.a[-1] or len(labels.columns) != 1 or labels.a[-2] in labels.b:
        return None
    if (first := scores.biased(softmax.inputs[0])) is None:
        return None
    own = Contraction.of(first).labels
    batch, rows, columns = own.result[:-2], own.result[-2], own.result[-1]
    if len(own.summed) != 1 or rows not in own.rows or columns not in own.columns:
        return None
    query = _aligned(Tensor.of_value(first.inputs[0]), own.a, batch + rows + own.summed)
    key = _aligned(Tensor.of_value(first.inputs[1]), own.b, batch + columns + own.summed)
    value = _aligned(value, labels.b, labels.a[:-2] + labels.summed + labels.columns)
    scale = 1.0
    for factor, divides in scores.factors:
        number: Any = _number(factor)
        if number and math.isfinite(number):
            scale = scale / number if divides else scale * number
        else:
            query = query / Tensor.of_value(factor) if divides else query * Tensor.of_value(factor)
    extras = Extras(**{name: make() for name, make in scores.extras.items()})
    output = attend(query, key, value, extras, scale=scale, fill=scores.fill, causal=False, zeros=False)
    order = labels.a[:-1] + labels.columns
    return permute_dims(output, [order.index(label) for label in labels.result]).copy()
