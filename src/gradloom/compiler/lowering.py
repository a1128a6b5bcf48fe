"""From a plan to a program. Buffers become addresses, and branches and loops become jumps."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gradloom.compiler.fingerprints import kernel_structure
from gradloom.compiler.plan import Access, Allocation, Ends, Kernel, Lowered, Plan
from gradloom.compiler.program import FIRST_ARRAY, TAPE_RECORD_BYTES, TAPES, TEMPORARIES, ZERO, Op, Program
from gradloom.ir.formulas import formula
from gradloom.ir.settings import Cond, Scan, While
from gradloom.ir.sizes import is_static, maximum, minimum, round_up
from gradloom.ops.pause import pause_p

# In element operations: what a call costs, and a count that is sure to make the next POLL look at the clock.
_CALL_WORK, _MUCH_WORK = 50, 2**30
_REGISTERS_APART = 16  # so that no two threads write one pair of cache lines
MOST_LOCAL_BYTES = 512


class Address(NamedTuple):
    register: int
    offset: int = 0

    def plus(self, nbytes: int) -> "Address":
        return Address(self.register, self.offset + nbytes)


def lower(plan: Plan, arrays: int) -> Lowered:
    """A call passes so many `arrays`: the plan's inputs and fresh outputs."""
    lowering = _Lowering(arrays, [plan], keeps_locals=False)
    lowering.plan(plan, [Address(FIRST_ARRAY + slot) for slot in range(arrays)], Address(TEMPORARIES))
    lowered = lowering.finish(plan.arena_bytes)
    program = lowered.program
    program.words, program.arena_bytes = list(map(formula, program.words)), formula(program.arena_bytes)
    return lowered


def lower_alone(control: Kernel) -> Lowered:
    """A branch, a loop or one part of a scan as a program of its own, whose arrays are its ends."""
    ends, numbers = control.ends, itertools.count(FIRST_ARRAY)
    lowering = _Lowering(sum(map(len, ends)), control.plans, keeps_locals=True)
    for register, carry in enumerate(ends.carries, FIRST_ARRAY):
        if control.parts == 1 and carry.buffer is not None and _is_local(carry.buffer):
            lowering.locals[register] = carry.buffer.nbytes
    lowering.control(control, ends.map(lambda _: Address(next(numbers))), Address(TEMPORARIES))
    return lowering.finish(control.part_bytes)


def _is_local(buffer: Allocation) -> bool:
    return is_static(buffer.nbytes) and buffer.nbytes <= MOST_LOCAL_BYTES


