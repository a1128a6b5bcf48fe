"""Where the elements of an array lie in a flat buffer, and how views change that."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradloom.ir.polynomials import exact_quotient
from gradloom.ir.ranges import Range, length
from gradloom.ir.sizes import is_at_most, is_static, magnitude
from gradloom.ir.types import Array, Shape


class Layout(NamedTuple):
    """Element `index` lies at `offset + sum(index * strides)`, all counted in elements."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, order: Sequence[int] | None = None) -> Layout:
        """A layout without gaps. `order` lists the axes from slowest to fastest; row-major by default."""
        return _dense(shape, None if order is None else tuple(order))

    @staticmethod
    def of(array: Array) -> Layout:
        if array.flags.c_contiguous:
            return Layout.dense(array.shape)
        return Layout(array.shape, tuple(stride // array.itemsize for stride in array.strides)).tidy()

    def tidy(self) -> Layout:
        """Give axes of one element stride 0, so that equal layouts compare equal."""
        strides = tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return Layout(self.shape, strides, self.offset)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest. Those of stride 0 come first."""
        return _order(self.strides)

    @property
    def is_dense(self) -> bool:
        return self == Layout.dense(self.shape, self.order)

    @property
    def repeats(self) -> bool:
        """Whether some axis is a broadcast."""
        return 0 in self.strides and any(
            n != 1 and stride == 0 for n, stride in zip(self.shape, self.strides, strict=True)
        )

    @property
    def has_windows(self) -> bool:
        """Whether neighbours along some axis share a part of their elements."""
        axes = [axis for axis in self.order if self.shape[axis] != 1 and self.strides[axis] != 0]
        return any(
            magnitude(self.strides[outer]) <= magnitude(self.strides[inner] * (self.shape[inner] - 1))
            for outer, inner in itertools.pairwise(axes)
        )

    def offsets(self) -> Array:
        """Where each element lies."""
        steps = np.tensordot(np.array(self.strides, np.int64), np.indices(self.shape), 1)
        return np.asarray(self.offset + steps)

    def overlaps(self, other: Layout) -> bool:
        """Whether the two may have an element in common."""
        if not all(is_static(*own.shape, *own.strides, own.offset) for own in (self, other)):
            return not (self._precedes(other) or other._precedes(self))
        origin = np.empty(1, np.uint8)  # NumPy decides from addresses alone, and reads nothing

        def spread(layout: Layout) -> Array:
            first = as_strided(origin, (2,), (layout.offset,))[1:]
            return as_strided(first, layout.shape, layout.strides)

        try:
            return np.shares_memory(spread(self), spread(other), max_work=1000)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _precedes(self, other: Layout) -> bool:
        """Whether it surely ends before the other starts."""
        last = self.offset + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        ascend = all(is_at_most(0, step) for step in (*self.strides, *other.strides))
        return ascend and is_at_most(last + 1, other.offset)

    def transpose(self, axes: Sequence[int]) -> Layout:
        return Layout(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + self.strides, self.offset)

    def slice(self, ranges: Sequence[Range]) -> Layout:
        pairs = list(zip(ranges, self.strides, strict=True))
        offset = self.offset + sum(span.start * stride for span, stride in pairs)
        strides = tuple(span.step * stride for span, stride in pairs)
        return Layout(tuple(map(length, ranges)), strides, offset).tidy()

    def reshape(self, shape: Shape) -> Layout | None:
        """The same elements in a new shape, or None where strides cannot express that."""
        if 0 in shape:
            return Layout.dense(shape)
        runs: list[tuple[int, int]] = []  # (extent, stride) of each run of evenly spaced elements
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == extent * stride:
                runs[-1] = (runs[-1][0] * extent, stride)
            elif extent != 1:
                runs.append((extent, stride))
        strides = []
        left, stride = 1, 0
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                left, stride = runs.pop()
            if (rest := exact_quotient(left, extent)) is None:
                return None
            strides.append(stride)
            left, stride = rest, stride * extent
        return Layout(shape, tuple(reversed(strides)), self.offset).tidy()


# A graph has few distinct layouts, and the passes ask about them at every node.
@functools.lru_cache(maxsize=4096)
def _dense(shape: Shape, order: tuple[int, ...] | None) -> Layout:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if shape[axis] != 1:
            strides[axis] = stride
            stride *= shape[axis]
    return Layout(shape, tuple(strides))


@functools.lru_cache(maxsize=4096)
def _order(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda axis: -(magnitude(strides[axis]) or math.inf)))
