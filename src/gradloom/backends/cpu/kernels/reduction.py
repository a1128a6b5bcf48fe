"""Reductions, with the elementwise work that feeds them and that follows them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gradloom.backends.body import MOST_FLOAT32_TERMS, Reductions
from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.elementwise import loop_order
from gradloom.backends.cpu.kernels.tiling import LINE_BYTES
from gradloom.codegen import Builder, Expr, Index, Pointer, Variable
from gradloom.codegen.loops import (
    ORIGIN,
    Blocks,
    Point,
    Span,
    dense_strides,
    loops,
    vector_loops,
    volume,
    whole,
)
from gradloom.codegen.pointer import first_lanes
from gradloom.ir import Node
from gradloom.ir.settings import Reduction
from gradloom.ir.sizes import bounds, ceil_div, estimate, is_at_most, is_static, maximum

# A row of accumulators that stays in the first-level cache, yet is long enough to stream well.
_ROW_ACCUMULATORS = 1024
# Rows that are read side by side. With more, they may evict each other from an 8-way cache.
_MOST_STREAMS = 6
_MOST_LIGHT_WORK = 8


class ReductionSchedule(Reductions):
    """A chunk is a block of results and a block of their terms.

    Where there are too few results to occupy the threads, the terms are split as well, and a second phase
    combines the partial results in a fixed order. Several reductions of one kind may share the loops.
    """

    def __init__(self, code: KernelCode, node: Node) -> None:
        super().__init__(code, node)
        self.code, axes = code, Reduction.of(node).axes
        dims, self.lanes = loop_order(code, self.result_strides())
        self.kept = [dim for dim in dims if dim.axis not in axes]
        self.reduced = [dim for dim in dims if dim.axis in axes]
        self.along_results = dims[-1].axis not in axes
        self.rows_together = max(1, _MOST_STREAMS // max(1, sum(not a.layout.repeats for a in code.streams)))
        # Light work on long rows waits for memory, which delivers several rows faster than one.
        streaming = (
            code.work_per_point <= _MOST_LIGHT_WORK and estimate(self.reduced[-1].extent) >= 32 * self.lanes
        )
        self.results_together = self.rows_together if streaming else 1

    def _results(self, chunks: int) -> Blocks:
        size = ceil_div(volume(self.kept), chunks)
        if not self.along_results:
            return Blocks(self.kept, size, self.results_together)
        row = self.kept[-1].extent
        size = _ROW_ACCUMULATORS if is_at_most(_ROW_ACCUMULATORS + 1, row) else maximum(size, row)
        return Blocks(self.kept, size, self.lanes, _ROW_ACCUMULATORS)

    def emit(self) -> None:
        code, builder, count = self.code, self.builder, volume(self.kept)
        chunks = code.chunks_for(count * volume(self.reduced) * code.work_per_point)
        if self.along_results:
            self.lanes *= 2 if self.lanes > 1 else 1  # one lane means that no axis can take vectors
        elif self.lanes > 1 and estimate(self.reduced[-1].extent) >= 4 * self.lanes:
            self.lanes *= 2  # more accumulators hide the latency of combining
        # Whether there is a second phase must hold at every size.
        most = int(bounds(chunks)[1])
        results = self._results(most)
        if is_static(count) and most // results.count > 1:
            splits = maximum(1, chunks // results.count)
        else:
            results, splits = self._results(chunks), 1
        terms = Blocks(
            self.reduced, ceil_div(volume(self.reduced), splits), 1 if self.along_results else self.lanes
        )
        with code.phase(results.count * terms.count) as (chunk, scratch):
            part = chunk % terms.count
            spans = results.spans(builder, chunk // terms.count), terms.spans(builder, part)
            found = (
                self._vectors_along_results(*spans, scratch.of(self.dtype))
                if self.along_results
                else self._vectors_along_terms(*spans)
            )
            for point, totals in found:
                self._deliver(point, totals, part, terms.count)
        self._combine_parts(terms.count)

    def _partials(self, point: Point, part: Index) -> list[Pointer]:
        count, outputs = volume(self.kept), len(self.outputs)
        first = (
            self.code.shared.of(self.dtype) + part * count * outputs + point.offset(dense_strides(self.kept))
        )
        return [first + which * count for which in range(outputs)]

    def _deliver(self, point: Point, totals: Sequence[Expr], part: Index, parts: int) -> None:
        if parts == 1:
            self.store(point, totals)
            return
        for place, total in zip(self._partials(point, part), totals, strict=True):
            place.store(total.astype(self.dtype))

    def _combine_parts(self, parts: int) -> None:
        if parts == 1:
            return
        self.code.shared_bytes = parts * volume(self.kept) * len(self.outputs) * self.dtype.itemsize
        with self.code.phase(1):
            for point in vector_loops(self.builder, whole(self.kept), self.lanes):
                running = self.accumulators(point.lanes, self.dtype)
                for part in self.builder.range(0, parts):
                    self.add(running, [place.load(point.lanes) for place in self._partials(point, part)])
                self.store(point, [total.value for total in running])

    def _vectors_along_results(
        self, kept: Sequence[Span], terms: Sequence[Span], scratch: Pointer
    ) -> Iterator[tuple[Point, list[Expr]]]:
        """Vectors run along the results: a few rows of terms at a time are added to a row of accumulators."""
        builder, row = self.builder, kept[-1]

        def segments(outer: Point) -> Iterator[tuple[Point, list[Pointer]]]:
            for point in self.code.vector_loops([row], self.lanes, outer):
                first = scratch + (point.coordinates[row.dim.axis] - row.start) * len(self.outputs)
                yield point, [first + which * point.lanes for which in range(len(self.outputs))]

        for outer in loops(builder, kept[:-1]):
            for point, places in segments(outer):
                for place in places:
                    place.store(builder.constant(self.neutral, self.dtype, point.lanes))
            for term in loops(builder, terms[:-1], outer):
                for rows in _runs(builder, terms[-1], self.rows_together):
                    for point, places in segments(term):
                        partials = self.accumulators(point.lanes)
                        for inner in loops(builder, [rows], point):
                            self._prefetch(inner, terms[-1].dim.axis)
                            self.add(partials, self.terms(inner))
                        for place, partial in zip(places, partials, strict=True):
                            place.store(
                                self.combine(place.load(point.lanes), partial.value.astype(self.dtype))
                            )
            for point, places in segments(outer):
                yield point, [place.load(point.lanes) for place in places]

    def _prefetch(self, point: Point, axis: int) -> None:
        """Ask for the next rows' segments. The processor itself sees a page or more as a stream."""
        if estimate(self.kept[-1].extent) >= _ROW_ACCUMULATORS:
            return
        code, ahead = self.code, point.at(axis, point.coordinates[axis] + self.rows_together)
        for value, access in code.kernel.reads.items():
            is_far = access.buffer and estimate(access.buffer.nbytes) > code.target.level2_bytes
            if is_far and access in code.streams and not access.layout.repeats:
                start, strides = code.memory(value)
                lanes = point.lanes if point.step(strides) == 1 else 0
                for lane in range(0, lanes, LINE_BYTES // access.dtype.itemsize):
                    (start + ahead.offset(strides) + lane).prefetch()

    def _vectors_along_terms(
        self, kept: Sequence[Span], terms: Sequence[Span]
    ) -> Iterator[tuple[Point, list[Expr]]]:
        for outer in vector_loops(self.builder, kept, self.results_together):
            axis = outer.vector_axis
            rows = [outer.at(axis, outer.coordinates[axis] + row) for row in range(1, outer.lanes)]
            totals = totals_along_terms(self.code, self, [outer, *rows], terms, self.lanes)
            yield outer, [self.builder.vector(column) for column in zip(*totals, strict=True)]


def _runs(builder: Builder, span: Span, length: int) -> Iterator[Span]:
    is_even = type(span.start) is int and type(span.stop) is int and not (span.stop - span.start) % length
    for start in builder.range(span.start, span.stop, length):
        yield Span(span.dim, start, start + length if is_even else builder.minimum(start + length, span.stop))


def totals_along_terms(
    code: KernelCode, reductions: Reductions, rows: Sequence[Point], terms: Sequence[Span], lanes: int
) -> list[list[Expr]]:
    """Each row's results. Vectors run along the terms of them all, and their lanes are combined last."""
    builder, extent, longest = code.builder, terms[-1].dim.extent, MOST_FLOAT32_TERMS // 2 * lanes
    rest = extent % lanes
    if is_static(rest):
        widths = sorted({lanes if extent != rest else 0, rest} - {0})
    else:
        widths = sorted({lanes, lanes if code.masks else 1})
    keys = [(row, width) for row in range(len(rows)) for width in widths]

    def sums_of(run: Span, outer: Point) -> dict[tuple[int, int], list[Variable]]:
        sums = {(row, width): reductions.accumulators(width) for row, width in keys}
        for point in code.vector_loops([run], lanes, outer):
            for row, start in enumerate(rows):
                found = reductions.terms(
                    replace(point, coordinates={**start.coordinates, **point.coordinates})
                )
                if point.count is not None:
                    inside = first_lanes(point.count, point.lanes)
                    found = [inside.select(term, reductions.neutral) for term in found]
                reductions.add(sums[row, point.lanes], found)
        return sums

    if len(terms) == 1 and is_at_most(extent, longest):
        running = sums_of(terms[0], ORIGIN)
    else:
        running = {(row, width): reductions.accumulators(width, reductions.dtype) for row, width in keys}
        for outer in loops(builder, terms[:-1]):
            for run in _runs(builder, terms[-1], longest):
                for key, partials in sums_of(run, outer).items():
                    reductions.add(running[key], [partial.value for partial in partials])
    return [
        [
            fold([running[row, width][which].value for width in widths], reductions.combine)
            for which in range(len(reductions.outputs))
        ]
        for row in range(len(rows))
    ]


def fold(vectors: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """All lanes of all the vectors, combined."""

    def halved(vector: Expr) -> Expr:
        if vector.lanes == 1:
            return vector
        half = vector.lanes // 2
        folded = halved(combine(vector.part(0, half), vector.part(half, half)))
        return combine(folded, vector.lane(2 * half)) if vector.lanes % 2 else folded

    return functools.reduce(combine, map(halved, vectors))
