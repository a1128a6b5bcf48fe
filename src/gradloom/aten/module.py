"""A `torch.nn.Module` as one of Gradloom's, with its members under their names and on their memory."""

from __future__ import annotations

from typing import Any, Self

import torch

from gradloom.aten.interpreter import run
from gradloom.aten.nestings import register_holders
from gradloom.aten.tensors import array_of, obstacle
from gradloom.aten.tracer import Tracer, own_tensors
from gradloom.core import tree
from gradloom.core.module import Module
from gradloom.core.parameter import Buffer, Parameter
from gradloom.core.tensor import Tensor


class TorchPart(Module):
    """What one of PyTorch's modules holds: its mode, and its members under their names."""

    def __init__(self, original: Any, made: dict[int, Any]) -> None:
        made[id(original)] = self
        self.training, self._kind = original.training, type(original).__name__
        for name, tensor in own_tensors(original):
            if id(tensor) not in made:
                made[id(tensor)] = _sharing(name, tensor, name not in original._non_persistent_buffers_set)
            object.__setattr__(self, name, made[id(tensor)])
        for name, child in original._modules.items():
            if child is not None:
                setattr(self, name, made.get(id(child)) or TorchPart(child, made))

    def __getitem__(self, key: int | str) -> Any:
        """For those that were a `Sequential`, a `ModuleList` or a `ModuleDict`."""
        children = {name: x for name, x in vars(self).items() if isinstance(x, Module)}
        return list(children.values())[key] if isinstance(key, int) else children[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"this {self._kind} only holds state, as a part of what from_torch was given; "
            "to call it, give it to from_torch too"
        )

    def __repr__(self) -> str:
        return self._kind + super().__repr__().removeprefix(type(self).__name__)


def _sharing(name: str, tensor: Any, is_saved: bool) -> Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        raise TypeError(f"from_torch: a lazy module has no {name} yet; call the model once first")
    if reason := obstacle(tensor):
        raise TypeError(f"from_torch: expected dense tensors on the CPU, got {reason} as {name}")
    is_parameter = isinstance(tensor, torch.nn.Parameter) and (
        tensor.is_floating_point() or tensor.is_complex()
    )
    shared = Parameter(0.0, tensor.requires_grad) if is_parameter else Buffer(0.0, persistent=is_saved)
    shared._become(Tensor.of_array(array_of(tensor)))
    return shared


class TorchModule(TorchPart):
    def __init__(self, original: Any) -> None:
        super().__init__(original, {})
        self._tracer = Tracer(original)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part, own in self._tracer.modes_after_train(self, mode):
            part.training = own
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        traced, tensors, sizes = self._tracer.fitting(self, args, kwargs)
        found = run(traced.recording, tensors, sizes, traced.recording.outputs)
        return tree.unflatten(traced.structure, found)


def converted(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchModule:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch: expected a torch.nn.Module, got {type(module).__name__}")
    made = TorchModule(getattr(module, "_orig_mod", module))  # which torch.compile wraps
    if args or kwargs:
        register_holders((args, kwargs))
        made._tracer.fitting(made, args, kwargs)
    return made
