"""Linear systems, inverses and determinants. With `check=False`, a matrix that has none gives NaN."""

import math
from typing import NamedTuple

from gradloom.core.checks import require
from gradloom.core.dispatch import bind, bind_all
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.linalg.operands import as_matrices, as_system, for_each
from gradloom.ops.arithmetic import sign
from gradloom.ops.elementwise import where
from gradloom.ops.logic import isnan
from gradloom.ops.orthogonal import adjoint
from gradloom.ops.solving import (
    cholesky_p,
    determinant_p,
    diagonal_of,
    identity_like,
    lu_p,
    lu_solve_p,
    triangular_solve,
)

_REMEDY = "add a little to its diagonal, or pass check=False to get NaN"


def cholesky(x: TensorLike, /, *, upper: bool = False, check: bool = True) -> Tensor:
    """The lower triangle L for which L @ L.mT is `x`, or with `upper` L.mT. It reads only that triangle."""
    a = as_matrices("cholesky", x, square=True)
    factor = bind(cholesky_p, adjoint(a) if upper else a)
    if check:
        require(
            ~isnan(factor[..., :1, :1]),
            f"cholesky: expected a positive definite matrix, got one that is not; {_REMEDY}",
        )
    return adjoint(factor).copy() if upper else factor


def _checked(name: str, x: Tensor, triangle: Tensor, is_vector: bool, check: bool) -> Tensor:
    is_singular = (diagonal_of(triangle) == 0).any(-1)
    if check:
        require(~is_singular, f"{name}: expected a matrix with an inverse, got a singular one; {_REMEDY}")
    else:
        x = x * where(is_singular, math.nan, 1.0)[..., None, None]
    return x[..., 0] if is_vector else x


def _solved(name: str, x1: TensorLike, x2: TensorLike, check: bool) -> Tensor:
    a, b, is_vector = as_system(name, x1, x2)
    factors, rows, _ = bind_all(lu_p, a)
    x = bind(lu_solve_p, for_each(a, b), for_each(factors, b), for_each(rows, b, 1), b, transposed=False)
    return _checked(name, x, factors, is_vector, check)


def solve(x1: TensorLike, x2: TensorLike, /, *, check: bool = True) -> Tensor:
    """The x with `x1 @ x` equal to `x2`, which is one vector or a stack of matrices."""
    return _solved("solve", x1, x2, check)


def inv(x: TensorLike, /, *, check: bool = True) -> Tensor:
    a = as_matrices("inv", x, square=True)
    return _solved("inv", a, identity_like(a), check)


def solve_triangular(
    a: TensorLike, b: TensorLike, /, *, upper: bool, unitriangular: bool = False, check: bool = True
) -> Tensor:
    """Like `solve`, with one triangle of `a`. If it is `unitriangular`, its diagonal counts as ones."""
    a, b, is_vector = as_system("solve_triangular", a, b)
    x = triangular_solve(for_each(a, b), b, not upper, bool(unitriangular))
    if unitriangular:
        return x[..., 0] if is_vector else x
    return _checked("solve_triangular", x, a, is_vector, check)


def cholesky_solve(
    b: TensorLike, factor: TensorLike, /, *, upper: bool = False, check: bool = True
) -> Tensor:
    """Like `solve`, given the matrix's `cholesky`. The right-hand side comes first, as in PyTorch."""
    factor, b, is_vector = as_system("cholesky_solve", factor, b)
    lower = for_each(adjoint(factor) if upper else factor, b)
    x = triangular_solve(adjoint(lower), triangular_solve(lower, b, True), False)
    return _checked("cholesky_solve", x, factor, is_vector, check)


def det(x: TensorLike, /) -> Tensor:
    """The determinant. At a singular matrix it has a gradient, but its second derivatives are NaN."""
    a = as_matrices("det", x, square=True)
    return bind(determinant_p, a, *bind_all(lu_p, a), logarithm=False)


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def slogdet(x: TensorLike, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size."""
    a = as_matrices("slogdet", x, square=True)
    factors, rows, parity = bind_all(lu_p, a)
    size = bind(determinant_p, a, factors, rows, parity, logarithm=True)
    return SlogdetResult(sign(diagonal_of(factors)).prod(-1) * parity, size)
