"""Taking tensor arrays through compiled branches and loops, which hold only tensors of fixed types.

An array crosses as its rows. But a blank one has no type until something writes it, which may happen only in
the loop's body or the other branch. Then the whole is traced again, with zeros of that type in its place.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.core.errors import TracingError
from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import MISUSE, MOST_FOLDED, Body, known
from gradloom.graphs.tensor_arrays import StackedArray, TensorArray
from gradloom.ir import Type
from gradloom.transforms.control.nesting import rehearse, runs_in_python

_DEEPEST_RETRACED = 8  # each level may double the tracing


class _ElementTypeFound(Exception):
    """An array that crossed blank has turned out to have a type."""


class Crossing:
    """What is known of the arrays among a loop's variables or a branch's results, by place."""

    def __init__(self) -> None:
        self._types: dict[int, Type] = {}
        self._blank: dict[int, TensorArray] = {}
        self._kinds: dict[int, bool] = {}  # whether it is an array

    def packed(self, values: Sequence[Any]) -> list[Any]:
        for place, x in enumerate(values):
            is_array = isinstance(x, TensorArray)
            if self._kinds.setdefault(place, is_array) != is_array:
                raise ValueError(f"value {place} is a tensor array on one path, and a tensor on another")
            if is_array and x.element_type is not None:
                self._types.setdefault(place, x.element_type)
        if not self._types.keys().isdisjoint(self._blank):
            self._blank.clear()
            raise _ElementTypeFound
        return [self._rows(place, x) if self._kinds[place] else x for place, x in enumerate(values)]

    def _rows(self, place: int, array: TensorArray) -> Any:
        if place in self._types:
            return array.stacked(self._types[place]).rows
        if self._blank.setdefault(place, array).size != array.size:
            raise TracingError("a compiled branch or loop cannot choose between tensor arrays of two sizes")
        return ()

    def unpacked(self, values: Sequence[Any]) -> list[Any]:
        return [
            StackedArray(x) if place in self._types else self._blank.get(place, x)
            for place, x in enumerate(values)
        ]


def crossed(compiled: Callable[[Crossing], Sequence[Any]], depth: int) -> list[Any]:
    """The results of a branch or loop that holds others `depth` deep."""
    crossing = Crossing()
    while True:
        with contextlib.suppress(_ElementTypeFound):
            return crossing.unpacked(compiled(crossing))
        if depth >= _DEEPEST_RETRACED:
            raise TracingError(
                f"branches and loops that first write a tensor array compile at most {_DEEPEST_RETRACED} deep"
            )


def is_meant_to_grow(initial: Sequence[Any], depth: int) -> bool:
    """Files do not say which arrays may grow, but one that enters a loop with no room most likely does."""
    return depth < _DEEPEST_RETRACED and any(isinstance(x, TensorArray) and x.size == 0 for x in initial)


def check_not_grown(initial: Sequence[Any], following: Sequence[Any]) -> None:
    for old, new in zip(initial, following, strict=True):
        if isinstance(old, TensorArray) and isinstance(new, TensorArray) and new.size != old.size:
            raise TracingError("a compiled loop cannot grow a tensor array; call the graph outside gl.jit")


def typed_by(body: Body, state: Sequence[Any]) -> list[Any]:
    """The variables of a loop that took no trip, with the blank arrays typed as a trip would leave them."""
    blank = [place for place, x in enumerate(state) if isinstance(x, TensorArray) and x.element_type is None]
    following, typed = None, list(state)
    if blank:
        around = {name: _visible(body.around[name]) for name in body.program.free}
        with contextlib.suppress(*MISUSE):  # it is code that does not run
            following = rehearse(lambda: Body(body.program, around, body.irregular)(*state))
    for place in blank:
        if following and isinstance(following[place], TensorArray) and following[place].element_type:
            typed[place] = state[place].stacked(following[place].element_type)
    return typed


def _visible(x: Any) -> Any:
    """A rehearsal sees no tensor's contents, but needs those of axes and sizes."""
    if isinstance(x, Tensor) and runs_in_python() and x.size <= MOST_FOLDED:
        return known(x)
    return x
