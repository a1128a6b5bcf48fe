"""A program joined to its kernels' addresses, ready for the runtime."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradloom.backends.cpu import callbacks, runtime, status, workspaces
from gradloom.backends.cpu.target import this_thread
from gradloom.backends.cpu.workspaces import Workspace
from gradloom.backends.interface import Callee, Routine
from gradloom.compiler import Program
from gradloom.compiler.arena import aligned
from gradloom.core.memory import address
from gradloom.ir import Array, types
from gradloom.ir.formulas import Formula, Template, evaluator, fill_fields
from gradloom.ir.types import check_fits, int64

_MOST_KEPT_TABLES = 32


class _Tables(NamedTuple):
    """What the runtime reads, for one value of each symbol."""

    address: int  # of the header
    header: Array
    words: Array
    others: list[Array]  # the header holds only their addresses
    nbytes: int  # of workspace
    pool_size: int


class CpuExecutable:
    def __init__(self, program: Program, callees: Sequence[Callee], threads: int) -> None:
        self.callees, self.program, self._tapes, self._threads = callees, program, program.tapes, threads
        self._constants = tuple(np.asarray(array, order="C") for array in program.constants)
        self._callbacks: list[object] = []  # the table holds only their addresses
        phases = [[number for phase in (*self._phases(x), (0, 0)) for number in phase] for x in callees]
        self._phase_starts = 8 * np.cumsum([0, *map(len, phases)], dtype=int64)
        shared = [x.code.shared_bytes for x in callees if isinstance(x, Routine)]
        self._words, self._phase_words = Template(program.words), Template(itertools.chain(*phases))
        self._memory = evaluator([program.arena_bytes, 0, *shared])
        self._tables: dict[tuple[int, ...], _Tables] = {}
        self._most_bytes, self._run = [0], runtime.entry_point()
        weakref.finalize(self, lambda most: workspaces.release(*most), self._most_bytes).atexit = False

    def _tables_for(self, sizes: tuple[int, ...]) -> _Tables:
        program, (arena, *shared) = self.program, self._memory(sizes)
        check_fits(arena, "the compiled function's working memory")
        words, phases = self._words.filled(sizes), self._phase_words.filled(sizes)
        kernels = self._phase_starts + address(phases)
        is_parallel = program.most_parts > 0 or phases[1::2].max(initial=0) > 1
        areas = runtime.REGISTERS_OFFSET + aligned(8 * program.registers)
        arguments = aligned(8 * (3 + program.most_arguments))
        area = arguments + aligned(max(shared))
        temporaries = areas + (1 + program.most_parts) * area
        header = np.array([address(words), address(kernels), 0, areas, area, arguments, temporaries], int64)
        nbytes, pool_size = temporaries + arena, self._threads if is_parallel else 1
        self._most_bytes[0] = max(self._most_bytes[0], nbytes)
        if len(self._tables) >= _MOST_KEPT_TABLES:
            self._tables.clear()
        tables = _Tables(address(header), header, words, [phases, kernels], nbytes, pool_size)
        return self._tables.setdefault(sizes, tables)

    def _phases(self, callee: Callee) -> list[tuple[int, Formula]]:
        if isinstance(callee, Routine):
            chunks = [count for _, count in callee.code.steps]
            return list(zip(callee.loaded.addresses, chunks, strict=True))
        self._callbacks.append(functools.partial(callbacks.evaluate, callee))
        return [(id(self._callbacks[-1]), 0)]

    def __call__(self, arrays: tuple[Array, ...], sizes: tuple[int, ...] = ()) -> None:
        workspace = self.run(arrays, sizes)
        if self._tapes:
            workspace.trim_tapes()
        workspaces.idle.append(workspace)

    def run(
        self, arrays: tuple[Array, ...], sizes: tuple[int, ...], paused: Workspace | None = None
    ) -> Workspace:
        """Up to its end or its pause, or on from where it has `paused`. The caller keeps the workspace."""
        tables = self._tables.get(sizes) or self._tables_for(sizes)
        workspace = paused or workspaces.take(tables.nbytes, self._tapes)
        if self._tapes:
            # The rest of the program needs memory too, and the system kills a process that overdraws it.
            workspace.words[status.TAPE_LIMIT] = types.machine_memory() // 2
        pool = runtime.pools[tables.pool_size, this_thread.owner]
        start = 0 if paused is None else self.program.resumption
        self._run(tables.address, arrays + self._constants, workspace.address, pool, start)
        if workspace.words.item(status.FAILURE):
            error = self._failure(sizes, *workspace.words[:3].tolist())
            del workspace  # or the traceback would keep it
            raise error
        return workspace

    def _failure(self, sizes: tuple[int, ...], number: int, value: int, kernel: int) -> Exception:
        if number == status.TAPE_FULL:
            return MemoryError(
                f"after {value:,} trips, the gradient of a while_loop needs more memory than this machine "
                "can spare; bound the loop with max_steps, or use smaller shapes"
            )
        routine = self.callees[kernel]
        assert isinstance(routine, Routine)
        error, message = routine.code.failures[number - 1]
        return error(fill_fields(message, sizes).format(value))

    def timed(self, arrays: tuple[Array, ...], sizes: tuple[int, ...] = ()) -> Array:
        """Run it, and give the nanoseconds of each CALL at its position, and its count in the next word.

        No other call may be under way.
        """
        tables = self._tables_for(sizes)
        tallies = np.zeros_like(tables.words)
        tables.header[runtime.TALLIES] = address(tallies)
        try:
            self(arrays, sizes)
        finally:
            tables.header[runtime.TALLIES] = 0
        return tallies
