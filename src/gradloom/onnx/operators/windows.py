"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from gradloom import linalg
from gradloom.core.convert import promote
from gradloom.core.tensor import Tensor
from gradloom.onnx.operators.indexing import scatter_elements
from gradloom.onnx.operators.layers import by_channel
from gradloom.onnx.operators.registry import Ints, chosen, operator
from gradloom.ops import sliding
from gradloom.ops.creation import iota, zeros
from gradloom.ops.pooling import with_partial_window
from gradloom.ops.window import Slide

Sizes: TypeAlias = Sequence[int] | None


def slides_of(
    extents: Sequence[int],
    kernel: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str = "NOTSET",
) -> list[Slide]:
    rank = len(kernel)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * (2 * rank)
    settings = kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    if {len(setting) for setting in settings} != {len(extents)}:
        raise ValueError(
            f"expected a kernel size, stride, dilation and two pads for each of {len(extents)} axes"
        )
    slides = list(map(Slide, *settings))
    more_after = chosen(
        "auto_pad", auto_pad, {"NOTSET": None, "VALID": None, "SAME_UPPER": True, "SAME_LOWER": False}
    )
    if more_after is None:
        return slides
    return [sliding.padded_to_cover(*pair, more_after) for pair in zip(slides, extents, strict=True)]


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    slides = slides_of(x.shape[2:], kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    y = sliding.convolve(x, weight, slides, group)
    return y if bias is None else y + by_channel(bias, y)


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    (x, weight), extents = promote(x, weight), x.shape[2:]
    slides = slides_of(extents, kernel_shape or weight.shape[2:], strides, dilations, pads)
    whole = [(n - 1) * slide.stride + slide.reach for n, slide in zip(extents, slides, strict=True)]
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [n * slide.stride for n, slide in zip(extents, slides, strict=True)]
    size = []
    for axis, slide in enumerate(slides):
        full = whole[axis] + (output_padding[axis] if output_padding else 0)
        if output_shape:
            size.append(output_shape[axis - len(slides)])
            total = full - size[-1]
            before = max(0, total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
            slides[axis] = slide._replace(before=int(before))
        else:
            size.append(full - slide.before - slide.after)
    sliding.checked((*x.shape[:2], *whole), slides)
    if any(n < 1 for n in size):
        raise ValueError(f"expected pads that leave a result, got one of size {size}")
    y = sliding.convolve_transposed(x, weight, slides, size, group)
    return y if bias is None else y + by_channel(bias, y)


def _rounded_up(x: Tensor, slides: Sequence[Slide], ceil_mode: int) -> Sequence[Slide]:
    return list(map(with_partial_window, slides, x.shape[2:])) if ceil_mode else slides


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    slides = _rounded_up(
        x, slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad), ceil_mode
    )
    if outputs == 1:
        return sliding.max_pool(x, slides)
    y, within = sliding.max_pool_with_indices(x, slides)
    channels = iota(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(slides))
    first = channels * math.prod(x.shape[2:]) + within
    if storage_order:  # each image is counted in column-major order
        transposed = iota(x.size).reshape(*x.shape[:2], *x.shape[:1:-1])
        first = transposed.transpose(0, 1, *range(x.ndim - 1, 1, -1)).ravel()[first]
    return y, first


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    slides = slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return sliding.average_pool(x, _rounded_up(x, slides, ceil_mode), slides if count_include_pad else ())


@operator("LpPool")
def norm_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    p: int = 2,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    slides = slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    taps, axes = sliding.windows(x, _rounded_up(x, slides, ceil_mode))
    return linalg.vector_norm(taps, axis=axes, ord=p)


@operator("GlobalAveragePool")
def global_average(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def global_max(x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def global_norm(x: Tensor, *, p: int = 2) -> Tensor:
    return linalg.vector_norm(x, axis=range(2, x.ndim), keepdims=True, ord=p)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    pairs = zip(x.shape[2:], slides_of(x.shape[2:], kernel_shape, strides, None, pads), strict=True)
    shape = output_shape or (
        *x.shape[:2],
        *((n - 1) * s.stride + s.size - s.before - s.after for n, s in pairs),
    )
    return scatter_elements(zeros(math.prod(shape), x.dtype), places.ravel(), x.ravel()).reshape(shape)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    return sliding.fold(x, slides_of(image_shape, block_shape, strides, dilations, pads), image_shape)
