"""Schedules: which thread computes what. Neighbouring threads touch neighbouring memory."""

import math
from collections.abc import Iterator

from gradloom.backends.body import Reductions
from gradloom.backends.cuda.code import GpuCode, Sort
from gradloom.backends.cuda.product import emit_product
from gradloom.codegen import Expr, Index, Pointer
from gradloom.codegen.loops import Point, all_dims, unravel, volume
from gradloom.compiler import Kernel
from gradloom.compiler.layouts import has_elements
from gradloom.ir import Kind, Node, Value
from gradloom.ir.settings import Reduction
from gradloom.ir.sizes import ceil_div, maximum, minimum
from gradloom.ir.types import int64

_BUSY_THREADS = 2**17  # about as many as a large card runs at once
_LEAST_TERMS, _MOST_PARTIALS = 16, 64  # that one thread combines


def generate(kernel: Kernel) -> GpuCode | None:
    """The kernel's code, or None where its reference must run on CuPy."""
    opaque = kernel.node_of(Kind.OPAQUE)
    if (opaque and opaque.primitive.kernel is None) or not all(map(has_elements, kernel.nodes)):
        return None
    code = GpuCode(kernel)
    if opaque:
        code.run_kernel_rule(opaque)
    elif product := kernel.node_of(Kind.CONTRACT):
        emit_product(code, product)
    elif reduction := kernel.node_of(Kind.REDUCE):
        _emit_reduction(code, reduction)
    elif scatter := kernel.node_of(Kind.SCATTER):
        _emit_scatter(code, scatter)
    elif sparse := kernel.node_of(Kind.SPARSE):
        _emit_sparse(code, sparse)
    else:
        with code.threads(math.prod(kernel.domain)) as thread:
            code.compute(unravel(thread, code.dims()))
    return code


def _emit_reduction(code: GpuCode, node: Node) -> None:
    """Several threads share the terms of each result, and later launches combine their partial results."""
    reductions, builder = Reductions(code, node), code.builder
    dims, axes = code.dims(reductions.result_strides()), Reduction.of(node).axes
    kept, reduced = ([dim for dim in dims if (dim.axis in axes) == wanted] for wanted in (False, True))
    count, terms = volume(kept), volume(reduced)
    sharers = maximum(1, minimum(terms // _LEAST_TERMS, ceil_div(_BUSY_THREADS, count)))
    earlier: int | None = None  # where the last launch left its partial results

    def partials(offset: int, result: Index, sharer: Index) -> list[Pointer]:
        first = code.reserved(offset, reductions.dtype) + sharer * count * len(reductions.outputs) + result
        return [first + which * count for which in range(len(reductions.outputs))]

    while True:
        room = code.reserve(
            sharers * count * len(reductions.outputs) if sharers != 1 else 0, reductions.dtype
        )
        with code.threads(count * sharers) as thread:
            if earlier is None and dims and dims[-1].axis in axes:
                result, sharer = thread // sharers, thread % sharers
            else:
                result, sharer = thread % count, thread // count
            point, running = unravel(result, kept), reductions.accumulators(1, reductions.dtype)
            for term in builder.range(sharer, terms, sharers):
                if earlier is None:
                    reductions.add(running, reductions.terms(unravel(term, reduced, point)))
                else:
                    reductions.add(running, [place.load() for place in partials(earlier, result, term)])
            if sharers == 1:
                reductions.store(point, [total.value for total in running])
            else:
                for place, total in zip(partials(room, result, sharer), running, strict=True):
                    place.store(total.value)
        if sharers == 1:
            return
        earlier, terms, sharers = room, sharers, ceil_div(sharers, _MOST_PARTIALS)


def _emit_scatter(code: GpuCode, node: Node) -> None:
    """The indices are sorted, and one thread applies all that are equal, in the order that the CPU does."""
    builder, (table, indices, rows), combine = code.builder, node.inputs, node.primitive.scalar
    assert combine is not None
    dims, rank, size = all_dims(rows.type.shape), len(indices.type.shape), indices.type.size
    picking, within = dims[:rank], dims[rank:]
    sort = Sort(size, code.reserve(size, int64), code.reserve(size, int64))
    with code.threads(size) as thread:
        key = code.load(indices, unravel(thread, picking)).at_least(0).at_most(table.type.shape[0] - 1)
        (code.reserved(sort.keys, int64) + thread).store(key)
    code.add_step(sort)

    def position_and_key(place: Expr) -> tuple[Expr, Expr]:
        position = (code.reserved(sort.order, int64) + place.at_least(0).at_most(size - 1)).load()
        return position, (code.reserved(sort.keys, int64) + position).load()

    with code.threads(rows.type.size) as thread:
        first, point = thread // volume(within), unravel(thread % volume(within), within)
        key = position_and_key(first)[1]
        with builder.when(first.equals(0) | position_and_key(first - 1)[1].differs(key)):
            pointer, strides = code.memory(node.output)
            element = (
                pointer
                + key * strides[0]
                + point.offset({d.axis: strides[d.axis - rank + 1] for d in within})
            )
            total, place = builder.variable(element.load()), builder.variable(first)
            with builder.loop() as loop:
                position, own = position_and_key(place.value)
                loop.leave_if((place.value >= size) | own.differs(key))
                total.value = combine(total.value, code.load(rows, unravel(position, picking, point)))
                place.value += 1
            element.store(total.value)


def _emit_sparse_product(code: GpuCode, node: Node) -> None:
    builder, (values, x, indptr, indices, *_) = code.builder, node.inputs
    with code.threads(node.output.type.size) as thread:
        point = unravel(thread, all_dims(node.output.type.shape))
        row, column = point.coordinates[0], point.coordinates[1]
        total = builder.variable(builder.constant(0, x.type.dtype))
        first, stop = (code.index(indptr, row + n, values.type.size) for n in (0, 1))
        for entry in builder.range(first, stop):
            term = (code.row(x, indices, entry) + column * code.memory(x)[1][1]).load()
            total.value = term.multiply_add(code.load(values, Point({0: entry})), total.value)
        code.compute(point, {node.output: total.value})


def _samples(code: GpuCode, a: Value, b: Value, indices: Value, rows: Value) -> Iterator[tuple[Index, Expr]]:
    builder = code.builder
    with code.threads(indices.type.size) as entry:
        total = builder.variable(builder.constant(0, a.type.dtype))
        pairs = (code.row(a, rows, entry), a), (code.row(b, indices, entry), b)
        for step in builder.range(0, a.type.shape[1]):
            left, right = ((row + step * code.memory(matrix)[1][1]).load() for row, matrix in pairs)
            total.value = left.multiply_add(right, total.value)
        yield entry, total.value


def _emit_sparse(code: GpuCode, node: Node) -> None:
    first, dense, _, indices, rows, *_, last = node.inputs
    if node.primitive.name == "sparse_sample":
        for entry, total in _samples(code, first, dense, indices, rows):
            code.compute(Point({0: entry}), {node.output: total})
        return
    _emit_sparse_product(code, node)
    for result in node.outputs[1:]:
        for entry, total in _samples(code, last, dense, indices, rows):
            (code.memory(result)[0] + entry).store(total)
