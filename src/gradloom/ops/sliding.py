"""Convolution and pooling over any number of axes, with any padding, from the two-dimensional primitives."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind, bind_all
from gradloom.core.narrow import autocast, promote_factors, widened
from gradloom.core.tensor import Tensor
from gradloom.ir import Shape
from gradloom.ir.ranges import Range, covering
from gradloom.ir.types import int64
from gradloom.ops.convolution import conv_p, input_gradient_p
from gradloom.ops.creation import device_for, ones, positions, zeros
from gradloom.ops.manipulation import moveaxis, stack
from gradloom.ops.patterns import pad
from gradloom.ops.pooling import max_pool_p, pool_select_p
from gradloom.ops.reduction import max_p
from gradloom.ops.views import slice_p, update_slice_p
from gradloom.ops.window import Slide, windows_p


def checked(shape: Shape, slides: Sequence[Slide], name: str = "") -> list[int]:
    """The number of positions along each axis after the batch and the channels."""
    prefix = f"{name}: " if name else ""
    if not slides or len(shape) != len(slides) + 2:
        raise ValueError(
            f"{prefix}expected a batch, channels and {len(slides) or 'some'} more axes, got shape {shape}"
        )
    if any(min(s.size, s.stride, s.dilation) < 1 or min(s.before, s.after) < 0 for s in slides):
        raise ValueError(
            f"{prefix}expected positive sizes, strides and dilations, and no negative padding, got {slides}"
        )
    counts = [slide.positions(extent) for slide, extent in zip(slides, shape[2:], strict=True)]
    if any(count < 1 for count in counts):
        raise ValueError(
            f"{prefix}a window that spans {[s.reach for s in slides]} does not fit the shape {shape} "
            "with its padding; use a larger input, more padding or a smaller kernel"
        )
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


def _taps(whole: Tensor, slides: Sequence[Slide], counts: Sequence[int]) -> list[Tensor]:
    """For each tap, a view of what it visits in a padded input."""
    leading = covering(whole.shape[:2])
    return [bind(slice_p, whole, ranges=leading + ranges) for ranges in tap_ranges(slides, counts)]


def windows(x: Tensor, slides: Sequence[Slide], fill: Any = 0) -> tuple[Tensor, tuple[int, ...]]:
    """Each position's taps, in row-major order along the last axes, and those axes."""
    counts, whole = checked(x.shape, slides), padded(x, slides, fill)
    if len(slides) > 2:
        return stack(_taps(whole, slides, counts), -1), (-1,)
    bare = [slide._replace(before=0, after=0) for slide in slides]
    if len(slides) == 1:
        return bind(windows_p, whole[:, :, None], window=(Slide(1), *bare))[:, :, 0], (-2, -1)
    return bind(windows_p, whole, window=tuple(bare)), (-2, -1)


def overlap_add(taps: Sequence[Tensor], slides: Sequence[Slide], size: Sequence[int]) -> Tensor:
    """The transpose of `windows`: each tap, in row-major order, is added at the places that it visits."""
    leading, counts = taps[0].shape[:2], taps[0].shape[2:]
    extents = [slide.before + n + slide.after for slide, n in zip(slides, size, strict=True)]
    whole = zeros((*leading, *extents), taps[0].dtype, device=device_for(taps[0]))
    for tap, visited in zip(taps, tap_ranges(slides, counts), strict=True):
        ranges = covering(leading) + visited
        whole = bind(update_slice_p, whole, bind(slice_p, whole, ranges=ranges) + tap, ranges=ranges)
    return whole[:, :, *(slice(s.before, s.before + n) for s, n in zip(slides, size, strict=True))]


def unfold(x: Tensor, slides: Sequence[Slide], name: str = "") -> Tensor:
    """A column for each position, of the taps of each channel."""
    counts = checked(x.shape, slides, name)
    taps = _taps(padded(x, slides), slides, counts)
    return stack(taps, 2).reshape(x.shape[0], x.shape[1] * len(taps), math.prod(counts))


