"""The CPU's side of `interface.Backend`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradloom.backends.cpu import inlined, kernels, lapack, linker
from gradloom.backends.cpu.executable import CpuExecutable
from gradloom.backends.cpu.target import Target
from gradloom.backends.interface import Callee, Code
from gradloom.compiler import Kernel, Options, Program
from gradloom.compiler.arena import ALIGNMENT
from gradloom.core.errors import counted
from gradloom.core.memory import address
from gradloom.ir import Array, DType, Shape

_LEAST_ALIGNED_BYTES = 2**16


@dataclass(frozen=True)
class CpuBackend:
    target: Target
    threads: int

    @property
    def identity(self) -> str:
        return repr(self)

    @property
    def options(self) -> Options:
        return Options(self.threads, can_inline=kernels.is_native)

    @property
    def summary(self) -> tuple[str, str, str]:
        vectors = f"{8 * self.target.vector_bytes}-bit vectors"
        return (
            f"{self.target.cpu}, {vectors}, {counted(self.threads, 'thread')}",
            "in one native call",
            "NumPy",
        )

    def generate(self, kernel: Kernel) -> kernels.KernelCode | None:
        if kernel.inlined is not None:
            return inlined.generate(kernel, kernel.inlined, self.target)
        return kernels.generate(kernel, self.target, 1 if kernel.serial else self.threads)

    def translate(self, source: str) -> bytes:
        return linker.compile_object(source, self.target)

    def load(self, code: Code) -> linker.Library:
        return linker.Library(code.binary, [name for name, _ in code.steps], lapack.imports_of(code.binary))

    def empty(self, shape: Shape, dtype: DType) -> Array:
        if (nbytes := math.prod(shape) * dtype.itemsize) < _LEAST_ALIGNED_BYTES:
            return np.empty(shape, dtype)
        # NumPy's large arrays start 16 bytes into a cache line, so every vector would be stored across two.
        memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -address(memory) % ALIGNMENT)

    def link(self, program: Program, callees: Sequence[Callee]) -> CpuExecutable:
        return CpuExecutable(program, callees, self.threads)
