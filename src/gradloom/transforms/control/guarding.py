"""Work that was hoisted out of a `while`, which may take no trip.

Its result is then unused, and gets a zero cotangent. But a product follows IEEE, so that zero times an
operand that is NaN, in work which Python would never have done, would make a gradient NaN.
"""

from collections.abc import Sequence

import numpy as np

from gradloom.core.dispatch import bind, bind_all
from gradloom.core.tensor import Tensor
from gradloom.ir import IRGraph, Kind, Primitive, Value
from gradloom.ir.types import is_inexact
from gradloom.ops.elementwise import where
from gradloom.ops.rules import linear

# In these, an element whose cotangent is zero contributes zero.
_SAFE = (Kind.VIEW, Kind.POINTWISE, Kind.REDUCE, Kind.UPDATE, Kind.INDEXED, Kind.SCATTER)


def _expand(x: Tensor, entered: Tensor) -> Tensor:
    known = entered._value().array
    return x if known is not None and known.all() else where(entered, x, 0)


def _batch(batched: Sequence[bool], x: Tensor, entered: Tensor) -> Tensor:
    if not batched[1]:
        return bind(if_entered_p, x, entered)
    if not batched[0]:  # a weight stays shared, where `where` would copy it for each example
        return bind(if_entered_p, x, entered.any())
    return where(entered.reshape(entered.shape[0], *[1] * (x.ndim - 1)), x, 0)


# Its first operand if the second, one bool, holds. Otherwise nothing reads it, and it is zeros.
if_entered_p: Primitive = Primitive(
    "if_entered",
    Kind.OPAQUE,
    shape=lambda x, entered: x,
    reference=lambda x, entered: np.where(entered, x, np.zeros_like(x)),
    expand=_expand,
    derivative=linear("if_entered"),
    transpose=lambda cotangent, x, entered: [bind(if_entered_p, cotangent, entered), None],
    batch=_batch,
    takes_narrow=True,
)


def inline_guarded(hoisted: IRGraph, operands: Sequence[Tensor], entered: Tensor) -> list[Tensor]:
    """The graph's results, which matter only if the loop is `entered`."""
    known = dict(zip(hoisted.inputs, operands, strict=True))

    def read(value: Value) -> Tensor:
        return known[value] if value in known else Tensor.of_value(value)

    for node in hoisted.nodes:
        inputs = list(map(read, node.inputs))
        if node.primitive.kind not in _SAFE:
            inputs = [bind(if_entered_p, x, entered) if is_inexact(x.dtype) else x for x in inputs]
        known.update(zip(node.outputs, bind_all(node.primitive, *inputs, **node.settings), strict=True))
    return list(map(read, hoisted.outputs))
