"""Turning a plan into the runtime's instructions. Branches and loops become jumps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradloom.backends.cpu import callbacks, llvm, runtime
from gradloom.backends.cpu.kernels import KernelCode, generate
from gradloom.backends.cpu.runtime import ARENA, FIRST_ARRAY, REGISTERS_OFFSET, SHARED, TEMPORARIES, ZERO, Op
from gradloom.backends.cpu.target import Target
from gradloom.compiler import Access, Buffer, Kernel, Plan
from gradloom.compiler.memory import aligned
from gradloom.ir import Array, Kind, Node

_STEP_WORK, _CALLBACK_WORK = 50, 10_000  # in element operations
_REGISTERS_APART = 16  # so that no two threads write one pair of cache lines


class Address(NamedTuple):
    register: int
    offset: int = 0

    def plus(self, nbytes: int) -> "Address":
        return Address(self.register, self.offset + nbytes)


class Frame(NamedTuple):
    """Where one plan's slots and temporaries are."""

    slots: Sequence[Address]
    temporaries: Address

    def buffer(self, buffer: Buffer | None) -> Address:
        assert buffer is not None
        return self.temporaries.plus(buffer.offset) if buffer.slot is None else self.slots[buffer.slot]

    def locate(self, access: Access) -> Address:
        return self.buffer(access.buffer).plus(access.layout.offset * access.dtype.itemsize)

    def ends(self, kernel: Kernel) -> list[list[Address]]:
        return [list(map(self.locate, accesses)) for accesses in kernel.control_accesses]


