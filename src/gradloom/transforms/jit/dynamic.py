"""Choosing which axes of the arguments are run-time sizes, and tracing a variant for them."""

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.core.tracing import for_any_size
from gradloom.ir.symbols import LEAST_SIZE, Symbols
from gradloom.transforms.jit.arguments import Arguments
from gradloom.transforms.jit.variant import Variant
from gradloom.transforms.symbolic import StaysStatic, new_symbols, settled


def symbols_for(extents: tuple[int, ...], earlier: Sequence[tuple[int, ...]] | None) -> Symbols | None:
    """A symbol for each axis that has changed since the `earlier` calls or, without those, for every axis.

    Axes that have always been equal share theirs.
    """
    if earlier is not None and not _has_changed(extents, earlier):
        return None
    symbols, first_with = new_symbols(extents), dict[tuple[int, ...], int]()
    for axis, extent in enumerate(extents):
        history = (extent, *(other[axis] for other in earlier or ()))
        if extent < LEAST_SIZE or (earlier is not None and len(set(history)) == 1):
            symbols.fix(axis)
        elif earlier is not None and history in first_with:
            symbols.share(axis, first_with[history])
        else:
            symbols.declare(axis)
            first_with[history] = axis
    return symbols if first_with else None


def _has_changed(extents: tuple[int, ...], earlier: Sequence[tuple[int, ...]]) -> bool:
    """One example and then a batch is no sign yet that more sizes will come."""
    if len(earlier) == 1:
        return any(first not in (1, extent) for first, extent in zip(earlier[0], extents, strict=True))
    return bool(earlier) and extents != earlier[0]


def traced_variants(
    function: Callable[..., Any], arguments: Arguments, symbols: Symbols | None
) -> tuple[Variant, Variant]:
    """The most general one that is to be trusted, and the static one, which may be the same."""
    with for_any_size(symbols is not None):
        static = Variant(function, arguments)
        try:
            return static if symbols is None else _generalised(static, function, arguments, symbols), static
        except StaysStatic as reason:
            static.stays_static = str(reason)
            return static, static


def _generalised(
    static: Variant, function: Callable[..., Any], arguments: Arguments, symbols: Symbols
) -> Variant:
    """A variant with run-time sizes that does what `static` does. Or it raises `StaysStatic`."""
    if reason := static.reason_to_stay(arguments.arrays):
        raise StaysStatic(reason)
    variant = settled(symbols, lambda: Variant(function, arguments, symbols))
    if not variant.agrees_with(static):
        raise StaysStatic("it does something else with run-time sizes than with integers")
    return variant
