"""Sparse products, with elementwise work fused onto their results."""

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.reduction import fold
from gradloom.backends.cpu.kernels.tiling import LINE_BYTES
from gradloom.codegen import Expr, Index
from gradloom.codegen.loops import Blocks, Dim, Point, loops, vector_loops, whole
from gradloom.ir import Node, Value
from gradloom.ir.sizes import ceil_div, is_static

_SUMMED_VECTORS = 8  # enough to hide an addition's latency, with registers to spare
_ENTRIES_AHEAD = 12  # rows are read at random, so they are asked for this early


def _prefetch(code: KernelCode, matrix: Value, vector: Value, entry: Index, first: Index, count: int) -> None:
    row = code.row(matrix, vector, code.builder.minimum(entry + _ENTRIES_AHEAD, vector.type.size - 1))
    for column in range(0, count, LINE_BYTES // matrix.type.dtype.itemsize):
        (row + first + column).prefetch()


def _prefetch_streams(code: KernelCode, segment: Point) -> None:
    """Ask for what the fused nodes will touch in the next row."""
    for value, access in (code.kernel.reads | code.kernel.writes).items():
        if access.buffer and access in code.streams and access.layout.strides[1:] == (1,):
            start, strides = code.memory(value)
            for column in range(0, segment.lanes, LINE_BYTES // access.dtype.itemsize):
                (start + segment.offset(strides) + (strides[0] + column)).prefetch()


def emit_sparse_product(code: KernelCode, node: Node) -> None:
    """A segment of a row is summed in registers, and then goes through the fused nodes a vector at a time."""
    builder, (values, x, indptr, indices, *_) = code.builder, node.inputs
    (rows, columns), entries, dtype = node.output.type.shape, values.type.size, x.type.dtype
    lanes, samples = code.target.lanes(dtype), len(node.outputs) > 1
    chunks = code.chunks_for((2 * entries + rows * code.work_per_point) * columns + 8 * entries)
    blocks = Blocks([Dim(0, rows)], ceil_div(rows, chunks))
    with code.phase(blocks.count) as (chunk, scratch):
        (weights, weight_strides), step, sums = code.memory(values), code.memory(x)[1][1], scratch.of(dtype)
        for row in loops(builder, blocks.spans(builder, chunk)):
            first, stop = (code.index(indptr, row.coordinates[0] + n, entries) for n in (0, 1))
            for segment in vector_loops(builder, whole([Dim(1, columns)]), _SUMMED_VECTORS * lanes, row):
                start = segment.coordinates[1]
                total = builder.variable(builder.constant(0, dtype, segment.lanes))
                _prefetch_streams(code, segment)
                held = code.load(node.inputs[-1], segment) if samples else None
                for entry in builder.range(first, stop):
                    _prefetch(code, x, indices, entry, start * step, segment.lanes)
                    term = (code.row(x, indices, entry) + start * step).load(segment.lanes, step)
                    total.value = term.multiply_add((weights + entry * weight_strides[0]).load(), total.value)
                    if held is not None:
                        place, dot = (
                            code.memory(node.outputs[1])[0] + entry,
                            builder.variable(_dot(held, term, lanes)),
                        )
                        with builder.when(builder.index(start) > 0):
                            dot.value += place.load()
                        place.store(dot.value)
                sums.store(total.value)
                for part in vector_loops(builder, whole([Dim(1, segment.lanes)]), 2 * lanes):
                    point = Point({**row.coordinates, 1: start + part.coordinates[1]}, 1, part.lanes)
                    code.compute(point, {node.output: (sums + part.coordinates[1]).load(part.lanes)})


def emit_sparse_sample(code: KernelCode, node: Node) -> None:
    """Each entry is a dot product of two rows, of which the first is the same along a row of the pattern."""
    builder, (a, b, indptr, indices, *_) = code.builder, node.inputs
    (rows, depth), entries, dtype = a.type.shape, indices.type.size, a.type.dtype
    lanes = code.target.lanes(dtype)
    chunks = code.chunks_for(entries * (2 * depth + 16 * code.work_per_point))
    blocks = Blocks([Dim(0, rows)], ceil_div(rows, chunks))
    segment = min(depth, _SUMMED_VECTORS * lanes) if is_static(depth) else 1
    with code.phase(blocks.count) as (chunk, _):
        (left, strides), step = code.memory(a), code.memory(b)[1][1]
        for row in loops(builder, blocks.spans(builder, chunk)):
            first, stop = (code.index(indptr, row.coordinates[0] + n, entries) for n in (0, 1))
            own = left + row.offset(strides)
            held = own.load(segment, strides[1])  # the usual short row stays in registers
            for entry in builder.range(first, stop):
                _prefetch(code, b, indices, entry, 0, segment)
                other = code.row(b, indices, entry)
                total = builder.variable(_dot(held, other.load(segment, step), lanes))
                for part in vector_loops(builder, whole([Dim(1, depth - segment)]), max(segment, lanes)):
                    start = part.coordinates[1] + segment
                    pair = (
                        (own + start * strides[1]).load(part.lanes, strides[1]),
                        (other + start * step).load(part.lanes, step),
                    )
                    total.value += _dot(*pair, lanes)
                code.compute(Point({0: entry}), {node.output: total.value})


def _dot(a: Expr, b: Expr, lanes: int) -> Expr:
    totals: dict[int, Expr] = {}
    for start in range(0, a.lanes, lanes):
        count = min(lanes, a.lanes - start)
        x, y = a.part(start, count), b.part(start, count)
        totals[count] = x.multiply_add(y, totals[count]) if count in totals else x * y
    return fold(list(totals.values()), Expr.__add__)
