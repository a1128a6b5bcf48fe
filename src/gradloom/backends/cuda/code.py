"""A kernel as the steps that the GPU takes: launches of generated code, products and sorts."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradloom.backends.body import KernelBody
from gradloom.backends.loops import ceil_div, round_up
from gradloom.codegen import Builder, Expr, Pointer
from gradloom.compiler import Kernel
from gradloom.ir import DType, Value
from gradloom.ir.types import int32, int64, uint8, uint32

BLOCK_THREADS = 256
_ALIGNMENT = 256
# LLVM turns these into instructions. For others, such as llvm.sin, it would end the process.
_INSTRUCTIONS = re.compile(r"llvm\.(nvvm|fabs|floor|rint|sqrt|copysign|fmuladd|fpto[su]i)\.")


class GpuBuilder(Builder):
    _convention, _attributes = "ptx_kernel ", "nounwind"

    def call(self, result: str, function: str | Pointer, *arguments: Expr | Pointer) -> str:
        """NVIDIA's libdevice stands in for the C library."""
        assert isinstance(function, str)
        if not _INSTRUCTIONS.match(function):
            function = "__nv_" + re.sub(
                r"llvm\.(\w+)\.f(32|64)", lambda m: m[1] + "f" * (m[2] == "32"), function
            )
        return super().call(result, function, *arguments)

    def special(self, register: str) -> Expr:
        return (
            Expr(self, self.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}"), int32)
            .astype(uint32)
            .astype(int64)
        )


class Launch(NamedTuple):
    name: str
    blocks: int


class Matrices(NamedTuple):
    """A stack of them, in a value's memory or else at a byte offset in the shared memory."""

    place: Value | int
    is_turned: bool  # whether it lies row by row, which cuBLAS calls transposed
    pitch: int
    stride: int


class Product(NamedTuple):
    """`result = a @ b`, in the terms of cuBLAS. The result is never turned."""

    dtype: DType
    count: int  # type: ignore[assignment]
    rows: int
    columns: int
    depth: int
    a: Matrices
    b: Matrices
    result: Matrices


class Sort(NamedTuple):
    """The stable order of int64 keys. Both lie at byte offsets in the shared memory."""

    size: int
    keys: int
    order: int


class GpuCode(KernelBody):
    """Its functions take the status, the shared memory and the arguments.

    Threads never wait for each other or add atomically. So results repeat bit for bit, and a host can check
    a kernel by running its threads one after another.
    """

    builder: GpuBuilder

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, GpuBuilder())
        self.steps: list[Launch | Product | Sort] = []

    def __str__(self) -> str:
        names = {Product: "cuBLAS", Sort: "sort"}
        return ", ".join(
            f"{step.blocks}×{BLOCK_THREADS} threads" if isinstance(step, Launch) else names[type(step)]
            for step in self.steps
        )

    def reserve(self, count: int, dtype: DType) -> int:
        """The byte offset of room in the shared memory."""
        offset = self.shared_bytes
        self.shared_bytes += round_up(count * dtype.itemsize, _ALIGNMENT)
        return offset

    def reserved(self, offset: int, dtype: DType) -> Pointer:
        return (self.shared + offset).of(dtype)

    @contextmanager
    def threads(self, count: int) -> Iterator[Expr]:
        """Define the next function and launch it. The body gets the number of its thread."""
        builder, name = self.builder, f"phase{len(self.steps)}"
        self.steps.append(Launch(name, ceil_div(count, BLOCK_THREADS)))
        with builder.function(name, *[Pointer] * (2 + len(self.arguments))) as (status, shared, *pointers):
            builder.status, self.shared = status, shared.of(uint8)
            self._take_pointers(pointers)
            thread = builder.special("ctaid.x") * BLOCK_THREADS + builder.special("tid.x")
            with builder.when(thread < count):
                yield thread
