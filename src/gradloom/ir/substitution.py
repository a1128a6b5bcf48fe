"""Finding the run-time sizes in settings, layouts and graphs, and putting others in their place."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from gradloom.ir.formulas import SymbolValues, evaluate, fill_fields
from gradloom.ir.graph import IRGraph, Node, Value
from gradloom.ir.polynomials import Size
from gradloom.ir.ranges import SymbolicRange, span
from gradloom.ir.settings import Settings

Thing = TypeVar("Thing")


def with_sizes(thing: Thing, change: Callable[[Size], Any], text: Callable[[str], str] = str) -> Thing:
    """A copy with each run-time size changed. It enters tuples, lists, settings, ranges and graphs."""
    values: dict[Value, Value] = {}

    def changed(part: Any) -> Any:
        kind = type(part)
        if kind is Size:
            return change(part)
        if kind is str:
            return text(part)
        if kind is tuple or kind is list:
            return kind(map(changed, part))
        if isinstance(part, tuple) and hasattr(part, "_fields"):
            return kind._make(map(changed, part))
        if kind is dict or isinstance(part, Settings):
            return kind({name: changed(setting) for name, setting in part.items()})
        if kind is SymbolicRange:
            return span(changed(part.start), changed(part.length), part.step)
        if kind is Value and part.array is None:
            return values.setdefault(part, Value(changed(part.type)))
        if kind is Node:
            return Node(part.primitive, *map(changed, (part.inputs, part.settings, part.outputs)))
        if kind is IRGraph:
            return IRGraph(*map(changed, (part.inputs, part.nodes, part.outputs)))
        return part

    copy: Thing = changed(thing)
    return copy


def at_sizes(thing: Thing, values: SymbolValues) -> Thing:
    """As it is in a call that gives the symbols these values."""
    if not values:
        return thing
    number = functools.cache(lambda size: evaluate(size, values))
    return with_sizes(thing, number, lambda message: fill_fields(message, values))


def pinned(thing: Thing) -> Thing:
    """As it is in the example, which from now on its sizes must keep to."""
    sizes = sizes_in(thing)
    for size in sizes:
        operator.index(size)
    return at_sizes(thing, sizes[0].symbols.examples) if sizes else thing


def sizes_in(thing: Any) -> list[Size]:
    found: list[Size] = []

    def note(size: Size) -> int:
        found.append(size)
        return size

    with_sizes(thing, note)
    return found