def fold(columns: Tensor, slides: Sequence[Slide], size: Sequence[int], name: str = "") -> Tensor:
    """The transpose of `unfold`, onto axes of `size`."""
    counts, count = checked((1, 1, *size), slides, name), math.prod(slide.size for slide in slides)
    if columns.ndim != 3 or columns.shape[1] % count or columns.shape[2] != math.prod(counts):
        raise ValueError(
            f"{name or 'fold'}: for a result of size {tuple(size)}, expected the shape "
            f"(batch, channels * {count}, {math.prod(counts)}), got {columns.shape}"
        )
    taps = columns.reshape(columns.shape[0], columns.shape[1] // count, count, *counts)
    return overlap_add([taps[:, :, k] for k in range(count)], slides, size)


def lowest(x: Tensor) -> Any:
    assert max_p.neutral is not None
    return max_p.neutral(x.dtype)


def max_pool(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    checked(x.shape, slides)
    if len(slides) == 1:
        return max_pool(x[:, :, None], [Slide(1), *slides])[:, :, 0]
    pooled = bind_all(max_pool_p, x, window=tuple(slides[-2:]))[0]
    # A box's maximum is that of its slices' maxima. From the last axis back, the first of a tie wins.
    for axis, slide in reversed(list(enumerate(slides[:-2], 2))):
        pooled = moveaxis(
            bind_all(max_pool_p, moveaxis(pooled, axis, -1), window=(Slide(1), slide))[0], -1, axis
        )
    return pooled


def _place(slide: Slide, tap: Tensor, axis: int) -> Tensor:
    """Where each window's `tap` lies along one of the last two axes."""
    starts = positions(tap.shape[axis], device_for(tap)) * slide.stride - slide.before
    return (starts if axis == -1 else starts[:, None]) + tap.astype(int64) * slide.dilation


def max_pool_with_indices(x: Tensor, slides: Sequence[Slide]) -> tuple[Tensor, Tensor]:
    """Also each maximum's place in its own channel of its own example, counted in row-major order."""
    checked(x.shape, slides)
    if len(slides) == 1:
        pooled, places = max_pool_with_indices(x[:, :, None], [Slide(1), *slides])
        return pooled[:, :, 0], places[:, :, 0]
    rows, columns = slides[-2:]
    pooled, tap = bind_all(max_pool_p, x, window=(rows, columns))
    tap = tap.astype(int64)
    places = _place(rows, tap // columns.size, -2) * x.shape[-1] + _place(columns, tap % columns.size, -1)
    for axis, slide in reversed(list(enumerate(slides[:-2], 2))):
        window = Slide(1), slide
        pooled, tap = bind_all(max_pool_p, moveaxis(pooled, axis, -1), window=window)
        within = bind(pool_select_p, moveaxis(places, axis, -1), tap, window=window)
        places = _place(slide, tap, -1) * math.prod(x.shape[axis + 1 :]) + within
        pooled, places = moveaxis(pooled, -1, axis), moveaxis(places, -1, axis)
    return pooled, places


def sum_pool(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    if len(slides) <= 2:
        taps, axes = windows(x, slides)
        return taps.sum(axes)
    checked(x.shape, slides)
    # A box's sum is that of its slices' sums.
    slices = _taps_along_first_axis(x, slides[0])
    total = functools.reduce(operator.add, slices)
    sums = sum_pool(total.reshape(x.shape[0], x.shape[1] * total.shape[2], *x.shape[3:]), slides[1:])
    return sums.reshape(*total.shape[:3], *sums.shape[2:])


def _taps_along_first_axis(x: Tensor, slide: Slide) -> list[Tensor]:
    slides = [slide, *[Slide(1)] * (x.ndim - 3)]
    return _taps(padded(x, slides), slides, (slide.positions(x.shape[2]), *x.shape[3:]))


def average_pool(x: Tensor, slides: Sequence[Slide], counted: Sequence[Slide] = ()) -> Tensor:
    """The divisor counts real elements, and as much padding as the `counted` slides have."""
    real = padded(ones((1, 1, *x.shape[2:]), x.dtype, device=device_for(x)), counted, 1)
    pairs = zip(slides, counted or [Slide(1)] * len(slides), strict=True)
    rest = [s._replace(before=s.before - own.before, after=s.after - own.after) for s, own in pairs]
    if not any(slide.before or slide.after for slide in rest):
        return sum_pool(x, slides) / math.prod(slide.size for slide in slides)
    return sum_pool(x, slides) / sum_pool(real, rest)


def _check_weight(weight: Tensor, slides: Sequence[Slide], groups: int) -> None:
    if weight.shape[2:] != tuple(slide.size for slide in slides) or groups < 1:
        raise ValueError(
            f"expected a weight for a kernel of {[slide.size for slide in slides]} and at least one group, "
            f"got shape {weight.shape} and {groups}"
        )


def _taps_as_channels(weight: Tensor) -> Tensor:
    return weight.reshape(weight.shape[0], weight.shape[1] * weight.shape[2], *weight.shape[3:])


def convolve(x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: int = 1) -> Tensor:
    counts, (x, weight) = checked(x.shape, slides), promote_factors(x, weight)
    _check_weight(weight, slides, groups)
    if len(slides) == 1:
        return convolve(x[:, :, None], weight[:, :, None], [Slide(1), *slides], groups)[:, :, 0]
    if len(slides) == 2:
        return bind(conv_p, x, weight, window=tuple(slides), groups=groups)
    # The first axis's positions join the batch and its taps the channels, which leaves one axis fewer.
    planes = stack([moveaxis(tap, 2, 1) for tap in _taps_along_first_axis(x, slides[0])], 3)
    images = planes.reshape(x.shape[0] * counts[0], x.shape[1] * slides[0].size, *x.shape[3:])
    y = convolve(images, _taps_as_channels(weight), slides[1:], groups)
    return moveaxis(y.reshape(x.shape[0], counts[0], *y.shape[1:]), 1, 2)


def convolve_transposed(
    x: Tensor, weight: Tensor, slides: Sequence[Slide], size: Sequence[int], groups: int = 1
) -> Tensor:
    """The transpose of `convolve`, onto axes of `size`. That decides the padding after each axis."""
    x, weight = promote_factors(x, weight)
    _check_weight(weight, slides, groups)
    if x.ndim != weight.ndim or x.shape[1] != weight.shape[0] or weight.shape[0] % groups:
        raise ValueError(
            f"expected a weight that starts with the input's channels, in {groups} equal group(s), "
            f"got shapes {weight.shape} and {x.shape}"
        )
    if len(slides) == 1:
        row = x[:, :, None], weight[:, :, None], [Slide(1), *slides], (1, *size)
        return convolve_transposed(*row, groups)[:, :, 0]
    reached = [(n - 1) * s.stride + s.reach - s.before for n, s in zip(x.shape[2:], slides, strict=True)]
    slides = [s._replace(after=int(max(r - n, 0))) for s, r, n in zip(slides, reached, size, strict=True)]
    if len(slides) == 2:
        # A convolution would find one more position a stride past the last, so zeros go there afterwards.
        beyond = [max(n - r - s.stride + 1, 0) for s, r, n in zip(slides, reached, size, strict=True)]
        inner = tuple(map(operator.sub, size, beyond))
        y = bind(input_gradient_p, x, weight, size=inner, window=tuple(slides), groups=groups)
        return padded(y, [Slide(1, after=width) for width in beyond])
    first, (batch, channels, count) = slides[0], x.shape[:3]
    images = moveaxis(x, 2, 1).reshape(batch * count, channels, *x.shape[3:])
    with autocast(enabled=False):  # the taps are still to be added, so they are not rounded yet
        operands = widened(images), widened(_taps_as_channels(weight))
        y = convolve_transposed(*operands, slides[1:], size[1:], groups)
    taps = moveaxis(y.reshape(batch, count, weight.shape[1] * groups, first.size, *size[1:]), 1, 3)
    along_first = [first, *[Slide(1)] * (len(slides) - 1)]
    return as_tensor(overlap_add([taps[:, :, k] for k in range(first.size)], along_first, size), x.dtype)
