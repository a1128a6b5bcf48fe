"""Two-dimensional convolution and its two gradients.

The three are one trilinear form, so each is a transpose of the others. For compiling, each expands to a
`contract` over a `windows` view of a padded, channels-last image: no patch is ever copied.

Labels: n image, g group, i and o channel in and out within a group, h and w position, p and q tap.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.dispatch import bind
from gradloom.core.narrow import sums_wide
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Kind, Primitive, Shape, Type
from gradloom.ir.primitive import Rule, registry
from gradloom.ir.ranges import Range, covering, length, sliced, span
from gradloom.ir.sizes import estimate, maximum
from gradloom.ops.contract import Labels, contract, contract_arrays, multiply_and_sum
from gradloom.ops.manipulation import moveaxis, reshape
from gradloom.ops.rules import all_batched, batch_size, bilinear, zeros_of
from gradloom.ops.views import arrange_p, slice_p, update_slice_p, zero_pad
from gradloom.ops.window import (
    Slide,
    Window,
    Windowed,
    crop_array,
    output_size,
    pad_array,
    per_axis,
    taps,
    windows_array,
    windows_p,
)

_FORWARD = Labels("ngihwpq", "goipq", "ngohw")
_INPUT_GRADIENT = Labels("ngohwpq", "goipq", "ngihw")
_WEIGHT_GRADIENT = Labels("ngihwpq", "ngohw", "goipq")

CHANNELS_LAST = (0, 2, 3, 1)
_LEAST_UNCLEARED_BYTES = 2**21


def _split(x: Any, axis: int, groups: int) -> Any:
    return x.reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _merge(x: Any, axis: int) -> Any:
    return x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _contract_arrays(a: Array, b: Array, labels: Labels, groups: int) -> Any:
    a, b = _split(a, labels.a.index("g"), groups), _split(b, labels.b.index("g"), groups)
    return _merge(contract_arrays(a, b, labels), labels.result.index("g"))


def _contract(a: Tensor, b: Tensor, labels: Labels, groups: int) -> Tensor:
    if groups == 1:  # without the reshapes, the product fuses with what follows it
        return contract(a, b, Labels(*(own.replace("g", "") for own in labels)))
    a, b = _split(a, labels.a.index("g"), groups), _split(b, labels.b.index("g"), groups)
    extents = labels.extents(a.shape, b.shape)
    is_depthwise = extents["i"] == 1 and extents["o"] == 1  # so vectors run along the groups
    product = multiply_and_sum(a, b, labels) if is_depthwise else contract(a, b, labels)
    result: Tensor = _merge(product, labels.result.index("g"))
    return result


def _channels_last(x: Tensor) -> Tensor:
    return bind(arrange_p, x, order=CHANNELS_LAST)


def _padded(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    """Channels-last. A large image has its borders written apart, which spares clearing the rest."""
    padded = zero_pad(_channels_last(x), widths)
    if estimate(x.type.nbytes) < _LEAST_UNCLEARED_BYTES:
        return padded
    ((top, bottom), (left, right)), (height, width) = widths, x.shape[2:]
    rows, columns = span(top, height), span(0, padded.shape[3])
    for border in (
        (span(0, top), columns),
        (span(top + height, bottom), columns),
        (rows, span(0, left)),
        (rows, span(left + width, right)),
    ):
        zeros = zeros_of(Type((*x.shape[:2], *map(length, border)), x.dtype))
        if zeros.size != 0:
            padded = bind(update_slice_p, padded, zeros, ranges=(*covering(x.shape[:2]), *border))
    return padded


def _patches(x: Tensor, window: Window) -> Tensor:
    padded = _padded(x, [(slide.before, slide.after) for slide in window])
    return bind(windows_p, padded, window=tuple(slide._replace(before=0, after=0) for slide in window))


def _batch_rule(name: str, *group_axes: int) -> Rule:
    """`group_axes` has the axis along which groups lie, in each operand and the result: 0 in the weight."""

    def batch(batched: Sequence[bool], a: Tensor, b: Tensor, *, groups: int, **settings: Any) -> Tensor:
        size = batch_size(batched, (a, b))
        if group_axes[1] == 0 and not batched[1]:  # one weight for all, so the examples are more images
            result = bind(registry[name], _merge(a, 0), b, groups=groups, **settings)
            return reshape(result, (*a.shape[:2], *result.shape[1:]))
        if not size:
            flagged = zip((a, b), batched, strict=True)
            one = [Type(x.shape[1:] if has_axis else x.shape, x.dtype) for x, has_axis in flagged]
            return zeros_of(Type((0, *registry[name].shape(*one, groups=groups, **settings).shape), a.dtype))
        pairs = zip(all_batched(batched, (a, b)), group_axes, strict=False)
        merged = [_merge(moveaxis(x, 0, axis), axis) for x, axis in pairs]
        result = bind(registry[name], *merged, groups=groups * size, **settings)
        return moveaxis(_split(result, group_axes[2], size), group_axes[2], 0)

    return batch


def _conv_type(x: Type, weight: Type, *, window: Window, groups: int) -> Type:
    if x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ValueError(
            f"conv2d: a weight of shape {weight.shape} in {groups} group(s) expects "
            f"{weight.shape[1] * groups} input channels and a whole number of filters for each group, "
            f"got an input of shape {x.shape}; images are (batch, channels, height, width)"
        )
    return Type((x.shape[0], weight.shape[0], *output_size("conv2d", x.shape, window)), x.dtype)


def _conv(x: Array, weight: Array, *, window: Window, groups: int) -> Any:
    return _contract_arrays(windows_array(pad_array(x, window), window), weight, _FORWARD, groups)


def _expand_conv(x: Tensor, weight: Tensor, *, window: Window, groups: int) -> Tensor:
    filters_last = bind(arrange_p, weight, order=(2, 3, 1, 0))
    return _channels_last(_contract(_patches(x, window), filters_last, _FORWARD, groups))


def _transpose_conv(cotangent: Tensor, x: Any, weight: Any, **settings: Any) -> list[Tensor | None]:
    if isinstance(x, Type):
        return [bind(input_gradient_p, cotangent, weight, size=x.shape[2:], **settings), None]
    return [None, bind(weight_gradient_p, x, cotangent, **settings)]


class Convolution(Windowed):
    groups: int


conv_p = Primitive(
    "conv2d",
    Kind.OPAQUE,
    settings=Convolution,
    shape=_conv_type,
    reference=sums_wide(_conv),
    takes_narrow=True,
    derivative=bilinear("conv2d"),
    transpose=_transpose_conv,
    expand=_expand_conv,
    batch=_batch_rule("conv2d", 1, 0, 1),
)


def _input_gradient_type(y: Type, weight: Type, *, size: Sequence[int], window: Window, groups: int) -> Type:
    return Type((y.shape[0], weight.shape[1] * groups, *size), y.dtype)


def _input_gradient(y: Array, weight: Array, *, size: Sequence[int], window: Window, groups: int) -> Array:
    spread = _contract_arrays(y, weight, Labels("ngohw", "goipq", "pqngihw"), groups)
    padded = pad_array(np.zeros((*spread.shape[2:4], *size), y.dtype, like=y), window)
    for i, j, visited in taps(window, y.shape[2:]):
        padded[visited] += spread[i, j]
    return crop_array(padded, window, size)


class _Phase(NamedTuple):
    """Input places one stride apart. The same taps reach them all, so theirs is a convolution of stride 1."""

    places: Range
    taps: range  # last first, so that the outputs they come from ascend
    outputs: Range  # from the first place's first to the last place's last; may overhang both ends
    slide: Slide


def _phases(slide: Slide, extent: int) -> Iterator[_Phase]:
    tap_step = slide.stride // math.gcd(slide.stride, slide.dilation)
    for first in range(min(slide.stride, extent)):
        reaching = [
            k for k in range(slide.size) if (first + slide.before - k * slide.dilation) % slide.stride == 0
        ]
        if reaching:
            places = sliced(extent, slice(first, None, slide.stride))
            backward = Slide(len(reaching), dilation=tap_step * slide.dilation // slide.stride)
            start = (first + slide.before - reaching[-1] * slide.dilation) // slide.stride
            outputs = span(start, length(places) + backward.reach - 1)
            yield _Phase(places, range(reaching[0], slide.size, tap_step)[::-1], outputs, backward)


def _tiles(slide: Slide) -> bool:
    """Whether its windows lie side by side, as a vision transformer's patches do."""
    return slide == Slide(slide.size, slide.size)


