"""Sums and means of what workers push."""

import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.ir.types import kind_of


def copy_like(original: Any, value: Any) -> Any:
    """A copy of `value`, as the kind of array that the user gave."""
    if isinstance(original, np.ndarray | np.generic):
        return np.array(value)
    return Tensor(value) if isinstance(value, Tensor | np.ndarray) else copy.deepcopy(value)


def weighted_sum(nestings: Sequence[Any], weights: Sequence[float]) -> Any:
    def total(*leaves: Any) -> Any:
        return functools.reduce(operator.iadd, map(operator.mul, leaves, weights))

    return tree.map(total, *nestings)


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
