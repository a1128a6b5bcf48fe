"""The place where a compiled program hands results to its caller, and waits for values in return."""

from typing import Any, NoReturn

from gradloom.ir import Kind, Primitive, Type
from gradloom.ir.settings import Settings
from gradloom.ops.rules import no_slope


class _Awaited(Settings):
    types: tuple[Type, ...]


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("pause: only a program that is compiled for the CPU can wait for its caller")


# Its operands must be the graph's first outputs, and its results must be outputs too: the caller passes their
# contents in those places when it resumes. Once it has paused, the program reads none of the first.
pause_p = Primitive(
    "pause",
    Kind.OPAQUE,
    settings=_Awaited,
    shape=lambda *_, types: list(types),
    reference=_refuse,
    derivative=no_slope,
    effect=True,
    takes_narrow=True,
)
