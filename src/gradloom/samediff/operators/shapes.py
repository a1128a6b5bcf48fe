"""Ops that make, rearrange and index tensors."""

from typing import Any

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind, constant
from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import one_number, whole_numbers
from gradloom.ir.types import int32, int64
from gradloom.ops import creation, manipulation, patterns
from gradloom.ops.elementwise import where
from gradloom.ops.gather import as_rows, checked, scatter_p, take
from gradloom.samediff.operators.registry import argument, integers_of, named, one_integer
from gradloom.samediff.records import NodeRecord

named("assign", fixed={0})(lambda node, x, new: manipulation.broadcast_to(new, x.shape).astype(x.dtype))
named("ones_as", fixed={0})(lambda node, x: creation.ones_like(x))
named("rank", fixed={0})(lambda node, x: constant(np.array(x.ndim, int32)))
named("shape_of", "shape", fixed={0})(lambda node, x: as_tensor(x.shape, int64))
named("size", fixed={0})(lambda node, x: as_tensor(x.size, int64))
named("stack", "pack", "Pack")(lambda node, *parts: manipulation.stack(parts, argument(node.integers, 0, 0)))
named("zeros_as", "zeroslike", "zeros_like", fixed={0})(lambda node, x: creation.zeros_like(x))


@named("permute", "transpose", fixed={1})
def permute(node: NodeRecord, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if node.layout == "A" and node.integers:
        return x.transpose(node.integers)
    return x.transpose(integers_of(node, axes) or None)


@named("reshape", fixed={1})
def reshape(node: NodeRecord, x: Tensor, shape: Tensor | None = None) -> Tensor:
    """The first integer may be a letter that gives the order, negated in layout B."""
    letter = argument(node.integers, 0, 0) * (1 if node.layout == "A" else -1)
    listed = node.integers[1:] if letter in (ord("c"), ord("f")) else node.integers
    sizes = listed if shape is None else whole_numbers(shape)
    return x.T.reshape(sizes[::-1]).T if letter == ord("f") else x.reshape(sizes)


@named("expand_dims", fixed={1})
def expand_dims(node: NodeRecord, x: Tensor, axis: Tensor | None = None) -> Tensor:
    return manipulation.expand_dims(x, (node.integers or integers_of(node, axis))[0])


@named("squeeze", fixed={1})
def squeeze(node: NodeRecord, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze(
        [axis for axis in node.integers or integers_of(node, axes) or range(x.ndim) if x.shape[axis] == 1]
    )


@named("tile", fixed={1})
def tile(node: NodeRecord, x: Tensor, repeats: Tensor | None = None) -> Tensor:
    return patterns.tile(x, node.integers if len(node.integers) >= x.ndim else integers_of(node, repeats))


@named("concat", "concat_v2", "concatv2")
def concat(node: NodeRecord, *inputs: Tensor) -> Tensor:
    parts, axes = (
        (inputs[:-1], whole_numbers(inputs[-1]))
        if argument(node.flags, 0, False)
        else (inputs, node.integers)
    )
    vectors = [x if x.ndim else x[None] for x in parts]
    return manipulation.concat([x for x in vectors if x.size] or vectors, axes[0])


@named("range", fixed={0, 1, 2})
def evenly_spaced(node: NodeRecord, *inputs: Tensor) -> Tensor:
    arguments = node.integers or node.floats
    if arguments and (node.layout == "A" or not inputs):
        return creation.arange(*arguments)
    return creation.arange(*map(one_number, inputs)).astype(inputs[0].dtype)


@named("gather", fixed={1, 2})
def gather(node: NodeRecord, x: Tensor, indices: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    return take(
        x,
        node.integers[1:] if indices is None else indices.astype(int64),
        argument(integers_of(node, axis), 0, 0),
    )


@named("slice", fixed={1, 2})
def slice_by_sizes(
    node: NodeRecord, x: Tensor, starts: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    numbers = node.integers if sizes is None else whole_numbers(starts) + whole_numbers(sizes)
    pairs = zip(numbers[: x.ndim], numbers[x.ndim :], strict=True)
    return x[tuple(slice(start, None if size == -1 else start + size) for start, size in pairs)]


@named("strided_slice", "stridedslice", fixed={1, 2, 3})
def strided_slice(node: NodeRecord, x: Tensor, *bounds: Tensor) -> Tensor:
    (no_start, ellipsis, no_end, new_axis, shrink), listed = node.integers[:5], node.integers[5:]
    columns = np.reshape(listed, (3, -1)).tolist() if listed else [whole_numbers(bound) for bound in bounds]

    def item(bit: int, start: int, end: int, step: int = 1) -> Any:
        if ellipsis & bit:
            return ...
        if new_axis & bit:
            return None
        if shrink & bit:
            return start
        return slice(None if no_start & bit else start, None if no_end & bit else end, step)

    return x[tuple(item(1 << axis, *span) for axis, span in enumerate(zip(*columns, strict=True)))]


@named("pad", fixed={1})
def pad(node: NodeRecord, x: Tensor, widths: Tensor, fill: Tensor | None = None) -> Tensor:
    mode = {0: "constant", 1: "reflect", 2: "symmetric"}[argument(node.integers, 0, 0)]
    value = argument(node.floats, 0, 0) if fill is None else fill.reshape(())
    return patterns.pad(x, np.reshape(whole_numbers(widths), (x.ndim, 2)), mode, constant_values=value)


@named("scatter_nd_update", fixed={1})
def update_at(node: NodeRecord, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    columns = manipulation.unstack(indices.astype(int64), axis=-1)
    places = [
        checked("scatter_nd_update", column, axis, x.shape[axis]) for axis, column in enumerate(columns)
    ]
    return bind(scatter_p, *as_rows("scatter_nd_update", x, places), updates.astype(x.dtype)).reshape(x.shape)


@named("select", fixed={0})
def select(node: NodeRecord, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return where(
        condition.reshape(*condition.shape, *[1] * (if_true.ndim - condition.ndim)), if_true, if_false
    )


@named("lin_space", fixed={2})
def linspace(
    node: NodeRecord, start: Tensor | None = None, stop: Tensor | None = None, count: Tensor | None = None
) -> Tensor:
    if start is not None and stop is not None and count is not None:
        return creation.linspace(start.reshape(()), stop.reshape(()), one_integer("the count", count))
    if start is not None or len(node.floats) < 2 or not node.integers:
        raise ValueError("expected a start, a stop and a count, either as three inputs or as arguments")
    return creation.linspace(node.floats[0], node.floats[1], node.integers[0])


@named("fill", fixed={0})
def fill(node: NodeRecord, shape: Tensor, value: Tensor | None = None) -> Tensor:
    if value is None:
        return creation.full(whole_numbers(shape), argument(node.floats, 0, 0.0))
    return manipulation.broadcast_to(value.reshape(()), whole_numbers(shape))


@named("split", outputs=lambda node: argument(node.integers, 0, 0))
def split(node: NodeRecord, x: Tensor, other: Tensor | None = None) -> tuple[Tensor, ...]:
    """The axis is the second integer or an input, which TensorFlow puts first and SameDiff second."""
    if other is None:
        return tuple(manipulation.split(x, node.integers[0], argument(node.integers, 1, 0)))
    axis, x = (x, other) if not x.ndim else (other, x)
    return tuple(manipulation.split(x, node.integers[0], one_integer("the axis", axis)))


@named("matrix_diag_part")
def diagonals(node: NodeRecord, x: Tensor) -> Tensor:
    return patterns.diagonal(x, 0, -2, -1)
