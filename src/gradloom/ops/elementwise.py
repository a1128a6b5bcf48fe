"""Declaring and applying ops on each element, and the two that every chain rule rests on."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import state
from gradloom.ir import Array, DType, Kind, Primitive, Shape, Type
from gradloom.ir.devices import gpu_is_in_use
from gradloom.ir.primitive import Rule, without_warnings
from gradloom.ir.types import bool_, check_fits, kind_of
from gradloom.ops.arguments import common_shape
from gradloom.ops.manipulation import broadcast_together
from gradloom.ops.rules import bilinear, linear
from gradloom.ops.views import broadcast_p

_KINDS = {"i": "integer", "u": "integer", "b": "bool", "f": "real floating-point", "c": "complex"}
_LEAST_SCANNED = 8192


def pointwise(
    name: str,
    reference: Rule,
    scalar: Rule | None = None,
    derivative: Rule | None = None,
    *,
    transpose: Rule | None = None,
    kinds: str = "iufc",
    result: DType | None = None,
) -> Primitive:
    """Declare an op on operands of one type, whose dtype is among `kinds` (NumPy's kind letters)."""

    def shape(*operands: Type, **settings: Any) -> Type:
        if operands.count(operands[0]) != len(operands):
            raise TypeError(f"{name}: expected operands of one type, got {', '.join(map(str, operands))}")
        if kind_of(operands[0].dtype) not in kinds:
            expected = " or ".join(dict.fromkeys(word for kind, word in _KINDS.items() if kind in kinds))
            raise TypeError(
                f"{name}: expected {expected} operands, got {operands[0].dtype}; convert them with astype()"
            )
        return Type(operands[0].shape, result or operands[0].dtype)

    return Primitive(name, Kind.POINTWISE, shape, reference, derivative, transpose, scalar)


def apply(primitive: Primitive, *operands: TensorLike, floating: bool = False) -> Tensor:
    """Apply a pointwise op to operands of any shapes and dtypes that broadcast and promote."""
    return broadcast_and_bind(primitive, promote(*operands, floating=floating))


def broadcast_and_bind(primitive: Primitive, operands: Sequence[Tensor]) -> Tensor:
    """Most ops of any program come through here, so it makes no tensors for the broadcast operands."""
    shape = operands[0].shape
    for x in operands:
        if x.shape != shape and x.shape:
            shape = common_shape(primitive.name, shape, x.shape) if shape else x.shape
    if (trace := state.trace) is not None:
        values = []
        for x in operands:
            value = x._value()
            if x.shape != shape:
                (value,) = trace.apply(broadcast_p, (value,), {"shape": shape})
            values.append(value)
        return Tensor.of_value(trace.apply(primitive, values, {})[0])
    if type(primitive.reference) is not np.ufunc or gpu_is_in_use():
        return bind(primitive, *broadcast_together(primitive.name, operands))
    # A ufunc broadcasts by itself, and its result is always fresh.
    arrays, portable = [], True
    for x in operands:
        arrays.append(x._array())
        portable = portable and (x._storage.portable or not x.shape)
    check_fits(_result_bytes(primitive, shape, operands[0].dtype), primitive.name)
    result = without_warnings.copy().run(primitive.reference, *arrays, order="C")
    return Tensor.of_array(np.asarray(result), portable)


@functools.lru_cache(maxsize=4096)
def _result_bytes(primitive: Primitive, shape: Shape, dtype: DType) -> int:
    """Of a ufunc's result, for operands that have been promoted. The shape rule raises its errors."""
    return primitive.infer((Type(shape, dtype),) * primitive.reference.nin, {}).nbytes  # type: ignore[attr-defined]


def _transpose_scale(cotangent: Tensor, gate: Any, factor: Any) -> list[Tensor | None]:
    if isinstance(gate, Type):
        return [cotangent * factor if state.strict_gradients else bind(scale_p, cotangent, factor), None]
    return [None, bind(scale_p, gate, cotangent)]


# Zero where `gate` is zero and the product elsewhere, but differentiated as a product. Every chain rule
# multiplies with it, so a zero cotangent never meets an infinite slope and higher derivatives stay right.
scale_p = pointwise(
    "scale",
    lambda gate, factor: np.where(gate == 0, gate, gate * factor),
    lambda gate, factor: gate.equals(0).select(gate, gate * factor),
    bilinear("scale"),
    transpose=_transpose_scale,
    kinds="fc",
)


def _where_type(condition: Type, if_true: Type, if_false: Type) -> Type:
    if if_true != if_false or condition != Type(if_true.shape, bool_):
        raise TypeError(
            f"where: expected a bool and two like operands, got {condition}, {if_true}, {if_false}"
        )
    return if_true


def _where(condition: Array, if_true: Array, if_false: Array) -> Array:
    # Many a `where` guards against something rare, and NumPy's takes ten times as long as a copy.
    if type(condition) is np.ndarray and condition.size > _LEAST_SCANNED and not condition.any():
        return if_false
    return np.where(condition, if_true, if_false)


where_p = Primitive(
    "where",
    Kind.POINTWISE,
    shape=_where_type,
    reference=_where,
    scalar=lambda condition, if_true, if_false: condition.select(if_true, if_false),
    derivative=linear("where"),
    transpose=lambda cotangent, chosen, *_: [None, where(chosen, cotangent, 0), where(chosen, 0, cotangent)],
)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where `condition` holds, else `x2`. The side not chosen brings no NaN into the gradient."""
    return broadcast_and_bind(where_p, [as_tensor(condition, bool_), *promote(x1, x2)])
