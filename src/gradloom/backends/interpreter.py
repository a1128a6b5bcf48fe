"""Running a program's instructions in Python, for a device whose host has nothing better to do."""

import abc
from collections.abc import Sequence

from gradloom.compiler import Op, Program
from gradloom.compiler.program import FIRST_ARRAY, TEMPORARIES, Instruction
from gradloom.ir import DType
from gradloom.ir.types import bool_, int64


def decoded(program: Program) -> dict[int, Instruction]:
    return {instruction.position: instruction for instruction in program.instructions()}


class Interpreter(abc.ABC):
    """One call. A subclass reaches the device's memory. It may use a tape's record as a mere key."""

    def __init__(self, program: Program, addresses: Sequence[int], temporaries: int) -> None:
        """`addresses` are those of the inputs, the fresh outputs and the constants."""
        self._registers = [0] * program.registers
        self._registers[TEMPORARIES] = temporaries
        self._registers[FIRST_ARRAY : FIRST_ARRAY + len(addresses)] = addresses

    @abc.abstractmethod
    def call(self, kernel: int, addresses: list[int]) -> None: ...

    @abc.abstractmethod
    def load(self, address: int, dtype: DType) -> int: ...

    @abc.abstractmethod
    def store(self, address: int, value: int) -> None: ...

    @abc.abstractmethod
    def reserve(self, tape: int, nbytes: int) -> int:
        """The address of the tape's memory, which keeps its contents and holds at least so many bytes."""

    def run(self, instructions: dict[int, Instruction], position: int = 0) -> None:
        registers = self._registers
        while True:
            _, op, operands = instructions[position]
            position += 2 + len(operands)
            match op, operands:
                case Op.STOP, _:
                    return
                case Op.CALL, [kernel, *pairs]:
                    offsets = zip(pairs[::2], pairs[1::2], strict=True)
                    self.call(kernel, [registers[base] + offset for base, offset in offsets])
                case Op.ADD, [target, a, b, number]:
                    registers[target] = registers[a] + registers[b] + number
                case Op.JUMP_IF, [a, b, target] if registers[a] == registers[b]:
                    position = target
                case Op.LOAD | Op.LOAD_FLAG, [target, base, offset]:
                    registers[target] = self.load(registers[base] + offset, int64 if op is Op.LOAD else bool_)
                case Op.STORE, [source, base, offset]:
                    self.store(registers[base] + offset, registers[source])
                case Op.RESERVE, [target, base, offset, used, nbytes]:
                    memory = self.reserve(registers[base] + offset, registers[used] + nbytes)
                    registers[target] = memory + registers[used]
                case Op.FORK, entries:
                    for entry in entries:
                        self.run(instructions, entry)
