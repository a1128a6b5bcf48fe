"""The primitives of linear systems: Cholesky's and LU's factors, solutions, and determinants.

All take stacks of matrices, whose leading axes agree. None raises: a matrix with no factor gives NaN.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.dispatch import bind, bind_all
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Kind, Primitive, Type
from gradloom.ir.devices import CPU, moved
from gradloom.ir.settings import Settings
from gradloom.ir.types import int64, real_dtype
from gradloom.ops.composite import composite
from gradloom.ops.contract import stacked_product
from gradloom.ops.creation import iota
from gradloom.ops.cumulative import cumsum
from gradloom.ops.elementary import log
from gradloom.ops.elementwise import apply, scale_p, where
from gradloom.ops.gather import take_along_axis
from gradloom.ops.manipulation import broadcast_to, moveaxis
from gradloom.ops.matrix_kernels import emit_cholesky, emit_lu, emit_triangular_solve
from gradloom.ops.patterns import diagonal, tril, triu
from gradloom.ops.rules import Tangents, all_batched, leading, no_slope, zeros_of


def _routine(library: str, name: str, like: Array) -> Any:
    from scipy import linalg  # slow to import

    return getattr(linalg, f"get_{library}_funcs")(name, (like,))


def times(tangent: Tensor, factor: Any) -> Tensor:
    return apply(scale_p, tangent, factor)


def diagonal_of(x: Tensor) -> Tensor:
    return diagonal(x, 0, -2, -1)


def is_diagonal(order: int) -> Tensor:
    return iota(order)[:, None] == iota(order)


def symmetric_part(tangent: Tensor) -> Tensor:
    """The op reads one triangle, but a symmetric matrix changes in both."""
    return times(tangent + tangent.mT, 0.5)


def refuse_complex(name: str, x: Tensor) -> None:
    if x.dtype.kind == "c":
        raise NotImplementedError(f"{name} has no gradient for complex matrices; detach() its operand")


class Triangle(Settings):
    lower: bool
    unit: bool  # whether its diagonal counts as ones


def _triangular_solve(a: Array, b: Array, *, lower: bool, unit: bool) -> Array:
    a, x = moved(a, CPU), np.array(moved(b, CPU))
    solve = _routine("blas", "trsm", x)
    for at in np.ndindex(x.shape[:-2]) if x.size else ():
        x[at] = solve(1, a[at], x[at], lower=lower, diag=unit)
    return x


def triangular_solve(a: Tensor, b: Tensor, lower: bool, unit: bool = False) -> Tensor:
    return bind(triangular_solve_p, a, b, lower=lower, unit=unit)


def _triangular_tangent(tangents: Tangents, x: Tensor, a: Tensor, b: Tensor, **triangle: bool) -> Tensor:
    by_a, by_b = tangents
    if by_a is not None:
        unit = int(triangle["unit"])
        pushed = stacked_product(tril(by_a, k=-unit) if triangle["lower"] else triu(by_a, k=unit), x)
        by_b = -pushed if by_b is None else by_b - pushed
    assert by_b is not None
    return triangular_solve(a, by_b, **triangle)


def _batch_triangular(batched: Sequence[bool], a: Tensor, b: Tensor, **triangle: bool) -> Tensor:
    if batched[0]:
        a, b = all_batched(batched, (a, b))
        return triangular_solve(a, b, **triangle)
    b = moveaxis(b, 0, -1)  # one matrix for all, so the examples are more columns
    x = triangular_solve(a, b.reshape((*b.shape[:-2], b.shape[-2] * b.shape[-1])), **triangle)
    return moveaxis(x.reshape(b.shape), -1, 0)


triangular_solve_p = Primitive(
    "triangular_solve",
    Kind.OPAQUE,
    settings=Triangle,
    shape=lambda a, b, **_: b,
    reference=_triangular_solve,
    kernel=emit_triangular_solve,
    derivative=_triangular_tangent,
    transpose=lambda cotangent, a, b, lower, unit: [None, triangular_solve(a.mT, cotangent, not lower, unit)],
    batch=_batch_triangular,
)


def _cholesky(a: Array) -> Array:
    factors = np.array(moved(a, CPU))
    factorise = _routine("lapack", "potrf", factors)
    for at in np.ndindex(a.shape[:-2]) if a.size else ():
        factor, status = factorise(factors[at], lower=True, clean=True)
        factors[at] = np.nan if status or np.isnan(factor[-1, -1]) else factor
    return factors


def _cholesky_tangent(tangents: Tangents, factor: Tensor, a: Tensor) -> Tensor:
    assert tangents[0] is not None
    refuse_complex("cholesky", a)
    inner = triangular_solve(factor, triangular_solve(factor, symmetric_part(tangents[0]), True).mT, True)
    return stacked_product(factor, where(is_diagonal(a.shape[-1]), times(inner, 0.5), tril(inner)))


# The lower factor, from the lower triangle.
cholesky_p = Primitive(
    "cholesky",
    Kind.OPAQUE,
    shape=lambda a: a,
    reference=_cholesky,
    kernel=emit_cholesky,
    derivative=_cholesky_tangent,
    batch=leading("cholesky"),
)


def _lu(a: Array) -> list[Array]:
    factors, order = np.array(moved(a, CPU)), a.shape[-1]
    rows, sign = np.empty(a.shape[:-1], int64), np.ones(a.shape[:-2], a.dtype)
    factorise = _routine("lapack", "getrf", factors)
    for at in np.ndindex(a.shape[:-2]) if a.size else ():
        factors[at], pivots, _ = factorise(factors[at])
        places = list(range(order))
        for row, other in enumerate(pivots.tolist()):
            places[row], places[other] = places[other], places[row]
        rows[at], sign[at] = places, (-1) ** np.count_nonzero(pivots != np.arange(order))
    return [factors, rows, sign]


# L and U in one matrix, the rows of `a` that make up their product, and the sign of that permutation. What is
# computed from these takes `a` too, and has its derivative in that.
lu_p = Primitive(
    "lu",
    Kind.OPAQUE,
    shape=lambda a: [a, Type(a.shape[:-1], int64), Type(a.shape[:-2], a.dtype)],
    reference=_lu,
    kernel=emit_lu,
    derivative=no_slope,
    batch=leading("lu"),
)


class _Solving(Settings):
    transposed: bool


def _lu_solve(a: Tensor, factors: Tensor, rows: Tensor, b: Tensor, *, transposed: bool) -> list[Tensor]:
    if not transposed:
        permuted = take_along_axis(b, broadcast_to(rows[..., None], b.shape), axis=-2)
        return [triangular_solve(factors, triangular_solve(factors, permuted, True, True), False)]
    permuted = triangular_solve(factors.mT, triangular_solve(factors.mT, b, True), False, True)
    places = iota(b.shape[-2])
    inverse = where(rows[..., None, :] == places[:, None], places, 0).sum(-1)
    return [take_along_axis(permuted, broadcast_to(inverse[..., None], b.shape), axis=-2)]


def _lu_solve_tangent(tangents: Tangents, x: Tensor, *operands: Tensor, transposed: bool) -> Tensor:
    by_a, *_, by_b = tangents
    if by_a is not None:
        pushed = stacked_product(by_a.mT if transposed else by_a, x)
        by_b = -pushed if by_b is None else by_b - pushed
    assert by_b is not None
    return bind(lu_solve_p, *operands[:3], by_b, transposed=transposed)


def _transpose_lu_solve(cotangent: Tensor, *operands: Any, transposed: bool) -> list[Tensor | None]:
    return [None, None, None, bind(lu_solve_p, *operands[:3], cotangent, transposed=not transposed)]


lu_solve_p: Primitive = composite(
    "lu_solve",
    _lu_solve,
    lambda a, factors, rows, b, transposed: b,
    settings=_Solving,
    expand=_lu_solve,
    derivative=_lu_solve_tangent,
    transpose=_transpose_lu_solve,
    batch=leading("lu_solve"),
)


def identity_like(a: Tensor) -> Tensor:
    return broadcast_to(is_diagonal(a.shape[-1]).astype(a.dtype), a.shape)


class _Determinant(Settings):
    logarithm: bool  # of its size


def _determinant(a: Tensor, factors: Tensor, rows: Tensor, sign: Tensor, *, logarithm: bool) -> list[Tensor]:
    pivots = diagonal_of(factors)
    return [log(abs(pivots)).sum(-1) if logarithm else pivots.prod(-1) * sign]


def _adjugate(determinant: Tensor, a: Tensor, factors: Tensor, rows: Tensor, sign: Tensor) -> Tensor:
    """The inverse times the determinant, which has a limit at a singular matrix too.

    There it is the outer product of the two null vectors, times a minor. With ones for the zero pivots, the
    vectors are a column of U's inverse at the first of those, and a row of the whole inverse at the last.
    The minor is the determinant of U with a one where that row meets that column.
    """
    is_zero = diagonal_of(factors) == 0
    zeros, seen = is_zero.sum(-1, keepdims=True), cumsum(is_zero, -1)
    first, last = (is_zero & (seen == 1))[..., None], (is_zero & (seen == zeros))[..., None]
    patched = where(is_diagonal(a.shape[-1]) & is_zero[..., None], 1, factors)
    inverse = bind(lu_solve_p, a, patched, rows, identity_like(a), transposed=False)
    column = triangular_solve(patched, first.astype(a.dtype), False)
    row = where(last, inverse.detach(), 0).sum(-2, keepdims=True)
    pivots, _, parity = bind_all(lu_p, where(last & first.mT, 1, triu(factors)))
    minor = diagonal_of(pivots).prod(-1) * parity * sign
    # That has no derivative. This zero has NaN for one, so that it is not taken for a constant.
    is_singular = zeros[..., None] > 0
    warning = times(a - a.detach(), where(is_singular, math.nan, zeros_of(a))).sum((-2, -1), keepdims=True)
    singular = minor[..., None, None] * column * row + warning
    return where(is_singular, singular, inverse * determinant[..., None, None])


def _determinant_tangent(tangents: Tangents, result: Tensor, *operands: Tensor, logarithm: bool) -> Tensor:
    assert tangents[0] is not None
    refuse_complex("det", operands[0])
    if logarithm:
        slopes = bind(lu_solve_p, *operands[:3], identity_like(operands[0]), transposed=False)
    else:
        slopes = _adjugate(result, *operands)
    return times(tangents[0], slopes.mT).sum((-2, -1))


determinant_p = composite(
    "determinant",
    _determinant,
    lambda a, *_, logarithm: Type(a.shape[:-2], real_dtype(a.dtype) if logarithm else a.dtype),
    settings=_Determinant,
    expand=_determinant,
    derivative=_determinant_tangent,
    batch=leading("determinant"),
)
