"""Pooling: the maximum or the mean of each window, over one, two or three axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from gradloom.core.checks import check_option
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import state
from gradloom.ir.sizes import ceil_div
from gradloom.ops import sliding
from gradloom.ops.arguments import as_shape, integers
from gradloom.ops.arithmetic import minimum
from gradloom.ops.convolution import conv_p
from gradloom.ops.creation import device_for, ones, positions, zeros
from gradloom.ops.gather import pick_along, scatter_along, scatter_p, take_p
from gradloom.ops.manipulation import moveaxis, stack
from gradloom.ops.pooling import with_partial_window
from gradloom.ops.window import PerAxis, Slide, batch_axes, per_axis

# The size of an adaptive pooling's result. None keeps an axis as it is.
Cells: TypeAlias = int | Sequence[int | None]


def _as_batch(name: str, rank: int, x: Tensor) -> Tensor:
    if x.ndim - rank not in (1, 2):
        raise ValueError(f"{name}: expected an input of shape {batch_axes(rank)}, got {x.shape}")
    return x if x.ndim == rank + 2 else x[None]


def _like(x: Tensor, result: Tensor) -> Tensor:
    """Without the batch's axis, if `x` had none."""
    return result if result.ndim == x.ndim else result[0]


def _strides(name: str, stride: PerAxis | None, sizes: tuple[int, ...]) -> tuple[int, ...]:
    if stride is None or not integers(stride):
        return sizes
    return per_axis(name, "stride", stride, 1, len(sizes))


