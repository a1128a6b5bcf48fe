"""Softmax as one op: its gradient needs only its result, and a product with it can be seen as attention."""

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir.settings import AlongAxis
from gradloom.ops.composite import composite
from gradloom.ops.elementary import exp
from gradloom.ops.elementwise import scale_p
from gradloom.ops.manipulation import broadcast_to
from gradloom.ops.reduction import stable_shift
from gradloom.ops.rules import Tangents, leading, next_axis


def _softmax(x: Tensor, *, axis: int) -> list[Tensor]:
    weights = exp(x - stable_shift(x, axis))
    return [weights * (1 / weights.sum(axis, keepdims=True))]


def _softmax_tangent(tangents: Tangents, result: Tensor, x: Tensor, *, axis: int) -> Tensor:
    assert tangents[0] is not None
    weighted = bind(scale_p, tangents[0], result)
    return weighted - bind(scale_p, broadcast_to(weighted.sum(axis, keepdims=True), x.shape), result)


softmax_p = composite(
    "softmax",
    _softmax,
    lambda x, axis: x,
    settings=AlongAxis,
    derivative=_softmax_tangent,
    expand=_softmax,
    batch=leading("softmax", axis=next_axis),
)
