"""Reading and writing rows at run-time indices, and checking those indices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.codegen import Expr, Pointer
from gradloom.codegen.loops import Memory, Point
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Array, Kind, Node, Primitive, Type
from gradloom.ir.formulas import field
from gradloom.ir.primitive import Rule, registry
from gradloom.ir.settings import Settings
from gradloom.ir.sizes import for_tuning
from gradloom.ir.types import int64, uint64
from gradloom.ops.arguments import as_axis, common_shape, takes_axis
from gradloom.ops.arithmetic import clip, minimum
from gradloom.ops.creation import iota, operand
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import broadcast_to, moveaxis, reshape
from gradloom.ops.rules import all_batched, linear, no_slope, zeros_of


def _require_int64(name: str, indices: Type) -> Type:
    if indices.dtype != int64:
        raise TypeError(f"{name}: expected int64 indices, got {indices.dtype}")
    return indices


def _check_range(
    indices: Array, *, low: int, high: int, message: str, error: type[Exception] = IndexError
) -> Array:
    outside = indices[(indices < low) | (indices >= high)]
    if outside.size:
        raise error(message.format(int(outside[0])))
    return indices


class Bounds(Settings):
    low: int
    high: int
    message: str
    error: type[Exception] = IndexError


# The indices unchanged, or an error from `message` and an index outside [low, high).
check_range_p = Primitive(
    "check_range",
    Kind.POINTWISE,
    shape=lambda indices, **_: _require_int64("check_range", indices),
    reference=_check_range,
    scalar=lambda indices, low, high, **report: indices.require(
        (indices >= low) & (indices < high), **report
    ),
    derivative=no_slope,
    effect=True,
    settings=Bounds,
)


def refuse(faults: Tensor, message: str) -> None:
    """Raise ValueError, when the code runs, if any of `faults` is true. The message may hold their count."""
    bind(check_range_p, faults.sum(), low=0, high=1, message=message, error=ValueError)


def _take_type(table: Type, indices: Type) -> Type:
    return Type(_require_int64("take", indices).shape + table.shape[1:], table.dtype)


def _take(table: Array, indices: Array) -> Array:
    if not len(table):
        return np.zeros(indices.shape + table.shape[1:], table.dtype, like=table)
    rows: Array = table[np.clip(indices, 0, len(table) - 1)]
    return rows


def rows_at(point: Point, indices: Memory, table: Memory, rows: int) -> tuple[list[Pointer], int]:
    """The addresses in `table` that `indices` select: one if all lanes share a row, else one for each."""
    (index_pointer, index_strides), (pointer, strides) = indices, table
    within = {axis - 1 + len(index_strides): stride for axis, stride in strides.items() if axis}
    varies = point.vector_axis in index_strides
    found = (index_pointer + point.offset(index_strides)).load(
        point.lanes if varies else 1, point.step(index_strides)
    )
    offsets = found.at_least(0).at_most(rows - 1) * strides[0] + point.offset(within)
    return [pointer + offsets.lane(lane) for lane in range(offsets.lanes)], point.step(within)


def _emit_take(node: Node, point: Point, table: Memory, indices: Memory) -> list[Expr]:
    places, step = rows_at(point, indices, table, node.inputs[0].type.shape[0])
    if len(places) == 1:
        return [places[0].load(point.lanes, step)]
    return [places[0].builder.vector([place.load() for place in places])]


def _as_one_table(tables: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """A batch of tables end to end, and each example's indices into that."""
    size, rows = tables.shape[:2]
    starts = reshape(iota(size) * rows, (size, *[1] * (indices.ndim - 1)))
    return reshape(tables, (size * rows, *tables.shape[2:])), clip(indices, 0, rows - 1) + starts


def _batch_take(batched: Sequence[bool], table: Tensor, indices: Tensor) -> Tensor:
    if not batched[0]:
        return bind(take_p, table, indices)
    if not batched[1]:
        return moveaxis(bind(take_p, moveaxis(table, 0, 1), indices), indices.ndim, 0)
    return bind(take_p, *_as_one_table(table, indices))


