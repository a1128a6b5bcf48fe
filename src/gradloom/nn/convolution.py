"""Convolution layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.narrow import narrowed, promote_factors
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.nn.dense import Affine
from gradloom.nn.features import pad
from gradloom.ops.arguments import integers
from gradloom.ops.convolution import conv2d, conv_window, input_gradient_p
from gradloom.ops.window import pair

Pair = int | Sequence[int]


def _check_settings(
    owner: Module, in_channels: int, out_channels: int, groups: int, padding_mode: str
) -> None:
    name = type(owner).__name__
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"{name}: expected groups that divide {in_channels} and {out_channels} channels, got {groups}"
        )
    modes = ["zeros"] if isinstance(owner, ConvTranspose2d) else ["zeros", "reflect", "replicate", "circular"]
    if padding_mode not in modes:
        raise ValueError(f"{name}: expected a padding_mode among {modes}, got {padding_mode!r}")


def _padded(layer: Module, x: TensorLike) -> tuple[TensorLike, Pair | str]:
    """The input, and the zeros that the convolution itself should still add."""
    if layer.padding_mode == "zeros":
        return x, layer.padding
    taps = layer.weight.shape[2:]
    window = conv_window(taps, layer.stride, layer.padding, layer.dilation)[-len(taps) :]
    widths = [n for slide in reversed(window) for n in (slide.before, slide.after)]
    return pad(x, widths, layer.padding_mode), 0


def _single(name: str, value: Pair) -> int:
    if len(integers(value)) != 1:
        raise ValueError(f"conv1d: expected {name} as one integer, got {value}")
    return integers(value)[0]


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate (batch, channels, length) with (filters, channels / groups, taps)."""
    x, weight = promote(input, weight)
    if x.ndim not in (2, 3) or weight.ndim != 3:
        raise ValueError(
            f"conv1d: expected (batch, channels, length) and a 3-d weight, got {x.shape} and {weight.shape}"
        )
    widths = padding if isinstance(padding, str) else (0, _single("padding", padding))
    steps, gaps = (1, _single("stride", stride)), (1, _single("dilation", dilation))
    return conv2d(x[..., None, :], weight[:, :, None], bias, steps, widths, gaps, groups)[..., 0, :]


@per_frame
def conv_transpose2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """The transpose of `conv2d`, for a weight of shape (channels, filters / groups, rows, columns)."""
    name, (x, weight) = "conv_transpose2d", promote_factors(input, weight, floating=True)
    if (
        x.ndim not in (3, 4)
        or weight.ndim != 4
        or x.shape[-3] != len(weight)
        or groups < 1
        or len(weight) % groups
    ):
        raise ValueError(
            f"{name}: expected (batch, channels, height, width) and a 4-d weight that starts with those "
            f"channels, in whole groups, got {x.shape}, {weight.shape} and {groups} group(s)"
        )
    if x.ndim == 3:
        return conv_transpose2d(x[None], weight, bias, stride, padding, output_padding, groups, dilation)[0]
    window = conv_window(weight.shape[2:], stride, padding, dilation)
    extras = pair(name, "output_padding", output_padding, 0)
    size = tuple(
        (extent - 1) * slide.stride + slide.reach - slide.before - slide.after + extra
        for extent, slide, extra in zip(x.shape[2:], window, extras, strict=True)
    )
    if min(size) < 1 or any(extra >= slide.stride for extra, slide in zip(extras, window, strict=True)):
        raise ValueError(
            f"{name}: expected output_padding below the stride, and padding that leaves an image, "
            f"got {output_padding}, stride {stride} and an image of {size}"
        )
    y = bind(input_gradient_p, x, weight, size=size, window=window, groups=groups)
    if bias is None:
        return y
    bias, filters = as_tensor(narrowed(bias)), y.shape[1]
    if bias.size != filters or max(bias.shape, default=1) < filters:
        raise ValueError(f"{name}: expected a bias of shape ({filters},), got {bias.shape}")
    return y + bias.reshape(filters, 1, 1)


class Conv2d(Affine):
    """A convolution from (batch, in_channels, height, width) to (batch, out_channels, rows, columns)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        _check_settings(self, in_channels, out_channels, groups, padding_mode)
        self.padding_mode = padding_mode
        rows, columns = conv_window(kernel_size, stride, padding, dilation)
        super().__init__((out_channels, in_channels // groups, rows.size, columns.size), bias, device, dtype)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = (rows.size, columns.size), (rows.stride, columns.stride)
        self.padding = padding if isinstance(padding, str) else pair("Conv2d", "padding", padding, 0)
        self.dilation = rows.dilation, columns.dilation

    def forward(self, input: TensorLike) -> Tensor:
        x, padding = _padded(self, input)
        return conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        defaults = {"kernel_size": None, "stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}
        given = [
            f"{key}={getattr(self, key)!r}" for key, usual in defaults.items() if getattr(self, key) != usual
        ]
        if self.bias is None:
            given.append("bias=False")
        return f"{self.in_channels}, {self.out_channels}, {', '.join(given)}"


class Conv1d(Affine):
    """A convolution from (batch, in_channels, length) to (batch, out_channels, positions)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        _check_settings(self, in_channels, out_channels, groups, padding_mode)
        self.padding_mode = padding_mode
        super().__init__(
            (out_channels, in_channels // groups, _single("kernel_size", kernel_size)), bias, device, dtype
        )
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def forward(self, input: TensorLike) -> Tensor:
        x, padding = _padded(self, input)
        return conv1d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class ConvTranspose2d(Affine):
    """The transpose of a `Conv2d`: with a stride, it makes images larger."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        _check_settings(self, in_channels, out_channels, groups, padding_mode)
        self.padding_mode = padding_mode
        shape = (in_channels, out_channels // groups, *pair("ConvTranspose2d", "kernel_size", kernel_size, 1))
        super().__init__(shape, bias, device, dtype, outputs=out_channels)
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.groups, self.dilation = groups, dilation

    def forward(self, input: TensorLike) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return conv_transpose2d(input, self.weight, self.bias, *geometry)
