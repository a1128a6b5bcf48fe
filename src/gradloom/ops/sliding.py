"""Convolution and pooling over any number of axes, with any padding, from the two-dimensional primitives."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from gradloom.core.dispatch import bind, bind_all
from gradloom.core.narrow import promote_factors
from gradloom.core.tensor import Tensor
from gradloom.ir.ranges import Range, covering, last
from gradloom.ops.convolution import conv_p
from gradloom.ops.creation import device_for, ones
from gradloom.ops.manipulation import moveaxis, stack
from gradloom.ops.patterns import pad
from gradloom.ops.pooling import max_pool_p
from gradloom.ops.reduction import max_p
from gradloom.ops.views import slice_p
from gradloom.ops.window import Slide, windows_p


def checked(x: Tensor, slides: Sequence[Slide]) -> list[int]:
    """The number of positions along each axis after the batch and the channels."""
    if not slides or x.ndim != len(slides) + 2:
        raise ValueError(
            f"expected a batch, channels and {len(slides) or 'some'} more axes, got shape {x.shape}"
        )
    if any(min(s.size, s.stride, s.dilation) < 1 or min(s.before, s.after) < 0 for s in slides):
        raise ValueError(
            f"expected positive sizes, strides and dilations, and no negative padding, got {slides}"
        )
    counts = [slide.positions(extent) for slide, extent in zip(slides, x.shape[2:], strict=True)]
    if any(count < 1 for count in counts):
        raise ValueError(f"a window that spans {[s.reach for s in slides]} does not fit the shape {x.shape}")
    return counts


def padded_to_cover(slide: Slide, extent: int, more_after: bool = True) -> Slide:
    """With just the padding that gives a position for each stride of the axis."""
    total = max(0, (-(-extent // slide.stride) - 1) * slide.stride + slide.reach - extent)
    before = total // 2 if more_after else total - total // 2
    return slide._replace(before=before, after=total - before)


def padded(x: Tensor, slides: Sequence[Slide], fill: Any = 0) -> Tensor:
    widths = [(0, 0)] * (x.ndim - len(slides)) + [(slide.before, slide.after) for slide in slides]
    return pad(x, widths, constant_values=fill) if any(map(any, widths)) else x


def tap_ranges(slides: Sequence[Slide], counts: Sequence[int]) -> Iterator[tuple[Range, ...]]:
    """For each tap in row-major order, the places of the padded axes that it visits."""
    return itertools.product(
        *([s.tap(k, n) for k in range(s.size)] for s, n in zip(slides, counts, strict=True))
    )


def windows(x: Tensor, slides: Sequence[Slide], fill: Any = 0) -> tuple[Tensor, tuple[int, ...]]:
    """Each position's taps, in row-major order along the last axes, and those axes."""
    counts, whole = checked(x, slides), padded(x, slides, fill)
    if len(slides) > 2:
        leading = covering(x.shape[:2])
        taps = [bind(slice_p, whole, ranges=leading + ranges) for ranges in tap_ranges(slides, counts)]
        return stack(taps, -1), (-1,)
    bare = [slide._replace(before=0, after=0) for slide in slides]
    if len(slides) == 1:
        return bind(windows_p, whole[:, :, None], window=(Slide(1), *bare))[:, :, 0], (-2, -1)
    return bind(windows_p, whole, window=tuple(bare)), (-2, -1)


def lowest(x: Tensor) -> Any:
    assert max_p.neutral is not None
    return max_p.neutral(x.dtype)


def max_pool(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    checked(x, slides)
    if len(slides) == 1:
        return max_pool(x[:, :, None], [Slide(1), *slides])[:, :, 0]
    pooled = bind_all(max_pool_p, x, window=tuple(slides[-2:]))[0]
    for axis, slide in enumerate(slides[:-2], 2):  # a box's maximum is that of its slices' maxima
        pooled = moveaxis(
            bind_all(max_pool_p, moveaxis(pooled, axis, -1), window=(Slide(1), slide))[0], -1, axis
        )
    return pooled


def sum_pool(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    taps, axes = windows(x, slides)
    return taps.sum(axes)


def average_pool(x: Tensor, slides: Sequence[Slide], counted: Sequence[Slide] = ()) -> Tensor:
    """The divisor counts real elements, and as much padding as the `counted` slides have."""
    real = padded(ones((1, 1, *x.shape[2:]), x.dtype, device=device_for(x)), counted, 1)
    pairs = zip(slides, counted or [Slide(1)] * len(slides), strict=True)
    rest = [s._replace(before=s.before - own.before, after=s.after - own.after) for s, own in pairs]
    if not any(slide.before or slide.after for slide in rest):
        return sum_pool(x, slides) / math.prod(slide.size for slide in slides)
    return sum_pool(x, slides) / sum_pool(real, rest)


def convolve(x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: int = 1) -> Tensor:
    counts, (x, weight) = checked(x, slides), promote_factors(x, weight)
    if weight.shape[2:] != tuple(slide.size for slide in slides) or groups < 1:
        raise ValueError(
            f"expected a weight for a kernel of {[slide.size for slide in slides]} and at least one group, "
            f"got shape {weight.shape} and {groups}"
        )
    if len(slides) == 1:
        return convolve(x[:, :, None], weight[:, :, None], [Slide(1), *slides], groups)[:, :, 0]
    if len(slides) == 2:
        return bind(conv_p, x, weight, window=tuple(slides), groups=groups)
    # Each tap along the first axis is a convolution over the others, with that axis among the batch.
    first, *others = slides
    planes, terms = moveaxis(padded(x, [first, *[Slide(1)] * len(others)]), 2, 1), []
    for tap in range(first.size):
        visited = first.tap(tap, counts[0])
        images = planes[:, visited.start : last(visited) + 1 : visited.step].reshape(
            x.shape[0] * counts[0], *planes.shape[2:]
        )
        terms.append(convolve(images, weight[:, :, tap], others, groups))
    total = functools.reduce(operator.add, terms)
    return moveaxis(total.reshape(x.shape[0], counts[0], *total.shape[1:]), 1, 2)
