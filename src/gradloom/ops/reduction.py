"""Reductions along axes."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.codegen import arithmetic
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Array, DType, Kind, Primitive, Shape, Type
from gradloom.ir.primitive import Rule
from gradloom.ir.types import accumulator_dtype, bool_, int64, kind_of, real_dtype
from gradloom.ops.arguments import Axes, as_axes, as_axis, require_real, takes_axis
from gradloom.ops.creation import iota, ones_like
from gradloom.ops.cumulative import as_summand, cumulative_prod
from gradloom.ops.elementary import exp, log, sqrt
from gradloom.ops.elementwise import scale_p, where
from gradloom.ops.gaps import real_places, without_gaps
from gradloom.ops.logic import isfinite, isnan
from gradloom.ops.manipulation import broadcast_to, moveaxis, reshape
from gradloom.ops.rules import Tangents, linear


def _reduced_type(x: Type, *, axes: Sequence[int], shape: Shape | None = None) -> Type:
    kept = tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)
    return Type(kept if shape is None else shape, x.dtype)


def _reference(reduce: Callable[[Array, tuple[int, ...]], Any]) -> Rule:
    def reference(x: Array, *, axes: tuple[int, ...], shape: Shape | None = None) -> Any:
        result = reduce(x, axes).astype(x.dtype, copy=False)
        return result if shape is None else result.reshape(shape)

    return reference


def _with_kept_axes(reduced: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    return reshape(reduced, [1 if axis in axes else extent for axis, extent in enumerate(shape)])


def _spread(reduced: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    return broadcast_to(_with_kept_axes(reduced, shape, axes), shape)


sum_p = Primitive(
    "sum",
    Kind.REDUCE,
    shape=_reduced_type,
    reference=_reference(lambda x, axes: x.sum(axes, accumulator_dtype(x.dtype))),
    scalar=lambda a, b: a + b,
    neutral=lambda dtype: 0,
    derivative=linear("sum"),
    transpose=lambda cotangent, x, axes: [_spread(cotangent, x.shape, axes)],
)


def _product_of_others(tangents: Tangents, result: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """Each factor's slope is the product of those before it and those after, which holds at zeros too."""
    assert tangents[0] is not None
    shape = (math.prod(x.shape[axis] for axis in axes), *result.shape)
    tangent, factors = (reshape(moveaxis(t, axes, range(len(axes))), shape) for t in (tangents[0], x))
    before, after = (cumulative_prod(t, axis=0, include_initial=True)[:-1] for t in (factors, factors[::-1]))
    return bind(sum_p, bind(scale_p, tangent, before * after[::-1]), axes=(0,))


prod_p = Primitive(
    "prod",
    Kind.REDUCE,
    shape=_reduced_type,
    reference=_reference(lambda x, axes: x.prod(axes, accumulator_dtype(x.dtype))),
    scalar=lambda a, b: a * b,
    neutral=lambda dtype: 1,
    derivative=_product_of_others,
)


def _share_among_ties(tangents: Tangents, result: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    assert tangents[0] is not None
    winners = ((x == _spread(result, x.shape, axes)) | isnan(x)).astype(x.dtype)
    picked = bind(sum_p, where(winners, tangents[0], 0), axes=axes)
    return bind(scale_p, picked, 1 / bind(sum_p, winners, axes=axes))


def _extreme(
    name: str, reference: Callable[..., Any], scalar: Callable[..., Any], largest: bool
) -> Primitive:
    def result_type(x: Type, *, axes: tuple[int, ...], shape: Shape | None = None) -> Type:
        require_real(name, x)
        if builtins.any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"{name}: expected at least one element along axes {axes}, got shape {x.shape}")
        return _reduced_type(x, axes=axes, shape=shape)

    def neutral(dtype: DType) -> float:
        if dtype.kind in "iu":
            return np.iinfo(dtype).min if largest else np.iinfo(dtype).max
        if kind_of(dtype) == "f":
            return -math.inf if largest else math.inf
        return not largest

    return Primitive(
        name, Kind.REDUCE, result_type, _reference(reference), _share_among_ties, None, scalar, neutral
    )


max_p = _extreme("max", np.max, arithmetic.maximum, largest=True)
min_p = _extreme("min", np.min, arithmetic.minimum, largest=False)


def _reduce(primitive: Primitive, x: Tensor, axis: Axes, keepdims: bool, name: str | None = None) -> Tensor:
    axes = tuple(sorted(as_axes(name or primitive.name, axis, x.ndim)))
    assert primitive.neutral is not None
    result = bind(primitive, without_gaps(x, axes, primitive.neutral(x.dtype)), axes=axes)
    return _with_kept_axes(result, x.shape, axes) if keepdims else result