def _pool_window(
    name: str,
    batch: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> tuple[Slide, ...]:
    rank = batch.ndim - 2
    sizes = per_axis(name, "kernel_size", kernel_size, 1, rank)
    strides = _strides(name, stride, sizes)
    widths = per_axis(name, "padding", padding, 0, rank)
    window = tuple(map(Slide, sizes, strides, per_axis(name, "dilation", dilation, 1, rank), widths, widths))
    if any(slide.before > slide.size // 2 for slide in window):
        raise ValueError(f"{name}: expected padding of at most half the kernel size {sizes}, got {padding}")
    if ceil_mode:
        window = tuple(map(with_partial_window, window, batch.shape[2:]))
    sliding.checked(batch.shape, window, name)
    return window


def _max_pool(input: TensorLike, rank: int, return_indices: bool, *geometry: Any) -> Any:
    name, x = f"max_pool{rank}d", as_tensor(input)
    batch = _as_batch(name, rank, x)
    window = _pool_window(name, batch, *geometry)
    if return_indices:
        return tuple(_like(x, part) for part in sliding.max_pool_with_indices(batch, window))
    return _like(x, sliding.max_pool(batch, window))


def _max_unpool(
    input: TensorLike, rank: int, indices: TensorLike, output_size: Any, *geometry: Any
) -> Tensor:
    name, x, places = f"max_unpool{rank}d", as_tensor(input), as_tensor(indices)
    batch, (kernel_size, stride, padding) = _as_batch(name, rank, x), geometry
    sizes = per_axis(name, "kernel_size", kernel_size, 1, rank)
    steps, widths = _strides(name, stride, sizes), per_axis(name, "padding", padding, 0, rank)
    axes = zip(batch.shape[2:], sizes, steps, widths, strict=True)
    least = tuple((extent - 1) * step + size - 2 * width for extent, size, step, width in axes)
    size = least if output_size is None else as_shape(name, output_size)[-rank:]
    if places.shape != x.shape or len(size) != rank:
        raise ValueError(
            f"{name}: expected indices of the input's shape {x.shape} and a size for {rank} axes, "
            f"got {places.shape} and {output_size}"
        )
    leading = batch.shape[:2]
    flat = [part.reshape(*leading, math.prod(batch.shape[2:])) for part in (places, x)]
    empty = zeros((*leading, math.prod(size)), x.dtype, device=device_for(x))
    result = scatter_along(name, functools.partial(bind, scatter_p), empty, flat[0], flat[1], 2)
    return _like(x, result.reshape(*leading, *size))


def _covered(slide: Slide, extent: int, padding: int, device: str | None) -> Tensor:
    """How many places each window has within the axis and `padding` on both sides of it."""
    starts = positions(slide.positions(extent), device) * slide.stride - slide.before
    return (starts + slide.size).clip(None, extent + padding) - starts.clip(-padding)


def _window_sums(batch: Tensor, window: Sequence[Slide]) -> Tensor:
    if len(window) == 1:
        return _window_sums(batch[:, :, None], (Slide(1), *window))[:, :, 0]
    if len(window) == 3:
        return sliding.sum_pool(batch, window)
    # As a depthwise convolution, its gradient has a schedule too.
    channels = batch.shape[1]
    weight = ones((channels, 1, window[0].size, window[1].size), batch.dtype, device=device_for(batch))
    return bind(conv_p, batch, weight, window=window, groups=channels)


@rounds_once
def _avg_pool(
    input: TensorLike, rank: int, geometry: Sequence[Any], count_include_pad: bool, divisor: int | None
) -> Tensor:
    name, (x,) = f"avg_pool{rank}d", promote(input, floating=True)
    if divisor is not None:
        check_option(name, "a divisor_override other than zero", divisor != 0, 0)
    batch, (kernel_size, stride, padding, ceil_mode) = _as_batch(name, rank, x), geometry
    window = _pool_window(name, batch, kernel_size, stride, padding, 1, ceil_mode)
    sums = _like(x, _window_sums(batch, window))
    if divisor is not None:
        return sums / divisor
    if all(slide.before == slide.after and (count_include_pad or not slide.before) for slide in window):
        return sums / math.prod(slide.size for slide in window)
    counts, *others = [
        _covered(slide, extent, slide.before if count_include_pad else 0, device_for(x))
        for slide, extent in zip(window, x.shape[-rank:], strict=True)
    ]
    for other in others:
        counts = counts[..., None] * other
    return sums / counts.astype(x.dtype)


def _cells(name: str, rank: int, x: Tensor, output_size: Cells) -> tuple[int, ...]:
    sizes = output_size if isinstance(output_size, Sequence) else (output_size,) * rank
    if x.ndim - rank not in (1, 2) or len(sizes) != rank or 0 in x.shape[-rank:]:
        raise ValueError(
            f"{name}: expected {batch_axes(rank)}, with elements to pool, and one size or one for each of "
            f"those axes, got {x.shape} and {output_size}"
        )
    wanted = [extent if size is None else size for size, extent in zip(sizes, x.shape[-rank:], strict=True)]
    return per_axis(name, "output_size", wanted, 1, rank)


def _adaptive_avg_pool(input: TensorLike, rank: int, output_size: Cells) -> Tensor:
    (x,) = promote(input, floating=True)
    cells = _cells(f"adaptive_avg_pool{rank}d", rank, x, output_size)
    axes = list(zip(x.shape[-rank:], cells, strict=True))
    if set(cells) == {1} or not (state.any_size or any(extent % count for extent, count in axes)):
        grid = [n for extent, count in axes for n in (count, extent // count)]
        return x.reshape((*x.shape[:-rank], *grid)).mean(range(1 - 2 * rank, 0, 2))
    # Each pass pools the first of the axes, and moves it to the end.
    rest = [slice(None)] * (rank - 1)
    for extent, count in axes:
        spans = (slice(cell * extent // count, ceil_div((cell + 1) * extent, count)) for cell in range(count))
        x = stack([x[..., span, *rest].mean(-rank) for span in spans], axis=-1)
    return x


def _cell_maxima(rows: Tensor, count: int) -> Tensor:
    """Where the first maximum lies in each of `count` cells of the first axis."""
    extent, device = rows.shape[0], device_for(rows)
    cells = positions(count, device)
    starts, lasts = cells * extent // count, ((cells + 1) * extent - 1) // count
    if count == 1 or not (state.any_size or extent % count):
        members = rows.reshape(count, extent // count, *rows.shape[1:])
    else:  # a short cell repeats its last place
        places = starts[:, None] + positions(ceil_div(extent, count) + 1, device)
        members = bind(take_p, rows, minimum(places, lasts[:, None]))
    return members.argmax(1) + starts.reshape(count, *[1] * (rows.ndim - 1))


def _adaptive_max_pool(input: TensorLike, rank: int, output_size: Cells, return_indices: bool) -> Any:
    name, x = f"adaptive_max_pool{rank}d", as_tensor(input)
    cells, pooled, indices = _cells(name, rank, x, output_size), x, None
    # From the last axis back, so that the first of a tie in row-major order wins.
    for axis in reversed(range(x.ndim - rank, x.ndim)):
        places = moveaxis(_cell_maxima(moveaxis(pooled.detach(), axis, 0), cells[axis - x.ndim]), 0, axis)
        pooled = pick_along(name, pooled, places, axis)
        within = 0 if indices is None else pick_along(name, indices, places, axis)
        indices = places * math.prod(x.shape[axis + 1 :]) + within
    return (pooled, indices) if return_indices else pooled


def max_pool1d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool2d`, for (batch, channels, length)."""
    return _max_pool(input, 1, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


@per_frame
def max_pool2d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Each window's maximum, for (batch, channels, height, width). The first of a tie gets the gradient.

    With `return_indices`, it also gives each maximum's place in its flattened image.
    """
    return _max_pool(input, 2, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


@per_frame
def max_pool3d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool2d`, for (batch, channels, depth, height, width)."""
    return _max_pool(input, 3, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


def max_unpool1d(
    input: TensorLike,
    indices: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    return _max_unpool(input, 1, indices, output_size, kernel_size, stride, padding)


def max_unpool2d(
    input: TensorLike,
    indices: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each maximum back at the place that `max_pool2d` gave as its index."""
    return _max_unpool(input, 2, indices, output_size, kernel_size, stride, padding)


def max_unpool3d(
    input: TensorLike,
    indices: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    return _max_unpool(input, 3, indices, output_size, kernel_size, stride, padding)


def avg_pool1d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of (batch, channels, length)."""
    return _avg_pool(input, 1, (kernel_size, stride, padding, ceil_mode), count_include_pad, divisor_override)


@per_frame
def avg_pool2d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of (batch, channels, height, width)."""
    return _avg_pool(input, 2, (kernel_size, stride, padding, ceil_mode), count_include_pad, divisor_override)


@per_frame
def avg_pool3d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of (batch, channels, depth, height, width)."""
    return _avg_pool(input, 3, (kernel_size, stride, padding, ceil_mode), count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: TensorLike, output_size: Cells) -> Tensor:
    return _adaptive_avg_pool(input, 1, output_size)


@per_frame
def adaptive_avg_pool2d(input: TensorLike, output_size: Cells) -> Tensor:
    """The means over a grid of `output_size` nearly equal cells. A size of None keeps the input's."""
    return _adaptive_avg_pool(input, 2, output_size)


@per_frame
def adaptive_avg_pool3d(input: TensorLike, output_size: Cells) -> Tensor:
    return _adaptive_avg_pool(input, 3, output_size)


def adaptive_max_pool1d(input: TensorLike, output_size: Cells, return_indices: bool = False) -> Any:
    return _adaptive_max_pool(input, 1, output_size, return_indices)


@per_frame
def adaptive_max_pool2d(input: TensorLike, output_size: Cells, return_indices: bool = False) -> Any:
    """The maxima of the cells of `adaptive_avg_pool2d`, with ties and indices as in `max_pool2d`."""
    return _adaptive_max_pool(input, 2, output_size, return_indices)


@per_frame
def adaptive_max_pool3d(input: TensorLike, output_size: Cells, return_indices: bool = False) -> Any:
    return _adaptive_max_pool(input, 3, output_size, return_indices)


class _MaxPool(Module):
    """The maximum of each window. The stride defaults to the kernel's size."""

    _function: Any

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: TensorLike) -> Any:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return type(self)._function(input, *geometry, self.return_indices)

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _MaxUnpool(Module):
    _function: Any

    def __init__(self, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def forward(
        self, input: TensorLike, indices: TensorLike, output_size: Sequence[int] | None = None
    ) -> Any:
        return type(self)._function(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class _AvgPool(Module):
    """The mean of each window. The stride defaults to the kernel's size."""

    _function: Any

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding, self.ceil_mode = kernel_size, stride, padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: TensorLike) -> Any:
        geometry = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return type(self)._function(input, *geometry, self.count_include_pad, self.divisor_override)


class _AdaptiveAvgPool(Module):
    _function: Any

    def __init__(self, output_size: Cells) -> None:
        self.output_size = output_size

    def forward(self, input: TensorLike) -> Any:
        return type(self)._function(input, self.output_size)


class _AdaptiveMaxPool(Module):
    _function: Any

    def __init__(self, output_size: Cells, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: TensorLike) -> Any:
        return type(self)._function(input, self.output_size, self.return_indices)


class MaxPool1d(_MaxPool):
    _function = max_pool1d


class MaxPool2d(_MaxPool):
    _function = max_pool2d


class MaxPool3d(_MaxPool):
    _function = max_pool3d


class MaxUnpool1d(_MaxUnpool):
    _function = max_unpool1d


class MaxUnpool2d(_MaxUnpool):
    _function = max_unpool2d


class MaxUnpool3d(_MaxUnpool):
    _function = max_unpool3d


class AvgPool1d(_AvgPool):
    _function = avg_pool1d


class AvgPool2d(_AvgPool):
    _function = avg_pool2d


class AvgPool3d(_AvgPool):
    _function = avg_pool3d


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _function = adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _function = adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _function = adaptive_avg_pool3d


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _function = adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _function = adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _function = adaptive_max_pool3d
