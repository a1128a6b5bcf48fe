"""Rules for ops that work element by element, and for random draws."""

from collections.abc import Callable
from typing import Any

from gradloom import nn, random, special
from gradloom.aten.registry import Casting, rule
from gradloom.core.convert import as_tensor
from gradloom.core.tensor import Tensor
from gradloom.ir import Type
from gradloom.ir.types import computed_dtype, int64, is_inexact
from gradloom.ops import arithmetic, complex_parts, elementary, logic
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import stack

_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(elementary, name) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    **{name: getattr(elementary, name) for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "sigmoid")},
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log10", "log1p", "log2")},
    **{name: getattr(elementary, name) for name in ("erf", "erfc", "erfinv", "rsqrt", "sqrt")},
    **{name: getattr(arithmetic, name) for name in ("ceil", "floor", "trunc", "reciprocal", "sign")},
    **{
        f"special_{name}": getattr(special, name)
        for name in ("erfcx", "i0e", "i1e", "log_ndtr", "ndtr", "ndtri")
    },
    **{
        name: getattr(nn, name)
        for name in ("relu", "relu6", "selu", "silu", "mish", "hardsigmoid", "hardswish")
    },
    **{name: getattr(nn, name) for name in ("gelu", "leaky_relu", "hardtanh", "softplus", "elu", "glu")},
    "neg": arithmetic.negative,
    "sgn": arithmetic.sign,
    "round": arithmetic.round,
    "lgamma": special.gammaln,
    "digamma": special.digamma,
    "log_sigmoid": nn.logsigmoid,
    "nan_to_num": lambda x, nan, posinf, neginf: arithmetic.nan_to_num(
        x, nan=nan or 0.0, posinf=posinf, neginf=neginf
    ),
    "exp2": lambda x: 2.0**x,
    "frac": lambda x: x - arithmetic.trunc(x),
    "i0": lambda x: special.i0e(x) * elementary.exp(abs(x)),
    "special_i1": lambda x: special.i1e(x) * elementary.exp(abs(x)),
    "bitwise_not": logic.bitwise_invert,
}
_TESTS = "isfinite", "isinf", "isnan", "logical_not"
_BINARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(arithmetic, name) for name in ("maximum", "minimum", "copysign", "nextafter")},
    **{name: getattr(arithmetic, name) for name in ("remainder", "floor_divide")},
    **{name: getattr(elementary, name) for name in ("atan2", "hypot", "logaddexp")},
    **{
        f"bitwise_{x}": getattr(logic, f"bitwise_{x}")
        for x in ("and", "or", "xor", "left_shift", "right_shift")
    },
    "mul": arithmetic.multiply,
    "xlogy": special.xlogy,
    "igamma": special.gammainc,
    "__lshift__": logic.bitwise_left_shift,
    "__rshift__": logic.bitwise_right_shift,
}
_COMPARISONS = {
    **{f"logical_{name}": getattr(logic, f"logical_{name}") for name in ("and", "or", "xor")},
    "eq": logic.equal,
    "ne": logic.not_equal,
    "lt": logic.less,
    "le": logic.less_equal,
    "gt": logic.greater,
    "ge": logic.greater_equal,
}