# Rows of a table. It and the scatters clamp indices, so they are safe alone; callers check them first.
take_p: Primitive = Primitive(
    "take",
    Kind.INDEXED,
    shape=_take_type,
    reference=_take,
    indexed=_emit_take,
    derivative=linear("take"),
    transpose=lambda cotangent, table, rows: [bind(scatter_add_p, zeros_of(table), rows, cotangent), None],
    batch=_batch_take,
    takes_narrow=True,
)


def scatter_primitive(
    name: str,
    change: Rule,
    combine: Rule,
    transpose: Rule | None = None,
    takes_narrow: bool = False,
    derivative: Rule | None = None,
) -> Primitive:
    """`change(table, indices, rows)` works in place, in order. `combine(old, new)` gives one element."""

    def shape(table: Type, indices: Type, rows: Type) -> Type:
        if rows != _take_type(table, indices):
            raise ValueError(f"{name}: expected rows of {_take_type(table, indices)}, got {rows}")
        return table

    def reference(table: Array, indices: Array, rows: Array) -> Array:
        result = table.copy()
        if len(table):
            change(result, np.clip(indices, 0, len(table) - 1), rows)
        return result

    def batch(batched: Sequence[bool], *operands: Tensor) -> Tensor:
        tables, indices, rows = all_batched(batched, operands)
        return reshape(bind(registry[name], *_as_one_table(tables, indices), rows), tables.shape)

    return Primitive(
        name,
        Kind.SCATTER,
        shape,
        reference,
        derivative or linear(name),
        transpose,
        combine,
        batch=batch,
        takes_narrow=takes_narrow,
    )


def assign_in_order(array: Array, indices: Sequence[Array], rows: Array) -> None:
    """NumPy lets the last of repeated indices win only where it has one plain order to walk them in."""
    flat = tuple(index.flatten() for index in np.broadcast_arrays(*indices))
    array[flat] = rows.copy().reshape(len(flat[0]), *array.shape[len(flat) :])


def _transpose_scatter(cotangent: Tensor, table: Any, indices: Tensor, rows: Any) -> list[Tensor | None]:
    order = reshape(iota(indices.size), indices.shape)
    # Comparing all pairs may be cheaper than a table of last writes.
    if for_tuning(indices.size**2 - cotangent.shape[0]) <= 0:
        same = indices[..., None] == reshape(indices, -1)
        last = where(same, iota(indices.size), -1).max(-1) if indices.size else order
    else:
        last = bind(take_p, bind(scatter_p, zeros_of(Type(table.shape[:1], int64)), indices, order), indices)
    is_last = reshape(last == order, (*indices.shape, *[1] * (cotangent.ndim - 1)))
    by_rows = where(is_last, bind(take_p, cotangent, indices), 0)
    return [bind(scatter_p, cotangent, indices, zeros_of(rows)), None, by_rows]


scatter_add_p: Primitive = scatter_primitive(
    "scatter_add",
    np.add.at,
    lambda old, new: old | new if old.dtype.kind == "b" else old + new,
    lambda cotangent, table, indices, rows: [cotangent, None, bind(take_p, cotangent, indices)],
)
# Of repeated indices the last wins, and alone gets a gradient.
scatter_p: Primitive = scatter_primitive(
    "scatter",
    lambda table, indices, rows: assign_in_order(table, [indices], rows),
    lambda old, new: new,
    _transpose_scatter,
    takes_narrow=True,
)


def as_indices(name: str, indices: TensorLike) -> Tensor:
    found = operand(indices)
    if isinstance(indices, list | tuple) and not found.size:
        found = as_tensor(found, int64)
    if found.dtype.kind not in "iu":
        raise IndexError(
            f"{name}: expected integer indices, got {found.dtype}; convert them with astype(gl.int64)"
        )
    if found.dtype == uint64:  # the largest must not wrap round to valid negative indices
        found = minimum(found, np.iinfo(int64).max)
    return as_tensor(found, int64)


def out_of_range(name: str, axis: int, extent: int) -> str:
    return f"{name}: index {{}} is out of range for axis {axis}, whose size is {field(extent)}"


def checked(name: str, indices: TensorLike, axis: int, extent: int) -> Tensor:
    """The indices counted from the start, after checking them."""
    message = out_of_range(name, axis, extent)
    valid = bind(check_range_p, as_indices(name, indices), low=-extent, high=extent, message=message)
    return where(valid < 0, valid + extent, valid)


