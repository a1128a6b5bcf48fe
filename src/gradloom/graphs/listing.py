"""A program as text, with branches and loops as nested scopes."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gradloom.graphs.program import Dataflow

_MOST_NUMBERS_SHOWN = 8


def listing(program: Dataflow, title: str, preamble: Iterable[str] = ()) -> Iterator[str]:
    def typed(names: Iterable[str]) -> str:
        return ", ".join(f"{n}: {program.types[n]}" if n in program.types else n or "_" for n in names)

    yield f"{title}({typed(program.inputs)}):"
    yield from (f"  {line}" for line in preamble)
    for step in program.steps:
        arguments = [name or "_" for name in step.inputs]
        arguments += [f"{key}={_shown(setting)}" for key, setting in step.settings.items()]
        call = f"{step.op}({', '.join(arguments)})"
        yield f"  {typed(step.outputs)} = {call}" if step.outputs else f"  {call}"
        for name, scope in step.scopes.items():
            yield from (f"    {line}" for line in listing(scope, name))
    yield f"  return {', '.join(program.outputs)}"


def _shown(setting: Any) -> str:
    if isinstance(setting, np.ndarray):
        if setting.size > _MOST_NUMBERS_SHOWN or not setting.size:
            return f"{setting.dtype}{list(setting.shape)}"
        setting = setting.tolist()
    if isinstance(setting, range):
        bounds = f"{setting.start}:{setting.stop}"
        return bounds if setting.step == 1 else f"{bounds}:{setting.step}"
    if type(setting) in (list, tuple):
        return f"[{', '.join(map(_shown, setting))}]"
    return f"{setting:.7g}" if isinstance(setting, float) else str(setting)


def printable(line: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