def _of_other(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other: function(x, other)


for _name, _function in _UNARY.items():
    rule(_name, casting=Casting.RESULT)(_function)
for _name, _function in _BINARY.items():
    rule(_name, casting=Casting.RESULT)(_of_other(_function))
for _name, _function in _COMPARISONS.items():
    rule(_name, casting=Casting.COMMON)(_of_other(_function))
for _name in _TESTS:
    rule(_name)(getattr(logic, _name))
rule("abs")(arithmetic.abs)
rule("signbit")(lambda x: arithmetic.signbit(x) if is_inexact(x.dtype) else x < 0)
rule("prelu", casting=Casting.RESULT)(nn.prelu)
rule("real")(complex_parts.real)
rule("imag")(complex_parts.imag)
rule("_conj", "conj_physical", "_conj_physical")(complex_parts.conj)
rule("view_as_real")(lambda x: stack([x.real, x.imag], -1))
rule("view_as_complex")(lambda x: x[..., 0] + x[..., 1] * 1j)
rule("complex")(lambda real, imag: real + imag * 1j)
rule("polar")(lambda size, angle: size * elementary.cos(angle) + size * elementary.sin(angle) * 1j)
rule("fmax", casting=Casting.RESULT)(lambda x, other: where((x >= other) | logic.isnan(other), x, other))
rule("fmin", casting=Casting.RESULT)(lambda x, other: where((x <= other) | logic.isnan(other), x, other))
rule("pow", casting=Casting.RESULT)(lambda x, exponent: arithmetic.pow(x, exponent))


def scaled(x: Any, factor: Any) -> Any:
    return x if type(factor) in (int, float, bool) and factor == 1 else x * factor


rule("add", casting=Casting.RESULT)(lambda x, other, alpha: x + scaled(other, alpha))
rule("sub", casting=Casting.RESULT)(lambda x, other, alpha: x - scaled(other, alpha))
rule("rsub", casting=Casting.RESULT)(lambda x, other, alpha: other - scaled(x, alpha))


@rule("fmod", casting=Casting.RESULT)
def _fmod(x: Tensor, other: Any) -> Tensor:
    size = abs(x) % abs(other)
    return where(x < 0, -size, size)


@rule("div", casting=Casting.RESULT)
def _divide(x: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return x // other
    return arithmetic.trunc(x / other) if is_inexact(x.dtype) else (x - _fmod(x, other)) // other


@rule("clamp", "clamp_min", "clamp_max", casting=Casting.RESULT)
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """On a bound, the whole gradient goes to `x`."""
    for bound, is_beyond in ((min, logic.less), (max, logic.greater)):
        if bound is not None:
            x = where(is_beyond(x, bound) | logic.isnan(bound), bound, x)
    return x


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def _where(condition: Tensor, self: Any, other: Any, result: Type) -> Tensor:
    return where(condition, as_tensor(self, result.dtype), as_tensor(other, result.dtype))


rule("masked_fill")(lambda x, mask, value: where(mask, as_tensor(value, x.dtype), x))
rule("threshold", casting=Casting.RESULT)(lambda x, threshold, value: where(x <= threshold, value, x))


@rule("dropout")
def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return nn.dropout(x, p, train and p != 0)


@rule("feature_dropout")
def _feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return nn.dropout2d(x, p) if train and p != 0 else x


def _is_real(dtype: Any = None, **arguments: Any) -> bool:
    dtype = dtype or getattr(arguments.get("self"), "dtype", None)
    return arguments.get("generator") is None and not getattr(dtype, "is_complex", False)


@rule("rand", "rand_like", when=_is_real)
def _uniform(_: Any, result: Type) -> Tensor:
    return random.uniform(result.shape, dtype=result.dtype)


@rule("uniform", when=_is_real, also=("from",))  # `from` cannot name a parameter
def _uniform_within(x: Tensor, to: float, **bounds: float) -> Tensor:
    return random.uniform(x.shape, bounds["from"], to, x.dtype)


@rule("randn", "randn_like", "normal_functional", when=_is_real)
def _normal(_: Any, result: Type, mean: Any = 0.0, std: Any = 1.0) -> Any:
    return random.normal(result.shape, dtype=computed_dtype(result.dtype)) * std + mean


rule("normal", when=_is_real, ignoring=("size",))(
    lambda mean, std, result: _normal(None, result, mean, std).detach()
)


@rule("bernoulli")
def _bernoulli(x: Tensor, result: Type, p: Any = None) -> Tensor:
    return random.uniform(result.shape) < (x if p is None else p)


rule("randint.default")(lambda high, size: random.randint(size, 0, high, int64))
rule("randint.low")(lambda low, high, size: random.randint(size, low, high, int64))
rule("randint_like.default", "randint_like.low_dtype")(
    lambda x, high, low=0: random.randint(x.shape, low, high, int64)
)
rule("randperm")(random.permutation)
rule("exponential")(lambda x, lambd: random.exponential(x.shape, lambd, computed_dtype(x.dtype)))
