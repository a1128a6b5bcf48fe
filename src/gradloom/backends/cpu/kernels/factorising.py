"""Factorising and solving large matrices with LAPACK, which works on a dense copy of each in turn.

It sees a row-major copy as the transpose, so it is asked for the transposed problem where there is one.
"""

import math
from collections.abc import Iterator

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.lapack import symbol_for
from gradloom.codegen import Expr, Index, Pointer
from gradloom.codegen.loops import Dim, Point, all_dims, loops, vector_loops, whole
from gradloom.ir import Node, Value
from gradloom.ir.sizes import is_at_most, magnitude
from gradloom.ir.types import int32, int64, uint8
from gradloom.ops.solving import Triangle

# Up to these, a primitive's own loops take less time than a call, and threads share a stack of matrices.
_MOST_ORDER, _MOST_COLUMNS = 16, 64


class _LapackCall:
    def __init__(self, code: KernelCode, node: Node) -> None:
        self.code, self.builder, self.dtype = code, code.builder, node.output.type.dtype
        *stack, self.order, _ = node.inputs[0].type.shape
        self.stack, self.down, self.across = all_dims(stack), len(stack), len(stack) + 1

    def matrices(self, *counts: int) -> Iterator[tuple[Point, list[Pointer]]]:
        """A loop over the stack, with room for so many elements each."""
        self.code.shared_bytes, self.code.note = sum(counts) * self.dtype.itemsize, "LAPACK"
        with self.code.phase(1):
            rooms = [self.code.shared.of(self.dtype) + sum(counts[:n]) for n in range(len(counts))]
            for point in loops(self.builder, whole(self.stack)):
                yield point, rooms

    def elements(
        self, value: Value, at: Point, room: Pointer, transposed: bool
    ) -> Iterator[tuple[Point, Pointer]]:
        """Vectors of one matrix, and their places in its copy."""
        dims = [Dim(axis, value.type.shape[axis]) for axis in (self.down, self.across)]
        outer, inner = dims[::-1] if transposed else dims
        for point in vector_loops(self.builder, whole([outer, inner]), 8, at):
            yield point, room + point.offset({outer.axis: inner.extent, inner.axis: 1})

    def copy_in(self, value: Value, at: Point, room: Pointer, transposed: bool = False) -> None:
        for point, place in self.elements(value, at, room, transposed):
            place.store(self.code.load(value, point))

    def copy_out(self, value: Value, at: Point, room: Pointer, transposed: bool = False) -> None:
        for point, place in self.elements(value, at, room, transposed):
            point.store(*self.code.memory(value), place.load(point.lanes))

    def reference(self, argument: Pointer | Expr | str | int) -> Pointer:
        """Fortran takes every argument by its address."""
        if isinstance(argument, Pointer):
            return argument
        if isinstance(argument, str):
            argument = self.builder.constant(ord(argument), uint8)
        elif not isinstance(argument, Expr):
            argument = self.builder.constant(argument, int32)
        place = self.builder.local(8).of(argument.dtype)
        place.store(argument)
        return place

    def call(self, library: str, routine: str, *arguments: Pointer | Expr | str | int) -> None:
        self.builder.call("void", symbol_for(library, routine, self.dtype), *map(self.reference, arguments))


def emit_large_cholesky(code: KernelCode, node: Node) -> None:
    own = _LapackCall(code, node)
    if is_at_most(order := own.order, _MOST_ORDER):
        code.run_kernel_rule(node)
        return
    for at, (room,) in own.matrices(order * order):
        own.copy_in(node.inputs[0], at, room)
        status = own.reference(0)
        own.call("lapack", "potrf", "U", order, room, order, status)
        has_failed = status.load().differs(0) | (room + (order * order - 1)).load().is_nan()
        for point, place in own.elements(node.output, at, room, False):
            columns = code.builder.vector_constant(range(point.lanes)) + point.coordinates[own.across]
            factor = (columns <= point.coordinates[own.down]).select(place.load(point.lanes), 0.0)
            point.store(*code.memory(node.output), has_failed.select(math.nan, factor))


def emit_large_lu(code: KernelCode, node: Node) -> None:
    own, builder, (factors, rows, sign) = _LapackCall(code, node), code.builder, node.outputs
    if is_at_most(order := own.order, _MOST_ORDER):
        code.run_kernel_rule(node)
        return

    def place_of(at: Point, row: Index) -> Pointer:
        start, strides = code.memory(rows)
        return start + at.at(own.down, row).offset(strides)

    for at, (room, pivots) in own.matrices(order * order, order):
        own.copy_in(node.inputs[0], at, room, transposed=True)
        own.call("lapack", "getrf", order, order, room, order, pivots, 0)
        own.copy_out(factors, at, room, transposed=True)
        parity = builder.variable(builder.constant(1, own.dtype))
        for row in builder.range(0, order):
            place_of(at, row).store(row)
        for row in builder.range(0, order):
            other = ((pivots.of(int32) + row).load().astype(int64) - 1).at_least(0).at_most(order - 1)
            here, there = place_of(at, row).load(), place_of(at, other).load()
            place_of(at, row).store(there)
            place_of(at, other).store(here)
            parity.value = other.equals(row).select(parity.value, -parity.value)
        at.store(*code.memory(sign), parity.value)


def emit_large_triangular_solve(code: KernelCode, node: Node) -> None:
    own, (a, b), triangle = _LapackCall(code, node), node.inputs, Triangle.of(node)
    order, columns = b.type.shape[-2:]
    if is_at_most(order, _MOST_ORDER) and is_at_most(columns, _MOST_COLUMNS):
        code.run_kernel_rule(node)
        return
    down, across = map(magnitude, code.kernel.reads[a].layout.strides[-2:])
    transposed = down < across  # so that the copy reads it in order
    for at, (matrix, sides) in own.matrices(order * order, order * columns):
        own.copy_in(a, at, matrix, transposed)
        own.copy_in(b, at, sides)
        letters = "R", "UL"[triangle.lower == transposed], "NT"[transposed], "NU"[triangle.unit]
        one = code.builder.constant(1, own.dtype)
        own.call("blas", "trsm", *letters, columns, order, one, matrix, order, sides, columns)
        own.copy_out(node.output, at, sides)
