"""The run-time sizes of a variant: whether a call's arguments fit them, and the types of its results."""

import itertools
from collections.abc import Sequence

from gradloom.ir import Array, Type
from gradloom.ir.formulas import condition, evaluator
from gradloom.ir.sizes import is_static
from gradloom.ir.symbols import Symbols
from gradloom.transforms.jit.arguments import extents_of
from gradloom.transforms.jit.captures import signature

_MOST_KEPT = 256


class Sizing:
    """Compiled code takes an argument with run-time sizes dense and row-major, and any other as it lies."""

    def __init__(
        self, symbols: Symbols, arguments: Sequence[Array], types: Sequence[Type], results: Sequence[Type]
    ) -> None:
        self.symbols, self._count, self._results = symbols, len(arguments), results
        self.slots = [slot for slot, type in enumerate(types[: self._count]) if not is_static(*type.shape)]
        self._others = {slot: signature(x) for slot, x in enumerate(arguments) if slot not in self.slots}
        self._extents = evaluator(extent for type in results for extent in type.shape)
        self._known: dict[tuple[int, ...], list[Type] | None] = {}

    def close(self) -> None:
        """Once compiling has added its guards."""
        self._holds = condition(self.symbols.guards)

    def sizes(self, inputs: Sequence[Array]) -> tuple[int, ...]:
        return extents_of(inputs[: self._count])

    def result_types(self, sizes: tuple[int, ...]) -> list[Type] | None:
        """None if the sizes fail a guard."""
        try:
            return self._known[sizes]
        except KeyError:
            pass
        types = None
        if self._holds(sizes):
            extents = iter(self._extents(sizes))
            types = [Type(tuple(itertools.islice(extents, len(x.shape))), x.dtype) for x in self._results]
        if len(self._known) >= _MOST_KEPT:
            self._known.clear()
        self._known[sizes] = types
        return types

    def fits(self, arguments: Sequence[Array], written: Sequence[int]) -> bool:
        """Whether a reshape is a view depends on the strides, so what is written must be dense too."""
        if self.result_types(self.sizes(arguments)) is None:
            return False
        if any(signature(arguments[slot]) != own for slot, own in self._others.items()):
            return False
        return all(arguments[slot].flags.c_contiguous for slot in written if slot in self.slots)
