"""TensorFlow's tensor arrays, which libnd4j calls lists.

There a *handle* names an array that changes, and a *flow* passes from op to op only to order them. Here the
flow is the array as it then is, and the handle says nothing. So loops carry arrays as they do other values.
"""

import itertools

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import constant
from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import whole_numbers
from gradloom.graphs.tensor_arrays import ListedArray, TensorArray
from gradloom.ir.types import int32, int64
from gradloom.ops.manipulation import broadcast_to, concat
from gradloom.samediff.operators.registry import named, one_integer
from gradloom.samediff.records import NodeRecord


def _names(own: str, in_tensorflow: str) -> tuple[str, ...]:
    synonym = f"TensorArray{in_tensorflow}V3"
    return f"{own}_list", synonym, synonym.lower()


def _index(index: Tensor) -> Tensor:
    if index.size != 1:
        raise ValueError(f"expected one index, got shape {index.shape}")
    return index.reshape(()) if index.ndim else index


def _indices(indices: Tensor) -> Tensor:
    if indices.ndim != 1:
        raise ValueError(f"expected a vector of indices, got shape {indices.shape}")
    return indices


@named(*_names("create", ""), fixed={0}, outputs=2, gives_array=True)
def create(node: NodeRecord, size: Tensor) -> tuple[Tensor, TensorArray]:
    count = one_integer("the size", size)
    if count < 0:
        raise ValueError(f"expected a size of zero or more, got {count}")
    return constant(np.zeros((), np.float32)), ListedArray(count, {})


@named(*_names("size", "Size"), fixed={0, 1}, takes_array=True)
def size_of(node: NodeRecord, handle: Tensor, array: TensorArray) -> Tensor:
    return as_tensor(array.size, int32)


@named(*_names("read", "Read"), fixed={0, 1}, takes_array=True)
def read(node: NodeRecord, handle: Tensor, index: Tensor, array: TensorArray) -> Tensor:
    return array.read(_index(index))


@named(*_names("write", "Write"), fixed={0, 1}, takes_array=True, gives_array=True)
def write(node: NodeRecord, handle: Tensor, index: Tensor, x: Tensor, array: TensorArray) -> TensorArray:
    return array.write(_index(index), x)


@named(*_names("gather", "Gather"), fixed={0, 1}, takes_array=True)
def gather(node: NodeRecord, handle: Tensor, indices: Tensor, array: TensorArray) -> Tensor:
    return array.gather(_indices(indices))


@named(*_names("scatter", "Scatter"), fixed={0, 1}, takes_array=True, gives_array=True)
def scatter(node: NodeRecord, handle: Tensor, indices: Tensor, x: Tensor, array: TensorArray) -> TensorArray:
    if x.shape[:1] != _indices(indices).shape:
        raise ValueError(f"expected a row for each of {indices.size} indices, got shape {x.shape}")
    return array.scatter(indices, x)


@named(*_names("split", "Split"), fixed={0, 2}, takes_array=True, gives_array=True)
def split(node: NodeRecord, handle: Tensor, x: Tensor, lengths: Tensor, array: TensorArray) -> TensorArray:
    counts = whole_numbers(lengths)
    if min(counts, default=0) < 0 or x.shape[:1] != (sum(counts),):
        raise ValueError(f"expected lengths that add up to the first size of shape {x.shape}, got {counts}")
    spans = itertools.pairwise([0, *itertools.accumulate(counts)])
    return array.listed().updated({place: x[start:stop] for place, (start, stop) in enumerate(spans)})


@named(*_names("stack", "Concat"), fixed={0}, outputs=2, spare={1}, takes_array=True)
def join(node: NodeRecord, handle: Tensor, array: TensorArray) -> tuple[Tensor, Tensor]:
    """Whatever its name, with a flow it is TensorFlow's concatenation, which also gives the lengths."""
    if array.is_ragged:
        parts = array.listed().at(range(array.size))
        return concat(parts), as_tensor([x.shape[0] for x in parts], int64)
    rows = array.stacked().rows
    if rows.ndim < 2:
        raise ValueError("expected elements of one axis or more to concatenate, got scalars")
    lengths = broadcast_to(as_tensor(rows.shape[1], int64), rows.shape[:1])
    return rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:]), lengths
