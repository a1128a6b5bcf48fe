"""A plan made executable: its kernels loaded, its steps in a table, and an arena for each concurrent call."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradloom.backends.cpu import llvm, runtime
from gradloom.backends.cpu.kernels import KernelCode, generate
from gradloom.backends.cpu.target import Target
from gradloom.compiler import Access, Kernel, Plan
from gradloom.compiler.memory import ALIGNMENT, aligned
from gradloom.core.memory import address
from gradloom.ir import Array
from gradloom.ir.types import check_fits, int64

_KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_size_t), ctypes.c_int64, ctypes.c_void_p)
_CALLBACK_FAILED = -1

# An exception cannot cross native frames, so it waits here under the address of its call's status.
_raised: dict[int, BaseException] = {}


class Program:
    """Call it with a tuple of the plan's inputs and fresh outputs. It is safe from several threads."""

    def __init__(self, plan: Plan, slots: int, target: Target, threads: int) -> None:
        check_fits(plan.arena_bytes, "the compiled function's working memory")
        self.plan, self.target, self.threads = plan, target, threads
        self.codes = [generate(kernel, target, threads) for kernel in plan.kernels]
        self._constants = tuple(plan.constants)
        self._arena_slot = slots + len(plan.constants)
        most_arguments = 2 + max((len(k.reads) + len(k.writes) for k in plan.kernels), default=0)
        self._buffers_offset = runtime.ARGUMENTS_OFFSET + aligned(8 * most_arguments)
        self._shared_offset = self._buffers_offset + plan.arena_bytes
        self._arena_bytes = self._shared_offset + max((c.shared_bytes for c in self.codes if c), default=0)
        self._idle_arenas: list[Array] = []
        self._keep_loaded: list[Any] = []
        self._messages: list[Sequence[str]] = []
        steps = [step for pair in zip(plan.kernels, self.codes, strict=True) for step in self._steps(*pair)]
        self._table = runtime.encode(steps, self._arena_slot)
        self._table_address = address(self._table)
        self._run = runtime.entry_point()
        self._pool_size = threads if any(step.chunks > 1 for step in steps) else 1

    def _steps(self, kernel: Kernel, code: KernelCode | None) -> list[runtime.Step]:
        if code is None:
            accesses = [a for a in (*kernel.reads.values(), *kernel.writes.values()) if a.buffer]
            callback = _callback(kernel)
            self._keep_loaded.append(callback)
            phases = [(ctypes.cast(callback, ctypes.c_void_p).value or 0, 1)]
        else:
            accesses, library = code.arguments, llvm.load(code.source, self.target, list(code.phases))
            self._keep_loaded.append(library)
            phases = list(zip(library.addresses, code.phases.values(), strict=True))
        self._messages += [code.messages if code else ()] * len(phases)
        arguments = [
            (self._arena_slot, 0),
            (self._arena_slot, self._shared_offset),
            *map(self._locate, accesses),
        ]
        return [runtime.Step(function, chunks, arguments) for function, chunks in phases]

    def _locate(self, access: Access) -> tuple[int, int]:
        assert access.buffer is not None
        offset = access.layout.offset * access.dtype.itemsize
        if access.buffer.slot is None:
            return self._arena_slot, self._buffers_offset + access.buffer.offset + offset
        return access.buffer.slot, offset

    def _new_arena(self) -> Array:
        words = np.empty((self._arena_bytes + ALIGNMENT) // 8, int64)
        arena = words[-address(words) % ALIGNMENT // 8 :]
        arena[runtime.FAILURE] = 0
        return arena

    def __call__(self, arrays: tuple[Array, ...]) -> None:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = self._new_arena()
        self._run(self._table_address, (*arrays, *self._constants, arena), runtime.pools[self._pool_size])
        if failure := arena.item(runtime.FAILURE):
            if failure == _CALLBACK_FAILED:
                raise _raised.pop(address(arena))
            raise IndexError(
                self._messages[arena[runtime.FAILED_STEP]][failure - 1].format(arena[runtime.FAILED_VALUE])
            )
        self._idle_arenas.append(arena)


def _array_at(pointers: Iterator[int], access: Access) -> Array:
    if access.buffer is None:
        places = np.indices(access.layout.shape, int64)
        return np.asarray(
            access.layout.offset + np.tensordot(np.array(access.layout.strides, int64), places, 1)
        )
    pointer = next(pointers)
    first = np.frombuffer(
        memoryview((ctypes.c_char * access.dtype.itemsize).from_address(pointer)), access.dtype
    )
    strides = [stride * access.dtype.itemsize for stride in access.layout.strides]
    return np.lib.stride_tricks.as_strided(first, access.layout.shape, strides)


def _callback(kernel: Kernel) -> Any:
    """A stand-in for a kernel, which takes the GIL and runs its ops' NumPy references."""

    def run_reference(arguments: Any, chunk: int, scratch: int) -> None:
        try:
            pointers = (arguments[position] for position in itertools.count(2))
            reads = {value: _array_at(pointers, access) for value, access in kernel.reads.items()}
            kernel.evaluate(reads, {value: _array_at(pointers, a) for value, a in kernel.writes.items()})
        except BaseException as error:
            _raised[arguments[0]] = error
            ctypes.c_int64.from_address(arguments[0]).value = _CALLBACK_FAILED

    return _KERNEL_TYPE(run_reference)
