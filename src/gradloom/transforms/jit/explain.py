"""Showing what a function compiles to."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gradloom.backends.cpu.kernels import KernelCode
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
    target, callbacks = program.target, list(program.codes.values()).count(None)
    name, native = getattr(function, "__name__", type(function).__name__), len(program.codes) - callbacks
    lines = [
        f"{name}: {_count(native, 'kernel')} in one native call"
        + (f", with {_count(callbacks, 'NumPy call-back')}" if callbacks else ""),
        f"{target.cpu}, {8 * target.vector_bytes}-bit vectors, {_count(program.threads, 'thread')}, "
        f"{program.plan.arena_bytes / 2**20:.2f} MiB of temporaries",
    ]
    return Explanation("\n".join([*lines, *_listing(program.plan, program.codes)]))


def _listing(plan: Plan, codes: Mapping[Kernel, KernelCode | None]) -> Iterator[str]:
    for number, kernel in enumerate(plan.kernels):
        if not kernel.plans:
            yield f"{number:3} {describe(kernel, codes[kernel])}"
            continue
        (node,) = kernel.nodes
        trips = f", {_count(node.settings['length'], 'step')}" if "length" in node.settings else ""
        yield f"{number:3} {node.primitive.name}{trips}"
        for place, nested in enumerate(kernel.plans):
            yield f"      branch {place}:" if "branches" in node.settings else "      body:"
            yield from (f"      {line}" for line in _listing(nested, codes))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def describe(kernel: Kernel, code: KernelCode | None) -> str:
    names = " ".join(node.primitive.name for node in kernel.nodes)
    if code is None:
        return f"NumPy call-back: {names}"
    chunks = "+".join(map(str, code.phases.values()))
    details = [*filter(None, [code.note]), f"{chunks} chunk{'s' * (chunks != '1')}"]
    return f"{'×'.join(map(str, kernel.domain)) or 'scalar':<14} {names}  ({', '.join(details)})"
