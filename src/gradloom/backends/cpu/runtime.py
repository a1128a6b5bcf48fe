"""The native entry point: it releases the GIL and runs a program's instructions, with the pool's help."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradloom.backends import llvm
from gradloom.backends.cpu import linker, pool, status
from gradloom.backends.cpu.status import FAILURE, STATUS_BYTES, has_failed
from gradloom.backends.cpu.target import OpenMP, host_target
from gradloom.codegen import Builder, Expr, Pointer
from gradloom.codegen.expr import llvm_type
from gradloom.compiler import Op
from gradloom.compiler.program import FIRST_ARRAY, TAPES, TEMPORARIES, ZERO
from gradloom.core.memory import DATA_POINTER_OFFSET
from gradloom.ir import Array, DType
from gradloom.ir.types import int32, int64, uint8

# A workspace holds the status, the caller's scratch, the registers, an area for each thread that walks the
# table, and the temporaries. An area has room for a call's arguments, then the memory that its phases share.
REGISTERS_OFFSET = STATUS_BYTES + pool.SCRATCH_BYTES
# An executable's header holds three addresses: of the program's words; of a list that has, for each kernel,
# the address of its phases; and of tallies to time each CALL in, if any. Then come places in the workspace.
# A phase is a function and its number of chunks, or a Python callable and 0. A null function ends them.
WORDS, KERNELS, TALLIES, AREAS_OFFSET, AREA_BYTES, ARGUMENTS_BYTES, TEMPORARIES_OFFSET = range(7)

_CLOCK_TYPE, _TICKS_BETWEEN_CHECKS = (int32, 100) if os.name == "nt" else (int64, 100_000)
# Windows' C library has `timespec_get` only as an inline function of its header, which calls this one.
_TIMESPEC_GET, _TIME_UTC = "_timespec64_get" if os.name == "nt" else "timespec_get", 1
_FIRST_TAPE_BYTES = 2**16
_PYTHON_FUNCTIONS = (
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", "PyMem_RawRealloc"),
    *("PyLong_FromVoidPtr", "PyObject_CallOneArg", "Py_DecRef", *pool.PYTHON_FUNCTIONS),
)


def source(triple: str) -> str:
    builder = Builder()
    pool.emit_worker(builder, triple)
    pool.emit_team_member(builder)
    _emit_grow_tape(builder)
    _emit_check_signals(builder)
    with builder.function("walk", Pointer, Expr, Pointer, Pointer) as (state, start, area, scratch):
        _Machine(builder, triple, state, area, scratch).walk(start)
    # A kernel, whose chunks are the parts of a FORK. Its third argument points at their positions.
    with builder.function("walk_part", Pointer, Expr, Pointer) as (arguments, chunk, scratch):
        state, positions = arguments.follow(), (arguments + 2).follow()
        area = _area(state, chunk + 1)
        builder.call("void", builder.symbol("walk"), state, (positions + chunk).load(), area, scratch)
    _emit_run(builder)
    return builder.source()


def _header(state: Pointer, word: int) -> Pointer:
    return (state + status.HEADER).follow() + word


def _area(state: Pointer, number: Expr | int) -> Pointer:
    offset = _header(state, AREAS_OFFSET).load() + _header(state, AREA_BYTES).load() * number
    return (state.of(uint8) + offset).of(int64)


def _emit_run(builder: Builder) -> None:
    with builder.function("run", *[Pointer] * 4, Expr) as (header, arrays, state, workers, start):
        thread_state = Pointer(builder, builder.call("ptr", "PyEval_SaveThread"), int64)
        fixed = {status.HEADER: header, status.POOL: workers, status.THREAD_STATE: thread_state}
        fixed |= {
            status.GROW_TAPE: builder.symbol("grow_tape"),
            status.CHECK_SIGNALS: builder.symbol("check_signals"),
        }
        for word, pointer in fixed.items():
            (state + word).point_at(pointer)
        for word in (FAILURE, status.WORK, status.CHECKED_AT):
            (state + word).store(0)
        registers = state + REGISTERS_OFFSET // 8
        (registers + ZERO).store(0)
        (registers + TEMPORARIES).point_at(state.of(uint8) + (header + TEMPORARIES_OFFSET).load())
        (registers + TAPES).store((state + status.TAPE_RECORDS).load())
        for slot in builder.range(0, (arrays + object.__basicsize__ // 8).load()):
            array = (arrays + tuple.__basicsize__ // 8 + slot).follow()
            (registers + FIRST_ARRAY + slot).store((array + DATA_POINTER_OFFSET // 8).load())
        scratch = state + STATUS_BYTES // 8
        builder.call("void", builder.symbol("walk"), state, start, _area(state, 0), scratch)
        builder.call("void", "PyEval_RestoreThread", thread_state)


@contextmanager
def _holding_the_gil(builder: Builder, state: Pointer) -> Iterator[None]:
    """On the calling thread. An exception that is raised meanwhile stays pending until `run` returns."""
    builder.call("void", "PyEval_RestoreThread", (state + status.THREAD_STATE).follow())
    yield
    builder.call("ptr", "PyEval_SaveThread")


def _emit_grow_tape(builder: Builder) -> None:
    with builder.function("grow_tape", Pointer, Pointer, Expr, Expr) as (state, record, used, nbytes):
        capacity = (2 * used + nbytes).at_least(_FIRST_TAPE_BYTES)
        memory = builder.variable(0)
        with builder.when(capacity <= (state + status.TAPE_LIMIT).load()):
            moved = builder.call("ptr", "PyMem_RawRealloc", record.follow(), capacity)
            memory.value = Pointer(builder, moved, uint8).address()
        with builder.when(memory.value.differs(0)):
            record.store(memory.value)
            (record + 1).store(capacity)
        with builder.when(memory.value.equals(0)):
            (state + FAILURE).store(status.TAPE_FULL)
            (state + status.FAILED_VALUE).store(used // nbytes)


def _emit_check_signals(builder: Builder) -> None:
    with builder.function("check_signals", Pointer) as (state,):
        now = Expr(builder, builder.call(llvm_type(_CLOCK_TYPE), "clock"), _CLOCK_TYPE).astype(int64)
        checked_at = state + status.CHECKED_AT
        checked_at.store(checked_at.load().equals(0).select(now, checked_at.load()))
        with builder.when(abs(now - checked_at.load()) >= _TICKS_BETWEEN_CHECKS):
            checked_at.store(now)
            with _holding_the_gil(builder, state):
                raised = Expr(builder, builder.call("i32", "PyErr_CheckSignals"), int32)
            with builder.when(raised.differs(0)):
                (state + FAILURE).store(status.PYTHON_RAISED)


class _Machine:
    """One thread's walk through a program, up to a STOP or a failure. It has a method for each `Op`."""

    def __init__(
        self, builder: Builder, triple: str, state: Pointer, area: Pointer, scratch: Pointer
    ) -> None:
        self.builder, self.triple, self.state = builder, triple, state
        self.arguments, self.scratch = area, scratch
        self.registers = state + REGISTERS_OFFSET // 8
        self.position, self.following = builder.variable(0), builder.variable(0)

    def walk(self, start: Expr) -> None:
        builder, words = self.builder, _header(self.state, WORDS).follow()
        self.arguments.point_at(self.state)
        (self.arguments + 1).point_at(self.arguments.of(uint8) + _header(self.state, ARGUMENTS_BYTES).load())
        self.position.value = start
        with builder.loop() as loop:
            instruction = words + self.position.value
            op, count = instruction.load(), (instruction + 1).load()
            loop.leave_if(op.equals(Op.STOP) | has_failed(self.state))
            self.following.value = self.position.value + 2 + count
            for known in list(Op)[1:]:
                with builder.when(op.equals(known)):
                    getattr(self, f"_{known.name.lower()}")(instruction + 2, count)
            self.position.value = self.following.value

    def _register(self, operand: Pointer) -> Pointer:
        return self.registers + operand.load()

    def _address(self, operands: Pointer, dtype: DType = int64) -> Pointer:
        return (self._register(operands).follow(uint8) + (operands + 1).load()).of(dtype)

    def _launch(self, function: Pointer, chunks: Expr) -> None:
        workers = (self.state + status.POOL).follow()
        pool.emit_launch(self.builder, self.triple, workers, function, self.arguments, chunks, self.scratch)

    def _call(self, operands: Pointer, count: Expr) -> None:
        builder, kernel = self.builder, operands.load()
        for place in builder.range(0, count >> 1):
            (self.arguments + 2 + place).point_at(self._address(operands + 1 + place * 2))
        phases, phase = (_header(self.state, KERNELS).follow() + kernel).follow(), builder.variable(0)
        with self._timed(), builder.loop() as loop:
            function, chunks = phases + phase.value, (phases + phase.value + 1).load()
            loop.leave_if(function.load().equals(0))
            with builder.when(chunks > 0):
                self._launch(function.follow(), chunks)
            with builder.when(chunks.equals(0)):
                self._call_back(function.follow())
            phase.value += 2
        with builder.when(has_failed(self.state)):
            (self.state + status.FAILED_KERNEL).store(kernel)

    def _call_back(self, function: Pointer) -> None:
        """It has failed unless it returns an object, whenever and wherever in it an interrupt arrives."""
        builder, result = self.builder, self.builder.variable(0)
        with _holding_the_gil(builder, self.state):
            argument = Pointer(builder, builder.call("ptr", "PyLong_FromVoidPtr", self.arguments + 2), int64)
            with builder.when(argument.address().differs(0)):
                returned = Pointer(
                    builder, builder.call("ptr", "PyObject_CallOneArg", function, argument), int64
                )
                result.value = returned.address()
                builder.call("void", "Py_DecRef", returned)
                builder.call("void", "Py_DecRef", argument)
        with builder.when(result.value.equals(0)):
            (self.state + FAILURE).store(status.PYTHON_RAISED)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Add the nanoseconds to the tally at the instruction's position, and 1 to the word after it."""
        builder, tallies = self.builder, _header(self.state, TALLIES)
        tally, is_timed = tallies.follow() + self.position.value, tallies.load().differs(0).unlikely()
        with builder.when(is_timed):
            tally.store(tally.load() - self._nanoseconds())
        yield
        with builder.when(is_timed):
            tally.store(tally.load() + self._nanoseconds())
            (tally + 1).store((tally + 1).load() + 1)

    def _nanoseconds(self) -> Expr:
        time = self.builder.local(16).of(int64)
        self.builder.call("i32", _TIMESPEC_GET, time, self.builder.constant(_TIME_UTC, int32))
        return time.load() * 10**9 + (time + 1).of(int32).load().astype(int64)

    def _add(self, operands: Pointer, _: Expr) -> None:
        first, second = (self._register(operands + place).load() for place in (1, 2))
        self._register(operands).store(first + second + (operands + 3).load())

    def _jump_if(self, operands: Pointer, _: Expr) -> None:
        with self.builder.when(self._register(operands).load().equals(self._register(operands + 1).load())):
            self.following.value = (operands + 2).load()

    def _load(self, operands: Pointer, _: Expr) -> None:
        self._register(operands).store(self._address(operands + 1).load())

    def _load_flag(self, operands: Pointer, _: Expr) -> None:
        self._register(operands).store(self._address(operands + 1, uint8).load().astype(int64))

    def _store(self, operands: Pointer, _: Expr) -> None:
        self._address(operands + 1).store(self._register(operands).load())

    def _reserve(self, operands: Pointer, _: Expr) -> None:
        used, nbytes = self._register(operands + 3).load(), (operands + 4).load()
        item, _ = status.reserve(self.builder, self.state, self._address(operands + 1), used, nbytes)
        self._register(operands).store(item)

    def _poll(self, operands: Pointer, _: Expr) -> None:
        builder, counter = self.builder, self.state + status.WORK
        with builder.when(status.is_caller(self.state, self.scratch)):
            work = builder.variable(counter.load())
            status.count_work(builder, self.state, self.scratch, work, operands.load())
            counter.store(work.value)

    def _fork(self, operands: Pointer, count: Expr) -> None:
        (self.arguments + 2).point_at(operands)
        self._launch(self.builder.symbol("walk_part"), count)