def _count(name: str, x: Tensor, axis: Axes) -> int | Tensor:
    axes = as_axes(name, axis, x.ndim)
    count, real = math.prod(x.shape[index] for index in axes), real_places(x, axes)
    return count if real is None else real.sum() * (count // real.size)


@behind_method
@takes_axis
def sum(x: TensorLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum. Float32 is accumulated in float64; bools and integers give 64-bit integers."""
    x = as_summand(x, dtype)
    return any(x, axis, keepdims=keepdims) if x.dtype == bool_ else _reduce(sum_p, x, axis, keepdims)


@behind_method
@takes_axis
def prod(x: TensorLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product, in the dtypes of `sum`. It has its true derivatives at zeros."""
    x = as_summand(x, dtype)
    if x.dtype == bool_:
        return all(x, axis, keepdims=keepdims)
    wide = as_tensor(x, accumulator_dtype(x.dtype))  # partial products may overflow where the whole does not
    return as_tensor(_reduce(prod_p, wide, axis, keepdims), x.dtype)


@takes_axis
def count_nonzero(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(sum_p, as_tensor(as_tensor(x, bool_), int64), axis, keepdims, "count_nonzero")


@behind_method
@takes_axis
@rounds_once
def mean(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    (x,) = promote(x, floating=True)
    return _reduce(sum_p, x, axis, keepdims, "mean") / _count("mean", x, axis)


def in_safe_range(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor | None]:
    """`x` in double precision, where its squares along `axes` neither overflow nor underflow.

    Single precision need only be widened. Double is divided by a power of two, which is also returned.
    """
    wide = accumulator_dtype(x.dtype)
    if wide != x.dtype or not x.size:
        return as_tensor(x, wide), None
    largest = max(abs(x.detach()), axes, keepdims=True)
    tiny = (largest > 0) & (largest < 2.0**-300)
    unit = where(largest > 2.0**300, 2.0**600, where(tiny, 2.0**-700, ones_like(largest)))
    return x / unit, unit


def _scaled_variance(
    name: str, x: Tensor, axis: Axes, correction: float, ddof: float, keepdims: bool
) -> tuple[Tensor, Tensor | None]:
    """The variance of what `in_safe_range` gives, and the unit of that."""
    axes = as_axes(name, axis, x.ndim)
    if correction and ddof and correction != ddof:
        raise ValueError(f"{name}: expected correction or its other name ddof, got {correction} and {ddof}")
    count = _count(name, x, axes) - (correction or ddof)
    count = count.clip(0) if isinstance(count, Tensor) else builtins.max(count, 0)
    x, unit = in_safe_range(x, axes)
    offsets = x - mean(x, axes, keepdims=True)
    variance = sum((offsets * offsets.conj()).real, axes, keepdims=keepdims) / count
    return variance, None if unit is None else reshape(unit, variance.shape)


@behind_method
@takes_axis
def var(
    x: TensorLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False, ddof: float = 0
) -> Tensor:
    """The variance, divided by the count less `correction`, which NumPy calls `ddof`."""
    (x,) = promote(x, floating=True)
    variance, unit = _scaled_variance("var", x, axis, correction, ddof, keepdims)
    return as_tensor(variance if unit is None else variance * unit * unit, real_dtype(x.dtype))


@behind_method
@takes_axis
def std(
    x: TensorLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False, ddof: float = 0
) -> Tensor:
    (x,) = promote(x, floating=True)
    variance, unit = _scaled_variance("std", x, axis, correction, ddof, keepdims)
    root = where(variance == 0, 0, sqrt(variance))  # a norm, so its slope at 0 is 0
    return as_tensor(root if unit is None else root * unit, real_dtype(x.dtype))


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
    return _reduce(sum_p, as_tensor(~as_tensor(x, bool_), int64), axis, keepdims, "all") == 0


def _position(name: str, extreme: Primitive, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        position = _position(name, extreme, reshape(x, -1), 0, keepdims=False)
        return reshape(position, (1,) * x.ndim) if keepdims else position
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
@rounds_once
def logsumexp(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    (x,) = promote(x, floating=True)
    shift = stable_shift(x, as_axes("logsumexp", axis, x.ndim))
    total = sum(exp(x - shift), axis, keepdims=keepdims)
    return where(total == 0, -math.inf, log(total)) + reshape(shift, total.shape)
