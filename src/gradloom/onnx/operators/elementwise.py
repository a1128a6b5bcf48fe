"""Operators on each element."""

import functools
import math
from collections.abc import Callable
from typing import Any

from gradloom import nn, random
from gradloom.core.convert import as_tensor
from gradloom.core.tensor import Tensor
from gradloom.graphs.control import holds
from gradloom.graphs.evaluation import known, unvarying
from gradloom.ir.types import bool_, float32, float64, int32, kind_of
from gradloom.onnx.operators.registry import ElementType, Ints, Untrained, chosen, operator
from gradloom.ops import arithmetic, elementary, logic
from gradloom.ops.creation import ones
from gradloom.ops.elementwise import where

_SAME_NAMES = {
    arithmetic: "Abs Add Ceil Floor Reciprocal Sign",
    elementary: "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p "
    "Sigmoid Sin Sinh Sqrt Tan Tanh",
    logic: "Equal Greater IsNaN Less",
}
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(module, name.lower()) for module, names in _SAME_NAMES.items() for name in names.split()
    },
    "And": logic.logical_and,
    "BitwiseAnd": logic.bitwise_and,
    "BitwiseNot": logic.bitwise_invert,
    "BitwiseOr": logic.bitwise_or,
    "BitwiseXor": logic.bitwise_xor,
    "Div": arithmetic.divide_as_in_c,
    "GreaterOrEqual": logic.greater_equal,
    "HardSwish": nn.hardswish,
    "LessOrEqual": logic.less_equal,
    "Mish": nn.mish,
    "Mul": arithmetic.multiply,
    "Neg": arithmetic.negative,
    "Not": logic.logical_not,
    "Or": logic.logical_or,
    "Relu": nn.relu,
    "Round": arithmetic.round,
    "Softplus": elementary.log1p_exp,
    "Sub": arithmetic.subtract,
    "Where": where,
    "Xor": logic.logical_xor,
    "Identity": lambda x: x,
    "Max": lambda *terms: functools.reduce(arithmetic.maximum, terms),
    "Mean": lambda *terms: functools.reduce(arithmetic.add, terms) / len(terms),
    "Min": lambda *terms: functools.reduce(arithmetic.minimum, terms),
    "PRelu": lambda x, slope: where(x > 0, x, x * slope),
    "Sum": lambda *terms: functools.reduce(arithmetic.add, terms),
}
for _name, _function in _PLAIN.items():
    operator(_name)(_function)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod:
        return a % b
    return (
        arithmetic.copysign(abs(a) % abs(b), a)
        if kind_of(a.dtype) == "f"
        else a - arithmetic.divide_as_in_c(a, b) * b
    )


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    """A known square or cube is a product, which is many times quicker."""
    number = None if exponent.ndim else unvarying(exponent)
    if number is not None and number in (2, 3):
        return base ** int(number)
    if kind_of(base.dtype) != "f" and kind_of(exponent.dtype) == "f":
        return (base.astype(float64) ** exponent).astype(base.dtype)
    return base ** as_tensor(exponent, base.dtype)


@operator("BitShift")
def shift(x: Tensor, y: Tensor, *, direction: str) -> Any:
    return chosen("a direction", direction, {"LEFT": x.__lshift__, "RIGHT": x.__rshift__})(y)


@operator("Cast")
def cast(x: Tensor, *, to: ElementType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(to, copy=False)


@operator("CastLike")
def cast_like(x: Tensor, like: Untrained, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(like.dtype, copy=False)


@operator("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return arithmetic.clip(x, min, max)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return nn.leaky_relu(x, alpha)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return nn.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * nn.elu(x, alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clip(0, 1)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return nn.gelu(x, approximate)


# Draws follow `gl.seed`, as all others do, so a node's own seed goes unused.


@operator("Dropout")
def dropout(
    x: Tensor, ratio: Any = None, training_mode: Untrained | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode is None or (known(training_mode) is not None and not holds(training_mode)):
        return x, ones(x.shape, bool_)
    rate = where(training_mode, as_tensor(0.5 if ratio is None else ratio, x.dtype), 0)
    kept = random.uniform(x.shape) >= rate
    return where(kept, x / (1 - rate), 0), kept


@operator("RandomUniform")
def uniform(
    *, shape: Ints, dtype: ElementType = float32, low: float = 0, high: float = 1, seed: float = 0
) -> Tensor:
    return random.uniform(shape, low, high, dtype)


@operator("RandomNormal")
def normal(
    *, shape: Ints, dtype: ElementType = float32, mean: float = 0, scale: float = 1, seed: float = 0
) -> Tensor:
    return random.normal(shape, mean, scale, dtype)


@operator("RandomUniformLike")
def uniform_like(
    x: Untrained, *, dtype: ElementType | None = None, low: float = 0, high: float = 1, seed: float = 0
) -> Tensor:
    return random.uniform(x.shape, low, high, dtype or x.dtype)


@operator("RandomNormalLike")
def normal_like(
    x: Untrained, *, dtype: ElementType | None = None, mean: float = 0, scale: float = 1, seed: float = 0
) -> Tensor:
    return random.normal(x.shape, mean, scale, dtype or x.dtype)


@operator("Bernoulli")
def bernoulli(chances: Tensor, *, dtype: ElementType | None = None, seed: float = 0) -> Tensor:
    return random.bernoulli(chances.shape, chances).astype(dtype or chances.dtype)


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: ElementType = int32, sample_size: int = 1, seed: float = 0
) -> Tensor:
    return random.categorical((logits.shape[0], sample_size), logits[:, None]).astype(dtype)
