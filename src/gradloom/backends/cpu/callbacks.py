"""Running a kernel that has no code on NumPy, in the midst of a program."""

import ctypes
from collections.abc import Iterator

import numpy as np

from gradloom.compiler import Access, Kernel
from gradloom.ir import Array, Value


def _array_at(pointers: Iterator[int], access: Access) -> Array:
    layout, dtype = access.layout, access.dtype
    if access.buffer is None:
        return layout.offsets()
    first = np.frombuffer(memoryview((ctypes.c_char * dtype.itemsize).from_address(next(pointers))), dtype)
    return np.lib.stride_tricks.as_strided(first, layout.shape, [s * dtype.itemsize for s in layout.strides])


def arrays_at(kernel: Kernel, addresses: Iterator[int]) -> list[dict[Value, Array]]:
    """Arrays over what the kernel reads, and over what it writes."""
    return [{v: _array_at(addresses, a) for v, a in own.items()} for own in (kernel.reads, kernel.writes)]


def evaluate(kernel: Kernel, arguments: int) -> None:
    """`arguments` is the address of the kernel's pointers."""
    kernel.evaluate(*arrays_at(kernel, iter((ctypes.c_size_t * kernel.arity).from_address(arguments))))
