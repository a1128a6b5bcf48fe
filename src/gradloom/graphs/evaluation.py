"""Running a program with ordinary ops, so that `jit` and `grad` see it as they see any function.

A value is a tensor, a list of them, a tensor array, or None. While compiling, one that is already known is
kept as a NumPy array, which stays known inside branches and loops. That is how shape arithmetic is folded, on
run-time sizes too.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from gradloom import ir
from gradloom.core.dispatch import constant
from gradloom.core.errors import TracingError
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace, state
from gradloom.graphs.program import ABSENT, Dataflow, Step, UnsupportedError
from gradloom.graphs.shape_arithmetic import Sizes, SizesTensor, folded
from gradloom.ir.sizes import is_static
from gradloom.ir.types import kind_of
from gradloom.ops.creation import size_p
from gradloom.transforms.control.nesting import runs_in_python

MOST_FOLDED = 64  # elements: enough for any shape, and nothing that is worth a kernel

# What an op raises when its operands are not what it expects.
MISUSE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


def known(x: Tensor) -> ir.Array | None:
    """The contents, where they are at hand and nothing need be compiled again for other ones."""
    return x._contents("a graph") if runs_in_python() else x._value().array


def unvarying(x: Tensor) -> ir.Array | None:
    """The same, unless a gradient may be asked for them."""
    return None if state.trace and state.trace.is_differentiated(x._value()) else known(x)


def needed(x: Any) -> ir.Array:
    """The contents of an operand that decides a shape. A setting may stand in its place."""
    return x._contents("a result's shape, which depends on data,") if isinstance(x, Tensor) else np.asarray(x)


def whole_numbers(x: Any) -> list[int]:
    """Run-time sizes among them stay so."""
    if isinstance(x, SizesTensor):
        return list(x.sizes.elements.flat)
    array = needed(x).reshape(-1)
    if kind_of(array.dtype) == "f" and not np.all(np.isfinite(array) & (array == np.round(array))):
        raise ValueError(f"expected whole numbers, got {array}")
    return [int(number) for number in array.tolist()]


def one_number(x: Any) -> Any:
    return (x.sizes.elements if isinstance(x, SizesTensor) else needed(x)).item()


class Body:
    """A program, as a function that also sees the values around it."""

    def __init__(
        self, program: Dataflow, around: Mapping[str, Any], irregular: set[Dataflow] | None = None
    ) -> None:
        self.program, self.around = program, around
        # The scopes that could not be compiled as branches or loops. Trying each once bounds the time.
        self.irregular = set() if irregular is None else irregular

    def __call__(self, *inputs: Any) -> list[Any]:
        program = self.program
        if len(inputs) != len(program.inputs):
            raise ValueError(f"its graph takes {len(program.inputs)} inputs, but is given {len(inputs)}")
        own = dict(zip(program.inputs, inputs, strict=True))
        values: MutableMapping[str, Any] = ChainMap(own, self.around)  # type: ignore[arg-type]
        uses = Counter([*program.outputs, *(name for step in program.steps for name in step.reads)])
        for step in program.steps:
            with _blamed(step):
                results = self._results(step, values)
            for name, result in zip(step.outputs, results, strict=False):
                own.setdefault(name, result)  # one that was fed stands
            uses.subtract(step.reads)
            for name in (*step.reads, *step.outputs):
                if not uses[name]:
                    own.pop(name, None)
        return [_operand(values[name]) for name in program.outputs]

    def foreseen(self, place: int, inputs: Mapping[int, ir.Array]) -> ir.Array | None:
        """One output, if it follows from some known inputs and from what is known around."""
        part = self.program.part([self.program.outputs[place]])
        given = {self.program.inputs[position]: x for position, x in inputs.items()}
        if not (given.keys() >= set(part.inputs) and all(_is_known(self.around[n]) for n in part.free)):
            return None
        return known(Body(part, self.around, self.irregular)(*map(given.get, part.inputs))[0])

    def _results(self, step: Step, values: Mapping[str, Any]) -> Sequence[Any]:
        trace = None if runs_in_python() or step.effect else state.trace
        start = len(trace.nodes) if trace else 0
        operands = [None if name == ABSENT else _operand(values[name]) for name in step.inputs]
        bodies = {name: Body(scope, values, self.irregular) for name, scope in step.scopes.items()}
        found = step.run(*operands, **bodies)
        results = found if isinstance(found, tuple) else (found,)
        if any(step.outputs[len(results) :]):
            raise ValueError(f"it names {len(step.outputs)} outputs, but has {len(results)}")
        if trace is None or not all(isinstance(x, Tensor) for x in results):
            return results
        return _folded(trace, start, results)


def _is_known(value: Any) -> bool:
    return isinstance(value, np.ndarray | Sizes)


def _operand(value: Any) -> Any:
    if isinstance(value, Sizes):
        return SizesTensor.of(value)
    return constant(value) if _is_known(value) else value


def _folded(trace: Trace, start: int, results: Sequence[Tensor]) -> Sequence[Any]:
    """The results as arrays, if the nodes from `start` on compute them from constants and are small."""
    values = [x._value() for x in results]
    nodes = trace.nodes[start:]
    made = {value for node in nodes for value in node.outputs}
    read = [*values, *(value for node in nodes for value in node.inputs)]
    # Ranges and matrices stay nodes, which an export can extend to other sizes.
    if (
        all(value in made or trace.is_constant(value) for value in read)
        and all(is_static(value.type.size) and value.type.size <= MOST_FOLDED for value in made)
        and all(len(value.type.shape) <= 1 for value in made.intersection(values))
        and all(
            (node.inputs or node.primitive is size_p) and node.outputs and not node.graphs for node in nodes
        )
    ):
        with contextlib.suppress(IndexError, ValueError):  # to be raised only if the code is reached
            if (arrays := folded(nodes, values)) is not None:
                del trace.nodes[start:]
                return arrays
    return [Tensor.of_value(value) for value in values]


@contextlib.contextmanager
def _blamed(step: Step) -> Iterator[None]:
    try:
        yield
    except MISUSE as error:
        kinds = TracingError, IndexError, UnsupportedError
        kind = next((kind for kind in kinds if isinstance(error, kind)), ValueError)
        raise kind(f"node {step.name!r} ({step.op}): {error}") from error
