"""Changing shapes and joining tensors."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Kind, Primitive, Type
from gradloom.ir.ranges import Range, covering, sliced, span
from gradloom.ir.settings import AlongAxis
from gradloom.ops.arguments import (
    Axes,
    ShapeLike,
    as_axes,
    as_axis,
    as_shape,
    common_shape,
    integers,
    takes_axis,
)
from gradloom.ops.rules import leading, linear, next_axis, zeros_of
from gradloom.ops.views import broadcast_p, reshape_p, slice_p, transpose_p, update_slice_p


@behind_method
def reshape(x: TensorLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in a new shape, as a view where strides allow. One size may be -1."""
    x, shape = as_tensor(x), integers(shape)
    known = -math.prod(shape)
    if shape.count(-1) == 1 and known > 0 and x.size % known == 0:
        shape = tuple(x.size // known if extent == -1 else extent for extent in shape)
    result = bind(reshape_p, x.copy() if copy else x, shape=shape)
    if copy is False and x._layout().reshape(shape) is None:
        raise ValueError(f"reshape: this {x.shape} tensor cannot be viewed as {shape}; leave copy=False out")
    return result


@behind_method
def ravel(x: TensorLike, /) -> Tensor:
    """The elements along one axis, as a view where strides allow."""
    return reshape(x, -1)


@behind_method
def flatten(x: TensorLike, /, start_dim: int = 0) -> Tensor:
    """A copy with the axes from `start_dim` on joined into one."""
    x = as_tensor(x)
    start = as_axis("flatten", start_dim, max(x.ndim, 1))
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:])), copy=True)


