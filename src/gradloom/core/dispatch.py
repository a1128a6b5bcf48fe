"""Applying primitives to tensors and writing to them: computed at once, or recorded in the trace."""

from collections.abc import Sequence
from typing import Any

from gradloom.core.tensor import Tensor, ViewStep
from gradloom.core.tracing import native, state
from gradloom.ir import Array, Primitive, Value
from gradloom.ir.devices import CPU, CUDA, fill, is_writable, may_share_memory, mixed
from gradloom.ir.types import check_fits


def bind_all(primitive: Primitive, *operands: Tensor, **settings: Any) -> list[Tensor]:
    """Apply a primitive. Each result has a fresh, row-major storage."""
    return _applied(primitive, operands, settings)


def _applied(primitive: Primitive, operands: Sequence[Tensor], settings: dict[str, Any]) -> list[Tensor]:
    if (trace := state.trace) is not None:
        values = trace.apply(primitive, [operand._value() for operand in operands], settings)
        return list(map(Tensor.of_value, values))
    settings, _, nbytes = primitive.infer(tuple([operand.type for operand in operands]), settings)
    check_fits(nbytes, primitive.name)
    arrays = [native(operand._array()) for operand in operands]
    devices = [operand._storage.pinned_device for operand in operands]
    if CUDA in devices and CPU in devices:
        raise mixed(primitive.name)
    results = primitive.evaluate(arrays, settings, CPU if CPU in devices else state.device)
    return [Tensor.of_array(_fresh(result, arrays), CPU not in devices) for result in results]


def _fresh(result: Array, operands: Sequence[Array]) -> Array:
    for operand in operands:
        if result is operand or may_share_memory(result, operand):
            return result.copy()
    return result if result.flags.c_contiguous and is_writable(result) else result.copy()


def bind(primitive: Primitive, *operands: Tensor, **settings: Any) -> Tensor:
    """Apply a primitive that has one result. A view shares its operand's storage if strides allow."""
    if primitive.view is None:
        return _applied(primitive, operands, settings)[0]
    (base,) = operands
    settings, (result,), _ = primitive.infer((base.type,), settings)
    if state.trace is None:
        view = primitive.reference(native(base._array()), **settings)
        return Tensor.of_array(view, portable=base._storage.pinned_device is None)
    if primitive.view(base._layout(), **settings) is None:
        return _applied(primitive, operands, settings)[0]
    return Tensor.of_storage(base._storage, result, (*base._steps, (primitive, settings)))


def constant(array: Array) -> Tensor:
    """A tensor that takes `array` over. In a trace it starts from these contents at every call."""
    if state.trace is None:
        return Tensor.of_array(array, portable=True)
    return Tensor.of_value(Value.constant(array))


def read_only() -> ValueError:
    return ValueError("cannot write to a broadcast or read-only tensor; write to its copy() instead")


def write(target: Tensor, source: Tensor) -> None:
    """Replace the contents of `target`, and so of all that shares its storage, by those of `source`."""
    assert target.type == source.type
    storage, trace = target._storage, state.trace
    frozen = storage.array is not None and not is_writable(storage.array)
    if frozen or any(primitive.restore is None for primitive, _ in target._steps):
        raise read_only()
    if trace is None:
        if {storage.pinned_device, source._storage.pinned_device} == {CPU, CUDA}:
            raise mixed("assignment")
        fill(target._array(), source._array())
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
