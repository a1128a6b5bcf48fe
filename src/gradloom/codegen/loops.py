"""Loop nests over the axes of a kernel's domain."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from gradloom.codegen.builder import Builder, Index, Pointer
from gradloom.codegen.expr import Expr
from gradloom.ir.sizes import ceil_div, is_at_most, is_static, maximum, minimum, round_up

_MOST_KEPT_WHOLE = 4096  # elements of constant inner loops, in blocks of run-time size

# Strides by axis of the domain. An axis that is missing has stride 0.
Strides: TypeAlias = Mapping[int, int]
Memory: TypeAlias = tuple[Pointer, Strides]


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
    """A place in the domain, and the `lanes` consecutive places from it along `vector_axis`.

    At the end of an axis of run-time size, only `count` of the lanes lie in the domain.
    """

    coordinates: Mapping[int, Index] = field(default_factory=dict)
    vector_axis: int = -1
    lanes: int = 1
    count: Expr | None = None

    def at(self, axis: int, coordinate: Index) -> Point:
        return Point({**self.coordinates, axis: coordinate}, self.vector_axis, self.lanes, self.count)

    def offset(self, strides: Strides) -> Index:
        terms = (
            index * strides[axis] for axis, index in self.coordinates.items() if strides.get(axis, 0) != 0
        )
        return sum(terms, start=0)

    def step(self, strides: Strides) -> int:
        return strides.get(self.vector_axis, 0)

    def load(self, start: Pointer, strides: Strides) -> Expr:
        return (start + self.offset(strides)).load(self.lanes, self.step(strides), self.count)

    def store(self, start: Pointer, strides: Strides, value: Expr) -> None:
        (start + self.offset(strides)).store(value.spread(self.lanes), self.step(strides), self.count)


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
    """A loop nest cut into `count` blocks of about `size` points. No block has more than `self.size`.

    The inner loops stay whole, one loop is cut into even pieces, and the outer ones take single values.
    The innermost loop is only ever cut at a multiple of `lanes`, and into pieces of at most `widest`.
    """

    def __init__(self, dims: Sequence[Dim], size: int, lanes: int = 1, widest: int | None = None) -> None:
        self._dims, self._steps, inner, bound = dims, dict[int, int](), 1, round_up(size, lanes)
        is_whole = is_at_most(volume(dims), size)
        for axis, extent in reversed(dims):
            most = maximum(1, size // inner)
            is_small = not is_static(size) and is_at_most(inner * extent, _MOST_KEPT_WHOLE)
            if is_whole or is_at_most(inner * extent, size) or (is_small and axis != dims[0].axis):
                most = extent
            if widest is not None:
                most = minimum(most, widest)
            even = ceil_div(extent, ceil_div(extent, most))
            step = self._steps[axis] = extent if most is extent else minimum(extent, round_up(even, lanes))
            inner, lanes, widest = inner * step, 1, None
        pieces = [Dim(axis, ceil_div(extent, self._steps[axis])) for axis, extent in dims]
        self._pieces = [dim for dim in pieces if dim.extent != 1]
        self.count = volume(pieces)
        self.size = inner if is_static(inner) else bound

    def spans(self, builder: Builder, block: Index) -> list[Span]:
        place = unravel(block, self._pieces).coordinates

        def piece(dim: Dim) -> Span:
            if dim.axis not in place:
                return Span(dim, 0, dim.extent)
            step = self._steps[dim.axis]
            start = place[dim.axis] * step
            is_even = is_static(step) and dim.extent % step == 0
            return Span(dim, start, start + step if is_even else builder.minimum(start + step, dim.extent))

        return list(map(piece, self._dims))


def loops(builder: Builder, spans: Sequence[Span], point: Point = ORIGIN) -> Iterator[Point]:
    if not spans:
        yield point
        return
    for index in builder.range(spans[0].start, spans[0].stop):
        yield from loops(builder, spans[1:], point.at(spans[0].dim.axis, index))


def vector_loops(
    builder: Builder, spans: Sequence[Span], lanes: int, point: Point = ORIGIN, masks: bool = False
) -> Iterator[Point]:
    """Like `loops`, `lanes` at a time along the last span.

    The body is emitted once more with the lanes that are left over. LLVM loads and stores a vector of any
    length exactly, so nothing beyond an array is touched. Where their number is a run-time size they go one
    by one, unless the body `masks` its accesses by the point's `count`.
    """
    if not spans:
        yield point
        return
    (axis, extent), start, stop = spans[-1]
    rest = extent % lanes
    full = extent - rest
    for outer in loops(builder, spans[:-1], point):
        if full != 0:
            end = stop if rest == 0 else full if stop is extent else builder.minimum(stop, full)
            for index in builder.range(start, end, lanes):
                yield Point(outer.at(axis, index).coordinates, axis, lanes)
        if not is_static(rest) and not masks:
            for index in builder.range(full, stop):
                yield Point(outer.at(axis, index).coordinates, axis)
        elif rest != 0:
            is_last = stop > full if isinstance(stop, int) and is_static(full) else builder.index(stop) > full
            with builder.when(is_last):
                if is_static(rest):
                    yield Point(outer.at(axis, full).coordinates, axis, rest)
                else:
                    yield Point(outer.at(axis, full).coordinates, axis, lanes, builder.index(rest))
