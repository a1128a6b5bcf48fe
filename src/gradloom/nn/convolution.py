"""Convolution and its transpose, over one, two or three axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.core.convert import as_tensor, promote
from gradloom.core.frames import per_frame
from gradloom.core.narrow import narrowed, promote_factors
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.nn.dense import Affine
from gradloom.nn.features import pad
from gradloom.ops import sliding
from gradloom.ops.arguments import integers
from gradloom.ops.convolution import conv_window
from gradloom.ops.window import PerAxis, Slide, batch_axes, per_axis


def _operands(name: str, rank: int, input: TensorLike, weight: TensorLike, groups: int) -> list[Tensor]:
    x, weight = promote_factors(input, weight, floating=True)
    if x.ndim - rank not in (1, 2) or weight.ndim != rank + 2 or groups < 1:
        raise ValueError(
            f"{name}: expected an input of shape {batch_axes(rank)}, a {rank + 2}-d weight and at "
            f"least one group, got {x.shape}, {weight.shape} and {groups}"
        )
    if groups > 1:  # a group's channels choose the schedule, so they are pinned
        int(weight.shape[0]), int(weight.shape[1])
    return [x, weight]


def _convolve(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
) -> Tensor:
    name = f"conv{rank}d"
    x, weight = _operands(name, rank, input, weight, groups)
    if x.ndim == rank + 1:
        return _convolve(rank, x[None], weight, bias, stride, padding, dilation, groups)[0]
    slides = conv_window(weight.shape[2:], stride, padding, dilation, rank, name)
    if x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ValueError(
            f"{name}: a weight of shape {weight.shape} in {groups} group(s) expects "
            f"{weight.shape[1] * groups} input channels and a whole number of filters for each group, "
            f"got an input of shape {x.shape}; its axes are {batch_axes(rank)}"
        )
    sliding.checked(x.shape, slides, name)
    y = sliding.convolve(x, weight, slides, groups)
    if bias is None:
        return y
    y, bias = promote(y, narrowed(bias))
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"{name}: expected a bias of shape {weight.shape[:1]}, got {bias.shape}")
    return y + bias.reshape(weight.shape[0], *[1] * rank)


def _transposed_size(extents: Sequence[int], slides: Sequence[Slide]) -> list[int]:
    """The smallest of the inputs from which a convolution gives `extents`."""
    return [(n - 1) * s.stride + s.reach - s.before - s.after for n, s in zip(extents, slides, strict=True)]


def _convolve_transposed(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> Tensor:
    name = f"conv_transpose{rank}d"
    x, weight = _operands(name, rank, input, weight, groups)
    if x.ndim == rank + 1:
        settings = stride, padding, output_padding, groups, dilation
        return _convolve_transposed(rank, x[None], weight, bias, *settings)[0]
    if x.shape[1] != weight.shape[0] or weight.shape[0] % groups:
        raise ValueError(
            f"{name}: expected {batch_axes(rank)} and a weight that starts with those channels, "
            f"in whole groups, got {x.shape}, {weight.shape} and {groups} group(s)"
        )
    slides = conv_window(weight.shape[2:], stride, padding, dilation, rank, name)
    extras = per_axis(name, "output_padding", output_padding, 0, rank)
    size = tuple(n + extra for n, extra in zip(_transposed_size(x.shape[2:], slides), extras, strict=True))
    too_wide = any(extra >= max(s.stride, s.dilation) for extra, s in zip(extras, slides, strict=True))
    if too_wide or any(n < 1 for n in size):
        raise ValueError(
            f"{name}: expected output_padding below the stride or the dilation, and padding that leaves a "
            f"result, got {output_padding}, stride {stride}, dilation {dilation} and a result of {size}"
        )
    y = sliding.convolve_transposed(x, weight, slides, size, groups)
    if bias is None:
        return y
    bias, filters = as_tensor(narrowed(bias)), y.shape[1]
    if bias.size != filters or max(bias.shape, default=1) < filters:
        raise ValueError(f"{name}: expected a bias of shape ({filters},), got {bias.shape}")
    return y + bias.reshape(filters, *[1] * rank)


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate (batch, channels, length) with (filters, channels / groups, *kernel)."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@per_frame
def conv2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate (batch, channels, height, width) with (filters, channels / groups, *kernel)."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


@per_frame
def conv3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate (batch, channels, depth, height, width) with (filters, channels / groups, *kernel)."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv1d`, for a weight of shape (channels, filters / groups, *kernel)."""
    return _convolve_transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


