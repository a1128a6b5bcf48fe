"""A plan made executable. The host queues its launches, and drives its branches and loops."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.backends.cuda import device
from gradloom.backends.cuda.code import GpuCode, Launch, Matrices, Product, Sort
from gradloom.backends.cuda.kernels import generate
from gradloom.backends.loops import round_up
from gradloom.compiler import Access, Buffer, Kernel, Plan
from gradloom.compiler.memory import ALIGNMENT
from gradloom.ir import Kind, Node
from gradloom.ir.types import bool_, int64, uint8

_STATUS_BYTES = 16  # for each kernel that can fail: which failure, and the value at fault
_FIRST_TAPE_BYTES = 2**16


class Call:
    """One call's memory. CuPy's pool hands it on in the stream's order, so kernels may outlast it."""

    def __init__(self, program: "Program") -> None:
        self._failures = program.failures
        self._status = device.zeros((len(self._failures), 2), int64) if self._failures else None
        self.tapes: dict[Kernel, Any] = {}
        self._kept = [
            device.empty((nbytes,), uint8) for nbytes in (program.plan.arena_bytes, program.shared_bytes)
        ]
        self.temporaries, self.shared = (int(memory.data.ptr) for memory in self._kept)
        self.status = 0 if self._status is None else self._status.data.ptr

    def check(self) -> None:
        """Raise the first failure so far. Later kernels have run, which is safe as they clamp indices."""
        if self._status is not None:
            for failures, (failure, value) in zip(self._failures, self._status.get().tolist(), strict=True):
                if failure:
                    error, message = failures[failure - 1]
                    raise error(message.format(value))

    def read(self, first: int, count: int = 1, dtype: Any = int64) -> list[int]:
        self.check()
        words: list[int] = device.array_at(first, (count,), dtype).get().tolist()
        return words


class Frame(NamedTuple):
    """The addresses of one plan's slots and temporaries."""

    call: Call
    slots: Sequence[int]
    temporaries: int

    def buffer(self, buffer: Buffer | None) -> int:
        assert buffer is not None
        return self.temporaries + buffer.offset if buffer.slot is None else self.slots[buffer.slot]

    def locate(self, access: Access) -> int:
        return self.buffer(access.buffer) + access.layout.offset * access.dtype.itemsize


Step: TypeAlias = Callable[[Frame], None]
Body: TypeAlias = Callable[[Call, Sequence[int], int], None]  # of the slots and the temporaries


class Program:
    """Call it with the plan's inputs and fresh outputs, all on the GPU. It is safe from several threads."""

    library, manner = "CuPy", "launched from the host"
    machine = f"sm_{device.architecture}"

    def __init__(self, plan: Plan) -> None:
        self.plan, self.shared_bytes = plan, 0
        self.codes: dict[Kernel, GpuCode | None] = {}
        self.failures: list[Sequence[tuple[type[Exception], str]]] = []
        self._body = self._assemble(plan)

    def __call__(self, arrays: Sequence[Any]) -> None:
        call = Call(self)
        self._body(call, [array.data.ptr for array in arrays], call.temporaries)
        call.check()

    def _assemble(self, plan: Plan) -> Body:
        constants = [device.upload(array) for array in plan.constants]
        steps = [step for kernel in plan.kernels for step in self._steps(kernel)]

        def run(call: Call, slots: Sequence[int], temporaries: int) -> None:
            frame = Frame(call, [*slots, *(array.data.ptr for array in constants)], temporaries)
            for step in steps:
                step(frame)

        return run

    def _steps(self, kernel: Kernel) -> list[Step]:
        if node := kernel.node_of(Kind.CONTROL):
            control = {"cond": _cond, "scan": _scan, "while": _while}[node.primitive.name]
            return [partial(control, kernel, node, list(map(self._assemble, kernel.plans)))]
        code = self.codes[kernel] = generate(kernel)
        if code is None:
            return [partial(_call_back, kernel)]
        self.shared_bytes = max(self.shared_bytes, code.shared_bytes)
        status = _STATUS_BYTES * len(self.failures)
        if code.builder.failures:
            self.failures.append(code.builder.failures)

        def prepared(step: Launch | Product | Sort) -> Step:
            if isinstance(step, Launch):
                return partial(_launch, device.launcher(code.source, *step), status, code.arguments)
            return partial(_multiply, kernel, step) if isinstance(step, Product) else partial(_sort, step)

        return list(map(prepared, code.steps))


