"""Integer arithmetic that stays exact, and wraps around, in a runtime.

ONNX Runtime computes sums, products and powers of integers in float64, and has few kernels for uint64.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Tensor
from gradloom.ir import Kind, Node
from gradloom.ir.types import int64, uint64
from gradloom.ops.creation import ones
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import moveaxis
from gradloom.transforms.control import scan

UNCHANGED = ("alias", "arrange", "copy", "stop_gradient")
_ANY_INTEGERS = ("cast", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", *UNCHANGED)
_ARITHMETIC = (Kind.POINTWISE, Kind.REDUCE, Kind.CONTRACT, Kind.SCATTER)
_SAME_BITS_IF_SIGNED = ("negative", "where", "sum", "prod", "cumulative_sum")
_ORDERING = ("max", "min", "argsort")
_SIGN_BIT = np.iinfo(int64).min


def replacement(node: Node) -> Callable[..., Any] | None:
    """A function of the node's operands and settings to translate in its place, if it needs one."""
    if not node.inputs or (dtype := node.inputs[-1].type.dtype).kind not in "biu":
        return None
    name = node.primitive.name
    computes = node.primitive.kind in _ARITHMETIC or name in ("argsort", "cumulative_sum")
    is_narrow = dtype.name not in ("int32", "int64", "uint64")  # runtimes have few kernels for these too
    if (is_narrow and computes and name not in _ANY_INTEGERS) or (
        dtype == uint64 and name in _SAME_BITS_IF_SIGNED
    ):
        return functools.partial(_in_int64, node)
    if dtype == uint64 and name in _ORDERING:
        return functools.partial(_ordered_in_int64, node)
    return _EXACT.get(name)


def _in_int64(node: Node, *operands: Tensor, **settings: Any) -> list[Tensor]:
    converted = [x.astype(int64) for x in operands]
    if node.primitive.name == "where":
        converted[0] = operands[0]
    return bind_all(node.primitive, *converted, **settings)


def _ordered_in_int64(node: Node, x: Tensor, **settings: Any) -> Tensor:
    """With its highest bit flipped, a uint64 keeps its order as an int64."""
    (result,) = bind_all(node.primitive, x.astype(int64) ^ _SIGN_BIT, **settings)
    return result if node.primitive.name == "argsort" else result ^ _SIGN_BIT


def _terms(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The reduced axes as one, at the front."""
    moved = moveaxis(x, axes, range(len(axes)))
    return moved.reshape((math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))


def _sum(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    terms = moveaxis(_terms(x, axes), 0, -1)
    return terms @ ones(terms.shape[-1], x.dtype)


def _product(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    terms = _terms(x, axes)
    total: Tensor = scan(lambda total, row: (total * row, ()), ones(terms.shape[1:], x.dtype), terms)[0]
    return total


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """By repeated squaring. A negative power is rounded towards zero."""

    def step(carry: tuple[Tensor, Tensor, Tensor], _: None) -> tuple[Any, Any]:
        result, square, bits = carry
        return (where((bits & 1) == 1, result * square, result), square * square, bits >> 1), ()

    start = ones(base.shape, int64), base.astype(int64), exponent.astype(uint64)
    result: Tensor = scan(step, start, length=8 * exponent.dtype.itemsize)[0][0]
    if exponent.dtype.kind == "u":
        return result
    return where((exponent < 0) & (base != 1) & (base != -1), 0, result)


_EXACT: dict[str, Callable[..., Tensor]] = {"sum": _sum, "prod": _product, "pow": _power}
