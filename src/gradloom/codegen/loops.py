"""Loop nests over the axes of a kernel's domain."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from gradloom.codegen.builder import Builder, Index, Pointer

# Strides by axis of the domain. An axis that is missing has stride 0.
Strides: TypeAlias = Mapping[int, int]
Memory: TypeAlias = tuple[Pointer, Strides]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


class Dim(NamedTuple):
    """One loop. Where axes were merged, `axis` is the innermost and `extent` covers them all."""

    axis: int
    extent: int


class Span(NamedTuple):
    dim: Dim
    start: Index
    stop: Index


@dataclass(frozen=True)
class Point:
    """A place in the domain, and the `lanes` consecutive places from it along `vector_axis`."""

    coordinates: Mapping[int, Index] = field(default_factory=dict)
    vector_axis: int = -1
    lanes: int = 1

    def at(self, axis: int, coordinate: Index) -> Point:
        return Point({**self.coordinates, axis: coordinate}, self.vector_axis, self.lanes)

    def offset(self, strides: Strides) -> Index:
        terms = (index * strides[axis] for axis, index in self.coordinates.items() if strides.get(axis))
        return sum(terms, start=0)

    def step(self, strides: Strides) -> int:
        return strides.get(self.vector_axis, 0)


ORIGIN = Point()


def all_dims(shape: Sequence[int]) -> list[Dim]:
    return [Dim(axis, extent) for axis, extent in enumerate(shape)]


def indices_of(point: Point, rank: int) -> tuple[Index, ...]:
    return tuple(point.coordinates.get(axis, 0) for axis in range(rank))


def volume(dims: Sequence[Dim]) -> int:
    return math.prod(dim.extent for dim in dims)


def whole(dims: Sequence[Dim]) -> list[Span]:
    return [Span(dim, 0, dim.extent) for dim in dims]


def dense_strides(dims: Sequence[Dim]) -> Strides:
    return {dim.axis: volume(dims[position + 1 :]) for position, dim in enumerate(dims)}


def coalesce(dims: Sequence[Dim], operands: Sequence[Strides]) -> list[Dim]:
    """Merge neighbouring loops that every operand walks as one."""
    merged: list[Dim] = []
    for dim in dims:
        if merged and all(s.get(merged[-1].axis, 0) == s.get(dim.axis, 0) * dim.extent for s in operands):
            dim = Dim(dim.axis, merged.pop().extent * dim.extent)
        merged.append(dim)
    return merged


def unravel(index: Index, dims: Sequence[Dim], point: Point = ORIGIN) -> Point:
    """The point that is number `index` when `dims` are counted with the last fastest."""
    for dim in reversed(dims[1:]):
        point, index = point.at(dim.axis, index % dim.extent), index // dim.extent
    return point.at(dims[0].axis, index) if dims else point


class Blocks:
    """A loop nest cut into `count` blocks of at most about `size` points.

    The inner loops stay whole, one loop is cut into even pieces, and the outer ones take single values.
    The innermost loop is only ever cut at a multiple of `lanes`.
    """

    def __init__(self, dims: Sequence[Dim], size: int, lanes: int = 1) -> None:
        cut = len(dims) - 1
        while cut > 0 and volume(dims[cut:]) <= size:
            cut -= 1
        self._dims, self._cut = dims, cut
        self.count = self.size = 1
        if dims:
            inner, extent = volume(dims[cut + 1 :]), dims[cut].extent
            even = ceil_div(extent, ceil_div(extent, max(1, size // inner)))
            self._step = min(extent, round_up(even, lanes if cut == len(dims) - 1 else 1))
            self._pieces = Dim(dims[cut].axis, ceil_div(extent, self._step))
            self.count, self.size = volume(dims[:cut]) * self._pieces.extent, self._step * inner

    def spans(self, builder: Builder, block: Index) -> list[Span]:
        if self.count == 1:
            return whole(self._dims)
        outer, cut, inner = self._dims[: self._cut], self._dims[self._cut], self._dims[self._cut + 1 :]
        place = unravel(block, [*outer, self._pieces]).coordinates
        start = place[cut.axis] * self._step
        stop = (
            start + self._step
            if cut.extent % self._step == 0
            else builder.minimum(start + self._step, cut.extent)
        )
        return [
            *(Span(dim, place[dim.axis], place[dim.axis] + 1) for dim in outer),
            Span(cut, start, stop),
            *whole(inner),
        ]


def loops(builder: Builder, spans: Sequence[Span], point: Point = ORIGIN) -> Iterator[Point]:
    if not spans:
        yield point
        return
    for index in builder.range(spans[0].start, spans[0].stop):
        yield from loops(builder, spans[1:], point.at(spans[0].dim.axis, index))


def vector_loops(
    builder: Builder, spans: Sequence[Span], lanes: int, point: Point = ORIGIN
) -> Iterator[Point]:
    """Like `loops`, `lanes` at a time along the last span.

    The body is emitted once more with the lanes that are left over. LLVM loads and stores a vector of any
    length exactly, so no mask is needed and nothing beyond an array is touched.
    """
    if not spans:
        yield point
        return
    (axis, extent), start, stop = spans[-1]
    full = extent - extent % lanes
    for outer in loops(builder, spans[:-1], point):
        if full:
            for index in builder.range(start, builder.minimum(stop, full) if full < extent else stop, lanes):
                yield Point(outer.at(axis, index).coordinates, axis, lanes)
        if full < extent:
            with builder.when(stop > full):
                yield Point(outer.at(axis, full).coordinates, axis, extent - full)
