"""Pooling: the maximum or the mean of each window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.core.checks import check_option
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import state
from gradloom.ir.sizes import ceil_div
from gradloom.ops.arguments import integers
from gradloom.ops.convolution import conv_p
from gradloom.ops.creation import device_for, ones, positions
from gradloom.ops.manipulation import stack
from gradloom.ops.pooling import max_pool2d, pool_window
from gradloom.ops.window import Slide, pair


def _covered(slide: Slide, extent: int, padding: int, device: str | None) -> Tensor:
    """How many places each window has within the axis and `padding` on both sides of it."""
    starts = positions(slide.positions(extent), device) * slide.stride - slide.before
    return (starts + slide.size).clip(None, extent + padding) - starts.clip(-padding)


@per_frame
@rounds_once
def avg_pool2d(
    input: TensorLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of (batch, channels, height, width)."""
    if divisor_override is not None:
        check_option("avg_pool2d", "a divisor_override other than zero", divisor_override != 0, 0)
    (x,) = promote(input, floating=True)
    window = pool_window("avg_pool2d", x.shape, kernel_size, stride, padding, 1, ceil_mode)
    images, channels = x if x.ndim == 4 else x[None], x.shape[-3]
    weight = ones((channels, 1, window[0].size, window[1].size), x.dtype, device=device_for(x))
    sums = bind(conv_p, images, weight, window=window, groups=channels)
    sums = sums if x.ndim == 4 else sums[0]
    if divisor_override is not None:
        return sums / divisor_override
    if all(slide.before == slide.after and (count_include_pad or not slide.before) for slide in window):
        return sums / (window[0].size * window[1].size)
    rows, columns = [
        _covered(slide, extent, slide.before if count_include_pad else 0, device_for(x))
        for slide, extent in zip(window, x.shape[-2:], strict=True)
    ]
    return sums / (rows[:, None] * columns).astype(x.dtype)


def _as_row(name: str, input: TensorLike, *settings: tuple[int, Any]) -> list[Any]:
    """Sequences as images one row high, and each setting with the given value for that axis."""
    x = as_tensor(input)
    if x.ndim not in (2, 3):
        raise ValueError(f"{name}: expected an input of shape (batch, channels, length), got {x.shape}")
    return [x[..., None, :], *(None if given is None else (own, *integers(given)) for own, given in settings)]


def max_pool1d(
    input: TensorLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> Tensor:
    x, size, step, widths, gap = _as_row(
        "max_pool1d", input, (1, kernel_size), (1, stride), (0, padding), (1, dilation)
    )
    return max_pool2d(x, size, step, widths, gap, ceil_mode)[..., 0, :]


def avg_pool1d(
    input: TensorLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    x, size, step, widths = _as_row("avg_pool1d", input, (1, kernel_size), (1, stride), (0, padding))
    return avg_pool2d(x, size, step, widths, ceil_mode, count_include_pad, divisor_override)[..., 0, :]


def adaptive_avg_pool1d(input: TensorLike, output_size: int | Sequence[int]) -> Tensor:
    return adaptive_avg_pool2d(*_as_row("adaptive_avg_pool1d", input, (1, output_size)))[..., 0, :]


@per_frame
def adaptive_avg_pool2d(input: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """The means over a grid of `output_size` nearly equal cells. A size of None keeps the input's."""
    (x,) = promote(input, floating=True)
    sizes = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    if x.ndim not in (3, 4) or len(sizes) != 2 or 0 in x.shape[-2:]:
        raise ValueError(
            f"adaptive_avg_pool2d: expected images and two sizes, got {x.shape} and {output_size}"
        )
    extents = x.shape[-2:]
    wanted = [extent if size is None else size for size, extent in zip(sizes, extents, strict=True)]
    cells = pair("adaptive_avg_pool2d", "output_size", wanted, 1)
    if cells == (1, 1) or not (state.any_size or extents[0] % cells[0] or extents[1] % cells[1]):
        grid = (cells[0], extents[0] // cells[0], cells[1], extents[1] // cells[1])
        return x.reshape((*x.shape[:-2], *grid)).mean((-3, -1))
    # Each pass pools the first image axis, and moves it to the end.
    for extent, count in zip(extents, cells, strict=True):
        spans = (slice(cell * extent // count, ceil_div((cell + 1) * extent, count)) for cell in range(count))
        x = stack([x[..., span, :].mean(-2) for span in spans], axis=-1)
    return x


class MaxPool2d(Module):
    """The maximum of each window. The stride defaults to the kernel's size."""

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, input: TensorLike) -> Tensor:
        return max_pool2d(input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class AvgPool2d(Module):
    """The mean of each window. The stride defaults to the kernel's size."""

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding, self.ceil_mode = kernel_size, stride, padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: TensorLike) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool2d(input, *geometry, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool2d(Module):
    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size

    def forward(self, input: TensorLike) -> Tensor:
        return adaptive_avg_pool2d(input, self.output_size)


class MaxPool1d(MaxPool2d):
    def forward(self, input: TensorLike) -> Tensor:
        return max_pool1d(input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class AvgPool1d(AvgPool2d):
    def forward(self, input: TensorLike) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool1d(input, *geometry, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool1d(Module):
    def __init__(self, output_size: int | Sequence[int]) -> None:
        self.output_size = output_size

    def forward(self, input: TensorLike) -> Tensor:
        return adaptive_avg_pool1d(input, self.output_size)
