"""Loop schedules: from a fused kernel to the LLVM IR that computes it."""

from collections.abc import Callable

from gradloom.backends.cpu.kernels.attention import emit_attention, emit_attention_gradient
from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.cumulative import emit_cumulative
from gradloom.backends.cpu.kernels.elementwise import emit_elementwise, emit_scatter
from gradloom.backends.cpu.kernels.factorising import (
    emit_eigh,
    emit_large_cholesky,
    emit_large_lu,
    emit_large_triangular_solve,
    emit_qr,
    emit_svd,
    suits_lapack,
)
from gradloom.backends.cpu.kernels.fourier import emit_fourier, has_schedule
from gradloom.backends.cpu.kernels.narrow_product import NarrowProduct
from gradloom.backends.cpu.kernels.product import TiledProduct
from gradloom.backends.cpu.kernels.ranking import MOST_RANKED, emit_ranking
from gradloom.backends.cpu.kernels.reduction import ReductionSchedule
from gradloom.backends.cpu.kernels.sparse import emit_sparse_product, emit_sparse_sample
from gradloom.backends.cpu.kernels.stages import emit_stages
from gradloom.backends.cpu.kernels.streaming import StreamedProduct, find_streamed
from gradloom.backends.cpu.kernels.tiling import choose_tiling
from gradloom.backends.cpu.kernels.windows import WindowReduction
from gradloom.backends.cpu.kernels.winograd import WinogradProduct, find_sliding
from gradloom.backends.cpu.target import Target
from gradloom.compiler import Kernel
from gradloom.compiler.layouts import has_elements
from gradloom.ir import Kind, Node, Primitive
from gradloom.ir.sizes import is_static
from gradloom.ir.types import NARROW
from gradloom.ops.attention import attention_gradient_p, attention_p
from gradloom.ops.cumulative import cumulative_prod_p, cumulative_sum_p
from gradloom.ops.fourier import fourier_p
from gradloom.ops.orthogonal import eigh_p, qr_p, svd_p
from gradloom.ops.solving import cholesky_p, lu_p, triangular_solve_p
from gradloom.ops.sorting import Sorting, argsort_p
from gradloom.ops.sparse import product_and_sample_p, sparse_product_p, sparse_sample_p

__all__ = ["KernelCode", "emit", "generate", "is_native"]

# Schedules that are tuned for a processor. They go before a primitive's own `kernel` rule.
_TUNED: dict[Primitive, Callable[[KernelCode, Node], None]] = {
    argsort_p: emit_ranking,
    attention_p: emit_attention,
    attention_gradient_p: emit_attention_gradient,
    sparse_product_p: emit_sparse_product,
    product_and_sample_p: emit_sparse_product,
    sparse_sample_p: emit_sparse_sample,
    cholesky_p: emit_large_cholesky,
    lu_p: emit_large_lu,
    triangular_solve_p: emit_large_triangular_solve,
    eigh_p: emit_eigh,
    svd_p: emit_svd,
    qr_p: emit_qr,
    fourier_p: emit_fourier,
    cumulative_sum_p: emit_cumulative,
    cumulative_prod_p: emit_cumulative,
}
# These schedules serve only some kernels, and the others call back.
_CONDITIONS: dict[Primitive, Callable[[Kernel, Node], bool]] = {
    fourier_p: has_schedule,
    **dict.fromkeys((eigh_p, svd_p, qr_p), lambda _, node: suits_lapack(node)),
}


def is_native(node: Node) -> bool:
    """Whether it gets code in any kernel, and so needs no call back into NumPy."""
    primitive = node.primitive
    if primitive in _CONDITIONS or not has_elements(node):
        return False
    if isinstance(node.settings, Sorting):
        return is_static(node.settings.count) and node.settings.count <= MOST_RANKED
    return primitive.kind is not Kind.OPAQUE or primitive in _TUNED or primitive.kernel is not None


def _has_code(kernel: Kernel, node: Node) -> bool:
    condition = _CONDITIONS.get(node.primitive)
    return is_native(node) if condition is None else condition(kernel, node)


def generate(kernel: Kernel, target: Target, threads: int) -> KernelCode | None:
    """The kernel's code, or None where only its NumPy reference can compute it."""
    if not all(_has_code(kernel, node) for node in kernel.nodes):
        return None
    code = KernelCode(kernel, target, threads)
    emit(code)
    return code


def emit(code: KernelCode) -> None:
    kernel = code.kernel
    if kernel.stages:
        emit_stages(code)
    elif product := kernel.node_of(Kind.CONTRACT):
        if roles := find_streamed(code, product):
            StreamedProduct(code, product, roles).emit()
        elif product.output.type.dtype in NARROW:
            NarrowProduct(code, product).emit()
        elif sliding := find_sliding(code, product):
            WinogradProduct(code, product, sliding).emit()
        else:
            TiledProduct(code, product, choose_tiling(code, product)).emit()
    elif reduction := kernel.node_of(Kind.REDUCE):
        schedule = WindowReduction(code, reduction)
        if schedule.applies:
            schedule.emit()
        else:
            ReductionSchedule.emit(schedule)  # the plain loops, in the order that it has already found
    elif scatter := kernel.node_of(Kind.SCATTER):
        emit_scatter(code, scatter)
    elif special := kernel.node_of(Kind.OPAQUE) or kernel.node_of(Kind.SPARSE):
        _TUNED.get(special.primitive, KernelCode.run_kernel_rule)(code, special)
    else:
        emit_elementwise(code)
