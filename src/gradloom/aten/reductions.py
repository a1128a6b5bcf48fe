"""Rules for reductions, sorting, products, linear algebra and Fourier transforms."""

from collections.abc import Callable, Sequence
from typing import Any

from gradloom import fft, linalg
from gradloom.aten.elementwise import scaled
from gradloom.aten.registry import Casting, rule
from gradloom.core.convert import as_tensor
from gradloom.core.tensor import Tensor
from gradloom.ir import Type
from gradloom.ops import cumulative, products, reduction, sorting, statistics
from gradloom.ops.gather import pick_along


def _axes(dim: int | Sequence[int] | None) -> Any:
    """No axes mean all."""
    return None if isinstance(dim, list) and not dim else dim


def _reducing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim=None: function(x, _axes(dim))


for _name in ("sum", "mean", "prod", "logsumexp"):
    rule(_name, casting=Casting.RESULT)(_reducing(getattr(reduction, _name)))
for _name in ("argmax", "argmin", "count_nonzero"):
    rule(_name)(_reducing(getattr(reduction, _name)))
rule("amax", "max.default")(_reducing(reduction.max))
rule("amin", "min.default")(_reducing(reduction.min))
rule("all")(lambda x, dim=None: reduction.all(x, dim))
rule("any")(lambda x, dim=None: reduction.any(x, dim))
rule("cumsum", casting=Casting.RESULT)(lambda x, dim: cumulative.cumsum(x, dim))
rule("cumprod", casting=Casting.RESULT)(lambda x, dim: cumulative.cumprod(x, dim))


def _picked(x: Tensor, indices: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return pick_along("gather", x, indices, dim % x.ndim), indices


rule("max.dim")(lambda x, dim: _picked(x, x.argmax(dim, keepdims=True), dim))
rule("min.dim")(lambda x, dim: _picked(x, x.argmin(dim, keepdims=True), dim))
rule("topk", ignoring=("sorted",))(lambda x, k, dim, largest: sorting.topk(x, k, dim, largest))


@rule("sort.default", "sort.stable", ignoring=("stable",))
def _sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return _picked(x, sorting.argsort(x, dim, descending=descending), dim)


@rule("kthvalue.default")
def _kth_value(x: Tensor, k: int, dim: int) -> tuple[Tensor, Tensor]:
    return _picked(x, sorting.argsort(x, dim).take([k - 1], dim), dim)


@rule("searchsorted", when=lambda sorted_sequence, **_: sorted_sequence.ndim == 1, ignoring=("out_int32",))
def _search(sorted_sequence: Tensor, self: Any, right: bool, side: Any) -> Tensor:
    return sorting.searchsorted(sorted_sequence, self, side or ("right" if right else "left"))


@rule("var.correction")
def _variance(x: Tensor, dim: Sequence[int] | None, correction: float | None) -> Tensor:
    return reduction.var(x, _axes(dim), correction=1 if correction is None else correction)


@rule("std.correction")
def _deviation(x: Tensor, dim: Sequence[int] | None, correction: float | None) -> Tensor:
    return reduction.std(x, _axes(dim), correction=1 if correction is None else correction)


rule("var_mean.correction")(lambda x, dim, correction: (_variance(x, dim, correction), x.mean(_axes(dim))))
rule("std_mean.correction")(lambda x, dim, correction: (_deviation(x, dim, correction), x.mean(_axes(dim))))
rule("median.default", "median.dim")(lambda x, dim=None: statistics.median(x, dim))
rule("quantile.default", "quantile.scalar")(
    lambda x, q, dim, interpolation: statistics.quantile(x, q, dim, interpolation=interpolation)
)
rule("histc")(statistics.histc)


@rule("linalg_vector_norm")
def _norm(x: Tensor, ord: float, dim: Sequence[int] | None, result: Type) -> Tensor:
    x = x if x.dtype.kind == "c" else as_tensor(x, result.dtype)
    return linalg.vector_norm(x, axis=_axes(dim), ord=ord)


rule("matmul")(lambda x, other: products.matmul(x, other))
rule("mm.default", "bmm.default")(lambda x, mat2: products.matmul(x, mat2))
rule("mv")(lambda x, vec: products.matmul(x, vec))
rule("dot")(lambda x, tensor: products.matmul(x, tensor))


def _keeps_ellipsis(equation: str, **_: Any) -> bool:
    """PyTorch also sums over one, which NumPy refuses."""
    return "..." not in equation or "->" not in equation or "..." in equation.partition("->")[2]


rule("einsum", when=_keeps_ellipsis, ignoring=("path",))(
    lambda equation, tensors: products.einsum(equation, *tensors)
)


def _added(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """At a `beta` of 0, not even a NaN of `x` counts."""
    result: Tensor = scaled(product, alpha)
    return result if beta == 0 else result + scaled(x, beta)


rule("addmm.default")(lambda x, mat1, mat2, beta, alpha: _added(x, mat1 @ mat2, beta, alpha))
rule("baddbmm.default")(lambda x, batch1, batch2, beta, alpha: _added(x, batch1 @ batch2, beta, alpha))
rule("addbmm")(lambda x, batch1, batch2, beta, alpha: _added(x, (batch1 @ batch2).sum(0), beta, alpha))


def _is_real(**arguments: Any) -> bool:
    """Complex factorisations have no gradients here."""
    return not next(iter(arguments.values())).is_complex()


for _name in ("det", "slogdet", "inv", "matrix_exp"):
    rule(f"linalg_{_name}", when=_is_real)(getattr(linalg, _name))
rule("linalg_cholesky", when=_is_real)(linalg.cholesky)
rule("linalg_solve_triangular", when=_is_real)(
    lambda x, B, upper, unitriangular: linalg.solve_triangular(x, B, upper=upper, unitriangular=unitriangular)
)
rule("cholesky_solve", when=_is_real)(lambda x, input2, upper: linalg.cholesky_solve(x, input2, upper=upper))
rule("linalg_svdvals", when=_is_real)(linalg.svdvals)
rule("linalg_svd", when=_is_real)(linalg.svd)
rule("linalg_qr", when=lambda A, mode: mode != "r" and not A.is_complex())(linalg.qr)
rule("linalg_eigh", when=_is_real)(lambda x, UPLO: linalg.eigh(x if UPLO in "Ll" else x.mT))
rule("linalg_eigvalsh", when=_is_real)(lambda x, UPLO: linalg.eigvalsh(x if UPLO in "Ll" else x.mT))
rule("linalg_pinv.atol_rtol_float", "linalg_pinv.atol_rtol_tensor", when=_is_real)(linalg.pinv)


@rule("linalg_solve", when=_is_real)
def _solve(a: Tensor, B: Tensor) -> Tensor:
    is_vector = B.ndim == 1 or B.shape == a.shape[:-1]
    return linalg.solve(a, B[..., None])[..., 0] if is_vector else linalg.solve(a, B)


def _along_one(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, n, dim, norm: function(x, n, dim, norm or "backward")


def _along_several(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, s, dim, norm: function(x, s, dim or (s and range(-len(s), 0)), norm or "backward")


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    rule(f"fft_{_name}")(_along_one(getattr(fft, _name)))
for _name in ("fft", "ifft", "rfft", "irfft"):
    rule(f"fft_{_name}n", f"fft_{_name}2")(_along_several(getattr(fft, f"{_name}n")))
