"""Ops whose results' shapes follow from the contents of indices: partition, stitch and set difference."""

import numpy as np

from gradloom.core.convert import promote
from gradloom.core.dispatch import bind, constant
from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import needed, whole_numbers
from gradloom.ir import Array
from gradloom.ir.types import int64
from gradloom.ops.creation import device_for, zeros
from gradloom.ops.gather import scatter_p, take_p
from gradloom.ops.manipulation import concat
from gradloom.samediff.operators.registry import argument, named
from gradloom.samediff.records import NodeRecord


def _labelled_rows(x: Tensor, labels: Tensor) -> tuple[Tensor, Array]:
    """`x` with one row for each label, and the labels as a vector."""
    if x.shape[: labels.ndim] != labels.shape:
        raise ValueError(f"expected data whose shape starts with its indices' {labels.shape}, got {x.shape}")
    return x.reshape(labels.size, *x.shape[labels.ndim :]), np.array(whole_numbers(labels), int64)


@named("dynamic_partition", fixed={1}, outputs=lambda node: argument(node.integers, 0, 0))
def partition(node: NodeRecord, x: Tensor, partitions: Tensor) -> tuple[Tensor, ...]:
    count, (rows, labels) = node.integers[0], _labelled_rows(x, partitions)
    if (outside := labels[(labels < 0) | (labels >= count)]).size:
        raise IndexError(f"expected partitions from 0 to {count - 1}, got {outside[0]}")
    ends = np.cumsum(np.bincount(labels, minlength=count))
    parts = np.split(np.argsort(labels, stable=True), ends[:-1])
    return tuple(bind(take_p, rows, constant(places)) for places in parts)


@named("dynamic_stitch", fixed=lambda node: range(len(node.inputs) // 2))
def stitch(node: NodeRecord, *inputs: Tensor) -> Tensor:
    """The indices come first, then their data. The last of a repeated index wins, and a gap holds zeros."""
    count = len(inputs) // 2
    if not count or len(inputs) % 2:
        raise ValueError(f"expected as many tensors of data as of indices, got {len(inputs)} in all")
    parts, labels = zip(*map(_labelled_rows, promote(*inputs[count:]), inputs[:count]), strict=True)
    rows, places = concat(parts), np.concat(labels)
    if places.min(initial=0) < 0:
        raise IndexError(f"expected indices of zero or more, got {places.min()}")
    shape = (int(places.max(initial=-1)) + 1, *rows.shape[1:])
    return bind(scatter_p, zeros(shape, rows.dtype, device=device_for(rows)), constant(places), rows)


@named("listdiff", fixed={0, 1}, outputs=2, spare={1})
def difference(node: NodeRecord, x: Tensor, removed: Tensor) -> tuple[Tensor, Tensor]:
    """The elements of `x` that are not in `removed`, in order and with repeats, and their places."""
    if x.ndim > 1 or removed.ndim > 1:
        raise ValueError(f"expected two vectors, got shapes {x.shape} and {removed.shape}")
    places = constant(np.flatnonzero(~np.isin(needed(x), needed(removed))))
    return bind(take_p, x.reshape(-1), places), places
