"""A kernel as the steps that the GPU takes: launches of generated code, products and sorts."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gradloom.backends.body import KernelBody
from gradloom.codegen import Builder, Expr, Index, Pointer
from gradloom.codegen.loops import all_dims, indices_of, unravel
from gradloom.compiler import Kernel
from gradloom.ir import DType, Shape, Value
from gradloom.ir.formulas import SymbolValues, evaluate
from gradloom.ir.sizes import ceil_div, is_at_most, is_static, minimum, round_up
from gradloom.ir.types import int32, int64, uint8, uint32

BLOCK_THREADS = 256
# A card starts about one block a nanosecond, which is slower than a block of short threads runs.
_MOST_BLOCKS = 2048
SHARED = 1  # the shared memory's place among a function's arguments
_ALIGNMENT = 256
LARGEST_INT = 2**31 - 1
# LLVM turns these into instructions. For others, such as llvm.sin, it would end the process.
_INSTRUCTIONS = re.compile(r"llvm\.(nvvm|expect|fabs|floor|rint|sqrt|copysign|fmuladd|fpto[su]i)\.")


class GpuBuilder(Builder):
    _convention, _attributes = "ptx_kernel ", "nounwind"

    def call(self, result: str, function: str | Pointer, *arguments: Expr | Pointer) -> str:
        """NVIDIA's libdevice stands in for the C library."""
        assert isinstance(function, str)
        if not _INSTRUCTIONS.match(function):
            if intrinsic := re.fullmatch(r"llvm\.(\w+)\.f(32|64)", function):
                function = f"{intrinsic[1]}f" if intrinsic[2] == "32" else intrinsic[1]
            function = f"__nv_{function}"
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
    """A stack of them, at a byte offset from one of the addresses that a kernel's functions take."""

    argument: int
    offset: int
    is_transposed: bool  # as cuBLAS calls one that lies row by row
    pitch: int
    stride: int


class Gemm(NamedTuple):
    """`result = a @ b`, in the terms of cuBLAS. The result is never transposed, and never narrow."""

    dtype: str  # of the operands
    batch: int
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


def check_product_sizes(sizes: Iterable[int]) -> None:
    if max(sizes, default=0) > LARGEST_INT:
        raise ValueError(f"a product on 'cuda' takes sizes up to {LARGEST_INT:,}; use smaller batches")


def at_call(step: Any, sizes: SymbolValues) -> Any:
    """The step with a number for each formula."""

    def number(name: str, field: Any) -> Any:
        if isinstance(field, Matrices):
            return at_call(field, sizes)
        return evaluate(field, sizes) if isinstance(field, str) and name not in ("name", "dtype") else field

    return step._make(map(number, step._fields, step))


def read_step(step: Sequence[Any]) -> Launch | Gemm | Sort:
    """From an item of `GpuCode.steps`, which may have been through JSON."""
    kind, fields = step
    if kind == Gemm.__name__:
        return Gemm._make([*fields[:-3], *map(Matrices._make, fields[-3:])])
    return Launch._make(fields) if kind == Launch.__name__ else Sort._make(fields)


class GpuCode(KernelBody):
    """Its functions take the status, the shared memory, the arguments and the symbols' values.

    Threads never wait for each other or add atomically. So results repeat bit for bit, and a host can check
    a kernel by running its threads one after another.
    """

    builder: GpuBuilder

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, GpuBuilder())

    def __str__(self) -> str:
        names = {Gemm: "cuBLAS", Sort: "sort"}
        return ", ".join(
            f"{step.blocks if is_static(step.blocks) else 'n'}×{BLOCK_THREADS} threads"
            if isinstance(step, Launch)
            else names[type(step)]
            for step in map(read_step, self.steps)
        )

    def add_step(self, step: Launch | Gemm | Sort) -> None:
        self.steps.append((type(step).__name__, step))

    def locate(self, place: Value | int) -> tuple[int, int]:
        """The argument and the offset of a value's memory, or of a byte offset in the shared memory."""
        return (2 + self._in_memory.index(place), 0) if isinstance(place, Value) else (SHARED, place)

    def parallel(self, shape: Shape, work: int = 1) -> Iterator[tuple[Index, ...]]:
        if 0 not in shape:
            with self.threads(math.prod(shape)) as thread:
                yield indices_of(unravel(thread, all_dims(shape)), len(shape))

    def reserve(self, count: int, dtype: DType) -> int:
        """The byte offset of room in the shared memory."""
        offset = self.shared_bytes
        self.shared_bytes += round_up(count * dtype.itemsize, _ALIGNMENT)
        return offset

    def reserved(self, offset: int, dtype: DType) -> Pointer:
        return (self.shared + offset).of(dtype)

    @contextmanager
    def threads(self, count: int) -> Iterator[Expr]:
        """Define the next function and launch it. The body runs once with each number below `count`."""
        builder, name = self.builder, f"phase{len(self.steps)}"
        blocks = minimum(ceil_div(count, BLOCK_THREADS), _MOST_BLOCKS)
        self.add_step(Launch(name, blocks))
        arity, symbols = self.kernel.arity, self.kernel.symbols
        with builder.function(name, *[Pointer] * (2 + arity), *[Expr] * len(symbols)) as (
            status,
            shared,
            *rest,
        ):
            builder.read_symbol = dict(zip(symbols, rest[arity:], strict=True)).__getitem__
            builder.status, self.shared = status, shared.of(uint8)
            self._take_pointers(rest[:arity])
            thread = builder.special("ctaid.x") * BLOCK_THREADS + builder.special("tid.x")
            if is_at_most(count, _MOST_BLOCKS * BLOCK_THREADS):
                with builder.when(thread < count):
                    yield thread
            else:
                for number in builder.range(thread, count, _MOST_BLOCKS * BLOCK_THREADS):
                    assert isinstance(number, Expr)
                    yield number
