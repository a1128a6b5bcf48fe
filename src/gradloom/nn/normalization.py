"""Normalisation, as functions and as modules, with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.checks import check_not_negative
from gradloom.core.convert import as_tensor, as_tensor_beside, promote
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.narrow import rounds_once
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Shape
from gradloom.ops.arguments import integers
from gradloom.ops.creation import ones, zeros
from gradloom.ops.elementary import sqrt
from gradloom.ops.elementwise import where
from gradloom.ops.gather import refuse
from gradloom.ops.reduction import mean as mean_of
from gradloom.sequence.packed import Packed, masked


class Moments(NamedTuple):
    """Of a tensor, about an `origin` near its mean. All have its axes.

    Normalising magnifies the mean's rounding error, which is all that is left of equal numbers. So the mean
    stays in two parts, and `excess` is that of the `offsets`.
    """

    origin: Tensor
    offsets: Tensor
    excess: Tensor
    variance: Tensor

    @property
    def mean(self) -> Tensor:
        return self.origin + self.excess

    def standardised(self, eps: float) -> Tensor:
        return (self.offsets - self.excess) * (1 / sqrt(self.variance + eps))


def _moments_about(origin: Tensor, x: Tensor, average: Callable[[Tensor], Tensor]) -> Moments:
    """Both sums share one pass. Any origin gives the same function, so it needs no gradient."""
    offsets = x - origin
    excess, square = average(offsets), average(offsets**2)
    return Moments(origin, offsets, excess, where(square <= excess**2, 0, square - excess**2))


def moments(x: Tensor, axes: Sequence[int]) -> Moments:
    average = partial(mean_of, axis=axes, keepdims=True)
    return _moments_about(average(x.detach()), x, average)


def _channel_moments(x: Tensor, average: Callable[[Tensor], Tensor], sample: Tensor) -> Moments:
    """The origin is the mean of a sample, corrected so that equal numbers leave no offset."""
    rough = average(sample.detach())
    return _moments_about(rough + average(sample.detach() - rough), x, average)


def _shaped(name: str, x: Tensor, tensor: TensorLike, shape: Shape, trailing: int) -> Tensor:
    """A tensor of `shape`, ready to broadcast over `trailing` more axes of `x`."""
    if np.shape(tensor) != shape:
        raise ValueError(
            f"{name}: the input needs weights and statistics of shape {shape}, got {np.shape(tensor)}; "
            "check the layer's number of features"
        )
    return as_tensor_beside(tensor, x).reshape((*shape, *[1] * trailing))


def _affine(
    name: str, x: Tensor, weight: TensorLike | None, bias: TensorLike | None, shape: Shape, trailing: int = 0
) -> Tensor:
    x = x if weight is None else x * _shaped(name, x, weight, shape, trailing)
    return x if bias is None else x + _shaped(name, x, bias, shape, trailing)


def _last_axes(name: str, x: Tensor, normalized_shape: int | Sequence[int]) -> range:
    shape = integers(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name}: expected an input whose shape ends in {shape}, got {x.shape}")
    return range(x.ndim - len(shape), x.ndim)


@rounds_once
def batch_norm(
    input: TensorLike | Packed,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Standardise each channel. In training the batch's statistics serve, and move the running ones."""
    name, packed = "batch_norm", input if isinstance(input, Packed) else None
    check_not_negative(name, "eps", eps)
    (x,) = promote(input.rows if isinstance(input, Packed) else input, floating=True)
    count: Any = math.prod(x.shape[:1] + x.shape[2:])
    if x.ndim < 2 or (training and count < 2):
        raise ValueError(
            f"{name}: expected (batch, channels, ...) with, in training, several values for each channel, "
            f"got {x.shape}; use a larger batch, drop a short last one with drop_last, or call eval()"
        )
    channels, trailing = x.shape[1:2], x.ndim - 2
    running = [_shaped(name, x, t, channels, trailing) for t in (running_mean, running_var) if t is not None]
    if len(running) != 2 and (running or not training):
        raise ValueError(f"{name}: expected both running statistics or, in training, neither")
    axes = [0, *range(2, x.ndim)]
    if training and packed is not None:
        real = packed.mask.reshape(-1)
        count = (real.sum() * math.prod(x.shape[2:])).astype(x.dtype)
        refuse(count < 2, f"{name}: expected several frames in training; use a larger batch, or call eval()")
        found = _channel_moments(x, lambda terms: masked(real, terms).sum(axes, keepdims=True) / count, x)
    elif training:  # the first image alone is near enough, which spares a pass over the others
        found = _channel_moments(x, partial(mean_of, axis=axes, keepdims=True), x[:1] if trailing else x)
    if training:
        for statistic, sample in zip(
            running, (found.mean, found.variance * (count / (count - 1))), strict=False
        ):
            statistic += momentum * (sample[0].detach() - statistic)
    offsets, variance = (found.offsets, found.variance) if training else (x - running[0], running[1])
    # With one factor and one term for each channel, the gradient needs only two sums.
    factor = _affine(name, 1 / sqrt(variance + eps), weight, None, channels, trailing)
    if training:
        result = offsets * factor + _affine(name, -found.excess * factor, None, bias, channels, trailing)
    else:
        result = _affine(name, offsets * factor, None, bias, channels, trailing)
    return result if packed is None else packed.map_frames(lambda _: result)


