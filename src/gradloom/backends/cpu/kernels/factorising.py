"""Factorising and solving matrices with LAPACK, which works on a dense copy of each in turn.

It sees a row-major copy as the transpose, so it is asked for the transposed problem where there is one.
"""

import functools
import math
from collections.abc import Iterator

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.lapack import symbol_for
from gradloom.codegen import Expr, Index, Pointer, Variable
from gradloom.codegen.loops import Dim, Point, all_dims, loops, vector_loops, whole
from gradloom.ir import DType, Node, Value
from gradloom.ir.sizes import estimate, is_at_most, is_static, magnitude, maximum, minimum
from gradloom.ir.types import bool_, float64, int32, int64, uint8
from gradloom.ops.orthogonal import Bases
from gradloom.ops.solving import Triangle

# Up to these, a primitive's own loops take less time than a call, and threads share a stack of matrices.
_MOST_ORDER, _MOST_COLUMNS = 16, 64
_BLOCK = 64  # columns of workspace beyond the least, with which LAPACK works in blocks
_MOST_ELEMENTS = 2**31 - 1  # SciPy's LAPACK counts in 32 bits


class _LapackCall:
    def __init__(self, code: KernelCode, node: Node, dtype: DType | None = None) -> None:
        self.code, self.builder = code, code.builder
        self.dtype = node.output.type.dtype if dtype is None else dtype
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


def _workspace(node: Node) -> int:
    """In elements, for the routines that give orthogonal matrices. LAPACK's manual has the least for each."""
    rows, columns = node.inputs[0].type.shape[-2:]
    rank = minimum(rows, columns)
    squares = {"eigh": 2, "svd": 4, "qr": 0}[node.primitive.name]
    return squares * rank * rank + (_BLOCK + 8) * (rows + columns)


def _largest_array(node: Node) -> int:
    rows, columns = node.inputs[0].type.shape[-2:]
    results = (math.prod(x.type.shape[len(node.inputs[0].type.shape) - 2 :]) for x in node.outputs)
    return functools.reduce(maximum, results, maximum(rows * columns, _workspace(node)))


def suits_lapack(node: Node) -> bool:
    shape, dtype = node.inputs[0].type
    return dtype.kind == "f" and 0 not in shape and estimate(_largest_array(node)) <= _MOST_ELEMENTS


class _OrthogonalCall(_LapackCall):
    """It works as NumPy does, by columns and in float64, so that the vectors have the same signs."""

    def __init__(self, code: KernelCode, node: Node) -> None:
        super().__init__(code, node, float64)
        self.node, self.workspace = node, _workspace(node)
        self.rows, self.columns = node.inputs[0].type.shape[-2:]
        self.is_sound: Variable

    def matrices(self, *counts: int) -> Iterator[tuple[Point, list[Pointer]]]:
        """The first room holds the matrix, and one more at the end is the workspace."""
        builder, (a,) = self.builder, self.node.inputs
        for at, rooms in super().matrices(*counts, self.workspace):
            self.is_sound = builder.variable(builder.constant(True, bool_))
            if not is_static(largest := _largest_array(self.node)):
                with builder.when(builder.index(largest) > _MOST_ELEMENTS):
                    message = f"{self.node.primitive.name}: too large for run-time sizes; pass dynamic=False"
                    builder.report(ValueError, message, builder.index(largest))
                    self.is_sound.value = builder.constant(False, bool_)
            for point, place in self.elements(a, at, rooms[0], transposed=True):
                x = self.code.load(a, point).astype(float64)
                place.store(x)
                # On NaN or infinity, LAPACK may fail or never end.
                self.is_sound.value &= ~(~(abs(x) < math.inf)).any()
            yield at, rooms

    def attempt(self, routine: str, *arguments: Pointer | str | int) -> None:
        with self.builder.when(self.is_sound.value):
            status = self.reference(0)
            self.call("lapack", routine, *arguments, status)
            self.is_sound.value = status.load().equals(0)

    def store(self, value: Value, point: Point, found: Expr) -> None:
        result = self.is_sound.value.select(found, math.nan)
        point.store(*self.code.memory(value), result.astype(value.type.dtype))

    def store_vector(self, value: Value, at: Point, room: Pointer) -> None:
        for point in loops(self.builder, whole([Dim(self.down, value.type.shape[-1])]), at):
            self.store(value, point, point.load(room, {self.down: 1}))

    def store_matrix(self, value: Value, at: Point, room: Pointer) -> None:
        for point, place in self.elements(value, at, room, transposed=True):
            self.store(value, point, place.load(point.lanes))


def emit_eigh(code: KernelCode, node: Node) -> None:
    own, (values, vectors) = _OrthogonalCall(code, node), node.outputs
    order, integers = own.order, 5 * own.order + 3
    for at, (matrix, spectrum, places, work) in own.matrices(order * order, order, integers):
        own.attempt("syevd", "V", "L", order, matrix, order, spectrum, work, own.workspace, places, integers)
        own.store_vector(values, at, spectrum)
        own.store_matrix(vectors, at, matrix)


def emit_svd(code: KernelCode, node: Node) -> None:
    own, (u, values, vh) = _OrthogonalCall(code, node), node.outputs
    rows, columns, rank, height = own.rows, own.columns, values.type.shape[-1], vh.type.shape[-2]
    counts = rows * columns, rank, rows * u.type.shape[-1], height * columns, 8 * rank
    for at, (matrix, spectrum, left, right, places, work) in own.matrices(*counts):
        job, results = "A" if Bases.of(node).full else "S", (spectrum, left, rows, right, height)
        own.attempt("gesdd", job, rows, columns, matrix, rows, *results, work, own.workspace, places)
        own.store_matrix(u, at, left)
        own.store_vector(values, at, spectrum)
        own.store_matrix(vh, at, right)


def emit_qr(code: KernelCode, node: Node) -> None:
    own, (q, r) = _OrthogonalCall(code, node), node.outputs
    rows, columns, rank = own.rows, own.columns, q.type.shape[-1]
    for at, (matrix, scales, work) in own.matrices(rows * rank, columns):
        own.attempt("geqrf", rows, columns, matrix, rows, scales, work, own.workspace)
        for point in loops(code.builder, whole([Dim(own.down, rank), Dim(own.across, columns)]), at):
            is_above = code.builder.index(point.coordinates[own.down]) <= point.coordinates[own.across]
            own.store(r, point, is_above.select(point.load(matrix, {own.down: 1, own.across: rows}), 0.0))
        own.attempt("orgqr", rows, rank, columns, matrix, rows, scales, work, own.workspace)
        own.store_matrix(q, at, matrix)
