"""The primitives that rearrange elements: views, and the write through a slice."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Kind, Layout, Primitive, Shape, Type
from gradloom.ir.primitive import registry
from gradloom.ir.ranges import Range, last, length, span
from gradloom.ir.settings import Arrangement, Permutation, Settings, Shaping, Slicing, Token
from gradloom.ir.types import check_fits
from gradloom.ops.rules import leading, linear, next_axes, no_slope, zeros_of


def _batched_order(axes: Sequence[int], size: int) -> tuple[int, ...]:
    return 0, *next_axes(axes, size)


def _batched_ranges(ranges: Sequence[Range], size: int) -> tuple[Range, ...]:
    return span(0, size), *ranges


def _reshape_type(x: Type, *, shape: Shape) -> Type:
    if math.prod(shape) != x.size or any(extent < 0 for extent in shape):
        raise ValueError(
            f"reshape: expected a shape that holds the {x.size} elements of {x.shape}, got {shape}; "
            "write -1 for one size to have it worked out"
        )
    return Type(shape, x.dtype)


reshape_p: Primitive = Primitive(
    "reshape",
    Kind.VIEW,
    settings=Shaping,
    shape=_reshape_type,
    reference=lambda x, shape: x.reshape(shape),
    view=Layout.reshape,
    restore=lambda x, changed, shape: bind(reshape_p, changed, shape=x.shape),
    derivative=linear("reshape"),
    transpose=lambda cotangent, x, shape: [bind(reshape_p, cotangent, shape=x.shape)],
    batch=leading("reshape", shape=lambda shape, size: (size, *shape)),
)


def _unpermute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return bind(transpose_p, x, axes=tuple(axes.index(axis) for axis in range(len(axes))))


transpose_p = Primitive(
    "transpose",
    Kind.VIEW,
    settings=Permutation,
    shape=lambda x, axes: Type(tuple(x.shape[axis] for axis in axes), x.dtype),
    reference=lambda x, axes: x.transpose(axes),
    view=Layout.transpose,
    restore=lambda x, changed, axes: _unpermute(changed, axes),
    derivative=linear("transpose"),
    transpose=lambda cotangent, x, axes: [_unpermute(cotangent, axes)],
    batch=leading("transpose", axes=_batched_order),
)


def _broadcast_type(x: Type, *, shape: Shape) -> Type:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(x.shape) > len(shape) or any(old not in (1, new) for old, new in pairs):
        raise ValueError(
            f"cannot broadcast the shape {x.shape} to {shape}; counted from the last axis, "
            "each size must match or be 1"
        )
    if math.prod(shape) * x.dtype.itemsize > sys.maxsize:  # not even its offsets can be counted
        check_fits(math.prod(shape) * x.dtype.itemsize, "broadcast")
    return Type(shape, x.dtype)


@functools.lru_cache(maxsize=1024)
def _broadcast_strides(shape: Shape, itemsize: int, rank: int) -> tuple[int, ...]:
    return (0,) * (rank - len(shape)) + tuple(stride * itemsize for stride in Layout.dense(shape).strides)


def _broadcast(x: Array, *, shape: Shape) -> Array:
    if type(x) is not np.ndarray or not x.flags.c_contiguous or not x.size:
        return np.broadcast_to(x, shape)
    # In a third of the time of np.broadcast_to.
    view = np.ndarray(shape, x.dtype, x, 0, _broadcast_strides(x.shape, x.itemsize, len(shape)))
    view.setflags(write=False)
    return view


def _unbroadcast(cotangent: Tensor, x: Type, *, shape: Shape) -> list[Tensor]:
    padded = (1,) * (len(shape) - len(x.shape)) + x.shape
    axes = tuple(axis for axis, extent in enumerate(shape) if extent != padded[axis])
    return [bind(reshape_p, bind(registry["sum"], cotangent, axes=axes), shape=x.shape)]


def _batch_broadcast(batched: Sequence[bool], x: Tensor, *, shape: Shape) -> Tensor:
    aligned = bind(reshape_p, x, shape=(x.shape[0], *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:]))
    return bind(broadcast_p, aligned, shape=(x.shape[0], *shape))


broadcast_p = Primitive(
    "broadcast",
    Kind.VIEW,
    settings=Shaping,
    shape=_broadcast_type,
    reference=_broadcast,
    view=Layout.broadcast,
    derivative=linear("broadcast"),
    transpose=_unbroadcast,
    batch=_batch_broadcast,
)


def _slice_type(x: Type, *, ranges: Sequence[Range]) -> Type:
    for places, extent in zip(ranges, x.shape, strict=True):
        if places and not (0 <= places.start < extent and 0 <= last(places) < extent):
            raise IndexError(f"slice: expected positions below {extent}, got {places}")
    return Type(tuple(map(length, ranges)), x.dtype)


def _as_index(ranges: Sequence[Range]) -> tuple[Any, ...]:
    slices = (slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in ranges)
    return (*slices, ...)  # the ellipsis keeps a 0-d result a view


slice_p = Primitive(
    "slice",
    Kind.VIEW,
    settings=Slicing,
    shape=_slice_type,
    reference=lambda x, ranges: x[_as_index(ranges)],
    view=Layout.slice,
    restore=lambda x, changed, ranges: bind(update_slice_p, x, changed, ranges=ranges),
    derivative=linear("slice"),
    transpose=lambda cotangent, x, ranges: [bind(update_slice_p, zeros_of(x), cotangent, ranges=ranges)],
    batch=leading("slice", ranges=_batched_ranges),
)


def _update_slice_type(x: Type, update: Type, *, ranges: Sequence[Range]) -> Type:
    if update != _slice_type(x, ranges=ranges):
        raise ValueError(f"update_slice: expected {_slice_type(x, ranges=ranges)}, got {update}")
    return x


def _update_slice(x: Array, update: Array, *, ranges: Sequence[Range]) -> Array:
    result = x.copy()
    result[_as_index(ranges)] = update
    return result


def _transpose_update_slice(cotangent: Tensor, x: Any, update: Any, *, ranges: Sequence[Range]) -> list[Any]:
    survives = isinstance(x, Type) and update.size < x.size
    return [
        bind(update_slice_p, cotangent, zeros_of(update), ranges=ranges) if survives else None,
        bind(slice_p, cotangent, ranges=ranges),
    ]


update_slice_p: Primitive = Primitive(
    "update_slice",
    Kind.UPDATE,
    settings=Slicing,
    shape=_update_slice_type,
    reference=_update_slice,
    derivative=linear("update_slice"),
    transpose=_transpose_update_slice,
    batch=leading("update_slice", ranges=_batched_ranges),
)

# A copy whose axes lie in memory in the given order, slowest first. Compiled code alone can tell.
arrange_p = Primitive(
    "arrange",
    Kind.POINTWISE,
    settings=Arrangement,
    shape=lambda x, order: x,
    reference=lambda x, order: x,
    scalar=lambda x, order: x,
    derivative=lambda tangents, *_, order: tangents[0],
    batch=leading("arrange", order=_batched_order),
    takes_narrow=True,
)


class Unset(Settings):
    type: Type


# Memory that updates are about to fill. The compiler gives it no kernel.
unset_p = Primitive(
    "unset",
    Kind.OPAQUE,
    settings=Unset,
    shape=lambda type: type,
    reference=lambda type: np.zeros(*type),
    derivative=no_slope,
)


class Alias(Settings):
    token: Token


# Its operand under a new name. With a `token` of its own, work on it is never merged with earlier work.
alias_p = Primitive(
    "alias",
    Kind.VIEW,
    settings=Alias,
    shape=lambda x, token: x,
    reference=lambda x, token: x,
    view=lambda layout, token: layout,
    derivative=lambda tangents, *_, token: tangents[0],
    batch=leading("alias"),
)


def zero_pad(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    """`x` with zeros before and after each of its last axes."""
    pairs = list(zip(x.shape, [(0, 0)] * (x.ndim - len(widths)) + list(widths), strict=True))
    padded = Type(tuple(before + extent + after for extent, (before, after) in pairs), x.dtype)
    ranges = tuple(span(before, extent) for extent, (before, _) in pairs)
    return bind(update_slice_p, zeros_of(padded), x, ranges=ranges)
