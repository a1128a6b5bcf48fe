"""Python functions that compiled code calls as it would a kernel, and the arena through which they answer."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradloom.backends.cpu import runtime
from gradloom.compiler import Access, Kernel
from gradloom.compiler.memory import ALIGNMENT
from gradloom.core.memory import address
from gradloom.ir import Array
from gradloom.ir.types import check_fits, int64, uint8

_KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_size_t), ctypes.c_int64, ctypes.c_void_p)
_FIRST_TAPE_BYTES = 2**16


class Arena:
    """One call's working memory. It starts with the status, which is every kernel's first argument."""

    def __init__(self, nbytes: int) -> None:
        words = np.empty((nbytes + ALIGNMENT) // 8, int64)
        self.words = words[-address(words) % ALIGNMENT // 8 :]
        self.address = address(self.words)
        self.tapes: dict[int, Array] = {}  # by the place in `words` of their two registers
        self.raised: BaseException | None = None  # an exception cannot cross native frames, so it waits here
        _arenas[self.address] = self

    def drop_tapes(self) -> None:
        for place in self.tapes:
            self.words[place : place + 2] = 0
        self.tapes.clear()


_arenas: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()


def address_of(callback: Any) -> int:
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


def _as_kernel(function: Callable[[Arena, Iterator[int]], None]) -> Any:
    def kernel(arguments: Any, chunk: int, scratch: int) -> None:
        try:
            function(_arenas[arguments[0]], (arguments[position] for position in itertools.count(2)))
        except BaseException as error:
            arena = _arenas[arguments[0]]
            arena.raised, arena.words[runtime.FAILURE] = error, -1

    return _KERNEL_TYPE(kernel)


def _array_at(pointers: Iterator[int], access: Access) -> Array:
    layout, dtype = access.layout, access.dtype
    if access.buffer is None:
        return layout.offsets()
    first = np.frombuffer(memoryview((ctypes.c_char * dtype.itemsize).from_address(next(pointers))), dtype)
    return np.lib.stride_tricks.as_strided(first, layout.shape, [s * dtype.itemsize for s in layout.strides])


def reference(kernel: Kernel) -> Any:
    """Runs the kernel's ops on NumPy."""

    def run(arena: Arena, pointers: Iterator[int]) -> None:
        reads = {value: _array_at(pointers, access) for value, access in kernel.reads.items()}
        kernel.evaluate(reads, {value: _array_at(pointers, a) for value, a in kernel.writes.items()})

    return _as_kernel(run)


def grow_tape(item_bytes: int) -> Any:
    """Doubles a full tape. Its argument is two registers: the tape's address, and its size."""

    def grow(arena: Arena, pointers: Iterator[int]) -> None:
        place = (next(pointers) - arena.address) // 8
        old = arena.tapes.get(place, np.empty(0, uint8))
        nbytes = 2 * old.size or item_bytes * max(1, _FIRST_TAPE_BYTES // item_bytes)
        # The rest of the program needs memory too, and the system kills a process that overdraws it.
        check_fits(2 * nbytes, f"after {old.size // item_bytes:,} trips, the gradient of a while_loop")
        new = arena.tapes[place] = np.empty(nbytes, uint8)
        new[: old.size] = old
        arena.words[place : place + 2] = address(new), nbytes

    return _as_kernel(grow)
