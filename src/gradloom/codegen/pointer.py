"""Addresses in the kernel language: loads, stores and atomic operations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gradloom.codegen.expr import Expr, llvm_type
from gradloom.ir import DType
from gradloom.ir.types import bool_, int32, int64, real_dtype, uint8

if TYPE_CHECKING:
    from gradloom.codegen.builder import Builder, Index


def first_lanes(count: Expr, lanes: int) -> Expr:
    return count.builder.vector_constant(range(lanes), int32) < count.astype(int32)


@dataclass
class Pointer:
    """The address of elements of one dtype. Adding to it counts elements."""

    builder: Builder
    name: str
    dtype: DType

    type = "ptr"

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @property
    def _stored(self) -> DType:
        return uint8 if self.dtype == bool_ else self.dtype

    @property
    def _alignment(self) -> int:
        return real_dtype(self.dtype).itemsize

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        instruction = f"getelementptr {llvm_type(self._stored)}, {self}, {self.builder.index(offset)}"
        return Pointer(self.builder, self.builder.assign(instruction), self.dtype)

    def of(self, dtype: DType) -> Pointer:
        return Pointer(self.builder, self.name, dtype)

    def address(self) -> Expr:
        return Expr(self.builder, self.builder.assign(f"ptrtoint {self} to i64"), int64)

    def copy_from(self, source: Pointer, nbytes: int) -> None:
        count, is_volatile = self.builder.constant(nbytes), self.builder.constant(False, bool_)
        self.builder.call("void", "llvm.memcpy.inline.p0.p0.i64", self, source, count, is_volatile)

    def equals(self, other: Pointer) -> Expr:
        return Expr(self.builder, self.builder.assign(f"icmp eq {self}, {other.name}"), bool_)

    def load(self, lanes: int = 1, step: int = 1, count: Expr | None = None) -> Expr:
        """`lanes` elements that lie `step` apart.

        With `count`, only so many are read. The other lanes repeat the first, so any op is as safe on them.
        """
        if lanes > 1 and step == 0:
            return self.load().spread(lanes)
        if lanes > 1 and step != 1:
            return self.builder.vector([self.lane(lane, step, count).load() for lane in range(lanes)])
        stored, vector = self._stored, llvm_type(self._stored, lanes)
        if count is None:
            name = self.builder.assign(f"load {vector}, {self}, align {self._alignment}")
        else:
            first = self.of(stored).load().spread(lanes)
            name = self._masked("load", vector, first, [self], count, [first])
        return Expr(self.builder, name, stored, lanes).astype(self.dtype)

    def store(self, value: Index, step: int = 1, count: Expr | None = None) -> None:
        value = self.builder.index(value)
        assert value.dtype == self.dtype
        if value.lanes > 1 and step != 1:
            for lane in range(value.lanes)[:: 1 if count is None else -1]:  # so that the first lane wins
                self.lane(lane, step, count).store(value.lane(lane))
        elif count is None:
            self.builder.emit(f"store {value.astype(self._stored)}, {self}, align {self._alignment}")
        else:
            stored = value.astype(self._stored)
            self._masked("store", "void", stored, [stored, self], count, [])

    def lane(self, lane: int, step: int, count: Expr | None) -> Pointer:
        """Where a lane's element lies. Those from `count` on have the first one's place."""
        if count is None or not lane:
            return self + lane * step
        return self + (count > lane).select(self.builder.index(lane * step), 0)

    def _masked(
        self, access: str, result: str, like: Expr, before: list[Any], count: Expr, after: list[Expr]
    ) -> str:
        alignment = self.builder.constant(self._alignment, int32)
        name = f"llvm.masked.{access}.{like._suffix(like.dtype)}.p0"
        return self.builder.call(result, name, *before, alignment, first_lanes(count, like.lanes), *after)

    def prefetch(self, level: int = 1) -> None:
        """A hint to start loading this line into that level of the cache. Any address is safe."""
        read, keep, data = (self.builder.constant(flag, int32) for flag in (0, 4 - level, 1))
        self.builder.call("void", "llvm.prefetch.p0", self, read, keep, data)

    def follow(self, dtype: DType = int64) -> Pointer:
        """The pointer that is stored here."""
        return Pointer(self.builder, self.builder.assign(f"load ptr, {self}"), dtype)

    def point_at(self, target: Pointer) -> None:
        self.builder.emit(f"store {target}, {self}")

    def atomic_load(self) -> Expr:
        return Expr(self.builder, self.builder.assign(f"load atomic i64, {self} seq_cst, align 8"), int64)

    def atomic(self, operation: str, value: Index) -> Expr:
        """Apply `add` or `xchg` to the int64 here, and give what it held before."""
        instruction = f"atomicrmw {operation} {self}, {self.builder.index(value)} seq_cst"
        return Expr(self.builder, self.builder.assign(instruction), int64)

    def compare_and_swap(self, expected: Index, value: Index) -> Expr:
        """Whether the int64 here was `expected`, and so has become `value`."""
        builder = self.builder
        operands = f"{self}, {builder.index(expected)}, {builder.index(value)}"
        pair = builder.assign(f"cmpxchg {operands} seq_cst seq_cst")
        return Expr(builder, builder.assign(f"extractvalue {{i64, i1}} {pair}, 1"), bool_)