@per_frame
def conv_transpose2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv2d`, for a weight of shape (channels, filters / groups, *kernel)."""
    return _convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


@per_frame
def conv_transpose3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv3d`, for a weight of shape (channels, filters / groups, *kernel)."""
    return _convolve_transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


class _SlidingFilters(Affine):
    """What a convolution and its transpose both keep: their settings, with one for each axis."""

    _rank: int
    padding: Any

    def _keep(
        self, channels: tuple[int, int], groups: int, padding_mode: str, modes: list[str], *geometry: Any
    ) -> None:
        """`geometry` is the kernel size, the stride, the padding and the dilation."""
        name, (kernel_size, stride, padding, dilation) = type(self).__name__, geometry
        if groups < 1 or channels[0] % groups or channels[1] % groups:
            raise ValueError(
                f"{name}: expected groups that divide {channels[0]} and {channels[1]} channels, got {groups}"
            )
        if padding_mode not in modes:
            raise ValueError(f"{name}: expected a padding_mode among {modes}, got {padding_mode!r}")
        slides = conv_window(kernel_size, stride, padding, dilation, self._rank, name)
        self.in_channels, self.out_channels = channels
        self.kernel_size, self.stride, self.dilation, widths, _ = zip(*slides, strict=True)
        self.padding = padding if isinstance(padding, str) else widths
        self.groups, self.padding_mode = groups, padding_mode

    def extra_repr(self) -> str:
        ones, zeros = (1,) * self._rank, (0,) * self._rank
        defaults = {"kernel_size": None, "stride": ones, "padding": zeros, "dilation": ones, "groups": 1}
        given = [
            f"{key}={getattr(self, key)!r}" for key, usual in defaults.items() if getattr(self, key) != usual
        ]
        if self.bias is None:
            given.append("bias=False")
        return f"{self.in_channels}, {self.out_channels}, {', '.join(given)}"


class _Conv(_SlidingFilters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        channels, modes = (in_channels, out_channels), ["zeros", "reflect", "replicate", "circular"]
        self._keep(channels, groups, padding_mode, modes, kernel_size, stride, padding, dilation)
        super().__init__((out_channels, in_channels // groups, *self.kernel_size), bias, device, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            slides = conv_window(self.weight.shape[2:], self.stride, padding, self.dilation, self._rank)
            widths = [n for slide in reversed(slides) for n in (slide.before, slide.after)]
            input, padding = pad(input, widths, self.padding_mode), (0,)
        function = (conv1d, conv2d, conv3d)[self._rank - 1]
        return function(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """A convolution from (batch, in_channels, length) to (batch, out_channels, positions)."""

    _rank = 1


class Conv2d(_Conv):
    """A convolution from (batch, in_channels, height, width) to (batch, out_channels, rows, columns)."""

    _rank = 2


class Conv3d(_Conv):
    """A convolution of volumes, (batch, in_channels, depth, height, width)."""

    _rank = 3


class _ConvTranspose(_SlidingFilters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        channels = in_channels, out_channels
        self._keep(channels, groups, padding_mode, ["zeros"], kernel_size, stride, padding, dilation)
        self.output_padding = per_axis(type(self).__name__, "output_padding", output_padding, 0, self._rank)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        super().__init__(shape, bias, device, dtype, outputs=out_channels)

    def _padding_for(self, input: TensorLike, output_size: Sequence[int]) -> list[int]:
        rank, wanted = self._rank, integers(output_size)
        slides = conv_window(self.weight.shape[2:], self.stride, self.padding, self.dilation, rank)
        least = _transposed_size(as_tensor(input).shape[-rank:], slides)
        extras = [n - low for n, low in zip(wanted[-rank:], least, strict=False)]
        if len(extras) != rank or any(not 0 <= n < s.stride for n, s in zip(extras, slides, strict=True)):
            raise ValueError(
                f"{type(self).__name__}: expected an output_size of {least}, or more by less than the "
                f"stride {self.stride}, got {output_size}"
            )
        return extras

    def forward(self, input: TensorLike, output_size: Sequence[int] | None = None) -> Tensor:
        extras = self.output_padding if output_size is None else self._padding_for(input, output_size)
        function = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[self._rank - 1]
        settings = self.stride, self.padding, extras, self.groups, self.dilation
        return function(input, self.weight, self.bias, *settings)


class ConvTranspose1d(_ConvTranspose):
    """The transpose of a `Conv1d`: with a stride, it makes sequences longer."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of a `Conv2d`: with a stride, it makes images larger."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """The transpose of a `Conv3d`: with a stride, it makes volumes larger."""

    _rank = 3