def _launch(
    launch: Callable[[list[int]], None], status: int, arguments: Sequence[Access], frame: Frame
) -> None:
    launch([frame.call.status + status, frame.call.shared, *map(frame.locate, arguments)])


def _multiply(kernel: Kernel, product: Product, frame: Frame) -> None:
    def locate(matrices: Matrices) -> int:
        if isinstance(matrices.place, int):
            return frame.call.shared + matrices.place
        return frame.locate(kernel.reads.get(matrices.place) or kernel.writes[matrices.place])

    device.multiply(product, locate(product.a), locate(product.b), locate(product.result))


def _sort(sort: Sort, frame: Frame) -> None:
    keys, order = (
        device.array_at(frame.call.shared + n, (sort.size,), int64) for n in (sort.keys, sort.order)
    )
    order[...] = np.argsort(keys, kind="stable")


def _call_back(kernel: Kernel, frame: Frame) -> None:
    def array(access: Access) -> Any:
        shape, strides, _ = access.layout
        if access.buffer is None:
            return device.upload(access.layout.offsets())
        if 0 in shape:
            return device.empty(shape, access.dtype)
        return device.array_at(
            frame.locate(access), shape, access.dtype, tuple(s * access.dtype.itemsize for s in strides)
        )

    frame.call.check()
    reads, writes = (
        {value: array(access) for value, access in own.items()} for own in (kernel.reads, kernel.writes)
    )
    kernel.evaluate(reads, writes)


def _ends(kernel: Kernel, frame: Frame) -> list[list[int]]:
    return [list(map(frame.locate, accesses)) for accesses in kernel.control_accesses]


def _cond(kernel: Kernel, node: Node, branches: Sequence[Body], frame: Frame) -> None:
    carries, (*others, index), results = _ends(kernel, frame)
    (chosen,) = frame.call.read(index)
    branches[chosen](frame.call, [*carries, *others, *results], frame.buffer(kernel.workspace))


def _scan(kernel: Kernel, node: Node, bodies: Sequence[Body], frame: Frame) -> None:
    (carries, others, results), sliced = _ends(kernel, frame), node.settings["sliced"]
    walked = list(zip([*others[:sliced], *results], kernel.scan_strides, strict=True))
    for trip in range(node.settings["length"])[:: -1 if node.settings["reverse"] else 1]:
        cursors = [start + trip * stride for start, stride in walked]
        slots = [*carries, *cursors[:sliced], *others[sliced:], *cursors[sliced:]]
        bodies[0](frame.call, slots, frame.buffer(kernel.workspace))


def _while(kernel: Kernel, node: Node, bodies: Sequence[Body], frame: Frame) -> None:
    (carries, others, tapes), sliced, call = _ends(kernel, frame), node.settings["sliced"], frame.call
    walked = [call.read(tape, 2) for tape in others[:sliced]]
    sizes = [value.type.nbytes for value in node.settings["body"].outputs[len(carries) :]]
    *offsets, item_bytes = itertools.accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0)
    memory, trips = device.empty((_FIRST_TAPE_BYTES * bool(tapes),), uint8), 0
    while call.read(carries[0], dtype=bool_)[0]:
        if (trips + 1) * item_bytes > memory.size:
            full, memory = memory, device.empty((2 * (trips + 1) * item_bytes,), uint8)
            memory[: full.size] = full
        item = memory.data.ptr + trips * item_bytes
        cursors = [last + trips * distance for last, distance in walked]
        slots = [*carries, *cursors, *others[sliced:], *(item + offset for offset in offsets)]
        bodies[0](call, slots, frame.buffer(kernel.workspace))
        trips += 1
    call.tapes[kernel] = memory  # an inner loop's is read before that loop runs again
    for tape, offset in zip(tapes, offsets, strict=True):
        last = memory.data.ptr + (trips - 1) * item_bytes + offset
        device.array_at(tape, (3,), int64)[...] = device.upload(np.array([last, -item_bytes, trips], int64))