def _spread_over_tiles(y: Tensor, weight: Tensor) -> Tensor:
    """One product, where phases would take one for each tap."""
    taps_first = bind(arrange_p, weight, order=CHANNELS_LAST)
    tiles = contract(_channels_last(y), taps_first, Labels("nohw", "oipq", "nhpwqi"))
    images, rows, height, columns, width, channels = tiles.shape
    return moveaxis(tiles.reshape(images, rows * height, columns * width, channels), 3, 1)


def _expand_input_gradient(
    y: Tensor, weight: Tensor, *, size: Sequence[int], window: Window, groups: int
) -> Tensor:
    result = zeros_of(_input_gradient_type(y.type, weight.type, size=size, window=window, groups=groups))
    if groups == 1 and any(slide.size > 1 for slide in window) and all(map(_tiles, window)):
        image = _spread_over_tiles(y, weight)
        if image.shape == result.shape:
            return image
        return bind(update_slice_p, result, image, ranges=covering(image.shape))
    phases = [list(_phases(slide, extent)) for slide, extent in zip(window, size, strict=True)]
    overhangs = [
        (
            max([0, *(-phase.outputs.start for phase in own)]),
            functools.reduce(maximum, (phase.outputs.stop - n for phase in own), 0),
        )
        for own, n in zip(phases, y.shape[2:], strict=True)
    ]
    padded, weight = _padded(y, overhangs), bind(arrange_p, weight, order=(2, 3, 0, 1))

    def leading(x: Tensor) -> Sequence[Range]:
        return covering(x.shape[:2])

    for both in itertools.product(*phases):
        read = [
            span(phase.outputs.start + before, length(phase.outputs))
            for phase, (before, _) in zip(both, overhangs, strict=True)
        ]
        image = bind(slice_p, padded, ranges=(*leading(y), *read))
        patches = bind(windows_p, image, window=tuple(phase.slide for phase in both))
        flipped = bind(slice_p, weight, ranges=(*leading(weight), *(phase.taps for phase in both)))
        part = _channels_last(_contract(patches, flipped, _INPUT_GRADIENT, groups))
        result = bind(
            update_slice_p, result, part, ranges=(*leading(result), *(phase.places for phase in both))
        )
    return result


