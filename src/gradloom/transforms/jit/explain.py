"""Showing what a function compiles to."""

from collections.abc import Callable
from typing import Any

from gradloom.backends.cpu.kernels import KernelCode
from gradloom.compiler import Kernel
from gradloom.transforms.jit.function import Jitted, jit


class Explanation(str):
    """Text that an interactive prompt shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The kernels that `function(*args, **kwargs)` runs when compiled. It is compiled, but not run."""
    jitted = function if isinstance(function, Jitted) else jit(function)
    program = jitted.prepare(args, kwargs)[0].program
    target, kernels = program.target, program.plan.kernels
    callbacks = program.codes.count(None)
    name, native = getattr(function, "__name__", type(function).__name__), len(kernels) - callbacks
    lines = [
        f"{name}: {_count(native, 'kernel')} in one native call"
        + (f", with {_count(callbacks, 'NumPy call-back')}" if callbacks else ""),
        f"{target.cpu}, {8 * target.vector_bytes}-bit vectors, {_count(program.threads, 'thread')}, "
        f"{program.plan.arena_bytes / 2**20:.2f} MiB of temporaries",
    ]
    lines += [f"{n:3} {_describe(*pair)}" for n, pair in enumerate(zip(kernels, program.codes, strict=True))]
    return Explanation("\n".join(lines))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _describe(kernel: Kernel, code: KernelCode | None) -> str:
    names = " ".join(node.primitive.name for node in kernel.nodes)
    if code is None:
        return f"NumPy call-back: {names}"
    chunks = "+".join(map(str, code.phases.values()))
    details = [*filter(None, [code.note]), f"{chunks} chunk{'s' * (chunks != '1')}"]
    return f"{'×'.join(map(str, kernel.domain)) or 'scalar':<14} {names}  ({', '.join(details)})"
