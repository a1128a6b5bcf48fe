"""Showing what a function compiles to."""

from collections.abc import Callable, Iterator
from typing import Any

from gradloom.compiler import Kernel, Plan
from gradloom.transforms.jit.function import Jitted, jit


class Explanation(str):
    """Text that an interactive prompt shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The kernels that `function(*args, **kwargs)` runs when compiled. It is compiled, but not run."""
    jitted = function if isinstance(function, Jitted) else jit(function)
    program = jitted.prepare(args, kwargs)[0].program
    name = getattr(function, "__name__", type(function).__name__)
    callbacks = [*program.codes.values()].count(None)
    kernels, library = _count(len(program.codes) - callbacks, "kernel"), program.library
    lines = [
        f"{name}: {kernels} {program.manner}"
        + f", with {_count(callbacks, f'{library} call-back')}" * bool(callbacks),
        f"{program.machine}, {program.plan.arena_bytes / 2**20:.2f} MiB of temporaries",
    ]
    return Explanation("\n".join([*lines, *_listing(program.plan, program)]))


def _listing(plan: Plan, program: Any) -> Iterator[str]:
    for number, kernel in enumerate(plan.kernels):
        if not kernel.plans:
            yield f"{number:3} {describe(kernel, program)}"
            continue
        (node,) = kernel.nodes
        trips = f", {_count(node.settings['length'], 'step')}" if "length" in node.settings else ""
        parts = f", in {kernel.parts} parts side by side" * (kernel.parts > 1)
        yield f"{number:3} {node.primitive.name}{trips}{parts}"
        for place, nested in enumerate(kernel.plans):
            yield f"      branch {place}:" if "branches" in node.settings else "      body:"
            yield from (f"      {line}" for line in _listing(nested, program))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def describe(kernel: Kernel, program: Any) -> str:
    names, code = " ".join(node.primitive.name for node in kernel.nodes), program.codes[kernel]
    if code is None:
        return f"{program.library} call-back: {names}"
    return f"{'×'.join(map(str, kernel.domain)) or 'scalar':<14} {names}  ({code})"
