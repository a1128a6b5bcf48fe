"""Arithmetic and rounding."""

import builtins
import operator
import sys
from typing import Any

import numpy as np

from gradloom.codegen import arithmetic
from gradloom.codegen.elementary import from_c
from gradloom.core.convert import as_tensor, is_number_list, is_scalar, promote
from gradloom.core.dispatch import bind
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Primitive
from gradloom.ir.polynomials import as_index
from gradloom.ir.types import bool_, float64, float_limits, is_inexact, kind_of, refuse_narrow
from gradloom.ops.arguments import as_integer
from gradloom.ops.complex_parts import from_parts
from gradloom.ops.elementary import hypot, log
from gradloom.ops.elementwise import apply, broadcast_and_bind, pointwise, scale_p, where
from gradloom.ops.logic import and_p, greater, isfinite, isnan, less, or_p
from gradloom.ops.rules import Tangents, linear, no_slope, slopes, total, zeros_of


def _subtract_tangents(tangents: Tangents, *_: Tensor) -> Tensor | None:
    first, second = tangents
    if second is None:
        return first
    return -second if first is None else first - second


def _share(mine: Tensor, other: Tensor, result: Tensor) -> Tensor:
    """An operand's part in a maximum or minimum: all, none, or half in a tie."""
    return where(mine == other, 0.5, (mine == result).astype(mine.dtype))


