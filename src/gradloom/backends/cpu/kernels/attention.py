"""Attention by blocks: a few keys meet a few queries at a time, and their scores never leave the cache.

Scores are held transposed, with vectors along the queries. So a query's maximum and total build up in its
own lane, and every product reads its other operand a number at a time.

for each group of queries:                 (transposed into panels, in the second-level cache)
    for each block of keys that it may see:
        for each panel: scores, weights, and their share of the results
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.packing import transposed
from gradloom.backends.cpu.pool import SCRATCH_BYTES
from gradloom.codegen import Expr, Index, Pointer, elementary
from gradloom.codegen.loops import (
    Blocks,
    Dim,
    Memory,
    Point,
    Span,
    dense_strides,
    loops,
    unravel,
    vector_loops,
    volume,
    whole,
)
from gradloom.ir import Node, Value
from gradloom.ir.sizes import ceil_div, is_at_most, is_static, minimum, round_up
from gradloom.ir.types import uint64
from gradloom.ops.attention import Attending, AttendingBackward, Extras
from gradloom.ops.threefry import threefry, unit_interval

_LARGEST_GROUP = 256  # of queries. It repays fetching each block of keys
_TILES_IN_BLOCK = 8
_GROUP = -2  # a pseudo-axis, for a group's number


class Matrix(NamedTuple):
    """Part of the scratch memory. Products read their left operand with any steps."""

    start: Pointer
    row_step: int
    column_step: int = 1

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.start + row * self.row_step + column * self.column_step

    @property
    def T(self) -> "Matrix":
        return Matrix(self.start, self.column_step, self.row_step)


class Panel(NamedTuple):
    """One vector's worth of queries, and the keys of one block that they may see."""

    point: Point  # at its first query, and the block's first key
    place: Index  # of that query in its group
    keys: Index


