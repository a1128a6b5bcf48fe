"""The register-tiled product behind matmul and convolution, with elementwise work fused onto its results.

for each block of depth:
    pack the right operand into panels           (unless few rows use it; they stay in the second-level cache)
    for each tile of rows:                       (usually read in place; they stay in the first)
        for each panel: accumulate in registers
        after the last block: run the fused nodes on the tile's rows
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.packing import pack
from gradloom.backends.cpu.kernels.tiling import LINE_BYTES, UNROLL, Operand, Tiling, odd_lines
from gradloom.backends.cpu.pool import SCRATCH_BYTES
from gradloom.codegen import Expr, Index, Pointer
from gradloom.codegen.loops import Dim, Point, Span, loops, unravel, vector_loops, volume
from gradloom.ir import Node
from gradloom.ir.formulas import shown
from gradloom.ir.sizes import bounds, ceil_div, estimate, is_at_most, round_up
from gradloom.ir.types import computed_dtype

# Pseudo-axes that number a chunk's place in the grid of blocks.
_SPLIT, _BATCH, _ROW_BLOCK, _COLUMN_BLOCK = range(-5, -1)


Reader: TypeAlias = Callable[[Pointer, Point], Expr]  # of a vector of finished sums


class Tile(NamedTuple):
    """One register tile's share of a block of depth."""

    origin: Point
    row: Index
    column: Index
    depth: Sequence[Span]
    starts: Sequence[Pointer]  # of its rows
    panel: Pointer
    results: Pointer
    adds: Expr | bool  # whether the results hold earlier blocks' sums


def _load(sums: Pointer, point: Point) -> Expr:
    return sums.load(point.lanes, 1, point.count)


