"""A plan made executable: its kernels loaded, its steps in a table, and an arena for each concurrent call."""

import numpy as np

from gradloom.backends.cpu import runtime
from gradloom.backends.cpu.assembler import Assembler
from gradloom.backends.cpu.callbacks import Arena
from gradloom.backends.cpu.target import Target, team
from gradloom.compiler import Plan
from gradloom.compiler.memory import aligned
from gradloom.core.memory import address
from gradloom.ir import Array
from gradloom.ir.types import check_fits, int64

# Tapes up to this size stay for the next call, which then needs neither Python nor fresh pages.
_MOST_KEPT_TAPE_BYTES = 2**25


class Program:
    """Call it with a tuple of the plan's inputs and fresh outputs. It is safe from several threads."""

    library, manner = "NumPy", "in one native call"

    def __init__(
        self, plan: Plan, slots: int, target: Target, threads: int, assembler: type[Assembler] = Assembler
    ) -> None:
        check_fits(plan.arena_bytes, "the compiled function's working memory")
        self.plan, self.slots, self.target, self.threads = plan, slots, target, threads
        self.code = code = assembler(plan, slots, target, threads)
        self.codes, self._constants = code.codes, tuple(code.constants)
        self._table = np.array(code.words, int64)
        self._table_address = address(self._table)
        self._run = runtime.entry_point()
        self._pool_size = threads if code.most_chunks > 1 else 1
        self._idle_arenas: list[Arena] = []

    @property
    def machine(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        return f"{self.target.cpu}, {8 * self.target.vector_bytes}-bit vectors, {threads}"

    def _new_arena(self) -> Arena:
        code = self.code
        arguments = runtime.REGISTERS_OFFSET + aligned(8 * code.registers)
        temporaries = arguments + aligned(8 * code.most_arguments)
        shared = temporaries + self.plan.arena_bytes
        arena = Arena(shared + code.shared_bytes)
        arena.words[runtime.FAILURE] = 0
        registers = arena.words[runtime.REGISTERS_OFFSET // 8 : arguments // 8]
        registers[:] = 0
        parts = {
            runtime.ARENA: 0,
            runtime.ARGUMENTS: arguments,
            runtime.TEMPORARIES: temporaries,
            runtime.SHARED: shared,
        }
        for register, offset in parts.items():
            registers[register] = arena.address + offset
        return arena

    def __call__(self, arrays: tuple[Array, ...]) -> None:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = self._new_arena()
        pool = runtime.pools[self._pool_size, team.number]
        self._run(self._table_address, arrays + self._constants, arena.address, pool)
        if arena.tapes and sum(tape.size for tape in arena.tapes.values()) > _MOST_KEPT_TAPE_BYTES:
            arena.drop_tapes()
        if failure := arena.words.item(runtime.FAILURE):
            if arena.raised is not None:
                raise arena.raised
            error, message = self.code.failures[arena.words[runtime.FAILED_STEP]][failure - 1]
            raise error(message.format(arena.words[runtime.FAILED_VALUE]))
        self._idle_arenas.append(arena)
