"""A program joined to its kernels' addresses, ready for the runtime."""

import functools
import weakref
from collections.abc import Sequence

import numpy as np

from gradloom.backends.cpu import callbacks, runtime, status, workspaces
from gradloom.backends.cpu.target import this_thread
from gradloom.backends.interface import Callee, Routine
from gradloom.compiler import Program
from gradloom.compiler.arena import aligned
from gradloom.core.memory import address
from gradloom.ir import Array, types
from gradloom.ir.types import check_fits, int64


class CpuExecutable:
    def __init__(self, program: Program, callees: Sequence[Callee], threads: int) -> None:
        check_fits(program.arena_bytes, "the compiled function's working memory")
        self.callees, self._tapes = callees, program.tapes
        self._constants = tuple(np.asarray(array, order="C") for array in program.constants)
        self._callbacks: list[object] = []  # the table holds only their addresses
        phases = [self._phases(callee) for callee in callees]
        self._phase_lists = [np.array([*own, (0, 0)], int64) for own in phases]
        self._kernels = np.array(list(map(address, self._phase_lists)), int64)
        self._words = np.array(program.words, int64)
        is_parallel = program.most_parts > 0 or any(chunks > 1 for own in phases for _, chunks in own)
        self._pool_size = threads if is_parallel else 1

        shared = max((x.code.shared_bytes for x in callees if isinstance(x, Routine)), default=0)
        areas = runtime.REGISTERS_OFFSET + aligned(8 * program.registers)
        arguments = aligned(8 * (3 + program.most_arguments))
        area = arguments + aligned(shared)
        temporaries = areas + (1 + program.most_parts) * area
        self._nbytes = temporaries + program.arena_bytes
        addresses = address(self._words), address(self._kernels), 0
        self._header = np.array([*addresses, areas, area, arguments, temporaries], int64)
        self._header_address, self._run = address(self._header), runtime.entry_point()
        weakref.finalize(self, workspaces.release, self._nbytes).atexit = False

    def _phases(self, callee: Callee) -> list[tuple[int, int]]:
        if isinstance(callee, Routine):
            chunks = [count for _, count in callee.code.steps]
            return list(zip(callee.loaded.addresses, chunks, strict=True))
        self._callbacks.append(functools.partial(callbacks.evaluate, callee))
        return [(id(self._callbacks[-1]), 0)]

    def __call__(self, arrays: tuple[Array, ...]) -> None:
        workspace = workspaces.take(self._nbytes, self._tapes)
        if self._tapes:
            # The rest of the program needs memory too, and the system kills a process that overdraws it.
            workspace.words[status.TAPE_LIMIT] = types.machine_memory() // 2
        pool = runtime.pools[self._pool_size, this_thread.number]
        self._run(self._header_address, arrays + self._constants, workspace.address, pool)
        if workspace.words.item(status.FAILURE):
            error = self._failure(*workspace.words[:3].tolist())
            del workspace  # or the traceback would keep it
            raise error
        if self._tapes:
            workspace.trim_tapes()
        workspaces.idle.append(workspace)

    def _failure(self, number: int, value: int, kernel: int) -> Exception:
        if number == status.TAPE_FULL:
            return MemoryError(
                f"after {value:,} trips, the gradient of a while_loop needs more memory than this machine "
                "can spare; bound the loop with max_steps, or use smaller shapes"
            )
        routine = self.callees[kernel]
        assert isinstance(routine, Routine)
        error, message = routine.code.failures[number - 1]
        return error(message.format(value))

    def timed(self, arrays: tuple[Array, ...]) -> Array:
        """Run it, and give the nanoseconds of each CALL at its position, and its count in the next word.

        No other call may be under way.
        """
        tallies = np.zeros_like(self._words)
        self._header[runtime.TALLIES] = address(tallies)
        try:
            self(arrays)
        finally:
            self._header[runtime.TALLIES] = 0
        return tallies
