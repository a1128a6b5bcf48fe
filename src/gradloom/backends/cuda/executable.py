"""A program joined to its kernels. The host walks its instructions, and queues their launches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gradloom.backends.cuda import device
from gradloom.backends.cuda.code import Gemm, Launch, Sort, read_step
from gradloom.backends.interface import Callee, Code, Routine
from gradloom.backends.interpreter import Interpreter, decoded
from gradloom.compiler import Access, Kernel, Program
from gradloom.ir import DType
from gradloom.ir.types import int64, uint8

# It takes the addresses of the status, of the shared memory and of the kernel's arguments.
Action: TypeAlias = Callable[[list[int]], None]

_STATUS_WORDS = 2  # which failure, and the value at fault
_MOST_UNCHECKED = 256
_FIRST_TAPE_BYTES = 2**16


def actions_of(code: Code) -> list[Action]:
    actions: list[Action] = []
    for step in map(read_step, code.steps):
        if isinstance(step, Launch):
            actions.append(device.launcher(code.binary, step.name, step.blocks))
        elif isinstance(step, Gemm):
            actions.append(partial(device.multiply, step))
        else:
            actions.append(partial(_sort, step))
    return actions


def _sort(sort: Sort, addresses: list[int]) -> None:
    keys, order = (device.array_at(addresses[1] + n, (sort.size,), int64) for n in (sort.keys, sort.order))
    order[...] = np.argsort(keys, kind="stable")


class GpuExecutable:
    def __init__(self, program: Program, callees: Sequence[Callee]) -> None:
        self.program, self.callees, self._instructions = program, callees, decoded(program)
        self.constants = [device.upload(np.asarray(array, order="C")) for array in program.constants]
        codes = [callee.code for callee in callees if isinstance(callee, Routine)]
        self.shared_bytes = max((code.shared_bytes for code in codes), default=0)
        self.can_fail = any(code.failures for code in codes)

    def __call__(self, arrays: Sequence[Any]) -> None:
        call = _Call(self, arrays)
        call.run(self._instructions)
        call.check()


class _Call(Interpreter):
    """CuPy's pool hands a call's memory on in the stream's order, so kernels may outlast it."""

    def __init__(self, executable: GpuExecutable, arrays: Sequence[Any]) -> None:
        self._executable, program = executable, executable.program
        self._arena, self._shared = (
            device.empty((n,), uint8) for n in (program.arena_bytes, executable.shared_bytes)
        )
        addresses = [array.data.ptr for array in (*arrays, *executable.constants)]
        super().__init__(program, addresses, int(self._arena.data.ptr))
        self._tapes: dict[int, Any] = {}
        # Each launch that can fail has a status of its own, so that the earliest failure is the one raised.
        self._statuses = (
            device.zeros((_MOST_UNCHECKED, _STATUS_WORDS), int64) if executable.can_fail else None
        )
        self._unchecked: list[Routine] = []

    def check(self) -> None:
        """Raise the first failure so far. Later kernels have run, which is safe as they clamp indices."""
        if self._unchecked and self._statuses is not None:
            for routine, (failure, value) in zip(
                self._unchecked, self._statuses.get().tolist(), strict=False
            ):
                if failure:
                    error, message = routine.code.failures[failure - 1]
                    raise error(message.format(value))
            self._unchecked.clear()

    def call(self, kernel: int, addresses: list[int]) -> None:
        callee, status = self._executable.callees[kernel], 0
        if isinstance(callee, Kernel):
            self._call_back(callee, addresses)
            return
        if self._statuses is not None and callee.code.failures:
            if len(self._unchecked) == _MOST_UNCHECKED:
                self.check()
            status = self._statuses.data.ptr + 8 * _STATUS_WORDS * len(self._unchecked)
            self._unchecked.append(callee)
        for action in callee.loaded:
            action([status, int(self._shared.data.ptr), *addresses])

    def _call_back(self, kernel: Kernel, addresses: list[int]) -> None:
        remaining = iter(addresses)

        def array(access: Access) -> Any:
            shape, strides, _ = access.layout
            if access.buffer is None:
                return device.upload(access.layout.offsets())
            first, steps = next(remaining), tuple(stride * access.dtype.itemsize for stride in strides)
            return (
                device.empty(shape, access.dtype)
                if 0 in shape
                else device.array_at(first, shape, access.dtype, steps)
            )

        self.check()
        kernel.evaluate(*({v: array(a) for v, a in own.items()} for own in (kernel.reads, kernel.writes)))

    def load(self, address: int, dtype: DType) -> int:
        self.check()
        return int(device.array_at(address, (1,), dtype).get()[0])

    def store(self, address: int, value: int) -> None:
        device.array_at(address, (1,), int64)[...] = device.upload(np.array([value], int64))

    def reserve(self, tape: int, nbytes: int) -> int:
        old = self._tapes.get(tape)
        if old is None or old.size < nbytes:
            self._tapes[tape] = device.empty((max(2 * nbytes, _FIRST_TAPE_BYTES),), uint8)
            if old is not None:
                self._tapes[tape][: old.size] = old
        return int(self._tapes[tape].data.ptr)
