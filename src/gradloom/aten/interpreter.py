"""Running a recording's steps as ordinary ops. A view of PyTorch's is one here, so writes reach its base."""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradloom.aten.fallback import in_pytorch
from gradloom.aten.registry import Casting, OpRule
from gradloom.aten.sizes import Bindings
from gradloom.aten.steps import (
    AtenGraph,
    CheckpointStep,
    GradientStep,
    OpStep,
    Slot,
    Step,
    StepBlock,
    op_steps,
    slots_in,
)
from gradloom.aten.tensors import DTYPES, TORCH_DTYPES
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import constant
from gradloom.core.narrow import autocast
from gradloom.core.tensor import Number, Tensor
from gradloom.core.tracing import active_trace, state
from gradloom.ir import DType, Type
from gradloom.ir.devices import may_share_memory
from gradloom.ir.types import computed_dtype
from gradloom.ops.manipulation import reshape
from gradloom.transforms.checkpoint import checkpoint
from gradloom.transforms.custom import custom_vjp


def run(recording: AtenGraph, inputs: Sequence[Any], sizes: Bindings, wanted: Sequence[Any]) -> list[Any]:
    """The values of the `wanted` slots and expressions, after all steps."""
    values = {slot: x for slot, x in zip(recording.inputs, inputs, strict=True) if isinstance(slot, Slot)}
    with autocast(enabled=False):  # the recording has its casts
        return _StepRunner(recording.written, sizes, values).results(StepBlock(recording.steps, list(wanted)))


def in_order(x: Any, order: Sequence[int]) -> Any:
    """A view of a tensor or an array, with its axes as they lie in memory."""
    return x if list(order) == sorted(order) else x.transpose(tuple(order))


def from_order(x: Any, order: Sequence[int]) -> Any:
    return in_order(x, [order.index(axis) for axis in range(len(order))])


def _shares_memory(view: Tensor, base: Tensor) -> bool:
    if state.trace is not None:
        return view._storage is base._storage
    return not view.size or may_share_memory(view._array(), base._array())


def _common_dtype(operands: Sequence[Any]) -> DType:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Tensor) and not isinstance(x, Number):
            return torch.empty((0,) * min(x.ndim, 1), dtype=TORCH_DTYPES[x.dtype])
        return 0.0 if isinstance(x, Number) else x if type(x) in (bool, float, complex) else 0

    return DTYPES[torch.result_type(*map(stand_in, operands[:2]))]


def _cast(x: Any, dtype: DType) -> Any:
    if isinstance(x, list):
        return [_cast(item, dtype) for item in x]
    return as_tensor(x, dtype) if isinstance(x, Tensor) else x


def _is_differentiated(x: Tensor) -> bool:
    return bool(state.order) and active_trace().is_differentiated(x._value())


