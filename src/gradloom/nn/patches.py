"""Moving pixels between an image's axes and its channels."""

from __future__ import annotations

from gradloom.core.convert import as_tensor
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ops import resampling, sliding
from gradloom.ops.arguments import as_integer, as_shape
from gradloom.ops.convolution import conv_window
from gradloom.ops.window import PerAxis, batch_axes


@per_frame
def unfold(
    input: TensorLike, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
) -> Tensor:
    """The patches that `conv2d` would read, as columns: (batch, channels * taps, positions)."""
    x = as_tensor(input)
    if x.ndim == 3:
        return unfold(x[None], kernel_size, dilation, padding, stride)[0]
    if x.ndim != 4:
        raise ValueError(f"unfold: expected an input of shape {batch_axes(2)}, got {x.shape}")
    return sliding.unfold(x, conv_window(kernel_size, stride, padding, dilation, 2, "unfold"), "unfold")


@per_frame
@rounds_once
def fold(
    input: TensorLike,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """The transpose of `unfold`: images of `output_size`, in which patches that overlap add up."""
    x, size = as_tensor(input), as_shape("fold", output_size)
    if x.ndim == 2:
        return fold(x[None], output_size, kernel_size, dilation, padding, stride)[0]
    if len(size) not in (1, 2):
        raise ValueError(f"fold: expected output_size as one or two integers, got {output_size}")
    slides = conv_window(kernel_size, stride, padding, dilation, 2, "fold")
    return sliding.fold(x, slides, (size[0], size[-1]), "fold")


@per_frame
def pixel_shuffle(input: TensorLike, upscale_factor: int) -> Tensor:
    """From (..., channels * r², height, width) to (..., channels, height * r, width * r)."""
    x, size = as_tensor(input), as_integer("pixel_shuffle", "upscale_factor", upscale_factor)
    if x.ndim < 3 or size < 1 or x.shape[-3] % size**2:
        raise ValueError(
            "pixel_shuffle: expected (..., channels, height, width) and a positive upscale_factor whose "
            f"square divides the channels, got {x.shape} and {size}"
        )
    return resampling.depth_to_space(x, size)


@per_frame
def pixel_unshuffle(input: TensorLike, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    x, size = as_tensor(input), as_integer("pixel_unshuffle", "downscale_factor", downscale_factor)
    if x.ndim < 3 or size < 1 or x.shape[-2] % size or x.shape[-1] % size:
        raise ValueError(
            "pixel_unshuffle: expected (..., channels, height, width) and a positive downscale_factor that "
            f"divides the height and the width, got {x.shape} and {size}"
        )
    return resampling.space_to_depth(x, size)


class Unfold(Module):
    def __init__(
        self, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
    ) -> None:
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, input: TensorLike) -> Tensor:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Module):
    def __init__(
        self,
        output_size: PerAxis,
        kernel_size: PerAxis,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        stride: PerAxis = 1,
    ) -> None:
        self.output_size, self.kernel_size = output_size, kernel_size
        self.dilation, self.padding, self.stride = dilation, padding, stride

    def forward(self, input: TensorLike) -> Tensor:
        return fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)


class PixelShuffle(Module):
    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, input: TensorLike) -> Tensor:
        return pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Module):
    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor

    def forward(self, input: TensorLike) -> Tensor:
        return pixel_unshuffle(input, self.downscale_factor)
