"""The gradient of a table of which only some rows were looked up."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import DType, Kind, Primitive, Shape, Type
from gradloom.ops.arguments import as_shape
from gradloom.ops.gather import as_indices, checked, refuse, scatter_add_p, take_p
from gradloom.ops.manipulation import concat
from gradloom.ops.repeats import last_occurrence
from gradloom.ops.rules import leading, linear, zeros_of

# The table unchanged. Reverse mode keeps the cotangent of a `take` from it as rows.
# As a view it is never copied, and stays in a loop's body beside that `take`.
sparse_table_p: Primitive = Primitive(
    "sparse_table",
    Kind.VIEW,
    shape=lambda table: table,
    reference=lambda table: table,
    derivative=linear("sparse_table"),
    transpose=lambda cotangent, table: [cotangent],
    expand=lambda table: table,
    view=lambda layout: layout,
    batch=leading("sparse_table"),
)


def sparse_take(table: Tensor, indices: Tensor) -> Tensor:
    """The rows at valid indices. `grad` gives the table a `RowGradient`."""
    return bind(take_p, bind(sparse_table_p, table), indices)


class RowGradient:
    """A tensor of `shape` that is zero but for `values[i]` added to row `indices[i]`.

    An index may repeat. Its last place holds the row's whole gradient, and its others hold zeros. So no shape
    depends on the data, `values` has the dense tensor's norm, and writing the rows in order is right.
    """

    __array_ufunc__ = None  # so that `array + gradient` comes here

    indices: Tensor
    values: Tensor
    _row_count: int

    def __init__(self, indices: TensorLike, values: TensorLike, shape: Shape) -> None:
        name, values = "RowGradient", as_tensor(values)
        indices, shape = as_indices(name, indices), as_shape(name, shape)
        if not shape or values.shape != (*indices.shape, *shape[1:]):
            raise ValueError(
                f"{name}: expected a row of a table of shape {shape} for each index, "
                f"got indices of shape {indices.shape} and values of shape {values.shape}"
            )
        vars(self).update(vars(coalesced([(checked(name, indices, 0, shape[0]), values)], shape)))

    @property
    def shape(self) -> Shape:
        return (self._row_count, *self.values.shape[1:])

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def astype(self, dtype: Any) -> RowGradient:
        return _row_gradient(self.indices, self.values.astype(dtype), self._row_count)

    def to_dense(self) -> Tensor:
        return bind(scatter_add_p, zeros_of(Type(self.shape, self.dtype)), self.indices, self.values)

    def __add__(self, other: RowGradient | TensorLike) -> Any:
        """The sum with another is sparse too, and that with a tensor is dense."""
        if type(other) is int and other == 0:  # where Python's sum() starts
            return self * 1
        addend = other if isinstance(other, RowGradient) else as_tensor(other)
        if addend.shape != self.shape:
            raise ValueError(f"add: expected a gradient of shape {self.shape}, got {addend.shape}")
        if isinstance(addend, RowGradient):
            return coalesced([(self.indices, self.values), (addend.indices, addend.values)], self.shape)
        dense, values = promote(addend, self.values)
        return bind(scatter_add_p, dense, self.indices, values)

    __radd__ = __add__

    def __neg__(self) -> RowGradient:
        return self * -1

    def __sub__(self, other: RowGradient | TensorLike) -> Any:
        return self + -(other if isinstance(other, RowGradient) else as_tensor(other))

    def __rsub__(self, other: TensorLike) -> Any:
        return -self + other

    def __mul__(self, factor: TensorLike) -> RowGradient:
        return _row_gradient(self.indices, self.values * _scalar("multiply", factor), self._row_count)

    __rmul__ = __mul__

    def __truediv__(self, divisor: TensorLike) -> RowGradient:
        return _row_gradient(self.indices, self.values / _scalar("divide", divisor), self._row_count)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a sparse gradient is never made dense unasked; call to_dense()")

    def __repr__(self) -> str:
        return f"RowGradient({self.indices.size} rows of shape {self.shape}, {self.dtype})"


class _RowLeaf(RowGradient):
    """It is not registered as a nesting, so it is one leaf."""


def _scalar(name: str, x: TensorLike) -> TensorLike:
    if np.ndim(x):
        raise ValueError(f"{name}: a sparse gradient takes a scalar; for more, call to_dense()")
    return x


def _row_gradient(
    indices: Tensor, values: Tensor, row_count: int, kind: type[RowGradient] = RowGradient
) -> RowGradient:
    gradient = object.__new__(kind)
    gradient.indices, gradient.values, gradient._row_count = indices, values, row_count
    return gradient


def coalesced(parts: Sequence[tuple[Tensor, Tensor]], shape: Shape) -> RowGradient:
    """The sum of `parts`, each valid indices of any shape and a row for each."""
    indices = concat([own.reshape(own.size) for own, _ in parts])
    rows = concat([values.reshape((own.size, *shape[1:])) for own, values in parts])
    totals = bind(scatter_add_p, zeros_of(rows), last_occurrence(indices), rows)
    return _row_gradient(indices, totals, operator.index(shape[0]))


def rows_as_leaves(nesting: Any) -> Any:
    """The nesting with each sparse gradient as one leaf, where `gl.tree` would see its values."""
    parts = tree.parts(nesting)
    if not any(isinstance(part, RowGradient) for part in parts):
        return nesting
    leaves = (
        _row_gradient(x.indices, x.values, x._row_count, _RowLeaf) if isinstance(x, RowGradient) else x
        for x in parts
    )
    return tree.with_parts(nesting, leaves)


def densified(nesting: Any) -> Any:
    """The nesting with a tensor for each sparse gradient."""
    parts = tree.parts(nesting)
    if not any(isinstance(part, RowGradient) for part in parts):
        return nesting
    return tree.with_parts(nesting, (x.to_dense() if isinstance(x, RowGradient) else x for x in parts))


def _check_rows(first: RowGradient, second: RowGradient) -> None:
    expected = "tree.map: expected sparse gradients of the same rows"
    remedy = "add them with +, or use sparse=False"
    if (first.shape, first.indices.shape) != (second.shape, second.indices.shape):
        raise ValueError(f"{expected}, got {first} and {second}; {remedy}")
    if first.indices is not second.indices:
        refuse(first.indices != second.indices, f"{expected}, got {{}} indices that differ; {remedy}")


tree.register(
    RowGradient,
    lambda gradient: ((gradient.values, gradient.indices), gradient._row_count),
    lambda row_count, parts: _row_gradient(parts[1], parts[0], row_count),
    1,
    _check_rows,
)
