"""The nestings of values that pass through branches and loops, and checking that they agree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor, is_scalar
from gradloom.core.errors import TracingError
from gradloom.core.module import Module, state_of, with_state
from gradloom.core.scope import Scope
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace, state
from gradloom.ir import Array, Type, Value
from gradloom.ir.types import kind_of
from gradloom.ops.dtypes import result_type

UNKNOWN = "which a compiled branch or loop does not know until it runs"


def runs_in_python() -> bool:
    """Whether contents are at hand, so that Python itself can branch and loop."""
    return state.trace is None or state.trace.immediate


class _Rehearsal(Scope):
    def input_contents(self, value: Value, purpose: str) -> Array | None:
        return None


def rehearse(function: Callable[[], Any]) -> Any:
    """Trace code that will not run, to find the errors that `jit` would. None if it cannot be traced."""
    try:
        with _Rehearsal(state.trace or Trace(), UNKNOWN).active():
            return function()
    except TracingError:
        return None


def scalar_flag(name: str, what: str, value: Any, kinds: str = "biuf") -> Tensor:
    if value is None or callable(value):
        raise TypeError(f"{name}: expected {what}, got {value}")
    flag = as_tensor(value)
    if flag.size != 1 or kind_of(flag.dtype) not in kinds:
        remedy = (
            "convert it with astype()" if flag.size == 1 else "reduce it first, with any(), all() or sum()"
        )
        raise TypeError(f"{name}: expected {what}, got {flag.type}; {remedy}")
    return flag.reshape(()) if flag.ndim else flag


class Nesting:
    """`leaves` by their dotted paths. Those of a module are its parameters and buffers."""

    def __init__(self, name: str, what: str, value: Any) -> None:
        self._name, self.what, self._value = name, what, value
        self.leaves = dict(_named(value))
        for path, leaf in self.leaves.items():
            if not (is_scalar(leaf) or isinstance(leaf, Tensor | np.ndarray)):
                raise TypeError(
                    f"{name}: expected tensors and numbers in {what}, got {type(leaf).__name__}{_at(path)}; "
                    "convert it with gl.asarray, or let the function capture it"
                )
        self.types = {
            path: Type(() if is_scalar(leaf) else leaf.shape, result_type(leaf))
            for path, leaf in self.leaves.items()
        }

    def tensors(self, like: Nesting | None = None) -> list[Tensor]:
        """The leaves, in the order and the dtypes of a nesting that they agree with."""
        return [as_tensor(self.leaves[path], type.dtype) for path, type in (like or self).types.items()]

    def rebuilt(self, tensors: Sequence[Tensor]) -> Any:
        remaining, (parts, structure) = iter(tensors), tree.flatten(self._value)
        return tree.unflatten(
            structure,
            [
                with_state(x, state_of(x).values(), remaining) if isinstance(x, Module) else next(remaining)
                for x in parts
            ],
        )

    def widen(self, other: Nesting) -> bool:
        """Let each Python number take the dtype of its partner, and tell whether any had to."""
        before = dict(self.types)
        for path, leaf in self.leaves.items():
            if is_scalar(leaf) and path in other.types and not is_scalar(other.leaves[path]):
                self.types[path] = Type((), result_type(other.types[path].dtype, leaf))
            elif is_scalar(leaf) and path in other.types:
                self.types[path] = Type((), result_type(self.types[path].dtype, other.leaves[path]))
        return self.types != before

    def check(self, other: Nesting) -> None:
        if self.types.keys() != other.types.keys():
            raise TypeError(
                f"{self._name}: {self.what} has {_components(self)}, "
                f"but {other.what} has {_components(other)}; they must be nested alike"
            )
        for path, expected in self.types.items():
            leaf = other.leaves[path]
            arrived = Type((), result_type(expected.dtype, leaf)) if is_scalar(leaf) else other.types[path]
            if arrived != expected:
                raise TypeError(
                    f"{self._name}: {self.what} is {expected}{_at(path)}, but {other.what} is {arrived}; "
                    "make them agree, with astype(), reshape() or broadcast_to()"
                )


def _at(path: str) -> str:
    return f" at component {path!r}" if path else ""


def _components(nesting: Nesting) -> str:
    if list(nesting.types) == [""]:
        return f"one {nesting.types['']}"
    return f"the components {{{', '.join(f'{path!r}: {type}' for path, type in nesting.types.items())}}}"


def _named(value: Any) -> Iterator[tuple[str, Any]]:
    for path, part in zip(tree.paths(value), tree.flatten(value)[0], strict=True):
        if isinstance(part, Module):
            yield from ((f"{path}.{name}".lstrip("."), x) for name, x in state_of(part).items())
        else:
            yield path, part
