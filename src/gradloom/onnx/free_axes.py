"""Exporting with run-time sizes, and checking that what the trace assumed of them does not matter."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from gradloom.core.tracing import for_any_size
from gradloom.graphs.evaluation import MISUSE
from gradloom.ir import IRGraph
from gradloom.ir.formulas import condition, evaluator, with_names
from gradloom.ir.sizes import is_static
from gradloom.ir.substitution import sizes_in
from gradloom.ir.symbols import LEAST_SIZE, Symbols
from gradloom.onnx.emitting import Block
from gradloom.transforms.agreement import agree
from gradloom.transforms.symbolic import StaysStatic, new_symbols, settled

_NEARBY, _LARGEST = 130, 2**31
_TRIED_FOR_EACH = 2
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
                return _exported(
                    export, at, list(example), [max(n, LEAST_SIZE) + more for n in example.values()]
                )
        except (StaysStatic, _GuardError) as error:
            errors.append(error)
    raise next((error for error in reversed(errors) if isinstance(error, _GuardError)), errors[0])


def _exported(export: Export, at: Record, names: Sequence[str], examples: Sequence[int]) -> Block:
    symbols = new_symbols(examples, exports=True)
    for number in range(len(names)):
        symbols.declare(number)
    graph, block = settled(symbols, lambda: export(list(symbols.sizes.values())))
    if symbols.pins:
        raise StaysStatic("; ".join(f"{names[n]!r} is pinned at {line}" for n, line in symbols.pins.items()))
    if not agree(graph, examples, at(examples)):
        raise StaysStatic("it does something else with run-time sizes than with integers")
    _check_guards(symbols, names, graph, at)
    return block


def _check_guards(symbols: Symbols, names: Sequence[str], graph: IRGraph, at: Record) -> None:
    """A file has no guards. So where one fails, the function must raise, or else do what `graph` does.

    Sizes that leave an axis with one element or none are not tried.
    """
    types = [value.type for node in graph.nodes for value in node.outputs]
    extents = evaluator(dict.fromkeys(sizes_in([type for type in types if not is_static(*type.shape)])))

    def is_regular(sizes: tuple[int, ...]) -> bool:
        try:
            return min(extents(sizes), default=LEAST_SIZE) >= LEAST_SIZE
        except ZeroDivisionError:
            return False

    @functools.cache
    def differs(sizes: tuple[int, ...]) -> bool:
        try:
            static = at(sizes)
        except (*MISUSE, MemoryError, AssertionError, RuntimeError):
            return False
        return not agree(graph, sizes, static)

    for guard, line in symbols.guards.items():
        for axis in range(len(names)):
            failing = filter(is_regular, _failing(guard, symbols.examples, axis))
            if sizes := next(filter(differs, itertools.islice(failing, _TRIED_FOR_EACH)), None):
                raise _GuardError(
                    f"the graph cannot be saved for every size: it holds if {with_names(guard, names)}, "
                    f"and does something else where {names[axis]!r} is {sizes[axis]}. Save it with fixed "
                    f"sizes, or change the code that compares the size{line and ', at '}{line}"
                )


def _failing(guard: str, example: Sequence[int], axis: int) -> Iterator[tuple[int, ...]]:
    """Sizes that differ from the example along one axis and fail the guard, the nearest first."""
    numbers = [int(text) for text in re.findall(r"\d+", guard)]
    if f"s[{axis}]" not in guard or max(numbers) >= _LARGEST:  # as is a limit of memory or of a dtype
        return
    near = [example[axis], *numbers, *(2**power for power in range(_LARGEST.bit_length()))]
    candidates = {*range(example[axis] + _NEARBY), *(n + step for n in near for step in (-1, 0, 1, 2))}
    holds = condition([guard])
    for size in sorted(candidates, key=lambda size: (abs(size - example[axis]), size)):
        sizes = (*example[:axis], size, *example[axis + 1 :])
        try:
            if size >= LEAST_SIZE and not holds(sizes):
                yield sizes
        except ZeroDivisionError:
            continue
