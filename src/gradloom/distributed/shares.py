"""Which rows each worker gets."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.data import Batches, Rows
from gradloom.data.rows import as_columns, count_rows, subset
from gradloom.data.shuffling import Shuffle
from gradloom.ir import Array, DType
from gradloom.sequence import Packed

PARTITIONS = ("contiguous", "round_robin", "random", "overlap")


@dataclass(frozen=True)
class Share:
    """`data` is what `Batches` takes, or a function that gives it and is called where the worker runs."""

    data: Any
    batch_size: int | None
    dtype: DType | None
    device: str | None
    shuffle: bool
    drop_last: bool
    prefetch: int

    def batches(self, seed: int) -> Batches:
        data = self.data() if callable(self.data) else self.data
        if isinstance(data, Iterator):
            data = _EachEpoch(self.data)
        if isinstance(data, Batches):
            batches = Batches(
                data.data,
                data.batch_size,
                self.dtype or data.dtype,
                data.shuffle,
                data.drop_last,
                seed=seed,
                prefetch=data.prefetch,
            )
        else:
            batches = Batches(
                data,
                self.batch_size,
                self.dtype,
                self.shuffle,
                self.drop_last,
                seed=seed,
                prefetch=self.prefetch,
            )
        batches.device = self.device
        return batches

    def portable(self) -> "Share":
        """With its own rows alone, to be sent to another process."""
        return replace(self, data=tree.map(_read, self.data)) if isinstance(self.data, tuple) else self


@dataclass(frozen=True)
class _EachEpoch:
    """An iterator lasts for one pass, so its function is called for each."""

    make: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.make()


def writable(data: Any) -> Any:
    """A copy of its arrays, which are the user's own, or else read-only in Ray's store."""
    return tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray | Tensor) else leaf, data)


def _read(column: Rows) -> Any:
    if not len(column):
        return Rows(0, _nothing)
    rows = column[:]
    return list(map(np.asarray, rows.unpack())) if isinstance(rows, Packed) else rows


def _nothing(rows: Array) -> Array:
    return rows


def is_batch(item: Any) -> bool:
    """Whether it is like a batch, and not like an array. PyTorch's loaders give batches as lists."""
    if isinstance(item, list):
        return bool(item) and all(hasattr(part, "shape") for part in tree.parts(item))
    return isinstance(item, tuple | dict)


def _is_loader(item: Any) -> bool:
    if isinstance(item, list):
        return all(map(is_batch, item))
    if callable(item):
        return True
    return isinstance(item, Iterable) and not isinstance(item, tuple | dict) and not hasattr(item, "shape")


def _warn_if_meant_as_shares(batches: Sequence[Any], batch_size: int | None, workers: int) -> None:
    if len(batches) != workers or batch_size is None or not all(map(is_batch, batches)):
        return
    rows = max(count_rows(as_columns(batch, is_batch=True)) for batch in batches)
    if rows > batch_size:
        warnings.warn(
            f"ParameterServer: the list is taken as ready batches of up to {rows} rows, so "
            f"batch_size={batch_size} is not used; to give each worker a share, pass "
            f"[gl.data.Batches(share, {batch_size}) for share in data]",
            stacklevel=2,
        )


def _chosen(
    partition: str, rows: int, workers: int, worker: int, seed: int
) -> tuple[int, Callable[[Array], Array]]:
    """How many rows the worker has, and which they are."""
    if partition == "overlap":
        return rows, Shuffle(rows, seed, worker)
    if partition == "round_robin":
        return len(range(worker, rows, workers)), lambda places: places * workers + worker
    size = (rows + workers - 1) // workers
    block = range(rows)[worker * size :][:size]
    order = Shuffle(rows, seed) if partition == "random" else np.asarray
    return len(block), lambda places: order(places + block.start)


def shares_of(
    batches: Batches, batch_size: int | None, partition: str, workers: int, seed: int
) -> list[Share]:
    share = functools.partial(
        Share,
        batch_size=batches.batch_size or batch_size,
        dtype=batches.dtype,
        device=batches.device,
        shuffle=batches.shuffle,
        drop_last=batches.drop_last,
        prefetch=batches.prefetch,
    )
    data = batches.data
    if batches.rows is not None:
        return [
            share(subset(data, *_chosen(partition, batches.rows, workers, w, seed))) for w in range(workers)
        ]
    if not isinstance(data, Sequence):
        raise TypeError(
            f"ParameterServer: expected data as (inputs, targets), a list of batches, or a list of {workers} "
            f"loaders, one for each worker; got one {type(data).__name__}, which they cannot share"
        )
    if not data or not all(map(_is_loader, data)):
        _warn_if_meant_as_shares(data, batch_size, workers)
        chosen = [_chosen(partition, len(data), workers, worker, seed) for worker in range(workers)]
        return [share([data[place] for place in places(np.arange(count))]) for count, places in chosen]
    if len(data) != workers or any(isinstance(loader, Iterator) for loader in data):
        raise ValueError(
            f"ParameterServer: expected {workers} loaders that can each be passed over many times, "
            f"got {[type(loader).__name__ for loader in data]}; write a single batch as a tuple"
        )
    return list(map(share, data))
