"""Eigenvalues, singular values and QR, and what is computed from them."""

from typing import Any, Literal, NamedTuple

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind, bind_all
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.sizes import maximum
from gradloom.ir.types import float_limits, real_dtype
from gradloom.linalg.norms import vector_norm
from gradloom.linalg.operands import as_matrices, as_system
from gradloom.ops.manipulation import broadcast_to, concat
from gradloom.ops.orthogonal import adjoint, eigh_p, product, pseudo_inverse_p, qr_p, svd_p


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def eigh(x: TensorLike, /) -> EighResult:
    """Of a symmetric matrix, from its lower triangle. The eigenvalues ascend, and the vectors are columns."""
    return EighResult(*bind_all(eigh_p, as_matrices("eigh", x, square=True)))


def eigvalsh(x: TensorLike, /) -> Tensor:
    return bind_all(eigh_p, as_matrices("eigvalsh", x, square=True))[0]


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def svd(x: TensorLike, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular values descend. An oblong matrix has a gradient only without `full_matrices`."""
    return SVDResult(*bind_all(svd_p, as_matrices("svd", x), full=bool(full_matrices)))


def svdvals(x: TensorLike, /) -> Tensor:
    return bind_all(svd_p, as_matrices("svdvals", x), full=False)[1]


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


def qr(x: TensorLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    a = as_matrices("qr", x)
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: expected the mode 'reduced' or 'complete', got {mode!r}")
    if (rows := a.shape[-2]) >= a.shape[-1]:
        return QRResult(*bind_all(qr_p, a, full=mode == "complete"))
    q, r = bind_all(qr_p, a[..., :rows], full=False)
    return QRResult(q, concat([r, product(adjoint(q), a[..., rows:])], axis=-1))


def _tolerance(a: Tensor, rtol: TensorLike | None) -> Tensor:
    dtype = real_dtype(a.dtype)
    if rtol is None:
        rtol = as_tensor(maximum(*a.shape[-2:]), dtype) * float(float_limits(dtype).eps)
    return broadcast_to(as_tensor(rtol, dtype), a.shape[:-2])


def _rank(values: Tensor, tolerance: Tensor) -> Tensor:
    return (values > tolerance[..., None] * values[..., :1]).sum(-1)


def matrix_rank(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """How many singular values exceed the largest times `rtol`, by default eps times the longer side."""
    a = as_matrices("matrix_rank", x)
    return _rank(svdvals(a), _tolerance(a, rtol))


def pinv(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """The pseudo-inverse, from the singular values that `matrix_rank` counts."""
    a = as_matrices("pinv", x)
    return bind(pseudo_inverse_p, a, _tolerance(a, rtol))


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def lstsq(a: TensorLike, b: TensorLike, /, rcond: TensorLike | None = None) -> LstsqResult:
    """The shortest x that brings `a @ x` nearest to `b`. The residuals are each column's sum of squares."""
    a, b, is_vector = as_system("lstsq", a, b, square=False)
    x, values = product(pinv(a, rtol=rcond), b), svdvals(a)
    errors = product(a, x) - b
    residuals = (adjoint(errors) * errors.mT).real.sum(-1)
    return LstsqResult(x[..., 0] if is_vector else x, residuals, _rank(values, _tolerance(a, rcond)), values)


def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """`ord` is "fro", "nuc", or plus or minus 1, 2 or infinity."""
    a, inf = as_matrices("matrix_norm", x), float("inf")
    if ord == "fro":
        norm = vector_norm(a, axis=(-2, -1))
    elif ord == "nuc":
        norm = svdvals(a).sum(-1)
    elif ord in (1, -1, 2, -2, inf, -inf):
        sizes = svdvals(a) if abs(ord) == 2 else abs(a).sum(-2 if abs(ord) == 1 else -1)
        norm = vector_norm(sizes, axis=-1, ord=inf * ord)
    else:
        raise ValueError(f"matrix_norm: expected 'fro', 'nuc', ±1, ±2 or ±inf as ord, got {ord!r}")
    return norm[..., None, None] if keepdims else norm
