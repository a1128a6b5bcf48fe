"""A small branch or loop as one function: its program's instructions become LLVM IR, around its kernels' own.

Small buffers are locals of that function, and small kernels are unrolled. So every offset into a local is a
constant, and LLVM keeps the carries and what passes between the kernels in registers. A local in which
vectors of different widths overlap stays on the stack: moving its elements singly would lift it,
but is slower.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gradloom.backends.cpu import kernels, status
from gradloom.backends.cpu.kernels import KernelCode
from gradloom.backends.cpu.kernels.unrolled import (
    emit_short_reduction,
    emit_unrolled,
    is_short_reduction,
    is_tiny,
)
from gradloom.backends.cpu.target import Target
from gradloom.codegen import Builder, Expr, Index, Pointer, Variable
from gradloom.compiler import Kernel, Lowered, Op
from gradloom.compiler.program import TEMPORARIES, ZERO, Instruction
from gradloom.ir import DType
from gradloom.ir.types import int64, uint8


def generate(kernel: Kernel, lowered: Lowered, target: Target) -> KernelCode:
    code = KernelCode(kernel, target, threads=1)
    code.note = "inlined"
    with code.function(chunks=1) as (pointers, _, scratch):
        _FunctionWriter(code, lowered, pointers, scratch).translate()
    return code


class _InlinedCode(KernelCode):
    """A kernel whose phases are written into the function in hand."""

    def __init__(
        self, kernel: Kernel, outer: KernelCode, pointers: Sequence[Pointer], scratch: Pointer
    ) -> None:
        super().__init__(kernel, outer.target, 1, outer.builder)
        self.shared, self._scratch = outer.shared, scratch
        self._take_pointers(pointers)

    @contextmanager
    def phase(self, chunks: int) -> Iterator[tuple[Index, Pointer]]:
        for chunk in self.builder.range(0, self.builder.index(chunks) if chunks != 1 else 1):
            yield chunk, self._scratch


class _FunctionWriter:
    def __init__(
        self, code: KernelCode, lowered: Lowered, pointers: Sequence[Pointer], scratch: Pointer
    ) -> None:
        assert code.builder.status is not None
        self._code, self._lowered, self._scratch = code, lowered, scratch
        self._builder: Builder = code.builder
        self._status: Pointer = code.builder.status
        self._given = {register: pointer.of(uint8) for register, pointer in enumerate(pointers, TEMPORARIES)}
        self._locals = {register: self._builder.local(nbytes) for register, nbytes in lowered.locals.items()}
        # No instruction assigns to these registers. They stay pointers, which lets LLVM see through them.
        self._pointers = self._given | self._locals
        others = [register for register in range(lowered.program.registers) if register not in self._pointers]
        self._numbers: dict[int, Variable] = {register: self._builder.variable(0) for register in others}
        self._work = self._builder.variable((self._status + status.WORK).load())
        self._end = self._builder.label()

    def translate(self) -> None:
        builder, instructions = self._builder, list(self._lowered.program.instructions())
        labels = {x.operands[2]: builder.label() for x in instructions if x.op is Op.JUMP_IF}
        carries = [register for register in self._locals if register in self._given]
        for register in carries:
            self._locals[register].copy_from(self._given[register], self._lowered.locals[register])
        for instruction in instructions:
            if instruction.position in labels:
                builder.place(labels[instruction.position])
            self._translate(instruction, labels)
        builder.place(self._end)
        for register in carries:
            self._given[register].copy_from(self._locals[register], self._lowered.locals[register])
        with builder.when(status.is_caller(self._status, self._scratch)):
            (self._status + status.WORK).store(self._work.value)

    def _number(self, register: int) -> Expr:
        if register in self._pointers:
            return self._pointers[register].address()
        return self._builder.constant(0) if register == ZERO else self._numbers[register].value

    def _address(self, register: int, offset: int, dtype: DType = int64) -> Pointer:
        start = self._pointers.get(register) or self._builder.pointer_to(self._number(register))
        return (start + offset).of(dtype)

    def _translate(self, instruction: Instruction, labels: dict[int, str]) -> None:
        builder, numbers = self._builder, self._numbers
        match instruction.op, instruction.operands:
            case Op.CALL, [kernel, *pairs]:
                callee = self._lowered.kernels[kernel]
                self._call(callee, list(map(self._address, pairs[: 2 * callee.arity : 2], pairs[1::2])))
            case Op.ADD, [target, a, b, number]:
                numbers[target].value = self._number(a) + self._number(b) + number
            case Op.JUMP_IF, [a, b, position]:
                builder.jump_if(self._number(a).equals(self._number(b)), labels[position])
            case Op.LOAD | Op.LOAD_FLAG, [target, base, offset]:
                dtype = int64 if instruction.op is Op.LOAD else uint8
                numbers[target].value = self._address(base, offset, dtype).load().astype(int64)
            case Op.STORE, [source, base, offset]:
                self._address(base, offset).store(self._number(source))
            case Op.RESERVE, [target, base, offset, used, nbytes]:
                record = self._address(base, offset)
                item, is_full = status.reserve(builder, self._status, record, self._number(used), nbytes)
                numbers[target].value = item
                builder.jump_if(is_full, self._end)
            case Op.POLL, [work]:
                has_raised = status.count_work(builder, self._status, self._scratch, self._work, work)
                builder.jump_if(has_raised, self._end)
            case _:
                assert instruction.op is Op.STOP

    def _call(self, kernel: Kernel, pointers: Sequence[Pointer]) -> None:
        builder, failures = self._builder, len(self._builder.failures)
        code = _InlinedCode(kernel, self._code, pointers, self._scratch)
        if is_tiny(code):
            emit_unrolled(code)
        elif is_short_reduction(code):
            emit_short_reduction(code)
        else:
            kernels.emit(code)
        self._code.shared_bytes = max(self._code.shared_bytes, code.shared_bytes)
        if len(builder.failures) > failures:
            builder.jump_if(status.has_failed(self._status).unlikely(), self._end)