def as_rows(name: str, x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`x` with the first axes, which `indices` index together, merged into one, and the indices into that."""
    common_shape(name, *(index.shape for index in indices))
    flat, count = indices[0], len(indices)
    for extent, index in zip(x.shape[1:], indices[1:], strict=False):
        flat = flat * extent + index
    return reshape(x, (math.prod(x.shape[:count]), *x.shape[count:])), flat


def gather(name: str, x: Tensor, indices: Sequence[Tensor], place: int = 0) -> Tensor:
    """Index the first axes together with valid indices, and put the indices' own axes at `place`."""
    table, flat = as_rows(name, x, indices)
    rows = bind(take_p, table, flat)
    return moveaxis(rows, range(flat.ndim), range(place, place + flat.ndim)).copy() if place else rows


@behind_method
@takes_axis
def take(x: TensorLike, indices: TensorLike, /, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened tensor. Repeats add their gradients."""
    x = as_tensor(x) if axis is not None else reshape(x, -1)
    axis = as_axis("take", axis or 0, x.ndim)
    return gather("take", moveaxis(x, axis, 0), [checked("take", indices, axis, x.shape[axis])], axis)


def grid(shape: Sequence[int], indices: Tensor, axis: int) -> list[Tensor]:
    """`indices` for one axis, and each place's own position for the others."""
    lines = (reshape(iota(n), (n,) + (1,) * (len(shape) - index - 1)) for index, n in enumerate(shape))
    return [indices if index == axis else line for index, line in enumerate(lines)]


def pick_along(name: str, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis`, for indices that are known to be valid."""
    return gather(name, x, grid(x.shape, indices, axis))


@takes_axis
def take_along_axis(x: TensorLike, indices: TensorLike, /, axis: int | None = -1) -> Tensor:
    """From each vector along `axis`, the elements at its own indices. It is PyTorch's `gather`."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    x, name = as_tensor(x), "take_along_axis"
    axis = as_axis(name, axis, x.ndim)
    valid = checked(name, indices, axis, x.shape[axis])
    if valid.ndim != x.ndim:
        raise ValueError(f"{name}: expected {x.ndim}-d indices, got shape {valid.shape}; add axes with None")
    return pick_along(name, x, valid, axis)


@takes_axis
def scatter_add(x: TensorLike, indices: TensorLike, values: TensorLike, /, axis: int = 0) -> Tensor:
    """A copy of `x` with `values` added at `indices` along `axis`. Repeated indices all count.

    A vector of indices names whole slices, as in `take`. Indices with as many axes as `x` name single
    elements, as in `take_along_axis`.
    """
    if np.ndim(axis):
        raise TypeError(
            "scatter_add: expected (x, indices, values, axis), got an array as the axis; put it last"
        )
    return scatter_along("scatter_add", functools.partial(bind, scatter_add_p), x, indices, values, axis)


def scatter_along(
    name: str,
    change: Callable[..., Tensor],
    x: TensorLike,
    indices: TensorLike,
    values: TensorLike,
    axis: int,
) -> Tensor:
    """The indexing of `scatter_add`, around any `change(table, indices, rows)`."""
    x, values = promote(x, values)
    axis = as_axis(name, axis, x.ndim)
    valid = checked(name, indices, axis, x.shape[axis])
    whole_slices = valid.ndim == 1
    shape = (*x.shape[:axis], valid.size, *x.shape[axis + 1 :]) if whole_slices else valid.shape
    fits = len(shape) == x.ndim and all(n <= x.shape[i] for i, n in enumerate(shape) if i != axis)
    if not fits or common_shape(name, shape, values.shape) != shape:
        raise ValueError(
            f"{name}: for a tensor of shape {x.shape}, expected a vector of indices or {x.ndim}-d ones that "
            f"fit it, and a value for each, got shapes {valid.shape} and {values.shape}"
        )
    values = broadcast_to(values, shape)
    if whole_slices:
        return moveaxis(change(moveaxis(x, axis, 0), valid, moveaxis(values, axis, 0)), 0, axis).copy()
    return reshape(change(*as_rows(name, x, grid(shape, valid, axis)), values), x.shape)
