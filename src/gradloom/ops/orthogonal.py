"""The primitives of factorisations into orthogonal matrices: eigenvectors, singular vectors and QR."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Kind, Primitive, Type
from gradloom.ir.devices import CPU, moved
from gradloom.ir.settings import Settings
from gradloom.ir.sizes import minimum
from gradloom.ir.types import real_dtype
from gradloom.ops.complex_parts import conj
from gradloom.ops.composite import composite
from gradloom.ops.contract import stacked_product
from gradloom.ops.elementwise import where
from gradloom.ops.patterns import tril
from gradloom.ops.rules import Tangents, leading
from gradloom.ops.solving import (
    diagonal_of,
    is_diagonal,
    refuse_complex,
    symmetric_part,
    times,
    triangular_solve,
)


def product(first: Tensor, *others: Tensor) -> Tensor:
    for other in others:
        first = stacked_product(first, other)
    return first


def adjoint(x: Tensor) -> Tensor:
    return conj(x.mT) if x.dtype.kind == "c" else x.mT


def _of_finite(factorise: Callable[[Array], Sequence[Array]], a: Array) -> list[Array]:
    """NaN for a matrix that holds NaN or infinity, on which LAPACK may fail or never end."""
    a = moved(a, CPU)
    is_wild = np.asarray(~np.isfinite(a).all((-2, -1)))
    results = list(factorise(np.where(is_wild[..., None, None], 0, a)))
    for result in results:
        result[is_wild] = np.nan
    return results


def _inverse_gaps(values: Tensor) -> Tensor:
    """1 / (values[j] - values[i]), and 0 where i is j."""
    same = is_diagonal(values.shape[-1])
    return where(same, 0, 1 / where(same, 1, values[..., None, :] - values[..., None]))


def _eigh_tangents(tangents: Tangents, results: Sequence[Tensor], a: Tensor) -> list[Tensor]:
    assert tangents[0] is not None
    refuse_complex("eigh", a)
    values, vectors = results
    inner = product(vectors.mT, symmetric_part(tangents[0]), vectors)
    return [diagonal_of(inner), product(vectors, times(inner, _inverse_gaps(values)))]


# Eigenvalues in ascending order, and eigenvectors as columns, from the lower triangle.
eigh_p = Primitive(
    "eigh",
    Kind.OPAQUE,
    shape=lambda a: [Type(a.shape[:-1], real_dtype(a.dtype)), a],
    reference=lambda a: _of_finite(np.linalg.eigh, a),
    derivative=_eigh_tangents,
    batch=leading("eigh"),
)


class Bases(Settings):
    full: bool  # whether they are square


def _refuse_full(name: str, remedy: str, full: bool, a: Tensor) -> None:
    refuse_complex(name, a)
    if full and a.shape[-2] != a.shape[-1]:
        raise NotImplementedError(
            f"{name}: the vectors that complete a basis are arbitrary, and so have no gradient; pass {remedy}"
        )


def _svd_types(a: Type, *, full: bool) -> list[Type]:
    *stack, rows, columns = a.shape
    rank = minimum(rows, columns)
    return [
        Type((*stack, rows, rows if full else rank), a.dtype),
        Type((*stack, rank), real_dtype(a.dtype)),
        Type((*stack, columns if full else rank, columns), a.dtype),
    ]


def _svd_tangents(tangents: Tangents, results: Sequence[Tensor], a: Tensor, *, full: bool) -> list[Tensor]:
    assert tangents[0] is not None
    _refuse_full("svd", "full_matrices=False", full, a)
    (u, values, vh), change = results, tangents[0]
    inner, across, gaps = product(u.mT, change, vh.mT), values[..., None, :], _inverse_gaps(values * values)

    def turned(own: Tensor, other: Tensor, inner: Tensor, change: Tensor) -> Tensor:
        scaled = times(inner, across)
        within = product(own, times(scaled + scaled.mT, gaps))
        if own.shape[-2] == own.shape[-1]:
            return within
        return within + times(product(change, other) - product(own, inner), 1 / across)

    return [turned(u, vh.mT, inner, change), diagonal_of(inner), turned(vh.mT, u, inner.mT, change.mT).mT]


svd_p = Primitive(
    "svd",
    Kind.OPAQUE,
    settings=Bases,
    shape=_svd_types,
    reference=lambda a, full: _of_finite(lambda x: np.linalg.svd(x, full), a),
    derivative=_svd_tangents,
    batch=leading("svd"),
)


def _qr_types(a: Type, *, full: bool) -> list[Type]:
    *stack, rows, columns = a.shape
    rank = rows if full else columns
    return [Type((*stack, rows, rank), a.dtype), Type((*stack, rank, columns), a.dtype)]


def _qr_tangents(tangents: Tangents, results: Sequence[Tensor], a: Tensor, *, full: bool) -> list[Tensor]:
    assert tangents[0] is not None
    _refuse_full("qr", "mode='reduced'", full, a)
    q, r = results
    change = triangular_solve(r.mT, tangents[0].mT, True).mT
    inner = product(q.mT, change)
    upper = inner - tril(inner, k=-1) + tril(inner, k=-1).mT
    return [change - product(q, upper), product(upper, r)]


# Of a matrix with no more columns than rows.
qr_p = Primitive(
    "qr",
    Kind.OPAQUE,
    settings=Bases,
    shape=_qr_types,
    reference=lambda a, full: _of_finite(lambda x: np.linalg.qr(x, "complete" if full else "reduced"), a),
    derivative=_qr_tangents,
    batch=leading("qr"),
)


def _pseudo_inverse(a: Tensor, tolerance: Tensor) -> list[Tensor]:
    u, values, vh = bind_all(svd_p, a, full=False)
    inverses = where(values <= tolerance[..., None] * values[..., :1], 0, 1 / values)
    return [product(adjoint(vh) * inverses[..., None, :], adjoint(u))]


def _pseudo_inverse_tangent(tangents: Tangents, inverse: Tensor, a: Tensor, tolerance: Tensor) -> Any:
    """Unlike that of the SVD, it is finite where singular values are equal."""
    refuse_complex("pinv", a)
    if (change := tangents[0]) is None:
        return None
    left, right = product(inverse, inverse.mT, change.mT), product(change.mT, product(inverse.mT, inverse))
    outside = left - product(left, a, inverse) + right - product(inverse, a, right)
    return outside - product(inverse, change, inverse)


pseudo_inverse_p = composite(
    "pseudo_inverse",
    _pseudo_inverse,
    lambda a, _: Type((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype),
    expand=_pseudo_inverse,
    derivative=_pseudo_inverse_tangent,
    batch=leading("pseudo_inverse"),
)