@per_frame
@rounds_once
def layer_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise over the last axes."""
    check_not_negative("layer_norm", "eps", eps)
    (x,) = promote(input, floating=True)
    axes = _last_axes("layer_norm", x, normalized_shape)
    return _affine("layer_norm", moments(x, axes).standardised(eps), weight, bias, x.shape[axes[0] :])


@per_frame
@rounds_once
def rms_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last axes. `eps` defaults to that of the computed dtype."""
    (x,) = promote(input, floating=True)
    axes = _last_axes("rms_norm", x, normalized_shape)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    check_not_negative("rms_norm", "eps", eps)
    scaled = x * (1 / sqrt((x**2).mean(axes, keepdims=True) + eps))
    return _affine("rms_norm", scaled, weight, None, x.shape[axes[0] :])


@per_frame
@rounds_once
def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each example over each group of its channels."""
    check_not_negative("group_norm", "eps", eps)
    (x,) = promote(input, floating=True)
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(
            f"group_norm: expected (batch, channels, ...) in {num_groups} equal groups, got {x.shape}"
        )
    grouped = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    standard = moments(grouped, range(2, grouped.ndim)).standardised(eps)
    return _affine("group_norm", standard.reshape(x.shape), weight, bias, x.shape[1:2], x.ndim - 2)


@rounds_once
def instance_norm(
    input: TensorLike,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Standardise each channel of each example. The running statistics move towards the batch's means."""
    name, (x,) = "instance_norm", promote(input, floating=True)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not use_input_stats):
        raise ValueError(f"{name}: expected both running statistics or, with use_input_stats, neither")
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    check_not_negative(name, "eps", eps)
    count, channels, trailing = math.prod(x.shape[2:]), x.shape[1:2], x.ndim - 2
    if count < 2:
        raise ValueError(
            f"{name}: expected (batch, channels, ...) with several values in each channel, got {x.shape}"
        )
    found = moments(x, range(2, x.ndim))
    for given, sample in ((running_mean, found.mean), (running_var, found.variance * (count / (count - 1)))):
        if given is not None and x.shape[0] != 0:
            statistic = _shaped(name, x, given, channels, trailing)
            statistic += momentum * (sample.detach().mean(0) - statistic)
    return _affine(name, found.standardised(eps), weight, bias, channels, trailing)


class _Scaled(Module):
    """A weight of ones and a bias of zeros, each optional."""

    def __init__(
        self, shape: int | Sequence[int], weight: bool, bias: bool, device: str | None, dtype: Any
    ) -> None:
        self.weight = Parameter(ones(shape, dtype, device=device)) if weight else None
        self.bias = Parameter(zeros(shape, dtype, device=device)) if weight and bias else None


class _Tracking(_Scaled):
    """A normalisation of channels that may keep running statistics."""

    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, affine, bias, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        first = {
            "running_mean": zeros(num_features, dtype),
            "running_var": ones(num_features, dtype),
            "num_batches_tracked": zeros((), int),
        }
        for name, tensor in first.items():
            self.register_buffer(name, tensor if track_running_stats else None)
        self._start_on(device)

    def _check_rank(self, shape: Shape) -> None:
        if len(shape) not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(f"{type(self).__name__}: expected an input of {ranks} axes, got shape {shape}")


class _BatchNorm(_Tracking):
    """With `momentum=None`, the running statistics are the plain mean over all batches."""

    def forward(self, input: TensorLike | Packed) -> Any:
        self._check_rank(np.shape(input.rows if isinstance(input, Packed) else input))
        batches, momentum = self.num_batches_tracked, self.momentum
        if momentum is None and batches is not None:
            momentum = 1 / (batches + 1).astype(self.running_mean.dtype)
        statistics, training = (self.running_mean, self.running_var), self.training or batches is None
        output = batch_norm(
            input,
            *statistics,
            self.weight,
            self.bias,
            training,
            0 if momentum is None else momentum,
            self.eps,
        )
        if self.training and batches is not None:
            batches += 1
        return output


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of (batch, channels) or (batch, channels, length)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of (batch, channels, height, width)."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of (batch, channels, depth, height, width)."""

    _ranks = (5,)


class _InstanceNorm(_Tracking):
    """Unlike batch normalisation, it has neither weights nor running statistics unless asked."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: TensorLike) -> Any:
        return per_frame(self._normalised)(input) if self.running_mean is None else self._normalised(input)

    def _normalised(self, input: TensorLike) -> Any:
        x = as_tensor(input)
        self._check_rank(x.shape)
        batched, own = x.ndim == self._ranks[1], self.training or self.running_mean is None
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        momentum = 0.0 if self.momentum is None else self.momentum
        y = instance_norm(x if batched else x[None], *tensors, own, momentum, self.eps)
        return y if batched else y[0]


class InstanceNorm1d(_InstanceNorm):
    """Instance normalisation of (batch, channels, length)."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Instance normalisation of (batch, channels, height, width)."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Instance normalisation of (batch, channels, depth, height, width)."""

    _ranks = (4, 5)


class LayerNorm(_Scaled):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, bias, device, dtype)
        self.normalized_shape, self.eps = integers(normalized_shape), eps

    def forward(self, input: TensorLike) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Scaled):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, False, device, dtype)
        self.normalized_shape, self.eps = integers(normalized_shape), eps

    def forward(self, input: TensorLike) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Scaled):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: expected num_groups that divides {num_channels} channels, got {num_groups}"
            )
        super().__init__(num_channels, affine, bias, device, dtype)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps

    def forward(self, input: TensorLike) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
