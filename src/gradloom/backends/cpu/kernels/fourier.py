"""Fourier transforms of many signals, with one in each lane. So no butterfly needs a shuffle.

A group of signals is transposed into the scratch memory, goes through Stockham's passes between two buffers,
and is transposed back. Other lengths, layouts and single signals are left to SciPy.
"""

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.packing import transposed
from gradloom.backends.cpu.pool import SCRATCH_BYTES
from gradloom.codegen import Expr, Index, Pointer, elementary
from gradloom.codegen.loops import Dim, Point, vector_loops, whole
from gradloom.compiler import Kernel
from gradloom.ir import Layout, Node
from gradloom.ir.sizes import ceil_div, estimate, is_static
from gradloom.ir.types import float64, real_dtype
from gradloom.ops.fourier import Fourier

_RADICES = (4, 2, 3, 5, 7)
_LEAST_SIGNALS = 4
_MOST_LENGTH = SCRATCH_BYTES // (4 * 64)  # two buffers, of two parts, in the widest vectors


class _Complex(NamedTuple):
    real: Expr
    imag: Expr

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def times(self, real: Expr | float, imag: Expr | float) -> "_Complex":
        return _Complex(
            self.real.multiply_add(real, -(self.imag * imag)), self.real.multiply_add(imag, self.imag * real)
        )


def _radices(length: int) -> list[int] | None:
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def has_schedule(kernel: Kernel, node: Node) -> bool:
    length = Fourier.of(node).length
    if not is_static(length) or length > _MOST_LENGTH or not _radices(length):
        return False
    layouts = kernel.reads[node.inputs[0]].layout, kernel.writes[node.output].layout
    is_dense = all(layout.strides == Layout.dense(layout.shape).strides for layout in layouts)
    return is_dense and estimate(math.prod(node.output.type.shape[:-1])) >= _LEAST_SIGNALS


def _butterfly(x: Sequence[_Complex], sign: int) -> list[_Complex]:
    if len(x) == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if len(x) == 4:
        (a, b), (c, d) = _butterfly(x[::2], sign), _butterfly(x[1::2], sign)
        d = _Complex(-d.imag, d.real) if sign > 0 else _Complex(d.imag, -d.real)
        return [a.plus(c), b.plus(d), a.minus(c), b.minus(d)]
    results = [x[0]] * len(x)
    for j in range(len(x)):
        for k in range(1, len(x)):
            root = cmath.rect(1, sign * math.tau * (j * k % len(x)) / len(x))
            results[j] = results[j].plus(x[k].times(root.real, root.imag) if j else x[k])
    return results


class _Transform:
    def __init__(self, code: KernelCode, node: Node) -> None:
        self.code, self.builder, self.node, settings = code, code.builder, node, Fourier.of(node)
        self.kind, self.length, self.sign = (
            settings.kind,
            settings.length,
            1 if settings.kind[0] == "i" else -1,
        )
        self.dtype, self.signals = real_dtype(node.output.type.dtype), math.prod(node.output.type.shape[:-1])
        self.lanes = max(4, code.target.lanes(self.dtype))

    def _get(self, buffer: Pointer, place: Index) -> _Complex:
        return _Complex(*((buffer + (2 * place + part) * self.lanes).load(self.lanes) for part in (0, 1)))

    def _put(self, buffer: Pointer, place: Index, z: _Complex) -> None:
        for part, vector in enumerate(z):
            (buffer + (2 * place + part) * self.lanes).store(vector)

    def emit(self) -> None:
        code, builder, length, lanes = self.code, self.builder, self.length, self.lanes
        radices, groups = _radices(length) or [], ceil_div(self.signals, lanes)
        code.shared_bytes, code.note = (
            2 * length * self.dtype.itemsize,
            "radices " + "×".join(map(str, radices)),
        )
        with code.phase(1):
            for point in vector_loops(builder, whole([Dim(0, length)]), lanes):
                steps = builder.vector_constant(range(point.lanes)) + point.coordinates[0]
                angles = steps.astype(float64) * (self.sign * math.tau / length)
                for part, wave in enumerate((elementary.cos, elementary.sin)):
                    point.store(
                        code.shared.of(self.dtype) + part * length, {0: 1}, wave(angles).astype(self.dtype)
                    )
        size = ceil_div(groups, code.chunks_for(self.signals * length * 16 * len(radices)))
        with code.phase(ceil_div(groups, size)) as (chunk, scratch):
            for group in builder.range(chunk * size, builder.minimum(chunk * size + size, groups)):
                source, target = (scratch.of(self.dtype) + n * 2 * length * lanes for n in (0, 1))
                count = builder.index(builder.minimum(self.signals - group * lanes, lanes))
                self._read(group * lanes, count, source)
                for number, radix in enumerate(radices):
                    self._pass(source, target, radix, math.prod(radices[:number]))
                    source, target = target, source
                self._write(group * lanes, count, source)

    def _read(self, first: Index, count: Expr, buffer: Pointer) -> None:
        """A signal's numbers become rows. A real signal leaves every other row for the imaginary parts."""
        builder, (value,), lanes = self.builder, self.node.inputs, self.lanes
        numbers, apart = (self.length, 2) if self.kind == "rfft" else (2 * value.type.shape[-1], 1)
        start = self.code.memory(value)[0].of(self.dtype) + first * numbers
        for steps in vector_loops(builder, whole([Dim(0, numbers)]), 4):
            row = steps.coordinates[0]
            for n, x in enumerate(
                transposed(start + row, Point(lanes=lanes, count=count), numbers, steps.lanes)
            ):
                if apart == 2:
                    self._put(buffer, row + n, _Complex(x, x.constant(0)))
                else:
                    (buffer + (row + n) * lanes).store(x)
        if self.kind == "irfft":
            for place in builder.range(self.length // 2 + 1, self.length):
                real, imag = self._get(buffer, self.length - place)
                self._put(buffer, place, _Complex(real, -imag))

    def _pass(self, source: Pointer, target: Pointer, radix: int, done: int) -> None:
        """`done` is the product of the earlier radices."""
        rest, roots = self.length // (done * radix), self.code.shared.of(self.dtype)
        for p in self.builder.range(0, rest):
            twiddles = [
                [(roots + (p * done * j + part * self.length)).load() for part in (0, 1)]
                for j in range(radix)
            ]
            for q in self.builder.range(0, done):
                given = [self._get(source, q + done * (p + k * rest)) for k in range(radix)]
                for j, z in enumerate(_butterfly(given, self.sign)):
                    self._put(
                        target, q + done * (radix * p + j), z.times(*twiddles[j]) if j and rest > 1 else z
                    )

    def _write(self, first: Index, count: Expr, buffer: Pointer) -> None:
        builder, value = self.builder, self.node.output
        numbers, apart = (self.length, 2) if self.kind == "irfft" else (2 * value.type.shape[-1], 1)
        start, pitch = self.code.memory(value)[0].of(self.dtype) + first * numbers, apart * self.lanes
        for lane in builder.range(0, count, 4):
            for point in vector_loops(builder, whole([Dim(0, numbers)]), self.lanes):
                row = point.coordinates[0]
                for n, x in enumerate(transposed(buffer + row * pitch + lane, point, pitch, 4)):
                    with builder.when(count > lane + n):
                        (start + (lane + n) * numbers + row).store(x)


def emit_fourier(code: KernelCode, node: Node) -> None:
    _Transform(code, node).emit()
