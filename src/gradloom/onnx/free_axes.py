"""Exporting with run-time sizes, and checking that what the trace assumed of them does not matter."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from gradloom.core.tracing import for_any_size
from gradloom.graphs.evaluation import MISUSE
from gradloom.ir import IRGraph
from gradloom.ir.formulas import condition, with_names
from gradloom.ir.symbols import LEAST_SIZE, Symbols
from gradloom.onnx.emitting import Block
from gradloom.transforms.agreement import agree
from gradloom.transforms.symbolic import StaysStatic, new_symbols, settled

_NEARBY, _LARGEST = 130, 2**31
_TRIED = 0, 1, 4, 20  # among the sizes that fail a guard, from the nearest on
# An axis that comes to one element in a small example broadcasts, as it does at no other size.
_ADDED_TO_EXAMPLES = 0, 16, 256

Export: TypeAlias = Callable[[Sequence[int]], tuple[IRGraph, Block]]
Record: TypeAlias = Callable[[Sequence[int]], IRGraph]


class _GuardError(ValueError):
    """The function does something else at some sizes."""


def for_all_sizes(export: Export, at: Record, example: Mapping[str, int]) -> Block:
    """What `export` gives for run-time sizes. `at` only traces. Pinned sizes raise `StaysStatic`."""
    errors: list[Exception] = []
    for more in _ADDED_TO_EXAMPLES:
        try:
            with for_any_size():
                return _exported(export, at, example, more)
        except (StaysStatic, _GuardError) as error:
            errors.append(error)
    refusals = [str(error) for error in errors if isinstance(error, _GuardError)]
    raise ValueError(refusals[-1]) if refusals else errors[0]


def _exported(export: Export, at: Record, given: Mapping[str, int], more: int) -> Block:
    names, examples = list(given), [max(size, LEAST_SIZE) + more for size in given.values()]
    symbols = new_symbols(examples, exports=True)
    for number in range(len(names)):
        symbols.declare(number)
    graph, block = settled(symbols, lambda: export(list(symbols.sizes.values())))
    if symbols.pins:
        raise StaysStatic("; ".join(f"{names[n]!r} is pinned at {line}" for n, line in symbols.pins.items()))
    if not agree(graph, examples, at(examples)):
        raise StaysStatic("it does something else with run-time sizes than with integers")
    _check_guards(symbols, given, graph, at)
    return block


def _check_guards(symbols: Symbols, given: Mapping[str, int], graph: IRGraph, at: Record) -> None:
    """A file has no guards. So where one fails, the function must raise, or else do what `graph` does.

    Gradloom's own ops take shortcuts on axes of one element or none, which change no result.
    """
    usual = _trivial_axes(at(symbols.examples))

    @functools.cache
    def outcome(sizes: tuple[int, ...]) -> tuple[bool, bool]:
        """Whether it does something else at these sizes, and whether they leave more axes trivial."""
        try:
            static = at(sizes)
        except (*MISUSE, MemoryError, AssertionError, RuntimeError):
            return False, False
        try:
            differs = not agree(graph, sizes, static)
        except MISUSE:
            differs = True
        return differs, min(sizes) < LEAST_SIZE or _trivial_axes(static) > usual

    for guard, line in symbols.guards.items():
        for sizes in _failing(guard, symbols.examples, tuple(given.values())):
            differs, is_trivial = outcome(sizes)
            if differs and (guard in symbols.users_guards or not is_trivial):
                place = " and ".join(f"{name!r} is {size}" for name, size in zip(given, sizes, strict=True))
                raise _GuardError(
                    "the graph cannot be saved for every size: it holds if "
                    f"{with_names(guard, list(given))}, and does something else where {place}. "
                    f"Save it with fixed sizes, or change the code that compares the size"
                    + (f", at {line}" if line else "")
                )


def _trivial_axes(graph: IRGraph) -> int:
    return sum(extent < LEAST_SIZE for node in graph.nodes for x in node.outputs for extent in x.type.shape)


def _failing(guard: str, example: Sequence[int], given: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """A few sizes that fail the guard: the `given` ones, and the example with one axis or all changed."""
    numbers, holds = [int(text) for text in re.findall(r"\d+", guard)], condition([guard])
    if max(numbers) >= _LARGEST:  # as is a limit of memory or of a dtype
        return

    def fails(sizes: tuple[int, ...]) -> bool:
        try:
            return min(sizes) > 0 and not holds(sizes)
        except ZeroDivisionError:
            return False

    yield from filter(fails, [given])
    axes = [axis for axis in range(len(example)) if f"s[{axis}]" in guard]
    for moved in (*([axis] for axis in axes), axes):
        start = example[moved[0]]
        near = [start, *numbers, *(2**power for power in range(_LARGEST.bit_length()))]
        candidates = {*range(start + _NEARBY), *(n + step for n in near for step in (-1, 0, 1, 2))}
        points = (
            tuple(size if axis in moved else own for axis, own in enumerate(example))
            for size in sorted(candidates, key=lambda size: (abs(size - start), size))
        )
        failing = list(itertools.islice(filter(fails, points), _TRIED[-1] + 1))
        yield from (failing[place] for place in _TRIED if place < len(failing))
