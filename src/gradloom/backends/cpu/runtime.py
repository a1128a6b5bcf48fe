"""The native entry point: it releases the GIL and runs a program's table of steps on the pool.

A table is int64 words: the number of steps, the arena's slot, then for each step its kernel's address,
its number of chunks, its number of arguments, and a (slot, byte offset) pair for each argument. A slot is
a position in the tuple of NumPy arrays that the call passes.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradloom.backends.cpu import llvm, pool
from gradloom.backends.cpu.target import host_target
from gradloom.codegen import Builder, Index, Pointer
from gradloom.core.memory import DATA_POINTER_OFFSET
from gradloom.ir import Array
from gradloom.ir.types import int64, uint8

# An arena starts with its status (the failure's code, its value, its step) and the caller's scratch.
# The arguments of the step in hand follow.
FAILURE, FAILED_VALUE, FAILED_STEP = range(3)
SCRATCH_OFFSET = 128
ARGUMENTS_OFFSET = SCRATCH_OFFSET + pool.SCRATCH_BYTES


class Step(NamedTuple):
    kernel_address: int
    chunks: int
    arguments: Sequence[tuple[int, int]]


def encode(steps: Sequence[Step], arena_slot: int) -> Array:
    words = [len(steps), arena_slot]
    for address, chunks, arguments in steps:
        words += [address, chunks, len(arguments), *(word for pair in arguments for word in pair)]
    return np.array(words, int64)


def source(triple: str) -> str:
    builder = Builder()
    pool.emit_worker(builder, triple)
    with builder.function("run", Pointer, Pointer, Pointer) as (table, arrays, workers):

        def data(slot: Index) -> Pointer:
            # A tuple's items and an array's data pointer never change, so reading them needs no GIL.
            array: Pointer = (arrays.of(uint8) + tuple.__basicsize__ + slot * 8).follow(uint8)
            return (array + DATA_POINTER_OFFSET).follow(uint8)

        arena = data((table + 1).load())
        status, arguments = arena.of(int64), (arena + ARGUMENTS_OFFSET).of(int64)
        thread_state = Pointer(builder, builder.call("ptr", "PyEval_SaveThread"), int64)
        step, cursor = builder.variable(0), builder.variable(2)
        with builder.loop() as loop:
            loop.leave_if(step.value.equals(table.load()) | (status + FAILURE).load().differs(0))
            (status + FAILED_STEP).store(step.value)
            entry = table + cursor.value
            count = (entry + 2).load()
            for position in builder.range(0, count):
                pair = entry + 3 + position * 2
                (arguments + position).point_at(data(pair.load()) + (pair + 1).load())
            chunks, scratch = (entry + 1).load(), arena + SCRATCH_OFFSET
            pool.emit_launch(builder, triple, workers, entry.follow(), arguments, chunks, scratch)
            step.value, cursor.value = step.value + 1, cursor.value + 3 + count * 2
        builder.call("void", "PyEval_RestoreThread", thread_state)
    return builder.source()


def _python_addresses(names: Iterable[str]) -> dict[str, int]:
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names}


@functools.cache
def _library() -> llvm.Library:
    imports = _python_addresses(("PyEval_SaveThread", "PyEval_RestoreThread", *pool.PYTHON_FUNCTIONS))
    library = llvm.load(source(host_target().triple), host_target(), ["run", "worker"], imports)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # workers run this code until the process ends
    return library


@functools.cache
def entry_point() -> Callable[[int, tuple[Array, ...], int], None]:
    """`run(table address, arrays, pool address)`."""
    return ctypes.PYFUNCTYPE(None, ctypes.c_size_t, ctypes.py_object, ctypes.c_size_t)(
        _library().addresses[0]
    )


class _Pools(dict[int, int]):
    """Pool addresses by thread count. A pool starts when it is first needed."""

    def __missing__(self, threads: int) -> int:
        with llvm.lock:
            if threads not in self:
                self[threads] = pool.start_pool(threads, _library().addresses[1])
            return self[threads]


pools = _Pools()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pools.clear)  # threads do not survive a fork