@dataclass
class _StepRunner:
    """Memory has one value, and so one gradient. Slots of any origin but its owner read it detached."""

    _written: set[Slot]
    _sizes: Bindings
    _values: MutableMapping[Slot, Tensor]
    _owners: dict[Slot, Slot] = field(default_factory=dict)  # by root, where it is not that root itself
    _lost: set[Slot] = field(default_factory=set)  # origins that had a gradient when they ceased to own

    def results(self, block: StepBlock) -> list[Any]:
        for step in block.steps:
            self._take(step)
        return list(map(self._read, block.results))

    def _inner(self, values: dict[Slot, Tensor]) -> "_StepRunner":
        return replace(self, _values=ChainMap(values, self._values))

    def _take(self, step: Step) -> None:
        if isinstance(step, CheckpointStep):
            found = checkpoint(lambda: self._inner({}).results(step.block))()
            self._values.update(zip(step.block.results, found, strict=True))
        elif isinstance(step, GradientStep):
            self._values.update(zip(step.results, self._with_gradient(step), strict=True))
        elif step.op is torch.ops.aten.copy_.default:
            self._write(step)
        else:
            for slot, x in zip(step.results, self._apply(step), strict=False):
                self._values[slot] = self._fitted(x, slot, step)

    def _tensor(self, slot: Slot) -> Tensor:
        return self._values[slot] if slot.constant is None else constant(slot.constant)

    def _read(self, x: Any, has_gradient: bool = True) -> Any:
        if isinstance(x, list):
            return [self._read(item, has_gradient) for item in x]
        if not isinstance(x, Slot):
            return self._sizes(x)
        if has_gradient and x.origin in self._lost:
            raise NotImplementedError("a gradient for a tensor after one was written to its detached view")
        tensor = self._tensor(x)
        # What has no gradient stays itself, since batch norm writes its statistics.
        if not (has_gradient and self._owns(x)) and _is_differentiated(tensor):
            return tensor.detach()
        return tensor

    def _owns(self, slot: Slot) -> bool:
        return slot.origin is self._owners.get(slot.root, slot.root)

    def _type(self, slot: Slot) -> Type:
        return Type(tuple(map(self._sizes, slot.shape)), slot.dtype)

    def _write(self, step: OpStep) -> None:
        slot = step.arguments["self"]
        target = self._tensor(slot)
        source = as_tensor(self._read(step.arguments["src"], step.has_gradient), slot.dtype)
        if not self._owns(slot) and _is_differentiated(source):
            whole = self._tensor(slot.root)
            if _is_differentiated(whole):
                self._lost.add(self._owners.get(slot.root, slot.root))
                whole[...] = whole.detach()
            self._owners[slot.root] = slot.origin
        elif not (step.has_gradient and self._owns(slot)) and _is_differentiated(target):
            source = source + (target - target.detach())  # the gradient is as if nothing were written
        target[...] = source

    def _apply(self, step: OpStep) -> Sequence[Any]:
        arguments = {name: self._read(x, step.has_gradient) for name, x in step.arguments.items()}
        if step.results[0].base is not None:  # whoever reads the view detaches it
            name, slot = next(iter(step.arguments.items()))
            arguments[name] = self._tensor(slot)
        if step.rule is None:
            return in_pytorch(step.op, arguments, list(map(self._type, step.results)))
        found = self._call(step.rule, arguments, step.results[0])
        return found if isinstance(found, list | tuple) else [found]

    def _call(self, rule: OpRule, arguments: dict[str, Any], result: Slot) -> Any:
        if rule.casting is not Casting.NONE:
            dtype = result.dtype if rule.casting is Casting.RESULT else _common_dtype([*arguments.values()])
            arguments = {name: _cast(x, computed_dtype(dtype)) for name, x in arguments.items()}
        first = next(iter(arguments.values()))
        if "dim" in rule.parameters and isinstance(first, Tensor) and not first.ndim:
            first = first[None]  # PyTorch lets a scalar have an axis 0
        keywords = {name: arguments[name] for name in list(arguments)[1:] if name in rule.parameters}
        if "result" in rule.parameters:
            keywords["result"] = self._type(result)
        return rule.function(first, **keywords)

    def _fitted(self, found: Any, slot: Slot, step: OpStep) -> Tensor:
        """With PyTorch's type. Where memory is written, it is also shared and laid out as PyTorch's is."""
        x = as_tensor(found, slot.dtype)
        if x.ndim != len(slot.shape):
            x = reshape(x, self._type(slot).shape)
        if slot.base is not None:
            if slot.base in self._written and not _shares_memory(
                x, self._tensor(next(slots_in(step.arguments)))
            ):
                raise NotImplementedError(f"memory is written that {step.op.overloadpacket} gives a view of")
        elif any(own.root in self._written for own in (slot, *slots_in(step.arguments))):
            x = from_order(in_order(x, slot.order).copy(), slot.order)
        return x

    def _with_gradient(self, step: GradientStep) -> list[Tensor]:
        steps = list(op_steps(step.backward.steps))
        own = {*step.cotangents, *(slot for inner in steps for slot in inner.results)}
        read = slots_in([*(inner.arguments for inner in steps), step.backward.results])
        saved = [slot for slot in dict.fromkeys(read) if slot not in own and slot.constant is None]

        def backward(residuals: list[Tensor], cotangents: list[Tensor]) -> tuple[Any, ...]:
            values = dict(zip((*saved, *step.cotangents), (*residuals, *cotangents), strict=True))
            return replace(self, _values=values, _lost=set()).results(step.backward), None, None

        function = custom_vjp(lambda operands, values, residuals: [x.copy() for x in values])
        function.defvjp(lambda operands, values, residuals: (values, residuals), backward)
        found: list[Tensor] = function(*map(self._read, (step.operands, step.values, saved)))
        return found
