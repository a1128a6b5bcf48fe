"""Tracing with run-time sizes: again and again, until the sizes that must be equal are one expression."""

import linecache
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import TypeVar

from gradloom.core.convert import as_tensor
from gradloom.core.tensor import Number
from gradloom.ir.polynomials import Size
from gradloom.ir.sizes import is_static
from gradloom.ir.symbols import Stage, Symbols, at_stage
from gradloom.ir.types import float64

Result = TypeVar("Result")

_MOST_TRACES = 32  # besides those that each settle one symbol


class StaysStatic(Exception):
    """A function cannot be traced with run-time sizes. The message says why."""


def new_symbols(examples: Sequence[int], exports: bool = False) -> Symbols:
    return Symbols(examples, _as_number, lambda: _line(traceback.walk_stack(sys._getframe())), exports)


def _as_number(size: Size) -> Number:
    return Number.of_value(as_tensor(size, float64)._value())


def _line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of them that is outside Gradloom, and not one of NumPy's that passes a size on."""
    for frame, number in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("gradloom", "numpy", "contextlib"):
            file = frame.f_code.co_filename
            return f"{file}, line {number}: {linecache.getline(file, number).strip()}".removesuffix(": ")
    return ""


def settled(symbols: Symbols, trace: Callable[[], Result]) -> Result:
    """What `trace` gives once there is nothing more to learn. It must take its sizes from `symbols`."""
    with at_stage(symbols, Stage.TRACING):
        for _ in range(_MOST_TRACES + 2 * len(symbols.sizes)):
            if is_static(*symbols.sizes.values()):
                line = list(symbols.pins.values())[-1]
                raise StaysStatic(f"its sizes are pinned at {line or 'an op that it calls'}")
            try:
                result = trace()
            except Exception as error:
                line = _line(reversed(list(traceback.walk_tb(error.__traceback__))))
                if not symbols.learn(failure=line):
                    place = f", at {line}" if line else ""
                    raise StaysStatic(f"it raised {error!r} with run-time sizes{place}") from None
            else:
                if not symbols.learn(failure=None):
                    return result
    raise StaysStatic("too many of its sizes must equal each other")
