"""The positions of each row's best elements, in order.

A row is read twice, as vectors. The first pass finds a threshold that enough elements reach. The second
collects those that do, usually few more than are wanted, and each of them then counts the ones that beat it.
Whenever the collection fills up, it is cut down to the best, and that raises the threshold.
"""

from collections.abc import Iterator

import numpy as np

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.codegen import Expr, Pointer
from gradloom.codegen.builder import Variable
from gradloom.codegen.loops import Blocks, Dim, Point, loops, vector_loops, volume, whole
from gradloom.ir import Node
from gradloom.ir.sizes import ceil_div, is_at_most, round_up
from gradloom.ir.types import int32, int64
from gradloom.ops.sorting import Sorting

# Counting is quadratic, so beyond this NumPy's sort takes over.
MOST_RANKED = 1024
_WORK_PER_ELEMENT = 16


def emit_ranking(code: KernelCode, node: Node) -> None:
    *others, extent = node.inputs[0].type.shape
    dims = [Dim(axis, n) for axis, n in enumerate(others) if n != 1]
    chunks = code.chunks_for(volume(dims) * extent * _WORK_PER_ELEMENT)
    blocks = Blocks(dims, ceil_div(volume(dims), chunks))
    with code.phase(blocks.count) as (chunk, scratch):
        ranker = _Ranker(code, node, scratch)
        for row in loops(code.builder, blocks.spans(code.builder, chunk)):
            ranker.rank(row)


class _Ranker:
    """It compares keys: signed integers that are larger for better elements."""

    def __init__(self, code: KernelCode, node: Node, scratch: Pointer) -> None:
        self.code, self.node, self.builder, self.count = code, node, code.builder, Sorting.of(node).count
        (self.x,) = node.inputs
        self.along = Dim(len(self.x.type.shape) - 1, self.x.type.shape[-1])
        self.dtype = int64 if self.x.type.dtype.itemsize == 8 else int32
        self.lanes, self.worst = code.target.lanes(self.dtype), int(np.iinfo(self.dtype).min)
        self.stride = min(4 * self.lanes, 32)  # elements that the second pass tests at once
        # Twice as many groups as are wanted put the threshold close to where it belongs.
        self.groups = round_up(2 * self.count, self.stride)
        self.capacity = 2 * self.groups
        room = self.capacity + 2 * self.stride
        self.places, self.sorted_places = scratch, scratch + room
        self.keys, self.sorted_keys = (scratch + 2 * room).of(self.dtype), (scratch + 3 * room).of(self.dtype)

    def _key(self, point: Point) -> Expr:
        x, info = self.code.load(self.x, point), np.iinfo(self.dtype)
        if x.is_float:
            bits = (x + 0.0).bits()  # adding zero makes -0.0 equal to 0.0
            key = x.is_nan().select(info.max, bits ^ ((bits >> (info.bits - 1)) & info.max))
        else:
            key = x.astype(self.dtype)
            key = key ^ info.min if x.dtype.kind == "u" and x.dtype.itemsize >= 4 else key
        return key if Sorting.of(self.node).descending else ~key

    def rank(self, row: Point) -> None:
        builder, held = self.builder, self.builder.variable(0)
        threshold = builder.variable(self._first_bar(row))
        for point in vector_loops(builder, whole([self.along]), self.stride, row):
            keys = self._key(point)
            for lane in self._set_lanes(keys >= threshold.value):
                place = point.coordinates[self.along.axis] + lane
                (self.keys + held.value).store(self._key(row.at(self.along.axis, place)))
                (self.places + held.value).store(place)
                held.value += 1
            if not is_at_most(self.along.extent, self.capacity):
                with builder.when(held.value >= self.capacity):
                    self._sort(held.value)
                    for rank in builder.range(0, self.count):
                        (self.keys + rank).store((self.sorted_keys + rank).load())
                        (self.places + rank).store((self.sorted_places + rank).load())
                    # A later element must beat the last of these, since it loses a tie.
                    last = (self.keys + (self.count - 1)).load()
                    held.value, threshold.value = (
                        builder.constant(self.count),
                        last.at_most(~self.worst - 1) + 1,
                    )
        self._sort(held.value)
        result, strides = self.code.memory(self.node.output)
        for rank in builder.range(0, self.count):
            (result + row.at(self.along.axis, rank).offset(strides)).store((self.sorted_places + rank).load())

    def _first_bar(self, row: Point) -> Expr:
        """The best elements of enough groups all reach it. A group is every so many elements."""
        builder, groups = self.builder, self.groups
        bar = builder.variable(builder.constant(self.worst, self.dtype))
        if not is_at_most(self.along.extent, 2 * groups - 1):
            with builder.when(builder.index(self.along.extent) >= 2 * groups):
                bar.value = self._bar_of_groups(row)
        return bar.value

    def _bar_of_groups(self, row: Point) -> Expr:
        builder, groups = self.builder, self.groups
        for group in builder.range(0, groups, self.stride):
            best = builder.variable(builder.constant(self.worst, self.dtype, self.stride))
            for start in builder.range(0, self.along.extent // groups * groups, groups):
                coordinates = row.at(self.along.axis, start + group).coordinates
                best.value = best.value.at_least(self._key(Point(coordinates, self.along.axis, self.stride)))
            (self.keys + group).store(best.value)
        threshold = builder.variable(builder.constant(self.worst, self.dtype, self.lanes))
        for group in builder.range(0, groups, self.lanes):
            mine, reaching = (self.keys + group).load(self.lanes), self._counter()
            for other in builder.range(0, groups):
                reaching.value += ((self.keys + other).load() >= mine).astype(self.dtype)
            threshold.value = threshold.value.at_least(
                (reaching.value >= self.count).select(mine, self.worst)
            )
        highest = threshold.value
        while highest.lanes > 1:
            half = highest.lanes // 2
            highest = highest.part(0, half).at_least(highest.part(half, half))
        return highest

    def _counter(self) -> Variable:
        return self.builder.variable(self.builder.constant(0, self.dtype, self.lanes))

    def _set_lanes(self, flags: Expr) -> Iterator[Expr]:
        left = self.builder.variable(flags.mask())
        with self.builder.loop() as loop:
            loop.leave_if(left.value.equals(0))
            yield ((left.value - 1) & ~left.value).intrinsic("ctpop")
            left.value &= left.value - 1

    def _sort(self, held: Expr) -> None:
        """Among equal keys, those held earlier have the lower positions."""
        builder, lanes = self.builder, self.lanes
        for first in builder.range(0, held, lanes):
            mine, beaten = (self.keys + first).load(lanes), self._counter()
            slots = builder.vector_constant(range(lanes), self.dtype) + builder.index(first).astype(
                self.dtype
            )
            for other in builder.range(0, held):
                key = (self.keys + other).load()
                earlier = builder.index(other).astype(self.dtype) < slots
                beaten.value += ((key > mine) | (key.equals(mine) & earlier)).astype(self.dtype)
            for lane in range(lanes):
                # Lanes past the end hold anything, so they go where they do no harm.
                rank = (builder.index(first + lane) < held).select(
                    beaten.value.lane(lane).astype(int64), held
                )
                (self.sorted_keys + rank).store(mine.lane(lane))
                (self.sorted_places + rank).store((self.places + (first + lane)).load())
