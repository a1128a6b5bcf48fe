"""The register-tiled product behind matmul and convolution, with elementwise work fused onto its results.

for each block of depth:
    pack the right operand into panels           (they stay in the second-level cache)
    for each tile of rows:                       (read in place; they stay in the first)
        for each panel: accumulate in registers
        after the last block: run the fused nodes on the tile's rows
"""

import functools
from collections.abc import Callable, Sequence

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.loops import (
    Dim,
    Point,
    Span,
    ceil_div,
    loops,
    round_up,
    unravel,
    vector_loops,
    volume,
)
from gradloom.backends.cpu.kernels.tiling import UNROLL, choose_tiling
from gradloom.backends.cpu.pool import SCRATCH_BYTES
from gradloom.codegen import Expr, Index, Pointer
from gradloom.ir import Node

# Pseudo-axes that number a chunk's place in the grid of blocks.
_SPLIT, _BATCH, _ROW_BLOCK, _COLUMN_BLOCK = range(-5, -1)


def emit_product(code: KernelCode, node: Node) -> None:
    _Product(code, node).emit()


class _Product:
    def __init__(self, code: KernelCode, node: Node) -> None:
        self.code, self.node, self.builder, self.dtype = code, node, code.builder, node.output.type.dtype
        self.tiling = tiling = choose_tiling(code, node)
        self.roles = tiling.roles
        self.rows, self.lanes = volume(self.roles.rows), code.target.lanes(self.dtype)
        self.panel_width = tiling.tile_vectors * self.lanes
        self.panel_size = tiling.depth_blocks.size * self.panel_width
        self.packed_size = tiling.depth_blocks.size * tiling.block_columns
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
        code.note = (
            f"{self.rows}×{volume(self.roles.depth)}×{self.roles.columns.extent}, "
            f"tile {tiling.tile_rows}×{self.panel_width}, "
            f"blocks {tiling.block_rows}×{tiling.depth_blocks.size}×{tiling.block_columns}"
        )

    def emit(self) -> None:
        with self.code.phase(volume(self.grid)) as (chunk, scratch):
            self._chunk(unravel(chunk, self.grid), scratch.of(self.dtype))
        if self.tiling.splits > 1:
            self.code.shared_bytes = self.tiling.splits * self.split_size * self.dtype.itemsize
            self._combine_splits()

    def _chunk(self, place: Point, packed: Pointer) -> None:
        builder, tiling, roles = self.builder, self.tiling, self.roles
        split, batch, column_block, row_block = (
            place.coordinates[dim.axis] if dim.extent > 1 else 0 for dim in self.grid
        )
        origin = unravel(batch, roles.batch)
        first_row, first_column = row_block * tiling.block_rows, column_block * tiling.block_columns
        row_stop = builder.minimum(first_row + tiling.block_rows, self.rows)
        column_stop = builder.minimum(first_column + tiling.block_columns, roles.columns.extent)
        columns = Span(roles.columns, first_column, column_stop)
        first_block = split * tiling.blocks_per_split
        block_stop = builder.minimum(first_block + tiling.blocks_per_split, tiling.depth_blocks.count)

        for block in builder.range(first_block, block_stop):
            depth = tiling.depth_blocks.spans(builder, block)
            self._pack(origin, depth, columns, packed)
            for row in builder.range(first_row, row_stop, tiling.tile_rows):
                if tiling.splits > 1:
                    pitch = self.shared_pitch
                    results = self._shared_row(batch, row) + split * self.split_size + first_column
                else:
                    pitch, kept = tiling.block_columns, tiling.depth_blocks.count > 1
                    results = packed + self.packed_size + ((row - first_row) * pitch if kept else 0)
                    needed = self.packed_size + pitch * (tiling.block_rows if kept else tiling.tile_rows)
                    assert needed * self.dtype.itemsize <= SCRATCH_BYTES
                starts = self._row_starts(origin, row)
                for column in builder.range(0, column_stop - first_column, self.panel_width):
                    sums = self._tile(starts, depth, packed + column * tiling.depth_blocks.size)
                    self._save(sums, results + column, pitch, block > first_block)
                if tiling.splits == 1:
                    with builder.when(block + 1 >= block_stop):
                        for inner in builder.range(0, builder.minimum(tiling.tile_rows, row_stop - row)):
                            self._finish(origin, row + inner, columns, results + inner * pitch, Pointer.load)

    def _shared_row(self, batch: Index, row: Index) -> Pointer:
        return self.code.shared.of(self.dtype) + (batch * self.shared_rows + row) * self.shared_pitch

    def _pack(self, origin: Point, depth: Sequence[Span], columns: Span, packed: Pointer) -> None:
        """Copy a block of the right operand as (panel, depth, column), with zeros past the last column."""
        builder, width, strides = self.builder, self.panel_width, self.roles.right.strides
        source, _ = self.code.memory(self.roles.right.value)
        cursor = builder.variable(0)

        def store(point: Point, vectors: Sequence[Expr]) -> None:
            column = point.coordinates[columns.dim.axis] - columns.start
            for step, vector in enumerate(vectors):
                place = packed + column * self.tiling.depth_blocks.size + cursor.value + step * width
                if vector.lanes < width:
                    place.store(builder.constant(0, self.dtype, width))
                place.store(vector)

        if not self.roles.transposes:
            for outer in loops(builder, depth, origin):
                for point in vector_loops(builder, [columns], width, outer):
                    store(point, [(source + point.offset(strides)).load(point.lanes, point.step(strides))])
                cursor.value += width
            return
        for panel in vector_loops(builder, [columns], width, origin):
            cursor.value = builder.constant(0)
            for steps in vector_loops(builder, depth, UNROLL, panel):
                store(
                    panel,
                    _turned(source + steps.offset(strides), panel.lanes, panel.step(strides), steps.lanes),
                )
                cursor.value += steps.lanes * width

    def _row_starts(self, origin: Point, row: Index) -> list[Pointer]:
        """Rows past the end repeat the last, so that one tile shape serves everywhere."""
        left, _ = self.code.memory(self.roles.left.value)
        rows = [row + inner for inner in range(self.tiling.tile_rows)]
        if self.rows % self.tiling.tile_rows:
            rows = [self.builder.minimum(row, self.rows - 1) for row in rows]
        return [left + unravel(row, self.roles.rows, origin).offset(self.roles.left.strides) for row in rows]

    def _tile(self, starts: Sequence[Pointer], depth: Sequence[Span], panel: Pointer) -> list[list[Expr]]:
        builder, lanes, strides = self.builder, self.lanes, self.roles.left.strides
        zero, vectors = builder.constant(0, self.dtype, lanes), range(self.tiling.tile_vectors)
        sums = [[builder.variable(zero) for _ in vectors] for _ in starts]
        cursor = builder.variable(0)
        for steps in vector_loops(builder, depth, UNROLL):
            offset, packed = steps.offset(strides), panel + cursor.value
            for step in range(steps.lanes):
                rights = [
                    (packed + (step * self.panel_width + vector * lanes)).load(lanes) for vector in vectors
                ]
                for start, row_sums in zip(starts, sums, strict=True):
                    left = (start + offset + step * steps.step(strides)).load(lanes, 0)
                    for right, total in zip(rights, row_sums, strict=True):
                        total.value = left.multiply_add(right, total.value)
            cursor.value += steps.lanes * self.panel_width
        return [[total.value for total in row_sums] for row_sums in sums]

    def _save(self, sums: Sequence[Sequence[Expr]], results: Pointer, pitch: int, adds: Expr | bool) -> None:
        places = [
            (results + (row * pitch + vector * self.lanes), total)
            for row, row_sums in enumerate(sums)
            for vector, total in enumerate(row_sums)
        ]
        with self.builder.when(adds):
            for place, total in places:
                place.store(place.load(self.lanes) + total)
        with self.builder.when(not adds if isinstance(adds, bool) else ~adds):
            for place, total in places:
                place.store(total)

    def _finish(
        self, origin: Point, row: Index, columns: Span, results: Pointer, read: Callable[[Pointer, int], Expr]
    ) -> None:
        """Run the fused nodes, and the stores, on one row of results."""
        for point in vector_loops(self.builder, [columns], self.lanes, unravel(row, self.roles.rows, origin)):
            column = point.coordinates[columns.dim.axis] - columns.start
            self.code.compute(point, {self.node.output: read(results + column, point.lanes)})

    def _combine_splits(self) -> None:
        code, builder, count = self.code, self.builder, volume(self.roles.batch) * self.rows
        size = ceil_div(count, code.chunks_for(self.split_size * (self.tiling.splits + code.work_per_point)))

        def total(partials: Pointer, lanes: int) -> Expr:
            running = builder.variable(partials.load(lanes))
            for split in builder.range(1, self.tiling.splits):
                running.value += (partials + split * self.split_size).load(lanes)
            return running.value

        with code.phase(ceil_div(count, size)) as (chunk, _):
            for index in builder.range(chunk * size, builder.minimum(chunk * size + size, count)):
                batch, row = index // self.rows, index % self.rows
                columns = Span(self.roles.columns, 0, self.roles.columns.extent)
                self._finish(
                    unravel(batch, self.roles.batch), row, columns, self._shared_row(batch, row), total
                )


def _turned(source: Pointer, columns: int, pitch: int, steps: int) -> list[Expr]:
    """For each of `steps` consecutive elements, the vector of `columns` that lie `pitch` apart."""
    if steps != 4 or columns % 4:
        return [(source + step).load(columns, pitch) for step in range(steps)]
    # Side by side, 4×4 squares transpose with shuffles that never cross a 128-bit boundary, the cheap kind.
    a, b, c, d = (
        functools.reduce(
            Expr.followed_by, [(source + column * pitch).load(4) for column in range(j, columns, 4)]
        )
        for j in range(4)
    )

    def mixed(first: Expr, second: Expr, *picks: int) -> Expr:
        lanes = [square + pick % 4 + pick // 4 * columns for square in range(0, columns, 4) for pick in picks]
        return first.shuffle(lanes, second)

    low, high = (0, 4, 1, 5), (2, 6, 3, 7)
    pairs = [(mixed(a, b, *half), mixed(c, d, *half)) for half in (low, high)]
    return [mixed(ab, cd, *picks) for ab, cd in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
