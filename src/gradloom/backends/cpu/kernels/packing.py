"""Copying a block of a product's right operand into panels, which the register tile reads in order."""

import functools
from collections.abc import Callable, Sequence

from gradloom.backends.cpu.kernels.tiling import UNROLL, Tiling
from gradloom.codegen import Builder, Expr, Pointer
from gradloom.codegen.loops import Point, Span, Strides, loops, vector_loops
from gradloom.ir.types import computed_dtype


def pack(
    builder: Builder,
    tiling: Tiling,
    source: Pointer,
    origin: Point,
    depth: Sequence[Span],
    columns: Span,
    panels: Pointer,
    terms: Callable[[Point, Pointer, Strides], list[Expr]] = lambda point, *memory: [point.load(*memory)],
) -> None:
    """Lay the block out as (term, panel, depth, column), with zeros or copies past the last column."""
    width, strides = tiling.panel_width, tiling.roles.right.strides
    cursor = builder.variable(0)

    def store(point: Point, vectors: Sequence[Expr], apart: int) -> None:
        column = point.coordinates[columns.dim.axis] - columns.start
        for step, vector in enumerate(vectors):
            place = panels + column * tiling.depth_blocks.size + cursor.value + step * apart
            if vector.lanes < width:
                place.store(builder.constant(0, panels.dtype, width))
            place.store(vector.astype(panels.dtype))

    if not tiling.roles.transposes:
        for outer in loops(builder, depth, origin):
            for point in vector_loops(builder, [columns], width, outer, masks=True):
                vectors = terms(point, source, strides)
                store(point, vectors, tiling.depth_blocks.size * tiling.block_columns)
            cursor.value += width
        return
    for panel in vector_loops(builder, [columns], width, origin, masks=True):
        cursor.value = builder.constant(0)
        for steps in vector_loops(builder, depth, UNROLL, panel):
            corner = source + steps.offset(strides)
            store(panel, transposed(corner, panel, panel.step(strides), steps.lanes), width)
            cursor.value += steps.lanes * width


def transposed(source: Pointer, panel: Point, pitch: int, steps: int) -> list[Expr]:
    """For each of `steps` consecutive elements, the vector of the panel's columns, `pitch` apart."""
    columns = panel.lanes
    if steps != 4 or columns % 4:
        return [(source + step).load(columns, pitch, panel.count) for step in range(steps)]
    # Side by side, 4×4 squares transpose with shuffles that never cross a 128-bit boundary, the cheap kind.
    a, b, c, d = (
        functools.reduce(
            Expr.followed_by,
            [source.lane(column, pitch, panel.count).load(4) for column in range(j, columns, 4)],
        ).astype(computed_dtype(source.dtype))
        for j in range(4)
    )

    def mixed(first: Expr, second: Expr, *picks: int) -> Expr:
        lanes = [square + pick % 4 + pick // 4 * columns for square in range(0, columns, 4) for pick in picks]
        return first.shuffle(lanes, second)

    low, high = (0, 4, 1, 5), (2, 6, 3, 7)
    pairs = [(mixed(a, b, *half), mixed(c, d, *half)) for half in (low, high)]
    return [mixed(ab, cd, *picks) for ab, cd in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