class _Lowering:
    """Methods that emit a plan or a kernel give a rough count of its work, without that of inner loops."""

    def __init__(self, arrays: int, plans: Sequence[Plan], keeps_locals: bool) -> None:
        self._program = program = Program()
        self._first_constants: dict[Plan, int] = {}
        for nested in (nested for plan in plans for nested in plan.with_nested()):
            self._first_constants[nested] = FIRST_ARRAY + arrays + len(program.constants)
            program.constants += nested.constants
        program.registers = FIRST_ARRAY + arrays + len(program.constants)
        self._numbers: dict[Hashable, int] = {}  # of the distinct kernels, by their structure
        self._kernels: list[Kernel] = []
        self._calls: dict[int, Kernel] = {}
        self._keeps_locals = keeps_locals
        self.locals: dict[int, int] = {}

    def finish(self, arena_bytes: int) -> Lowered:
        self._emit(Op.STOP)
        self._program.arena_bytes = arena_bytes
        return Lowered(self._program, self._kernels, list(self._numbers), self._calls, self.locals)

    @property
    def _position(self) -> int:
        return len(self._program.words)

    def _emit(self, op: Op, *operands: int) -> None:
        self._program.words += (int(op), len(operands), *operands)

    def _register(self, start: Address | None = None) -> int:
        register = self._program.registers
        self._program.registers += 1
        if start is not None:
            self._emit(Op.ADD, register, start.register, ZERO, start.offset)
        return register

    def _loaded(self, address: Address, op: Op = Op.LOAD) -> int:
        self._emit(op, register := self._register(), *address)
        return register

    def _jump_if(self, register: int, equals: int, target: int = 0) -> int:
        """Gives the position of the target, for `_patch` to fill in."""
        self._emit(Op.JUMP_IF, register, equals, target)
        return self._position - 1

    def _patch(self, jump: int) -> None:
        """Let the jump lead to the next instruction."""
        self._program.words[jump] = self._position

    def _new_tapes(self, count: int) -> Address:
        self._program.tapes += count
        return Address(TAPES, TAPE_RECORD_BYTES * (self._program.tapes - count))

    def plan(self, plan: Plan, arrays: Sequence[Address], temporaries: Address) -> int:
        first = self._first_constants[plan]
        slots = [*arrays, *(Address(first + number) for number in range(len(plan.constants)))]
        in_locals: dict[Allocation, Address] = {}

        def start(buffer: Allocation | None) -> Address:
            assert buffer is not None
            if buffer.slot is not None:
                return slots[buffer.slot]
            if not self._keeps_locals or not _is_local(buffer):
                return temporaries.plus(buffer.offset)
            if buffer not in in_locals:
                in_locals[buffer] = Address(self._register())
                self.locals[in_locals[buffer].register] = buffer.nbytes
            return in_locals[buffer]

        def locate(access: Access) -> Address:
            register, offset = start(access.buffer)
            return Address(register, offset + access.layout.offset * access.dtype.itemsize)

        work = 0
        for kernel in plan.kernels:
            if kernel.nodes[0].primitive is pause_p:
                self._emit(Op.STOP)
                self._program.resumption = self._position
            elif not kernel.plans:
                self._call(kernel, list(map(locate, kernel.arguments)))
                work += self._work(kernel)
            elif kernel.parts == 1:
                work += self.control(kernel, kernel.ends.map(locate), start(kernel.workspace))
            else:
                work += self._fork(kernel, kernel.ends.map(locate), start(kernel.workspace))
        return work

    def _work(self, kernel: Kernel) -> int:
        if self._keeps_locals:  # its operands may be large, but it touches little of them
            return len(kernel.nodes) * math.prod(kernel.domain)
        return _CALL_WORK + len(kernel.nodes) * sum(math.prod(a.layout.shape) for a in kernel.arguments)

    def _call(self, kernel: Kernel, addresses: Sequence[Address]) -> None:
        number = self._numbers.setdefault(kernel_structure(kernel), len(self._kernels))
        if number == len(self._kernels):
            self._kernels.append(kernel)
        self._calls[self._position] = kernel
        addresses = [*addresses, *(Address(ZERO, symbol) for symbol in kernel.symbols.values())]
        self._program.most_arguments = max(self._program.most_arguments, len(addresses))
        self._emit(Op.CALL, number, *itertools.chain.from_iterable(addresses))

    def _call_inlined(self, kernel: Kernel, inner: Lowered, ends: Ends[Address], workspace: Address) -> None:
        """The arguments are the first registers of the inner program, from TEMPORARIES on."""
        first = self._first_constants[kernel.plans[0]]
        constants = [Address(first + number) for number in range(len(inner.program.constants))]
        self._call(
            kernel, [workspace, self._new_tapes(inner.program.tapes), *itertools.chain(*ends), *constants]
        )

    def control(self, kernel: Kernel, ends: Ends[Address], workspace: Address) -> int:
        settings = kernel.nodes[0].settings
        if kernel.inlined is not None:
            self._call_inlined(kernel, kernel.inlined, ends, workspace)
            return _CALL_WORK
        if isinstance(settings, Cond):
            return self._cond(kernel, ends, workspace)
        if isinstance(settings, While):
            return self._while(kernel, settings, ends, workspace)
        assert isinstance(settings, Scan)
        return self._scan(kernel, settings, ends, workspace)

    def _cond(self, kernel: Kernel, ends: Ends[Address], workspace: Address) -> int:
        carries, (*operands, index), results = ends
        chosen, exits, work = self._loaded(index), [], 0
        for number, plan in enumerate(kernel.plans[:-1]):
            taken = self._jump_if(chosen, self._register(Address(ZERO, number)))
            skipped = self._jump_if(ZERO, ZERO)
            self._patch(taken)
            work = maximum(work, self.plan(plan, [*carries, *operands, *results], workspace))
            exits.append(self._jump_if(ZERO, ZERO))
            self._patch(skipped)
        work = maximum(work, self.plan(kernel.plans[-1], [*carries, *operands, *results], workspace))
        for jump in exits:
            self._patch(jump)
        return work

    def _repeat(self, work: int, head: int, done: int) -> int:
        self._emit(Op.POLL, minimum(work + _CALL_WORK, _MUCH_WORK))
        self._jump_if(ZERO, ZERO, head)
        self._patch(done)
        return _CALL_WORK

    def _fork(self, kernel: Kernel, ends: Ends[Address], workspace: Address) -> int:
        rows = kernel.rows
        assert rows is not None
        skip, entries = self._jump_if(ZERO, ZERO), []
        for part in range(kernel.parts):
            entries.append(self._position)
            self._program.registers += _REGISTERS_APART
            first, stop = (rows.total * number // kernel.parts for number in (part, part + 1))
            is_empty = self._jump_if(self._register(Address(ZERO, stop - first)), ZERO)
            moved = (
                [start.plus(first * stride) for start, stride in zip(starts, strides, strict=True)]
                for starts, strides in zip(ends, rows.strides, strict=True)
            )
            self.control(kernel, Ends(*moved), workspace.plus(part * kernel.part_bytes))
            words = self._program.words
            words[is_empty:] = [rows.as_part_of(stop - first, word) for word in words[is_empty:]]
            self._patch(is_empty)
            self._emit(Op.STOP)
        self._patch(skip)
        self._emit(Op.FORK, *entries)
        self._program.most_parts = max(self._program.most_parts, kernel.parts)
        return _MUCH_WORK  # the parts may each end before they look at the clock

    def _scan(self, kernel: Kernel, scan: Scan, ends: Ends[Address], workspace: Address) -> int:
        (carries, operands, results), sliced = ends, scan.sliced
        walked = [*kernel.ends.operands[:sliced], *kernel.ends.results]
        strides = [access.layout.strides[0] * access.dtype.itemsize for access in walked]
        first_trip = scan.length - 1 if scan.reverse else 0
        starts = zip([*operands[:sliced], *results], strides, strict=True)
        cursors = [Address(self._register(start.plus(stride * first_trip))) for start, stride in starts]
        left = self._register(Address(ZERO, scan.length))

        head, done = self._position, self._jump_if(left, ZERO)
        arrays = [*carries, *cursors[:sliced], *operands[sliced:], *cursors[sliced:]]
        work = self.plan(kernel.plans[0], arrays, workspace)
        for (cursor, _), stride in zip(cursors, strides, strict=True):
            self._emit(Op.ADD, cursor, cursor, ZERO, -stride if scan.reverse else stride)
        self._emit(Op.ADD, left, left, ZERO, -1)
        return self._repeat(work, head, done)

    def _while(self, kernel: Kernel, loop: While, ends: Ends[Address], workspace: Address) -> int:
        """What it slices and what it stacks are views of a tape, as `while_rules.TAPE` describes them."""
        (carries, operands, views), sliced = ends, loop.sliced
        cursors = [Address(self._loaded(view)) for view in operands[:sliced]]
        distances = [self._loaded(view.plus(8)) for view in operands[:sliced]]
        # All that a trip saves lies together, in one item.
        saved = [value.type for value in loop.body.outputs[loop.carried :]]
        unit = max((type.dtype.itemsize for type in saved), default=1)
        *offsets, item_bytes = itertools.accumulate((round_up(t.nbytes, unit) for t in saved), initial=0)
        item, used, count = (self._register(Address(ZERO)) for _ in range(3))

        head, done = self._position, self._jump_if(self._loaded(carries[0], Op.LOAD_FLAG), ZERO)
        if views:
            self._emit(Op.RESERVE, item, *self._new_tapes(1), used, item_bytes)
            self._emit(Op.ADD, used, used, ZERO, item_bytes)
            self._emit(Op.ADD, count, count, ZERO, 1)
        arrays = [*carries, *cursors, *operands[sliced:], *(Address(item, offset) for offset in offsets)]
        work = self.plan(kernel.plans[0], arrays, workspace)
        for (cursor, _), distance in zip(cursors, distances, strict=True):
            self._emit(Op.ADD, cursor, cursor, distance, 0)
        work = self._repeat(work, head, done)
        for view, offset in zip(views, offsets, strict=True):
            fields = Address(item, offset), Address(ZERO, -item_bytes), Address(count)
            for word, source in enumerate(fields):
                self._emit(Op.STORE, self._register(source), *view.plus(8 * word))
        return work