@behind_method
def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    x = as_tensor(x)
    order = as_axes("permute_dims", axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(
            f"permute_dims: expected all {x.ndim} axes in a new order, got {tuple(axes)}; "
            "to exchange two axes, use swapaxes"
        )
    return bind(transpose_p, x, axes=order)


@behind_method
def swapaxes(x: TensorLike, first: int, second: int, /) -> Tensor:
    x = as_tensor(x)
    first, second = as_axis("swapaxes", first, x.ndim), as_axis("swapaxes", second, x.ndim)
    return permute_dims(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def matrices(name: str, x: TensorLike) -> Tensor:
    x = as_tensor(x)
    if x.ndim < 2:
        raise ValueError(f"{name}: expected two or more axes, got shape {x.shape}; add one with x[None]")
    return x


@behind_method
def matrix_transpose(x: TensorLike, /) -> Tensor:
    return swapaxes(matrices("matrix_transpose", x), -1, -2)


def moveaxis(x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    x = as_tensor(x)
    sources, places = as_axes("moveaxis", source, x.ndim), as_axes("moveaxis", destination, x.ndim)
    if len(sources) != len(places):
        raise ValueError(f"moveaxis: expected a destination for each of {source}, got {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


@takes_axis
def expand_dims(x: TensorLike, /, axis: int | Sequence[int] = 0) -> Tensor:
    x = as_tensor(x)
    shape = list(x.shape)
    for place in sorted(as_axes("expand_dims", axis, x.ndim + len(integers(axis)))):
        shape.insert(place, 1)
    return reshape(x, shape)


@behind_method
@takes_axis
def squeeze(x: TensorLike, /, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    units = [index for index, extent in enumerate(x.shape) if extent == 1]
    axes = units if axis is None else as_axes("squeeze", axis, x.ndim)
    if not set(axes) <= set(units):
        raise ValueError(f"squeeze: expected axes of size 1, got axis {axis} of the shape {x.shape}")
    return reshape(x, [extent for index, extent in enumerate(x.shape) if index not in axes])


@takes_axis
def flip(x: TensorLike, /, *, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    axes = as_axes("flip", axis, x.ndim)
    ranges = (sliced(n, slice(None, None, -1 if index in axes else 1)) for index, n in enumerate(x.shape))
    return bind(slice_p, x, ranges=tuple(ranges))


def broadcast_to(x: TensorLike, /, shape: ShapeLike) -> Tensor:
    """A read-only view of `x` repeated to `shape`."""
    return bind(broadcast_p, as_tensor(x), shape=as_shape("broadcast_to", shape))


def broadcast_shapes(*shapes: ShapeLike) -> tuple[int, ...]:
    return common_shape("broadcast_shapes", *(as_shape("broadcast_shapes", shape) for shape in shapes))


def broadcast_together(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = common_shape(name, *(x.shape for x in tensors))
    return [x if x.shape == shape else bind(broadcast_p, x, shape=shape) for x in tensors]


def broadcast_arrays(*arrays: TensorLike) -> list[Tensor]:
    return broadcast_together("broadcast_arrays", [as_tensor(x) for x in arrays])


def along(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    """The view `start:stop:step` along one axis."""
    ranges = list(covering(x.shape))
    ranges[axis] = sliced(x.shape[axis], slice(start, stop, step))
    return bind(slice_p, x, ranges=tuple(ranges))


def _concat_type(*parts: Type | Tensor, axis: int) -> Type:
    shape = parts[0].shape
    kinds = [(part.dtype, len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts]
    if any(kind != kinds[0] for kind in kinds):
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"concat: expected shapes that differ only along axis {axis}, got {shapes}")
    return Type((*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]), parts[0].dtype)


def _places(parts: Sequence[Type | Tensor], axis: int) -> Iterator[tuple[Range, ...]]:
    start = 0
    for part in parts:
        ranges = list(covering(part.shape))
        ranges[axis] = span(start, part.shape[axis])
        start += part.shape[axis]
        yield tuple(ranges)


def _expand_concat(*parts: Tensor, axis: int) -> Tensor:
    """As updates in place, so that each part's producer writes straight into the result."""
    result = zeros_of(_concat_type(*parts, axis=axis))
    for part, ranges in zip(parts, _places(parts, axis), strict=True):
        result = bind(update_slice_p, result, part, ranges=ranges)
    return result


concat_p = Primitive(
    "concat",
    Kind.OPAQUE,
    settings=AlongAxis,
    shape=_concat_type,
    reference=lambda *parts, axis: np.concatenate(parts, axis),
    derivative=linear("concat"),
    transpose=lambda whole, *parts, axis: [bind(slice_p, whole, ranges=r) for r in _places(parts, axis)],
    expand=_expand_concat,
    batch=leading("concat", axis=next_axis),
    takes_narrow=True,
)


@takes_axis
def concat(arrays: Sequence[TensorLike], /, axis: int | None = 0) -> Tensor:
    """Join along an existing axis; with `axis=None`, join the flattened tensors."""
    parts = promote(*arrays)
    if not parts:
        raise ValueError("concat: expected at least one tensor, got none")
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    return bind(concat_p, *parts, axis=as_axis("concat", axis, parts[0].ndim))


@takes_axis
def stack(arrays: Sequence[TensorLike], /, axis: int = 0) -> Tensor:
    """Join along a new axis."""
    parts = promote(*arrays)
    if not parts or any(part.shape != parts[0].shape for part in parts):
        raise ValueError(f"stack: expected tensors of one shape, got {[part.shape for part in parts]}")
    axis = as_axis("stack", axis, parts[0].ndim + 1)
    return concat([expand_dims(part, axis) for part in parts], axis=axis)


@takes_axis
def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along `axis`."""
    x = as_tensor(x)
    return tuple(moveaxis(x, as_axis("unstack", axis, x.ndim), 0))


@takes_axis
def split(x: TensorLike, indices_or_sections: int | Sequence[int], /, axis: int = 0) -> list[Tensor]:
    """Views of a number of equal parts, or of the parts between the given positions, as in NumPy."""
    x, cuts = as_tensor(x), integers(indices_or_sections)
    axis = as_axis("split", axis, x.ndim)
    if isinstance(indices_or_sections, int) or np.ndim(indices_or_sections) == 0:
        if cuts[0] < 1 or x.shape[axis] % cuts[0]:
            raise ValueError(
                f"split: expected a number of parts that divides {x.shape[axis]}, got {cuts[0]}; "
                "for unequal parts, pass the positions to cut at"
            )
        cuts = tuple(part * x.shape[axis] // cuts[0] for part in range(1, cuts[0]))
    return [along(x, axis, start, stop) for start, stop in zip((0, *cuts), (*cuts, None), strict=True)]