class _AttentionBlocks:
    """What both directions share. `copies` is how many matrices they keep for each group of queries."""

    def __init__(self, code: KernelCode, node: Node, copies: int) -> None:
        self.code, self.node, self.builder, self.settings = code, node, code.builder, Attending.of(node)
        self.query, self.key, self.value = node.inputs[:3]
        self.extras, self.dtype = Extras.named(self.settings.extras, node.inputs), self.query.type.dtype
        *batch, self.queries, self.depth = self.query.type.shape
        self.keys, self.width = self.value.type.shape[-2:]
        self.batch = [Dim(axis, extent) for axis, extent in enumerate(batch) if extent != 1]
        self.rows, self.columns = len(batch), len(batch) + 1  # the last two axes of every operand
        self.lanes = max(2 * code.target.lanes(self.dtype), 4)
        self.height = 8 if code.target.registers >= 32 else 6
        self.block = _TILES_IN_BLOCK * self.height
        self.skips = self.settings.causal
        pitch = self._pitch(max(self.depth, self.width))
        room = SCRATCH_BYTES // self.dtype.itemsize - 4 * self.block * pitch
        fitting = room // (copies * pitch + 2 * self.block + 8) // self.lanes * self.lanes
        self.group = min(_LARGEST_GROUP, fitting)
        if is_static(self.queries):
            self.group = round_up(ceil_div(self.queries, ceil_div(self.queries, self.group)), self.lanes)
        self.groups = Dim(_GROUP, ceil_div(self.queries, self.group))
        self.work = volume(self.batch) * self.queries * self.keys * ceil_div(self.depth + self.width, 2)
        code.note = f"blocks {self.group}×{self.block}"

    def _pitch(self, width: int) -> int:
        return round_up(width, self.lanes // 2)

    def _allocator(self, scratch: Pointer) -> Callable[[int, int], Matrix]:
        used = 0

        def allocate(rows: int, pitch: int) -> Matrix:
            nonlocal used
            used += rows * pitch
            assert used * self.dtype.itemsize <= SCRATCH_BYTES
            return Matrix(scratch.of(self.dtype) + (used - rows * pitch), pitch)

        return allocate

    def _panels(self, allocate: Callable[[int, int], Matrix], rows: int) -> Callable[[Index], Matrix]:
        """Room for a group with its queries as columns. It gives the panel that starts at a query."""
        start = allocate(self.group, rows).start
        return lambda place: Matrix(start + place * rows, self.lanes)

    def _elements(self, first: Point, count: Index, width: int) -> Iterator[tuple[Point, Index, Index]]:
        """Vectors along `count` rows of an operand, with their rows and columns from the first."""
        for row in self.builder.range(0, count):
            start = first.at(self.rows, first.coordinates[self.rows] + row)
            for point in vector_loops(self.builder, whole([Dim(self.columns, width)]), self.lanes, start):
                yield point, row, point.coordinates[self.columns]

    def _fetch(
        self, value: Value, first: Point, count: Index, copy: Matrix, multiple: int, factor: float = 1
    ) -> None:
        """Copy rows, and pad them with zeros to whole tiles: leftovers might be subnormal, and so slow."""
        width, zeros = value.type.shape[-1], self.builder.constant(0, self.dtype, copy.row_step)
        padded = (count + (multiple - 1)) // multiple * multiple
        for row in self.builder.range(count if width == copy.row_step else 0, padded):
            copy.at(row).store(zeros)
        for point, row, column in self._elements(first, count, width):
            copy.at(row, column).store(self.code.load(value, point) * factor)

    def _transpose(self, source: Matrix, target: Matrix, rows: int, columns: int) -> None:
        for row in vector_loops(self.builder, whole([Dim(0, rows)]), self.lanes // 2):
            for column in vector_loops(self.builder, whole([Dim(0, columns)]), 4):
                i, j = row.coordinates[0], column.coordinates[0]
                for step, vector in enumerate(
                    transposed(source.at(i, j), row, source.row_step, column.lanes)
                ):
                    target.at(j + step, i).store(vector)

    def _tile(
        self, left: Matrix, right: Matrix, depth: tuple[Index, Index], sums: Sequence[Expr]
    ) -> list[Expr]:
        """`sums`, plus the product of as many rows of `left` with a vector's columns of `right`."""
        totals = [self.builder.variable(total) for total in sums]
        for step in self.builder.range(*depth):
            vector = right.at(step).load(sums[0].lanes)
            for row, total in enumerate(totals):
                total.value = left.at(row, step).load(vector.lanes, 0).multiply_add(vector, total.value)
        return [total.value for total in totals]

    def _zeros(self, lanes: int) -> list[Expr]:
        return [self.builder.constant(0, self.dtype, lanes)] * self.height

    def _by_keys(self, block: Matrix, panel: Matrix, depth: int, keys: Index, results: Matrix) -> None:
        """Each key's row of `block` with each query's column of `panel`."""
        for key in self.builder.range(0, keys, self.height):
            left = block._replace(start=block.at(key))
            for row, total in enumerate(self._tile(left, panel, (0, depth), self._zeros(self.lanes))):
                results.at(key + row).store(total)

    def _over_keys(
        self,
        block: Matrix,
        weights: Matrix,
        width: int,
        keys: Index,
        sums: Matrix,
        factor: Expr | None = None,
    ) -> None:
        """Multiply each query's column of `sums` by `factor`, and add the rows of `block` under `weights`."""
        for features in vector_loops(self.builder, whole([Dim(0, width)]), self.height):
            first = features.coordinates[0]
            left, zeros = (
                block.T._replace(start=block.at(0, first)),
                self._zeros(self.lanes)[: features.lanes],
            )
            for row, total in enumerate(self._tile(left, weights, (0, keys), zeros)):
                old = sums.at(first + row).load(self.lanes)
                sums.at(first + row).store(old + total if factor is None else old.multiply_add(factor, total))

    def _group(self, point: Point) -> tuple[Point, Index]:
        """Its first query, and how many it has."""
        first = point.coordinates[_GROUP] * self.group
        return point.at(self.rows, first), self.builder.minimum(self.group, self.queries - first)

    def _along_queries(self, group: Point, count: Index, start: Index = 0) -> Iterator[tuple[Point, Index]]:
        """Each panel's queries as a point, and the place of the first in its group."""
        is_even = is_static(self.queries) and self.queries % self.lanes == 0
        for place in self.builder.range(start, count, self.lanes):
            left = None if is_even else self.builder.index(count - place).at_most(self.lanes)
            first = group.at(self.rows, group.coordinates[self.rows] + place)
            yield Point(first.coordinates, self.rows, self.lanes, left), place

    def _blocks(self, group: Point, count: Index) -> Iterator[tuple[Point, Index]]:
        """The first key of each block, and how many it has."""
        stop = (
            self.builder.minimum(self.keys, group.coordinates[self.rows] + count) if self.skips else self.keys
        )
        for first in self.builder.range(0, stop, self.block):
            yield group.at(self.rows, first), self.builder.minimum(self.block, stop - first)

    def _first_to_see(self, key: Index, group: Point) -> Index:
        """The place of that query in its group."""
        return self.builder.index(key - group.coordinates[self.rows]).at_least(0) if self.skips else 0

    def _meetings(self, group: Point, count: Index, block: Point, keys: Index) -> Iterator[Panel]:
        first_key = block.coordinates[self.rows]
        start = self._first_to_see(first_key, group) // self.lanes * self.lanes
        for point, place in self._along_queries(group, count, start):
            seen = keys
            if self.skips:
                reach = point.coordinates[self.rows] + self.lanes - first_key
                seen = self.builder.minimum(keys, (reach + (self.height - 1)) // self.height * self.height)
            yield Panel(point.at(self.columns, first_key), place, seen)

    def _rows_of(self, panel: Panel) -> Iterator[tuple[Point, Index]]:
        for key in self.builder.range(0, panel.keys):
            yield panel.point.at(self.columns, panel.point.coordinates[self.columns] + key), key

    def _score(self, product: Expr, point: Point) -> Expr:
        if self.extras.mask is not None:
            product = self.code.load(self.extras.mask, point).select(product, self.settings.fill)
        if self.extras.bias is not None:
            product += self.code.load(self.extras.bias, point)
        if self.settings.causal:
            ahead = self.builder.index(point.coordinates[self.columns] - point.coordinates[self.rows])
            places = self.builder.vector_constant(range(self.lanes), self.dtype)
            product = (places < ahead.astype(self.dtype)).select(-math.inf, product)
        return product

    def _dropping(self, point: Point) -> Callable[[Expr], Expr]:
        if self.extras.state is None:
            return lambda x: x
        key, start = (self.code.load(self.extras.state, Point({0: place})) for place in (0, 1))
        strides = dense_strides([*self.batch, Dim(self.rows, self.queries), Dim(self.columns, self.keys)])
        counters = self.builder.vector_constant(range(self.lanes)) * self.keys + point.offset(strides)
        rate = self.code.load(self.extras.rate, Point())
        dropped = unit_interval(threefry(key, counters.astype(uint64) + start), rate.dtype) < rate
        return lambda x: dropped.select(0.0, x)

    def _inverse(self, total: Expr) -> Expr:
        return 1.0 / (total.equals(0.0).select(1.0, total) if self.settings.zeros else total)

    def _items(self, dims: Sequence[Dim]) -> Iterator[tuple[Point, Pointer]]:
        blocks = Blocks(dims, ceil_div(volume(dims), self.code.chunks_for(self.work)))
        with self.code.phase(blocks.count) as (chunk, scratch):
            for point in loops(self.builder, blocks.spans(self.builder, chunk)):
                yield point, scratch

    def _deliver(
        self, panel: Matrix, result: Value, first: Point, staging: Matrix, factor: float = 1
    ) -> None:
        """Store a panel's columns as rows of a result."""
        width = result.type.shape[-1]
        self._transpose(panel, staging, width, self.lanes)
        count = self.lanes if first.count is None else first.count
        for point, row, column in self._elements(Point(first.coordinates), count, width):
            point.store(*self.code.memory(result), staging.at(row, column).load(point.lanes) * factor)

    def _clear(self, panel: Matrix, rows: int) -> None:
        for row in self.builder.range(0, rows):
            panel.at(row).store(self._zeros(self.lanes)[0])


class _Forward(_AttentionBlocks):
    """Softmax is online: as a query's largest score grows, what it has summed so far shrinks to match."""

    def emit(self) -> None:
        builder, lanes, (output, shift, total) = self.builder, self.lanes, self.node.outputs
        for item, scratch in self._items([*self.batch, self.groups]):
            allocate, (group, count) = self._allocator(scratch), self._group(item)
            queries, sums, statistics = (self._panels(allocate, n) for n in (self.depth, self.width, 2))
            keys, values = (allocate(self.block, self._pitch(n)) for n in (self.depth, self.width))
            scores, staging = (
                allocate(self.block, lanes),
                allocate(lanes, self._pitch(max(self.depth, self.width))),
            )
            for point, place in self._along_queries(group, count):
                rows = staging._replace(row_step=keys.row_step)
                present = builder.minimum(lanes, count - place)
                self._fetch(self.query, Point(point.coordinates), present, rows, lanes, self.settings.scale)
                self._transpose(rows, queries(place), lanes, self.depth)
                self._clear(sums(place), self.width)
                for row, start in enumerate((float(np.finfo(self.dtype).min), 0)):
                    statistics(place).at(row).store(builder.constant(start, self.dtype, lanes))
            for block, size in self._blocks(group, count):
                self._fetch(self.key, block, size, keys, self.height)
                self._fetch(self.value, block, size, values, 1)
                for panel in self._meetings(group, count, block, size):
                    self._by_keys(keys, queries(panel.place), self.depth, panel.keys, scores)
                    factor = self._weigh(panel, scores, statistics(panel.place))
                    self._over_keys(values, scores, self.width, panel.keys, sums(panel.place), factor)
            for point, place in self._along_queries(group, count):
                largest, summed = (statistics(place).at(row).load(lanes) for row in (0, 1))
                point.store(*self.code.memory(shift), summed.equals(0.0).select(0.0, largest))
                point.store(*self.code.memory(total), summed)
                inverse = self._inverse(summed)
                for column in builder.range(0, self.width):
                    sums(place).at(column).store(sums(place).at(column).load(lanes) * inverse)
                self._deliver(sums(place), output, point, staging)

    def _weigh(self, panel: Panel, scores: Matrix, statistics: Matrix) -> Expr:
        """Turn products into weights. It gives the factor for what earlier blocks have summed."""
        before = statistics.at(0).load(self.lanes)
        largest, total = self.builder.variable(before), self.builder.variable(before.constant(0))
        for point, key in self._rows_of(panel):
            score = self._score(scores.at(key).load(self.lanes), point)
            scores.at(key).store(score)
            largest.value = largest.value.at_least(score)
        shift = largest.value
        for point, key in self._rows_of(panel):
            weight = elementary.normal_exp(scores.at(key).load(self.lanes) - shift)
            scores.at(key).store(self._dropping(point)(weight))
            total.value += weight
        factor = elementary.normal_exp(before - shift)
        statistics.at(0).store(shift)
        statistics.at(1).store(statistics.at(1).load(self.lanes).multiply_add(factor, total.value))
        return factor


class _Backward(_AttentionBlocks):
    """A chunk has all queries that see some keys, and so alone adds to the gradients of those.

    Where that leaves threads idle, the queries are dealt to several, whose sums a second phase adds up.
    """

    def emit(self) -> None:
        code, builder = self.code, self.builder
        self.by_scores = self.node.outputs[3] if AttendingBackward.of(self.node).gives_scores else None
        self.skips = self.skips and self.by_scores is None
        heads = [dim for dim in self.batch if self.key.type.shape[dim.axis] != 1]
        groups = [*(dim for dim in self.batch if dim not in heads), self.groups]
        splits = minimum(
            ceil_div(minimum(code.chunks_for(self.work), code.threads), volume(heads)), volume(groups)
        )
        parts = Dim(-3, 1 if is_at_most(code.threads, volume(heads)) else splits)
        results = self.node.outputs[1:3]
        shapes = [[*heads, Dim(self.rows, self.keys), Dim(self.columns, x.type.shape[-1])] for x in results]

        def sums() -> list[Memory]:
            if parts.extent == 1:
                return [code.memory(result) for result in results]
            starts = 0, parts.extent * results[0].type.size
            pairs = zip(starts, shapes, strict=True)
            return [
                (code.shared.of(self.dtype) + start, dense_strides([parts, *dims])) for start, dims in pairs
            ]

        for item, scratch in self._items([*heads, parts]):
            for memory, result in zip(sums(), results, strict=True):
                for point, _, _ in self._elements(item.at(self.rows, 0), self.keys, result.type.shape[-1]):
                    point.store(*memory, builder.constant(0, self.dtype))
            for number in builder.range(item.coordinates[parts.axis], volume(groups), parts.extent):
                self._pass(*self._group(unravel(number, groups, item)), sums(), scratch)
        if parts.extent == 1:
            return
        code.shared_bytes = parts.extent * sum(result.type.nbytes for result in results)
        for row, _ in self._items(shapes[0][:-1]):
            for memory, result in zip(sums(), results, strict=True):
                for point, _, _ in self._elements(row, 1, result.type.shape[-1]):
                    total = builder.variable(point.load(*memory))
                    for part in loops(builder, [Span(parts, 1, parts.extent)], point):
                        total.value += part.load(*memory)
                    point.store(*code.memory(result), total.value)

    def _pass(self, group: Point, count: Index, sums: Sequence[Memory], scratch: Pointer) -> None:
        """One group of queries, over all the keys that it sees."""
        allocate, lanes, widths = self._allocator(scratch), self.lanes, (self.depth, self.width)
        rows = [allocate(self.group, self._pitch(width)) for width in widths]  # of queries and cotangents
        panels = [self._panels(allocate, width) for width in widths]
        by_query, statistics = self._panels(allocate, self.depth), self._panels(allocate, 3)
        blocks = [allocate(self.block, self._pitch(width)) for width in widths]  # of keys and values
        # With a pitch of a power of two, a panel's rows would evict each other.
        weights, by_product = (allocate(self.block, self.group + lanes // 2) for _ in range(2))
        self._fetch(self.query, group, count, rows[0], lanes, self.settings.scale)
        self._fetch(self.node.inputs[3], group, count, rows[1], lanes)
        for point, place in self._along_queries(group, count):
            for copy, panel_at, width in zip(rows, panels, widths, strict=True):
                self._transpose(copy._replace(start=copy.at(place)), panel_at(place), lanes, width)
            self._clear(by_query(place), self.depth)
            shift, total, mean = (self.code.load(value, point) for value in self.node.inputs[4:7])
            for row, x in enumerate((shift, self._inverse(total), mean)):
                statistics(place).at(row).store(x)
        for block, size in self._blocks(group, count):
            for value, copy in zip((self.key, self.value), blocks, strict=True):
                self._fetch(value, block, size, copy, self.height)
            for panel in self._meetings(group, count, block, size):
                own = [matrix._replace(start=matrix.at(0, panel.place)) for matrix in (weights, by_product)]
                for copy, panel_at, width, products in zip(blocks, panels, widths, own, strict=True):
                    self._by_keys(copy, panel_at(panel.place), width, panel.keys, products)
                self._differentiate(panel, own[0], own[1], statistics(panel.place))
                self._over_keys(blocks[0], own[1], self.depth, panel.keys, by_query(panel.place))
            for left, right, memory, width in zip((by_product, weights), rows, sums, widths, strict=True):
                self._over_queries(left, right, width, memory, block, size, group, count)
        for point, place in self._along_queries(group, count):
            self._deliver(by_query(place), self.node.outputs[0], point, rows[0], self.settings.scale)

    def _differentiate(self, panel: Panel, weights: Matrix, by_product: Matrix, statistics: Matrix) -> None:
        """From the products and the weights' cotangents to the weights and the products' cotangents."""
        shift, inverse, mean = (statistics.at(row).load(self.lanes) for row in range(3))
        for point, key in self._rows_of(panel):
            score, drop = self._score(weights.at(key).load(self.lanes), point), self._dropping(point)
            weight = elementary.normal_exp(score - shift) * inverse
            excess = drop(by_product.at(key).load(self.lanes)) - mean
            slope = (
                excess * weight if self.settings.zeros else excess.equals(0.0).select(0.0, excess * weight)
            )
            if self.by_scores is not None:
                point.store(*self.code.memory(self.by_scores), slope)
            if self.extras.mask is not None:
                slope = self.code.load(self.extras.mask, point).select(slope, 0.0)
            weights.at(key).store(drop(weight))
            by_product.at(key).store(slope)

    def _over_queries(
        self,
        left: Matrix,
        right: Matrix,
        width: int,
        sums: Memory,
        block: Point,
        size: Index,
        group: Point,
        count: Index,
    ) -> None:
        """Add to each key's row of `sums` the queries' rows of `right`, under its own of `left`."""
        builder, first = self.builder, block.coordinates[self.rows]
        for point in vector_loops(builder, whole([Dim(self.columns, width)]), self.lanes, block):
            columns = right._replace(start=right.at(0, point.coordinates[self.columns]))
            for key in builder.range(0, size, self.height):
                depth = self._first_to_see(first + key, group), count
                totals = self._tile(
                    left._replace(start=left.at(key)), columns, depth, self._zeros(point.lanes)
                )
                for row, total in enumerate(totals):
                    with builder.when(key + row < builder.index(size)):
                        place = point.at(self.rows, first + key + row)
                        place.store(*sums, place.load(*sums) + total)


def emit_attention(code: KernelCode, node: Node) -> None:
    _Forward(code, node, copies=2).emit()


def emit_attention_gradient(code: KernelCode, node: Node) -> None:
    _Backward(code, node, copies=5).emit()
