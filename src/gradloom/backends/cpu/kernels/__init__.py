"""Loop schedules: from a fused kernel to the LLVM IR that computes it."""

from gradloom.backends.body import has_elements
from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.cumulative import emit_cumulative
from gradloom.backends.cpu.kernels.elementwise import emit_elementwise, emit_scatter
from gradloom.backends.cpu.kernels.product import Product
from gradloom.backends.cpu.kernels.ranking import MOST_RANKED, emit_ranking
from gradloom.backends.cpu.kernels.reduction import emit_reduction
from gradloom.backends.cpu.kernels.sparse import emit_sparse_product, emit_sparse_sample
from gradloom.backends.cpu.kernels.tiling import choose_tiling
from gradloom.backends.cpu.kernels.winograd import WinogradProduct, find_sliding
from gradloom.backends.cpu.target import Target
from gradloom.compiler import Kernel
from gradloom.ir import Kind, Node

__all__ = ["KernelCode", "generate"]


_OWN_SCHEDULES = {
    "argsort": emit_ranking,
    "sparse_product": emit_sparse_product,
    "sparse_product_and_sample": emit_sparse_product,
    "sparse_sample": emit_sparse_sample,
    "cumulative_sum": emit_cumulative,
    "cumulative_prod": emit_cumulative,
}


def _is_native(node: Node) -> bool:
    primitive = node.primitive
    if not has_elements(node):
        return False
    if primitive.name == "argsort":
        return bool(node.settings["count"] <= MOST_RANKED)
    return primitive.kind is not Kind.OPAQUE or primitive.name in _OWN_SCHEDULES


def generate(kernel: Kernel, target: Target, threads: int) -> KernelCode | None:
    """The kernel's code, or None where only its NumPy reference can compute it."""
    if not all(map(_is_native, kernel.nodes)):
        return None
    code = KernelCode(kernel, target, threads)
    if product := kernel.node_of(Kind.CONTRACT):
        if sliding := find_sliding(code, product):
            WinogradProduct(code, product, sliding).emit()
        else:
            Product(code, product, choose_tiling(code, product)).emit()
    elif reduction := kernel.node_of(Kind.REDUCE):
        emit_reduction(code, reduction)
    elif scatter := kernel.node_of(Kind.SCATTER):
        emit_scatter(code, scatter)
    elif special := kernel.node_of(Kind.OPAQUE) or kernel.node_of(Kind.SPARSE):
        _OWN_SCHEDULES[special.primitive.name](code, special)
    else:
        emit_elementwise(code)
    return code
