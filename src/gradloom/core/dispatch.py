"""Applying primitives to tensors and writing to them: computed at once, or recorded in the trace."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.tensor import Tensor, ViewStep
from gradloom.core.tracing import native, state
from gradloom.ir import Array, Primitive, Value


def bind_all(primitive: Primitive, *operands: Tensor, **settings: Any) -> list[Tensor]:
    """Apply a primitive. Each result has a fresh, row-major storage."""
    if state.trace is not None:
        values = state.trace.apply(primitive, [operand._value() for operand in operands], settings)
        return [Tensor.of_value(value) for value in values]
    primitive.check_memory(primitive.result_types([operand.type for operand in operands], settings))
    arrays = [native(operand._array()) for operand in operands]
    return [Tensor.of_array(_fresh(result, arrays)) for result in primitive.evaluate(arrays, settings)]


def _fresh(result: Array, operands: Sequence[Array]) -> Array:
    shared = any(result is operand or np.may_share_memory(result, operand) for operand in operands)
    return np.array(result, order="C", copy=True if shared or not result.flags.writeable else None)


def bind(primitive: Primitive, *operands: Tensor, **settings: Any) -> Tensor:
    """Apply a primitive that has one result. A view shares its operand's storage if strides allow."""
    if primitive.view is None:
        return bind_all(primitive, *operands, **settings)[0]
    (base,) = operands
    result = primitive.shape(base.type, **settings)
    if state.trace is None:
        return Tensor.of_array(primitive.reference(native(base._array()), **settings))
    if primitive.view(base._layout(), **settings) is None:
        return bind_all(primitive, base, **settings)[0]
    return Tensor.of_storage(base._storage, result, (*base._steps, (primitive, settings)))


def constant(array: Array) -> Tensor:
    """A tensor that takes `array` over. In a trace it starts from these contents at every call."""
    return Tensor.of_array(array) if state.trace is None else Tensor.of_value(Value.constant(array))


def read_only() -> ValueError:
    return ValueError("cannot write to a broadcast or read-only tensor; write to its copy() instead")


def write(target: Tensor, source: Tensor) -> None:
    """Replace the contents of `target`, and so of all that shares its storage, by those of `source`."""
    assert target.type == source.type
    storage, trace = target._storage, state.trace
    frozen = storage.array is not None and not storage.array.flags.writeable
    if frozen or any(primitive.restore is None for primitive, _ in target._steps):
        raise read_only()
    if trace is None:
        into, contents = target._array(), source._array()
        # NumPy's own guard against overlap misses vectors of unequal strides, as in x[::2] = x[:3].
        into[...] = contents.copy() if np.may_share_memory(into, contents) else contents
    else:
        trace.write(storage, _restore(Tensor.of_value(trace.read(storage)), target._steps, source)._value())


def _restore(base: Tensor, steps: Sequence[ViewStep], changed: Tensor) -> Tensor:
    """`base` as it is once the view that `steps` lead to holds `changed`."""
    if not steps:
        return changed
    primitive, settings = steps[0]
    assert primitive.restore is not None
    inner = _restore(bind(primitive, base, **settings), steps[1:], changed)
    restored: Tensor = primitive.restore(base, inner, **settings)
    return restored
