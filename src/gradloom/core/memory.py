"""Questions about the memory behind NumPy arrays."""

import bisect
import contextlib
import ctypes
import functools
import gc
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from gradloom.ir import Array

Item = TypeVar("Item")

# NumPy's ABI puts an array's data pointer straight after the object header.
DATA_POINTER_OFFSET = object.__basicsize__

_pointer_at = ctypes.c_size_t.from_address


def address(array: Array) -> int:
    """The address of the first element, several times faster than `array.ctypes.data`."""
    return _pointer_at(id(array) + DATA_POINTER_OFFSET).value


def geometry(array: Array) -> tuple[object, ...]:
    return address(array), array.shape, array.strides


def bounds(array: Array) -> tuple[int, int]:
    """The range of addresses that the array touches."""
    if array.flags.c_contiguous:
        first = address(array)
        return first, first + array.nbytes
    return np.lib.array_utils.byte_bounds(array)


def reach(array: Array) -> tuple[int, int]:
    """The byte range that the array touches, relative to its first element."""
    low, high = bounds(array)
    return low - address(array), high - address(array)


def overlaps(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


class Extents(Generic[Item]):
    """Ranges of addresses. Those that meet are kept in one cluster, and clusters in order."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._clusters: list[list[tuple[int, int, Item]]] = []

    def add(self, start: int, stop: int, item: Item) -> list[Item]:
        """Gives the earlier items whose ranges meet this one."""
        if start == stop:
            return []
        met = slice(bisect.bisect_right(self._stops, start), bisect.bisect_left(self._starts, stop))
        members = [member for cluster in self._clusters[met] for member in cluster]
        self._starts[met], self._stops[met] = (
            [min([start, *self._starts[met]])],
            [max([stop, *self._stops[met]])],
        )
        self._clusters[met] = [[*members, (start, stop, item)]]
        return [other for low, high, other in members if low < stop and start < high]


@contextlib.contextmanager
def paused_collection() -> Iterator[None]:
    """A graph is many small objects that all stay alive. Looking for cycles among them doubles its cost."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def keep_freed_pages() -> None:
    """Each eager op allocates its result, and faulting its pages in can take longer than the op.

    glibc keeps freed memory up to twice the largest block that the process has freed. This is such a block.
    """
    np.empty(2**24, np.uint8)


def is_native(array: Array) -> bool:
    """Whether machine code can read the elements where they lie."""
    return array.dtype.isnative and array.flags.aligned


def shared_elements(source: Array, target: Array) -> tuple[Array, Array]:
    """For each element of `target`: whether `source` holds it too, and at which flat index."""
    held, wanted = _addresses(source).ravel(), _addresses(target)
    order = np.argsort(held)
    index = order[np.minimum(np.searchsorted(held[order], wanted), held.size - 1)]
    return np.asarray(held[index] == wanted), np.asarray(index)


def _addresses(array: Array) -> Array:
    addresses = np.full(array.shape, address(array), np.int64)
    indices: tuple[Array, ...] = np.indices(array.shape, sparse=True)
    for index, stride in zip(indices, array.strides, strict=True):
        addresses += index * stride
    return addresses
