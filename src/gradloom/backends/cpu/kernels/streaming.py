"""Products of a few rows with a large matrix, which take as long as it takes to read that matrix.

So it is read once, in place and in the order in which it lies. If that is along the depth, each result is a
dot product. Otherwise a few of its rows at a time are added to the sums.
"""

from collections.abc import Iterator, Sequence

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.reduction import fold
from gradloom.backends.cpu.kernels.tiling import LINE_BYTES, Roles, choices_of_roles, odd_lines
from gradloom.backends.cpu.pool import SCRATCH_BYTES
from gradloom.codegen import Expr, Index, Pointer
from gradloom.codegen.loops import ORIGIN, Dim, Point, Span, unravel, vector_loops, volume, whole
from gradloom.ir import Node
from gradloom.ir.formulas import shown
from gradloom.ir.sizes import ceil_div, estimate, is_at_most, is_static, minimum, round_up
from gradloom.ir.types import NARROW, computed_dtype

_MOST_ROWS, _MOST_SUMS = 8, 2**14
_LEAST_DEPTH = 128  # of a dot product, whose lanes must then be added up
_MOST_COPIED_BYTES = SCRATCH_BYTES * 3 // 4  # of the few rows
_MOST_TERMS = 512  # in a running sum. In a longer one, small terms would be lost beside a large one
_STREAMS = 4  # rows of the matrix that are read side by side


def find_streamed(code: KernelCode, node: Node) -> Roles | None:
    for roles in choices_of_roles(code, node):
        if not is_static(volume(roles.rows)) or volume(roles.rows) > _MOST_ROWS or len(roles.depth) > 1:
            continue
        depth, dtype = roles.depth[0].extent, node.output.type.dtype
        if roles.transposes:
            copied = volume(roles.rows) * depth * computed_dtype(dtype).itemsize
            if is_static(depth) and depth >= _LEAST_DEPTH and copied <= _MOST_COPIED_BYTES:
                return roles
        elif roles.right.strides[roles.columns.axis] == 1 and is_at_most(_LEAST_DEPTH, roles.columns.extent):
            is_far = estimate(depth * roles.columns.extent) * dtype.itemsize > code.target.level2_bytes
            if is_far or dtype in NARROW or not roles.rows:
                return roles
    return None


