"""Checking that what a trace with run-time sizes assumed of them does not matter to the exported file."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from gradloom.graphs.evaluation import MISUSE
from gradloom.ir import IRGraph
from gradloom.ir.formulas import condition, evaluator, with_names
from gradloom.ir.sizes import is_static
from gradloom.ir.substitution import sizes_in
from gradloom.ir.symbols import LEAST_SIZE, Symbols
from gradloom.transforms.agreement import agree

_NEARBY, _LARGEST = 130, 2**31
_TRIED_FOR_EACH = 2


class GuardError(ValueError):
    """The function does something else at some sizes."""


def check_guards(
    symbols: Symbols, names: Sequence[str], graph: IRGraph, at: Callable[[Sequence[int]], IRGraph]
) -> None:
    """A file has no guards. So where one fails, the function must raise, or else do what `graph` does.

    `at` traces it for other sizes. Those that leave an axis with one element or none are not tried.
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
                raise GuardError(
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
