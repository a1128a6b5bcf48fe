"""Cutting the user's data into batches."""

import operator
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from gradloom import random
from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, DType


def _is_number_list(node: Any) -> bool:
    while isinstance(node, list) and node:
        node = node[0]
    return isinstance(node, int | float | np.generic)


def _as_arrays(node: Any) -> Any:
    """The same nesting with NumPy arrays as its leaves. A list of numbers is one array."""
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
    shapes = [leaf.shape for leaf in tree.leaves(batch)]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(
            f"expected inputs and targets with one row for each example, got the shapes {shapes}; "
            "their first sizes must be equal"
        )
    return int(shapes[0][0])


class Batches:
    """One pass over `data`: a tuple of arrays to cut up, or an iterable of ready batches."""

    def __init__(
        self, data: Any, batch_size: int | None, dtype: DType, shuffle: bool = False, drop_last: bool = False
    ) -> None:
        self._dtype, self._shuffle = dtype, shuffle
        self._ready: Iterable[Any] | None = None
        if isinstance(data, tuple):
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

    def _converted(self, array: Array) -> Array:
        return array.astype(self._dtype if array.dtype.kind == "f" else array.dtype, order="C", copy=False)

    def __iter__(self) -> Iterator[Any]:
        if self._ready is not None:
            for batch in self._ready:
                if not isinstance(batch, tuple | list | dict):
                    raise TypeError(
                        f"expected each batch as (inputs, targets), got {type(batch).__name__}; "
                        "give whole arrays as a tuple, not as a list"
                    )
                yield tree.map(self._converted, _as_arrays(batch))
            return
        order = np.asarray(random.permutation(self._rows)) if self._shuffle else None
        leaves, structure = tree.flatten(self._arrays)
        for start in range(0, self._stop, self._size):
            rows = slice(start, start + self._size) if order is None else order[start : start + self._size]
            yield tree.unflatten(structure, [self._converted(leaf[rows]) for leaf in leaves])
