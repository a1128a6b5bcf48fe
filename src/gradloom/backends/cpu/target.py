"""The processor that code is generated for, and how many threads run it."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gradloom.ir import DType, cgroups

MOST_THREADS = 256


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    level2_bytes: int = 512 * 1024

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


# Instruction sets that GRADLOOM_CPU can limit code to: LLVM's name, and the features that imply the rest.
_X86_LEVELS = {
    "avx512": ("x86-64-v4", {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}, 64, 32),
    "avx2": ("x86-64-v3", {"avx2", "bmi2", "fma"}, 32, 16),
    "sse2": ("x86-64", {"sse2"}, 16, 16),
}


@functools.cache
def host_target(limit: str = "") -> Target:
    from llvmlite import binding  # slow to import, and eager programs never need it

    triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
    present = {name for name, on in features.items() if on}
    levels = {name: level for name, level in _X86_LEVELS.items() if level[1] <= present}
    if limit and limit not in levels:
        raise ValueError(f"GRADLOOM_CPU: expected one of {list(levels)} on this processor, got {limit!r}")
    if limit:
        cpu, _, vector_bytes, registers = levels[limit]
        return Target(triple, cpu, "", vector_bytes, registers, _level2_bytes())
    vector_bytes, registers = next(iter(levels.values()))[2:] if levels else (16, 32)
    return Target(
        triple, binding.get_host_cpu_name(), features.flatten(), vector_bytes, registers, _level2_bytes()
    )


def _level2_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        kibibytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip("K\n"))
        return min(max(kibibytes, 256), 1024) * 1024
    return Target.level2_bytes


def _checked_threads(name: str, count: int | str) -> int:
    if not str(count).strip().isdecimal() or not 1 <= int(count) <= MOST_THREADS:
        raise ValueError(f"{name}: expected a number of threads from 1 to {MOST_THREADS}, got {count!r}")
    return int(count)


class Defaults:
    """What new programs are built for. Each is read from the environment when first needed."""

    @functools.cached_property
    def target(self) -> Target:
        return host_target(os.environ.get("GRADLOOM_CPU", "").lower())

    @functools.cached_property
    def threads(self) -> int:
        wanted = os.environ.get("GRADLOOM_NUM_THREADS")
        return (
            _checked_threads("GRADLOOM_NUM_THREADS", wanted)
            if wanted
            else min(cgroups.available_cores(), MOST_THREADS)
        )


class OpenMP(NamedTuple):
    """Another library's threads: the addresses of its `GOMP_parallel` and `omp_get_thread_num`."""

    parallel: int
    thread_number: int


class _ThisThread(threading.local):
    threads = 0
    owner: int | OpenMP = 0


settings, this_thread = Defaults(), _ThisThread()


@contextlib.contextmanager
def own_threads(count: int, owner: int | OpenMP) -> Iterator[None]:
    """Let what this thread compiles and calls run on `count` threads, of a pool for that `owner` alone."""
    outer = this_thread.threads, this_thread.owner
    this_thread.threads, this_thread.owner = count, owner
    try:
        yield
    finally:
        this_thread.threads, this_thread.owner = outer


def get_num_threads() -> int:
    """How many threads compiled code runs on."""
    return this_thread.threads or settings.threads


def set_num_threads(count: int) -> None:
    """Run compiled code on `count` threads. Functions compile once more for the new count."""
    settings.threads = _checked_threads("set_num_threads", operator.index(count))
