"""Modules that hold other modules, by position or by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gradloom.core.module import Module, state_of, with_state
from gradloom.ops.manipulation import stack


class _ModuleContainer(Module):
    """Its members are attributes, so that they are found, guarded and named like any others."""

    def __init__(self, members: Iterable[tuple[Any, Any]] = ()) -> None:
        self._names: tuple[str, ...] = ()
        for name, member in members:
            self._put(str(name), member)

    def _put(self, name: str, member: Any) -> None:
        owner = type(self).__name__
        if not callable(member):
            raise TypeError(
                f"{owner}: expected modules or functions, got {type(member).__name__}; unpack a list with *"
            )
        if name not in self._names and hasattr(self, name):
            raise ValueError(f"{owner}: {name!r} is the name of one of its own attributes; choose another")
        setattr(self, name, member)
        if name not in self._names:
            self._names += (name,)

    def __len__(self) -> int:
        return len(self._names)


class ModuleList(_ModuleContainer):
    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        super().__init__(enumerate(modules or ()))

    def append(self, module: Any) -> Self:
        self._put(str(max([len(self), *(int(name) + 1 for name in self._names if name.isdecimal())])), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: int | slice) -> Any:
        return (
            ModuleList(list(self)[index]) if isinstance(index, slice) else getattr(self, self._names[index])
        )

    def __setitem__(self, index: int, module: Any) -> None:
        self._put(self._names[index], module)


class Sequential(ModuleList):
    """Calls its layers in order. They are named by position, or by the keys of one dict."""

    def __init__(self, *layers: Any) -> None:
        named = len(layers) == 1 and isinstance(layers[0], Mapping)
        _ModuleContainer.__init__(self, layers[0].items() if named else enumerate(layers))

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):  # it keeps the names, so its state dict is part of the whole one
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return super().__getitem__(index)


class ModuleDict(_ModuleContainer):
    def __init__(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        super().__init__(dict(modules or ()).items())

    def _as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def keys(self) -> Iterable[str]:
        return self._as_dict().keys()

    def values(self) -> Iterable[Any]:
        return self._as_dict().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._as_dict().items()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> Any:
        return self._as_dict()[name]

    def __setitem__(self, name: str, module: Any) -> None:
        self._put(name, module)


def stack_modules(modules: Sequence[Module]) -> Module:
    """An ensemble for `gl.vmap`: the first module's copy, with the parameters and buffers of all stacked."""
    states = [state_of(module) for module in modules]
    if not states or any(state.keys() != states[0].keys() for state in states):
        raise ValueError(
            f"stack_modules: expected one or more modules that are built alike, got {[*map(list, states)]}"
        )
    shared = modules[0]._structure()
    if any(
        not np.array_equal(x, shared[name]) for module in modules for name, x in module._structure().items()
    ):
        raise ValueError("stack_modules: expected sparse weights with one pattern, got several")
    stacked = (stack([state[name] for state in states]) for name in states[0])
    return with_state(modules[0], states[0].values(), stacked)
