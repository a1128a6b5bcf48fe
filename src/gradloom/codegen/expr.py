"""Typed scalars and vectors. Each operator appends an LLVM instruction to the function being built."""

from __future__ import annotations

import builtins
import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from gradloom.codegen.narrow import round_to, widen
from gradloom.ir import DType
from gradloom.ir.types import (
    NARROW,
    bool_,
    complex64,
    computed_dtype,
    float32,
    float64,
    int64,
    kind_of,
    promote_types,
    real_dtype,
)

if TYPE_CHECKING:
    from gradloom.codegen.builder import Builder

Operand: TypeAlias = "Expr | int | float"

_ORDERINGS = {"lt", "le", "gt", "ge"}


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    if kind_of(dtype) == "f" and dtype not in NARROW:
        element = "float" if dtype == float32 else "double"
    else:
        element = "i1" if dtype == bool_ else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(value: float, dtype: DType) -> str:
    if dtype.kind == "c":
        return str(int.from_bytes(np.array(value, dtype).tobytes(), "little", signed=True))
    if dtype in NARROW:
        return str(np.array(value, dtype).view(f"i{dtype.itemsize}"))
    if kind_of(dtype) == "f":
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    if dtype == bool_:
        return "true" if value else "false"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(value) + half) % (2 * half) - half)


@functools.lru_cache(maxsize=1024)
def _shuffle_mask(picks: tuple[int, ...]) -> str:
    return f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"


