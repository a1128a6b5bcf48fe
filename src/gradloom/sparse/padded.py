"""Slices and sums of sparse matrices in compiled code, where no shape may depend on a pattern."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.core import tree
from gradloom.core.dispatch import bind
from gradloom.core.errors import TracingError
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import DType
from gradloom.ir.ranges import Range, length
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import where
from gradloom.ops.gather import scatter_add_p, take_p
from gradloom.ops.manipulation import concat, moveaxis
from gradloom.ops.repeats import last_occurrence
from gradloom.ops.rules import zeros_of
from gradloom.ops.sorting import argsort
from gradloom.sparse.matrix import CSR
from gradloom.transforms.control.nesting import runs_in_python


class PaddedCSR(CSR):
    """The rows of `extended` but for its last, which holds the entries that this matrix does not have.

    It leaves compiled code as a plain `CSR`, without those.
    """

    _is_padded = True

    def __init__(self, extended: CSR) -> None:
        self.extended = extended

    def __getattr__(self, name: str) -> Any:
        if name not in ("values", "pattern"):
            raise AttributeError(f"a sparse matrix has no attribute {name!r}")
        raise TracingError(
            "in compiled code, a slice of a sparse matrix, or a sum of two, has an unknown number of "
            "entries; make it outside, or map its values with gl.tree.map. For matrices of one pattern, "
            "write a.with_values(a.values + b.values)"
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.extended.shape[0] - 1, self.extended.shape[1]

    @property
    def dtype(self) -> DType:
        return self.extended.dtype

    @property
    def device(self) -> str:
        return self.extended.device

    def to_device(self, device: str) -> CSR:
        return PaddedCSR(self.extended.to_device(device))

    def _entries(self) -> tuple[Tensor, Tensor, Tensor]:
        values, rows, columns = self.extended._entries()
        return where(rows < self.shape[0], values, 0), rows, columns

    def _cleared(self) -> CSR:
        """`extended`, without what a mapped function has made of the zeros in its last row."""
        return self.extended.with_values(self._entries()[0])

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> CSR:
        return PaddedCSR(self.extended._mapped(function))

    def _totals(self, axes: Sequence[int]) -> Tensor:
        totals = self._cleared()._totals(axes)
        return totals if 0 in axes else totals[:-1]

    @property
    def T(self) -> CSR:
        values, rows, columns = self._entries()
        return _padded(values, columns, rows, rows < self.shape[0], self.shape[::-1])

    def to_dense(self) -> Tensor:
        return self.extended.to_dense()[:-1]

    def __matmul__(self, other: TensorLike) -> Tensor:
        x = self._operand(other, 1, -2)
        axis = -min(x.ndim, 2)
        return moveaxis(moveaxis(self._cleared() @ x, axis, 0)[:-1], 0, axis).copy()

    def __repr__(self) -> str:
        return f"CSR({self.shape[0]}×{self.shape[1]}, traced entries of {self.dtype})"


def _padded(values: Tensor, rows: Tensor, columns: Tensor, kept: Tensor, shape: tuple[int, int]) -> CSR:
    if not math.prod(shape):
        return CSR.from_coo(values[:0], rows[:0], columns[:0], shape)
    entries = where(kept, values, 0), where(kept, rows, shape[0]), where(kept, columns, 0)
    return PaddedCSR(CSR.from_coo(*entries, (shape[0] + 1, shape[1])))


def padded_rows(matrix: CSR, chosen: Range) -> CSR:
    values, rows, columns = matrix._entries()
    distance, count = rows - chosen.start, length(chosen)
    rows = distance // chosen.step
    kept = (distance % chosen.step == 0) & (rows >= 0) & (rows < count)
    return _padded(values, rows, columns, kept, (count, matrix.shape[1]))


def padded_sum(first: CSR, second: CSR) -> CSR:
    """With one entry for each place, and each row's in the order of their columns."""
    values, rows, columns = map(concat, zip(first._entries(), second._entries(), strict=True))
    places = rows * first.shape[1] + columns
    order = argsort(places)
    values, rows, columns, places = (bind(take_p, x, order) for x in (values, rows, columns, places))
    last = last_occurrence(places)
    totals = bind(scatter_add_p, zeros_of(values), last, values)
    return _padded(totals, rows, columns, last == iota(last.size), first.shape)


def _joined(_: None, parts: list[Any]) -> CSR:
    (extended,) = parts
    return extended[:-1] if runs_in_python() else PaddedCSR(extended)


tree.register(PaddedCSR, lambda matrix: ((matrix.extended,), None), _joined)
