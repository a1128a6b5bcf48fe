"""Primitives that other ops define. Kept whole, one can have a shorter gradient or a kernel of its own."""

from collections.abc import Sequence
from typing import Any

from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import state
from gradloom.ir import Array, Kind, Primitive
from gradloom.ir.devices import CUDA
from gradloom.ir.primitive import Rule
from gradloom.ops.gaps import has_gaps


def composite(name: str, definition: Rule, shape: Rule, **rules: Any) -> Primitive:
    """Declare one. `definition` maps the operands to a list of results."""

    def reference(*arrays: Array, **settings: Any) -> list[Array]:
        outer, state.trace = state.trace, None
        try:
            operands = [Tensor.of_array(array, portable=True) for array in arrays]
            return [result._array() for result in definition(*operands, **settings)]
        finally:
            state.trace = outer

    return Primitive(name, Kind.OPAQUE, shape, reference, definition=definition, **rules)


def keeps_whole(operands: Sequence[Tensor]) -> bool:
    """Whether a composite is recorded as one node. Only code that is compiled for the CPU gains by that."""
    trace = state.trace
    if trace is None or trace.immediate or has_gaps():
        return False
    for operand in operands:
        operand._value()  # which settles the device
    return trace.root.device != CUDA


def compose(primitive: Primitive, *operands: Tensor, **settings: Any) -> list[Tensor]:
    if keeps_whole(operands):
        return bind_all(primitive, *operands, **settings)
    assert primitive.definition is not None
    results: list[Tensor] = primitive.definition(*operands, **settings)
    return results
