"""The places that a slice takes along one axis: a `range`, or its like with run-time sizes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradloom.ir.formulas import shown
from gradloom.ir.polynomials import Size, as_index
from gradloom.ir.sizes import ceil_div, is_at_most, is_static, maximum, minimum


@dataclass(frozen=True, slots=True)
class SymbolicRange:
    start: int
    length: int
    step: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step

    def __repr__(self) -> str:
        return f"range({shown(self.start)}, {shown(self.stop)}, {self.step})"


Range: TypeAlias = range | SymbolicRange


def span(start: int, length: int, step: int = 1) -> Range:
    if is_static(start, length):
        return range(start, start + length * step, step)
    return SymbolicRange(start, length, step) if length else range(0)


def length(places: Range) -> int:
    return len(places) if isinstance(places, range) else places.length


def last(places: Range) -> int:
    return places.start + (length(places) - 1) * places.step


def covering(shape: Iterable[int]) -> tuple[Range, ...]:
    """All places of each axis."""
    return tuple([span(0, extent) for extent in shape])


def sliced(extent: int, item: slice) -> Range:
    """What `range(extent)[item]` gives."""
    sizes = [x for x in (extent, item.start, item.stop) if isinstance(x, Size) and x.symbols.is_open]
    if not sizes:
        return range(extent)[item] or range(0)
    step = 1 if item.step is None else int(as_index(item.step))
    if not step:
        raise ValueError("slice step cannot be zero")
    least, most = (minimum, maximum) if sizes[0].symbols.exports else (min, max)
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        bound = as_index(bound)
        return most(bound + extent, low) if bound < 0 else least(bound, high)

    if step > 0:
        start = clamped(item.start, low)
        distance = clamped(item.stop, high) - start
    else:
        start = clamped(item.start, high)
        distance = start - clamped(item.stop, low)
    return span(start, ceil_div(most(distance, 0), abs(step)), step) or range(0)


def are_apart(first: Sequence[Range], second: Sequence[Range]) -> bool:
    """Whether two slices of one array surely have no element in common."""

    def precedes(a: Range, b: Range) -> bool:
        return is_at_most((last(a) if a.step > 0 else a.start) + 1, b.start if b.step > 0 else last(b))

    def apart(a: Range, b: Range) -> bool:
        if not a or not b:
            return True
        shift = (a.start - b.start) % math.gcd(a.step, b.step)
        return (is_static(shift) and shift != 0) or precedes(a, b) or precedes(b, a)

    return any(map(apart, first, second))
