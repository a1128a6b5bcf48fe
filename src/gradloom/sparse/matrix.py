"""Matrices in compressed sparse row form."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor, is_number_list, promote
from gradloom.core.dispatch import bind, constant
from gradloom.core.module import Module, Reshaping
from gradloom.core.narrow import widened
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import DType, Type
from gradloom.ir.ranges import length, sliced
from gradloom.ir.types import float64, int64, promote_types
from gradloom.ops.arguments import Axes, as_axes
from gradloom.ops.creation import asarray, device_for, zeros
from gradloom.ops.gather import refuse, scatter_add_p, take_p
from gradloom.ops.manipulation import concat, moveaxis
from gradloom.ops.rules import zeros_of
from gradloom.ops.selection import nonzero
from gradloom.ops.sorting import argsort
from gradloom.ops.sparse import Pattern, check_values, product
from gradloom.sparse.patterns import checked_pattern, index_vector, matrix_shape, pointers
from gradloom.sparse.traced import is_traced, traced_pattern, traced_pointers, traced_vector


class CSR:
    """Row i has `values[indptr[i]:indptr[i + 1]]`, in the columns that `indices` has there.

    As in SciPy, columns may be in any order, and repeated entries add up. The indices are run-time data.
    """

    __array_ufunc__ = None  # so that `array @ matrix` comes here
    __iter__ = None  # which Python would otherwise make of `__getitem__`

    ndim = 2
    _is_padded = False  # see `PaddedCSR`
    values: Tensor
    pattern: Pattern

    def __init__(self, values: TensorLike, indices: Any, indptr: Any, shape: tuple[int, int]) -> None:
        self.values = _vector(values)
        make = traced_pattern if is_traced(self.values, indices, indptr, shape) else checked_pattern
        self.pattern = make(indices, indptr, matrix_shape(shape), self.values.size)

    @staticmethod
    def from_coo(values: TensorLike, rows: Any, columns: Any, shape: tuple[int, int]) -> CSR:
        """From each entry's value, row and column, in any order. Those of one row keep their order."""
        values, shape = _vector(values), matrix_shape(shape)
        traced = is_traced(values, rows, columns, shape)
        vector = traced_vector if traced else index_vector
        rows, columns = vector("rows", rows, shape[0]), vector("columns", columns, shape[1])
        if not values.size == rows.size == columns.size:
            raise ValueError(
                f"CSR: the lengths disagree: got {len(values)} values, {len(rows)} rows "
                f"and {len(columns)} columns"
            )
        if traced:
            places = argsort(rows)
            values, columns = bind(take_p, values, places), bind(take_p, columns, places)
            return CSR(values, columns, traced_pointers(rows, shape[0]), shape)
        order = np.argsort(rows, stable=True)
        return CSR(bind(take_p, values, constant(order)), columns[order], pointers(rows, shape[0]), shape)

    @property
    def shape(self) -> tuple[int, int]:
        """It follows from the pattern, so under `jit` it may be of run-time sizes."""
        return self.pattern.indptr.shape[-1] - 1, self.pattern.other_indptr.shape[-1] - 1

    @property
    def indices(self) -> Tensor:
        return self.pattern.indices

    @property
    def indptr(self) -> Tensor:
        return self.pattern.indptr

    @property
    def rows(self) -> Tensor:
        """Each entry's row."""
        return self.pattern.rows

    @property
    def nnz(self) -> int:
        return self.pattern.indices.size

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def device(self) -> str:
        return self.values.device

    def to_device(self, device: str) -> CSR:
        return _assembled(self.values.to_device(device), self.pattern.to_device(device))

    @property
    def T(self) -> CSR:
        return _assembled(*self.pattern.transposed(self.values))

    def with_values(self, values: TensorLike) -> CSR:
        """The same entries with other values, in which it is differentiable."""
        values = _vector(promote(self.values, values)[1] if is_number_list(values) else values)
        check_values(values, self.indices)
        return _assembled(values, self.pattern)

    def _entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each one's value, row and column."""
        check_values(self.values, self.indices)
        return self.values, self.rows.astype(int64), self.indices.astype(int64)

    def _is_traced(self) -> bool:
        return self._is_padded or is_traced(self.values, self.indices, self.indptr, self.shape)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> CSR:
        return self.with_values(function(self.values))

    def astype(self, dtype: Any) -> CSR:
        return self._mapped(lambda values: values.astype(dtype))

    def __mul__(self, factor: TensorLike) -> CSR:
        return self._mapped(lambda values: values * _scalar("multiply", factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: TensorLike) -> CSR:
        return self._mapped(lambda values: values / _scalar("divide", divisor))

    def __neg__(self) -> CSR:
        return self._mapped(operator.neg)

    def __add__(self, other: CSR | TensorLike) -> Any:
        """The sum with another is sparse, and that with a dense matrix is dense."""
        if type(other) is int and other == 0:  # where Python's sum() starts
            return self._mapped(Tensor.copy)
        addend = self._addend(other)
        if not isinstance(addend, CSR):
            return self.to_dense() + addend
        if not (self._is_padded or addend._is_padded) and addend.pattern is self.pattern:
            return self.with_values(self.values + addend.values)
        if self._is_traced() or addend._is_traced():
            from gradloom.sparse.padded import padded_sum  # which builds on this module

            return padded_sum(self, addend)
        entries = map(concat, zip(self._entries(), addend._entries(), strict=True))
        return CSR.from_coo(*_merged(*entries), self.shape)

    __radd__ = __add__

    def _promoted(self, other: TensorLike) -> Tensor:
        return promote(zeros((), self.dtype), other)[1]

    def _addend(self, other: Any) -> CSR | Tensor:
        if hasattr(other, "tocsr"):
            raise TypeError("add: got one of SciPy's matrices; convert it with gl.sparse.csr")
        addend = other if isinstance(other, CSR) else self._promoted(other)
        if addend.shape != self.shape:
            raise ValueError(
                f"add: expected a matrix of shape {self.shape}, got {addend.shape}; "
                "to add to each stored entry, use with_values()"
            )
        return addend

    def __sub__(self, other: CSR | TensorLike) -> Any:
        return self + -self._addend(other)

    def __rsub__(self, other: TensorLike) -> Any:
        return -self + other

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """A dense tensor of the sums along `axis`, or of all entries."""
        axes = as_axes("sum", axis, 2)
        if not axes:
            raise ValueError("sum: expected an axis of the sparse matrix, got none; call to_dense()")
        shape = [1 if own in axes else n for own, n in enumerate(self.shape) if keepdims or own not in axes]
        return as_tensor(self._totals(axes), self.dtype).reshape(shape)

    def _totals(self, axes: Sequence[int]) -> Tensor:
        check_values(self.values, self.indices)
        if len(axes) == 2:
            return self.values.sum()
        kept = 1 - axes[0]
        places = (self.indices if kept else self.rows).astype(int64)
        # In float64, since a scatter adds one term at a time.
        terms = as_tensor(self.values, promote_types(self.dtype, float64))
        return bind(scatter_add_p, zeros_of(Type((self.shape[kept],), terms.dtype)), places, terms)

    def __getitem__(self, index: Any) -> CSR:
        """A copy of a slice of rows."""
        items = index if isinstance(index, tuple) else (index,)
        if (
            not all(isinstance(item, slice) for item in items)
            or items[1:] not in ((), (slice(None),))
            or not items
        ):
            raise TypeError(
                f"indexing: a sparse matrix takes a slice of rows, as in matrix[2:5], got {index!r}; "
                "slice columns through .T, and do the rest with to_scipy()"
            )
        chosen = sliced(self.shape[0], items[0])
        if self._is_traced():
            from gradloom.sparse.padded import padded_rows  # which builds on this module

            return padded_rows(self, chosen)
        check_values(self.values, self.indices)
        shape = length(chosen), self.shape[1]
        starts = np.asarray(self.indptr)
        firsts, counts = starts[:-1][items[0]], np.diff(starts)[items[0]]
        indptr = np.concat([[0], np.cumsum(counts)])
        entries = np.repeat(firsts - indptr[:-1], counts) + np.arange(indptr[-1])
        return CSR(
            bind(take_p, self.values, constant(entries)), np.asarray(self.indices)[entries], indptr, shape
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a sparse matrix is never made dense unasked; call to_dense() or to_scipy()")

    def to_dense(self) -> Tensor:
        check_values(self.values, self.indices)
        places = self.rows.astype(int64) * self.shape[1] + self.indices
        flat = zeros(math.prod(self.shape), self.dtype, device=device_for(self.values))
        return bind(scatter_add_p, flat, places, self.values).reshape(self.shape)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array` with its own copy of the entries. SciPy has no narrow floats."""
        from scipy import sparse

        return sparse.csr_array(
            tuple(map(np.array, (widened(self.values), self.indices, self.indptr))), shape=self.shape
        )

    def __matmul__(self, other: TensorLike) -> Tensor:
        x = self._operand(other, 1, -2)
        values, x = promote(self.values, moveaxis(x, -min(x.ndim, 2), 0))
        result = product(values, self.pattern, x.reshape(x.shape[0], math.prod(x.shape[1:])))
        return moveaxis(result.reshape((self.shape[0], *x.shape[1:])), 0, -min(x.ndim, 2)).copy()

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        x = self._operand(other, 0, -1)
        columns = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).T
        return (self.T @ columns).T.reshape((*x.shape[:-1], self.shape[1]), copy=True)

    def _operand(self, other: Any, own_axis: int, axis: int) -> Tensor:
        if isinstance(other, CSR):
            raise TypeError(
                "matmul: expected one dense operand, got two sparse ones; multiply them with SciPy"
            )
        x = self._promoted(other) if is_number_list(other) else as_tensor(other)
        if not x.ndim or x.shape[max(axis, -x.ndim)] != self.shape[own_axis]:
            shapes = (self.shape, x.shape) if own_axis else (x.shape, self.shape)
            raise ValueError(
                f"matmul: expected shapes (..., n, k) and (..., k, m), got {shapes[0]} and {shapes[1]}; "
                "transpose or reshape one operand so that the inner sizes agree"
            )
        return x

    def __as_parameter__(self, requires_grad: bool) -> SparseParameter:
        return SparseParameter(self, requires_grad)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape[0]}×{self.shape[1]}, {self.nnz} entries of {self.dtype})"


def _vector(values: TensorLike) -> Tensor:
    (vector,) = promote(asarray(values), floating=True)
    if vector.ndim != 1:
        raise ValueError(f"CSR: expected the values as a vector, got shape {vector.shape}")
    return vector


def _scalar(name: str, x: TensorLike) -> TensorLike:
    if np.ndim(x):
        raise ValueError(f"{name}: a sparse matrix takes a scalar; for each entry, use with_values()")
    return x


def _assembled(values: Any, pattern: Any) -> CSR:
    matrix = object.__new__(CSR)
    matrix.values, matrix.pattern = values, pattern
    return matrix


def _merged(values: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Entries of the same place added into one."""
    places, owners = np.unique(np.stack([rows, columns]), return_inverse=True, axis=1)
    totals = zeros_of(Type(places.shape[1:], values.dtype))
    totals = bind(scatter_add_p, totals, constant(owners.ravel().astype(int64)), values)
    return totals, constant(places[0]), constant(places[1])


def _check_pattern(first: CSR, second: CSR) -> None:
    remedy = "matrices are paired entry by entry, so make one from the other with with_values()"
    if (first.shape, first.nnz) != (second.shape, second.nnz):
        raise ValueError(
            f"expected sparse matrices of one pattern, got shapes {first.shape} and {second.shape} "
            f"with {first.nnz} and {second.nnz} entries; {remedy}"
        )
    if first.pattern is not second.pattern:
        differ = (first.rows != second.rows) | (first.indices != second.indices)
        refuse(differ, f"expected sparse matrices of one pattern, got {{}} entries that differ; {remedy}")


tree.register(
    CSR,
    lambda matrix: ((matrix.values, matrix.pattern), None),
    lambda _, parts: _assembled(*parts),
    1,
    _check_pattern,
)


def csr(matrix: Any) -> CSR:
    """A copy of a SciPy matrix of any format, or of the elements of a dense one that are not zero."""
    if isinstance(matrix, CSR):
        return matrix._mapped(Tensor.copy)
    if hasattr(matrix, "tocsr"):
        own = matrix.tocsr()
        return CSR(own.data.copy(), own.indices, own.indptr, own.shape)
    dense = asarray(matrix)
    shape = matrix_shape(dense.shape)
    rows, columns = nonzero(matrix if isinstance(matrix, np.ndarray) else dense)
    return CSR.from_coo(dense[rows, columns], rows, columns, shape)


class SparseParameter(Module, CSR):
    """What `nn.Parameter(matrix)` gives. Its `values` are trained, and its pattern is saved with them."""

    values: Parameter

    def __init__(self, matrix: CSR, requires_grad: bool = True) -> None:
        self.values = Parameter(matrix.values, requires_grad)
        self.pattern = matrix.pattern

    def restructure(self, matrix: CSR, sources: TensorLike) -> None:
        """Become `matrix`. `sources` has the former number of each entry, or -1, for optimisers to follow."""
        self.values.rearrange(matrix.values, sources)
        self.pattern = matrix.pattern.to_device(self.device)

    def __assign__(self, matrix: Any) -> None:
        """Like any parameter, it is written in place."""
        if not isinstance(matrix, CSR):
            raise TypeError(f"expected a CSR to assign to a sparse parameter, got {type(matrix).__name__}")
        _check_pattern(self, matrix)
        self.values[...] = matrix.values

    __repr__ = CSR.__repr__

    def _extra_state(self) -> dict[str, Tensor]:
        return {"indices": self.indices, "indptr": self.indptr, "shape": asarray(self.shape)}

    def _reshaping(self, state: Mapping[str, Any], shape: tuple[int, int] | None = None) -> Reshaping | None:
        if not state.keys() & {"indices", "indptr"}:
            return None
        if not state.keys() >= {"values", "indices", "indptr"}:
            raise ValueError(
                f"load_state_dict: a sparse weight needs values, indices and indptr, got {list(state)}"
            )
        shape = shape or self.shape
        if (saved := tuple(np.ravel(state.get("shape", shape)).tolist())) != shape:
            raise ValueError(f"load_state_dict: expected a sparse weight of shape {shape}, got {saved}")
        loaded = CSR(np.asarray(state["values"]), state["indices"], state["indptr"], shape)
        pairs = (loaded.indices, self.indices), (loaded.indptr, self.indptr)
        if loaded.shape == self.shape and all(np.array_equal(*pair) for pair in pairs):
            return None
        return Reshaping(
            {self.values: (loaded.nnz,)},
            [(self, "pattern", loaded.pattern.to_device(self.device))],
        )
