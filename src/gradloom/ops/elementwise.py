"""Operations on each element. Their primitives see operands of one shape and dtype."""

import builtins
import math
import operator
from typing import Any

import numpy as np

from gradloom.codegen import arithmetic, elementary
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import DType, Kind, Primitive, Type
from gradloom.ir.primitive import Rule
from gradloom.ir.types import bool_
from gradloom.ops.manipulation import broadcast_together
from gradloom.ops.rules import Tangents, bilinear, linear, no_slope, slopes, total, zeros_of

_KINDS = {"biuf": "any", "iuf": "numeric", "f": "floating-point", "biu": "integer or bool", "iu": "integer"}


def pointwise(
    name: str,
    reference: Rule,
    scalar: Rule | None = None,
    derivative: Rule | None = None,
    *,
    transpose: Rule | None = None,
    kinds: str = "iuf",
    result: DType | None = None,
) -> Primitive:
    """Declare an op on operands of one type, whose dtype is among `kinds` (NumPy's kind letters)."""

    def shape(*operands: Type) -> Type:
        if len(set(operands)) != 1:
            raise TypeError(f"{name}: expected operands of one type, got {', '.join(map(str, operands))}")
        if operands[0].dtype.kind not in kinds:
            raise TypeError(
                f"{name}: expected {_KINDS[kinds]} operands, got {operands[0].dtype}; "
                "convert them with astype()"
            )
        return Type(operands[0].shape, result or operands[0].dtype)

    return Primitive(name, Kind.POINTWISE, shape, reference, derivative, transpose, scalar)


def _apply(primitive: Primitive, *operands: TensorLike, floating: bool = False) -> Tensor:
    return bind(primitive, *broadcast_together(primitive.name, promote(*operands, floating=floating)))


def _subtract_tangents(tangents: Tangents, *_: Tensor) -> Tensor | None:
    first, second = tangents
    return first if second is None else -second if first is None else first - second


