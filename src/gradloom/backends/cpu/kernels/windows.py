"""Reductions over overlapping windows, in register tiles: depthwise convolution, its gradients, and pooling.

Vectors run along the channels. A tile is some neighbours along one more axis of the results, and takes
several steps at once along the terms, so a vector that many of those share is loaded once. In a convolution
the tile lies along the image and the steps along the window; in its weight's gradient, the other way round.
"""

import itertools
from collections.abc import Sequence

from gradloom.backends.body import MOST_FLOAT32_TERMS, strides_of
from gradloom.backends.cpu.kernels.reduction import ReductionSchedule
from gradloom.codegen import Expr, Index, Pointer, Variable
from gradloom.codegen.loops import (
    Blocks,
    Dim,
    Point,
    Span,
    dense_strides,
    unravel,
    vector_loops,
    volume,
    whole,
)
from gradloom.ir import Kind, Value
from gradloom.ir.sizes import ceil_div, estimate, is_at_most, is_static, minimum
from gradloom.ops.arithmetic import multiply_p
from gradloom.ops.reduction import sum_p

_MOST_STEPS, _MOST_TILE, _MOST_NODES = 8, 14, 6
_MOST_CHANNELS, _MOST_TAPS = 256, 256  # of a group, whose sums stay in the scratch memory


def _even_piece(extent: int, largest: int) -> int:
    return ceil_div(extent, ceil_div(extent, largest)) if is_static(extent) else min(largest, 4)


