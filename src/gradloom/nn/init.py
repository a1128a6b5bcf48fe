"""Initialisers. Each fills a tensor in place and returns it, with the arguments of `torch.nn.init`."""

from __future__ import annotations

import math

from gradloom import random
from gradloom.core.checks import check_not_negative
from gradloom.core.namespaces import showing
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ops.creation import device_for

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]
__dir__ = showing(__all__)

_GAINS = {
    **dict.fromkeys(("linear", "sigmoid", "conv1d", "conv2d", "conv3d"), 1.0),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 0.75,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights' deviation that makes up for what the nonlinearity takes away."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(
            f"calculate_gain: expected 'leaky_relu' or one of {list(_GAINS)}, got {nonlinearity!r}"
        )
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: TensorLike) -> Tensor:
    tensor[...] = val
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    return constant_(tensor, random.uniform(tensor.shape, a, b, tensor.dtype, device=device_for(tensor)))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    check_not_negative("normal_", "a std", std)
    return constant_(tensor, random.normal(tensor.shape, mean, std, tensor.dtype, device=device_for(tensor)))


def _deviation(tensor: Tensor, gain: float, mode: str) -> float:
    if tensor.ndim < 2:
        raise ValueError(f"expected a weight of at least two axes to initialise, got shape {tensor.shape}")
    fan_out, fan_in = (extent * math.prod(tensor.shape[2:]) for extent in tensor.shape[:2])
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    if mode not in fans:
        raise ValueError(f"expected a mode among {list(fans)}, got {mode!r}")
    return gain / math.sqrt(max(fans[mode], 1))


def _uniform_with_deviation(tensor: Tensor, deviation: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * deviation, math.sqrt(3) * deviation)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return _uniform_with_deviation(tensor, _deviation(tensor, gain, "fan_avg"))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, std=_deviation(tensor, gain, "fan_avg"))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return _uniform_with_deviation(tensor, _deviation(tensor, calculate_gain(nonlinearity, a), mode))


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return normal_(tensor, std=_deviation(tensor, calculate_gain(nonlinearity, a), mode))
