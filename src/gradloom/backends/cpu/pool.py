"""The thread pool, written in the kernel language so that it needs neither C nor the GIL.

A job is a kernel and a number of chunks. Each thread gets an even share, which keeps its data in its own
cache from one kernel to the next, and then helps with the shares of the others. So a job finishes even
if a worker never wakes. Results belong to chunks, never to threads, so they do not depend on who ran what.

A pool may borrow the threads of another library's OpenMP, since two pools would spin against each other.
"""

import ctypes
import os
from collections.abc import Iterator
from typing import Any

from gradloom.backends.cpu.target import OpenMP
from gradloom.codegen import Builder, Expr, Index, Pointer
from gradloom.ir.types import int32, int64

SCRATCH_BYTES = 2**20  # private to each thread, for the length of one chunk

# The pool's state is int64 words. Those that different threads write are a cache line pair apart.
_LINE = 16
_THREADS, _OPENMP_PARALLEL, _OPENMP_NUMBER = range(3)
_TAKEN = _LINE
_JOB_NUMBER, _KERNEL, _ARGUMENTS = range(2 * _LINE, 2 * _LINE + 3)
_FINISHED = 3 * _LINE
_WORKERS = 4 * _LINE
# Each worker's own state. Its share holds the next chunk in the low half and the end in the high half.
_SHARE, _ASLEEP, _LOCK, _SCRATCH, _POOL, _NUMBER = range(6)

# About half a millisecond: longer than Python takes between steps, and waking costs a tenth of that.
_SPINS_BEFORE_SLEEP = 2**14
_SPINS_BETWEEN_YIELDS = 2**8
_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"

PYTHON_FUNCTIONS = ("PyThread_acquire_lock", "PyThread_release_lock")


def _worker_state(pool: Pointer, number: Index) -> Pointer:
    return pool + _WORKERS + number * _LINE


def _relax(builder: Builder, spins: Expr, triple: str) -> None:
    """Wait a moment. Yielding now and then lets a thread that has work use this core."""
    if triple.startswith("x86"):
        builder.call("void", "llvm.x86.sse2.pause")
    elif triple.startswith(("aarch64", "arm64")):
        builder.call("void", "llvm.aarch64.isb", builder.constant(15, int32))
    with builder.when((spins % _SPINS_BETWEEN_YIELDS).equals(_SPINS_BETWEEN_YIELDS - 1)):
        builder.call("i32", _YIELD)


def _spin_until(builder: Builder, triple: str) -> Iterator[tuple[Any, Expr]]:
    spins = builder.variable(0)
    with builder.loop() as loop:
        yield loop, spins.value
        _relax(builder, spins.value, triple)
        spins.value += 1


def _work(builder: Builder, pool: Pointer, number: Index, scratch: Pointer) -> None:
    """Run chunks until none is left, from this thread's share first."""
    threads, finished = (pool + _THREADS).load(), builder.variable(0)
    for step in builder.range(0, threads):
        share = _worker_state(pool, (builder.index(step) + number) % threads) + _SHARE
        with builder.loop() as loop:
            seen = share.atomic_load()
            chunk = seen & 0xFFFFFFFF
            loop.leave_if(chunk >= seen >> 32)
            with builder.when(share.compare_and_swap(seen, seen + 1)):
                # The job cannot end before this chunk does, so only now is it safe to read.
                builder.call("void", (pool + _KERNEL).follow(), (pool + _ARGUMENTS).follow(), chunk, scratch)
                finished.value += 1
    with builder.when(finished.value > 0):
        (pool + _FINISHED).atomic("add", finished.value)


def emit_worker(builder: Builder, triple: str) -> None:
    with builder.function("worker", Pointer) as (worker,):
        pool, last_job = (worker + _POOL).follow(), builder.variable(0)
        with builder.loop():
            for waiting, spins in _spin_until(builder, triple):
                waiting.leave_if((pool + _JOB_NUMBER).atomic_load().differs(last_job.value))
                with builder.when(spins >= _SPINS_BEFORE_SLEEP):
                    _sleep(builder, pool, worker, last_job.value)
            last_job.value = (pool + _JOB_NUMBER).atomic_load()
            _work(builder, pool, (worker + _NUMBER).load(), (worker + _SCRATCH).follow())


def emit_team_member(builder: Builder) -> None:
    with builder.function("team_member", Pointer) as (pool,):
        number = Expr(builder, builder.call("i32", (pool + _OPENMP_NUMBER).follow()), int32).astype(int64)
        _work(builder, pool, number, (_worker_state(pool, number) + _SCRATCH).follow())


