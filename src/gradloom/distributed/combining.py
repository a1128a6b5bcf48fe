"""Sums and means of what workers push, and its precision on the way."""

import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.ir.types import bfloat16, kind_of
from gradloom.ops.row_gradients import rows_as_leaves


def copy_like(original: Any, value: Any) -> Any:
    """A copy of `value`, as the kind of array that the user gave."""
    if isinstance(original, np.ndarray | np.generic):
        return np.array(value)
    return Tensor(value) if isinstance(value, Tensor | np.ndarray) else copy.deepcopy(value)


def narrowed_push(gradients: Any) -> tuple[Any, list[Any]]:
    """With its arrays of floats in bfloat16, and the dtypes that they had, with None for other leaves."""
    dtypes = []

    def narrowed(leaf: Any) -> Any:
        is_float = isinstance(leaf, Tensor | np.ndarray) and kind_of(leaf.dtype) == "f"
        dtypes.append(leaf.dtype if is_float else None)
        return leaf.astype(bfloat16) if is_float else leaf

    return tree.map(narrowed, gradients), dtypes


def widened_push(gradients: Any, dtypes: Sequence[Any] | None) -> Any:
    """What `narrowed_push` was given, but for rounding. Pushes are added only after this."""
    if dtypes is None:
        return gradients
    remaining = iter(dtypes)

    def widened(leaf: Any) -> Any:
        dtype = next(remaining)
        return leaf if dtype is None else leaf.astype(dtype)

    return tree.map(widened, gradients)


def weighted_sum(nestings: Sequence[Any], weights: Sequence[float]) -> Any:
    def total(*leaves: Any) -> Any:
        return functools.reduce(operator.iadd, map(operator.mul, leaves, weights))

    return tree.map(total, *map(rows_as_leaves, nestings))


def blended(nestings: Sequence[Any], weights: Sequence[float]) -> Any:
    """The weighted mean of states. What is alike in all keeps its bits, and a count is the largest."""

    def mean(*leaves: Any) -> Any:
        first = leaves[0]
        arrays = [np.asarray(leaf) for leaf in leaves]
        if all(np.array_equal(arrays[0], other) for other in arrays[1:]):
            return first
        found = functools.reduce(np.maximum, arrays)
        if kind_of(found.dtype) == "f":
            alike = found == functools.reduce(np.minimum, arrays)
            found = np.where(alike, found, weighted_sum(arrays, weights))
        return copy_like(first, np.asarray(found)) if hasattr(first, "shape") else found.item()

    columns = zip(*(tree.leaves(nesting, with_buffers=True) for nesting in nestings), strict=True)
    return tree.with_leaves(nestings[0], [mean(*column) for column in columns])
