"""Normalisation."""

import math

from gradloom import linalg
from gradloom.core.tensor import Tensor
from gradloom.nn.normalization import moments
from gradloom.onnx.operators.registry import Untrained, operator
from gradloom.ops import sliding
from gradloom.ops.arguments import as_axis
from gradloom.ops.elementary import rsqrt
from gradloom.ops.elementwise import where
from gradloom.ops.window import Slide


def by_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(like.shape[1], *[1] * (like.ndim - 2))


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Untrained,
    variance: Untrained,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    running = [mean, variance]
    if training_mode or outputs > 1:
        found = moments(x, (0, *range(2, x.ndim)))
        mean, variance = found.mean.ravel(), found.variance.ravel()
        running = [
            old * momentum + new * (1 - momentum) for old, new in zip(running, (mean, variance), strict=True)
        ]
    y = (x - by_channel(mean, x)) * by_channel(scale * rsqrt(variance + epsilon), x) + by_channel(bias, x)
    return y, *running, mean, variance


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return moments(x, range(2, x.ndim)).standardised(epsilon) * by_channel(scale, x) + by_channel(bias, x)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    """ONNX's own body subtracts the squared mean from the mean square, which cancels badly."""
    found = moments(x, range(as_axis("LayerNormalization", axis, x.ndim), x.ndim))
    y = found.standardised(epsilon) * scale
    return y if bias is None else y + bias, found.mean, rsqrt(found.variance + epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21, the scale and the bias were each group's, and not each channel's."""
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    standard = moments(groups, range(2, groups.ndim)).standardised(epsilon)
    scale, bias = (vector.reshape(num_groups, -1, *[1] * (x.ndim - 2)) for vector in (scale, bias))
    return (standard * scale + bias).reshape(x.shape)


@operator("LpNormalization")
def normalize(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return where(norm == 0, 0, x / norm)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Tensor:
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    sums = sliding.sum_pool(squares, [Slide(size, before=(size - 1) // 2, after=size // 2), Slide(1)])
    return x / (bias + alpha / size * sums.reshape(x.shape)) ** beta
