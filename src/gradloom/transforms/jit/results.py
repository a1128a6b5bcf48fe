"""What a traced function returned: the values that compiled code must give, and how to nest them again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.module import Module, state_of, with_state
from gradloom.core.parameter import Buffer
from gradloom.core.tensor import Number, Tensor
from gradloom.ir import Array, Value
from gradloom.ir.polynomials import Size
from gradloom.ir.substitution import pinned
from gradloom.transforms.jit.packages import package_of


def _next_tensor(outputs: Iterator[Array]) -> Tensor:
    return Tensor.of_array(next(outputs))


def _next_number(outputs: Iterator[Array]) -> Any:
    return next(outputs).item()


def _next_module(module: Module, traced: Sequence[Buffer], outputs: Iterator[Array]) -> Module:
    return with_state(module, traced, map(Tensor.of_array, outputs))


def _as_it_was(leaf: Any, outputs: Iterator[Array]) -> Any:
    return leaf


class Returned:
    def __init__(self, returned: Any) -> None:
        leaves, structure = tree.flatten(returned)
        self._structure = pinned(structure)  # a dict's key may be a size
        self._builders: list[Callable[[Iterator[Array]], Any]] = []  # each makes a leaf from the next outputs
        self._parts: list[Any] = []  # the values, and the leaves that are returned as they are
        for leaf in leaves:
            self._add(leaf)
        self.values = [part for part in self._parts if isinstance(part, Value)]
        self.types = [value.type for value in self.values]

    def _add(self, leaf: Any) -> None:
        if isinstance(leaf, Tensor | np.ndarray | Size):
            self._parts.append((leaf if isinstance(leaf, Tensor) else as_tensor(leaf))._value())
            self._builders.append(_next_number if isinstance(leaf, Number | Size) else _next_tensor)
            return
        if hasattr(type(leaf), "__dlpack__"):
            raise TypeError(
                f"jit: expected Gradloom's tensors as results, got a {type(leaf).__name__} of "
                f"{package_of(type(leaf))}, which compiled code would never compute again; "
                "convert the inputs with gl.from_dlpack before the call, and compute with gl"
            )
        state = state_of(leaf).values() if isinstance(leaf, Module) else ()
        traced = [tensor for tensor in state if tensor._storage.array is None]
        self._parts += [tensor._value() for tensor in traced] or [leaf]
        self._builders.append(partial(_next_module, leaf, traced) if traced else partial(_as_it_was, leaf))

    def rebuilt(self, outputs: Sequence[Array]) -> Any:
        fresh = iter(outputs)
        if self._structure is None:
            return self._builders[0](fresh)
        return tree.unflatten(self._structure, [build(fresh) for build in self._builders])

    def counterparts(self, static: Returned) -> list[Value] | None:
        """For each value, what a trace on integers returned in its place. None if they differ otherwise."""
        if self._structure != static._structure or len(self._parts) != len(static._parts):
            return None
        values = []
        for own, other in zip(self._parts, static._parts, strict=True):
            if isinstance(own, Value):
                values.append(other if isinstance(other, Value) else Value.constant(np.array(other)))
            elif own is not other and not (type(own) in (int, float, str) and repr(own) == repr(other)):
                return None
        return values
