"""Sparse products and samples. Each is a transpose of the other, so all derivatives cost as the entries do.

After its two numeric operands, each takes the eight index vectors of a `Pattern`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, DType, Kind, Primitive, Type
from gradloom.ir.sizes import for_tuning
from gradloom.ir.types import int32, int64
from gradloom.ops.creation import iota
from gradloom.ops.gather import take_p
from gradloom.ops.manipulation import concat, moveaxis
from gradloom.ops.rules import Tangents, all_batched, bilinear, zeros_of

_CACHED_ELEMENTS = 2**16
# A batch of larger matrices is faster in a loop, which keeps one pattern and one dense operand in the cache.
_MOST_BLOCK_ENTRIES = 2**12


class Pattern(NamedTuple):
    """Where a matrix's entries are, row by row, and the same for its transpose."""

    indptr: Tensor
    indices: Tensor  # each entry's column
    rows: Tensor
    order: Tensor  # for each entry of the transpose, the entry that it is
    other_indptr: Tensor
    other_indices: Tensor
    other_rows: Tensor
    other_order: Tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Pattern:
        return self  # it is read-only, and must stay so

    def to_device(self, device: str) -> Pattern:
        return self if self.indptr.device == device else Pattern(*(x.to_device(device) for x in self))

    def transposed(self, values: Tensor) -> tuple[Tensor, Pattern]:
        check_values(values, self.indices)
        return bind(take_p, values, self.order.astype(int64)), Pattern(*self[4:], *self[:4])


def product(values: Tensor, pattern: Pattern, x: Tensor) -> Tensor:
    return bind(sparse_product_p, values, x, *pattern)


def check_values(values: Type | Tensor, indices: Type | Tensor) -> None:
    if values.shape != indices.shape:
        raise ValueError(
            f"CSR: expected a value for each of {indices.size} entries, got shape {values.shape}; "
            "use a batch of values under gl.vmap"
        )


def _product_type(values: Type, x: Type, indptr: Type, indices: Type, *_: Type) -> Type:
    check_values(values, indices)
    return Type((indptr.size - 1, x.shape[1]), x.dtype)


def _product(values: Array, x: Array, indptr: Array, indices: Array, *_: Array) -> Any:
    from scipy import sparse

    return sparse.csr_array((values, indices, indptr), shape=(len(indptr) - 1, len(x))) @ x


def _transpose_product(cotangent: Tensor, values: Any, x: Any, *pattern: Tensor) -> list[Tensor | None]:
    if isinstance(values, Type):
        return [bind(sparse_sample_p, cotangent, x, *pattern), *[None] * 9]
    return [None, product(*Pattern(*pattern).transposed(values), cotangent), *[None] * 8]


def index_dtype(*sizes: int) -> DType:
    return int32 if all(size < 2**31 for size in sizes) else int64


def _block_diagonal(patterns: Pattern) -> Pattern:
    """A batch of patterns as the blocks of one."""
    size, entries = patterns.indices.shape
    rows, columns = patterns.indptr.shape[1] - 1, patterns.other_indptr.shape[1] - 1
    dtype = index_dtype(size * entries, size * rows, size * columns)

    def shifted(vectors: Tensor, step: int) -> Tensor:
        return (vectors.astype(dtype) + (iota(size) * step).astype(dtype)[:, None]).reshape(vectors.size)

    def side(indptr: Tensor, indices: Tensor, own: Tensor, order: Tensor, width: int) -> list[Tensor]:
        pointers = concat([zeros_of(Type((1,), dtype)), shifted(indptr[:, 1:], entries)])
        return [pointers, shifted(indices, width), shifted(own, indptr.shape[1] - 1), shifted(order, entries)]

    return Pattern(*side(*patterns[:4], columns), *side(*patterns[4:], rows))


def _is_large(indices: Tensor) -> bool:
    return for_tuning(indices.shape[-1] - _MOST_BLOCK_ENTRIES) > 0


def _end_to_end(batch: Tensor) -> Tensor:
    return batch.reshape((batch.shape[0] * batch.shape[1], *batch.shape[2:]))


def _batch_product(batched: Sequence[bool], values: Tensor, x: Tensor, *pattern: Tensor) -> Tensor | None:
    if batched[0] or any(batched[2:]):
        if _is_large(Pattern(*pattern).indices):
            return None
        values, x, *patterns = all_batched(batched, [values, x, *pattern])
        result = product(_end_to_end(values), _block_diagonal(Pattern(*patterns)), _end_to_end(x))
        return result.reshape(x.shape[0], patterns[0].shape[1] - 1, x.shape[2])
    size, rows, columns = x.shape
    result = bind(sparse_product_p, values, moveaxis(x, 0, 1).reshape(rows, size * columns), *pattern)
    return moveaxis(result.reshape(result.shape[0], size, columns), 1, 0)


# The sparse matrix times a dense one.
sparse_product_p: Primitive = Primitive(
    "sparse_product",
    Kind.SPARSE,
    shape=_product_type,
    reference=_product,
    derivative=bilinear("sparse_product"),
    transpose=_transpose_product,
    batch=_batch_product,
)


def _sample(a: Array, b: Array, indptr: Array, indices: Array, rows: Array, *_: Array) -> Array:
    result, step = np.empty(len(rows), a.dtype), max(1, _CACHED_ELEMENTS // max(a.shape[1], 1))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        result[part] = (a[rows[part]] * b[indices[part]]).sum(1)
    return result


def _transpose_sample(cotangent: Tensor, a: Any, b: Any, *pattern: Tensor) -> list[Tensor | None]:
    if isinstance(a, Type):
        return [product(cotangent, Pattern(*pattern), b), *[None] * 9]
    return [None, product(*Pattern(*pattern).transposed(cotangent), a), *[None] * 8]


def _batch_sample(batched: Sequence[bool], a: Tensor, b: Tensor, *pattern: Tensor) -> Tensor | None:
    if _is_large(Pattern(*pattern).indices):
        return None
    a, b, *patterns = all_batched(batched, [a, b, *pattern])
    result = bind(sparse_sample_p, _end_to_end(a), _end_to_end(b), *_block_diagonal(Pattern(*patterns)))
    return result.reshape(patterns[1].shape)


# a @ b.T, at the pattern's entries alone.
sparse_sample_p: Primitive = Primitive(
    "sparse_sample",
    Kind.SPARSE,
    shape=lambda a, b, indptr, indices, *_: Type(indices.shape, a.dtype),
    reference=_sample,
    derivative=bilinear("sparse_sample"),
    transpose=_transpose_sample,
    batch=_batch_sample,
)


def _product_and_sample(values: Array, x: Array, *rest: Array) -> list[Array]:
    *pattern, other = rest
    return [_product(values, x, *pattern), _sample(other, x, *pattern)]


def _both_tangents(tangents: Tangents, _: Any, values: Tensor, x: Tensor, *rest: Tensor) -> Tangents:
    *pattern, other = rest
    return [
        bilinear("sparse_product")(tangents, None, values, x, *pattern),
        bilinear("sparse_sample")([tangents[-1], tangents[1]], None, other, x, *pattern),
    ]


# A product with x and, in the same pass, the sample of a last operand with x. The compiler pairs them.
product_and_sample_p = Primitive(
    "sparse_product_and_sample",
    Kind.SPARSE,
    shape=lambda values, *rest: [_product_type(values, *rest), values],
    reference=_product_and_sample,
    derivative=_both_tangents,
)