class WindowReduction(ReductionSchedule):
    """A group of results takes its terms in runs, each short enough to sum in the operand's own precision."""

    @property
    def applies(self) -> bool:
        code = self.code
        if not self.along_results or len(self.kept) < 2 or len(self.outputs) > 1 or self.lanes == 1:
            return False
        if code.kernel.node_of(Kind.INDEXED) or len(code.kernel.nodes) - len(code.epilogue) > _MOST_NODES:
            return False
        is_read = [access.buffer and access not in code.kernel.writes.values() for access in code.streams]
        return all(is_read) and any(access.layout.has_windows for access in code.streams)

    def emit(self) -> None:
        code, builder, (*outer, tiled, channels) = self.code, self.builder, self.kept
        self.steps = _even_piece(self.reduced[-1].extent, min(_MOST_STEPS, code.target.registers // 2 - 1))
        self.height = _even_piece(tiled.extent, min(_MOST_TILE, code.target.registers - self.steps - 2))
        self.lanes = code.target.lanes(self.node.output.type.dtype)
        width = minimum(channels.extent, _MOST_CHANNELS) if is_static(channels.extent) else _MOST_CHANNELS
        # Where the results are the taps, all of them use a run while it is in the cache.
        taps = volume(self.kept[:-1])
        has_taps = is_at_most(taps, _MOST_TAPS) and estimate(volume(self.reduced)) > taps
        inner, rows = (outer, tiled.extent) if has_taps else ([], self.height)
        groups = [
            *outer[len(inner) :],
            Dim(tiled.axis, ceil_div(tiled.extent, rows)),
            Dim(channels.axis, ceil_div(channels.extent, width)),
        ]
        runs = Blocks(self.reduced, 2 * MOST_FLOAT32_TERMS - self.steps, self.steps)
        chunks = code.chunks_for(volume(self.kept) * volume(self.reduced))
        parts = minimum(ceil_div(chunks, volume(groups)), runs.count) if has_taps else 1
        size, share = ceil_div(volume(groups), chunks), ceil_div(runs.count, parts)
        self.scratch_strides = dense_strides([*inner, Dim(tiled.axis, rows), Dim(channels.axis, width)])
        code.note = f"windows, tile {self.height}×{self.lanes}"

        with code.phase(ceil_div(volume(groups), size) * parts) as (chunk, scratch):
            part, first = chunk % parts, chunk // parts * size
            for number in builder.range(first, builder.minimum(first + size, volume(groups))):
                group, spans = unravel(number, groups), whole(inner)
                for dim, extent in ((tiled, rows), (channels, width)):
                    start = 0 if is_at_most(dim.extent, extent) else group.coordinates[dim.axis] * extent
                    spans.append(Span(dim, start, builder.minimum(start + extent, dim.extent)))
                    group = group.at(dim.axis, start)
                sums = scratch.of(self.dtype) + group.offset(self.scratch_strides) * -1
                self._sum_group(group, spans, runs, part * share, share, sums)
                for point in vector_loops(builder, spans, self.lanes, group):
                    self._deliver(point, [point.load(sums, self.scratch_strides)], part, parts)
        self._combine_parts(parts)

    def _sum_group(
        self, group: Point, spans: Sequence[Span], runs: Blocks, first: Index, count: int, sums: Pointer
    ) -> None:
        builder, strides = self.builder, self.scratch_strides
        if runs.count != 1:
            for point in vector_loops(builder, spans, self.lanes, group):
                point.store(sums, strides, builder.constant(self.neutral, self.dtype))
        for run in builder.range(first, builder.minimum(first + count, runs.count)):
            terms = runs.spans(builder, run)
            for tile in vector_loops(builder, spans[:-1], self.height, group):
                for corner in vector_loops(builder, spans[-1:], self.lanes, tile):
                    totals = [self.accumulators(corner.lanes)[0] for _ in range(tile.lanes)]
                    for steps in vector_loops(builder, terms, self.steps, corner):
                        start = Point(steps.coordinates, corner.vector_axis, corner.lanes)
                        self._accumulate(start, totals, steps.lanes)
                    for row, total in enumerate(totals):
                        place = sums + corner.offset(strides) + row * strides[tile.vector_axis]
                        found = total.value.astype(self.dtype)
                        place.store(
                            found if runs.count == 1 else self.combine(place.load(found.lanes), found)
                        )

    def _accumulate(self, start: Point, totals: Sequence[Variable], steps: int) -> None:
        """Terms are taken in the order of the window's elements, so that few vectors are live at once."""
        code, across, along = self.code, self.kept[-2].axis, self.reduced[-1].axis
        streams = {v: strides_of(access) for v, access in code.kernel.reads.items() if access in code.streams}
        starts = {value: code.memory(value)[0] + start.offset(own) for value, own in streams.items()}
        window = next(own for value, own in streams.items() if code.kernel.reads[value].layout.has_windows)
        loaded: dict[tuple[Value, int], Expr] = {}
        pairs = itertools.product(range(len(totals)), range(steps))
        for row, step in sorted(pairs, key=lambda x: estimate(x[0] * window[across] + x[1] * window[along])):
            known = {}
            for value, own in streams.items():
                offset = row * own[across] + step * own[along]
                if (value, offset) not in loaded:
                    loaded[value, offset] = (starts[value] + offset).load(start.lanes, start.step(own))
                known[value] = loaded[value, offset]
            totals[row].value = self._added(totals[row].value, code.compute(start, known))
        # A window's last row is the only one that has not been read before, so the next is asked for now.
        for pair in itertools.product(self.kept[:-2], self.reduced[:-1]):
            tap, image = sorted(pair, key=lambda dim: estimate(dim.extent))
            if window[tap.axis] == window[image.axis]:
                with self.builder.when(
                    self.builder.index(start.coordinates[tap.axis]).equals(tap.extent - 1)
                ):
                    for value, offset in loaded:
                        if streams[value][image.axis] != 0:
                            (starts[value] + (offset + streams[value][image.axis])).prefetch(level=2)

    def _added(self, total: Expr, values: dict[Value, Expr]) -> Expr:
        for node in self.code.kernel.nodes:
            if (
                self.node.primitive is sum_p
                and node.primitive is multiply_p
                and node.output is self.node.inputs[0]
            ):
                return values[node.inputs[0]].multiply_add(values[node.inputs[1]], total)
        found: Expr = self.combine(total, values[self.node.output])
        return found
