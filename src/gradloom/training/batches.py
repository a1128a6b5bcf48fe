"""Cutting the user's data into batches."""

import operator
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from gradloom import random
from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, DType
from gradloom.sequence import Packed, pack


def _is_number_list(node: Any) -> bool:
    while isinstance(node, list) and node:
        node = node[0]
    return isinstance(node, int | float | np.generic)


class _Sequences:
    """A list of sequences, which gives rows as an array does: a batch of them is packed."""

    def __init__(self, sequences: list[Any]) -> None:
        self._sequences, self.shape = [np.asarray(sequence) for sequence in sequences], (len(sequences),)

    def __getitem__(self, rows: slice | Array) -> Packed:
        return pack(
            self._sequences[rows] if isinstance(rows, slice) else [self._sequences[row] for row in rows]
        )


def _holds_sequences(node: Any) -> bool:
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(item, list) for item in node):  # lists of numbers, if all are as long, are one array
        return len(set(map(len, node))) > 1 and any(map(_is_number_list, node))
    return all(hasattr(item, "__array__") and np.ndim(item) for item in node)


def _as_arrays(node: Any, is_batch: bool = False) -> Any:
    """The same nesting with NumPy arrays, or sequences, as its leaves. A batch may be a list of its parts."""
    if isinstance(node, Packed):
        return node
    if not is_batch and _holds_sequences(node):
        return _Sequences(node)
    if _is_number_list(node):
        return np.asarray(node)
    if isinstance(node, dict):
        return {key: _as_arrays(child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        children = [_as_arrays(child) for child in node]
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    if node is not None and not isinstance(node, Tensor) and not hasattr(node, "__array__"):
        raise TypeError(f"expected the data as tensors or NumPy arrays, got {type(node).__name__}")
    return None if node is None else np.asanyarray(node)


def count_rows(batch: Any) -> int:
    shapes = [(len(part),) if isinstance(part, Packed) else part.shape for part in tree.parts(batch)]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(
            f"expected inputs and targets with one row for each example, got the shapes {shapes}; "
            "their first sizes must be equal"
        )
    return int(shapes[0][0])


def weight_of(batch: Any) -> int:
    """How much a batch counts in a mean: its frames if its targets are packed, or else its rows."""
    last = tree.parts(batch)[-1]
    return int(last.lengths.sum()) if isinstance(last, Packed) else count_rows(batch)


class Batches:
    """One pass over `data`: a tuple of arrays to cut up, or an iterable of ready batches."""

    def __init__(
        self, data: Any, batch_size: int | None, dtype: DType, shuffle: bool = False, drop_last: bool = False
    ) -> None:
        self._dtype, self._shuffle = dtype, shuffle
        self._ready: Iterable[Any] | None = None
        if isinstance(data, tuple):
            if any(isinstance(part, Packed) for part in tree.parts(data)):
                raise TypeError(
                    "expected a list of sequences to cut into batches, got a Packed; "
                    "pass packed.unpack(), or a list of ready batches"
                )
            if batch_size is None or operator.index(batch_size) < 1:
                raise ValueError(f"expected a batch_size of at least 1, got {batch_size}")
            self._arrays, self._size = _as_arrays(data), batch_size
            self._rows = count_rows(self._arrays)
            self._stop = self._rows - self._rows % batch_size if drop_last else self._rows
            self.count: int | None = -(-self._stop // batch_size)
        elif isinstance(data, Iterable) and not isinstance(data, np.ndarray | Tensor | dict | str):
            self._ready, self.count = data, len(data) if isinstance(data, Sized) else None
        else:
            raise TypeError(
                f"expected data as (inputs, targets) or an iterable of such, got {type(data).__name__}"
            )

    def _converted(self, leaf: Any) -> Any:
        if isinstance(leaf, _Sequences):
            return tree.map(self._converted, leaf[:])
        if isinstance(leaf, Tensor):
            return leaf.astype(self._dtype if leaf.dtype.kind == "f" else leaf.dtype, copy=False)
        return leaf.astype(self._dtype if leaf.dtype.kind == "f" else leaf.dtype, order="C", copy=False)

    def __iter__(self) -> Iterator[Any]:
        if self._ready is not None:
            for batch in self._ready:
                if not isinstance(batch, tuple | list | dict):
                    raise TypeError(
                        f"expected each batch as (inputs, targets), got {type(batch).__name__}; "
                        "give whole arrays as a tuple, not as a list"
                    )
                yield tree.map(self._converted, _as_arrays(batch, is_batch=True))
            return
        order = np.asarray(random.permutation(self._rows)) if self._shuffle else None
        for start in range(0, self._stop, self._size):
            rows = slice(start, start + self._size) if order is None else order[start : start + self._size]
            yield tree.map(self._converted, tree.map(operator.itemgetter(rows), self._arrays))
