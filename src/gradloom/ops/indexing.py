"""Reading and writing by index."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind, write
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Array, Kind, Primitive, Type
from gradloom.ir.types import int64, uint64
from gradloom.ops.arguments import as_axis, common_shape, takes_axis
from gradloom.ops.creation import asarray, iota
from gradloom.ops.elementwise import minimum, where
from gradloom.ops.manipulation import broadcast_to, moveaxis, reshape
from gradloom.ops.rules import linear, no_slope, zeros_of
from gradloom.ops.views import slice_p


def _require_int64(name: str, indices: Type) -> Type:
    if indices.dtype != int64:
        raise TypeError(f"{name}: expected int64 indices, got {indices.dtype}")
    return indices


def _check_range(indices: Array, *, low: int, high: int, message: str) -> Array:
    outside = indices[(indices < low) | (indices >= high)]
    if outside.size:
        raise IndexError(message.format(outside[0]))
    return indices


# The indices unchanged, or an IndexError from `message` and an index outside [low, high).
check_range_p = Primitive(
    "check_range",
    Kind.POINTWISE,
    shape=lambda indices, **_: _require_int64("check_range", indices),
    reference=_check_range,
    scalar=lambda indices, low, high, message: indices.require((indices >= low) & (indices < high), message),
    derivative=no_slope,
    effect=True,
)


def _take_type(table: Type, indices: Type) -> Type:
    return Type(_require_int64("take", indices).shape + table.shape[1:], table.dtype)


def _take(table: Array, indices: Array) -> Array:
    if not len(table):
        return np.zeros(indices.shape + table.shape[1:], table.dtype)
    return np.asarray(table[np.clip(indices, 0, len(table) - 1)])


# Rows of a table. It and scatter_add clamp indices, so they are safe alone; callers check them first.
take_p = Primitive(
    "take",
    Kind.INDEXED,
    shape=_take_type,
    reference=_take,
    derivative=linear("take"),
    transpose=lambda cotangent, table, rows: [bind(scatter_add_p, zeros_of(table), rows, cotangent), None],
)


def _scatter_add_type(table: Type, indices: Type, rows: Type) -> Type:
    if rows != _take_type(table, indices):
        raise ValueError(f"scatter_add: expected {_take_type(table, indices)} to add, got {rows}")
    return table


def _scatter_add(table: Array, indices: Array, rows: Array) -> Array:
    result = table.copy()
    if len(table):
        np.add.at(result, np.clip(indices, 0, len(table) - 1), rows)
    return result


scatter_add_p: Primitive = Primitive(
    "scatter_add",
    Kind.SCATTER,
    shape=_scatter_add_type,
    reference=_scatter_add,
    derivative=linear("scatter_add"),
    transpose=lambda cotangent, table, indices, rows: [cotangent, None, bind(take_p, cotangent, indices)],
)

# The positions that sort a vector, ties in their given order. Compiled code calls NumPy for it.
argsort_p = Primitive(
    "argsort",
    Kind.OPAQUE,
    shape=lambda x: Type(x.shape, int64),
    reference=lambda x: np.argsort(x, kind="stable").astype(int64),
    derivative=no_slope,
)


def as_indices(name: str, indices: TensorLike) -> Tensor:
    found = asarray(indices, int64 if isinstance(indices, list) and not indices else None)
    if found.dtype.kind not in "iu":
        raise IndexError(
            f"{name}: expected integer indices, got {found.dtype}; "
            "convert numbers with astype(gl.int64), and apply a mask with gl.where"
        )
    if found.dtype == uint64:  # the largest must not wrap round to valid negative indices
        found = minimum(found, np.iinfo(int64).max)
    return as_tensor(found, int64)


def _out_of_range(name: str, axis: int, extent: int) -> str:
    return f"{name}: index {{}} is out of range for axis {axis}, whose size is {extent}"


def _checked(name: str, indices: TensorLike, axis: int, extent: int) -> Tensor:
    """The indices counted from the start, after checking them."""
    message = _out_of_range(name, axis, extent)
    valid = bind(check_range_p, as_indices(name, indices), low=-extent, high=extent, message=message)
    return where(valid < 0, valid + extent, valid)


def _gather(name: str, x: Tensor, axes: Sequence[int], indices: Sequence[Tensor], place: int) -> Tensor:
    """Index `axes` together with valid indices, and put the indices' own axes at `place`."""
    shape = common_shape(name, *(index.shape for index in indices))
    flat = indices[0]
    for axis, index in zip(axes[1:], indices[1:], strict=True):
        flat = flat * x.shape[axis] + index
    table = moveaxis(x, axes, range(len(axes)))
    table = reshape(table, (math.prod(table.shape[: len(axes)]), *table.shape[len(axes) :]))
    rows = bind(take_p, table, flat)
    return moveaxis(rows, range(len(shape)), range(place, place + len(shape))).copy() if place else rows


