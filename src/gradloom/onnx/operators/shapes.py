"""Operators that make tensors, or rearrange them."""

import itertools
import math
from typing import Any

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import constant
from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import one_number
from gradloom.ir import Array
from gradloom.ir.sizes import ceil_div
from gradloom.ir.types import float32, int64
from gradloom.onnx.operators.registry import ElementType, Int, Ints, Untrained, chosen, operator
from gradloom.ops import creation, manipulation, patterns, resampling
from gradloom.ops.arguments import as_axes, as_axis
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import along, broadcast_shapes, broadcast_to


@operator("Constant")
def constant_value(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    floats = [np.array(x, float32) for x in (value_float, value_floats) if x is not None]
    integers = [np.array(x, int64) for x in (value_int, value_ints) if x is not None]
    if len(arrays := floats + integers + ([] if value is None else [value])) != 1:
        raise ValueError(f"expected one value, got {len(arrays)}")
    return constant(arrays[0])


@operator("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Array | None = None) -> Tensor:
    return broadcast_to(constant(np.zeros((), float32) if value is None else value.reshape(())), shape)


@operator("Range")
def evenly_spaced(start: Untrained, limit: Untrained, delta: Untrained, *, stash_type: int = 1) -> Tensor:
    return creation.arange(one_number(start), one_number(limit), one_number(delta), start.dtype)


@operator("EyeLike")
def eye_like(x: Untrained, *, dtype: ElementType | None = None, k: int = 0) -> Tensor:
    return creation.eye(*x.shape, k=k, dtype=dtype or x.dtype)


@operator("Shape")
def shape_of(x: Untrained, *, start: int = 0, end: int | None = None) -> Tensor:
    return as_tensor(x.shape[start:end], int64)


@operator("Size")
def size_of(x: Untrained) -> Tensor:
    return as_tensor(x.size, int64)


@operator("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else as_axis("Flatten", axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze(axes)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return manipulation.expand_dims(x, axes)


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.transpose(perm)


@operator("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return broadcast_to(x, broadcast_shapes(x.shape, shape))


@operator("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return patterns.tile(x, repeats)


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return manipulation.concat([part for part in parts if part.size] or parts, axis)


def pieces(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    if sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise ValueError(f"expected parts that add up to {x.shape[axis]}, got {sizes}")
    return [along(x, axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@operator("Split")
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    each = ceil_div(x.shape[axis], outputs)
    return tuple(
        pieces(x, split or [max(0, min(each, x.shape[axis] - n * each)) for n in range(outputs)], axis)
    )


@operator("Slice")
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    named = as_axes("Slice", range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(named, starts, ends, steps or [1] * len(starts), strict=True):
        # Going back, it starts at 0 at the least.
        x = along(x, axis, start if step > 0 else max(start, -x.shape[axis]), end, step)
    return x


@operator("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    constant_value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    named, widths = as_axes("Pad", axes, x.ndim), [(0, 0)] * x.ndim
    for axis, before, after in zip(named, pads[: len(named)], pads[len(named) :], strict=True):
        size = max(0, x.shape[axis] + before + after)
        x = along(x, axis, -before if before < 0 else 0, after if after < 0 else None)
        before = min(max(before, 0), size - x.shape[axis])  # what one side cuts may be the other's padding
        widths[axis] = before, size - x.shape[axis] - before
    fill: Any = value if constant_value is None or not constant_value.size else constant_value.reshape(())
    return patterns.pad(x, widths, mode, constant_values=fill) if x.ndim else x


@operator("Trilu")
def triangle(x: Tensor, k: Untrained | None = None, *, upper: int = 1) -> Tensor:
    offset: Any = 0 if k is None else k.reshape(())
    return (patterns.triu if upper else patterns.tril)(x, offset)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Int, values: Untrained, *, axis: int = -1) -> Tensor:
    places = indices.astype(int64)
    hot = where(places < 0, places + depth, places)[..., None] == creation.iota(depth)
    return where(manipulation.moveaxis(hot, -1, axis), values[1], values[0])


def _channels_first(x: Tensor, mode: str) -> bool:
    if x.ndim != 4:
        raise ValueError(f"expected (batch, channels, height, width), got shape {x.shape}")
    return bool(chosen("a mode", mode, {"DCR": False, "CRD": True}))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return resampling.depth_to_space(x, blocksize, _channels_first(x, mode))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return resampling.space_to_depth(x, blocksize, _channels_first(x, mode))