add_p = pointwise(
    "add",
    np.add,
    operator.add,
    lambda tangents, *_: total(tangent for tangent in tangents if tangent is not None),
    transpose=lambda cotangent, a, b: [cotangent, cotangent],
)
subtract_p = pointwise(
    "subtract",
    np.subtract,
    operator.sub,
    _subtract_tangents,
    transpose=lambda cotangent, a, b: [cotangent, -cotangent],
)
negative_p = pointwise(
    "negative", np.negative, operator.neg, linear("negative"), transpose=lambda cotangent, x: [-cotangent]
)
multiply_p = pointwise("multiply", np.multiply, operator.mul, slopes(lambda _, a, b: b, lambda _, a, b: a))
divide_p = pointwise(
    "divide", np.divide, operator.truediv, slopes(lambda _, a, b: 1 / b, lambda y, a, b: -y / b), kinds="fc"
)
floor_divide_p = pointwise(
    "floor_divide", np.floor_divide, lambda a, b: arithmetic.floor_divmod(a, b)[0], no_slope, kinds="iuf"
)
remainder_p = pointwise(
    "remainder",
    np.remainder,
    lambda a, b: arithmetic.floor_divmod(a, b)[1],
    slopes(lambda _, a, b: zeros_of(a) + 1, lambda _, a, b: -(a // b)),
    kinds="iuf",
)


def _power(base: Any, exponent: Any) -> Any:
    if is_inexact(base.dtype):
        # Copied, because NumPy turns a repeated exponent of 0.5 into sqrt, which differs at -inf.
        return np.power(base.ravel(), exponent.flatten()).reshape(base.shape)
    if base.dtype.kind == "u":
        return np.power(base, exponent)
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)


pow_p = pointwise(
    "pow",
    _power,
    arithmetic.power,
    slopes(
        lambda _, a, b: bind(scale_p, b, a ** (b - 1)),
        lambda y, a, b: bind(scale_p, y, log(where((a == 0) & (b == 0), 1, a))),
    ),
)
maximum_p = pointwise(
    "maximum",
    np.maximum,
    arithmetic.maximum,
    slopes(lambda y, a, b: _share(a, b, y), lambda y, a, b: _share(b, a, y)),
    kinds="biuf",
)
minimum_p = pointwise("minimum", np.minimum, arithmetic.minimum, maximum_p.derivative, kinds="biuf")
abs_p = pointwise("abs", np.abs, builtins.abs, slopes(lambda _, x: sign(x)), kinds="iuf")
sign_p = pointwise(
    "sign", np.sign, lambda x: (x > 0).select(1, (x < 0).select(-1, x.equals(0).select(0, x))), no_slope
)
floor_p = pointwise("floor", np.floor, lambda x: x.intrinsic("floor"), no_slope, kinds="f")
round_p = pointwise("round", np.rint, lambda x: x.intrinsic("rint"), no_slope, kinds="f")
copysign_p: Primitive = pointwise(
    "copysign",
    np.copysign,
    lambda a, b: a.intrinsic("copysign", b),
    lambda tangents, y, a, b: None if tangents[0] is None else bind(scale_p, tangents[0], sign(a) * sign(y)),
    kinds="f",
)
nextafter_p = pointwise(
    "nextafter", np.nextafter, from_c("nextafter"), lambda tangents, *_: tangents[0], kinds="f"
)


@behind_method
def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    operands = promote(x1, x2)
    return broadcast_and_bind(or_p if operands[0].dtype.kind == "b" else add_p, operands)


@behind_method
def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(subtract_p, x1, x2)


@behind_method
def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    operands = promote(x1, x2)
    return broadcast_and_bind(and_p if operands[0].dtype.kind == "b" else multiply_p, operands)


@behind_method
def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(divide_p, x1, x2, floating=True)


@behind_method
def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The quotient rounded down. An integer divided by zero gives 0."""
    return apply(floor_divide_p, x1, x2)


def divide_as_in_c(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The quotient, which for integers is rounded towards zero."""
    a, b = promote(x1, x2)
    if is_inexact(a.dtype):
        return a / b
    rounded_away = (a % b != 0) & ((a < 0) != (b < 0))
    return a // b + rounded_away.astype(a.dtype)


@behind_method
def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(remainder_p, x1, x2)


@behind_method
def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` to the power `x2`. An integer's negative power is rounded towards zero."""
    if isinstance(x2, int | float) and x2 in (2, 3):
        x = promote(x1, x2)[0]
        return x * x if x2 == 2 else x * x * x
    return apply(pow_p, x1, x2)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(maximum_p, x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(minimum_p, x1, x2)


@behind_method
def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` held between the bounds. On a bound its slope is 1."""
    if is_scalar(x) or is_number_list(x):
        x = promote(x, *(bound for bound in (min, max) if bound is not None))[0]
    x = as_tensor(x).copy()
    if x.dtype.kind in "iu":  # a scalar bound beyond the dtype holds nothing back
        min = None if isinstance(min, int | np.integer) and as_index(min) < np.iinfo(x.dtype).min else min
        max = None if isinstance(max, int | np.integer) and as_index(max) > np.iinfo(x.dtype).max else max
    x = x if min is None else where(less(x, min) | isnan(min), min, x)
    return x if max is None else where(greater(x, max) | isnan(max), max, x)


@behind_method
def negative(x: TensorLike, /) -> Tensor:
    return apply(negative_p, x)


@behind_method
def positive(x: TensorLike, /) -> Tensor:
    return as_tensor(x).copy()


@behind_method
def abs(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    if x.dtype == bool_:
        return x.copy()
    return hypot(x.real, x.imag) if x.dtype.kind == "c" else apply(abs_p, x)


def sign(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    if x.dtype.kind != "c":
        return apply(sign_p, x)
    tiny = float(float_limits(x.dtype).smallest_normal)
    x = where(abs(x) < tiny, x * 2.0**64, x)  # 1 / abs(x) would overflow
    return where(x == 0, 0, x / abs(x))


def square(x: TensorLike, /) -> Tensor:
    return pow(x, 2)


def floor(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    return apply(floor_p, x) if is_inexact(x.dtype) else x.copy()


def ceil(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    return -floor(-x) if is_inexact(x.dtype) else x.copy()


def trunc(x: TensorLike, /) -> Tensor:
    """Rounded towards zero."""
    return where(less(x, 0), ceil(x), floor(x))


@behind_method
@rounds_once
def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """Rounded to the nearest whole number, or to `decimals` places. Halves go to the even side."""
    x, decimals = as_tensor(x), as_integer("round", "decimals", decimals)
    if x.dtype.kind == "c":
        return from_parts(round(x.real, decimals), round(x.imag, decimals))
    scale = 10.0 ** builtins.min(builtins.abs(decimals), sys.float_info.max_10_exp)
    if decimals < 0:
        return (round(as_tensor(x, float64) / scale) * scale).astype(x.dtype)
    if kind_of(x.dtype) != "f":
        return x.copy()
    if not decimals:
        return apply(round_p, x)
    scaled = (x if scale <= float(float_limits(x.dtype).max) else as_tensor(x, float64)) * scale
    # What overflows when scaled has no digits that far behind the point.
    return where(isfinite(scaled), as_tensor(round(scaled) / scale, x.dtype), x.detach())


def reciprocal(x: TensorLike, /) -> Tensor:
    return divide(1, x)


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    return apply(copysign_p, x1, x2, floating=True)


def signbit(x: TensorLike, /) -> Tensor:
    """Whether the sign is negative, as that of -0.0 is."""
    return copysign(1, x) < 0


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    operands = promote(x1, x2, floating=True)
    refuse_narrow("nextafter", operands[0].dtype)  # a wider float's neighbour would round back
    return broadcast_and_bind(nextafter_p, operands)


def nan_to_num(
    x: TensorLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`x` with finite numbers in place of the others. Infinities become the largest by default."""
    x = as_tensor(x)
    if not is_inexact(x.dtype):
        return x.copy()
    if x.dtype.kind == "c":
        real, imaginary = (
            nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in (x.real, x.imag)
        )
        return from_parts(real, imaginary)
    largest = float(float_limits(x.dtype).max)
    above, below = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return where(isnan(x), nan, where(x > largest, above, where(x < -largest, below, x)))
