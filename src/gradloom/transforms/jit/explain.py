"""Showing what a function compiles to."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from gradloom.backends.driver import callees_of
from gradloom.backends.llvm import lock
from gradloom.compiler import Kernel, Plan
from gradloom.core.errors import counted
from gradloom.ir.formulas import evaluate, shown
from gradloom.ir.polynomials import Size
from gradloom.ir.settings import Cond, Scan
from gradloom.ir.symbols import Stage, at_stage
from gradloom.transforms.jit.arguments import Arguments
from gradloom.transforms.jit.function import Jitted, jit, notes_on_constants
from gradloom.transforms.jit.variant import Variant


class Explanation(str):
    """Text that an interactive prompt shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The kernels that `function(*args, **kwargs)` runs when compiled. It is compiled, but not run."""
    jitted = function if isinstance(function, Jitted) else jit(function)
    variant, arguments = jitted.prepare(args, kwargs)[0], jitted.arguments(args, kwargs)
    listing, name = Listing(variant), getattr(function, "__name__", type(function).__name__)
    machine, manner, library = variant.backend.summary
    callbacks = sum(isinstance(callee, Kernel) for callee in listing.callees.values())
    title = f"{name}: {counted(len(listing.callees) - callbacks, 'kernel')} {manner}"
    if callbacks:
        title += f", with {counted(callbacks, f'{library} call-back')}"
    nbytes = evaluate(listing.plan.arena_bytes, arguments.extents)
    sizes = [*_notes_on_symbols(variant, arguments), *notes_on_constants(variant, arguments)]
    memory = f"{machine}, {nbytes / 2**20:.2f} MiB of temporaries"
    return Explanation("\n".join([title, memory, *sizes, *listing.lines(listing.plan)]))


def _notes_on_symbols(variant: Variant, arguments: Arguments) -> list[str]:
    names, axes = arguments.axis_names(), defaultdict(list)
    for axis, size in variant.symbols.sizes.items() if variant.symbols else ():
        if isinstance(size, Size):
            axes[shown(size)].append(names[axis])
    return [
        f"{size} is {' and '.join(own if len(own) <= 3 else [own[0], f'{len(own) - 1} more'])}"
        for size, own in axes.items()
    ]


class Listing:
    """A variant's kernels, each with what is called for it. A program has no names, so this plans again."""

    def __init__(self, variant: Variant) -> None:
        with lock, at_stage(variant.symbols, Stage.PLANNING):
            self.plan, self._library = variant.plan(), variant.backend.summary[2]
            self.lowered = lowered = variant.lower(self.plan)
            self.distinct = callees_of(lowered, variant.backend, variant.symbols)
        words = lowered.program.words
        self.callees = {
            kernel: self.distinct[words[position + 2]] for position, kernel in lowered.calls.items()
        }

    def lines(self, plan: Plan) -> Iterator[str]:
        for number, kernel in enumerate(plan.kernels):
            yield f"{number:3} {self.describe(kernel)}"
            is_branch = isinstance(kernel.nodes[0].settings, Cond)
            for place, nested in enumerate(kernel.plans):
                yield f"      branch {place}:" if is_branch else "      body:"
                yield from (f"      {line}" for line in self.lines(nested))

    def describe(self, kernel: Kernel) -> str:
        names, settings = " ".join(node.primitive.name for node in kernel.nodes), kernel.nodes[0].settings
        if isinstance(settings, Scan):
            names += ", 1 step" if settings.length == 1 else f", {shown(settings.length)} steps"
        if kernel.parts > 1:
            names += f", in {kernel.parts} parts side by side"
        if kernel.plans:
            return names
        callee = self.callees.get(kernel)
        if isinstance(callee, Kernel):
            return f"{self._library} call-back: {names}"
        note = "inlined" if callee is None else callee.code.note
        return f"{'×'.join(map(shown, kernel.domain)) or 'scalar':<14} {names}  ({note})"
