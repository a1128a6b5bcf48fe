"""The user's data as columns of examples: arrays, and rows that are read only when a batch needs them."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Shape
from gradloom.sequence import Packed, pack

_ROWS_BETWEEN_RELEASES = 16  # reading one row may map two megabytes around it


class Rows:
    """`count` examples, of which `read(indices)` gives a batch. It can stand for an array of data."""

    def __init__(self, count: int, read: Callable[[Array], Any]) -> None:
        self._count, self._read = count, read

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: int | slice | Array) -> Any:
        if isinstance(rows, int | np.integer):
            return self._read(np.array([range(self._count)[rows]]))[0]
        if isinstance(rows, slice):
            return self._read(np.arange(*rows.indices(self._count)))
        rows = np.asarray(rows)
        if rows.dtype.kind not in "iu" or np.any((rows < 0) | (rows >= self._count)):
            raise IndexError(f"Rows: expected integer indices from 0 to {self._count - 1}, got {rows}")
        return self._read(rows)

    def map(self, function: Callable[[Any], Any]) -> Rows:
        """The same rows, with `function` applied to each batch as it is read."""
        return Rows(self._count, lambda rows: function(self._read(rows)))

    def __repr__(self) -> str:
        return f"Rows({self._count:,})"


def lazily(column: Array | Rows) -> Rows:
    return (
        column
        if isinstance(column, Rows)
        else Rows(len(column), functools.partial(_read_and_release, column))
    )


def _mapping_behind(array: Any) -> mmap.mmap | None:
    """The file's mapping, unless writes to it are private, and would be lost with its pages."""
    if not isinstance(array, np.memmap) or array.mode == "c":
        return None
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


def _read_and_release(array: Array, rows: Array) -> Array:
    if (mapping := _mapping_behind(array)) is None or not hasattr(mmap, "MADV_DONTNEED"):
        return array[rows]
    # Else every page that was ever read would count as this process's memory. The system still caches them.
    batch = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for start in range(0, len(rows), _ROWS_BETWEEN_RELEASES):
        batch[start : start + _ROWS_BETWEEN_RELEASES] = array[rows[start : start + _ROWS_BETWEEN_RELEASES]]
        mapping.madvise(mmap.MADV_DONTNEED)
    return batch


def _is_number_list(node: Any) -> bool:
    while isinstance(node, list) and node:
        node = node[0]
    return isinstance(node, int | float | np.generic)


def _holds_sequences(node: Any) -> bool:
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(item, list) for item in node):  # lists of numbers, if all are as long, are one array
        return len(set(map(len, node))) > 1 and any(map(_is_number_list, node))
    return all(hasattr(item, "__array__") and np.ndim(item) for item in node)


def _packed(sequences: list[Array], rows: Array) -> Packed:
    return pack([sequences[row] for row in rows])


def as_columns(node: Any, is_batch: bool = False) -> Any:
    """The same nesting with NumPy arrays, or `Rows`, as its leaves. A batch may be a list of its parts."""
    if node is None or isinstance(node, Packed | Rows):
        return node
    if not is_batch and _holds_sequences(node):
        return Rows(len(node), functools.partial(_packed, list(map(np.asarray, node))))
    if _is_number_list(node):
        return np.asarray(node)
    if isinstance(node, dict):
        return {key: as_columns(child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        children = [as_columns(child) for child in node]
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    if not isinstance(node, Tensor) and not hasattr(node, "__array__"):
        raise TypeError(f"expected the data as tensors or NumPy arrays, got {type(node).__name__}")
    return lazily(node) if _mapping_behind(node) and node.ndim else np.asanyarray(node)


def _shape_of(part: Any) -> Shape:
    if isinstance(part, Packed):
        return (part.sequences,)
    return (len(part),) if isinstance(part, Rows) else tuple(part.shape)


def count_rows(batch: Any) -> int:
    shapes = list(map(_shape_of, tree.parts(batch)))
    if not shapes or any(shape[:1] != shapes[0][:1] for shape in shapes) or () in shapes:
        raise ValueError(
            f"expected inputs and targets with one row for each example, got the shapes {shapes}; "
            "their first sizes must be equal"
        )
    return shapes[0][0]


def subset(columns: Any, count: int, chosen: Callable[[Array], Array]) -> Any:
    """`count` of the rows, `chosen` by their new places. Nothing is read or copied yet."""
    return tree.map(lambda column: Rows(count, lambda places: column[chosen(places)]), columns)