class TiledProduct:
    def __init__(self, code: KernelCode, node: Node, tiling: Tiling) -> None:
        self.code, self.node, self.builder = code, node, code.builder
        self.dtype = computed_dtype(node.output.type.dtype)
        self.tiling, self.roles = tiling, tiling.roles
        self.rows, self.lanes = volume(self.roles.rows), code.target.lanes(self.dtype)
        self.panel_width, self.line = tiling.panel_width, LINE_BYTES // self.dtype.itemsize
        self.grid = [
            Dim(_SPLIT, tiling.splits),
            Dim(_BATCH, volume(self.roles.batch)),
            Dim(_COLUMN_BLOCK, ceil_div(self.roles.columns.extent, tiling.block_columns)),
            Dim(_ROW_BLOCK, ceil_div(self.rows, tiling.block_rows)),
        ]
        # Where chunks split the depth, partial results are shared, as (split, batch, row, column).
        self.shared_pitch = round_up(self.roles.columns.extent, self.panel_width)
        self.shared_rows = round_up(self.rows, tiling.tile_rows)
        self.split_size = volume(self.roles.batch) * self.shared_rows * self.shared_pitch
        self.pitch = self.shared_pitch if tiling.splits != 1 else tiling.block_columns
        # Scratch holds the panels, any copied rows, and the sums: a whole block's if they span depth blocks.
        self.keeps_sums = tiling.splits == 1 and tiling.depth_blocks.count != 1
        self.left_copy_offset, self.sums_offset = self._lay_out_copies()
        sums_size = tiling.block_columns * (tiling.block_rows if self.keeps_sums else tiling.tile_rows)
        assert is_at_most((self.sums_offset + sums_size) * self.dtype.itemsize, SCRATCH_BYTES)
        sizes = "×".join(map(shown, (self.rows, volume(self.roles.depth), self.roles.columns.extent)))
        blocks = tiling.block_rows, tiling.depth_blocks.size, tiling.block_columns
        largest = "×".join(f"{bounds(size)[1]:.0f}" for size in blocks)
        code.note = f"{sizes}, tile {tiling.tile_rows}×{self.panel_width}, blocks {largest}"

    def _lay_out_copies(self) -> tuple[int, int]:
        """Where in the scratch memory the panels end, and where the copied rows do."""
        depth, self.copy_step = self.tiling.depth_blocks.size, odd_lines(self.tiling.copied_rows, self.line)
        return depth * self.tiling.block_columns, depth * (self.tiling.block_columns + self.copy_step)

    def emit(self) -> None:
        with self.code.phase(volume(self.grid)) as (chunk, scratch):
            self._chunk(unravel(chunk, self.grid), scratch.of(self.dtype))
        if self.tiling.splits != 1:
            self.code.shared_bytes = self.tiling.splits * self.split_size * self.dtype.itemsize
            self._combine_splits()

    def _chunk(self, place: Point, scratch: Pointer) -> None:
        builder, tiling, roles = self.builder, self.tiling, self.roles
        split, batch, column_block, row_block = (
            place.coordinates[dim.axis] if dim.extent != 1 else 0 for dim in self.grid
        )
        origin = unravel(batch, roles.batch)
        first_row, first_column = row_block * tiling.block_rows, column_block * tiling.block_columns
        row_stop = builder.minimum(first_row + tiling.block_rows, self.rows)
        column_stop = builder.minimum(first_column + tiling.block_columns, roles.columns.extent)
        columns = Span(roles.columns, first_column, column_stop)
        first_block = split * tiling.blocks_per_split
        block_stop = builder.minimum(first_block + tiling.blocks_per_split, tiling.depth_blocks.count)
        panels, left_copy, sums = scratch, scratch + self.left_copy_offset, scratch + self.sums_offset
        if not tiling.packs:
            panels = self._start(roles.right) + origin.offset(roles.right.strides) + first_column

        for block in builder.range(first_block, block_stop):
            depth, last = tiling.depth_blocks.spans(builder, block), block + 1 >= block_stop
            if tiling.packs:
                self._pack(origin, depth, columns, panels)
            for row, starts in self._row_tiles(origin, depth, first_row, row_stop, left_copy):
                if tiling.splits != 1:
                    results = self._shared_row(batch, row) + split * self.split_size + first_column
                else:
                    results = sums + ((row - first_row) * self.pitch if self.keeps_sums else 0)
                for column in builder.range(0, column_stop - first_column, self.panel_width):
                    with builder.when(tiling.splits == 1 and last):
                        self._prefetch(origin.at(roles.columns.axis, first_column + column), row)
                    panel = panels + column * (tiling.depth_blocks.size if tiling.packs else 1)
                    tile = Tile(
                        origin,
                        row,
                        first_column + column,
                        depth,
                        starts,
                        panel,
                        results + column,
                        block > first_block,
                    )
                    self._multiply(tile, scratch)
                if tiling.splits == 1:
                    with builder.when(last):
                        self._finish_tile(origin, row, row_stop, columns, results)

    def _pack(self, origin: Point, depth: Sequence[Span], columns: Span, panels: Pointer) -> None:
        pack(self.builder, self.tiling, self._start(self.roles.right), origin, depth, columns, panels)

    def _start(self, operand: Operand) -> Pointer:
        return self.code.memory(operand.value)[0]

    def _multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return left.multiply_add(right, total)

    def _multiply(self, tile: Tile, scratch: Pointer) -> None:
        self._save(self._sums(tile.starts, tile.depth, tile.panel), tile.results, tile.adds)

    def _point(self, row: Index, origin: Point) -> Point:
        return unravel(row, self.roles.rows, origin)

    def _clamped(self, first: Index, count: int, limit: int) -> list[Index]:
        """Rows past the end repeat the last, so that one tile shape serves everywhere."""
        rows = [first + inner for inner in range(count)]
        return [self.builder.minimum(row, limit - 1) for row in rows] if limit % count != 0 else rows

    def _finish_tile(self, origin: Point, row: Index, stop: Index, columns: Span, results: Pointer) -> None:
        for inner in self.builder.range(0, self.builder.minimum(self.tiling.tile_rows, stop - row)):
            self._finish(origin, row + inner, columns, results + inner * self.pitch, _load)

    def _prefetch(self, corner: Point, row: Index) -> None:
        """Ask now for what the fused nodes will touch, so that it arrives while the tile is summed."""
        if len(self.roles.rows) > 1:  # finding each row would cost more than it saves
            return
        kernel, cached = self.code.kernel, self.code.target.level2_bytes
        read = {access.buffer for access in kernel.reads.values()}
        far = {
            v: a
            for v, a in kernel.writes.items()
            if estimate(v.type.nbytes) > 2 * cached and a.buffer not in read
        }
        for value, access in (kernel.reads | far).items():
            if access.buffer and access in self.code.streams and not access.layout.repeats:
                pointer, strides = self.code.memory(value)
                for inner in range(self.tiling.tile_rows if strides[self.roles.columns.axis] == 1 else 0):
                    start = pointer + unravel(row + inner, self.roles.rows, corner).offset(strides)
                    for column in range(0, self.panel_width, self.line):
                        (start + column).prefetch()

    def _shared_row(self, batch: Index, row: Index) -> Pointer:
        return self.code.shared.of(self.dtype) + (batch * self.shared_rows + row) * self.shared_pitch

    def _row_tiles(
        self, origin: Point, depth: Sequence[Span], first: Index, stop: Index, copy: Pointer
    ) -> Iterator[tuple[Index, list[Pointer]]]:
        """Each tile's first row, and where its rows start in the left operand or in a copy of them."""
        builder, height, width = self.builder, self.tiling.tile_rows, self.tiling.copied_rows
        left, strides = self._start(self.roles.left), self.roles.left.strides
        if not width:
            for row in builder.range(first, stop, height):
                rows = self._clamped(row, height, self.rows)
                yield row, [left + self._point(r, origin).offset(strides) for r in rows]
            return
        for group in builder.range(first, stop, width):
            start, cursor = builder.minimum(group, self.rows - width), builder.variable(0)
            for point in loops(builder, depth, origin):
                (copy + cursor.value).store((left + point.offset(strides) + start).load(width))
                cursor.value += self.copy_step
            for row in builder.range(group, builder.minimum(group + width, stop), height):
                yield row, [copy + (r - start) for r in self._clamped(row, height, self.rows)]

    def _steps(self, depth: Sequence[Span]) -> Iterator[Point]:
        """A few at a time. Copies have their steps in one run, so short inner loops cost them nothing."""
        inner = depth[-1].dim.extent
        if len(depth) == 1 or not (self.tiling.packs and self.tiling.copied_rows) or inner % UNROLL == 0:
            yield from vector_loops(self.builder, depth, UNROLL)
            return
        count = self.builder.index(functools.reduce(operator.mul, (stop - start for _, start, stop in depth)))
        for _ in self.builder.range(0, count // UNROLL):
            yield Point(lanes=UNROLL)
        for _ in self.builder.range(0, count % UNROLL):
            yield Point()

    def _sums(self, starts: Sequence[Pointer], depth: Sequence[Span], panel: Pointer) -> list[list[Expr]]:
        builder, lanes, strides = self.builder, self.lanes, self.roles.left.strides
        zero, vectors = builder.constant(0, self.dtype, lanes), range(self.panel_width // lanes)
        sums = [[builder.variable(zero) for _ in vectors] for _ in starts]
        cursor = builder.variable(0)
        for steps in self._steps(depth):
            if self.tiling.packs:
                packed, pitch = panel + cursor.value * self.panel_width, self.panel_width
            else:
                packed, pitch = (
                    panel + steps.offset(self.roles.right.strides),
                    steps.step(self.roles.right.strides),
                )
            if self.tiling.copied_rows:
                offset, stride = cursor.value * self.copy_step, self.copy_step
            else:
                offset, stride = builder.index(steps.offset(strides)), steps.step(strides)
            for step in range(steps.lanes):
                rights = [(packed + (step * pitch + vector * lanes)).load(lanes) for vector in vectors]
                for start, row_sums in zip(starts, sums, strict=True):
                    left = (start + offset + step * stride).load(lanes, 0)
                    for right, total in zip(rights, row_sums, strict=True):
                        total.value = self._multiply_add(left, right, total.value)
            cursor.value += steps.lanes
        return [[total.value for total in row_sums] for row_sums in sums]

    def _save(self, sums: Sequence[Sequence[Expr]], results: Pointer, adds: Expr | bool) -> None:
        places = [
            (results + (row * self.pitch + vector * self.lanes), total)
            for row, row_sums in enumerate(sums)
            for vector, total in enumerate(row_sums)
        ]
        with self.builder.when(adds):
            for place, total in places:
                place.store(place.load(total.lanes) + total)
        with self.builder.when(not adds if isinstance(adds, bool) else ~adds):
            for place, total in places:
                place.store(total)

    def _finish(
        self,
        origin: Point,
        row: Index,
        columns: Span,
        results: Pointer,
        read: Reader,
    ) -> None:
        """Run the fused nodes, and the stores, on one row of results."""
        for point in self.code.vector_loops([columns], self.lanes, self._point(row, origin)):
            column = point.coordinates[columns.dim.axis] - columns.start
            total = read(results + column, point).astype(self.node.output.type.dtype)
            self.code.compute(point, {self.node.output: total})

    def _combine_splits(self) -> None:
        code, builder, count = self.code, self.builder, volume(self.roles.batch) * self.rows
        size = ceil_div(count, code.chunks_for(self.split_size * (self.tiling.splits + code.work_per_point)))

        def total(partials: Pointer, point: Point) -> Expr:
            running = builder.variable(_load(partials, point))
            for split in builder.range(1, self.tiling.splits):
                running.value += _load(partials + split * self.split_size, point)
            return running.value

        with code.phase(ceil_div(count, size)) as (chunk, _):
            for index in builder.range(chunk * size, builder.minimum(chunk * size + size, count)):
                batch, row = index // self.rows, index % self.rows
                columns = Span(self.roles.columns, 0, self.roles.columns.extent)
                self._finish(
                    unravel(batch, self.roles.batch), row, columns, self._shared_row(batch, row), total
                )
