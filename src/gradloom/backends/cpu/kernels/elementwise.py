"""Kernels that visit each point of their domain once, and the choice of their loop order."""

from collections.abc import Iterator, Sequence

from gradloom.backends.body import strides_of
from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.tiling import LINE_BYTES
from gradloom.codegen import Builder
from gradloom.codegen.loops import Blocks, Dim, Span, Strides, loops, vector_loops, volume, whole
from gradloom.ir import Kind, Node
from gradloom.ir.sizes import ceil_div, estimate, is_at_most, magnitude, minimum
from gradloom.ir.types import float32
from gradloom.ops.gather import rows_at

# Few enough rows of a transposed operand for their cache lines to last until they are used up.
_STRIP = 32
_MISS_WORK = 128  # the element operations that take as long as a read which misses the cache


def loop_order(code: KernelCode, also: Sequence[Strides] = ()) -> tuple[list[Dim], int]:
    """The loops from outermost to innermost, and the lanes of the innermost. `also` limits merging."""
    kernel, lanes = code.kernel, code.target.lanes(float32)
    dims, streams = code.dims(also), list(map(strides_of, code.streams))
    if kernel.node_of(Kind.INDEXED):
        lanes *= 2  # spreads the index arithmetic over more elements

    def cost_per_element(dim: Dim) -> float:
        scattered = sum(strides[dim.axis] not in (0, 1) for strides in streams)
        extent = estimate(dim.extent)
        return scattered + (code.work_per_point + 2) * ceil_div(extent, lanes) / extent

    barred = {axis % len(kernel.domain) for node in kernel.nodes for axis in node.primitive.scalar_axes}
    candidates = [dim for dim in reversed(dims) if dim.axis not in barred]
    if not candidates:
        return dims, 1
    vector = min(candidates, key=cost_per_element)
    return [*(dim for dim in dims if dim is not vector), vector], lanes


def _transposed_loops(code: KernelCode, dims: Sequence[Dim]) -> list[Dim]:
    """Where an operand is transposed, and so strided along the vectors: the loops with smaller strides."""
    if len(dims) < 2 or is_at_most(dims[-1].extent, 2 * _STRIP):
        return []
    steps = [dict(enumerate(map(magnitude, access.layout.strides))) for access in code.streams]
    widest = max(steps, key=lambda own: own[dims[-1].axis], default={})
    nearer = [dim for dim in dims if 0 < widest.get(dim.axis, 0) < widest.get(dims[-1].axis, 0)]
    return sorted(nearer, key=lambda dim: -widest[dim.axis])


def _sparse_streams(code: KernelCode) -> int:
    """How many operands take a cache line for each element, as a column of a wide matrix does."""
    gaps = [
        min(filter(None, map(magnitude, a.layout.strides)), default=0) * a.dtype.itemsize
        for a in code.streams
        if a.buffer
    ]
    return sum(gap >= LINE_BYTES for gap in gaps)


def emit_elementwise(code: KernelCode) -> None:
    builder, (dims, lanes) = code.builder, loop_order(code)
    transposed = _transposed_loops(code, dims)
    outer = [dim for dim in dims[:-1] if dim not in transposed]
    chunks = code.chunks_for(volume(dims) * (code.work_per_point + _MISS_WORK * _sparse_streams(code)))
    blocks = Blocks([*outer, *transposed, *dims[-1:]], ceil_div(volume(dims), chunks), lanes)
    with code.phase(blocks.count) as (chunk, _):
        spans = blocks.spans(builder, chunk)
        for start in loops(builder, spans[: len(outer)]):
            for inner in _strips(builder, spans[len(outer) :]) if transposed else [spans[len(outer) :]]:
                for point in code.vector_loops(inner, lanes, start):
                    code.compute(point)


def _strips(builder: Builder, spans: Sequence[Span]) -> Iterator[list[Span]]:
    """The same loops, once for each narrow strip of the last."""
    dim, first, stop = spans[-1]
    for start in builder.range(first, stop, _STRIP):
        yield [*spans[:-1], Span(dim, start, builder.minimum(start + _STRIP, stop))]


def emit_scatter(code: KernelCode, node: Node) -> None:
    """Each row of the table belongs to one chunk, which writes it in order. So the bits never vary."""
    (table, indices, rows), builder = node.inputs, code.builder
    assert node.primitive.scalar is not None
    dims = [Dim(axis, extent) for axis, extent in enumerate(rows.type.shape) if extent != 1]
    outer = [dim for dim in dims if dim.axis < len(indices.type.shape)]
    within = dims[len(outer) :]
    # Every chunk reads all the indices, which pays only if each stands for a line or more.
    is_wide = estimate(volume(within)) * rows.type.dtype.itemsize >= LINE_BYTES
    chunks = minimum(code.chunks_for(4 * volume(dims)), code.threads) if is_wide else 1
    with code.phase(chunks) as (chunk, _):
        for start in loops(builder, whole(outer)):
            row = start.load(*code.memory(indices)).at_least(0).at_most(table.type.shape[0] - 1)
            with builder.when(chunks == 1 or (row % chunks).equals(chunk)):
                for point in vector_loops(builder, whole(within), code.target.lanes(float32), start):
                    (place,), step = rows_at(
                        point, code.memory(indices), code.memory(node.output), table.type.shape[0]
                    )
                    old, new = place.load(point.lanes, step), code.load(rows, point)
                    place.store(node.primitive.scalar(old, new), step)
