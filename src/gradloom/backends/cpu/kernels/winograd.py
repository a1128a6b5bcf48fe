"""Convolution with fewer multiplications: Winograd's minimal filtering, along one axis.

Where a window slides, m neighbouring results of r taps each read only m + r - 1 inputs. Read as polynomials,
they follow from that many products, one for each point at which the polynomials are evaluated. So two results
of five taps take 6 multiplications in place of 10, and two of three take 4 in place of 6. A weight's gradient
is the same with results and taps exchanged.

A second axis would save more, but be less accurate. With one, sums err about as much as direct ones.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.packing import pack
from gradloom.backends.cpu.kernels.product import Reader, Tile, TiledProduct
from gradloom.backends.cpu.kernels.tiling import Operand, Roles, TilingSearch, choices_of_roles, odd_lines
from gradloom.codegen import Expr, Index, Pointer
from gradloom.codegen.loops import (
    Dim,
    Point,
    Span,
    Strides,
    coalesce,
    loops,
    unravel,
    vector_loops,
    volume,
)
from gradloom.ir import Array, Node
from gradloom.ir.sizes import ceil_div, estimate, is_at_most, is_static, magnitude
from gradloom.ir.types import int64

# By the window's size. Infinity is one more. Of the points tried, none rounded clearly less.
_POINTS = {3: (0, 1, -1), 5: (0, 0.75, -0.75, 1.5, -1.5)}
# With less than these, the transforms cost what they save.
_LEAST_ADJACENT, _LEAST_COLUMNS, _LEAST_ROWS_AND_DEPTH = 16, 32, 64
_LEAST_ODD = 7  # the half-empty last pair of a shorter axis wastes what the others save
_RESULT = -6  # a pseudo-axis, along a group of neighbouring results


class Sliding(NamedTuple):
    """A product whose left operand takes the same step along one axis of the rows and one of the depth."""

    grouped: Roles  # in which a step along those axes passes a whole group
    results: Dim  # that axis of the rows, and the size of its groups
    taps: Dim
    left_step: int
    right_step: int
    # The axis that is taken in pairs, where its size may be odd. The last pair then has one member.
    ragged: Dim | None

    @property
    def terms(self) -> int:
        return self.results.extent + self.taps.extent - 1


def find_sliding(code: KernelCode, node: Node) -> Sliding | None:
    for roles in choices_of_roles(code, node, merged=False):
        left, right = roles.left.strides, roles.right.strides
        if not is_at_most(_LEAST_COLUMNS, roles.columns.extent) or right[roles.columns.axis] != 1:
            continue
        for row, step in ((r, d) for r in roles.rows for d in roles.depth if left[r.axis] == left[d.axis]):
            window, along = sorted((row, step), key=lambda dim: magnitude(dim.extent))
            if window.extent in _POINTS and (along.extent % 2 == 0 or estimate(along.extent) >= _LEAST_ODD):
                results, taps = (dim if dim is window else Dim(dim.axis, 2) for dim in (row, step))
                ragged = None if along.extent % 2 == 0 else along
                grouped = _grouped(roles, results, taps, ragged)
                if _pays(grouped):
                    return Sliding(grouped, results, taps, left[row.axis], right[step.axis], ragged)
    return None


def _apart(ragged: Dim | None) -> Strides:
    """Strides that keep its loop from merging with another."""
    return {} if ragged is None else {ragged.axis: 1}


def _grouped(roles: Roles, results: Dim, taps: Dim, ragged: Dim | None) -> Roles:
    sizes = dict([results, taps])
    left, right = (
        Operand(value, {axis: stride * sizes.get(axis, 1) for axis, stride in strides.items()})
        for value, strides in (roles.left, roles.right)
    )
    rows, depth = (
        [
            Dim(axis, ceil_div(extent, sizes.get(axis, 1)))
            for axis, extent in dims
            if extent != sizes.get(axis, 1)
        ]
        for dims in (roles.rows, roles.depth)
    )
    return Roles(
        left,
        right,
        roles.batch,
        rows,
        roles.columns,
        coalesce(depth, [left.strides, right.strides, _apart(ragged)]),
    )


def _pays(grouped: Roles) -> bool:
    if min(estimate(volume(grouped.rows)), estimate(volume(grouped.depth))) < _LEAST_ROWS_AND_DEPTH:
        return False
    strides = grouped.left.strides
    rows = coalesce(grouped.rows, [strides])
    if strides[grouped.depth[-1].axis] == 1:
        return is_at_most(_LEAST_ADJACENT, grouped.depth[-1].extent)
    return len(rows) == 1 and is_static(rows[0].extent) and strides[rows[0].axis] == 1


@functools.cache
def transforms(results: int, taps: int) -> tuple[Array, Array, Array]:
    """The matrices of `outputs @ ((inputs @ x) * (weights @ w))`, which is the correlation of x with w."""
    points = _POINTS[max(results, taps)]

    def evaluation(coefficients: int) -> Array:
        return np.vstack([np.vander(points, coefficients, increasing=True), np.eye(coefficients)[-1]])

    inputs = np.linalg.inv(evaluation(results + taps - 1)).T
    # A row that ends in 1 takes one multiplication less. Its entries are then short binary fractions.
    scales = np.array([row[abs(row) > 1e-9][-1:] for row in inputs])
    return (inputs / scales).round(9), evaluation(taps) * scales, evaluation(results).T


def _transformed(matrix: Array, vectors: Sequence[Expr]) -> list[Expr]:
    def combination(row: list[float]) -> Expr:
        (factor, total), *rest = [pair for pair in zip(row, vectors, strict=True) if pair[0]][::-1]
        total = total if factor == 1 else total * factor
        for factor, vector in rest:
            total = vector.multiply_add(factor, total)
        return total

    return list(map(combination, matrix.tolist()))


class WinogradProduct(TiledProduct):
    """Both operands are transformed as they are copied. Each term is a product of grouped rows."""

    def __init__(self, code: KernelCode, node: Node, sliding: Sliding) -> None:
        self.sliding, self.grouped, self.terms = sliding, sliding.grouped, sliding.terms
        self.inputs, self.weights, self.outputs = transforms(sliding.results.extent, sliding.taps.extent)
        dtype, group = node.output.type.dtype, sliding.results.extent
        tiling = TilingSearch(code, self.grouped, dtype, self.terms).best()[1]
        self.height, lanes = tiling.tile_rows, code.target.lanes(dtype)
        self.along_depth = self.grouped.left.strides[self.grouped.depth[-1].axis] == 1
        # Where the rows lie side by side, enough of them are copied together to fill whole vectors.
        tiles = min(lanes // math.gcd(self.height, lanes), _LEAST_ROWS_AND_DEPTH // self.height)
        together = self.height if self.along_depth else self.height * tiles
        roles = replace(self.grouped, rows=[*self.grouped.rows, Dim(_RESULT, group)])
        tiling = replace(tiling, tile_rows=self.height * group, block_rows=tiling.block_rows * group)
        super().__init__(code, node, replace(tiling, roles=roles, copied_rows=together))
        code.note += f", Winograd {group}×{sliding.taps.extent}"

    def _lay_out_copies(self) -> tuple[int, int]:
        depth, rows = self.tiling.depth_blocks.size, self.tiling.copied_rows
        self.row_pitch, self.copy_step = odd_lines(depth, self.line), 1 if self.along_depth else rows
        self.term_panels, self.term_rows = depth * self.tiling.block_columns, rows * self.row_pitch
        self.term_sums = self.height * self.panel_width
        self.terms_offset = self.terms * (self.term_panels + self.term_rows)
        return self.terms * self.term_panels, self.terms_offset + self.terms * self.term_sums

    def _point(self, row: Index, origin: Point) -> Point:
        point, (axis, size) = super()._point(row, origin), self.sliding.results
        return point.at(axis, point.coordinates.get(axis, 0) * size + point.coordinates[_RESULT])

    def _is_whole(self, group: Point, pairs: Dim) -> Expr | None:
        """Whether the group has its second member along that axis. None if all have."""
        ragged = self.sliding.ragged
        if ragged is None or ragged.axis != pairs.axis:
            return None
        return self.builder.index(2 * group.coordinates[ragged.axis] + 1) < ragged.extent

    def _finish(self, origin: Point, row: Index, columns: Span, results: Pointer, read: Reader) -> None:
        exists: Expr | bool = True
        ragged = self.sliding.ragged
        if ragged is not None and ragged.axis == self.sliding.results.axis:
            exists = self._point(row, origin).coordinates[ragged.axis] < ragged.extent
        with self.builder.when(exists):
            super()._finish(origin, row, columns, results, read)

    def _pack(self, origin: Point, depth: Sequence[Span], columns: Span, panels: Pointer) -> None:
        def terms(point: Point, start: Pointer, strides: Strides) -> list[Expr]:
            taps, step = range(self.sliding.taps.extent), self.sliding.right_step
            if (whole := self._is_whole(point, self.sliding.taps)) is not None:
                second = point.load(start + whole.select(self.builder.index(step), 0), strides)
                return _transformed(self.weights, [point.load(start, strides), whole.select(second, 0)])
            return _transformed(self.weights, [point.load(start + k * step, strides) for k in taps])

        pack(self.builder, self.tiling, self._start(self.roles.right), origin, depth, columns, panels, terms)

    def _left_row(self, row: Index, origin: Point) -> tuple[Pointer, Expr | None]:
        """Where a grouped row starts, and whether it is whole."""
        left = self.grouped.left
        rows = coalesce(self.grouped.rows, [left.strides, _apart(self.sliding.ragged)])
        group = unravel(self.builder.minimum(row, volume(rows) - 1), rows, origin)
        start = self.code.memory(left.value)[0] + group.offset(left.strides)
        return start, self._is_whole(group, self.sliding.results)

    def _copy(self, row: tuple[Pointer, Expr | None], point: Point, lanes: int, target: Pointer) -> None:
        """Only a pair's second member needs the last input, so without one any other will do."""
        (start, whole), step = row, self.sliding.left_step
        whole = self._is_whole(point, self.sliding.taps) if whole is None else whole
        offsets: list[Index] = [k * step for k in range(self.terms)]
        if whole is not None:
            offsets[-1] = whole.select(self.builder.index(offsets[-1]), 0)
        source = start + point.offset(self.grouped.left.strides)
        for term, vector in enumerate(_transformed(self.inputs, [(source + x).load(lanes) for x in offsets])):
            (target + term * self.term_rows).store(vector)

    def _row_tiles(
        self, origin: Point, depth: Sequence[Span], first: Index, stop: Index, copy: Pointer
    ) -> Iterator[tuple[Index, list[Pointer]]]:
        builder, size, width = self.builder, self.sliding.results.extent, self.tiling.copied_rows
        count = volume(self.grouped.rows)
        for group in builder.range(first // size, stop // size, width):
            if self.along_depth:
                for inner in builder.range(0, width):
                    source = self._left_row(group + inner, origin)
                    cursor = builder.variable(inner * self.row_pitch)
                    for point in vector_loops(builder, depth, self.lanes):
                        self._copy(source, point, point.lanes, copy + cursor.value)
                        cursor.value += point.lanes
                yield group * size, [copy + n * self.row_pitch for n in range(width)]
                continue
            start, cursor = builder.minimum(group, count - width), builder.variable(0)
            source = self._left_row(start, origin)
            for point in loops(builder, depth):
                self._copy(source, point, width, copy + cursor.value)
                cursor.value += width
            for row in builder.range(group, builder.minimum(group + width, stop // size), self.height):
                yield row * size, [copy + (r - start) for r in self._clamped(row, self.height, count)]

    def _multiply(self, tile: Tile, scratch: Pointer) -> None:
        builder, terms, width = self.builder, scratch + self.terms_offset, self.panel_width
        squares = builder.variable(builder.constant(0, self.dtype, width))
        for term in builder.range(0, self.terms):
            starts = [start + term * self.term_rows for start in tile.starts]
            sums = self._sums(starts, tile.depth, tile.panel + term * self.term_panels)
            for place, total in enumerate(itertools.chain(*sums)):
                (terms + term * self.term_sums + place * self.lanes).store(total)
        for row in builder.range(0, self.terms * self.height):
            total = (terms + row * width).load(width)
            squares.value = total.multiply_add(total, squares.value)
        # The transforms would turn an infinity into NaN, and may overflow where the result does not.
        wild = (~(squares.value < math.inf)).any()
        with builder.when(wild):
            self._multiply_directly(tile)
        with builder.when(~wild):
            for row in builder.range(0, self.height):
                own = [(terms + row * width + n * self.term_sums).load(width) for n in range(self.terms)]
                results = tile.results + row * self.sliding.results.extent * self.pitch
                self._save([[total] for total in _transformed(self.outputs, own)], results, tile.adds)

    def _multiply_directly(self, tile: Tile) -> None:
        builder, sliding, left, right = self.builder, self.sliding, self.grouped.left, self.grouped.right
        stop = builder.minimum(tile.column + self.panel_width, self.roles.columns.extent)
        panel, size = Span(self.roles.columns, tile.column, stop), sliding.results.extent
        for inner in builder.range(0, self.tiling.tile_rows):
            row = tile.row + inner
            inputs, whole = self._left_row(row // size, tile.origin)
            member = builder.index(row % size)
            inputs += (member if whole is None else whole.select(member, 0)) * sliding.left_step
            for columns in vector_loops(builder, [panel], self.panel_width, tile.origin):
                weights = self.code.memory(right.value)[0] + columns.offset(right.strides)
                total = builder.variable(builder.constant(0, self.dtype, columns.lanes))
                for point in loops(builder, tile.depth):
                    paired = self._is_whole(point, sliding.taps)
                    for k in builder.range(
                        0, sliding.taps.extent if paired is None else paired.astype(int64) + 1
                    ):
                        x = (inputs + point.offset(left.strides) + k * sliding.left_step).load()
                        w = (weights + point.offset(right.strides) + k * sliding.right_step).load(
                            columns.lanes
                        )
                        total.value = x.multiply_add(w, total.value)
                self._save([[total.value]], tile.results + inner * self.pitch, tile.adds)
