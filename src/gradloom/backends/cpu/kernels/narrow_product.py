"""Products of narrow floats, which sum in float32.

The tiles work on words of 32 bits. Where the processor multiplies pairs of bfloat16, a word is two neighbours
along the depth, and so a product takes half the steps. Elsewhere it is one element, widened as it is copied.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.packing import pack
from gradloom.backends.cpu.kernels.product import TiledProduct
from gradloom.backends.cpu.kernels.tiling import (
    UNROLL,
    Operand,
    Roles,
    TilingSearch,
    choices_of_roles,
    odd_lines,
)
from gradloom.codegen import Expr, Index, Pointer
from gradloom.codegen.loops import Dim, Point, Span, Strides, loops, vector_loops
from gradloom.ir import Node
from gradloom.ir.sizes import ceil_div, is_static
from gradloom.ir.types import bfloat16, float32, uint16, uint32

_COPIED_TILES = 8


class _Words(NamedTuple):
    roles: Roles  # whose depth counts words
    paired: Dim | None  # the axis of the depth along which a word is a pair, as it was
    whole: tuple[bool, bool]  # for the left and the right operand, whether its pairs lie as words already


def _as_words(code: KernelCode, roles: Roles) -> _Words:
    single, (axis, extent) = _Words(roles, None, (False, False)), roles.depth[-1]
    if roles.left.value.type.dtype != bfloat16 or not code.target.has("avx512bf16"):
        return single
    if 1 not in (
        roles.left.strides[axis],
        roles.right.strides[axis],
    ):  # a copy can pair any axis
        axis, extent = next((dim for dim in reversed(roles.depth) if dim.extent % 2 == 0), roles.depth[-1])
    operands = []
    for value, strides in (roles.left, roles.right):
        if strides[axis] != 1:
            operands.append(Operand(value, {**strides, axis: 2 * strides[axis]}))
        elif extent % 2 == 0 and all(own == axis or step % 2 == 0 for own, step in strides.items()):
            operands.append(Operand(value, {own: step // 2 for own, step in strides.items()} | {axis: 1}))
        else:
            return single
    depth = [Dim(axis, ceil_div(extent, 2)) if dim.axis == axis else dim for dim in roles.depth]
    whole = roles.left.strides[axis] == 1, roles.right.strides[axis] == 1
    return _Words(replace(roles, left=operands[0], right=operands[1], depth=depth), Dim(axis, extent), whole)


class _WordSearch(TilingSearch):
    def __init__(self, code: KernelCode, roles: Roles) -> None:
        super().__init__(code, roles, float32)
        self.left_step_bytes = float32.itemsize  # or else it is copied
        self.steps_together = max(UNROLL, self.lanes)

    def _packs(self, rows: int) -> bool:
        return True


class NarrowProduct(TiledProduct):
    def __init__(self, code: KernelCode, node: Node) -> None:
        choices = (_as_words(code, roles) for roles in choices_of_roles(code, node))
        ranked = ((*_WordSearch(code, words.roles).best(), words) for words in choices)
        _, tiling, self.words = min(ranked, key=lambda found: found[0])
        self.along_depth = tiling.roles.left.strides[tiling.roles.depth[-1].axis] == 1
        if not self.words.whole[0]:
            tiling = replace(
                tiling, copied_rows=tiling.tile_rows * (1 if self.along_depth else _COPIED_TILES)
            )
        super().__init__(code, node, tiling)
        code.note += ", widened" if self.words.paired is None else ", in pairs"

    def _lay_out_copies(self) -> tuple[int, int]:
        depth, rows = self.tiling.depth_blocks.size, self.tiling.copied_rows
        self.row_pitch = odd_lines(depth, self.line)
        self.copy_step = 1 if self.along_depth else odd_lines(rows + self.lanes, self.line)
        panels = depth * self.tiling.block_columns
        return panels, panels + (rows * self.row_pitch if self.along_depth else depth * self.copy_step)

    def _start(self, operand: Operand) -> Pointer:
        start = super()._start(operand)
        return start.of(float32) if self.words.whole[operand is self.roles.right] else start

    def _multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        if self.words.paired is None:
            return left.multiply_add(right, total)
        return left.multiply_add_pairs(right, total)

    def _read(self, point: Point, start: Pointer, strides: Strides) -> list[Expr]:
        """A vector of words."""
        first, paired = point.load(start, strides), self.words.paired
        if paired is None or first.dtype == float32:
            return [first.astype(float32)]
        step = strides[paired.axis] // 2
        if paired.extent % 2 == 0:
            second = point.load(start + step, strides).reinterpret(uint16)
        else:
            exists = self.builder.index(2 * point.coordinates[paired.axis] + 1) < paired.extent
            second = point.load(start + exists.select(self.builder.index(step), 0), strides).reinterpret(
                uint16
            )
            second = exists.select(second, 0)
        return [(first.reinterpret(uint16).astype(uint32) | second.astype(uint32) << 16).reinterpret(float32)]

    def _pack(self, origin: Point, depth: Sequence[Span], columns: Span, panels: Pointer) -> None:
        pack(
            self.builder,
            self.tiling,
            self._start(self.roles.right),
            origin,
            depth,
            columns,
            panels,
            self._read,
        )

    def _row_tiles(
        self, origin: Point, depth: Sequence[Span], first: Index, stop: Index, copy: Pointer
    ) -> Iterator[tuple[Index, list[Pointer]]]:
        builder, height, width = self.builder, self.tiling.tile_rows, self.tiling.copied_rows
        if not width:
            yield from super()._row_tiles(origin, depth, first, stop, copy)
            return
        left, strides = self._start(self.roles.left), self.roles.left.strides
        for group in builder.range(first, stop, width):
            if self.along_depth:
                for inner in builder.range(0, height):
                    corner = self._point(builder.minimum(group + inner, self.rows - 1), origin)
                    cursor = builder.variable(inner * self.row_pitch)
                    for point in vector_loops(builder, depth, self.lanes, corner):
                        (copy + cursor.value).store(self._read(point, left, strides)[0])
                        cursor.value += point.lanes
                yield group, [copy + inner * self.row_pitch for inner in range(height)]
                continue
            # In vectors that never straddle two lines of the rows.
            axis, extent = self.roles.rows[-1] if self.roles.rows else Dim(-1, 1)
            lanes = math.gcd(extent, self.lanes) if is_static(extent) else 1
            start, end = group // lanes * lanes, builder.minimum(group + width, stop)
            for piece in builder.range(start, end, lanes):
                cursor = builder.variable(piece - start)
                for point in loops(
                    builder, depth, Point(self._point(piece, origin).coordinates, axis, lanes)
                ):
                    (copy + cursor.value).store(self._read(point, left, strides)[0])
                    cursor.value += self.copy_step
            for row in builder.range(group, end, height):
                yield row, [copy + (r - start) for r in self._clamped(row, height, self.rows)]
