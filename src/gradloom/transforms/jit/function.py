"""The function that `jit` returns, and its cache of variants."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

from gradloom.backends.llvm import lock
from gradloom.core import tree
from gradloom.core.frames import Framed
from gradloom.core.tracing import state
from gradloom.ir import Array
from gradloom.ir.devices import CPU
from gradloom.ops.arguments import integers
from gradloom.transforms.jit.arguments import Arguments, Static
from gradloom.transforms.jit.variant import Variant

# Training and evaluation, each with a short last batch, need four. Twice that suggests a mistake.
_COMPILATIONS_BEFORE_WARNING = 8
_WITH_PACKED_SEQUENCES = 24  # whose rounded sizes come to several shapes
_MOST_HASHED_BYTES = 2**20  # about a millisecond


class RecompileWarning(UserWarning):
    """A jitted function keeps being compiled again."""


class Jitted:
    """A compiled function. `compilations` counts its variants."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], static: frozenset[int | str] = frozenset()) -> None:
        functools.update_wrapper(self, function, updated=())
        self.compilations, self._warned = 0, False
        self._static = static
        self._variants: dict[Hashable, list[Variant]] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        # A copied module's jitted method must be bound to the copy.
        return Jitted(copy.deepcopy(self.__wrapped__, memo), self._static)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self.__wrapped__, self._static)  # another process compiles for itself

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:  # an outer jit or grad records it along with the rest
            return self.__wrapped__(*args, **kwargs)
        variant, inputs = self.prepare(args, kwargs)
        return variant(inputs)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, Sequence[Array]]:
        """The variant for a call, compiled now if need be, and the inputs to call it with."""
        if self._static:
            args = tuple(Static(arg) if place in self._static else arg for place, arg in enumerate(args))
            kwargs = {name: Static(arg) if name in self._static else arg for name, arg in kwargs.items()}
        arguments = Arguments(args, kwargs)
        known, found = self.compilations, self._find(arguments)
        if not isinstance(found, str):
            return found
        variant = Variant(self.__wrapped__, arguments)
        with lock:
            if self.compilations != known and not isinstance(again := self._find(arguments), str):
                return again  # another thread was quicker
            variant.compile()
            latest = next(reversed(self._variants), None)
            self._variants[arguments.key] = [variant, *self._variants.get(arguments.key, ())]
            self.compilations += 1
            packed = any(isinstance(part, Framed) for part in tree.parts((args, kwargs)))
            limit = _WITH_PACKED_SEQUENCES if packed else _COMPILATIONS_BEFORE_WARNING
            warns = self.compilations >= limit and not self._warned
            self._warned |= warns
        name = getattr(self, "__name__", "a jitted function")
        if (nbytes := sum(variant.hashed.values())) > _MOST_HASHED_BYTES:
            warnings.warn(
                f"{name} reads {nbytes / 2**20:,.0f} MiB at each call to see whether "
                f"{max(variant.hashed, key=variant.hashed.__getitem__)} has changed, since it uses a value "
                "that NumPy may have computed from that array. Capture a tensor instead, with gl.asarray, "
                "or compute with gl or math in place of NumPy.",
                stacklevel=3,
            )
        if warns:
            warnings.warn(
                f"{name} has been compiled {self.compilations} "
                f"times, most recently for a change in {found or arguments.difference(latest)}. "
                "Pass what changes as a float or a tensor argument, and keep shapes few.",
                RecompileWarning,
                stacklevel=3,
            )
        inputs, variant.first_inputs = variant.first_inputs, []
        return variant, inputs

    def _find(self, arguments: Arguments) -> tuple[Variant, Sequence[Array]] | str:
        """A variant that fits, or else what has changed since the newest for such arguments."""
        change = ""
        for variant in self._variants.get(arguments.key, ()):
            if variant.device != CPU and arguments.need_cpu:
                continue  # tracing again gives the error
            inputs = variant.inputs_for(arguments.arrays)
            if not isinstance(inputs, str):
                return variant, inputs
            change = change or inputs
        return change


def jit(
    function: Callable[..., Any],
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Jitted:
    """Compile `function` to native code, once for each combination of shapes and settings it meets.

    It gives the same results, makes the same writes to tensors and raises the same errors. Other Python
    effects, such as `print`, happen only while it is traced. Static arguments reach it exactly as passed.
    """
    if not callable(function):
        raise TypeError(f"jit: expected a function, got {type(function).__name__}")
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
    static: set[int | str] = {*integers(static_argnums), *names}
    if static:
        for place, name in enumerate(inspect.signature(function).parameters):
            static |= {place, name} if static & {place, name} else set()
    return Jitted(function, frozenset(static))