def _sleep(builder: Builder, pool: Pointer, worker: Pointer, last_job: Expr) -> None:
    """Whoever clears the flag decides: if it is the caller, it also releases the lock once."""
    (worker + _ASLEEP).atomic("xchg", 1)
    stays_awake = builder.variable(0)
    with builder.when((pool + _JOB_NUMBER).atomic_load().differs(last_job)):
        stays_awake.value = (worker + _ASLEEP).atomic("xchg", 0)
    with builder.when(stays_awake.value.equals(0)):
        builder.call("i32", "PyThread_acquire_lock", (worker + _LOCK).follow(), builder.constant(1, int32))


def _run_job(builder: Builder, triple: str, pool: Pointer, chunks: Expr, scratch: Pointer) -> None:
    (pool + _JOB_NUMBER).atomic("add", 1)
    for number in builder.range(1, (pool + _THREADS).load()):
        worker = _worker_state(pool, number)
        asleep = (worker + _ASLEEP).atomic_load().equals(1)
        with builder.when(asleep), builder.when((worker + _ASLEEP).compare_and_swap(1, 0)):
            builder.call("void", "PyThread_release_lock", (worker + _LOCK).follow())
    _work(builder, pool, 0, scratch)
    for waiting, _ in _spin_until(builder, triple):
        waiting.leave_if((pool + _FINISHED).atomic_load().equals(chunks))


def emit_launch(
    builder: Builder,
    triple: str,
    pool: Pointer,
    kernel: Pointer,
    arguments: Pointer,
    chunks: Expr,
    scratch: Pointer,
) -> None:
    """Run all chunks of a kernel: on the pool if there are several and it is free, else on this thread."""
    threads, alone = (pool + _THREADS).load(), builder.variable(chunks)
    with builder.when((chunks > 1) & (threads > 1)), builder.when((pool + _TAKEN).compare_and_swap(0, 1)):
        alone.value = builder.constant(0, int64)
        (pool + _KERNEL).point_at(kernel)
        (pool + _ARGUMENTS).point_at(arguments)
        (pool + _FINISHED).store(0)
        for number in builder.range(0, threads):
            start, end = ((chunks * n + threads - 1) // threads for n in (number, number + 1))
            (_worker_state(pool, number) + _SHARE).atomic("xchg", end << 32 | start)
        parallel = pool + _OPENMP_PARALLEL
        with builder.when(parallel.load().equals(0)):
            _run_job(builder, triple, pool, chunks, scratch)
        with builder.when(parallel.load().differs(0)):
            (_worker_state(pool, 0) + _SCRATCH).point_at(scratch)
            size, no_flags = threads.astype(int32), builder.constant(0, int32)
            builder.call("void", parallel.follow(), builder.symbol("team_member"), pool, size, no_flags)
        (pool + _TAKEN).atomic("xchg", 0)
    for chunk in builder.range(0, alone.value):
        builder.call("void", kernel, arguments, builder.index(chunk), scratch)


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _allocate_for_good(nbytes: int) -> int:
    """Zeroed, aligned and never freed: workers may still be spinning on it while Python shuts down."""
    address = _python_function("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)(
        nbytes + 128, 1
    )
    if not address:
        raise MemoryError("no memory is left for the thread pool")
    return int(address + -address % 128)


def start_pool(threads: int, workers: int | OpenMP) -> int:
    """The state's address. Given that of the `worker` function, it starts all threads but the caller's."""
    word = ctypes.c_size_t
    size = _WORKERS + threads * _LINE
    pool = _allocate_for_good(8 * size)
    state = (ctypes.c_uint64 * size).from_address(pool)
    state[_THREADS] = threads
    if isinstance(workers, OpenMP):
        state[_OPENMP_PARALLEL], state[_OPENMP_NUMBER] = workers
    for number in range(1, threads):
        worker = _WORKERS + number * _LINE
        state[worker + _SCRATCH] = _allocate_for_good(SCRATCH_BYTES)
        if isinstance(workers, OpenMP):
            continue
        lock = _python_function("PyThread_allocate_lock", word)()
        _python_function("PyThread_acquire_lock", ctypes.c_int, word, ctypes.c_int)(lock, 1)
        state[worker + _LOCK], state[worker + _POOL], state[worker + _NUMBER] = lock, pool, number
        # If the system refuses the thread, the others take its share.
        _python_function("PyThread_start_new_thread", ctypes.c_ulong, word, word)(workers, pool + 8 * worker)
    return pool
