"""Comparisons, tests of numbers, and ops on bits."""

import functools
import math
import operator

import numpy as np

from gradloom.codegen import arithmetic
from gradloom.core.checks import check_not_negative
from gradloom.core.convert import as_tensor, is_number_list, is_scalar, promote
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Primitive
from gradloom.ir.types import bool_, float64, is_inexact
from gradloom.ops.elementwise import apply, pointwise
from gradloom.ops.rules import no_slope

equal_p = pointwise("equal", np.equal, lambda a, b: a.equals(b), no_slope, kinds="biufc", result=bool_)
less_p = pointwise("less", np.less, operator.lt, no_slope, kinds="biuf", result=bool_)
less_equal_p = pointwise("less_equal", np.less_equal, operator.le, no_slope, kinds="biuf", result=bool_)

and_p = pointwise("bitwise_and", np.bitwise_and, operator.and_, no_slope, kinds="biu")
or_p = pointwise("bitwise_or", np.bitwise_or, operator.or_, no_slope, kinds="biu")
xor_p = pointwise("bitwise_xor", np.bitwise_xor, operator.xor, no_slope, kinds="biu")
invert_p = pointwise("bitwise_invert", np.invert, operator.invert, no_slope, kinds="biu")
left_shift_p = pointwise("bitwise_left_shift", np.left_shift, arithmetic.shift_left, no_slope, kinds="iu")
right_shift_p = pointwise("bitwise_right_shift", np.right_shift, arithmetic.shift_right, no_slope, kinds="iu")


def _compare(primitive: Primitive, x1: TensorLike, x2: TensorLike) -> Tensor:
    try:
        return apply(primitive, x1, x2)
    except OverflowError:  # an integer beyond the tensor's dtype compares as an infinity does
        return apply(primitive, _integer_as_infinity(x1), _integer_as_infinity(x2))


def _integer_as_infinity(x: TensorLike) -> TensorLike:
    if not isinstance(x, int | np.integer):
        return x
    return math.inf if x > 0 else -math.inf


@behind_method
def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _compare(equal_p, x1, x2)


@behind_method
def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return ~equal(x1, x2)


@behind_method
def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _compare(less_p, x1, x2)


@behind_method
def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _compare(less_equal_p, x1, x2)


@behind_method
def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return less(x2, x1)


@behind_method
def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return less_equal(x2, x1)


def isnan(x: TensorLike, /) -> Tensor:
    return not_equal(x, x)


def _magnitudes(x: TensorLike) -> list[Tensor]:
    (x,) = promote(x, floating=True)
    return [abs(x.real), abs(x.imag)] if x.dtype.kind == "c" else [abs(x)]


def isinf(x: TensorLike, /) -> Tensor:
    return functools.reduce(operator.or_, (part == math.inf for part in _magnitudes(x)))


def isfinite(x: TensorLike, /) -> Tensor:
    return functools.reduce(operator.and_, (part < math.inf for part in _magnitudes(x)))


def _as_inexact(x: TensorLike) -> Tensor:
    """Integers become float64, since float32 would merge those beyond 2**24."""
    x = as_tensor(x)
    return x if is_inexact(x.dtype) else x.astype(float64)


def _has_no_dtype(x: TensorLike) -> bool:
    return is_scalar(x) or is_number_list(x)


def isclose(
    a: TensorLike, b: TensorLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `a` is within `atol + rtol * abs(b)` of `b`."""
    for what, tolerance in (("rtol", rtol), ("atol", atol)):
        check_not_negative("isclose", what, tolerance if is_scalar(tolerance) else as_tensor(tolerance))
    operands = promote(a, b) if _has_no_dtype(a) and _has_no_dtype(b) else (a, b)
    a, b = promote(*(x if _has_no_dtype(x) else _as_inexact(x) for x in operands))
    return (a == b) | (isfinite(b) & (abs(a - b) <= atol + rtol * abs(b))) | (isnan(a) & isnan(b) & equal_nan)


@behind_method
def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(and_p, x1, x2)


@behind_method
def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(or_p, x1, x2)


@behind_method
def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(xor_p, x1, x2)


@behind_method
def bitwise_invert(x: TensorLike, /) -> Tensor:
    return apply(invert_p, x)


@behind_method
def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(left_shift_p, x1, x2)


@behind_method
def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return apply(right_shift_p, x1, x2)


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return as_tensor(x1, bool_) & as_tensor(x2, bool_)


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return as_tensor(x1, bool_) | as_tensor(x2, bool_)


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return as_tensor(x1, bool_) ^ as_tensor(x2, bool_)


def logical_not(x: TensorLike, /) -> Tensor:
    return ~as_tensor(x, bool_)