@takes_axis
def take(x: TensorLike, indices: TensorLike, /, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened tensor. Repeats add their gradients."""
    x = as_tensor(x) if axis is not None else reshape(x, -1)
    axis = as_axis("take", axis or 0, x.ndim)
    return _gather("take", x, [axis], [_checked("take", indices, axis, x.shape[axis])], axis)


@takes_axis
def take_along_axis(x: TensorLike, indices: TensorLike, /, axis: int = -1) -> Tensor:
    x, name = as_tensor(x), "take_along_axis"
    axis = as_axis(name, axis, x.ndim)
    grid = [reshape(iota(n), (n,) + (1,) * (x.ndim - index - 1)) for index, n in enumerate(x.shape)]
    grid[axis] = _checked(name, indices, axis, x.shape[axis])
    if grid[axis].ndim != x.ndim:
        raise ValueError(f"{name}: expected {x.ndim}-d indices, got shape {grid[axis].shape}")
    return _gather(name, x, range(x.ndim), grid, 0)


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray | list | tuple)


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _spelled_out(index: Any, ndim: int) -> list[Any]:
    """The index with a full slice for each axis that it leaves out."""
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    given = sum(item is not None for item in items) - len(gaps)
    if len(gaps) > 1 or given > ndim:
        raise IndexError(f"indexing: expected at most {ndim} indices and one ellipsis, got {index!r}")
    place = gaps[0] if gaps else len(items)
    return [*items[:place], *[slice(None)] * (ndim - given), *items[place + 1 :]]


def _basic(x: Tensor, items: Sequence[Any]) -> Tensor:
    ranges: list[range] = []
    shape = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        extent = x.shape[len(ranges)]
        if isinstance(item, slice):
            ranges.append(range(extent)[item] or range(0))
            shape.append(len(ranges[-1]))
        elif not _is_integer(item):
            raise IndexError(f"indexing: expected integers, slices, None or ..., got {item!r}")
        elif -extent <= item < extent:
            ranges.append(range(extent)[operator.index(item) :][:1])
        else:
            raise IndexError(_out_of_range("indexing", len(ranges), extent).format(item))
    view = bind(slice_p, x, ranges=tuple(ranges))
    return view if view.shape == tuple(shape) else reshape(view, shape)


@behind_method
def getitem(x: Tensor, index: Any) -> Tensor:
    """NumPy's basic indexing, which gives a view, and its indexing by integer arrays, which copies."""
    items = _spelled_out(index, x.ndim)
    if not any(map(_is_array, items)):
        return _basic(x, items)
    axes = [place for place, item in enumerate(items) if _is_array(item) or _is_integer(item)]
    view = _basic(x, [slice(None) if place in axes else item for place, item in enumerate(items)])
    indices = [
        _checked("indexing", items[axis], sum(item is not None for item in items[:axis]), view.shape[axis])
        for axis in axes
    ]
    # As in NumPy, even an ellipsis that stands for no axis separates the indices around it.
    written = index if isinstance(index, tuple) else (index,)
    places = [place for place, item in enumerate(written) if _is_array(item) or _is_integer(item)]
    adjacent = places[-1] - places[0] == len(places) - 1
    return _gather("indexing", view, axes, indices, axes[0] if adjacent else 0)


@behind_method
def setitem(x: Tensor, index: Any, value: TensorLike) -> None:
    items = _spelled_out(index, x.ndim)
    if any(map(_is_array, items)):
        raise IndexError(
            "assignment: expected Python integers, slices, None or ... as the index, got an array; "
            "write x[...] = gl.where(mask, value, x) instead"
        )
    target, source = _basic(x, items), asarray(value, x.dtype)
    extra = max(0, source.ndim - target.ndim)
    if set(source.shape[:extra]) == {1}:
        source = reshape(source, source.shape[extra:])
    write(target, broadcast_to(source, target.shape))


@behind_method
def write_result(target: Tensor, result: Tensor, name: str) -> None:
    """Finish an in-place operator, which may change neither the shape nor the kind of number."""
    if result.shape != target.shape:
        raise ValueError(
            f"in-place {name}: expected a result of shape {target.shape}, got {result.shape}; "
            "use the plain operator to make a new tensor"
        )
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(
            f"in-place {name}: cannot store a {result.dtype} result in a {target.dtype} tensor; "
            "use the plain operator, or convert with astype() first"
        )
    write(target, as_tensor(result, target.dtype))
