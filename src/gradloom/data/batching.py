"""Splitting data, and cutting it into batches."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gradloom import random
from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.data import prefetching
from gradloom.data.rows import Rows, as_columns, count_rows, subset
from gradloom.data.shuffling import Shuffle
from gradloom.ir import DType
from gradloom.ir.types import kind_of
from gradloom.sequence import Packed


def weight_of(batch: Any) -> int:
    """How much a batch counts in a mean: its frames if its targets are packed, or else its rows."""
    last = tree.parts(batch)[-1]
    return int(last.lengths.sum()) if isinstance(last, Packed) else count_rows(batch)


def new_seed() -> int:
    return int(random.randint((), 2**63 - 1))


def whole_columns(data: Any) -> Any:
    if any(isinstance(part, Packed) for part in tree.parts(data)):
        raise TypeError(
            "expected a list of sequences to cut into batches, got a Packed; "
            "pass packed.unpack(), or a list of ready batches"
        )
    return as_columns(data)


class Batches:
    """Passes over `data`: a tuple of arrays to cut up, or an iterable of ready batches.

    Each pass of a shuffled one has another order, which follows `seed` or else `gl.seed`. With `prefetch`, a
    thread keeps that many batches ready. Floats are converted to `dtype`, if there is one.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = 32,
        dtype: DType | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        *,
        seed: int | None = None,
        prefetch: int = 0,
    ) -> None:
        if isinstance(dtype, bool):
            raise TypeError(
                f"Batches: expected a dtype after the batch size, got {dtype}; write shuffle={dtype}"
            )
        if prefetch < 0:
            raise ValueError(f"Batches: expected a prefetch of 0 or more batches, got {prefetch}")
        self.dtype = dtype
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.seed = seed
        self.prefetch = prefetch
        self.device: str | None = None  # for tensors, which unlike NumPy's arrays are never moved unasked
        self.data, self._passes = data, itertools.count()
        self.rows: int | None = None  # these two are None for ready batches
        self.batch_size: int | None = None
        if isinstance(data, tuple):
            self.data = whole_columns(data)
            if batch_size is None or operator.index(batch_size) < 1:
                raise ValueError(f"expected a batch_size of at least 1, got {batch_size}")
            self.rows, self.batch_size = count_rows(self.data), int(batch_size)
            whole, rest = divmod(self.rows, self.batch_size)
            self.count: int | None = whole + 1 if rest and not drop_last else whole
        elif isinstance(data, Iterable) and not isinstance(data, np.ndarray | Tensor | dict | str):
            self.count = _length(data)
            if isinstance(data, list) and data and isinstance(data[0], np.ndarray | Tensor):
                _checked(data[0])  # now, and not after an epoch of training
        else:
            raise TypeError(
                f"expected data as (inputs, targets) or an iterable of such, got {type(data).__name__}"
            )

    def __iter__(self) -> Iterator[Any]:
        return self.epoch(next(self._passes))

    def epoch(self, number: int, start: int = 0) -> Iterator[Any]:
        """The batches of one pass, from the one at `start` on. Any order is drawn before this returns."""
        if self.rows is None:
            ready = iter(self.data)
            next(itertools.islice(ready, start, start), None)
            batches: Iterator[Any] = map(_checked, ready)
        else:
            order = None
            if self.shuffle:
                seed = (new_seed(),) if self.seed is None else (self.seed, number)
                order = Shuffle(self.rows, *seed)
            batches = self._cut(self.rows, order, start)
        converted = map(functools.partial(tree.map, self._converted), batches)
        if self.device is not None:
            converted = map(self._moved, converted)
        return prefetching.ahead(converted, self.prefetch) if self.prefetch else converted

    def _cut(self, rows: int, order: Shuffle | None, start: int) -> Iterator[Any]:
        assert self.batch_size is not None and self.count is not None
        for first in range(start * self.batch_size, self.count * self.batch_size, self.batch_size):
            stop = min(first + self.batch_size, rows)
            chosen = slice(first, stop) if order is None else order(np.arange(first, stop))
            yield tree.map(operator.itemgetter(chosen), self.data)

    def _moved(self, batch: Any) -> Any:
        parts = (x if isinstance(x, np.ndarray) else x.to_device(self.device) for x in tree.parts(batch))
        return tree.with_parts(batch, parts)

    def _converted(self, leaf: Any) -> Any:
        if isinstance(leaf, Rows):
            return tree.map(self._converted, leaf[:])
        if not isinstance(leaf, Tensor):
            leaf = np.asanyarray(leaf)
            if kind_of(leaf.dtype) not in "biufc":
                raise TypeError(
                    f"expected numbers in the data, got {leaf.dtype}; "
                    "number the labels with np.unique(labels, return_inverse=True)"
                )
        dtype = self.dtype if self.dtype is not None and kind_of(leaf.dtype) == "f" else leaf.dtype
        return (
            leaf.astype(dtype, copy=False)
            if isinstance(leaf, Tensor)
            else leaf.astype(dtype, "C", copy=False)
        )


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:
        return None


def _checked(batch: Any) -> Any:
    if not isinstance(batch, tuple | list | dict):
        raise TypeError(
            f"expected each batch as (inputs, targets), got {type(batch).__name__}; "
            "give whole arrays as a tuple, not as a list"
        )
    return as_columns(batch, is_batch=True)


def split(data: Any, held_out: float = 0.2, *, seed: int | None = None) -> tuple[Any, Any]:
    """The rows of any nesting of arrays at random in two parts: the rest, and a fraction that is held out.

    Arrays in memory are copied. Memory-mapped ones, lists of sequences and `Rows` give `Rows`.
    """
    columns = whole_columns(data)
    rows = count_rows(columns)
    if not 0 < held_out < 1 or rows < 2:
        raise ValueError(
            f"split: expected a fraction between 0 and 1, and two rows or more, got {held_out} and {rows}"
        )
    order = Shuffle(rows, new_seed() if seed is None else seed)
    kept = rows - min(max(round(rows * held_out), 1), rows - 1)

    def part(first: int, count: int) -> Any:
        chosen = subset(columns, count, lambda places: order(places + first))
        return tree.map(lambda column, own: own if isinstance(column, Rows) else own[:], columns, chosen)

    return part(0, kept), part(kept, rows - kept)