class Assembler:
    """`words` is the table of instructions. A call passes it `slots` arrays, then `constants`."""

    def __init__(self, plan: Plan, slots: int, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        self.words: list[int] = []
        self.codes: dict[Kernel, KernelCode | None] = {}
        self.failures: dict[int, Sequence[tuple[type[Exception], str]]] = {}  # by the place of the call
        self.keep_loaded: list[Any] = []
        self.constants: list[Array] = []
        self._first_constants: dict[int, int] = {}  # by the id of their plan
        for nested in plan.with_nested():
            self._first_constants[id(nested)] = FIRST_ARRAY + slots + len(self.constants)
            self.constants += nested.constants
        self.registers = FIRST_ARRAY + slots + len(self.constants)
        self.most_arguments, self.shared_bytes, self.most_chunks = 2, 0, 1
        self._shared = Address(SHARED)
        self._plan(plan, [Address(FIRST_ARRAY + slot) for slot in range(slots)], Address(TEMPORARIES))
        self._emit(Op.STOP)

    def _emit(self, op: Op, *operands: int) -> None:
        self.words += [op, *operands]

    def _register(self, start: Address | None = None) -> int:
        self.registers += 1
        if start is not None:
            self._emit(Op.ADD, self.registers - 1, start.register, ZERO, start.offset)
        return self.registers - 1

    def _loaded(self, address: Address, op: Op = Op.LOAD) -> int:
        self._emit(op, register := self._register(), *address)
        return register

    def _jump_if(self, register: int, equals: int, target: int = 0) -> int:
        """Gives the place of the target, for `_land` to fill in."""
        self._emit(Op.JUMP_IF, register, equals, target)
        return len(self.words) - 1

    def _land(self, jump: int) -> None:
        self.words[jump] = len(self.words)

    def _plan(self, plan: Plan, slots: Sequence[Address], temporaries: Address) -> int:
        """Emit the plan, and give a rough count of its work. That of inner loops counts there."""
        first = self._first_constants[id(plan)]
        frame = Frame([*slots, *(Address(first + n) for n in range(len(plan.constants)))], temporaries)
        return sum(self._step(kernel, frame) for kernel in plan.kernels)

    def _code(self, kernel: Kernel) -> KernelCode | None:
        if kernel not in self.codes:
            self.codes[kernel] = generate(kernel, self._target, self._threads)
        return self.codes[kernel]

    def _step(self, kernel: Kernel, frame: Frame) -> int:
        if node := kernel.node_of(Kind.CONTROL):
            control = {"cond": self._cond, "scan": self._scan, "while": self._while}[node.primitive.name]
            return control(kernel, node, frame)
        code = self._code(kernel)
        if code is None:
            accesses = [a for a in (*kernel.reads.values(), *kernel.writes.values()) if a.buffer]
            self._call_back(callbacks.reference(kernel), [frame.locate(access) for access in accesses])
            return _CALLBACK_WORK + math.prod(kernel.domain)
        library = llvm.load(code.source, self._target, list(code.phases))
        self.keep_loaded.append(library)
        self.shared_bytes = max(self.shared_bytes, code.shared_bytes)
        for function, chunks in zip(library.addresses, code.phases.values(), strict=True):
            self.failures[len(self.words)] = code.builder.failures
            self._call(function, chunks, [frame.locate(access) for access in code.arguments])
        return _STEP_WORK + len(kernel.nodes) * sum(
            math.prod(access.layout.shape) for access in code.arguments
        )

    def _call(self, function: int, chunks: int, addresses: Sequence[Address]) -> None:
        arguments = [Address(ARENA), self._shared, *addresses]
        self.most_arguments = max(self.most_arguments, len(arguments))
        self.most_chunks = max(self.most_chunks, chunks)
        self._emit(Op.CALL, function, chunks, len(arguments), *itertools.chain(*arguments))

    def _call_back(self, callback: Any, addresses: Sequence[Address]) -> None:
        self.keep_loaded.append(callback)
        self._call(callbacks.address_of(callback), 1, addresses)

    def _cond(self, kernel: Kernel, node: Node, frame: Frame) -> int:
        carries, (*others, index), results = frame.ends(kernel)
        chosen, exits, work = self._loaded(index), [], 0
        entries = [
            self._jump_if(chosen, self._register(Address(ZERO, place))) for place in range(len(kernel.plans))
        ]
        for entry, plan in zip(entries, kernel.plans, strict=True):
            self._land(entry)
            work = max(work, self._plan(plan, [*carries, *others, *results], frame.buffer(kernel.workspace)))
            exits.append(self._jump_if(ZERO, ZERO))
        for jump in exits:
            self._land(jump)
        return work

    def _repeat(self, work: int, head: int, done: int) -> int:
        self._emit(Op.POLL, work + _STEP_WORK)
        self._jump_if(ZERO, ZERO, head)
        self._land(done)
        return _STEP_WORK

    def _scan(self, kernel: Kernel, node: Node, frame: Frame) -> int:
        if kernel.parts == 1:
            return self._trips(kernel, frame.ends(kernel), frame.buffer(kernel.workspace))
        (body,), entries = kernel.plans, list[Address]()
        threads, self._threads = self._threads, 1  # a part's kernels run on the part's own thread
        codes = [code for inner in body.kernels if (code := self._code(inner))]
        # Each part has its own room for arguments, and its own memory that phases share.
        room = aligned(8 * (4 + max((len(k.reads) + len(k.writes) for k in body.kernels), default=0)))
        own_bytes = room + aligned(max((code.shared_bytes for code in codes), default=0))
        self.shared_bytes = max(self.shared_bytes, kernel.parts * own_bytes)
        skip = self._jump_if(ZERO, ZERO)
        for part in range(kernel.parts):
            entries += [Address(ZERO, len(self.words)), Address(SHARED, part * own_bytes)]
            self._shared = entries[-1].plus(room)
            self.registers += _REGISTERS_APART
            self._part(kernel, part, frame)
            self._emit(Op.STOP)
        self._land(skip)
        self._threads, self._shared = threads, Address(SHARED)
        self._call(runtime.part_kernel(), kernel.parts, entries)
        return runtime.WORK_BETWEEN_CLOCKS  # the parts may each end before they look at the clock

    def _part(self, kernel: Kernel, part: int, frame: Frame) -> None:
        strides = iter(kernel.part_strides)
        ends = [[start.plus(part * next(strides)) for start in role] for role in frame.ends(kernel)]
        self._trips(kernel, ends, frame.buffer(kernel.workspace).plus(part * kernel.plans[0].arena_bytes))

    def _trips(self, kernel: Kernel, ends: Sequence[Sequence[Address]], workspace: Address) -> int:
        (carries, others, results), (node,) = ends, kernel.nodes
        sliced, length, backwards = (node.settings[key] for key in ("sliced", "length", "reverse"))
        strides = kernel.scan_strides
        starts = zip([*others[:sliced], *results], strides, strict=True)
        cursors = [
            Address(self._register(start.plus(stride * (length - 1) * backwards))) for start, stride in starts
        ]
        left = self._register(Address(ZERO, length))
        head, done = len(self.words), self._jump_if(left, ZERO)
        slots = [*carries, *cursors[:sliced], *others[sliced:], *cursors[sliced:]]
        work = self._plan(kernel.plans[0], slots, workspace)
        for (cursor, _), stride in zip(cursors, strides, strict=True):
            self._emit(Op.ADD, cursor, cursor, ZERO, -stride if backwards else stride)
        self._emit(Op.ADD, left, left, ZERO, -1)
        return self._repeat(work, head, done)

    def _while(self, kernel: Kernel, node: Node, frame: Frame) -> int:
        carries, others, tapes = frame.ends(kernel)
        sliced, sizes = (
            node.settings["sliced"],
            [v.type.nbytes for v in node.settings["body"].outputs[len(carries) :]],
        )
        cursors = [Address(self._loaded(tape)) for tape in others[:sliced]]
        distances = [self._loaded(tape.plus(8)) for tape in others[:sliced]]
        # All that a trip saves lies together. The memory and its size outlast the call, in their registers.
        *offsets, item_bytes = itertools.accumulate((-(-size // 8) * 8 for size in sizes), initial=0)
        memory, capacity, item = self._register(), self._register(), self._register()
        used, count = self._register(Address(ZERO)), self._register(Address(ZERO))

        head, done = len(self.words), self._jump_if(self._loaded(carries[0], Op.LOAD_FLAG), ZERO)
        if tapes:
            full, has_room = self._jump_if(used, capacity), self._jump_if(ZERO, ZERO)
            self._land(full)
            self._call_back(callbacks.grow_tape(item_bytes), [Address(ARENA, REGISTERS_OFFSET + 8 * memory)])
            self._land(has_room)
            self._emit(Op.ADD, item, memory, used, 0)
            self._emit(Op.ADD, used, used, ZERO, item_bytes)
            self._emit(Op.ADD, count, count, ZERO, 1)
        slots = [*carries, *cursors, *others[sliced:], *(Address(item, offset) for offset in offsets)]
        work = self._plan(kernel.plans[0], slots, frame.buffer(kernel.workspace))
        for (cursor, _), distance in zip(cursors, distances, strict=True):
            self._emit(Op.ADD, cursor, cursor, distance, 0)
        work = self._repeat(work, head, done)
        for tape, offset in zip(tapes, offsets, strict=True):
            for word, source in enumerate(
                [Address(item, offset), Address(ZERO, -item_bytes), Address(count)]
            ):
                self._emit(Op.STORE, self._register(source), *tape.plus(8 * word))
        return work
