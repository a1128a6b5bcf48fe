"""Questions about the memory behind NumPy arrays."""

import ctypes

import numpy as np

from gradloom.ir import Array

# NumPy's ABI puts an array's data pointer straight after the object header.
DATA_POINTER_OFFSET = object.__basicsize__

_pointer_at = ctypes.c_size_t.from_address


def address(array: Array) -> int:
    """The address of the first element, several times faster than `array.ctypes.data`."""
    return _pointer_at(id(array) + DATA_POINTER_OFFSET).value


def geometry(array: Array) -> tuple[object, ...]:
    return address(array), array.shape, array.strides


def reach(array: Array) -> tuple[int, int]:
    """The byte range that the array touches, relative to its first element."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return low - address(array), high - address(array)


def overlaps(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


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