def _transpose_input_gradient(
    cotangent: Tensor, y: Any, weight: Any, *, size: Any, **settings: Any
) -> list[Any]:
    if isinstance(y, Type):
        return [bind(conv_p, cotangent, weight, **settings), None]
    return [None, bind(weight_gradient_p, cotangent, y, **settings)]


class TransposedConvolution(Convolution):
    size: Shape  # of the image


input_gradient_p = Primitive(
    "conv2d_input_gradient",
    Kind.OPAQUE,
    settings=TransposedConvolution,
    shape=_input_gradient_type,
    reference=sums_wide(_input_gradient),
    takes_narrow=True,
    derivative=bilinear("conv2d_input_gradient"),
    transpose=_transpose_input_gradient,
    expand=_expand_input_gradient,
    batch=_batch_rule("conv2d_input_gradient", 1, 0, 1),
)


def _weight_gradient_type(x: Type, y: Type, *, window: Window, groups: int) -> Type:
    return Type((y.shape[1], x.shape[1] // groups, window[0].size, window[1].size), x.dtype)


def _weight_gradient(x: Array, y: Array, *, window: Window, groups: int) -> Any:
    return _contract_arrays(windows_array(pad_array(x, window), window), y, _WEIGHT_GRADIENT, groups)


def _expand_weight_gradient(x: Tensor, y: Tensor, *, window: Window, groups: int) -> Tensor:
    gradient = _contract(_patches(x, window), _channels_last(y), _WEIGHT_GRADIENT, groups)
    return bind(arrange_p, gradient, order=(1, 2, 3, 0))  # its vectors run along the filters


def _transpose_weight_gradient(cotangent: Tensor, x: Any, y: Any, **settings: Any) -> list[Tensor | None]:
    if isinstance(x, Type):
        return [bind(input_gradient_p, y, cotangent, size=x.shape[2:], **settings), None]
    return [None, bind(conv_p, x, cotangent, **settings)]


weight_gradient_p = Primitive(
    "conv2d_weight_gradient",
    Kind.OPAQUE,
    settings=Convolution,
    shape=_weight_gradient_type,
    reference=sums_wide(_weight_gradient),
    takes_narrow=True,
    derivative=bilinear("conv2d_weight_gradient"),
    transpose=_transpose_weight_gradient,
    expand=_expand_weight_gradient,
    batch=_batch_rule("conv2d_weight_gradient", 1, 1, 0),
)


def conv_window(
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
    rank: int = 2,
    name: str = "conv2d",
) -> tuple[Slide, ...]:
    sizes = per_axis(name, "the kernel size", kernel_size, 1, rank)
    strides = per_axis(name, "stride", stride, 1, rank)
    dilations = per_axis(name, "dilation", dilation, 1, rank)
    if not isinstance(padding, str):
        totals = [2 * width for width in per_axis(name, "padding", padding, 0, rank)]
    elif padding == "valid":
        totals = [0] * rank
    elif padding == "same" and set(strides) == {1}:
        totals = [(size - 1) * gap for size, gap in zip(sizes, dilations, strict=True)]
    else:
        raise ValueError(
            f"{name}: expected padding as integers, 'valid', or 'same' at stride 1, got {padding!r}"
        )
    return tuple(
        Slide(size, step, gap, total // 2, total - total // 2)
        for size, step, gap, total in zip(sizes, strides, dilations, totals, strict=True)
    )
