"""Running sums and products: in order along one axis, with vectors and threads across the others."""

from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.codegen.loops import Blocks, Dim, volume
from gradloom.ir import Node
from gradloom.ir.settings import AlongAxis
from gradloom.ir.sizes import ceil_div
from gradloom.ir.types import accumulator_dtype, float32

_STEP_COST = 4  # each step waits for the last


def emit_cumulative(code: KernelCode, node: Node) -> None:
    builder, (x,), axis, combine = code.builder, node.inputs, AlongAxis.of(node).axis, node.primitive.scalar
    assert combine is not None
    dims = [Dim(other, extent) for other, extent in enumerate(x.type.shape) if other != axis and extent != 1]
    adjacent = bool(dims) and code.kernel.reads[x].layout.strides[dims[-1].axis] == 1
    lanes = 2 * code.target.lanes(float32) if adjacent else 1
    blocks = Blocks(dims, ceil_div(volume(dims), code.chunks_for(x.type.size * _STEP_COST)), lanes)
    wide = accumulator_dtype(x.type.dtype)
    with code.phase(blocks.count) as (chunk, _):
        result, strides = code.memory(node.output)
        for start in code.vector_loops(blocks.spans(builder, chunk), lanes):
            first = code.load(x, start)
            running = builder.variable(first.astype(wide))
            start.store(result, strides, first)
            for position in builder.range(1, x.type.shape[axis]):
                point = start.at(axis, position)
                running.value = combine(running.value, code.load(x, point).astype(wide))
                point.store(result, strides, running.value.astype(x.type.dtype))
