"""Loop schedules: from a fused kernel to the LLVM IR that computes it."""

from gradloom.backends.cpu.kernels import indexed
from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.elementwise import emit_elementwise, emit_scatter
from gradloom.backends.cpu.kernels.product import emit_product
from gradloom.backends.cpu.kernels.reduction import emit_reduction
from gradloom.backends.cpu.target import Target
from gradloom.compiler import Kernel
from gradloom.ir import Kind, Node

__all__ = ["KernelCode", "generate"]


def _is_native(node: Node) -> bool:
    primitive = node.primitive
    if primitive.kind is Kind.POINTWISE:
        return primitive.scalar is not None
    return (
        primitive.name in indexed.EMITTERS
        if primitive.kind is Kind.INDEXED
        else primitive.kind is not Kind.OPAQUE
    )


def generate(kernel: Kernel, target: Target, threads: int) -> KernelCode | None:
    """The kernel's code, or None where only its NumPy reference can compute it."""
    if not all(map(_is_native, kernel.nodes)):
        return None
    code = KernelCode(kernel, target, threads)
    if product := kernel.node_of(Kind.CONTRACT):
        emit_product(code, product)
    elif reduction := kernel.node_of(Kind.REDUCE):
        emit_reduction(code, reduction)
    elif scatter := kernel.node_of(Kind.SCATTER):
        emit_scatter(code, scatter)
    else:
        emit_elementwise(code)
    return code
