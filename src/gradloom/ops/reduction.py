"""Reductions along axes."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.codegen import arithmetic
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Array, DType, Kind, Primitive, Shape, Type
from gradloom.ir.types import as_dtype, bool_, float64, int64, uint64
from gradloom.ops.arguments import Axes, as_axes, as_axis, takes_axis
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import exp, isfinite, isnan, log, scale_p, sqrt, where
from gradloom.ops.manipulation import broadcast_to, reshape
from gradloom.ops.rules import Tangents, linear


def _reduced_type(x: Type, *, axes: Sequence[int]) -> Type:
    return Type(tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes), x.dtype)


def _with_kept_axes(reduced: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    return reshape(reduced, [1 if axis in axes else extent for axis, extent in enumerate(shape)])


def _spread(reduced: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    return broadcast_to(_with_kept_axes(reduced, shape, axes), shape)


def _sum(x: Array, *, axes: tuple[int, ...]) -> Any:
    return x.sum(axes, dtype=float64 if x.dtype.kind == "f" else x.dtype).astype(x.dtype)


sum_p = Primitive(
    "sum",
    Kind.REDUCE,
    shape=_reduced_type,
    reference=_sum,
    scalar=lambda a, b: a + b,
    neutral=lambda dtype: 0,
    derivative=linear("sum"),
    transpose=lambda cotangent, x, axes: [_spread(cotangent, x.shape, axes)],
)


def _share_among_ties(tangents: Tangents, result: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    assert tangents[0] is not None
    winners = ((x == _spread(result, x.shape, axes)) | isnan(x)).astype(x.dtype)
    picked = bind(sum_p, where(winners, tangents[0], 0), axes=axes)
    return bind(scale_p, picked, 1 / bind(sum_p, winners, axes=axes))


def _extreme(
    name: str, reference: Callable[..., Any], scalar: Callable[..., Any], largest: bool
) -> Primitive:
    def shape(x: Type, *, axes: tuple[int, ...]) -> Type:
        if builtins.any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"{name}: expected at least one element along axes {axes}, got shape {x.shape}")
        return _reduced_type(x, axes=axes)

    def neutral(dtype: DType) -> float:
        if dtype.kind in "iu":
            return np.iinfo(dtype).min if largest else np.iinfo(dtype).max
        return (-math.inf if largest else math.inf) if dtype.kind == "f" else not largest

    return Primitive(
        name, Kind.REDUCE, shape, lambda x, axes: reference(x, axes), _share_among_ties, None, scalar, neutral
    )


max_p = _extreme("max", np.max, arithmetic.maximum, largest=True)
min_p = _extreme("min", np.min, arithmetic.minimum, largest=False)


def _reduce(primitive: Primitive, x: Tensor, axis: Axes, keepdims: bool, name: str | None = None) -> Tensor:
    axes = tuple(sorted(as_axes(name or primitive.name, axis, x.ndim)))
    result = bind(primitive, x, axes=axes)
    return _with_kept_axes(result, x.shape, axes) if keepdims else result


def _count(name: str, x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[index] for index in as_axes(name, axis, x.ndim))


@behind_method
@takes_axis
def sum(x: TensorLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum. Float32 is accumulated in float64; bools and integers give 64-bit integers."""
    x = as_tensor(x)
    dtype = {"f": x.dtype, "u": uint64}.get(x.dtype.kind, int64) if dtype is None else as_dtype(dtype)
    if dtype == bool_:
        return any(x, axis, keepdims=keepdims)
    return _reduce(sum_p, as_tensor(x, dtype), axis, keepdims)


@behind_method
@takes_axis
def mean(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    (x,) = promote(x, floating=True)
    return _reduce(sum_p, x, axis, keepdims, "mean") / _count("mean", x, axis)


@behind_method
@takes_axis
def var(x: TensorLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    (x,) = promote(x, floating=True)
    count = builtins.max(_count("var", x, axis) - correction, 0)
    return sum((x - mean(x, axis, keepdims=True)) ** 2, axis, keepdims=keepdims) / count


@behind_method
@takes_axis
def std(x: TensorLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    variance = var(x, axis, correction=correction, keepdims=keepdims)
    return where(variance == 0, 0, sqrt(variance))  # a norm, so its slope at 0 is 0


@behind_method
@takes_axis
def max(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return _reduce(max_p, as_tensor(x), axis, keepdims)


@behind_method
@takes_axis
def min(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return _reduce(min_p, as_tensor(x), axis, keepdims)


@behind_method
@takes_axis
def any(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(sum_p, as_tensor(as_tensor(x, bool_), int64), axis, keepdims, "any") > 0


@behind_method
@takes_axis
def all(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return ~any(~as_tensor(x, bool_), axis, keepdims=keepdims)


def _position(name: str, extreme: Primitive, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return reshape(_position(name, extreme, reshape(x, -1), 0, False), (1,) * x.ndim * keepdims)
    axis = as_axis(name, axis, x.ndim)
    positions = reshape(iota(x.shape[axis]), (x.shape[axis],) + (1,) * (x.ndim - axis - 1))
    winners = (x == _reduce(extreme, x, axis, keepdims=True)) | isnan(x)
    return min(where(winners, positions, x.shape[axis]), axis, keepdims=keepdims)


@behind_method
@takes_axis
def argmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN."""
    return _position("argmax", max_p, as_tensor(x), axis, keepdims)


@behind_method
@takes_axis
def argmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN."""
    return _position("argmin", min_p, as_tensor(x), axis, keepdims)


def stable_shift(x: Tensor, axis: Axes) -> Tensor:
    """What to subtract from `x` so that its exponentials along `axis` cannot overflow."""
    if x.size == 0:
        return sum(x, axis, keepdims=True)
    largest = max(x.detach(), axis, keepdims=True)
    return where(isfinite(largest), largest, 0)


@takes_axis
def logsumexp(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    (x,) = promote(x, floating=True)
    shift = stable_shift(x, as_axes("logsumexp", axis, x.ndim))
    total = sum(exp(x - shift), axis, keepdims=keepdims)
    return where(total == 0, -math.inf, log(total)) + reshape(shift, total.shape)
