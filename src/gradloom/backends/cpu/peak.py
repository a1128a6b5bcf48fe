"""Measuring the most that this processor can compute."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gradloom.backends.cpu import linker
from gradloom.backends.cpu.target import Target
from gradloom.codegen import Builder, Expr, Pointer
from gradloom.core.memory import address
from gradloom.ir.types import float32

_PEAK_TRIPS, _PEAK_TRIES = 2_000_000, 9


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
    library = linker.load(builder.source(), target, ["spin"])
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
