"""Reductions, with the elementwise work that feeds them."""

import functools
from collections.abc import Iterator, Sequence

from gradloom.backends.cpu.kernels.code import KernelCode, strides_of
from gradloom.backends.cpu.kernels.elementwise import loop_order
from gradloom.backends.cpu.kernels.loops import (
    Blocks,
    Point,
    Span,
    ceil_div,
    dense_strides,
    loops,
    vector_loops,
    volume,
    whole,
)
from gradloom.codegen import Expr, Pointer
from gradloom.ir import Node
from gradloom.ir.types import float32, float64

# A float32 sum of this many terms errs by under 4e-6 of their magnitudes. Longer ones use float64.
_MOST_FLOAT32_TERMS = 64
# A row of accumulators that stays in the first-level cache, yet is long enough to stream well.
_ROW_ACCUMULATORS = 1024


def emit_reduction(code: KernelCode, node: Node) -> None:
    _Reduction(code, node).emit()


class _Reduction:
    """A chunk is a block of results and a block of their terms.

    Where there are too few results to occupy the threads, the terms are split as well, and a second phase
    combines the partial results in a fixed order.
    """

    def __init__(self, code: KernelCode, node: Node) -> None:
        self.code, self.node, self.builder = code, node, code.builder
        axes = node.settings["axes"]
        kept_axes = [axis for axis in range(len(code.kernel.domain)) if axis not in axes]
        stored = strides_of(code.kernel.writes[node.output])
        self.result_strides = {axis: stored[position] for position, axis in enumerate(kept_axes)}
        dims, self.lanes = loop_order(code, [self.result_strides])
        self.kept = [dim for dim in dims if dim.axis not in axes]
        self.reduced = [dim for dim in dims if dim.axis in axes]
        self.along_results = dims[-1].axis not in axes
        long_sum = node.primitive.name == "sum" and volume(self.reduced) > _MOST_FLOAT32_TERMS
        self.dtype = float64 if long_sum and node.output.type.dtype == float32 else node.output.type.dtype
        assert node.primitive.scalar is not None and node.primitive.neutral is not None
        self.combine, self.neutral = node.primitive.scalar, node.primitive.neutral(self.dtype)

    def emit(self) -> None:
        code, builder, count = self.code, self.builder, volume(self.kept)
        chunks = code.chunks_for(count * volume(self.reduced) * code.work_per_point)
        size = ceil_div(count, chunks)
        if self.along_results:
            row = self.kept[-1].extent
            size = _ROW_ACCUMULATORS if row > _ROW_ACCUMULATORS else max(size, row)
        elif self.lanes > 1 and self.reduced[-1].extent >= 4 * self.lanes:
            self.lanes *= 2  # more accumulators hide the latency of combining
        results = Blocks(self.kept, size, self.lanes if self.along_results else 1)
        splits = max(1, chunks // results.count)
        terms = Blocks(
            self.reduced, ceil_div(volume(self.reduced), splits), 1 if self.along_results else self.lanes
        )
        partial_strides = dense_strides(self.kept)

        with code.phase(results.count * terms.count) as (chunk, scratch):
            part = chunk % terms.count
            spans = results.spans(builder, chunk // terms.count), terms.spans(builder, part)
            totals = (
                self._across(*spans, scratch.of(self.dtype)) if self.along_results else self._along(*spans)
            )
            for point, total in totals:
                if terms.count == 1:
                    self._store(point, total)
                else:
                    (code.shared.of(self.dtype) + part * count + point.offset(partial_strides)).store(total)
        if terms.count > 1:
            code.shared_bytes = terms.count * count * self.dtype.itemsize
            with code.phase(1):
                for point in vector_loops(builder, whole(self.kept), self.lanes):
                    partials = code.shared.of(self.dtype) + point.offset(partial_strides)
                    running = builder.variable(partials.load(point.lanes))
                    for part in builder.range(1, terms.count):
                        running.value = self.combine(
                            running.value, (partials + part * count).load(point.lanes)
                        )
                    self._store(point, running.value)

    def _term(self, point: Point) -> Expr:
        return self.code.compute(point)[self.node.output].astype(self.dtype)

    def _store(self, point: Point, total: Expr) -> None:
        pointer, _ = self.code.memory(self.node.output)
        strides = self.result_strides
        (pointer + point.offset(strides)).store(total.astype(pointer.dtype), point.step(strides))

    def _across(
        self, kept: Sequence[Span], terms: Sequence[Span], scratch: Pointer
    ) -> Iterator[tuple[Point, Expr]]:
        """Vectors run along the results: whole rows of terms are added to a row of accumulators."""
        builder, row = self.builder, kept[-1]

        def accumulators(outer: Point) -> Iterator[tuple[Point, Pointer]]:
            for point in vector_loops(builder, [row], self.lanes, outer):
                yield point, scratch + (point.coordinates[row.dim.axis] - row.start)

        for outer in loops(builder, kept[:-1]):
            for point, accumulator in accumulators(outer):
                accumulator.store(builder.constant(self.neutral, self.dtype, point.lanes))
            for term in loops(builder, terms, outer):
                for point, accumulator in accumulators(term):
                    accumulator.store(self.combine(accumulator.load(point.lanes), self._term(point)))
            for point, accumulator in accumulators(outer):
                yield point, accumulator.load(point.lanes)

    def _along(self, kept: Sequence[Span], terms: Sequence[Span]) -> Iterator[tuple[Point, Expr]]:
        """Vectors run along the terms, and their lanes are combined at the end."""
        builder, extent = self.builder, terms[-1].dim.extent
        widths = sorted({min(self.lanes, extent), extent % self.lanes} - {0})
        for outer in loops(builder, kept):
            running = {n: builder.variable(builder.constant(self.neutral, self.dtype, n)) for n in widths}
            for point in vector_loops(builder, terms, self.lanes, outer):
                running[point.lanes].value = self.combine(running[point.lanes].value, self._term(point))
            yield outer, functools.reduce(self.combine, (self._fold(v.value) for v in running.values()))

    def _fold(self, vector: Expr) -> Expr:
        if vector.lanes == 1:
            return vector
        half = vector.lanes // 2
        folded = self._fold(self.combine(vector.part(0, half), vector.part(half, half)))
        return self.combine(folded, vector.lane(2 * half)) if vector.lanes % 2 else folded