class _Typed(NamedTuple):
    """An operand of a type that no dtype stands for."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Expr:
    """`lanes` numbers of one dtype. Python numbers and single lanes spread to match the other operand.

    Integer operators are the machine's: `//` and `%` round towards zero and need a safe divisor.
    """

    __slots__ = ("builder", "dtype", "lanes", "name")

    def __init__(self, builder: Builder, name: str, dtype: DType, lanes: int = 1) -> None:
        self.builder = builder
        self.name = name
        self.dtype = dtype
        self.lanes = lanes

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return kind_of(self.dtype) == "f"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel expression has no truth value in Python; use select() or Builder.when()")

    def _result(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Expr:
        return Expr(self.builder, self.builder.assign(instruction), dtype or self.dtype, lanes or self.lanes)

    def constant(self, value: float) -> Expr:
        return self.builder.constant(value, self.dtype, self.lanes)

    def spread(self, lanes: int) -> Expr:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        vector = llvm_type(self.dtype, lanes)
        first = self._result(f"insertelement {vector} poison, {self}, i32 0", lanes=lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Expr | None = None) -> Expr:
        """The chosen lanes of this vector followed by `other`."""
        mask = _shuffle_mask(tuple(picks))
        second = f"{self.type} poison" if other is None else other
        return self._result(f"shufflevector {self}, {second}, {mask}", lanes=len(picks))

    def followed_by(self, other: Expr) -> Expr:
        """The two vectors end to end. `other` is no longer than this one."""
        widened = other.shuffle([min(lane, other.lanes - 1) for lane in range(self.lanes)])
        return self.shuffle(range(self.lanes + other.lanes), widened)

    def lane(self, index: int) -> Expr:
        return self if self.lanes == 1 else self._result(f"extractelement {self}, i32 {index}", lanes=1)

    def part(self, start: int, count: int) -> Expr:
        if count == self.lanes:
            return self
        return self.lane(start) if count == 1 else self.shuffle(range(start, start + count))

    def _aligned(self, *others: Operand) -> list[Expr]:
        lanes = max(x.lanes for x in (self, *others) if isinstance(x, Expr))
        for x in others:
            if isinstance(x, Expr) and x.dtype != self.dtype:
                raise TypeError(
                    f"a kernel expression needs operands of one dtype, got {self.dtype} and {x.dtype}; "
                    "convert one with astype()"
                )
        return [
            x.spread(lanes) if isinstance(x, Expr) else self.builder.constant(x, self.dtype, lanes)
            for x in (self, *others)
        ]

    def _binary(self, other: Operand, floating: str, signed: str, unsigned: str | None = None) -> Expr:
        a, b = self._aligned(other)
        opcode = {"f": floating, "i": signed}.get(self.dtype.kind, unsigned or signed)
        return a._result(f"{opcode} {a}, {b.name}")

    def _compare(self, other: Operand, relation: str) -> Expr:
        a, b = self._aligned(other)
        if self.is_float:
            opcode = f"fcmp {'u' if relation == 'ne' else 'o'}{relation}"
        else:
            sign = "s" if self.dtype.kind == "i" else "u"
            opcode = f"icmp {sign}{relation}" if relation in _ORDERINGS else f"icmp {relation}"
        return a._result(f"{opcode} {a}, {b.name}", bool_)

    def __add__(self, other: Operand) -> Expr:
        if isinstance(other, int) and other == 0 and not self.is_float:
            return self
        return self._binary(other, "fadd", "add")

    def __mul__(self, other: Operand) -> Expr:
        return self if isinstance(other, int) and other == 1 else self._binary(other, "fmul", "mul")

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Expr:
        return self._binary(other, "fsub", "sub")

    def __rsub__(self, other: float) -> Expr:
        return self.constant(other) - self

    def __truediv__(self, other: Operand) -> Expr:
        return self._binary(other, "fdiv", "")

    def __rtruediv__(self, other: float) -> Expr:
        return self.constant(other) / self

    def __floordiv__(self, other: Operand) -> Expr:
        return self._binary(other, "", "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Expr:
        return self._binary(other, "", "srem", "urem")

    def __rfloordiv__(self, other: int) -> Expr:
        return self.constant(other) // self

    def __and__(self, other: Operand) -> Expr:
        return self._binary(other, "", "and")

    def __or__(self, other: Operand) -> Expr:
        return self._binary(other, "", "or")

    def __xor__(self, other: Operand) -> Expr:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Operand) -> Expr:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> Expr:
        return self._binary(other, "", "ashr", "lshr")

    def __neg__(self) -> Expr:
        return self._result(f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1

    def __abs__(self) -> Expr:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def __lt__(self, other: Operand) -> Expr:
        return self._compare(other, "lt")

    def __le__(self, other: Operand) -> Expr:
        return self._compare(other, "le")

    def __gt__(self, other: Operand) -> Expr:
        return self._compare(other, "gt")

    def __ge__(self, other: Operand) -> Expr:
        return self._compare(other, "ge")

    def equals(self, other: Operand) -> Expr:
        return self._compare(other, "eq")

    def differs(self, other: Operand) -> Expr:
        return self._compare(other, "ne")

    def is_nan(self) -> Expr:
        return self.differs(self)

    def select(self, if_true: Operand, if_false: Operand) -> Expr:
        if isinstance(if_true, Expr):
            a, b = if_true._aligned(if_false)
        elif isinstance(if_false, Expr):
            b, a = if_false._aligned(if_true)
        else:
            raise TypeError("select: two numbers have no dtype; make one with builder.constant(value, dtype)")
        lanes = max(self.lanes, a.lanes)
        return a._result(f"select {self}, {a.spread(lanes)}, {b.spread(lanes)}", lanes=lanes)

    def at_most(self, limit: Operand) -> Expr:
        """The smaller of the two. A NaN on this side stays."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> Expr:
        return (self < limit).select(limit, self)

    def unlikely(self) -> Expr:
        """This one bool, with a hint that it is seldom true."""
        return Expr(
            self.builder, self.builder.call("i1", "llvm.expect.i1", self, self.constant(False)), bool_
        )

    def mask(self) -> Expr:
        """An int64 with a bit for each lane of a bool vector, which has at most 63."""
        bits = self.builder.assign(f"bitcast {self} to i{self.lanes}")
        return self._result(f"zext i{self.lanes} {bits} to i64", int64, 1)

    def any(self) -> Expr:
        """Whether any lane of a bool vector is set."""
        if self.lanes == 1:
            return self
        bits = self.builder.assign(f"bitcast {self} to i{self.lanes}")
        return self._result(f"icmp ne i{self.lanes} {bits}, 0", lanes=1)

    def require(self, condition: Expr, message: str, error: builtins.type[Exception] = IndexError) -> Expr:
        """These int64s. If one fails `condition`, the program stops after this kernel with `error`."""
        with self.builder.when((~condition).any().unlikely()):
            for lane in range(self.lanes):
                with self.builder.when(~condition.lane(lane)):
                    self.builder.report(error, message, self.lane(lane))
        return self

    def _suffix(self, dtype: DType) -> str:
        element = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def intrinsic(self, name: str, *others: Operand) -> Expr:
        """Call `llvm.<name>`, whose operands and result all have this type."""
        operands = self._aligned(*others)
        first = operands[0]
        result = self.builder.call(first.type, f"llvm.{name}.{first._suffix(self.dtype)}", *operands)
        return Expr(self.builder, result, self.dtype, first.lanes)

    def multiply_add(self, factor: Operand, addend: Operand) -> Expr:
        """`self * factor + addend`, fused where the processor can."""
        return self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def multiply_add_pairs(self, factor: Expr, addend: Expr) -> Expr:
        """`addend` plus the dot products of the two bfloat16s in each lane. It needs AVX-512 BF16."""
        pairs = f"<{2 * self.lanes} x bfloat>"
        a, b = (_Typed(pairs, self.builder.assign(f"bitcast {x} to {pairs}")) for x in (self, factor))
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * self.lanes}"
        return Expr(self.builder, self.builder.call(addend.type, name, addend, a, b), float32, self.lanes)

    def reinterpret(self, dtype: DType) -> Expr:
        return self._result(f"bitcast {self} to {llvm_type(dtype, self.lanes)}", dtype)

    def bits(self) -> Expr:
        """The signed integer with the same bit pattern."""
        return self.reinterpret(np.dtype(f"i{self.dtype.itemsize}"))

    def half(self, which: int) -> Expr:
        """The real or the imaginary part of a complex number, which is held as an integer of its bits."""
        part = real_dtype(self.dtype)
        name = self.builder.assign(f"bitcast {self} to {llvm_type(part, 2 * self.lanes)}")
        both = Expr(self.builder, name, part, 2 * self.lanes)
        return both.lane(which) if self.lanes == 1 else both.shuffle(range(which, both.lanes, 2))

    def paired_with(self, imaginary: Expr) -> Expr:
        """The complex number whose real part this is."""
        (a, b), dtype = self._aligned(imaginary), promote_types(self.dtype, complex64)
        picks = [lane + side * a.lanes for lane in range(a.lanes) for side in (0, 1)]
        both = self.builder.vector([a, b]) if a.lanes == 1 else a.shuffle(picks, b)
        return both._result(f"bitcast {both} to {llvm_type(dtype, a.lanes)}", dtype, a.lanes)

    def extended(self) -> Expr:
        """A float16 as float32, by the processor's own instruction."""
        half = "half" if self.lanes == 1 else f"<{self.lanes} x half>"
        name = self.builder.assign(f"bitcast {self} to {half}")
        return self._result(f"fpext {half} {name} to {llvm_type(float32, self.lanes)}", float32)

    def astype(self, dtype: DType) -> Expr:
        """Convert. Floats saturate on the way to integers, and NaN becomes 0."""
        if dtype == self.dtype:
            return self
        if self.dtype in NARROW:
            return widen(self, dtype if dtype == float64 else computed_dtype(self.dtype)).astype(dtype)
        if dtype in NARROW:
            return round_to(self if self.is_float else self.astype(float64), dtype)
        target, signed = llvm_type(dtype, self.lanes), self.dtype.kind == "i"
        if target == self.type:
            return Expr(self.builder, self.name, dtype, self.lanes)
        if dtype == bool_:
            return self.differs(0)
        wider = dtype.itemsize > self.dtype.itemsize or self.dtype == bool_
        if self.is_float and kind_of(dtype) != "f":
            opcode = "fptosi" if dtype.kind == "i" else "fptoui"
            name = f"llvm.{opcode}.sat.{self._suffix(dtype)}.{self._suffix(self.dtype)}"
            return Expr(self.builder, self.builder.call(target, name, self), dtype, self.lanes)
        if self.is_float:
            opcode = "fpext" if wider else "fptrunc"
        elif kind_of(dtype) == "f":
            opcode = "sitofp" if signed else "uitofp"
        else:
            opcode = ("sext" if signed else "zext") if wider else "trunc"
        return self._result(f"{opcode} {self} to {target}", dtype)
