"""The rules that move elements: shapes, slices, gathers, scatters and sorts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir import Primitive, Shape
from gradloom.ir.ranges import span
from gradloom.ir.types import int64
from gradloom.jaxpr.interpreter import Operand, equation_rules, rule, tensor_of
from gradloom.ops.arithmetic import clip
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import where
from gradloom.ops.gather import scatter_add_p, scatter_p, take_along_axis, take_p
from gradloom.ops.manipulation import broadcast_to, concat, flip, split, squeeze, stack, unstack
from gradloom.ops.patterns import tile
from gradloom.ops.scatter import scatter_max_p, scatter_min_p, scatter_prod_p
from gradloom.ops.sorting import argsort, topk
from gradloom.ops.views import update_slice_p

rule("concatenate")(lambda *parts, dimension: concat(parts, axis=dimension))
rule("empty")(lambda **_: as_tensor(0))
rule("rev")(lambda x, dimensions: flip(x, axis=tuple(dimensions)))
rule("split")(lambda x, sizes, axis: split(x, np.cumsum(sizes)[:-1].tolist(), axis))
rule("squeeze")(lambda x, dimensions: squeeze(x, tuple(dimensions)))
rule("stack")(lambda *parts, axis: stack(parts, axis=axis))
rule("tile")(lambda x, reps: tile(x, tuple(reps)))
rule("top_k")(lambda x, k, axis: topk(x, k, axis))
rule("transpose")(lambda x, permutation: x.transpose(tuple(permutation)))
rule("unstack")(lambda x, axis: unstack(x, axis=axis))


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.reshape([vector.size if own == axis else 1 for own in range(rank)])


@rule("iota")
def _iota(*, shape: Shape, dimension: int, **_: Any) -> Tensor:
    return _along(iota(shape[dimension]), dimension, len(shape))


@rule("broadcast_in_dim")
def _broadcast(x: Tensor, *, shape: Shape, broadcast_dimensions: Sequence[int], **_: Any) -> Tensor:
    extents = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([extents.get(axis, 1) for axis in range(len(shape))])


@rule("reshape")
def _reshape(x: Tensor, *, new_sizes: Shape, dimensions: Sequence[int] | None, **_: Any) -> Tensor:
    return (x if dimensions is None else x.transpose(tuple(dimensions))).reshape(new_sizes)


@rule("slice")
def _slice(x: Tensor, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


@rule("select_n", table=equation_rules)
def _select(_: Any, which: Operand, *cases: Operand) -> Operand:
    if isinstance(which, np.ndarray) and which.size and which.min() == which.max():
        return cases[int(which.min())]
    which, result = tensor_of(which), tensor_of(cases[0])
    for number, case in enumerate(cases[1:], 1):
        result = where(which if which.dtype.kind == "b" else which == number, tensor_of(case), result)
    return result


@rule("pad")
def padded(x: Tensor, fill: Tensor, *, padding_config: Sequence[Sequence[int]]) -> Tensor:
    shape, inside, kept = [], [], []
    for extent, widths in zip(x.shape, padding_config, strict=True):
        before, after, gap = map(int, widths)
        shape.append(max(before, 0) + extent + max(extent - 1, 0) * gap + max(after, 0))
        inside.append(span(max(before, 0), extent, gap + 1))
        kept.append(slice(max(-before, 0), shape[-1] + min(after, 0)))
    return bind(update_slice_p, broadcast_to(fill, shape), x, ranges=tuple(inside))[tuple(kept)]


@rule("sort")
def _sort(*operands: Tensor, dimension: int, num_keys: int, **_: Any) -> Sequence[Tensor]:
    for place in reversed(range(num_keys)):
        order = argsort(operands[place], dimension)
        operands = tuple(take_along_axis(x, order, axis=dimension) for x in operands)
    return operands


class _Windows:
    """Windows of `sizes` in a tensor of `shape`, as rows of it. The result's axes `offsets` run within them.

    `starts` has the windows' corners by axis, along the result's other axes. They are moved into bounds.
    """

    def __init__(
        self, shape: Shape, starts: dict[int, Tensor], sizes: Shape, offsets: dict[int, int], result: Shape
    ) -> None:
        # Trailing axes that are taken whole make up a row.
        cut, rank = len(shape), len(result)
        while cut and sizes[cut - 1] == shape[cut - 1] and offsets.get(cut - 1) == rank - 1:
            cut, rank = cut - 1, rank - 1
        self.table_shape = math.prod(shape[:cut]), *shape[cut:]
        self.is_inside, rows = as_tensor(True), as_tensor(0)
        others = [axis for axis in range(len(result)) if axis not in offsets.values()]
        for axis in range(len(shape)):
            step = math.prod(shape[axis + 1 : cut]) if axis < cut else 0
            if axis in starts:
                extents = dict(zip(others, starts[axis].shape, strict=True))
                start = starts[axis].astype(int64).reshape([extents.get(own, 1) for own in range(rank)])
                clamped = clip(start, 0, shape[axis] - sizes[axis])
                rows, self.is_inside = rows + clamped * step, self.is_inside & (clamped == start)
            if axis < cut and axis in offsets and sizes[axis] != 1:
                rows = rows + _along(iota(sizes[axis]), offsets[axis], rank) * step
        self.rows, self.is_inside = (broadcast_to(x, result[:rank]) for x in (rows, self.is_inside))

    def where_inside(self, x: Tensor, otherwise: Any) -> Tensor:
        return where(
            self.is_inside.reshape((*self.rows.shape, *[1] * (x.ndim - self.rows.ndim))), x, otherwise
        )

    def read(self, x: Tensor) -> Tensor:
        return bind(take_p, x.reshape(self.table_shape), self.rows)

    def write(self, x: Tensor, update: Tensor, primitive: Primitive = scatter_p) -> Tensor:
        return bind(primitive, x.reshape(self.table_shape), self.rows, update).reshape(x.shape)


def _one_window(x: Tensor, starts: Sequence[Operand], sizes: Shape) -> _Windows:
    corner = {axis: tensor_of(start) for axis, start in enumerate(starts) if sizes[axis] != x.shape[axis]}
    return _Windows(x.shape, corner, sizes, {axis: axis for axis in range(x.ndim)}, sizes)


def _fixed(x: Tensor, starts: Sequence[Any], sizes: Shape) -> list[int] | None:
    if not all(isinstance(start, np.ndarray) for start in starts):
        return None
    return [min(max(int(start), 0), n - size) for start, n, size in zip(starts, x.shape, sizes, strict=True)]


@rule("dynamic_slice", table=equation_rules)
def _dynamic_slice(equation: Any, x: Operand, *starts: Operand) -> Tensor:
    x, sizes = tensor_of(x), tuple(equation.params["slice_sizes"])
    if (corner := _fixed(x, starts, sizes)) is None:
        return _one_window(x, starts, sizes).read(x)
    return x[tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))]


@rule("dynamic_update_slice", table=equation_rules)
def _dynamic_update(_: Any, x: Operand, update: Operand, *starts: Operand) -> Tensor:
    x, update = tensor_of(x), tensor_of(update)
    if (corner := _fixed(x, starts, update.shape)) is None:
        return _one_window(x, starts, update.shape).write(x, update)
    return bind(update_slice_p, x, update, ranges=tuple(map(span, corner, update.shape)))


def _indexed(
    x: Tensor, indices: Tensor, numbers: Sequence[Sequence[int]], sizes: Shape | None, result: Shape
) -> _Windows:
    """A gather's dimension numbers and a scatter's mean the same, in the same order."""
    within, dropped, indexed, batching, their_batching = numbers
    kept = [axis for axis in range(x.ndim) if axis not in (*dropped, *batching)]
    offsets = dict(zip(kept, within, strict=True))
    sizes = sizes or tuple(result[offsets[axis]] if axis in offsets else 1 for axis in range(x.ndim))
    starts = {axis: indices[..., place] for place, axis in enumerate(indexed)}
    for axis, theirs in zip(batching, their_batching, strict=True):
        starts[axis] = _along(iota(x.shape[axis]), theirs, indices.ndim - 1)
    return _Windows(x.shape, starts, sizes, offsets, result)


@rule("gather")
def _gather(x: Tensor, indices: Tensor, *, dimension_numbers: Any, slice_sizes: Shape, **own: Any) -> Tensor:
    within, dropped, _, batching, _ = dimension_numbers
    batch = iter(indices.shape[:-1])
    sizes = (size for axis, size in enumerate(slice_sizes) if axis not in (*dropped, *batching))
    result = tuple(next(sizes if axis in within else batch) for axis in range(indices.ndim - 1 + len(within)))
    windows = _indexed(x, indices, dimension_numbers, tuple(slice_sizes), result)
    if own["mode"] == GatherScatterMode.FILL_OR_DROP:
        return windows.where_inside(windows.read(x), own["fill_value"])
    return windows.read(x)


def _scatter(primitive: Primitive, x: Tensor, indices: Tensor, update: Tensor, **own: Any) -> Tensor:
    windows = _indexed(x, indices, own["dimension_numbers"], None, update.shape)
    if own["mode"] != GatherScatterMode.FILL_OR_DROP:
        return windows.write(x, update, primitive)
    if primitive is scatter_add_p:
        return windows.write(x, windows.where_inside(update, 0), primitive)
    if primitive is scatter_p and math.prod(indices.shape[:-1]) == 1:  # no other window can meet it
        return windows.write(x, windows.where_inside(update, windows.read(x)))
    table = x.reshape(windows.table_shape)
    rows = where(windows.is_inside, windows.rows, len(table))  # a spare row takes what is dropped
    return bind(primitive, concat([table, table[:1]]), rows, update)[:-1].reshape(x.shape)


rule("scatter")(functools.partial(_scatter, scatter_p))
rule("scatter-add")(functools.partial(_scatter, scatter_add_p))
rule("scatter-max")(functools.partial(_scatter, scatter_max_p))
rule("scatter-min")(functools.partial(_scatter, scatter_min_p))
rule("scatter-mul")(functools.partial(_scatter, scatter_prod_p))
rule("scatter-sub")(lambda x, indices, update, **own: _scatter(scatter_add_p, x, indices, -update, **own))
