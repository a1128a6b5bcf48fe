"""Kernels of so few elements, or terms, that those are written out in full, with no scratch memory."""

import functools
import math
from collections.abc import Sequence

from gradloom.backends.body import MOST_FLOAT32_TERMS, Reductions, product_axes
from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.elementwise import emit_elementwise, emit_scatter, loop_order
from gradloom.backends.cpu.kernels.reduction import fold
from gradloom.codegen import Expr
from gradloom.codegen.loops import Dim, Point, Strides, loops, vector_loops, volume, whole
from gradloom.ir import Kind, Node
from gradloom.ir.settings import Reduction
from gradloom.ir.sizes import ceil_div, is_static
from gradloom.ir.types import computed_dtype

# In vectors: the points at which the fused nodes are written out, and the terms of all sums together.
_MOST_POINTS, _MOST_TERMS = 16, 256
_MOST_SHORT_TERMS = 16


def _vectors(dims: Sequence[Dim], lanes: int) -> int:
    return volume(dims[:-1]) * ceil_div(dims[-1].extent, lanes) if dims else 1


def _product_loops(code: KernelCode, node: Node) -> tuple[list[Dim], int, list[Dim], list[Strides]]:
    """The loops over the result and their lanes, the loops over the depth, and the operands' strides."""
    dims, strides = product_axes(code.kernel, node)
    depth = [dim for dim in dims.values() if dim.axis >= len(code.kernel.domain)]
    return *loop_order(code, strides), depth, strides


def is_tiny(code: KernelCode) -> bool:
    kernel = code.kernel
    if kernel.node_of(Kind.OPAQUE) or any(node.primitive.scalar_axes for node in kernel.nodes):
        return False
    if not is_static(*kernel.domain):
        return False
    if product := kernel.node_of(Kind.CONTRACT):
        dims, lanes, depth, _ = _product_loops(code, product)
        points, terms = _vectors(dims, lanes), volume(depth)
        return is_static(terms) and points <= _MOST_POINTS and points * terms <= _MOST_TERMS
    if reduction := kernel.node_of(Kind.REDUCE):
        if math.prod(kernel.domain) > MOST_FLOAT32_TERMS * reduction.output.type.size:
            return False
        return _vectors(*loop_order(code, Reductions(code, reduction).result_strides())) <= _MOST_POINTS
    if kernel.node_of(Kind.SCATTER):
        return math.prod(kernel.domain) <= _MOST_POINTS
    return _vectors(*loop_order(code)) <= _MOST_POINTS


def emit_unrolled(code: KernelCode) -> None:
    """Inside a function that has the kernel's pointers."""
    with code.builder.unrolling():
        if product := code.kernel.node_of(Kind.CONTRACT):
            _emit_product(code, product)
        elif reduction := code.kernel.node_of(Kind.REDUCE):
            _emit_reduction(code, reduction)
        elif scatter := code.kernel.node_of(Kind.SCATTER):
            emit_scatter(code, scatter)
        else:
            emit_elementwise(code)


def _emit_product(code: KernelCode, node: Node) -> None:
    dims, lanes, depth, strides = _product_loops(code, node)

    def factors(point: Point) -> list[Expr]:
        starts = (code.memory(x)[0] + point.offset(own) for x, own in zip(node.inputs, strides, strict=True))
        found = (start.load(point.lanes, point.step(own)) for start, own in zip(starts, strides, strict=True))
        return [x.astype(computed_dtype(x.dtype)) for x in found]

    for point in vector_loops(code.builder, whole(dims), lanes):
        (a, b), *rest = map(factors, loops(code.builder, whole(depth), point))
        total = a * b
        for a, b in rest:
            total = a.multiply_add(b, total)
        code.compute(point, {node.output: total.astype(node.output.type.dtype)})


def _emit_reduction(code: KernelCode, node: Node, along_results: bool = False) -> None:
    reductions, axes, builder = Reductions(code, node), Reduction.of(node).axes, code.builder
    dims, lanes = loop_order(code, reductions.result_strides())
    kept, reduced = ([dim for dim in dims if (dim.axis in axes) == wanted] for wanted in (False, True))
    if dims[-1].axis in axes and not along_results:
        for point in loops(builder, whole(kept)):
            terms = map(reductions.terms, vector_loops(builder, whole(reduced), lanes, point))
            reductions.store(point, [fold(own, reductions.combine) for own in zip(*terms, strict=True)])
    else:
        for point in vector_loops(builder, whole(kept), lanes):
            with builder.unrolling():
                columns = zip(*map(reductions.terms, loops(builder, whole(reduced), point)), strict=True)
            reductions.store(point, [functools.reduce(reductions.combine, own) for own in columns])


def is_short_reduction(code: KernelCode) -> bool:
    """Whether many results have a few terms each, and then more work of their own."""
    kernel, node = code.kernel, code.kernel.node_of(Kind.REDUCE)
    if node is None or not code.epilogue or kernel.node_of(Kind.INDEXED) or not is_static(*kernel.domain):
        return False
    results = node.output.type.size
    return math.prod(kernel.domain) // results <= min(results, _MOST_SHORT_TERMS)


def emit_short_reduction(code: KernelCode) -> None:
    """Only the terms are written out. Vectors along those would leave the work on the results scalar."""
    node = code.kernel.node_of(Kind.REDUCE)
    assert node is not None
    _emit_reduction(code, node, along_results=True)