class StreamedProduct:
    def __init__(self, code: KernelCode, node: Node, roles: Roles) -> None:
        self.code, self.node, self.roles, self.builder = code, node, roles, code.builder
        self.dtype, self.rows = computed_dtype(node.output.type.dtype), volume(roles.rows)
        self.lanes, self.line = code.target.lanes(self.dtype), LINE_BYTES // node.output.type.dtype.itemsize
        self.pitch = round_up(_MOST_SUMS // self.rows, self.lanes) + self.lanes
        most, spare = (_STREAMS, 2) if roles.transposes else (2 * _STREAMS, 4)
        self.together = max(1, min(most, (code.target.registers - spare) // (self.rows + 1)))

    def emit(self) -> None:
        code, roles, builder = self.code, self.roles, self.builder
        batch, columns, depth = volume(roles.batch), roles.columns.extent, volume(roles.depth)
        chunks, parts = code.chunks_for(batch * columns * depth * 2), 1
        if not roles.transposes:  # narrow blocks would break the matrix's rows into short runs
            chunks = minimum(chunks, code.threads)
            if batch == 1 and is_at_most(columns, self.pitch - self.lanes):
                chunks, parts = 1, chunks
        pieces = round_up(ceil_div(columns, self.pitch - self.lanes), ceil_div(chunks, batch))
        width = round_up(ceil_div(columns, pieces), self.lanes)
        grid = [*roles.batch, Dim(roles.columns.axis, ceil_div(columns, width))]
        code.note = "×".join(map(shown, (self.rows, depth, columns))) + ", streamed"
        part_size, steps = self.rows * self.pitch, round_up(ceil_div(depth, parts), self.together)
        parts = 1 if parts == 1 else ceil_div(depth, steps)
        with code.phase(volume(grid) * parts) as (chunk, scratch):
            origin, part = unravel(chunk // parts, grid), chunk % parts
            sums = scratch.of(self.dtype) if parts == 1 else code.shared.of(self.dtype) + part * part_size
            first = origin.coordinates[roles.columns.axis] * width
            block = Span(roles.columns, first, builder.minimum(first + width, columns))
            left, strides = code.memory(roles.left.value)[0], roles.left.strides
            rows = [left + unravel(n, roles.rows, origin).offset(strides) for n in range(self.rows)]
            if roles.transposes:
                self._dot_products(origin, rows, block, sums)
            else:
                own = Span(roles.depth[0], part * steps, builder.minimum(part * steps + steps, depth))
                self._sum_rows(origin, rows, block, own, sums, scratch.of(self.dtype) + part_size)
            if parts == 1:
                self._finish(origin, block, sums, 1)
        if parts != 1:
            code.shared_bytes = parts * part_size * self.dtype.itemsize
            with code.phase(1):
                self._finish(ORIGIN, Span(roles.columns, 0, columns), code.shared.of(self.dtype), parts)

    def _finish(self, origin: Point, block: Span, sums: Pointer, parts: int) -> None:
        for row in self.builder.range(0, self.rows):
            for point in self.code.vector_loops([block], self.lanes, unravel(row, self.roles.rows, origin)):
                place = sums + row * self.pitch + (point.coordinates[block.dim.axis] - block.start)
                total = self.builder.variable(place.load(point.lanes, 1, point.count))
                for part in self.builder.range(1, parts):
                    total.value += (place + part * self.rows * self.pitch).load(point.lanes, 1, point.count)
                self.code.compute(point, {self.node.output: total.value.astype(self.node.output.type.dtype)})

    def _padded(self, x: Expr) -> Expr:
        """Widened, and a whole vector by means of zeros."""
        x, zero = x.astype(self.dtype), self.builder.constant(0, self.dtype)
        if x.lanes == self.lanes:
            return x
        return self.builder.vector([x.lane(n) if n < x.lanes else zero for n in range(self.lanes)])

    def _copied(self, rows: Sequence[Pointer], room: Pointer) -> list[Pointer]:
        """They are read many times, so they should be aligned and fall into different sets of the cache."""
        (axis, depth), line = self.roles.depth[0], LINE_BYTES // self.dtype.itemsize
        copies = [room + number * odd_lines(depth, line) for number in range(self.rows)]
        for point in vector_loops(self.builder, whole(self.roles.depth), self.lanes):
            for row, copy in zip(rows, copies, strict=True):
                (copy + point.coordinates[axis]).store(self._padded(point.load(row, self.roles.left.strides)))
        return copies

    def _dot_products(self, origin: Point, rows: Sequence[Pointer], block: Span, sums: Pointer) -> None:
        builder, (value, strides), (axis, _) = self.builder, self.roles.right, block.dim
        together = self.together
        zero = builder.constant(0, self.dtype, self.lanes)
        rows = self._copied(rows, sums + self.rows * self.pitch)
        # With so little work for each byte, the processor's own prefetching is as good, and costs nothing.
        prefetched = 0 if self.rows == 1 and value.type.dtype not in NARROW else together * self.lanes
        for column in builder.range(block.start, block.stop, together):
            places = (origin.at(axis, builder.minimum(column + n, block.stop - 1)) for n in range(together))
            starts = [self.code.memory(value)[0] + place.offset(strides) for place in places]
            totals = [[builder.variable(zero) for _ in starts] for _ in rows]
            for point in vector_loops(builder, whole(self.roles.depth), self.lanes):
                step = point.coordinates[point.vector_axis]
                weights = [self._padded((start + step).load(point.lanes)) for start in starts]
                for n in range(0, prefetched, self.line):  # the next columns, as one stream
                    (starts[0] + together * strides[axis] + step * together + n).prefetch(level=2)
                for row, own in zip(rows, totals, strict=True):
                    x = (row + step).load(self.lanes)
                    for weight, total in zip(weights, own, strict=True):
                        total.value = x.multiply_add(weight, total.value)
            for number, own in enumerate(totals):
                for n, total in enumerate(own):
                    place = sums + number * self.pitch + (column - block.start) + n
                    place.store(fold([total.value], Expr.__add__))

    def _places(self, block: Span) -> Iterator[Index]:
        """Where the block's vectors of sums lie."""
        for column in self.builder.range(0, block.stop - block.start, self.lanes):
            for number in range(self.rows):
                yield number * self.pitch + column

    def _sum_rows(
        self, origin: Point, rows: Sequence[Pointer], block: Span, depth: Span, sums: Pointer, recent: Pointer
    ) -> None:
        builder, terms = self.builder, round_up(_MOST_TERMS, self.together)
        zero = builder.constant(0, self.dtype, self.lanes)
        for place in self._places(block):
            (sums + place).store(zero)
        for first in builder.range(depth.start, depth.stop, terms):
            for place in self._places(block):
                (recent + place).store(zero)
            own = Span(depth.dim, first, builder.minimum(first + terms, depth.stop))
            self._add_rows(origin, rows, block, own, recent)
            for place in self._places(block):
                (sums + place).store((sums + place).load(self.lanes) + (recent + place).load(self.lanes))

    def _add_rows(
        self, origin: Point, rows: Sequence[Pointer], block: Span, depth: Span, sums: Pointer
    ) -> None:
        builder, (value, strides), (axis, _) = self.builder, self.roles.right, depth.dim
        together = self.together
        for steps in vector_loops(builder, [depth], together, origin):
            step = self.roles.left.strides[axis]
            starts = [row + steps.coordinates[axis] * step for row in rows]
            factors = [[(x + n * step).load().astype(self.dtype) for n in range(steps.lanes)] for x in starts]
            for point in vector_loops(builder, [block], self.lanes, steps, masks=True):
                start = self.code.memory(value)[0] + point.offset(strides)
                weights = [
                    (start + n * strides[axis]).load(point.lanes, 1, point.count) for n in range(steps.lanes)
                ]
                for n in range(steps.lanes):
                    (start + (together + n) * strides[axis]).prefetch(level=2)
                for number, own in enumerate(factors):
                    place = sums + number * self.pitch + (point.coordinates[block.dim.axis] - block.start)
                    total = place.load(point.lanes)
                    for factor, weight in zip(own, weights, strict=True):
                        total = weight.astype(self.dtype).multiply_add(factor, total)
                    place.store(total)
