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
from gradloom.core.tracing import state
from gradloom.ir import Array
from gradloom.ir.devices import CPU
from gradloom.ir.formulas import shown
from gradloom.ir.sizes import atoms_in
from gradloom.ir.symbols import NeedsConstant, Symbols
from gradloom.ops.arguments import integers
from gradloom.transforms.jit.arguments import Arguments, Static
from gradloom.transforms.jit.dynamic import symbols_for, traced_variants
from gradloom.transforms.jit.variant import Variant

# Training and evaluation, each with a short last batch, need four. Twice that suggests a mistake.
_COMPILATIONS_BEFORE_WARNING = 8
_MOST_HASHED_BYTES = 2**20  # about a millisecond


class RecompileWarning(UserWarning):
    """A jitted function keeps being compiled again."""


class Jitted:
    """A compiled function. `compilations` counts its variants."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        static: frozenset[int | str] = frozenset(),
        dynamic: bool | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.compilations, self._warned = 0, False
        self._static, self._dynamic = static, dynamic
        # By the arguments' key or, for those with run-time sizes, by their family.
        self._variants: dict[Hashable, list[Variant]] = {}
        self._extents: dict[Hashable, list[tuple[int, ...]]] = {}  # that each family was compiled at
        self._latest: Hashable = None  # the key

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        # A copied module's jitted method must be bound to the copy.
        return Jitted(copy.deepcopy(self.__wrapped__, memo), self._static, self._dynamic)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self.__wrapped__, self._static, self._dynamic)  # another process compiles for itself

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:  # an outer jit or grad records it along with the rest
            return self.__wrapped__(*args, **kwargs)
        variant, inputs = self.prepare(args, kwargs)
        return variant(inputs)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        args = tuple(Static(arg) if place in self._static else arg for place, arg in enumerate(args))
        return Arguments(
            args, {name: Static(arg) if name in self._static else arg for name, arg in kwargs.items()}
        )

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, Sequence[Array]]:
        """The variant for a call, compiled now if need be, and the inputs to call it with."""
        arguments = self.arguments(args, kwargs) if self._static else Arguments(args, kwargs)
        known, found = self.compilations, self._find(arguments)
        if not isinstance(found, str):
            return found
        variant, static = traced_variants(self.__wrapped__, arguments, self._symbols(arguments))
        with lock:
            if self.compilations != known and not isinstance(again := self._find(arguments), str):
                return again  # another thread was quicker
            try:
                variant.compile()
            except NeedsConstant as line:
                variant, static.stays_static = static, f"a kernel needs its sizes as constants, at {line}"
                variant.compile()
            key = arguments.family if variant.symbols else arguments.key
            self._variants[key] = [variant, *self._variants.get(key, ())]
            self._extents.setdefault(arguments.family, []).append(arguments.extents)
            latest, self._latest = self._latest, arguments.key
            self.compilations += 1
            warns = self.compilations >= _COMPILATIONS_BEFORE_WARNING and not self._warned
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
                + (_remedy_for_sizes(variant, arguments) if not found else "")
                + "Pass what changes as a float or a tensor argument, and keep shapes few.",
                RecompileWarning,
                stacklevel=3,
            )
        inputs, variant.first_inputs = variant.first_inputs, []
        return variant, inputs

    def _symbols(self, arguments: Arguments) -> Symbols | None:
        """For the axes that a new variant is to take at run time."""
        earlier = None if self._dynamic else self._extents.get(arguments.family, [])
        return None if self._dynamic is False else symbols_for(arguments.extents, earlier)

    def _find(self, arguments: Arguments) -> tuple[Variant, Sequence[Array]] | str:
        """A variant that fits, or else what has changed since the newest for such arguments."""
        found = self._first_fit(self._variants.get(arguments.key, ()), arguments)
        if isinstance(found, str):
            return self._first_fit(self._variants.get(arguments.family, ()), arguments) or found
        return found

    @staticmethod
    def _first_fit(
        variants: Sequence[Variant], arguments: Arguments
    ) -> tuple[Variant, Sequence[Array]] | str:
        change = ""
        for variant in variants:
            if variant.device != CPU and arguments.need_cpu:
                continue  # tracing again gives the error
            inputs = variant.inputs_for(arguments.arrays)
            if not isinstance(inputs, str):
                return variant, inputs
            change = change or inputs
        return change


def _remedy_for_sizes(variant: Variant, arguments: Arguments) -> str:
    notes = notes_on_constants(variant, arguments)
    return "".join(f"{note[0].upper()}{note[1:]}. " for note in notes)


def notes_on_constants(variant: Variant, arguments: Arguments) -> list[str]:
    """Why axes that were to be run-time sizes are not."""
    if variant.symbols is None:
        return [f"no size is a run-time value, as {variant.stays_static}"] if variant.stays_static else []
    names, symbols = arguments.axis_names(), variant.symbols
    pins = [(names[axis], symbols.sizes[axis], line) for axis, line in sorted(symbols.pins.items())]
    for size, line in symbols.pinned_sizes.items():
        if symbols.pins.keys().isdisjoint(atom.operands[0] for atom in atoms_in(size) if atom.is_symbol):
            pins.append((f"the size {shown(size)}", size.example, line))
    return [f"{name} is pinned to {value}{line and ' at '}{line}" for name, value, line in pins]


def jit(
    function: Callable[..., Any],
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    *,
    dynamic: bool | None = None,
) -> Jitted:
    """Compile `function` to native code.

    The first shapes are compiled as constants, and axes that then change become run-time sizes. With
    `dynamic=True` they all are from the first call, and with False none ever is.

    It gives the same results, makes the same writes to tensors and raises the same errors. Other Python
    effects, such as `print`, happen only while it is traced. Static arguments reach it exactly as passed.
    """
    if not callable(function):
        raise TypeError(f"jit: expected a function, got {type(function).__name__}")
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"jit: expected dynamic as None, True or False, got {dynamic!r}")
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
    static: set[int | str] = {*integers(static_argnums), *names}
    if static:
        for place, name in enumerate(inspect.signature(function).parameters):
            static |= {place, name} if static & {place, name} else set()
    return Jitted(function, frozenset(static), dynamic)
