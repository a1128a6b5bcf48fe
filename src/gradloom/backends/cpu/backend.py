"""The CPU's side of `interface.Backend`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradloom.backends.cpu import inlined, kernels, linker
from gradloom.backends.cpu.executable import CpuExecutable
from gradloom.backends.cpu.target import Target
from gradloom.backends.interface import Callee, Code
from gradloom.compiler import Kernel, Options, Program
from gradloom.core.errors import counted
from gradloom.ir import Array, DType, Shape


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
        return linker.Library(code.binary, [name for name, _ in code.steps])

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def link(self, program: Program, callees: Sequence[Callee]) -> CpuExecutable:
        return CpuExecutable(program, callees, self.threads)
