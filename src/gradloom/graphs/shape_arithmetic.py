"""Folding a graph's arithmetic on shapes, where these have run-time sizes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, DType, Kind, Node, Value
from gradloom.ir.settings import Reduction
from gradloom.ir.sizes import is_static, maximum, minimum
from gradloom.ir.substitution import sizes_in
from gradloom.ir.types import int64

# Comparisons are of differences, since `==` would only ask whether two sizes are one expression.
_POINTWISE: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": operator.add,
    "equal": lambda a, b: not a - b,
    "floor_divide": operator.floordiv,
    "less": operator.lt,
    "less_equal": operator.le,
    "maximum": maximum,
    "minimum": minimum,
    "multiply": operator.mul,
    "negative": operator.neg,
    "remainder": operator.mod,
    "sign": lambda a: (a > 0) - (a < 0),
    "subtract": operator.sub,
    "where": lambda condition, a, b: a if condition else b,
}
_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Sizes(NamedTuple):
    """Known integers, of which some are run-time sizes."""

    elements: Array  # of objects
    dtype: DType


class SizesTensor(Tensor):
    """A tensor that still knows the expressions that it holds."""

    __slots__ = ("sizes",)
    sizes: Sizes

    @staticmethod
    def of(sizes: Sizes) -> "SizesTensor":
        flat = as_tensor(sizes.elements.ravel().tolist(), sizes.dtype)
        tensor = SizesTensor.of_value(flat.reshape(sizes.elements.shape)._value())
        tensor.sizes = sizes
        return tensor


class _Unfoldable(Exception):
    pass


def folded(nodes: Sequence[Node], values: Sequence[Value]) -> list[Array | Sizes] | None:
    """The values, which the nodes compute from constants and sizes, or None if that takes floats."""
    known: dict[Value, Array] = {}

    def read(value: Value) -> Array:
        return known[value] if value.array is None else value.array

    for node in nodes:
        operands = list(map(read, node.inputs))
        if all(x.dtype != object for x in operands) and not sizes_in(node.settings):
            known.update(zip(node.outputs, node.primitive.evaluate(operands, node.settings), strict=True))
            continue
        try:
            result = np.asarray(_with_sizes(node, operands), object)
        except _Unfoldable:
            return None
        known[node.output] = result.astype(node.output.type.dtype) if is_static(*result.flat) else result
    return [Sizes(read(x), x.type.dtype) if read(x).dtype == object else read(x) for x in values]


def _boxed(size: Any) -> Array:
    """NumPy would pin a size that it was given bare."""
    box = np.empty((), object)
    box[()] = size
    return box


def _with_sizes(node: Node, operands: Sequence[Array]) -> Array:
    name, dtype = node.primitive.name, node.output.type.dtype
    if name == "size":
        return _boxed(node.settings["size"])
    if dtype.kind not in "ib" or sizes_in(node.settings):
        raise _Unfoldable
    # With an axis in front, no result is a bare size.
    rows = [x.astype(object)[None] for x in operands]
    if name in _POINTWISE:
        return _each(_POINTWISE[name], rows)
    if name == "cast":  # to a narrower dtype, a size must fit
        limits = np.iinfo(dtype if dtype.kind == "i" else int64)
        return _each(
            bool if dtype.kind == "b" else lambda x: x if limits.min <= x <= limits.max else int(x), rows
        )
    if name in _REDUCTIONS and len(Reduction.of(node).axes) == operands[0].ndim:
        return _boxed(functools.reduce(_POINTWISE[_REDUCTIONS[name]], operands[0].flat))
    if name == "broadcast":
        return np.broadcast_to(operands[0], node.output.type.shape)
    if name == "take" and operands[1].dtype != object:
        taken: Array = operands[0][operands[1].clip(0, len(operands[0]) - 1)[None]]
        return taken[0, ...]
    if node.primitive.kind in (Kind.VIEW, Kind.UPDATE) or name in ("concat", "copy"):
        result: Array = node.primitive.reference(*(x.astype(object) for x in operands), **node.settings)
        return result
    raise _Unfoldable


def _each(function: Callable[..., Any], rows: Sequence[Array]) -> Array:
    result: Array = np.frompyfunc(function, len(rows), 1)(*rows)
    return result[0, ...]
