"""Timing each kernel of a program, and measuring the most that this processor can compute."""

import ctypes
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gradloom.backends.cpu import llvm
from gradloom.backends.cpu.assembler import Address, Assembler, Frame
from gradloom.backends.cpu.runtime import ZERO
from gradloom.backends.cpu.target import Target
from gradloom.codegen import Builder, Expr, Pointer
from gradloom.compiler import Kernel, Plan
from gradloom.core.memory import address
from gradloom.ir.types import float32, int32, int64

# Windows' C library has `timespec_get` only as an inline function of its header, which calls this one.
_TIMESPEC_GET = "_timespec64_get" if os.name == "nt" else "timespec_get"
_TIME_UTC = 1
_PEAK_TRIPS, _PEAK_TRIES = 2_000_000, 9


def _lap_source() -> str:
    """A kernel that adds the nanoseconds since its last call to one word, and 1 to the next."""
    builder = Builder()
    with builder.function("lap", Pointer, Expr, Pointer) as (arguments, _, scratch):
        last, tally = (arguments + 2).follow(), (arguments + 3).follow()
        builder.call("i32", _TIMESPEC_GET, scratch, builder.constant(_TIME_UTC, int32))
        now = scratch.load() * 10**9 + (scratch + 1).of(int32).load().astype(int64)
        tally.store(tally.load() + now - last.load())
        (tally + 1).store((tally + 1).load() + 1)
        last.store(now)
    return builder.source()


class TimingAssembler(Assembler):
    """Its program adds each kernel's nanoseconds and calls to that kernel's row of `tallies`.

    Of a loop's parts only the first is timed. `parts` has their number, for each kernel in such a loop.
    """

    def __init__(self, plan: Plan, slots: int, target: Target, threads: int) -> None:
        kernels = [kernel for part in plan.with_nested() for kernel in part.kernels if not kernel.plans]
        self.rows = {kernel: row for row, kernel in enumerate(kernels)}
        self.parts: dict[Kernel, int] = {}
        self._timed = True
        # After the kernels' tallies come the time of the last lap, and a spare tally.
        self._words = np.zeros((len(kernels) + 2, 2), int64)
        self.tallies, self._clock = self._words[:-2], llvm.load(_lap_source(), target, ["lap"])
        super().__init__(plan, slots, target, threads)

    def _lap(self, row: int) -> None:
        self._call(self._clock.addresses[0], 1, [Address(ZERO, address(self._words[n])) for n in (-2, row)])

    def _part(self, kernel: Kernel, part: int, frame: Frame) -> None:
        self.parts |= dict.fromkeys(kernel.plans[0].kernels, kernel.parts)
        self._timed = part == 0
        super()._part(kernel, part, frame)
        self._timed = True

    def _step(self, kernel: Kernel, frame: Frame) -> int:
        if kernel.plans or not self._timed:
            return super()._step(kernel, frame)
        self._lap(-1)
        work = super()._step(kernel, frame)
        self._lap(self.rows[kernel])
        return work


@functools.cache
def peak_flops(target: Target, threads: int) -> float:
    """Of float32 multiply-adds that touch no memory, on all threads at once."""
    builder, lanes = Builder(), target.lanes(float32)
    chains = min(target.registers - 4, 16)  # enough to hide each one's latency
    with builder.function("spin", Pointer) as (words,):
        memory = words.of(float32)
        factor, sums = memory.load(lanes), [builder.variable((memory + n).load(lanes)) for n in range(chains)]
        for _ in builder.range(0, _PEAK_TRIPS):
            for total in sums:
                total.value = total.value.multiply_add(factor, factor)
        memory.store(functools.reduce(Expr.__add__, (total.value for total in sums)))
    library = llvm.load(builder.source(), target, ["spin"])
    spin, scratch = (
        ctypes.CFUNCTYPE(None, ctypes.c_size_t)(library.addresses[0]),
        np.zeros((threads, 64), float32),
    )
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_PEAK_TRIES):
            started = time.perf_counter()
            list(pool.map(spin, map(address, scratch)))
            seconds.append(time.perf_counter() - started)
    return 2 * lanes * chains * _PEAK_TRIPS * threads / min(seconds)
