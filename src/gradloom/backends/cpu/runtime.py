"""The native entry point: it releases the GIL and runs a program's table of instructions on the pool.

A table is int64 words: each instruction's code, then its operands. It runs on a machine whose registers lie
in the call's arena. An address is two operands, a register and a byte offset.
"""

import ctypes
import enum
import functools
import os
from collections.abc import Callable, Iterable

from gradloom.backends.cpu import llvm, pool
from gradloom.backends.cpu.target import host_target
from gradloom.codegen import Builder, Expr, Pointer
from gradloom.codegen.expr import llvm_type
from gradloom.core.memory import DATA_POINTER_OFFSET
from gradloom.ir import Array, DType
from gradloom.ir.types import int32, int64, uint8

# An arena starts with its status (the failure's code, its value, its instruction) and the caller's scratch.
# The registers follow.
FAILURE, FAILED_VALUE, FAILED_STEP = range(3)
SCRATCH_OFFSET = 128
REGISTERS_OFFSET = SCRATCH_OFFSET + pool.SCRATCH_BYTES
# Registers that hold 0, the parts of the arena, what all threads of a call need, and the data of each array.
ZERO, ARENA, ARGUMENTS, TEMPORARIES, SHARED, _TABLE, _WORKERS, _THREAD_STATE, FIRST_ARRAY = range(9)

# Taking the GIL can mean a wait, so signals are checked ten times a second. Even the clock is read sparingly.
WORK_BETWEEN_CLOCKS = 2**20
_CLOCK_TYPE, _TICKS_BETWEEN_CHECKS = (int32, 100) if os.name == "nt" else (int64, 100_000)
_SIGNAL_RAISED = -2


class Op(enum.IntEnum):
    STOP = 0
    CALL = 1  # a kernel's address, its number of chunks, its number of arguments, and their addresses
    ADD = 2  # a register becomes the sum of two others and a number
    JUMP_IF = 3  # if two registers are equal, go on from a place in the table
    LOAD = 4  # a register becomes the int64 at an address
    LOAD_FLAG = 5  # or the bool there
    STORE = 6  # a register goes to an address
    POLL = 7  # count this much work, and now and then let Python handle signals


