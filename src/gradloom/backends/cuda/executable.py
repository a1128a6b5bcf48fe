"""A program joined to its kernels. The host walks its instructions, and queues their launches."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradloom.backends.cuda import device
from gradloom.backends.cuda.code import Gemm, Launch, Sort, at_call, read_step
from gradloom.backends.cuda.replay import LEAST_STEPS, MOST_STEPS, Queued, Replays
from gradloom.backends.interface import Callee, Code, Routine
from gradloom.backends.interpreter import Interpreter, decoded
from gradloom.compiler import Kernel, Program
from gradloom.ir import DType, Layout
from gradloom.ir.formulas import evaluate, evaluator, fill_fields
from gradloom.ir.types import int64, uint8

# A step, and what takes it given the status, the shared memory and the kernel's arguments.
Action: TypeAlias = tuple[Any, Callable[[Any, list[int]], None]]

_STATUS_WORDS = 2  # which failure, and the value at fault
_MOST_UNCHECKED = 256
_FIRST_TAPE_BYTES = 2**16


def actions_of(code: Code) -> list[Action]:
    actions: list[Action] = []
    for step in map(read_step, code.steps):
        if isinstance(step, Launch):
            actions.append((step, device.launcher(code.binary, step.name)))
        elif isinstance(step, Gemm):
            actions.append((step, device.multiply))
        else:
            actions.append((step, _sort))
    return actions


def _sort(sort: Sort, addresses: list[int]) -> None:
    keys, order = (device.array_at(addresses[1] + n, (sort.size,), int64) for n in (sort.keys, sort.order))
    order[...] = np.argsort(keys, kind="stable")


def _array_at(address: int, layout: Layout, dtype: DType) -> Any:
    if 0 in layout.shape:
        return device.empty(layout.shape, dtype)
    return device.array_at(address, layout.shape, dtype, tuple(s * dtype.itemsize for s in layout.strides))


class GpuExecutable:
    def __init__(self, program: Program, callees: Sequence[Callee]) -> None:
        self.program, self.callees, self._instructions = program, callees, decoded(program)
        self.constants = [device.upload(np.asarray(array, order="C")) for array in program.constants]
        codes = [callee.code for callee in callees if isinstance(callee, Routine)]
        self.shared_bytes = evaluator(code.shared_bytes for code in codes)
        self.can_fail = any(code.failures for code in codes)
        self.replays = Replays()

    def __call__(self, arrays: Sequence[Any], sizes: tuple[int, ...] = ()) -> None:
        call = _Call(self, arrays, sizes)
        if not call.replay():
            call.run(decoded(self.program.at_sizes(sizes)) if sizes else self._instructions)
            call.remember()
        call.check()


class _Call(Interpreter):
    """CuPy's pool hands a call's memory on in the stream's order, so kernels may outlast it."""

    def __init__(self, executable: GpuExecutable, arrays: Sequence[Any], sizes: tuple[int, ...]) -> None:
        self._executable, self._sizes, program = executable, sizes, executable.program
        self._arena = device.empty((evaluate(program.arena_bytes, sizes),), uint8)
        self._shared = device.empty((max(executable.shared_bytes(sizes), default=0),), uint8)
        addresses = [array.data.ptr for array in (*arrays, *executable.constants)]
        super().__init__(program, addresses, int(self._arena.data.ptr))
        self._tapes: dict[int, Any] = {}
        # Each launch that can fail has a status of its own, so that the earliest failure is the one raised.
        self._statuses = (
            device.zeros((_MOST_UNCHECKED, _STATUS_WORDS), int64) if executable.can_fail else None
        )
        self._unchecked: list[Routine] = []
        own = [
            memory.data.ptr for memory in (self._arena, self._shared, self._statuses) if memory is not None
        ]
        self._key = sizes, *own, *addresses
        self._queued: list[Queued] | None = []  # None once the host has had a part, which no replay has

    def replay(self) -> bool:
        """Queue what an earlier call with the same sizes and addresses did, if that is known."""
        if (replay := self._executable.replays.get(self._key)) is None:
            return False
        for action in replay.actions:
            action()
        self._unchecked += replay.unchecked
        return True

    def remember(self) -> None:
        if self._queued is not None and len(self._queued) >= LEAST_STEPS:
            self._executable.replays.note(self._key, self._queued, self._unchecked)

    def check(self) -> None:
        """Raise the first failure so far. Later kernels have run, which is safe as they clamp indices."""
        self._queued = None
        if self._unchecked and self._statuses is not None:
            statuses = self._statuses[: len(self._unchecked)].get().tolist()
            for routine, (failure, value) in zip(self._unchecked, statuses, strict=True):
                if failure:
                    error, message = routine.code.failures[failure - 1]
                    raise error(fill_fields(message, self._sizes).format(value))
            self._unchecked.clear()

    def call(self, kernel: int, addresses: list[int]) -> None:
        callee, status = self._executable.callees[kernel], 0
        if isinstance(callee, Kernel):
            self.check()
            callee.evaluate(addresses, _array_at, device.upload)
            return
        if self._statuses is not None and callee.code.failures:
            if len(self._unchecked) == _MOST_UNCHECKED:
                self.check()
            status = self._statuses.data.ptr + 8 * _STATUS_WORDS * len(self._unchecked)
            self._unchecked.append(callee)
        addresses = [status, int(self._shared.data.ptr), *addresses]
        for step, take in callee.loaded:
            step = at_call(step, self._sizes) if self._sizes else step
            take(step, addresses)
            if self._queued is not None:
                self._queued.append(Queued(step, take, addresses))
        if self._queued is not None and len(self._queued) > MOST_STEPS:
            self._queued = None

    def load(self, address: int, dtype: DType) -> int:
        self.check()
        return int(device.array_at(address, (1,), dtype).get()[0])

    def store(self, address: int, value: int) -> None:
        self._queued = None
        device.array_at(address, (1,), int64)[...] = device.upload(np.array([value], int64))

    def reserve(self, tape: int, nbytes: int) -> int:
        self._queued = None
        old = self._tapes.get(tape)
        if old is None or old.size < nbytes:
            self._tapes[tape] = device.empty((max(2 * nbytes, _FIRST_TAPE_BYTES),), uint8)
            if old is not None:
                self._tapes[tape][: old.size] = old
        return int(self._tapes[tape].data.ptr)
