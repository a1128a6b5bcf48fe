"""Activations, as functions and as modules, with PyTorch's arguments."""

from __future__ import annotations

import math
from typing import Any

from gradloom.core.checks import check_option
from gradloom.core.convert import as_tensor, promote
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.narrow import promote_factors, rounds_once
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ops.arguments import as_axis
from gradloom.ops.composite import compose
from gradloom.ops.creation import full
from gradloom.ops.elementary import erf, exp, expm1, log, log1p_exp, sigmoid, tanh
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import split
from gradloom.ops.reduction import stable_shift
from gradloom.ops.softmax import softmax_p


def deliver(result: Tensor, input: Tensor, inplace: bool) -> Tensor:
    """`result`, written into `input` first if the caller asked for that."""
    if not inplace:
        return result
    input[...] = result
    return input


@per_frame
def relu(input: TensorLike, inplace: bool = False) -> Tensor:
    """max(x, 0), with slope 0 at 0."""
    x = as_tensor(input)
    return deliver(where(x <= 0, 0, x), x, inplace)


def _along(name: str, input: TensorLike, dim: int, dtype: Any, axis: int | None) -> tuple[Tensor, int]:
    (x,) = promote(input if dtype is None else as_tensor(input).astype(dtype), floating=True)
    return x, as_axis(name, dim if axis is None else axis, x.ndim)


@rounds_once
def _softmax(x: Tensor, axis: int) -> Tensor:
    return compose(softmax_p, x, axis=axis)[0]


@rounds_once
def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - stable_shift(x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


@per_frame
def softmax(input: TensorLike, dim: int = -1, *, dtype: Any = None, axis: int | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis, given as PyTorch's `dim` or as `axis`, and in `dtype` if given."""
    return _softmax(*_along("softmax", input, dim, dtype, axis))


@per_frame
def log_softmax(input: TensorLike, dim: int = -1, *, dtype: Any = None, axis: int | None = None) -> Tensor:
    return _log_softmax(*_along("log_softmax", input, dim, dtype, axis))


@per_frame
def leaky_relu(input: TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    x = as_tensor(input)
    return deliver(where(x > 0, x, negative_slope * x), x, inplace)


@per_frame
def relu6(input: TensorLike, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0, 6, inplace)


@per_frame
def elu(input: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above 0, and alpha * (exp(x) - 1) elsewhere."""
    x = as_tensor(input)
    return deliver(where(x > 0, x, alpha * expm1(x)), x, inplace)


@per_frame
def selu(input: TensorLike, inplace: bool = False) -> Tensor:
    """`elu`, scaled to keep a standard normal's mean and variance (Klambauer et al., 2017)."""
    x = as_tensor(input)
    return deliver(1.0507009873554805 * elu(x, 1.6732632423543772), x, inplace)


@per_frame
def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel."""
    x, slopes = promote_factors(input, weight)
    if slopes.size != 1 and slopes.shape != x.shape[1:2]:
        raise ValueError(
            f"prelu: expected one slope or one for each channel of {x.shape}, got {slopes.shape}"
        )
    return where(x > 0, x, x * slopes.reshape((-1, *[1] * (x.ndim - 2)) if slopes.size != 1 else ()))


def _check_bounds(name: str, min_val: float, max_val: float) -> None:
    check_option(name, "min_val no greater than max_val", min_val <= max_val, min_val, max_val)


@per_frame
def hardtanh(input: TensorLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x held between the bounds, with slope 0 on them."""
    _check_bounds("hardtanh", min_val, max_val)
    x = as_tensor(input)
    return deliver(where(x >= max_val, max_val, where(x <= min_val, min_val, x)), x, inplace)


@per_frame
def hardsigmoid(input: TensorLike, inplace: bool = False) -> Tensor:
    x = as_tensor(input)
    return deliver(relu6(x + 3) / 6, x, inplace)


@per_frame
def hardswish(input: TensorLike, inplace: bool = False) -> Tensor:
    x = as_tensor(input)
    return deliver(x * hardsigmoid(x), x, inplace)


@per_frame
def mish(input: TensorLike, inplace: bool = False) -> Tensor:
    x = as_tensor(input)
    return deliver(x * tanh(softplus(x)), x, inplace)


@per_frame
def glu(input: TensorLike, dim: int = -1) -> Tensor:
    """The first half along `dim`, gated by the sigmoid of the second."""
    x = as_tensor(input)
    if x.shape[as_axis("glu", dim, x.ndim)] % 2:
        raise ValueError(f"glu: expected an even size along axis {dim}, to halve it, got shape {x.shape}")
    values, gates = split(x, 2, dim)
    return values * sigmoid(gates)


@per_frame
def silu(input: TensorLike, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    x = as_tensor(input)
    return deliver(x * sigmoid(x), x, inplace)


@per_frame
@rounds_once
def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    """x times the chance that a standard normal is below x."""
    (x,) = promote(input, floating=True)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: expected approximate='none' or 'tanh', got {approximate!r}")
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@per_frame
def logsigmoid(input: TensorLike) -> Tensor:
    return -log1p_exp(-promote(input, floating=True)[0])


@per_frame
def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or x where beta * x is above `threshold`."""
    check_option("softplus", "a beta other than zero", beta != 0, beta)
    (x,) = promote(input, floating=True)
    return where(beta * x > threshold, x, log1p_exp(beta * x) / beta)


class _MayWriteInput(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ReLU(_MayWriteInput):
    def forward(self, input: TensorLike) -> Tensor:
        return relu(input, self.inplace)


class ReLU6(_MayWriteInput):
    def forward(self, input: TensorLike) -> Tensor:
        return relu6(input, self.inplace)


class SELU(_MayWriteInput):
    def forward(self, input: TensorLike) -> Tensor:
        return selu(input, self.inplace)


class SiLU(_MayWriteInput):
    def forward(self, input: TensorLike) -> Tensor:
        return silu(input, self.inplace)


class Mish(_MayWriteInput):
    def forward(self, input: TensorLike) -> Tensor:
        return mish(input, self.inplace)


class Hardsigmoid(_MayWriteInput):
    def forward(self, input: TensorLike) -> Tensor:
        return hardsigmoid(input, self.inplace)


class Hardswish(_MayWriteInput):
    def forward(self, input: TensorLike) -> Tensor:
        return hardswish(input, self.inplace)


class Hardtanh(Module):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        _check_bounds("Hardtanh", min_val, max_val)
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)


class PReLU(Module):
    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: str | None = None, dtype: Any = None
    ) -> None:
        self.weight = Parameter(full(num_parameters, float(init), dtype, device=device))

    def forward(self, input: TensorLike) -> Tensor:
        return prelu(input, self.weight)


class GLU(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: TensorLike) -> Tensor:
        return glu(input, self.dim)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return leaky_relu(input, self.negative_slope, self.inplace)


class ELU(Module):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return elu(input, self.alpha, self.inplace)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: TensorLike) -> Tensor:
        return gelu(input, self.approximate)


class Softplus(Module):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: TensorLike) -> Tensor:
        return softplus(input, self.beta, self.threshold)


class Sigmoid(Module):
    def forward(self, input: TensorLike) -> Tensor:
        return sigmoid(input)


class Tanh(Module):
    def forward(self, input: TensorLike) -> Tensor:
        return tanh(input)


class Softmax(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: TensorLike) -> Tensor:
        return softmax(input, self.dim)


class LogSoftmax(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: TensorLike) -> Tensor:
        return log_softmax(input, self.dim)
