"""A compiled function whose cotangents come later, from another library's backward pass.

Both passes are one program with a pause in it. So they are planned together, as a whole training step is, and
what the backward pass needs waits in the program's own workspace.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradloom.backends.cpu import workspaces
from gradloom.backends.cpu.executable import CpuExecutable
from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import active_trace
from gradloom.ir import Array, Value
from gradloom.ops.complex_parts import conj
from gradloom.ops.pause import pause_p
from gradloom.ops.rules import zeros_of
from gradloom.transforms.grad import vjp
from gradloom.transforms.jit.variant import Variant


class Passes(NamedTuple):
    """What a function that pauses must return. It has None where there is no gradient."""

    results: Sequence[Tensor]
    cotangents: Sequence[Tensor | None]  # for each result
    gradients: Sequence[Tensor | None]  # for each primal
    reasons: Sequence[int]  # for each gradient, a bit for each result that depends on its primal


def both_passes(function: Callable[..., Sequence[Tensor]], *primals: Tensor) -> Passes:
    """Record them. Complex gradients are conjugates, as `grad` and PyTorch have them."""
    trace = active_trace()
    results, pullback = vjp(function, *primals)
    places = [place for place, x in enumerate(results) if trace.is_differentiated(x._value())]
    types = tuple(results[place].type for place in places)
    given = dict(zip(places, bind_all(pause_p, *results, types=types), strict=True))
    start, reasons = len(trace.nodes), {x._value(): 1 << place for place, x in given.items()}
    found = pullback(
        [conj(given[place]) if place in given else zeros_of(x) for place, x in enumerate(results)]
    )
    values: list[Value] = [conj(gradient)._value() for gradient in found]
    for node in trace.nodes[start:]:
        reason = 0
        for value in node.inputs:
            reason |= reasons.get(value, 0)
        reasons.update(dict.fromkeys(node.outputs, reason))
    return Passes(
        results,
        [given.get(place) for place in range(len(results))],
        [Tensor.of_value(value) if reasons.get(value) else None for value in values],
        [reasons.get(value, 0) for value in values],
    )


class PausedCall:
    """Making one runs the forward pass of a variant that returns `Passes`."""

    def __init__(self, variant: Variant, varying: Sequence[Array]) -> None:
        assert isinstance(variant.executable, CpuExecutable)
        self._executable = variant.executable
        self._inputs, outputs, self._sizes = variant.call_arguments(varying)
        self._workspace = self._executable.run((*self._inputs, *outputs), self._sizes)
        self.passes: Passes = variant.results.rebuilt(outputs)

    def gradients(self, cotangents: Sequence[Array | None], is_last: bool) -> list[Array | None]:
        """The cotangents are row-major, and None is zero. After the last call, others use its workspace."""
        passes, workspace = self.passes, self._workspace
        reached = sum(1 << place for place, x in enumerate(cotangents) if x is not None)
        given = [
            np.zeros(*own.type) if x is None else x  # unwritten, so they take no memory
            for x, own in zip(cotangents, passes.cotangents, strict=True)
            if own is not None
        ]
        # The forward pass may have begun to fill these too.
        gradients = [None if x is None else np.array(x._array(), copy=not is_last) for x in passes.gradients]
        before = None if is_last else workspace.words.copy()
        results = (x._array() for x in passes.results)
        arrays = *self._inputs, *results, *given, *(x for x in gradients if x is not None)
        self._executable.run(arrays, self._sizes, workspace)
        if before is None:
            workspaces.idle.append(workspace)
        else:
            workspace.words[:] = before
        return [x if reason & reached else None for x, reason in zip(gradients, passes.reasons, strict=True)]
