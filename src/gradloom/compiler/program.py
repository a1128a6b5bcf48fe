"""The lowered program: a table of instructions over registers, which every back end runs as it is."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gradloom.ir import Array
from gradloom.ir.formulas import SymbolValues, evaluate

# Registers are int64. These hold 0, the address of the temporaries, and that of the first tape's record.
# From FIRST_ARRAY on come the addresses of the inputs, of the fresh outputs and of the constants.
ZERO, TEMPORARIES, TAPES, FIRST_ARRAY = range(4)
# A tape is memory that grows with a loop's trips. Its record holds an address and a capacity in bytes.
TAPE_RECORD_BYTES = 16


class Op(enum.IntEnum):
    """An address is two operands: a register, and an offset in bytes."""

    STOP = 0
    CALL = 1  # kernel, *addresses: the last ones, from ZERO, are the values of its symbols
    ADD = 2  # target, a, b, number: the register `target` becomes the sum of two others and the number
    JUMP_IF = 3  # a, b, position: if two registers are equal, go on from that position in the table
    LOAD = 4  # target, address: of an int64
    LOAD_FLAG = 5  # target, address: of a bool
    STORE = 6  # source, address
    RESERVE = 7  # target, a tape's record, used, bytes: room for an item after the bytes in register `used`
    POLL = 8  # work: count this many element operations, and now and then let Python handle signals
    FORK = 9  # *positions: run from each up to a STOP, side by side


class Instruction(NamedTuple):
    position: int
    op: Op
    operands: list[int]

    def __str__(self) -> str:
        operands = list(map(str, self.operands))
        if self.op is Op.CALL:
            addresses = zip(operands[1::2], operands[2::2], strict=True)
            operands[1:] = [f"r{register}+{offset}" for register, offset in addresses]
        return " ".join([f"{self.position:4}", self.op.name, *operands])


@dataclass
class Program:
    """Plain data. Each instruction in `words` is its `Op`, its number of operands, and those.

    Kernels are known by their numbers alone, and a back end supplies the code for each. An operand that is
    an offset or a count may be a formula of the call's sizes, as may `arena_bytes`.
    """

    words: list[Any] = field(default_factory=list)
    registers: int = FIRST_ARRAY
    constants: list[Array] = field(default_factory=list)  # a back end passes them dense and row-major
    arena_bytes: Any = 0
    tapes: int = 0
    most_arguments: int = 0  # of a CALL
    most_parts: int = 0  # of a FORK
    resumption: int = 0  # where it goes on after its pause, if it has one

    def at_sizes(self, values: SymbolValues) -> "Program":
        words = [evaluate(word, values) for word in self.words]
        return replace(self, words=words, arena_bytes=evaluate(self.arena_bytes, values))

    def instructions(self) -> Iterator[Instruction]:
        position = 0
        while position < len(self.words):
            following = position + 2 + self.words[position + 1]
            yield Instruction(position, Op(self.words[position]), self.words[position + 2 : following])
            position = following

    def slots_used_on_resuming(self) -> set[int]:
        """The places, among a call's arrays, of those that it may reach after its pause."""
        registers: set[int] = set()
        for position, op, operands in self.instructions():
            if position >= self.resumption and op is Op.CALL:
                registers.update(operands[1::2])
            elif position >= self.resumption and op in (Op.ADD, Op.LOAD, Op.LOAD_FLAG):
                registers.add(operands[1])
        return {register - FIRST_ARRAY for register in registers}

    def __str__(self) -> str:
        return "\n".join(map(str, self.instructions()))