def source(triple: str) -> str:
    builder = Builder()
    pool.emit_worker(builder, triple)
    walk = Pointer(builder, "@walk", int64)
    with builder.function("walk", Pointer, Expr, Pointer, Pointer) as (status, start, arguments, scratch):
        _Machine(builder, triple, status, arguments, scratch).walk(start)
    # A kernel. It takes, for each chunk, a place in the table and room for the arguments of its calls.
    with builder.function("walk_part", Pointer, Expr, Pointer) as (arguments, chunk, scratch):
        own = arguments + 2 + 2 * chunk
        builder.call("void", walk, arguments.follow(), own.load(), (own + 1).follow(), scratch)
    with builder.function("run", Pointer, Pointer, Pointer, Pointer) as (table, arrays, status, workers):
        registers, scratch = status + REGISTERS_OFFSET // 8, status + SCRATCH_OFFSET // 8
        for slot in builder.range(0, (arrays + object.__basicsize__ // 8).load()):
            array = (arrays + tuple.__basicsize__ // 8 + slot).follow()
            (registers + FIRST_ARRAY + slot).store((array + DATA_POINTER_OFFSET // 8).load())
        thread_state = Pointer(builder, builder.call("ptr", "PyEval_SaveThread"), int64)
        for register, pointer in ((_TABLE, table), (_WORKERS, workers), (_THREAD_STATE, thread_state)):
            (registers + register).point_at(pointer)
        builder.call("void", walk, status, builder.constant(0), (registers + ARGUMENTS).follow(), scratch)
        builder.call("void", "PyEval_RestoreThread", thread_state)
    return builder.source()


class _Machine:
    """One thread's walk through a table, up to a stop or a failure."""

    def __init__(
        self, builder: Builder, triple: str, status: Pointer, arguments: Pointer, scratch: Pointer
    ) -> None:
        self.builder, self.triple = builder, triple
        self.status, self.arguments, self.scratch = status, arguments, scratch
        self.registers = status + REGISTERS_OFFSET // 8
        self.cursor, self.work, self.checked_at = (builder.variable(0) for _ in range(3))

    def walk(self, start: Expr) -> None:
        builder, table = self.builder, (self.registers + _TABLE).follow()
        self.cursor.value = start
        with builder.loop() as loop:
            instruction = table + self.cursor.value
            op = instruction.load()
            loop.leave_if(op.equals(Op.STOP) | self._has_failed())
            for known in list(Op)[1:]:
                with builder.when(op.equals(known)):
                    self.cursor.value = getattr(self, f"_{known.name.lower()}")(instruction + 1)

    def _has_failed(self) -> Expr:
        return (self.status + FAILURE).atomic_load().differs(0)

    def _register(self, operand: Pointer) -> Pointer:
        return self.registers + operand.load()

    def _address(self, operands: Pointer) -> Pointer:
        return self._register(operands).follow(uint8) + (operands + 1).load()

    # Each instruction takes its operands, and gives the place of the next.

    def _call(self, operands: Pointer) -> Expr:
        kernel, chunks, count = operands.follow(), (operands + 1).load(), (operands + 2).load()
        for position in self.builder.range(0, count):
            (self.arguments + position).point_at(self._address(operands + 3 + position * 2))
        workers = (self.registers + _WORKERS).follow()
        pool.emit_launch(self.builder, self.triple, workers, kernel, self.arguments, chunks, self.scratch)
        with self.builder.when(self._has_failed()):
            (self.status + FAILED_STEP).store(self.cursor.value)
        return self.cursor.value + 4 + count * 2

    def _add(self, operands: Pointer) -> Expr:
        first, second = (self._register(operands + place).load() for place in (1, 2))
        self._register(operands).store(first + second + (operands + 3).load())
        return self.cursor.value + 5

    def _jump_if(self, operands: Pointer) -> Expr:
        equal = self._register(operands).load().equals(self._register(operands + 1).load())
        return equal.select((operands + 2).load(), self.cursor.value + 4)

    def _load(self, operands: Pointer, dtype: DType = int64) -> Expr:
        self._register(operands).store(self._address(operands + 1).of(dtype).load().astype(int64))
        return self.cursor.value + 4

    def _load_flag(self, operands: Pointer) -> Expr:
        return self._load(operands, uint8)

    def _store(self, operands: Pointer) -> Expr:
        self._address(operands + 1).of(int64).store(self._register(operands).load())
        return self.cursor.value + 4

    def _poll(self, operands: Pointer) -> Expr:
        builder = self.builder
        self.work.value += operands.load()
        is_caller = self.scratch.equals(
            self.status + SCRATCH_OFFSET // 8
        )  # the others are not Python's threads
        with builder.when(is_caller & (self.work.value >= WORK_BETWEEN_CLOCKS)):
            now = Expr(builder, builder.call(llvm_type(_CLOCK_TYPE), "clock"), _CLOCK_TYPE).astype(int64)
            self.work.value = builder.constant(0)
            self.checked_at.value = self.checked_at.value.equals(0).select(now, self.checked_at.value)
            with builder.when(abs(now - self.checked_at.value) >= _TICKS_BETWEEN_CHECKS):
                self.checked_at.value = now
                builder.call("void", "PyEval_RestoreThread", (self.registers + _THREAD_STATE).follow())
                raised = Expr(builder, builder.call("i32", "PyErr_CheckSignals"), int32)
                builder.call("ptr", "PyEval_SaveThread")
                with builder.when(raised.differs(0)):  # ctypes raises the pending exception on return
                    (self.status + FAILURE).store(_SIGNAL_RAISED)
        return self.cursor.value + 2


def _python_addresses(names: Iterable[str]) -> dict[str, int]:
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names}


@functools.cache
def _library() -> llvm.Library:
    imports = _python_addresses(
        ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", *pool.PYTHON_FUNCTIONS)
    )
    library = llvm.load(source(host_target().triple), host_target(), ["run", "worker", "walk_part"], imports)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # workers run this code until the process ends
    return library


@functools.cache
def entry_point() -> Callable[[int, tuple[Array, ...], int, int], None]:
    """`run(table address, arrays, arena address, pool address)`."""
    return ctypes.PYFUNCTYPE(None, ctypes.c_size_t, ctypes.py_object, ctypes.c_size_t, ctypes.c_size_t)(
        _library().addresses[0]
    )


def part_kernel() -> int:
    """The address of the kernel whose chunks each walk their own stretch of the table."""
    return _library().addresses[2]


class _Pools(dict[tuple[int, int], int]):
    """Pool addresses by thread count and team. A pool starts when it is first needed."""

    def __missing__(self, size_and_team: tuple[int, int]) -> int:
        with llvm.lock:
            if size_and_team not in self:
                self[size_and_team] = pool.start_pool(size_and_team[0], _library().addresses[1])
            return self[size_and_team]


pools = _Pools()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pools.clear)  # threads do not survive a fork