@functools.cache
def _library() -> linker.Library:
    imports = {
        name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in _PYTHON_FUNCTIONS
    }
    library = linker.load(source(host_target().triple), host_target(), ["run", "worker"], imports)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # workers run this code until the process ends
    return library


@functools.cache
def entry_point() -> Callable[[int, tuple[Array, ...], int, int, int], None]:
    """`run(header, arrays, workspace, pool, position)`, with addresses. It raises what Python raised."""
    word = ctypes.c_size_t
    return ctypes.PYFUNCTYPE(None, word, ctypes.py_object, word, word, word)(_library().addresses[0])


@functools.cache
def start_loading() -> None:
    """Load LLVM and compile the runtime on a spare core, while the process's first function is traced."""

    def load() -> None:
        with contextlib.suppress(Exception), llvm.lock:  # the thread that needs it will meet the error too
            entry_point()

    threading.Thread(target=load, name="gradloom-compile").start()


class _Pools(dict[tuple[int, int | OpenMP], int]):
    """Pool addresses by thread count and owner. A pool starts when it is first needed."""

    def __missing__(self, key: tuple[int, int | OpenMP]) -> int:
        threads, owner = key
        with llvm.lock:
            if key not in self:
                self[key] = pool.start_pool(
                    threads, owner if isinstance(owner, OpenMP) else _library().addresses[1]
                )
            return self[key]


pools = _Pools()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pools.clear)  # threads do not survive a fork
