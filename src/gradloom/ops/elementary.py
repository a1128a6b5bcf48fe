"""Roots, exponentials, trigonometry and the error function."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gradloom.codegen import elementary, inverses
from gradloom.codegen.elementary import from_c
from gradloom.core.frames import per_frame
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Array, Primitive
from gradloom.ir.primitive import Rule
from gradloom.ir.types import float_limits
from gradloom.ops.elementwise import apply, pointwise, where
from gradloom.ops.rules import slopes

Unary: TypeAlias = Callable[[TensorLike], Tensor]


def _unary(name: str, reference: Rule, scalar: Rule, slope: Rule, kinds: str = "fc") -> Unary:
    """Declare the op, and give its function. `slope` maps the result and the operand to the derivative."""
    primitive = pointwise(name, reference, scalar, slopes(slope), kinds=kinds)

    def function(x: TensorLike, /) -> Tensor:
        return apply(primitive, x, floating=True)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The {name} of each element. Integers give float32."
    return per_frame(function)


def _from_scipy(name: str) -> Rule:
    def reference(x: Array) -> Any:
        from scipy import special  # slow to import, and needed for little else

        return getattr(special, name)(x).astype(x.dtype)

    return reference


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _root_of_one_plus_square(x: Tensor) -> Tensor:
    return sqrt(1 + 1j * x) * sqrt(1 - 1j * x) if x.dtype.kind == "c" else hypot(x, 1)


def _root_of_one_less_square(x: Tensor) -> Tensor:
    return sqrt(1 - x) * sqrt(1 + x) if x.dtype.kind == "c" else sqrt((1 - x) * (1 + x))


def _root_of_square_less_one(x: Tensor) -> Tensor:
    x = x if x.dtype.kind == "c" else abs(x)
    return sqrt(x - 1) * sqrt(x + 1)  # the root of their product would overflow


def _atan_slope(x: Tensor) -> Tensor:
    return 1 / (1 + 1j * x) / (1 - 1j * x) if x.dtype.kind == "c" else 1 / (1 + x * x)


def _erf_slope(x: Tensor) -> Tensor:
    return 2 / math.sqrt(math.pi) * exp(-x * x)


sqrt: Unary = _unary("sqrt", np.sqrt, lambda x: x.intrinsic("sqrt"), lambda y, x: 0.5 / y)
exp: Unary = _unary("exp", np.exp, elementary.exp, lambda y, x: y)
expm1: Unary = _unary("expm1", np.expm1, elementary.expm1, lambda _, x: exp(x))
log: Unary = _unary("log", np.log, elementary.log, lambda _, x: 1 / x)
log1p: Unary = _unary("log1p", np.log1p, elementary.log1p, lambda _, x: 1 / (1 + x))
log2: Unary = _unary("log2", np.log2, elementary.log2, lambda _, x: 1 / math.log(2) / x)
log10: Unary = _unary("log10", np.log10, from_c("log10"), lambda _, x: 1 / math.log(10) / x)

sin: Unary = _unary("sin", np.sin, elementary.sin, lambda _, x: cos(x))
cos: Unary = _unary("cos", np.cos, elementary.cos, lambda _, x: -sin(x))
tan: Unary = _unary("tan", np.tan, elementary.tan, lambda y, x: 1 + y * y)
asin: Unary = _unary("asin", np.asin, inverses.asin, lambda _, x: 1 / _root_of_one_less_square(x))
acos: Unary = _unary("acos", np.acos, inverses.acos, lambda _, x: -1 / _root_of_one_less_square(x))
atan: Unary = _unary("atan", np.atan, inverses.atan, lambda _, x: _atan_slope(x))

sinh: Unary = _unary("sinh", np.sinh, elementary.sinh, lambda _, x: cosh(x))
cosh: Unary = _unary("cosh", np.cosh, elementary.cosh, lambda _, x: sinh(x))
tanh: Unary = _unary("tanh", np.tanh, elementary.tanh, lambda y, x: 1 - y * y)
asinh: Unary = _unary("asinh", np.asinh, elementary.asinh, lambda _, x: 1 / _root_of_one_plus_square(x))
acosh: Unary = _unary("acosh", np.acosh, elementary.acosh, lambda _, x: 1 / _root_of_square_less_one(x))
atanh: Unary = _unary("atanh", np.atanh, elementary.atanh, lambda _, x: 1 / (1 - x) / (1 + x))

sigmoid: Unary = _unary("sigmoid", _sigmoid, elementary.sigmoid, lambda y, x: y * (1 - y), "f")
log1p_exp: Unary = _unary(
    "log1p_exp", lambda x: np.logaddexp(x, 0), elementary.log1p_exp, lambda _, x: sigmoid(x), "f"
)
erf: Unary = _unary("erf", _from_scipy("erf"), elementary.erf, lambda _, x: _erf_slope(x), "f")
erfc: Unary = _unary("erfc", _from_scipy("erfc"), from_c("erfc"), lambda _, x: -_erf_slope(x), "f")
erfinv: Unary = _unary("erfinv", _from_scipy("erfinv"), inverses.erfinv, lambda y, x: 1 / _erf_slope(y), "f")


def rsqrt(x: TensorLike, /) -> Tensor:
    """1 / sqrt(x)."""
    return 1 / sqrt(x)


def _over_length(part: Tensor, length: Tensor) -> Tensor:
    """A length is a norm, so its slope at 0 is 0."""
    return where(length == 0, 0, part / length)


def _direction(part: Tensor, other: Tensor, length: Tensor) -> Tensor:
    """part / length. A length that overflows or is subnormal is taken again, of scaled parts."""
    subnormal = length < float(float_limits(length.dtype).smallest_normal)
    scale = where(length == math.inf, 0.5, where(subnormal & (length > 0), 2.0**64, 1.0))
    return _over_length(part * scale, hypot(part * scale, other * scale))


hypot_p: Primitive = pointwise(
    "hypot",
    np.hypot,
    elementary.hypot,
    slopes(lambda y, a, b: _direction(a, b, y), lambda y, a, b: _direction(b, a, y)),
    kinds="f",
)


def _over_square(part: Tensor, a: Tensor, b: Tensor) -> Tensor:
    length = hypot(a, b)
    return _over_length(_over_length(part, length), length)


atan2_p = pointwise(
    "atan2",
    np.atan2,
    inverses.atan2,
    slopes(lambda _, a, b: _over_square(b, a, b), lambda _, a, b: _over_square(-a, a, b)),
    kinds="f",
)


def _share_of_sum(mine: Tensor, other: Tensor) -> Tensor:
    """exp(mine) / (exp(mine) + exp(other)). A term of -inf has none, even beside another."""
    gap = where((mine == other) & (abs(mine) == math.inf), where(mine > 0, 0.0, -math.inf), mine - other)
    return exp(-logaddexp(0, -gap))


logaddexp_p: Primitive = pointwise(
    "logaddexp",
    np.logaddexp,
    elementary.logaddexp,
    slopes(lambda _, a, b: _share_of_sum(a, b), lambda _, a, b: _share_of_sum(b, a)),
    kinds="f",
)


def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """sqrt(x1² + x2²), without overflow."""
    return apply(hypot_p, x1, x2, floating=True)


def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The angle of the point (x2, x1), from -π to π."""
    return apply(atan2_p, x1, x2, floating=True)


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """log(exp(x1) + exp(x2)), without overflow."""
    return apply(logaddexp_p, x1, x2, floating=True)