def _transpose_scale(cotangent: Tensor, gate: Any, factor: Any) -> list[Tensor | None]:
    if isinstance(gate, Type):
        return [bind(scale_p, cotangent, factor), None]
    return [None, bind(scale_p, gate, cotangent)]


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
# Zero where `gate` is zero and the product elsewhere, but differentiated as a product. Every chain rule
# multiplies with it, so a zero cotangent never meets an infinite slope and higher derivatives stay right.
scale_p = pointwise(
    "scale",
    lambda gate, factor: np.where(gate == 0, gate, gate * factor),
    lambda gate, factor: gate.equals(0).select(gate, gate * factor),
    bilinear("scale"),
    transpose=_transpose_scale,
    kinds="f",
)
multiply_p = pointwise("multiply", np.multiply, operator.mul, slopes(lambda _, a, b: b, lambda _, a, b: a))
divide_p = pointwise(
    "divide", np.divide, operator.truediv, slopes(lambda _, a, b: 1 / b, lambda y, a, b: -y / b), kinds="f"
)
floor_divide_p = pointwise(
    "floor_divide", np.floor_divide, lambda a, b: arithmetic.floor_divmod(a, b)[0], no_slope
)
remainder_p = pointwise(
    "remainder",
    np.remainder,
    lambda a, b: arithmetic.floor_divmod(a, b)[1],
    slopes(lambda _, a, b: zeros_of(a) + 1, lambda _, a, b: -(a // b)),
)


def _erf(x: Any) -> Any:
    from scipy import special  # slow to import, and needed for little else

    return special.erf(x)


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":
        # Copied, because NumPy turns a repeated exponent of 0.5 into sqrt, which differs at -inf.
        return np.power(base, np.array(exponent, ndmin=1)).reshape(base.shape)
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
abs_p = pointwise("abs", np.abs, builtins.abs, slopes(lambda _, x: sign(x)))
sign_p = pointwise(
    "sign", np.sign, lambda x: (x > 0).select(1, (x < 0).select(-1, x.equals(0).select(0, x))), no_slope
)
floor_p = pointwise("floor", np.floor, lambda x: x.intrinsic("floor"), no_slope, kinds="f")
sqrt_p = pointwise("sqrt", np.sqrt, lambda x: x.intrinsic("sqrt"), slopes(lambda y, x: 0.5 / y), kinds="f")
exp_p = pointwise("exp", np.exp, elementary.exp, slopes(lambda y, x: y), kinds="f")
log_p = pointwise("log", np.log, elementary.log, slopes(lambda _, x: 1 / x), kinds="f")
expm1_p = pointwise("expm1", np.expm1, elementary.expm1, slopes(lambda _, x: exp(x)), kinds="f")
log1p_p = pointwise("log1p", np.log1p, elementary.log1p, slopes(lambda _, x: 1 / (1 + x)), kinds="f")
erf_p = pointwise(
    "erf", _erf, elementary.erf, slopes(lambda _, x: 2 / math.sqrt(math.pi) * exp(-x * x)), kinds="f"
)
tanh_p = pointwise("tanh", np.tanh, elementary.tanh, slopes(lambda y, x: 1 - y * y), kinds="f")
sin_p = pointwise("sin", np.sin, lambda x: x.intrinsic("sin"), slopes(lambda _, x: cos(x)), kinds="f")
cos_p = pointwise("cos", np.cos, lambda x: x.intrinsic("cos"), slopes(lambda _, x: -sin(x)), kinds="f")

equal_p = pointwise("equal", np.equal, lambda a, b: a.equals(b), no_slope, kinds="biuf", result=bool_)
less_p = pointwise("less", np.less, operator.lt, no_slope, kinds="biuf", result=bool_)
less_equal_p = pointwise("less_equal", np.less_equal, operator.le, no_slope, kinds="biuf", result=bool_)

and_p = pointwise("bitwise_and", np.bitwise_and, operator.and_, no_slope, kinds="biu")
or_p = pointwise("bitwise_or", np.bitwise_or, operator.or_, no_slope, kinds="biu")
xor_p = pointwise("bitwise_xor", np.bitwise_xor, operator.xor, no_slope, kinds="biu")
invert_p = pointwise("bitwise_invert", np.invert, operator.invert, no_slope, kinds="biu")
left_shift_p = pointwise("bitwise_left_shift", np.left_shift, arithmetic.shift_left, no_slope, kinds="iu")
right_shift_p = pointwise("bitwise_right_shift", np.right_shift, arithmetic.shift_right, no_slope, kinds="iu")


def _where_type(condition: Type, if_true: Type, if_false: Type) -> Type:
    if if_true != if_false or condition != Type(if_true.shape, bool_):
        raise TypeError(
            f"where: expected a bool and two like operands, got {condition}, {if_true}, {if_false}"
        )
    return if_true


where_p = Primitive(
    "where",
    Kind.POINTWISE,
    shape=_where_type,
    reference=np.where,
    scalar=lambda condition, if_true, if_false: condition.select(if_true, if_false),
    derivative=linear("where"),
    transpose=lambda cotangent, chosen, *_: [None, where(chosen, cotangent, 0), where(chosen, 0, cotangent)],
)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where `condition` holds, else `x2`. The side not chosen brings no NaN into the gradient."""
    return bind(where_p, *broadcast_together("where", [as_tensor(condition, bool_), *promote(x1, x2)]))


@behind_method
def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    x1, x2 = promote(x1, x2)
    return _apply(or_p if x1.dtype == bool_ else add_p, x1, x2)


@behind_method
def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(subtract_p, x1, x2)


@behind_method
def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    x1, x2 = promote(x1, x2)
    return _apply(and_p if x1.dtype == bool_ else multiply_p, x1, x2)


@behind_method
def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(divide_p, x1, x2, floating=True)


@behind_method
def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The quotient rounded down. An integer divided by zero gives 0."""
    return _apply(floor_divide_p, x1, x2)


@behind_method
def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(remainder_p, x1, x2)


@behind_method
def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` to the power `x2`. An integer's negative power is rounded towards zero."""
    if isinstance(x2, int | float) and x2 in (2, 3):
        x = promote(x1, x2)[0]
        return x * x if x2 == 2 else x * x * x
    return _apply(pow_p, x1, x2)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(maximum_p, x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(minimum_p, x1, x2)


@behind_method
def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` held between the bounds. On a bound its slope is 1."""
    x = as_tensor(x).copy()
    x = x if min is None else where(less(x, min) | isnan(min), min, x)
    return x if max is None else where(greater(x, max) | isnan(max), max, x)


@behind_method
def negative(x: TensorLike, /) -> Tensor:
    return _apply(negative_p, x)


@behind_method
def positive(x: TensorLike, /) -> Tensor:
    return as_tensor(x).copy()


@behind_method
def abs(x: TensorLike, /) -> Tensor:
    return _apply(abs_p, x)


def sign(x: TensorLike, /) -> Tensor:
    return _apply(sign_p, x)


def square(x: TensorLike, /) -> Tensor:
    return pow(x, 2)


def floor(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    return _apply(floor_p, x) if x.dtype.kind == "f" else x.copy()


def ceil(x: TensorLike, /) -> Tensor:
    return -floor(negative(x))


def sqrt(x: TensorLike, /) -> Tensor:
    return _apply(sqrt_p, x, floating=True)


def exp(x: TensorLike, /) -> Tensor:
    return _apply(exp_p, x, floating=True)


def log(x: TensorLike, /) -> Tensor:
    return _apply(log_p, x, floating=True)


def expm1(x: TensorLike, /) -> Tensor:
    return _apply(expm1_p, x, floating=True)


def log1p(x: TensorLike, /) -> Tensor:
    return _apply(log1p_p, x, floating=True)


def erf(x: TensorLike, /) -> Tensor:
    return _apply(erf_p, x, floating=True)


def tanh(x: TensorLike, /) -> Tensor:
    return _apply(tanh_p, x, floating=True)


def sin(x: TensorLike, /) -> Tensor:
    return _apply(sin_p, x, floating=True)


def cos(x: TensorLike, /) -> Tensor:
    return _apply(cos_p, x, floating=True)


@behind_method
def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(equal_p, x1, x2)


@behind_method
def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return ~equal(x1, x2)


@behind_method
def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(less_p, x1, x2)


@behind_method
def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(less_equal_p, x1, x2)


@behind_method
def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return less(x2, x1)


@behind_method
def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return less_equal(x2, x1)


def isnan(x: TensorLike, /) -> Tensor:
    return not_equal(x, x)


def isinf(x: TensorLike, /) -> Tensor:
    return abs(promote(x, floating=True)[0]) == np.inf


def isfinite(x: TensorLike, /) -> Tensor:
    return abs(promote(x, floating=True)[0]) < np.inf


@behind_method
def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(and_p, x1, x2)


@behind_method
def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(or_p, x1, x2)


@behind_method
def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(xor_p, x1, x2)


@behind_method
def bitwise_invert(x: TensorLike, /) -> Tensor:
    return _apply(invert_p, x)


@behind_method
def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(left_shift_p, x1, x2)


@behind_method
def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply(right_shift_p, x1, x2)


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return as_tensor(x1, bool_) & as_tensor(x2, bool_)


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return as_tensor(x1, bool_) | as_tensor(x2, bool_)


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return as_tensor(x1, bool_) ^ as_tensor(x2, bool_)


def logical_not(x: TensorLike, /) -> Tensor:
    return ~as_tensor(x, bool_)
