"""Checking a matrix's index vectors, and working out the others that products need."""

from typing import Any

import numpy as np

from gradloom.core.tensor import Tensor
from gradloom.ir import Array
from gradloom.ir.sizes import example
from gradloom.ir.types import check_fits, int64
from gradloom.ops.arguments import as_shape
from gradloom.ops.sparse import Pattern, index_dtype


def matrix_shape(shape: Any) -> tuple[int, int]:
    sizes = as_shape("CSR", shape)
    if len(sizes) != 2:
        raise ValueError(f"CSR: expected a shape of (rows, columns), got {sizes}")
    check_fits(16 * sum(sizes), f"a sparse matrix of shape {tuple(map(example, sizes))}")
    return sizes[0], sizes[1]


def check_vector(what: str, vector: Array | Tensor) -> None:
    if vector.ndim != 1 or (vector.dtype.kind not in "iu" and vector.size):
        raise ValueError(
            f"CSR: expected {what} as a vector of integers, got {vector.dtype} of shape {vector.shape}"
        )


def check_lengths(columns: int, starts: int, rows: int, entries: int) -> None:
    if columns != entries or starts != rows + 1:
        raise ValueError(
            f"CSR: the lengths disagree: {entries} values in {rows} rows need {entries} column "
            f"indices and {rows + 1} row pointers, got {columns} and {starts}"
        )


def index_vector(what: str, given: Any, limit: int | None = None) -> Array:
    """A copy, which nobody can change after it has been checked."""
    array = given._contents(f"a sparse matrix's {what}") if isinstance(given, Tensor) else np.asarray(given)
    check_vector(what, array)
    if limit is not None and (outside := np.flatnonzero((array < 0) | (array >= limit))).size:
        raise ValueError(
            f"CSR: entry {outside[0]} of the {what} is {array[outside[0]]}, out of range for a size "
            f"of {limit}; check the shape, and that indices count from 0"
        )
    return array.astype(int64)


def checked_pattern(indices: Any, indptr: Any, shape: tuple[int, int], entries: int) -> Pattern:
    columns, starts = index_vector("column indices", indices, shape[1]), index_vector("row pointers", indptr)
    check_lengths(columns.size, starts.size, shape[0], entries)
    if (drops := np.flatnonzero(starts[1:] < starts[:-1])).size:
        row = drops[0]
        raise ValueError(
            f"CSR: the row pointers decrease, from {starts[row]} to {starts[row + 1]} at row {row}"
        )
    if (starts[0], starts[-1]) != (0, entries):
        raise ValueError(
            f"CSR: expected row pointers from 0 to {entries}, the number of values, "
            f"got {starts[0]} to {starts[-1]}"
        )
    rows, order = np.repeat(np.arange(shape[0]), np.diff(starts)), np.argsort(columns, stable=True)
    back = np.empty_like(order)
    back[order] = np.arange(entries)
    vectors = starts, columns, rows, order, pointers(columns, shape[1]), rows[order], columns[order], back
    return Pattern(*(_frozen(v.astype(index_dtype(entries, *shape))) for v in vectors))


def pointers(rows: Array, count: int) -> Array:
    """Where each row would start, if the entries were sorted by row."""
    return np.concat([[0], np.cumsum(np.bincount(rows, minlength=count))])


def _frozen(array: Array) -> Tensor:
    array.flags.writeable = False
    return Tensor.of_array(array, portable=True)
